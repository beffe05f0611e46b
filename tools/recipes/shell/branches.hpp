#pragma once

// Which parts of a script run, as far as its text tells.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/document/node.hpp"

namespace crossdock::tools {

/// The `if`, `case` and loops that are open at a point of a script.
class ShellBranches {
 public:
  /// Returns whether `word`, the first of a command, is a keyword. Throws kInvalidArgument for one out of place.
  bool takeKeyword(const Node& word);
  /// Returns whether the words only steer: a test, or the head or a pattern of a `case` or a `for`.
  bool takeCommand(std::span<const Node> words, std::string_view end);
  /// Throws kInvalidArgument if one is still open.
  void finish() const;

  [[nodiscard]] bool isSkipped() const;
  /// The line of a branch or loop on which this point depends, or 0 if it surely runs once.
  [[nodiscard]] int doubtfulSince() const;

 private:
  enum class Part : std::uint8_t { kHead, kCondition, kPattern, kBody };
  struct Block {
    Node opener;
    Part part;
    std::optional<bool> runs = true;    ///< The present branch.
    std::optional<bool> taken = false;  ///< An earlier branch.
    std::optional<bool> condition{};
    int tests = 0;
    std::string subject{};  ///< Of a `case`.

    void enter(std::optional<bool> holds);
    void awaitPattern();
  };

  Block& innermost(const Node& keyword, std::string_view openers);
  static bool takeCaseWords(Block& block, std::span<const Node> words, std::string_view end);

  std::vector<Block> open_;
  /// Of the test before an `&&` or `||`: whether this command runs.
  std::optional<bool> guard_ = true;
  int guardLine_ = 0;
};

}  // namespace crossdock::tools
