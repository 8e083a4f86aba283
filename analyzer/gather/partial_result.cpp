#include "analyzer/gather/partial_result.h"

#include "analyzer/pack/codec.h"

namespace fastmon {
namespace {

void save(const PackedRank& rank, pack::Packer& out) {
  out.put(static_cast<const RankFacts&>(rank));
  rank.steps.save(out);
  rank.shapes.save(out);
  rank.curve.save(out);
  out.put(rank.lanes.size());
  for (const Lane& lane : rank.lanes) lane.runs.save(out.put(lane.channel).put(lane.kind));
  out.put(rank.kernels.size());
  for (const SharedKernelTotal& total : rank.kernels)
    out.put(KernelTotal{*total.kernel, total.calls, total.time_ns, total.shapeless_ns});
}

PackedRank load_rank(pack::Unpacker& in) {
  PackedRank rank{in.next<RankFacts>(), PackedList<Step>::load(in)};
  rank.shapes = PackedList<ShapeTotal>::load(in);
  rank.curve = PackedList<MemorySample>::load(in);
  for (auto left = in.next<size_t>(); left > 0; --left)
    rank.lanes.push_back({in.next<Channel>(), in.next<CollectiveKind>(), PackedList<LaneRun>::load(in)});
  for (auto left = in.next<size_t>(); left > 0; --left) {
    const auto total = in.next<KernelTotal>();
    rank.kernels.push_back({shared_kernel(total.kernel), total.calls, total.time_ns, total.shapeless_ns});
  }
  rank.kernels.shrink_to_fit();
  return rank;
}

}  // namespace

template <typename Message>
void send_message(const TaskLink& link, const Message& message) {
  link.send(pack::bytes_of(message));
}

template <typename Message>
Message receive_message(const TaskLink& link) {
  const std::string bytes = link.receive();
  return pack::Unpacker(bytes).next<Message>();
}

template void send_message(const TaskLink&, const DiskView&);
template void send_message(const TaskLink&, const DiskListing&);
template void send_message(const TaskLink&, const TaskRequest&);
template DiskView receive_message(const TaskLink&);
template DiskListing receive_message(const TaskLink&);
template TaskRequest receive_message(const TaskLink&);

// In batches, within which compression finds all that ranks repeat, such as their kernels' names.
void send_outcomes(const TaskLink& link, const std::vector<FileOutcome>& outcomes) {
  constexpr size_t kBatchBytes = size_t{4} << 20;
  for (auto outcome = outcomes.begin(); outcome != outcomes.end();) {
    pack::Packer out;
    for (; outcome != outcomes.end() && out.size() < kBatchBytes; ++outcome) {
      out.put(true).put(outcome->error).put(outcome->ranks.size());
      for (const PackedRank& rank : outcome->ranks) save(rank, out);
    }
    link.send(out.put(false).take());
  }
}

std::vector<FileOutcome> receive_outcomes(const TaskLink& link, size_t count) {
  std::vector<FileOutcome> outcomes;
  while (outcomes.size() < count) {
    const std::string batch = link.receive();
    for (pack::Unpacker in(batch); in.next<bool>();) {
      FileOutcome& outcome = outcomes.emplace_back(FileOutcome{.error = in.next<std::string>()});
      for (auto left = in.next<size_t>(); left > 0; --left) outcome.ranks.push_back(load_rank(in));
    }
  }
  return outcomes;
}

}  // namespace fastmon
