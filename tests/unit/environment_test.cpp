#include "crossdock/environment.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <memory>

#include "crossdock/error.hpp"

namespace crossdock {
namespace {

template <typename Read>
auto readWith(Read read, Variable variable, const char* value) {
  const std::string name(nameOf(variable));
  const std::shared_ptr<void> restore(nullptr, [&](void*) { unsetenv(name.c_str()); });
  setenv(name.c_str(), value, 1);
  return read(variable);
}

TEST(Environment, ReadsValuesAsPeopleTypeThem) {
  for (const char* value : {"8G", "8g", "8GB", "8 GiB", "8Gi", " 8192M\r", "8589934592"}) {
    EXPECT_EQ(readWith(readBytes, Variable::kHeapLimit, value), std::size_t{8} << 30) << value;
  }
  for (const char* value : {"2.5", "2.5s", "25e-1"})
    EXPECT_EQ(readWith(readSeconds, Variable::kTimeout, value), 2.5) << value;
  EXPECT_EQ(readWith(readCount, Variable::kThreads, " 4 "), 4);
  EXPECT_EQ(readWith(readFlag, Variable::kCopyRows, "True"), true);
  EXPECT_EQ(readWith(readFlag, Variable::kCopyRows, "0"), false);
  EXPECT_EQ(readWith(readText, Variable::kNode, "  "), std::nullopt);
}

TEST(Environment, NamesTheVariableAndTheValueThatItRefuses) {
  const auto expectRefused = [](auto read, Variable variable, std::initializer_list<const char*> values) {
    for (const char* value : values) {
      try {
        readWith(read, variable, value);
        ADD_FAILURE() << value << " was accepted";
      } catch (const Error& error) {
        EXPECT_EQ(std::string(error.what()).find(std::string(nameOf(variable)) + " is \"" + value + "\""), 0)
            << error.what();
      }
    }
  };
  expectRefused(readBytes, Variable::kHeapLimit, {"0", "-1", "1.5G", "8X", "G", "99999999999T"});
  expectRefused(readSeconds, Variable::kTimeout, {"0", "-3", "nan", "inf", "5m", "2,5"});
  expectRefused(readFlag, Variable::kCopyRows, {"2", "maybe"});
  expectRefused(readCount, Variable::kThreads, {"0", "two", "1.5", "99999999999"});
}

}  // namespace
}  // namespace crossdock
