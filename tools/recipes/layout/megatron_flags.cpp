#include "recipes/layout/megatron_flags.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "common/input/environment.hpp"
#include "common/input/spelling.hpp"
#include "common/text.hpp"
#include "recipes/layout/fields.hpp"
#include "recipes/layout/overrides.hpp"
#include "recipes/shell/doubt.hpp"

namespace crossdock::tools {
namespace {

/// Those of Megatron's other front ends, and of Megatron-DeepSpeed, which have defaults of their own too.
constexpr std::array kForeignFlags{"--yaml-cfg",    "--llm-tp",      "--llm-pp",      "--llm-ep",
                                   "--mimo-llm-tp", "--mimo-llm-pp", "--mimo-llm-ep", "--moe-expert-parallel-size"};

struct KnownFlag {
  std::string path;
  bool isSwitch = false;
  FlagOwner owner = FlagOwner::kMegatron;
};

const std::map<std::string, KnownFlag>& knownFlags() {
  static const auto known = [] {
    std::map<std::string, KnownFlag> flags;
    for (const FieldInfo& info : fields()) {
      for (const std::string& name : splitList(info.flags, ' ')) {
        const std::string path = pathsOf(info.field, Dialect::kMegatronFlags).front();
        flags["--" + name] = {path, info.type == FieldType::kSwitch,
                              path.starts_with("cluster.") ? FlagOwner::kLauncher : FlagOwner::kMegatron};
      }
    }
    for (const std::string& option : determinismOptions()) {
      flags[flagOf(option)] = {switchPaths(option, Dialect::kMegatronFlags).front(), true};
    }
    return flags;
  }();
  return known;
}

std::optional<std::string> misspeltFlag(const std::string& name) {
  static const auto names = [] {
    std::vector<std::string> megatrons;
    for (const auto& [known, flag] : knownFlags()) {
      if (flag.owner == FlagOwner::kMegatron) megatrons.push_back(known);
    }
    return megatrons;
  }();
  return misspeltName(name, names);
}

/// Word processors turn "--" into a dash.
std::string withPlainDashes(std::string word) {
  for (const std::string_view dash : {"\u2013", "\u2014"}) {
    if (word.starts_with(dash)) word.replace(0, dash.size(), "--");
  }
  return word;
}

/// Without a value or a mark of doubt, and with dashes.
std::string flagIn(const Node& word) { return flagOf(word.text().substr(2, word.text().find_first_of("=\1", 2) - 2)); }

class FlagReader {
 public:
  explicit FlagReader(const Invocation& invocation) : words_(separated(invocation.words)) {
    for (const Node& variable : invocation.variables.children()) setVariable(variable.key(), variable);
  }

  LaunchLine read() {
    bool afterMpirun = false;
    Node mpiRanks;
    for (bool afterFlag = false; next_ < words_.size();) {
      const Node& word = words_[next_++];
      const std::string& text = word.text();
      const std::string name = text.substr(0, text.find('='));
      if (name.ends_with("-size")) requireSettled({word.kind(), name, word.place()}, "this flag");
      if (text.starts_with("--")) {
        afterFlag = !readFlag(word) && name == text;
        continue;
      }
      if (name != text && isVariableName(name)) {
        setVariable(name, {Node::Kind::kString, text.substr(name.size() + 1), word.place()});
      } else if ((name != text || text.starts_with('~')) && isOverride(withoutMarks(text))) {
        countSetting(word);
        line_.overrides.push_back(word);
      } else if (afterMpirun && (text == "-n" || text == "-np") && next_ < words_.size() && mpiRanks.isNull()) {
        mpiRanks = words_[next_];
      } else if (text.starts_with(kMarkStart)) {
        if (next_ > 1) readUnseen(word, afterFlag);
      } else if (text.starts_with('-') && knownFlags().contains(flagOf(name.substr(1))) && name.size() > 3) {
        word.reject(fmt::format("{} needs two dashes", name));
      }
      afterFlag = text.size() == 2 && text.starts_with('-');
      afterMpirun = text.ends_with("mpirun") || text.ends_with("mpiexec") || (afterMpirun && !text.ends_with(".py"));
      // Its processes then stand for nodes.
      if (text.ends_with("torchrun") || text == "deepspeed") mpiRanks = {};
    }
    if (parseInteger(mpiRanks.text()) && line_.config.find("cluster") == nullptr)
      setPath(line_.config, "cluster.world", mpiRanks);
    // Unless told otherwise, torchrun starts one node.
    if (torchrun_ && line_.config.findPath("env_vars.PET_NNODES") == nullptr &&
        line_.config.findPath("cluster.num_nodes") == nullptr) {
      setPath(line_.config, "cluster.num_nodes", {Node::Kind::kNumber, "1", Place::of("torchrun's default")});
    }
    return std::move(line_);
  }

 private:
  void note(const Node& word, std::string_view text) {
    constexpr std::size_t kMostNotes = 20;
    if (line_.notes.size() < kMostNotes) line_.notes.push_back(fmt::format("{}: {}", word.place().describe(), text));
  }

  void countSetting(const Node& word) {
    if (++settings_ > kMaxSectionKeys)
      word.reject(fmt::format("a launch may have {} variables and overrides", kMaxSectionKeys));
  }

  void setVariable(const std::string& name, const Node& value) {
    countSetting(value);
    const std::string path = "env_vars." + name;
    static const std::vector<std::string> known = knownPaths(Dialect::kMegatronFlags);
    if (std::ranges::count(known, path) > 0) requireSettled(value, name);
    const std::string text = dependsOnBranch(value.text())
                                 ? fmt::format("${{decided-by-line-{}}}", doubtOf(value.text()).value_or(Doubt{}).text)
                                 : withoutMarks(value.text());
    setPath(line_.config, path, {value.kind(), text, value.place()});
  }

  /// A word that starts with something unknown. After a flag it is probably that flag's value.
  void readUnseen(const Node& word, bool afterFlag) {
    const std::string text = withoutMarks(word.text());
    const auto has = [&](std::string_view part) { return text.find(part) != std::string::npos; };
    const std::string name = folded(text);
    const bool looksLikeFlags = has("[@]") || name.ends_with("args") || name.ends_with("params") ||
                                name.ends_with("flags") || name.ends_with("opts");
    const bool isPath = word.text().find('/') != std::string::npos;
    if (text.empty() || isPath || (afterFlag && !looksLikeFlags && !has("cat "))) return;
    if (word.text()[1] == static_cast<char>(Doubt::Kind::kOutput) && (looksLikeFlags || !afterFlag)) {
      requireSettled(word, fmt::format("whether {} holds flags", inQuotes(text)));
    }
    line_.hasUnseenWords = true;
    note(word, fmt::format("{} may bring in more flags, which are not seen", inQuotes(text)));
  }

  /// Returns whether the flag is one that matters.
  bool readFlag(const Node& word) {
    const std::size_t equals = word.text().find('=');
    std::string name = flagIn(word);
    // A mark may end a flag that may be absent. Any other leaves open which flag it is.
    const std::string_view marks = std::string_view(word.text()).substr(0, equals).substr(name.size());
    if (!marks.empty() && !isOnly(Doubt::Kind::kBranch, marks) && name.size() == 2) requireSettled(word, "this flag");

    // torchrun takes the start of a flag for all of it.
    if (name == "--nnode" || name == "--nproc") name += name == "--nnode" ? "s" : "-per-node";
    if (std::ranges::count(kForeignFlags, name) > 0) {
      word.reject(name + " takes the place of Megatron's flags for a layout, and is not read");
    }
    const bool negated = name.starts_with("--no-") && knownFlags().contains(flagOf(name.substr(5)));
    if (negated) name = flagOf(name.substr(5));
    const Place place = word.place().line > 0 ? word.place() : Place::of(name);
    const auto valueOf = [&](bool isSwitch) {
      return Node(
          Node::Kind::kString,
          equals != std::string::npos ? word.text().substr(equals + 1) : takeValue(isSwitch, name, place, negated),
          place);
    };
    if (name == "--config-name" || name == "--train-backend") {
      (name == "--config-name" ? line_.configName : line_.backend) = valueOf(false);
      return true;
    }
    if (name == "--moe-layer-freq") {
      setPath(line_.config, kLayerPatternPath, valueOf(false));
      return true;
    }
    const auto match = knownFlags().find(name);
    if (match == knownFlags().end() || (negated && !match->second.isSwitch)) {
      if (const auto meant = misspeltFlag(name)) {
        word.reject(fmt::format("Megatron has no flag {}; did you mean {}?", inQuotes(name), *meant));
      }
      if (name.ends_with("-parallel-size") && !name.starts_with("--sglang"))
        note(word, inQuotes(name) + " is not one of the sizes that are checked");
      return false;
    }
    const KnownFlag& flag = match->second;
    if (flag.owner == FlagOwner::kMegatron && !marks.empty()) requireSettled(word, name);
    Node value = valueOf(flag.isSwitch);
    torchrun_ = torchrun_ || name == "--nproc-per-node";
    // Launchers also take "gpu", a range of nodes, or a variable that the scheduler sets.
    if (flag.owner == FlagOwner::kLauncher && (!parseInteger(value.text()) || !marks.empty())) {
      const auto doubt = doubtOf(word.text() + value.text());
      note(word, fmt::format("{} {}; give the ranks with --world", name,
                             doubt ? "depends on " + doubt->cause : "is " + inQuotes(value.text()) + ", not a number"));
      value = {Node::Kind::kNull, "", place};
    } else if (!isSettled(value, name, Dialect::kMegatronFlags, flag.path, line_.notes)) {
      value = {Node::Kind::kNull, "", place};
    }
    setPath(line_.config, flag.path, std::move(value));
    return true;
  }

  std::string takeValue(bool isSwitch, const std::string& name, const Place& place, bool negated) {
    std::string following = next_ < words_.size() ? words_[next_].text() : "--";
    const std::string said = folded(withoutMarks(following));
    if (isSwitch && (negated || (said != "true" && said != "false"))) return negated ? "false" : "true";
    if (following.starts_with("--")) place.reject(fmt::format("{} has no value; give one", name));
    ++next_;
    return following;
  }

  std::vector<Node> words_;
  std::size_t next_ = 0;
  std::size_t settings_ = 0;
  bool torchrun_ = false;
  LaunchLine line_;
};

}  // namespace

LaunchLine readLaunchLine(const Invocation& invocation) { return FlagReader(invocation).read(); }

std::vector<Node> separated(std::span<const Node> words) {
  constexpr std::string_view kNoBreakSpace = "\u00a0";
  std::vector<Node> result;
  for (const Node& word : words) {
    std::string text = word.text();
    for (std::size_t at = 0; (at = text.find(kNoBreakSpace, at)) != std::string::npos;) text.replace(at, 2, "  ");
    std::ranges::replace_if(
        text, [](char c) { return c == '\n' || c == '\t' || c == '\r'; }, ' ');
    // A branch leaves its alternatives side by side. Those within JSON hold no flags.
    const bool isJson = text.starts_with('{') || text.starts_with("--runtime-env-json=");
    const bool several = text.find(" --") != std::string::npos ||
                         (text.starts_with(' ') && isOverride(trimmed(text))) || (dependsOnBranch(text) && !isJson) ||
                         (withPlainDashes(text).starts_with("--") && text.find(' ') < text.find('='));
    for (const std::string& part : several ? splitList(text, ' ') : std::vector{word.text()}) {
      if (several && (part.empty() || part == "\\")) continue;
      result.emplace_back(Node::Kind::kString, withPlainDashes(part), word.place());
    }
  }
  return result;
}

bool hasFlagOf(FlagOwner owner, std::span<const Node> words) {
  return std::ranges::any_of(words, [&](const Node& word) {
    if (!word.text().starts_with("--")) return false;
    const auto match = knownFlags().find(flagIn(word));
    if (match != knownFlags().end()) return match->second.owner == owner;
    return owner == FlagOwner::kMegatron && misspeltFlag(flagIn(word));
  });
}

void requireSettled(const Node& word, std::string_view name) {
  if (const auto doubt = doubtOf(word.text())) {
    word.reject(
        fmt::format("{} depends on {}; only a run could settle that, so give a copy of the script that states it", name,
                    doubt->cause));
  }
}

bool isSettled(const Node& word, std::string_view name, Dialect dialect, const std::string& path,
               std::vector<std::string>& notes) {
  using enum LayoutField;
  const auto doubt = doubtOf(word.text());
  if (!doubt) return true;
  // For the others a default would stand in.
  const bool isOptional = std::ranges::any_of(
      std::array{kNodes, kGpusPerNode, kGbs, kMbs, kSamples, kSequenceLength, kHidden, kExperts, kLayers, kHeads},
      [&](LayoutField field) { return std::ranges::count(pathsOf(field, dialect), path) > 0; });
  if (!isOptional) requireSettled(word, name);
  notes.push_back(
      fmt::format("{}: {} is unknown, since it depends on {}", word.place().describe(), name, doubt->cause));
  return false;
}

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
  std::ranges::replace(flag, '_', '-');
  return flag;
}

}  // namespace crossdock::tools
