// Plans a projection: picks the kernel, lays out scratch memory and deals the work to threads.
#include "projection.h"

#include <algorithm>
#include <optional>

#include "buffer.h"
#include "job.h"
#include "parallel.h"

namespace nf4fuse {
namespace {

constexpr int64_t kItemTokens = 256;          // keeps an item's partial sums in L2
constexpr int64_t kWinogradTokens = 12;       // fewer do not repay the weights' correction
constexpr int64_t kParallelInputs = 1 << 12;  // for fewer, waking the other threads takes longer
constexpr int64_t kItemsAThread = 8;          // in decode, so that the threads end together
constexpr int64_t kFewestRanks = 4;           // of LoRAs, for one thread

Job plan(const Projection& projection, const Machine& machine) {
  Job job{};
  job.projection = &projection;
  job.tokens = projection.x.shape[0] * projection.x.shape[1];
  job.K = projection.x.shape[2];
  job.chunk = chunk_of(projection.segments[0].weight);
  job.chunks = job.K / job.chunk;
  job.padded_chunks = round_up(job.chunks, kClasses);
  if (projection.segments[0].weight.dense.data) {
    job.method = Method::kDense;
  } else if (job.K % job.chunk != 0) {
    job.method = Method::kRagged;
  } else if (job.tokens <= (machine.winograd ? kRowTokens : machine.kernels->row_tokens)) {
    job.method = Method::kRow;
  } else {
    const bool winograd = machine.winograd && job.tokens >= kWinogradTokens;
    job.method = winograd ? Method::kWinograd : Method::kTiled;
  }
  job.in_floats = job.method == Method::kRagged || job.method == Method::kDense;
  count_ranks(job);
  return job;
}

// The items of the first token, numbered in the order of their rows in memory.
class Items {
 public:
  Items(const Job& job, int threads) : projection_(*job.projection) {
    for (int s = 0; s < projection_.num_segments; s++) {
      rows += projection_.segments[s].out.shape[1] * projection_.segments[s].out.shape[3];
    }
    int64_t usual = kItemRows;
    const int64_t fewest = job.tokens < kSharingTokens ? kClasses : 2 * kClasses;  // whole strips
    while (job.method == Method::kRow && threads > 1 && usual > fewest &&
           rows < usual * kItemsAThread * threads) {
      usual /= 2;
    }
    for (int s = 0; s < projection_.num_segments; s++) {
      const Segment& segment = projection_.segments[s];
      const int64_t D = segment.out.shape[3];
      const int64_t step = segment.rotates || segment.norm.weight.data ? D : std::min(usual, D);
      cuts_[s] = {count, step, ceil_div(D, step)};
      count += segment.out.shape[1] * cuts_[s].a_head;
      most_rows = std::max(most_rows, step);
    }
  }

  Item operator[](int64_t number) const {
    int s = projection_.num_segments - 1;
    while (number < cuts_[s].first) s--;
    const Segment& segment = projection_.segments[s];
    const Cut& cut = cuts_[s];
    const int64_t D = segment.out.shape[3];
    const int64_t head = (number - cut.first) / cut.a_head;
    const int64_t dim = (number - cut.first) % cut.a_head * cut.rows;
    const int64_t row =
        segment.first_row + head / segment.run * segment.run_stride + head % segment.run * D;
    return {&segment, head, dim, row + dim, std::min(cut.rows, D - dim), 0, 1};
  }

  int64_t count = 0, rows = 0;
  int64_t most_rows = 0;  // of one

 private:
  struct Cut {
    int64_t first;  // the number of the segment's first item
    int64_t rows, a_head;
  };
  const Projection& projection_;
  Cut cuts_[kMaxSegments];
};

// Every thread's Scratch, in one allocation.
class Scratches {
 public:
  Scratches(const Job& job, int64_t item_tokens, int64_t item_rows, int threads)
      : tile_stride_(round_up(item_rows, kItemRows)),
        partials_(item_tokens * tile_stride_),
        scales_(partials_ + item_tokens * kItemRows),
        columns_(scales_ + kClasses * job.chunks),
        ups_(columns_ + kItemRows * job.chunks),
        terms_(ups_ + job.first_rank[job.projection->num_segments] * tile_stride_),
        row_(terms_ + kTermTokens * tile_stride_),
        size_(row_ + std::max(2 * round_up(job.K, 16), 4 * tile_stride_)),
        buffer_(size_ * threads) {}

  Scratch operator[](int thread) const {
    float* base = buffer_.data() + thread * size_;
    return {base,        tile_stride_,  base + partials_, base + scales_, base + columns_,
            base + ups_, base + terms_, base + row_};
  }

 private:
  int64_t tile_stride_, partials_, scales_, columns_, ups_, terms_, row_, size_;
  Buffer<float> buffer_;
};

void launch(const Projection& projection, const Machine& machine) {
  Job job = plan(projection, machine);
  const Items items(job, machine.threads);
  if (job.tokens == 0 || items.count == 0) return;

  const int64_t input_chunks = job.in_floats ? 0 : job.tokens * job.padded_chunks;
  const Buffer<int32_t> pairs(input_chunks * job.chunk / 2), crosses(input_chunks);
  const Buffer<float> steps(input_chunks), gains(job.tokens);
  const Buffer<float> floats(job.in_floats ? job.tokens * job.K : 0);
  const Buffer<float> lows(job.tokens * job.first_rank[projection.num_segments]);
  job.lows = lows.data();
  job.pairs = pairs.data();
  job.crosses = crosses.data();
  job.steps = steps.data();
  job.gains = gains.data();
  job.floats = floats.data();

  const int64_t item_tokens =
      std::min(job.tokens, round_up(ceil_div(job.tokens, ceil_div(job.tokens, kItemTokens)), 4));
  const int64_t inputs = job.tokens * job.K;
  const int threads = inputs >= kParallelProducts / items.rows ? machine.threads : 1;
  const Scratches scratches(job, item_tokens, items.most_rows, threads);

  // In decode, reading the LoRAs takes longer than converting a token, so threads share them.
  const int64_t ranks = job.first_rank[projection.num_segments];
  const int64_t parts = std::max<int64_t>(1, std::min(threads / job.tokens, ranks / kFewestRanks));
  const auto prepare = [&](int64_t i, int thread) {
    const int64_t part = i % parts;
    const Ranks own{ranks * part / parts, ranks * (part + 1) / parts};
    machine.kernels->convert(job, i / parts, own, scratches[thread].row);
  };
  const auto multiply = [&](int64_t i, int thread) {
    Item item = items[i % items.count];
    item.first_token = i / items.count * item_tokens;
    item.tokens = std::min(item_tokens, job.tokens - item.first_token);
    machine.kernels->compute(job, item, scratches[thread]);
  };
  with_team(threads, [&] {
    parallel_for(job.tokens * parts, ranks || inputs >= kParallelInputs ? threads : 1, prepare);
    parallel_for(items.count * ceil_div(job.tokens, item_tokens), threads, multiply);
  });
}

bool normalises_all_heads(const Segment& segment) {
  return segment.norm.weight.data && segment.norm.weight.shape[0] != segment.out.shape[3];
}

// Such a norm needs rows that several threads compute, so it follows in a pass of its own.
void project_and_normalise(const Projection& projection, const Machine& machine) {
  const int64_t B = projection.x.shape[0], T = projection.x.shape[1];
  Projection bare = projection;
  std::optional<Temporary> products[kMaxSegments];
  int64_t widest = 0;
  for (int s = 0; s < bare.num_segments; s++) {
    Segment& segment = bare.segments[s];
    if (!normalises_all_heads(segment)) continue;
    const int64_t width = segment.norm.weight.shape[0];
    products[s].emplace(segment.out.dtype, B, T, width);
    segment.out = by_head(products[s]->tensor, segment.out.shape[1]);
    segment.norm = {};
    segment.rotates = false;
    segment.slots = nullptr;
    widest = std::max(widest, width);
  }
  project(bare, machine);
  const int threads = B * T * widest >= kParallelInputs ? machine.threads : 1;
  const Buffer<float> scratch(3 * widest * threads);
  parallel_for(B * T, threads, [&](int64_t token, int thread) {
    for (int s = 0; s < projection.num_segments; s++) {
      if (!products[s]) continue;
      machine.kernels->finish_heads(projection, projection.segments[s], products[s]->tensor, token,
                                    scratch.data() + 3 * widest * thread);
    }
  });
}

}  // namespace

void count_ranks(Job& job) {
  for (int s = 0; s < job.projection->num_segments; s++) {
    const Segment& segment = job.projection->segments[s];
    job.first_rank[s + 1] = job.first_rank[s];
    for (int i = 0; i < segment.num_loras; i++)
      job.first_rank[s + 1] += segment.loras[i].up.shape[1];
  }
}

void project(const Projection& projection, const Machine& machine) {
  const Segment* begin = projection.segments;
  const Segment* end = begin + projection.num_segments;
  if (std::any_of(begin, end, normalises_all_heads)) {
    return project_and_normalise(projection, machine);
  }
  const auto like_first = [&](const Segment& segment) {
    return chunk_of(segment.weight) == chunk_of(begin->weight) &&
           !segment.weight.dense.data == !begin->weight.dense.data;
  };
  if (std::all_of(begin, end, like_first)) return launch(projection, machine);

  // Blocks of 32 beside larger ones, or beside floats, cannot share a converted input.
  Projection single = projection;
  single.num_segments = 1;
  for (const Segment* segment = begin; segment != end; segment++) {
    single.segments[0] = *segment;
    launch(single, machine);
  }
}

void dequantize(const Weight& weight, const Tensor& out, const Machine& machine) {
  const int threads = weight.rows * weight.columns >= kParallelProducts ? machine.threads : 1;
  parallel_for(weight.rows, threads,
               [&](int64_t row, int) { machine.kernels->dequantize_row(weight, row, out); });
}

}  // namespace nf4fuse
