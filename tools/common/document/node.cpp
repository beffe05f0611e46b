#include "common/document/node.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "common/text.hpp"

namespace crossdock::tools {

Place Place::of(std::string source, int line) { return {std::make_shared<const std::string>(std::move(source)), line}; }

std::string Place::describe() const {
  const std::string name = source ? *source : "";
  return line > 0 ? fmt::format("{}, line {}", name, line) : name;
}

void Place::reject(std::string_view problem) const {
  rejectInput(source ? fmt::format("{}: {}", describe(), problem) : std::string(problem));
}

Node::Node(double value) {
  if (std::isfinite(value)) *this = {Kind::kNumber, fmt::format("{}", value)};
}

Node Node::map(std::initializer_list<std::pair<std::string_view, Node>> entries) {
  Node result(Kind::kMap, "");
  for (const auto& [key, value] : entries) result.set(key, value);
  return result;
}

const Node* Node::find(std::string_view key) const {
  if (!isMap()) return nullptr;
  const auto match = std::find_if(children_.begin(), children_.end(), [&](const Node& n) { return n.key_ == key; });
  return match == children_.end() ? nullptr : &*match;
}

Node* Node::find(std::string_view key) { return const_cast<Node*>(std::as_const(*this).find(key)); }

const Node* Node::findPath(std::string_view path) const {
  const std::size_t dot = path.find('.');
  const Node* next = find(path.substr(0, dot));
  return next == nullptr || dot == std::string_view::npos ? next : next->findPath(path.substr(dot + 1));
}

Node& Node::add(Node value, std::string key) {
  value.key_ = std::move(key);
  return children_.emplace_back(std::move(value));
}

Node& Node::set(std::string_view key, Node value) {
  Node* old = find(key);
  if (old == nullptr) return add(std::move(value), std::string(key));
  value.key_ = key;
  return *old = std::move(value);
}

void Node::erase(std::string_view key) {
  if (const Node* old = find(key)) children_.erase(children_.begin() + (old - children_.data()));
}

const std::string& Node::scalar() const {
  if (!isScalar()) rejectWanting("one value");
  return text_;
}

std::int64_t Node::integer(std::int64_t least, std::int64_t most) const {
  // Arithmetic in Python leaves whole numbers as "8.0".
  const auto value = parseInteger(std::string_view(text_).substr(0, text_.size() - (text_.ends_with(".0") ? 2 : 0)));
  if (!value || *value < least || *value > most)
    rejectWanting(fmt::format("a whole number from {} to {}", least, most));
  return *value;
}

bool Node::boolean() const {
  const std::string word = folded(text_);
  if (word.size() == text_.size()) {
    if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
    if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  }
  rejectWanting("true or false");
}

const std::vector<Node>& Node::items() const {
  if (!isList()) rejectWanting("a list");
  return children_;
}

const std::vector<Node>& Node::entries() const {
  if (!isMap()) rejectWanting("a map of names to values");
  return children_;
}

const Node& Node::require(std::string_view key) const {
  for (const Node& entry : entries()) {
    if (entry.key_ == key) return entry;
  }
  reject(fmt::format("{} has no {}; add it", key_.empty() ? "the map" : inQuotes(key_), inQuotes(key)));
}

void Node::rejectWanting(std::string_view wanted) const {
  const std::string what = isNull() ? "empty" : isList() ? "a list" : isMap() ? "a map" : inQuotes(text_);
  reject(fmt::format("{} is {}; give {}", key_.empty() ? "the value" : inQuotes(key_), what, wanted));
}

}  // namespace crossdock::tools
