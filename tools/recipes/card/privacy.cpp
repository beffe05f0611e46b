#include "recipes/card/card.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <climits>

#include "common/determinism/rules.hpp"
#include "common/variables/variables.hpp"

namespace crossdock::tools {
namespace {

constexpr std::array<std::string_view, 9> kTuningPrefixes{
    "CUDA_", "CUBLAS_", "CUDNN_", "NVTE_", "PYTORCH_", "TORCH_", "NUM_OF_", "NVLINK_DOMAIN_SIZE", "USE_MNNVL"};
/// Words in the names of variables that say where something is.
constexpr std::array<std::string_view, 19> kPlaceWords{
    "ADDR",   "ADDRESS",  "HOST", "HOSTS", "HOSTID", "HOSTNAME", "NODE", "NODES", "NODELIST", "RENDEZVOUS",
    "SERVER", "ENDPOINT", "URL",  "IP",    "ID",     "FILE",     "DIR",  "PATH",  "USER"};

std::string shortHostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  const std::string_view whole = gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "";
  return std::string(whole.substr(0, whole.find('.')));
}

bool mentions(std::string_view text, std::string_view word) {
  const auto isAlnum = [&](std::size_t at) {
    return at < text.size() && std::isalnum(static_cast<unsigned char>(text[at])) != 0;
  };
  for (std::size_t at = text.find(word); !word.empty() && at != std::string_view::npos; at = text.find(word, at + 1)) {
    if (!isAlnum(at - 1) && !isAlnum(at + word.size())) return true;
  }
  return false;
}

bool isOfInterest(std::string_view name) {
  const auto rules = variableRules();
  return isTransportVariable(name) ||
         std::ranges::any_of(kTuningPrefixes, [&](auto prefix) { return name.starts_with(prefix); }) ||
         std::ranges::any_of(rules, [&](const VariableRule& rule) { return rule.name == name; });
}

/// "node7:29500", but not ":4096:8", "mlx5_0:1" or "max_split_size_mb:1024".
bool looksLikeHostAndPort(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  return colon != std::string_view::npos && colon > 0 && text.size() - colon > 2 &&
         text.find_first_not_of("0123456789", colon + 1) == std::string_view::npos &&
         text.substr(0, colon).find_first_of("_:,") == std::string_view::npos;
}

}  // namespace

bool mayIdentifySite(std::string_view text) {
  const bool dotted = std::ranges::count(text, '.') > 1;
  return text.find_first_of("/@") != std::string_view::npos || text.find("::") != std::string_view::npos || dotted ||
         looksLikeHostAndPort(text) || mentions(text, shortHostName());
}

Environment recordableVariables(const Environment& environment) {
  Environment kept;
  for (const auto& [name, value] : environment) {
    const auto namesPlace = [&name = name](std::string_view word) { return mentions(name, word); };
    if (isOfInterest(name) && !isSecret(name, value.text) && !mayIdentifySite(value.text) &&
        std::ranges::none_of(kPlaceWords, namesPlace)) {
      kept.emplace(name, value);
    }
  }
  return kept;
}

}  // namespace crossdock::tools
