#pragma once

// How a driver function is defined, refuses, and is counted. One mutex guards the whole stand-in, and every driver
// function runs under it.

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstdint>
#include <mutex>
#include <string>

/// Defines what cuGetProcAddress finds under `name`, and checks it against the signature of release `version`.
#define DRIVER_FUNCTION(name, version, ...)                                                                      \
  static void name##_(__VA_ARGS__);                                                                              \
  static const bool name##IsListed = ::stand_in::listFunction<name##_, PFN_##name##_v##version>(#name, version); \
  static void name##_(__VA_ARGS__)

namespace stand_in {

[[nodiscard]] std::mutex& mutex();

/// For what would be undefined on a GPU, or would ruin the context.
[[noreturn]] void die(const std::string& what);
/// Ends the driver function. cuGetErrorString then tells this thread `why`.
[[noreturn]] void refuse(CUresult result, const std::string& why);
inline void require(bool condition, const char* otherwise, CUresult result = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) refuse(result, otherwise);
}
/// Makes the driver function return CUDA_ERROR_NOT_READY, without the cost of an exception.
void answerNotReady();

/// Notes that the calling thread may have to wait for the GPU.
void countSynchronizingCall();

struct Function {
  int version;
  void* address;
  std::uint64_t calls = 0;
};

Function* addFunction(const char* name, const Function& function);
CUresult runFunction(Function& function, void (*call)(void*), void* closure);

template <auto kBody, typename Pointer>
struct Wrapper;

template <auto kBody, typename... Parameters>
struct Wrapper<kBody, CUresult (*)(Parameters...)> {
  static_assert(std::is_same_v<decltype(kBody), void (*)(Parameters...)>);

  static CUresult call(Parameters... arguments) {
    auto bound = [&] { kBody(arguments...); };
    return runFunction(
        *function, [](void* closure) { (*static_cast<decltype(bound)*>(closure))(); }, &bound);
  }

  static inline Function* function = nullptr;
};

template <auto kBody, typename Pointer>
bool listFunction(const char* name, int version) {
  using Wrapped = Wrapper<kBody, Pointer>;
  Wrapped::function = addFunction(name, {version, reinterpret_cast<void*>(&Wrapped::call)});
  return true;
}

}  // namespace stand_in

/// What the library exports. Everything else is hidden.
#define STAND_IN_EXPORT extern "C" __attribute__((visibility("default")))
