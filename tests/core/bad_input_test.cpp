// Bad input on one rank raises one error on all, at once, and leaves the exchange usable.

#include <algorithm>

#include "core/fixture.hpp"

namespace crossdock::test {
namespace {

constexpr int kGoodRanks = 4;
constexpr int kGoodExperts = 12;
constexpr std::int64_t kGoodTokens = 5;

/// A good call of each kind, which one rank spoils.
struct Arguments {
  Tensor x;
  Tensor ids;
  DispatchOptions dispatch;
  Route route;
  Cargo cargo;
  Tensor rows;
  CombineOptions combine;
  CallKind kind;
};

struct Mistake {
  std::function<void(Arguments&)> spoil;
  std::vector<std::string> words;
};

/// On a GPU the error would stay until synchronize(), which the wait calls.
void refuse(HostExchange& exchange, const std::string& reason) {
  exchange.onGpu() ? void(exchange.refuseAsync(reason).wait()) : exchange.refuse(reason);
}

void makeCall(HostExchange& exchange, const Arguments& a, bool async) {
  if (a.kind == CallKind::kDispatch) {
    async ? exchange.dispatchAsync(a.x, a.ids, a.dispatch).wait() : exchange.dispatch(a.x, a.ids, a.dispatch);
  } else if (a.kind == CallKind::kRepeatedDispatch) {
    async ? exchange.dispatchAsync(a.x, a.route, a.cargo).wait() : exchange.dispatch(a.x, a.route, a.cargo);
  } else if (a.kind == CallKind::kCombine) {
    async ? exchange.combineAsync(a.rows, a.route, a.combine).wait() : exchange.combine(a.rows, a.route, a.combine);
  } else if (a.kind == CallKind::kBarrier) {
    exchange.barrier();
  } else {
    refuse(exchange, "the gate {0} gave 100%s NaN");
  }
}

Batch goodBatch() { return Batch::routed({.tokens = std::vector<int>(kGoodRanks, kGoodTokens)}, {0, 4, 6, 7, 10, 11}); }

/// Each rank in turn is the culprit, in blocking and asynchronous calls.
void expectRefused(Rank& rank, HostExchange& exchange, CallKind kind, ErrorCode code,
                   const std::vector<Mistake>& mistakes, const DispatchOptions& options = {}) {
  RoundTrip trip(exchange, goodBatch(), options);
  const Dispatched got = trip.dispatch();
  for (int turn = 0; turn < 2 * std::ssize(mistakes); ++turn) {
    const Mistake& mistake = mistakes[turn / 2];
    SCOPED_TRACE("mistake " + std::to_string(turn / 2));
    const int culprit = (turn / 2 + turn % 2) % kGoodRanks;
    Arguments arguments{trip.x(), trip.ids().clone(), options, got.route, {}, trip.expertRows(), {}, kind};
    if (rank.rank() == culprit) mistake.spoil(arguments);
    const Error error = commonErrorOf(rank, [&] { makeCall(exchange, arguments, turn % 2 == 1); });
    // In a mismatch neither side is wrong, so the other side may be named too.
    const bool named = std::count(error.ranks().begin(), error.ranks().end(), culprit) == 1;
    expectError(error, code, code == ErrorCode::kMismatch && named ? error.ranks() : std::vector{culprit},
                mistake.words);
    expectWords(error.what(), {rankName(culprit)});
    trip.combine(trip.dispatch().route);
  }
  trip.check(got);
}

Tensor floats(std::int64_t rows, std::int64_t cols) { return zeros(DType::kFP32, rows, cols); }

ON_EVERY_WIRE(BadInput);

TEST_P(BadInput, H12IdsOutOfRange) {
  run(kGoodRanks, [](Rank& rank) {
    std::vector<Mistake> mistakes;
    for (const std::int64_t id :
         {std::int64_t{kGoodExperts}, std::int64_t{-2}, (std::int64_t{1} << 32) + 1, INT64_MIN}) {
      mistakes.push_back({[id](Arguments& a) { setId(a.ids, 3, 5, id); }, {"token 3", "slot 5", std::to_string(id)}});
    }
    HostExchange exchange = rank.exchange(kGoodExperts);
    expectRefused(rank, exchange, CallKind::kDispatch, ErrorCode::kInvalidArgument, mistakes);
  });
}

TEST_P(BadInput, ToDispatch) {
  run(kGoodRanks, [](Rank& rank) {
    HostExchange exchange = rank.exchange(kGoodExperts);
    expectRefused(
        rank, exchange, CallKind::kDispatch, ErrorCode::kInvalidArgument,
        {{[](Arguments& a) { a.x.data = nullptr; }, {"x", "null"}},
         {[](Arguments& a) { a.ids.data = nullptr; }, {"expertIds", "null"}},
         {[](Arguments& a) { a.x.rows = -7; }, {"x", "-7"}},
         {[](Arguments& a) { a.x.cols = -7; }, {"x", "-7"}},
         {[](Arguments& a) { a.x.rowStride = -128; }, {"x", "-128"}},
         {[](Arguments& a) { a.x.cols = INT64_MAX; }, {"x", std::to_string(INT64_MAX)}},
         {[](Arguments& a) { a.x.dtype = static_cast<DType>(99); }, {"x"}},
         {[](Arguments& a) { a.ids.rows = 4; }, {"expertIds", "4", "5"}},
         {[](Arguments& a) { a.ids.dtype = DType::kFP32; }, {"expertIds", "fp32"}},
         {[](Arguments& a) { a.dispatch.scales = floats(9, 1); }, {"scales", "9", "5"}},
         {[](Arguments& a) { a.dispatch.weights = floats(5, 7); }, {"weights", "7", "6"}},
         {[](Arguments& a) { a.dispatch.weights = zeros(DType::kBF16, 5, 6); }, {"weights", "bf16"}},
         {[](Arguments& a) { a.dispatch.layout = static_cast<Layout>(9); }, {"layout"}},
         {[](Arguments& a) { a.dispatch.alignment = -8; }, {"alignment", "-8"}},
         {[](Arguments& a) { a.dispatch.alignment = 0; }, {"alignment", "0"}},
         {[](Arguments& a) { a.dispatch.alignment = INT64_MAX; }, {"alignment"}},
         {[](Arguments& a) { a.dispatch.capacity = -9; }, {"capacity", "-9"}},
         {[](Arguments& a) { a.dispatch.capacity = INT64_MAX; }, {"capacity"}},
         {[](Arguments& a) { a.dispatch.expertStride = INT64_MAX; }, {"expertStride"}},
         {[](Arguments& a) { a.dispatch = {.alignment = 8, .expertStride = 30}; }, {"expertStride", "30", "8"}},
         {[](Arguments& a) { a.dispatch = {.capacity = 90, .expertStride = 30}; }, {"expertStride", "capacity"}},
         {[](Arguments& a) { a.dispatch = {.layout = Layout::kRank, .expertStride = 30}; }, {"expertStride", "layout"}},
         {[](Arguments& a) { a.dispatch.placement = Placement::blocks(kGoodExperts, 7); }, {"placement", "7", "4"}},
         {[](Arguments& a) { a.kind = CallKind::kRefusal; }, {"the gate {0} gave 100%s NaN"}}});
  });
}

TEST_P(BadInput, H14MoreTokensThanTheCap) {
  run(kGoodRanks, [](Rank& rank) {
    HostExchange exchange = rank.exchange(kGoodExperts);
    const auto addTokens = [](Arguments& a) {
      a.x = zeros(DType::kBF16, 9, 128);
      a.ids = repeatedIds(9, {-1, -1, -1, -1, -1, -1});
    };
    expectRefused(rank, exchange, CallKind::kDispatch, ErrorCode::kInvalidArgument,
                  {{addTokens, {"maxTokens", "9", "5"}}},
                  {.expertStride = kGoodRanks * kGoodTokens, .maxTokens = kGoodTokens});
  });
}

TEST_P(BadInput, ToRepeatedDispatchAndCombine) {
  run(kGoodRanks, [](Rank& rank) {
    HostExchange exchange = rank.exchange(kGoodExperts);
    HostExchange other = rank.exchange(kGoodExperts);
    const Route foreign = RoundTrip(other, goodBatch()).dispatch().route;
    const Mistake foreignRoute{[&](Arguments& a) { a.route = foreign; }, {"route"}};
    const Mistake noRoute{[](Arguments& a) { a.route = {}; }, {"route"}};
    expectRefused(rank, exchange, CallKind::kRepeatedDispatch, ErrorCode::kInvalidArgument,
                  {foreignRoute,
                   noRoute,
                   {[](Arguments& a) { a.x.rows = 4; }, {"x", "4", "5"}},
                   {[](Arguments& a) { a.cargo.scales = floats(9, 1); }, {"scales", "9"}},
                   {[](Arguments& a) { a.cargo.weights = floats(5, 7); }, {"weights", "7"}}});
    expectRefused(rank, exchange, CallKind::kCombine, ErrorCode::kInvalidArgument,
                  {foreignRoute,
                   noRoute,
                   {[](Arguments& a) { a.rows.data = nullptr; }, {"rows", "null"}},
                   {[](Arguments& a) { a.rows.rows = 19; }, {"rows", "19", "20|40"}},
                   {[](Arguments& a) { a.rows.dtype = DType::kFP8E4M3; }, {"rows", "fp8_e4m3"}},
                   {[](Arguments& a) { a.combine.weights = floats(9, 6); }, {"weights", "9", "5"}},
                   {[](Arguments& a) { a.combine.weights = zeros(DType::kFP16, 5, 6); }, {"weights", "fp16"}},
                   {[](Arguments& a) { a.combine.useDispatchedWeights = true; }, {"useDispatchedWeights"}},
                   {[](Arguments& a) { a.combine.reduction.perNode = true; }, {"perNode", "perRank"}},
                   {[](Arguments& a) {
                      a.combine.biases = {a.x, floats(5, 128)};
                    },
                    {"bias|biases", "fp32"}},
                   {[](Arguments& a) { a.combine.biases = {zeros(DType::kBF16, 5, 127)}; }, {"bias|biases", "127"}},
                   {[](Arguments& a) { a.combine.rowValues = floats(19, 1); }, {"rowValues", "19"}},
                   {[](Arguments& a) { a.combine.out = zeros(DType::kBF16, 9, 128); }, {"out", "9"}},
                   {[](Arguments& a) { a.combine.out = strided(a.x, 7, 0); }, {"out"}},
                   {[](Arguments& a) { (a.combine.out = a.x.clone())->rowStride = 0; }, {"out"}}});
    expectRefused(rank, exchange, CallKind::kCombine, ErrorCode::kInvalidArgument,
                  {{[](Arguments& a) { a.combine.weights = floats(5, 6); }, {"weights", "layout"}}},
                  {.layout = Layout::kRank});
  });
}

TEST_P(BadInput, H20RanksDisagreeAboutADispatch) {
  run(kGoodRanks, [](Rank& rank) {
    HostExchange exchange = rank.exchange(kGoodExperts);
    const Placement scattered({0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3}, kGoodRanks);
    expectRefused(
        rank, exchange, CallKind::kDispatch, ErrorCode::kMismatch,
        {{[](Arguments& a) { a.x = zeros(DType::kBF16, 5, 256); }, {"hidden|width|columns", "128", "256"}},
         {[](Arguments& a) { a.x.dtype = DType::kFP16; }, {"bf16", "fp16"}},
         {[](Arguments& a) { a.ids.cols = 5; }, {"top-k|topk", "5", "6"}},
         {[](Arguments& a) { a.dispatch.maxTokens = 8; }, {"maxTokens", "8", "7"}},
         {[](Arguments& a) { a.dispatch.layout = Layout::kRank; }, {"layout"}},
         {[](Arguments& a) { a.dispatch.alignment = 16; }, {"alignment", "16"}},
         {[](Arguments& a) { a.dispatch.expertStride = 64; }, {"expertStride", "64"}},
         {[](Arguments& a) { a.dispatch.scales = floats(5, 1); }, {"scales"}},
         {[](Arguments& a) { a.dispatch.weights = floats(5, 6); }, {"weights"}},
         {[](Arguments& a) { a.dispatch.masked = true; }, {"masked"}},
         {[](Arguments& a) { a.dispatch.placement = Placement::blocks(24, kGoodRanks); }, {"numExperts", "24", "12"}},
         {[&](Arguments& a) { a.dispatch.placement = scattered; }, {"placement"}},
         {[](Arguments& a) { a.kind = CallKind::kCombine; }, {"dispatch", "combine"}},
         {[](Arguments& a) { a.kind = CallKind::kRepeatedDispatch; }, {"dispatch"}},
         {[](Arguments& a) { a.kind = CallKind::kBarrier; }, {"dispatch", "barrier"}}},
        {.maxTokens = 7});
  });
}

TEST_P(BadInput, H20RanksDisagreeAboutACallOnARoute) {
  run(kGoodRanks, [](Rank& rank) {
    HostExchange exchange = rank.exchange(kGoodExperts);
    const Route earlier = RoundTrip(exchange, goodBatch()).dispatch().route;
    const Mistake otherRoute{[&](Arguments& a) { a.route = earlier; }, {"route"}};
    expectRefused(rank, exchange, CallKind::kRepeatedDispatch, ErrorCode::kMismatch,
                  {otherRoute, {[](Arguments& a) { a.x.cols = 64; }, {"64", "128"}}});
    expectRefused(rank, exchange, CallKind::kCombine, ErrorCode::kMismatch,
                  {otherRoute,
                   {[](Arguments& a) { a.rows.cols = 64; }, {"64", "128"}},
                   {[](Arguments& a) { a.rows.dtype = DType::kFP16; }, {"bf16", "fp16"}},
                   {[](Arguments& a) { a.combine.reduction = Reduction::nested(); }, {"reduction"}},
                   {[](Arguments& a) { a.combine.weights = floats(5, 6); }, {"weights"}},
                   {[](Arguments& a) { a.combine.rowValues = floats(a.rows.rows, 1); }, {"rowValues"}},
                   {[](Arguments& a) { a.kind = CallKind::kDispatch; }, {"dispatch", "combine"}}});
  });
}

TEST_P(BadInput, AnOutputOverflowsOnOneRank) {
  run(kGoodRanks, [](Rank& rank) {
    HostExchange exchange = rank.exchange(kGoodExperts);
    const Mistake tooSmall{[](Arguments& a) { a.dispatch.capacity = 19; }, {"capacity", "19", "20|40"}};
    for (const Layout layout : kLayouts) {
      expectRefused(rank, exchange, CallKind::kDispatch, ErrorCode::kOverflow, {tooSmall, tooSmall, tooSmall},
                    {.layout = layout, .capacity = 40});
    }
  });
}

TEST_P(BadInput, SeveralRanksAtOnceAndWithLargeBatchesUnderWay) {
  run(kGoodRanks, [](Rank& rank) {
    HostExchange exchange = rank.exchange(kGoodRanks);
    RoundTrip trip(exchange, allToAll(kGoodRanks, 300, 2048));
    const Tensor ids = trip.ids().clone();
    if (rank.rank() % 2 == 1) setId(ids, 299, 0, 70 + rank.rank());
    const auto before = trip.dispatchAsync();
    const auto bad = exchange.dispatchAsync(trip.x(), ids);
    const auto after = trip.dispatchAsync();
    const Error error = commonErrorOf(rank, [&] { bad.wait(); });
    EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument);
    expectWords(error.what(), {"rank 1", "71"});
    EXPECT_STREQ(errorOf([&] { bad.wait(); }).what(), error.what());
    trip.check(before.wait());
    trip.check(after.wait());
  });
}

TEST_P(BadInput, AVeryLongRefusalStillReachesEveryRank) {
  run(kGoodRanks, [](Rank& rank) {
    HostExchange exchange = rank.exchange(kGoodExperts);
    const Error error = commonErrorOf(rank, [&] {
      if (rank.rank() == 3) refuse(exchange, "because " + std::string(kMiB, 'o'));
      exchange.barrier();
    });
    expectError(error, ErrorCode::kInvalidArgument, {3}, {"rank 3", "because"});
    expectUsable(exchange);
  });
}

}  // namespace
}  // namespace crossdock::test
