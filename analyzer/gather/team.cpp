#include "analyzer/gather/team.h"

#include <sys/resource.h>
#include <unistd.h>

#include <charconv>
#include <list>
#include <thread>

#include "analyzer/infer/hash.h"
#include "analyzer/pack/packed_rank.h"

namespace fastmon {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr auto kLook = 5ms;  // Between two looks for a greeting.

// Each side shows that it knows the job. Messages list their fields by position, so the releases must agree.
std::string password(const TaskPlace& place, const char* role) {
  const uint64_t job = std::hash<std::string>()(role + place.job + FASTMON_VERSION);
  return role + std::to_string(hash_of(job, place.count, sizeof(PackedRank), sizeof(Step))) + " ";
}

LinkAddress on_this_machine(const TaskPlace& place) {
  return {.local_name = "fastmon-" + std::to_string(hash_of(std::hash<std::string>()(place.job), geteuid()))};
}

std::vector<LinkAddress> addresses_of(const TaskPlace& place) {
  if (place.hosts.empty()) return {on_this_machine(place)};
  std::vector<LinkAddress> addresses;
  addresses.reserve(place.hosts.size());
  for (const std::string& host : place.hosts) addresses.push_back({host, place.port});
  return addresses;
}

// The leader speaks first, so nothing is sent to another program that happens to have the port.
std::optional<TaskLink> join(const LinkAddress& address, const TaskPlace& place) try {
  std::optional<TaskLink> link = TaskLink::connect(address);
  if (!link) return std::nullopt;
  std::optional<std::string> greeting;
  for (const auto deadline = Clock::now() + place.wait;
       !(greeting = link->take_greeting()) && Clock::now() < deadline;)
    std::this_thread::sleep_for(kLook);
  if (greeting != password(place, "leader")) return std::nullopt;
  link->send(password(place, "task") + std::to_string(place.index));
  link->set_patience(0s);
  return link;
} catch (const LinkError&) {
  return std::nullopt;
}

void greet(TaskLink link, const TaskPlace& place, std::list<TaskLink>& callers) try {
  link.set_patience(6 * place.wait);
  link.send(password(place, "leader"));
  callers.push_back(std::move(link));
} catch (const LinkError&) {
  return;
}

// False while the caller has yet to answer. Only a task of this job gets into the team.
bool hear(TaskLink& caller, const TaskPlace& place, Team& team) try {
  const std::optional<std::string> answer = caller.take_greeting();
  if (!answer) return false;
  const std::string expected = password(place, "task");
  int index = -1;
  if (answer->starts_with(expected))
    std::from_chars(answer->data() + expected.size(), answer->data() + answer->size(), index);
  if (index >= 0 && index < place.count && index != place.index)
    team.members.try_emplace(index, std::move(caller));
  return true;
} catch (const LinkError&) {
  return true;
}

// Waits for as long as tasks keep coming, and for no single caller, which may be a port scanner.
Team lead(const TaskLink& listener, const TaskPlace& place, TaskLink::Duration wait) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  Team team;
  std::list<TaskLink> callers;
  for (auto deadline = Clock::now() + wait;
       std::ssize(team.members) + 1 < place.count && Clock::now() < deadline;) {
    if (std::optional<TaskLink> link = listener.accept(kLook)) greet(std::move(*link), place, callers);
    const size_t before = team.members.size();
    callers.remove_if([&](TaskLink& caller) { return hear(caller, place, team); });
    if (team.members.size() > before) deadline = Clock::now() + wait;
  }
  return team;
}

std::optional<TaskLink> find_leader(const std::vector<LinkAddress>& addresses, const TaskPlace& place,
                                    TaskLink::Duration wait) {
  const auto deadline = Clock::now() + wait;
  for (auto pause = 5ms;; pause = std::min(2 * pause, 250ms)) {
    for (const LinkAddress& address : addresses) {
      if (std::optional<TaskLink> link = join(address, place)) return link;
    }
    if (Clock::now() >= deadline) return std::nullopt;
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace

Team form_team(const TaskPlace& place) {
  if (place.index == 0) {
    if (const std::optional<TaskLink> listener = TaskLink::listen(addresses_of(place).back()))
      return lead(*listener, place, place.wait);
  }
  if (std::optional<TaskLink> leader = find_leader(addresses_of(place), place, place.wait))
    return {std::move(leader)};
  if (const std::optional<TaskLink> listener = TaskLink::listen(on_this_machine(place)))
    return lead(*listener, place, std::min<TaskLink::Duration>(place.wait, 2s));
  // The task that took the name may not listen yet.
  return {find_leader({on_this_machine(place)}, place, 1s)};
}

}  // namespace fastmon
