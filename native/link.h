// Moves tensors between the shards of different hosts, over connected TCP sockets.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <tvm/ffi/error.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "counter.h"

namespace shardserve {

// Bytes that are yet to be sent to a shard, or received from it.
struct Transfer {
  int shard;
  int socket;
  short direction;  // POLLOUT or POLLIN
  char* bytes;
  size_t left;

  // Moves what the socket has room or data for, and says whether there was any.
  bool Advance() {
    const ssize_t moved = direction == POLLOUT ? send(socket, bytes, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                               : recv(socket, bytes, left, MSG_DONTWAIT);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    const char* cause = moved < 0 ? strerror(errno) : "it has closed the connection";
    TVM_FFI_CHECK(moved > 0, RuntimeError) << "lost the link to shard " << shard << ": " << cause;
    bytes += moved;
    left -= moved;
    return true;
  }
};

// Advances all of them together, so shards that send each other more than a socket holds cannot deadlock.
inline void Complete(std::vector<Transfer>& transfers, std::chrono::microseconds spin) {
  std::vector<pollfd> blocked;
  for (auto sleep_at = std::chrono::steady_clock::now() + spin;; blocked.clear()) {
    for (Transfer& transfer : transfers) {
      if (transfer.left > 0 && transfer.Advance()) sleep_at = std::chrono::steady_clock::now() + spin;
      if (transfer.left > 0) blocked.push_back({transfer.socket, transfer.direction, 0});
    }
    if (blocked.empty()) return;
    if (std::chrono::steady_clock::now() < sleep_at) {
      sched_yield();
    } else {
      poll(blocked.data(), blocked.size(), -1);
    }
  }
}

}  // namespace shardserve
