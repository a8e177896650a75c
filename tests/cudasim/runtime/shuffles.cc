// Warp instructions that pass values between lanes.
#include "blocks.h"

namespace cudasim {
namespace {

void exchange_values(Warp& warp, uint32_t lanes) {
  for (int lane = 0; lane < kLanes; lane++) {
    if (!(lanes >> lane & 1)) continue;
    uint32_t source = warp.operands[2][lane];
    // A lane that takes no part gives an undefined value.
    for (int word : {0, 1}) warp.results[word][lane] = lanes >> source & 1 ? warp.operands[word][source] : ~0u;
  }
}

void count_votes(Warp& warp, uint32_t lanes) {
  uint32_t votes = 0;
  for (int lane = 0; lane < kLanes; lane++) votes |= (warp.operands[0][lane] & 1) << lane;
  for (int lane = 0; lane < kLanes; lane++) {
    if (lanes >> lane & 1) warp.results[0][lane] = votes & lanes;
  }
}

// A lane whose source is out of range keeps its own value.
int source_lane(Shuffle kind, int lane, int operand, int width) {
  int first = lane & -width, last = first + width - 1;
  operand &= kLanes - 1;
  switch (kind) {
    case Shuffle::kIndex: return first + operand % width;
    case Shuffle::kUp: return lane - operand >= first ? lane - operand : lane;
    case Shuffle::kDown: return lane + operand <= last ? lane + operand : lane;
    default: return (lane ^ operand) <= last ? lane ^ operand : lane;
  }
}

}  // namespace

void sync_warp(uint32_t mask) noexcept {
  converge(mask, [](Warp&, uint32_t) {});
}

uint64_t shuffle(Shuffle kind, uint32_t mask, uint64_t value, int operand, int width) noexcept {
  Warp& warp = *running->warp;
  int lane = running->lane;
  warp.operands[0][lane] = value;
  warp.operands[1][lane] = value >> 32;
  warp.operands[2][lane] = source_lane(kind, lane, operand, width);
  converge(mask, exchange_values);
  return uint64_t{warp.results[1][lane]} << 32 | warp.results[0][lane];
}

uint32_t ballot(uint32_t mask, bool predicate) noexcept {
  running->warp->operands[0][running->lane] = predicate;
  converge(mask, count_votes);
  return running->warp->results[0][running->lane];
}

}  // namespace cudasim
