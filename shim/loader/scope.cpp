#include "shim/loader/scope.h"

#include <algorithm>
#include <vector>

#include "shim/loader/elf_object.h"

namespace fastmon::shim {
namespace {

// The loader lists itself after the preloaded libraries, and before any that came by dlopen.
bool is_loader(const ElfObject& object) { return object.base() == _r_debug.r_ldbase; }

template <typename Test>
bool any_ahead_of_shim(const Test& test) {
  bool found = false;
  any_loaded([&](const dl_phdr_info& info) {
    const ElfObject object(info);
    return object.is_shim() || (found = test(object));
  });
  return found;
}

struct Node {
  ElfObject object;
  bool marked;
};

// Marks every object that `leads` to from a marked one, at any distance.
template <typename Leads>
void spread_marks(std::vector<Node>& nodes, const Leads& leads) {
  std::vector<const Node*> waiting;
  for (const Node& node : nodes) {
    if (node.marked) waiting.push_back(&node);
  }
  while (!waiting.empty()) {
    const Node* from = waiting.back();
    waiting.pop_back();
    for (Node& to : nodes) {
      if (to.marked || !leads(from->object, to.object)) continue;
      to.marked = true;
      waiting.push_back(&to);
    }
  }
}

// A library that came by dlopen sees all that came with any library that needs it. One that came with the
// program sees only the global scope.
bool shares_group(const char* name, uintptr_t caller) {
  const auto needs = [](const ElfObject& one, const ElfObject& other) { return one.needs(other); };
  const auto needed_by = [](const ElfObject& one, const ElfObject& other) { return other.needs(one); };
  std::vector<Node> nodes;
  bool at_start = true;
  any_loaded([&](const dl_phdr_info& info) {
    nodes.push_back({ElfObject(info), at_start});
    at_start &= !is_loader(nodes.back().object);
    return false;
  });
  spread_marks(nodes, needs);
  std::erase_if(nodes, [](const Node& node) { return node.marked; });
  for (Node& node : nodes) node.marked = node.object.holds(caller);
  spread_marks(nodes, needed_by);
  spread_marks(nodes, needs);
  return std::ranges::any_of(nodes,
                             [&](const Node& node) { return node.marked && node.object.definition(name); });
}

}  // namespace

bool is_preloaded() { return !any_ahead_of_shim(is_loader); }

const char* library_ahead_of_shim(const char* prefix) {
  const char* name = nullptr;
  const auto begins_so = [&](const ElfObject& object) {
    name = object.file_name();
    size_t same = 0;
    while (prefix[same] != '\0' && prefix[same] == name[same]) ++same;
    return prefix[same] == '\0';
  };
  return any_ahead_of_shim(begins_so) ? name : nullptr;
}

bool is_defined_ahead_of_shim(const char* name, uintptr_t after) {
  bool counts = after == 0;
  return any_ahead_of_shim([&](const ElfObject& object) {
    if (counts) return object.definition(name) != nullptr;
    counts = object.holds(after);
    return false;
  });
}

bool is_defined_beside(const char* name, uintptr_t caller) {
  bool found = false;
  // Inside the visit, where nothing is unloaded. Mostly no library has the name, and nothing is allocated.
  any_loaded([&](const dl_phdr_info& info) {
    const ElfObject object(info);
    if (object.is_shim() || object.definition(name) == nullptr) return false;
    try {
      found = shares_group(name, caller);
    } catch (const std::bad_alloc&) {
      found = true;
    }
    return true;
  });
  return found;
}

bool stands_ahead_of_shim(uintptr_t address) {
  return any_ahead_of_shim([&](const ElfObject& object) { return object.holds(address); });
}

}  // namespace fastmon::shim
