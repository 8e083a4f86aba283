// cuDNN's versions, errors and handles.
#include <cudnn.h>

#include "nullgpu/common/driver_client.h"
#include "nullgpu/common/settings.h"

namespace nullgpu::api {

size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType property, int* value) {
  return answer(value, std::array{CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL}[property], CUDNN_STATUS_BAD_PARAM);
}

}  // namespace nullgpu::api
