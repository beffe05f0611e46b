#pragma once

#include "common/report.hpp"
#include "inspect/doctor/examination.hpp"

namespace crossdock::tools::doctor {

struct Style {
  bool colour = false;
  std::size_t columns = 0;  ///< 0 leaves lines whole.
};

/// For standard output: its width and colour if it is a terminal, unless NO_COLOR is set.
[[nodiscard]] Style styleOfOutput();

[[nodiscard]] Report reportOf(const Examination& examination, ExitCode exit, const Style& style);

}  // namespace crossdock::tools::doctor
