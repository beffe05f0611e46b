#pragma once

// What only a run of a script could settle. It travels inside text as a mark, which has no blanks and nothing that a
// shell gives meaning to, so it survives splitting, joining and `eval`.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock::tools {

struct Doubt {
  enum class Kind : char {
    kOutside = 'v',  ///< Stands for an argument, or a variable that the script does not set.
    kOutput = 'o',   ///< Stands for what a command prints or reads, or for what is worked out from a doubt.
    kBranch = 'b',   ///< Ends a word that may be absent.
  };
  Kind kind;
  std::string text;  ///< As it was written; for a branch, its line. A mark keeps only its first name.
  std::string cause;

  [[nodiscard]] std::string mark() const;
};

inline constexpr char kMarkStart = '\1';
inline constexpr char kMarkEnd = '\2';

[[nodiscard]] inline bool isKnown(std::string_view text) { return text.find(kMarkStart) == std::string_view::npos; }
/// Whether it surely stands for one word, which a pattern or a range may not.
[[nodiscard]] inline bool isOneWord(std::string_view text) {
  return text.find_first_of("\1*?[{") == std::string_view::npos;
}
[[nodiscard]] bool dependsOnBranch(std::string_view text);
/// Whether the text is one such mark and nothing else.
[[nodiscard]] bool isOnly(Doubt::Kind kind, std::string_view text);
/// The first of its branches, or else its first doubt.
[[nodiscard]] std::optional<Doubt> doubtOf(std::string_view text);
/// With what was written in place of each mark, and without those of branches.
[[nodiscard]] std::string withoutMarks(std::string_view text);

/// Ends each word with a branch's `mark`.
[[nodiscard]] std::string doubted(std::string_view text, const std::string& mark);
/// Words that cover both: those that they share at either end, and between them the others, doubted.
[[nodiscard]] std::vector<std::string> eitherOf(const std::vector<std::string>& a, const std::vector<std::string>& b,
                                                const std::string& mark);

}  // namespace crossdock::tools
