// Stream capture, and the calls that it forbids.
#pragma once
#include <map>
#include <thread>

#include "streams.h"

namespace cudasim {

// For each stream, how many of its captured nodes come before some point.
using Progress = std::map<Stream*, size_t>;

struct Capture {
  Stream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool is_invalid, has_ended;
  std::vector<Work> nodes;  // in the order of their calls, which respects every dependency
  std::map<Stream*, Progress> progress;  // at the end of each stream that takes part

  void add(Stream& stream, Work work) {
    nodes.push_back(std::move(work));
    progress[&stream][&stream]++;
  }
};

// These take the streams' lock.
cudaError_t forbid_in_capture(const char* api);
bool is_capturing(cudaStream_t handle);
cudaError_t invalidate_capture(cudaStream_t handle, const char* what);

// These need it.
cudaError_t check_capture_allows(Stream& stream);
cudaError_t invalidate(Capture& capture, cudaError_t error, const char* what);

}  // namespace cudasim

struct CUgraph_st {
  std::vector<cudasim::Work> nodes;
};
