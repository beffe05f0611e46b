#pragma once

// Python values as C++ ones. Nanobind's own conversions would raise a TypeError on one rank; these throw an Error that
// names the argument, which a collective call then passes on to all ranks.

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "crossdock/error.hpp"
#include "interpreter.hpp"

namespace crossdock::python {

/// Throws "`name` is `value`; give `wanted`".
[[noreturn]] void reject(std::string_view name, nb::handle value, std::string_view wanted);

[[nodiscard]] std::int64_t readInt64(std::string_view name, nb::handle value);
[[nodiscard]] int readInt(std::string_view name, nb::handle value);
[[nodiscard]] std::size_t readSize(std::string_view name, nb::handle value);
[[nodiscard]] std::vector<int> readInts(std::string_view name, nb::handle values);
[[nodiscard]] double readDouble(std::string_view name, nb::handle value);
[[nodiscard]] bool readBool(std::string_view name, nb::handle value);
[[nodiscard]] std::string readString(std::string_view name, nb::handle value);
/// The position of `value` among `choices`.
[[nodiscard]] int readChoice(std::string_view name, nb::handle value, std::initializer_list<const char*> choices);

template <typename Read>
[[nodiscard]] auto readOptional(const Read& read, std::string_view name, nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(read(name, value));
}

/// Inside a catch block: the exception as an Error. Rethrows those that are no errors, such as KeyboardInterrupt.
[[nodiscard]] Error currentError();

}  // namespace crossdock::python
