#include "transport.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <set>

#include "faults.h"

namespace cudasim {
namespace {

sockaddr_un address_of(const std::string& name, int rank) {
  sockaddr_un address{AF_UNIX};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "cudasim-%s-%d", name.c_str(), rank);
  return address;
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// The receiver sends this first, to say that it is ready and what it expects.
struct Header {
  uint64_t bytes, is_collective;
  bool operator==(const Header&) const = default;
};

struct Flow {
  const Transfer& transfer;
  int socket;
  Header header;
  size_t moved = 0;  // of the header, and then of the data
  bool is_lost = false;

  bool is_done() const { return moved == sizeof header + transfer.bytes; }
  bool is_in_header() const { return moved < sizeof header; }
  bool is_writing() const { return transfer.is_send != is_in_header(); }

  // Moves what it can without blocking. Returns false if the two ranks disagree.
  bool advance() {
    const Header own{transfer.bytes, transfer.is_collective};
    if (!moved) header = own;
    while (!is_done() && !is_lost) {
      char* next = is_in_header() ? (char*)&header + moved : transfer.data + (moved - sizeof header);
      size_t left = sizeof header + (is_in_header() ? 0 : transfer.bytes) - moved;
      ssize_t count = is_writing() ? send(socket, next, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                   : recv(socket, next, left, MSG_DONTWAIT);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) break;
      is_lost = count <= 0;
      if (!is_lost) moved += count;
      if (!is_in_header() && header != own) return false;
    }
    return true;
  }
};

}  // namespace

Mesh::Mesh(std::string name, int size, int rank, bool connects)
    : name(name), size(size), rank(rank), abort_event(eventfd(0, EFD_CLOEXEC)) {
  if (!connects) return;
  int listener = new_socket();
  sockaddr_un own = address_of(name, rank);
  if (bind(listener, (sockaddr*)&own, sizeof own) || listen(listener, size)) {
    report_fault(cudaErrorLaunchFailure, format("two members of a communicator are rank %d", rank));
    is_aborted = true;
    close(listener);
    return;
  }
  for (int peer = 0; peer < size; peer++) {
    sockaddr_un address = address_of(name, peer);
    outgoing.push_back(new_socket());
    while (connect(outgoing[peer], (sockaddr*)&address, sizeof address)) usleep(2000);
    send(outgoing[peer], &rank, sizeof rank, MSG_NOSIGNAL);
  }
  incoming.resize(size, -1);
  for (int accepted = 0; accepted < size;) {
    int peer, connection = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (TEMP_FAILURE_RETRY(recv(connection, &peer, sizeof peer, MSG_WAITALL)) != sizeof peer) continue;
    incoming.at(peer) = connection;
    accepted++;
  }
  close(listener);
}

void Mesh::abort() {
  is_aborted = true;
  eventfd_write(abort_event, 1);
  for (int socket : outgoing) shutdown(socket, SHUT_RDWR);
  for (int socket : incoming) shutdown(socket, SHUT_RDWR);
}

bool Mesh::has_lost_peer() const {
  for (int socket : incoming) {
    pollfd closed{socket, POLLRDHUP};
    if (poll(&closed, 1, 0) > 0) return true;
  }
  return false;
}

void exchange(const std::vector<Transfer>& transfers) {
  std::vector<Flow> flows;
  for (const Transfer& each : transfers) {
    if (each.mesh->is_aborted) return;
    flows.push_back({each, (each.is_send ? each.mesh->outgoing : each.mesh->incoming).at(each.peer)});
  }
  while (true) {
    std::vector<pollfd> awaited;
    std::set<int> busy;  // transfers on one socket take turns
    for (Flow& flow : flows) {
      const Transfer& transfer = flow.transfer;
      if (transfer.mesh->is_aborted) return;
      if (flow.is_done() || busy.count(flow.socket)) continue;
      if (!flow.advance()) {
        return report_fault(cudaErrorLaunchFailure,
                            format("NCCL ranks disagree: rank %d sends %zu bytes, and rank %d expects %zu%s",
                                   transfer.mesh->rank, transfer.bytes, transfer.peer, flow.header.bytes,
                                   flow.header.is_collective == transfer.is_collective ? "" : " from another call"));
      }
      if (flow.is_done()) continue;
      busy.insert(flow.socket);
      awaited.push_back({transfer.mesh->abort_event, POLLIN});
      if (!flow.is_lost) awaited.push_back({flow.socket, short(flow.is_writing() ? POLLOUT : POLLIN)});
    }
    if (awaited.empty()) return;
    poll(awaited.data(), awaited.size(), -1);
  }
}

}  // namespace cudasim
