#pragma once

// The words of a saved launch line or a simple script, found without running anything.

#include <string_view>
#include <vector>

#include "ops/document/node.hpp"

namespace crossdock::ops {

/// Splits as a shell does, at blanks outside quotes, and returns each word as a string that knows its line.
/// Variables and arrays that the text itself sets are expanded; any other expansion keeps its text, `$` included.
/// An assignment is one word, and an array's yields none. What `echo` would print is left out.
/// `unset` yields the one word "unset NAME" for each of its variables.
/// Throws kInvalidArgument for an unclosed quote, and for a branch or loop, whose outcome only a shell could tell.
[[nodiscard]] std::vector<Node> shellWords(std::string_view text, const Place& start);

}  // namespace crossdock::ops
