// The steps of a projection's backward pass over a slab of tokens, with its LoRAs.
//
//   low       = drop(input) @ down.T * scale       up_grad   = grad.T @ low
//   low_grad  = grad @ up * scale                  down_grad = low_grad.T @ drop(input)
//   input_grad = grad @ decode(W) + drop(low_grad @ down)
#pragma once

#include "stages/product_transposed.h"
#include "stages/row_backward.h"

namespace nf4fuse {
namespace {

NF4FUSE_INLINE int64_t all_ranks(const BackwardJob& job) {
  return job.product.first_rank[job.product.projection->num_segments];
}

// Where a token's strip begins, given its first column.
NF4FUSE_INLINE int64_t in_strips(const BackwardJob& job, int64_t token, int64_t column) {
  return column * job.slab + token * kItemRows;
}

// 32 divides the width.
void store_strips(const BackwardJob& job, int64_t token, int64_t width, const float* row,
                  float* strips) {
  for (int64_t k = 0; k < width; k += 32) {
    float* to = strips + in_strips(job, token, k - k % kItemRows) + k % kItemRows;
    __builtin_memcpy(to, row + k, 32 * sizeof(float));
  }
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
    if (job.num_loras) {
      read_input<Isa>(p, token, scratch, scratch + K);
      project_down<Isa>(p, token, {0, ranks}, scratch, scratch + K, product.lows + t * ranks);
      store_strips(job, t, K, scratch, job.inputs);
    }
    read_gradients(job, token, scratch);
    if (job.num_loras) store_strips(job, t, rows, scratch, job.grads);
    if (job.input_grads) {
      for (int64_t n = 0; n < rows; n++) scratch[n] *= job.row_sizes[n];
      product.gains[t] = normalise(scratch, rows);
      convert_chunks<Isa, kRowChunk>(product, t, scratch, scratch + rows);
    }
  }
  for (const LoraJob* lora = job.loras; lora != job.loras + job.num_loras; lora++) {
    const int64_t N = p.segments[lora->segment].out.shape[3], stride = lora->rank_stride;
    for (int64_t n = 0; n < N; n += kItemRows) {
      const float* grads = job.grads + in_strips(job, first, job.first_row[lora->segment] + n);
      const Product part{grads, kItemRows, scratch, stride, 0, least<int64_t>(kItemRows, N - n),
                         1,     n > 0};
      multiply_all<Isa>(part, {lora->up + n * stride, stride}, tokens, lora->rank);
    }
    for (int64_t t = 0; t < tokens; t++) {
      float* low_grad = job.low_grads + (first + t) * ranks + lora->first_rank;
      for (int64_t j = 0; j < lora->rank; j++) {
        low_grad[j] = scratch[t * stride + j] * lora->lora->scale;
      }
    }
  }
}

// Fills a patch of job.input_grads. `terms` has room for [kTermTokens, kItemRows].
template <class Isa>
void input_gradients(const BackwardJob& job, const Patch& patch, float* terms) {
  const int64_t K = job.product.projection->x.shape[2], ranks = all_ranks(job);
  float* all_sums = job.input_grads + in_strips(job, patch.first_token, patch.first_column);
  if (job.product.method == Method::kWinograd) {
    product_transposed<Isa, Isa::kHasWinograd>(job, patch, all_sums);
  } else {
    product_transposed<Isa, false>(job, patch, all_sums);
  }
  for (int64_t group = 0; group < patch.tokens; group += kTermTokens) {
    const int64_t first = patch.first_token + group;
    const int64_t tokens = least<int64_t>(kTermTokens, patch.tokens - group);
    float* sums = all_sums + group * kItemRows;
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
  }
}

// Adds the slab's share to some columns of a LoRA's down_grad, or else of its up_grad. The patch
// has all of the slab's tokens, and `scratch` room for [tokens, kItemRows].
template <class Isa>
void lora_gradient(const BackwardJob& job, const LoraJob& lora, bool is_down, const Patch& patch,
                   float* scratch) {
  const int64_t K = job.product.projection->x.shape[2];
  const int64_t* own_rows = job.first_row + lora.segment;
  const int64_t column = patch.first_column + (is_down ? 0 : own_rows[0]);
  const float* wide = (is_down ? job.inputs : job.grads) + in_strips(job, 0, column);
  if (is_down && lora.lora->threshold) {
    for (int64_t t = 0; t < patch.tokens; t++) {
      drop(*lora.lora, job.first_token + t, column, patch.columns, wide + t * kItemRows,
           scratch + t * kItemRows);
    }
    wide = scratch;
  }
  const float* narrow = (is_down ? job.low_grads : job.product.lows) + lora.first_rank;
  float* sums = (is_down ? lora.down_grad : lora.up_grad) + patch.first_column;
  const int64_t stride = is_down ? K : own_rows[1] - own_rows[0];
  const Product product{
      narrow, 1, sums, stride, 0, patch.tokens, all_ranks(job), job.first_token > 0};
  multiply_all<Isa>(product, {wide, kItemRows}, lora.rank, patch.columns);
}

// Takes one of the slab's tokens back through the prologue. `scratch` has room for four rows of x.
template <class Isa>
void store_gradients(const BackwardJob& job, int64_t t, const Tensor& x_grad,
                     const Tensor& gate_grad, float* scratch) {
  const Projection& p = *job.product.projection;
  const int64_t K = p.x.shape[2];
  for (int64_t k = 0; k < K; k += 32) {
    const float* from = job.input_grads + in_strips(job, t, k - k % kItemRows) + k % kItemRows;
    __builtin_memcpy(scratch + k, from, 32 * sizeof(float));
  }
  prologue_backward<Isa>(p, job.first_token + t, scratch, x_grad, gate_grad, scratch + K);
}

}  // namespace
}  // namespace nf4fuse
