// Streams put off their work until someone waits for it, or it has lain for a while. So a missing wait reads old data,
// and a process that never waits still makes progress.
#pragma once
#include <cuda_runtime_api.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "log.h"

namespace cudasim {

struct Capture;
using Stream = CUstream_st;

struct Work {
  Call call;
  std::function<void(Call& counts)> run;
  bool is_kernel = false;
};

// A point in a stream: it is reached when that many tasks are done.
struct Mark {
  Stream* stream;
  uint64_t tasks;
};

struct Task {
  std::function<void()> run;
  std::vector<Mark> after;
  int64_t queued_ns;
};

// Guards every stream, event and capture.
inline auto& stream_mutex = *new std::mutex;
using StreamLock = std::unique_lock<std::mutex>;

// These take the lock. `submit` queues the work, or adds it to the stream's capture.
cudaError_t submit(cudaStream_t handle, Work work);
cudaError_t wait_for_stream(cudaStream_t handle);
void wait_for_device(int device);

// These need it.
Stream& stream_of(cudaStream_t handle);
const std::vector<Stream*>& all_streams();
cudaError_t check_usable(Stream& stream);
void start(Stream& stream, const Work& work);
Mark enqueue(Stream& stream, std::function<void()> run, std::vector<Mark> after = {});
bool is_reached(Mark mark);
void wait_for(StreamLock& lock, Mark mark);

}  // namespace cudasim

// Streams are never deleted, so that marks stay valid and a destroyed one is recognized.
struct CUstream_st {
  int device;
  bool is_legacy, is_blocking, is_destroyed, has_worker;
  std::deque<cudasim::Task> tasks;
  uint64_t queued, done, needed;
  std::condition_variable has_work;
  std::shared_ptr<cudasim::Capture> capture;
};
