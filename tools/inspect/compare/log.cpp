#include "inspect/compare/log.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/text.hpp"

namespace crossdock::tools {
namespace {

/// The field with the earliest of `names`, which are folded, or the end.
std::vector<Field>::iterator findField(std::vector<Field>& record, const std::vector<std::string>& names) {
  auto best = record.end();
  auto bestName = names.end();
  for (auto field = record.begin(); field != record.end(); ++field) {
    const auto name = std::find(names.begin(), bestName, folded(field->key));
    if (name == bestName) continue;
    best = field;
    bestName = name;
  }
  return best;
}

/// Turns {"tag": "loss", "value": 2.5}, as TensorBoard and MLflow export it, into {"loss": 2.5}.
void widen(std::vector<Field>& record) {
  static const std::vector<std::string> kNames{"tag", "key", "metric"};
  static const std::vector<std::string> kValues{"value"};
  const auto value = findField(record, kValues);
  const auto name = value == record.end() ? value : findField(record, kNames);
  if (name == record.end()) return;
  value->key = name->text;
  record.erase(name);
}

}  // namespace

std::string Step::describe() const {
  return fmt::format("{} {}{}{}", counted ? "record" : "step", number, counted ? " without a step" : "",
                     rank < 0 ? "" : fmt::format(", rank {}", rank));
}

Log::Log(std::string path, LogFormat format, KeyTable& keys, const std::optional<std::string>& stepKey)
    : path_(std::move(path)),
      format_(format),
      keys_(&keys),
      stepKeys_{"step",      "globalstep",      "iteration",         "iter",
                "trainstep", "trainglobalstep", "trainerglobalstep", "epoch"} {
  if (stepKey) stepKeys_.insert(stepKeys_.begin(), folded(*stepKey));
}

bool Log::isStepKey(std::string_view key) const {
  return std::find(stepKeys_.begin(), stepKeys_.end(), folded(key)) != stepKeys_.end();
}

void Log::reject(int line, std::string_view problem) const {
  rejectInput(fmt::format("{}, line {}: {}", path_, line, problem));
}

Step Log::takeStep(std::vector<Field>& record, int line) {
  static const std::vector<std::string> kRanks{"rank", "globalrank"};
  constexpr double kLargestStep = 1e15;
  Step step;
  if (const auto field = findField(record, kRanks); field != record.end()) {
    step.rank = std::max<std::int64_t>(parseInteger(field->text).value_or(-1), -1);
    if (step.rank >= 0) record.erase(field);
  }
  const auto field = findField(record, stepKeys_);
  if (field == record.end()) return {true, static_cast<double>(++countedByRank_[step.rank]), step.rank};
  const std::optional<double> number = parseReal(field->text);
  if (!number || std::abs(*number) > kLargestStep) {
    reject(line, fmt::format("{} is {}; give a number up to 10^15 in plain digits, or name the step's key with --step",
                             inQuotes(field->key), inQuotes(field->text)));
  }
  step.number = *number;
  sawFirstStepKey_ = sawFirstStepKey_ || folded(field->key) == stepKeys_.front();
  record.erase(field);
  return step;
}

void Log::add(std::vector<Field> record, int line) {
  if (record.empty()) return;
  values_ += record.size();
  if (values_ > kMaxValues) reject(line, fmt::format("there are more than {} values; split the logs", kMaxValues));
  widen(record);
  std::vector<LoggedValue>& values = steps_[takeStep(record, line)];
  for (Field& field : record) {
    if (field.key.size() > KeyTable::kMaxKeyBytes) {
      reject(line, fmt::format("a key is longer than {} bytes", KeyTable::kMaxKeyBytes));
    }
    values.push_back({keys_->numberOf(field.key), line, std::move(field.text)});
    if (keys_->names().size() > KeyTable::kMaxKeys) {
      reject(line, fmt::format("there are more than {} different keys; log fewer", KeyTable::kMaxKeys));
    }
  }
}

}  // namespace crossdock::tools
