#include "measure/page/page.hpp"

#include <array>
#include <ctime>

#include "common/text.hpp"
#include "measure/page/sections.hpp"

namespace crossdock::tools {
namespace {

std::string timeOfDay() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M UTC", gmtime_r(&now, &parts));
  return text.data();
}

Html listOf(const std::vector<std::string>& lines, std::size_t most) {
  Html items;
  for (std::size_t i = 0; i < lines.size() && i < most; ++i) items += html("<li>{}</li>", lines[i]);
  if (lines.size() > most) items += html("<li>and {} more, which the JSON below lists</li>", lines.size() - most);
  return html("<ul>{}</ul>", items);
}

Html tabsOf(const std::vector<View>& views) {
  Html tabs;
  for (std::size_t i = 0; i < views.size(); ++i) {
    tabs += html(R"(<input type="radio" name="view" id="view{}"{}><label for="view{}">{}</label>)"
                 R"(<div class="view">{}</div>)",
                 i, i + 1 == views.size() ? " checked" : "", i, views[i].label, drawView(views[i]));
  }
  return html(R"(<div class="{}">{}</div>)", views.size() > 1 ? "tabs" : "tabs single", tabs);
}

Html recordOf(const Report& report, const Settings& settings) {
  Html rows;
  for (const Setting& setting : settings.values) {
    rows += html(R"(<tr><th>{}</th><td>{}</td><td class="quiet">{}</td></tr>)", setting.name, setting.value,
                 setting.origin);
  }
  return html(R"(<section id="settings"><h2>Settings</h2><table class="settings">{}</table>{})"
              "<details><summary>As text</summary><pre>{}</pre></details>"
              "<details><summary>As JSON</summary><pre>{}</pre></details></section>",
              rows, listOf(settings.notes, settings.notes.size()), report.text, report.json);
}

std::string documentOf(const Page& page, std::string_view verdict, const Html& body) {
  constexpr std::size_t kMostProblems = 16;
  Html job;
  for (const std::string& line : page.job) job += html("<p>{}</p>", line);
  Html problems;
  if (!page.problems.empty()) {
    problems = html(R"(<section id="problems">{}</section>)", listOf(page.problems, kMostProblems));
  }
  return html(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1"><meta name="format_version" content="1">
<title>{}: crossdock {}</title><style>{}</style></head>
<body class="{}"><header><strong id="verdict">{}</strong><div><h1>crossdock {}</h1>{}</div>
<p class="stamp">Crossdock {}<br>{}</p></header>
{}{}{}
</body></html>
)",
              verdict, page.command, styleSheet(), folded(verdict), verdict, page.command, job, CROSSDOCK_VERSION,
              timeOfDay(), problems, drawTiles(page.tiles), body)
      .markup();
}

}  // namespace

std::string toHtml(const Page& page, const Report& report, const Settings& settings) {
  return documentOf(page, verdictOf(report.exit), tabsOf(page.views) += recordOf(report, settings));
}

std::string toHtml(std::string_view command, const Error& error, const Report& report, const Settings& settings) {
  Page page{.command = std::string(command),
            .job = {"The run was stopped, so there is no traffic, time or comparison to show."},
            .problems = {error.what()}};
  if (!error.ranks().empty()) page.tiles.push_back({"At fault", formatRanks(error.ranks()), "", true});
  page.tiles.push_back({"Exit code", std::to_string(static_cast<int>(report.exit))});
  return toHtml(page, report, settings);
}

std::string unfinishedHtml(std::string_view command) {
  return documentOf({.command = std::string(command), .job = {"The run is still going, or it was killed."}},
                    "UNFINISHED", {});
}

}  // namespace crossdock::tools
