#include "traps.h"

#include <csignal>

#include "blocks.h"
#include "memory.h"
#include "shared_memory.h"

namespace cudasim {
namespace {

// Kernels are compiled to execute an illegal instruction before a misaligned access.
constexpr int kSignals[] = {SIGSEGV, SIGILL, SIGFPE};
struct sigaction earlier_actions[NSIG];
thread_local bool is_trapping;

void on_signal(int signal, siginfo_t* info, void*) {
  if (!is_trapping) {
    sigaction(signal, &earlier_actions[signal], nullptr);  // the instruction runs again, and goes to that handler
    return;
  }
  if (signal == SIGILL) fail(cudaErrorMisalignedAddress, "misaligned access");
  if (signal == SIGFPE) fail(cudaErrorLaunchFailure, "integer division by zero");
  if (is_shared(info->si_addr)) fail(cudaErrorIllegalAddress, "access out of bounds in shared memory");
  fail(cudaErrorIllegalAddress, "access " + describe_address(info->si_addr));
}

}  // namespace

Traps::Traps() {
  // A fiber that has overflowed its stack has no room for the handler. One will do, as one grid runs at a time.
  static char handler_stack[128 << 10];
  stack_t stack{.ss_sp = handler_stack, .ss_size = sizeof handler_stack};
  sigaltstack(&stack, nullptr);

  struct sigaction action {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // the handler never returns to unblock its signal
  for (int signal : kSignals) sigaction(signal, &action, &earlier_actions[signal]);
  is_trapping = true;
}

Traps::~Traps() {
  is_trapping = false;
  for (int signal : kSignals) sigaction(signal, &earlier_actions[signal], nullptr);
}

}  // namespace cudasim
