// The steps of a projection's backward pass over a slab of tokens, with its LoRAs.
//
//   low       = drop(input) @ down.T * scale       up_grad   = grad.T @ low
//   low_grad  = grad @ up * scale                  down_grad = low_grad.T @ drop(input)
//   input_grad = grad @ decode(W) + drop(low_grad @ down)
#pragma once

#include "stages/product_transposed.h"

namespace nf4fuse {
namespace {

NF4FUSE_INLINE int64_t all_ranks(const BackwardJob& job) {
  return job.product.first_rank[job.product.projection->num_segments];
}

// Joins a token's gradients into one row, with zeros where a weight ends within a chunk.
void read_gradients(const BackwardJob& job, int64_t token, float* row) {
  const Projection& p = *job.product.projection;
  for (int s = 0; s < p.num_segments; s++) {
    const Tensor& grad = p.segments[s].out;
    const int64_t N = grad.shape[3], T = grad.shape[2];
    read(grad, offset_of(grad, token / T, 0, token % T), grad.stride[3], N, row + job.first_row[s]);
    for (int64_t n = job.first_row[s] + N; n < job.first_row[s + 1]; n++) row[n] = 0;
  }
}

// Everything that belongs to a token alone, for up to kGroupTokens of the slab's.
template <class Isa>
void prepare_gradients(const BackwardJob& job, int64_t first, int64_t tokens, float* scratch) {
  const Job& product = job.product;
  const Projection& p = *product.projection;
  const int64_t K = p.x.shape[2], rows = product.K, ranks = all_ranks(job);
  for (int64_t t = first; t < first + tokens; t++) {
    const int64_t token = job.first_token + t;
    float* grad = job.num_loras ? job.grads + t * rows : scratch;
    read_gradients(job, token, grad);
    if (job.input_grads) {
      for (int64_t n = 0; n < rows; n++) scratch[n] = grad[n] * job.row_sizes[n];
      product.gains[t] = normalise(scratch, rows);
      convert_chunks<Isa, kRowChunk>(product, t, scratch, scratch + rows);
    }
    if (job.num_loras) {
      read_input<Isa>(p, token, job.inputs + t * K, scratch);
      project_down<Isa>(p, token, job.inputs + t * K, scratch, product.lows + t * ranks);
    }
  }
  for (const LoraJob* lora = job.loras; lora != job.loras + job.num_loras; lora++) {
    const float* grads = job.grads + first * rows + job.first_row[lora->segment];
    const int64_t N = p.segments[lora->segment].weight.rows, stride = lora->rank_stride;
    multiply_all<Isa>({grads, rows, scratch, stride, 0, N}, {lora->up, stride}, tokens, lora->rank);
    for (int64_t t = 0; t < tokens; t++) {
      float* low_grad = job.low_grads + (first + t) * ranks + lora->first_rank;
      for (int64_t j = 0; j < lora->rank; j++)
        low_grad[j] = scratch[t * stride + j] * lora->lora->scale;
    }
  }
}

// Fills a patch of job.input_grads. `scratch` has room for [tokens + kTermTokens, kItemRows].
template <class Isa>
void input_gradients(const BackwardJob& job, const Patch& patch, float* scratch) {
  const int64_t K = job.product.projection->x.shape[2], ranks = all_ranks(job);
  if (job.product.method == Method::kWinograd) {
    product_transposed<Isa, Isa::kHasWinograd>(job, patch, scratch);
  } else {
    product_transposed<Isa, false>(job, patch, scratch);
  }
  float* terms = scratch + patch.tokens * kItemRows;
  for (int64_t group = 0; group < patch.tokens; group += kTermTokens) {
    const int64_t first = patch.first_token + group;
    const int64_t tokens = least<int64_t>(kTermTokens, patch.tokens - group);
    float* sums = scratch + group * kItemRows;
    for (int64_t t = 0; t < tokens; t++) {
      const float gain = job.product.gains[first + t];
      for (int64_t k = 0; k < patch.columns; k++) sums[t * kItemRows + k] *= gain;
    }
    for (const LoraJob* lora = job.loras; lora != job.loras + job.num_loras; lora++) {
      const bool drops = lora->lora->threshold;
      const float* low_grads = job.low_grads + first * ranks + lora->first_rank;
      const Product product{low_grads, ranks, drops ? terms : sums, kItemRows, 0, lora->rank,
                            1,         !drops};
      multiply_all<Isa>(product, {lora->down + patch.first_column, K}, tokens, patch.columns);
      for (int64_t t = 0; t < tokens && drops; t++) {
        float* term = terms + t * kItemRows;
        drop(*lora->lora, job.first_token + first + t, patch.first_column, patch.columns, term,
             term);
        for (int64_t k = 0; k < patch.columns; k++) sums[t * kItemRows + k] += term[k];
      }
    }
    for (int64_t t = 0; t < tokens; t++) {
      float* __restrict to = job.input_grads + (first + t) * K + patch.first_column;
      for (int64_t k = 0; k < patch.columns; k++) to[k] = sums[t * kItemRows + k];
    }
  }
}

// Adds the slab's share to some columns of a LoRA's down_grad, or else of its up_grad. The patch
// has all of the slab's tokens, and `scratch` room for [tokens, kItemRows].
template <class Isa>
void lora_gradient(const BackwardJob& job, const LoraJob& lora, bool is_down, const Patch& patch,
                   float* scratch) {
  const int64_t K = job.product.projection->x.shape[2], rows = job.product.K;
  const int64_t* own_rows = job.first_row + lora.segment;
  const float* wide = (is_down ? job.inputs : job.grads + own_rows[0]) + patch.first_column;
  for (int64_t t = 0; t < patch.tokens; t++, wide += is_down ? K : rows) {
    float* __restrict to = scratch + t * kItemRows;
    if (is_down && lora.lora->threshold) {
      drop(*lora.lora, job.first_token + t, patch.first_column, patch.columns, wide, to);
    } else {
      for (int64_t k = 0; k < patch.columns; k++) to[k] = wide[k];
    }
  }
  const float* narrow = (is_down ? job.low_grads : job.product.lows) + lora.first_rank;
  float* sums = (is_down ? lora.down_grad : lora.up_grad) + patch.first_column;
  const int64_t stride = is_down ? K : own_rows[1] - own_rows[0];
  const Product product{
      narrow, 1, sums, stride, 0, patch.tokens, all_ranks(job), job.first_token > 0};
  multiply_all<Isa>(product, {scratch, kItemRows}, lora.rank, patch.columns);
}

}  // namespace
}  // namespace nf4fuse
