#include "shim/record/recorder.h"

#include <pthread.h>
#include <sys/prctl.h>

#include <string_view>

#include "shim/capture/driver.h"
#include "shim/decode/cudnn_graph.h"
#include "shim/session.h"

namespace fastmon::shim {

[[gnu::tls_model("initial-exec")]] constinit thread_local ThreadState this_thread{};
constinit Recorder recorder;

CallId new_block_of_call_ids() {
  static std::atomic<CallId> blocks{0};
  constexpr CallId kBlocks = UINT32_MAX / kCallIdsInBlock;
  return blocks.fetch_add(1, std::memory_order_relaxed) % kBlocks * kCallIdsInBlock + 1;
}

void meet_thread() {
  const KeepErrno keep_errno;
  // Unlike a thread_local's destructor, a key's runs again if the thread records after it, and never at exit.
  static const pthread_key_t key = [] {
    pthread_key_t created = PTHREAD_KEYS_MAX;
    pthread_key_create(&created, [](void*) {
      if (this_thread.cursor.chunk != nullptr) recorder.buffers.load()->close(this_thread.cursor);
      delete this_thread.group;
      delete this_thread.cudnn;
      this_thread = {};
    });
    return created;
  }();
  pthread_setspecific(key, &this_thread);

  static std::atomic<uint16_t> threads{0};
  char name[16] = {};
  prctl(PR_GET_NAME, name);
  this_thread.id = threads.fetch_add(1, std::memory_order_relaxed);
  this_thread.phase = std::string_view(name).starts_with("pt_autograd") ? Phase::kBackward : Phase::kUnknown;
  this_thread.known = true;
}

void LibraryCall::announce_on_current_device() { announce(current_device()); }

}  // namespace fastmon::shim
