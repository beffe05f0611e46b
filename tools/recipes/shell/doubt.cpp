#include "recipes/shell/doubt.hpp"

#include <algorithm>

#include "common/input/environment.hpp"
#include "common/text.hpp"
#include "recipes/shell/syntax.hpp"

namespace crossdock::tools {
namespace {

constexpr std::string_view kBranchMarkStart = "\1b";

/// "$(curl ...)", since the arguments may hold a secret.
std::string shortened(std::string_view text) {
  constexpr std::size_t kLongestName = 80;
  std::size_t end = std::min(text.find_first_not_of("$<({`#!"), text.size());
  end += lengthOfName(text.substr(end, kLongestName));
  const std::size_t close = text.find_last_not_of("[@*])}`") + 1;
  if (close <= end && text.size() <= kLongestName) return std::string(text);
  return std::string(text.substr(0, std::min(end, kLongestName))).append(" ...").append(text.substr(close, 2));
}

}  // namespace

std::string Doubt::mark() const {
  std::string result{kMarkStart, static_cast<char>(kind)};
  // Two letters for each byte.
  for (const char c : shortened(text) + '\0' + cause) {
    result += static_cast<char>('A' + (static_cast<unsigned char>(c) >> 4));
    result += static_cast<char>('A' + (c & 15));
  }
  return result + kMarkEnd;
}

bool dependsOnBranch(std::string_view text) { return text.find(kBranchMarkStart) != std::string_view::npos; }

bool isOnly(Doubt::Kind kind, std::string_view text) {
  return text.starts_with(std::string{kMarkStart, static_cast<char>(kind)}) && text.find(kMarkEnd) == text.size() - 1;
}

std::optional<Doubt> doubtOf(std::string_view text) {
  const std::size_t start = dependsOnBranch(text) ? text.find(kBranchMarkStart) : text.find(kMarkStart);
  if (start == std::string_view::npos) return std::nullopt;
  const std::string_view mark = text.substr(start, text.find(kMarkEnd, start) - start);
  std::string bytes;
  for (std::size_t at = 2; at + 1 < mark.size(); at += 2) {
    bytes += static_cast<char>((mark[at] - 'A') * 16 + (mark[at + 1] - 'A'));
  }
  const std::size_t middle = bytes.find('\0');
  return Doubt{mark.size() > 1 ? static_cast<Doubt::Kind>(mark[1]) : Doubt::Kind::kOutput, bytes.substr(0, middle),
               bytes.substr(middle + 1)};
}

std::string withoutMarks(std::string_view text) {
  std::string result;
  for (std::size_t start = 0; (start = text.find(kMarkStart)) != std::string_view::npos;) {
    const std::size_t end = std::min(text.find(kMarkEnd, start), text.size() - 1) + 1;
    result += text.substr(0, start);
    const auto doubt = doubtOf(text.substr(start, end - start));
    if (doubt && doubt->kind != Doubt::Kind::kBranch) result += doubt->text;
    text.remove_prefix(end);
  }
  return result.append(text);
}

std::string doubted(std::string_view text, const std::string& mark) {
  std::string result;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t end = std::min(text.find_first_of(" \t\n", at), text.size());
    const std::string_view word = text.substr(at, end - at);
    result += word;
    // A backslash may continue the line.
    if (!word.empty() && word != "\\" && !dependsOnBranch(word)) result += mark;
    result += text.substr(end, 1);
    at = end + 1;
  }
  return dependsOnBranch(result) ? result : result + mark;
}

std::vector<std::string> eitherOf(const std::vector<std::string>& a, const std::vector<std::string>& b,
                                  const std::string& mark) {
  if (a == b) return a;
  // A string is compared by its words, so that flags may be added to it.
  const bool isString = a.size() <= 1 && b.size() <= 1;
  if (a.size() == 1 && b.size() == 1 && a[0].starts_with(b[0] + '\n'))
    return {b[0] + doubted(a[0].substr(b[0].size()), mark)};
  const std::vector<std::string> left = isString ? splitList(joined(a, ""), ' ') : a;
  const std::vector<std::string> right = isString ? splitList(joined(b, ""), ' ') : b;
  const auto [leftFrom, rightFrom] = std::mismatch(left.begin(), left.end(), right.begin(), right.end());
  const auto [leftTo, rightTo] =
      std::mismatch(left.rbegin(), std::reverse_iterator(leftFrom), right.rbegin(), std::reverse_iterator(rightFrom));
  std::vector<std::string> words(left.begin(), leftFrom);
  for (auto word = leftFrom; word != leftTo.base(); ++word) words.push_back(doubted(*word, mark));
  for (auto word = rightFrom; word != rightTo.base(); ++word) words.push_back(doubted(*word, mark));
  if (left == right) words.push_back(mark);
  words.insert(words.end(), leftTo.base(), left.end());
  return isString ? std::vector{joined(words, " ")} : words;
}

}  // namespace crossdock::tools
