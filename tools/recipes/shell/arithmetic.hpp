#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace crossdock::tools {

/// What is inside `$((...))`, if it has only + - * / %, brackets, decimal numbers and variables that hold one.
/// `valueOf` gives a variable's text. Nothing for anything else, and past 2^31.
[[nodiscard]] std::optional<std::int64_t> shellArithmetic(std::string_view text,
                                                          const std::function<std::string(std::string_view)>& valueOf);

}  // namespace crossdock::tools
