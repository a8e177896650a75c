#include "streams.h"

#include <thread>

#include "capture.h"
#include "devices.h"
#include "faults.h"
#include "settings.h"

namespace cudasim {
namespace {

auto& streams = *new std::vector<Stream*>;
auto& task_done = *new std::condition_variable;

void work_on(Stream& stream) {
  StreamLock lock(stream_mutex);
  while (!stream.is_destroyed || !stream.tasks.empty()) {
    if (stream.tasks.empty()) {
      stream.has_work.wait(lock);
      continue;
    }
    int64_t early_ns = stream.tasks.front().queued_ns + 1000 * settings.delay_us - now_ns();
    if (stream.needed <= stream.done && early_ns > 0) {
      stream.has_work.wait_for(lock, std::chrono::nanoseconds(early_ns));
      continue;
    }
    Task task = std::move(stream.tasks.front());
    stream.tasks.pop_front();
    for (Mark mark : task.after) wait_for(lock, mark);
    lock.unlock();
    if (task.run) task.run();
    lock.lock();
    stream.done++;
    if (stream.done <= stream.needed) task_done.notify_all();
  }
}

// The legacy default stream and the blocking streams of its device wait for each other.
void add_implicit_marks(Stream& stream, std::vector<Mark>& marks) {
  for (Stream* other : streams) {
    bool is_linked = (stream.is_legacy && other->is_blocking) || (stream.is_blocking && other->is_legacy);
    if (is_linked && other->device == stream.device && other->done < other->queued) {
      marks.push_back({other, other->queued});
    }
  }
}

// All that a wait for the stream must cover.
std::vector<Mark> end_marks(Stream& stream) {
  std::vector<Mark> marks{{&stream, stream.queued}};
  if (stream.is_legacy) add_implicit_marks(stream, marks);
  return marks;
}

cudaError_t check_can_wait(const char* api, cudaStream_t handle) {
  if (auto error = forbid_in_capture(api)) return error;
  if (is_capturing(handle)) return invalidate_capture(handle, api);
  StreamLock lock(stream_mutex);
  return check_usable(stream_of(handle));
}

}  // namespace

const std::vector<Stream*>& all_streams() { return streams; }

Stream& stream_of(cudaStream_t handle) {
  if (handle && handle != cudaStreamLegacy) return *handle;
  for (Stream* stream : streams) {
    if (stream->is_legacy && stream->device == current_device) return *stream;
  }
  return *streams.emplace_back(new Stream{.device = current_device, .is_legacy = true});
}

cudaError_t check_usable(Stream& stream) {
  if (stream.is_destroyed) return refuse(cudaErrorInvalidResourceHandle, "a destroyed stream is used");
  if (auto error = check_capture_allows(stream)) return error;
  return fault();
}

Mark enqueue(Stream& stream, std::function<void()> run, std::vector<Mark> after) {
  add_implicit_marks(stream, after);
  if (stream.tasks.empty()) stream.has_work.notify_one();
  stream.tasks.push_back({std::move(run), std::move(after), now_ns()});
  if (!stream.has_worker) std::thread(work_on, std::ref(stream)).detach();
  stream.has_worker = true;
  return {&stream, ++stream.queued};
}

void start(Stream& stream, const Work& work) {
  Call call = work.call;
  call.stream = stream.is_legacy ? 0 : int64_t(&stream);
  int64_t entry = log_call(call);
  if (work.is_kernel && settings.skip_kernels) return;
  enqueue(stream, [run = work.run, entry] {
    Call executed{};
    if (!fault()) run(executed);
    log_counts(entry, executed);
  });
}

cudaError_t submit(cudaStream_t handle, Work work) {
  StreamLock lock(stream_mutex);
  Stream& stream = stream_of(handle);
  if (auto error = check_usable(stream)) return error;
  if (work.is_kernel && stream.device != current_device) {
    return refuse(cudaErrorInvalidResourceHandle, format("%s on a stream of another device", work.call.api));
  }
  if (stream.capture) {
    stream.capture->add(stream, std::move(work));
  } else {
    start(stream, work);
  }
  return cudaSuccess;
}

bool is_reached(Mark mark) { return mark.stream->done >= mark.tasks; }

void wait_for(StreamLock& lock, Mark mark) {
  if (is_reached(mark)) return;
  mark.stream->needed = std::max(mark.stream->needed, mark.tasks);
  mark.stream->has_work.notify_one();
  task_done.wait(lock, [&] { return is_reached(mark); });
}

cudaError_t wait_for_stream(cudaStream_t handle) {
  StreamLock lock(stream_mutex);
  for (Mark mark : end_marks(stream_of(handle))) wait_for(lock, mark);
  return fault();
}

void wait_for_device(int device) {
  StreamLock lock(stream_mutex);
  for (Stream* stream : std::vector(streams)) {
    if (stream->device == device) wait_for(lock, {stream, stream->queued});
  }
}

extern "C" {

// Finishes all work without counting as a call of the program's.
void cudasim_drain() {
  for (int device = 0; device < settings.devices; device++) wait_for_device(device);
}

// Makes the workers look at a new delay.
void cudasim_wake_streams() {
  StreamLock lock(stream_mutex);
  for (Stream* stream : streams) stream->has_work.notify_one();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  StreamLock lock(stream_mutex);
  *handle = streams.emplace_back(new Stream{.device = current_device, .is_blocking = !(flags & cudaStreamNonBlocking)});
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithFlags(handle, cudaStreamDefault); }

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  StreamLock lock(stream_mutex);
  Stream& stream = stream_of(handle);
  if (stream.is_legacy || stream.is_destroyed) return refuse(cudaErrorInvalidResourceHandle, "no such stream");
  stream.is_destroyed = true;
  stream.has_work.notify_one();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  if (auto error = check_can_wait(__func__, handle)) return error;
  log_call({.api = __func__, .stream = int64_t(handle), .waits = true});
  return wait_for_stream(handle);
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  if (auto error = check_can_wait(__func__, handle)) return error;
  log_call({.api = __func__, .stream = int64_t(handle)});
  StreamLock lock(stream_mutex);
  for (Mark mark : end_marks(stream_of(handle))) {
    if (!is_reached(mark)) return cudaErrorNotReady;
  }
  return fault();
}

cudaError_t cudaDeviceSynchronize() {
  if (auto error = forbid_in_capture(__func__)) return error;
  log_call({.api = __func__, .waits = true});
  wait_for_device(current_device);
  return fault();
}

}  // extern "C"
}  // namespace cudasim
