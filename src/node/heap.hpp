#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "crossdock/statistics.hpp"
#include "node/range_set.hpp"
#include "node/shared_file.hpp"

namespace crossdock::node {

class Heap;

/// A piece of a heap. It keeps the heap alive, and goes back to it, still warm, when destroyed.
class Lease {
 public:
  Lease(std::shared_ptr<Heap> heap, std::byte* data, Range used, std::uint64_t reservedEnd)
      : heap_(std::move(heap)), data_(data), used_(used), reservedEnd_(reservedEnd) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  [[nodiscard]] std::byte* data() const { return data_; }
  /// Where peers find it.
  [[nodiscard]] std::uint64_t offset() const { return used_.begin; }

  /// Gives up all but the first `bytes`.
  void truncate(std::size_t bytes);
  /// Counts it as quarantined until it is destroyed.
  void markQuarantined();

 private:
  friend class Heap;

  std::shared_ptr<Heap> heap_;
  std::byte* data_;
  Range used_;
  std::uint64_t reservedEnd_;
  bool quarantined_ = false;
};

/// The memory that a rank shares with its node. Addresses are plentiful and pages are budgeted. Thread-safe.
class Heap : public std::enable_shared_from_this<Heap> {
 public:
  explicit Heap(std::size_t limit);

  /// Leases `bytes` of addresses, page-aligned, of which the ascending `backed` ranges are committed.
  /// Throws kOutOfMemory.
  [[nodiscard]] std::shared_ptr<Lease> lease(std::size_t bytes, std::span<const Range> backed);
  [[nodiscard]] std::shared_ptr<Lease> lease(std::size_t bytes);

  /// The offset of memory that lies in this heap.
  [[nodiscard]] std::optional<std::uint64_t> locate(const void* address, std::size_t bytes) const;
  [[nodiscard]] std::byte* resolve(std::uint64_t offset, std::size_t bytes);
  [[nodiscard]] const base::Descriptor& descriptor() const { return segments_.file().descriptor(); }

  std::size_t trim();
  /// Trims now, and again whenever a lease ends: nothing will be leased again.
  void retire();
  [[nodiscard]] HeapUsage usage() const;

 private:
  friend class Lease;

  [[nodiscard]] Range findRoom(std::uint64_t bytes);
  void back(Range lease, std::span<const Range> backed);
  void backWithHugePages(Range pages);
  std::size_t trimLocked();

  const std::size_t limit_;
  const int numaNode_;
  const base::Birthplace birthplace_;

  mutable std::mutex mutex_;
  Segments segments_;
  RangeSet free_;
  RangeSet needed_;  // The pages that leases asked to have backed. Trimming takes all others, even under a tail.
  RangeSet committed_;
  std::size_t peakCommitted_ = 0;
  std::size_t leased_ = 0;
  std::size_t quarantined_ = 0;
  bool retired_ = false;
};

}  // namespace crossdock::node
