#include "measure/page/html.hpp"

#include <fmt/core.h>

#include <cmath>

namespace crossdock::tools {

Html::Html(std::string_view text) {
  for (const char each : text) {
    if (std::string_view("&<>\"'").find(each) != std::string_view::npos) {
      markup_ += fmt::format("&#{};", int{each});
    } else if (static_cast<unsigned char>(each) < ' ' && each != '\n' && each != '\t') {
      markup_ += "&#xfffd;";
    } else {
      markup_ += each;
    }
  }
}

Html::Html(double number) : markup_(fmt::format("{:.12g}", std::round(number * 100) / 100)) {}

Html Html::of(const char* pattern, std::initializer_list<Html> parts) {
  Html whole;
  std::string_view rest = pattern;
  for (const Html& part : parts) {
    const std::size_t hole = rest.find("{}");
    whole.markup_.append(rest.substr(0, hole)).append(part.markup_);
    rest = rest.substr(hole).substr(2);  // Throws if there are more parts than places.
  }
  whole.markup_ += rest;
  return whole;
}

}  // namespace crossdock::tools
