// NCCL's calls. Its own header needs nvcc's, so the few types are restated here.
#include <sys/random.h>

#include <algorithm>
#include <array>
#include <utility>

#include "capture.h"
#include "faults.h"
#include "memory.h"
#include "settings.h"
#include "transport.h"

namespace cudasim {
namespace {

enum NcclResult { kSuccess = 0, kCudaError = 1, kInvalidArgument = 4, kInvalidUsage = 5, kRemoteError = 6 };

// By ncclDataType_t: int8, uint8, int32, uint32, int64, uint64, float16, float32, float64, bfloat16.
constexpr size_t kTypeBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr int kNoColour = -1;

struct UniqueId {
  char text[128];
};

// Never deleted, because graphs and queued work point to it.
struct Communicator : Mesh {
  using Mesh::Mesh;
  int splits = 0;
};

struct Operation {
  const char* api;
  cudaStream_t stream;
  std::vector<Transfer> transfers;
};

thread_local int group_depth;
thread_local std::vector<Operation> grouped;

NcclResult reject(NcclResult result, const std::string& message) {
  refuse(cudaSuccess, message);
  return result;
}

NcclResult check_communicator(Communicator* comm) {
  return comm && !comm->is_aborted ? kSuccess : reject(kInvalidArgument, "a communicator is used after its end");
}

void run_transfers(const std::vector<Transfer>& transfers) {
  for (const Transfer& transfer : transfers) {
    Space space = space_of(transfer.data, transfer.bytes);
    if (transfer.bytes && (space == Space::kInvalid || space == Space::kPageable)) {
      return report_fault(cudaErrorIllegalAddress, "NCCL has an access " + describe_address(transfer.data));
    }
  }
  exchange(transfers);
}

// Each call is logged by itself, and the last on a stream moves the data of all.
NcclResult submit_group() {
  std::vector<Operation> operations = std::exchange(grouped, {});
  std::map<cudaStream_t, std::vector<Transfer>> transfers;
  for (auto operation = operations.begin(); operation != operations.end(); ++operation) {
    cudaStream_t stream = operation->stream;
    Work work{{.api = operation->api}, [](Call&) {}, true};
    for (const Transfer& transfer : operation->transfers) {
      transfers[stream].push_back(transfer);
      if (transfer.is_send && transfer.peer != transfer.mesh->rank) work.call.bytes += transfer.bytes;
    }
    if (std::none_of(operation + 1, operations.end(), [&](Operation& later) { return later.stream == stream; })) {
      work.run = [all = transfers[stream]](Call&) { run_transfers(all); };
    }
    if (submit(stream, std::move(work))) return kCudaError;
  }
  return kSuccess;
}

NcclResult add_operation(Operation operation) {
  grouped.push_back(std::move(operation));
  return group_depth ? kSuccess : submit_group();
}

NcclResult check_operands(Communicator* comm, int type, int peer = 0) {
  if (auto result = check_communicator(comm)) return result;
  if (size_t(type) >= std::size(kTypeBytes)) return reject(kInvalidArgument, format("no data type %d", type));
  return peer >= 0 && peer < comm->size ? kSuccess : reject(kInvalidArgument, format("no rank %d", peer));
}

std::vector<Transfer> gathering(Communicator* comm, const void* part, void* parts, size_t bytes) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->size; peer++) {
    transfers.push_back({comm, peer, true, true, (char*)part, bytes});
    transfers.push_back({comm, peer, false, true, (char*)parts + peer * bytes, bytes});
  }
  return transfers;
}

}  // namespace

extern "C" {

NcclResult ncclGetVersion(int* version) {
  *version = 23207;
  return kSuccess;
}

const char* ncclGetErrorString(NcclResult result) {
  return result == kRemoteError ? "remote process exited" : result ? "see the simulator's message" : "no error";
}

const char* ncclGetLastError(Communicator*) { return ""; }

NcclResult ncclGetUniqueId(UniqueId* id) {
  uint64_t random;
  if (getrandom(&random, sizeof random, 0) != sizeof random) abort();
  *id = {};
  snprintf(id->text, sizeof id->text, "%016lx", random);
  return kSuccess;
}

// When kernels are skipped nothing is sent, so one rank can stand alone for its group.
NcclResult ncclCommInitRank(Communicator** comm, int size, UniqueId id, int rank) {
  if (rank < 0 || rank >= size) return reject(kInvalidArgument, format("no rank %d", rank));
  if (forbid_in_capture(__func__)) return kCudaError;
  log_call({.api = __func__, .waits = true});
  *comm = new Communicator(id.text, size, rank, !settings.skip_kernels);
  return (*comm)->is_aborted ? kInvalidUsage : kSuccess;
}

NcclResult ncclCommInitRankScalable(Communicator** comm, int size, int rank, int, UniqueId* ids, void*) {
  return ncclCommInitRank(comm, size, *ids, rank);
}

NcclResult ncclCommSplit(Communicator* comm, int colour, int key, Communicator** part, void*) {
  if (auto result = check_communicator(comm)) return result;
  if (forbid_in_capture(__func__)) return kCudaError;
  log_call({.api = __func__, .waits = true});
  bool connects = !comm->outgoing.empty();
  // A rank that stands alone takes the others to have its colour.
  std::array<int, 3> own{colour, key, comm->rank};
  std::vector<std::array<int, 3>> members;
  for (int rank = 0; rank < comm->size; rank++) members.push_back({colour, key, rank});
  if (connects) exchange(gathering(comm, &own, members.data(), sizeof own));
  std::erase_if(members, [&](auto& member) { return member[0] != colour; });
  int rank = std::count_if(members.begin(), members.end(), [&](auto& member) { return member < own; });
  std::string name = format("%s.%d.%d", comm->name.c_str(), comm->splits++, colour);
  *part = colour == kNoColour ? nullptr : new Communicator(name, members.size(), rank, connects);
  return kSuccess;
}

NcclResult ncclCommCount(Communicator* comm, int* size) {
  if (auto result = check_communicator(comm)) return result;
  *size = comm->size;
  return kSuccess;
}

NcclResult ncclCommUserRank(Communicator* comm, int* rank) {
  if (auto result = check_communicator(comm)) return result;
  *rank = comm->rank;
  return kSuccess;
}

NcclResult ncclCommGetAsyncError(Communicator* comm, NcclResult* error) {
  if (auto result = check_communicator(comm)) return result;
  *error = comm->has_lost_peer() ? kRemoteError : kSuccess;
  return kSuccess;
}

NcclResult ncclCommAbort(Communicator* comm) {
  if (auto result = check_communicator(comm)) return result;
  log_call({.api = __func__});
  comm->abort();
  return kSuccess;
}

NcclResult ncclGroupStart() {
  group_depth++;
  return kSuccess;
}

NcclResult ncclGroupEnd() {
  if (!group_depth) return reject(kInvalidUsage, "ncclGroupEnd has no ncclGroupStart");
  return --group_depth ? kSuccess : submit_group();
}

NcclResult ncclSend(const void* data, size_t count, int type, int peer, Communicator* comm, cudaStream_t stream) {
  if (auto result = check_operands(comm, type, peer)) return result;
  return add_operation({__func__, stream, {{comm, peer, true, false, (char*)data, count * kTypeBytes[type]}}});
}

NcclResult ncclRecv(void* data, size_t count, int type, int peer, Communicator* comm, cudaStream_t stream) {
  if (auto result = check_operands(comm, type, peer)) return result;
  return add_operation({__func__, stream, {{comm, peer, false, false, (char*)data, count * kTypeBytes[type]}}});
}

NcclResult ncclAllGather(const void* part, void* parts, size_t count, int type, Communicator* comm, cudaStream_t stream) {
  if (auto result = check_operands(comm, type)) return result;
  return add_operation({__func__, stream, gathering(comm, part, parts, count * kTypeBytes[type])});
}

}  // extern "C"
}  // namespace cudasim
