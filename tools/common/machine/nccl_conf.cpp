#include "common/machine/nccl_conf.hpp"

#include <fmt/core.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "common/text.hpp"

namespace crossdock::tools {
namespace {

constexpr std::uintmax_t kLargestFile = 64 << 10;
constexpr std::size_t kMostFlaws = 5;

std::string_view flawOf(std::string_view line) {
  const std::size_t equals = line.find('=');
  if (line.starts_with("\xef\xbb\xbf")) return "it starts with a byte-order mark";
  if (equals == std::string_view::npos) return "it has no =";
  if (line.starts_with("export ")) return "it starts with export";
  return isVariableName(line.substr(0, equals)) ? "" : "there is more than a name before the =";
}

void readFile(const std::string& path, NcclConf& conf) {
  std::error_code failure;
  if (!std::filesystem::is_regular_file(path, failure)) return;
  conf.files.push_back(path);
  std::ifstream file(path, std::ios::binary);
  if (!file) return conf.flaws.push_back(path + " cannot be read");
  if (std::filesystem::file_size(path, failure) > kLargestFile) {
    return conf.flaws.push_back(fmt::format("{} is larger than {}, and was not read", path, formatBytes(kLargestFile)));
  }
  std::ostringstream text;
  text << file.rdbuf();
  parseNcclConf(text.str(), path, conf);
}

}  // namespace

void parseNcclConf(std::string_view text, const std::string& path, NcclConf& conf) {
  if (text.find('\0') != std::string_view::npos)
    return conf.flaws.push_back(path + " is UTF-16 or binary, which NCCL cannot read");
  if (text.find('\r') < text.size() && text.find('\n') == std::string_view::npos) {
    return conf.flaws.push_back(path + " has carriage returns for line ends, which NCCL does not take as such");
  }
  int number = 0;
  for (const std::string& line : splitList(text, '\n')) {
    const std::string place = fmt::format("{}, line {}", path, ++number);
    const std::string_view content =
        trimmed(line.starts_with("\xef\xbb\xbf") ? std::string_view(line).substr(3) : line);
    if (content.empty() || content.starts_with('#')) continue;
    if (const std::string_view flaw = flawOf(line); flaw.empty()) {
      conf.values.emplace(line.substr(0, line.find('=')), Given{line.substr(line.find('=') + 1), place});
    } else if (conf.flaws.size() < kMostFlaws) {
      conf.flaws.push_back(fmt::format("{} has no effect: {}", place, flaw));
    }
  }
}

NcclConf readNcclConf(const Environment& environment, const Machine& machine) {
  NcclConf conf;
  const Given* chosen = findVariable(environment, "NCCL_CONF_FILE");
  const Given* home = findVariable(environment, "HOME");
  if (chosen != nullptr && !chosen->text.empty()) {
    readFile(chosen->text, conf);
  } else if (home != nullptr) {
    readFile(home->text + "/.nccl.conf", conf);
  }
  readFile(machine.pathOf("/etc/nccl.conf"), conf);
  return conf;
}

}  // namespace crossdock::tools
