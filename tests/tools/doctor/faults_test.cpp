// Each case plants one fault in a healthy site and runs the real program. A case that expects no finding is a twin:
// it comes near a fault, or cures one, and must pass in silence.

#include "common/text.hpp"
#include "site.hpp"

namespace crossdock::tools {
namespace {

struct Case {
  const char* name;
  const char* profile;
  const char* changes;
  const char* finding = nullptr;  ///< Its first word is the worst severity in the report.
};

void PrintTo(const Case& each, std::ostream* out) { *out << each.name; }

#define EFA_PORT "/sys/class/infiniband/rdmap85s0/ports/1"
#define ROCE_PORT "/sys/class/infiniband/mlx5_bond_1/ports/1"
#define IB_PORT "/sys/class/infiniband/mlx5_10/ports/1"

// clang-format off
constexpr Case kHealthy[] = {
    {"Laptop", "", ""},
    {"LaptopWithoutSysfs", "", "-/sys | -/proc"},
    {"AwsEfa", "aws-efa", ""},
    {"AwsEfaGda", "aws-efa-gda", ""},
    {"AwsEfaWithoutGin", "aws-efa-nogin", "-/dev/gdrdrv | -/sys/module/gdrdrv"},
    {"Roce", "roce", ""},
    {"Infiniband", "infiniband", ""},
    {"Tcp", "tcp", ""},
};

constexpr Case kLibraries[] = {
    {"OlderCopyFirstOnThePath", "", "^nccl_old",
     "warning shadowing: * 2.29.3 at @/nccl_old/lib/libnccl.so.2 (LD_LIBRARY_PATH) * hides the newer 2.99.1 * put @/nccl/lib first"},
    {"OlderCopyLastOnThePath", "", "^nccl_old | ^nccl | NCCL_HOME=@/nccl"},
    {"PreloadBeatsNcclHome", "", "NCCL_HOME=@/nccl | LD_PRELOAD=@/nccl_old/lib/libnccl.so.2",
     "error shadowing: NCCL_HOME points to NCCL 2.99.1 * takes 2.29.3 * (LD_PRELOAD)"},
    {"PathWasCleared", "", "NCCL_HOME=@/nccl | LD_LIBRARY_PATH=@/nccl_old/lib", "error shadowing: NCCL_HOME points to"},

    {"RunpathHidesASymbol", "", "--load @/runpath/lib/libframework.so | --load @/needs_symbol/lib/libextension.so",
     "error symbols: * needs nvshmemx_added from libnvshmem_host.so.3 * @/nvshmem_old/lib/libnvshmem_host.so.3 (RUNPATH of libframework.so) * "
     "put @/nvshmem/lib first in LD_LIBRARY_PATH; an entry in ld.so.conf.d does not"},
    {"RunpathHidesASymbolVersion", "", "--load @/runpath/lib/libframework.so | --load @/needs_version/lib/libextension.so",
     "error symbols: * needs NVSHMEM_3.7 * (RUNPATH of libframework.so)"},
    {"LibraryPathCuresARunpath", "", "^nvshmem | --load @/runpath/lib/libframework.so | --load @/needs_symbol/lib/libextension.so"},
    {"LibraryPathDoesNotCureAnRpath", "", "^nvshmem | --load @/rpath/lib/libframework.so | --load @/needs_symbol/lib/libextension.so",
     "error symbols: * (RPATH of libframework.so) * in LD_PRELOAD"},
    {"PreloadCuresAnRpath", "",
     "LD_PRELOAD=@/nvshmem/lib/libnvshmem_host.so.3 | --load @/rpath/lib/libframework.so | --load @/needs_symbol/lib/libextension.so"},
    {"LibraryPathOutranksThePluginsRunpath", "aws-efa", "-CROSSDOCK_LIBFABRIC | ^fabric_old",
     "error versions: * needs libfabric 2.4 or later, but this is 2.1"},
    {"PythonExtension", "", "--load @/needs_python/lib/libextension.so", "unverified symbols: * Python extension"},

    {"UndocumentedDependency", "aws-efa", "^plugin_mpi | ^mpi", "warning dependencies: * links libmpi.so.9999"},
    {"MissingDependency", "aws-efa", "^plugin_mpi", "error libraries: * does not load: libmpi.so.9999: cannot open"},
    {"LinkedThoughUnused", "aws-efa", "--load @/needs_symbol/lib/libextension.so", "note dependencies: libextension.so links libnvshmem_host.so.3"},
    {"RuntimeOnlyPackage", "", "NVSHMEM_HOME=~/nvshmem | /nvshmem/lib/other<", "warning dependencies: * lacks nvshmem.h and libnvshmem_device.a"},
    {"DevelopmentPackage", "", "NVSHMEM_HOME=~/nvshmem | /nvshmem/lib/libnvshmem_device.a< | /nvshmem/include/nvshmem.h<"},

    {"Crash", "", "FAKE_NCCL=abort", "error libraries: the process that loaded @/nccl/lib/libnccl.so.2 crashed (Aborted), after printing \"token: none\""},
    {"Exit", "", "FAKE_NCCL=exit", "error libraries: * exited with status 0"},
    {"Hang", "", "FAKE_NCCL=hang | --load-timeout 3", "error libraries: * did not finish within 3 s"},
    {"Chatter", "", "FAKE_NCCL=print"},
    {"Stub", "", "^nccl_stub", "error symbols: * lacks ncclSend, ncclRecv"},
    {"NotALibrary", "", "/lib/libfabric.so.1<text | CROSSDOCK_LIBFABRIC=~/lib/libfabric.so.1", "error libraries: * file too short"},
    {"PluginMissing", "aws-efa", "NCCL_NET_PLUGIN=absent", "error libraries: * no libnccl-net-absent.so * fall back"},
    {"PluginBySuffix", "aws-efa", "NCCL_NET_PLUGIN=ofi"},
    {"AnotherVendorsPlugin", "aws-efa", "^plugin_other", "error network-plugin: * needs aws-ofi-nccl"},
};

constexpr Case kStack[] = {
    {"NoEfaProvider", "aws-efa", "FAKE_FABRIC=efa", "error providers: * built without the efa provider"},
    {"NoEfaProviderWhereNoneIsNeeded", "roce", "FAKE_FABRIC=efa"},
    {"NoEfaDirect", "aws-efa", "FAKE_FABRIC=efa-direct", "error providers: libfabric offers no efa-direct"},
    {"ProviderFindsNoDevice", "infiniband", "FAKE_FABRIC=devices", "error providers: libfabric's verbs provider finds no device"},
    {"NoEndpointOpens", "roce", "FAKE_FABRIC=endpoints", "error providers: profile roce needs verbs, but a trial link failed: fi_fabric"},
    {"ProviderCrashes", "", "FAKE_FABRIC=abort", "error providers: * crashed"},
    {"MisspeltProvider", "", "FI_PROVIDER=ef", "warning providers: FI_PROVIDER=ef leaves no provider"},
    {"UsableProvider", "", "FI_PROVIDER=tcp"},
    {"VerbsWithoutRdma", "", "FI_PROVIDER=verbs", "warning rdma-ports: * FI_PROVIDER=verbs"},
    {"NcclIbWithoutRdma", "", "NCCL_NET=IB", "error rdma-ports: NCCL_NET=IB"},
    {"NcclIbOnRoce", "roce", "NCCL_NET=IB | FI_PROVIDER=verbs"},
    {"OnlyCompiledIn", "", "FI_PROVIDER=efa | NCCL_NET_PLUGIN=ofi", "warning * note providers: * only the compiled-in check"},

    {"PluginWithoutGin", "aws-efa", "^plugin_no_gin", "error gin: * exports no ncclGinPlugin_v"},
    {"PluginWithoutGdrcopy", "aws-efa", "^plugin_no_gdrcopy", "error gin: * built without GDRCopy"},
    {"PluginForAnotherNccl", "aws-efa", "^nccl_old", "error gin: * exports ncclGinPlugin_v13, but NCCL 2.29.3 takes only ncclGinPlugin_v11"},
    {"NoDeviceApi", "aws-efa", "^nccl_stub", "error gin: * no device API"},
    {"NoDeviceHeader", "aws-efa", "^nccl_old", "error * warning gin: no include/nccl_device.h"},
    {"NoGdrdrv", "aws-efa", "-/dev/gdrdrv | -/sys/module/gdrdrv", "error gdrdrv: * load the gdrdrv module"},
    {"GdrdrvNotInTheContainer", "aws-efa", "-/dev/gdrdrv", "error gdrdrv: * give the container the device"},
    {"NoGinSoNoGdrcopy", "aws-efa", "NCCL_GIN_TYPE=0 | ^plugin_no_gin | -/dev/gdrdrv | -/sys/module/gdrdrv"},

    {"TooManyQueuePairs", "aws-efa", "EP_NUM_QPS=129", "error queue-pairs: EP_NUM_QPS=129 * overflows"},
    {"AutomaticQueuePairs", "aws-efa", "EP_NUM_SMS=8", "error queue-pairs: DeepEP's automatic sizing gives 129"},
    {"UnvalidatedQueuePairs", "aws-efa", "EP_NUM_SMS=7", "note queue-pairs: * 113"},
    {"ValidatedQueuePairs", "aws-efa", "EP_NUM_SMS=8 | EP_NUM_QPS=2"},

    {"GinTypeTooNew", "aws-efa-gda", "^nccl_old", "error gin: NCCL 2.29.3 does not have the backend of NCCL_GIN_TYPE=5"},
    {"NcclBelowTheFloor", "aws-efa", "^nccl_old", "error versions: * needs nccl 2.30.4 or later, but this is 2.29.3"},
    {"DriverBelowTheFloor", "aws-efa-gda", "/sys/module/efa/version<2.17.2g", "error versions: * 3.3 or later, but this is 2.17.2"},
    {"InstallerBelowTheFloor", "aws-efa-gda", "/opt/amazon/efa_installed_packages<# EFA installer version: 1.48.0", "error versions: * this is 1.48"},
    {"FloorCannotBeChecked", "aws-efa", "-/opt/amazon", "unverified versions: * efa-installer"},
};

constexpr Case kMachine[] = {
    {"P5Topology", "aws-efa", "/sys/class/dmi/id/product_name<p5.48xlarge", "warning instance: * XML"},
    {"UnsupportedInstance", "aws-efa-gda", "/sys/class/dmi/id/product_name<p5.48xlarge", "error instance: * runs only on p5en"},
    {"UnknownInstance", "aws-efa-gda", "-/sys/class/dmi", "unverified instance:"},

    {"RateReadsZero", "aws-efa", EFA_PORT "/rate<0 Gb/sec", "warning link-rates: the rate of rdmap85s0 reads 0"},
    {"RateIsGiven", "aws-efa", EFA_PORT "/rate<0 Gb/sec | /topo.xml< | NCCL_TOPO_FILE=~/topo.xml"},
    {"SlowPort", "infiniband", IB_PORT "/rate<100 Gb/sec (1X NDR)", "warning link-rates: * mlx5_10 at 100 Gb/s"},
    {"SlowPortLeftOut", "infiniband", IB_PORT "/rate<100 Gb/sec (1X NDR) | NCCL_IB_HCA=^=mlx5_10"},
    {"ChosenPortIsDown", "infiniband", IB_PORT "/state<1: DOWN", "error rdma-ports: mlx5_10 is DOWN, but NCCL_IB_HCA"},
    {"NoDevices", "aws-efa", "-/sys/class/infiniband", "error rdma-ports: * needs an active EFA port"},
    {"DevicesNotInTheContainer", "roce", "-/dev/infiniband", "error rdma-ports: * /dev/infiniband is missing"},
    {"BondMemberDown", "roce", "/sys/class/net/ens1f1/operstate<down", "warning bonds: bond1 has 1 of 2 members up; down: ens1f1"},
    {"GidIsLinkLocal", "roce", "NCCL_IB_GID_INDEX=1", "error roce-gids: * link-local on mlx5_bond_0, mlx5_bond_1 => set it to 3"},
    {"GidIsVersion1", "roce", "NCCL_IB_GID_INDEX=2", "error roce-gids: * RoCE v1"},
    {"GidIsEmpty", "roce", "NCCL_IB_GID_INDEX=5", "error roce-gids: * empty"},
    {"PortHasNoAddress", "roce", "-" ROCE_PORT "/gids/2 | -" ROCE_PORT "/gids/3", "error roce-gids: * no routable RoCE v2 GID on mlx5_bond_1"},
    {"AnotherSitesInterface", "", "NCCL_SOCKET_IFNAME=ib", "error interfaces: NCCL_SOCKET_IFNAME=ib selects no device * eth0"},
    {"InterfaceAlternatives", "", "NCCL_SOCKET_IFNAME=ib,eth | CROSSDOCK_IFACE=ens5,eth0"},
    {"AnotherSitesDevice", "infiniband", "NCCL_IB_HCA==mlx5_1,mlx5_2:1", "warning interfaces: NCCL_IB_HCA names mlx5_1, which"},
    {"MissingNic", "infiniband", "CROSSDOCK_NICS=mlx5_2,mlx5_3", "error interfaces: CROSSDOCK_NICS names mlx5_3"},

    {"GpuFellOffTheDriver", "tcp", "-/proc/driver/nvidia/gpus/0000:64:00.0", "warning gpus: * 0000:64:00.0"},
    {"MoreGpusNamedThanThereAre", "tcp", "CUDA_VISIBLE_DEVICES=0,1,2", "warning gpus: * names GPU 2"},
    {"GpusByUuid", "tcp", "CUDA_VISIBLE_DEVICES=1,GPU-8932f937"},
    {"LittleLockedMemory", "roce", "/proc/self/limits<Max locked memory  65536  65536  bytes", "error locked-memory: only 64.0 KiB"},
    {"LockCapability", "roce", "/proc/self/limits<Max locked memory  65536  65536  bytes | /proc/self/status<CapEff:\t0000000000004000"},
};

constexpr Case kVariables[] = {
    {"Inert", "", "OFI_NCCL_GIN_MAX_REQUESTS=512", "warning inert-variables: OFI_NCCL_GIN_MAX_REQUESTS=512 has no effect"},
    {"PartOfAFrameworksName", "", "^nvshmem | --load @/runpath/lib/libframework.so | NCCL_HIGH_PRIORITY=1", "warning unknown-variables: NCCL_HIGH_PRIORITY"},
    {"Misspelt", "", "NCCL_SOCKET_IFNAMES=eth0", "warning unknown-variables: NCCL_SOCKET_IFNAMES * did you mean NCCL_SOCKET_IFNAME?"},
    {"NamesThatTheLibrariesHold", "", "NCCL_ONLY_IN_THIS_BUILD=1 | FI_VERBS_IFACE=eth0"},
    {"NameThatLibfabricLacks", "", "FI_VERBS_FACE=eth0", "warning unknown-variables: FI_VERBS_FACE"},
    {"Retired", "", "EP_EFA_MAX_QPS=2", "warning inert-variables: EP_EFA_MAX_QPS=2 has no effect"},
    {"DroppedFromThisRelease", "aws-efa", "OFI_NCCL_GIN_TYPE=2", "warning inert-variables: * aws-ofi-nccl 1.99.1 is too new"},
    {"WrongBackend", "aws-efa", "NVSHMEM_REMOTE_TRANSPORT=libfabric", "warning inert-variables: NVSHMEM_REMOTE_TRANSPORT=libfabric has no effect"},
    {"RightBackend", "infiniband", "NVSHMEM_IB_ENABLE_IBGDA=1"},
    {"Conflict", "tcp", "FI_PROVIDER=efa", "error conflicts: FI_PROVIDER=efa hides the provider of CROSSDOCK_PROVIDER=tcp"},
    {"OwnBadValue", "", "CROSSDOCK_HEAP_LIMIT=lots", "error values: CROSSDOCK_HEAP_LIMIT is \"lots\""},
    {"OwnBadProvider", "", "CROSSDOCK_PROVIDER=ucx", "error values: CROSSDOCK_PROVIDER=ucx"},
    {"TypoInNcclConf", "", "/etc/nccl.conf<# Site\nNCCL_DEBUGG=INFO", "warning unknown-variables: NCCL_DEBUGG * /etc/nccl.conf, line 2"},
    {"ShellSyntaxInNcclConf", "", "/home/.nccl.conf<export NCCL_DEBUG=INFO", "warning nccl-conf: * line 1 has no effect: it starts with export"},
    {"WindowsNcclConf", "", "/home/.nccl.conf<NCCL_DEBUG=INFO\r", "warning values: * carriage return"},
    {"EnvironmentOutranksNcclConf", "", "/etc/nccl.conf<NCCL_SOCKET_IFNAME=ib | NCCL_SOCKET_IFNAME=eth0"},

    {"NodeCountAlias", "", "NUM_NODES=4", "warning launcher: NUM_NODES=4 is set but NNODES is not"},
    {"NodeCountsDiffer", "", "NUM_NODES=4 | NNODES=2", "error launcher: NUM_NODES=4 but NNODES=2 => "},
    {"NodeCountsAgree", "", "NUM_NODES=4 | NNODES=2:4"},
    {"LauncherStartedFewerNodes", "", "NNODES=4 | RANK=0 | LOCAL_RANK=0 | WORLD_SIZE=16 | GROUP_WORLD_SIZE=2", "error launcher: NNODES=4, but * on 2 nodes"},
    {"KubeflowsVariables", "", "RANK=1 | WORLD_SIZE=2", "warning launcher: * without LOCAL_RANK"},

    {"ProfileDidNotArrive", "aws-efa", "-FI_PROVIDER | -NCCL_GIN_TYPE", "warning profile: * lacks the profile's FI_PROVIDER, NCCL_GIN_TYPE; * kubectl exec"},
    {"ProfileLargelyAbsent", "", "--profile aws-efa", "error * warning profile: * FI_EFA_ENABLE_SHM_TRANSFER and  * more; a job"},
    {"ProfileOverruled", "aws-efa", "FI_EFA_ENABLE_SHM_TRANSFER=1"},

    {"StaleMpiPrefix", "aws-efa", "OPAL_PREFIX=~/opt/hpcx/ompi", "note paths: OPAL_PREFIX= * does not exist => set it to /opt/amazon/openmpi"},
    {"StaleMpiPrefixUnderMpi", "", "OPAL_PREFIX=~/gone | OMPI_COMM_WORLD_RANK=0 | OMPI_COMM_WORLD_SIZE=1", "error paths: OPAL_PREFIX="},
    {"GoodMpiPrefix", "aws-efa", "OPAL_PREFIX=~/opt/amazon/openmpi | /opt/amazon/openmpi/bin/mpirun<"},
    {"LeftoverHpcx", "aws-efa", "/opt/hpcx/ucx/lib/a< | LD_LIBRARY_PATH=~/opt/hpcx/ucx/lib | ^gdrcopy | ^nccl | ^plugin", "warning paths: HPC-X"},
    {"HpcxOnInfiniband", "infiniband", "/opt/hpcx/ucx/lib/a< | LD_LIBRARY_PATH=~/opt/hpcx/ucx/lib | ^nccl"},
    {"MissingFile", "", "NCCL_TOPO_FILE=~/topo.xml", "warning paths: NCCL_TOPO_FILE="},
    {"LogNotWrittenYet", "", "NCCL_DEBUG_FILE=~/nccl.%h.log"},
    {"EmptyPathElement", "", "LD_LIBRARY_PATH=@/nccl/lib:", "warning paths: * empty element"},
    {"MissingPreload", "", "LD_PRELOAD=~/libnccl.so.2", "error paths: LD_PRELOAD lists what does not exist"},
    {"ProfilesOwnPath", "", "--profile gcp-tcpxo", "error paths: profile gcp-tcpxo needs ${NCCL_LIB_DIR}, but NCCL_LIB_DIR is unset"},

    {"TreeIsRefused", "", "--deterministic | NCCL_ALGO=Tree", "error determinism: NCCL_ALGO=Tree is refused * set NCCL_ALGO=Ring"},
    {"TreeInNcclConf", "", "--deterministic | /etc/nccl.conf<NCCL_ALGO=Tree", "error determinism: NCCL_ALGO=Tree ( * nccl.conf, line 1)"},
    {"TreeWithoutTheFlag", "", "NCCL_ALGO=Tree"},
    {"DefaultsMissing", "", "--deterministic | NCCL_ALGO=Ring", "warning determinism: * CUBLAS_WORKSPACE_CONFIG=:4096:8"},
    {"Deterministic", "",
     "--deterministic | NCCL_ALGO=Ring | CUBLAS_WORKSPACE_CONFIG=:16:8 | NVTE_ALLOW_NONDETERMINISTIC_ALGO=0 | NCCL_EP_HT_EM_AG_SCAN_MODE=1"},
};
// clang-format on

class Doctor : public ::testing::TestWithParam<Case> {};

TEST_P(Doctor, Judges) {
  Site site(GetParam().profile);
  const Ended ended = site.change(GetParam().changes).examine();
  const std::vector<std::string> findings = findingsIn(ended);
  if (GetParam().finding == nullptr) {
    EXPECT_EQ(joined(findings, "\n"), "");
    EXPECT_EQ(ended.exit, 0);
    return;
  }
  // "error * warning gin: ..." expects that warning in a report whose worst is an error.
  std::string pattern = site.expand(GetParam().finding);
  const std::string worst = pattern.substr(0, pattern.find(' '));
  if (pattern.starts_with(worst + " * ")) pattern.erase(0, worst.size() + 3);
  ASSERT_TRUE(anyMatches(findings, pattern));
  EXPECT_TRUE(findings.front().starts_with(worst)) << findings.front();
  EXPECT_EQ(ended.exit, worst == "error" ? 1 : worst == "unverified" ? 2 : 0);
}

INSTANTIATE_TEST_SUITE_P(Healthy, Doctor, ::testing::ValuesIn(kHealthy));
INSTANTIATE_TEST_SUITE_P(Libraries, Doctor, ::testing::ValuesIn(kLibraries));
INSTANTIATE_TEST_SUITE_P(Stack, Doctor, ::testing::ValuesIn(kStack));
INSTANTIATE_TEST_SUITE_P(Machine, Doctor, ::testing::ValuesIn(kMachine));
INSTANTIATE_TEST_SUITE_P(Variables, Doctor, ::testing::ValuesIn(kVariables));

}  // namespace
}  // namespace crossdock::tools
