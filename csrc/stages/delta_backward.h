// The gradients of one key head's recurrence. With each token's decay a and strength b:
//
//   m = a S'k      u = b (v - m)      S = a S + k u'      o = S'q
//
// No state is stored. The state S and its gradient G are each run twice: as they lie, for the sums
// over a key's dimensions, and transposed, for those over a value's. With e, the gradient of S'k:
//
//   G = next a * next G + next k * next e' + q o_grad'
//   u_grad = G'k      e = -a b u_grad      q_grad = S o_grad      k_grad = G u + last S e
//
// The gradient of log a is the sum of G * S, less what the token itself added to that. So it
// follows from the next token's, by dot products alone.
#pragma once

#include "stages/delta_rule.h"

namespace nf4fuse {
namespace {

// Calls body(token, column, from, to) for each strip of a state that starts as zeros,
// and within it for each token.
template <class Isa, class Body>
void for_each_sweep(int64_t width, int64_t tokens, bool is_reversed, const DeltaScratch& s,
                    const Body& body) {
  constexpr int kStrip = kTileVectors * Isa::kLanes;
  const StateStrip zeros{s.rows, 0}, strip{s.strip, kStrip};
  for (int64_t column = 0; column < width; column += kStrip) {
    for (int64_t i = 0; i < tokens; i++) {
      body(is_reversed ? tokens - 1 - i : i, column, i ? strip : zeros, strip);
    }
  }
}

// Fills s.recalled and s.updates; and then s.update_grads and s.recall_grads.
template <class Isa>
void sweep_values(const DeltaNet& op, int64_t tokens, const DeltaScratch& s) {
  constexpr int kStrip = kTileVectors * Isa::kLanes;
  const int64_t next = s.stride;
  clear(s.recalled, s.stride);
  const auto forward = [&](int64_t t, int64_t column, StateStrip from, StateStrip to) {
    const int64_t row = t * s.stride, at = row + column;
    float *recalled = s.recalled + at, *update = s.updates + at;
    for (int j = 0; j < kStrip; j++) {
      recalled[j] *= s.decays[t];
      update[j] = s.strengths[t] * (s.v[at + j] - recalled[j]);
    }
    const float* k = s.k + row;
    const Sweep<1, 1> work{s.decays[t], {{k, update}}, {{k + next, recalled + next}}};
    sweep<Isa>(from, to, op.key_dim, work);
  };
  for_each_sweep<Isa>(op.value_dim, tokens, false, s, forward);

  clear(s.recall_grads + tokens * s.stride, s.stride);
  const auto backward = [&](int64_t t, int64_t column, StateStrip from, StateStrip to) {
    const int64_t row = t * s.stride, at = row + column;
    const Outer recalling{s.k + row + next, s.recall_grads + at + next};
    const Outer reading{s.q + row, s.out_grads + at};
    const Sweep<2, 1> work{
        s.decays[t + 1], {recalling, reading}, {{s.k + row, s.update_grads + at}}};
    sweep<Isa>(from, to, op.key_dim, work);
    const float factor = -s.decays[t] * s.strengths[t];
    for (int j = 0; j < kStrip; j++) s.recall_grads[at + j] = factor * s.update_grads[at + j];
  };
  for_each_sweep<Isa>(op.value_dim, tokens, true, s, backward);
}

// Adds the value head's share to s.q_grads and s.k_grads. Its own share of the first stays in
// s.terms.
template <class Isa>
void sweep_keys(const DeltaNet& op, int64_t tokens, const DeltaScratch& s) {
  constexpr int kStrip = kTileVectors * Isa::kLanes;
  const int64_t next = s.stride;
  float* sums = s.rows + s.stride;
  const auto backward = [&](int64_t t, int64_t column, StateStrip from, StateStrip to) {
    const int64_t row = t * s.stride, at = row + column;
    const Outer recalling{s.recall_grads + row + next, s.k + at + next};
    const Outer reading{s.out_grads + row, s.q + at};
    const Sweep<2, 1> work{s.decays[t + 1], {recalling, reading}, {{s.updates + row, sums}}};
    sweep<Isa>(from, to, op.value_dim, work);
    for (int j = 0; j < kStrip; j++) s.k_grads[at + j] += sums[j];
  };
  for_each_sweep<Isa>(op.key_dim, tokens, true, s, backward);

  const auto forward = [&](int64_t t, int64_t column, StateStrip from, StateStrip to) {
    const int64_t row = t * s.stride, at = row + column;
    const Reading of_q{s.out_grads + row, s.terms + at}, of_k{s.recall_grads + row + next, sums};
    const Sweep<1, 2> work{s.decays[t], {{s.updates + row, s.k + at}}, {of_q, of_k}};
    sweep<Isa>(from, to, op.value_dim, work);
    for (int j = 0; j < kStrip; j++) {
      s.q_grads[at + j] += s.terms[at + j];
      s.k_grads[at + next + j] += sums[j];
    }
  };
  for_each_sweep<Isa>(op.key_dim, tokens, false, s, forward);
}

// Stores the gradients of both gates' inputs, and turns s.update_grads into those of s.v.
void store_gate_gradients(const DeltaNet& op, const Recurrence& run, int64_t head,
                          const Tensor* grads, const DeltaScratch& s) {
  const int64_t D = op.value_dim;
  const auto store = [&](int input, int64_t t, float value) {
    write(grads[input], offset_of(grads[input], 0, run.first + t, head), 1, 1, &value);
  };
  double of_log_decay = 0;
  for (int64_t t = run.count - 1; t >= 0; t--) {
    const int64_t row = t * s.stride;
    float* update_grad = s.update_grads + row;
    const float strength = s.strengths[t];
    const float with_v = dot_floats(update_grad, s.v + row, D);
    const float with_recalled = dot_floats(update_grad, s.recalled + row, D);
    of_log_decay += dot_floats(s.q + row, s.terms + row, op.key_dim) - strength * with_v;
    store(kSteps, t, static_cast<float>(of_log_decay) * s.decay_slopes[t]);
    store(kStrengths, t, (with_v - with_recalled) * strength * (1 - strength));
    for (int64_t d = 0; d < D; d++) update_grad[d] *= strength;
  }
}

// Takes the gradients of rows that `set_lengths` has made back to those of its input.
void through_lengths(const float* rows, const float* factors, int64_t tokens, int64_t D,
                     int64_t stride, float length, float* grads) {
  for (int64_t t = 0; t < tokens; t++, rows += stride, grads += stride) {
    const float along = dot_floats(grads, rows, D) / (length * length);
    for (int64_t d = 0; d < D; d++) grads[d] = (grads[d] - rows[d] * along) * factors[t];
  }
}

// Stores an input's gradient, from that of what `convolve` has made of it, which it overwrites.
void through_convolution(const DeltaNet& op, const Recurrence& run, Columns columns, float* grads,
                         const float* slopes, const Tensor& out, const DeltaScratch& s) {
  const int64_t taps = op.filters.shape[2], D = columns.count;
  stage_taps(op, columns, s);
  for (int64_t t = 0; t < run.count; t++) {
    for (int64_t d = 0; d < D; d++) grads[t * s.stride + d] *= slopes[t * s.stride + d];
  }
  float* __restrict sums = s.rows + s.stride;
  for (int64_t t = 0; t < run.count; t++) {
    clear(sums, D);
    for (int64_t later = 0; later < least(taps, run.count - t); later++) {
      const float* __restrict grad = grads + (t + later) * s.stride;
      const float* __restrict weights = s.taps + (taps - 1 - later) * s.stride;
      for (int64_t d = 0; d < D; d++) sums[d] += weights[d] * grad[d];
    }
    write(out, offset_of(out, 0, run.first + t, columns.first), out.stride[2], D, sums);
  }
}

template <class Isa>
void recur_head_backward(const DeltaNet& op, const Recurrence& run, int64_t key_head,
                         const Tensor* grads, const DeltaScratch& s) {
  const int64_t group = op.heads / op.key_heads, tokens = run.count;
  stage_key_head<Isa>(op, run, key_head, s);
  clear(s.q_grads, tokens * s.stride);
  clear(s.k_grads, (tokens + 1) * s.stride);
  clear(s.out_grads, tokens * s.stride);
  for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
    const Columns values{kValues, head * op.value_dim, op.value_dim};
    convolve<Isa>(op, run, values, s, s.v, s.v_slopes);
    stage_gates<Isa>(op, run, head, s);
    for (int64_t t = 0; t < tokens; t++) {
      const int64_t offset = offset_of(op.out, 0, run.first + t, values.first);
      read(op.out, offset, op.out.stride[2], values.count, s.out_grads + t * s.stride);
    }
    sweep_values<Isa>(op, tokens, s);
    sweep_keys<Isa>(op, tokens, s);
    store_gate_gradients(op, run, head, grads, s);
    through_convolution(op, run, values, s.update_grads, s.v_slopes, grads[kValues], s);
  }
  const int64_t D = op.key_dim, first = key_head * D;
  through_lengths(s.q, s.q_factors, tokens, D, s.stride, query_length(op), s.q_grads);
  through_lengths(s.k, s.k_factors, tokens, D, s.stride, 1, s.k_grads);
  through_convolution(op, run, {kQueries, first, D}, s.q_grads, s.q_slopes, grads[kQueries], s);
  through_convolution(op, run, {kKeys, first, D}, s.k_grads, s.k_slopes, grads[kKeys], s);
}

}  // namespace
}  // namespace nf4fuse
