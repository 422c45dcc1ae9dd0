// The recurrence of one key head, token by token.
//
// A state's columns are independent, so a strip of them stays in L1 through all tokens. A lane
// holds one column, and sums its rows in ascending order. So the bits depend neither on the
// vectors' width, nor on how a sequence is cut into runs.
#pragma once

#include "stages/delta_inputs.h"
#include "stages/product_floats.h"

namespace nf4fuse {
namespace {

// A strip of a state: kTileVectors vectors of each row.
struct StateStrip {
  float* data;
  int64_t stride;
};

// A term of rank one.
struct Outer {
  const float *by_row, *by_column;
};

// sums = the rows, weighed by `by_row`.
struct Reading {
  const float* by_row;
  float* sums;
};

template <int Terms, int Readings>
struct Sweep {
  float decay;
  Outer terms[greatest(Terms, 1)];
  Reading readings[Readings];
};

// to = from * decay + the terms, and then the readings of that. With no terms, it only reads.
template <class Isa, int Terms, int Readings>
__attribute__((noinline)) void sweep(StateStrip from, StateStrip to, int64_t rows,
                                     const Sweep<Terms, Readings> work) {
  using Float = typename Isa::Float;
  constexpr int kLanes = Isa::kLanes;
  const Float decay = Isa::broadcast(work.decay);
  Float sums[Readings][kTileVectors] = {};
  for (int64_t i = 0; i < rows; i++, from.data += from.stride, to.data += to.stride) {
    Float factors[greatest(Terms, 1)], weights[Readings];
    NF4FUSE_UNROLL for (int n = 0; n < Terms; n++) {
      factors[n] = Isa::broadcast(work.terms[n].by_row[i]);
    }
    NF4FUSE_UNROLL for (int n = 0; n < Readings; n++) {
      weights[n] = Isa::broadcast(work.readings[n].by_row[i]);
    }
    NF4FUSE_UNROLL for (int v = 0; v < kTileVectors; v++) {
      Float x = Isa::load(from.data + v * kLanes);
      if constexpr (Terms > 0) {
        x = x * decay;
        NF4FUSE_UNROLL for (int n = 0; n < Terms; n++) {
          x = Isa::fma(factors[n], Isa::load(work.terms[n].by_column + v * kLanes), x);
        }
        Isa::store(to.data + v * kLanes, x);
      }
      NF4FUSE_UNROLL for (int n = 0; n < Readings; n++) {
        sums[n][v] = Isa::fma(weights[n], x, sums[n][v]);
      }
    }
  }
  NF4FUSE_UNROLL for (int n = 0; n < Readings; n++) {
    NF4FUSE_UNROLL for (int v = 0; v < kTileVectors; v++) {
      Isa::store(work.readings[n].sums + v * kLanes, sums[n][v]);
    }
  }
}

// Takes one value head through its tokens. Each row of s.v becomes that token's output.
template <class Isa>
void run_strips(const DeltaNet& op, const Recurrence& run, StateStrip source, StateStrip target,
                const DeltaScratch& s) {
  constexpr int kStrip = kTileVectors * Isa::kLanes;
  const int64_t tokens = run.replayed + run.count;
  float* __restrict recalled = s.rows + s.stride;
  float* __restrict update = recalled + s.stride;
  for (int64_t column = 0; column < op.value_dim; column += kStrip) {
    StateStrip from{source.data + column, source.stride};
    sweep<Isa, 0, 1>(from, from, op.key_dim, {0, {}, {{s.k, recalled}}});
    for (int64_t t = 0; t < tokens; t++) {
      const float *q = s.q + t * s.stride, *k = s.k + t * s.stride;
      float* v = s.v + t * s.stride + column;
      const float decay = s.decays[t], strength = s.strengths[t];
      for (int j = 0; j < kStrip; j++) update[j] = strength * (v[j] - decay * recalled[j]);
      StateStrip to{s.strip, kStrip};
      if (target.data && t + 1 == saved_tokens(run)) to = {target.data + column, target.stride};
      // The next token's key reads the new state in the same pass.
      const Sweep<1, 2> work{decay, {{k, update}}, {{q, v}, {k + s.stride, recalled}}};
      sweep<Isa>(from, to, op.key_dim, work);
      from = to;
    }
  }
}

NF4FUSE_INLINE StateStrip matrix_of(const DeltaNet& op, int32_t page, int64_t head) {
  if (page < 0) return {nullptr, 0};
  const int64_t offset = offset_of(op.matrices, page, head, 0);
  return {static_cast<float*>(op.matrices.data) + offset, op.value_dim};
}

void copy_matrix(const DeltaNet& op, StateStrip from, StateStrip to) {
  for (int64_t i = 0; i < op.key_dim; i++) {
    __builtin_memcpy(to.data + i * to.stride, from.data + i * from.stride, 4 * op.value_dim);
  }
}

template <class Isa>
void run_value_head(const DeltaNet& op, const Recurrence& run, int64_t head,
                    const DeltaScratch& s) {
  const StateStrip target = matrix_of(op, run.target, head);
  StateStrip source = matrix_of(op, run.source, head);
  if (!source.data) source = {s.rows, 0};
  if (op.value_dim % 64 == 0) return run_strips<Isa>(op, run, source, target, s);
  const StateStrip padded{s.matrix, s.stride};
  clear(s.matrix, op.key_dim * s.stride);
  copy_matrix(op, source, padded);
  run_strips<Isa>(op, run, padded, padded, s);
  if (target.data) copy_matrix(op, padded, target);
}

template <class Isa>
void recur_head(const DeltaNet& op, const Recurrence& run, int64_t key_head,
                const DeltaScratch& s) {
  const int64_t group = op.heads / op.key_heads, D = op.value_dim;
  stage_key_head<Isa>(op, run, key_head, s);
  write_log(op, run, {kQueries, key_head * op.key_dim, op.key_dim}, s.raw);
  write_log(op, run, {kKeys, key_head * op.key_dim, op.key_dim}, s.raw);
  for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
    const Columns values{kValues, head * D, D};
    convolve<Isa>(op, run, values, s, s.v, nullptr);
    stage_gates<Isa>(op, run, head, s);
    run_value_head<Isa>(op, run, head, s);
    for (int64_t t = 0; t < run.count; t++) {
      const int64_t offset = offset_of(op.out, 0, run.first + t, head * D);
      write(op.out, offset, op.out.stride[2], D, s.v + (run.replayed + t) * s.stride);
    }
    write_log(op, run, values, s.raw);
    write_log(op, run, {kStrengths, head, 1}, s.raw);
    write_log(op, run, {kSteps, head, 1}, s.raw);
  }
}

}  // namespace
}  // namespace nf4fuse
