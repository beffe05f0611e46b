// A forwarder deals rows by ids that came over the network, so it must never be led outside a grant.

#include <gtest/gtest.h>

#include "crossdock/error.hpp"
#include "plan/leg.hpp"

namespace crossdock::plan {
namespace {

using Ids = std::vector<std::int32_t>;

class ForwardedLeg : public testing::Test {
 protected:
  /// Records 5 and 6; rows 10 and 11 for expert 0, and row 20 for expert 1.
  const Ids share_{5, 2, 10, 20, 2, 1};

  Load grant(const Ids& share, Load size = {21, 7}) {
    std::span<const std::int32_t> rest = share;
    return cursors_.grant(0, size, rest);
  }
  Ids rowsFor(const Ids& ids) {
    std::vector<Slot> slots(ids.size());
    for (std::size_t at = 0; at < ids.size(); at += 2) cursors_.place({&ids[at], 2}, &slots[at]);
    Ids rows;
    for (const Slot& slot : slots) rows.push_back(slot.row);
    return rows;
  }

  const Paths paths_{Topology({0, 1}), 0, false};
  const Atlas atlas_{Placement::blocks(4, 2), paths_};
  Cursors cursors_{atlas_, Layout::kExpert, 1};
};

TEST_F(ForwardedLeg, DealsItsGrantInOrder) {
  EXPECT_EQ(grant(share_).rows, 21);
  EXPECT_EQ(rowsFor({0, 3}), (Ids{10, -1}));
  EXPECT_FALSE(cursors_.exhausted());
  EXPECT_EQ(rowsFor({1, 0}), (Ids{20, 11}));
  EXPECT_TRUE(cursors_.exhausted());
}

TEST_F(ForwardedLeg, RefusesAGrantOutsideTheOutput) {
  EXPECT_THROW(grant(share_, {20, 7}), Error);
  EXPECT_THROW(grant(share_, {21, 6}), Error);
  EXPECT_THROW(grant({5, 2, -1, 20, 2, 1}), Error);
  EXPECT_THROW(grant({5, 2, 10}), Error);
}

TEST_F(ForwardedLeg, RefusesIdsBeyondItsGrant) {
  for (const Ids& ids : {Ids{1, 1}, Ids{0, -1, 0, -1, 1, -1}, Ids{4, 0}, Ids{-2, 0}}) {
    cursors_ = Cursors(atlas_, Layout::kExpert, 1);
    grant(share_);
    EXPECT_THROW(rowsFor(ids), Error) << testing::PrintToString(ids);
  }
}

}  // namespace
}  // namespace crossdock::plan
