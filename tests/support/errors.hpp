#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "crossdock/error.hpp"

namespace crossdock::test {

/// The Error that `action` throws. If there is none, the test fails.
inline Error errorOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  ADD_FAILURE() << "the call should have thrown";
  return {ErrorCode::kSystem, "nothing was thrown"};
}

}  // namespace crossdock::test
