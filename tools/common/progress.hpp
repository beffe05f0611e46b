#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace crossdock::tools {

/// One line on standard error that says how far a long command has come. It writes nothing unless that is a terminal
/// with this program in its foreground. It starts no thread, so its owner may fork, and it never runs beside a
/// measurement. say() erases the line; erase it yourself before writing to standard output.
class Progress {
 public:
  /// In a job, enable it on one rank only.
  explicit Progress(bool enabled = true);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { erase(); }

  /// Shows at once that a stage has begun.
  void begin(std::string stage);
  /// Adds a bar for the `fraction` of the stage that is done, the time left, and `detail`. Cheap enough for a loop: it
  /// redraws ten times a second at most.
  void advance(double fraction, std::string_view detail = "");
  /// The line comes back with the next change.
  void erase();

 private:
  using Clock = std::chrono::steady_clock;

  void draw(std::string line);

  bool enabled_;
  bool visible_ = false;
  std::string stage_;
  Clock::time_point begunAt_;
  Clock::time_point drawnAt_;
};

/// What takes a line of progress off standard error, whichever process drew it. Empty where none can be drawn.
[[nodiscard]] std::string_view progressEraser();

}  // namespace crossdock::tools
