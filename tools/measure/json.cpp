// The JSON of probe and bench.

#include "measure/bench/bench.hpp"
#include "measure/probe/probe.hpp"

namespace crossdock::tools {
namespace {

Node shapeOf(const Workload& workload, int ranks, int nodes) {
  return Node::map({{"ranks", ranks},
                    {"nodes", nodes},
                    {"tokens", workload.tokens},
                    {"hidden", workload.hidden},
                    {"experts", workload.experts},
                    {"topk", workload.topk},
                    {"dtype", workload.isScaled() ? "fp8" : nameOf(workload.dtype)},
                    {"layout", workload.layoutName()},
                    {"reduction", workload.reductionName()},
                    {"device", workload.deviceName()}});
}

Node gpusOf(const GpuUse& gpus) {
  return gpus.busIds.empty() ? Node() : Node::map({{"bus_ids", gpus.busIds}, {"sharing_ranks", gpus.sharingRanks}});
}

Node fabricOf(const FabricEvidence& fabric) {
  Node nodes = Node::list();
  for (const NodeTraffic& node : fabric.nodes) {
    Node devices = Node::list();
    for (const DeviceGrowth& device : node.devices) {
      devices.add(Node::map({{"name", device.device}, {"counter_growth", device.bytes}, {"source", device.source}}));
    }
    nodes.add(
        Node::map({{"bytes_sent", node.bytesSent}, {"counter_growth", node.counterGrowth()}, {"devices", devices}}));
  }
  return Node::map({{"tested", fabric.tested()},
                    {"loopback", fabric.loopback},
                    {"library", Node::unlessEmpty(fabric.transport.library)},
                    {"emulated_writes", fabric.transport.emulatedWrites},
                    {"gpu_path", Node::unlessEmpty(fabric.transport.gpuPath)},
                    {"bytes_sent", fabric.bytesSent()},
                    {"counter_growth", fabric.counterGrowth()},
                    {"nodes", nodes}});
}

}  // namespace

std::string toJson(const Workload& workload, const ProbeResult& result, const Settings& settings) {
  const Tally& tally = result.tally;
  Node problems = Node::list();
  for (const Objection& objection : result.objections) problems.add(objection.reason);
  Node fields = shapeOf(workload, result.ranks, static_cast<int>(result.nodeSizes.size()));
  fields.set("node_sizes", result.nodeSizes);
  fields.set("gpus", gpusOf(result.gpus));
  fields.set("digest", result.digest());
  fields.set("problems", problems);
  fields.set("checks", Node::map({{"rounds", result.rounds},
                                  {"rows_received", tally.rowsReceived},
                                  {"wrong_arrivals", tally.wrongArrivals},
                                  {"tokens_returned", tally.tokens},
                                  {"dropped", tally.dropped},
                                  {"beyond_tolerance", tally.beyondTolerance},
                                  {"wrong_bits", tally.wrongBits},
                                  {"worst_error", tally.worstError}}));
  fields.set("provider", Node::unlessEmpty(result.fabric.transport.provider));
  fields.set("fabric", fabricOf(result.fabric));
  fields.set("expert_loads", result.expertLoads);
  return reportJson("probe", result.verdict(), fields, settings);
}

std::string toJson(const Workload& workload, const BenchMethod& method, const Measurement& measurement,
                   const Settings& settings) {
  return reportJson("bench", ExitCode::kPass,
                    Node::map({{"shape", shapeOf(workload, measurement.ranks, measurement.nodes)},
                               {"gpus", gpusOf(measurement.gpus)},
                               {"combine_input", kCombineInputNames[static_cast<std::size_t>(method.input)]},
                               {"iterations", measurement.iterations},
                               {"warmup", measurement.warmup},
                               {"threads", measurement.threads},
                               {"dispatch_us", measurement.dispatchMicroseconds},
                               {"combine_us", measurement.combineMicroseconds},
                               {"round_trip_us", measurement.roundTripMicroseconds},
                               {"row_bytes", measurement.rowBytes},
                               {"provider", Node::unlessEmpty(measurement.provider)},
                               {"gpu_path", Node::unlessEmpty(measurement.gpuPath)},
                               {"network_bytes", measurement.networkBytes},
                               {"minimum_network_bytes", measurement.minimumNetworkBytes},
                               {"staging_bytes", measurement.stagingBytes},
                               {"live_bytes", measurement.liveBytes},
                               {"overhead_bytes", measurement.overheadBytes},
                               {"expert_loads", measurement.expertLoads}}),
                    settings);
}

}  // namespace crossdock::tools
