#pragma once

#include <cstddef>
#include <string>

namespace crossdock::tools {

/// Reads a file or pipe in UTF-8, or in UTF-16 with a byte-order mark. The result has none, and its lines end in '\n'.
/// Throws kInvalidArgument if the file is unreadable, empty, binary or longer than `limit` bytes.
[[nodiscard]] std::string readTextFile(const std::string& path, std::size_t limit);

}  // namespace crossdock::tools
