// mma and ldmatrix. Lane 4g + t is thread t of group g.
#include <cstring>

#include "../device/ptx.h"
#include "blocks.h"
#include "shared_memory.h"

namespace cudasim::ptx {
namespace {

// How a 32-bit register holds elements of A or B, lowest first.
struct F16 {
  static constexpr int kPerWord = 2;
  static float element(B32 word, int n) { return bit_cast<_Float16>(uint16_t(word >> 16 * n)); }
};
struct Bf16 {
  static constexpr int kPerWord = 2;
  static float element(B32 word, int n) { return bit_cast<float>(word >> 16 * n << 16); }
};
struct Tf32 {
  static constexpr int kPerWord = 1;
  static float element(B32 word, int) { return bit_cast<float>(word >> 13 << 13); }
};

void require_whole_warp(uint32_t lanes) {
  if (lanes != kAllLanes) fail(cudaErrorIllegalInstruction, "mma or ldmatrix runs without all 32 lanes");
}

using Doubles = double __attribute__((vector_size(32)));

// In all these shapes, A is 16 rows and B is 8 columns of eight words. A lane holds
//   a0..a3: words t, t, t + 4, t + 4 of rows g, g + 8, g, g + 8
//   b0, b1: words t, t + 4 of column g
//   c0..c3: columns 2t, 2t + 1, 2t, 2t + 1 of rows g, g, g + 8, g + 8
// Products are exact, and their sum is taken in float64 and rounded once. A GPU keeps fewer bits, and truncates.
template <class Type>
void multiply(Warp& warp, uint32_t lanes) {
  require_whole_warp(lanes);
  counts->mmas++;
  constexpr int kPerWord = Type::kPerWord;
  auto *a_words = warp.operands, *b_words = warp.operands + 4, *c_words = warp.operands + 6;

  double a[4][kPerWord][kLanes];
  for (int r = 0; r < 4; r++) {
    for (int n = 0; n < kPerWord; n++) {
      for (int lane = 0; lane < kLanes; lane++) a[r][n][lane] = Type::element(a_words[r][lane], n);
    }
  }
  // The last two indices are a column's parity and its t, as in the registers of C.
  Doubles b[8][kPerWord][2];
  for (int word = 0; word < 8; word++) {
    for (int n = 0; n < kPerWord; n++) {
      for (int g = 0; g < 8; g++) b[word][n][g % 2][g / 2] = Type::element(b_words[word / 4][4 * g + word % 4], n);
    }
  }
  for (int g = 0; g < 8; g++) {
    Doubles sums[4];
#pragma GCC unroll 4
    for (int r = 0; r < 4; r++) {
      auto c = [&](int t) { return double(bit_cast<float>(c_words[r][4 * g + t])); };
      sums[r] = Doubles{c(0), c(1), c(2), c(3)};
    }
#pragma GCC unroll 8
    for (int word = 0; word < 8; word++) {
      for (int n = 0; n < kPerWord; n++) {
#pragma GCC unroll 4
        for (int r = 0; r < 4; r++) sums[r] += a[word / 4 * 2 + r / 2][n][4 * g + word % 4] * b[word][n][r % 2];
      }
    }
    for (int r = 0; r < 4; r++) {
      for (int t = 0; t < 4; t++) warp.results[r][4 * g + t] = bit_cast<B32>(float(sums[r][t]));
    }
  }
}

// Lane 8m + r gives the address of row r of matrix m. Each lane gets elements 2t and 2t + 1 of row g of every matrix.
template <bool kTransposed>
void load_matrices(Warp& warp, uint32_t lanes) {
  require_whole_warp(lanes);
  for (int m = 0; m < 4; m++) {
    uint16_t rows[8][8], columns[8][8];
    for (int r = 0; r < 8; r++) memcpy(rows[r], shared_pointer(warp.operands[0][8 * m + r]), sizeof rows[r]);
    if (kTransposed) {
      for (int r = 0; r < 8; r++) {
        for (int c = 0; c < 8; c++) columns[c][r] = rows[r][c];
      }
    }
    memcpy(warp.results[m], kTransposed ? columns : rows, sizeof rows);
  }
}

template <class... Operands>
void execute(WarpInstruction instruction, B32& d0, B32& d1, B32& d2, B32& d3, Operands... operands) {
  Warp& warp = *running->warp;
  int lane = running->lane, number = 0;
  ((warp.operands[number++][lane] = operands), ...);
  converge(kAllLanes, instruction);
  d0 = warp.results[0][lane];
  d1 = warp.results[1][lane];
  d2 = warp.results[2][lane];
  d3 = warp.results[3][lane];
}

B32 aligned_row(B32 address) {
  if (address % 16) fail(cudaErrorMisalignedAddress, "misaligned row in ldmatrix");
  return address;
}

}  // namespace

#define CUDASIM_MMA(name, Type)                                                                                 \
  void name(B32& d0, B32& d1, B32& d2, B32& d3, B32 a0, B32 a1, B32 a2, B32 a3, B32 b0, B32 b1, B32 c0, B32 c1, \
            B32 c2, B32 c3) noexcept {                                                                          \
    execute(multiply<Type>, d0, d1, d2, d3, a0, a1, a2, a3, b0, b1, c0, c1, c2, c3);                            \
  }

CUDASIM_MMA(mma_f16, F16)
CUDASIM_MMA(mma_bf16, Bf16)
CUDASIM_MMA(mma_tf32, Tf32)

void ldmatrix_x4(B32& d0, B32& d1, B32& d2, B32& d3, B32 row) noexcept {
  execute(load_matrices<false>, d0, d1, d2, d3, aligned_row(row));
}

void ldmatrix_x4_trans(B32& d0, B32& d1, B32& d2, B32& d3, B32 row) noexcept {
  execute(load_matrices<true>, d0, d1, d2, d3, aligned_row(row));
}

}  // namespace cudasim::ptx
