// Plans attention: finds what the mask leaves, lays out scratch memory and deals out the blocks.
#include "attention.h"

#include <algorithm>
#include <vector>

#include "attention_job.h"
#include "buffer.h"
#include "parallel.h"

namespace nf4fuse {
namespace {

constexpr int64_t kParallelWork = 1 << 15;  // for less, waking the other threads takes longer
constexpr int64_t kBlocksAThread = 6;       // so that the threads end together
constexpr int64_t kFewestRows = 24;         // that repay a block's transposing of the keys

int threads_for(int64_t rows, int64_t work_a_row, const Machine& machine) {
  return work_a_row > kParallelWork / rows ? machine.threads : 1;
}

// Each row of the mask is read once here, so that the kernels can skip what it hides.
struct MaskSummary {
  std::vector<Span> spans;
  std::vector<int64_t> anchors;

  MaskSummary(const Attention& a, const Machine& machine) {
    if (!a.mask.data) return;
    const int64_t rows = a.mask.shape[1] * a.mask.shape[2], count = a.mask.shape[0] * rows;
    const int threads = threads_for(count, a.length, machine);
    const int64_t stride = round_up(a.length, 16);
    const Buffer<float> buffers(threads * stride);
    spans.resize(count);
    parallel_for(count, threads, [&](int64_t row, int thread) {
      spans[row] = machine.kernels->scan_mask(a, row, buffers.data() + thread * stride);
    });
    anchors.assign(a.mask.shape[0], a.length);
    for (int64_t row = 0; row < count; row++) {
      anchors[row / rows] = std::min(anchors[row / rows], spans[row].first);
    }
  }
};

// Every thread's BlockScratch, in one allocation.
class Scratches {
 public:
  Scratches(int64_t rows, int64_t width, int threads)
      : scores_(rows * width),
        tile_(scores_ + rows * kTileKeys),
        totals_(tile_ + rows * (width + kPartialExtra)),
        strip_(totals_ + rows * (width + kPartialExtra)),
        staged_(strip_ + 64 * std::max<int64_t>(width, kTileKeys)),
        size_(staged_ + 16 * std::max<int64_t>(width, kTileKeys)),
        buffer_(size_ * threads) {}

  BlockScratch operator[](int thread) const {
    float* base = buffer_.data() + thread * size_;
    return {base, base + scores_, base + tile_, base + totals_, base + strip_, base + staged_};
  }

 private:
  int64_t scores_, tile_, totals_, strip_, staged_, size_;
  Buffer<float> buffer_;
};

// Prefill: a thread takes some rows through all of their keys.
void split_rows(const AttentionJob& job, int64_t pieces, const Machine& machine) {
  const Attention& a = *job.attention;
  const int64_t G = a.k.shape[1], rows = a.q.shape[2] * job.group;
  const int64_t even = ceil_div(rows, std::max(pieces, ceil_div(rows, kBlockRows)));
  const int64_t step = std::min(rows, std::max(round_up(even, 6), kFewestRows));
  const int64_t blocks = ceil_div(rows, step);
  const Scratches scratches(step, job.width, machine.threads);
  parallel_for(a.q.shape[0] * G * blocks, machine.threads, [&](int64_t i, int thread) {
    // The last rows come first, since under a causal mask they have the most keys.
    const int64_t head = i / blocks, first = (blocks - 1 - i % blocks) * step;
    const Block block{head / G, head % G, first, std::min(step, rows - first), 0, job.tiles};
    machine.kernels->attend_block(job, block, scratches[thread]);
  });
}

// Decode: a kv head has few rows, so threads share its keys, and each key is still read once.
void split_keys(AttentionJob job, int64_t pieces, const Machine& machine) {
  const Attention& a = *job.attention;
  const int64_t G = a.k.shape[1], heads = a.q.shape[0] * G, rows = a.q.shape[2] * job.group;
  const int64_t row_partials = job.tiles * (job.width + kPartialExtra);
  const Buffer<float> partials(heads * rows * row_partials);
  job.partials = partials.data();
  const Scratches scratches(rows, job.width, machine.threads);
  parallel_for(heads * pieces, machine.threads, [&](int64_t i, int thread) {
    const int64_t head = i / pieces, piece = i % pieces;
    const int64_t first = job.tiles * piece / pieces, end = job.tiles * (piece + 1) / pieces;
    machine.kernels->attend_block(job, {head / G, head % G, 0, rows, first, end},
                                  scratches[thread]);
  });
  parallel_for(heads, threads_for(heads * rows, row_partials, machine), [&](int64_t i, int thread) {
    machine.kernels->merge_block(job, {i / G, i % G, 0, rows, 0, job.tiles}, scratches[thread]);
  });
}

}  // namespace

void attend(const Attention& a, const Machine& whole_machine) {
  const int64_t B = a.q.shape[0], H = a.q.shape[1], T = a.q.shape[2], D = a.q.shape[3];
  if (B * H * T * D == 0) return;
  Machine machine = whole_machine;
  machine.threads = threads_for(B * H * T * D, a.length, machine);
  const MaskSummary mask(a, machine);
  const int64_t G = a.k.shape[1];
  const AttentionJob job{&a,
                         H / G,
                         round_up(D, 16),
                         mask.spans.data(),
                         mask.anchors.data(),
                         nullptr,
                         ceil_div(a.length, kTileKeys)};

  // Into how many pieces to cut each kv head's work.
  const int64_t pieces =
      machine.threads > 1 ? ceil_div(kBlocksAThread * machine.threads, B * G) : 1;
  const bool few_rows = T * job.group <= (T == 1 ? kBlockRows : kFewestRows);
  if (few_rows && pieces > 1 && job.tiles > 2) {  // two tiles do not repay the merge
    split_keys(job, std::min(pieces, job.tiles), machine);
  } else {
    split_rows(job, pieces, machine);
  }
}

}  // namespace nf4fuse
