// The gradients of one query head's attention.
//
// Some queries at a time get their scores again, with all their keys. So it needs neither the
// result nor the softmax's sums from the forward pass. With g = out_grad @ v.T:
//
//   score_grad = weights * (g - sum(weights * g))
//   q_grad = score_grad @ k      k_grad = score_grad.T @ q      v_grad = weights.T @ out_grad
#pragma once

#include "stages/attention_block.h"

namespace nf4fuse {
namespace {

// A hidden key or query meets only zeros, but 0 times NaN is NaN. A visible one has spread through
// its scores by then.
void clear_broken(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    values[i] = (bit_cast<uint32_t>(values[i]) & kMagnitude) < kInfinity ? values[i] : 0;
  }
}

template <class Isa>
void stage_head(const AttentionJob& job, int64_t batch, int64_t kv_head, const HeadScratch& s) {
  constexpr int64_t kStrip = kTileVectors * Isa::kLanes;
  const Attention& a = *job.attention;
  const int64_t width = job.width;
  for (int64_t key = 0; key < a.length; key += kStrip) {
    const int count = least(kStrip, a.length - key);
    const Rows keys{a.k, offset_of(a.k, batch, kv_head, key), count};
    const Rows values{a.v, offset_of(a.v, batch, kv_head, key), count};
    transpose_keys<Isa>(keys, width, s.key_strips + key * width, s.staged, nullptr);
    transpose_keys<Isa>(values, width, s.value_strips + key * width, s.staged, nullptr);
    widen_rows<Isa>(keys, 0, a.k.shape[3], s.keys + key * width, width);
  }
  clear_broken(s.keys, a.length * width);
  for (int64_t i = 0; i < a.length * width; i++) s.key_grads[i] = s.value_grads[i] = 0;
}

// out[r][key] = rows[r] . strips[key], for at least the keys of `span`.
template <class Isa>
void dot_with_keys(const AttentionJob& job, const float* rows, int count, const float* strips,
                   Span span, float* out, int64_t out_stride) {
  constexpr int64_t kStrip = kTileVectors * Isa::kLanes;
  for (int64_t key = span.first / kStrip * kStrip; key < span.end; key += kStrip) {
    const Product product{rows, job.width, out + key, out_stride, 0, job.attention->k.shape[3]};
    multiply_all<Isa>(product, {strips + key * job.width, kStrip}, count,
                      least(kStrip, span.end - key));
  }
}

// Turns a query's scores into its weights, and `grads` from g into the gradient of the scores.
template <class Isa>
void softmax_backward(const Attention& a, const Query& query, bool is_uniform,
                      float* __restrict weights, float* __restrict grads, const HeadScratch& s) {
  const int first = query.keys.first, end = query.keys.end;
  if (const float cap = a.softcap; cap > 0) {
    for (int i = first / Isa::kLanes * Isa::kLanes; i < end; i += Isa::kLanes) {
      const auto capped = hyperbolic_tangent<Isa>(Isa::load(weights + i) * (1 / cap));
      Isa::store(s.slopes + i, 1.0f - capped * capped);
    }
  }
  float statistics[2] = {0, static_cast<float>(end - first)};
  if (is_uniform) {
    for (int i = first; i < end; i++) weights[i] = 1;
  } else {
    adjust_scores<Isa>(a, query, 0, first, end, weights, s.staged);
    to_weights<Isa>(weights, first, end, statistics);
  }
  const float keep = a.sinks.data ? add_sink<Isa>(a.sinks, query.head, statistics) : 1;
  const float inverse = statistics[1] == 0 ? 0 : keep / statistics[1];
  // Where a float mask swamps the scores, it still lets their gradient through.
  const bool is_constant = is_uniform && a.mask.dtype == DType::kBool;
  for (int i = first; i < end; i++) {
    weights[i] *= inverse;
    grads[i] = weights[i] == 0 || is_constant ? 0 : grads[i];
  }
  const float mean = dot_floats(weights + first, grads + first, end - first);
  for (int i = first; i < end; i++) grads[i] = weights[i] * (grads[i] - mean);
  if (a.softcap == 0) return;
  for (int i = first; i < end; i++) grads[i] = weights[i] == 0 ? 0 : grads[i] * s.slopes[i];
}

// Stores the gradients of `count` queries, and adds their share to those of the keys and values.
template <class Isa>
void queries_backward(const AttentionJob& job, const AttentionBackward& problem, int64_t batch,
                      int64_t head, int64_t first_token, int count, const HeadScratch& s) {
  const Attention& a = *job.attention;
  const int64_t D = a.q.shape[3], width = job.width, stride = s.score_stride;
  const float scale = a.scale;
  const Block block{batch, head / job.group, head % job.group, 0, 0, 0};
  Query queries[kBackwardRows];
  bool is_uniform[kBackwardRows];
  Span span{a.length, 0, true};
  for (int r = 0; r < count; r++) {
    Query& query = queries[r] = find_query(job, block, (first_token + r) * job.group);
    is_uniform[r] = a.masked_rows_attend_uniformly && query.keys.first >= query.keys.end;
    if (is_uniform[r]) query.keys = {0, a.length, true};
    if (query.keys.first >= query.keys.end) query.keys = {a.length, 0, true};
    span = {least(span.first, query.keys.first), greatest(span.end, query.keys.end), true};
  }
  if (span.first >= span.end) span = {0, 0, true};
  widen_rows<Isa>({a.q, offset_of(a.q, batch, head, first_token), count}, 0, D, s.queries, width);
  widen_rows<Isa>({a.out, offset_of(a.out, batch, head, first_token), count}, 0, D, s.out_grads,
                  width);
  for (int64_t i = 0; i < count * width; i++)
    s.queries[i] = s.queries[i] * scale + s.queries[i] * 0;
  dot_with_keys<Isa>(job, s.queries, count, s.key_strips, span, s.weights, stride);
  dot_with_keys<Isa>(job, s.out_grads, count, s.value_strips, span, s.score_grads, stride);
  clear_broken(s.queries, count * width);

  for (int r = 0; r < count; r++) {
    float* weights = s.weights + r * stride;
    float* grads = s.score_grads + r * stride;
    const Span own = queries[r].keys;
    if (own.first < own.end) softmax_backward<Isa>(a, queries[r], is_uniform[r], weights, grads, s);
    for (int64_t i = span.first; i < least(own.first, span.end); i++) weights[i] = grads[i] = 0;
    for (int64_t i = greatest(own.end, span.first); i < span.end; i++) weights[i] = grads[i] = 0;
  }

  const Product to_queries{s.score_grads, stride, s.query_grads, width, span.first, span.end};
  multiply_all<Isa>(to_queries, {s.keys, width}, count, D);
  const auto add_to_keys = [&](const float* by_query, const float* rows, float* sums) {
    const Product product{
        by_query + span.first, 1, sums + span.first * width, width, 0, count, stride, true};
    multiply_all<Isa>(product, {rows, width}, span.end - span.first, D);
  };
  add_to_keys(s.score_grads, s.queries, s.key_grads);
  add_to_keys(s.weights, s.out_grads, s.value_grads);
  const Tensor& out = problem.q_grad;
  for (int r = 0; r < count; r++) {
    float* row = s.query_grads + r * width;
    for (int64_t d = 0; d < D; d++) row[d] *= scale;
    write(out, offset_of(out, batch, head, first_token + r), out.stride[3], D, row);
  }
}

template <class Isa>
void head_backward(const AttentionJob& job, const AttentionBackward& problem, int64_t batch,
                   int64_t head, const HeadScratch& s) {
  const Attention& a = *job.attention;
  const int64_t T = a.q.shape[2], D = a.q.shape[3];
  stage_head<Isa>(job, batch, head / job.group, s);
  for (int64_t token = 0; token < T; token += kBackwardRows) {
    const int count = least<int64_t>(kBackwardRows, T - token);
    queries_backward<Isa>(job, problem, batch, head, token, count, s);
  }
  const auto store = [&](const Tensor& out, const float* sums) {
    for (int64_t key = 0; key < a.length; key++) {
      write(out, offset_of(out, batch, head, key), out.stride[3], D, sums + key * job.width);
    }
  };
  store(problem.k_grad, s.key_grads);
  store(problem.v_grad, s.value_grads);
}

}  // namespace
}  // namespace nf4fuse
