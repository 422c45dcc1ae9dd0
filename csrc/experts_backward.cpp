// The backward pass of a mixture. Each expert's share goes back through its two projections.
//
// It computes the first product again, and does without the second. With h the input of `down`,
// a pair's weight has the gradient <grad, down(h)> = <grad @ down, h> + <grad, bias>. So `grad`
// goes back through `down` unweighted, and the weight meets h for that LoRA's gradients.
#include <cstring>
#include <numeric>

#include "backward.h"
#include "expert_shares.h"

namespace nf4fuse {
namespace {

// Takes `grad` back through the share's expert, and fills that expert's rows of each `down`
// gradient. The gradient of an `up` overwrites the prepared copy of it, which is then spent.
void project_share_backward(const PreparedStack& stack, const Share& share, const Tensor& x,
                            const int32_t* rows, const Tensor& grad, const Tensor& x_grad,
                            const LoraGradients* lora_grads, const Machine& machine) {
  std::vector<Lora> loras;
  ProjectionBackward backward{stack.projection(share, x, grad, loras), x_grad, {}, {}};
  backward.forward.rows = rows;
  const int64_t N = grad.shape[2];
  for (size_t i = 0; i < loras.size(); i++) {
    const int64_t rank = loras[i].down.shape[0];
    backward.loras.push_back({some_rows(lora_grads[i].down, share.expert * rank, rank),
                              some_rows(loras[i].up, share.expert * N, N)});
  }
  project_backward(backward, machine);
}

// Fills the `down` gradients of the experts that no token chose.
void clear_unchosen(const Tensor& down_grad, int64_t experts, const Shares& shares) {
  const int64_t bytes =
      down_grad.shape[0] / experts * down_grad.shape[1] * size_of(down_grad.dtype);
  auto chosen = shares.all().begin();
  for (int64_t expert = 0; expert < experts; expert++) {
    if (chosen != shares.all().end() && chosen->expert == expert) {
      chosen++;
    } else {
      std::memset(static_cast<char*>(down_grad.data) + expert * bytes, 0, bytes);
    }
  }
}

// Of [1, tokens, width].
Tensor some_pairs(Tensor t, int64_t first, int64_t count) {
  t.data = static_cast<char*>(t.data) + first * t.stride[1] * size_of(t.dtype);
  t.shape[1] = count;
  return t;
}

}  // namespace

void mix_backward(const MixtureBackward& b, const Machine& machine) {
  const Mixture& m = b.forward;
  const Kernels& kernels = *machine.kernels;
  const int64_t tokens = m.x.shape[1], pairs = tokens * m.top_k;
  const int64_t K = m.x.shape[2], width = m.down.columns;
  const Shares shares(b.choices, pairs, tokens, m.experts);
  const PreparedStack gate_up(m.gate_up, m.experts, shares, machine);
  const PreparedStack down(m.down, m.experts, shares, machine);
  const LoraGradients* of_gate_up = b.loras.data();
  const LoraGradients* of_down = of_gate_up + m.gate_up.loras.size();
  const Temporary sorted_grads(m.x.dtype, 1, pairs, K);  // of x, for each pair
  std::vector<int64_t> places(pairs, -1);                // of each pair among those

  shares.for_each(3 * width * K, machine, [&](const Share& share, const Machine& own) {
    std::vector<Lora> loras;
    const Temporary products(m.x.dtype, 1, share.count, 2 * width);
    Projection first = gate_up.projection(share, m.x, products.tensor, loras);
    first.rows = share.tokens;
    project(first, own);

    const Temporary weighted(DType::kFloat32, 1, share.count, width);
    const Temporary grads(b.grad.dtype, 1, share.count, K);
    const int64_t room = std::max(K, width);
    for_each_token(share.count, 2 * room, own, [&](int64_t t, float* values) {
      const int64_t pair = share.pairs[t];
      float* buffer = values + room;
      places[pair] = share.first + t;
      kernels.apply_gate(m.gate, products.tensor, t, values, buffer);
      for (int64_t k = 0; k < width; k++) values[k] *= b.weights[pair];
      kernels.write_token(weighted.tensor, t, values);
      kernels.read_token(b.grad, share.tokens[t], values);
      kernels.write_token(grads.tensor, t, values);
      b.weights_grad[pair] = 0;
      if (const Tensor& bias = m.down.bias; bias.data) {
        kernels.read_token({bias.data, bias.dtype, {1, m.experts, K}, {0, K, 1}}, share.expert,
                           buffer);
        b.weights_grad[pair] = std::inner_product(values, values + K, buffer, 0.0);
      }
    });
    const Temporary hidden_grads(DType::kFloat32, 1, share.count, width);
    project_share_backward(down, share, weighted.tensor, nullptr, grads.tensor, hidden_grads.tensor,
                           of_down, own);

    const Temporary product_grads(DType::kFloat32, 1, share.count, 2 * width);
    for_each_token(share.count, 4 * width, own, [&](int64_t t, float* scratch) {
      const int64_t pair = share.pairs[t];
      kernels.read_token(hidden_grads.tensor, t, scratch);
      b.weights_grad[pair] += kernels.gate_backward(m.gate, products.tensor, t, b.weights[pair],
                                                    product_grads.tensor, scratch);
    });
    project_share_backward(gate_up, share, m.x, share.tokens, product_grads.tensor,
                           some_pairs(sorted_grads.tensor, share.first, share.count), of_gate_up,
                           own);
  });

  for_each_token(tokens, 2 * K, machine, [&](int64_t token, float* sum) {
    float* part = sum + K;
    std::fill_n(sum, K, 0.0f);
    for (int64_t pair = token * m.top_k; pair < (token + 1) * m.top_k; pair++) {
      if (places[pair] < 0) continue;
      kernels.read_token(sorted_grads.tensor, places[pair], part);
      for (int64_t k = 0; k < K; k++) sum[k] += part[k];
    }
    kernels.write_token(b.x_grad, token, sum);
  });
  for (size_t i = 0; i < m.gate_up.loras.size(); i++) gate_up.copy_back(i, of_gate_up[i].up);
  for (size_t i = 0; i < m.down.loras.size(); i++) down.copy_back(i, of_down[i].up);
  for (const LoraGradients& lora : b.loras) clear_unchosen(lora.down, m.experts, shares);
}

}  // namespace nf4fuse
