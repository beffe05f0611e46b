#pragma once

#include <cstdint>
#include <optional>

namespace crossdock::ops {

/// The bytes that the machine can still hand out, capped by the limit of this process's cgroup and those above it.
[[nodiscard]] std::optional<std::int64_t> availableMemory();

/// This process's resident bytes that belong to no file and are shared with no heap.
[[nodiscard]] std::optional<std::int64_t> privateMemory();

}  // namespace crossdock::ops
