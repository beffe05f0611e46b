#pragma once

// Markup, as a type apart from text, so that nothing reaches a page unescaped by mistake.

#include <initializer_list>
#include <string>
#include <string_view>

namespace crossdock::tools {

class Html {
 public:
  Html() = default;
  /// Text, escaped for an element or a quoted attribute.
  Html(std::string_view text);
  Html(const std::string& text) : Html(std::string_view(text)) {}
  Html(const char* text) : Html(std::string_view(text)) {}
  /// A count or a coordinate, to two decimals at most.
  Html(double number);

  /// `pattern`, which is ours and never a user's, with the next of `parts` in the place of each `{}`.
  [[nodiscard]] static Html of(const char* pattern, std::initializer_list<Html> parts);

  Html& operator+=(const Html& more) {
    markup_ += more.markup_;
    return *this;
  }
  [[nodiscard]] const std::string& markup() const { return markup_; }

 private:
  std::string markup_;
};

template <typename... Parts>
[[nodiscard]] Html html(const char* pattern, const Parts&... parts) {
  return Html::of(pattern, {Html(parts)...});
}

}  // namespace crossdock::tools
