#pragma once

namespace cudasim {

// While this lives, a bad access on the calling thread is the running kernel's fault, and does not end the process.
struct Traps {
  Traps();
  ~Traps();
};

}  // namespace cudasim
