#pragma once

#include "analyzer/read/imported/op.h"

namespace fastmon {

// The back ends of scaled_dot_product_attention, and the ops of flash-attn 2 and 3 under any namespace.
bool is_attention_op(std::string_view name);

Op decode_attention(std::string_view name, const OpInputs& inputs);

}  // namespace fastmon
