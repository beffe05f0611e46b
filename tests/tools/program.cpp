#include "program.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>
#include <thread>
#include <utility>

#include "crossdock/error.hpp"

namespace crossdock::tools {
namespace {

std::string contentOf(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::vector<std::string> wordsOf(const std::string& arguments) {
  std::istringstream in(arguments);
  return {std::istream_iterator<std::string>(in), {}};
}

}  // namespace

TempFile::TempFile(std::string_view content) : path_(::testing::TempDir() + "crossdock-XXXXXX") {
  close(mkstemp(path_.data()));
  std::ofstream(path_, std::ios::binary) << content;
}

TempFile::~TempFile() { unlink(path_.c_str()); }

std::string TempFile::read() const { return contentOf(path_); }

TempFolder::TempFolder() : path_(::testing::TempDir() + "crossdock-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string TempFolder::write(const std::string& name, std::string_view content) const {
  const std::filesystem::path file = path_ + "/" + name;
  std::filesystem::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << content;
  return file;
}

std::string Ended::at(const std::string& pointer) const {
  const nlohmann::json value = nlohmann::json::parse(out).at(nlohmann::json::json_pointer(pointer));
  return value.is_string() ? value.get<std::string>() : value.dump();
}

Program::Program(const std::string& arguments, const Variables& variables) : Program(wordsOf(arguments), variables) {}

Program::Program(std::vector<std::string> words, const Variables& variables) : pid_(fork()) {
  if (pid_ < 0) throw std::runtime_error("cannot fork");
  if (pid_ > 0) return;
  std::string program = CROSSDOCK_PROGRAM;
  std::vector<char*> argv{program.data()};
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  forgetJobVariables();
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  dup2(open(out_.path().c_str(), O_WRONLY | O_APPEND | O_CLOEXEC), STDOUT_FILENO);
  dup2(open(err_.path().c_str(), O_WRONLY | O_APPEND | O_CLOEXEC), STDERR_FILENO);
  execv(argv[0], argv.data());
  _exit(127);
}

Program::~Program() {
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::vector<pid_t> Program::awaitChildren(std::size_t count) const {
  std::vector<pid_t> children;
  const bool found = eventually([&] {
    std::ifstream list("/proc/" + std::to_string(pid_) + "/task/" + std::to_string(pid_) + "/children");
    children.assign(std::istream_iterator<pid_t>(list), {});
    return children.size() == count;
  });
  if (!found) throw std::runtime_error("the ranks did not start: " + err_.read());
  return children;
}

Ended Program::wait() {
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), out_.read(), err_.read()};
}

void forgetJobVariables() {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    for (const char* prefix :
         {"CROSSDOCK_", "EP_",       "NNODES=",  "NUM_NODES=",    "GPUS_PER_NODE=", "RANK=",   "WORLD_SIZE=",
          "LOCAL_",     "GROUP_",    "MASTER_",  "TORCHELASTIC_", "SLURM_",         "OMPI_",   "PMI",
          "NCCL_",      "OFI_NCCL_", "NVSHMEM_", "UCX_",          "NVTE_",          "CUBLAS_", "TRITON_"}) {
      if (text.starts_with(prefix)) names.emplace_back(text.substr(0, text.find('=')));
    }
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

Variables launched(int rank, int ranks, int port) {
  return {{"RANK", std::to_string(rank)},           {"LOCAL_RANK", std::to_string(rank)},
          {"WORLD_SIZE", std::to_string(ranks)},    {"CROSSDOCK_RENDEZVOUS", "127.0.0.1:" + std::to_string(port)},
          {"CROSSDOCK_TOKEN", "not-to-be-printed"}, {"CROSSDOCK_IFACE", "lo"}};
}

int freePort() {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  const int holder = socket(AF_INET, SOCK_STREAM, 0);
  EXPECT_EQ(bind(holder, reinterpret_cast<sockaddr*>(&address), size), 0);
  getsockname(holder, reinterpret_cast<sockaddr*>(&address), &size);
  close(holder);
  return ntohs(address.sin_port);
}

std::string sourceFile(const std::string& name) { return contentOf(CROSSDOCK_SOURCE "/" + name); }

std::string errorOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

::testing::AssertionResult contains(const std::string& text, const std::string& part) {
  return ::testing::AssertionResult(occurrences(text, part) > 0) << "looked for \"" << part << "\" in:\n" << text;
}

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

bool eventually(const std::function<bool()>& condition) {
  for (int attempt = 0; attempt < 6000; ++attempt) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

}  // namespace crossdock::tools
