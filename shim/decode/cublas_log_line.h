// One line of the trace that cuBLASLt logs under CUBLASLT_LOG_MASK=2.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "fastmon/events.h"

namespace fastmon::shim {

struct LoggedGemm {
  int64_t thread = 0;  // As the kernel numbers it.
  Gemm gemm;
};

// Nothing for any other line, nor for a matmul whose matrices do not fit together.
std::optional<LoggedGemm> parse_cublas_log_line(std::string_view line);

}  // namespace fastmon::shim
