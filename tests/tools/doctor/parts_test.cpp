// The table of variables, the reading of a machine, and the parsers, which must survive any bytes.

#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>

#include "common/machine/nccl_conf.hpp"
#include "common/text.hpp"
#include "inspect/doctor/search.hpp"

#include "site.hpp"

namespace crossdock::tools {
namespace {

using namespace doctor;

/// Takes NAME=value with spaces between.
std::vector<std::string> problemsOf(const std::string& assignments, const InstalledReaders& installed = {}) {
  VariableValues values;
  for (const std::string& one : splitList(assignments, ' '))
    values[one.substr(0, one.find('='))] = one.substr(one.find('=') + 1);
  std::vector<std::string> lines;
  for (const VariableProblem& problem : checkVariables(values, installed)) {
    lines.push_back(std::string(nameOf(problem.severity)) + ' ' + problem.message);
  }
  return lines;
}

std::string bytesOf(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

/// Changes a few bytes from `start` on, often to the values that break sums, and sometimes cuts the end off.
std::string mutated(std::string bytes, std::mt19937& random, std::size_t start = 0) {
  for (auto count = 1 + random() % 8; count > 0; --count) {
    const std::size_t at = start + random() % (bytes.size() - start);
    const std::size_t run = std::min<std::size_t>(std::size_t{1} << random() % 4, bytes.size() - at);
    const auto value = static_cast<char>(random() % 2 == 0 ? random() : random() % 2 * 0xff);
    bytes.replace(at, run, run, value);
  }
  if (random() % 16 == 0) bytes.resize(random() % bytes.size());
  return bytes;
}

TEST(Variables, EachRuleHasAFaultAndATwin) {
  struct Rule {
    const char *fault, *problem, *twin;
  };
  for (const auto& [fault, problem, twin] : {
           Rule{"NCCL_MIN_NCHANNELS=8 NCCL_MAX_NCHANNELS=4", "warning * exceeds",
                "NCCL_MIN_NCHANNELS=8 NCCL_MAX_NCHANNELS=8"},
           Rule{"NCCL_IB_DISABLE=1 NCCL_NET=IB", "error NCCL_NET=IB", "NCCL_IB_DISABLE=1 NCCL_NET=Socket"},
           Rule{"NCCL_IB_DISABLE=1 NCCL_IB_HCA=mlx5", "NCCL_IB_HCA=mlx5 has no effect",
                "NCCL_IB_DISABLE=0 NCCL_IB_HCA=mlx5"},
           Rule{"NCCL_NET_PLUGIN=none OFI_NCCL_PROTOCOL=RDMA", "has no effect",
                "NCCL_NET_PLUGIN=none OFI_NCCL_VERSION=1"},
           Rule{"NCCL_GIN_TYPE=5", "error * EFA-GDA", "NCCL_GIN_TYPE=5 NCCL_SYM_GIN_KERNELS_ENABLE=0"},
           Rule{"NCCL_GIN_TYPE=2 NCCL_GIN_ENABLE=0", "note * turns GIN off", "NCCL_GIN_TYPE=2 NVSHMEM_VERSION=3"},
           Rule{"FI_EFA_MTU_SIZE=1", "error * abort", "FI_EFA_CQ_SIZE=1"},
           Rule{"FI_PROVIDER=^tcp CROSSDOCK_PROVIDER=TCP", "error * hides", "FI_PROVIDER=^net CROSSDOCK_PROVIDER=tcp"},
           Rule{"FI_PROVIDER=tcp FI_EFA_FORK_SAFE=1", "leaves EFA out",
                "FI_PROVIDER=tcp;ofi_rxm CROSSDOCK_PROVIDER=tcp"},
           Rule{"FI_PROVIDER=verbs;ofi_rxm CROSSDOCK_PROVIDER=verbs", "error * hides",
                "FI_PROVIDER=verbs CROSSDOCK_PROVIDER=verbs"},
           Rule{"FI_PROVIDER=efa RDMAV_FORK_SAFE=1", "warning RDMAV_FORK_SAFE", "RDMAV_FORK_SAFE=1"},
           Rule{"FI_PROVIDER=efa NCCL_BUFFSIZE=1", "note NCCL_BUFFSIZE", "NCCL_BUFFSIZE=1"},
           Rule{"NCCL_IB_RETRY_CNT=13", "out of range", "NCCL_IB_RETRY_CNT=7"},
           Rule{"NCCL_P2P_DISABLE=true", "not the number", "NCCL_P2P_DISABLE=1"},
           Rule{"NCCL_DEBUG='INFO'", "quotes", "PS1='x'"},
           Rule{"nccl_debug=1", "nccl_debug is not", "RCCL_DEBUG=1 TORCH_NCCL_DEBUG=1 NCCL_HOME=x FI_CXI_ODP=1"},
       }) {
    const auto problems = problemsOf(fault);
    EXPECT_EQ(problems.size(), 1U) << fault;
    EXPECT_TRUE(anyMatches(problems, problem)) << fault;
    EXPECT_EQ(joined(problemsOf(twin), "\n"), "");
  }
}

TEST(Variables, NearestName) {
  for (const auto& [typed, meant] : {std::pair{"NCCL_DEUBG", "NCCL_DEBUG"},
                                     {"NCCL_DISABLE_P2P", "NCCL_P2P_DISABLE"},
                                     {"NCCL_TIMEOUT", "NCCL_IB_TIMEOUT"},
                                     {"FI_EFA_USE_DEV_RDMA", "FI_EFA_USE_DEVICE_RDMA"},
                                     {"CROSSDOCK_NIC", "CROSSDOCK_NICS"},
                                     {"NCCL_MAKE_IT_FASTER", ""}}) {
    EXPECT_EQ(nearestVariable(typed).value_or(""), meant);
  }
  EXPECT_FALSE(nearestVariable("NCCL_" + std::string(100'000, 'A')));
}

TEST(Variables, ANameCountsOnlyForTheReleasesThatReadIt) {
  struct Name {
    Reader reader;
    const char *name, *readBy, *ignoredBy;
  };
  for (const auto& [reader, name, readBy, ignoredBy] : {
           Name{Reader::kNccl, "NCCL_GIN_PLUGIN", "2.30.4", "2.28.9"},
           Name{Reader::kNccl, "NCCL_GIN_NCONTEXTS", "2.28.9", "2.30.4"},
           Name{Reader::kNccl, "NCCL_RMA_PLUGIN", "2.30.7", "2.30.4"},
           Name{Reader::kNccl, "NCCL_SHM_USE_CUDA_MEMCPY", "2.30.4", "2.30.7"},
           Name{Reader::kNccl, "NCCL_NET_GDR_MLOPART", "2.30.7", "2.32.3"},
           Name{Reader::kNccl, "NCCL_RUN_DIAGNOSTICS", "2.32.3", "2.30.7"},
           Name{Reader::kOfiPlugin, "OFI_NCCL_GDAKI_EFA_HW_COUNTER", "1.21.1", "1.20"},
           Name{Reader::kOfiPlugin, "OFI_NCCL_GIN_STRONG_SIGNAL", "1.20", "1.21.1"},
       }) {
    const std::string assignment = std::string(name) + "=1";
    EXPECT_EQ(joined(problemsOf(assignment), "\n"), "");
    EXPECT_EQ(joined(problemsOf(assignment, {{reader, {.version = Version::parse(readBy)}}}), "\n"), "");
    EXPECT_TRUE(anyMatches(problemsOf(assignment, {{reader, {.version = Version::parse(ignoredBy)}}}),
                           "has no effect: the installed"))
        << name;
  }
  EXPECT_EQ(
      joined(
          problemsOf("FI_EFA_USE_DEVICE_RDMA=1 FI_TCP_IFACE=lo FI_MR_CACHE_MONITOR=disabled NCCL_FASTRAK_NUM_FLOWS=2"),
          "\n"),
      "");
}

TEST(Variables, VersionsCompareByNumber) {
  EXPECT_LT(Version::parse("2.9.9"), Version::parse("v2.30"));
  EXPECT_EQ(Version::parse("3.3.0g").value_or(Version{}).text(), "3.3");
  for (const char* text : {"", "git-9c44d34", "-1", "99999999999"}) EXPECT_FALSE(Version::parse(text)) << text;
}

TEST(MachineFiles, BondsGidsAndGpusAreRead) {
  const Site site("roce");
  const Machine machine = readMachine(site.root());
  const auto bond = std::find_if(machine.interfaces.begin(), machine.interfaces.end(),
                                 [](const Interface& each) { return each.name == "bond1"; });
  ASSERT_NE(bond, machine.interfaces.end());
  EXPECT_EQ(bond->megabits, 400'000U);
  EXPECT_EQ(bond->busAddress, "0000:11:00.0");
  EXPECT_EQ(machine.portsOf(LinkLayer::kRoce).at(1).bestGid.value_or(RoceGid{}).index, 3);
  EXPECT_EQ(machine.gpus.at(1).model, "NVIDIA H200");
  EXPECT_EQ(readMachine(Site("infiniband").root()).rdmaPorts.at(0).device, "mlx5_2");
}

TEST(MachineFiles, SurviveMutation) {
  const Site site("roce");
  std::vector<std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(site.root())) {
    if (entry.is_regular_file() && entry.file_size() > 0) files.push_back(entry.path());
  }
  std::sort(files.begin(), files.end());
  std::mt19937 random(3);
  for (const std::string& file : files) {
    const std::string bytes = mutated(bytesOf(file), random);
    std::ofstream(file, std::ios::binary) << bytes;
    const Machine machine = readMachine(site.root());
    ASSERT_EQ(machine.rdmaPorts.size(), 2U) << file;
    for (const RdmaPort& port : machine.rdmaPorts)
      ASSERT_TRUE(port.gigabits >= 0 && (!port.bestGid || port.bestGid->routable));
  }
}

TEST(ElfFiles, AreReadAndSurviveMutation) {
  const std::string path = CROSSDOCK_FAKES "/plugin/lib/libnccl-net-ofi.so";
  const ElfFile plugin = ElfFile::read(path).value_or(ElfFile{});
  EXPECT_EQ(plugin.soname + ' ' + plugin.needed.at(0), "libnccl-net-ofi.so libfabric.so.1");
  EXPECT_TRUE(plugin.runpath.ends_with("/fabric/lib") && plugin.rpath.empty());
  EXPECT_TRUE(plugin.defines("ncclGinPlugin_v13") && !plugin.defines("ncclGinPlugin_v1") &&
              !plugin.defines("__cxa_finalize"));
  EXPECT_EQ(plugin.constantsFrom("aws-"), std::set<std::string>{"aws-ofi-nccl 1.99.1"});
  for (const char* other : {"/", "/dev/zero", "/proc/self/status", "/none"}) EXPECT_FALSE(ElfFile::read(other));

  constexpr int kRounds = 600;
  constexpr std::size_t kSectionTable = 2048;
  const std::string original = bytesOf(CROSSDOCK_FAKES "/nvshmem/lib/libnvshmem_host.so.3");
  const TempFile file;
  std::mt19937 random(1);
  int read = 0;
  for (int round = 0; round < kRounds; ++round) {
    // The header and the tables are at the two ends.
    std::string bytes = mutated(original, random, round % 3 == 0 ? original.size() - kSectionTable : 0);
    if (round % 3 == 1) bytes = mutated(original.substr(0, kSectionTable), random) + original.substr(kSectionTable);
    std::ofstream(file.path(), std::ios::binary) << bytes;
    const auto elf = ElfFile::read(file.path());
    read += elf && elf->defines("NVSHMEM_3.7") && elf->constantsFrom("NCCL_").empty() ? 1 : 0;
  }
  EXPECT_GT(read, kRounds / 10);
  EXPECT_LT(read, kRounds - kRounds / 10);
}

TEST(LoaderSearch, FindsTheCLibraryThatThisProcessGot) {
  Dl_info loaded{};
  ASSERT_NE(dladdr(reinterpret_cast<void*>(&getpid), &loaded), 0);
  const std::vector<Copy> copies = Search({}).copiesOf("libc.so.6");
  ASSERT_FALSE(copies.empty());
  EXPECT_EQ(copies[0].path, realPath(loaded.dli_fname));
  EXPECT_EQ(copies[0].route, std::filesystem::exists("/etc/ld.so.cache") ? Route::kCache : Route::kSystem);
}

TEST(NcclConfs, NameTheCauseAndSurviveMutation) {
  using namespace std::string_literals;
  for (const auto& [text, cause] : {std::pair{"\xef\xbb\xbfNCCL_A=1"s, "line 1 * byte-order mark"},
                                    {"\xff\xfeN\0C\0"s, "UTF-16"},
                                    {"NCCL_A=1\rNCCL_B=2\r"s, "carriage returns"},
                                    {"\nNCCL_A = 1"s, "line 2 * more than a name"},
                                    {"Settings"s, "no ="}}) {
    NcclConf conf;
    parseNcclConf(text, "f", conf);
    EXPECT_TRUE(anyMatches(conf.flaws, cause));
    EXPECT_TRUE(conf.values.empty());
  }
  std::mt19937 random(4);
  for (int round = 0; round < 2000; ++round) {
    NcclConf conf;
    parseNcclConf(mutated("# Site\nNCCL_DEBUG=WARN\n\nNCCL_SOCKET_IFNAME==eth0\nNCCL_DEBUG=INFO\n", random), "f", conf);
    for (const auto& entry : conf.values) ASSERT_TRUE(isVariableName(entry.first));
  }
}

}  // namespace
}  // namespace crossdock::tools
