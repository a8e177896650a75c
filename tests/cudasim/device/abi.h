// What a compiled kernel and the simulator's runtime know of each other.
#pragma once
#include <stdint.h>

namespace cudasim {

struct Index {
  unsigned x, y, z;
};

struct Parameter {
  unsigned bytes;
  bool is_pointer;
};

// Each compiled kernel exports one of these as `cudasim_kernel`.
struct Kernel {
  void (*run_thread)(const uint64_t* arguments);
  const Parameter* parameters;   // ends with one of no bytes
  const unsigned* shared_arrays;  // the bytes of each static array, and then zero
  unsigned max_threads;
};

constexpr int kDynamicShared = -1;

// Poisons the array when a block first asks for it. Being `const` lets the compiler move the call past an early
// return, so that an idle block costs nothing.
__attribute__((const)) void* shared_array(int number) noexcept;
__attribute__((const)) uint32_t shared_address(const void* pointer) noexcept;

enum class Shuffle { kIndex, kUp, kDown, kXor };

void sync_block() noexcept;
void sync_warp(uint32_t mask) noexcept;
uint64_t shuffle(Shuffle kind, uint32_t mask, uint64_t value, int operand, int width) noexcept;
uint32_t ballot(uint32_t mask, bool predicate) noexcept;

template <class To, class From>
inline __attribute__((always_inline)) To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

}  // namespace cudasim
