// A block's shared memory. Each array lies by itself between guard pages, so one cannot run over into the next.
#pragma once
#include "../device/abi.h"

namespace cudasim {

void prepare_shared_memory(const Kernel& kernel, unsigned dynamic_bytes);
void forget_shared_contents();

// False if the grid wrote between an array and its guard pages.
bool are_shared_margins_intact();

bool is_shared(const void* pointer);
char* shared_pointer(uint32_t address);

}  // namespace cudasim
