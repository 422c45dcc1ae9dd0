// Runs each expert's share of the pairs as a projection of its own. A projection's bits do not
// depend on its other tokens, so neither do these.
#include "experts.h"

#include <cstring>

#include "expert_shares.h"

namespace nf4fuse {

PreparedStack::PreparedStack(const Stack& stack, int64_t experts, const Shares& shares,
                             const Machine& machine)
    : stack_(stack), experts_(experts), shares_(shares), threads_(machine.threads) {
  for (const Lora& lora : stack.loras) {
    const Tensor& up = lora.up;
    const int64_t rows = stack.rows, rank = up.shape[1] / experts;
    char* data = memory_.emplace_back(rows * rank * size_of(up.dtype)).data();
    ups_.push_back({data, up.dtype, {rows, rank}, {rank, 1}});
    copy<false>(up, ups_.back());
  }
}

template <bool kIsBack>
void PreparedStack::copy(const Tensor& of_peft, const Tensor& by_expert) const {
  const int64_t N = of_peft.shape[0], rank = by_expert.shape[1], experts = experts_;
  const auto copy_row = [&](int64_t n, auto bits) {
    auto* row = static_cast<decltype(bits)*>(of_peft.data) + n * of_peft.stride[0];
    if (kIsBack) std::fill_n(row, rank * experts, 0);
    for (const Share& share : shares_.all()) {
      auto* spread = row + share.expert;
      auto* own = static_cast<decltype(bits)*>(by_expert.data) + (share.expert * N + n) * rank;
      for (int64_t j = 0; j < rank; j++) {
        auto* one = spread + j * experts;
        std::memcpy(kIsBack ? one : own + j, kIsBack ? own + j : one, sizeof(bits));
      }
    }
  };
  parallel_chunks(N, 64, threads_, [&](int64_t first, int64_t end) {
    for (int64_t n = first; n < end; n++) {
      size_of(of_peft.dtype) == 4 ? copy_row(n, uint32_t{}) : copy_row(n, uint16_t{});
    }
  });
}

void PreparedStack::copy_back(int lora, const Tensor& to) const { copy<true>(to, ups_[lora]); }

Projection PreparedStack::projection(const Share& share, const Tensor& x, const Tensor& out,
                                     std::vector<Lora>& loras) const {
  loras = stack_.loras;
  for (size_t i = 0; i < loras.size(); i++) {
    const int64_t rank = ups_[i].shape[1];
    loras[i].down = some_rows(loras[i].down, share.expert * rank, rank);
    loras[i].up = ups_[i];
  }
  Projection p{};
  p.x = x;
  p.x.shape[0] = 1;  // x is contiguous, so its batches run on
  p.x.shape[1] = share.count;
  Segment& segment = p.segments[p.num_segments++];
  segment.weight = stack_;
  segment.bias = stack_.bias;
  segment.first_row = share.expert * (stack_.rows / experts_);
  segment.run = 1;
  segment.loras = loras.data();
  segment.num_loras = loras.size();
  segment.out = by_head(out, 1);
  return p;
}

void project_experts(const Grouped& g, const Machine& machine) {
  const Shares shares(g.choices, g.out.shape[1], g.x.shape[1], g.experts);
  const Stack bare{g.stack, {}, {}};
  const PreparedStack stack(bare, g.experts, shares, machine);
  const auto run = [&](const Share& share, const Machine& own) {
    std::vector<Lora> loras;
    Projection p = stack.projection(share, g.x, g.out, loras);
    p.rows = share.tokens;
    p.segments[0].slots = share.pairs;
    project(p, own);
  };
  shares.for_each(g.stack.rows / g.experts * g.stack.columns, machine, run);
}

void mix(const Mixture& m, const Machine& machine) {
  const Kernels& kernels = *machine.kernels;
  const int64_t tokens = m.x.shape[0] * m.x.shape[1], pairs = tokens * m.top_k;
  const int64_t K = m.x.shape[2], width = m.down.columns;
  const Buffer<float> weights(pairs);
  const Buffer<int32_t> choices(pairs);
  for_each_token(tokens, 2 * round_up(m.experts, 16), machine, [&](int64_t token, float* scratch) {
    const int64_t first = token * m.top_k;
    kernels.route(m, token, scratch, choices.data() + first, weights.data() + first);
  });

  const Shares shares(choices.data(), pairs, tokens, m.experts);
  const PreparedStack gate_up(m.gate_up, m.experts, shares, machine);
  const PreparedStack down(m.down, m.experts, shares, machine);
  const Temporary results(m.x.dtype, 1, pairs, K);
  shares.for_each(3 * width * K, machine, [&](const Share& share, const Machine& own) {
    std::vector<Lora> loras;
    const Temporary products(m.x.dtype, 1, share.count, 2 * width);
    Projection first = gate_up.projection(share, m.x, products.tensor, loras);
    first.rows = share.tokens;
    project(first, own);

    const Temporary hidden(m.x.dtype, 1, share.count, width);
    const int64_t room = round_up(width, 16);
    for_each_token(share.count, 2 * room, own, [&](int64_t t, float* scratch) {
      kernels.apply_gate(m.gate, products.tensor, t, scratch, scratch + room);
      kernels.write_token(hidden.tensor, t, scratch);
    });

    Projection second = down.projection(share, hidden.tensor, results.tensor, loras);
    second.segments[0].slots = share.pairs;
    project(second, own);
  });

  const int64_t room = round_up(K, 16);
  for_each_token(tokens, 2 * room, machine, [&](int64_t token, float* scratch) {
    kernels.combine(m, token, results.tensor, weights.data(), scratch, scratch + room);
  });
}

}  // namespace nf4fuse
