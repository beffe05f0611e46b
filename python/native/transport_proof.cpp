// The probe's proof of transport, around traffic that Python sends.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "bindings.hpp"
#include "common/ranks/fabric.hpp"
#include "session.hpp"

namespace crossdock::python {
namespace {

Transport readTransport(nb::handle transport) {
  return {.provider = nb::cast<std::string>(transport.attr("provider")),
          .library = nb::cast<std::string>(transport.attr("library")),
          .devices = nb::cast<std::vector<std::string>>(transport.attr("devices")),
          .emulatedWrites = nb::cast<bool>(transport.attr("emulated_writes")),
          .gpuPath = nb::cast<std::string>(transport.attr("gpu_path"))};
}

nb::dict fieldsOf(const tools::NodeTraffic& node) {
  nb::list devices;
  for (const tools::DeviceGrowth& growth : node.devices) {
    nb::dict device;
    device["name"] = growth.device;
    device["counter_growth"] = growth.bytes;
    device["source"] = growth.source;
    devices.append(device);
  }
  nb::dict fields;
  fields["bytes_sent"] = node.bytesSent;
  fields["counter_growth"] = node.counterGrowth();
  fields["devices"] = devices;
  return fields;
}

/// As in the probe's JSON report.
nb::dict fieldsOf(const tools::FabricEvidence& fabric) {
  const auto orNone = [](const std::string& text) { return text.empty() ? std::nullopt : std::optional(text); };
  nb::list nodes;
  for (const tools::NodeTraffic& node : fabric.nodes) nodes.append(fieldsOf(node));
  nb::dict fields;
  fields["tested"] = fabric.tested();
  fields["loopback"] = fabric.loopback;
  fields["library"] = orNone(fabric.transport.library);
  fields["emulated_writes"] = fabric.transport.emulatedWrites;
  fields["gpu_path"] = orNone(fabric.transport.gpuPath);
  fields["bytes_sent"] = fabric.bytesSent();
  fields["counter_growth"] = fabric.counterGrowth();
  fields["nodes"] = nodes;
  return fields;
}

/// Collective. `send` takes the bytes that must leave each node, and returns those that this rank sent.
nb::tuple proveTransport(int rank, nb::handle allGather, nb::handle transport, const std::vector<int>& nodeOfRank,
                         nb::handle send, nb::handle requiredProvider) {
  const Group group = groupOf(rank, static_cast<int>(nodeOfRank.size()), allGather);
  std::uint64_t sent = 0;
  const tools::TrafficMeter meter(group, {readTransport(transport), nodeOfRank, [&] { return sent; }});
  if (meter.read().tested()) sent = nb::cast<std::uint64_t>(send(tools::kBytesPerNode));
  const tools::FabricEvidence evidence = withoutGil([&] { return meter.readSettled(); });

  std::vector<tools::Objection> objections = tools::judgeCounters(evidence);
  if (const auto required = readOptional(readString, "--require-provider", requiredProvider)) {
    if (const auto objection = tools::judgeProvider(evidence, *required)) objections.push_back(*objection);
  }
  nb::list reasons;
  for (const tools::Objection& each : objections) {
    reasons.append(nb::make_tuple(static_cast<int>(each.severity), each.reason));
  }
  return nb::make_tuple(fieldsOf(evidence), tools::describeFabric(evidence), reasons);
}

}  // namespace

void bindTransportProof(nb::module_& module) {
  const auto next = nb::arg();
  module.def("prove_transport", proveTransport, next, next, next, next, next, nb::arg().none());
}

}  // namespace crossdock::python
