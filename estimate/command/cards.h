// Cards by the names that people use.
#pragma once

#include <string>
#include <string_view>

namespace fastmon {

// The driver's name for "H100", "a100-40gb" or "rtx4090". Throws std::invalid_argument, listing the choices.
std::string card_named(std::string_view name);

}  // namespace fastmon
