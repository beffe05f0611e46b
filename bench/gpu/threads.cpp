#include <fmt/core.h>

#include <cstdlib>
#include <future>

#include "measure/launch/shared_board.hpp"
#include "rig.hpp"

namespace crossdock::bench {
namespace {

double timeOnThreads(const GpuOptions& options, int ranks, int tokens, int hidden) {
  tools::SharedBoard board(ranks, 120);
  const auto work = [&](int rank) {
    try {
      const Rig rig(options, board.groupOf(rank));
      RoundTrip trip(rig, tokens, hidden);
      if (trip.exchange().nodes() > 1) {
        throw Error(ErrorCode::kSystem,
                    "the threads are not one node, so this would time the network; unset "
                    "CROSSDOCK_NODE and CROSSDOCK_RANKS_PER_DOMAIN if they are set");
      }
      return trip.timeInGraph();
    } catch (const std::exception& error) {
      // Only rank 0's is thrown on, and that may not be the cause.
      fmt::print(stderr, "rank {} of {}: {}\n", rank, ranks, error.what());
      board.markGone(rank);
      throw;
    }
  };
  std::vector<std::future<double>> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads[rank] = std::async(std::launch::async, work, rank);
  double microseconds = 0;
  for (std::future<double>& thread : threads) microseconds = thread.get();
  return microseconds;
}

}  // namespace

std::string measureThreads(const GpuOptions& options) {
  // Streams that share a connection run in order, so one rank's kernel could be queued behind one that waits for it.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  const Rig rig(options);
  std::string table = fmt::format(
      "## The round trip on one GPU, in a graph\n\nRanks are threads. The bytes are those that all ranks' calls read "
      "and write in their inputs and outputs.\n\n"
      "| Ranks | Tokens per rank x hidden, top-{} | us | MB | Copy, us | Beyond the copy, us |\n"
      "|--:|---|--:|--:|--:|--:|\n",
      kTopk);
  const int hidden = options.smoke ? 64 : 7168;
  for (const int ranks : {1, 8}) {
    for (const int tokens : {1, options.smoke ? 4 : 128}) {
      const double microseconds = timeOnThreads(options, ranks, tokens, hidden);
      // Each way, every token and every selection is read or written once.
      const std::int64_t bytes = std::int64_t{2} * ranks * tokens * (1 + kTopk) * hidden * sizeof(std::uint16_t);
      const double copyMicroseconds = rig.timeCopy(bytes);
      table +=
          fmt::format("| {} | {} x {} | {} | {:.1f} | {} | {} |\n", ranks, tokens, hidden, rig.show(microseconds, 1),
                      1e-6 * bytes, rig.show(copyMicroseconds, 1), rig.show(microseconds - copyMicroseconds, 1));
    }
  }
  return table;
}

}  // namespace crossdock::bench
