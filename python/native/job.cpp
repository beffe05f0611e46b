// The program's reading of launchers, flags and variables, for commands that are written in Python.

#include "common/job/job.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arguments.hpp"
#include "base/resources.hpp"
#include "bindings.hpp"
#include "common/ranks/plan.hpp"
#include "common/text.hpp"
#include "session.hpp"

namespace crossdock::python {
namespace {

/// Variables need not be UTF-8.
nb::object leniently(const std::string& text) {
  return nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "replace");
}

/// Without a launcher the job is this process, which must not pass for the nodes that a variable asks for.
tools::Launch launchOrAlone() {
  if (const auto launch = tools::detectLaunch()) return *launch;
  tools::Launch alone{.launcher = "no launcher", .origin = "this process alone"};
  for (const char* variable : {"NUM_NODES", "NNODES"}) {
    if (const auto nodes = tools::fromVariable(variable); nodes && tools::parseInteger(nodes->text) != 1) {
      tools::rejectInput(nodes->origin + " is " + tools::inQuotes(nodes->text) +
                         ", but no launcher started this process; start it with torchrun, or unset the variable");
    }
  }
  return alone;
}

struct Job {
  Job(nb::handle timeout, nb::handle timeLimit) : launch(launchOrAlone()) {
    plan = tools::planJob({.timeout = readOptional(readString, "--timeout", timeout),
                           .timeLimit = readOptional(readString, "--time-limit", timeLimit)},
                          launch, settings);
  }

  /// The flag of the setting `name`, or else `variable`, or else `fallback`.
  tools::Given given(std::string name, nb::handle flag, const tools::Flag& variable, const std::string& fallback) {
    std::replace(name.begin(), name.end(), '_', '-');
    return settings
        .firstOf({tools::fromFlag("--" + name, readOptional(readString, name, flag)),
                  variable ? tools::fromVariable(*variable) : std::nullopt})
        .value_or(tools::Given{fallback, "default"});
  }

  std::int64_t integer(const std::string& name, nb::handle flag, std::int64_t fallback, std::int64_t least,
                       std::int64_t most, const tools::Flag& variable) {
    return settings.addInteger(name, given(name, flag, variable, std::to_string(fallback)), least, most);
  }

  std::string choice(const std::string& name, nb::handle flag, const std::string& fallback,
                     const std::vector<std::string>& names, const tools::Flag& variable) {
    const std::vector<std::string_view> views(names.begin(), names.end());
    return settings.addChoice(name, given(name, flag, variable, fallback), views);
  }

  [[nodiscard]] nb::list listSettings() const {
    nb::list all;
    for (const tools::Setting& setting : settings.values) {
      const auto number = tools::parseInteger(setting.value);
      all.append(nb::make_tuple(setting.name, number ? nb::cast(*number) : leniently(setting.value), setting.origin));
    }
    return all;
  }

  [[nodiscard]] nb::list listNotes() const {
    nb::list all;
    for (const std::string& note : settings.notes) all.append(leniently(note));
    return all;
  }

  [[nodiscard]] Group group(nb::handle allGather) const { return groupOf(launch.rank, launch.ranks, allGather); }

  tools::Launch launch;
  tools::Settings settings;
  tools::JobPlan plan;
};

}  // namespace

void bindJob(nb::module_& module) {
  const auto any = nb::arg().none();
  const auto next = nb::arg();
  nb::class_<Job>(module, "Job", nb::is_final())
      .def(nb::init<nb::handle, nb::handle>(), any, any)
      .def_prop_ro("rank", [](const Job& self) { return self.launch.rank; })
      .def_prop_ro("ranks", [](const Job& self) { return self.launch.ranks; })
      .def_prop_ro("timeout", [](const Job& self) { return self.plan.timeoutSeconds; })
      .def_prop_ro("time_limit", [](const Job& self) { return self.plan.timeLimitSeconds; })
      .def_prop_ro("settings", &Job::listSettings)
      .def_prop_ro("notes", &Job::listNotes)
      .def("integer", &Job::integer, next, any, next, next, next, nb::arg("variable") = nb::none())
      .def("choice", &Job::choice, next, any, next, next, nb::arg("variable") = nb::none())
      .def("record",
           [](Job& self, const std::string& name, nb::handle value, const std::string& origin) {
             self.settings.values.push_back({name, readString(name, value), origin});
           })
      .def("describe", [](const Job& self) { return leniently(self.settings.describe()); })
      .def("require_same_settings",
           [](const Job& self, nb::handle allGather) {
             tools::requireSameSettings(self.group(allGather), self.settings);
           })
      .def("find_wrong_nodes", [](const Job& self, nb::handle allGather, const std::vector<int>& nodeOfRank) {
        return self.plan.findWrongNodes(self.group(allGather), nodeOfRank);
      });
  module.def("available_memory", [] { return base::availableMemory(); });
  module.def("format_table",
             [](const std::vector<std::vector<std::string>>& rows) { return tools::formatTable(rows); });
}

}  // namespace crossdock::python
