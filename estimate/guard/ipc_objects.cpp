#include "estimate/guard/ipc_objects.h"

#include <sys/ipc.h>
#include <sys/syscall.h>

#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

constexpr int kNoCommand = -1;

struct IpcKind {
  int get, flags_index, control, command_index;
};

constexpr IpcKind kIpcKinds[] = {
    {SYS_shmget, 2, SYS_shmctl, 1}, {SYS_semget, 2, SYS_semctl, 2}, {SYS_msgget, 1, SYS_msgctl, 1}};

constexpr std::pair<int, int> kIpcUses[] = {{SYS_shmat, SYS_shmget},
                                            {SYS_semop, SYS_semget},
                                            {SYS_semtimedop, SYS_semget},
                                            {SYS_msgsnd, SYS_msgget},
                                            {SYS_msgrcv, SYS_msgget}};

}  // namespace

IpcObjects::~IpcObjects() {
  static_assert(IPC_RMID == 0, "so it is the command wherever that stands");
  for (const IpcKind& kind : kIpcKinds) {
    for (const auto& [id, object] : objects_[kind.get]) {
      if (!object.removed) syscall(kind.control, id, 0, 0, 0);
    }
  }
}

void IpcObjects::add_routes(Routes& routes) {
  for (const IpcKind& kind : kIpcKinds) {
    routes.push_back({kind.get, [this, kind](const Call& call) { return get(call, kind.flags_index); }});
    routes.push_back(
        {kind.control, [this, kind](const Call& call) { return use(call, kind.get, kind.command_index); }});
  }
  for (const std::pair<int, int>& one : kIpcUses)
    routes.push_back(
        {one.first, [this, one](const Call& call) { return use(call, one.second, kNoCommand); }});
}

Answer IpcObjects::get(const Call& call, int flags_index) {
  const key_t key = call.integer(0);
  const int flags = call.integer(flags_index);
  std::map<int, Object>& objects = objects_[call.number()];
  if (key != IPC_PRIVATE) {
    for (const auto& [id, object] : objects) {
      if (object.key != key || object.removed) continue;
      return (flags & IPC_CREAT) != 0 && (flags & IPC_EXCL) != 0 ? Answer::error(EEXIST) : Answer::result(id);
    }
    if ((flags & IPC_CREAT) == 0) return Answer::error(ENOENT);
  }
  const auto id =
      static_cast<int>(checked(syscall(call.number(), IPC_PRIVATE, call.argument(1), call.argument(2))));
  objects[id] = {key};
  return Answer::result(id);
}

// A removed segment can still be attached while a process holds it.
Answer IpcObjects::use(const Call& call, int getter, int command_index) {
  const auto found = objects_[getter].find(call.integer(0));
  if (found == objects_[getter].end()) return Answer::error(EINVAL);
  if (command_index != kNoCommand && call.integer(command_index) == IPC_RMID) found->second.removed = true;
  return Answer::allow();
}

}  // namespace fastmon::guard
