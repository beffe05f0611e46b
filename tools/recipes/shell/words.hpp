#pragma once

// The words of a saved launch line or a simple script, found without running anything.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/document/node.hpp"

namespace crossdock::tools {

/// Splits as a shell does, at blanks outside quotes, and returns each word as a string that knows its line.
/// Variables and arrays that the text itself sets are expanded; any other expansion keeps its text, `$` included.
/// An assignment is one word, and an array's yields none. What `echo` would print is left out.
/// `unset` yields the one word "unset NAME" for each of its variables.
/// A branch that is surely not taken is left out. Words and values that only a run could settle carry a mark.
/// Throws kInvalidArgument for an unclosed quote or block.
[[nodiscard]] std::vector<Node> shellWords(std::string_view text, const Place& start);
/// Likewise, with the files that the script at `path` sources from its own folder.
[[nodiscard]] std::vector<Node> wordsOfScript(std::string_view text, const std::string& path);

/// For a word with that mark, the line of the branch or loop that decides.
[[nodiscard]] std::optional<std::string_view> doubtOf(std::string_view word);

}  // namespace crossdock::tools
