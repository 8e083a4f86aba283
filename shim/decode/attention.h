// Shapes of attention kernels that no library call announces, from the one struct that each takes.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "fastmon/events.h"
#include "shim/decode/arguments.h"
#include "shim/record/records.h"

namespace fastmon::shim {

// True of the kernels that multiply, and not of their helpers. Names may be mangled.
bool is_decodable_attention(std::string_view name);

bool is_plausible(const Attention& shape);

// Gives nothing unless the values agree with each other and with the grid, as those of another layout would
// not.
using AttentionDecoder = std::function<std::optional<DecodedAttention>(const Arguments&)>;

AttentionDecoder make_attention_decoder(const std::string& name);

}  // namespace fastmon::shim
