#include "site.hpp"

#include <fmt/core.h>

#include <cstdlib>
#include <filesystem>

#include "common/document/document.hpp"
#include "common/text.hpp"
#include "inspect/environment/resolve.hpp"

namespace crossdock::tools {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> partsOf(std::string_view text, std::string_view separator) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find(separator), text.size());
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + separator.size(), text.size()));
  }
  return parts;
}

}  // namespace

Site::Site(const std::string& profile) : words_{"doctor", "--root", root(), "--load-timeout", "120"} {
  clearenv();
  setenv("PATH", "/nonexistent", 1);  // With no variable at all, `environ` is null.
  change("HOME=~/home | /sys/class/net/lo/operstate<unknown | /sys/class/dmi/id/product_name<ThinkPad");
  change("LD_LIBRARY_PATH=@/gdrcopy/lib | ^nccl | ^plugin | CROSSDOCK_LIBFABRIC=@/fabric/lib/libfabric.so.1");
  change("/proc/self/limits<Max locked memory         8388608    8388608    bytes | /proc/self/status<CapEff:\t0000");
  addInterface("eth0", "0000:00:05.0");
  if (profile.empty()) return;

  for (const char* gpu : {"0000:53:00.0", "0000:64:00.0"}) {
    change(
        fmt::format("/sys/bus/pci/devices/{0}/vendor<0x10de | /sys/bus/pci/devices/{0}/class<0x030200 | "
                    "/proc/driver/nvidia/gpus/{0}/information<Model: \t\t NVIDIA H200",
                    gpu));
  }
  change(
      "/dev/nvidiactl< | /dev/infiniband/uverbs0< | /proc/self/limits<Max locked memory  unlimited  unlimited  bytes");
  if (profile.starts_with("aws")) {
    for (const char* device : {"rdmap85s0", "rdmap110s0"}) addPort(device, "Unspecified", "200");
    change(
        "/sys/class/dmi/id/product_name<p5en.48xlarge | /sys/module/efa/version<3.3.0g | /dev/gdrdrv< | "
        "/sys/module/gdrdrv/version<2.5 | /opt/amazon/efa_installed_packages<# EFA installer version: 1.50.0");
  } else if (profile == "infiniband") {
    for (const char* device : {"mlx5_2", "mlx5_10"}) addPort(device, "InfiniBand", "400");
  } else if (profile == "roce") {
    addRoce();
  }
  for (const auto& [name, given] :
       resolveEnvironment({}, {.profile = loadProfile(profile), .root = root()}).environment) {
    variables_[name] = given.text;
  }
  change("--profile " + profile);
}

void Site::addInterface(const std::string& name, const std::string& busAddress) {
  change(
      fmt::format("/sys/class/net/{0}/operstate<up | /sys/class/net/{0}/speed<200000 | /sys/devices/{1}/vendor<0x15b3",
                  name, busAddress));
  fs::create_directory_symlink(root() + "/sys/devices/" + busAddress, root() + "/sys/class/net/" + name + "/device");
}

void Site::addPort(const std::string& device, const std::string& layer, const std::string& rate) {
  change(fmt::format("{0}/state<4: ACTIVE | {0}/link_layer<{1} | {0}/rate<{2} Gb/sec (4X HDR)",
                     "/sys/class/infiniband/" + device + "/ports/1", layer, rate));
}

void Site::addRoce() {
  for (const int n : {0, 1}) {
    addInterface(fmt::format("ens{}f0", n), fmt::format("0000:1{}:00.0", n));
    addInterface(fmt::format("ens{}f1", n), fmt::format("0000:1{}:00.1", n));
    change(fmt::format(
        "{0}/operstate<up | {0}/bonding/slaves<ens{1}f0 ens{1}f1 | {0}/lower_ens{1}f0< | {0}/lower_ens{1}f1<",
        fmt::format("/sys/class/net/bond{}", n), n));
    addPort(fmt::format("mlx5_bond_{}", n), "Ethernet", "200");
    for (const int index : {0, 1, 2, 3}) {
      change(
          fmt::format("{0}/gids/{1}<{2} | {0}/gid_attrs/types/{1}<{3} | {0}/gid_attrs/ndevs/{1}<bond{4}",
                      fmt::format("/sys/class/infiniband/mlx5_bond_{}/ports/1", n), index,
                      index < 2 ? "fe80:0000:0000:0000:0000:00ff:fe00:0001" : "0000:0000:0000:0000:0000:ffff:0a00:0001",
                      index % 2 == 0 ? "IB/RoCE v1" : "RoCE v2", n));
    }
  }
}

std::string Site::expand(std::string_view text) const {
  static const std::string fakes = fs::canonical(CROSSDOCK_FAKES);
  std::string result;
  for (const char c : text) result += c == '@' ? fakes : c == '~' ? fs::canonical(root()).string() : std::string(1, c);
  return result;
}

Site& Site::change(std::string_view changes) {
  for (const std::string& one : partsOf(changes, " | ")) {
    if (one.starts_with("--")) {
      for (const std::string& word : partsOf(one, " ")) words_.push_back(expand(word));
    } else if (one.starts_with("-/")) {
      EXPECT_GT(fs::remove_all(root() + one.substr(1)), 0U) << one;
    } else if (one.starts_with('-')) {
      EXPECT_EQ(variables_.erase(one.substr(1)), 1U) << one;
    } else if (one.starts_with('^')) {
      variables_["LD_LIBRARY_PATH"].insert(0, expand("@/" + one.substr(1) + "/lib:"));
    } else if (one.starts_with('/')) {
      root_.write(one.substr(1, one.find('<') - 1), one.substr(one.find('<') + 1) + '\n');
    } else {
      variables_[one.substr(0, one.find('='))] = expand(one.substr(one.find('=') + 1));
    }
  }
  return *this;
}

std::unique_ptr<Program> Site::start(const Variables& more, bool json) const {
  Variables variables = variables_;
  variables.insert(more.begin(), more.end());
  std::vector<std::string> words = words_;
  if (json) words.emplace_back("--json");
  return std::make_unique<Program>(words, variables);
}

std::vector<std::string> findingsIn(const Ended& ended) {
  std::vector<std::string> lines;
  const Node report = parseJson(ended.out, Place::of("the report; " + ended.err));
  for (const Node& finding : report.require("findings").items()) {
    const auto field = [&](const char* key) { return finding.require(key).text(); };
    EXPECT_FALSE(field("remedy").empty()) << field("message");
    lines.push_back(fmt::format("{} {}: {} => {}", field("unverified") == "true" ? "unverified" : field("severity"),
                                field("check"), field("message"), field("remedy")));
  }
  return lines;
}

::testing::AssertionResult anyMatches(const std::vector<std::string>& lines, const std::string& pattern) {
  for (const std::string& line : lines) {
    std::size_t at = 0;
    for (const std::string& part : partsOf(pattern, " * ")) at = line.find(part, at);
    if (at != std::string::npos) return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "looked for \"" << pattern << "\" in:\n" << joined(lines, "\n");
}

}  // namespace crossdock::tools
