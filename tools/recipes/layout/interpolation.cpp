#include "recipes/layout/recipe.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "common/document/document.hpp"
#include "common/input/environment.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;

/// The first of `marks` that is outside every `${...}`.
std::size_t findOutside(std::string_view text, std::string_view marks) {
  int depth = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (depth == 0 && marks.find(text[at]) != kNowhere) return at;
    depth += int{text[at] == '{'} - int{text[at] == '}'};
  }
  return kNowhere;
}

/// A null pointer stands for a value that cannot be known here, and spreads to all that depends on it.
class Interpolator {
 public:
  explicit Interpolator(const Node& root) : root_(root) { index(root); }

  Node copy(const Node& node, int depth) {
    const Node* resolved = resolve(node);
    const Node& value = resolved == nullptr ? node : *resolved;
    bytes_ += value.text().size() + value.key().size();
    if (depth > kMaxDocumentDepth) node.reject("this refers to a section that holds it, a cycle; write the value out");
    if (++copies_ > kMaxDocumentNodes || bytes_ > kMaxExpandedBytes)
      node.reject("references make the recipe too large");
    Node result(value.kind(), value.text(), node.place());
    for (const Node& child : value.children()) result.add(copy(child, depth + 1), child.key());
    return result;
  }

 private:
  void index(const Node& node) {
    for (const Node& child : node.children()) {
      parents_[&child] = &node;
      index(child);
    }
  }

  const Node* resolve(const Node& node) {
    if (const auto known = resolved_.find(&node); known != resolved_.end()) return known->second;
    if (node.text().find("${") == kNowhere) return &node;
    if (const auto start = std::ranges::find(open_, &node); start != open_.end()) {
      std::string cycle;
      for (auto step = start; step != open_.end(); ++step) cycle += (*step)->key() + " -> ";
      node.reject(fmt::format("references make a cycle: {}{}; write one of the values out", cycle, node.key()));
    }
    open_.push_back(&node);
    const Node* value = expand(node.text(), node);
    open_.pop_back();
    return resolved_[&node] = value;
  }

  /// Text that is a single reference takes its target's type; in other text, the target is spelt out.
  const Node* expand(std::string_view text, const Node& owner) {
    std::string result;
    bool known = true;
    for (std::size_t start = text.find("${"); start != kNowhere; start = text.find("${")) {
      if (start > 0 && text[start - 1] == '\\') {
        result.append(text.substr(0, start - 1)).append("${");
        text.remove_prefix(start + 2);
        continue;
      }
      const std::size_t length = findOutside(text.substr(start + 2), "}");
      if (length == kNowhere) owner.reject("\"${\" is never closed");
      const Node* value = evaluate(trimmed(text.substr(start + 2, length)), owner);
      if (known && result.empty() && length + 3 == text.size()) return value;
      known = known && value != nullptr && value->children().empty();
      result.append(text.substr(0, start)).append(!known ? "" : value->isNull() ? "None" : value->text());
      text.remove_prefix(start + length + 3);
      if (bytes_ + result.size() > kMaxExpandedBytes) owner.reject("references make the recipe too large");
    }
    return known ? made(result.append(text)) : nullptr;
  }

  const Node* evaluate(std::string_view expression, const Node& owner) {
    if (++depth_ > kMaxInterpolationDepth || ++steps_ > kMaxInterpolations) {
      owner.reject(fmt::format("references go over the limit of {} in a chain or {} in all", kMaxInterpolationDepth,
                               kMaxInterpolations));
    }
    const Node* value = nullptr;
    if (const std::size_t colon = findOutside(expression, ":"); colon != kNowhere) {
      value = call(trimmed(expression.substr(0, colon)), expression.substr(colon + 1), owner);
    } else if (const Node* path = expand(expression, owner)) {
      value = lookUp(path->text(), owner);
    }
    --depth_;
    return value;
  }

  const Node* lookUp(const std::string& path, const Node& owner) {
    const auto missing = [&] {
      return fmt::format("{} refers to {}, which the recipe lacks", inQuotes(owner.key()), inQuotes(path));
    };
    const std::size_t dots = std::min(path.find_first_not_of('.'), path.size());
    const Node* node = dots == 0 ? &root_ : &owner;
    for (std::size_t up = 0; up < dots; ++up) {
      if (node == &root_) owner.reject(missing());
      node = parents_.at(node);
    }
    std::string keys = path.substr(dots);
    std::ranges::replace(keys, '[', '.');
    std::erase(keys, ']');
    if (keys.empty()) owner.reject(missing());
    for (const std::string& key : splitList(keys, '.')) {
      const std::int64_t position = node->isList() ? parseInteger(key).value_or(-1) : -1;
      const bool listed = position >= 0 && position < std::ssize(node->children());
      const Node* child = listed ? &node->children()[static_cast<std::size_t>(position)] : node->find(key);
      if (child == nullptr) owner.reject(missing());
      node = resolve(*child);
      if (node == nullptr) break;
    }
    return node;
  }

  const Node* call(std::string_view resolver, std::string_view rest, const Node& owner) {
    const bool arithmetic = resolver == "mul" || resolver == "add" || resolver == "div" || resolver == "max";
    if (!arithmetic && resolver != "oc.env") return nullptr;
    std::vector<const Node*> arguments;
    for (std::size_t comma = 0; comma != kNowhere; rest.remove_prefix(comma == kNowhere ? 0 : comma + 1)) {
      comma = findOutside(rest, ",");
      std::string_view argument = trimmed(rest.substr(0, comma));
      const bool enclosed =
          argument.size() >= 2 && argument.find_first_of("'\"") == 0 && argument.ends_with(argument[0]);
      arguments.push_back(expand(enclosed ? argument.substr(1, argument.size() - 2) : argument, owner));
      if (arguments.back() == nullptr) return nullptr;
    }
    if (arithmetic) return calculate(resolver, arguments, owner);
    const std::string& name = arguments.front()->text();
    const char* value = std::getenv(name.c_str());
    if (isSecret(name, value == nullptr ? "" : value)) return nullptr;
    return value != nullptr ? made(value) : arguments.size() > 1 ? arguments[1] : nullptr;
  }

  const Node* calculate(std::string_view resolver, const std::vector<const Node*>& arguments, const Node& owner) {
    const auto a = parseReal(arguments.front()->text());
    const auto b = parseReal(arguments.back()->text());
    if (arguments.size() != 2 || !a || !b) owner.reject(fmt::format("\"{}\" takes two numbers", resolver));
    const double result = resolver == "mul"   ? *a * *b
                          : resolver == "add" ? *a + *b
                          : resolver == "div" ? *a / *b
                                              : std::max(*a, *b);
    if (!std::isfinite(result)) owner.reject(fmt::format("\"{}\" of {} and {} is not a number", resolver, *a, *b));
    return made(result);
  }

  const Node* made(Node value) {
    bytes_ += value.text().size();
    const Node* kept = &made_.emplace_back(std::move(value));
    return resolved_[kept] = kept;
  }

  const Node& root_;
  std::map<const Node*, const Node*> parents_;
  std::map<const Node*, const Node*> resolved_;
  std::vector<const Node*> open_;
  std::deque<Node> made_;
  int depth_ = 0;
  int steps_ = 0;
  std::size_t copies_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace

Node interpolated(const Node& config) { return Interpolator(config).copy(config, 0); }

}  // namespace crossdock::tools
