// A parallel loop on torch's own threads, so that no second pool competes with them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace nf4fuse {

// libtorch's C function torch_parallel_for: it cuts [begin, end) into a range for each thread.
using Pool = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                         void (*run)(int64_t begin, int64_t end, void* context), void* context);
inline Pool pool = nullptr;  // set once. Without it, there is one thread.

// Calls body(index, thread) for each index in [0, count), with thread in [0, threads). The body
// must not throw.
//
// Each thread starts on a contiguous share, so that it reads weights as one stream, and then
// helps with the other shares, so that a core which another process holds delays no one for long.
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  if (!pool || threads < 2 || count < 2) {
    for (int64_t index = 0; index < count; index++) body(index, 0);
    return;
  }
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Share> shares(threads);
  for (int t = 0; t < threads; t++) {
    shares[t].next = count * t / threads;
    shares[t].end = count * (t + 1) / threads;
  }
  auto work = [&](int thread) {
    for (int turn = 0; turn < threads; turn++) {
      Share& share = shares[(thread + turn) % threads];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) body(index, thread);
      }
    }
  };
  const auto run = [](int64_t thread, int64_t, void* context) {
    (*static_cast<decltype(work)*>(context))(thread);
  };
  if (pool(0, threads, 1, run, &work)) work(0);  // it failed, and may have left some
}

// Calls body(first, end) for runs of `chunk` indices that cover [0, count).
template <class Body>
void parallel_chunks(int64_t count, int64_t chunk, int threads, const Body& body) {
  parallel_for((count + chunk - 1) / chunk, threads, [&](int64_t index, int) {
    body(index * chunk, std::min(count, (index + 1) * chunk));
  });
}

}  // namespace nf4fuse
