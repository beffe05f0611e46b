#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "cuda/stand_in/calls.hpp"
#include "cuda/stand_in/memory.hpp"

namespace stand_in {

/// Objects behind opaque handles. No handle is given twice, so a stale one is always refused.
template <typename Handle, typename Object>
class Handles {
 public:
  Handle add(Object object) {
    const auto handle = reinterpret_cast<Handle>(pointerOf(next_ += 16));
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  Object& at(Handle handle) {
    const auto found = objects_.find(handle);
    require(found != objects_.end(), "the handle has been destroyed, or never was one", CUDA_ERROR_INVALID_HANDLE);
    return found->second;
  }

  void erase(Handle handle) {
    at(handle);
    objects_.erase(handle);
  }

 private:
  std::map<Handle, Object> objects_;
  std::uint64_t next_ = 0;
};

}  // namespace stand_in
