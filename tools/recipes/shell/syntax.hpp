#pragma once

// Bash's grammar. Everything here throws kInvalidArgument, with the line, for text that breaks it.

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "common/document/node.hpp"

namespace crossdock::tools {

struct HereDocument {
  Node body;
  bool expands = true;
  bool isWord = false;  ///< It follows `<<<`.
};

struct ShellCommand {
  enum class Kind : std::uint8_t {
    kSimple,
    kTest,        ///< The words between `[[` and `]]`.
    kArithmetic,  ///< One word.
    kList,
    kChain,  ///< The words are the `&&` and `||` between the parts.
    kNot,
    kSubshells,  ///< One part, or those of a pipeline.
    kIf,         ///< Conditions and bodies in turn, and then what follows `else`.
    kWhile,      ///< The condition, the body, and what ends each pass.
    kFor,        ///< The variable and its values; the body.
    kCase,       ///< The subject. Each part is a list whose words are its patterns.
    kFunction,   ///< The name; the body.
  };
  Kind kind = Kind::kList;
  Place place{};
  std::vector<Node> words{};  ///< As they were written.
  std::vector<ShellCommand> parts{};
  std::shared_ptr<HereDocument> input{};
  std::vector<Node> targets{};  ///< Of its other redirections.
  bool isSilenced = false;      ///< Its standard output is redirected.
};

[[nodiscard]] ShellCommand parseShell(std::string_view text, const Place& start);
/// The words of an array, which `text` has in brackets.
[[nodiscard]] std::vector<Node> parseShellArray(std::string_view text, const Place& start);
/// The length of the `${...}`, `$(...)`, `$((...))`, `$'...'` or backquotes that `text` starts with.
[[nodiscard]] std::size_t lengthOfExpansion(std::string_view text, const Place& start, bool isQuoted);
/// The length of the variable's name that `text` starts with, or of its digits.
[[nodiscard]] std::size_t lengthOfName(std::string_view text);

}  // namespace crossdock::tools
