// Sorts pairs by expert, and runs each expert's share as a projection of its own. A projection's
// bits do not depend on its other tokens, so neither do these.
#include "experts.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "buffer.h"
#include "parallel.h"

namespace nf4fuse {
namespace {

constexpr int64_t kReadingTokens = 4;  // reading an expert costs as much as this many tokens
constexpr int64_t kExpertsAThread = 3;
// Below these sizes, waking the other threads takes longer than the work.
constexpr int64_t kParallelProducts = 1 << 16, kParallelValues = 1 << 15;

// One expert's pairs, and their tokens.
struct Share {
  int64_t expert, count;
  const int32_t *pairs, *tokens;
};

// Calls body(share, machine) for each expert that was chosen. `size` counts one's weights.
//
// An expert with a large part of the work gets all threads. Each of the others stays on one, which
// needs no barrier, and keeps its values in that core's cache.
template <class Body>
void for_each_expert(const int32_t* choices, int64_t pairs, int64_t tokens, int64_t experts,
                     int64_t size, const Machine& machine, const Body& body) {
  std::vector<std::pair<int32_t, int32_t>> sorted;
  for (int32_t p = 0; p < pairs; p++) {
    const int32_t choice = choices[p];
    if (0 <= choice && choice < experts) sorted.emplace_back(choice, p);
  }
  std::sort(sorted.begin(), sorted.end());
  std::vector<int32_t> order(sorted.size()), owners(sorted.size());
  std::vector<Share> shares;
  for (size_t i = 0; i < sorted.size(); i++) {
    const auto [expert, pair] = sorted[i];
    order[i] = pair;
    owners[i] = pair / (pairs / tokens);
    if (i == 0 || expert != sorted[i - 1].first)
      shares.push_back({expert, 0, &order[i], &owners[i]});
    shares.back().count++;
  }

  const int64_t work = sorted.size() + kReadingTokens * shares.size();
  std::vector<Share> small;
  for (const Share& share : shares) {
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

// Of the share's expert, for as many tokens as the share has.
Projection expert_projection(const Weight& stack, int64_t experts, const Share& share,
                             const Tensor& x, const Tensor& out) {
  Projection p{};
  p.x = x;
  p.x.shape[1] = share.count;
  Segment& segment = p.segments[p.num_segments++];
  segment.weight = stack;
  segment.first_row = share.expert * (stack.rows / experts);
  segment.run = 1;
  segment.out = by_head(out, 1);
  return p;
}

}  // namespace

void project_experts(const Grouped& g, const Machine& machine) {
  const auto run = [&](const Share& share, const Machine& own) {
    Projection p = expert_projection(g.stack, g.experts, share, g.x, g.out);
    p.rows = share.tokens;
    p.segments[0].slots = share.pairs;
    project(p, own);
  };
  const int64_t size = g.stack.rows / g.experts * g.stack.columns;
  for_each_expert(g.choices, g.out.shape[1], g.x.shape[1], g.experts, size, machine, run);
}

void mix(const Mixture& m, const Machine& machine) {
  const int64_t tokens = m.x.shape[0] * m.x.shape[1], pairs = tokens * m.top_k;
  const int64_t K = m.x.shape[2], width = m.down.columns;
  const int threads = tokens > 1 && pairs * K >= kParallelValues ? machine.threads : 1;
  const int64_t room = round_up(std::max(K, m.experts), 16);
  const Buffer<float> scratch(2 * room * threads), weights(pairs);
  const Buffer<int32_t> choices(pairs);
  parallel_for(tokens, threads, [&](int64_t token, int thread) {
    const int64_t first = token * m.top_k;
    machine.kernels->route(m, token, scratch.data() + 2 * room * thread, choices.data() + first,
                           weights.data() + first);
  });

  const Temporary results(m.x.dtype, 1, pairs, K);
  const auto run = [&](const Share& share, const Machine& own) {
    const Temporary hidden(m.x.dtype, 1, share.count, 2 * width);
    Projection up = expert_projection(m.gate_up, m.experts, share, m.x, hidden.tensor);
    up.x.shape[0] = 1;  // x is contiguous, so its batches run on
    up.rows = share.tokens;
    project(up, own);

    Projection down = expert_projection(m.down, m.experts, share, hidden.tensor, results.tensor);
    down.x.shape[2] = width;
    down.gate = down.x;
    down.x.data = static_cast<char*>(down.x.data) + width * size_of(m.x.dtype);
    down.activation = m.activation;
    down.segments[0].slots = share.pairs;
    project(down, own);
  };
  for_each_expert(choices.data(), pairs, tokens, m.experts, 3 * width * K, machine, run);

  parallel_for(tokens, threads, [&](int64_t token, int thread) {
    float* own = scratch.data() + 2 * room * thread;
    machine.kernels->combine(m, token, results.tensor, weights.data(), own, own + room);
  });
}

}  // namespace nf4fuse
