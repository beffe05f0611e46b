#include "measure/launch/outcome.hpp"

#include <fmt/core.h>

#include <sstream>

namespace crossdock::tools {

// Both kinds are a line of numbers and then texts, each ended by a zero byte: three for a report, two for an error.

std::string encodeOutcome(const Outcome& outcome) {
  if (const auto* report = std::get_if<Report>(&outcome)) {
    return fmt::format("R {} 0\n", static_cast<int>(report->exit)) + report->text + '\0' + report->json + '\0' +
           report->html + '\0';
  }
  const auto& error = std::get<Error>(outcome);
  std::string ranks;
  for (const int rank : error.ranks()) ranks += fmt::format("{} ", rank);
  return fmt::format("E {} {}\n", static_cast<int>(error.code()), error.reporter()) + error.what() + '\0' + ranks +
         '\0';
}

std::optional<Outcome> decodeOutcome(std::string_view bytes) {
  std::istringstream in{std::string(bytes)};
  char kind = 0;
  int code = 0;
  int reporter = 0;
  std::string first;
  std::string second;
  getline(getline((in >> kind >> code >> reporter).ignore(), first, '\0'), second, '\0');
  std::string page;
  if (kind == 'R') getline(in, page, '\0');
  if (!in.good()) return std::nullopt;
  if (kind == 'R') return Report{static_cast<ExitCode>(code), first, second, page};

  std::vector<int> ranks;
  std::istringstream list(second);
  for (int rank = 0; list >> rank;) ranks.push_back(rank);
  return Error(static_cast<ErrorCode>(code), first, ranks, reporter);
}

}  // namespace crossdock::tools
