#include "shared_memory.h"

#include <sys/mman.h>

#include <map>
#include <vector>

#include "blocks.h"
#include "poison.h"

namespace cudasim {
namespace {

// A shared address is an offset into this window.
constexpr size_t kWindowBytes = 1ul << 31, kSharedGuardBytes = 256 << 10;
char* const window = (char*)mmap(nullptr, kWindowBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
size_t window_used;

struct SharedArray {
  char *pages, *start, *end, *pages_end;
  bool is_poisoned;
};

// The dynamic array, and then the static ones.
auto& block_arrays = *new std::vector<SharedArray>;

// Kernels reuse each other's pages, which spares the system calls at each launch.
SharedArray place_array(size_t number, size_t bytes) {
  static auto& placed = *new std::map<std::pair<size_t, size_t>, char*>;
  size_t room = round_up(bytes, kPageBytes);
  char*& pages = placed[{number, room}];
  if (!pages) {
    pages = window + window_used + kSharedGuardBytes;
    window_used += kSharedGuardBytes + room;
    mprotect(pages, room, PROT_READ | PROT_WRITE);
  }
  char* start = pages + room - round_up(bytes, 16);
  SharedArray array{pages, start, start + bytes, pages + room};
  poison(array.pages, array.start);
  poison(array.end, array.pages_end);
  return array;
}

}  // namespace

void prepare_shared_memory(const Kernel& kernel, unsigned dynamic_bytes) {
  block_arrays = {place_array(0, dynamic_bytes)};
  for (const unsigned* bytes = kernel.shared_arrays; *bytes; bytes++) {
    block_arrays.push_back(place_array(block_arrays.size(), *bytes));
  }
}

void forget_shared_contents() {
  for (SharedArray& array : block_arrays) array.is_poisoned = false;
}

bool are_shared_margins_intact() {
  for (SharedArray& array : block_arrays) {
    if (!is_poison(array.pages, array.start) || !is_poison(array.end, array.pages_end)) return false;
  }
  return true;
}

void* shared_array(int number) noexcept {
  SharedArray& array = block_arrays[number - kDynamicShared];
  if (!array.is_poisoned) poison(array.start, array.end);
  array.is_poisoned = true;
  return array.start;
}

bool is_shared(const void* pointer) { return size_t((const char*)pointer - window) < kWindowBytes; }

// Any other pointer gets an address at which an access fails.
uint32_t shared_address(const void* pointer) noexcept { return is_shared(pointer) ? (const char*)pointer - window : 0; }

char* shared_pointer(uint32_t address) { return window + (address < kWindowBytes ? address : 0); }

}  // namespace cudasim
