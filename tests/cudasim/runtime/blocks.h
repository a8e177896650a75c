// Runs a grid, one block after another. A block's threads are fibers.
#pragma once
#include <string>
#include <vector>

#include "../device/abi.h"
#include "faults.h"
#include "log.h"

namespace cudasim {

constexpr int kLanes = 32;
constexpr uint32_t kAllLanes = ~0u;

struct Launch {
  const Kernel* kernel;
  const char* name;
  Index grid, block;
  unsigned dynamic_shared_bytes;
  std::vector<uint64_t> arguments;
};

// Adds what the kernel did to `counts`. Only one grid runs at a time in a process.
void run_grid(const Launch& launch, Call& counts);

// The rest is for instructions, which run on a thread's fiber.

struct Warp;
// Computes a warp instruction's results for all the lanes in `lanes`.
using WarpInstruction = void (*)(Warp& warp, uint32_t lanes);

struct Warp {
  // By register and then by lane.
  alignas(64) uint32_t operands[10][kLanes];
  alignas(64) uint32_t results[4][kLanes];
  uint32_t alive, ready, converging;
  uint32_t masks[kLanes];
  WarpInstruction instructions[kLanes];
};

struct AsyncCopy {
  char* target;
  char data[16];
  int64_t group;
};

struct Thread {
  void* place;  // null until it has started
  char* stack;
  Warp* warp;
  int lane;
  Index index;
  std::vector<AsyncCopy> copies;
  int64_t committed_groups;
};

extern Thread* running;
extern Call* counts;

// Waits for the lanes in `mask`. The last to arrive runs the instruction for all of them.
void converge(uint32_t mask, WarpInstruction instruction);

// Reports a fault of the running thread, and ends the grid.
[[noreturn]] void fail(cudaError_t error, const std::string& what);

}  // namespace cudasim
