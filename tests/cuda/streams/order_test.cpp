// Stream order: what the host waits for, and when memory is leased again.

#include <thread>

#include "cuda/streams/gpu_rank.hpp"

namespace crossdock::test {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

void onRanks(const std::vector<int>& nodes, const std::function<void(Rank&, GpuRank&, Trip&)>& body,
             const std::function<void(ExchangeOptions&)>& adjust = {}) {
  runRanks(Cluster::of(nodes), [&](Rank& rank) {
    const Shape shape = smallShape(rank.cluster());
    GpuRank self(rank, shape.experts, adjust);
    Trip trip(self, shape, 1);
    trip.expectResult(trip.run(trip.fixed()));
    body(rank, self, trip);
  });
}

TEST(Streams, FixedCallsWaitForNobodyAndReuseTheirMemory) {
  for (const auto& nodes : {std::vector{2}, std::vector{2, 1}}) {
    onRanks(nodes, [](Rank& rank, GpuRank& self, Trip& trip) {
      const DispatchOptions options{.capacity = 10'000, .maxTokens = 9};
      trip.expectResult(trip.run(options));
      const std::size_t warmed = self.exchange.statistics().heap.committed;
      const Gate gate(self.stream);
      if (self.rank > 0) rank.await(0, "enqueued");
      Tensor result;
      for (int i = 0; i < 20; ++i) result = trip.run(options);
      if (self.rank == 0) rank.post("enqueued");
      EXPECT_EQ(self.exchange.statistics().heap.committed, warmed);
      gate.open();
      trip.expectResult(result);
      self.exchange.synchronize();
      if (standin::active()) {
        EXPECT_EQ(standin::synchronizingCalls("crossdock-proxy"), 0);
        EXPECT_GT(standin::synchronizingCalls(""), 0);
      }
    });
  }
}

TEST(Streams, AnAsynchronousCallOvertakesWorkAfterItsEvent) {
  onRanks({2}, [](Rank&, GpuRank& self, Trip& trip) {
    CUevent ready = nullptr;
    CROSSDOCK_CU(cuEventCreate, &ready, CU_EVENT_DISABLE_TIMING);
    CROSSDOCK_CU(cuEventRecord, ready, self.stream);
    const Gate gate(self.stream);
    std::optional<cuda::AfterScope> after(ready);
    const auto early = self.exchange.dispatchAsync(trip.x, trip.ids);
    after.reset();
    const auto late = self.exchange.dispatchAsync(trip.x, trip.ids);
    EXPECT_TRUE(eventually([&] { return early.ready(); }));
    sleepSeconds(0.05);
    EXPECT_FALSE(late.ready());
    gate.open();
    for (const auto& pending : {late, early}) {
      const Dispatched got = pending.wait();
      trip.expectResult(self.exchange.combineAsync(got.rows, got.route, {.weights = trip.weights}).wait().rows);
    }
    CROSSDOCK_CU(cuEventDestroy, ready);
  });
}

TEST(Streams, CallsOnDifferentStreamsRunInTheOrderOfSubmission) {
  onRanks({2}, [](Rank& rank, GpuRank& self, Trip& first) {
    const Trip second(self, smallShape(rank.cluster()), 2);
    const OwnStream other;
    std::optional<Gate> gate;
    if (self.rank == 0) gate.emplace(self.stream);
    const Tensor one = first.run(first.fixed());
    {
      const cuda::StreamScope scope(other);
      const Tensor two = second.run(second.fixed());
      sleepSeconds(0.05);
      gate.reset();
      second.expectResult(two);
    }
    first.expectResult(one);
  });
}

TEST(Leases, WaitForEveryStreamThatUsedThem) {
  for (const bool recorded : {true, false}) {
    onRanks({1}, [&](Rank&, GpuRank& self, Trip&) {
      const auto lease = [&] { return self.exchange.empty(DType::kUInt8, 1, 16 * kMiB); };
      const OwnStream other;
      Tensor tensor = lease();
      const void* const address = tensor.data;
      const Gate gate(other);
      // Either by saying so, or by being current when the lease ends.
      if (recorded) cuda::recordStream(tensor, other);
      {
        const cuda::StreamScope scope(recorded ? CUstream(self.stream) : CUstream(other));
        tensor = {};
      }
      self.exchange.synchronize();
      const Tensor meanwhile = lease();
      EXPECT_NE(meanwhile.data, address);
      gate.open();
      CROSSDOCK_CU(cuStreamSynchronize, other);
      EXPECT_EQ(lease().data, address);
    });
  }
}

TEST(Leases, WaitForAStreamOfAnotherGpu) {
  onRanks({1}, [](Rank&, GpuRank& self, Trip&) {
    if (cuda::deviceCount() < 2) return;
    const auto lease = [&] { return self.exchange.empty(DType::kUInt8, 1, 16 * kMiB); };
    const cuda::Gpu::Scope elsewhere(cuda::Gpu::at(1));
    const OwnStream other;
    Tensor tensor = lease();
    const void* const address = tensor.data;
    const Gate gate(other);
    cuda::recordStream(tensor, other);
    tensor = {};
    self.exchange.synchronize();
    const Tensor meanwhile = lease();
    EXPECT_NE(meanwhile.data, address);
    gate.open();
    CROSSDOCK_CU(cuStreamSynchronize, other);
    EXPECT_EQ(lease().data, address);
  });
}

TEST(Leases, OutliveTheirExchangeAndThenReturnToTheDriver) {
  if (!standin::active()) GTEST_SKIP() << "only the stand-in counts memory";
  runRanks(Cluster::of({2}), [](Rank& rank) {
    const Shape shape = smallShape(rank.cluster());
    GpuRank self(rank, shape.experts);
    const Trip trip(self, shape, 1);
    const std::uint64_t before = standin::bytesAllocated();
    ExchangeOptions options = rank.options(shape.experts);
    options.device = self.device;
    Tensor result;
    {
      Exchange brief(rank.group(), options);
      if (self.rank == 1) sleepSeconds(0.2);
      const Dispatched got = brief.dispatch(trip.x, trip.ids, trip.fixed());
      result = brief.combine(got.rows, got.route, {.weights = trip.weights}).rows;
    }
    trip.expectResult(result);
    EXPECT_GT(standin::bytesAllocated(), before + kMiB);
    result = {};
    EXPECT_LT(standin::bytesAllocated(), before + kMiB);
  });
}

TEST(IdleHeap, ReturnsUnaskedAndGrowsBack) {
  onRanks(
      {2},
      [](Rank& rank, GpuRank& self, Trip& trip) {
        const DispatchOptions large{.capacity = 300'000, .maxTokens = 9};
        const auto committed = [&] { return self.exchange.statistics().heap.committed; };
        trip.expectResult(trip.run(large));
        EXPECT_GT(committed(), 40 * kMiB);
        EXPECT_TRUE(eventually([&] { return committed() <= 16 * kMiB; }));
        EXPECT_GT(committed(), 0);
        // The memory is free only once peers have unmapped it too.
        if (standin::active()) {
          EXPECT_TRUE(eventually([] {
            return standin::calls("cuMemImportFromShareableHandle") + standin::calls("cuMemCreate") -
                       standin::calls("cuMemRelease") ==
                   2;
          }));
        }
        rank.sync();
        trip.expectResult(trip.run(large));
      },
      [](ExchangeOptions& options) { options.idleHeap = 16 * kMiB; });
}

TEST(IdleHeap, IsNotPinnedBySmallLeases) {
  onRanks({1}, [](Rank&, GpuRank& self, Trip&) {
    static_cast<void>(self.exchange.empty(DType::kUInt8, 1, 32 * kMiB));
    self.exchange.synchronize();
    std::vector<Tensor> small(12);
    for (Tensor& each : small) each = self.exchange.empty(DType::kUInt8, 1, kMiB);
    EXPECT_GE(self.exchange.trim(), 32 * kMiB);
  });
}

TEST(MaxSms, CapsEveryGrid) {
  if (!standin::active()) GTEST_SKIP() << "only the stand-in sees grids";
  for (const std::optional<int> cap : {std::optional<int>(), std::optional(2)}) {
    runRanks(Cluster::of({1, 1}), [&](Rank& rank) {
      const Shape shape{.tokens = {150, 40}, .hidden = 1040, .experts = 6, .topk = 4};
      GpuRank self(rank, shape.experts, [&](ExchangeOptions& options) { options.maxSms = cap; });
      const Trip trip(self, shape, 1);
      trip.expectResult(trip.run({}));
      EXPECT_EQ(standin::takeLargestGrid() <= 2, cap.has_value());
    });
  }
}

TEST(DeferredError, SkipsLaterCallsUntilEveryRankHasSynchronised) {
  onRanks({2, 1}, [](Rank&, GpuRank& self, Trip& trip) {
    const Tensor bad = self.put(repeatedIds(9, {0, self.rank == 1 ? 77 : 1, 2}));
    const std::uint64_t calls = self.exchange.statistics().calls;
    {
      const Gate gate(self.stream);
      static_cast<void>(self.exchange.dispatch(trip.x, bad, trip.fixed()));
      // The ranks run ahead by different amounts.
      for (int i = 0; i < self.rank; ++i) static_cast<void>(trip.run(trip.fixed()));
    }
    const Error error = errorOf([&] { self.exchange.synchronize(); });
    EXPECT_EQ(error.ranks(), std::vector{1});
    EXPECT_TRUE(says(error, "expertIds has 77 at token 0, slot 1")) << error.what();
    EXPECT_EQ(self.exchange.statistics().calls, calls + 1);
    trip.expectResult(trip.run({}));
  });
}

TEST(DeferredError, StaysEvenOnTheRankThatCausedItAndGotItAtOnce) {
  onRanks({2}, [](Rank&, GpuRank& self, Trip& trip) {
    const Dispatched got = self.exchange.dispatch(trip.x, trip.ids);
    if (self.rank == 0) {
      EXPECT_TRUE(says(errorOf([&] { self.exchange.combine(trip.ids, got.route); }), "rank 0, combine"));
      EXPECT_TRUE(says(errorOf([&] { self.exchange.barrier(); }), "synchronize()"));
    } else {
      static_cast<void>(self.exchange.combineAsync(got.rows, got.route));
    }
    EXPECT_EQ(errorOf([&] { self.exchange.synchronize(); }).ranks(), std::vector{0});
    trip.expectResult(trip.run({}));
  });
}

TEST(Parts, ARanksSumIsNumberedByItsFirstSlotThoughAnotherRanksComesBetween) {
  onRanks({1, 2}, [](Rank&, GpuRank&, Trip& trip) {
    trip.route({2, 4, 3});
    trip.expectResult(trip.run({}, {.perRank = true}), 1, {.perRank = true});
  });
}

TEST(Closing, FailsACallThatNobodyHasWaitedForAndLeavesItsHandleUsable) {
  onRanks({2}, [](Rank& rank, GpuRank& self, Trip& trip) {
    if (self.rank == 0) {
      const auto pending = self.exchange.dispatchAsync(trip.x, trip.ids);
      { const Exchange closed = std::move(self.exchange); }
      EXPECT_EQ(errorOf([&] { pending.wait(); }).code(), ErrorCode::kRankGone);
    }
    rank.sync();
  });
}

TEST(Closing, LetsTakenResultsAndQueuedReplaysFinishEvenIfInterrupted) {
  for (const bool replays : {false, true}) {
    std::atomic<bool> interrupted = false;
    onRanks(
        {2},
        [&](Rank&, GpuRank& self, Trip& trip) {
          Tensor result;
          std::optional<Graph> graph;
          if (replays) graph.emplace(self.stream, [&] { result = trip.run(trip.fixed()); });
          const Gate gate(self.stream);
          replays ? graph->launch() : void(result = trip.run(trip.fixed()));
          std::thread opener([&] {
            sleepSeconds(0.1);
            gate.open();
          });
          interrupted = self.rank == 0;
          if (self.rank == 0) const Exchange closed = std::move(self.exchange);
          opener.join();
          if (self.rank == 1) trip.expectResult(result);
          if (self.rank == 1) self.exchange.synchronize();
        },
        [&](ExchangeOptions& options) { options.interrupted = [&] { return interrupted.load(); }; });
  }
}

TEST(WrongDevice, IsRefusedOnEveryRank) {
  onRanks({2}, [](Rank&, GpuRank& self, Trip& trip) {
    const Tensor x = self.rank == 1 ? GpuRank::get(trip.x) : trip.x;
    const Error error = errorOf([&] { self.exchange.dispatch(x, trip.ids); });
    EXPECT_TRUE(says(error, "rank 1") && says(error, "x is on cpu, but the exchange is on cuda:")) << error.what();
    trip.expectResult(trip.run({}));
  });
}

}  // namespace
}  // namespace crossdock::test
