#include "common/version.hpp"

#include <fmt/core.h>

#include <charconv>

#include "common/text.hpp"

namespace crossdock::tools {

std::optional<Version> Version::parse(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('v')) text.remove_prefix(1);
  std::optional<Version> result;
  Version version;
  for (int& part : version.parts) {
    const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), part);
    if (failure != std::errc() || part < 0) break;
    result = version;
    text.remove_prefix(end - text.data());
    if (!text.starts_with('.')) break;
    text.remove_prefix(1);
  }
  return result;
}

std::string Version::text() const {
  return fmt::format("{}.{}{}", parts[0], parts[1], parts[2] == 0 ? "" : fmt::format(".{}", parts[2]));
}

}  // namespace crossdock::tools
