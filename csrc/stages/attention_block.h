// Takes a block of one kv head's queries through its keys, a tile at a time.
//
// The query heads of a group are rows of one product, so a key is read once for all of them.
#pragma once

#include "stages/attention_operands.h"
#include "stages/softmax.h"

namespace nf4fuse {
namespace {

Query find_query(const AttentionJob& job, const Block& block, int64_t r) {
  const Attention& a = *job.attention;
  const int64_t row = block.first_row + r, token = row / job.group;
  const int64_t head = block.kv_head * job.group + row % job.group;
  Span keys{0, a.length, true};
  if (a.mask.data) {
    const int64_t* n = a.mask.shape;  // each is 1 where the mask is broadcast
    keys = job.spans[(block.batch % n[0] * n[1] + head % n[1]) * n[2] + token % n[2]];
  }
  const int64_t position = a.length - a.q.shape[2] + token;
  if (a.causal) keys.end = least(keys.end, position + 1);
  if (a.window) keys.first = greatest(keys.first, position + 1 - a.window);
  return {block.batch, head, token, keys};
}

NF4FUSE_INLINE int64_t tile_start(const AttentionJob& job, const Block& block, int64_t tile) {
  const Tensor& mask = job.attention->mask;
  return (mask.data ? job.anchors[block.batch % mask.shape[0]] : 0) + tile * kTileKeys;
}

// Some keys, counted from the start of a tile.
struct Range {
  int first = kTileKeys, end = 0;

  static Range of(const Span& keys, int64_t base) {
    const int64_t first = greatest<int64_t>(keys.first - base, 0);
    const int64_t end = least<int64_t>(keys.end - base, kTileKeys);
    return first < end ? Range{static_cast<int>(first), static_cast<int>(end)} : Range{};
  }
  bool empty() const { return first >= end; }
  void include(Range other) { *this = {least(first, other.first), greatest(end, other.end)}; }
};

// Which of one tile's keys are needed: by each row, by each register tile, and by the block.
struct Tile {
  int64_t base;    // its first key
  int rows, step;  // a register tile takes `step` rows
  Range of_row[kBlockRows], of_step[kBlockRows / 2], of_block;

  Tile(int rows, int most) : rows(rows) {
    const int steps = (rows + most - 1) / most;
    step = (rows + steps - 1) / steps;
  }

  void move_to(int64_t start, const Query* queries) {
    base = start;
    of_block = {};
    for (int first = 0, s = 0; first < rows; first += step, s++) {
      of_step[s] = {};
      for (int r = first; r < least(rows, first + step); r++) {
        of_row[r] = Range::of(queries[r].keys, base);
        of_step[s].include(of_row[r]);
      }
      of_block.include(of_step[s]);
    }
  }
};

// Where a key lies in x, which is k or v. The rest of its tile follows it.
int64_t key_offset(const Attention& a, const Tensor& x, const Block& block, int64_t key) {
  if (!a.pages) return offset_of(x, block.batch, block.kv_head, key);
  return offset_of(x, a.pages[key / kPageTokens], block.kv_head, key % kPageTokens);
}

// The address of a key or a value, if those after it follow with no gap, as in a cache.
// Decode is bound by memory: scoring asks for the values, and weighing those for the next keys.
const char* run_of_rows(const Attention& a, const Tensor& x, const Block& block, int64_t key) {
  if (x.stride[2] != x.shape[3] || (a.pages && key >= a.length)) return nullptr;
  return static_cast<const char*>(x.data) + key_offset(a, x, block, key) * size_of(x.dtype);
}

template <class Isa>
void score_tile(const AttentionJob& job, const Block& block, const Tile& tile,
                const BlockScratch& scratch) {
  constexpr int kStrip = kTileVectors * Isa::kLanes;
  const Attention& a = *job.attention;
  const Tensor& k = a.k;
  for (int key = tile.of_block.first / kStrip * kStrip; key < tile.of_block.end; key += kStrip) {
    const int64_t offset = key_offset(a, k, block, tile.base + key);
    transpose_keys<Isa>({k, offset, least(kStrip, tile.of_block.end - key)}, job.width,
                        scratch.strip, scratch.staged, run_of_rows(a, a.v, block, tile.base + key));
    for (int r = 0, s = 0; r < tile.rows; r += tile.step, s++) {
      const Range range = tile.of_step[s];
      if (range.end <= key || range.first >= key + kStrip) continue;
      const Product product{scratch.queries + r * job.width,
                            job.width,
                            scratch.scores + r * kTileKeys + key,
                            kTileKeys,
                            0,
                            k.shape[3]};
      multiply<Isa>(product, Strip<Float32>{scratch.strip, kStrip}, least(tile.step, tile.rows - r),
                    least(kStrip, range.end - key), {});
    }
  }
}

template <class Isa>
void weigh_values(const AttentionJob& job, const Block& block, const Tile& tile, float* partials,
                  const BlockScratch& scratch) {
  constexpr int kStrip = kTileVectors * Isa::kLanes;
  const Attention& a = *job.attention;
  const Tensor& v = a.v;
  const int64_t D = v.shape[3], stride = job.width + kPartialExtra;
  const int64_t offset = key_offset(a, v, block, tile.base);
  // In decode, a copy would cost more than the few products that read it.
  const bool in_place = tile.rows <= 3 * Isa::kFloatRows && v.stride[3] == 1 && D % 16 == 0;

  for (int64_t d = 0; d < D; d += kStrip) {
    const int columns = least<int64_t>(kStrip, D - d);
    const auto multiply_rows = [&](const auto& strip, Ahead ahead) {
      for (int r = 0, s = 0; r < tile.rows; r += tile.step, s++) {
        const Range range = tile.of_step[s];
        if (range.empty()) continue;
        const Product product{scratch.scores + r * kTileKeys,
                              kTileKeys,
                              partials + r * stride + d,
                              stride,
                              range.first,
                              range.end};
        multiply<Isa>(product, strip, least(tile.step, tile.rows - r), columns, ahead);
        ahead.next = nullptr;
      }
    };
    with_format(v.dtype, [&](auto format) {
      using Format = decltype(format);
      const auto* values = static_cast<const typename Format::Stored*>(v.data) + offset + d;
      const char* next = run_of_rows(a, a.k, block, tile.base + kTileKeys);
      const int64_t size = sizeof(*values);
      const Ahead ahead{next ? next + d * kTileKeys * size : nullptr, columns * size};
      if (in_place) return multiply_rows(Strip<Format>{values, v.stride[2]}, ahead);
      const auto [first, end] = tile.of_block;
      const Rows rows{v, offset + first * v.stride[2], end - first};
      widen_rows<Isa>(rows, d, columns, scratch.strip + first * kStrip, kStrip);
      multiply_rows(Strip<Float32>{scratch.strip, kStrip}, ahead);
    });
  }
}

// A hidden value has a weight of 0, but 0 times NaN is NaN. This sums a row again without those.
void weigh_visible_values(const Tensor& v, int64_t offset, const float* weights, Range range,
                          float* __restrict sums, float* __restrict values) {
  const int64_t D = v.shape[3];
  for (int64_t d = 0; d < D; d++) sums[d] = 0;
  for (int key = range.first; key < range.end; key++) {
    if (weights[key] == 0) continue;
    read(v, offset + key * v.stride[2], v.stride[3], D, values);
    for (int64_t d = 0; d < D; d++) sums[d] = __builtin_fmaf(weights[key], values[d], sums[d]);
  }
}

// Writes a partial for each row that has a key in the tile.
template <class Isa>
void attend_tile(const AttentionJob& job, const Block& block, const Query* queries,
                 const Tile& tile, float* partials, const BlockScratch& scratch) {
  const Attention& a = *job.attention;
  const int64_t stride = job.width + kPartialExtra;
  score_tile<Isa>(job, block, tile, scratch);
  for (int r = 0; r < tile.rows; r++) {
    float* scores = scratch.scores + r * kTileKeys;
    const Range own = tile.of_row[r], shared = tile.of_step[r / tile.step];
    if (!own.empty()) {
      adjust_scores<Isa>(a, queries[r], tile.base, own.first, own.end, scores, scratch.staged);
      to_weights<Isa>(scores, own.first, own.end, partials + r * stride + job.width);
    }
    for (int key = shared.first; key < least(own.first, shared.end); key++) scores[key] = 0;
    for (int key = greatest(own.end, shared.first); key < shared.end; key++) scores[key] = 0;
  }
  weigh_values<Isa>(job, block, tile, partials, scratch);
  for (int r = 0; r < tile.rows; r++) {
    float* sums = partials + r * stride;
    if (tile.of_row[r].empty() || largest_magnitude(sums, a.v.shape[3]) < kInfinity) continue;
    weigh_visible_values(a.v, key_offset(a, a.v, block, tile.base), scratch.scores + r * kTileKeys,
                         tile.of_row[r], sums, scratch.staged);
  }
}

// Stores the queries' results from scratch.totals.
template <class Isa>
void store_block(const AttentionJob& job, const Block& block, const Query* queries,
                 const BlockScratch& scratch) {
  const Attention& a = *job.attention;
  const int64_t D = a.v.shape[3], width = job.width;
  float* every_value = nullptr;  // a partial that weighs all alike
  for (int r = 0; r < block.rows; r++) {
    float* total = scratch.totals + r * (width + kPartialExtra);
    if (a.sinks.data) {
      const float keep = add_sink<Isa>(a.sinks, queries[r].head, total + width);
      for (int64_t d = 0; d < D; d++) total[d] *= keep;
    }
    if (a.masked_rows_attend_uniformly && total[width + 1] == 0) {
      if (!every_value) {
        clear_partial(every_value = scratch.tile, width);
        for (int64_t key = 0; key < a.length; key++) {
          read(a.v, key_offset(a, a.v, block, key), a.v.stride[3], D, scratch.staged);
          for (int64_t d = 0; d < D; d++) every_value[d] += scratch.staged[d];
        }
        every_value[width + 1] = a.length;
      }
      __builtin_memcpy(total, every_value, (width + kPartialExtra) * sizeof(float));
    }
    store_result(a.out, queries[r], total, width);
  }
}

NF4FUSE_INLINE float* shared_partials(const AttentionJob& job, const Block& block, int64_t tile) {
  const int64_t head = block.batch * job.attention->k.shape[1] + block.kv_head;
  return job.partials + (head * job.tiles + tile) * block.rows * (job.width + kPartialExtra);
}

// Stores the block's results or, where threads share its keys, leaves partials for merge_block.
template <class Isa>
void attend_block(const AttentionJob& job, const Block& block, const BlockScratch& scratch) {
  const Attention& a = *job.attention;
  const int64_t D = a.q.shape[3], width = job.width, stride = width + kPartialExtra;
  const float scale = a.scale;
  Query queries[kBlockRows];
  int64_t first_key = a.length, end_key = 0;
  for (int r = 0; r < block.rows; r++) {
    const Query& query = queries[r] = find_query(job, block, r);
    first_key = least(first_key, query.keys.first);
    end_key = greatest(end_key, query.keys.end);
    float* row = scratch.queries + r * width;
    read(a.q, offset_of(a.q, query.batch, query.head, query.token), a.q.stride[3], D, row);
    // An infinity becomes NaN, or scores of minus infinity would pass for hidden keys.
    for (int64_t d = 0; d < D; d++) row[d] = row[d] * scale + row[d] * 0;
    clear_partial(scratch.totals + r * stride, width);
  }

  Tile tile(block.rows, Isa::kFloatRows);
  const int64_t skipped = (first_key - tile_start(job, block, 0)) / kTileKeys;
  for (int64_t index = greatest(block.first_tile, skipped);
       index < block.end_tile && tile_start(job, block, index) < end_key; index++) {
    tile.move_to(tile_start(job, block, index), queries);
    if (tile.of_block.empty()) continue;
    float* partials = job.partials ? shared_partials(job, block, index) : scratch.tile;
    attend_tile<Isa>(job, block, queries, tile, partials, scratch);
    for (int r = 0; r < block.rows && !job.partials; r++) {
      if (tile.of_row[r].empty()) continue;
      merge_partial<Isa>(partials + r * stride, scratch.totals + r * stride, D, width);
    }
  }
  if (!job.partials) store_block<Isa>(job, block, queries, scratch);
}

template <class Isa>
void merge_block(const AttentionJob& job, const Block& block, const BlockScratch& scratch) {
  const int64_t D = job.attention->v.shape[3], stride = job.width + kPartialExtra;
  Query queries[kBlockRows];
  for (int r = 0; r < block.rows; r++) {
    queries[r] = find_query(job, block, r);
    float* total = scratch.totals + r * stride;
    clear_partial(total, job.width);
    for (int64_t index = 0; index < job.tiles; index++) {
      if (Range::of(queries[r].keys, tile_start(job, block, index)).empty()) continue;
      merge_partial<Isa>(shared_partials(job, block, index) + r * stride, total, D, job.width);
    }
  }
  store_block<Isa>(job, block, queries, scratch);
}

}  // namespace
}  // namespace nf4fuse
