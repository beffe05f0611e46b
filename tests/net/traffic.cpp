#include "net/traffic.hpp"

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/mman.h>

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <stdexcept>

namespace crossdock::test {
namespace {

constexpr double kPatienceSeconds = 60;

std::byte patternAt(std::uint32_t immediate, std::size_t index) {
  return static_cast<std::byte>(((immediate * 2654435761UL + index * 40503U) >> 9) | 1U);
}

void fill(std::span<std::byte> bytes, std::uint32_t immediate) {
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = patternAt(immediate, i);
}

}  // namespace

Region::Region(std::size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  bytes_ = {static_cast<std::byte*>(start), bytes};
}

Region::~Region() { munmap(bytes_.data(), bytes_.size()); }

net::LinkRequest requestFor(const Rank& rank) { return {.rank = rank.rank(), .ranks = rank.size(), .iface = "lo"}; }

Station::Station(Rank& rank, const OpenLink& open, std::size_t regionBytes, std::size_t maxWrites)
    : region_(regionBytes), link_(open(rank, region_.bytes(), maxWrites)) {
  std::vector<std::string> addresses = rank.gather(link_->address());
  addresses[rank.rank()].clear();
  link_->connect(addresses);
  rank.sync();
}

void Station::driveUntil(const std::function<bool()>& done) {
  const double deadline = now() + kPatienceSeconds;
  const auto count = [&] { return events_.arrived.size() + events_.sent.size() + events_.failures.size(); };
  while (!done()) {
    if (now() > deadline) throw std::runtime_error("the link stalled");
    const std::size_t before = count();
    link_->poll(events_);
    if (count() != before) continue;
    if (done()) return;
    std::vector<pollfd> watched;
    for (const int fd : link_->prepareToSleep()) watched.push_back({fd, POLLIN, 0});
    const timespec patience = watched.empty() ? timespec{0, 100'000} : timespec{static_cast<int>(kPatienceSeconds), 0};
    ppoll(watched.data(), watched.size(), &patience, nullptr);
    if (now() > deadline) throw std::runtime_error("the link never woke its rank");
  }
}

void Station::post(const net::Write& write) {
  driveUntil([&] { return link_->post(write); });
}

void Station::send(const net::Write& write) {
  fill(region().subspan(write.localOffset, write.bytes), write.immediate);
  post(write);
}

bool Station::holds(std::size_t offset, std::size_t bytes, std::uint32_t immediate) const {
  const std::byte* start = region().data() + offset;
  for (std::size_t i = 0; i < bytes; ++i) {
    if (start[i] != patternAt(immediate, i)) return false;
  }
  return true;
}

Station AllToAll::station(Rank& rank, const OpenLink& open) const {
  const std::size_t blocks = static_cast<std::size_t>(rank.size()) * slots;
  return {rank, open, 2 * blocks * slotBytes, blocks};
}

void AllToAll::run(Rank& rank, Station& station) const {
  const int blocks = rank.size() * slots;
  std::vector<std::uint32_t> others(blocks);
  std::iota(others.begin(), others.end(), 0);
  std::erase_if(others, [&](int block) { return block / slots == rank.rank(); });
  net::LinkEvents& events = station.events();

  for (int round = 0; round < rounds; ++round) {
    // The low half names the receiver's block, and the high half proves that all 32 bits travel.
    const auto immediateOf = [&](std::uint32_t block) { return (0xffffU - round) << 16 | block; };
    const auto bytesOf = [&](std::size_t block) {
      return std::max<std::size_t>(slotBytes >> (block + round) % 8 * 3, 4);
    };
    std::size_t checked = 0;
    const auto checkArrivals = [&] {
      for (; checked < events.arrived.size(); ++checked) {
        const std::size_t block = events.arrived[checked] & 0xffffU;
        ASSERT_LT(block, blocks);
        EXPECT_EQ(events.arrived[checked], immediateOf(block));
        EXPECT_TRUE(station.holds((blocks + block) * slotBytes, bytesOf(block), immediateOf(block))) << block;
        events.arrived[checked] = block;
      }
    };

    std::vector<net::Write> writes;
    for (const std::uint32_t source : others) {
      const std::size_t block = rank.rank() * slots + source % slots;
      writes.push_back({static_cast<int>(source) / slots, source * slotBytes, (blocks + block) * slotBytes,
                        bytesOf(block), immediateOf(block), source});
      fill(station.region().subspan(writes.back().localOffset, writes.back().bytes), writes.back().immediate);
    }
    station.driveUntil([&] {
      std::erase_if(writes, [&](const net::Write& write) { return station.link().post(write); });
      checkArrivals();
      if (!events.failures.empty()) throw std::runtime_error(events.failures[0].cause);
      return events.sent.size() >= others.size() && events.arrived.size() >= others.size();
    });
    for (std::vector<std::uint32_t>* reported : {&events.sent, &events.arrived}) {
      std::sort(reported->begin(), reported->end());
      EXPECT_EQ(*reported, others);
      reported->clear();
    }
    rank.sync();
  }
}

int countEntries(const std::string& folder) {
  return static_cast<int>(std::distance(std::filesystem::directory_iterator(folder), {}));
}

}  // namespace crossdock::test
