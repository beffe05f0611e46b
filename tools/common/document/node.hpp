#pragma once

// The tree that YAML and JSON are read into and written from.

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace crossdock::tools {

/// Where a value was written. The line is 0 for a source without lines, such as a flag.
struct Place {
  std::shared_ptr<const std::string> source{};
  int line = 0;

  [[nodiscard]] static Place of(std::string source, int line = 0);
  /// "recipe.yaml, line 3".
  [[nodiscard]] std::string describe() const;
  /// Throws kInvalidArgument, with this place before `problem`.
  [[noreturn]] void reject(std::string_view problem) const;
};

/// A scalar keeps its text, so 0 and "0" compare alike and no digit is lost. A map keeps its order.
class Node {
 public:
  enum class Kind : std::uint8_t { kNull, kBoolean, kNumber, kString, kList, kMap };

  Node() = default;
  Node(Kind kind, std::string text, Place place = {}) : kind_(kind), text_(std::move(text)), place_(std::move(place)) {}
  Node(std::string text) : Node(Kind::kString, std::move(text)) {}
  Node(std::string_view text) : Node(std::string(text)) {}
  Node(const char* text) : Node(std::string(text)) {}
  Node(std::same_as<bool> auto value) : Node(Kind::kBoolean, value ? "true" : "false") {}
  template <std::integral Integer>
  Node(Integer value) requires(!std::same_as<Integer, bool>) : Node(Kind::kNumber, std::to_string(value)) {}
  /// Null unless it is finite.
  Node(double value);
  template <typename T>
  Node(const std::optional<T>& value) : Node(value ? Node(*value) : Node()) {}
  template <typename T>
  Node(const std::vector<T>& values) : kind_(Kind::kList) {
    for (const T& value : values) add(value);
  }

  [[nodiscard]] static Node unlessEmpty(std::string_view text) { return text.empty() ? Node() : Node(text); }
  [[nodiscard]] static Node list() { return {Kind::kList, ""}; }
  [[nodiscard]] static Node map(std::initializer_list<std::pair<std::string_view, Node>> entries = {});

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool isNull() const { return kind_ == Kind::kNull; }
  [[nodiscard]] bool isList() const { return kind_ == Kind::kList; }
  [[nodiscard]] bool isMap() const { return kind_ == Kind::kMap; }
  [[nodiscard]] bool isScalar() const { return !isNull() && !isList() && !isMap(); }
  /// A scalar as it was written, without quotes; otherwise empty.
  [[nodiscard]] const std::string& text() const { return text_; }
  /// Its name in the map that holds it.
  [[nodiscard]] const std::string& key() const { return key_; }
  [[nodiscard]] const Place& place() const { return place_; }
  void setPlace(Place place) { place_ = std::move(place); }

  /// A list's items, or a map's values, each with its key().
  [[nodiscard]] const std::vector<Node>& children() const { return children_; }
  [[nodiscard]] std::vector<Node>& children() { return children_; }
  /// Null if this is not a map or lacks the key. Takes time in proportion to the map's size.
  [[nodiscard]] const Node* find(std::string_view key) const;
  [[nodiscard]] Node* find(std::string_view key);
  /// Follows keys that are joined by dots.
  [[nodiscard]] const Node* findPath(std::string_view path) const;

  /// Appends to a list, or to a map that is known to lack `key`.
  Node& add(Node value, std::string key = "");
  /// Replaces or appends a map's value, and returns it.
  Node& set(std::string_view key, Node value);
  void erase(std::string_view key);

  /// These throw kInvalidArgument with the place, the key, the value and what was wanted.
  [[nodiscard]] const std::string& scalar() const;
  [[nodiscard]] std::int64_t integer(std::int64_t least, std::int64_t most) const;
  /// Also takes yes, no, on, off, 1 and 0, in any case.
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] const std::vector<Node>& items() const;
  [[nodiscard]] const std::vector<Node>& entries() const;
  [[nodiscard]] const Node& require(std::string_view key) const;
  [[noreturn]] void rejectWanting(std::string_view wanted) const;
  [[noreturn]] void reject(std::string_view problem) const { place_.reject(problem); }

 private:
  Kind kind_ = Kind::kNull;
  std::string text_;
  std::string key_;
  Place place_;
  std::vector<Node> children_;
};

}  // namespace crossdock::tools
