#include "log.h"

#include <atomic>
#include <ctime>
#include <mutex>
#include <vector>

#include "devices.h"

namespace cudasim {
namespace {

std::mutex log_mutex;
std::atomic<bool> is_logging;
auto& entries = *new std::vector<Call>;  // like all state here, it outlives the streams' threads at exit
int64_t first_entry;  // numbers are not reused, because work can outlast the log in which it was queued

}  // namespace

int64_t now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

int64_t log_call(Call call) {
  if (!is_logging) return -1;
  std::lock_guard lock(log_mutex);
  call.time_ns = now_ns();
  call.device = current_device;
  entries.push_back(call);
  return first_entry + entries.size() - 1;
}

void log_counts(int64_t entry, const Call& executed) {
  std::lock_guard lock(log_mutex);
  if (entry < first_entry) return;
  Call& call = entries[entry - first_entry];
  call.cp_async_bytes = executed.cp_async_bytes;
  call.mmas = executed.mmas;
  call.mma_blocks = executed.mma_blocks;
}

extern "C" void cudasim_start_log() {
  std::lock_guard lock(log_mutex);
  first_entry += entries.size();
  entries.clear();
  is_logging = true;
}

extern "C" const Call* cudasim_stop_log(int64_t* count) {
  std::lock_guard lock(log_mutex);
  is_logging = false;
  *count = entries.size();
  return entries.data();
}

}  // namespace cudasim
