// What one head of Gated DeltaNet reads: its inputs through the convolution, and its two gates.
//
// A sequence's history is the source's log, up to the last replayed token, and then the run's own
// inputs. The recurrence's token t is place t + taps - 1 of that.
#pragma once

#include "delta_net.h"
#include "stages/row_backward.h"

namespace nf4fuse {
namespace {

// Some columns of one input.
struct Columns {
  int input;
  int64_t first, count;
};

// Its first column, with all inputs side by side. That is also its first row of the filters.
NF4FUSE_INLINE int64_t joined_column(const DeltaNet& op, Columns columns) {
  for (int i = 0; i < columns.input; i++) columns.first += op.inputs[i].shape[2];
  return columns.first;
}

NF4FUSE_INLINE void clear(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i++) values[i] = 0;
}

void read_history(const DeltaNet& op, const Recurrence& run, Columns columns, int64_t place,
                  float* values) {
  const int64_t token = place - (op.filters.shape[2] - 1 + run.replayed);
  if (const Tensor& x = op.inputs[columns.input]; token >= 0) {
    read(x, offset_of(x, 0, run.first + token, columns.first), x.stride[2], columns.count, values);
  } else if (run.source >= 0) {
    const int64_t offset = offset_of(op.log, run.source, place, joined_column(op, columns));
    read(op.log, offset, op.log.stride[2], columns.count, values);
  } else {
    clear(values, columns.count);
  }
}

// The tokens that the target's matrix has taken in.
NF4FUSE_INLINE int64_t saved_tokens(const Recurrence& run) {
  return run.replayed + run.count - run.logged;
}

void write_log(const DeltaNet& op, const Recurrence& run, Columns columns, float* buffer) {
  if (run.target < 0) return;
  for (int64_t row = 0; row < op.filters.shape[2] - 1 + run.logged; row++) {
    read_history(op, run, columns, saved_tokens(run) + row, buffer);
    const int64_t offset = offset_of(op.log, run.target, row, joined_column(op, columns));
    write(op.log, offset, op.log.stride[2], columns.count, buffer);
  }
}

void stage_taps(const DeltaNet& op, Columns columns, const DeltaScratch& s) {
  const Tensor& filters = op.filters;
  for (int64_t tap = 0; tap < filters.shape[2]; tap++) {
    const int64_t offset = offset_of(filters, joined_column(op, columns), 0, tap);
    read(filters, offset, filters.stride[0], columns.count, s.taps + tap * s.stride);
  }
}

// Fills a row of `out` for each token with SiLU of the convolution, and zeros after it. `slopes`
// may be null.
template <class Isa>
void convolve(const DeltaNet& op, const Recurrence& run, Columns columns, const DeltaScratch& s,
              float* out, float* slopes) {
  const int64_t taps = op.filters.shape[2], tokens = run.replayed + run.count, D = columns.count;
  const DType dtype = op.inputs[columns.input].dtype;
  stage_taps(op, columns, s);
  for (int64_t place = 0; place < taps - 1 + tokens; place++) {
    read_history(op, run, columns, place, s.raw + place * s.stride);
  }
  for (int64_t t = 0; t < tokens; t++) {
    float* __restrict y = out + t * s.stride;
    clear(y, s.stride);
    for (int64_t tap = 0; tap < taps; tap++) {
      const float* __restrict x = s.raw + (t + tap) * s.stride;
      const float* __restrict weights = s.taps + tap * s.stride;
      for (int64_t d = 0; d < D; d++) y[d] += weights[d] * x[d];
    }
    round_to(dtype, D, y);
    if (slopes) {
      activate_with_slopes<Isa>(Activation::kSilu, D, y, slopes + t * s.stride);
      round_to(dtype, D, y);
    } else {
      activate<Isa>(Activation::kSilu, dtype, D, y);
    }
  }
}

// Gives each row that length. `factors` may be null, and else gets what each was multiplied by.
void set_lengths(float* rows, int64_t tokens, int64_t D, int64_t stride, float length,
                 float* factors) {
  for (int64_t t = 0; t < tokens; t++, rows += stride) {
    const float factor = length / __builtin_sqrtf(dot_floats(rows, rows, D) + 1e-6f);
    for (int64_t d = 0; d < D; d++) rows[d] *= factor;
    if (factors) factors[t] = factor;
  }
}

NF4FUSE_INLINE float query_length(const DeltaNet& op) {
  return 1 / __builtin_sqrtf(static_cast<float>(op.key_dim));
}

// Fills s.q and s.k, and in the backward pass their slopes and factors.
template <class Isa>
void stage_key_head(const DeltaNet& op, const Recurrence& run, int64_t key_head,
                    const DeltaScratch& s) {
  const int64_t D = op.key_dim, tokens = run.replayed + run.count;
  convolve<Isa>(op, run, {kQueries, key_head * D, D}, s, s.q, s.q_slopes);
  convolve<Isa>(op, run, {kKeys, key_head * D, D}, s, s.k, s.k_slopes);
  set_lengths(s.q, tokens, D, s.stride, query_length(op), s.q_factors);
  set_lengths(s.k, tokens, D, s.stride, 1, s.k_factors);
  clear(s.k + tokens * s.stride, s.stride);
  clear(s.rows, s.stride);
}

// log(1 + e^x). With z = e / (2 + e), which is at most 1/3, log(1 + e) is 2 atanh(z).
template <class Isa, class Float = typename Isa::Float>
NF4FUSE_INLINE Float softplus(Float x) {
  const Float e = exponential<Isa>(x < 0.0f ? x : -x), z = e / (2.0f + e), square = z * z;
  Float series = Isa::broadcast(2.0f / 15);
  NF4FUSE_UNROLL for (int n = 13; n > 0; n -= 2) series = series * square + 2.0f / n;
  return (x < 0.0f ? Float{} : x) + series * z;
}

// Fills s.strengths, s.decays, and the slopes of the decays' logarithms.
template <class Isa>
void stage_gates(const DeltaNet& op, const Recurrence& run, int64_t head, const DeltaScratch& s) {
  using Float = typename Isa::Float;
  const int64_t tokens = run.replayed + run.count, history = op.filters.shape[2] - 1;
  for (int64_t t = 0; t < tokens; t++) {
    read_history(op, run, {kStrengths, head, 1}, history + t, s.strengths + t);
    read_history(op, run, {kSteps, head, 1}, history + t, s.decays + t);
  }
  for (int64_t t = tokens; t % kClasses; t++) s.strengths[t] = s.decays[t] = 0;
  float log_rate, bias;
  read(op.log_rates, head * op.log_rates.stride[0], 1, 1, &log_rate);
  read(op.step_bias, head * op.step_bias.stride[0], 1, 1, &bias);
  // Past 80, the exponent's bits would overflow.
  const Float rate = exponential<Isa>(Isa::broadcast(log_rate > 80 ? 80.0f : log_rate));
  const Float one = Isa::broadcast(1.0f);
  for (int64_t t = 0; t < tokens; t += Isa::kLanes) {
    const Float step = Isa::load(s.decays + t) + bias;
    Isa::store(s.strengths + t, times_sigmoid<Isa>(one, Isa::load(s.strengths + t)));
    Isa::store(s.decays + t, exponential<Isa>(-rate * softplus<Isa>(step)));
    Isa::store(s.decay_slopes + t, times_sigmoid<Isa>(-rate, step));
  }
  round_to(op.inputs[kStrengths].dtype, tokens, s.strengths);
  s.decays[tokens] = 0;
}

}  // namespace
}  // namespace nf4fuse
