#include <fmt/core.h>

#include <numeric>
#include <optional>

#include "common/ranks/gather.hpp"
#include "link/nccl.hpp"
#include "rig.hpp"

namespace crossdock::bench {
namespace {

using link::Nccl;

/// Each tensor holds the rows for, or from, one rank after another.
void allToAll(Nccl& nccl, const Tensor& from, std::span<const std::int64_t> rowsTo, const Tensor& to,
              std::span<const std::int64_t> rowsFrom) {
  std::vector<Nccl::Transfer> transfers;
  const auto list = [&](Nccl::Direction direction, const Tensor& tensor, std::span<const std::int64_t> rows) {
    std::int64_t first = 0;
    for (int peer = 0; peer < std::ssize(rows); first += rows[peer++])
      transfers.push_back({direction, peer, tensor.row<void>(first), rows[peer] * tensor.rowBytes()});
  };
  list(Nccl::Direction::kSend, from, rowsTo);
  list(Nccl::Direction::kReceive, to, rowsFrom);
  nccl.post(transfers, cuda::currentStream());
}

/// There and back, with a row for each selection.
double timeAllToAlls(const Rig& rig, Nccl& nccl, const RoundTrip& trip) {
  const auto bufferFor = [&](const std::vector<std::int64_t>& rows) {
    return cuda::empty(rig.device(), DType::kBF16, std::reduce(rows.begin(), rows.end()), trip.x().cols);
  };
  const Tensor home = bufferFor(trip.rowsTo());
  const Tensor away = bufferFor(trip.rowsFrom());
  const auto both = [&] {
    allToAll(nccl, home, trip.rowsTo(), away, trip.rowsFrom());
    allToAll(nccl, away, trip.rowsFrom(), home, trip.rowsTo());
  };
  both();  // NCCL connects its ranks on first use.
  cuda::synchronize(rig.device());
  return rig.time(rig.capture(both));
}

}  // namespace

std::string measureAcrossGpus(const GpuOptions& options, const Group& group) {
  const Rig rig(options, group, group.rank);
  std::optional<Nccl> nccl;
  std::string note = "NCCL was left out.";
  try {
    if (options.nccl != "none") {
      nccl.emplace(options.nccl);
      nccl->join(tools::gather(group, group.rank == 0 ? nccl->makeId() : Nccl::Id{}).front(), group.rank, group.size,
                 true);
      note = nccl->name() + " only moves a row for each selection there and back; it does not plan, pack or sum.";
    }
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnavailable) throw;
    note = fmt::format("There is no NCCL to compare with: {}.", error.what());
  }

  std::string table = fmt::format(
      "## The round trip on {} GPUs, in a graph\n\n{}\n\n"
      "| Tokens per rank x hidden, top-{} | Crossdock, us | Two all-to-alls, us |\n|---|--:|--:|\n",
      group.size, note, kTopk);
  using Shapes = std::vector<std::pair<int, int>>;
  for (const auto& [tokens, hidden] :
       options.smoke ? Shapes{{4, 64}} : Shapes{{128, 2048}, {128, 7168}, {4096, 7168}}) {
    RoundTrip trip(rig, tokens, hidden);
    const std::string ours = rig.show(trip.timeInGraph(), 1);
    const std::string theirs = nccl ? rig.show(timeAllToAlls(rig, *nccl, trip), 1) : "";
    table += fmt::format("| {} x {} | {} | {} |\n", tokens, hidden, ours, theirs);
  }
  return table;
}

}  // namespace crossdock::bench
