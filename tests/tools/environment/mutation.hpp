#pragma once

#include <string>
#include <string_view>

#include "measure/workload/random.hpp"

namespace crossdock::tools {

/// `text` with a few pieces dropped, repeated or replaced by characters that mean something to a parser.
inline std::string mutated(std::string text, Random& random) {
  constexpr std::string_view kMarks = "{}[]\"':,;|#$&*-+./\\\n\t 0159epx\xff";
  for (std::uint32_t edits = 1 + random.below(3); edits > 0 && !text.empty(); --edits) {
    const std::size_t at = random.below(static_cast<std::uint32_t>(text.size()));
    const std::uint32_t kind = random.below(3);
    if (kind == 0) text.erase(at, 1 + random.below(12));
    if (kind == 1) text.insert(at, text.substr(at, 1 + random.below(40)));
    if (kind == 2) text[at] = kMarks[random.below(kMarks.size())];
  }
  return text;
}

}  // namespace crossdock::tools
