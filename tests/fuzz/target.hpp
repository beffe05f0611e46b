#pragma once

// A parser may accept its input, or throw an Error with its target's code. Anything else is a finding: another
// exception, a failed check(), a crash, a hang or a huge allocation.

#include <string>
#include <string_view>
#include <vector>

#include "crossdock/error.hpp"

namespace crossdock::fuzz {

using Inputs = std::vector<std::string>;

struct Target {
  std::string_view name;
  /// Mutations under ctest, chosen to take about a tenth of a second. `make fuzz` runs a multiple.
  int runs;
  void (*parse)(std::string_view input);
  /// Valid inputs, from which mutation starts.
  Inputs seeds;
  ErrorCode refusal = ErrorCode::kInvalidArgument;
};

using Targets = std::vector<Target>;

// One for each file of this folder. The last four need the program's libraries.
Targets messageTargets();
Targets ringTargets();
Targets linkTargets();
Targets exchangeTargets();
Targets nodeTargets();
Targets rendezvousTargets();
Targets documentTargets();
Targets recipeTargets();
Targets launchTargets();
Targets machineTargets();

[[nodiscard]] const Targets& allTargets();
/// Exits with a list of the targets if there is none of that name.
[[nodiscard]] const Target& findTarget(std::string_view name);
/// Whether the input was accepted.
bool feed(const Target& target, std::string_view input);

void check(bool holds, const char* what);
/// For a parser that refuses by its return value, or an input that the target must not pass on.
void refuseUnless(bool accepted);

/// Runs a step that has no right to refuse, such as reading back what was just written.
template <typename Step>
auto mustAccept(const Step& step) try {
  return step();
} catch (const Error& error) {
  check(false, (std::string("this is accepted, but: ") + error.what()).c_str());
  throw;
}

/// A folder that goes with the process, unless that crashes.
[[nodiscard]] const std::string& scratchFolder();
/// Writes a file under that folder, and returns its path.
std::string scratchFile(const std::string& name, std::string_view bytes);
/// The pieces between separators, of which there is at least one.
[[nodiscard]] Inputs piecesOf(std::string_view text, char separator);

}  // namespace crossdock::fuzz
