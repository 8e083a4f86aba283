// NCCL's functions that nccl.h does not declare.
#pragma once

#include <nccl.h>

// From nccl_device/core.h, which needs nvcc.
extern "C" {
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* requirements, void* device_comm);
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void* device_comm);
}
