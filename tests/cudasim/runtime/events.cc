// Events. Their times are the host's, from when the stream reached them.
#include <atomic>
#include <optional>

#include "capture.h"
#include "faults.h"

// Never deleted, so that a destroyed one is recognized.
struct CUevent_st {
  bool has_timing, is_destroyed;
  std::optional<cudasim::Mark> mark;
  std::shared_ptr<std::atomic<int64_t>> time_ns;  // a new one for each record, as an older one may still be queued
  // If it was last recorded in a capture, it stands only for a dependency in there.
  std::shared_ptr<cudasim::Capture> capture;
  cudasim::Progress progress;
};

namespace cudasim {
namespace {

cudaError_t check_event(cudaEvent_t event) {
  if (event && !event->is_destroyed) return cudaSuccess;
  return refuse(cudaErrorInvalidResourceHandle, "a destroyed event is used");
}

cudaError_t check_observable(cudaEvent_t event) {
  if (auto error = check_event(event)) return error;
  if (!event->capture) return fault();
  return invalidate(*event->capture, cudaErrorCapturedEvent, "looking at an event that was recorded");
}

cudaError_t join_capture(Stream& stream, CUevent_st& event) {
  if (event.capture->has_ended) return refuse(cudaErrorCapturedEvent, "a stream waits for an event of an old capture");
  if (stream.is_legacy || (stream.capture && stream.capture != event.capture)) {
    return invalidate(*event.capture, cudaErrorStreamCaptureIsolation, "a wait from outside");
  }
  stream.capture = event.capture;
  Progress& progress = stream.capture->progress[&stream];
  for (auto [other, nodes] : event.progress) progress[other] = std::max(progress[other], nodes);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  log_call({.api = __func__});
  *event = new CUevent_st{.has_timing = !(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  StreamLock lock(stream_mutex);
  if (auto error = check_event(event)) return error;
  *event = {.is_destroyed = true};
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  StreamLock lock(stream_mutex);
  Stream& stream = stream_of(handle);
  if (auto error = check_event(event)) return error;
  if (auto error = check_usable(stream)) return error;
  event->capture = stream.capture;
  if (stream.capture) {
    event->progress = stream.capture->progress[&stream];
    return cudaSuccess;
  }
  log_call({.api = __func__, .stream = int64_t(handle)});
  event->time_ns = std::make_shared<std::atomic<int64_t>>();
  event->mark = enqueue(stream, [time_ns = event->time_ns] { *time_ns = now_ns(); });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (auto error = forbid_in_capture(__func__)) return error;
  StreamLock lock(stream_mutex);
  if (auto error = check_observable(event)) return error;
  log_call({.api = __func__});
  return !event->mark || is_reached(*event->mark) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (auto error = forbid_in_capture(__func__)) return error;
  StreamLock lock(stream_mutex);
  if (auto error = check_observable(event)) return error;
  log_call({.api = __func__, .waits = true});
  if (event->mark) wait_for(lock, *event->mark);
  return fault();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  StreamLock lock(stream_mutex);
  for (cudaEvent_t event : {start, end}) {
    if (auto error = check_observable(event)) return error;
    if (!event->has_timing || !event->mark) return refuse(cudaErrorInvalidResourceHandle, "an event has no time");
  }
  if (!is_reached(*start->mark) || !is_reached(*end->mark)) return cudaErrorNotReady;
  *milliseconds = (*end->time_ns - *start->time_ns) / 1e6;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  StreamLock lock(stream_mutex);
  Stream& stream = stream_of(handle);
  if (auto error = check_event(event)) return error;
  if (auto error = check_usable(stream)) return error;
  if (event->capture) return join_capture(stream, *event);
  if (!event->mark) return cudaSuccess;
  if (stream.capture) return invalidate(*stream.capture, cudaErrorStreamCaptureIsolation, "waiting for outside work");
  log_call({.api = __func__, .stream = int64_t(handle)});
  enqueue(stream, nullptr, {*event->mark});
  return cudaSuccess;
}

}  // extern "C"
}  // namespace cudasim
