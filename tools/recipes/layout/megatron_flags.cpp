#include "recipes/layout/megatron_flags.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <optional>

#include "common/input/environment.hpp"
#include "common/input/spelling.hpp"
#include "common/text.hpp"
#include "recipes/layout/fields.hpp"
#include "recipes/layout/overrides.hpp"
#include "recipes/shell/words.hpp"

namespace crossdock::tools {
namespace {

constexpr std::string_view kUnset = "unset ";

struct KnownFlag {
  std::string path;
  bool isSwitch = false;
  bool isLaunchers = false;
};

std::map<std::string, KnownFlag> knownFlags() {
  std::map<std::string, KnownFlag> flags;
  for (const FieldInfo& info : fields()) {
    for (const std::string& name : splitList(info.flags, ' ')) {
      const std::string path = pathsOf(info.field, Dialect::kMegatronFlags).front();
      flags["--" + name] = {path, info.type == FieldType::kSwitch, path.starts_with("cluster.")};
    }
  }
  for (const std::string& option : determinismOptions()) {
    flags[flagOf(option)] = {switchPaths(option, Dialect::kMegatronFlags).front(), true};
  }
  return flags;
}

/// Word processors turn "--" into a dash.
std::string withPlainDashes(std::string word) {
  for (const std::string_view dash : {"\u2013", "\u2014"}) {
    if (word.starts_with(dash)) word.replace(0, dash.size(), "--");
  }
  return word;
}

/// Splits words that hold several flags, as `bash -c "..."` and a quoted variable do, and what a paste leaves in them.
std::vector<Node> separated(std::span<const Node> words) {
  constexpr std::string_view kNoBreakSpace = "\u00a0";
  std::vector<Node> result;
  for (const Node& word : words) {
    std::string text = word.text();
    for (std::size_t at = 0; (at = text.find(kNoBreakSpace, at)) != std::string::npos;) text.replace(at, 2, "  ");
    std::replace_if(
        text.begin(), text.end(), [](char c) { return c == '\n' || c == '\t' || c == '\r'; }, ' ');
    const bool several = text.find(" --") != std::string::npos ||
                         (withPlainDashes(text).starts_with("--") && text.find(' ') < text.find('='));
    for (const std::string& part : several ? splitList(text, ' ') : std::vector{word.text()}) {
      if (several && (part.empty() || part == "\\")) continue;
      result.emplace_back(Node::Kind::kString, withPlainDashes(part), word.place());
    }
  }
  return result;
}

void requireSettled(const Node& word, std::string_view name) {
  const auto doubt = doubtOf(word.text());
  if (!doubt) return;
  word.reject(
      fmt::format("{} depends on the branch or loop on line {}, which only a run could settle; give a copy of the "
                  "script without it",
                  name, *doubt));
}

/// Without a value or a mark of doubt.
std::string nameIn(const std::string& word) { return word.substr(0, word.find_first_of("=$")); }

class FlagReader {
 public:
  explicit FlagReader(std::span<const Node> words) : words_(separated(words)) {
    for (const auto& [name, flag] : known_) {
      if (!flag.isLaunchers) megatronNames_.push_back(name);
    }
  }

  LaunchLine read() {
    for (bool afterFlag = false; next_ < words_.size();) {
      const Node& word = words_[next_++];
      const std::string& text = word.text();
      const std::string name = text.substr(0, text.find('='));
      if (text.starts_with("--")) {
        afterFlag = !readFlag(word) && name == text;
        continue;
      }
      if (text.starts_with(kUnset) && isVariableName(text.substr(kUnset.size()))) {
        unset_[text.substr(kUnset.size())] = word.place();
      } else if (name != text && isVariableName(name)) {
        unset_.erase(name);
        setPath(line_.config, "env_vars." + name, {Node::Kind::kString, text.substr(name.size() + 1), word.place()});
      } else if (name != text && isOverride(text)) {
        const bool matters =
            std::find(paths_.begin(), paths_.end(), name.substr(name.find_first_not_of("+~"))) != paths_.end();
        if (matters) requireSettled(word, name);
        line_.overrides.push_back(word);
      } else if ((text.starts_with('$') && !afterFlag) || text == "source" || text.starts_with("source$")) {
        note(word, fmt::format("{} may bring in more flags, which are not seen", inQuotes(text)));
      } else if (text.starts_with('-') && known_.contains(flagOf(name.substr(1))) && name.size() > 3) {
        word.reject(fmt::format("{} needs two dashes", name));
      }
      afterFlag = false;
    }
    // Unless told otherwise, torchrun starts one node.
    if (torchrun_ && !sawNodes_) {
      setPath(line_.config, "cluster.num_nodes", {Node::Kind::kNumber, "1", Place::of("torchrun's default")});
    }
    return std::move(line_);
  }

 private:
  void note(const Node& word, std::string_view text) {
    constexpr std::size_t kMostNotes = 20;
    if (line_.notes.size() < kMostNotes) line_.notes.push_back(fmt::format("{}: {}", word.place().describe(), text));
  }

  /// Returns whether the flag is one that matters.
  bool readFlag(const Node& word) {
    const std::size_t equals = word.text().find('=');
    std::string name = flagOf(nameIn(word.text()).substr(2));
    const bool negated = name.starts_with("--no-") && known_.contains(flagOf(name.substr(5)));
    if (negated) name = flagOf(name.substr(5));
    const auto match = known_.find(name);
    if (match == known_.end() || (negated && !match->second.isSwitch)) {
      if (const auto meant = misspeltName(name, megatronNames_)) {
        word.reject(fmt::format("Megatron has no flag {}; did you mean {}?", inQuotes(name), *meant));
      }
      if (name.ends_with("-parallel-size")) note(word, inQuotes(name) + " is not one of the sizes that are checked");
      return false;
    }
    const KnownFlag& flag = match->second;
    if (!flag.isLaunchers) requireSettled(word, name);
    const Place place = word.place().line > 0 ? word.place() : Place::of(name);
    const std::string value =
        equals != std::string::npos ? word.text().substr(equals + 1) : takeValue(flag, name, place, negated);
    line_.hasKnownFlag = true;
    for (const auto& [variable, where] : unset_)
      setPath(line_.config, "env_vars." + variable, {Node::Kind::kNull, "", where});
    unset_.clear();
    torchrun_ = torchrun_ || name == "--nproc-per-node";
    sawNodes_ = sawNodes_ || flag.path == "cluster.num_nodes";
    // Launchers also take "gpu", a range of nodes, or a variable that the scheduler sets.
    if (flag.isLaunchers && !parseInteger(value)) {
      note(word, fmt::format("{} is {}, not a number; give the ranks with --world", name, inQuotes(value)));
    } else {
      setPath(line_.config, flag.path, {Node::Kind::kString, value, place});
    }
    return true;
  }

  std::string takeValue(const KnownFlag& flag, const std::string& name, const Place& place, bool negated) {
    std::string following = next_ < words_.size() ? words_[next_].text() : "--";
    if (flag.isSwitch && (negated || (folded(following) != "true" && folded(following) != "false"))) {
      return negated ? "false" : "true";
    }
    if (following.starts_with("--")) place.reject(fmt::format("{} has no value; give one", name));
    if (!flag.isLaunchers) requireSettled(words_[next_], name);
    ++next_;
    return following;
  }

  std::map<std::string, KnownFlag> known_ = knownFlags();
  std::vector<std::string> paths_ = knownPaths(Dialect::kMegatronFlags);
  std::vector<std::string> megatronNames_;
  std::vector<Node> words_;
  /// They become null at the next flag, since an `unset` after the launch line changes nothing for the job.
  std::map<std::string, Place> unset_;
  std::size_t next_ = 0;
  bool torchrun_ = false;
  bool sawNodes_ = false;
  LaunchLine line_;
};

}  // namespace

LaunchLine readLaunchLine(std::span<const Node> words) { return FlagReader(words).read(); }

std::vector<Node> wordsOfFlagFile(const Node& file) {
  std::vector<Node> words;
  const auto add = [&](std::string text, const Node& entry) {
    words.emplace_back(Node::Kind::kString, std::move(text), entry.place());
  };
  if (const Node* variables = file.find("ENV_VARS"); variables != nullptr && variables->isMap()) {
    for (const Node& entry : variables->children()) add(entry.key() + '=' + entry.text(), entry);
  }
  for (const Node& entry : file.require(kFlagSection).entries()) {
    const bool isSwitch = folded(entry.text()) == "true" || folded(entry.text()) == "false";
    if (entry.isNull() || (isSwitch && !entry.boolean())) continue;
    add(entry.key(), entry);
    // Values are written for a shell, which takes these away.
    std::string value = entry.text();
    std::erase_if(value, [](char c) { return c == '\\' || c == '"' || c == '\''; });
    if (!isSwitch) add(value, entry);
  }
  return words;
}

std::string flagOf(std::string_view option) {
  std::string flag = "--" + std::string(option);
  std::replace(flag.begin(), flag.end(), '_', '-');
  return flag;
}

}  // namespace crossdock::tools
