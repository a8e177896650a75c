// How CUDA threads find their place and work together.
#pragma once
#include "abi.h"

namespace cudasim {

// The runtime changes these between threads, but no thread sees them change.
extern const Index threadIdx, blockIdx, blockDim, gridDim;

template <class T>
inline T shuffle_value(Shuffle kind, unsigned mask, T value, int operand, int width) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shuffle(kind, mask, bits, operand, width);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace cudasim

using cudasim::blockDim, cudasim::blockIdx, cudasim::gridDim, cudasim::threadIdx;

inline void __syncthreads() { cudasim::sync_block(); }
inline void __syncwarp(unsigned mask = ~0u) { cudasim::sync_warp(mask); }
inline void __threadfence() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
inline unsigned __ballot_sync(unsigned mask, int predicate) { return cudasim::ballot(mask, predicate); }
inline uint64_t __cvta_generic_to_shared(const void* pointer) { return cudasim::shared_address(pointer); }

template <class T>
inline T __ldcg(const T* address) {
  return *address;
}

#define CUDASIM_SHUFFLE(name, kind)                                                 \
  template <class T>                                                                \
  inline T name(unsigned mask, T value, int operand, int width = 32) {              \
    return cudasim::shuffle_value(cudasim::Shuffle::kind, mask, value, operand, width); \
  }

CUDASIM_SHUFFLE(__shfl_sync, kIndex)
CUDASIM_SHUFFLE(__shfl_up_sync, kUp)
CUDASIM_SHUFFLE(__shfl_down_sync, kDown)
CUDASIM_SHUFFLE(__shfl_xor_sync, kXor)

// Only the overloads that CUDA has, so that what compiles here compiles there.
#define CUDASIM_ATOMIC(name, T, result) \
  inline T name(T* address, T value) {  \
    T old = *address;                   \
    *address = result;                  \
    return old;                         \
  }
#define CUDASIM_INTEGER_ATOMIC(name, result) \
  CUDASIM_ATOMIC(name, int, result)          \
  CUDASIM_ATOMIC(name, unsigned, result)     \
  CUDASIM_ATOMIC(name, unsigned long long, result)

// Threads only take turns at barriers and warp instructions, so a plain update is atomic.
CUDASIM_INTEGER_ATOMIC(atomicAdd, old + value)
CUDASIM_INTEGER_ATOMIC(atomicAnd, old & value)
CUDASIM_INTEGER_ATOMIC(atomicOr, old | value)
CUDASIM_INTEGER_ATOMIC(atomicExch, value)
CUDASIM_INTEGER_ATOMIC(atomicMax, old > value ? old : value)
CUDASIM_INTEGER_ATOMIC(atomicMin, old < value ? old : value)
CUDASIM_ATOMIC(atomicMax, long long, old > value ? old : value)
CUDASIM_ATOMIC(atomicMin, long long, old < value ? old : value)
CUDASIM_ATOMIC(atomicAdd, float, old + value)
CUDASIM_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
