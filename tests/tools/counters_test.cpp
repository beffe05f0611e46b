#include "common/machine/counters.hpp"

#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>

namespace crossdock::tools {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class Counters : public testing::Test {
 protected:
  ~Counters() override { fs::remove_all(root_); }

  void write(const std::string& path, const std::string& text) {
    fs::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }
  void writePort(const std::string& device, const std::string& counter, const std::string& text, int port = 1) {
    write("sys/class/infiniband/" + device + "/ports/" + std::to_string(port) + "/" + counter, text);
  }
  CounterReading read(const std::string& device) { return readCounters({device}, root_ / "sys").at(0); }

  const fs::path root_ = fs::temp_directory_path() / ("crossdock-counters-" + std::to_string(getpid()));
};

TEST_F(Counters, SumsTheEfaFamiliesThatExist) {
  writePort("rdmap0s6", "hw_counters/rx_bytes", "50000\n");
  writePort("rdmap0s6", "hw_counters/rdma_write_bytes", "5000000000\n");
  EXPECT_EQ(read("rdmap0s6").bytesSent, 5000000000U);
  writePort("rdmap0s6", "hw_counters/tx_bytes", "1\n");
  writePort("rdmap0s6", "hw_counters/send_bytes", "20\n");
  writePort("rdmap0s6", "hw_counters/rdma_read_resp_bytes", "300\n");
  EXPECT_EQ(read("rdmap0s6").bytesSent, 5000000321U);
  EXPECT_THAT(read("rdmap0s6").source, HasSubstr("rdma_read_resp_bytes"));
}

TEST_F(Counters, CountsInfinibandWordsAsFourBytesOnEveryPort) {
  writePort("mlx5_0", "hw_counters/out_of_sequence", "9\n");
  writePort("mlx5_0", "counters/port_xmit_data", "100\n");
  writePort("mlx5_0", "counters/port_xmit_data", "1\n", 2);
  EXPECT_EQ(read("mlx5_0").bytesSent, 404U);
}

TEST_F(Counters, ZeroIsAReadingAndMissingIsNot) {
  writePort("idle", "hw_counters/tx_bytes", "0\n");
  EXPECT_EQ(read("idle").bytesSent, 0U);
  writePort("hidden", "rate", "100 Gb/sec\n");
  for (const char* device : {"hidden", "absent", "", "../infiniband/idle"}) {
    EXPECT_EQ(read(device).bytesSent, std::nullopt) << device;
    EXPECT_NE(read(device).source, "");
  }
}

TEST_F(Counters, OneUnreadableTermSpoilsTheSum) {
  writePort("efa", "hw_counters/tx_bytes", "7\n");
  for (const char* bad : {"", "N/A (no PMA)\n", "-1\n", "12x\n", "99999999999999999999\n"}) {
    writePort("efa", "hw_counters/send_bytes", bad);
    EXPECT_EQ(read("efa").bytesSent, std::nullopt) << bad;
    EXPECT_THAT(read("efa").source, HasSubstr("send_bytes"));
  }
}

TEST_F(Counters, InterfacesAreThoseOfOurOwnNamespace) {
  write("sys/class/net/eth0/statistics/tx_bytes", "111\n");
  write("sys/class/net/outer/statistics/tx_bytes", "222\n");
  EXPECT_EQ(read("eth0").bytesSent, 111U);

  write("proc/thread-self/net/dev",
        "Inter-|   Receive |  Transmit\n face |bytes packets|bytes packets\n"
        " eth01: 1 2 3 4 5 6 7 8 9 10\n  eth0:12345678901 2 3 4 5 6 7 8 333 10\n   cut: 1 2\n");
  EXPECT_EQ(read("eth0").bytesSent, 333U);
  EXPECT_EQ(read("eth0:1").bytesSent, 333U);
  EXPECT_EQ(read("outer").bytesSent, std::nullopt);
  EXPECT_EQ(read("cut").bytesSent, std::nullopt);
}

TEST_F(Counters, ReadsTheRealLoopback) { EXPECT_NE(readCounters({"lo"}).at(0).bytesSent, std::nullopt); }

}  // namespace
}  // namespace crossdock::tools
