// cp.async and ld. A copy's target is poison from its start until its wait, so both a short wait and an early reuse
// of the target change the result.
#include "../device/ptx.h"
#include "blocks.h"
#include "poison.h"
#include "shared_memory.h"

namespace cudasim::ptx {
namespace {

const char* global_pointer(B64 address, size_t alignment) {
  if (address % alignment) fail(cudaErrorMisalignedAddress, "misaligned global address");
  if (is_shared((void*)address)) fail(cudaErrorIllegalAddress, "a global address is in shared memory");
  return (const char*)address;
}

}  // namespace

void cp_async(B32 target, B64 source, B32 bytes, B32 source_bytes) noexcept {
  if (source_bytes > bytes) fail(cudaErrorIllegalInstruction, "cp.async reads more than it copies");
  if (target % bytes) fail(cudaErrorMisalignedAddress, "misaligned target of cp.async");
  AsyncCopy copy{.target = shared_pointer(target), .group = running->committed_groups};
  memcpy(copy.data, global_pointer(source, bytes), source_bytes);
  poison(copy.target, copy.target + sizeof copy.data);
  running->copies.push_back(copy);
  counts->cp_async_bytes += source_bytes;
}

void cp_async_commit_group() noexcept { running->committed_groups++; }

void cp_async_wait_group(B32 pending) noexcept {
  auto& copies = running->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < running->committed_groups - pending; ++copy) {
    memcpy(copy->target, copy->data, sizeof copy->data);
  }
  copies.erase(copies.begin(), copy);
}

void ld_global(B32& d, B64 address) noexcept { memcpy(&d, global_pointer(address, sizeof d), sizeof d); }

}  // namespace cudasim::ptx
