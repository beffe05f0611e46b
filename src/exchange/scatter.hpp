#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/rows.hpp"
#include "exchange/cargo.hpp"
#include "plan/leg.hpp"

namespace crossdock::exchange {

/// Writes tokens to their final places in the outputs of a node's ranks.
class Scatter {
 public:
  /// One thread's working space.
  struct Scratch {
    void fit(std::size_t topk) {
      constexpr std::size_t kSpare = 16;  // Keeps two threads' lists out of one cache line.
      picked.resize(topk + kSpare);
      places.resize(topk + kSpare);
    }
    plan::Table<const plan::Slot*> picked;
    plan::Table<std::byte*> places;
  };

  Scatter(const CargoSizes& sizes, Layout layout, std::size_t members)
      : sizes_(sizes), perExpert_(layout == Layout::kExpert ? 1 : 0), targets_(members + 1) {}

  void aim(int member, std::byte* output, const Planes& planes) { targets_[member + 1] = {output, planes, 1}; }
  void skip(int member) { targets_[member + 1].open = 0; }
  void setStore(device::Store store) { store_ = store; }

  /// The caller fences streaming stores.
  void write(const TokenView& token, std::span<const plan::Slot> slots, Scratch& scratch) const {
    const plan::Slot** const picked = scratch.picked.data();
    std::size_t count = 0;
    for (const plan::Slot& slot : slots) {
      picked[count] = &slot;
      count += targetOf(slot).open & (perExpert_ | slot.leads);
    }
    const auto copy = [&](const std::byte* source, std::size_t Planes::*plane, std::size_t bytes, device::Store store) {
      for (std::size_t i = 0; i < count; ++i) {
        const Target& target = targetOf(*picked[i]);
        scratch.places[i] = target.output + target.planes.*plane + picked[i]->row * bytes;
      }
      device::copyRow(source, {scratch.places.data(), count}, bytes, store);
    };
    if (count == 0) return;
    copy(token.row, &Planes::rows, sizes_.row, store_);
    if (sizes_.scales != 0) copy(token.scales, &Planes::scales, sizes_.scales, device::Store::kCached);
    if (sizes_.ids + sizes_.weights == 0) return;

    std::size_t leaders = 0;
    for (std::size_t i = 0; i < count; ++i) {
      picked[leaders] = picked[i];
      leaders += picked[i]->leads;
    }
    for (const plan::Slot* slot : std::span(picked, leaders)) {
      const Target& target = targetOf(*slot);
      const std::size_t record = slot->record;
      base::copyBytes(target.output + record * sizeof token.index, &token.index, sizeof token.index);
      base::copyBytes(target.output + target.planes.ids + record * sizes_.ids, token.ids, sizes_.ids);
      base::copyBytes(target.output + target.planes.weights + record * sizes_.weights, token.weights, sizes_.weights);
    }
  }

 private:
  struct Target {
    std::byte* output = nullptr;
    Planes planes{};
    int open = 0;
  };
  /// Member -1 has a target too, never open, so that choosing targets takes no branch.
  [[nodiscard]] const Target& targetOf(const plan::Slot& slot) const { return targets_[slot.member + 1]; }

  CargoSizes sizes_;
  int perExpert_;
  device::Store store_ = device::Store::kCached;
  std::vector<Target> targets_;
};

}  // namespace crossdock::exchange
