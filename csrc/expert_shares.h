// What the forward and the backward pass of experts have in common: pairs sorted by expert, and
// each expert's share of them as a projection of its own.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "backward_job.h"
#include "buffer.h"
#include "experts.h"
#include "parallel.h"

namespace nf4fuse {

// One expert's pairs, and their tokens.
struct Share {
  int64_t expert, count;
  int64_t first;  // its place among the sorted pairs
  const int32_t *pairs, *tokens;
};

// A share for each expert that was chosen, in their order.
class Shares {
 public:
  Shares(const int32_t* choices, int64_t pairs, int64_t tokens, int64_t experts) {
    Vector<std::pair<int32_t, int32_t>> sorted;
    sorted.reserve(pairs);
    for (int32_t p = 0; p < pairs; p++) {
      const int32_t choice = choices[p];
      if (0 <= choice && choice < experts) sorted.emplace_back(choice, p);
    }
    std::sort(sorted.begin(), sorted.end());
    order_.resize(sorted.size());
    owners_.resize(sorted.size());
    for (int64_t i = 0; i < int64_t(sorted.size()); i++) {
      const auto [expert, pair] = sorted[i];
      order_[i] = pair;
      owners_[i] = pair / (pairs / tokens);
      if (i == 0 || expert != sorted[i - 1].first) {
        shares_.push_back({expert, 0, i, &order_[i], &owners_[i]});
      }
      shares_.back().count++;
    }
  }
  Shares(const Shares&) = delete;  // they point into it

  const Vector<Share>& all() const { return shares_; }

  // Calls body(share, machine) for each. `size` counts one expert's weights.
  //
  // An expert with a large part of the work gets all threads. Each of the others stays on one,
  // which needs no barrier, and keeps its values in that core's cache.
  template <class Body>
  void for_each(int64_t size, const Machine& machine, const Body& body) const {
    const int64_t work = order_.size() + kReadingTokens * shares_.size();
    Vector<Share> small;
    for (const Share& share : shares_) {
      if ((share.count + kReadingTokens) * kExpertsAThread * machine.threads > work) {
        body(share, machine);
      } else {
        small.push_back(share);
      }
    }
    const Machine alone{machine.kernels, 1, machine.winograd};
    std::atomic<bool> is_out_of_memory{false};
    parallel_for(small.size(), work >= kParallelProducts / size ? machine.threads : 1,
                 [&](int64_t i, int) {
                   try {
                     body(small[i], alone);
                   } catch (const std::bad_alloc&) {
                     is_out_of_memory = true;
                   }
                 });
    if (is_out_of_memory) throw std::bad_alloc();
  }

 private:
  static constexpr int64_t kReadingTokens = 4;  // reading an expert costs as much as this many
  static constexpr int64_t kExpertsAThread = 3;

  Vector<int32_t> order_, owners_;
  Vector<Share> shares_;
};

// Calls body(token, scratch) for each token, with `room` floats of scratch memory.
template <class Body>
void for_each_token(int64_t tokens, int64_t room, const Machine& machine, const Body& body) {
  constexpr int64_t kParallelValues = 1 << 15;  // for fewer, waking the other threads takes longer
  const int threads = tokens > 1 && tokens * room >= kParallelValues ? machine.threads : 1;
  const Buffer<float> scratch(room * threads);
  parallel_for(tokens, threads,
               [&](int64_t token, int thread) { body(token, scratch.data() + room * thread); });
}

// A stack, ready for the shares of one call.
//
// PEFT keeps an expert's `up` in every experts-th column, so each value has a cache line to itself.
// One pass copies those of all chosen experts into a matrix of [experts * N, rank], which is the
// `up` that a projection expects of the whole stack.
class PreparedStack {
 public:
  PreparedStack(const Stack& stack, int64_t experts, const Shares& shares, const Machine& machine);

  // Of the share's expert, for as many tokens as the share has. It points into `loras`.
  Projection projection(const Share& share, const Tensor& x, const Tensor& out,
                        std::vector<Lora>& loras) const;

  // The inverse of that copy, into a matrix like that LoRA's `up`. Other experts get zeros.
  void copy_back(int lora, const Tensor& to) const;

 private:
  template <bool kIsBack>
  void copy(const Tensor& of_peft, const Tensor& by_expert) const;

  const Stack& stack_;
  const int64_t experts_;
  const Shares& shares_;
  const int threads_;
  List<Buffer<char>> memory_;
  Vector<Tensor> ups_;
};

}  // namespace nf4fuse
