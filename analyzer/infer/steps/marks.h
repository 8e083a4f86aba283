// The work as step finding sees it: one small mark for each call or launch that says something about steps.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "analyzer/infer/steps/update_watch.h"
#include "fastmon/events.h"
#include "fastmon/kernel_table.h"

namespace fastmon {

enum class Role : uint8_t {
  kPlain,
  kMatmul,        // A GEMM, convolution or attention, or a graph that may hold some.
  kUpdate,        // An optimizer's kernel, or work under an optimizer's annotation.
  kUpdateLike,    // Arithmetic that optimizers use and models seldom do.
  kWritesWeight,  // Any other write to a weight.
  kFetch,         // A copy to the device.
  kReadBack,      // A copy to the host.
  kWait,
  kCommunication,
  kCapture,   // A graph's capture begins.
  kBackward,  // Stands for a whole run of the backward thread's work.
};

struct Mark {
  uint64_t event = 0;  // Its number among the rank's events. For kBackward, that of the run's last work.
  // The address of a matmul's weights; the bytes of a copy; for kBackward, a bit for each shape in it.
  uint64_t detail = 0;
  uint32_t token = 0;    // Equal for the same operation, whatever the batch's size.
  uint32_t matmuls = 0;  // More than one for a graph.
  Role role = Role::kPlain;
  bool shaped = false;    // The token of a matmul tells its layer's sizes.
  bool gradient = false;  // A matmul with the form of a weight's gradient.
  bool graph = false;
  bool wrapped = false;  // A call that the shim sees without CUPTI. Most attention is not one.
};

using Marks = std::span<const Mark>;

int64_t count_matmuls(Marks marks);

// The first mark with the role at or after `from`, else the size.
size_t find_role(Marks marks, Role role, size_t from = 0);

class Marker {
 public:
  explicit Marker(const KernelTable& kernels) : kernels_(kernels) {}

  // Appends the event's marks, or revises the last one.
  void add(const Event& event, uint64_t number, std::vector<Mark>& marks);

  // Calls are marked at once from here on.
  void lose_launches(std::vector<Mark>& marks);

  UpdateWatch& watch() { return watch_; }
  const UpdateWatch& watch() const { return watch_; }

 private:
  struct Signature {
    uint32_t token = 0;
    std::optional<Role> role;  // None for helpers that come and go with the sizes.
  };
  struct Graph {
    uint32_t matmuls = 0;
    bool backward = false, update = false, replayed = false;
  };

  const Signature& signature_of(KernelId kernel);
  void add_launch(const Event& event, uint64_t number, std::vector<Mark>& marks);
  void add_captured(const Event& event, uint64_t number, std::vector<Mark>& marks);
  void add_replay(const Event& event, uint64_t number, std::vector<Mark>& marks);
  void add_call(const Event& event, CallId call, const Mark& mark, std::vector<Mark>& marks);

  const KernelTable& kernels_;
  UpdateWatch watch_;
  std::unordered_map<KernelId, Signature> signatures_;
  std::unordered_map<uint32_t, Graph> graphs_;

  // A call is marked when its first launch shows that it runs, or at once where launches are not recorded.
  std::vector<std::pair<Event, Mark>> unlaunched_;
  CallId call_ = 0;
  bool launches_seen_ = false, backward_seen_ = false;
};

}  // namespace fastmon
