#include "analyzer/cli/full_screen.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <string>

namespace fastmon {
namespace {

// The alternate screen, without a cursor, and with long lines cut instead of wrapped.
constexpr std::string_view kEnter = "\033[?1049h\033[?25l\033[?7l", kLeave = "\033[?7h\033[?25h\033[?1049l";

struct Binding {
  std::string_view typed;
  Keystroke stroke;
};

constexpr auto kBindings = std::to_array<Binding>({
    {"q", Keystroke::kQuit},
    {"Q", Keystroke::kQuit},
    {"\f", Keystroke::kRedraw},
    {"k", Keystroke::kUp},
    {"\033[A", Keystroke::kUp},
    {"\033OA", Keystroke::kUp},
    {"j", Keystroke::kDown},
    {"\033[B", Keystroke::kDown},
    {"\033OB", Keystroke::kDown},
    {"\033[5~", Keystroke::kPageUp},
    {"\033[6~", Keystroke::kPageDown},
    {" ", Keystroke::kPageDown},
    {"g", Keystroke::kHome},
    {"\033[H", Keystroke::kHome},
    {"\033[1~", Keystroke::kHome},
    {"G", Keystroke::kEnd},
    {"\033[F", Keystroke::kEnd},
    {"\033[4~", Keystroke::kEnd},
});

void send(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

std::vector<Keystroke> read_keys() {
  std::array<char, 256> buffer{};
  const ssize_t got = read(STDIN_FILENO, buffer.data(), buffer.size());
  if (got <= 0) return {Keystroke::kQuit};
  std::vector<Keystroke> strokes;
  for (std::string_view rest(buffer.data(), static_cast<size_t>(got)); !rest.empty();) {
    const auto* binding =
        std::ranges::find_if(kBindings, [&](const Binding& key) { return rest.starts_with(key.typed); });
    if (binding != kBindings.end()) strokes.push_back(binding->stroke);
    rest.remove_prefix(binding != kBindings.end() ? binding->typed.size() : 1);
  }
  return strokes;
}

}  // namespace

FullScreen::FullScreen() {
  sigset_t wanted;
  sigemptyset(&wanted);
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH}) sigaddset(&wanted, signal);
  pthread_sigmask(SIG_BLOCK, &wanted, &mask_before_);
  signals_ = signalfd(-1, &wanted, SFD_CLOEXEC);
  if (termios modes{}; tcgetattr(STDIN_FILENO, &modes) == 0) before_ = modes;
  enter();
}

FullScreen::~FullScreen() {
  leave();
  close(signals_);
  pthread_sigmask(SIG_SETMASK, &mask_before_, nullptr);
}

void FullScreen::enter() {
  if (before_) {
    termios modes = *before_;
    modes.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO);
    modes.c_cc[VMIN] = 1;
    modes.c_cc[VTIME] = 0;
    tcsetattr(STDIN_FILENO, TCSANOW, &modes);
  }
  send(kEnter);
}

void FullScreen::leave() {
  send(kLeave);
  if (before_) tcsetattr(STDIN_FILENO, TCSANOW, &*before_);
}

FullScreen::Size FullScreen::size() {
  winsize size{};
  const bool known = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 && size.ws_row > 0;
  return known ? Size{size.ws_col, size.ws_row} : Size{80, 24};
}

// Line by line, since clearing the whole screen flickers.
void FullScreen::draw(std::string_view lines) {
  std::string frame;
  for (size_t line = 1, last = size().lines; line <= last; ++line) {
    const size_t end = std::min(lines.find('\n'), lines.size());
    frame.append("\033[").append(std::to_string(line)).append("H\033[K").append(lines.substr(0, end));
    lines.remove_prefix(std::min(end + 1, lines.size()));
  }
  send(frame);
}

Keystroke FullScreen::take_signal() {
  signalfd_siginfo signal{};
  if (read(signals_, &signal, sizeof signal) < 0) return Keystroke::kQuit;
  if (signal.ssi_signo == SIGTSTP) {
    leave();
    std::raise(SIGSTOP);
    enter();
  }
  return signal.ssi_signo == SIGTSTP || signal.ssi_signo == SIGWINCH ? Keystroke::kRedraw : Keystroke::kQuit;
}

std::vector<Keystroke> FullScreen::wait(std::chrono::milliseconds most) {
  std::array<pollfd, 2> sources = {{{signals_, POLLIN, 0}, {before_ ? STDIN_FILENO : -1, POLLIN, 0}}};
  if (poll(sources.data(), sources.size(), static_cast<int>(most.count())) <= 0) return {};
  return sources[0].revents != 0 ? std::vector{take_signal()} : read_keys();
}

}  // namespace fastmon
