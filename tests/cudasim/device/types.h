// CUDA's vector types and `half`. Their alignments are CUDA's, and every access is checked against them.
#pragma once
#include "abi.h"

#define CUDASIM_VECTORS(name, T)                                       \
  struct alignas(2 * sizeof(T)) name##2 {                              \
    T x, y;                                                            \
  };                                                                   \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 {         \
    T x, y, z, w;                                                      \
  };                                                                   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }           \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

CUDASIM_VECTORS(char, signed char)
CUDASIM_VECTORS(uchar, unsigned char)
CUDASIM_VECTORS(short, short)
CUDASIM_VECTORS(ushort, unsigned short)
CUDASIM_VECTORS(int, int)
CUDASIM_VECTORS(uint, unsigned)
CUDASIM_VECTORS(longlong, long long)
CUDASIM_VECTORS(ulonglong, unsigned long long)
CUDASIM_VECTORS(float, float)

using half = _Float16;
using __half = half;

struct alignas(4) half2 {
  half x, y;
};
using __half2 = half2;

inline half2 make_half2(half x, half y) { return {x, y}; }
inline float __half2float(half value) { return value; }
inline half __float2half(float value) { return value; }
inline half __float2half_rn(float value) { return value; }
inline half __ushort_as_half(unsigned short bits) { return cudasim::bit_cast<half>(bits); }
inline unsigned short __half_as_ushort(half value) { return cudasim::bit_cast<unsigned short>(value); }
inline bool __hgt(half a, half b) { return a > b; }
inline bool __hlt(half a, half b) { return a < b; }
