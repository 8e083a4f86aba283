// Finds the tensors among a kernel's arguments. The name is read once, to make a decoder for its launches.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "fastmon/events.h"
#include "fastmon/kernel_table.h"
#include "shim/decode/arguments.h"
#include "shim/decode/device_memory.h"
#include "shim/decode/signature.h"

namespace fastmon::shim {

// Gives nothing if the arguments do not fit the layout that it expects.
using OperandDecoder = std::function<std::optional<Operands>(const Arguments&, const DeviceMemoryMap&)>;

// Never empty: a kernel that is not known gets the device addresses among its arguments.
OperandDecoder make_operand_decoder(const std::string& kernel_name);

// Each of these is empty for a kernel that it does not know.
OperandDecoder foreach_decoder(const Template& kernel, std::string_view signature);
OperandDecoder elementwise_decoder(const Template& kernel);

}  // namespace fastmon::shim
