// Plans attention: finds what the mask leaves, lays out scratch memory and deals out the blocks.
#include "attention.h"

#include <algorithm>
#include <utility>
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
  Vector<Span> spans;
  Vector<int64_t> anchors;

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

double work_of(const Attention& a) {
  return 1.0 * a.q.shape[0] * a.q.shape[1] * a.q.shape[2] * a.q.shape[3] * (a.length + 1);
}

// The blocks of all problems, so that one parallel loop takes them.
class Plan {
 public:
  // `pieces` is into how many to cut the problem's work.
  void add(const Attention& a, int64_t pieces, const Machine& machine) {
    const int64_t T = a.q.shape[2], G = a.k.shape[1], heads = a.q.shape[0] * G;
    const MaskSummary& mask = masks_.emplace_back(a, machine);
    width_ = round_up(a.q.shape[3], 16);
    AttentionJob& job = jobs_.emplace_back(AttentionJob{&a, a.q.shape[1] / G, width_,
                                                        mask.spans.data(), mask.anchors.data(),
                                                        nullptr, ceil_div(a.length, kTileKeys)});
    pieces = ceil_div(pieces, heads);
    const bool few_rows = T * job.group <= (T == 1 ? kBlockRows : kFewestRows);
    const int64_t seen = a.causal && a.window ? T + a.window : a.length;
    const int64_t tiles = std::min(job.tiles, ceil_div(seen, kTileKeys) + 1);
    if (few_rows && pieces > 1 && tiles > 2) {  // two tiles do not repay the merge
      split_keys(job, heads, tiles, std::min(pieces, tiles));
    } else {
      split_rows(job, heads, pieces);
    }
  }

  void run(const Machine& machine) const {
    const Scratches scratches(most_rows_, width_, machine.threads);
    parallel_for(blocks_.size(), machine.threads, [&](int64_t i, int thread) {
      machine.kernels->attend_block(*blocks_[i].job, blocks_[i].block, scratches[thread]);
    });
    parallel_for(merges_.size(), threads_for(1, merged_, machine), [&](int64_t i, int thread) {
      machine.kernels->merge_block(*merges_[i].job, merges_[i].block, scratches[thread]);
    });
  }

 private:
  // Prefill: a thread takes some rows through all of their keys.
  void split_rows(const AttentionJob& job, int64_t heads, int64_t pieces) {
    const int64_t G = job.attention->k.shape[1], rows = job.attention->q.shape[2] * job.group;
    const int64_t even = ceil_div(rows, std::max(pieces, ceil_div(rows, kBlockRows)));
    const int64_t step = std::min(rows, std::max(round_up(even, 6), kFewestRows));
    most_rows_ = std::max(most_rows_, step);
    for (int64_t head = 0; head < heads; head++) {
      // The last rows come first, since under a causal mask they have the most keys.
      for (int64_t first = (rows - 1) / step * step; first >= 0; first -= step) {
        const int64_t count = std::min(step, rows - first);
        blocks_.push_back({&job, {head / G, head % G, first, count, 0, job.tiles}});
      }
    }
  }

  // Decode: a kv head has few rows, so threads share its last `tiles`, which hold all that it sees.
  void split_keys(AttentionJob& job, int64_t heads, int64_t tiles, int64_t pieces) {
    const int64_t G = job.attention->k.shape[1], rows = job.attention->q.shape[2] * job.group;
    const int64_t size = heads * rows * job.tiles * (job.width + kPartialExtra);
    job.partials = partials_.emplace_back(size).data();
    merged_ += size;
    most_rows_ = std::max(most_rows_, rows);
    // A mask moves the tiles, so the first piece starts at 0 all the same.
    const auto edge = [&](int64_t i) { return i ? job.tiles - tiles + tiles * i / pieces : 0; };
    for (int64_t head = 0; head < heads; head++) {
      for (int64_t i = 0; i < pieces; i++) {
        blocks_.push_back({&job, {head / G, head % G, 0, rows, edge(i), edge(i + 1)}});
      }
      merges_.push_back({&job, {head / G, head % G, 0, rows, 0, job.tiles}});
    }
  }

  struct Task {
    const AttentionJob* job;
    Block block;
  };
  List<MaskSummary> masks_;
  List<AttentionJob> jobs_;
  List<Buffer<float>> partials_;
  Vector<Task> blocks_, merges_;
  int64_t most_rows_ = 0, width_ = 0, merged_ = 0;
};

// Every thread's HeadScratch, in one allocation. It starts as zeros, since whole vectors are read.
class HeadScratches {
 public:
  HeadScratches(int64_t length, int64_t width, int threads)
      : keys_(round_up(length, 64)),
        width_(width),
        stride_(keys_ + 16),  // no power of two, at which rows would share their cache sets
        size_(5 * keys_ * width + kBackwardRows * (3 * width + 2 * stride_) + 2 * keys_ +
              16 * width),
        buffer_(size_ * threads) {
    std::fill_n(buffer_.data(), size_ * threads, 0.0f);
  }

  HeadScratch operator[](int thread) const {
    float* next = buffer_.data() + thread * size_;
    const auto take = [&](int64_t count) { return std::exchange(next, next + count); };
    const int64_t of_keys = keys_ * width_, of_rows = kBackwardRows * width_;
    const int64_t of_scores = kBackwardRows * stride_;
    return {take(of_keys), take(of_keys), take(of_keys), take(of_keys),   take(of_keys),
            take(of_rows), take(of_rows), take(of_rows), take(of_scores), take(of_scores),
            take(keys_),   next,          stride_};
  }

 private:
  int64_t keys_, width_, stride_, size_;
  Buffer<float> buffer_;
};

}  // namespace

// A thread takes one query head of one sequence, so no two add to the same gradient.
void attend_backward(const std::vector<AttentionBackward>& problems, const Machine& machine) {
  struct Task {
    const AttentionJob* job;
    const AttentionBackward* problem;
    int64_t batch, head;
  };
  List<MaskSummary> masks;
  List<AttentionJob> jobs;
  Vector<Task> tasks;
  int64_t longest = 0, width = 0;
  double work = 0;
  for (const AttentionBackward& problem : problems) {
    const Attention& a = problem.forward;
    const int64_t heads = a.q.shape[1];
    const MaskSummary& mask = masks.emplace_back(a, machine);
    width = round_up(a.q.shape[3], 16);
    longest = std::max(longest, a.length);
    work += work_of(a);
    jobs.push_back(
        {&a, heads / a.k.shape[1], width, mask.spans.data(), mask.anchors.data(), nullptr, 0});
    for (int64_t i = 0; i < a.q.shape[0] * heads; i++) {
      tasks.push_back({&jobs.back(), &problem, i / heads, i % heads});
    }
  }
  const int threads = work > kParallelWork ? std::min<int64_t>(machine.threads, tasks.size()) : 1;
  const HeadScratches scratches(longest, width, threads);
  parallel_for(tasks.size(), threads, [&](int64_t i, int thread) {
    const auto& [job, problem, batch, head] = tasks[i];
    machine.kernels->head_backward(*job, *problem, batch, head, scratches[thread]);
  });
}

void attend(const Vector<Attention>& problems, const Machine& whole_machine) {
  double work = 0;
  for (const Attention& a : problems) work += work_of(a);
  Machine machine = whole_machine;
  if (work <= kParallelWork) machine.threads = 1;
  const int64_t pieces = machine.threads > 1 ? kBlocksAThread * machine.threads : 1;
  Plan plan;
  for (const Attention& a : problems) {
    if (work_of(a) == 0) continue;
    plan.add(a, std::max<int64_t>(1, pieces * (work_of(a) / work)), machine);
  }
  plan.run(machine);
}

}  // namespace nf4fuse
