// A parallel loop on torch's own threads: loaded after torch, we share its OpenMP runtime.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace nf4fuse {

// Calls body(index, thread) for each index in [0, count), with thread in [0, threads).
//
// Each thread starts on a contiguous share, so that it reads weights as one stream, and then
// helps with the other shares, so that a core which another process holds delays no one for long.
template <class Body>
void parallel_for(int64_t count, [[maybe_unused]] int threads, const Body& body) {
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
    struct alignas(64) Share {
      std::atomic<int64_t> next;
      int64_t end;
    };
    std::vector<Share> shares(threads);
    for (int t = 0; t < threads; t++) {
      shares[t].next = count * t / threads;
      shares[t].end = count * (t + 1) / threads;
    }
#pragma omp parallel num_threads(threads)
    {
      const int thread = omp_get_thread_num();
      for (int turn = 0; turn < threads; turn++) {
        Share& share = shares[(thread + turn) % threads];
        while (share.next.load(std::memory_order_relaxed) < share.end) {
          const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
          if (index < share.end) body(index, thread);
        }
      }
    }
    return;
  }
#endif
  for (int64_t index = 0; index < count; index++) body(index, 0);
}

// Calls body(first, end) for runs of `chunk` indices that cover [0, count).
template <class Body>
void parallel_chunks(int64_t count, int64_t chunk, int threads, const Body& body) {
  parallel_for((count + chunk - 1) / chunk, threads, [&](int64_t index, int) {
    body(index * chunk, std::min(count, (index + 1) * chunk));
  });
}

}  // namespace nf4fuse
