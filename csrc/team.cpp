#include "team.h"

#include <algorithm>
#include <exception>
#include <thread>

namespace nf4fuse {
namespace {

using namespace std::chrono_literals;

// A waiting thread first spins, then offers its core to others, and at last sleeps.
constexpr int kSpinsPerLook = 64;  // at the clock
constexpr auto kSpinning = 50us, kYielding = 1000us;

// Where other programs keep the cores busy, even one barrier a step can cost more than the helpers
// give. So a leader keeps a balance of the two. In debt, it works alone for so long that the debt
// is a small share of that time, and then tries again.
class Balance {
 public:
  bool allows_helpers(Clock::time_point now) const { return now >= alone_until_; }

  void add(Clock::duration gain, Clock::time_point now) {
    saved_ = std::min<Clock::duration>(saved_ + gain, kMostSaved);
    if (saved_ > -kLeastDebt) return;
    alone_until_ = now + std::min<Clock::duration>(-saved_ * kTimesTheDebt, kLongestAlone);
    saved_ = {};
  }

 private:
  static constexpr auto kMostSaved = 60ms;  // enough to bear a hiccup of a quiet machine
  static constexpr auto kLeastDebt = 4ms, kLongestAlone = 1000ms;
  static constexpr int kTimesTheDebt = 20;
  Clock::duration saved_ = kMostSaved;
  Clock::time_point alone_until_;
};

thread_local Balance balance;
thread_local Team* led = nullptr;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Team* Team::current() { return led; }

void Team::lead(int threads, Callback<> task) {
  if (led || !pool || threads < 2) return task();
  const auto start = Clock::now();
  Team team(balance.allows_helpers(start) ? threads : 1);
  Clock::duration busy{};
  std::exception_ptr failure;
  bool has_run = false;
  const auto join = [&](int thread) {
    if (thread) return team.help(thread);
    has_run = true;
    led = &team;
    const auto begun = Clock::now();
    try {
      task();
    } catch (...) {
      failure = std::current_exception();
    }
    led = nullptr;
    busy = Clock::now() - begun - team.waited_;
    team.dismiss();
  };
  Callback<int> callback(join);
  const auto run = [](int64_t thread, int64_t, void* context) {
    (*static_cast<Callback<int>*>(context))(thread);
  };
  if (team.size_ > 1) pool(0, threads, 1, run, &callback);
  if (has_run) {
    const auto end = Clock::now();
    const double helped = 1.0 * team.dealt_ / std::max<int64_t>(team.done_by_leader_, 1);
    const auto alone = std::chrono::duration_cast<Clock::duration>(busy * std::max(helped, 1.0));
    balance.add(alone - (end - start), end);
  } else {
    join(0);
  }
  if (failure) std::rethrow_exception(failure);
}

void Team::loop(int64_t count, int threads, Callback<int64_t, int> body) {
  body_ = body;
  threads_ = threads = std::min<int64_t>({threads, size_, count});
  unfinished_.store(count, std::memory_order_relaxed);
  // All ends come first, since a helper that has begun may go on to any share.
  for (int t = 0; t < threads; t++) shares_[t].end = count * (t + 1) / threads;
  for (int t = threads - 1; t >= 0; t--) {
    shares_[t].left.store(count * (t + 1) / threads - count * t / threads,
                          std::memory_order_release);
  }
  wake();
  dealt_ += count;
  done_by_leader_ += work(0);
  waited_ += wait_until([&] { return unfinished_.load() == 0; });
}

void Team::help(int thread) {
  helpers_++;
  const auto& left = shares_[thread].left;
  while (!is_dismissed_) {
    wait_until([&] { return left.load() > 0 || is_dismissed_; });
    work(thread);
  }
  helpers_--;
  wake();
}

// The loop cannot end before this has counted what it did. So all its indices are of one loop.
int64_t Team::work(int thread) {
  int64_t done = 0;
  const auto take = [&](Share& share) {
    while (share.left.load(std::memory_order_relaxed) > 0) {
      const int64_t left = share.left.fetch_sub(1, std::memory_order_acquire);
      if (left <= 0) return;
      body_(share.end - left, thread);
      done++;
    }
  };
  take(shares_[thread]);
  if (thread && !done) return 0;  // this loop may not be meant for it, or may have ended
  for (int turn = 1; turn < threads_; turn++) take(shares_[(thread + turn) % threads_]);
  if (done && unfinished_.fetch_sub(done) == done && thread) wake();
  return done;
}

// The pool's own barrier would spin, perhaps on the very core that a helper needs.
void Team::dismiss() {
  is_dismissed_ = true;
  wake();
  wait_until([&] { return helpers_.load() == 0; });
}

void Team::wake() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (sleepers_.load(std::memory_order_relaxed) == 0) return;
  const std::lock_guard lock(mutex_);
  alarm_.notify_all();
}

template <class Condition>
Clock::duration Team::wait_until(const Condition& holds) {
  const auto spin = [&] {
    for (int spins = 0; spins < kSpinsPerLook; spins++, relax()) {
      if (holds()) return true;
    }
    return false;
  };
  if (spin()) return {};
  const auto start = Clock::now();
  for (auto now = start; now - start < kYielding; now = Clock::now()) {
    if (now - start > kSpinning) std::this_thread::yield();
    if (spin()) return Clock::now() - start;
  }
  std::unique_lock lock(mutex_);
  sleepers_++;
  alarm_.wait(lock, holds);
  sleepers_--;
  return Clock::now() - start;
}

}  // namespace nf4fuse
