#include "exchange/gpu/station.hpp"

namespace crossdock::exchange {
namespace {

constexpr std::size_t kLeastSegment = std::size_t{8} << 20;
constexpr std::size_t kLeastPinnedSegment = std::size_t{1} << 20;

}  // namespace

Station::Station(const gpu::Gpu& device, std::unique_ptr<gpu::PeerHeaps> mapped, const gpu::MemoryKind& heapKind,
                 const std::optional<gpu::MemoryKind>& transitKind, std::size_t heapLimit, std::optional<int> smLimit)
    : gpu(device),
      maxSms(smLimit),
      peers(std::move(mapped)),
      heap(gpu::Heap::make(gpu, timeline,
                           {.kind = heapKind,
                            .limit = heapLimit,
                            .leastSegment = kLeastSegment,
                            .keepsSmallApart = true,
                            .grown = [this](const gpu::Segment& segment) { peers->announce(segment); },
                            .shrunk = [this](const gpu::Segment& segment) { peers->withdraw(segment); }})),
      pinned(gpu::Heap::make(gpu, timeline, {{.pinned = true}, SIZE_MAX, kLeastPinnedSegment})),
      transit(transitKind ? gpu::Heap::make(gpu, timeline, {*transitKind, SIZE_MAX, kLeastPinnedSegment}) : nullptr),
      doorbell(gpu) {
  pinned->expect(1);
}

std::vector<gpu::Heap*> Station::heaps() const {
  std::vector all{heap.get(), pinned.get()};
  if (transit) all.push_back(transit.get());
  return all;
}

void Station::answer() {
  const bool last = (doorbell.token() & Token::kLast) != 0;
  ++answers;
  doorbell.answer();
  if (last) midCall = false;
}

net::Buffer bufferOf(const gpu::Gpu& gpu, std::shared_ptr<gpu::Allocation> memory) {
  const bool onHost = memory->host() != nullptr;
  net::Buffer buffer{onHost ? reinterpret_cast<std::uintptr_t>(memory->host()) : memory->data().address,
                     memory->bytes(), onHost ? -1 : gpu.index(), memory->dmabuf().get()};
  buffer.keepAlive = std::move(memory);
  return buffer;
}

}  // namespace crossdock::exchange
