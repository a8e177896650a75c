// A counter that threads or processes wait on: spin briefly, then sleep in the kernel.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace shardserve {

// All-zero bytes are a valid Counter, so it can live in fresh shared memory.
class alignas(64) Counter {
 public:
  uint32_t Value() const { return value_.load(); }

  void Advance(uint32_t amount) {
    value_.fetch_add(amount);
    if (sleepers_.load() > 0) Wake();
  }

  void Wake() { Futex(FUTEX_WAKE, INT_MAX); }

  // Returns the first value that differs from `seen`, or `seen` if it is woken once `give_up` is set.
  uint32_t WaitPast(uint32_t seen, std::chrono::microseconds spin, const std::atomic<bool>* give_up = nullptr) {
    const auto sleep_at = std::chrono::steady_clock::now() + spin;
    while (Value() == seen && !(give_up && *give_up)) {
      if (std::chrono::steady_clock::now() < sleep_at) {
        // Pure spinning would starve the very thread we wait for when it shares our core.
        sched_yield();
      } else {
        sleepers_.fetch_add(1);
        Futex(FUTEX_WAIT, seen);
        sleepers_.fetch_sub(1);
      }
    }
    return Value();
  }

 private:
  void Futex(int operation, uint32_t argument) {
    syscall(SYS_futex, &value_, operation, argument, nullptr, nullptr, 0);
  }

  std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace shardserve
