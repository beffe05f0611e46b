#include "exchange/shrink.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/resources.hpp"
#include "base/text.hpp"

namespace crossdock::exchange {
namespace {

using base::Clock;
using base::listRanks;

bool contains(const std::vector<int>& ranks, int rank) { return std::binary_search(ranks.begin(), ranks.end(), rank); }

struct Waiter {
  /// Runner::tickUntil, unless the caller interrupts.
  template <typename Done>
  bool until(Runner& runner, Clock::duration patience, const Done& done) const {
    const Clock::time_point deadline = Clock::now() + patience;
    while (!runner.tickUntil(done, std::min(deadline, Clock::now() + Runner::kTick))) {
      if (Clock::now() >= deadline) return false;
      if (!interrupted || !interrupted()) continue;
      const int self = runner.context().rank;
      throw Error(ErrorCode::kInterrupted, fmt::format("rank {}, shrink: it was interrupted", self), {self}, self);
    }
    return true;
  }

  std::function<bool()> interrupted;
};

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

  std::vector<int> run(const Waiter& waiter, Clock::duration patience) {
    // First for ranks to call shrink at all, and then for their views to settle.
    if (!waiter.until(runner_, patience, [this] { return advance(); })) {
      drop([this](int rank) { return !watch_[rank].view; });
    }
    while (!waiter.until(runner_, patience, [this] { return advance(); })) {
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

/// An all-gather among the survivors. An attempt to shrink may fail and be repeated, leaving parcels behind, so each
/// attempt starts by agreeing on fresh keys.
class Gatherer {
 public:
  Gatherer(const Waiter& waiter, std::vector<int> members)
      : waiter_(waiter), members_(std::move(members)), key_(keyOf(members_)) {}

  /// Each rank sends a random number, with the last that it has from the receiver. Only a live attempt can echo it.
  void meet(Runner& runner, Clock::duration patience) {
    using Hello = std::array<std::uint64_t, 2>;
    const std::uint64_t mine = base::randomWord();
    std::vector<std::uint64_t> theirs(members_.size());
    for (const int rank : members_) send(runner, rank, base::Encoder().put(Hello{mine, 0}).text());
    await(runner, patience, [&](int rank, const std::string& parcel) {
      const auto hello = base::Decoder(parcel).get<Hello>();
      std::uint64_t& known = theirs[std::find(members_.begin(), members_.end(), rank) - members_.begin()];
      if (std::exchange(known, hello[0]) != hello[0])
        send(runner, rank, base::Encoder().put(Hello{mine, known}).text());
      return hello[1] == mine;
    });
    key_ = keyOf(theirs);
  }

  void gather(Runner& runner, Clock::duration patience, std::string_view mine, char* all) {
    for (const int rank : members_) send(runner, rank, mine);
    await(runner, patience, [&](int rank, const std::string& parcel) {
      if (parcel.size() != mine.size())
        throw Error(ErrorCode::kProtocol, "its part of an all-gather has the wrong size");
      const std::size_t index = std::find(members_.begin(), members_.end(), rank) - members_.begin();
      std::copy(parcel.begin(), parcel.end(), all + index * mine.size());
      return true;
    });
    ++key_;
  }

 private:
  template <typename List>
  static std::uint64_t keyOf(const List& list) {
    return std::hash<std::string>()(base::Encoder().putList(list).text());
  }

  void send(Runner& runner, int rank, std::string_view bytes) const {
    runner.context().mesh->watch().send(rank, MessageType::kParcel, 0,
                                        base::Encoder().put(key_).putText(bytes).bytes());
  }

  /// Passes parcels to `take` until it has accepted one from every member.
  template <typename Take>
  void await(Runner& runner, Clock::duration patience, const Take& take) const {
    Watch& watch = runner.watch();
    std::vector<int> missing = members_;
    std::vector<int> gone;
    waiter_.until(runner, patience, [&] {
      std::erase_if(missing, [&](int rank) {
        const auto parcel = watch[rank].parcels.extract(key_);
        return parcel && base::blaming(rank, [&] { return take(rank, parcel.mapped()); });
      });
      // What was gone at the last look has had its last parcel read by now.
      std::erase_if(gone, [&](int rank) { return !contains(missing, rank); });
      if (missing.empty() || !gone.empty()) return true;
      watch.checkLifelines(missing);
      std::copy_if(missing.begin(), missing.end(), std::back_inserter(gone),
                   [&](int rank) { return watch[rank].isGone(); });
      return false;
    });
    if (missing.empty()) return;
    const int self = runner.context().rank;
    const std::vector<int>& culprits = gone.empty() ? missing : gone;
    throw Error(gone.empty() ? ErrorCode::kTimeout : ErrorCode::kRankGone,
                fmt::format("rank {}, shrink: {} {}; call it again on every survivor, with the same survivors", self,
                            listRanks(culprits), gone.empty() ? "did not join in time" : "cannot join, being gone"),
                culprits, self);
  }

  const Waiter& waiter_;
  std::vector<int> members_;
  std::uint64_t key_;  // At first of the membership, so that ranks which disagree about it never mix.
};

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

  const Waiter waiter{settings.interrupted};
  // Survivors learn of a fault up to an inquiry apart.
  const Clock::duration patience = base::fromSeconds(settings.timeoutSeconds + 1);
  const Error cause(ErrorCode::kInterrupted,
                    fmt::format("rank {0}, shrink: rank {0} has begun to shrink the exchange; call shrink() too", self),
                    {self}, self);
  if (old.device() != nullptr) old.device()->awaitClaimedCalls();
  old.seize(cause, [&](Runner& runner) {
    runner.leave(Notice::kBroken, cause);
    if (!listed) survivors = Election(runner).run(waiter, patience);
  });
  if (!listed) requireMajority(survivors, self, ranks);

  Gatherer gatherer(waiter, survivors);
  old.seize(cause, [&](Runner& runner) { gatherer.meet(runner, patience); });
  const auto allGather = [&](const void* mine, std::size_t bytes, void* all) {
    old.seize(cause, [&](Runner& runner) {
      gatherer.gather(runner, base::fromSeconds(settings.setUpSeconds()), {static_cast<const char*>(mine), bytes},
                      static_cast<char*>(all));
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
