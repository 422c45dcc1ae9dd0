// Parallel loops. Within a Team they use its threads, and otherwise each has a team of its own.
#pragma once

#include <algorithm>
#include <cstdint>

#include "team.h"

namespace nf4fuse {

// Runs task(), whose loops then share one team.
template <class Task>
void with_team(int threads, const Task& task) {
  Team::lead(threads, Callback<>(task));
}

// Calls body(index, thread) for each index in [0, count), with thread in [0, threads). The body
// must not throw, and its own loops must ask for one thread.
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  with_team(count < 2 ? 1 : threads, [&] {
    if (Team* team = count < 2 || threads < 2 ? nullptr : Team::current()) {
      return team->loop(count, threads, Callback<int64_t, int>(body));
    }
    for (int64_t index = 0; index < count; index++) body(index, 0);
  });
}

// Calls body(first, end) for runs of `chunk` indices that cover [0, count).
template <class Body>
void parallel_chunks(int64_t count, int64_t chunk, int threads, const Body& body) {
  parallel_for((count + chunk - 1) / chunk, threads, [&](int64_t index, int) {
    body(index * chunk, std::min(count, (index + 1) * chunk));
  });
}

}  // namespace nf4fuse
