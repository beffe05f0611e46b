// An examination as text and as JSON.

#include <unistd.h>

#include "common/document/document.hpp"
#include "inspect/doctor/examination.hpp"

namespace crossdock::tools::doctor {
namespace {

/// From the mildest to the worst.
constexpr std::array<std::string_view, 6> kStatuses{"skipped", "ok", "note", "warning", "unverified", "error"};
constexpr std::array<std::string_view, 6> kColours{"2", "32", "36", "33", "35", "1;31"};
constexpr std::size_t kOk = 1, kNote = 2, kUnverified = 4, kError = 5;
constexpr std::size_t kStatusWidth = 12, kNameWidth = 19;

std::size_t statusOf(const Finding& finding) {
  if (finding.severity == Severity::kError) return kError;
  return finding.unverified ? kUnverified : kNote + static_cast<std::size_t>(finding.severity);
}

std::size_t statusOf(const Result& result) {
  std::size_t status = result.skipped ? 0 : kOk;
  for (const Finding& finding : result.findings) status = std::max(status, statusOf(finding));
  return status;
}

struct Entry {
  std::string_view check;
  const Finding* finding;
};

/// The worst first.
std::vector<Entry> findingsOf(const Examination& examination) {
  std::vector<Entry> entries;
  for (const Result& result : examination.results) {
    for (const Finding& finding : result.findings) entries.push_back({result.name, &finding});
  }
  std::ranges::stable_sort(entries,
                           [](const Entry& a, const Entry& b) { return statusOf(*a.finding) > statusOf(*b.finding); });
  return entries;
}

std::string tally(const std::vector<Entry>& entries) {
  std::vector<std::string> parts;
  for (std::size_t status = kError; status >= kNote; --status) {
    const auto count =
        std::ranges::count_if(entries, [&](const Entry& entry) { return statusOf(*entry.finding) == status; });
    if (count != 0)
      parts.push_back(status == kUnverified ? fmt::format("{} unverified", count) : counted(count, kStatuses[status]));
  }
  return parts.empty() ? "no findings" : joined(parts, ", ");
}

std::string textOf(const Examination& examination, ExitCode exit, bool colour) {
  const auto painted = [&](std::size_t status, std::string_view word) {
    return colour ? fmt::format("\x1b[{}m{}\x1b[0m", kColours[status], word) : std::string(word);
  };
  std::string text;
  for (const Result& result : examination.results) {
    const std::size_t status = statusOf(result);
    const std::string facts = joined(result.facts, '\n' + std::string(kStatusWidth + kNameWidth, ' '));
    text += fmt::format("{}{:{}}{}\n", painted(status, kStatuses[status]), "", kStatusWidth - kStatuses[status].size(),
                        trimmed(fmt::format("{:{}}{}", result.name, kNameWidth, facts)));
  }
  const std::vector<Entry> entries = findingsOf(examination);
  for (const auto& [check, finding] : entries) {
    const bool everywhere = std::ssize(finding->ranks) == examination.ranks;
    const std::string where = finding->ranks.empty() ? ""
                              : everywhere           ? ", all ranks"
                                                     : ", " + formatRanks(finding->ranks);
    text += fmt::format("\n{} ({}{})\n  {}\n  Remedy: {}\n", painted(statusOf(*finding), kStatuses[statusOf(*finding)]),
                        check, where, finding->message, finding->remedy);
  }
  const std::size_t status = exit == ExitCode::kPass ? kOk : exit == ExitCode::kFail ? kError : kUnverified;
  return text + fmt::format("\n{}: {}\n", painted(status, verdictOf(exit)), tally(entries));
}

std::string jsonOf(const Examination& examination, ExitCode exit) {
  Node findings = Node::list(), checks = Node::list();
  for (const auto& [check, finding] : findingsOf(examination)) {
    findings.add(Node::map({{"check", check},
                            {"severity", nameOf(finding->severity)},
                            {"unverified", finding->unverified},
                            {"message", finding->message},
                            {"remedy", finding->remedy},
                            {"ranks", finding->ranks}}));
  }
  for (const Result& result : examination.results) {
    checks.add(Node::map({{"name", result.name}, {"status", kStatuses[statusOf(result)]}, {"details", result.facts}}));
  }
  Node report = reportHead("doctor", exit);
  report.set("profile", Node::unlessEmpty(examination.profile));
  report.set("ranks", examination.ranks);
  report.set("findings", std::move(findings));
  report.set("checks", std::move(checks));
  report.set("libraries", examination.libraries);
  return writeJson(report);
}

}  // namespace

bool outputTakesColour() {
  const auto terminal = fromVariable("TERM");
  // mpirun gives its ranks a terminal wherever its own output goes.
  return isatty(STDOUT_FILENO) != 0 && !fromVariable("OMPI_COMM_WORLD_SIZE") && !fromVariable("NO_COLOR") && terminal &&
         terminal->text != "dumb";
}

Report reportOf(const Examination& examination, ExitCode exit, bool colour) {
  return {exit, textOf(examination, exit, colour), jsonOf(examination, exit)};
}

}  // namespace crossdock::tools::doctor
