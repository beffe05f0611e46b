#include <fmt/core.h>

#include <filesystem>

#include "common/document/document.hpp"
#include "common/text.hpp"
#include "inspect/environment/resolve.hpp"
#include "mutation.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

/// A node's sysfs.
class FakeNode : public TempFolder {
 public:
  void addInterface(const std::string& name, const std::string& bus) const {
    const std::string device = "sys/devices/pci0000:00/0000:" + bus;
    write(device + "/uevent", "PCI_SLOT_NAME=0000:" + bus + "\n");
    write("sys/class/net/" + name + "/operstate", "up\n");
    std::filesystem::create_directory_symlink(path() + "/" + device, path() + "/sys/class/net/" + name + "/device");
  }

  void addPort(const std::string& port, const std::string& layer, const std::string& state = "4: ACTIVE") const {
    write("sys/class/infiniband/" + port + "/link_layer", layer + "\n");
    write("sys/class/infiniband/" + port + "/state", state + "\n");
    write("sys/class/infiniband/" + port + "/rate", "400 Gb/sec (4X NDR)\n");
  }

  /// With link-local GIDs at 0 and 1, and routable ones at `index` - 1 and, as RoCE v2, at `index`.
  void addRoce(const std::string& device, int index) const {
    addPort(device + "/ports/1", "Ethernet");
    const std::string port = "sys/class/infiniband/" + device + "/ports/1";
    for (const int at : {0, 1, index - 1, index}) {
      write(fmt::format("{}/gids/{}", port, at), at < 2 ? "fe80::1\n" : "::ffff:0a00:0001\n");
      write(fmt::format("{}/gid_attrs/types/{}", port, at), at == 1 || at == index ? "RoCE v2\n" : "IB/RoCE v1\n");
      write(fmt::format("{}/gid_attrs/ndevs/{}", port, at), "eth0\n");
    }
  }

  void makeA3Mega() const {
    addInterface("enp0s12", "00:0c.0");
    for (const int bus : {0x06, 0x07, 0x0d, 0x0e, 0x86, 0x87, 0x8d, 0x8e}) {
      addInterface(fmt::format("enp{}s0", bus), fmt::format("{:02x}:00.0", bus));
    }
    write("var/lib/tcpxo/lib64/a3plus_guest_config.textproto");
    write("var/lib/tcpxo/lib64/a3plus_tuner_config.textproto");
  }

  [[nodiscard]] Resolved resolve(const std::string& profile, const Variables& own = {}) const {
    Environment inherited;
    for (const auto& [name, value] : own) inherited[name] = {value, std::string(kUserOrigin)};
    return resolveEnvironment(inherited, {.profile = loadProfile(profile), .root = path()});
  }
};

std::string valueOf(const Resolved& resolved, const std::string& name) {
  const Given* value = findVariable(resolved.environment, name);
  return value == nullptr ? "(unset)" : value->text;
}

std::string notesOf(const Resolved& resolved) { return joined(resolved.notes, "\n"); }

TEST(Profiles, EachPinsTheProvider) {
  const Variables providers{{"aws-efa", "efa"},    {"aws-efa-gda", "efa"}, {"aws-efa-nogin", "efa"},
                            {"gcp-tcpxo", "nccl"}, {"roce", "verbs"},      {"infiniband", "verbs"},
                            {"tcp", "tcp"}};
  ASSERT_EQ(builtInProfiles().size(), providers.size());
  for (const Profile& profile : builtInProfiles()) {
    EXPECT_EQ(valueOf(FakeNode().resolve(profile.name, {{"CROSSDOCK_PROVIDER", " "}}), "CROSSDOCK_PROVIDER"),
              providers.at(profile.name));
  }
}

TEST(Profiles, RoceFindsTheNodesOwnDevicesAndGid) {
  const FakeNode node;
  for (const char* device : {"mlx5_10", "mlx5_2"}) node.addRoce(device, 5);
  node.addPort("mlx5_3/ports/1", "Ethernet");  // Without an address.
  node.addRoce("mlx5_4", 3);
  node.addPort("mlx5_4/ports/1", "Ethernet", "1: DOWN");
  node.addPort("mlx5_5/ports/1", "InfiniBand");
  Resolved resolved = node.resolve("roce");
  EXPECT_EQ(valueOf(resolved, "NCCL_IB_HCA"), "=mlx5_2,mlx5_10");
  EXPECT_EQ(valueOf(resolved, "NCCL_IB_GID_INDEX"), "5");
  EXPECT_EQ(resolved.environment.at("NCCL_IB_HCA").origin, "profile roce, found on this node");
  EXPECT_EQ(notesOf(resolved), "");

  node.addRoce("mlx5_6", 3);
  resolved = node.resolve("roce");
  EXPECT_EQ(valueOf(resolved, "NCCL_IB_GID_INDEX"), "(unset)");
  EXPECT_TRUE(contains(notesOf(resolved), "number 5 on mlx5_2 but 3 on mlx5_6"));
}

TEST(Profiles, InfinibandLeavesOutEthernetAndDeadPorts) {
  const FakeNode node;
  node.addRoce("mlx5_bond_0", 3);
  EXPECT_TRUE(contains(notesOf(node.resolve("infiniband")), "NCCL_IB_HCA is not set: this node has no active Infini"));
  node.addPort("mlx4_0/ports/1", "InfiniBand", "1: DOWN");
  node.addPort("mlx4_0/ports/2", "InfiniBand");
  node.addPort("mlx5_1/ports/1", "InfiniBand");
  EXPECT_EQ(valueOf(node.resolve("infiniband"), "NCCL_IB_HCA"), "=mlx4_0:2,mlx5_1");
}

TEST(Profiles, TcpxoFindsItsNicsByBusAndItsLibraries) {
  const FakeNode node;
  EXPECT_EQ(valueOf(node.resolve("gcp-tcpxo"), "LD_LIBRARY_PATH"), "(unset)");
  node.makeA3Mega();
  const Resolved resolved = node.resolve("gcp-tcpxo", {{"LD_LIBRARY_PATH", ":/mine::/var/lib/tcpxo/lib64:"}});
  EXPECT_EQ(valueOf(resolved, "NCCL_FASTRAK_IFNAME"),
            "enp6s0,enp7s0,enp13s0,enp14s0,enp134s0,enp135s0,enp141s0,enp142s0");
  EXPECT_EQ(valueOf(resolved, "NCCL_FASTRAK_CTRL_DEV"), "enp0s12");
  EXPECT_EQ(valueOf(resolved, "LD_LIBRARY_PATH"), "/var/lib/tcpxo/lib64:/mine");
  EXPECT_EQ(valueOf(node.resolve("gcp-tcpxo", {{"NCCL_LIB_DIR", "/l"}}), "NCCL_TUNER_CONFIG_PATH"),
            "/l/a3plus_tuner_config.textproto");
}

TEST(Profiles, EfaTakesThePluginThatIsInstalledAndTheUsersValues) {
  const FakeNode node;
  EXPECT_EQ(valueOf(node.resolve("aws-efa"), "NCCL_NET_PLUGIN"), "libnccl-net-ofi.so");
  node.write("opt/aws-ofi-nccl/lib/libnccl-net-ofi.so");
  const Resolved resolved = node.resolve("aws-efa-gda", {{"NCCL_HOME", "/n"}, {"NCCL_GIN_TYPE", "2"}});
  EXPECT_EQ(valueOf(resolved, "NCCL_GIN_PLUGIN"), "/opt/aws-ofi-nccl/lib/libnccl-net-ofi.so");
  EXPECT_EQ(valueOf(resolved, "LD_PRELOAD"), "/n/lib/libnccl.so.2");
  EXPECT_EQ(valueOf(resolved, "NCCL_GIN_TYPE"), "2");
  EXPECT_EQ(notesOf(resolved), "your NCCL_GIN_TYPE=\"2\" wins over \"5\" from profile aws-efa-gda");
}

TEST(Profiles, ApplyingOneTwiceChangesNothing) {
  const FakeNode node;
  node.makeA3Mega();
  for (const Profile& profile : builtInProfiles()) {
    const EnvironmentRequest request{.profile = profile, .deterministic = true, .root = node.path()};
    const Resolved once = resolveEnvironment({{"LD_LIBRARY_PATH", {"/mine", "user"}}}, request);
    EXPECT_TRUE(once.violations.empty()) << profile.name;
    EXPECT_EQ(entriesOf(resolveEnvironment(once.environment, request).environment), entriesOf(once.environment));
  }
}

const std::string kSiteProfile = R"(format_version: 1
extends: roce
description: Our site
env:
  NCCL_IB_TIMEOUT: 020
  NCCL_IB_RETRY_CNT: null
  NCCL_IB_GID_INDEX: 7
  LITERAL: ${SITE}/$$
derived:
  SECOND: ${FIRST}/b
  FIRST: ${SITE}/a$$
  NEVER: ${ABSENT}
prepend:
  LD_LIBRARY_PATH: ["${SITE}/lib", /opt/lib]
discover:
  TOOL: [/no/tool, /opt/tool]
  DEVICES: roce-devices
floors: {nccl: 2.30}
required_paths: [/dev/gdrdrv]
)";

TEST(UsersProfile, ExtendsOverridesAndRefers) {
  const FakeNode node;
  node.addRoce("mlx5_0", 3);
  node.write("opt/tool");
  node.write("profiles/site.yaml", kSiteProfile);
  const std::string path = node.write("profiles/team/a.yaml", "\ufeffextends: ../site.yaml\r\nenv:\r\n  SITE: /s\r\n");
  const Resolved resolved = node.resolve(path);
  const Variables expected{{"CROSSDOCK_PROVIDER", "verbs"},
                           {"NCCL_IB_TIMEOUT", "020"},
                           {"NCCL_IB_RETRY_CNT", "(unset)"},
                           {"NCCL_IB_GID_INDEX", "7"},
                           {"LITERAL", "${SITE}/$$"},
                           {"SECOND", "/s/a$/b"},
                           {"NEVER", "(unset)"},
                           {"LD_LIBRARY_PATH", "/s/lib:/opt/lib"},
                           {"TOOL", "/opt/tool"},
                           {"DEVICES", "=mlx5_0"}};
  for (const auto& [name, value] : expected) EXPECT_EQ(valueOf(resolved, name), value) << name;
  EXPECT_EQ(notesOf(resolved), "NEVER is not set: ABSENT is unset");
  EXPECT_EQ(loadProfile(path).floors.at("nccl"), (Version{{2, 30, 0}}));
  EXPECT_TRUE(contains(notesOf(node.resolve(node.write("b.yaml", "env: {A: 1}"))), "does not pin CROSSDOCK_PROVIDER"));
}

TEST(UsersProfile, ABrokenOneGetsItsFileLineAndCause) {
  const TempFolder folder;
  folder.write("other.yaml", "extends: p.yaml\n");
  const Variables cases{{"env: {A: 1}\nenvs: {}\n", "p.yaml, line 2: \"envs\" is not one of"},
                        {"env:\n  A-B: 1\n", "p.yaml, line 2: \"A-B\" is no variable's name"},
                        {"env:\n  A: 1\n  A: 2\n", "p.yaml, line 3"},
                        {"env:\n  A: [1]\n", "p.yaml, line 2: \"A\" is a list"},
                        {"env:\n  A:\n", "A has no value"},
                        {"env:\n  A: \"a\\0b\"\n", "NUL"},
                        {"env:\n  A: " + std::string(140'000, 'x'), "128 KiB"},
                        {"env: HF_TOKEN=hunter2\n", "env is not a map"},
                        {"export HF_TOKEN=hunter2\n", "use --source"},
                        {"format_version: 2\n", "the only format"},
                        {"floors: {nccl: new}\n", "a version"},
                        {"discover: {A: gpus}\n", "roce-devices"},
                        {"extends: aws\n", "p.yaml, line 1: \"aws\" is neither a file nor a built-in profile"},
                        {"extends: other.yaml\n", "other.yaml, line 1: extending \"p.yaml\" makes a cycle"}};
  for (const auto& [text, message] : cases) {
    const Ended ended = run("env --profile " + folder.write("p.yaml", text));
    EXPECT_EQ(ended.exit, 64) << message;
    EXPECT_TRUE(contains(ended.err, message));
    EXPECT_FALSE(contains(ended.err, "hunter2"));
  }
  std::string doubling = "env: {V0: x}\nderived:\n";
  for (int i = 1; i < 64; ++i) doubling += fmt::format("  V{0}: ${{V{1}}}${{V{1}}}\n", i, i - 1);
  EXPECT_TRUE(contains(run("env --profile " + folder.write("p.yaml", doubling)).err, "128 KiB"));
}

TEST(UsersProfile, MutationsResolveOrAreRefusedByName) {
  const FakeNode node;
  Random random(6, Stream::kRows);
  int refused = 0;
  constexpr int kRounds = 400;
  for (int round = 0; round < kRounds; ++round) {
    const std::string path = node.write("p.yaml", mutated(kSiteProfile, random));
    const std::string error = errorOf([&] {
      for (const std::string& name : node.resolve(path, {{"SITE", "/s"}}).managed) EXPECT_TRUE(isVariableName(name));
    });
    if (error.empty()) continue;
    ++refused;
    EXPECT_TRUE(contains(error, path + ", line "));
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kRounds);
}

/// Doctor's other checks are about the machine, which here has neither the devices nor the libraries.
void expectNoFindingAboutVariables(const std::string& profile, const FakeNode& node, const Variables& own = {}) {
  const std::string flags = " --json --deterministic --root " + node.path();
  Variables printed;
  const Node output = parseJson(run("env --profile " + profile + flags, own).out, Place::of("env"));
  for (const Node& entry : output.require("variables").entries()) printed[entry.key()] = entry.require("value").text();

  // The machine's own libfabric takes a second to start, and is not on trial.
  printed["CROSSDOCK_LIBFABRIC"] = "/dev/null";
  const Node report = parseJson(run("doctor" + flags, printed).out, Place::of("doctor"));
  for (const char* check : {"unknown-variables", "inert-variables", "conflicts", "values", "paths", "determinism"}) {
    EXPECT_TRUE(contains(writeJson(report.require("checks")), fmt::format("\"{}\"", check)));
    for (const Node& finding : report.require("findings").items()) {
      if (finding.require("check").text() != check) continue;
      for (const auto& [name, value] : printed)
        EXPECT_FALSE(contains(finding.require("message").text(), name)) << profile;
    }
  }
}

TEST(Profiles, TheirOutputDrawsNoFindingFromDoctor) {
  const FakeNode equipped;
  equipped.makeA3Mega();
  equipped.addRoce("mlx5_0", 3);
  equipped.addPort("mlx5_1/ports/1", "InfiniBand");
  equipped.write("dev/aperture_devices/0");
  // The loader knows nothing of --root.
  const std::string libraries = equipped.path() + "/var/lib/tcpxo/lib64";
  std::filesystem::create_symlink(std::filesystem::canonical("/proc/self/exe"), libraries + "/libnccl-tuner.so");
  for (const Profile& profile : builtInProfiles()) {
    expectNoFindingAboutVariables(profile.name, FakeNode());
    expectNoFindingAboutVariables(profile.name, equipped,
                                  profile.fabric == Fabric::kTcpxo
                                      ? Variables{{"NCCL_LIB_DIR", libraries}, {"LD_LIBRARY_PATH", ""}}
                                      : Variables{});
  }
}

}  // namespace
}  // namespace crossdock::tools
