#pragma once

// The names of layers and domains, in routing files, placement files and flags.

#include <span>
#include <string>
#include <string_view>

namespace crossdock::tools {

/// The most layers that are kept apart, and the most experts in all of them together.
inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxExpertsOfLayers = 240'000;

/// Equal for all spellings of one name: "07" and "7.0" become "7", and "ArXiv" becomes "arxiv".
[[nodiscard]] std::string labelOf(std::string_view text);

/// For a message: in quotes, and cut short if there are many.
[[nodiscard]] std::string listLabels(std::span<const std::string> labels);

}  // namespace crossdock::tools
