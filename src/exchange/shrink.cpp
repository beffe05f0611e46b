#include "exchange/shrink.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/text.hpp"

namespace crossdock::exchange {
namespace {

using base::Clock;
using base::listRanks;

bool contains(const std::vector<int>& ranks, int rank) { return std::binary_search(ranks.begin(), ranks.end(), rank); }

/// Whether this rank or any other has seen `rank` go.
bool isKnownGone(Watch& watch, int rank) {
  const auto names = [&](int leaver) {
    const Error& cause = watch[leaver].notice.value().cause;
    return cause.code() == ErrorCode::kRankGone && contains(cause.ranks(), rank) && !watch[rank].view;
  };
  return watch[rank].isGone() || std::any_of(watch.leavers().begin(), watch.leavers().end(), names);
}

/// Each rank announces its *view* of who is left, and again whenever it changes. Views only shrink: a rank drops those
/// that are gone, that have dropped it, that its members have dropped, or that have not agreed by the deadline.
/// It stops when all its members announce its own view. Rank 0 plays no special part.
class Election {
 public:
  explicit Election(Runner& runner)
      : runner_(runner),
        watch_(runner.watch()),
        self_(runner.context().rank),
        view_(runner.context().topology.ranks()) {
    std::iota(view_.begin(), view_.end(), 0);
  }

  std::vector<int> run(Clock::duration patience) {
    // First for ranks to call shrink at all, and then for their views to settle.
    if (!runner_.tickUntil([this] { return advance(); }, Clock::now() + patience)) {
      drop([this](int rank) { return !watch_[rank].view; });
    }
    while (!runner_.tickUntil([this] { return advance(); }, Clock::now() + patience)) {
      drop([this](int rank) { return watch_[rank].view != view_; });
    }
    return view_;
  }

 private:
  template <typename Test>
  void drop(const Test& test) {
    std::vector<int> kept = view_;
    std::erase_if(kept, [&](int rank) { return rank != self_ && test(rank); });
    view_ = std::move(kept);
  }

  bool advance() {
    watch_.checkLifelines(view_);
    drop([this](int rank) {
      return isKnownGone(watch_, rank) || (watch_[rank].view && !contains(*watch_[rank].view, self_));
    });
    for (const int member : std::vector(view_)) {
      const auto& theirs = watch_[member].view;
      if (member != self_ && theirs && contains(view_, member))
        drop([&](int rank) { return !contains(*theirs, rank); });
    }
    if (view_ != announced_) announce();
    return std::all_of(view_.begin(), view_.end(),
                       [this](int rank) { return rank == self_ || watch_[rank].view == view_; });
  }

  // To those left out too, so that they fail at once.
  void announce() {
    announced_ = view_;
    base::Encoder out;
    out.putList(view_);
    Mesh& mesh = *runner_.context().mesh;
    for (int rank = 0; rank < mesh.ranks(); ++rank) {
      if (rank != self_ && !watch_[rank].isGone()) mesh.watch().send(rank, MessageType::kView, 0, out.bytes());
    }
  }

  Runner& runner_;
  Watch& watch_;
  const int self_;
  std::vector<int> view_;
  std::vector<int> announced_;
};

void gather(Runner& runner, const std::vector<int>& members, std::uint64_t key, std::string_view mine, char* all,
            Clock::duration patience) {
  Watch& watch = runner.watch();
  base::Encoder out;
  out.put(key).putText(mine);
  for (const int rank : members) runner.context().mesh->watch().send(rank, MessageType::kParcel, 0, out.bytes());

  std::vector<int> missing = members;
  std::vector<int> gone;
  const auto settled = [&] {
    // What was gone at the last look has had its last parcel read by now.
    std::erase_if(missing, [&](int rank) { return watch[rank].parcels.contains(key); });
    std::erase_if(gone, [&](int rank) { return !contains(missing, rank); });
    if (missing.empty() || !gone.empty()) return true;
    watch.checkLifelines(missing);
    std::copy_if(missing.begin(), missing.end(), std::back_inserter(gone),
                 [&](int rank) { return watch[rank].isGone(); });
    return false;
  };
  runner.tickUntil(settled, Clock::now() + patience);
  if (!missing.empty()) {
    const int self = runner.context().rank;
    throw Error(gone.empty() ? ErrorCode::kTimeout : ErrorCode::kRankGone,
                fmt::format("rank {}, shrink: {} {}; call it again on every survivor, with the same survivors", self,
                            listRanks(gone.empty() ? missing : gone),
                            gone.empty() ? "did not join in time" : "cannot join, being gone"),
                gone.empty() ? missing : gone, self);
  }
  for (const int rank : members) {
    const std::string parcel = std::move(watch[rank].parcels.extract(key).mapped());
    if (parcel.size() != mine.size()) {
      throw Error(ErrorCode::kProtocol,
                  fmt::format("rank {} is at another step of shrink(); call it again on every survivor", rank), {rank});
    }
    all = std::copy(parcel.begin(), parcel.end(), all);
  }
}

std::vector<int> checkListed(std::vector<int> listed, int self, int ranks) {
  std::sort(listed.begin(), listed.end());
  if (!contains(listed, self) || listed.front() < 0 || listed.back() >= ranks ||
      std::adjacent_find(listed.begin(), listed.end()) != listed.end()) {
    throw Error(
        ErrorCode::kInvalidArgument,
        fmt::format("rank {}, shrink: survivors lists {}; give distinct ranks from 0 to {}, this one among them", self,
                    listRanks(listed), ranks - 1),
        {self});
  }
  return listed;
}

void requireMajority(const std::vector<int>& survivors, int self, int ranks) {
  if (2 * static_cast<int>(survivors.size()) > ranks) return;
  std::vector<int> others;
  for (int rank = 0; rank < ranks; ++rank) {
    if (!contains(survivors, rank)) others.push_back(rank);
  }
  throw Error(ErrorCode::kRankGone,
              fmt::format("rank {}, shrink: {} of {} is no majority, and {} may be going on apart; if not, pass the "
                          "survivors explicitly",
                          self, listRanks(survivors), ranks, listRanks(others)),
              others, self);
}

}  // namespace

Shrunk shrink(Engine& old, const std::optional<std::vector<int>>& listed) {
  const int self = old.rank();
  const int ranks = old.topology().ranks();
  Settings settings = old.settings();
  std::vector<int> survivors = listed ? checkListed(*listed, self, ranks) : std::vector<int>();

  // Survivors learn of a fault up to an inquiry apart.
  const Clock::duration patience = base::fromSeconds(settings.timeoutSeconds + 1);
  const Error cause(ErrorCode::kInterrupted,
                    fmt::format("rank {0}, shrink: rank {0} has begun to shrink the exchange; call shrink() too", self),
                    {self}, self);
  old.seize(cause, [&](Runner& runner) {
    runner.leave(Notice::kBroken, cause);
    if (!listed) survivors = Election(runner).run(patience);
  });
  if (!listed) requireMajority(survivors, self, ranks);

  // Parcels are keyed by membership and step, so ranks that disagree about the survivors never mix.
  const std::uint64_t firstKey = std::hash<std::string>()(base::Encoder().putList(survivors).text());
  std::uint64_t key = firstKey;
  const auto allGather = [&](const void* mine, std::size_t bytes, void* all) {
    const Clock::duration limit = key == firstKey ? patience : base::fromSeconds(settings.setUpSeconds());
    old.seize(cause, [&](Runner& runner) {
      gather(runner, survivors, key++, {static_cast<const char*>(mine), bytes}, static_cast<char*>(all), limit);
    });
  };
  const auto rank = static_cast<int>(std::find(survivors.begin(), survivors.end(), self) - survivors.begin());
  settings.placement = settings.placement.among(survivors);
  old.heap().trim();
  auto engine =
      std::make_shared<Engine>(setUp({rank, static_cast<int>(survivors.size()), allGather}, [&] { return settings; }));
  return {std::move(engine), std::move(survivors)};
}

}  // namespace crossdock::exchange
