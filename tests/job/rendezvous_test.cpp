#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <list>
#include <random>

#include "common/job/job.hpp"
#include "job/rendezvous_fixture.hpp"

namespace crossdock::tools::job {
namespace {

using testing::HasSubstr;
using testing::Not;
using Ranks = std::vector<int>;

std::string randomBytes(unsigned seed, std::size_t count) {
  std::mt19937 random(seed);
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

void sendRaw(Connection& connection, std::string bytes) {
  connection.send(std::make_shared<const std::string>(std::move(bytes)));
}

TEST_F(Rendezvous, GathersAnyLengthsInRankOrder) {
  constexpr int kRanks = 5;
  const auto textOf = [](int round, int rank) { return randomBytes(round * kRanks + rank, (rank * 7 + 1) << round); };
  std::vector<std::future<void>> ranks;
  for (const Group& group : assemble(kRanks)) {
    ranks.push_back(inBackground([=] {
      for (const int round : {0, 3, 9, 15, 1}) {
        const auto all = allGatherStrings(group, textOf(round, group.rank));
        for (int rank = 0; rank < kRanks; ++rank) EXPECT_TRUE(all.at(rank) == textOf(round, rank));
      }
    }));
  }
  for (auto& rank : ranks) rank.get();
}

TEST_F(Rendezvous, OneRankNeedsNoAddress) { EXPECT_TRUE(gathersRanks(joinJob({"PMI", 0, 1, "a test"}, 1))); }

TEST_F(Rendezvous, AsksForAnAddressThatTheLauncherDoesNotGive) {
  unsetenv("CROSSDOCK_RENDEZVOUS");
  EXPECT_THAT(errorOf([] {
                std::ignore = joinJob({"PMI", 0, 2, "a test"}, 1);
              }),
              IsError(ErrorCode::kInvalidArgument, Ranks{}, "set CROSSDOCK_RENDEZVOUS"));
}

TEST_F(Rendezvous, WorksOverIpv6) {
  address_.host = "::1";
  // Asked of the system and not of the code under test, whose failure must not pass for a machine without IPv6.
  const int probe = socket(AF_INET6, SOCK_STREAM, 0);
  sockaddr_in6 loopback{};
  loopback.sin6_family = AF_INET6;
  loopback.sin6_addr = in6addr_loopback;
  const bool hasIpv6 = bind(probe, reinterpret_cast<sockaddr*>(&loopback), sizeof loopback) == 0;
  close(probe);
  if (!hasIpv6) GTEST_SKIP() << "this machine has no ::1";
  auto other = startRank(1, 2);
  EXPECT_TRUE(startRank(0, 2).get() && other.get());
}

TEST_F(Rendezvous, RankZeroMayExitAsSoonAsItHasItsResult) {
  const std::string mine = randomBytes(1, 8 << 20);
  Child zero([&]() -> bool {
    const Group group = meet(invite(0, 2));
    std::ignore = allGatherStrings(group, mine);
    _exit(0);
  });
  EXPECT_TRUE(allGatherStrings(meet(invite(1, 2)), "").at(0) == mine);
}

TEST_F(Rendezvous, CommandsFollowEachOtherWhileRankZeroLingers) {
  const auto runCommands = [this](int rank) {
    for (int command = 0; command < 6; ++command) {
      const Group group = meet(invite(rank, 3));
      EXPECT_EQ(allGatherStrings(group, std::to_string(command)), std::vector(3, std::to_string(command)));
      if (rank == command % 3) std::this_thread::sleep_for(std::chrono::milliseconds(30));
    }
  };
  auto one = inBackground([&] { runCommands(1); });
  auto two = inBackground([&] { runCommands(2); });
  runCommands(0);
  one.get();
  two.get();
}

TEST_F(Rendezvous, EveryRankNamesThoseThatNeverCame) {
  // The shortest patience ends the wait for all.
  auto zero = inBackground([&] { return errorOf([&] { std::ignore = meet(invite(0, 6)); }); });
  Connection two = sitDown(2, 6);
  two.send(FrameKind::kOffer, encodeOffer({kAmpleSeconds, ""}));
  const auto expected = IsError(ErrorCode::kTimeout, Ranks{1, 4, 5}, "ranks 1, 4 and 5 did not reach the rendezvous");
  EXPECT_THAT(errorOf([&] { std::ignore = meet(invite(3, 6, 0.5)); }), expected);
  EXPECT_THAT(zero.get(), expected);
}

TEST_F(Rendezvous, NamesRankZeroIfItNeverListens) {
  EXPECT_THAT(errorOf([&] { std::ignore = meet(invite(1, 2, 0.2)); }),
              IsError(ErrorCode::kTimeout, Ranks{0}, "Connection refused"));
}

TEST_F(Rendezvous, ALateRankIsNamedEvenIfItIsRankZeroAndTheErrorStays) {
  const auto groups = assemble(3, 2);
  auto one = inBackground([&] { return errorOf([&] { gathersRanks(groups[1]); }); });
  const auto expected = IsError(ErrorCode::kTimeout, Ranks{0}, "rank 0 did not reach all-gather 1");
  EXPECT_THAT(errorOf([&] { gathersRanks(groups[2]); }), expected);
  EXPECT_THAT(one.get(), expected);
  for (const Group& group : groups) EXPECT_THAT(errorOf([&] { gathersRanks(group); }), expected);
}

TEST_F(Rendezvous, AKilledRankIsNamedWithoutWaitingForTheDeadline) {
  for (const int victim : {0, 1, 2}) {
    Child child([&] {
      const Group group = meet(invite(victim, 3));
      return gathersRanks(group) && raise(SIGKILL) == 0;
    });
    const auto survive = [&](int rank) {
      return errorOf([&] {
        for (const Group group = meet(invite(rank, 3)); gathersRanks(group);) {
        }
      });
    };
    auto other = inBackground([&] { return survive((victim + 1) % 3); });
    EXPECT_THAT(survive((victim + 2) % 3), IsError(ErrorCode::kRankGone, Ranks{victim}, "exited"));
    EXPECT_THAT(other.get(), IsError(ErrorCode::kRankGone, Ranks{victim}, "exited"));
  }
}

TEST_F(Rendezvous, ARankThatLeavesBeforeTheRestComeIsNamed) {
  auto zero = inBackground([&] { return errorOf([&] { std::ignore = meet(invite(0, 3)); }); });
  sitDown(1, 3).close();
  EXPECT_THAT(zero.get(), IsError(ErrorCode::kRankGone, Ranks{1}, "a puppet"));
}

TEST_F(Rendezvous, AFrozenRankZeroIsNamed) {
  Child zero([&] {
    const Group group = meet(invite(0, 2));
    return raise(SIGSTOP) == 0;
  });
  const Group group = meet(invite(1, 2, 2));
  zero.awaitStop();
  EXPECT_THAT(errorOf([&] { gathersRanks(group); }), IsError(ErrorCode::kTimeout, Ranks{0}, "frozen"));
}

TEST_F(Rendezvous, ARankThatStopsReadingIsNamed) {
  const std::string mine(kMaxOfferBytes, 'x');
  auto zero = inBackground([&] {
    std::string all(2 * mine.size(), '\0');
    return errorOf([&] { meet(invite(0, 2, 2)).allGather(mine.data(), mine.size(), all.data()); });
  });
  Connection one = sitDown(1, 2);
  one.send(FrameKind::kOffer, encodeOffer({kAmpleSeconds, ""}));
  ASSERT_TRUE(await(one, FrameKind::kResult));
  for (one.send(FrameKind::kOffer, encodeOffer({kAmpleSeconds, mine})); !one.flushed();) one.exchangeBytes();
  EXPECT_THAT(zero.get(), IsError(ErrorCode::kTimeout, Ranks{1}, "stopped reading"));
}

TEST_F(Rendezvous, UnequalAndOversizedOffersAreErrors) {
  const auto groups = assemble(2);
  std::array<char, 16> buffer{};
  EXPECT_THAT(errorOf([&] { groups[1].allGather(nullptr, kMaxOfferBytes + 1, nullptr); }),
              IsError(ErrorCode::kInvalidArgument, Ranks{1}, "the limit is"));
  auto zero = inBackground([&] { return errorOf([&] { gathersRanks(groups[0]); }); });
  const auto expected = IsError(ErrorCode::kMismatch, Ranks{1}, "8 bytes against 4");
  EXPECT_THAT(errorOf([&] { groups[1].allGather("12345678", 8, buffer.data()); }), expected);
  EXPECT_THAT(zero.get(), expected);
}

TEST_F(Rendezvous, AnAdmittedRankThatSendsNonsenseIsNamed) {
  for (const std::string& nonsense : {std::string("\x06\xff\xff\xff\xff"), encodeFrame(FrameKind::kResult),
                                      encodeFrame(FrameKind::kOffer, encodeOffer({-1, ""}))}) {
    auto zero = inBackground([&] { return errorOf([&] { std::ignore = meet(invite(0, 2)); }); });
    Connection one = sitDown(1, 2);
    sendRaw(one, nonsense);
    EXPECT_THAT(zero.get(), IsError(ErrorCode::kProtocol, Ranks{1}, "rank 1 broke"));
  }
}

TEST_F(Rendezvous, StrayBytesAndSilentConnectionsDisturbNobody) {
  auto zero = startRank(0, 2);
  std::list<Connection> strays;
  for (unsigned seed = 0; seed < 200; ++seed) {
    Connection& stray = strays.emplace_back(dialHub());
    if (seed % 4 == 1) sendRaw(stray, randomBytes(seed, seed * std::size_t{50}));
    if (seed % 4 == 2) stray.send(FrameKind::kHello, randomBytes(seed, seed));
    if (seed % 4 == 3) sendRaw(stray, encodeFrame(FrameKind::kHello, "cut short").substr(0, 7));
    if (seed % 7 == 0) stray.close();
  }
  Connection browser = dialHub();
  sendRaw(browser, "GET / HTTP/1.1\r\n\r\n");
  EXPECT_TRUE(await(browser, FrameKind::kFailure));
  EXPECT_TRUE(startRank(1, 2).get());
  EXPECT_TRUE(zero.get());
}

TEST_F(Rendezvous, RefusesWithTheReasonAndGoesOn) {
  const auto refusal = [&](int rank, const std::function<void(Invitation&)>& spoil) {
    Invitation invitation = invite(rank, 3);
    spoil(invitation);
    Error error = errorOf([&] { std::ignore = meet(invitation); });
    EXPECT_THAT(error.what(), Not(HasSubstr("secret")));
    return error;
  };
  const auto expectRefusals = [&] {
    for (const int rank : {0, 2}) {
      const Ranks refused{rank};
      EXPECT_THAT(refusal(rank, [](auto& it) { it.token = "a-secret"; }),
                  IsError(ErrorCode::kInvalidArgument, refused, "token is wrong"));
      EXPECT_THAT(refusal(rank, [](auto& it) { it.jobId = "other"; }),
                  IsError(ErrorCode::kMismatch, refused, "another job"));
      EXPECT_THAT(refusal(rank, [](auto& it) { it.version = "9.9"; }), IsError(ErrorCode::kMismatch, refused, "9.9"));
      EXPECT_THAT(refusal(rank, [](auto& it) { it.ranks = 4; }), IsError(ErrorCode::kMismatch, refused, "4 ranks"));
    }
    EXPECT_THAT(refusal(0, [](auto&) {}), IsError(ErrorCode::kInvalidArgument, Ranks{0}, "duplicate"));
    EXPECT_THAT(refusal(1, [](auto&) {}), IsError(ErrorCode::kInvalidArgument, Ranks{1}, "duplicate of a puppet"));
  };

  auto zero = startRank(0, 3);
  Connection one = sitDown(1, 3);
  expectRefusals();
  auto two = startRank(2, 3);
  one.send(FrameKind::kOffer, encodeOffer({kAmpleSeconds, ""}));
  ASSERT_TRUE(await(one, FrameKind::kResult));
  expectRefusals();
  one.send(FrameKind::kOffer, encodeOffer({kAmpleSeconds, std::string_view("\1\0\0\0", 4)}));
  EXPECT_TRUE(zero.get() && two.get());
}

TEST_F(Rendezvous, ATimeoutMentionsWhoWasRefused) {
  auto zero = inBackground([&] { return errorOf([&] { std::ignore = meet(invite(0, 3)); }); });
  EXPECT_THROW(std::ignore = meet(invite(1, 4)), Error);
  // A rank without patience ends the wait, so the timeout cannot come before the refusal.
  Connection two = sitDown(2, 3);
  two.send(FrameKind::kOffer, encodeOffer({0, ""}));
  EXPECT_THAT(zero.get(), IsError(ErrorCode::kTimeout, Ranks{1}, "it counts 4 ranks"));
}

TEST_F(Rendezvous, AnotherProgramOnThePortIsReportedAndToldNothing) {
  ASSERT_EQ(listen(reservation_.get(), 8), 0);
  auto server = inBackground([&] {
    Connection client(base::Descriptor(accept(reservation_.get(), nullptr, nullptr)));
    sendRaw(client, "SSH-2.0-Something\r\n");
    return client.exchangeBytes();
  });
  const auto taken = IsError(ErrorCode::kSystem, Ranks{}, "another program");
  EXPECT_THAT(errorOf([&] { std::ignore = meet(invite(1, 2)); }), taken);
  EXPECT_FALSE(server.get());
  EXPECT_THAT(errorOf([&] { std::ignore = meet(invite(0, 2, 0.2)); }), taken);
  EXPECT_THAT(errorOf([&] { std::ignore = meet(invite(1, 2, 0.2)); }),
              IsError(ErrorCode::kTimeout, Ranks{0}, "silent"));
}

TEST_F(Rendezvous, RankZeroRaisesItsDescriptorLimitOrSaysThatItCannot) {
  constexpr int kRanks = 1024;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_max < 2 * rlim_t{kRanks}) GTEST_SKIP() << "the hard limit is too low";
  const auto limitTo = [](rlimit files) { return setrlimit(RLIMIT_NOFILE, &files) == 0; };

  Child capped([&] {
    return limitTo({1024, 1024}) && testing::Value(errorOf([&] { std::ignore = meet(invite(0, kRanks)); }),
                                                   IsError(ErrorCode::kSystem, Ranks{0}, "ulimit -Hn"));
  });
  EXPECT_EQ(capped.wait(), 0);

  Child zero([&] { return limitTo({1024, limit.rlim_max}) && meet(invite(0, kRanks)).size == kRanks; });
  ASSERT_TRUE(limitTo({limit.rlim_max, limit.rlim_max}));
  std::list<Connection> others;
  for (int rank = 1; rank < kRanks; ++rank) {
    others.emplace_back(sitDown(rank, kRanks)).send(FrameKind::kOffer, encodeOffer({kAmpleSeconds, ""}));
  }
  for (Connection& other : others) ASSERT_TRUE(await(other, FrameKind::kResult));
  EXPECT_EQ(zero.wait(), 0);
}

}  // namespace
}  // namespace crossdock::tools::job
