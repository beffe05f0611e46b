#include "measure/probe/arrivals.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

namespace crossdock::tools {
namespace {

/// A row that must arrive, with its rows of Dispatched::ids and Dispatched::weights.
struct Arrival {
  int source;
  std::int64_t token;
  Choice slots;
};

struct Manifest {
  std::vector<Arrival> rows;
  std::vector<std::int64_t> counts;
};

Manifest expectedArrivals(const Workload& workload, const TokenSource& source, const Placement& placement, int batch,
                          int rank) {
  Manifest manifest{{}, std::vector<std::int64_t>(placement.expertsOf(rank).size())};
  const bool byExpert = workload.layout == Layout::kExpert;
  for (int from = 0; from < placement.ranks(); ++from) {
    for (std::int64_t token = 0; token < workload.tokens; ++token) {
      Choice slots = source.choiceOf(source.number(batch, from, token));
      bool arrives = false;
      for (int slot = 0; slot < workload.topk; ++slot) {
        std::int32_t& id = slots.ids[slot];
        if (id < 0 || placement.rankOf(id) != rank) {
          id = -1;
          slots.weights[slot] = 0;
          continue;
        }
        id = placement.localIndexOf(id);
        ++manifest.counts[id];
        arrives = true;
        if (byExpert) manifest.rows.push_back({from, token, {{id}, {slots.weights[slot]}}});
      }
      if (arrives && !byExpert) manifest.rows.push_back({from, token, slots});
    }
  }
  if (byExpert) {
    std::stable_sort(manifest.rows.begin(), manifest.rows.end(),
                     [](const Arrival& a, const Arrival& b) { return a.slots.ids[0] < b.slots.ids[0]; });
  }
  return manifest;
}

bool holds(const std::optional<Tensor>& tensor, std::int64_t row, const void* expected, std::size_t bytes) {
  return tensor && row < tensor->rows && tensor->rowBytes() == bytes &&
         std::memcmp(tensor->row(row), expected, bytes) == 0;
}

/// Names the part of row `row` that differs, or returns null.
const char* findWrongPart(const Dispatched& got, std::int64_t row, const TokenRows& sent, const Choice& slots,
                          Layout layout) {
  if (!holds(got.rows, row, sent.values.data, sent.values.rowBytes())) return "values";
  if (sent.scales && !holds(got.scales, row, sent.scales->data, sent.scales->rowBytes())) return "scales";
  if (!holds(got.weights, row, slots.weights.data(), slots.weights.size() * sizeof(float))) return "weights";
  if (layout == Layout::kRank && !holds(got.ids, row, slots.ids.data(), slots.ids.size() * sizeof(std::int32_t))) {
    return "expert ids";
  }
  return nullptr;
}

}  // namespace

Findings checkArrivals(const Dispatched& got, const Workload& workload, const TokenSource& source,
                       const Placement& placement, int batch, int rank) {
  const Manifest manifest = expectedArrivals(workload, source, placement, batch, rank);
  Findings findings{{.rowsReceived = got.rows.rows}};
  const auto note = [&](const std::string& fault) {
    if (findings.tally.wrongArrivals++ == 0) findings.firstFault = fault;
  };
  if (got.rows.rows != std::ssize(manifest.rows)) {
    note(fmt::format("{} rows arrived instead of {}", got.rows.rows, manifest.rows.size()));
  } else if (got.counts != manifest.counts) {
    note("the counts per expert differ from what was sent");
  }

  const TokenRows sent = source.emptyRows(1);
  for (std::int64_t row = 0; row < std::ssize(manifest.rows); ++row) {
    const Arrival& arrival = manifest.rows[row];
    source.fillRow(source.number(batch, arrival.source, arrival.token), sent, 0);
    if (const char* part = findWrongPart(got, row, sent, arrival.slots, workload.layout)) {
      note(fmt::format("received row {} does not hold the {} of token {} from rank {}", row, part, arrival.token,
                       arrival.source));
    }
  }
  return findings;
}

}  // namespace crossdock::tools
