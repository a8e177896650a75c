// Moves NCCL's data between ranks, whether they are threads or processes, over Unix sockets that have no file.
// A send ends only after its receive has begun, so an order of calls that could deadlock does.
#pragma once
#include <atomic>
#include <string>
#include <vector>

namespace cudasim {

struct Mesh {
  // Returns when every rank has made its mesh of this name. Without `connects`, it only stands for a size.
  Mesh(std::string name, int size, int rank, bool connects);

  // Ends every transfer, now and later. The peers see a lost rank.
  void abort();
  bool has_lost_peer() const;

  std::string name;
  int size, rank;
  std::vector<int> outgoing, incoming;  // a socket for each peer
  int abort_event;
  std::atomic<bool> is_aborted = false;
};

struct Transfer {
  Mesh* mesh;
  int peer;
  bool is_send, is_collective;
  char* data;
  size_t bytes;
};

// Runs the transfers together. Like NCCL's kernels, it waits for a lost peer until the mesh is aborted.
void exchange(const std::vector<Transfer>& transfers);

}  // namespace cudasim
