#pragma once

#include "ops/doctor/examination.hpp"
#include "ops/report.hpp"

namespace crossdock::ops::doctor {

struct Style {
  bool colour = false;
  std::size_t columns = 0;  ///< 0 leaves lines whole.
};

/// For standard output: its width and colour if it is a terminal, unless NO_COLOR is set.
[[nodiscard]] Style styleOfOutput();

[[nodiscard]] Report reportOf(const Examination& examination, ExitCode exit, const Style& style);

}  // namespace crossdock::ops::doctor
