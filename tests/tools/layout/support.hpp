#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "crossdock/error.hpp"
#include "program.hpp"

namespace crossdock::tools {

using Cases = std::vector<std::pair<std::string, std::string>>;

/// The values of JSON keys, or of pointers below them, joined by spaces.
inline std::string valuesOf(const Ended& ended, const std::vector<std::string>& keys) {
  std::string values;
  for (const std::string& key : keys) values.append(values.empty() ? "" : " ").append(ended.at("/" + key));
  return values;
}

inline const std::vector<std::string> kSizes{"world", "tp", "pp", "cp", "ep", "etp", "gbs", "mbs", "dispatcher"};

inline Ended layoutOf(const std::string& recipe, const std::string& more = "", const Variables& variables = {}) {
  return run("layout --json " + TempFile(recipe).path() + " " + more, variables);
}

inline void expectBadInput(const Ended& ended, const std::string& part) {
  EXPECT_EQ(ended.exit, 64) << part;
  EXPECT_TRUE(contains(ended.err, part));
}

/// Damages `sample` in many small, seeded ways. `read` must take each result or call it bad input, and do both often.
inline void expectSurvivesDamage(const std::string& sample, const std::function<void(const std::string&)>& read,
                                 int trials = 400) {
  const std::vector<std::string> noise{"",     " ",
                                       "\n",   "\t",
                                       ":",    ",",
                                       "-",    "\"",
                                       "'",    "\\",
                                       "[",    "]",
                                       "{",    "}",
                                       "(",    ")",
                                       "#",    "$",
                                       "${",   "&a",
                                       "*a",   "<<",
                                       "0",    "9",
                                       ".",    "/",
                                       "=",    "|",
                                       "*",    "!",
                                       "?",    "~",
                                       ">",    "%",
                                       "--",   "\\u",
                                       "\xff", "99999999999999999999"};
  std::mt19937 random(7);
  int refused = 0;
  for (int trial = 0; trial < trials; ++trial) {
    std::string text = sample;
    for (auto edits = 1 + random() % 3; edits > 0; --edits) {
      const std::size_t at = random() % text.size();
      const std::size_t length = random() % 4;
      text.replace(at, length, noise[random() % noise.size()]);
    }
    if (trial % 10 == 0) text.resize(random() % text.size());
    try {
      read(text);
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument) << text;
      ++refused;
    }
  }
  EXPECT_GT(refused, trials / 20);
  EXPECT_LT(refused, trials - trials / 20);
}

}  // namespace crossdock::tools
