// Copies and fills. Pinned memory is touched only when the stream reaches the copy, and pageable memory at the call.
#include <cstring>
#include <vector>

#include "capture.h"
#include "faults.h"
#include "memory.h"
#include "settings.h"
#include "streams.h"

namespace cudasim {
namespace {

// The driver stages an upload from pageable memory up to this size. A larger one makes the caller wait.
constexpr size_t kStagedBytes = 64 << 10;
// When kernels are skipped, so is anything larger than this, such as weights.
constexpr size_t kSkippedBytes = 1 << 20;

bool is_skipped(size_t bytes) { return settings.skip_kernels && bytes > kSkippedBytes; }

// Memory can be freed between a capture and its replay.
bool is_still_valid(const void* pointer, size_t bytes) {
  if (space_of(pointer, bytes) != Space::kInvalid) return true;
  report_fault(cudaErrorIllegalAddress, "a copy or fill has an access " + describe_address(pointer));
  return false;
}

bool is_direction(cudaMemcpyKind kind, Space from, Space to) {
  bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  return kind == cudaMemcpyDefault || (from_device == (from == Space::kDevice) && to_device == (to == Space::kDevice));
}

cudaError_t copy(const char* api, void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream,
                 bool waits) {
  if (!bytes) return cudaSuccess;
  Space source = space_of(from, bytes), target = space_of(to, bytes);
  if (source == Space::kInvalid || target == Space::kInvalid) {
    return refuse(cudaErrorInvalidValue, format("%s of %zu bytes is out of bounds, or in freed memory", api, bytes));
  }
  if (!is_direction(kind, source, target)) return refuse(cudaErrorInvalidValue, format("%s has the wrong kind", api));
  if ((source == Space::kPageable || target == Space::kPageable) && is_capturing(stream)) {
    return invalidate_capture(stream, "a copy of pageable memory");
  }
  waits |= target == Space::kPageable || (source == Space::kPageable && bytes > kStagedBytes);

  std::vector<char> staged;
  if (source == Space::kPageable && !waits) staged.assign((const char*)from, (const char*)from + bytes);
  auto run = [=, staged = std::move(staged)](Call&) {
    const void* data = staged.empty() ? from : staged.data();
    bool is_needed = target != Space::kDevice || !is_skipped(bytes);  // the host may read what it downloads
    if (is_still_valid(data, bytes) && is_still_valid(to, bytes) && is_needed) memmove(to, data, bytes);
  };
  if (auto error = submit(stream, {{.api = api, .bytes = int64_t(bytes), .waits = waits}, std::move(run)})) return error;
  return waits ? wait_for_stream(stream) : cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return copy(__func__, to, from, bytes, kind, nullptr, true);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  return copy(__func__, to, from, bytes, kind, stream, false);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return copy(__func__, to, from, bytes, cudaMemcpyDeviceToDevice, stream, false);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (!bytes) return cudaSuccess;
  if (Space space = space_of(to, bytes); space == Space::kInvalid || space == Space::kPageable) {
    return refuse(cudaErrorInvalidValue, format("%s of %zu bytes is not within an allocation", __func__, bytes));
  }
  auto run = [=](Call&) {
    if (is_still_valid(to, bytes) && !is_skipped(bytes)) memset(to, value, bytes);
  };
  return submit(stream, {{.api = __func__, .bytes = int64_t(bytes)}, run});
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }

}  // extern "C"
}  // namespace cudasim
