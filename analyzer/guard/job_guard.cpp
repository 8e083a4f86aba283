#include "analyzer/guard/job_guard.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "analyzer/guard/file_calls.h"
#include "analyzer/guard/file_keeper.h"
#include "analyzer/read/input_error.h"

namespace fastmon {
namespace {

constexpr int kUnguarded = 126;

// Carries the filter's descriptor from the child to the parent, or else the reason why there is none.
struct Handover {
  int error = 0;
  iovec data{&error, sizeof error};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

void send_listener(int socket, int listener) {
  Handover handover{.error = listener < 0 ? errno : 0};
  cmsghdr* header = CMSG_FIRSTHDR(&handover.message);
  header->cmsg_len = CMSG_LEN(sizeof listener);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &listener, sizeof listener);
  if (listener < 0) handover.message.msg_controllen = 0;
  sendmsg(socket, &handover.message, MSG_NOSIGNAL);
}

int receive_listener(int socket) {
  Handover handover{.error = ESRCH};
  TEMP_FAILURE_RETRY(recvmsg(socket, &handover.message, MSG_CMSG_CLOEXEC));
  const cmsghdr* header = CMSG_FIRSTHDR(&handover.message);
  if (handover.error != 0 || header == nullptr) {
    throw InputError(std::string("cannot guard your files from the script (seccomp: ") +
                     std::strerror(handover.error) +
                     "). That needs Linux 5.9 or later, outside sandboxes that filter calls in the same way. "
                     "--unguarded runs the script with nothing to stop it from overwriting a checkpoint");
  }
  int listener = -1;
  std::memcpy(&listener, CMSG_DATA(header), sizeof listener);
  return listener;
}

std::string some_of(const std::vector<std::string>& paths) {
  constexpr size_t kShown = 3;
  std::string text;
  for (size_t i = 0; i < std::min(paths.size(), kShown); ++i) text += (i > 0 ? ", " : "") + paths[i];
  return paths.size() > kShown ? text + " and " + std::to_string(paths.size() - kShown) + " more" : text;
}

}  // namespace

struct JobGuard::State {
  explicit State(GuardOptions options) : keeper(std::move(options)) {}

  ~State() {
    for (const int descriptor : {sockets[0], sockets[1], listener, quit}) close(descriptor);
  }

  void answer_calls() {
    pollfd events[] = {{listener, POLLIN, 0}, {quit, POLLIN, 0}};
    while (TEMP_FAILURE_RETRY(poll(events, 2, -1)) > 0 && events[1].revents == 0) {
      if ((events[0].revents & POLLIN) == 0) return;  // No process is left.
      answer_file_call(listener, keeper.hides_changes(), [&](const FileCall& call) {
        const CallAnswer answer = keeper.answer(call);
        if (answer.kind == CallAnswer::kHold) {
          const std::lock_guard lock(mutex);
          stopped_at = keeper.stopped_at();
        }
        return answer;
      });
    }
  }

  FileKeeper keeper;
  int sockets[2] = {-1, -1};  // The parent's and the child's.
  int listener = -1;
  int quit = eventfd(0, EFD_CLOEXEC);
  std::thread thread;
  std::mutex mutex;
  std::optional<std::string> stopped_at;
};

JobGuard::JobGuard(GuardOptions options) : state_(std::make_unique<State>(std::move(options))) {
  if (state_->quit < 0 || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, state_->sockets) != 0) {
    throw InputError(std::string("cannot guard your files from the script: ") + std::strerror(errno));
  }
}

JobGuard::~JobGuard() {
  if (state_->thread.joinable()) finish();
}

void JobGuard::confine() {
  const int listener = install_file_filter();
  send_listener(state_->sockets[1], listener);
  if (listener < 0) _exit(kUnguarded);
  close(listener);
}

void JobGuard::serve() {
  close(std::exchange(state_->sockets[1], -1));
  state_->listener = receive_listener(state_->sockets[0]);
  sigset_t all, before;  // Signals are for the thread that waits for the job.
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  state_->thread = std::thread(&State::answer_calls, state_.get());
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

std::optional<std::string> JobGuard::stopped_at() const {
  const std::lock_guard lock(state_->mutex);
  return state_->stopped_at;
}

GuardOutcome JobGuard::finish() {
  eventfd_write(state_->quit, 1);
  if (state_->thread.joinable()) state_->thread.join();
  close(std::exchange(state_->listener, -1));
  return state_->keeper.finish();
}

std::vector<std::string> guard_notes(const GuardOutcome& outcome) {
  std::vector<std::string> notes;
  if (outcome.stopped_at)
    notes.push_back("The script was stopped before saving " + *outcome.stopped_at + ".");
  if (!outcome.discarded.empty()) {
    notes.push_back("Saves that came too early to stop at were discarded: " + some_of(outcome.discarded) +
                    ".");
  }
  if (!outcome.kept.empty()) {
    notes.push_back("Existing files that the script wrote to, moved or deleted were left as they were: " +
                    some_of(outcome.kept) + ".");
  }
  if (!outcome.refused.empty()) {
    notes.push_back("Files over 1 GiB may only be opened for reading, so the script was refused " +
                    some_of(outcome.refused) + ".");
  }
  if (!outcome.added.empty()) {
    notes.push_back("New files that the script wrote stay, and may hold meaningless values: " +
                    some_of(outcome.added) + ".");
  }
  return notes;
}

}  // namespace fastmon
