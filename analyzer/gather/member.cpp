#include "analyzer/gather/member.h"

#include <future>

#include "analyzer/gather/partial_result.h"

namespace fastmon {
namespace {

// Signs of life let the leader tell a task that works for long from one that has stopped.
template <typename Task>
auto work_with_pulse(const TaskLink& leader, TaskLink::Duration pulse, Task task) {
  auto result = std::async(std::launch::async, task);
  while (result.wait_for(pulse) != std::future_status::ready) leader.send({});
  return result.get();
}

}  // namespace

void serve_leader(const TaskLink& leader, const std::vector<std::string>& paths,
                  TaskLink::Duration pulse) try {
  OwnDisk disk(paths);
  send_message(leader, work_with_pulse(leader, pulse, [&] { return disk.look(); }));
  for (;;) {
    const auto request = receive_message<TaskRequest>(leader);
    switch (request.kind) {
      case TaskRequest::kList:
        send_message(leader, work_with_pulse(leader, pulse, [&] { return disk.list(); }));
        break;
      case TaskRequest::kRead:
        send_outcomes(leader, work_with_pulse(leader, pulse,
                                              [&] { return disk.read(request.files, request.step_kernel); }));
        break;
      default:
        return;
    }
  }
} catch (const LinkError& error) {
  throw InputError(std::string("The task that prints the report ") + error.what() + ".");
}

}  // namespace fastmon
