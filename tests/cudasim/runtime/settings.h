// What Python chooses. native.py has the same layout.
#pragma once
#include <cstdint>

namespace cudasim {

struct Settings {
  int64_t capability;  // 90 for 9.0
  int64_t shared_bytes;  // the most that a block may opt in to
  int64_t multiprocessors;
  int64_t devices;
  int64_t memory_bytes;  // of each device
  int64_t delay_us;  // for which a stream leaves work alone that nobody waits for
  int64_t skip_kernels;
  // Returns the path of the shared object for one kernel of a module, or null.
  const char* (*compile)(const char* source, const char* name);
};

constexpr unsigned kDefaultSharedBytes = 48 * 1024;
constexpr unsigned kMaxThreads = 1024;

extern "C" Settings cudasim_settings;
inline Settings& settings = cudasim_settings;

}  // namespace cudasim
