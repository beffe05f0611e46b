#include <gmock/gmock.h>

#include <sstream>

#include "common/job/launchers.hpp"
#include "common/job/sockets.hpp"
#include "crossdock/error.hpp"

namespace crossdock::tools::job {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

const std::string kTorchrun =
    " RANK=5 WORLD_SIZE=16 LOCAL_RANK=5 LOCAL_WORLD_SIZE=8 GROUP_WORLD_SIZE=2 MASTER_ADDR=gpu-01 MASTER_PORT=29500"
    " TORCHELASTIC_RUN_ID=none ";
const std::string kMpirun = " OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4 ";
const std::string kSbatch =
    " SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_LOCALID=0 SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[01-04] ";
const std::string kSrun =
    " SLURM_PROCID=1 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_ID=3 SLURM_JOB_ID=7"
    " SLURM_JOB_NODELIST=n[01-04] SLURM_STEP_NODELIST=n[03-04] ";

/// Of two values for one name, the first counts.
Environment parse(const std::string& words) {
  std::vector<std::string> entries;
  std::istringstream stream(words);
  for (std::string word; stream >> word;) entries.push_back(word);
  return Environment(entries);
}

std::optional<Launch> detect(const std::string& own, const std::vector<std::string>& ancestors = {}) {
  Lineage lineage{parse(own)};
  for (const std::string& ancestor : ancestors) lineage.ancestors.push_back(parse(ancestor));
  return detectLaunch(lineage);
}

/// The launcher, rank and size, or the reason for refusing.
std::string place(const std::string& own, const std::vector<std::string>& ancestors = {}) {
  try {
    const auto launch = detect(own, ancestors);
    return launch ? launch->launcher + " " + std::to_string(launch->rank) + "/" + std::to_string(launch->ranks)
                  : "none";
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument);
    return std::string("refused: ") + error.what();
  }
}

TEST(Launch, ReadsEachFamily) {
  EXPECT_EQ(place("HOME=/root MASTER_ADDR=a NNODES=2 RANK="), "none");
  EXPECT_EQ(place(kTorchrun), "torchrun 5/16");
  EXPECT_EQ(place(kMpirun), "Open MPI 2/4");
  EXPECT_EQ(place("PMI_RANK=1 PMI_SIZE=3"), "PMI 1/3");
  EXPECT_EQ(place(kSrun), "Slurm 1/2");
  EXPECT_EQ(place("RANK=1 WORLD_SIZE=2 LOCAL_RANK=7 NODE_RANK=0"), "environment 1/2");
  EXPECT_EQ(detect(kSrun)->origin, "SLURM_PROCID and SLURM_STEP_NUM_TASKS");
  EXPECT_EQ(detectLaunch({Environment({"PMI_RANK= 1\r", "PMI_SIZE=3\r\n"})})->rank, 1);
}

TEST(Launch, ABatchScriptOrAnAllocationsShellIsNotAStep) {
  EXPECT_EQ(place(kSbatch), "none");
  EXPECT_EQ(place(kSbatch + "SLURM_STEP_ID=4294967290"), "none");
  EXPECT_EQ(place(kSbatch + "SLURM_STEPID=-6"), "none");
  EXPECT_EQ(place(kSbatch + "SLURM_STEP_ID=0"), "Slurm 0/16");
  EXPECT_EQ(place(kSbatch + kMpirun), "Open MPI 2/4");
}

TEST(Launch, RefusesPartialAndImpossibleValues) {
  EXPECT_THAT(place("RANK=0"), HasSubstr("found RANK=0 but not WORLD_SIZE, LOCAL_RANK"));
  EXPECT_THAT(place("OMPI_COMM_WORLD_SIZE=2"), HasSubstr("but not OMPI_COMM_WORLD_RANK"));
  EXPECT_THAT(place("PMIX_RANK=1"), HasSubstr("found PMIX_RANK=1 but not PMI_SIZE"));
  EXPECT_THAT(place("SLURM_PROCID=1 SLURM_STEP_ID=0"), HasSubstr("but not SLURM_NTASKS"));
  EXPECT_THAT(place("PMI_RANK=2 PMI_SIZE=2"), HasSubstr("PMI_RANK=2 is not below PMI_SIZE=2"));
  for (const std::string bad : {"-1", "1.0", "two", "1x", "99999999999", "65537"}) {
    EXPECT_THAT(place("PMI_RANK=0 PMI_SIZE=" + bad), HasSubstr("PMI_SIZE is \"" + bad + "\""));
    EXPECT_THAT(place(("RANK=" + bad).append(kTorchrun)), HasSubstr("RANK is \"" + bad + "\""));
  }
}

TEST(Launch, RefusesAWorldSizeThatMayCountNodes) {
  EXPECT_THAT(place("RANK=2 WORLD_SIZE=3"), HasSubstr("may count nodes"));
  EXPECT_THAT(place("RANK=2 WORLD_SIZE=3"), HasSubstr("torchrun --nnodes"));
  EXPECT_THAT(place("RANK=2 WORLD_SIZE=3" + kMpirun), HasSubstr("may count nodes"));
  EXPECT_THAT(place("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=8"), HasSubstr("exceeds WORLD_SIZE=2"));
}

TEST(Launch, AcceptsCopiesOfALaunchersValues) {
  EXPECT_EQ(place("RANK=2 WORLD_SIZE=4" + kMpirun), "Open MPI 2/4");
  EXPECT_EQ(place("WORLD_SIZE=2" + kSrun), "Slurm 1/2");
  EXPECT_EQ(place("PMI_RANK=1 PMI_SIZE=2" + kSrun), "Slurm 1/2");
  EXPECT_EQ(place("PMIX_RANK=1" + kSrun), "Slurm 1/2");
}

TEST(Launch, TakesEverythingFromTheInnermostLauncher) {
  EXPECT_EQ(place(kTorchrun + kMpirun + kSrun), "torchrun 5/16");
  EXPECT_EQ(place(kMpirun + kSrun), "Open MPI 2/4");
  EXPECT_EQ(place("PMI_RANK=6 PMI_SIZE=8" + kSrun), "PMI 6/8");
  EXPECT_EQ(place(kTorchrun + kMpirun, {kMpirun, ""}), "torchrun 5/16");
  // Ancestry overrules the usual order.
  EXPECT_EQ(place(kTorchrun + kMpirun, {kTorchrun, ""}), "Open MPI 2/4");
  EXPECT_EQ(place(kTorchrun + kMpirun, {kTorchrun + kMpirun, kTorchrun, ""}), "Open MPI 2/4");
  EXPECT_EQ(place("RANK=0 WORLD_SIZE=2" + kMpirun, {"RANK=0 WORLD_SIZE=2"}), "Open MPI 2/4");
}

TEST(Launch, ALeftOverSizeCannotShrinkAStep) {
  EXPECT_THAT(place("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0" + kSrun), HasSubstr("Slurm started more ranks"));
  EXPECT_THAT(place("RANK=0 WORLD_SIZE=1" + kTorchrun + kSrun), HasSubstr("Slurm started more ranks"));
  EXPECT_EQ(place("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1" + kSrun, {kSrun}), "Open MPI 0/1");
  EXPECT_EQ(place("RANK=9 WORLD_SIZE=16 LOCAL_RANK=1" + kSrun), "environment 9/16");
}

TEST(Launch, EveryCountOfNodesMustAgree) {
  EXPECT_THAT(place("NUM_NODES=4 NNODES=2" + kTorchrun), HasSubstr("NUM_NODES=4 but NNODES=2"));
  EXPECT_THAT(place("NUM_NODES=4" + kTorchrun), HasSubstr("NUM_NODES=4, but torchrun started the job on 2 nodes"));
  EXPECT_THAT(place("NNODES=3:4" + kTorchrun), HasSubstr("on 2 nodes"));
  EXPECT_THAT(place("NNODES=2" + kMpirun), HasSubstr("on one node"));
  EXPECT_THAT(place("NNODES=1" + kSrun), HasSubstr("SLURM_STEP_NUM_NODES=2"));
  EXPECT_THAT(place("NNODES=4 PMI_RANK=0 PMI_SIZE=2"), HasSubstr("size is only 2"));
  EXPECT_THAT(place("NNODES=many" + kTorchrun), HasSubstr("NNODES is \"many\""));
  EXPECT_THAT(place("SLURM_STEP_NUM_NODES=4" + kTorchrun + kSrun), HasSubstr("srun and torchrun count different"));
  EXPECT_EQ(place("NNODES=2 SLURM_STEP_NUM_NODES=4" + kTorchrun + kSrun), "torchrun 5/16");

  EXPECT_EQ(detect("NNODES=1:4" + kTorchrun)->expectedNodes, 2);
  EXPECT_EQ(detect(kTorchrun)->expectedNodesOrigin, "GROUP_WORLD_SIZE");
  EXPECT_EQ(detect("NUM_NODES=3 PMI_RANK=0 PMI_SIZE=6")->expectedNodes, 3);
  EXPECT_EQ(detect("NNODES=2 CROSSDOCK_NODE=a" + kMpirun)->expectedNodes, 2);
  EXPECT_EQ(detect("PMI_RANK=0 PMI_SIZE=6")->expectedNodes, std::nullopt);
}

TEST(Launch, DerivesARendezvousOnItsOwnPort) {
  EXPECT_EQ(detect(kTorchrun)->rendezvous, "gpu-01:22500");
  EXPECT_EQ(detect("MASTER_ADDR=fd00::1" + kTorchrun)->rendezvous, "[fd00::1]:22500");
  EXPECT_EQ(detect("LOCAL_WORLD_SIZE=16" + kTorchrun)->rendezvous, "127.0.0.1:22500");
  EXPECT_THAT(detect(kMpirun)->rendezvous, StartsWith("127.0.0.1:"));
  EXPECT_THAT(detect("MASTER_ADDR=n01" + kSrun)->rendezvous, StartsWith("n03:"));
  EXPECT_THAT(detect("PMI_RANK=0 PMI_SIZE=6" + kSbatch)->rendezvous, StartsWith("n01:"));
  EXPECT_EQ(detect("PMI_RANK=0 PMI_SIZE=6")->rendezvous, "");

  const std::string taken = std::to_string(Address::parse(detect(kSrun)->rendezvous, "").port);
  EXPECT_NE(detect("MASTER_PORT=" + taken + kSrun)->rendezvous, "n03:" + taken);
}

TEST(Launch, RanksOfOneJobAgreeAndJobsDiffer) {
  EXPECT_EQ(detect("SLURM_PROCID=0" + kSrun)->jobId, detect(kSrun)->jobId);
  EXPECT_NE(detect("SLURM_STEP_ID=4" + kSrun)->jobId, detect(kSrun)->jobId);
  EXPECT_EQ(detect("MASTER_ADDR=localhost TORCHELASTIC_RESTART_COUNT=1" + kTorchrun)->jobId, detect(kTorchrun)->jobId);
  EXPECT_NE(detect("MASTER_PORT=29501" + kTorchrun)->jobId, detect(kTorchrun)->jobId);
  EXPECT_NE(detect("PMIX_NAMESPACE=1" + kMpirun)->rendezvous, detect("PMIX_NAMESPACE=2" + kMpirun)->rendezvous);
  const Environment mpich = parse("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2");
  EXPECT_NE(detectLaunch({mpich, {}, 100})->jobId, detectLaunch({mpich, {}, 200})->jobId);
}

TEST(SlurmHosts, FindsTheFirstOfACompressedList) {
  const auto first = [](const std::string& list) { return firstSlurmHost(parse("LIST=" + list), "LIST"); };
  EXPECT_EQ(first("gpu-7"), "gpu-7");
  EXPECT_EQ(first("a,b[1-2]"), "a");
  EXPECT_EQ(first("n[007-010,3],m1"), "n007");
  EXPECT_EQ(first("n[5,1-3]"), "n5");
  EXPECT_EQ(first("rack[2-3]n[08]-ib.local,x"), "rack2n08-ib.local");
  for (const char* bad : {"", ",a", "n[", "n[1", "n[1-", "n[]", "n[-3]", "n[1a]", "n]", "n[[1]]"}) {
    EXPECT_THROW(first(bad), Error) << bad;
  }
}

TEST(Address, ParsesBothFamiliesAndKnowsLoopback) {
  EXPECT_EQ(Address::parse("[fd00::1]:80", "").host, "fd00::1");
  EXPECT_EQ(Address::parse("[fd00::1]:80", "").text(), "[fd00::1]:80");
  EXPECT_EQ(Address::parse("gpu-01:65535", "").port, 65535);
  for (const char* bad : {"gpu", "gpu:", ":80", "gpu:0", "gpu:65536", "gpu:8o", "::1:80", "[::1]", "tcp://gpu:80"}) {
    EXPECT_THROW(std::ignore = Address::parse(bad, "CROSSDOCK_RENDEZVOUS"), Error) << bad;
  }
  for (const char* host : {"localhost", "127.0.0.1", "127.0.1.1", "::1", "::ffff:127.0.0.1"}) {
    EXPECT_TRUE((Address{host, 1}.isLoopback())) << host;
  }
  for (const char* host : {"10.0.0.1", "0.0.0.0", "::", "gpu-01", "127.example"}) {
    EXPECT_FALSE((Address{host, 1}.isLoopback())) << host;
  }
}

}  // namespace
}  // namespace crossdock::tools::job
