#pragma once

#include <cstdint>

namespace crossdock::plan {

/// Where one top-k slot of a token went.
struct Slot {
  std::int32_t rank;  ///< -1 if it selects nothing that its leg knows of.
  std::int32_t row;   ///< These two mean something only if the owner is a member, and not masked.
  std::int32_t record;
  std::int16_t member;  ///< -1 if the owner is remote.
  std::int16_t leads;   ///< 1 for the token's first slot on this rank, else 0.
};

inline constexpr Slot kEmptySlot{-1, -1, -1, -1, 0};

}  // namespace crossdock::plan
