// Two processes send tokens to four experts, run the experts, and sum the results back.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <crossdock/exchange.hpp>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace {

using crossdock::DType;
using crossdock::Tensor;

constexpr std::int64_t kTokens = 3;
constexpr std::int64_t kHidden = 64;
constexpr std::int64_t kTopk = 2;
constexpr int kExpertsPerRank = 2;

// Set-up needs only an all-gather. With MPI, this would be one call to MPI_Allgather.
crossdock::Group pairOver(int socket, int rank) {
  const auto allGather = [=](const void* mine, std::size_t bytes, void* all) {
    for (int speaker = 0; speaker < 2; ++speaker) {
      char* part = static_cast<char*>(all) + speaker * bytes;
      if (speaker == rank) std::memcpy(part, mine, bytes);
      const ssize_t moved =
          speaker == rank ? send(socket, part, bytes, MSG_NOSIGNAL) : recv(socket, part, bytes, MSG_WAITALL);
      if (moved != static_cast<ssize_t>(bytes)) throw std::runtime_error("the other rank has gone");
    }
  };
  return {.rank = rank, .size = 2, .allGather = allGather};
}

// Each expert here just multiplies its rows by a number.
float gainOf(std::int64_t expert) { return static_cast<float>(expert + 1); }

void runRank(int socket, int rank) {
  crossdock::Exchange exchange(pairOver(socket, rank), {.numExperts = 2 * kExpertsPerRank});

  std::vector<float> x(kTokens * kHidden);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(1000 * rank) + static_cast<float>(i);
  const std::vector<std::int32_t> ids{0, 3, 2, 1, 3, 2};
  const std::vector<float> weights{0.5F, 0.5F, 0.75F, 0.25F, 0.125F, 0.875F};

  const crossdock::Dispatched got = exchange.dispatch(Tensor::view(x.data(), DType::kFP32, kTokens, kHidden),
                                                      Tensor::view(ids.data(), DType::kInt32, kTokens, kTopk));

  // Rows arrive grouped by local expert. Outputs made by emptyLike are read by the other rank without a copy.
  const Tensor outputs = exchange.emptyLike(got.rows);
  for (std::int64_t local = 0, row = 0; local < kExpertsPerRank; ++local) {
    const float gain = gainOf(std::int64_t{rank} * kExpertsPerRank + local);
    for (const std::int64_t end = row + got.counts[local]; row < end; ++row) {
      for (std::int64_t c = 0; c < kHidden; ++c) outputs.row<float>(row)[c] = gain * got.rows.row<float>(row)[c];
    }
  }

  const Tensor y =
      exchange.combine(outputs, got.route, {.weights = Tensor::view(weights.data(), DType::kFP32, kTokens, kTopk)})
          .rows;

  for (std::int64_t t = 0; t < kTokens; ++t) {
    float gain = 0;
    for (std::int64_t slot = t * kTopk; slot < (t + 1) * kTopk; ++slot) gain += weights[slot] * gainOf(ids[slot]);
    for (std::int64_t c = 0; c < kHidden; ++c) {
      if (y.row<float>(t)[c] != gain * x[t * kHidden + c]) throw std::runtime_error("a sum is wrong");
    }
  }
  std::printf("rank %d: its experts ran on %d rows, and its sums are right\n", rank, static_cast<int>(got.rows.rows));
}

}  // namespace

int main() {
  int sockets[2];
  const pid_t child = socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0 ? fork() : -1;
  if (child < 0) {
    std::perror("cannot start the second rank");
    return 1;
  }
  const int rank = child == 0 ? 1 : 0;
  close(sockets[1 - rank]);

  try {
    runRank(sockets[rank], rank);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
    return 1;
  }
  int status = 0;
  return rank == 1 || (waitpid(child, &status, 0) == child && status == 0) ? 0 : 1;
}
