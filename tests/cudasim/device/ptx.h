// The PTX instructions that are modelled. ptx.py picks one by its opcode, and passes the operands in the text's order.
#pragma once
#include "abi.h"

namespace cudasim::ptx {

using B32 = uint32_t;
using B64 = uint64_t;

template <class T, class Bits>
inline __attribute__((always_inline)) void assign(T& output, Bits bits) {
  output = bit_cast<T>(bits);
}

using Mma = void(B32& d0, B32& d1, B32& d2, B32& d3, B32 a0, B32 a1, B32 a2, B32 a3, B32 b0, B32 b1, B32 c0, B32 c1,
                 B32 c2, B32 c3) noexcept;
Mma mma_f16, mma_bf16, mma_tf32;

using Ldmatrix = void(B32& d0, B32& d1, B32& d2, B32& d3, B32 row) noexcept;
Ldmatrix ldmatrix_x4, ldmatrix_x4_trans;

void cp_async(B32 target, B64 source, B32 bytes, B32 source_bytes = 16) noexcept;
void cp_async_commit_group() noexcept;
void cp_async_wait_group(B32 pending) noexcept;

void cvt_f16x2(B32& d, B32 high, B32 low) noexcept;
void cvt_bf16x2(B32& d, B32 high, B32 low) noexcept;
void fma_bf16x2(B32& d, B32 a, B32 b, B32 c) noexcept;
void ex2_ftz(B32& d, B32 a) noexcept;
void ld_global(B32& d, B64 address) noexcept;

}  // namespace cudasim::ptx
