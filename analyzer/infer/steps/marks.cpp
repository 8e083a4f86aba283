#include "analyzer/infer/steps/marks.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "analyzer/infer/hash.h"

namespace fastmon {
namespace {

enum class TokenSpace : uint8_t { kMatmul, kGemm, kConvolution, kAttention, kCopy, kCollective, kOther };

template <typename... Parts>
uint32_t token_of(TokenSpace space, Parts... parts) {
  return static_cast<uint32_t>(hash_of(space, parts...));
}

// The numbers in a name are tile sizes and vector widths, which follow the batch. A name that is little but
// a number keeps it.
uint32_t token_of(const KernelInfo& kernel, KernelId id) {
  const bool templated = kernel.name.find('<') != std::string::npos;
  uint64_t hash = kernel.name.empty() ? id : 0;
  for (const char c : kernel.name) {
    if (!templated || c < '0' || c > '9') hash = hash_of(hash, c);
  }
  return token_of(TokenSpace::kOther, hash);
}

std::optional<Role> role_of(const KernelInfo& kernel) {
  constexpr auto kUpdateWords = std::to_array<std::string_view>({"lerp", "addcdiv", "addcmul"});
  if (kernel.multiplies) return Role::kMatmul;
  switch (kernel.kind) {
    case KernelClass::kMatrix:
    case KernelClass::kAttention:
    case KernelClass::kConvolution:
      return std::nullopt;
    case KernelClass::kCommunication:
      return Role::kCommunication;
    case KernelClass::kOptimizer:
      return Role::kUpdate;
    default:
      const auto named = [&](std::string_view word) { return kernel.name.find(word) != std::string::npos; };
      return std::ranges::any_of(kUpdateWords, named) ? Role::kUpdateLike : Role::kPlain;
  }
}

Mark matmul(uint32_t token, Address weights, bool shaped, bool gradient) {
  return {.detail = weights,
          .token = token,
          .matmuls = 1,
          .role = Role::kMatmul,
          .shaped = shaped,
          .gradient = gradient};
}

Mark mark_of(const Gemm& gemm) {
  // A batched matmul's sizes follow the sequence's length. So does a weight gradient's k.
  const bool batched = gemm.batch > 1, gradient = !batched && !gemm.transpose_a && gemm.transpose_b;
  const uint32_t token = token_of(TokenSpace::kGemm, gemm.transpose_a, gemm.transpose_b, batched ? 0 : gemm.m,
                                  batched ? 0 : (gradient ? gemm.n : gemm.k));
  return matmul(token, batched || gradient ? 0 : gemm.a, true, gradient);
}

Mark mark_of(const Convolution& conv) {
  return matmul(token_of(TokenSpace::kConvolution, conv.pass, conv.filter[0], conv.filter[1], conv.filter[2]),
                conv.weights, true, conv.pass == ConvolutionPass::kBackwardFilter);
}

Mark mark_of(const Attention& attention) {
  return matmul(token_of(TokenSpace::kAttention, attention.backward), 0, true, attention.backward);
}

Mark mark_of(const Collective& collective) {
  return {.token = token_of(TokenSpace::kCollective, collective.kind), .role = Role::kCommunication};
}

Mark mark_of_copy(const Launch& copy) {
  const Role role = copy.direction == CopyDirection::kHostToDevice   ? Role::kFetch
                    : copy.direction == CopyDirection::kDeviceToHost ? Role::kReadBack
                                                                     : Role::kPlain;
  constexpr int64_t kMostBytes = int64_t{1} << 40;
  return {.detail = static_cast<uint64_t>(std::clamp<int64_t>(copy.size, 0, kMostBytes)),
          .token = token_of(TokenSpace::kCopy, role),
          .role = role};
}

void append(const Event& event, Mark mark, std::vector<Mark>& marks) {
  if (event.phase == Phase::kBackward) {
    mark = {.event = mark.event,
            .detail = mark.shaped ? uint64_t{1} << mark.token % 64 : 0,
            .role = Role::kBackward};
  } else if (event.phase == Phase::kOptimizer) {
    mark = {.event = mark.event, .token = mark.token, .role = Role::kUpdate};
  }
  if (!marks.empty()) mark.event = std::max(mark.event, marks.back().event);
  if (mark.role == Role::kBackward && !marks.empty() && marks.back().role == Role::kBackward) {
    marks.back().event = mark.event;
    marks.back().detail |= mark.detail;
  } else {
    marks.push_back(mark);
  }
}

}  // namespace

int64_t count_matmuls(Marks marks) {
  int64_t matmuls = 0;
  for (const Mark& mark : marks) matmuls += mark.matmuls;
  return matmuls;
}

size_t find_role(Marks marks, Role role, size_t from) {
  while (from < marks.size() && marks[from].role != role) ++from;
  return std::min(from, marks.size());
}

void Marker::add(const Event& event, uint64_t number, std::vector<Mark>& marks) {
  backward_seen_ |= event.phase == Phase::kBackward;
  std::visit(
      [&]<typename Kind>(const Kind& what) {
        if constexpr (std::is_same_v<Kind, Launch>) {
          add_launch(event, number, marks);
        } else if constexpr (requires { mark_of(what); }) {
          Mark mark = mark_of(what);
          mark.event = number;
          mark.wrapped = std::is_same_v<Kind, Gemm> || std::is_same_v<Kind, Convolution>;
          add_call(event, what.call, mark, marks);
        } else if constexpr (std::is_same_v<Kind, Synchronize>) {
          // A blocking copy is recorded as a wait only when it is slow, which would break a repetition.
          const bool in_copy = !backward_seen_ && !marks.empty() && marks.back().role == Role::kReadBack;
          if (event.phase != Phase::kBackward && !in_copy)
            marks.push_back({.event = number, .token = token_of(TokenSpace::kCopy), .role = Role::kWait});
        }
      },
      event.what);

  if (!watch_.add(event, kernels_) || marks.empty()) return;
  Mark& last = marks.back();
  if (last.event + 1 >= number && (last.role == Role::kPlain || last.role == Role::kFetch))
    last.role = Role::kWritesWeight;
}

void Marker::lose_launches(std::vector<Mark>& marks) {
  for (const auto& [call, mark] : unlaunched_) append(call, mark, marks);
  unlaunched_.clear();
  launches_seen_ = false;
}

const Marker::Signature& Marker::signature_of(KernelId id) {
  const auto [at, added] = signatures_.try_emplace(id);
  if (added) {
    const KernelInfo& kernel = kernels_[id];
    // Libraries choose among their kernels by size, so a matmul's name says only its class.
    at->second = {kernel.multiplies ? token_of(TokenSpace::kMatmul, kernel.kind) : token_of(kernel, id),
                  role_of(kernel)};
  }
  return at->second;
}

void Marker::add_call(const Event& event, CallId call, const Mark& mark, std::vector<Mark>& marks) {
  // A group of collectives is one piece of work.
  if (call != 0 && call == call_ && mark.role == Role::kCommunication) return;
  if (call != call_) {
    for (const auto& [earlier, its_mark] : unlaunched_) append(earlier, its_mark, marks);
    unlaunched_.clear();
  }
  call_ = call;
  if (launches_seen_ && call != 0) {
    unlaunched_.emplace_back(event, mark);
  } else {
    append(event, mark, marks);
  }
}

void Marker::add_launch(const Event& event, uint64_t number, std::vector<Mark>& marks) {
  const Launch& launch = *event.as<Launch>();
  const bool captured = launch.kind != LaunchKind::kGraph && launch.graph != 0;
  launches_seen_ = true;
  if (!captured) {
    for (const auto& [call, mark] : unlaunched_) append(call, mark, marks);
  }
  if (captured) add_captured(event, number, marks);
  unlaunched_.clear();
  if (captured || launch.kind == LaunchKind::kMemset || (launch.call != 0 && launch.call == call_)) return;
  if (launch.kind == LaunchKind::kGraph) return add_replay(event, number, marks);

  Mark mark;
  if (launch.kind == LaunchKind::kCopy) {
    mark = mark_of_copy(launch);
  } else {
    const Signature& signature = signature_of(launch.kernel);
    if (!signature.role) return;
    mark = {.token = signature.token, .matmuls = signature.role == Role::kMatmul, .role = *signature.role};
  }
  mark.event = number;
  append(event, mark, marks);
}

void Marker::add_captured(const Event& event, uint64_t number, std::vector<Mark>& marks) {
  constexpr size_t kMostGraphs = 1 << 14;
  const Launch& launch = *event.as<Launch>();
  if (graphs_.size() > kMostGraphs) graphs_.clear();
  Graph& graph = graphs_[launch.graph];
  if (graph.replayed) graph = {};
  if (event.phase == Phase::kBackward) {
    graph.backward = true;
    return;
  }
  const std::optional<Role> role = signature_of(launch.kernel).role;
  const bool in_call = launch.call != 0 && launch.call == call_;
  if (!graph.backward) {
    for (const auto& [call, mark] : unlaunched_) graph.matmuls += mark.matmuls;
    graph.matmuls += !in_call && role == Role::kMatmul;
  }
  graph.update |= role == Role::kUpdate || (graph.backward && role == Role::kUpdateLike);
  if (marks.empty() || marks.back().role != Role::kCapture)
    marks.push_back(
        {.event = unlaunched_.empty() ? number : unlaunched_.front().second.event, .role = Role::kCapture});
}

// A replay stands for the passes that were captured.
void Marker::add_replay(const Event& event, uint64_t number, std::vector<Mark>& marks) {
  const uint32_t id = event.as<Launch>()->graph;
  const auto found = graphs_.find(id);
  Graph graph{.matmuls = 1};
  if (found != graphs_.end()) {
    found->second.replayed = true;
    graph = found->second;
  }
  const uint32_t token = token_of(TokenSpace::kMatmul, found == graphs_.end() ? id : 0, LaunchKind::kGraph);
  const auto add_pass = [&](Role role, uint32_t matmuls) {
    append(event,
           {.event = number,
            .token = token + static_cast<uint32_t>(role),
            .matmuls = matmuls,
            .role = role,
            .graph = true},
           marks);
  };
  if (graph.matmuls > 0 && (graph.backward || !graph.update)) add_pass(Role::kMatmul, graph.matmuls);
  if (graph.backward) add_pass(Role::kBackward, 0);
  if (graph.update) add_pass(Role::kUpdate, 0);
  if (graph.matmuls == 0 && !graph.backward && !graph.update) add_pass(Role::kPlain, 0);
}

}  // namespace fastmon
