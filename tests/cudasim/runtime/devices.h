#pragma once

namespace cudasim {

inline thread_local int current_device;

}  // namespace cudasim
