#include "fibers.h"

#include <sys/mman.h>

#include <cstddef>

// swapcontext would make a system call at each switch. This keeps only what the x86-64 ABI has a callee save.
asm(R"(
  .pushsection .text
  .hidden cudasim_switch
  .globl cudasim_switch
cudasim_switch:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

namespace cudasim {

char* new_stack() {
  constexpr size_t kBytes = 256 << 10, kGuardBytes = 4096;
  static size_t made;
  auto* bottom = (char*)mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(bottom, kGuardBytes, PROT_NONE);
  // Tops at equal offsets would all compete for the same few lines of the cache.
  return bottom + kBytes - made++ % 64 * 576;
}

void* prepare_stack(char* top, void (*entry)()) {
  constexpr int kSavedRegisters = 6;
  void** return_address = (void**)top - 2;  // leaves the stack aligned as a call would
  *return_address = (void*)entry;
  return return_address - kSavedRegisters;
}

}  // namespace cudasim
