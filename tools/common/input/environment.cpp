#include "common/input/environment.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <set>

#include "common/text.hpp"
#include "crossdock/environment.hpp"

namespace crossdock::tools {
namespace {

// Endings of the words between underscores, so that PGPASSWORD is a secret and EP_TOKENS and TOKENIZERS_DIR are not.
constexpr std::array kSecretEndings{"token",  "secret",     "secrets",     "password", "passwd",  "passphrase",
                                    "apikey", "credential", "credentials", "cookie",   "webhook", "authorization"};
// These end harmless words too: NCCL_IB_PKEY, BYPASS.
constexpr std::array kSecretWords{"key", "keys", "pass", "pat", "auth", "jwt", "dsn", "psk", "authkey", "accesskey"};

constexpr std::array kPathLists{"PATH",  "LD_LIBRARY_PATH", "LD_PRELOAD",        "LIBRARY_PATH",    "PYTHONPATH",
                                "CPATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "FI_PROVIDER_PATH"};

bool hasUrlCredentials(std::string_view value) {
  for (auto at = value.find("://"); at != std::string_view::npos; at = value.find("://", at + 1)) {
    const std::size_t end = value.find_first_of("@/ ", at + 3);
    if (end != std::string_view::npos && value[end] == '@') return true;
  }
  return false;
}

}  // namespace

Environment processEnvironment() {
  Environment environment;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals == std::string_view::npos) continue;
    environment.emplace(text.substr(0, equals), Given{std::string(text.substr(equals + 1)), std::string(kUserOrigin)});
  }
  return environment;
}

std::vector<std::string> entriesOf(const Environment& environment) {
  std::vector<std::string> entries;
  entries.reserve(environment.size());
  for (const auto& [name, value] : environment) entries.push_back(name + "=" + value.text);
  return entries;
}

std::vector<char*> pointersTo(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::transform(words.begin(), words.end(), pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

const Given* findVariable(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  return found == environment.end() ? nullptr : &found->second;
}

bool isVariableName(std::string_view name) {
  return !name.empty() && std::isdigit(static_cast<unsigned char>(name.front())) == 0 &&
         std::all_of(name.begin(), name.end(), [](unsigned char c) { return c == '_' || std::isalnum(c) != 0; });
}

bool isSecret(std::string_view name, std::string_view value) {
  for (const VariableInfo& own : variables()) {
    if (own.name == name) return own.secret;
  }
  if (name.starts_with("CROSSDOCK_TOK")) return true;  // Misspelt, it is no less secret.
  // These say where a secret is kept, or are settings such as NCCL_PAT_ENABLE.
  for (const char* ending : {"_PATH", "_FILE", "_DIR", "_SOCK", "_SIZE", "_ENABLE", "_DISABLE"}) {
    if (name.ends_with(ending)) return hasUrlCredentials(value);
  }
  for (const std::string& part : splitList(name, '_')) {
    const std::string word = folded(part);
    if (std::find(kSecretWords.begin(), kSecretWords.end(), word) != kSecretWords.end()) return true;
    for (const char* ending : kSecretEndings) {
      if (word.ends_with(ending)) return true;
    }
  }
  return hasUrlCredentials(value);
}

std::string printable(std::string_view name, std::string_view value) {
  return std::string(isSecret(name, value) ? kRedacted : value);
}

bool isPathList(std::string_view name) {
  return std::find(kPathLists.begin(), kPathLists.end(), name) != kPathLists.end();
}

std::string shellQuoted(std::string_view text) {
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

std::vector<std::string> splitList(std::string_view text, char separator) {
  std::vector<std::string> elements;
  for (std::size_t start = 0; !text.empty() && start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    elements.emplace_back(text.substr(start, end - start));
    start = end + 1;
  }
  return elements;
}

std::string joinPathLists(std::string_view front, std::string_view back) {
  std::vector<std::string> kept;
  std::set<std::string> seen{""};
  for (const std::string_view list : {front, back}) {
    for (const std::string& element : splitList(list, ':')) {
      if (seen.insert(element).second) kept.push_back(element);
    }
  }
  return joined(kept, ":");
}

}  // namespace crossdock::tools
