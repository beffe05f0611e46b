#include "common/job/lineage.hpp"

#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <charconv>
#include <fstream>

#include "crossdock/error.hpp"

namespace crossdock::tools::job {
namespace {

constexpr std::size_t kMaxAncestors = 32;

int parentOf(int pid) {
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  constexpr std::string_view kKey = "PPid:\t";
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(kKey)) return parseInt(std::string_view(line).substr(kKey.size())).value_or(0);
  }
  return 0;
}

int peerOf(std::optional<int> socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return socket && getsockopt(*socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid : 0;
}

}  // namespace

std::optional<int> parseInt(std::string_view text) {
  int number = 0;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (failure != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

Environment::Environment(const std::vector<std::string>& entries) {
  constexpr std::string_view kBlanks = " \t\r\n";
  for (const std::string& entry : entries) {
    const std::size_t equals = entry.find('=');
    if (equals == std::string::npos) continue;
    const std::size_t first = entry.find_first_not_of(kBlanks, equals + 1);
    if (first == std::string::npos) continue;
    values_.emplace(entry.substr(0, equals), entry.substr(first, entry.find_last_not_of(kBlanks) - first + 1));
  }
}

std::string_view Environment::text(std::string_view name) const {
  const auto found = values_.find(name);
  return found == values_.end() ? std::string_view() : found->second;
}

std::optional<int> Environment::number(std::string_view name, int least, int most) const {
  if (!has(name)) return std::nullopt;
  const auto value = parseInt(text(name));
  if (!value || *value < least || *value > most) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("{} is \"{}\"; set it to a whole number from {} to {}, or unset it", name, text(name),
                            least, most));
  }
  return value;
}

std::string Environment::quote(std::string_view name) const { return fmt::format("{}={}", name, text(name)); }

Lineage readLineage() {
  std::vector<std::string> entries;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) entries.emplace_back(*entry);
  Lineage lineage{Environment(entries)};
  lineage.pmiServer = peerOf(parseInt(lineage.own.text("PMI_FD")));

  for (int pid = getppid(); pid > 0 && lineage.ancestors.size() < kMaxAncestors; pid = parentOf(pid)) {
    std::ifstream file(fmt::format("/proc/{}/environ", pid));
    if (!file) break;
    entries.clear();
    for (std::string entry; std::getline(file, entry, '\0');) entries.push_back(entry);
    lineage.ancestors.emplace_back(entries);
  }
  return lineage;
}

}  // namespace crossdock::tools::job
