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
#include <ctime>

namespace shardserve {

// All-zero bytes are a valid Counter, so it can live in fresh shared memory.
class alignas(64) Counter {
 public:
  uint32_t Value() const { return value_.load(); }

  void Advance(uint32_t amount) {
    value_.fetch_add(amount);
    if (sleepers_.load() > 0) Futex(FUTEX_WAKE, INT_MAX);
  }

  // Returns the first value that differs from `seen`. Given a `nap`, it sleeps once at most, and may return `seen`.
  uint32_t WaitPast(uint32_t seen, std::chrono::microseconds spin, const timespec* nap = nullptr) {
    const auto sleep_at = std::chrono::steady_clock::now() + spin;
    while (Value() == seen) {
      if (std::chrono::steady_clock::now() < sleep_at) {
        // Pure spinning would starve the very thread we wait for when it shares our core.
        sched_yield();
      } else {
        sleepers_.fetch_add(1);
        Futex(FUTEX_WAIT, seen, nap);
        sleepers_.fetch_sub(1);
        if (nap != nullptr) break;
      }
    }
    return Value();
  }

 private:
  void Futex(int operation, uint32_t argument, const timespec* timeout = nullptr) {
    syscall(SYS_futex, &value_, operation, argument, timeout, nullptr, 0);
  }

  std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace shardserve
