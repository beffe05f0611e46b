#pragma once

// Libraries run code as they load, so they are loaded in a fresh copy of this program, which may crash or hang.

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/variables/variables.hpp"

namespace crossdock::tools::doctor {

/// As the program's first argument, it makes main() call serveSteps().
inline constexpr std::string_view kStepsArgument = "--load-for-doctor";
/// The child writes here: one empty answer as it starts, and then one for each step.
inline constexpr int kAnswerDescriptor = 3;

struct Step {
  enum class Kind : char {
    kLoad = 'l',
    kLoadGlobally = 'g',  ///< Its symbols serve the libraries that follow.
    kAskLibfabric = 'f',  ///< Of a libfabric that an earlier step loaded.
    kTryLink = 't',       ///< Of a family of providers, with the library's own code.
    kFindModule = 'm',    ///< Of Python, like the next.
    kImport = 'i',
  };
  Kind kind;
  std::string library;  ///< As for dlopen, or the name of a module or a family.
};

enum class Field : std::uint8_t {
  kError,
  kPath,
  kVersion,
  kObject,       ///< The path of each library that the step brought into the process.
  kCompiled,     ///< Each provider that libfabric was built with.
  kOffer,        ///< Each provider, fabric and domain that can be used here, with tabs between.
  kParameter,    ///< Each variable that libfabric reads.
  kOurs,         ///< Each copy of a module that is Crossdock's.
  kKernels,      ///< The CUDA architectures of an extension.
  kLacksDeepEp,  ///< The module tried to import deep_ep, and went on without it.
  kEnd,
};

struct Answer {
  enum class Fate : std::uint8_t { kAnswered, kDied, kHung, kNotRun };
  Fate fate = Fate::kAnswered;
  std::string cause{};  ///< Unless it answered.
  std::multimap<Field, std::string> fields{};

  [[nodiscard]] std::vector<std::string> all(Field field) const;
  /// Empty if there is none.
  [[nodiscard]] std::string first(Field field) const;
};

/// Takes the steps in order in one process, whose variables are `environment`, and gives each `seconds`. When one
/// ends the process or runs out of time, a new process goes on without it. The process is `command`, or else this
/// program.
[[nodiscard]] std::vector<Answer> takeSteps(std::span<const Step> steps, const VariableValues& environment,
                                            double seconds, const std::vector<std::string>& command = {});

/// The child's side. `words` follow kStepsArgument.
[[noreturn]] void serveSteps(std::span<char* const> words);

}  // namespace crossdock::tools::doctor
