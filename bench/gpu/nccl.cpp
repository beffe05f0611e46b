#include "nccl.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <array>
#include <vector>

#include "crossdock/error.hpp"

namespace crossdock::bench {
namespace {

// As in nccl.h, which has kept these since version 2.7.
using UniqueId = std::array<char, 128>;
constexpr int kUint8 = 1;

template <typename Function>
Function* find(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) throw Error(ErrorCode::kUnavailable, fmt::format("this NCCL has no {}", name));
  return reinterpret_cast<Function*>(symbol);
}

}  // namespace

/// The arguments must have exactly the function's types.
template <typename... Arguments>
void Nccl::call(const char* function, Arguments... arguments) const {
  const int result = find<int(Arguments...)>(library_, function)(arguments...);
  if (result == 0) return;
  const char* meaning = find<const char*(int)>(library_, "ncclGetErrorString")(result);
  throw Error(ErrorCode::kSystem, fmt::format("{} failed: {}; pass --nccl none to go without NCCL", function, meaning));
}

Nccl::Nccl(const std::string& path, const Group& group) : library_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (library_ == nullptr) throw Error(ErrorCode::kUnavailable, dlerror());
  UniqueId mine{};
  if (group.rank == 0) call("ncclGetUniqueId", &mine);
  std::vector<UniqueId> all(group.size);
  group.allGather(&mine, sizeof mine, all.data());
  void* communicator = nullptr;
  call("ncclCommInitRank", &communicator, group.size, all[0], group.rank);
  // Unlike ncclCommDestroy, this does not wait for a rank that has failed.
  communicator_ = std::shared_ptr<void>(communicator, find<int(void*)>(library_, "ncclCommAbort"));
}

std::string Nccl::name() const {
  int version = 0;
  call("ncclGetVersion", &version);
  const int major = version < 10000 ? 1000 : 10000;
  return fmt::format("NCCL {}.{}.{}", version / major, version % major / 100, version % 100);
}

void Nccl::allToAll(const Tensor& from, std::span<const std::int64_t> rowsTo, const Tensor& to,
                    std::span<const std::int64_t> rowsFrom) const {
  const auto post = [&](const char* function, const Tensor& tensor, std::span<const std::int64_t> rows) {
    std::int64_t first = 0;
    for (int peer = 0; peer < static_cast<int>(rows.size()); first += rows[peer++]) {
      const std::size_t bytes = rows[peer] * tensor.rowBytes();
      call(function, tensor.row<void>(first), bytes, kUint8, peer, communicator_.get(), cuda::currentStream());
    }
  };
  call("ncclGroupStart");
  post("ncclSend", from, rowsTo);
  post("ncclRecv", to, rowsFrom);
  call("ncclGroupEnd");
}

}  // namespace crossdock::bench
