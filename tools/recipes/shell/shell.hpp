#pragma once

// The inside of readScript().

#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <span>

#include "recipes/shell/doubt.hpp"
#include "recipes/shell/script.hpp"
#include "recipes/shell/syntax.hpp"

namespace crossdock::tools {

class Shell {
 public:
  using Maybe = std::optional<bool>;
  using Words = std::vector<std::string>;

  Shell(const Place& start, bool isFile);
  Script read(std::string_view text);

 private:
  using Action = std::function<void()>;

  struct Variable {
    Words items{};  ///< One for a string, and none if it is unset.
    Place place{};
    bool isExported = false;
    bool isInteger = false;
    bool isLocal = false;
    bool isReadOnly = false;
    bool hasKeys = false;
    std::string refersTo{};  ///< The variable that it stands for, after `declare -n`.
  };
  /// What some variables were before a function or a command got its own.
  using Saved = std::map<std::string, std::optional<Variable>>;

  struct Function {
    const ShellCommand* body;  ///< Null if the ways to here define different ones.
    bool mayBeAbsent = false;
  };

  /// All that the ways of reaching a point of the script have in common.
  struct State {
    /// Also "@" and "0", and ">" for what is printed inside `$(...)`.
    std::map<std::string, Variable, std::less<>> variables{};
    std::map<std::string, Function, std::less<>> functions{};
    Maybe succeeded = true;
    bool exportsAll = false;
    bool isReached = true;
    std::optional<Place> failure{};  ///< Why it is not reached, if that is an error.
  };

  enum class Expansion : std::uint8_t { kFields, kString, kPattern };
  enum class Quoting : std::uint8_t { kNone, kOperand, kDouble, kDocument };
  struct Fields;

  // The flow of control, in script.cpp.
  void run(const ShellCommand& command);
  void runKind(const ShellCommand& command);
  void runText(std::string_view text, const Place& start);
  void runChain(const ShellCommand& chain);
  void runIf(std::span<const ShellCommand> parts);
  void runCase(const std::string& subject, const Place& place, std::span<const ShellCommand> arms);
  void runFor(const ShellCommand& command);
  void loop(const Place& place, const std::function<Maybe()>& goesOn, const Action& pass);
  /// `presumptions` is their count from before the condition.
  void branch(Maybe holds, int presumptions, const Place& place, const Action& yes, const Action& no);
  void join(State other);
  State snapshot();
  /// Goes on after the catching() of the same slot.
  void leave(std::optional<State>& slot);
  void catching(std::optional<State>& slot, const Action& body);
  void subshell(const Action& body);

  // Simple commands, in commands.cpp.
  void runSimple(const ShellCommand& command);
  /// `input` is its here-document, or null.
  void invoke(std::span<const Node> words, const Node& input);
  bool runFlowBuiltin(const std::string& name, const Words& arguments);
  bool runVariableBuiltin(const std::string& name, const Words& arguments, const Node& input);
  bool runPrinter(const std::string& name, const Words& arguments);
  void declare(const std::string& builtin, std::vector<Node> words);
  /// Returns the name. `saved` gets what the variable was.
  std::string assign(const Node& word, Saved* saved);
  /// The variable that a name stands for.
  [[nodiscard]] std::string resolved(const std::string& name) const;
  void store(const std::string& reference, Words items);
  void storeUnknown(const std::string& target);
  void save(Saved& saved, const std::string& name);
  void restore(const Saved& saved);
  void print(const std::string& text);

  // Programs and other scripts, in programs.cpp.
  void start(std::span<const Node> words, const Node& input);
  void runChild(std::span<const Node> starter, const Words& arguments, const Action& body);
  void storeSlurmNodes(const std::string& count);
  void source(const Words& arguments);
  void runFile(const std::string& path);
  std::optional<std::string> locate(std::string path);
  [[nodiscard]] bool isBesideScript(std::string_view path) const;
  void noteUnread(std::string_view what);
  void note(std::string_view text);

  // Words, in expansion.cpp.
  Words expand(const Node& word, Expansion how, Quoting quoting = Quoting::kNone);
  std::string expandString(std::string_view text, Expansion how = Expansion::kString);
  void expandInto(Fields& fields, std::string_view text, Quoting quoting);
  void expandParameter(Fields& fields, std::string_view inside, std::string_view whole, Quoting quoting);
  Words valueOf(const std::string& name, std::string_view subscript, std::string_view whole);
  Words edited(Words items, bool isList, std::string_view edit, std::string_view whole);
  std::string outputOf(std::string_view text, std::string_view whole);
  /// A mark for what cannot be worked out from `basis`.
  [[nodiscard]] std::string unknown(std::string_view text, std::string_view basis = "") const;
  [[nodiscard]] std::string lineOf(const Place& place) const;
  void charge(std::size_t steps, std::size_t bytes = 0);

  // Conditions and numbers, in arithmetic.cpp and conditions.cpp.
  /// A number, or a mark.
  std::string calculate(const std::string& text);
  Maybe test(std::span<const std::string> words, bool hasPatterns);
  Maybe isEmpty(const std::string& text);
  Maybe matches(const std::string& text, const std::string& pattern);

  Place start_;
  Place here_;
  std::filesystem::path folder_;  ///< The script's, if it is a file.
  Script script_;
  State state_;
  std::optional<State> broken_, continued_, returned_, exited_;
  std::deque<ShellCommand> parsed_;  ///< Functions point into these.
  Saved* locals_ = nullptr;
  std::vector<Node> starter_;  ///< The words that started this script, such as `srun --nodes 2 bash`.
  std::string branchMark_;     ///< Of the last branch that went both ways.
  std::string substitution_;   ///< The `$(...)` that is being followed.
  int presumptions_ = 0;       ///< How often a test has found something empty that the script's caller may give.
  int files_ = 0;
  int depth_ = 0;
  std::size_t steps_ = 0;
  std::size_t bytes_ = 0;
};

[[nodiscard]] inline Shell::Maybe negation(Shell::Maybe value) { return value ? Shell::Maybe(!*value) : std::nullopt; }

[[nodiscard]] inline Shell::Maybe either(Shell::Maybe a, Shell::Maybe b) {
  if (a == true || b == true) return true;
  return a && b ? Shell::Maybe(false) : std::nullopt;
}

}  // namespace crossdock::tools
