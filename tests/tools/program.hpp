#pragma once

// Runs the real program, and reads what it printed.

#include <gtest/gtest.h>
#include <sys/types.h>

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock::tools {

using Variables = std::map<std::string, std::string>;

/// A file that is removed with this object.
class TempFile {
 public:
  explicit TempFile(std::string_view content = "");
  TempFile(const TempFile&) = delete;
  TempFile& operator=(const TempFile&) = delete;
  ~TempFile();

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string read() const;

 private:
  std::string path_;
};

/// A folder that is removed with this object.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  [[nodiscard]] const std::string& path() const { return path_; }
  /// Makes the folders on the way, and returns the file's whole path.
  std::string write(const std::string& name, std::string_view content = "") const;

 private:
  std::string path_;
};

struct Ended {
  int exit = -1;  ///< 128 plus the signal, if one ended it.
  std::string out{};
  std::string err{};

  /// The value at a JSON pointer, strings without their quotes. Throws unless `out` is exactly one JSON value.
  [[nodiscard]] std::string at(const std::string& pointer) const;
  [[nodiscard]] double number(const std::string& pointer) const { return std::stod(at(pointer)); }
};

/// The program, with `arguments` split at spaces, and none of the variables that would change what it does.
class Program {
 public:
  explicit Program(const std::string& arguments, const Variables& variables = {});
  /// For words that hold spaces.
  Program(std::vector<std::string> words, const Variables& variables);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  [[nodiscard]] pid_t pid() const { return pid_; }
  /// Waits until it has `count` children, and returns them in the order of their ranks.
  [[nodiscard]] std::vector<pid_t> awaitChildren(std::size_t count) const;
  Ended wait();

 private:
  TempFile out_;
  TempFile err_;
  pid_t pid_;
};

inline Ended run(const std::string& arguments, const Variables& variables = {}) {
  return Program(arguments, variables).wait();
}

inline Ended runWords(const std::vector<std::string>& words, const Variables& variables = {}) {
  return Program(words, variables).wait();
}

/// Removes those variables from this process.
void forgetJobVariables();
/// What a launcher sets for one of `ranks` processes that meet at `port` on loopback.
[[nodiscard]] Variables launched(int rank, int ranks, int port);
[[nodiscard]] int freePort();

/// The text of a page such as "docs/doctor.md".
[[nodiscard]] std::string sourceFile(const std::string& name);

/// The message of the Error that `action` throws, or "".
[[nodiscard]] std::string errorOf(const std::function<void()>& action);
[[nodiscard]] ::testing::AssertionResult contains(const std::string& text, const std::string& part);
[[nodiscard]] int occurrences(const std::string& text, const std::string& part);
/// Polls for up to a minute.
[[nodiscard]] bool eventually(const std::function<bool()>& condition);

}  // namespace crossdock::tools
