// CUDA's arithmetic functions. They are declared here because <cmath> takes longer to compile than most kernels.
#pragma once
#include "abi.h"

#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")

#define CUDASIM_UNARY(name)                                        \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return __builtin_##name##f(x); }    \
  inline double name(double x) { return __builtin_##name(x); }

CUDASIM_UNARY(atan)
CUDASIM_UNARY(ceil)
CUDASIM_UNARY(cos)
CUDASIM_UNARY(erf)
CUDASIM_UNARY(exp)
CUDASIM_UNARY(exp2)
CUDASIM_UNARY(fabs)
CUDASIM_UNARY(floor)
CUDASIM_UNARY(log)
CUDASIM_UNARY(log2)
CUDASIM_UNARY(nearbyint)
CUDASIM_UNARY(rint)
CUDASIM_UNARY(round)
CUDASIM_UNARY(sin)
CUDASIM_UNARY(sqrt)
CUDASIM_UNARY(tan)
CUDASIM_UNARY(tanh)
CUDASIM_UNARY(trunc)

inline float powf(float x, float y) { return __builtin_powf(x, y); }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

// If one of two floats is NaN, these give the other.
template <class A, class B>
inline auto max(A a, B b) -> decltype(a + b) {
  return a > b || b != b ? a : b;
}
template <class A, class B>
inline auto min(A a, B b) -> decltype(a + b) {
  return a < b || b != b ? a : b;
}
inline float fmaxf(float a, float b) { return max(a, b); }
inline float fminf(float a, float b) { return min(a, b); }

inline int __float_as_int(float x) { return cudasim::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return cudasim::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return cudasim::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return cudasim::bit_cast<float>(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  uint64_t bytes = uint64_t{high} << 32 | low;
  auto pick = [&](int n) { return unsigned(bytes >> 8 * (selector >> 4 * n & 7) & 0xFF) << 8 * n; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}
