#pragma once

#include <string>

namespace crossdock::tools {

/// Replaces the one line on standard error that says what a long command is doing; an empty one erases it, as say()
/// does. It writes nothing unless that is a terminal with this program in its foreground.
void showProgress(std::string line);

/// Shows the stages of some work, and erases the last.
class Progress {
 public:
  /// In a job, enable it on one rank only.
  explicit Progress(bool enabled = true) : enabled_(enabled) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { begin(""); }

  void begin(const std::string& stage) const {
    if (enabled_) showProgress(stage);
  }

 private:
  bool enabled_;
};

}  // namespace crossdock::tools
