// Whole exchanges, whose ranks are threads, with their traffic corrupted: set-up, headers, rows and sums, as
// the code that uses them reads them. The input is one byte that picks the calls' options, and then a list of Edits.

#include "crossdock/exchange.hpp"

#include <atomic>
#include <cstring>
#include <thread>

#include "base/resources.hpp"
#include "engine/hooks.hpp"
#include "fuzz/memory_fabric.hpp"
#include "fuzz/target.hpp"

namespace crossdock::fuzz {
namespace {

constexpr int kThreads = 3;
constexpr int kExperts = 6;
constexpr int kTokens = 3;
constexpr int kTopk = 2;

enum Option : std::uint8_t { kByRank = 1, kWeighted = 2, kNested = 4, kMasked = 8, kFixed = 16, kValues = 32 };

Tensor blank(DType dtype, std::int64_t rows, std::int64_t cols) {
  Tensor tensor = Tensor::empty(dtype, rows, cols);
  std::fill_n(tensor.row(0), rows * tensor.rowBytes(), std::byte{0});
  return tensor;
}

/// Corrupt rows may arrive, but a caller must be able to follow the tables.
void checkTables(const Dispatched& got) {
  const Route& route = got.route;
  check(got.rows.rows == route.rows(), "the output has the route's rows");
  for (const std::int32_t row : route.slotRows()) check(row >= -1 && row < route.rows(), "a slot's row exists");
  for (const std::int32_t expert : route.localExperts()) {
    check(expert >= -1 && expert < std::ssize(route.counts()), "a slot's expert exists");
  }
  const auto starts = route.sourceStarts();
  check(std::is_sorted(starts.begin(), starts.end()) && starts.back() == route.receivedTokens(), "sources ascend");
}

void makeCalls(Exchange& exchange, std::uint8_t options) {
  const auto when = [&](bool wanted, const Tensor& tensor) { return wanted ? std::optional(tensor) : std::nullopt; };
  const Tensor x = blank(DType::kBF16, kTokens, 4);
  const Tensor weights = blank(DType::kFP32, kTokens, kTopk);
  const Tensor ids = blank(DType::kInt32, kTokens, kTopk);
  for (int slot = 0; slot < kTokens * kTopk; ++slot) ids.row<std::int32_t>(0)[slot] = (slot * 5 + 1) % 7 - 1;

  const bool byRank = (options & kByRank) != 0;
  const Dispatched got =
      exchange.dispatch(x, ids,
                        {.weights = when((options & kWeighted) != 0, weights),
                         .layout = byRank ? Layout::kRank : Layout::kExpert,
                         .capacity = (options & kFixed) != 0 ? std::optional<std::int64_t>(16) : std::nullopt,
                         .masked = (options & kMasked) != 0});
  checkTables(got);
  exchange.dispatch(x, got.route);
  exchange.combine(
      got.rows, got.route,
      {.weights = when(!byRank, weights),
       .reduction = (options & kNested) != 0 ? Reduction::nested() : Reduction::exact(),
       .rowValues = when((options & kValues) != 0, blank(DType::kFP32, got.rows.rows, byRank ? kTopk : 1))});
}

/// Whether the rank met no error.
bool runRank(MemoryFabric& fabric, int rank, const std::string& node, const std::function<void(Exchange&)>& body) try {
  // A corrupt message may leave a rank waiting for one that never comes, which is for a deadline to end.
  const auto stalled = [&fabric, seen = 0, times = 0]() mutable {
    const int writes = fabric.writesIfCorrupt();
    times = std::exchange(seen, writes) == writes ? times + 1 : 0;
    return writes != 0 && times > 0;
  };
  Exchange exchange(fabric.group(rank), {.numExperts = kExperts,
                                         .heapLimit = 32 << 20,
                                         .threads = 1,
                                         .node = node,
                                         .interrupted = stalled,
                                         .log = [](const std::string&) {}});
  body(exchange);
  return true;
} catch (const Error& error) {
  // A call turns the standard library's exceptions into errors of its own.
  check(std::strstr(error.what(), "bad_alloc") == nullptr, "no peer decides how much a rank allocates");
  return false;
}

void runRanks(std::string_view input, bool editsSetUp) {
  base::Decoder in(input);
  const auto options = in.get<std::uint8_t>();
  std::vector<Edit> edits((input.size() - 1) / sizeof(Edit));
  for (Edit& edit : edits) edit = in.get<Edit>();
  const auto fabric = std::make_shared<MemoryFabric>(kThreads, edits, editsSetUp);
  engine::hooks().fabric = fabric;

  // Ranks that take each other for neighbours connect to the socket that the other names. So where that name may be
  // corrupt, rank 0 is on a node whose label no input can guess.
  const std::string label = std::to_string(base::randomWord() | std::uint64_t{0xF} << 60);
  const std::array<std::string, kThreads> nodes{editsSetUp ? label : "a", "b", "b"};
  std::atomic<bool> accepted = true;
  std::vector<std::thread> threads;
  threads.reserve(kThreads);
  for (int rank = 0; rank < kThreads; ++rank) {
    threads.emplace_back([&, rank] {
      if (!runRank(*fabric, rank, nodes.at(rank), [&](Exchange& exchange) { makeCalls(exchange, options); })) {
        accepted = false;
      }
      fabric->leave(rank);
    });
  }
  for (std::thread& thread : threads) thread.join();
  engine::hooks().fabric.reset();
  refuseUnless(accepted);
}

/// Their edits flip no bit until they are mutated.
Inputs scripts() {
  Inputs seeds;
  for (const int options :
       {0, kByRank | kValues, kWeighted | kNested, kMasked | kWeighted, kFixed | kNested | kValues}) {
    base::Encoder script;
    script.put<std::uint8_t>(options);
    for (int edit = 0; edit < 6; ++edit) {
      const auto mixed = static_cast<std::uint8_t>(seeds.size() * 6 + edit);
      script.put(Edit{mixed, static_cast<std::uint8_t>(1 + mixed % 5), static_cast<std::uint8_t>(mixed * 37), 0, 0});
    }
    seeds.push_back(script.text());
  }
  return seeds;
}

}  // namespace

Targets exchangeTargets() {
  return {{"set_up", 60, [](std::string_view input) { runRanks(input, true); }, scripts(), ErrorCode::kProtocol},
          {"calls", 100, [](std::string_view input) { runRanks(input, false); }, scripts(), ErrorCode::kProtocol}};
}

}  // namespace crossdock::fuzz
