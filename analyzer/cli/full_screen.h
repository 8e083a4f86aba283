// Takes the terminal over, and gives it back as it was: at the end, on a signal, and for Ctrl-Z.
#pragma once

#include <termios.h>

#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace fastmon {

enum class Keystroke : uint8_t { kQuit, kRedraw, kUp, kDown, kPageUp, kPageDown, kHome, kEnd };

// Make it before any thread, so that all of them leave its signals to it.
class FullScreen {
 public:
  FullScreen();
  FullScreen(const FullScreen&) = delete;
  FullScreen& operator=(const FullScreen&) = delete;
  ~FullScreen();

  struct Size {
    size_t columns, lines;
  };

  static Size size();
  static void draw(std::string_view lines);

  // Empty once the time is up. A resize is kRedraw, and Ctrl-C or a closed terminal kQuit.
  std::vector<Keystroke> wait(std::chrono::milliseconds most);

 private:
  void enter();
  void leave();
  Keystroke take_signal();

  std::optional<termios> before_;  // Absent where stdin is no terminal.
  sigset_t mask_before_{};
  int signals_ = -1;
};

}  // namespace fastmon
