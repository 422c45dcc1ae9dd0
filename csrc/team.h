// Shares loops among torch's own threads, so that no second pool competes with them.
//
// Torch's threads meet at a barrier whenever they are borrowed, and that needs every one of them.
// So a team borrows them once, for all the loops of a step. The calling thread leads: it runs the
// code between the loops, and deals out each loop. A loop ends when its work is done, whoever did
// it. So a helper that has lost its core delays the others only if it holds an index.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "arena.h"

namespace nf4fuse {

// libtorch's C function torch_parallel_for: it cuts [begin, end) into a range for each thread. The
// first range must run on the calling thread.
using Pool = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                         void (*run)(int64_t begin, int64_t end, void* context), void* context);
inline Pool pool = nullptr;  // set once. Without it, there is one thread.

// A function that is only borrowed, and so needs no memory.
template <class... Arguments>
class Callback {
 public:
  Callback() = default;
  template <class Function>
  explicit Callback(const Function& function)
      : function_(&function), call_([](const void* own, Arguments... arguments) {
          (*static_cast<const Function*>(own))(arguments...);
        }) {}
  void operator()(Arguments... arguments) const { call_(function_, arguments...); }

 private:
  const void* function_;
  void (*call_)(const void*, Arguments...);
};

using Clock = std::chrono::steady_clock;

class Team {
 public:
  // Runs `task` on this thread, with a team for its loops. Passes on what it throws.
  static void lead(int threads, Callback<> task);

  // The team that this thread leads, or null.
  static Team* current();

  // Calls body(index, thread) for each index in [0, count), on at most `threads` threads.
  //
  // Each thread starts on a contiguous share, so that it reads weights as one stream, and then
  // helps with the other shares.
  void loop(int64_t count, int threads, Callback<int64_t, int> body);

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> left{0};  // of its indices. It goes below 0 when threads ask in vain.
    int64_t end = 0;
  };

  explicit Team(int size) : size_(size), shares_(size) {}
  void help(int thread);
  int64_t work(int thread);  // gives the count of indices that it did
  void dismiss();
  void wake();
  template <class Condition>
  Clock::duration wait_until(const Condition& holds);

  const int size_;
  Vector<Share> shares_;
  // Of the loop under way. A helper may read them only while it holds one of that loop's indices.
  Callback<int64_t, int> body_;
  int threads_ = 0;

  // Of all loops so far, for the leader alone.
  alignas(64) int64_t dealt_ = 0;
  int64_t done_by_leader_ = 0;
  Clock::duration waited_{};

  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<bool> is_dismissed_{false};
  std::atomic<int> helpers_{0}, sleepers_{0};
  std::mutex mutex_;
  std::condition_variable alarm_;
};

}  // namespace nf4fuse
