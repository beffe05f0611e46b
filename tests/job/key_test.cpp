

#include <gmock/gmock.h>
#include <sys/stat.h>

#include <future>

#include "common/job/rendezvous.hpp"

namespace crossdock::tools::job {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Key : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "key-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    home_ = name;
  }
  void TearDown() override { fs::remove_all(home_); }

  fs::path home_;
};

TEST_F(Key, IsMadeOnceByManyAndIsPrivate) {
  std::vector<std::future<std::string>> keys(8);
  for (auto& key : keys) key = std::async(std::launch::async, keyIn, home_ / "a");
  const std::string first = keyIn(home_ / "a");
  for (auto& key : keys) EXPECT_EQ(key.get(), first);
  EXPECT_THAT(first, testing::MatchesRegex("[0-9a-f]{64}"));
  EXPECT_NE(keyIn(home_ / "b"), first);
  EXPECT_EQ(fs::status(home_ / "a/key").permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(std::distance(fs::directory_iterator(home_ / "a"), {}), 1);
}

TEST_F(Key, ThatOthersCanReadOrThatIsShortIsRefused) {
  const auto read = [&] { return keyIn(home_); };
  read();
  chmod((home_ / "key").c_str(), 0640);
  EXPECT_THAT(read, ThrowsMessage<Error>(HasSubstr("is not yours alone; delete it")));
  chmod((home_ / "key").c_str(), 0600);
  fs::resize_file(home_ / "key", 3);
  EXPECT_THAT(read, ThrowsMessage<Error>(HasSubstr("is too short")));
}

}  // namespace
}  // namespace crossdock::tools::job
