#pragma once

// Seams for fault tests. They are process-wide: set them before building an exchange.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "net/link.hpp"

namespace crossdock::exchange {

enum class CallKind : std::uint8_t { kDispatch, kRepeatedDispatch, kCombine, kBarrier, kRefusal };

/// A call passes through these in order; only dispatch has grants, and only combine stages.
enum class Phase : std::uint8_t {
  kHeaders,  ///< Waiting for every rank to enter the call.
  kGrants,   ///< Waiting to be told where rows go.
  kStaging,  ///< Waiting for the node's rows to become readable.
  kRows,     ///< Writing, forwarding or summing.
  kDone,     ///< Waiting for the node's other ranks to finish with this rank's memory.
  kFlush,    ///< Waiting for the last sends to leave.
};

[[nodiscard]] std::string_view nameOf(CallKind kind);
[[nodiscard]] std::string_view nameOf(Phase phase);

struct Hooks {
  /// Replaces libfabric.
  std::shared_ptr<net::Fabric> fabric;
  /// Replaces the identity of this machine, so that one can stand for several.
  std::optional<std::string> machine;
  /// Runs on entering a phase, on whichever thread drives the call. For kHeaders, nothing has been sent yet.
  std::function<void(CallKind, Phase)> onPhase;
};

[[nodiscard]] Hooks& hooks();

}  // namespace crossdock::exchange
