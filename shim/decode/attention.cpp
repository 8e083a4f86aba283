#include "shim/decode/attention.h"

#include <algorithm>
#include <cmath>

#include "shim/decode/signature.h"

namespace fastmon::shim {
namespace {

// Byte offsets in FlashAttention 2's Flash_fwd_params, with which Flash_bwd_params begins.
namespace flash {
constexpr size_t kHeads = 96, kKeyHeads = 100, kHeadRatio = 104, kOutput = 112;
constexpr size_t kBatch = 176, kQueries = 180, kKeys = 184, kHeadSize = 192;
constexpr size_t kLengthsBegin = 224, kLengthsEnd = 256;  // Pointers to lengths or padding on the device.
constexpr size_t kWindowAfterDropout = 16;
}  // namespace flash

// Versions add fields ahead of the window, but it always follows the dropout's three forms: the share kept,
// that share out of 255, and its reciprocal.
std::optional<size_t> find_flash_dropout(const Argument& params) {
  for (size_t offset = flash::kLengthsEnd; offset + 24 <= params.size(); offset += 4) {
    const auto kept = params.read<float>(offset);
    if (!(kept > 0 && kept <= 1)) continue;
    if (std::abs(static_cast<float>(params.read<uint8_t>(offset + 4)) - kept * 255) <= 1 &&
        std::abs(params.read<float>(offset + 8) * kept - 1) < 1e-4F) {
      return offset;
    }
  }
  return {};
}

std::optional<DecodedAttention> decode_flash(std::string_view name, const Arguments& arguments) {
  const Argument params = arguments[0];
  const std::optional<size_t> dropout = find_flash_dropout(params);
  if (!dropout) return {};
  Attention shape{.type = contains(name, "bfloat16_t") ? DataType::kBf16 : DataType::kF16,
                  .backward = contains(name, "flash_bwd"),
                  .batch = params.read<int32_t>(flash::kBatch),
                  .heads = params.read<int32_t>(flash::kHeads),
                  .key_heads = params.read<int32_t>(flash::kKeyHeads),
                  .queries = params.read<int32_t>(flash::kQueries),
                  .keys = params.read<int32_t>(flash::kKeys),
                  .head_size = params.read<int32_t>(flash::kHeadSize),
                  .value_head_size = params.read<int32_t>(flash::kHeadSize),
                  .window_left = params.read<int32_t>(*dropout + flash::kWindowAfterDropout),
                  .window_right = params.read<int32_t>(*dropout + flash::kWindowAfterDropout + 4)};
  for (size_t offset = flash::kLengthsBegin; offset < flash::kLengthsEnd; offset += sizeof(Address)) {
    shape.upper_bound |= params.read<Address>(offset) != 0;
  }
  // A side with no limit is given as the number of keys.
  if (shape.window_left < 0 || shape.window_left >= shape.keys) shape.window_left = -1;
  if (shape.window_right < 0 || shape.window_right >= std::max(shape.queries, shape.keys))
    shape.window_right = -1;

  const int64_t batch = shape.batch, heads = shape.heads;
  const auto [blocks, rows, layers] = arguments.grid;
  const bool grid_agrees =
      (rows == batch && layers == heads) || (contains(name, "splitkv") && layers == batch * heads);
  if (!grid_agrees || heads != int64_t{shape.key_heads} * params.read<int32_t>(flash::kHeadRatio)) return {};
  return DecodedAttention{shape,
                          {params.read<Address>(0), params.read<Address>(8), params.read<Address>(16),
                           params.read<Address>(flash::kOutput)}};
}

// Byte offsets in the Params of PyTorch's memory-efficient kernels.
struct EfficientLayout {
  size_t bias, lengths, output, window, sizes, heads, mask;
};
constexpr EfficientLayout kEfficientForward{24, 32, 64, 88, 96, 196, 116};
constexpr EfficientLayout kEfficientBackward{24, 64, 40, 136, 144, 160, 164};

std::optional<DecodedAttention> decode_efficient(std::string_view name, const Arguments& arguments) {
  enum Mask : uint8_t { kNone, kCausalFromTopLeft, kCausalFromBottomRight };
  const bool backward = contains(name, "fmha_cutlassB");
  const EfficientLayout& at = backward ? kEfficientBackward : kEfficientForward;
  const Argument params = arguments[0];
  const auto mask = params.read<uint8_t>(at.mask);
  const auto window = params.read<int32_t>(at.window);
  const auto heads = params.read<int32_t>(at.heads);
  if (mask > kCausalFromBottomRight || window < 0 || int64_t{heads} != arguments.grid[1]) return {};
  // On fp32 data these kernels keep fp32's accuracy.
  const DataType type = contains(name, "_bf16_")  ? DataType::kBf16
                        : contains(name, "_f16_") ? DataType::kF16
                                                  : DataType::kF32;
  const auto [head_size, value_head_size, queries, keys] = params.read<std::array<int32_t, 4>>(at.sizes);
  const Attention shape{
      .type = type,
      .backward = backward,
      .upper_bound = params.read<Address>(at.bias) != 0 || params.read<Address>(at.lengths) != 0,
      .alignment = mask == kCausalFromTopLeft ? MaskAlignment::kTopLeft : MaskAlignment::kBottomRight,
      .batch = static_cast<int32_t>(arguments.grid[2]),
      .heads = heads,
      .key_heads = heads,
      .queries = queries,
      .keys = keys,
      .head_size = head_size,
      .value_head_size = value_head_size,
      .window_left = window - 1,
      .window_right = mask == kNone ? -1 : 0};
  return DecodedAttention{shape,
                          {params.read<Address>(0), params.read<Address>(8), params.read<Address>(16),
                           params.read<Address>(at.output)}};
}

struct Decoder {
  std::string_view kernel;
  std::optional<DecodedAttention> (*decode)(std::string_view, const Arguments&);
};

constexpr Decoder kDecoders[] = {
    {"flash_fwd_kernel", decode_flash},        {"flash_fwd_splitkv_kernel", decode_flash},
    {"flash_bwd_dq_dk_dv_loop", decode_flash}, {"fmha_cutlassF_", decode_efficient},
    {"fmha_cutlassB_", decode_efficient},
};

// Only the function's own name counts: the helpers' template arguments have names much like these.
const Decoder* decoder_for(std::string_view name) {
  constexpr size_t kLongestPrefix = 48;
  const auto* found = std::ranges::find_if(kDecoders, [&](const Decoder& decoder) {
    return contains(name.substr(0, kLongestPrefix + decoder.kernel.size()), decoder.kernel);
  });
  return found != std::end(kDecoders) ? found : nullptr;
}

}  // namespace

bool is_plausible(const Attention& shape) {
  constexpr int32_t kLargestHead = 65536;
  const auto head_fits = [](int32_t size) { return size > 0 && size <= kLargestHead; };
  return std::min({shape.batch, shape.heads, shape.key_heads, shape.queries, shape.keys}) > 0 &&
         head_fits(shape.head_size) && head_fits(shape.value_head_size) &&
         1.0 * shape.batch * shape.heads * shape.queries * shape.keys * shape.head_size < 1e16;
}

bool is_decodable_attention(std::string_view name) { return decoder_for(name) != nullptr; }

std::optional<DecodedAttention> decode_attention(std::string_view name, const Arguments& arguments) {
  const Decoder* decoder = decoder_for(name);
  if (decoder == nullptr || arguments.size() != 1) return {};
  std::optional<DecodedAttention> decoded = decoder->decode(name, arguments);
  if (!decoded || !is_plausible(decoded->attention)) return {};
  return decoded;
}

}  // namespace fastmon::shim
