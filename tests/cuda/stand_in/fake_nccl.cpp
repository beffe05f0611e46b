// Just enough of NCCL for a smoke run of the benchmark. It checks its arguments and moves nothing.

#include <algorithm>
#include <array>
#include <utility>

#include "cuda/stand_in/hooks.hpp"

namespace {

struct UniqueId {
  std::array<char, 128> bytes;
};

constexpr int kInvalidArgument = 4;
constexpr char kIdByte = 7;
int ranks = 0;
bool inGroup = false;

int checkTransfer(const void* buffer, std::size_t count, int type, int peer, const void* communicator) {
  const bool mapped = count == 0 || crossdock::test::standin::alias(reinterpret_cast<std::uintptr_t>(buffer), count);
  return inGroup && mapped && type == 1 && peer >= 0 && peer < ranks && communicator == &ranks ? 0 : kInvalidArgument;
}

}  // namespace

extern "C" {

const char* ncclGetErrorString(int /*result*/) { return "invalid argument"; }

int ncclGetVersion(int* version) {
  *version = 20000;
  return 0;
}

int ncclGetUniqueId(UniqueId* id) {
  id->bytes.fill(kIdByte);
  return 0;
}

int ncclCommInitRank(void** communicator, int size, UniqueId id, int rank) {
  ranks = size;
  *communicator = &ranks;
  return rank < size && std::count(id.bytes.begin(), id.bytes.end(), kIdByte) == 128 ? 0 : kInvalidArgument;
}

int ncclCommAbort(void* /*communicator*/) { return 0; }
int ncclGroupStart() { return std::exchange(inGroup, true) ? kInvalidArgument : 0; }
int ncclGroupEnd() { return std::exchange(inGroup, false) ? 0 : kInvalidArgument; }

int ncclSend(const void* buffer, std::size_t count, int type, int peer, void* communicator, void* /*stream*/) {
  return checkTransfer(buffer, count, type, peer, communicator);
}

int ncclRecv(void* buffer, std::size_t count, int type, int peer, void* communicator, void* /*stream*/) {
  return checkTransfer(buffer, count, type, peer, communicator);
}
}
