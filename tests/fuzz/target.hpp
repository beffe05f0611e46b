#pragma once

// What a fuzz target defines. A parser may accept its input or throw kProtocol; anything else is a finding.

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "crossdock/error.hpp"

/// Returns 0, as libFuzzer demands.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);

namespace crossdock::fuzz {

/// Valid inputs, from which mutation starts.
std::vector<std::string> seeds();

/// How many inputs a parser has refused. A run that refuses all or none of them tests little.
inline std::size_t refusals = 0;

inline void check(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "expected that %s\n", what);
  std::abort();
}

template <typename Parse>
void acceptOrRefuse(Parse parse) {
  try {
    parse();
  } catch (const Error& error) {
    check(error.code() == ErrorCode::kProtocol, "bad bytes are refused as a protocol error");
    ++refusals;
  }
}

}  // namespace crossdock::fuzz
