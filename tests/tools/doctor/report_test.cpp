// The report as a whole: its forms, secrets, ranks, and the page that lists the checks.

#include <filesystem>

#include "common/input/environment.hpp"
#include "common/text.hpp"
#include "inspect/doctor/examination.hpp"
#include "site.hpp"

namespace crossdock::tools {
namespace {

/// A rank for each of `changes`, on RoCE sites.
std::vector<Ended> examineJob(const std::vector<std::string>& changes, int size = 0) {
  const int port = freePort();
  std::vector<std::unique_ptr<Site>> sites;
  std::vector<std::unique_ptr<Program>> programs;
  for (const std::string& change : changes) {
    sites.push_back(std::make_unique<Site>("roce"));
    const Variables rank =
        launched(static_cast<int>(programs.size()), size == 0 ? static_cast<int>(changes.size()) : size, port);
    programs.push_back(sites.back()->change(change).start(rank));
  }
  std::vector<Ended> ended;
  ended.reserve(programs.size());
  for (const auto& program : programs) ended.push_back(program->wait());
  return ended;
}

TEST(DoctorRanks, LikeRanksPassAndOnlyTheFirstReports) {
  const auto ended =
      examineJob({"NNODES=2 | CROSSDOCK_NODE=a", "NNODES=2 | CROSSDOCK_NODE=a", "NNODES=2 | CROSSDOCK_NODE=b"});
  EXPECT_EQ(joined(findingsIn(ended[0]), "\n"), "");
  EXPECT_EQ(ended[0].at("/ranks"), "3");
  EXPECT_TRUE(contains(ended[0].out, "compared 3 ranks on 2 nodes"));
  EXPECT_EQ(ended[1].out + ended[2].out, "");
  for (const Ended& rank : ended) EXPECT_EQ(rank.exit, 0) << rank.err;
}

TEST(DoctorRanks, DifferencesNameTheOddRanks) {
  const auto ended =
      examineJob({"NCCL_PROTO=Simple", "NCCL_PROTO=Simple | NCCL_DEBUG=INFO", "NCCL_PROTO=Simple",
                  "CROSSDOCK_NODE=odd | ^nccl_old | -/sys/class/infiniband/mlx5_bond_1 | NCCL_IB_TIMEOUT=20"});
  const auto findings = findingsIn(ended[0]);
  EXPECT_TRUE(
      anyMatches(findings, "error ranks: NCCL_PROTO differs: Simple on ranks 0-2 ( * absent on rank 3 ( * /odd)"));
  EXPECT_TRUE(anyMatches(findings, "error ranks: NCCL differs: 2.99.1 on ranks 0-2 * 2.29.3 on rank 3"));
  EXPECT_TRUE(anyMatches(findings, "warning ranks: NCCL_IB_TIMEOUT differs: 23 * 20 on rank 3"));
  EXPECT_TRUE(anyMatches(findings, "warning ranks: the set of active RDMA ports differs: 2 x 200 Gb/s RoCE * 1 x 200"));
  EXPECT_TRUE(anyMatches(findings, "note ranks: NCCL_DEBUG differs: absent on ranks 0, 2-3 * INFO on rank 1"));
  EXPECT_EQ(ended[0].at("/findings/0/ranks"), "[3]");
  for (const Ended& rank : ended) EXPECT_EQ(rank.exit, 1) << rank.err;
}

TEST(DoctorRanks, AFindingOfOtherRanksFailsAllAndIsListedOnce) {
  const auto ended = examineJob({"", "-/dev/infiniband", "-/dev/infiniband | NCCL_DEBUG=INFO"});
  EXPECT_EQ(occurrences(ended[0].out, "/dev/infiniband is missing"), 1);
  EXPECT_EQ(ended[0].at("/findings/0/ranks"), "[1,2]");
  for (const Ended& rank : ended) EXPECT_EQ(rank.exit, 1) << rank.err;
}

TEST(DoctorRanks, FewerNodesJoinedThanWereAskedFor) {
  const auto ended = examineJob({"NNODES=2", "NNODES=2"});
  EXPECT_TRUE(anyMatches(findingsIn(ended[0]), "error ranks: NNODES asks for 2 nodes, but the ranks run on 1"));
}

TEST(DoctorRanks, AMissingRankIsAFindingUnlessLocal) {
  const Ended alone = examineJob({"--timeout 0.2"}, 2)[0];
  EXPECT_TRUE(anyMatches(findingsIn(alone), "error ranks: * rank 1"));
  EXPECT_EQ(alone.at("/libraries/0/version"), "2.99.1");
  EXPECT_EQ(examineJob({"--local"}, 2)[0].exit, 0);
}

TEST(DoctorReport, SecretsNeverAppear) {
  const std::string secrets =
      "FAKE_NCCL=abort | HF_TOKEN=hush-one | CROSSDOCK_TOKEM=hush-two | NCCL_TOPO_FILE=/hush-one/topo.xml | "
      "NCCL_AUTH_KEY=hush-three | NVSHMEM_PASSWORD=hush | NCCL_GIN_TYPE=2 | /etc/nccl.conf<export NCCL_KEY=hush-four";
  const auto ranks = examineJob({"", secrets});
  const Ended text = Site("").change(secrets).start({}, false)->wait();
  for (const Ended& ended : {ranks[0], ranks[1], text})
    EXPECT_EQ(occurrences(ended.out + ended.err, "hush"), 0) << ended.out;
  EXPECT_TRUE(contains(text.out, "token: <redacted>"));
  EXPECT_TRUE(contains(ranks[0].out, "did you mean CROSSDOCK_TOKEN?"));
}

TEST(DoctorReport, LibrariesAfterACrashAreStillLoaded) {
  const Ended ended = Site("aws-efa").change("FAKE_NCCL=abort").examine();
  EXPECT_EQ(ended.at("/libraries/0/loaded"), "false");
  EXPECT_EQ(ended.at("/libraries/2/version"), "1.99.1");
  EXPECT_TRUE(contains(ended.out, "offered here: efa, efa-direct"));
}

TEST(DoctorReport, JsonSaysWhichCopyWonAndWhy) {
  Site site("aws-efa");
  const Ended ended = site.change("-CROSSDOCK_LIBFABRIC | ^nccl_old | ^nccl").examine();
  EXPECT_EQ(ended.at("/format_version") + ended.at("/command") + ended.at("/profile"), "1doctoraws-efa");
  EXPECT_EQ(ended.at("/libraries/0/path"), site.expand("@/nccl/lib/libnccl.so.2"));
  EXPECT_EQ(ended.at("/libraries/0/shadowed/0"), site.expand("@/nccl_old/lib/libnccl.so.2"));
  EXPECT_EQ(ended.at("/libraries/3/via"), "RUNPATH of libnccl-net-ofi.so");
}

TEST(DoctorReport, PythonsCopyIsNamed) {
  Site site("");
  const std::string folder = "/venv/lib/python3.12/site-packages/nvidia/nccl/lib";
  site.change("VIRTUAL_ENV=~/venv | " + folder + "/other<");
  std::filesystem::copy(site.expand("@/nccl_old/lib/libnccl.so.2"), site.root() + folder);
  EXPECT_TRUE(anyMatches(findingsIn(site.examine()), "note shadowing: * PyTorch's wheels load their own: 2.29.3"));
}

TEST(DoctorReport, StrictFailsOnAWarningAndBadFlagsAreRefused) {
  EXPECT_EQ(Site("").change("--strict").examine().exit, 0);
  EXPECT_EQ(Site("").change("--strict | NCCL_RINGS=0").examine().exit, 1);
  for (const char* flag : {"--profile aws", "--root ~/none", "--load-timeout 0", "--timeout soon"}) {
    const Ended ended = Site("").change(flag).examine();
    EXPECT_EQ(ended.exit, 64) << flag;
    EXPECT_EQ(ended.at("/error/kind"), "invalid_argument");
  }
}

TEST(DoctorReport, TextCarriesNoEscapesButItsOwnColours) {
  const Ended piped = Site("").change("LD_LIBRARY_PATH=/no\x1b[2Jwhere | ^nccl").start({}, false)->wait();
  EXPECT_EQ(occurrences(piped.out, "\x1b"), 0);
  EXPECT_TRUE(piped.out.ends_with("\nPASS: 1 note\n")) << piped.out;

  doctor::Examination examination{.results = {{.name = "paths", .facts = {"one", "two"}}, {.name = "bonds"}}};
  examination.results[0].find(Severity::kError, "it is wrong", "mend it");
  EXPECT_EQ(doctor::reportOf(examination, ExitCode::kFail, false).text,
            "error       paths              one\n"
            "                               two\n"
            "ok          bonds\n\n"
            "error (paths)\n  it is wrong\n  Remedy: mend it\n\nFAIL: 1 error\n");
  EXPECT_TRUE(contains(doctor::reportOf(examination, ExitCode::kFail, true).text, "\x1b[1;31mFAIL"));
}

TEST(DoctorReport, ThisMachinesLibfabricAnswers) {
  const Ended ended = Site("").change("-LD_LIBRARY_PATH | -CROSSDOCK_LIBFABRIC | CROSSDOCK_PROVIDER=tcp").examine();
  EXPECT_EQ(ended.at("/libraries/3/loaded"), "true");
  EXPECT_EQ(ended.at("/checks/4/name") + ended.at("/checks/4/status"), "providersok") << ended.out;
}

TEST(DoctorImage, EfaMustBeCompiledInButNeedsNoDevice) {
  const auto aboutLibraries = [](const std::string& changes) {
    std::vector<std::string> findings = findingsIn(Site("").change("--image | " + changes).examine());
    // tests/python/deploy has the checks that need Python.
    std::erase_if(findings, [](const std::string& line) {
      return line.starts_with("error python:") || line.find(" cuda-kernels:") != std::string::npos;
    });
    return findings;
  };
  const std::string installed =
      "--profile aws-efa-gda | /opt/amazon/efa_installed_packages<EFA installer version: 1.50.0";
  EXPECT_EQ(joined(aboutLibraries("FAKE_FABRIC=devices | NCCL_NET_PLUGIN=ofi"), "\n"), "");
  EXPECT_EQ(joined(aboutLibraries(installed), "\n"), "");
  EXPECT_TRUE(
      anyMatches(aboutLibraries("FAKE_FABRIC=efa"), "error providers: * without the efa provider, but --image"));
  EXPECT_EQ(joined(aboutLibraries("FAKE_FABRIC=efa | --profile roce"), "\n"), "");
  EXPECT_TRUE(anyMatches(aboutLibraries("/lib/libfabric.so.1<text | CROSSDOCK_LIBFABRIC=~/lib/libfabric.so.1"),
                         "unverified providers: * did not load"));
}

TEST(DoctorReport, TheManualListsEveryCheck) {
  std::vector<std::string> real, documented;
  for (const doctor::Check& check : doctor::allChecks()) real.emplace_back(check.name);
  real.emplace_back(doctor::kRanksCheck);
  std::string page = sourceFile("docs/doctor.md");
  page.erase(0, page.find("\n## Checks") + 1);
  for (const std::string& line : splitList(page.substr(0, page.find("\n## ")), '\n')) {
    if (line.starts_with("| `")) documented.push_back(line.substr(3, line.find('`', 3) - 3));
  }
  EXPECT_EQ(documented, real);
}

TEST(Doctor, ALibraryWithoutItsSectionTableIsUnverifiedAndNoStub) {
  Site site("tcp");
  const std::string copy = site.root() + "/libfabric.so.1";
  std::filesystem::copy_file(site.expand("@/fabric/lib/libfabric.so.1"), copy);
  std::filesystem::resize_file(copy, std::filesystem::file_size(copy) - 100);
  const Ended ended = site.change("CROSSDOCK_LIBFABRIC=" + copy).examine();
  EXPECT_EQ(ended.exit, 2) << ended.out;
  EXPECT_TRUE(anyMatches(findingsIn(ended), "unverified symbols: * cannot be read"));
}

}  // namespace
}  // namespace crossdock::tools
