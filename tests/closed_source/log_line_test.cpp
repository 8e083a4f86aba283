#include <gtest/gtest.h>

#include <string>

#include "shim/decode/cublas_log_line.h"

namespace fastmon::shim {
namespace {

std::string line(const std::string& a, const std::string& b, const std::string& d,
                 const std::string& operation, const std::string& function = "[Trace][cublasLtMatmul]") {
  return "[2026-01-02 03:04:05][cublasLt][4321]" + function + " A=0X7F00A000 Adesc=[" + a +
         "] B=0X7F00B000 Bdesc=[" + b + "] C=0X0 Cdesc=[" + d + "] D=0X7F00D000 Ddesc=[" + d +
         "] computeDesc=[" + operation + "] algo=[algoId=66 tile=MATMUL_TILE_64x8] beta=? stream=0X0";
}

const std::string kLinear =
    line("type=R_8F_E4M3 rows=64 cols=96 ld=64", "type=R_8F_E4M3 rows=64 cols=32 ld=64",
         "type=R_16BF rows=96 cols=32 ld=96",
         "computeType=COMPUTE_32F scaleType=R_32F transa=OP_T epilogue=EPILOGUE_BIAS biasPointer=0x7f00e000");

TEST(LogLine, GivesALinearLayer) {
  const LoggedGemm logged = parse_cublas_log_line(kLinear).value_or(LoggedGemm{});
  const Gemm& gemm = logged.gemm;
  EXPECT_EQ(logged.thread, 4321);
  EXPECT_EQ(std::tuple(gemm.m, gemm.n, gemm.k, gemm.batch), std::tuple(96, 32, 64, 1));
  EXPECT_EQ(std::tuple(gemm.type, gemm.output_type), std::tuple(DataType::kFp8, DataType::kBf16));
  EXPECT_EQ(std::tuple(gemm.transpose_a, gemm.transpose_b), std::tuple(true, false));
  EXPECT_EQ(std::tuple(gemm.a, gemm.b, gemm.d, gemm.bias),
            std::tuple(0x7F00A000, 0x7F00B000, 0x7F00D000, 0x7F00E000));
}

TEST(LogLine, GivesTheBatchAndArithmeticOfAClassicCall) {
  const std::string square = "type=R_32F rows=8 cols=8 ld=8 batchCount=12 stridedBatchOffset=64";
  const std::string text = line(square, square, square, "computeType=COMPUTE_32F_FAST_TF32 transb=OP_T",
                                "[Trace][cublasLtSSSMatmul]");
  const Gemm gemm = parse_cublas_log_line(text).value_or(LoggedGemm{}).gemm;
  EXPECT_EQ(std::tuple(gemm.batch, gemm.type, gemm.transpose_b), std::tuple(12, DataType::kTf32, true));
}

TEST(LogLine, GuessesNothing) {
  const std::string square = "type=R_32F rows=8 cols=8 ld=8", operation = "computeType=COMPUTE_32F";
  EXPECT_TRUE(parse_cublas_log_line(line(square, square, square, operation)));
  EXPECT_FALSE(parse_cublas_log_line(line(square, square, square, operation, "[Api][cublasLtMatmul]")));
  for (const char* odd : {"type=R_32F rows=9 cols=8", "type=R_32F rows=8 cols=-8", "type=R_32F rows=8", "",
                          "type=R_32F rows=8 cols=99999999999999999999", "rows=8 cols=8x"}) {
    EXPECT_FALSE(parse_cublas_log_line(line(square, square, odd, operation))) << odd;
  }
  for (size_t size = 0; size < kLinear.find("transa=OP_T") + 11; ++size)
    EXPECT_FALSE(parse_cublas_log_line(kLinear.substr(0, size))) << size;
}

}  // namespace
}  // namespace fastmon::shim
