#pragma once

// YAML and JSON, to and from a Node. Readers throw kInvalidArgument with the file, the line and the cause. A key that
// comes twice in one map is an error.

#include <cstddef>
#include <string>
#include <string_view>

#include "common/document/node.hpp"

namespace crossdock::tools {

inline constexpr std::size_t kMaxYamlBytes = 1 << 20;
inline constexpr std::size_t kMaxJsonBytes = 8 << 20;
inline constexpr std::size_t kMaxJsonNodes = 1'000'000;
inline constexpr int kMaxDocumentDepth = 64;
/// For YAML. These count every copy that an alias makes.
inline constexpr std::size_t kMaxDocumentNodes = 250'000;
inline constexpr std::size_t kMaxExpandedBytes = 16 << 20;

/// One document, with its aliases and merge keys expanded. Tags run nothing: the value under one is read as plain data.
[[nodiscard]] Node parseYaml(std::string_view text, const Place& start);
/// Also takes comments, trailing commas, and Python's NaN and Infinity, which are numbers. `start` says where the text
/// begins, for a line of JSON Lines; the line is 1 unless given.
[[nodiscard]] Node parseJson(std::string_view text, const Place& start);
/// Likewise, but of a key that comes twice the last value counts, as it does for the Python that reads such a file.
[[nodiscard]] Node parsePythonsJson(std::string_view text, const Place& start);

/// These read files as readTextFile() does.
[[nodiscard]] Node readYaml(const std::string& path);
[[nodiscard]] Node readJson(const std::string& path);

/// Both end in a line break, and write bytes that are not UTF-8 as U+FFFD. A string stays a string for any reader.
[[nodiscard]] std::string writeJson(const Node& node);
[[nodiscard]] std::string writeYaml(const Node& node);

}  // namespace crossdock::tools
