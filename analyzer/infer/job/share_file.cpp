#include "analyzer/infer/job/share_file.h"

#include <nlohmann/json.hpp>

namespace fastmon {

void to_json(nlohmann::json& json, const Figure<int64_t>& figure) {
  json = {{"certainty", figure.certainty}, {"reason", figure.reason}};
  if (figure.value) json["value"] = *figure.value;
}

void from_json(const nlohmann::json& json, Figure<int64_t>& figure) {
  json.at("certainty").get_to(figure.certainty);
  json.at("reason").get_to(figure.reason);
  if (json.contains("value")) figure.value = json["value"].get<int64_t>();
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Group, hash, rank, size)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StageLink, group, peer, sends)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SharedWeight, group, parameters, bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StageModel, parameters, trainable, bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankModel, local, local_trainable, stage, stage_trainable, models, method,
                                   settled, sees_layout, reduces_gradients, copies_onward, shard, tensor,
                                   context, expert, links, shared, tokens)

std::string encode_share(const RankModel& model) { return nlohmann::json(model).dump(); }

std::optional<RankModel> decode_share(std::string_view text) {
  try {
    return nlohmann::json::parse(text).get<RankModel>();
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

}  // namespace fastmon
