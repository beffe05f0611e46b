// The instance type, GPUs, drivers and limits.

#include <fcntl.h>
#include <linux/capability.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>

#include "inspect/doctor/check.hpp"

namespace crossdock::tools::doctor {
namespace {

void checkInstance(const Evidence& evidence, Result& result) {
  const Machine& machine = evidence.machine;
  const std::vector<std::string> supported =
      evidence.profile ? evidence.profile->instanceTypes : std::vector<std::string>();
  if (machine.product.empty()) {
    if (supported.empty()) return result.skip("could not run: /sys/class/dmi/id cannot be read");
    return result.leaveOpen(fmt::format("profile {} runs only on {}, and /sys/class/dmi/id does not tell what this is",
                                        evidence.profile->name, joined(supported, ", ")),
                            "make sure of the instance type by hand");
  }
  result.state(std::string(trimmed(machine.vendor + ' ' + machine.product)));
  const std::string family = machine.product.substr(0, machine.product.find('.'));
  if (!supported.empty() && !listHas(supported, family) && !listHas(supported, machine.product)) {
    result.find(Severity::kError,
                fmt::format("profile {} runs only on {}, but this is {}", evidence.profile->name,
                            joined(supported, ", "), machine.product),
                "choose another profile or instance type");
  }
  if (machine.product == "p5.48xlarge" || machine.product == "p5e.48xlarge") {
    result.find(
        Severity::kWarning,
        fmt::format("with all its 32 NICs, a {} can exceed the number of nodes that NCCL allows in its XML topology",
                    machine.product),
        "if NCCL fails to start with an error about XML nodes, rebuild it with a higher limit; Crossdock is not "
        "affected");
  }
}

void checkVisibleGpus(const Evidence& evidence, std::int64_t count, Result& result) {
  for (const std::string& entry : splitList(evidence.value("CUDA_VISIBLE_DEVICES"), ',')) {
    if (parseInteger(entry) < count) continue;
    return result.find(Severity::kWarning,
                       fmt::format("{} names GPU {}, but there are only {}, counted from 0",
                                   evidence.show("CUDA_VISIBLE_DEVICES"), entry, count),
                       "correct it: CUDA ignores that entry and all after it");
  }
}

void checkGpus(const Evidence& evidence, Result& result) {
  const Machine& machine = evidence.machine;
  if (machine.gpus.empty()) return result.skip("no NVIDIA GPU");
  std::map<std::string, int> models;
  std::vector<std::string> undriven;
  for (const Gpu& gpu : machine.gpus) {
    if (gpu.driver == "nvidia") {
      ++models[gpu.model.empty() ? "NVIDIA GPU" : gpu.model];
    } else {
      undriven.push_back(gpu.busAddress);
    }
  }
  for (const auto& [model, count] : models) result.state(fmt::format("{} x {}", count, model));
  if (!undriven.empty()) {
    // With no driver at all, this is a laptop or a job on CPUs.
    result.find(models.empty() ? Severity::kNote : Severity::kWarning,
                "the NVIDIA driver does not hold the GPU at " + joined(undriven, ", "),
                "install the driver, or look in dmesg for why it let go");
  }
  if (models.empty()) return;
  const std::int64_t driven = std::ssize(machine.gpus) - std::ssize(undriven);
  const auto active = machine.activePorts();
  if (const auto version = machine.moduleVersion("nvidia"); version > "") result.state("driver " + *version);
  if (active > 0) result.state(fmt::format("{} for {}", counted(active, "active RDMA port"), counted(driven, "GPU")));
  if (!machine.has("/dev/nvidiactl")) {
    result.find(Severity::kNote, "the NVIDIA driver is loaded, but /dev/nvidiactl is missing",
                "if the job is to use GPUs, give them to the container");
  }
  checkVisibleGpus(evidence, driven, result);
}

void checkGdrdrv(const Evidence& evidence, Result& result) {
  const auto need = evidence.needs.gdrcopy();
  const auto module = evidence.machine.moduleVersion("gdrdrv");
  if (!need && !module) return result.skip("not loaded, and nothing asks for it");
  // Opening is the test: a device cgroup refuses that, whatever the file's permissions say.
  const hooks::Descriptor device(open(evidence.machine.pathOf("/dev/gdrdrv").c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK));
  const int failure = errno;
  result.state(module ? std::string(trimmed("loaded " + *module)) : "not loaded");
  if (device) return result.state("/dev/gdrdrv opens");
  result.find(need ? need->severity : Severity::kNote,
              fmt::format("/dev/gdrdrv cannot be opened ({}){}", std::strerror(failure),
                          need ? fmt::format(", but {} needs GDRCopy", need->by) : ""),
              module ? "give the container the device, through a device plugin or as a privileged pod"
                     : "load the gdrdrv module on the host");
}

/// The first word after `label` in a file of /proc.
std::string fieldOf(const Machine& machine, const char* file, std::string_view label) {
  std::ifstream lines(machine.pathOf(file));
  std::string word;
  for (std::string line; word.empty() && std::getline(lines, line);) {
    if (line.starts_with(label)) std::istringstream(line.substr(label.size())) >> word;
  }
  return word;
}

void checkLockedMemory(const Evidence& evidence, Result& result) {
  constexpr std::int64_t kAmple = std::int64_t{16} << 30;
  const Machine& machine = evidence.machine;
  const std::optional<Need> need = evidence.needs.rdma();
  if (!need && machine.activePorts() == 0) return result.skip("only RDMA pins memory");
  const std::string limit = fieldOf(machine, "/proc/self/limits", "Max locked memory");
  const auto bytes = parseInteger(limit);
  if (limit == "unlimited") return result.state(limit);
  if (!bytes)
    return result.leaveOpen("the limit on locked memory could not be read from /proc/self/limits",
                            "see that `ulimit -l` says unlimited");
  const auto capabilities = std::strtoull(fieldOf(machine, "/proc/self/status", "CapEff:").c_str(), nullptr, 16);
  const bool exempt = (capabilities >> CAP_IPC_LOCK & 1) != 0;
  result.state(formatBytes(static_cast<double>(*bytes)) + (exempt ? ", lifted by CAP_IPC_LOCK" : ""));
  if (exempt || *bytes >= kAmple) return;
  result.find(need && *bytes < kAmple / 16 ? need->severity : Severity::kWarning,
              fmt::format("only {} of memory may be locked, and RDMA pins every buffer that it uses",
                          formatBytes(static_cast<double>(*bytes))),
              "set `ulimit -l unlimited`; for a container, --ulimit memlock=-1 or the IPC_LOCK capability");
}

}  // namespace

std::vector<Check> hostChecks() {
  return {{"instance", checkInstance, Scope::kNode},
          {"gpus", checkGpus, Scope::kNode},
          {"gdrdrv", checkGdrdrv, Scope::kNode},
          {"locked-memory", checkLockedMemory, Scope::kNode}};
}

}  // namespace crossdock::tools::doctor
