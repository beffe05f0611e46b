#include "cuda/stand_in/calls.hpp"

#include <pthread.h>
#include <sys/prctl.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string_view>

#include "cuda/stand_in/settings.hpp"

namespace stand_in {
namespace {

struct Refusal {
  CUresult result;
};

struct State {
  std::mutex mutex;
  std::map<std::string_view, Function> functions;
  std::map<std::string, std::uint64_t> synchronizingCalls;
};

/// Like all of the stand-in's state it is never destroyed, since the GPU's thread runs until the process ends.
State& state() {
  static auto* const kState = new State;
  return *kState;
}

bool initialized = false;
bool forked = false;
thread_local bool notReady = false;
thread_local std::array<char, 256> lastReason;

}  // namespace

std::mutex& mutex() { return state().mutex; }

void die(const std::string& what) {
  std::fprintf(stderr, "CUDA stand-in: %s\n", what.c_str());
  std::abort();
}

void refuse(CUresult result, const std::string& why) {
  std::snprintf(lastReason.data(), lastReason.size(), "stand-in: %s", why.c_str());
  throw Refusal{result};
}

void answerNotReady() { notReady = true; }

void countSynchronizingCall() {
  std::array<char, 16> thread{};
  prctl(PR_GET_NAME, thread.data());
  ++state().synchronizingCalls[thread.data()];
}

Function* addFunction(const char* name, const Function& function) { return &(state().functions[name] = function); }

DRIVER_FUNCTION(cuInit, 2000, unsigned flags) {
  require(flags == 0, "the flags must be 0");
  require(!settings().visible.empty(), "there are no GPUs", CUDA_ERROR_NO_DEVICE);
  if (!initialized) pthread_atfork(nullptr, nullptr, [] { forked = true; });
  initialized = true;
}

CUresult runFunction(Function& function, void (*call)(void*), void* closure) try {
  require(!forked, "this process was forked after CUDA had started", CUDA_ERROR_NOT_INITIALIZED);
  const std::lock_guard lock(mutex());
  require(initialized || &function == Wrapper<cuInit_, PFN_cuInit_v2000>::function, "cuInit has not been called",
          CUDA_ERROR_NOT_INITIALIZED);
  ++function.calls;
  notReady = false;
  call(closure);
  return notReady ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
} catch (const Refusal& refusal) {
  return refusal.result;
}

namespace {

CUresult getErrorName(CUresult result, const char** name) {
  switch (result) {
#define NAME(suffix)               \
  case CUDA_ERROR_##suffix:        \
    *name = "CUDA_ERROR_" #suffix; \
    return CUDA_SUCCESS;
    // clang-format off
    NAME(INVALID_VALUE) NAME(OUT_OF_MEMORY) NAME(NOT_INITIALIZED) NAME(NO_DEVICE) NAME(INVALID_DEVICE)
    NAME(INVALID_IMAGE) NAME(INVALID_CONTEXT) NAME(NO_BINARY_FOR_GPU) NAME(INVALID_HANDLE) NAME(ILLEGAL_STATE)
    NAME(NOT_FOUND) NAME(NOT_READY) NAME(NOT_PERMITTED) NAME(NOT_SUPPORTED) NAME(HOST_MEMORY_ALREADY_REGISTERED)
    NAME(HOST_MEMORY_NOT_REGISTERED) NAME(STREAM_CAPTURE_UNSUPPORTED) NAME(STREAM_CAPTURE_INVALIDATED)
    NAME(STREAM_CAPTURE_MERGE) NAME(STREAM_CAPTURE_UNMATCHED) NAME(STREAM_CAPTURE_UNJOINED)
    NAME(STREAM_CAPTURE_ISOLATION) NAME(STREAM_CAPTURE_IMPLICIT) NAME(CAPTURED_EVENT) NAME(STREAM_CAPTURE_WRONG_THREAD)
    // clang-format on
#undef NAME
                                default : return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult getErrorString(CUresult /*result*/, const char** meaning) {
  *meaning = lastReason.data();
  return CUDA_SUCCESS;
}

// These two work before cuInit and after a fork.
const Function* const kErrorName = addFunction("cuGetErrorName", {6000, reinterpret_cast<void*>(getErrorName)});
const Function* const kErrorString = addFunction("cuGetErrorString", {6000, reinterpret_cast<void*>(getErrorString)});

}  // namespace

STAND_IN_EXPORT std::uint64_t standInCalls(const char* function) {
  const std::lock_guard lock(mutex());
  const auto found = state().functions.find(function);
  if (found == state().functions.end()) die(std::string("there is no function ") + function);
  return found->second.calls;
}

STAND_IN_EXPORT std::uint64_t standInSynchronizingCalls(const char* threadPrefix) {
  const std::lock_guard lock(mutex());
  std::uint64_t total = 0;
  for (const auto& [thread, calls] : state().synchronizingCalls) total += thread.starts_with(threadPrefix) ? calls : 0;
  return total;
}

}  // namespace stand_in

/// Knows one signature of each function, so it answers only for that signature's own release.
STAND_IN_EXPORT CUresult cuGetProcAddress_v2(const char* symbol, void** pfn, int cudaVersion, cuuint64_t /*flags*/,
                                             CUdriverProcAddressQueryResult* /*symbolStatus*/) {
  const auto& functions = stand_in::state().functions;
  const auto found = functions.find(symbol);
  *pfn = found != functions.end() && found->second.version == cudaVersion ? found->second.address : nullptr;
  return CUDA_SUCCESS;
}
