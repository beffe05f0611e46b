#include "net/endpoint.hpp"

#include <fmt/core.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <array>
#include <functional>
#include <iterator>
#include <utility>

namespace crossdock::net {
namespace {

constexpr std::size_t kCompletionsPerRead = 64;

struct PieceOffset {
  std::size_t piece;
  std::size_t offset;
};

PieceOffset locate(std::size_t offset, std::size_t pieces) {
  constexpr std::size_t kStride = kPieceBytes - kMaxWriteBytes;
  const std::size_t piece = std::min(offset / kStride, pieces - 1);
  return {piece, offset - piece * kStride};
}

template <typename T>
T* elementAt(std::vector<T>& list, void* pointer) {
  const std::less<const void*> before;
  return before(pointer, list.data()) || !before(pointer, list.data() + list.size()) ? nullptr
                                                                                     : static_cast<T*>(pointer);
}

}  // namespace

bool Endpoint::post(std::size_t target, const Write& write) {
  // Any stronger completion than "the source is free" costs TCP an acknowledgement per write.
  return submit(target, write, FI_REMOTE_CQ_DATA | FI_INJECT_COMPLETE);
}

bool Endpoint::delivered() {
  bool delivered = true;
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    const Target& target = targets_[i];
    if (!target.failure.empty()) continue;
    // A connection is ordered, so the acknowledgement of an empty write covers all before it.
    if (target.unconfirmed) static_cast<void>(submit(i, Write{}, FI_DELIVERY_COMPLETE));
    delivered = delivered && (!target.failure.empty() || (!target.unconfirmed && target.inFlight == 0));
  }
  return delivered;
}

bool Endpoint::submit(std::size_t targetNumber, const Write& write, std::uint64_t flags) {
  Target& target = targets_[targetNumber];
  if (!target.failure.empty()) {
    failures_.push_back({target.peer, target.failure});
    return true;
  }
  if (!hasRoom(target)) return false;

  Operation* operation = idle_.back();
  operation->target = targetNumber;
  operation->tag = write.bytes != 0 ? std::optional(write.tag) : std::nullopt;
  const iovec source{region_.data() + write.localOffset, write.bytes};
  void* descriptor = fi_mr_desc(pieces_[locate(write.localOffset, pieces_.size()).piece].get());
  const PieceOffset remote = locate(write.remoteOffset, target.pieces.size());
  const RemotePiece& piece = target.pieces[remote.piece];
  const fi_rma_iov destination{piece.address + remote.offset, write.bytes, piece.key};
  const fi_msg_rma message{&source, &descriptor, 1, target.address, &destination, 1, operation, write.immediate};
  const ssize_t result = fi_writemsg(endpoint_.get(), &message, flags | FI_COMPLETION);
  if (result == -FI_EAGAIN) return refuse(target);
  if (result != 0) {
    fail(target, library_->explain(result));
    return true;
  }
  idle_.pop_back();
  ++target.inFlight;
  const bool lastToConnect = !std::exchange(target.reached, true) && --unreached_ == 0;
  if (lastToConnect && family_ == Family::kTcp) SocketGuard::closeOnExec();
  target.unconfirmed = family_ == Family::kTcp && write.bytes != 0;
  return true;
}

bool Endpoint::hasRoom(const Target& target) const {
  const std::size_t depth = port_.info->tx_attr->size;
  if (idle_.empty()) return false;
  if (family_ == Family::kTcp) return target.inFlight < depth;
  // All peers share a NIC's queue, and one that has frozen must not fill it.
  return operations_.size() - idle_.size() < depth &&
         target.inFlight < std::max<std::size_t>(depth / targets_.size(), 1);
}

bool Endpoint::refuse(Target& target) {
  // An idle TCP connection has room, so this one is gone. The provider would reconnect for ever without a word, and
  // success would be worse: what lay in the old socket is lost.
  const bool queueHasRoom = operations_.size() - idle_.size() < port_.info->tx_attr->size;
  if (family_ == Family::kTcp && target.reached && target.inFlight == 0 && queueHasRoom) {
    fail(target, "the connection was closed");
    return true;
  }
  refused_ = true;
  return false;
}

void Endpoint::fail(Target& target, std::string_view cause) {
  if (target.failure.empty()) target.failure = fmt::format("a write through {} failed: {}", device(), cause);
  failures_.push_back({target.peer, target.failure});
}

void Endpoint::poll(LinkEvents& events) {
  std::array<fi_cq_data_entry, kCompletionsPerRead> entries;
  for (bool more = true; more;) {
    const ssize_t count = fi_cq_read(queue_.get(), entries.data(), entries.size());
    for (ssize_t i = 0; i < count; ++i) {
      const fi_cq_data_entry& entry = entries[i];
      // Some providers echo FI_REMOTE_CQ_DATA to the writer, so the context decides.
      if (const Operation* operation = finish(entry.op_context)) {
        if (operation->tag) events.sent.push_back(*operation->tag);
      } else if ((entry.flags & FI_REMOTE_CQ_DATA) != 0) {
        events.arrived.push_back(static_cast<std::uint32_t>(entry.data));
        if (!receives_.empty()) reclaimReceive(entry.op_context);
      }
    }
    // On TCP each read is a system call, so a short one ends the poll.
    more = count == static_cast<ssize_t>(entries.size());
    if (count == -FI_EAVAIL) {
      more = readError();
    } else if (count < 0 && count != -FI_EAGAIN) {
      failures_.push_back({-1, fmt::format("polling {} failed: {}", device(), library_->explain(count))});
    }
  }
  if (!unposted_.empty()) postReceives();
  if (!failures_.empty()) {
    std::move(failures_.begin(), failures_.end(), std::back_inserter(events.failures));
    failures_.clear();
  }
}

const Endpoint::Operation* Endpoint::finish(void* context) {
  Operation* operation = elementAt(operations_, context);
  if (operation == nullptr) return nullptr;
  --targets_[operation->target].inFlight;
  idle_.push_back(operation);
  return operation;
}

bool Endpoint::readError() {
  fi_cq_err_entry error{};
  if (fi_cq_readerr(queue_.get(), &error, 0) != 1) return false;
  std::string cause(library_->explain(error.err));
  if (error.prov_errno != 0 && family_ != Family::kTcp) {
    // EFA tells a peer never reached from one gone silent, a vanished queue pair and a bad key.
    std::array<char, 512> buffer{};
    const char* detail =
        fi_cq_strerror(queue_.get(), error.prov_errno, error.err_data, buffer.data(), buffer.size() - 1);
    if (detail != nullptr) cause += fmt::format(" ({})", detail);
  }

  if (const Operation* operation = finish(error.op_context)) {
    fail(targets_[operation->target], cause);
    return true;
  }
  if (elementAt(receives_, error.op_context) != nullptr) reclaimReceive(error.op_context);
  // A write toward us that broke off says nothing of who sent it, nor of this endpoint.
  const bool peersFault = error.err == FI_ECANCELED || (family_ == Family::kTcp && error.err != FI_EOVERRUN);
  if (!peersFault) failures_.push_back({-1, fmt::format("{} reports an error: {}", device(), cause)});
  return true;
}

void Endpoint::reclaimReceive(void* context) {
  // A provider that does not name the receive has used the oldest.
  fi_context2* receive = elementAt(receives_, context);
  if (receive == nullptr) receive = &receives_[oldestReceive_++ % receives_.size()];
  if (unposted_.size() < receives_.size()) unposted_.push_back(receive);
}

void Endpoint::postReceives() {
  auto next = unposted_.begin();
  for (; next != unposted_.end(); ++next) {
    const ssize_t result =
        fi_recv(endpoint_.get(), region_.data(), 0, fi_mr_desc(pieces_[0].get()), FI_ADDR_UNSPEC, *next);
    if (result == 0) continue;
    if (result != -FI_EAGAIN) {
      failures_.push_back({-1, fmt::format("posting a receive on {} failed: {}", device(), library_->explain(result))});
    }
    break;
  }
  unposted_.erase(unposted_.begin(), next);
}

Rest Endpoint::prepareToSleep() {
  if (!failures_.empty()) return Rest::kNone;
  if (std::exchange(refused_, false) || waitFd_ < 0 || !unposted_.empty()) return Rest::kNap;
  if (waitSet_) return fi_wait(waitSet_.get(), 0) == -FI_ETIMEDOUT ? Rest::kSleep : Rest::kNone;
  fid* queue = &queue_->fid;
  const int result = fi_trywait(fabric_.get(), &queue, 1);
  if (result == -FI_EAGAIN) return Rest::kNone;
  return result == FI_SUCCESS ? Rest::kSleep : Rest::kNap;
}

}  // namespace crossdock::net
