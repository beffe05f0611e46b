// The tests of tests/core, with every exchange on a GPU. --gtest_filter runs others than those chosen here.

#include <gtest/gtest.h>

#include <cstdlib>

#include "support/host_exchange.hpp"

namespace {

constexpr const char* kChosen =
    "-"
    // These build no exchange, or do not look beyond what both devices share.
    "Harness.*:Conversions.*:Reference.*:Options.*:Provider.*:Descriptors.*:ShrinkOnOneNode.*:ShrinkAcrossAPartition.*:"
    // These look at the host's pages or owners. A GPU's tails are not sparse.
    "Numa.*:SparseTails.*:Heap.H15*:Heap.H31*:Shapes.H13*:Async.InputsLive*:Routes.SumsIgnore*:"
    // On a GPU an error takes later calls with it, and a live rank cannot be masked once it has its grants.
    "BadInput.SeveralRanksAtOnce*:LateRank.ChangesNothing*:RandomFreezes.AreSurvivedByMasking:MaskedAcross*:"
    // Only a wait brings a result to the host, and ranks of one process would share the default stream.
    "Async.H25*:RandomProgram.WithRanksAsThreads*:"
    // Too slow for the stand-in.
    "RandomProgram.WithLarge*:LeaksAcrossNodes.*:Exchanges.*:Topology.TwentyFour*:Shapes.CountsAndRows*:"
    // TCP, which costs the most to start, is left to the random programs, the deaths and the masks.
    "Async.*/Tcp:BadInput.*/Tcp:Building.*/Tcp:Heap.*/Tcp:Lateness.*/Tcp:LateRank.*/Tcp:Leaks.*/Tcp:Lifetime.*/Tcp:"
    "Membership.*/Tcp:OnRequest.*/Tcp:Ordering.*/Tcp:Routes.*/Tcp:Shapes.*/Tcp:Shrink.*/Tcp:"
    // The host refuses these before any node is involved.
    "BadInput.To*/Chaos:BadInput.H20*/Chaos";

}  // namespace

int main(int argc, char** argv) {
  // A real driver ignores these. With three GPUs some ranks share one, and unordered writes make the flush matter.
  setenv("CUDA_STAND_IN_GPUS", "3", 0);
  setenv("CUDA_STAND_IN_WRITES_ORDERING", "0", 0);
  setenv("CUDA_STAND_IN_GRANULARITY_KIB", "64", 0);
  crossdock::test::testsRunOnGpus = true;
  if (GTEST_FLAG_GET(filter) == "*") GTEST_FLAG_SET(filter, kChosen);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
