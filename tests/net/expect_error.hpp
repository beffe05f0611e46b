#pragma once

#include <gtest/gtest.h>

#include <string>

#include "crossdock/error.hpp"

namespace crossdock::test {

template <typename Call>
void expectError(ErrorCode code, const std::string& words, const Call& call) {
  try {
    static_cast<void>(call());
    ADD_FAILURE() << "no error that says: " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), code) << error.what();
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what() << "\nlacks: " << words;
  }
}

}  // namespace crossdock::test
