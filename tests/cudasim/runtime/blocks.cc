// Each thread runs as far as it can, and each warp as far as it can before the next, so a missing barrier changes the
// result. The order of threads flips from block to block, and that of blocks from launch to launch, so that neither
// side of a race always wins.
#include "blocks.h"

#include <mutex>
#include <utility>

#include "fibers.h"
#include "settings.h"
#include "shared_memory.h"
#include "traps.h"

namespace cudasim {

Index threadIdx, blockIdx, blockDim, gridDim;
Thread* running;
Call* counts;

namespace {

std::mutex grid_mutex;
Thread* const threads = new Thread[kMaxThreads]{};
Warp warps[kMaxThreads / kLanes];

const Launch* launched;
void* grid_place;  // where `run_grid` waits for the block
int thread_count, warp_count;
int alive_count, barrier_count;
bool is_backwards;

int first_of(uint32_t lanes) { return is_backwards ? 31 - __builtin_clz(lanes) : __builtin_ctz(lanes); }

Thread* first_ready(int warp) { return &threads[warp * kLanes + first_of(warps[warp].ready)]; }

// Null when all have exited.
Thread* next_thread() {
  if (running->warp->ready) return running - running->lane + first_of(running->warp->ready);
  for (int n = 0; n < warp_count; n++) {
    int warp = is_backwards ? warp_count - 1 - n : n;
    if (warps[warp].ready) return first_ready(warp);
  }
  if (alive_count) fail(cudaErrorLaunchFailure, "deadlock: threads wait for others that wait somewhere else");
  return nullptr;
}

void enter(Thread* thread) {
  running = thread;
  threadIdx = thread->index;
}

void run_threads();

void resume(void** from, Thread* thread) {
  enter(thread);
  if (!thread->place) thread->place = prepare_stack(thread->stack, run_threads);
  cudasim_switch(from, thread->place);
}

void yield() {
  if (Thread* next = next_thread(); next != running) resume(&running->place, next);
}

// As on a GPU, a barrier does not wait for threads that have exited.
void open_barrier_if_full() {
  if (!barrier_count || barrier_count < alive_count) return;
  barrier_count = 0;
  for (int warp = 0; warp < warp_count; warp++) warps[warp].ready = warps[warp].alive;
}

void execute_if_converged(Warp& warp, int lane) {
  uint32_t lanes = warp.masks[lane] & warp.alive;
  if (lanes & ~warp.converging) return;
  for (uint32_t rest = lanes; rest; rest &= rest - 1) {
    int other = __builtin_ctz(rest);
    if (warp.instructions[other] != warp.instructions[lane] || warp.masks[other] != warp.masks[lane]) {
      fail(cudaErrorIllegalInstruction, format("lanes %d and %d meet at different warp instructions", lane, other));
    }
  }
  warp.instructions[lane](warp, lanes);
  warp.converging &= ~lanes;
  warp.ready |= lanes;
}

void exit_thread() {
  Warp& warp = *running->warp;
  warp.alive &= ~(1u << running->lane);
  warp.ready &= warp.alive;
  alive_count--;
  running->place = nullptr;
  running->copies.clear();
  for (uint32_t rest = warp.converging; rest; rest &= (rest - 1) & warp.converging) {
    execute_if_converged(warp, __builtin_ctz(rest));
  }
  open_barrier_if_full();
}

// A thread that exits hands its stack to one that has not started, so threads that never wait need no switches.
void run_threads() {
  void* never_resumed;
  while (true) {
    launched->kernel->run_thread(launched->arguments.data());
    exit_thread();
    Thread* next = next_thread();
    if (!next) cudasim_switch(&never_resumed, grid_place);
    if (next->place) resume(&never_resumed, next);
    std::swap(running->stack, next->stack);
    enter(next);
  }
}

Index index_of(uint64_t number, Index size) {
  return {unsigned(number % size.x), unsigned(number / size.x % size.y), unsigned(number / size.x / size.y)};
}

void prepare_threads() {
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  warp_count = (thread_count + kLanes - 1) / kLanes;
  for (int n = 0; n < thread_count; n++) {
    Thread& thread = threads[n];
    if (!thread.stack) thread.stack = new_stack();
    thread.place = nullptr;
    thread.warp = &warps[n / kLanes];
    thread.lane = n % kLanes;
    thread.index = index_of(n, blockDim);
    thread.copies.clear();
  }
}

void run_block() {
  for (int warp = 0; warp < warp_count; warp++) {
    int lanes = std::min(kLanes, thread_count - warp * kLanes);
    warps[warp].alive = warps[warp].ready = kAllLanes >> (kLanes - lanes);
    warps[warp].converging = 0;
  }
  alive_count = thread_count;
  barrier_count = 0;
  forget_shared_contents();
  int64_t earlier_mmas = counts->mmas;
  resume(&grid_place, first_ready(is_backwards ? warp_count - 1 : 0));
  counts->mma_blocks += counts->mmas > earlier_mmas;
}

}  // namespace

void run_grid(const Launch& launch, Call& executed) {
  std::lock_guard lock(grid_mutex);
  Traps traps;
  launched = &launch;
  counts = &executed;
  gridDim = launch.grid;
  blockDim = launch.block;
  prepare_threads();
  prepare_shared_memory(*launch.kernel, launch.dynamic_shared_bytes);

  // Not a plain alternation, in which a step of an even number of launches would always run the same way.
  static uint64_t launches;
  bool is_flipped = __builtin_parityll(launches++);
  uint64_t blocks = uint64_t{gridDim.x} * gridDim.y * gridDim.z;
  for (uint64_t n = 0; n < blocks && !fault(); n++) {
    uint64_t block = is_flipped ? blocks - 1 - n : n;
    blockIdx = index_of(block, gridDim);
    is_backwards = block % 2 != is_flipped;
    run_block();
  }
  if (!are_shared_margins_intact()) {
    report_fault(cudaErrorIllegalAddress, format("%s wrote out of bounds in shared memory", launch.name));
  }
}

void converge(uint32_t mask, WarpInstruction instruction) {
  Warp& warp = *running->warp;
  int lane = running->lane;
  if (!(mask >> lane & 1)) fail(cudaErrorIllegalInstruction, "a lane is not in its own mask");
  warp.masks[lane] = mask;
  warp.instructions[lane] = instruction;
  warp.ready &= ~(1u << lane);
  warp.converging |= 1u << lane;
  if (!(mask & warp.alive & ~warp.converging)) execute_if_converged(warp, lane);
  yield();
}

void sync_block() noexcept {
  running->warp->ready &= ~(1u << running->lane);
  barrier_count++;
  open_barrier_if_full();
  yield();
}

void fail(cudaError_t error, const std::string& what) {
  report_fault(error, format("%s, block (%u, %u, %u), thread %td: %s", launched->name, blockIdx.x, blockIdx.y,
                             blockIdx.z, running - threads, what.c_str()));
  void* never_resumed;
  cudasim_switch(&never_resumed, grid_place);
  __builtin_unreachable();
}

}  // namespace cudasim
