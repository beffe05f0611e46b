#include "base/resources.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

namespace crossdock::base {
namespace {

class FakeMachine : public testing::Test {
 protected:
  FakeMachine() { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"); }
  ~FakeMachine() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  std::filesystem::path root_ =
      std::filesystem::path(testing::TempDir()) / ("crossdock-machine-" + std::to_string(getpid()));
};

TEST_F(FakeMachine, WithoutLimitsHasItsFreeMemoryAndNoQuota) {
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.current", "5\n");
  write("sys/fs/cgroup/job/memory.max", "max\n");
  write("sys/fs/cgroup/job/cpu.max", "max 100000\n");
  EXPECT_EQ(availableMemory(root_), 8000 * 1024);
  EXPECT_EQ(cpuQuota(root_), std::nullopt);
}

TEST_F(FakeMachine, AnAncestorsLimitCountsAndItsFileCacheDoesNot) {
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/memory.max", "1000\n");
  write("sys/fs/cgroup/pod/memory.current", "700\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 400\nactive_file 100\ninactive_file 200\n");
  write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  write("sys/fs/cgroup/pod/job/cpu.max", "400000 100000\n");
  EXPECT_EQ(availableMemory(root_), 600);
  EXPECT_EQ(cpuQuota(root_), 2.5);
}

TEST_F(FakeMachine, ReadsVersionOneCgroups) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:memory:/job\n1:cpu,cpuacct:/job\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "3000\n");
  write("sys/fs/cgroup/memory/job/memory.stat", "inactive_file 1\ntotal_inactive_file 1000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(availableMemory(root_), 3000);
  EXPECT_EQ(cpuQuota(root_), 0.5);
}

}  // namespace
}  // namespace crossdock::base
