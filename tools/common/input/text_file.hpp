#pragma once

#include <cstddef>
#include <string>

namespace crossdock::tools {

/// Reads a file or pipe in UTF-8 or UTF-16. The result has no byte-order mark, and its lines end in '\n'.
/// Throws kInvalidArgument if the file is unreadable, empty, binary or longer than `limit` bytes.
[[nodiscard]] std::string readTextFile(const std::string& path, std::size_t limit);

void appendUtf8(std::string& text, char32_t code);

}  // namespace crossdock::tools
