#include "inspect/doctor/report.hpp"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "common/document/document.hpp"
#include "common/input/environment.hpp"
#include "common/report.hpp"
#include "common/text.hpp"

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
  std::stable_sort(entries.begin(), entries.end(),
                   [](const Entry& a, const Entry& b) { return statusOf(*a.finding) > statusOf(*b.finding); });
  return entries;
}

class Page {
 public:
  explicit Page(const Style& style) : style_(style) {}

  /// A status and a name, and beside them `text`.
  void row(std::size_t status, std::string_view name, std::string_view text) {
    text_ +=
        fmt::format("{}{:{}}{}", painted(status, kStatuses[status]), "", kStatusWidth - kStatuses[status].size(), name);
    if (!text.empty()) text_.append(kNameWidth - std::min(name.size(), kNameWidth - 1), ' ');
    flow(text, kStatusWidth + kNameWidth, 2);
  }

  void paragraph(std::string_view text, std::size_t indent, std::size_t hanging) {
    text_.append(indent, ' ');
    flow(text, indent, hanging);
  }

  void line(std::string_view text = "") { text_.append(text) += '\n'; }

  [[nodiscard]] std::string painted(std::size_t status, std::string_view text) const {
    return style_.colour ? fmt::format("\x1b[{}m{}\x1b[0m", kColours[status], text) : std::string(text);
  }

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  /// Breaks only between words, so that a path can be copied. A file or a pipe gets whole lines, for grep.
  void flow(std::string_view text, std::size_t start, std::size_t hanging) {
    std::size_t column = start;
    bool first = true;
    for (const std::string& word : splitList(text, ' ')) {
      if (!first && style_.columns != 0 && column + 1 + word.size() > style_.columns) {
        column = start + hanging;
        text_.append(1, '\n').append(column, ' ');
      } else if (!first) {
        text_ += ' ';
        ++column;
      }
      text_ += word;
      column += word.size();
      first = false;
    }
    text_ += '\n';
  }

  Style style_;
  std::string text_;
};

std::string tally(const std::vector<Entry>& entries) {
  std::vector<std::string> parts;
  for (std::size_t status = kError; status >= kNote; --status) {
    const auto count = std::count_if(entries.begin(), entries.end(),
                                     [&](const Entry& entry) { return statusOf(*entry.finding) == status; });
    if (count != 0)
      parts.push_back(status == kUnverified ? fmt::format("{} unverified", count) : counted(count, kStatuses[status]));
  }
  return parts.empty() ? "no findings" : joined(parts, ", ");
}

std::string textOf(const Examination& examination, ExitCode exit, const Style& style) {
  Page page(style);
  for (const Result& result : examination.results) {
    page.row(statusOf(result), result.name, result.facts.empty() ? "" : result.facts.front());
    for (std::size_t i = 1; i < result.facts.size(); ++i) page.paragraph(result.facts[i], kStatusWidth + kNameWidth, 2);
  }
  const std::vector<Entry> entries = findingsOf(examination);
  for (const auto& [check, finding] : entries) {
    const bool everywhere = std::ssize(finding->ranks) == examination.ranks;
    const std::string where = finding->ranks.empty() ? ""
                              : everywhere           ? ", all ranks"
                                                     : ", " + formatRanks(finding->ranks);
    page.line();
    page.line(fmt::format("{} ({}{})", page.painted(statusOf(*finding), kStatuses[statusOf(*finding)]), check, where));
    page.paragraph(finding->message, 2, 0);
    page.paragraph("Remedy: " + finding->remedy, 2, 0);
  }
  const std::size_t status = exit == ExitCode::kPass ? kOk : exit == ExitCode::kFail ? kError : kUnverified;
  page.line();
  page.line(fmt::format("{}: {}", page.painted(status, verdictOf(exit)), tally(entries)));
  return page.text();
}

Node orNull(const std::string& text) { return text.empty() ? Node() : Node(text); }

std::string jsonOf(const Examination& examination, ExitCode exit) {
  Node findings = Node::list(), checks = Node::list(), libraries = Node::list();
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
  for (const LibrarySummary& library : examination.libraries) {
    libraries.add(Node::map({{"role", library.role},
                             {"name", library.name},
                             {"loaded", library.loaded},
                             {"version", orNull(library.version)},
                             {"path", orNull(library.path)},
                             {"via", orNull(library.via)},
                             {"shadowed", library.shadowed}}));
  }
  Node report = reportHead("doctor", exit);
  report.set("profile", orNull(examination.profile));
  report.set("ranks", examination.ranks);
  report.set("findings", std::move(findings));
  report.set("checks", std::move(checks));
  report.set("libraries", std::move(libraries));
  return writeJson(report);
}

}  // namespace

Style styleOfOutput() {
  constexpr std::size_t kNarrowest = 60, kWidest = 120;
  winsize size{};
  // mpirun gives its ranks a terminal wherever its own output goes.
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || fromVariable("OMPI_COMM_WORLD_SIZE")) return {};
  const auto terminal = fromVariable("TERM");
  return {.colour = !fromVariable("NO_COLOR") && terminal && terminal->text != "dumb",
          .columns = size.ws_col == 0 ? kWidest : std::clamp<std::size_t>(size.ws_col, kNarrowest, kWidest)};
}

Report reportOf(const Examination& examination, ExitCode exit, const Style& style) {
  return {exit, textOf(examination, exit, style), jsonOf(examination, exit)};
}

}  // namespace crossdock::tools::doctor
