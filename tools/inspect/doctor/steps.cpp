#include "inspect/doctor/steps.hpp"

#include <fmt/core.h>

#include <numeric>

#include "common/text.hpp"

namespace crossdock::tools::doctor {
namespace {

std::string lastWords(std::string_view output) {
  constexpr std::size_t kLongest = 400;
  std::string_view line = trimmed(output);
  line.remove_prefix(line.rfind('\n') + 1);
  // To shorten it might cut a secret, which would then not be recognised.
  return line.empty() || line.size() > kLongest ? "" : fmt::format(", after printing \"{}\"", line);
}

/// The child's answers, and after them what became of it. That means nothing if it answered every step.
std::vector<Answer> answersOf(const Invocation& invocation) try {
  const Finished child = runProcess(invocation);
  const std::string ending = child.ending + lastWords(child.output);
  const std::vector<Record> records = recordsIn(child.answers);
  if (records.empty()) return {{Fate::kNotRun, "a new process, before it loaded anything of ours, " + ending}};
  std::vector<Answer> answers;
  for (const Record& record : std::span(records).subspan(1)) {
    Answer& answer = answers.emplace_back(Answer{record.contains("error") ? Fate::kFailed : Fate::kDone, "", record});
    answer.cause = answer.first("error");
  }
  answers.push_back({child.stopped ? Fate::kHung : Fate::kDied, ending});
  return answers;
} catch (const Error& error) {
  return {{Fate::kNotRun, error.what()}};
}

}  // namespace

std::vector<std::string> Answer::all(std::string_view field) const {
  std::vector<std::string> values;
  for (auto [entry, end] = fields.equal_range(field); entry != end; ++entry) values.push_back(entry->second);
  return values;
}

std::string Answer::first(std::string_view field) const {
  return fields.contains(field) ? fields.lower_bound(field)->second : "";
}

std::vector<Answer> takeSteps(const std::vector<std::string>& steps, Environment environment, double seconds,
                              const std::vector<std::string>& command) {
  // The PSM libraries, which libfabric may link, would leave a file in the working directory at a crash.
  for (const char* name : {"IPATH_NO_BACKTRACE", "HFI_NO_BACKTRACE"}) environment[name].text = "1";
  std::vector<Answer> answers(steps.size());
  std::vector<std::size_t> left(steps.size());
  std::iota(left.begin(), left.end(), 0);
  while (true) {
    Invocation invocation{command, seconds, environment, kAnswerDescriptor, true};
    for (const std::size_t step : left) invocation.words.push_back(steps[step]);
    std::vector<Answer> got = answersOf(invocation);
    if (got[0].fate == Fate::kNotRun) got.assign(left.size(), Answer(got[0]));
    for (std::size_t i = 0; i < std::min(got.size(), left.size()); ++i) answers[left[i]] = got[i];
    if (got.size() >= left.size()) return answers;
    left.erase(left.begin() + std::ssize(got) - 1);
  }
}

}  // namespace crossdock::tools::doctor
