#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "node/handover.hpp"
#include "node/heap.hpp"
#include "node/mailbox.hpp"

namespace crossdock::node {

/// What a rank offers its node. Each rank that might join the node has a *seat*: the index of its inbox everywhere.
class Home {
 public:
  Home(std::size_t heapLimit, std::size_t seats, std::size_t seat);

  [[nodiscard]] std::array<int, kBelongings> belongings() const;
  [[nodiscard]] const std::shared_ptr<Heap>& heap() const { return heap_; }
  [[nodiscard]] const Doorbell& doorbell() const { return doorbell_; }

  /// Whether any neighbour has given up on this rank. Ordered after all earlier reads of their memory.
  [[nodiscard]] bool alarmed() const;

 private:
  friend class Neighbour;

  std::shared_ptr<Heap> heap_;
  std::size_t seat_;
  SharedFile mailboxFile_;
  base::Mapping mailbox_;
  Doorbell doorbell_;
  base::Descriptor lifeline_;
  base::Descriptor lifelineKeeper_;
};

/// A rank of this node, possibly this rank itself. It must not outlive `home`.
class Neighbour {
 public:
  struct Farewell {
    std::uint64_t call;
    bool cutOff;
  };

  explicit Neighbour(Home& home);
  Neighbour(Home& home, std::size_t seat, Belongings belongings);

  [[nodiscard]] base::Pipe& pipe(base::Lane lane) { return pipes_[static_cast<std::size_t>(lane)]; }
  /// The address of bytes in its heap. Throws kProtocol if there are none such.
  [[nodiscard]] std::byte* resolve(std::uint64_t offset, std::size_t bytes);

  [[nodiscard]] bool hasExited() const;
  /// Tells it not to trust this rank's memory from `call` on: either it alone is cut off, or this rank has stopped.
  void giveUp(Farewell farewell);
  /// What it has told this rank likewise.
  [[nodiscard]] std::optional<Farewell> farewell() const;
  /// Whether it will never again write to this rank's heap.
  [[nodiscard]] bool isHarmless() const;

 private:
  [[nodiscard]] std::array<SharedPipe, base::kLanes> makePipes();

  Home& home_;
  // These four are empty for this rank itself.
  std::optional<Segments> heap_;
  base::Mapping mailbox_;
  std::optional<Doorbell> doorbell_;
  base::Descriptor lifeline_;

  Inbox& outgoing_;
  Inbox& incoming_;
  std::array<SharedPipe, base::kLanes> pipes_ = makePipes();
};

}  // namespace crossdock::node
