#include "inspect/doctor/python.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace crossdock::tools::doctor {
namespace {

// Python's side of steps.hpp. It runs with -c, so the working directory can shadow a package, as it does under -m.
constexpr std::string_view kPythonSteps = R"(
import importlib, importlib.machinery, importlib.util, os, struct, sys

def put(field, text=""):
    data = str(text).encode(errors="replace")
    os.write({descriptor}, struct.pack("=BI", field, len(data)) + data)

def place(spec):
    return spec.origin or list(spec.submodule_search_locations)[0]

def find(name):
    mark = b"from deep_ep._adapter" if name == "deep_ep" else b"from deep_ep._C"
    winner = importlib.util.find_spec(name)
    if winner:
        put({path}, place(winner))
    for spec in [winner] + [importlib.machinery.PathFinder.find_spec(name, [folder]) for folder in sys.path]:
        if spec and place(spec).endswith(".py"):
            with open(place(spec), "rb") as source:
                if mark in source.read():
                    put({ours}, place(spec))

def load(name):
    module = importlib.import_module(name)
    put({path}, getattr(module, "__file__", None) or "")
    put({version}, getattr(sys.modules[name.split(".")[0]], "__version__", ""))
    if name == "crossdock._native":
        put({kernels}, module.cuda_architectures())
    if vars(module).get("HAVE_DEEP_EP") is False:
        put({lacks})

os.set_inheritable({descriptor}, False)
put({end})
for word in sys.argv[1:]:
    try:
        (find if word[0] == "{find}" else load)(word[1:])
    except BaseException as error:
        put({error}, type(error).__name__ + ": " + str(error).strip().split("\n")[0])
    put({end})
os._exit(0)
)";

std::string pythonSteps() {
  const auto field = [](Field which) { return static_cast<int>(which); };
  return fmt::format(kPythonSteps, fmt::arg("descriptor", kAnswerDescriptor),
                     fmt::arg("find", static_cast<char>(Step::Kind::kFindModule)),
                     fmt::arg("path", field(Field::kPath)), fmt::arg("version", field(Field::kVersion)),
                     fmt::arg("ours", field(Field::kOurs)), fmt::arg("kernels", field(Field::kKernels)),
                     fmt::arg("lacks", field(Field::kLacksDeepEp)), fmt::arg("error", field(Field::kError)),
                     fmt::arg("end", field(Field::kEnd)));
}

Interpreter askInterpreter(const std::string& program, const PythonRequest& request,
                           const VariableValues& environment) {
  const auto take = [&](const std::vector<Step>& steps) {
    return takeSteps(steps, environment, request.seconds, {program, "-c", pythonSteps()});
  };
  const auto found = take({{Step::Kind::kFindModule, "deep_ep"}, {Step::Kind::kFindModule, "deep_ep_cpp"}});
  Interpreter interpreter{program, found[0], found[1]};
  if (!interpreter.started()) return interpreter;

  // Frameworks come first, as in a job, where their libraries are loaded before ours.
  std::vector<Step> steps;
  steps.reserve(request.modules.size() + 2);
  for (const std::string& name : request.modules) steps.push_back({Step::Kind::kImport, name});
  steps.push_back({Step::Kind::kImport, "crossdock._native"});
  if (isOurs(interpreter.deepEp)) steps.push_back({Step::Kind::kImport, "deep_ep"});
  const std::vector<Answer> answers = take(steps);
  auto next = answers.begin();
  for (const std::string& name : request.modules) interpreter.modules.emplace_back(name, *next++);
  interpreter.native = *next++;
  if (next != answers.end()) interpreter.adapter = *next;
  return interpreter;
}

}  // namespace

bool isOurs(const Answer& found) {
  const std::vector<std::string> ours = found.all(Field::kOurs);
  return std::find(ours.begin(), ours.end(), found.first(Field::kPath)) != ours.end();
}

std::vector<Interpreter> askInterpreters(const PythonRequest& request, const VariableValues& environment) {
  std::vector<Interpreter> interpreters;
  interpreters.reserve(request.programs.size());
  for (const std::string& program : request.programs)
    interpreters.push_back(askInterpreter(program, request, environment));
  return interpreters;
}

}  // namespace crossdock::tools::doctor
