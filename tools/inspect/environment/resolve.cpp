#include "inspect/environment/resolve.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "common/machine/nccl_conf.hpp"
#include "common/text.hpp"
#include "crossdock/environment.hpp"

#include "inspect/environment/references.hpp"

namespace crossdock::tools {
namespace {

/// Whether `list` is `old` with more in front or behind, as a script leaves a list that it adds to.
bool extendsList(const std::string& list, const std::string& old) {
  return !old.empty() && (list.ends_with(":" + old) || list.starts_with(old + ":"));
}

class Resolver {
 public:
  explicit Resolver(const Environment& inherited) : inherited_(inherited) {
    // Crossdock reads a blank variable of its own as unset, so one must not stand in the way of a profile's pin.
    for (const VariableInfo& own : variables()) {
      const Given* value = findVariable(inherited, own.name);
      if (value != nullptr && trimmed(value->text).empty()) inherited_.erase(std::string(own.name));
    }
    result_.environment = inherited_;
  }

  void discoverAll(const Profile& profile, const Machine& machine) {
    for (const Discovered& wanted : profile.discoveries) {
      const Found found = discover(wanted, machine);
      if (found.value.empty()) {
        undiscovered_.emplace_back(wanted.name, found.failure);
      } else {
        offer(wanted.name, {found.value, fmt::format("profile {}, {}", profile.name, kFoundOnNode)});
      }
    }
  }

  void source(const std::string& script) {
    const ScriptResult sourced = sourceScript(script, result_.environment);
    const std::string origin = "script " + script;
    if (!sourced.output.empty()) result_.notes.push_back(fmt::format("{} printed:\n{}", origin, sourced.output));
    for (const auto& [name, text] : sourced.changes) {
      const Given* own = findVariable(inherited_, name);
      if (!text && own != nullptr) {
        result_.notes.push_back(fmt::format("your {} is kept, although {} unsets it", name, origin));
      } else if (!text) {
        result_.environment.erase(name);
      } else if (isPathList(name) || (own != nullptr && name.ends_with("PATH") && extendsList(*text, own->text))) {
        prepend(name, {*text, origin});
      } else {
        if (own == nullptr) result_.environment.erase(name);
        offer(name, {*text, origin});
      }
    }
  }

  void applyValues(const Profile& profile) {
    const std::string origin = "profile " + profile.name;
    // A value may refer to one further down.
    std::vector<Assignment> pending = profile.values;
    const auto applied = [&](const Assignment& value) {
      const Expansion expansion = expand(value);
      if (expansion.missing.empty()) offer(value.name, {expansion.text, origin});
      return expansion.missing.empty();
    };
    while (std::erase_if(pending, applied) > 0) {
    }
    for (const Assignment& value : pending) {
      if (!keepsOwn(value.name)) leftOut(value.name + " is not set", expand(value).missing + " is unset");
    }
    for (const Assignment& list : profile.prepends) {
      const Expansion expansion = expand(list);
      if (expansion.missing.empty()) {
        prepend(list.name, {expansion.text, origin});
      } else {
        leftOut("nothing is added to " + list.name, expansion.missing + " is unset");
      }
    }
    for (const auto& [name, failure] : undiscovered_) {
      if (!keepsOwn(name)) leftOut(name + " is not set", failure);
    }
    if (!result_.environment.contains(nameOf(Variable::kProvider))) {
      result_.notes.push_back(fmt::format("{} does not pin {}, so a job may fall back to TCP; set it there", origin,
                                          nameOf(Variable::kProvider)));
    }
  }

  /// Comes after whatever may set NCCL_CONF_FILE.
  void readConf(const std::string& root) { conf_ = readNcclConf(result_.environment, {.root = root}).values; }

  void applyDeterminism() {
    Environment effective = result_.environment;
    effective.insert(conf_.begin(), conf_.end());
    result_.violations = variableViolations(effective);
    result_.environment.merge(missingDefaults(result_.environment));
    for (const VariableRule& rule : variableRules()) result_.managed.emplace(rule.name);
  }

  /// NCCL takes from its files only what the environment lacks.
  void noteHiddenConf() {
    for (const auto& [name, written] : conf_) {
      const Given* value = findVariable(result_.environment, name);
      if (value == nullptr || value->text == written.text || inherited_.contains(name)) continue;
      result_.notes.push_back(fmt::format("{} from {} overrides the one in {}; export yours to keep it", name,
                                          value->origin, written.origin));
    }
  }

  Resolved finish() && {
    std::erase_if(result_.managed, [&](const std::string& name) { return !result_.environment.contains(name); });
    for (const auto& [name, value] : result_.environment) {
      if (result_.managed.contains(name) ? holdsSecret(name, value.text) : isSecret(name, value.text)) {
        result_.secrets.insert(name);
      }
    }
    for (Violation& violation : result_.violations) {
      if (result_.secrets.contains(violation.name)) violation.value = kRedacted;
    }
    return std::move(result_);
  }

 private:
  /// Also if a script has copied a secret into it. Short ones, and paths, would be found there by chance.
  [[nodiscard]] bool holdsSecret(const std::string& name, const std::string& text) const {
    constexpr std::size_t kShortestTraced = 12;
    const auto copied = [&](const Environment::value_type& other) {
      const std::string& secret = other.second.text;
      return secret.size() >= kShortestTraced && !secret.starts_with('/') && text.find(secret) != std::string::npos &&
             isSecret(other.first, secret);
    };
    return result_.secrets.contains(name) || isSecret(name, text) || std::ranges::any_of(result_.environment, copied);
  }

  /// Sets the variable unless it has a value already.
  void offer(const std::string& name, const Given& value) {
    const bool first = result_.managed.insert(name).second;
    const auto [held, fresh] = result_.environment.emplace(name, value);
    if (fresh || !first || held->second.text == value.text || !inherited_.contains(name)) return;
    const bool secret = holdsSecret(name, value.text) || holdsSecret(name, held->second.text);
    result_.notes.push_back(secret ? fmt::format("your {} wins over that of {}", name, value.origin)
                                   : fmt::format("your {}={} wins over {} from {}", name, inQuotes(held->second.text),
                                                 inQuotes(value.text), value.origin));
  }

  void prepend(const std::string& name, const Given& front) {
    if (joinPathLists(front.text, "").empty() && !result_.environment.contains(name)) return;
    result_.managed.insert(name);
    Given& list = result_.environment[name];
    if (list.text.empty()) list.origin = front.origin;
    if (!list.origin.starts_with(front.origin)) list.origin = front.origin + ", joined with " + list.origin;
    list.text = joinPathLists(front.text, list.text);
  }

  Expansion expand(const Assignment& assignment) {
    if (!assignment.needs.empty() && !result_.environment.contains(assignment.needs))
      return {.missing = assignment.needs};
    Expansion expansion = expandReferences(assignment.text, result_.environment, result_.secrets);
    if (expansion.secret) result_.secrets.insert(assignment.name);
    return expansion;
  }

  /// Whether a variable for which the profile has no value got one elsewhere.
  bool keepsOwn(const std::string& name) {
    result_.managed.insert(name);
    return result_.environment.contains(name);
  }

  void leftOut(const std::string& what, const std::string& why) { result_.notes.push_back(what + ": " + why); }

  Environment inherited_;
  Environment conf_;
  Resolved result_;
  std::vector<std::pair<std::string, std::string>> undiscovered_;
};

}  // namespace

Resolved resolveEnvironment(const Environment& inherited, const EnvironmentRequest& request) {
  Resolver resolver(inherited);
  // Scripts see what was discovered, since some need it; and a profile's values may refer to what they set.
  if (request.profile) resolver.discoverAll(*request.profile, readMachine(request.root));
  for (const std::string& script : request.scripts) resolver.source(script);
  if (request.profile) resolver.applyValues(*request.profile);
  resolver.readConf(request.root);
  if (request.deterministic) resolver.applyDeterminism();
  resolver.noteHiddenConf();
  return std::move(resolver).finish();
}

}  // namespace crossdock::tools
