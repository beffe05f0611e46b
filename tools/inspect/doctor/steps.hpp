#pragma once

// Libraries and modules run code as they load, so they are loaded in another process, which may crash or hang.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/process.hpp"

namespace crossdock::tools::doctor {

/// As the program's first argument, it makes main() call serveSteps().
inline constexpr std::string_view kStepsArgument = "--load-for-doctor";
/// The child writes here: an empty record as it starts, and then one for each step, with an "error" if that failed.
inline constexpr int kAnswerDescriptor = 3;

enum class Fate : std::uint8_t { kDone, kFailed, kDied, kHung, kNotRun };

struct Answer {
  Fate fate = Fate::kDone;
  std::string cause{};  ///< Unless it is done: the step's error, or what became of the process.
  Record fields{};

  [[nodiscard]] bool done() const { return fate == Fate::kDone; }
  /// The cause as a clause of its own.
  [[nodiscard]] std::string failure() const {
    return fate == Fate::kDied || fate == Fate::kHung ? "it " + cause : cause;
  }
  [[nodiscard]] std::vector<std::string> all(std::string_view field) const;
  /// Empty if there is none.
  [[nodiscard]] std::string first(std::string_view field) const;
};

/// Takes the steps, each written as "action=subject", in order in one process of `command`, and gives each `seconds`.
/// When one ends the process or runs out of time, a new process goes on without it.
[[nodiscard]] std::vector<Answer> takeSteps(const std::vector<std::string>& steps, Environment environment,
                                            double seconds,
                                            const std::vector<std::string>& command = {"/proc/self/exe",
                                                                                       std::string(kStepsArgument)});

/// The child's side, which knows these actions:
///   load, load-globally  a library. Answers its "path" and "version", and each "object" that it brought along.
///   ask                  a libfabric that is loaded, for each provider that is "compiled" in, each provider or
///                        fabric that it can "offer" here, and each "variable" that it reads.
///   try                  a link through a family of providers. Answers the "path" that the bytes took.
[[noreturn]] void serveSteps(std::span<char* const> steps);

}  // namespace crossdock::tools::doctor
