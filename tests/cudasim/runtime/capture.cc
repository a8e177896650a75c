#include "capture.h"

#include "faults.h"

namespace cudasim {

cudaError_t invalidate(Capture& capture, cudaError_t error, const char* what) {
  capture.is_invalid = true;
  return refuse(error, format("%s is not allowed during a capture", what));
}

cudaError_t forbid_in_capture(const char* api) {
  StreamLock lock(stream_mutex);
  for (Stream* stream : all_streams()) {
    Capture* capture = stream->capture.get();
    if (!capture || capture->mode == cudaStreamCaptureModeRelaxed) continue;
    if (capture->mode == cudaStreamCaptureModeGlobal || capture->thread == std::this_thread::get_id()) {
      return invalidate(*capture, cudaErrorStreamCaptureUnsupported, api);
    }
  }
  return cudaSuccess;
}

bool is_capturing(cudaStream_t handle) {
  StreamLock lock(stream_mutex);
  return stream_of(handle).capture != nullptr;
}

cudaError_t invalidate_capture(cudaStream_t handle, const char* what) {
  StreamLock lock(stream_mutex);
  return invalidate(*stream_of(handle).capture, cudaErrorStreamCaptureUnsupported, what);
}

cudaError_t check_capture_allows(Stream& stream) {
  if (stream.capture && stream.capture->is_invalid) return cudaErrorStreamCaptureInvalidated;
  if (!stream.is_legacy) return cudaSuccess;
  for (Stream* other : all_streams()) {
    if (other->capture && other->is_blocking && other->device == stream.device) {
      return invalidate(*other->capture, cudaErrorStreamCaptureImplicit, "the default stream");
    }
  }
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  StreamLock lock(stream_mutex);
  Stream& stream = stream_of(handle);
  if (auto error = check_usable(stream)) return error;
  if (stream.is_legacy) return refuse(cudaErrorStreamCaptureUnsupported, "the default stream cannot be captured");
  if (stream.capture) return refuse(cudaErrorIllegalState, "the stream is already being captured");
  log_call({.api = __func__, .stream = int64_t(handle)});
  stream.capture = std::make_shared<Capture>(Capture{&stream, mode, std::this_thread::get_id()});
  stream.capture->progress[&stream] = {};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  StreamLock lock(stream_mutex);
  *graph = nullptr;
  Stream& stream = stream_of(handle);
  std::shared_ptr<Capture> capture = stream.capture;
  if (!capture || capture->origin != &stream) return refuse(cudaErrorIllegalState, "no capture began on this stream");
  log_call({.api = __func__, .stream = int64_t(handle)});
  capture->has_ended = true;
  bool is_joined = true;
  for (auto& [member, progress] : capture->progress) {
    member->capture = nullptr;
    is_joined &= capture->progress[&stream][member] == progress[member];
  }
  if (capture->is_invalid) return cudaErrorStreamCaptureInvalidated;
  if (!is_joined) return refuse(cudaErrorStreamCaptureUnjoined, "a capture ends without waiting for a forked stream");
  *graph = new CUgraph_st{std::move(capture->nodes)};
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  StreamLock lock(stream_mutex);
  Capture* capture = stream_of(handle).capture.get();
  *status = !capture              ? cudaStreamCaptureStatusNone
            : capture->is_invalid ? cudaStreamCaptureStatusInvalidated
                                  : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

}  // extern "C"
}  // namespace cudasim
