// The variables of this process and of its ancestors.

#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>

#include "common/input/environment.hpp"
#include "common/job/launchers.hpp"
#include "common/text.hpp"

namespace crossdock::tools::job {
namespace {

std::int64_t parentOf(std::int64_t pid) {
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  constexpr std::string_view kKey = "PPid:\t";
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(kKey)) return parseInteger(line.substr(kKey.size())).value_or(0);
  }
  return 0;
}

}  // namespace

Environment::Environment(const std::vector<std::string>& entries) {
  for (const std::string_view entry : entries) {
    const std::size_t equals = entry.find('=');
    const std::string_view value = equals == std::string_view::npos ? "" : trimmed(entry.substr(equals + 1));
    if (!value.empty()) values_.emplace(entry.substr(0, equals), value);
  }
}

Lineage readLineage() {
  constexpr std::size_t kMaxAncestors = 32;
  Lineage lineage{Environment(entriesOf(processEnvironment()))};
  ucred peer{};
  socklen_t size = sizeof peer;
  getsockopt(static_cast<int>(parseInteger(lineage.own.text("PMI_FD")).value_or(-1)), SOL_SOCKET, SO_PEERCRED, &peer,
             &size);
  lineage.pmiServer = peer.pid;

  for (std::int64_t pid = getppid(); pid > 0 && lineage.ancestors.size() < kMaxAncestors; pid = parentOf(pid)) {
    std::ifstream file(fmt::format("/proc/{}/environ", pid));
    if (!file) break;
    std::vector<std::string> entries;
    for (std::string entry; std::getline(file, entry, '\0');) entries.push_back(entry);
    lineage.ancestors.emplace_back(entries);
  }
  return lineage;
}

}  // namespace crossdock::tools::job
