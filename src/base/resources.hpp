#pragma once

// What this process may use of its machine.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace crossdock::base {

/// Equal for processes under one running kernel, whatever their containers.
[[nodiscard]] std::string machineId();

/// The CPUs that this thread may run on, ascending.
[[nodiscard]] std::vector<std::uint16_t> allowedCpus();
/// The cgroups' limit on CPU time, in CPUs. `root` is where /proc and /sys are.
[[nodiscard]] std::optional<double> cpuQuota(const std::filesystem::path& root = "/");
/// The bytes that the machine and the process's cgroups can still give, counting caches that they would drop.
[[nodiscard]] std::size_t availableMemory(const std::filesystem::path& root = "/");
/// This process's resident bytes that belong to no file and are shared with no heap.
[[nodiscard]] std::optional<std::int64_t> privateMemory();

/// -1 if unknown.
[[nodiscard]] int currentNumaNode();
/// Asks that pages come from `node`, whichever process touches them first. Containers may forbid this, harmlessly.
void preferNumaNode(std::span<std::byte> memory, int node);

[[nodiscard]] std::uint64_t randomWord();

}  // namespace crossdock::base
