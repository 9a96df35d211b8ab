// Collectives between the processes of one host, through a buffer in shared memory.
//
// Each rank has a row of the buffer: a header, then a ring of slots. `share` puts a tensor in the
// rank's next slot, and `join` waits for every rank's oldest unjoined one. All state is on the
// buffer, so a captured graph can replay both.
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstring>
#include <vector>

#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

// A rank may have two tensors shared and not joined. So when it shares number n, every rank has
// shared n - 2, and has therefore finished reading n - 4.
constexpr uint32_t kInFlight = 2, kSlots = 4;

// About the skew between ranks that run in step. Past it, a rank has been descheduled.
constexpr std::chrono::microseconds kSpin{300};

struct Header {
  std::atomic<uint32_t> shared, sleepers;
  i64 bytes[kSlots];
  char own_line[24];
  uint32_t joined;
};
constexpr i64 kHeaderBytes = 128;
static_assert(sizeof(Header) <= kHeaderBytes);

class SharedBuffer {
 public:
  SharedBuffer(const Tensor& t, i64 rank) : t_(t) {
    require(t.type == DType::u8, "the buffer must be uint8");
    check_shape(t, "buffer", {kAny, kAny});
    check_dense_rows(t, "buffer");
    require(t.cols() >= kHeaderBytes && uintptr_t(t.data) % 8 == 0 && t.stride[0] % 8 == 0,
            "the buffer's rows must be aligned, and hold a header");
    in_range(rank, ranks(), "rank");
  }

  i64 ranks() const { return t_.shape[0]; }
  i64 capacity() const { return (t_.cols() - kHeaderBytes) / kSlots / 64 * 64; }
  Header& header(i64 rank) const { return *reinterpret_cast<Header*>(t_.row(rank)); }
  char* slot(i64 rank, uint32_t number) const {
    return t_.row(rank) + kHeaderBytes + number % kSlots * capacity();
  }

 private:
  const Tensor& t_;
};

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* timeout) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

void await(Header& peer, i64 rank, uint32_t number, double seconds) {
  const auto start = std::chrono::steady_clock::now();
  for (uint32_t seen; int32_t((seen = peer.shared) - number) <= 0;) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited < kSpin) {
      sched_yield();
    } else if (waited < std::chrono::duration<double>(seconds)) {
      const timespec pause{0, 100'000'000};
      ++peer.sleepers;
      futex(peer.shared, FUTEX_WAIT, seen, &pause);
      --peer.sleepers;
    } else {
      reject("rank", std::to_string(rank) + " did not arrive in time");
    }
  }
}

void share(const Tensor& shared, i64 rank, const Tensor& x) {
  const SharedBuffer buffer(shared, rank);
  Header& own = buffer.header(rank);
  const uint32_t number = own.shared;
  check_floats(x, "x", {kAny, kAny});
  const i64 row_bytes = x.cols() * size_of(x.type);
  require(x.rows() * row_bytes <= buffer.capacity(), "x is larger than a slot of the buffer");
  require(number - own.joined < kInFlight, "two tensors are already waiting to be joined");
  char* slot = buffer.slot(rank, number);
  parallel_rows(row_bytes ? x.rows() : 0, x.cols(), [&](i64 first, i64 last) {
    for (i64 r = first; r < last; ++r) std::memcpy(slot + r * row_bytes, x.row(r), row_bytes);
  });
  own.bytes[number % kSlots] = x.rows() * row_bytes;
  ++own.shared;
  if (own.sleepers) futex(own.shared, FUTEX_WAKE, INT_MAX, nullptr);
}
HW_OPERATOR(share);

// An `out` of [rows, cols] gets the sum, taken in rank order, so that all ranks have the same
// bits. One of [ranks, rows, cols] gets each rank's tensor.
void join(const Tensor& out, const Tensor& shared, i64 rank, double timeout_seconds) {
  const SharedBuffer buffer(shared, rank);
  Header& own = buffer.header(rank);
  const bool sums = out.dims == 2;
  sums ? check_floats(out, "out") : check_floats(out, "out", {buffer.ranks(), kAny, kAny});
  const i64 rows = out.shape[out.dims - 2], row_bytes = out.cols() * size_of(out.type);
  require(own.joined != own.shared, "nothing has been shared");
  require(rows * row_bytes <= buffer.capacity(), "out is larger than a slot of the buffer");
  std::vector<Tensor> parts;
  for (i64 r = 0; r < buffer.ranks(); ++r) {
    await(buffer.header(r), r, own.joined, timeout_seconds);
    require(buffer.header(r).bytes[own.joined % kSlots] == rows * row_bytes,
            "the ranks' tensors differ in size");
    parts.push_back({buffer.slot(r, own.joined), out.type, 2, {rows, out.cols()}, {out.cols(), 1}});
  }
  if (sums) {
    kernels().sum(out, parts.data(), parts.size());
  } else {
    parallel_rows(row_bytes ? out.rows() : 0, out.cols(), [&](i64 first, i64 last) {
      for (i64 r = first; r < last; ++r) {
        std::memcpy(out.row(r), parts[r / rows].row(r % rows), row_bytes);
      }
    });
  }
  ++own.joined;
}
HW_OPERATOR(join);

}  // namespace
}  // namespace hw
