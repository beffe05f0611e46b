#include "plan/spare_blocks.hpp"

#include <gtest/gtest.h>

#include <cstring>
#include <vector>

namespace crossdock::plan {
namespace {

TEST(SpareBlocks, ServeTheNextTableOfLikeSizeOnce) {
  static SpareBlocks spares;
  void* const first = spares.take(100'000);
  spares.give(first, 100'000);

  void* const larger = spares.take(200'000);
  void* const alike = spares.take(130'000);
  void* const another = spares.take(130'000);
  std::memset(alike, 0, 130'000);
  EXPECT_NE(larger, first);
  EXPECT_EQ(alike, first);
  EXPECT_NE(another, first);
  for (void* block : {larger, alike, another}) ::operator delete(block);
}

TEST(SpareBlocks, AreAllFreedByClear) {
  SpareBlocks spares;
  for (const std::size_t bytes : {SpareBlocks::kLeastBytes + 1, SpareBlocks::kMostBytes}) {
    spares.give(spares.take(bytes), bytes);
  }
  EXPECT_EQ(spares.clear(), 2 * SpareBlocks::kLeastBytes + SpareBlocks::kMostBytes);
  EXPECT_EQ(spares.clear(), 0U);
}

TEST(SpareBlocks, KeepTheNewest) {
  static SpareBlocks spares;
  std::vector<void*> blocks(SpareBlocks::kBlocks + 3);
  for (void*& block : blocks) block = spares.take(SpareBlocks::kLeastBytes);
  for (void* block : blocks) spares.give(block, SpareBlocks::kLeastBytes);

  for (std::size_t age = 0; age < SpareBlocks::kBlocks; ++age) {
    void* const block = spares.take(SpareBlocks::kLeastBytes);
    EXPECT_EQ(block, blocks.rbegin()[age]);
    ::operator delete(block);
  }
}

}  // namespace
}  // namespace crossdock::plan
