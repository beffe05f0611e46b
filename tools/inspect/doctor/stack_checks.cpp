// Whether the libraries fit each other, the fabric and the profile.

#include <filesystem>

#include "inspect/doctor/check.hpp"

namespace crossdock::tools::doctor {
namespace {

std::string listed(const std::set<std::string>& names) { return joined(std::vector(names.begin(), names.end()), ", "); }

struct Providers {
  std::set<std::string> compiled;  ///< Without the layers and hooks.
  std::set<std::string> usable;    ///< For EFA, its fabrics: "efa" and "efa-direct".

  Providers(const Library& libfabric, const Answer& answer) {
    // Some releases leave a provider off their list when it finds no device.
    for (const Link& link : libfabric.links) {
      if (link.soname.starts_with("libefa.")) compiled.insert("efa");
    }
    for (const std::string& name : answer.all("variable")) {
      if (name.starts_with("FI_EFA_")) compiled.insert("efa");
      if (name.starts_with("FI_VERBS_")) compiled.insert("verbs");
    }
    for (const std::string& name : answer.all("compiled")) {
      if (!name.starts_with("ofi_") && !name.starts_with("off_")) compiled.insert(name);
    }
    for (const std::string& offer : answer.all("offer")) usable.insert(offer);
  }
};

void judgeProvider(const Evidence& evidence, const Providers& providers, const std::string& family, const Need& need,
                   Result& result) {
  const auto has = [&](const std::set<std::string>& names) {
    return std::ranges::any_of(names, [&](const std::string& name) { return providerFamily(name) == family; });
  };
  if (!libfabricAllows(evidence.values, family)) {
    if (family == providerFamily(evidence.value("CROSSDOCK_PROVIDER"))) return;  // Reported as a conflict.
    return result.find(
        need.severity,
        fmt::format("{} hides the {} provider, but {} needs it", evidence.show("FI_PROVIDER"), family, need.by),
        "correct or unset FI_PROVIDER");
  }
  if (!has(providers.compiled)) {
    return result.find(
        need.severity,
        fmt::format("{} was built without the {} provider, but {} needs it",
                    evidence.libraries.find(Role::kLibfabric)->taken.path, family, need.by),
        family == "efa"
            ? "install libfabric with the EFA installer, and put /opt/amazon/efa/lib first in LD_LIBRARY_PATH"
            : "install a libfabric that has it");
  }
  if (evidence.flags.image)
    return result.state(fmt::format("only the compiled-in check of the {} provider ran", family));
  if (family != "tcp" && !evidence.machine.has("/dev/infiniband")) {
    return result.find(
        Severity::kNote,
        fmt::format("with no /dev/infiniband, only the compiled-in check of the {} provider ran", family),
        "run doctor again where the devices are visible");
  }
  if (!has(providers.usable)) {
    return result.find(
        need.severity,
        fmt::format("libfabric's {} provider finds no device that it can use, but {} needs one", family, need.by),
        family == "efa" ? "install rdma-core with the EFA installer; FI_LOG_LEVEL=warn says more"
                        : "give the port an IP address; FI_LOG_LEVEL=warn says more");
  }
  const Answer& trial = evidence.trials.at(family);
  if (!trial.done()) {
    return result.find(need.severity,
                       fmt::format("{} needs {}, but a trial link failed: {}", need.by, family, trial.failure()),
                       "run doctor again with FI_LOG_LEVEL=warn");
  }
  result.state("a trial link moved bytes over " + trial.first("path"));
  if (family == "efa" && !providers.usable.contains("efa-direct")) {
    const bool essential = evidence.needs.gin || folded(evidence.value("CROSSDOCK_PROVIDER")) == "efadirect";
    result.find(essential ? Severity::kError : Severity::kWarning,
                "libfabric offers no efa-direct fabric, so writes take a slower path",
                "use libfabric 2.1 or later, on an instance type whose EFA can write");
  }
}

void checkProviders(const Evidence& evidence, Result& result) {
  const Library* libfabric = evidence.libraries.find(Role::kLibfabric);
  const Needs& needs = evidence.needs;
  const auto giveUp = [&](const std::string& reason) {
    const auto isVital = [](const auto& need) { return need && need->severity == Severity::kError; };
    if (!isVital(needs.efa) && !isVital(needs.verbs) && !isVital(needs.tcp)) return result.skip(reason);
    result.leaveOpen(reason + ", so the provider that is needed is not proven", "run the doctor where libfabric loads");
  };
  if (libfabric == nullptr) return giveUp("libfabric, which Crossdock needs between nodes, did not load");
  if (libfabric->taken.version && libfabric->taken.version < Version{{1, 17, 0}}) {
    const auto need = evidence.needFor(*libfabric);
    result.find(need ? need->severity : Severity::kNote,
                libfabric->label() + " is too old for Crossdock to use between nodes",
                "install libfabric 1.17 or later");
  }
  const Answer& answer = evidence.libraries.libfabric;
  if (answer.fate == Fate::kFailed) return giveUp("libfabric cannot be asked: " + answer.cause);
  if (!answer.done()) {
    return result.find(Severity::kError, "the process that asked libfabric for its providers " + answer.cause,
                       "run fi_info with FI_LOG_LEVEL=warn to see which provider is at fault");
  }

  const Providers providers(*libfabric, answer);
  result.state("compiled in: " + (providers.compiled.empty() ? "none" : listed(providers.compiled)));
  result.state("offered here: " + (providers.usable.empty() ? "none of efa, verbs and tcp" : listed(providers.usable)));
  for (const auto& [family, need] : {std::pair{"efa", needs.efa}, {"verbs", needs.verbs}, {"tcp", needs.tcp}}) {
    if (need) judgeProvider(evidence, providers, family, *need, result);
  }
  if (folded(evidence.value("CROSSDOCK_PROVIDER")) == "nccl")
    result.state("NCCL's transfers were not tried; `crossdock probe` on two nodes does that");
  if (needs.efa || needs.verbs || needs.tcp || evidence.value("FI_PROVIDER").empty()) return;
  const auto allowed = [&](const std::string& name) { return libfabricAllows(evidence.values, providerFamily(name)); };
  if (std::ranges::any_of(providers.usable, allowed)) return;
  result.find(Severity::kWarning, evidence.show("FI_PROVIDER") + " leaves no provider that Crossdock can use here",
              "unset it, or name one of efa, verbs and tcp that this machine has");
}

/// A plugin exports a table for each version of the interface, and NCCL holds the names of those that it tries.
void requireInterface(const Evidence& evidence, const Library& plugin, const std::string& prefix, Result& result) {
  if (!plugin.file) return;
  std::set<std::string> offered;
  for (const std::string_view name : plugin.file->exports) {
    if (name.starts_with(prefix)) offered.emplace(name);
  }
  if (offered.empty()) {
    return result.find(
        Severity::kError,
        fmt::format("{} exports no {}* symbol, so NCCL cannot use it for this", plugin.taken.path, prefix),
        "install a build that does, and name it in NCCL_NET_PLUGIN");
  }
  result.state(fmt::format("{} exports {}", plugin.label(), listed(offered)));
  const Library* nccl = evidence.libraries.find(Role::kNccl);
  std::set<std::string> taken =
      nccl != nullptr && nccl->file ? nccl->file->constantsFrom(prefix) : std::set<std::string>();
  std::erase_if(taken, [&](const std::string& name) { return !parseInteger(name.substr(prefix.size())); });
  if (taken.empty() || std::ranges::any_of(taken, [&](const std::string& name) { return offered.contains(name); }))
    return;
  result.find(Severity::kError,
              fmt::format("{} exports {}, but {} takes only {}", plugin.taken.path, listed(offered), nccl->label(),
                          listed(taken)),
              "use a plugin that was built for this NCCL");
}

void checkPlugin(const Evidence& evidence, Result& result) {
  const Library* plugin = evidence.libraries.find(Role::kNetPlugin);
  if (plugin == nullptr) return result.skip("none loaded; NCCL has its own InfiniBand and socket transports");
  requireInterface(evidence, *plugin, "ncclNetPlugin_v", result);
  if (!evidence.needs.efa || plugin->isOfiPlugin()) return;
  result.find(
      evidence.needs.efa->severity,
      fmt::format("NCCL's network plugin is {}, but {} needs aws-ofi-nccl", plugin->taken.path, evidence.needs.efa->by),
      "set NCCL_NET_PLUGIN to the path of libnccl-net-ofi.so");
}

void checkGinInNccl(const Evidence& evidence, const Library& nccl, Result& result) {
  const std::string& by = evidence.needs.gin->by;
  if (nccl.file && !nccl.file->defines("ncclDevCommCreate")) {
    return result.find(Severity::kError, fmt::format("{} has no device API, but {} needs it", nccl.label(), by),
                       "install NCCL 2.30.4 or later");
  }
  if (evidence.needs.ginType >= 4 && nccl.taken.version < Version{{2, 31, 0}}) {
    result.find(
        Severity::kError, fmt::format("{} does not have the backend of {}", nccl.label(), by),
        "install NCCL 2.31.2 or later, or set NCCL_GIN_TYPE=2; figures from one backend do not hold for another");
  }
  const std::filesystem::path folder = nccl.taken.folder();
  std::error_code failure;
  if (!exists(folder / "../include/nccl_device.h", failure) &&
      !exists(folder / "../../include/nccl_device.h", failure)) {
    result.find(Severity::kWarning,
                fmt::format("no include/nccl_device.h lies beside {}, so kernels that use GIN cannot be compiled",
                            nccl.taken.path),
                "install NCCL's headers, which DeepEP needs at run time");
  }
}

void checkGinInPlugin(const Evidence& evidence, const Library& plugin, Result& result) {
  requireInterface(evidence, plugin, "ncclGinPlugin_v", result);
  if (plugin.file && !plugin.file->constantsFrom("GDRCopy support not available at compile time").empty()) {
    result.find(Severity::kError,
                fmt::format("{} was built without GDRCopy, so NCCL's GIN type becomes NONE", plugin.taken.path),
                "rebuild it with gdrapi.h installed");
  }
  const auto nccl = evidence.versionOf("nccl");
  if (plugin.taken.version >= Version{{1, 21, 0}} && nccl && nccl < Version{{2, 31, 2}}) {
    result.find(Severity::kWarning,
                fmt::format("for GIN, {} asks for NCCL 2.31.2, but this is {}", plugin.label(), nccl->text()),
                "upgrade NCCL, or use an older plugin");
  }
}

void checkGin(const Evidence& evidence, Result& result) {
  const Needs& needs = evidence.needs;
  if (!needs.gin) return result.skip("NCCL_GIN_TYPE asks for no GPU-initiated networking");
  constexpr std::array kBackends{"CPU proxy", "GDAKI", "GPI", "EFA-GDA"};
  result.state(fmt::format("backend {}: {}", needs.ginType, kBackends.at(needs.ginType - 2)));
  if (needs.efa && needs.ginType == 3) {
    result.find(Severity::kError, needs.gin->by + " needs NVIDIA's NICs, and does not run on EFA",
                "set NCCL_GIN_TYPE to 2 or 5");
  }
  const Library* nccl = evidence.libraries.find(Role::kNccl);
  const Library* plugin = evidence.libraries.find(Role::kGinPlugin);
  if (plugin == nullptr) plugin = evidence.libraries.find(Role::kNetPlugin);
  if (nccl != nullptr) checkGinInNccl(evidence, *nccl, result);
  if (needs.efa && plugin != nullptr) checkGinInPlugin(evidence, *plugin, result);
  if (nccl == nullptr || (needs.efa && plugin == nullptr)) {
    result.leaveOpen(
        fmt::format("GIN could not be checked in full, since {} did not load", nccl == nullptr ? "NCCL" : "the plugin"),
        "mend what the libraries check reports, and run doctor again");
  }
}

void checkQueuePairs(const Evidence& evidence, Result& result) {
  constexpr std::int64_t kRingSlots = 128;
  constexpr std::int64_t kValidated = 2;
  if (!evidence.needs.efa || evidence.needs.ginType != 2)
    return result.skip("limited only on EFA with GIN's CPU proxy");
  const auto given = parseInteger(evidence.value("EP_NUM_QPS"));
  const auto sms = parseInteger(evidence.value("EP_NUM_SMS"));
  if (!given && !sms) return result.skip("EP_NUM_QPS and EP_NUM_SMS are unset; Crossdock itself needs neither");
  // DeepEP's own choice: 16 for each SM and one more. With the SMs left to it too, it takes the most.
  const std::int64_t automatic = sms > 0 ? 16 * std::min(*sms, kRingSlots / 16) + 1 : kRingSlots + 1;
  const std::int64_t count = given > 0 ? *given : automatic;
  const std::string source = given > 0 ? evidence.show("EP_NUM_QPS") : "DeepEP's automatic sizing";
  result.state(fmt::format("{} from {}", count, source));
  if (count <= kValidated) return;
  result.find(count > kRingSlots ? Severity::kError : Severity::kNote,
              fmt::format("{} gives {} queue pairs, {}", source, count,
                          count > kRingSlots ? "which overflows the plugin's ring of 128 requests"
                                             : "but only 2 have been validated on EFA"),
              "set EP_NUM_QPS=2, and pass combine the same EP_NUM_SMS as dispatch");
}

void checkVersions(const Evidence& evidence, Result& result) {
  if (!evidence.profile) return result.skip("no --profile");
  if (evidence.profile->floors.empty()) return result.skip("the profile sets no floors");
  for (const auto& [component, floor] : evidence.profile->floors) {
    if (evidence.flags.image && component == "efa-driver") continue;
    const auto version = evidence.versionOf(component);
    const std::string wanted =
        fmt::format("profile {} needs {} {} or later", evidence.profile->name, component, floor.text());
    result.state(fmt::format("{} {} (at least {})", component, version ? version->text() : "unknown", floor.text()));
    if (!version) {
      result.leaveOpen(wanted + ", but it is absent or does not tell its version", "install it, as a numbered release");
    } else if (version < floor) {
      result.find(Severity::kError, fmt::format("{}, but this is {}", wanted, version->text()),
                  fmt::format("upgrade {}{}", component, component == "efa-driver" ? " on the host" : ""));
    }
  }
}

}  // namespace

std::vector<Check> stackChecks() {
  return {{"providers", checkProviders},
          {"network-plugin", checkPlugin},
          {"gin", checkGin},
          {"queue-pairs", checkQueuePairs},
          {"versions", checkVersions}};
}

}  // namespace crossdock::tools::doctor
