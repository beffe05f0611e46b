#pragma once

#include <filesystem>
#include <string>

namespace crossdock::tools::job {

/// The random key in `folder`, which only this user can read. Both are made on first use, by any number of processes
/// at once. Throws kSystem if it cannot be had, and kInvalidArgument if others could know it.
[[nodiscard]] std::string keyIn(const std::filesystem::path& folder);

/// The one in the home folder or, where that cannot be written, one that serves this machine alone.
[[nodiscard]] std::string userKey();

}  // namespace crossdock::tools::job
