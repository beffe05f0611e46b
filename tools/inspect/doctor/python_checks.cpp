// Whether a job's Python gets our deep_ep, our kernels and its frameworks.

#include "crossdock/cuda.hpp"
#include "inspect/doctor/check.hpp"

namespace crossdock::tools::doctor {
namespace {

constexpr const char* kInstallOurs =
    "install the crossdock and deep_ep wheels there; in a locked uv project, change pyproject.toml and run `uv lock`, "
    "or the next `uv run` undoes it";

// Python's side of steps.hpp. It runs with -c, so the working directory can shadow a package, as it does under -m.
constexpr const char* kPythonSteps = R"(
import importlib, importlib.machinery, importlib.util, os, sys

def put(field="", text=""):
    entry = field and f"{field}={text}".replace("\0", "")
    os.write(3, entry.encode(errors="replace") + b"\0")

def place(spec):
    return spec.origin or list(spec.submodule_search_locations)[0]

def find(name):
    mark = b"from deep_ep._adapter" if name == "deep_ep" else b"from deep_ep._C"
    winner = importlib.util.find_spec(name)
    if winner:
        put("path", place(winner))
    for spec in [winner] + [importlib.machinery.PathFinder.find_spec(name, [folder]) for folder in sys.path]:
        if spec and place(spec).endswith(".py"):
            with open(place(spec), "rb") as source:
                if mark in source.read():
                    put("ours", place(spec))

def load(name):
    module = importlib.import_module(name)
    put("path", getattr(module, "__file__", None) or "")
    put("version", getattr(sys.modules[name.split(".")[0]], "__version__", ""))
    if name == "crossdock._native":
        put("kernels", module.cuda_architectures())
    if vars(module).get("HAVE_DEEP_EP") is False:
        put("lacks_deep_ep")

os.set_inheritable(3, False)
put()
for action, name in [step.split("=") for step in sys.argv[1:]]:
    try:
        (find if action == "find" else load)(name)
    except BaseException as error:
        put("error", type(error).__name__ + ": " + str(error).strip().split("\n")[0])
    put()
os._exit(0)
)";
static_assert(kAnswerDescriptor == 3);

/// Whether the copy of a module that wins is Crossdock's.
bool isOurs(const Answer& found) { return listHas(found.all("ours"), found.first("path")); }

/// Reports another's copy of the module, and returns whether there is one.
bool findForeign(const Interpreter& python, std::string_view name, const Answer& found, Result& result) {
  const std::string path = found.first("path");
  if (path.empty() || isOurs(found)) return false;
  const std::string hidden = found.first("ours");
  result.find(
      Severity::kError,
      fmt::format("{} gets {} from {}, which is not Crossdock's{}", python.program, name, path,
                  hidden.empty() ? "" : " and hides " + hidden),
      hidden.empty() ? kInstallOurs : "remove it, or keep its folder out of PYTHONPATH and the working directory");
  return true;
}

void judgeInterpreter(const Interpreter& python, Result& result) {
  if (!python.started()) {
    return result.find(Severity::kError, fmt::format("{} cannot be run: {}", python.program, python.deepEp.failure()),
                       "give --python a Python interpreter, such as .venv/bin/python");
  }
  if (findForeign(python, "deep_ep", python.deepEp, result)) return;
  if (!isOurs(python.deepEp)) return result.find(Severity::kError, python.program + " has no deep_ep", kInstallOurs);
  findForeign(python, "deep_ep_cpp", python.deepEpCpp, result);
  for (const auto& [name, answer] : {std::pair{"crossdock", &python.native}, {"deep_ep", &python.adapter}}) {
    if (!answer->done()) {
      return result.find(Severity::kError,
                         fmt::format("{} cannot import {}: {}", python.program, name, answer->failure()),
                         "install what is missing, and a crossdock wheel that was built for this Python");
    }
  }
  // A framework may have changed sys.path since the copy was found.
  const std::string path = python.adapter.first("path");
  if (path != python.deepEp.first("path")) {
    return result.find(Severity::kError,
                       fmt::format("once its frameworks are imported, {} gets deep_ep from {}", python.program, path),
                       "remove that copy");
  }
  const std::string version = python.native.first("version");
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
  if (!evidence.flags.image && (evidence.interpreters.empty() || evidence.machine.gpus.empty()))
    return result.skip("needed with --image, and with --python beside a GPU");
  const auto judge = [&](const std::string& holder, const std::string& architectures) {
    if (!architectures.empty()) return result.state(fmt::format("{}: {}", holder, architectures));
    result.find(Severity::kError, holder + " was built without Crossdock's CUDA kernels",
                "build it where nvcc 12.4 or later is installed, with CROSSDOCK_CUDA=ON");
  };
  if (evidence.flags.image) judge("this program", cuda::architectures());
  for (const Interpreter& python : evidence.interpreters) {
    if (python.native.fields.contains("kernels")) {
      judge("the extension of " + python.program, python.native.first("kernels"));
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
      if (!answer.done()) {
        result.find(Severity::kError, fmt::format("{} cannot import {}: {}", python.program, name, answer.failure()),
                    answer.fate == Fate::kHung ? "raise --import-timeout if its file system is slow"
                                               : "install what is missing, or name others with --import");
      } else if (answer.fields.contains("lacks_deep_ep")) {
        result.find(Severity::kError,
                    fmt::format("in {}, {} could not import deep_ep and went on without it", python.program, name),
                    "import by hand what that module takes from deep_ep, to see the cause");
      } else {
        const std::string version = answer.first("version");
        result.state(fmt::format("{}: {}{}", python.program, name, version.empty() ? "" : " " + version));
      }
    }
  }
  if (result.facts.empty() && result.findings.empty()) result.skip("none was tried; --image and --import name some");
}

}  // namespace

std::vector<Check> pythonChecks() {
  return {{"python", checkPython}, {"cuda-kernels", checkKernels}, {"frameworks", checkFrameworks}};
}

Interpreter askInterpreter(const std::string& program, const Evidence& evidence) {
  const auto take = [&](const std::vector<std::string>& steps) {
    return takeSteps(steps, evidence.resolved.environment, evidence.importSeconds, {program, "-c", kPythonSteps});
  };
  const auto found = take({"find=deep_ep", "find=deep_ep_cpp"});
  Interpreter interpreter{program, found[0], found[1]};
  if (!interpreter.started()) return interpreter;

  // Frameworks come first, as in a job, where their libraries are loaded before ours.
  std::vector<std::string> steps = evidence.flags.imports;
  steps.emplace_back("crossdock._native");
  if (isOurs(interpreter.deepEp)) steps.emplace_back("deep_ep");
  for (std::string& step : steps) step.insert(0, "import=");
  const std::vector<Answer> answers = take(steps);
  auto next = answers.begin();
  for (const std::string& name : evidence.flags.imports) interpreter.modules.emplace_back(name, *next++);
  interpreter.native = *next++;
  if (next != answers.end()) interpreter.adapter = *next;
  return interpreter;
}

}  // namespace crossdock::tools::doctor
