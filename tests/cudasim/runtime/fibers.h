// Switches between stacks within one thread.
#pragma once

namespace cudasim {

// Saves the caller's place in `from`, and resumes `to`.
extern "C" __attribute__((visibility("hidden"))) void cudasim_switch(void** from, void* to);

// The top of a new stack, above a guard page.
char* new_stack();

// A place that calls `entry` when it is resumed. `entry` must not return.
void* prepare_stack(char* top, void (*entry)());

}  // namespace cudasim
