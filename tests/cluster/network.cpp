#include "cluster/network.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <system_error>

namespace crossdock::test {
namespace {

constexpr double kWatchdogSeconds = 90;

int checked(int result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

std::string pathOf(int fd) { return fmt::format("/proc/{}/fd/{}", getpid(), fd); }

std::string contentsOf(int fd) {
  std::ostringstream text;
  text << std::ifstream(pathOf(fd)).rdbuf();
  return text.str();
}

std::vector<char*> pointersTo(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (std::size_t i = 0; i < texts.size(); ++i) pointers[i] = texts[i].data();
  return pointers;
}

[[noreturn]] void execute(std::vector<std::string> command, std::vector<std::string> variables) {
  for (const char* name : {"PATH", "LD_LIBRARY_PATH", "CROSSDOCK_LIBFABRIC", "ASAN_OPTIONS", "LSAN_OPTIONS"}) {
    if (const char* value = std::getenv(name)) variables.push_back(fmt::format("{}={}", name, value));
  }
  execvpe(command[0].c_str(), pointersTo(command).data(), pointersTo(variables).data());
  throw std::system_error(errno, std::generic_category(), command[0]);
}

void enterNamespace(int fd) { checked(setns(fd, CLONE_NEWNET), "setns"); }

int makeNamespace() {
  const auto current = [] { return checked(open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC), "open"); };
  const int home = current();
  checked(unshare(CLONE_NEWNET), "unshare, which needs root");
  const int made = current();
  enterNamespace(home);
  close(home);
  return made;
}

void runIn(int space, const std::string& script) {
  Process shell({"sh", "-ec", script}, {}, [&] { enterNamespace(space); });
  if (shell.wait() != 0) throw std::runtime_error(script + "\nfailed: " + shell.errors());
}

}  // namespace

Process::Process(const std::vector<std::string>& command, const std::vector<std::string>& variables,
                 const std::function<void()>& setUp)
    : output_(checked(memfd_create("output", MFD_CLOEXEC), "memfd_create")),
      errors_(checked(memfd_create("errors", MFD_CLOEXEC), "memfd_create")),
      pid_(checked(fork(), "fork")) {
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(output_, STDOUT_FILENO);
  dup2(errors_, STDERR_FILENO);
  try {
    setUp();
    execute(command, variables);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  _exit(127);
}

Process::~Process() {
  if (pid_ != 0 && kill(pid_, SIGKILL) == 0) waitpid(pid_, nullptr, 0);
  close(output_);
  close(errors_);
}

int Process::wait() {
  int status = 0;
  if (pid_ != 0 && eventually([&] { return waitpid(pid_, &status, WNOHANG) != 0; }, kWatchdogSeconds)) {
    pid_ = 0;
    if (WIFEXITED(status)) status_ = WEXITSTATUS(status);
  }
  return status_;
}

std::string Process::output() const { return contentsOf(output_); }

std::string Process::errors() const { return contentsOf(errors_); }

Network::Network(int hosts) : bridge_(makeNamespace()) {
  std::string wiring = "ip link add switch up type bridge\n";
  for (int host = 0; host < hosts; ++host) {
    hosts_.push_back(makeNamespace());
    wiring += fmt::format("ip link add port{} up master switch type veth peer name {} netns {}\n", host, kIface,
                          pathOf(hosts_.back()));
  }
  runIn(bridge_, wiring);
  for (int host = 0; host < hosts; ++host) {
    // The kernel marks a link as running up to a second after it is up, and libfabric ignores it until then.
    runIn(hosts_[host], fmt::format("ip link set lo up\n"
                                    "ip address add {1}/24 dev {0}\n"
                                    "[ ! -e /proc/net/if_inet6 ] || ip address add {2}/64 dev {0} nodad\n"
                                    "ip link set {0} up\n"
                                    "until ip link show {0} | grep -q 'state UP'; do sleep 0.05; done\n",
                                    kIface, ipv4(host), ipv6(host)));
  }
  runIn(bridge_, fmt::format("until [ $(bridge link | grep -c forwarding) = {} ]; do sleep 0.05; done", hosts));
}

Network::~Network() {
  for (const int host : hosts_) close(host);
  close(bridge_);
}

void Network::enter(int host) const { enterNamespace(hosts_.at(host)); }

Cluster Network::cluster(const std::vector<int>& nodeSizes) const {
  Cluster cluster = Cluster::of(nodeSizes);
  cluster.iface = kIface;
  cluster.setUp = [this, hostOf = cluster.nodeOfRank](int rank) { enter(hostOf[rank]); };
  cluster.watchdogSeconds = kWatchdogSeconds;
  return cluster;
}

void Network::cut(int a, int b) const {
  runIn(bridge_, fmt::format("nft 'add table bridge faults;"
                             " add chain bridge faults cuts {{ type filter hook forward priority 0; }};"
                             " add rule bridge faults cuts iifname port{0} oifname port{1} drop;"
                             " add rule bridge faults cuts iifname port{1} oifname port{0} drop'",
                             a, b));
}

void replaceHostsFile(const std::string& lines) {
  checked(unshare(CLONE_NEWNS), "unshare");
  checked(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "mount");
  std::string path = "/tmp/crossdock-hosts-XXXXXX";
  close(checked(mkstemp(path.data()), "mkstemp"));
  std::ofstream(path) << lines;
  const int mounted = mount(path.c_str(), "/etc/hosts", nullptr, MS_BIND, nullptr);
  unlink(path.c_str());
  checked(mounted, "mount");
}

}  // namespace crossdock::test
