#pragma once

#include <cuda.h>

#include <cstdint>

namespace stand_in {

/// Refuses an index that is no device's. Returns which of the host's GPUs it is.
int checkDevice(int gpu);
/// The device of this thread's context. Refuses if there is none.
int currentGpu();
[[nodiscard]] CUcontext contextOf(int gpu);
/// Differs from one simulated host to the next.
[[nodiscard]] std::uint64_t hostId();

}  // namespace stand_in
