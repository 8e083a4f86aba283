// Copies and fills.
#include "nullgpu/common/settings.h"
#include "nullgpu/driver/address_space.h"
#include "nullgpu/driver/timeline.h"

namespace nullgpu {
namespace {

using Memory = Activity::Memory;

constexpr double kLatencySeconds = 2e-6;
constexpr double kHostBytesPerSecond = 25e9;
constexpr double kDeviceBytesPerSecond = 750e9;

// `height` rows of `width` bytes. A plain copy is one row.
struct Copy {
  CUdeviceptr destination;
  CUdeviceptr source;
  size_t width;
  size_t height = 1;
  size_t destination_pitch = 0;
  size_t source_pitch = 0;
};

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

bool on_host(Memory kind) { return kind == Memory::kPageable || kind == Memory::kPinned; }

void move_row(CUdeviceptr destination, CUdeviceptr source, size_t bytes, const Activity& copy) {
  auto* to = reinterpret_cast<void*>(destination);
  const auto* from = reinterpret_cast<const void*>(source);
  if (copy.destination != Memory::kDevice) {
    if (copy.source == Memory::kPageable) {
      std::memmove(to, from, bytes);
    } else {
      memory::read(to, source, bytes);
    }
  } else if (copy.bytes > kMaxPayloadBytes) {
    memory::clear(destination, bytes);
  } else if (copy.source == Memory::kPageable) {
    memory::write(destination, from, bytes);
  } else {
    memory::copy(destination, source, bytes);
  }
}

CUresult submit_copy(Copy copy, CUstream handle, bool synchronous) {
  Stream& stream = resolve(handle);
  if (copy.width == 0 || copy.height == 0) return CUDA_SUCCESS;
  require_valid(copy.destination != 0 && copy.source != 0);
  const size_t source_extent = (copy.height - 1) * copy.source_pitch + copy.width;
  const Activity activity{.kind = Activity::Kind::kCopy,
                          .source = memory::classify(copy.source, source_extent),
                          .destination = memory::classify(
                              copy.destination, (copy.height - 1) * copy.destination_pitch + copy.width),
                          .bytes = copy.width * copy.height};
  const bool crosses_bus = on_host(activity.source) || on_host(activity.destination);
  const bool waits = activity.destination == Memory::kPageable || (synchronous && crosses_bus) ||
                     (activity.source == Memory::kPageable && activity.destination != Memory::kDevice);
  if (waits) forbid_capture(stream);

  // The caller may reuse pageable memory as soon as the call returns.
  std::shared_ptr<std::string> staged;
  if (!waits && activity.source == Memory::kPageable && activity.bytes <= kMaxPayloadBytes) {
    staged = std::make_shared<std::string>(reinterpret_cast<const char*>(copy.source), source_extent);
    copy.source = address_of(staged->data());
  }
  const double rate = crosses_bus ? kHostBytesPerSecond : kDeviceBytesPerSecond;
  submit(stream, {activity, modelled_ns(kLatencySeconds + static_cast<double>(activity.bytes) / rate),
                  [copy, activity, staged] {
                    for (size_t row = 0; row < copy.height; ++row) {
                      move_row(copy.destination + row * copy.destination_pitch,
                               copy.source + row * copy.source_pitch, copy.width, activity);
                    }
                  }});
  if (waits) timeline::wait(*timeline::mark(stream));
  return CUDA_SUCCESS;
}

CUresult copy_async(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return submit_copy({to, from, bytes}, stream, false);
}

CUresult copy_now(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return submit_copy({to, from, bytes}, nullptr, true);
}

void require_batch_stream(CUstream handle) {
  const Stream& stream = resolve(handle);
  require_valid(&stream != stream.context->legacy_stream);
}

Copy rows_of(const CUDA_MEMCPY2D* rows) {
  require_valid(rows != nullptr && rows->srcMemoryType != CU_MEMORYTYPE_ARRAY &&
                rows->dstMemoryType != CU_MEMORYTYPE_ARRAY);
  const CUdeviceptr to =
      rows->dstMemoryType == CU_MEMORYTYPE_HOST ? address_of(rows->dstHost) : rows->dstDevice;
  const CUdeviceptr from =
      rows->srcMemoryType == CU_MEMORYTYPE_HOST ? address_of(rows->srcHost) : rows->srcDevice;
  return {to + rows->dstY * rows->dstPitch + rows->dstXInBytes,
          from + rows->srcY * rows->srcPitch + rows->srcXInBytes,
          rows->WidthInBytes,
          rows->Height,
          rows->dstPitch,
          rows->srcPitch};
}

template <class Element>
CUresult fill(CUdeviceptr destination, Element value, size_t count, CUstream handle) {
  Stream& stream = resolve(handle);
  if (count == 0) return CUDA_SUCCESS;
  const size_t bytes = count * sizeof value;
  const Memory kind = memory::classify(destination, bytes);
  require_valid(kind != Memory::kPageable);
  const Activity activity{
      .kind = Activity::Kind::kFill, .destination = kind, .bytes = bytes, .fill_value = value};
  const double seconds = kLatencySeconds + static_cast<double>(bytes) / (2 * kDeviceBytesPerSecond);
  submit(stream, {activity, modelled_ns(seconds), [=] {
                    if (value == 0 || (kind == Memory::kDevice && bytes > kMaxPayloadBytes)) {
                      memory::clear(destination, bytes);
                    } else {
                      memory::write(destination, std::vector(count, value).data(), bytes);
                    }
                  }});
  return CUDA_SUCCESS;
}

}  // namespace

namespace api {

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) { return copy_now(to, from, bytes); }
CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes) { return copy_now(to, from, bytes); }

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t bytes) {
  return copy_now(to, address_of(from), bytes);
}

CUresult cuMemcpyDtoH_v2(void* to, CUdeviceptr from, size_t bytes) {
  return copy_now(address_of(to), from, bytes);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy_async(to, from, bytes, stream);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy_async(to, from, bytes, stream);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return copy_async(to, address_of(from), bytes, stream);
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy_async(address_of(to), from, bytes, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes,
                           CUstream stream) {
  return copy_async(to, from, bytes, stream);
}

CUresult cuMemcpyBatchAsync_v2(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                               CUmemcpyAttributes* attributes, size_t*, size_t, CUstream stream) {
  require_valid(to != nullptr && from != nullptr && sizes != nullptr && attributes != nullptr);
  require_batch_stream(stream);
  for (size_t index = 0; index < count; ++index) copy_async(to[index], from[index], sizes[index], stream);
  return CUDA_SUCCESS;
}

// Only between pointers, whose elements are bytes.
CUresult cuMemcpy3DBatchAsync_v2(size_t count, CUDA_MEMCPY3D_BATCH_OP* copies, unsigned long long,
                                 CUstream stream) {
  require_valid(copies != nullptr);
  require_batch_stream(stream);
  for (const auto& [from, to, extent, order, flags] : std::span(copies, count)) {
    require_valid(from.type == CU_MEMCPY_OPERAND_TYPE_POINTER && to.type == CU_MEMCPY_OPERAND_TYPE_POINTER);
    const size_t to_pitch = std::max(to.op.ptr.rowLength, extent.width);
    const size_t from_pitch = std::max(from.op.ptr.rowLength, extent.width);
    for (size_t layer = 0; layer < extent.depth; ++layer) {
      submit_copy({to.op.ptr.ptr + layer * to_pitch * std::max(to.op.ptr.layerHeight, extent.height),
                   from.op.ptr.ptr + layer * from_pitch * std::max(from.op.ptr.layerHeight, extent.height),
                   extent.width, extent.height, to_pitch, from_pitch},
                  stream, false);
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpy2D_v2(const CUDA_MEMCPY2D* rows) { return submit_copy(rows_of(rows), nullptr, true); }

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D* rows, CUstream stream) {
  return submit_copy(rows_of(rows), stream, false);
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t count) {
  return fill(to, value, count, nullptr);
}
CUresult cuMemsetD32_v2(CUdeviceptr to, unsigned value, size_t count) {
  return fill(to, value, count, nullptr);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}

}  // namespace api
}  // namespace nullgpu
