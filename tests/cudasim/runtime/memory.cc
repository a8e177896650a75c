// Each allocation starts as poison and ends at a guard. Addresses are never reused, so a stale pointer always fails.
#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "capture.h"
#include "devices.h"
#include "faults.h"
#include "poison.h"
#include "settings.h"
#include "streams.h"

namespace cudasim {
namespace {

constexpr size_t kAlignment = 256, kGuardBytes = 16 << 20, kPoisonFileBytes = 8 << 20;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Allocation {
  char *pages, *start, *end, *pages_end;
  Space space;
  int device;
  bool has_margins;
};

std::mutex memory_mutex;
auto& allocations = *new std::map<const char*, Allocation>;  // by the end of their second guard
auto& used_bytes = *new std::map<int, size_t>;

// The allocation in whose pages or guards a pointer lies.
Allocation* allocation_near(const void* pointer) {
  auto found = allocations.upper_bound((const char*)pointer);
  return found != allocations.end() && pointer >= found->second.pages - kGuardBytes ? &found->second : nullptr;
}

// Private mappings of one file of poison take no memory until they are written.
void map_poison(char* pages, size_t bytes) {
  static int file = [] {
    int made = memfd_create("cudasim-poison", MFD_CLOEXEC);
    std::string contents(kPoisonFileBytes, kPoison);
    if (write(made, contents.data(), contents.size()) != ssize_t(contents.size())) abort();
    return made;
  }();
  for (size_t done = 0; done < bytes; done += kPoisonFileBytes) {
    size_t length = std::min(kPoisonFileBytes, bytes - done);
    mmap(pages + done, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file, 0);
  }
}

size_t free_bytes() { return std::max<int64_t>(0, settings.memory_bytes - used_bytes[current_device]); }

cudaError_t allocate(const char* api, void** pointer, size_t bytes, Space space) {
  if (auto error = forbid_in_capture(api)) return error;
  log_call({.api = api, .bytes = int64_t(bytes)});
  *pointer = nullptr;
  if (!bytes) return cudaSuccess;
  std::lock_guard lock(memory_mutex);
  if (space == Space::kDevice && bytes > free_bytes()) {
    return refuse(cudaErrorMemoryAllocation, format("%zu bytes were asked for, and %zu are free", bytes, free_bytes()));
  }
  size_t room = round_up(bytes, kPageBytes);
  void* reserved = mmap(nullptr, room + 2 * kGuardBytes, PROT_NONE, kAnonymous, -1, 0);
  if (reserved == MAP_FAILED) return refuse(cudaErrorMemoryAllocation, "the process has no address space left");
  char* pages = (char*)reserved + kGuardBytes;
  // Where no kernel runs, results are zeros, which the host can take for tokens.
  bool is_poisoned = !settings.skip_kernels;
  if (is_poisoned) {
    map_poison(pages, room);
  } else {
    mprotect(pages, room, PROT_READ | PROT_WRITE);
  }
  char* start = pages + room - round_up(bytes, kAlignment);
  allocations[pages + room + kGuardBytes] = {pages, start, start + bytes, pages + room, space, current_device, is_poisoned};
  if (space == Space::kDevice) used_bytes[current_device] += bytes;
  *pointer = start;
  return cudaSuccess;
}

// Unlike CUDA's, this does not return an earlier fault: TVM frees in destructors, where an error ends the process.
cudaError_t release(const char* api, void* pointer, Space space) {
  if (!pointer) return cudaSuccess;
  if (auto error = forbid_in_capture(api)) return error;
  log_call({.api = api, .waits = true});
  wait_for_device(current_device);
  std::lock_guard lock(memory_mutex);
  Allocation* allocation = allocation_near(pointer);
  if (!allocation || allocation->start != pointer || allocation->space != space) {
    return refuse(cudaErrorInvalidValue, format("%s of %p, which is not its to free", api, pointer));
  }
  mmap(allocation->pages, allocation->pages_end - allocation->pages, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0);
  if (space == Space::kDevice) used_bytes[allocation->device] -= allocation->end - allocation->start;
  allocation->space = Space::kInvalid;
  return cudaSuccess;
}

}  // namespace

Space space_of(const void* start, size_t bytes) {
  std::lock_guard lock(memory_mutex);
  Allocation* allocation = allocation_near(start);
  if (!allocation) return Space::kPageable;
  return start >= allocation->start && (const char*)start + bytes <= allocation->end ? allocation->space : Space::kInvalid;
}

bool are_margins_intact(const void* pointer) {
  std::lock_guard lock(memory_mutex);
  Allocation* near = allocation_near(pointer);
  if (!near || !near->has_margins || near->space == Space::kInvalid) return true;
  return is_poison(near->pages, near->start) && is_poison(near->end, near->pages_end);
}

std::string describe_address(const void* pointer) {
  std::lock_guard lock(memory_mutex);
  Allocation* near = allocation_near(pointer);
  if (!near) return format("to %p, which is not device memory", pointer);
  if (near->space == Space::kInvalid) return "to freed memory";
  return format("out of bounds, at byte %td of an allocation of %td", (char*)pointer - near->start, near->end - near->start);
}

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) { return allocate(__func__, pointer, bytes, Space::kDevice); }
cudaError_t cudaMallocHost(void** pointer, size_t bytes) { return allocate(__func__, pointer, bytes, Space::kPinned); }
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(__func__, pointer, bytes, Space::kPinned);
}

cudaError_t cudaFree(void* pointer) { return release(__func__, pointer, Space::kDevice); }
cudaError_t cudaFreeHost(void* pointer) { return release(__func__, pointer, Space::kPinned); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard lock(memory_mutex);
  *free = free_bytes();
  *total = settings.memory_bytes;
  return cudaSuccess;
}

}  // extern "C"
}  // namespace cudasim
