// The other tests are worth only as much as the harness and the reference.

#include <gtest/gtest-spi.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <stdexcept>

#include "core/fixture.hpp"

namespace crossdock::test {
namespace {

/// What the parent reports when rank 1 of two does `action`.
std::string failuresOf(const std::function<void(Rank&)>& action, const Cluster& cluster = Cluster::of({2})) {
  testing::TestPartResultArray failures;
  {
    const testing::ScopedFakeTestPartResultReporter reporter(
        testing::ScopedFakeTestPartResultReporter::INTERCEPT_ALL_THREADS, &failures);
    runRanks(cluster, [&](Rank& rank) {
      if (rank.rank() == 1) action(rank);
    });
  }
  std::string text;
  for (int i = 0; i < failures.size(); ++i) text += failures.GetTestPartResult(i).message();
  return text;
}

TEST(Harness, ReportsWhatGoesWrongInARank) {
  const auto fail = [](Rank&) { ADD_FAILURE() << "wrong sum"; };
  expectWords(failuresOf(fail), {"rank 1", "wrong sum"});
  expectWords(failuresOf(fail, {.nodeOfRank = {0, 0}, .asThreads = true}), {"rank 1", "wrong sum"});
  expectWords(failuresOf([](Rank&) { throw std::runtime_error("surprise"); }), {"rank 1", "surprise"});
  expectWords(failuresOf([](Rank&) { std::raise(SIGKILL); }), {"rank 1", "crashed"});
  expectWords(failuresOf([](Rank&) { std::_Exit(0); }), {"rank 1", "exited"});
  expectWords(failuresOf([](Rank& rank) { rank.sync(); }), {"rank 0 ended"});
  expectWords(failuresOf([](Rank&) { sleepSeconds(60); }, {.nodeOfRank = {0, 0}, .watchdogSeconds = 0.1}), {"hung"});
}

TEST(Harness, AcceptsPlannedFaultsButNotTheFailuresBeforeThem) {
  EXPECT_EQ(failuresOf([](Rank& rank) { rank.die(); }), "");
  EXPECT_EQ(failuresOf([](Rank& rank) { rank.freeze(); }), "");
  EXPECT_EQ(failuresOf([](Rank& rank) { rank.exitNow(); }), "");
  expectWords(failuresOf([](Rank& rank) {
                ADD_FAILURE() << "last words";
                rank.die();
              }),
              {"last words"});
}

#ifdef __SANITIZE_ADDRESS__
TEST(Harness, ReportsALeakInARank) {
  expectWords(failuresOf([](Rank&) {
                std::fclose(stderr);
                for (int i = 0; i < 100; ++i) new int(i);
              }),
              {"rank 1", "exited"});
}
#endif

TEST(Conversions, EverySixteenBitNumberSurvivesAndTiesGoToEven) {
  for (const DType dtype : {DType::kBF16, DType::kFP16}) {
    for (std::uint32_t bits = 0; std::isfinite(decode(dtype, bits + 1)); ++bits) {
      const float low = decode(dtype, bits);
      const float middle = low + (decode(dtype, bits + 1) - low) / 2;
      ASSERT_EQ(encode(dtype, -low), bits | 0x8000);
      ASSERT_EQ(encode(dtype, std::nextafter(middle, 0.0F)), bits);
      ASSERT_EQ(encode(dtype, middle), bits + bits % 2);
      ASSERT_EQ(encode(dtype, std::nextafter(middle, INFINITY)), bits + 1);
    }
  }
  EXPECT_EQ(decode(DType::kBF16, 0x3F80), 1);
  EXPECT_EQ(decode(DType::kFP16, 0x0001), 0x1p-24F);
  EXPECT_EQ(decode(DType::kFP16, 0x7BFF), 65504);
  EXPECT_EQ(encode(DType::kFP16, 65519), 0x7BFF);
  EXPECT_EQ(encode(DType::kFP16, 65520), 0x7C00);
}

TEST(Reference, OrdersRowsAsWorkedOutOnPaper) {
  const PerRank ids{repeatedIds(2, {1, 0, 1}), repeatedIds(1, {-1, 2, 0})};
  const Reference byExpert({.rankOfExpert = {0, 0, 1}, .nodeOfRank = {0, 0}, .alignment = 4}, ids);
  EXPECT_EQ(byExpert.at(0).counts, (std::vector<std::int64_t>{3, 4}));
  EXPECT_EQ(byExpert.at(0).expertStarts, (std::vector<std::int64_t>{0, 4}));
  EXPECT_EQ(byExpert.at(0).slotRows, (std::vector{4, 0, 5, 6, 1, 7, -1, -1, 2}));
  const Reference byRank({.rankOfExpert = {0, 0, 1}, .nodeOfRank = {0, 0}, .layout = Layout::kRank}, ids);
  EXPECT_EQ(byRank.at(0).slotRows, (std::vector{0, 0, 0, 1, 1, 1, -1, -1, 2}));
  EXPECT_EQ(byRank.at(1).sourceStarts, (std::vector{0, 0, 1}));
}

TEST(Reference, SumsAsWorkedOutOnPaper) {
  // FP32 drops a 1 that is added to 2^24, so each order of the rows 2^24, 1 and -2^24 leaves its mark.
  const PerRank rows{filled(DType::kFP32, 1, 1, 0x1p24F), filled(DType::kFP32, 1, 1, 1),
                     filled(DType::kFP32, 1, 1, -0x1p24F)};
  const auto sum = [&](const std::vector<int>& nodes, const Reduction& reduction) {
    const Reference reference({.rankOfExpert = {0, 1, 2}, .nodeOfRank = nodes},
                              {repeatedIds(1, {2, 0, 1}), repeatedIds(0, {0, 0, 0}), repeatedIds(0, {0, 0, 0})});
    return valueAt(reference.combine(0, rows, {.reduction = reduction}), 0, 0);
  };
  EXPECT_EQ(sum({0, 0, 0}, Reduction::exact()), 1);
  EXPECT_EQ(sum({0, 0, 0}, {.perRank = true}), 0);
  EXPECT_EQ(sum({0, 0, 0}, {.perRank = true, .order = GroupOrder::kLastSlot}), 1);
  EXPECT_EQ(sum({0, 0, 1}, Reduction::nested()), 0);
  EXPECT_EQ(sum({0, 1, 0}, Reduction::nested()), 1);
}

TEST(Reference, NoticesOneWrongBit) {
  Random random(1);
  const Tensor tensor = randomTensor(random, DType::kBF16, 3, 5);
  const Tensor copy = strided(tensor, 2, 1);
  EXPECT_SAME_BITS(copy, tensor);
  tensor.row<std::uint16_t>(2)[4] ^= 1;
  expectWords(difference(copy, tensor), {"2, 4"});
}

}  // namespace
}  // namespace crossdock::test
