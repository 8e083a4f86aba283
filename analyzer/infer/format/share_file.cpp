#include "analyzer/infer/format/share_file.h"

#include "analyzer/infer/format/packed_text.h"
#include "analyzer/infer/pack/codec.h"

namespace fastmon {
namespace {

// The codec follows the struct, so its size tells most builds of one version apart.
std::string share_release() { return FASTMON_VERSION " " + std::to_string(sizeof(RankModel)); }

}  // namespace

std::string encode_share(RankModel model) {
  for (StageModel& stage : model.models) stage.structure.clear();
  return pack_text(pack::Packer().put(share_release()).put(model).take());
}

std::optional<RankModel> decode_share(std::string_view text) try {
  constexpr size_t kMostBytes = size_t{1} << 20;
  const std::optional<std::string> bytes = unpack_text(text, kMostBytes);
  if (!bytes) return std::nullopt;
  pack::Unpacker in(*bytes);
  if (in.next<std::string>() != share_release()) return std::nullopt;
  return in.next<RankModel>();
} catch (const std::runtime_error&) {
  return std::nullopt;
}

}  // namespace fastmon
