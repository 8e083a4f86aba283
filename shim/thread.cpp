#include "shim/thread.h"

#include <pthread.h>
#include <sched.h>

#include <cfenv>
#include <clocale>
#include <csignal>
#include <memory>
#include <system_error>

#include "shim/leak_check.h"

namespace fastmon::shim {
namespace {

constexpr size_t kStackBytes = size_t{8} << 20;

struct Task {
  const char* name;
  std::function<void()> work;
};

// A batch thread gets its share of the processor, but on waking does not push the job's thread off its core.
void wake_gently() {
  const sched_param none{};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &none);
}

void* run(void* argument) {
  const NoLeakCheck no_leak_check;
  const std::unique_ptr<Task> task(static_cast<Task*>(argument));
  pthread_setname_np(pthread_self(), task->name);
  wake_gently();
  std::fesetenv(FE_DFL_ENV);
  uselocale(newlocale(LC_ALL_MASK, "C", nullptr));
  task->work();
  return nullptr;
}

}  // namespace

clockid_t start_thread(const char* name, std::function<void()> work) {
  auto task = std::make_unique<Task>(Task{name, std::move(work)});
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  // A thread starts with the signal mask of the one that made it.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, run, task.get());
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_attr_destroy(&attributes);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start a thread");
  [[maybe_unused]] const auto* now_the_threads = task.release();
  clockid_t processor_time{};
  pthread_getcpuclockid(thread, &processor_time);
  pthread_detach(thread);
  return processor_time;
}

}  // namespace fastmon::shim
