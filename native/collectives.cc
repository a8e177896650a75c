// Moves tensors between shards. Every ordered pair on one host has a pipe in shared memory, a pair on two hosts
// has a socket, and each collective is a pattern of sends and receives.
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>
#include <vector>

#include "counter.h"

namespace shardserve {
namespace {

namespace ffi = tvm::ffi;

constexpr std::chrono::microseconds kSpin{500};

int64_t NowNs() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// Lets another thread end a shard's waits. It leaves the shared memory alone, so no peer reads anything false.
// A wait must not poll for it, since the watchdog takes any use of the CPU for progress.
class AbortFlag {
 public:
  AbortFlag() { TVM_FFI_CHECK(event_ >= 0, RuntimeError) << "no file descriptor is left for the collectives"; }
  ~AbortFlag() { close(event_); }

  void Set() {
    is_set_ = true;
    eventfd_write(event_, 1);
    // One wake could come just before the waiter sleeps.
    while (Counter* counter = awaited_) {
      counter->Wake();
      sched_yield();
    }
  }

  void Check() const { TVM_FFI_CHECK(!is_set_, RuntimeError) << "the collectives have been aborted"; }

  pollfd Event() const { return {event_, POLLIN, 0}; }

  uint32_t WaitPast(Counter& counter, uint32_t seen) const {
    awaited_ = &counter;
    const uint32_t value = counter.WaitPast(seen, kSpin, &is_set_);
    awaited_ = nullptr;
    Check();
    return value;
  }

 private:
  const int event_ = eventfd(0, EFD_CLOEXEC);
  std::atomic<bool> is_set_{false};
  mutable std::atomic<Counter*> awaited_{nullptr};
};

// One writer and one reader. The counters wrap, which is harmless because the capacity divides 2^32.
class Pipe {
 public:
  static constexpr uint32_t kCapacity = 1 << 20;  // floats

  void Write(const float* source, size_t count, const AbortFlag& abort) {
    while (count > 0) {
      const uint32_t at = written_.Value();
      const uint32_t space = kCapacity - (at - abort.WaitPast(read_, at - kCapacity));
      const uint32_t piece = Piece(at, space, count);
      std::copy_n(source, piece, ring_ + at % kCapacity);
      written_at_.store(NowNs(), std::memory_order_relaxed);
      written_.Advance(piece);
      source += piece;
      count -= piece;
    }
  }

  // Returns the nanoseconds spent waiting for the writer, without the time that the reader took to wake up.
  int64_t Read(float* target, size_t count, const AbortFlag& abort) {
    int64_t waited = 0;
    while (count > 0) {
      const uint32_t at = read_.Value();
      const int64_t asked_at = NowNs();
      const uint32_t piece = Piece(at, abort.WaitPast(written_, at) - at, count);
      waited += std::max<int64_t>(0, written_at_.load(std::memory_order_relaxed) - asked_at);
      std::copy_n(ring_ + at % kCapacity, piece, target);
      read_.Advance(piece);
      target += piece;
      count -= piece;
    }
    return waited;
  }

 private:
  static uint32_t Piece(uint32_t at, uint32_t available, size_t wanted) {
    return std::min<size_t>({available, kCapacity - at % kCapacity, wanted});
  }

  Counter written_;
  Counter read_;
  std::atomic<int64_t> written_at_;
  alignas(64) float ring_[kCapacity];
};

// Bytes that are yet to be sent to a shard on another host, or received from it, over a connected TCP socket.
struct Transfer {
  int shard;
  int socket;
  short direction;  // POLLOUT or POLLIN
  char* bytes;
  size_t left;

  // Moves as many bytes as the socket allows without blocking. Returns whether it moved any.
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
void Complete(std::vector<Transfer>& transfers, std::chrono::microseconds spin, const AbortFlag& abort) {
  std::vector<pollfd> blocked;
  for (auto sleep_at = std::chrono::steady_clock::now() + spin;; blocked.clear()) {
    abort.Check();
    for (Transfer& transfer : transfers) {
      if (transfer.left > 0 && transfer.Advance()) sleep_at = std::chrono::steady_clock::now() + spin;
      if (transfer.left > 0) blocked.push_back({transfer.socket, transfer.direction, 0});
    }
    if (blocked.empty()) return;
    if (std::chrono::steady_clock::now() < sleep_at) {
      sched_yield();
    } else {
      blocked.push_back(abort.Event());
      poll(blocked.data(), blocked.size(), -1);
    }
  }
}

float* Floats(ffi::TensorView tensor) {
  TVM_FFI_CHECK((tensor.dtype() == DLDataType{kDLFloat, 32, 1}) && tensor.IsContiguous() &&
                    tensor.device().device_type == kDLCPU,
                TypeError)
      << "collectives take contiguous float32 tensors in host memory";
  return reinterpret_cast<float*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset());
}

// One shard's view of its group. Shards are numbered stage by stage, and by rank within a stage.
class Communicator : public ffi::Object {
 public:
  // All shards on a host pass a descriptor of the same memory file, which starts empty. `sockets` has an entry for
  // each shard: a socket that this object takes over, or -1 for a shard on this host.
  Communicator(int file, ffi::Array<int> sockets, int ranks, int shard)
      : shards_(sockets.size()), ranks_(ranks), shard_(shard), sockets_(sockets.begin(), sockets.end()) {
    TVM_FFI_CHECK(ftruncate(file, Bytes()) == 0, RuntimeError) << "cannot size shared memory: " << strerror(errno);
    void* memory = mmap(nullptr, Bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    TVM_FFI_CHECK(memory != MAP_FAILED, RuntimeError) << "cannot map shared memory: " << strerror(errno);
    pipes_ = static_cast<Pipe*>(memory);
  }

  ~Communicator() {
    munmap(pipes_, Bytes());
    for (const int socket : sockets_) {
      if (socket >= 0) close(socket);
    }
  }

  void Send(int to, ffi::TensorView tensor) {
    BeginSending(to, Floats(tensor), tensor.numel());
    CompleteTransfers();
  }

  void Receive(int from, ffi::TensorView tensor) {
    BeginReceiving(from, Floats(tensor), tensor.numel());
    CompleteTransfers();
  }

  // Gives every rank of this stage all their parts, in rank order.
  void AllGather(ffi::TensorView part, ffi::TensorView parts) {
    TVM_FFI_CHECK(part.numel() * ranks_ == parts.numel(), ValueError) << "all_gather needs room for each rank's part";
    const int first = shard_ - shard_ % ranks_;
    // Everyone writes before reading, so a round has to fit in a pipe.
    for (int64_t start = 0; start < part.numel(); start += kRound) {
      const size_t count = std::min(kRound, part.numel() - start);
      float* own = Floats(part) + start;
      for (int peer = first; peer < first + ranks_; ++peer) {
        if (peer != shard_) BeginSending(peer, own, count);
      }
      for (int peer = first; peer < first + ranks_; ++peer) {
        float* target = Floats(parts) + (peer - first) * part.numel() + start;
        if (peer == shard_) {
          std::copy_n(own, count, target);
        } else {
          waited_ += BeginReceiving(peer, target, count);
        }
      }
      waited_ += CompleteTransfers();
    }
  }

  // Nanoseconds that AllGather has waited for other ranks since the last call of this.
  int64_t TakeWait() { return std::exchange(waited_, 0); }

  // From any thread. The call that is waiting raises, and so does every later one.
  void Abort() { abort_.Set(); }

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("shardserve.Communicator", Communicator, ffi::Object);

 private:
  static constexpr int64_t kRound = Pipe::kCapacity / 4;

  size_t Bytes() const { return sizeof(Pipe) * shards_ * shards_; }

  bool IsRemote(int shard) const {
    TVM_FFI_CHECK(shard >= 0 && shard < shards_, ValueError) << "there is no shard " << shard;
    return sockets_[shard] >= 0;
  }

  // A transfer through a pipe is done on return, and one through a socket after CompleteTransfers.
  void BeginSending(int to, float* source, size_t count) {
    if (!IsRemote(to)) return pipes_[shard_ * shards_ + to].Write(source, count, abort_);
    Transfer transfer{to, sockets_[to], POLLOUT, reinterpret_cast<char*>(source), count * sizeof(float)};
    // The peer should not have to wait while this shard reads its pipes.
    if (count > 0) transfer.Advance();
    transfers_.push_back(transfer);
  }

  // This and CompleteTransfers return the nanoseconds that they have waited.
  int64_t BeginReceiving(int from, float* target, size_t count) {
    if (!IsRemote(from)) return pipes_[from * shards_ + shard_].Read(target, count, abort_);
    transfers_.push_back({from, sockets_[from], POLLIN, reinterpret_cast<char*>(target), count * sizeof(float)});
    return 0;
  }

  int64_t CompleteTransfers() {
    if (transfers_.empty()) return 0;
    const int64_t began_at = NowNs();
    std::vector<Transfer> transfers = std::exchange(transfers_, {});
    Complete(transfers, kSpin, abort_);
    return NowNs() - began_at;
  }

  const int shards_;
  const int ranks_;
  const int shard_;
  const std::vector<int> sockets_;
  std::vector<Transfer> transfers_;
  Pipe* pipes_;
  AbortFlag abort_;
  int64_t waited_ = 0;
};

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::ObjectDef<Communicator>()
      .def(ffi::reflection::init<int, ffi::Array<int>, int, int>())
      .def("send", &Communicator::Send)
      .def("receive", &Communicator::Receive)
      .def("abort", &Communicator::Abort)
      .def("take_wait", &Communicator::TakeWait);
  ffi::reflection::GlobalDef().def_method("shardserve.all_gather", &Communicator::AllGather);
}

}  // namespace shardserve
