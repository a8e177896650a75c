// The record of calls that tests and benchmarks read. observation.py has the same layout, and describes the fields.
#pragma once
#include <cstdint>

namespace cudasim {

struct Call {
  const char* api;
  const char* kernel;
  int64_t time_ns, device, stream;
  int64_t grid[3], threads, shared_bytes;
  int64_t bytes;
  int64_t waits, in_graph;
  int64_t cp_async_bytes, mmas, mma_blocks;
};

int64_t now_ns();

// Returns the entry's number, or -1 if no log is being kept.
int64_t log_call(Call call);
void log_counts(int64_t entry, const Call& executed);

}  // namespace cudasim
