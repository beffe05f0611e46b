#include "exchange/hooks.hpp"

#include <array>

namespace crossdock::exchange {

std::string_view nameOf(CallKind kind) {
  static constexpr std::array<std::string_view, 5> kNames{"dispatch", "repeated dispatch", "combine", "barrier",
                                                          "call"};
  const auto index = static_cast<std::size_t>(kind);
  return index < kNames.size() ? kNames[index] : "unknown call";
}

std::string_view nameOf(Phase phase) {
  static constexpr std::array<std::string_view, 6> kNames{"headers", "grants", "staging", "rows", "done", "flush"};
  const auto index = static_cast<std::size_t>(phase);
  return index < kNames.size() ? kNames[index] : "unknown";
}

Hooks& hooks() {
  static auto* const instance = new Hooks;  // Never destroyed: a progress thread may outlive main.
  return *instance;
}

}  // namespace crossdock::exchange
