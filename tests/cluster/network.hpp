#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "support/ranks.hpp"

namespace crossdock::test {

/// A program running in the background, killed when this goes or the test dies.
class Process {
 public:
  /// `setUp` runs in the child first. Only `variables` (NAME=VALUE), PATH and the test's library settings are set.
  Process(const std::vector<std::string>& command, const std::vector<std::string>& variables,
          const std::function<void()>& setUp);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  /// The exit code, or -1 after a signal. A process that hangs is killed.
  int wait();
  [[nodiscard]] std::string output() const;
  [[nodiscard]] std::string errors() const;

 private:
  int output_;
  int errors_;
  pid_t pid_;
  int status_ = -1;
};

/// Hosts that are network namespaces, each with a veth to a bridge in a namespace of its own. The namespaces have no
/// names, so nothing can collide, and the kernel removes them with their last process, however a test ends.
class Network {
 public:
  static constexpr const char* kIface = "wire0";

  explicit Network(int hosts);
  ~Network();
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  [[nodiscard]] static std::string ipv4(int host) { return "10.77.0." + std::to_string(host + 1); }
  [[nodiscard]] static std::string ipv6(int host) { return "fd77::" + std::to_string(host + 1); }

  /// Moves the calling thread, and the threads that it starts, to a host.
  void enter(int host) const;
  /// Nodes of these sizes, one on each host.
  [[nodiscard]] Cluster cluster(const std::vector<int>& nodeSizes) const;
  /// Silently drops everything between two hosts.
  void cut(int a, int b) const;

 private:
  int bridge_;
  std::vector<int> hosts_;
};

/// Gives the calling process an /etc/hosts of its own.
void replaceHostsFile(const std::string& lines);

}  // namespace crossdock::test
