#include "inspect/compare/compare.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

namespace crossdock::tools {
namespace {

/// What a key's values say about the digits with which it was printed.
struct Precision {
  const std::string* firstShort = nullptr;
  bool varies = false;
  bool full = false;

  void see(const std::string& text) {
    const Notation notation = notationOf(text);
    full |= notation == Notation::kFullReal;
    if (notation != Notation::kShortReal) return;
    if (firstShort == nullptr) firstShort = &text;
    varies |= *firstShort != text;
  }
};

class Comparer {
 public:
  Comparer(const KeyTable& keys, const KeyChoice& choice) : names_(keys.names()) {
    for (const std::string& name : names_) {
      const auto matches = [&](const std::string& pattern) { return matchesKey(pattern, name); };
      ignored_.push_back(std::ranges::none_of(choice.keep, matches) &&
                         (isMeasurement(name) || std::ranges::any_of(choice.ignore, matches)));
      if (ignored_.back()) result_.ignoredKeys.push_back(name);
    }
    for (auto& ofLog : precision_) ofLog.resize(names_.size());
  }

  void compareStep(const Step& step, const std::vector<LoggedValue>& ofA, const std::vector<LoggedValue>& ofB) {
    ++result_.steps;
    const std::vector<const LoggedValue*> a = byKey(ofA);
    const std::vector<const LoggedValue*> b = byKey(ofB);
    for (std::size_t i = 0, j = 0; i < a.size() || j < b.size();) {
      if (j == b.size() || (i < a.size() && a[i]->key < b[j]->key)) {
        missValue(step, *a[i++], true);
      } else if (i == a.size() || b[j]->key < a[i]->key) {
        missValue(step, *b[j++], false);
      } else {
        compareValue(step, *a[i++], *b[j++]);
      }
    }
  }

  void missStep(const Step& step, const std::vector<LoggedValue>& values, bool inA) {
    ++result_.missingSteps;
    noteMissing(step, "", {0, values.empty() ? 0 : values.front().line, ""}, inA);
  }

  Comparison finish(const Log& a, const Log& b) && {
    std::set<std::size_t> roundedKeys;
    for (std::size_t side = 0; side < 2; ++side) {
      const std::vector<Precision>& ofLog = precision_[side];
      const bool fixedWidth = (side == 0 ? a : b).format() == LogFormat::kMegatron;
      const bool anyFull = std::ranges::any_of(ofLog, [](const Precision& key) { return key.full; });
      for (std::size_t key = 0; key < names_.size(); ++key) {
        // A constant such as a learning rate of 0.001 is short even in a log that rounds nothing.
        const Precision& seen = ofLog[key];
        const bool rounded = fixedWidth ? seen.firstShort != nullptr || seen.full
                                        : seen.firstShort != nullptr && !seen.full && (seen.varies || !anyFull);
        if (rounded) roundedKeys.insert(key);
      }
    }
    for (const std::size_t key : roundedKeys) result_.roundedKeys.push_back(names_[key]);
    return std::move(result_);
  }

 private:
  [[nodiscard]] std::vector<const LoggedValue*> byKey(const std::vector<LoggedValue>& values) const {
    std::vector<const LoggedValue*> kept;
    for (const LoggedValue& value : values) {
      if (!ignored_[value.key]) kept.push_back(&value);
    }
    // Addresses ascend in the order of the file.
    std::ranges::sort(
        kept, [](const LoggedValue* x, const LoggedValue* y) { return std::pair(x->key, x) < std::pair(y->key, y); });
    return kept;
  }

  void compareValue(const Step& step, const LoggedValue& a, const LoggedValue& b) {
    precision_[0][a.key].see(a.text);
    precision_[1][b.key].see(b.text);
    if (sameValue(a.text, b.text)) {
      ++result_.matching;
      result_.notFinite += int{notationOf(a.text) == Notation::kNotFinite};
    } else if (++result_.differing == 1) {
      result_.firstDifference = {step, names_[a.key], a, b};
    }
  }

  void missValue(const Step& step, const LoggedValue& value, bool inA) {
    ++result_.missingValues;
    noteMissing(step, names_[value.key], value, inA);
  }

  void noteMissing(const Step& step, const std::string& key, const LoggedValue& present, bool inA) {
    if (result_.firstMissing) return;
    Difference difference{step, key, {}, {}};
    (inA ? difference.a : difference.b) = present;
    result_.firstMissing = std::move(difference);
  }

  const std::vector<std::string>& names_;
  std::vector<bool> ignored_;
  std::array<std::vector<Precision>, 2> precision_;
  Comparison result_;
};

}  // namespace

ExitCode Comparison::verdict() const {
  if (differing + missingSteps + missingValues > 0) return ExitCode::kFail;
  return matching > 0 ? ExitCode::kPass : ExitCode::kInconclusive;
}

Comparison compareLogs(const Log& a, const Log& b, const KeyTable& keys, const KeyChoice& choice) {
  Comparer comparer(keys, choice);
  const auto endOfA = a.steps().end();
  const auto endOfB = b.steps().end();
  for (auto i = a.steps().begin(), j = b.steps().begin(); i != endOfA || j != endOfB;) {
    const bool inA = j == endOfB || (i != endOfA && i->first <= j->first);
    const bool inB = i == endOfA || (j != endOfB && j->first <= i->first);
    if (inA && inB) {
      comparer.compareStep(i->first, i->second, j->second);
    } else {
      comparer.missStep((inA ? i : j)->first, (inA ? i : j)->second, inA);
    }
    if (inA) ++i;
    if (inB) ++j;
  }
  return std::move(comparer).finish(a, b);
}

}  // namespace crossdock::tools
