#pragma once

// What a Python interpreter really gets, found by running it.

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "inspect/doctor/steps.hpp"

namespace crossdock::tools::doctor {

/// What GRPO with a Megatron policy imports. The second is where Megatron meets deep_ep.
inline constexpr std::array kFrameworks{"torch", "megatron.core.transformer.moe.fused_a2a", "transformers", "ray",
                                        "nemo_rl.algorithms.grpo"};

struct PythonRequest {
  std::vector<std::string> programs{};
  std::vector<std::string> modules{};
  double seconds = 0;  ///< For each import.
};

struct Interpreter {
  std::string program;
  /// Where these two would come from, and the copies that are ours. Neither has been run to learn that.
  Answer deepEp{}, deepEpCpp{};
  Answer native{};   ///< Of importing Crossdock's extension.
  Answer adapter{};  ///< Of importing deep_ep, which is tried only if it is ours.
  std::vector<std::pair<std::string, Answer>> modules{};

  [[nodiscard]] bool started() const { return deepEp.fate == Answer::Fate::kAnswered; }
};

/// Whether the copy of a module that wins is Crossdock's.
[[nodiscard]] bool isOurs(const Answer& found);

[[nodiscard]] std::vector<Interpreter> askInterpreters(const PythonRequest& request, const VariableValues& environment);

}  // namespace crossdock::tools::doctor
