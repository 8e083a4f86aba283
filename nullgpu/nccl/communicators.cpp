#include <nccl.h>
namespace nullgpu::api {
ncclResult_t ncclGetVersion(int* version) { *version = NCCL_VERSION_CODE; return ncclSuccess; }
}
