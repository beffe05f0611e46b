#pragma once

// Checks of a caller's arguments. Each throws kInvalidArgument; the header adds the rank.

#include <cstdint>
#include <optional>
#include <string_view>

#include "crossdock/calls.hpp"
#include "plan/route_tables.hpp"

namespace crossdock::exchange {

/// That every element can be addressed. The other checks include this one.
void checkTensor(std::string_view name, const Tensor& tensor);
/// From its first element to the end of its last. The tensor must have passed checkTensor.
[[nodiscard]] std::size_t spanBytes(const Tensor& tensor);

void checkPlacement(const Placement& placement, int ranks);
void checkTimeout(double seconds);
/// `identity` is the exchange's.
void checkRoute(const Route& route, const void* identity);

/// `device` is the exchange's.
void checkDispatch(Device device, const Tensor& x, const Tensor& expertIds, const Cargo& cargo,
                   const DispatchOptions& options, std::size_t localExperts);
void checkRepeatedDispatch(Device device, const Tensor& x, const Route& route, const Cargo& cargo);
void checkCombine(Device device, const Tensor& rows, const Route& route, const CombineOptions& options);

}  // namespace crossdock::exchange
