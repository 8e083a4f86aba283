#include "analyzer/read/reduce/message.h"

#include <random>

#include "analyzer/infer/format/packed_text.h"
#include "analyzer/infer/pack/codec.h"
#include "analyzer/read/heap_limit.h"
#include "analyzer/read/limits.h"
#include "analyzer/read/reduce/coded_lines.h"

namespace fastmon {
namespace {

// The codec follows the structs, so their sizes tell most builds of one version apart.
std::string release_mark() {
  return FASTMON_VERSION + pack::bytes_of(std::array{sizeof(RankFacts), sizeof(Step), sizeof(ShapeTotal),
                                                     sizeof(KernelTotal), sizeof(LaneRun)});
}

TraceFile unpack_trace(std::string_view bytes, const std::string& step_kernel) {
  pack::Unpacker in(bytes);
  TraceFile file{in.next<std::string>(), in.next<int64_t>(), in.next<int64_t>(), in.next<ProcessInfo>()};
  file.reduced = std::make_shared<ReducedTrace>(ReducedTrace{{{}, in.next<std::string>()}, step_kernel});
  for (auto left = in.next<size_t>(); left > 0; --left) file.reduced->outcome.ranks.push_back(load_rank(in));
  return file;
}

}  // namespace

MessageWriter::MessageWriter(Reducer sender, std::FILE* out) : sender_(std::move(sender)), out_(out) {
  std::random_device random;
  id_ = uint64_t{random()} << 32 | random();
}

void MessageWriter::add(const TraceFile& file, const FileOutcome& outcome) {
  // Within a message, compression finds all that ranks repeat, such as their kernels' names.
  constexpr size_t kMessageBytes = size_t{2} << 20;
  pack::Packer out;
  out.put(file.path).put(file.bytes).put(file.modified_ns).put(file.header);
  out.put(outcome.error).put(outcome.ranks.size());
  for (const PackedRank& rank : outcome.ranks) save_rank(rank, out);
  held_bytes_ += out.size();
  traces_.push_back(out.take());
  if (held_bytes_ >= kMessageBytes) flush();
}

void MessageWriter::flush(const std::optional<SearchOutcome>& search) {
  pack::Packer out;
  // Every release begins a message with these two.
  out.put(release_mark()).put(sender_.node);
  out.put(sender_).put(search).put(traces_.size());
  for (const std::string& trace : std::exchange(traces_, {})) out.put(trace);
  held_bytes_ = 0;
  write_coded_lines({id_, messages_++}, zstd_compress(out.take()), out_);
}

std::optional<ReducerMessage> parse_message(std::string_view compressed) try {
  const int64_t allowance = limits::allowance(std::ssize(compressed));
  const HeapLimit limit(allowance);
  const std::optional<std::string> plain = zstd_decompress(compressed, static_cast<size_t>(allowance));
  if (!plain) return std::nullopt;
  pack::Unpacker in(*plain);
  ReducerMessage message{.other_release = in.next<std::string>() != release_mark()};
  message.sender.node = in.next<std::string>();
  if (message.other_release) return message;
  message.sender = in.next<Reducer>();
  in.get(message.search);
  for (auto left = in.next<size_t>(); left > 0; --left)
    message.traces.push_back(unpack_trace(in.next<std::string>(), message.sender.step_kernel));
  return message;
} catch (const HeapLimit::Exceeded&) {
  return std::nullopt;
} catch (const std::runtime_error&) {
  return std::nullopt;
}

}  // namespace fastmon
