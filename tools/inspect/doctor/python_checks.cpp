// Whether a job's Python gets our deep_ep, our kernels and its frameworks.

#include <fmt/core.h>

#include <array>

#include "crossdock/cuda.hpp"
#include "inspect/doctor/check.hpp"
#include "inspect/doctor/evidence.hpp"

namespace crossdock::tools::doctor {
namespace {

constexpr const char* kInstallOurs =
    "install the crossdock and deep_ep wheels there; in a locked uv project, change pyproject.toml and run `uv lock`, "
    "or the next `uv run` undoes it";

/// Why the import failed, or "".
std::string importFailure(const Answer& answer) {
  return answer.fate == Answer::Fate::kAnswered ? answer.first(Field::kError) : "it " + answer.cause;
}

/// Reports another's copy of the module, and returns whether there is one.
bool findForeign(const Interpreter& python, std::string_view name, const Answer& found, Result& result) {
  const std::string path = found.first(Field::kPath);
  if (path.empty() || isOurs(found)) return false;
  const std::string hidden = found.first(Field::kOurs);
  result.find(
      Severity::kError,
      fmt::format("{} gets {} from {}, which is not Crossdock's{}", python.program, name, path,
                  hidden.empty() ? "" : " and hides " + hidden),
      hidden.empty() ? kInstallOurs : "remove it, or keep its folder out of PYTHONPATH and the working directory");
  return true;
}

void judgeInterpreter(const Interpreter& python, Result& result) {
  if (!python.started()) {
    return result.find(Severity::kError, fmt::format("{} cannot be run: {}", python.program, python.deepEp.cause),
                       "give --python a Python interpreter, such as .venv/bin/python");
  }
  if (findForeign(python, "deep_ep", python.deepEp, result)) return;
  if (!isOurs(python.deepEp)) return result.find(Severity::kError, python.program + " has no deep_ep", kInstallOurs);
  findForeign(python, "deep_ep_cpp", python.deepEpCpp, result);
  for (const auto& [name, answer] : {std::pair{"crossdock", &python.native}, {"deep_ep", &python.adapter}}) {
    if (const std::string failure = importFailure(*answer); !failure.empty()) {
      return result.find(Severity::kError, fmt::format("{} cannot import {}: {}", python.program, name, failure),
                         "install what is missing, and a crossdock wheel that was built for this Python");
    }
  }
  // A framework may have changed sys.path since the copy was found.
  const std::string path = python.adapter.first(Field::kPath);
  if (path != python.deepEp.first(Field::kPath)) {
    return result.find(Severity::kError,
                       fmt::format("once its frameworks are imported, {} gets deep_ep from {}", python.program, path),
                       "remove that copy");
  }
  const std::string version = python.native.first(Field::kVersion);
  result.state(fmt::format("{}: deep_ep is Crossdock {}, at {}", python.program, version, path));
  if (version == CROSSDOCK_VERSION) return;
  result.find(Severity::kWarning,
              fmt::format("{} has Crossdock {}, but this program is {}", python.program, version, CROSSDOCK_VERSION),
              "install one version everywhere, or the gates test other code than the job runs");
}

void checkPython(const Evidence& evidence, Result& result) {
  if (evidence.interpreters.empty()) return result.skip("no --python or --image");
  for (const Interpreter& python : evidence.interpreters) judgeInterpreter(python, result);
}

void checkKernels(const Evidence& evidence, Result& result) {
  if (!evidence.image && (evidence.interpreters.empty() || evidence.machine.gpus.empty()))
    return result.skip("needed with --image, and with --python beside a GPU");
  const auto judge = [&](const std::string& holder, const std::string& architectures) {
    if (!architectures.empty()) return result.state(fmt::format("{}: {}", holder, architectures));
    result.find(Severity::kError, holder + " was built without Crossdock's CUDA kernels",
                "build it where nvcc 12.4 or later is installed, with CROSSDOCK_CUDA=ON");
  };
  if (evidence.image) judge("this program", cuda::architectures());
  for (const Interpreter& python : evidence.interpreters) {
    if (python.native.fields.contains(Field::kKernels)) {
      judge("the extension of " + python.program, python.native.first(Field::kKernels));
    } else {
      result.leaveOpen(
          fmt::format("the kernels of {} are unknown, since Crossdock does not load there", python.program),
          "mend what the python check reports");
    }
  }
}

void checkFrameworks(const Evidence& evidence, Result& result) {
  for (const Interpreter& python : evidence.interpreters) {
    for (const auto& [name, answer] : python.modules) {
      if (const std::string failure = importFailure(answer); !failure.empty()) {
        result.find(Severity::kError, fmt::format("{} cannot import {}: {}", python.program, name, failure),
                    answer.fate == Answer::Fate::kHung ? "raise --import-timeout if its file system is slow"
                                                       : "install what is missing, or name others with --import");
      } else if (answer.fields.contains(Field::kLacksDeepEp)) {
        result.find(Severity::kError,
                    fmt::format("in {}, {} could not import deep_ep and went on without it", python.program, name),
                    "import by hand what that module takes from deep_ep, to see the cause");
      } else {
        const std::string version = answer.first(Field::kVersion);
        result.state(fmt::format("{}: {}{}", python.program, name, version.empty() ? "" : " " + version));
      }
    }
  }
  if (result.facts.empty() && result.findings.empty()) result.skip("none was tried; --image and --import name some");
}

constexpr std::array kPythonChecks{Check{"python", checkPython}, Check{"cuda-kernels", checkKernels},
                                   Check{"frameworks", checkFrameworks}};

}  // namespace

std::span<const Check> pythonChecks() { return kPythonChecks; }

}  // namespace crossdock::tools::doctor
