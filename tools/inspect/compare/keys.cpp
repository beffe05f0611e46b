// The names under which logs keep their values.

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "common/text.hpp"
#include "common/variables/variables.hpp"
#include "inspect/compare/log.hpp"

namespace crossdock::tools {
namespace {

// Whole words only, since to leave out a result by mistake would hide a difference.
constexpr std::array kMeasures{"time",      "timestamp",  "timing", "timings",  "timer",   "timers",   "walltime",
                               "wall",      "runtime",    "date",   "datetime", "elapsed", "duration", "latency",
                               "speed",     "throughput", "tflop",  "tflops",   "gflops",  "mfu",      "tps",
                               "memory",    "mem",        "rss",    "vram",     "watts",   "joules",   "bandwidth",
                               "allocated", "reserved",   "eta"};
// As a key's last word.
constexpr std::array kUnits{"s",  "sec", "secs", "second", "seconds", "ms",  "us",
                            "ns", "ts",  "gb",   "gib",    "mb",      "mib", "gbps"};
// A key with one of these is a result, like "memory_loss" or "loss_mb", unless it is timed or in one of the groups.
constexpr std::array kResults{"loss",     "norm", "reward",  "accuracy",   "ppl",    "digest", "hash",
                              "checksum", "kl",   "entropy", "perplexity", "losses", "rewards"};
constexpr std::array kGroups{"time/", "timing/", "timing_s/", "timers/", "timing.", "timers.", "time."};
constexpr std::array kPhrases{"_per_sec", "_per_s_", "/s/", "/sec/", "energy_per_gpu", "power_per_gpu"};

std::string normalised(std::string_view key) {
  std::string result(trimmed(key));
  for (char& c : result)
    c = c == ' ' || c == '-' ? '_' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

/// "stepTime (ms)" has "step", "time" and "ms".
std::vector<std::string> wordsOf(std::string_view key) {
  std::vector<std::string> words;
  unsigned char previous = ' ';
  for (const unsigned char c : key) {
    if (std::isalnum(c) != 0) {
      if (std::isalnum(previous) == 0 ||
          (std::islower(previous) != 0 && std::isupper(c) != 0 && words.back().size() > 2)) {
        words.emplace_back();
      }
      words.back() += static_cast<char>(std::tolower(c));
    }
    previous = c;
  }
  return words;
}

}  // namespace

std::uint32_t KeyTable::numberOf(const std::string& key) {
  const auto [entry, fresh] = numbers_.try_emplace(normalised(key), static_cast<std::uint32_t>(names_.size()));
  if (fresh) names_.push_back(key);
  return entry->second;
}

bool isMeasurement(std::string_view key) {
  const std::string whole = normalised(key);
  const std::vector<std::string> words = wordsOf(key);
  if (words.empty()) return false;
  if (std::ranges::any_of(kGroups, [&](const char* group) { return whole.starts_with(group); })) return true;
  const auto result =
      std::find_if(words.rbegin(), words.rend(), [](const std::string& word) { return listHas(kResults, word); });
  if (result != words.rend()) {
    // As in "timer_loss" and "reward_compute_time", but not "time_weighted_loss".
    const auto end = std::next(result) == words.rend() ? words.rend() : std::next(result, 2);
    return std::any_of(words.rbegin(), end, [](const std::string& word) { return word == "time" || word == "timer"; });
  }
  return (listHas(kUnits, words.back()) && whole != "s") ||
         std::ranges::any_of(words, [](const std::string& word) { return listHas(kMeasures, word); }) ||
         std::ranges::any_of(kPhrases, [&](const char* phrase) { return whole.find(phrase) != std::string::npos; });
}

bool matchesKey(std::string_view pattern, std::string_view key) {
  const std::string wanted = normalised(pattern);
  const std::string name = normalised(key);
  return wanted == name || fnmatch(wanted.c_str(), name.c_str(), 0) == 0;
}

}  // namespace crossdock::tools
