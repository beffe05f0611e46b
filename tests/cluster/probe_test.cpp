// The program itself on three hosts, started as a launcher would start it.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <list>
#include <nlohmann/json.hpp>

#include "cluster/network.hpp"
#include "common/job/sockets.hpp"

namespace crossdock::test {
namespace {

using testing::HasSubstr;
using testing::Not;
using Words = std::vector<std::string>;

constexpr int kHosts = 3;
constexpr int kPort = 22500;  // What MASTER_PORT=29500 gives.
constexpr std::uint64_t kMebibyte = 1 << 20;

class Probe : public testing::Test {
 protected:
  /// Of two values for one variable, `variables` has the one that counts.
  Process& start(int rank, Words variables = {}, const std::string& hostsFile = "") {
    const int host = hostOfRank_.at(rank);
    variables.insert(variables.end(),
                     {fmt::format("RANK={}", rank), fmt::format("WORLD_SIZE={}", hostOfRank_.size()), "LOCAL_RANK=0",
                      fmt::format("NNODES={}", kHosts), "MASTER_ADDR=" + Network::ipv4(0), "MASTER_PORT=29500",
                      "CROSSDOCK_TOKEN=open-sesame", "CROSSDOCK_TIMEOUT=60"});
    const Words command{CROSSDOCK_PROGRAM, "probe", "--json", "--hidden", "1024", "--experts", "16", "--topk", "4"};
    return processes_.emplace_back(command, variables, [&] {
      network_.enter(host);
      if (!hostsFile.empty()) replaceHostsFile(hostsFile);
    });
  }

  /// Waits for all that were started, of which rank 0 must be the first, and returns its report.
  nlohmann::json expectAllToPass() {
    for (Process& process : processes_) {
      EXPECT_EQ(process.wait(), 0) << process.output() << process.errors();
      EXPECT_THAT(process.output() + process.errors(), Not(HasSubstr("sesame")));
    }
    auto report = nlohmann::json::parse(processes_.front().output());
    EXPECT_EQ(report.at("verdict"), "PASS");
    EXPECT_EQ(report.at("ranks"), hostOfRank_.size());
    EXPECT_EQ(report.at("nodes"), kHosts);
    return report;
  }

  /// Connects from a host to rank 0's port, trying for so long.
  tools::job::Connection dial(int from, const std::string& to, double seconds = 60) {
    network_.enter(from);
    base::Descriptor socket;
    std::string obstacle;
    std::ignore = eventually(
        [&] {
          socket = tools::job::connectTo({to, kPort}, base::Clock::now() + std::chrono::seconds(5), obstacle);
          return static_cast<bool>(socket);
        },
        seconds);
    return tools::job::Connection(std::move(socket));
  }

  const Network network_{kHosts};
  std::vector<int> hostOfRank_{0, 1, 2};
  std::list<Process> processes_;
};

TEST_F(Probe, PassesOnThreeUnequalHostsAndTheirCountersGrow) {
  hostOfRank_ = {0, 1, 2, 1, 0, 1};
  for (int rank = 0; rank < std::ssize(hostOfRank_); ++rank) start(rank);
  const auto report = expectAllToPass();
  EXPECT_EQ(report.at("node_sizes"), std::vector({2, 3, 1}));
  ASSERT_EQ(report.at("fabric").at("nodes").size(), std::size_t{kHosts});
  for (const auto& node : report.at("fabric").at("nodes")) {
    // Our /sys has no such interface, since it shows the namespace in which it was mounted.
    EXPECT_EQ(node.at("devices").at(0).at("name"), Network::kIface);
    const auto sent = node.at("bytes_sent").get<std::uint64_t>();
    const auto growth = node.at("counter_growth").get<std::uint64_t>();
    EXPECT_GE(sent, kMebibyte);
    EXPECT_GT(growth, sent * 9 / 10);
    EXPECT_LT(growth, sent * 2);
  }
}

TEST_F(Probe, MeetsOverIpv6) {
  if (!std::filesystem::exists("/proc/net/if_inet6")) GTEST_SKIP() << "this kernel has no IPv6";
  for (int rank = 0; rank < kHosts; ++rank) start(rank, {"MASTER_ADDR=" + Network::ipv6(0)});
  expectAllToPass();
}

TEST_F(Probe, MeetsAtANameThatIsLoopbackOnItsOwnHost) {
  hostOfRank_ = {0, 1, 2, 0};
  for (int rank = 0; rank < std::ssize(hostOfRank_); ++rank) {
    start(rank, {"MASTER_ADDR=head"}, (hostOfRank_[rank] == 0 ? "127.0.1.1" : Network::ipv4(0)) + " head\n");
  }
  expectAllToPass();
}

TEST_F(Probe, ALoopbackRendezvousIsClosedToOtherHosts) {
  start(0, {"MASTER_ADDR=127.0.0.1"});
  ASSERT_TRUE(dial(0, "127.0.0.1").open());
  EXPECT_FALSE(dial(1, Network::ipv4(0), 0).open());
}

TEST_F(Probe, StrayBytesAndAWrongTokenDisturbNobody) {
  start(0);
  start(1);
  std::list<tools::job::Connection> strays;
  for (const std::string& bytes : {std::string(), std::string("GET / HTTP/1.1\r\n\r\n"), std::string(1 << 16, '\xff'),
                                   std::string("\x02\xff\xff\xff\x7f"), std::string("\x02\x40")}) {
    ASSERT_TRUE(strays.emplace_back(dial(2, Network::ipv4(0))).open());
    strays.back().send(std::make_shared<const std::string>(bytes));
  }

  Process& impostor = start(2, {"CROSSDOCK_TOKEN=shut-sesame"});
  EXPECT_EQ(impostor.wait(), 64);
  EXPECT_THAT(impostor.errors(), HasSubstr("token is wrong"));
  EXPECT_THAT(impostor.output() + impostor.errors(), Not(HasSubstr("sesame")));
  processes_.pop_back();

  start(2);
  expectAllToPass();
}

TEST_F(Probe, WithoutATokenOnlyRanksThatHaveTheUsersKeyAreAdmitted) {
  std::string homes = testing::TempDir() + "homes-XXXXXX";
  ASSERT_NE(mkdtemp(homes.data()), nullptr);
  const auto living = [&](const std::string& name) {
    std::filesystem::create_directory(homes + name);
    return Words{"CROSSDOCK_TOKEN=", "HOME=" + homes + name};
  };
  start(0, living("/user"));
  start(1, living("/user"));
  Process& stranger = start(2, living("/stranger"));
  EXPECT_EQ(stranger.wait(), 64);
  EXPECT_THAT(stranger.errors(), HasSubstr("give all ranks the same CROSSDOCK_TOKEN"));
  processes_.pop_back();

  start(2, living("/user"));
  expectAllToPass();
  std::filesystem::remove_all(homes);
}

TEST_F(Probe, AHostThatCannotReachTheRendezvousIsNamed) {
  network_.cut(0, 2);
  const Words impatient{"CROSSDOCK_TIMEOUT=3"};
  Process& zero = start(0, impatient);
  start(1, impatient);
  Process& two = start(2, impatient);
  for (Process& process : processes_) EXPECT_EQ(process.wait(), 1) << process.errors();
  EXPECT_EQ(nlohmann::json::parse(zero.output()).at("error").at("ranks"), std::vector{2});
  EXPECT_THAT(two.errors(), HasSubstr("rank 0"));
}

}  // namespace
}  // namespace crossdock::test
