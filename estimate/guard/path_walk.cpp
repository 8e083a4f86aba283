// Follows a path through the overlay, name by name, as the kernel would if the job's changes were real.
#include <fcntl.h>

#include "estimate/guard/overlay.h"
#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

std::string_view take_first_name(std::string_view& path) {
  path.remove_prefix(std::min(path.find_first_not_of('/'), path.size()));
  const std::string_view name = path.substr(0, path.find('/'));
  path.remove_prefix(std::min(path.find_first_not_of('/', name.size()), path.size()));
  return name;
}

// The process of a path under /proc, or 0.
pid_t process_in(const std::string& path) {
  constexpr std::string_view kProc = "/proc/";
  return path.starts_with(kProc) ? static_cast<pid_t>(std::strtol(&path[kProc.size()], nullptr, 10)) : 0;
}

}  // namespace

std::string Overlay::seen_as(const std::string& real) const {
  if (is_within(real, store_)) return real == store_ ? "/" : real.substr(store_.size());
  if (moved_.empty() || !real.starts_with('/') || is_within(real, scratch_)) return real;
  for (std::string origin = real; origin != "/"; origin = parent_of(origin)) {
    if (const auto found = moved_.find(origin); found != moved_.end())
      return found->second + real.substr(origin.size());
  }
  return real;
}

Place Overlay::enter(const Place& folder, std::string_view name) {
  Place place{.path = join(folder.path, name), .layer = folder.layer};
  if (place.path == store_) {  // The job may come back with a stored path, as from /proc/self/maps.
    place = at("/");
    place.reached = folder.reached.empty() ? "" : store_;
    return place;
  }
  if (folder.change != nullptr) {
    if (const auto found = folder.change->entries.find(name); found != folder.change->entries.end())
      place.change = &found->second;
  }
  if (place.path == scratch_) {
    place.layer = Place::kOpen;
    place.real = scratch_;
  } else if (place.change == nullptr) {
    place.real = join(folder.real, name);
  } else {
    place.layer = place.change->origin.empty() ? Place::kStored : Place::kOriginal;
    place.real = place.change->origin.empty() ? stored_path(place.path) : place.change->origin;
  }
  if (folder.reached.empty()) return place;
  std::string reached = join(folder.reached, name);
  if (reached == place.real || (place.is_merged_folder() && reached == stored_path(place.path)))
    place.reached = std::move(reached);
  return place;
}

Place Overlay::at(std::string_view path) {
  Place place{.path = "/", .real = "/", .change = &root_};
  while (!path.empty()) {
    if (const std::string_view name = take_first_name(path); !name.empty()) place = enter(place, name);
  }
  place.type = S_IFDIR;
  return place;
}

void Overlay::examine(Place& place) {
  place.type = 0;
  if (place.change != nullptr && place.change->deleted) return;
  place.type = S_IFDIR;
  if ((place.change != nullptr && place.change->folder) || known_folders_.contains(place.real)) return;
  struct stat status {};
  if (lstat(place.real.c_str(), &status) != 0 && errno != ENOENT) fail(errno);
  place.type = status.st_mode & S_IFMT;
  if (place.type == S_IFDIR && place.layer == Place::kOriginal) known_folders_.insert(place.real);
  if (place.type == S_IFREG && place.layer == Place::kOriginal) join_copy(place, status);
}

// Links under /proc lead to the open file itself, whatever has become of its name.
Place Overlay::open_file(const std::string& link, const std::string& target) {
  if (target.starts_with('/') && !target.ends_with(" (deleted)")) {
    Place place = at(seen_as(target));
    examine(place);
    place.reached = target;
    if (place.type != 0) return place;
  }
  struct stat status {};
  checked(stat(link.c_str(), &status));
  const bool ends_with_job =
      !target.starts_with('/') || target.starts_with("/memfd:") || is_within(target, scratch_);
  return {.path = link,
          .real = link,
          .reached = link,
          .type = status.st_mode & S_IFMT,
          .layer = ends_with_job && family_.has(process_in(link)) ? Place::kOpen : Place::kForeign};
}

Place Overlay::resolve(const JobThread& thread, int folder, std::string_view path, LastLink last) {
  constexpr int kMostLinks = 40;
  if (path.empty()) fail(ENOENT);
  if (const auto now = std::chrono::steady_clock::now(); now > known_until_) {
    known_folders_.clear();
    known_until_ = now + std::chrono::seconds(1);
  }
  std::string start = "/";
  if (is_within(path, scratch_)) {  // It is there even if the job has removed a folder above it.
    start = scratch_;
    path.remove_prefix(scratch_.size());
  } else if (!path.starts_with('/')) {
    start = link_target(thread.descriptor(folder));
    if (!start.starts_with('/')) fail(start.empty() ? EBADF : ENOTDIR);
  }
  Place place = at(seen_as(start));
  place.reached = start;

  bool wants_folder = path.ends_with('/');
  std::string rest;  // Holds `path` once a link has been put before it.
  for (int links = 0; !path.empty();) {
    std::string_view name = take_first_name(path);
    if (place.type != S_IFDIR) fail(place.type == 0 ? ENOENT : ENOTDIR);
    if (name.empty() || name == ".") continue;
    if (name == "..") {
      const std::string reached = place.reached.empty() ? "" : parent_of(place.reached);
      place = at(parent_of(place.path));
      if (reached == place.real || reached == stored_path(place.path)) place.reached = reached;
      continue;
    }
    const bool follows =
        !path.empty() || last == LastLink::kFollow || (last == LastLink::kFollowBeforeSlash && wants_folder);
    std::string own_number;  // To the guard, these two would mean the guard.
    if (follows && place.path == "/proc" && (name == "self" || name == "thread-self"))
      name = own_number = std::to_string(thread.id());
    Place next = enter(place, name);
    examine(next);
    if (next.type != S_IFLNK || !follows) {
      place = std::move(next);
      continue;
    }
    if (++links > kMostLinks) fail(ELOOP);
    std::string target = link_target(next.real);
    if (target.empty()) fail(errno);
    if (process_in(next.real) > 0) {
      place = open_file(next.real, target);
      if (path.empty() && family_.has(process_in(next.real))) place.link = next.real;
    } else {
      if (target.starts_with('/')) {
        place = at("/");
        place.reached = "/";
      }
      wants_folder = wants_folder || (path.empty() && target.ends_with('/'));
      path = rest = std::move(target.append("/").append(path));
    }
    if (next.reached.empty()) place.reached.clear();
  }
  if (wants_folder && place.type != S_IFDIR && place.type != 0) fail(ENOTDIR);
  if (place.layer == Place::kOriginal && process_in(place.path) > 0 && family_.has(process_in(place.path)))
    place.layer = Place::kOpen;
  return place;
}

}  // namespace fastmon::guard
