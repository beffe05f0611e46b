#include "measure/probe/round.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "measure/probe/arrivals.hpp"
#include "measure/workload/devices.hpp"
#include "measure/workload/reference.hpp"
#include "measure/workload/scalars.hpp"
#include "measure/workload/tokens.hpp"

namespace crossdock::tools {
namespace {

Dispatched onHost(Dispatched got) {
  got.rows = placedOn(Device::cpu(), got.rows);
  for (auto* tensor : {&got.scales, &got.weights, &got.ids}) *tensor = placedOn(Device::cpu(), *tensor);
  return got;
}

/// The factor by which the experts multiply each row. It rests only on what arrived, as real experts do.
std::vector<float> gainsOf(const Dispatched& got, StandIn standIn, const Placement& placement, int rank) {
  const std::span<const int> experts = placement.expertsOf(rank);
  const auto gain = [&](std::int64_t local, std::int64_t row, std::int64_t slot) {
    const float weight = standIn == StandIn::kWeighting && got.weights ? got.weights->row<float>(row)[slot] : 1;
    return local >= 0 && local < std::ssize(experts) ? gainOf(experts[local], placement.experts()) * weight : 0;
  };
  std::vector<float> gains(got.rows.rows);
  if (got.ids) {
    for (std::int64_t row = 0; row < got.rows.rows; ++row) {
      for (int slot = 0; slot < got.ids->cols; ++slot) gains[row] += gain(got.ids->row<int>(row)[slot], row, slot);
    }
    return gains;
  }
  std::int64_t row = 0;
  for (std::int64_t local = 0; local < std::ssize(got.counts); ++local) {
    for (std::int64_t i = 0; i < got.counts[local] && row < got.rows.rows; ++i, ++row) gains[row] = gain(local, row, 0);
  }
  return gains;
}

void runExperts(const Dispatched& got, const std::vector<float>& gains, const Tensor& out) {
  const TokenRows arrived{got.rows, got.scales};
  std::vector<float> values(out.cols);
  for (std::int64_t row = 0; row < out.rows; ++row) {
    arrived.decode(row, values);
    for (float& value : values) value *= gains[row];
    encodeRow(out.dtype, values, out.row(row));
  }
}

/// Compares with the closed form x * sum(weight * gain), which shares no rounding with the reduction.
double relativeError(std::span<const float> got, std::span<const float> x, const Choice& choice, int experts) {
  double factor = 0;
  for (std::size_t slot = 0; slot < choice.ids.size(); ++slot) {
    if (choice.ids[slot] >= 0) factor += double{choice.weights[slot]} * (choice.ids[slot] + 1) / experts;
  }
  double error = 0;
  double size = 1e-3;
  for (std::size_t i = 0; i < x.size(); ++i) {
    if (std::isnan(got[i])) return std::numeric_limits<double>::infinity();
    error = std::max(error, std::fabs(got[i] - x[i] * factor));
    size = std::max(size, std::fabs(x[i] * factor));
  }
  return error / size;
}

bool allZero(std::span<const float> values) {
  return std::all_of(values.begin(), values.end(), [](float value) { return value == 0; });
}

/// Adds one token to `tally`, and says what is wrong with it, if anything.
std::string checkToken(std::span<const float> got, std::span<const float> expected, double error, Tally& tally) {
  const bool dropped = allZero(got) && !allZero(expected);
  const bool wrongBits = std::memcmp(got.data(), expected.data(), got.size_bytes()) != 0;
  tally += {.tokens = 1,
            .dropped = dropped,
            .beyondTolerance = error >= kTolerance,
            .wrongBits = wrongBits,
            .worstError = error};
  if (dropped) return "came back as zeros";
  if (!wrongBits) return error < kTolerance ? "" : fmt::format("is off by {:.3g} of its size", error);
  std::size_t column = 0;
  while (std::bit_cast<std::uint32_t>(got[column]) == std::bit_cast<std::uint32_t>(expected[column])) ++column;
  return fmt::format("came back with {} instead of {} in column {}", got[column], expected[column], column);
}

}  // namespace

Tally& Tally::operator+=(const Tally& other) {
  rowsReceived += other.rowsReceived;
  wrongArrivals += other.wrongArrivals;
  tokens += other.tokens;
  dropped += other.dropped;
  beyondTolerance += other.beyondTolerance;
  wrongBits += other.wrongBits;
  worstError = std::max(worstError, other.worstError);
  digest += other.digest;
  return *this;
}

Findings runRound(const Group& group, Exchange& exchange, const Workload& workload, int round, const ProbeSeams& seams,
                  Progress& progress) {
  const auto begin = [&](std::string_view stage) { progress.begin(fmt::format("round {}: {}", round, stage)); };
  begin("dispatching");
  const Placement placement = workload.placementOn(group.size);
  const Device device = exchange.device();
  const TokenSource source(workload, group.size);
  const TokenRows rows = source.rows(round, group.rank);
  const TokenChoices choices = source.choices(round, group.rank);
  const bool even = round % 2 == 0;
  const StandIn standIn = even || workload.layout == Layout::kRank ? StandIn::kWeighting : StandIn::kScaling;

  DispatchOptions sending{
      .scales = placedOn(device, rows.scales), .weights = placedOn(device, choices.weights), .layout = workload.layout};
  if (placement.digest() != exchange.placement().digest()) sending.placement = placement;
  Dispatched got = exchange.dispatch(placedOn(device, rows.values), placedOn(device, choices.ids), sending);
  exchange.synchronize();
  got = onHost(std::move(got));
  if (seams.afterDispatch) seams.afterDispatch(group, round, got);
  begin("checking what arrived");
  Findings findings = checkArrivals(got, workload, source, placement, round, group.rank);

  begin("running the experts and combining");
  const Tensor made = even ? exchange.emptyFor(got.route, workload.combineType(), workload.hidden)
                           : cuda::empty(device, workload.combineType(), got.route.rows(), workload.hidden);
  const Tensor written = device.isCuda() ? Tensor::empty(made.dtype, made.rows, made.cols) : made;
  runExperts(got, gainsOf(got, standIn, placement, group.rank), written);
  if (device.isCuda()) cuda::copy(written, made);
  CombineOptions summing{.reduction = workload.reduction};
  if (standIn == StandIn::kScaling) {
    summing.useDispatchedWeights = workload.reduction.perRank;
    if (!summing.useDispatchedWeights) summing.weights = sending.weights;
  }
  const Tensor sums = exchange.combine(made, got.route, summing).rows;
  exchange.synchronize();
  const Tensor out = placedOn(Device::cpu(), sums);
  if (seams.afterCombine) seams.afterCombine(group, round, out);

  begin("checking the sums");
  const Reference reference(workload, standIn, placement, exchange.nodeOfRank());
  std::vector<float> x(workload.hidden);
  std::vector<float> y(workload.hidden);
  for (std::int64_t token = 0; token < workload.tokens; ++token) {
    const std::uint64_t number = source.number(round, group.rank, token);
    const Choice choice = source.choiceOf(number);
    rows.decode(token, x);
    decodeRow(out.dtype, out.row(token), y);
    const std::string fault =
        checkToken(y, reference.combined(x, choice), relativeError(y, x, choice, workload.experts), findings.tally);
    if (!fault.empty() && findings.firstFault.empty()) findings.firstFault = fmt::format("token {} {}", token, fault);
    findings.tally.digest += XXH3_64bits_withSeed(out.row(token), out.rowBytes(), number);
  }
  if (!findings.firstFault.empty()) {
    findings.firstFault = fmt::format("rank {}, round {}: {}", group.rank, round, findings.firstFault);
  }
  return findings;
}

}  // namespace crossdock::tools
