// Conversions and arithmetic on one thread's registers.
#include <cfloat>
#include <cmath>

#include "../device/ptx.h"

namespace cudasim::ptx {
namespace {

constexpr B32 kNan16 = 0x7FFF;

B32 to_f16(float value) { return std::isnan(value) ? kNan16 : bit_cast<uint16_t>(_Float16(value)); }

B32 to_bf16(float value) {
  B32 bits = bit_cast<B32>(value);
  return std::isnan(value) ? kNan16 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

double from_bf16(B32 bits) { return bit_cast<float>(bits << 16); }

B32 fma_bf16(B32 a, B32 b, B32 c) {
  double product = from_bf16(a) * from_bf16(b), addend = from_bf16(c), sum = product + addend;
  float rounded = sum;
  // Rounding twice could turn a near tie into a tie. So an inexact float32 is moved to its odd neighbour first.
  double addend_part = sum - product;
  double lost = (sum - rounded) + ((product - (sum - addend_part)) + (addend - addend_part));
  if (lost != 0 && std::isfinite(rounded) && bit_cast<B32>(rounded) % 2 == 0) {
    rounded = std::nextafter(rounded, lost > 0 ? INFINITY : -INFINITY);
  }
  return to_bf16(rounded);
}

}  // namespace

void cvt_f16x2(B32& d, B32 high, B32 low) noexcept {
  d = to_f16(bit_cast<float>(high)) << 16 | to_f16(bit_cast<float>(low));
}

void cvt_bf16x2(B32& d, B32 high, B32 low) noexcept {
  d = to_bf16(bit_cast<float>(high)) << 16 | to_bf16(bit_cast<float>(low));
}

void fma_bf16x2(B32& d, B32 a, B32 b, B32 c) noexcept {
  d = fma_bf16(a >> 16, b >> 16, c >> 16) << 16 | fma_bf16(a, b, c);
}

void ex2_ftz(B32& d, B32 a) noexcept {
  float power = std::exp2(bit_cast<float>(a));
  d = bit_cast<B32>(power < FLT_MIN ? 0.0f : power);
}

}  // namespace cudasim::ptx
