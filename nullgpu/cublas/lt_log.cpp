// cuBLASLt's log: the trace of shapes, which is all that can be learnt from a statically linked copy.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <ctime>

#include "nullgpu/cublas/lt.h"

namespace nullgpu {
namespace {

constexpr int kTraceLevel = 2;
constexpr int kTraceMask = 2;

int mask_of_level(int level) { return (1 << std::clamp(level, 0, 5)) - 1; }

struct Log {
  Log() {
    const auto number = [](const char* text) { return static_cast<int>(std::strtol(text, nullptr, 10)); };
    if (const char* level = std::getenv("CUBLASLT_LOG_LEVEL")) mask = mask_of_level(number(level));
    if (const char* bits = std::getenv("CUBLASLT_LOG_MASK")) mask = number(bits);
    if (const char* name = std::getenv("CUBLASLT_LOG_FILE")) {
      std::string path = name;
      if (const size_t at = path.find("%i"); at != std::string::npos)
        path.replace(at, 2, std::to_string(getpid()));
      file = std::fopen(path.c_str(), "we");
    }
  }

  std::atomic<int> mask = 0;
  std::atomic<bool> disabled = false;
  std::atomic<FILE*> file = stdout;  // A callback does not silence it.
  std::atomic<cublasLtLoggerCallback_t> callback = nullptr;
};

Log& log() { return immortal<Log>(); }

std::string name_in(std::initializer_list<std::pair<int, const char*>> names, int value) {
  const auto* found = std::ranges::find(names, value, &std::pair<int, const char*>::first);
  return found != names.end() ? found->second : std::to_string(value);
}

std::string type_name(cudaDataType type) {
  return name_in({{CUDA_R_32F, "R_32F"},
                  {CUDA_R_64F, "R_64F"},
                  {CUDA_R_16F, "R_16F"},
                  {CUDA_R_16BF, "R_16BF"},
                  {CUDA_R_8I, "R_8I"},
                  {CUDA_R_32I, "R_32I"},
                  {CUDA_R_8F_E4M3, "R_8F_E4M3"},
                  {CUDA_R_8F_E5M2, "R_8F_E5M2"},
                  {CUDA_R_4F_E2M1, "R_4F_E2M1"},
                  {CUDA_C_32F, "C_32F"},
                  {CUDA_C_64F, "C_64F"}},
                 type);
}

// Attributes at their defaults are left out.
std::string describe(const MatrixLayout& layout) {
  std::string text = "[type=" + type_name(layout.type) + " rows=" + std::to_string(layout.rows) +
                     " cols=" + std::to_string(layout.columns) +
                     " ld=" + std::to_string(layout.leading_dimension);
  if (layout.order == CUBLASLT_ORDER_ROW) text += " order=ORDER_ROW";
  if (layout.batch_count != 1) text += " batchCount=" + std::to_string(layout.batch_count);
  if (layout.batch_stride != 0) text += " stridedBatchOffset=" + std::to_string(layout.batch_stride);
  return text + "]";
}

std::string describe(const MatmulDescription& matmul) {
  std::string text = "[computeType=COMPUTE_" + name_in({{CUBLAS_COMPUTE_16F, "16F"},
                                                        {CUBLAS_COMPUTE_32F, "32F"},
                                                        {CUBLAS_COMPUTE_32F_PEDANTIC, "32F_PEDANTIC"},
                                                        {CUBLAS_COMPUTE_32F_FAST_16F, "32F_FAST_16F"},
                                                        {CUBLAS_COMPUTE_32F_FAST_16BF, "32F_FAST_16BF"},
                                                        {CUBLAS_COMPUTE_32F_FAST_TF32, "32F_FAST_TF32"},
                                                        {CUBLAS_COMPUTE_64F, "64F"},
                                                        {CUBLAS_COMPUTE_32I, "32I"}},
                                                       matmul.compute_type);
  text += " scaleType=" + type_name(matmul.scale_type);
  if (matmul.transpose_a != CUBLAS_OP_N)
    text += matmul.transpose_a == CUBLAS_OP_T ? " transa=OP_T" : " transa=OP_C";
  if (matmul.transpose_b != CUBLAS_OP_N)
    text += matmul.transpose_b == CUBLAS_OP_T ? " transb=OP_T" : " transb=OP_C";
  if (matmul.epilogue == CUBLASLT_EPILOGUE_BIAS) text += " epilogue=EPILOGUE_BIAS";
  return text + "]";
}

std::string hex(const void* pointer) {
  char text[20];
  std::snprintf(text, sizeof text, "0X%" PRIXPTR, reinterpret_cast<uintptr_t>(pointer));
  return text;
}

// For the classic API, letters for the types of the inputs, the scale and the output: cublasLtTSTMatmul.
std::string function_name(const LoggedMatmul& call) {
  if (from_classic_api(*call.descriptor) == 0) return "cublasLtMatmul";
  const auto letter = [](cudaDataType type) {
    return name_in({{CUDA_R_32F, "S"},
                    {CUDA_R_64F, "D"},
                    {CUDA_R_16F, "H"},
                    {CUDA_R_16BF, "T"},
                    {CUDA_R_8I, "B"},
                    {CUDA_R_32I, "I"},
                    {CUDA_C_32F, "C"},
                    {CUDA_C_64F, "Z"}},
                   type);
  };
  return "cublasLt" + letter(contents_of<MatrixLayout>(call.matrices.front().second).type) +
         letter(contents_of<MatmulDescription>(call.descriptor).scale_type) +
         letter(contents_of<MatrixLayout>(call.matrices.back().second).type) + "Matmul";
}

std::string describe(const LoggedMatmul& call) {
  std::string text;
  char letter = 'A';
  for (const auto& [data, layout] : call.matrices) {
    text += letter + ("=" + hex(data)) + " " + letter + "desc=";
    text += (layout != nullptr ? describe(contents_of<MatrixLayout>(layout)) : "[]") + " ";
    ++letter;
  }
  const auto& matmul = contents_of<MatmulDescription>(call.descriptor);
  text += "computeDesc=" + describe(matmul) +
          " algo=[algoId=6 tile=MATMUL_TILE_128x128 stages=MATMUL_STAGES_32x5]";
  text +=
      " workSpace=" + hex(call.workspace) + " workSpaceSizeInBytes=" + std::to_string(call.workspace_bytes);
  if (matmul.pointer_mode == CUBLASLT_POINTER_MODE_HOST && matmul.scale_type == CUDA_R_32F &&
      call.beta != nullptr) {
    char beta[32];
    std::snprintf(beta, sizeof beta, " beta=%g", *static_cast<const float*>(call.beta));
    text += beta;
  }
  text += call.matrices[2].first != call.matrices[3].first ? " outOfPlace=1" : " outOfPlace=0";
  return text + " stream=" + hex(call.stream);
}

}  // namespace

void log_matmul(const LoggedMatmul& call) {
  if ((log().mask & kTraceMask) == 0 || log().disabled) return;
  const std::string function = function_name(call);
  const std::string text = describe(call);
  if (const cublasLtLoggerCallback_t callback = log().callback)
    callback(kTraceLevel, function.c_str(), text.c_str());
  if (FILE* file = log().file) {
    const time_t seconds = time(nullptr);
    tm local{};
    char stamp[32];
    std::strftime(stamp, sizeof stamp, "%F %T", localtime_r(&seconds, &local));
    std::fprintf(file, "[%s][cublasLt][%d][Trace][%s] %s\n", stamp, gettid(), function.c_str(), text.c_str());
    std::fflush(file);
  }
}

namespace api {

cublasStatus_t cublasLtLoggerSetMask(int mask) {
  log().mask = mask;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtLoggerSetLevel(int level) { return api::cublasLtLoggerSetMask(mask_of_level(level)); }

cublasStatus_t cublasLtLoggerSetCallback(cublasLtLoggerCallback_t callback) {
  log().callback = callback;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtLoggerSetFile(FILE* file) {
  log().file = file;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtLoggerOpenFile(const char* path) {
  FILE* file = std::fopen(path, "we");
  return file != nullptr ? api::cublasLtLoggerSetFile(file) : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtLoggerForceDisable() {
  log().disabled = true;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace api
}  // namespace nullgpu
