#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "crossdock/group.hpp"
#include "exchange/device_queue.hpp"
#include "exchange/mesh.hpp"
#include "exchange/settings.hpp"
#include "exchange/trace_file.hpp"

namespace crossdock::exchange {

/// One rank's part of a new exchange.
struct Site {
  int rank;
  Settings settings;
  plan::Topology topology;
  std::unique_ptr<Mesh> mesh;
  int threads;
  bool crowded;  ///< Whether its cores are too few for the ranks that share them. On a GPU a rank keeps two busy.
  Transport transport;
  std::unique_ptr<DeviceSite> device;  ///< Null on the CPU.
  std::unique_ptr<TraceFile> trace;    ///< Null unless CROSSDOCK_TRACE is set.
};

/// Finds the nodes, maps the heaps and opens the network. Collective: a failure on any rank, `settle`'s included,
/// throws the same error on all.
[[nodiscard]] Site setUp(const Group& group, const std::function<Settings()>& settle);

}  // namespace crossdock::exchange
