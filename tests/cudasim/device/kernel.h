// Comes before every kernel, and makes CUDA C++ plain C++.
#pragma once
#include "abi.h"
#include "arithmetic.h"
#include "ptx.h"
#include "threads.h"
#include "types.h"

#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __host__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
// With it, g++ could keep a value across a barrier while another thread writes it.
#define __restrict__

namespace cudasim {

template <class T>
constexpr bool kIsPointer = false;
template <class T>
constexpr bool kIsPointer<T*> = true;

template <class T>
inline T argument(const uint64_t& slot) {
  static_assert(sizeof(T) <= sizeof slot);
  T value;
  __builtin_memcpy(&value, &slot, sizeof value);
  return value;
}

template <auto kFunction>
struct Entry;

template <class... Parameters, void (*kFunction)(Parameters...)>
struct Entry<kFunction> {
  static constexpr Parameter parameters[] = {{sizeof(Parameters), kIsPointer<Parameters>}..., {}};

  template <int... kNumbers>
  static void call(const uint64_t* arguments) {
    kFunction(argument<Parameters>(arguments[kNumbers])...);
  }

  static void run_thread(const uint64_t* arguments) { call<__integer_pack(int{sizeof...(Parameters)})...>(arguments); }
};

}  // namespace cudasim
