// Plans a projection's backward pass: lays out scratch memory and deals the work to threads.
#include "backward.h"

#include <algorithm>
#include <list>

#include "backward_job.h"
#include "buffer.h"
#include "parallel.h"

namespace nf4fuse {
namespace {

constexpr int64_t kSlabTokens = 512;          // bounds the scratch memory
constexpr int64_t kFewTokens = 128;           // that still repay the decoding of a patch's weights
constexpr int64_t kParallelValues = 1 << 13;  // for fewer, waking the other threads takes longer

// The size of the fewest equal parts, of about `most` at most, that cover `count`.
int64_t even_part(int64_t count, int64_t most) {
  return round_up(ceil_div(count, ceil_div(count, most)), 4);
}

int threads_for(int64_t values, const Machine& machine) {
  return values >= kParallelValues ? machine.threads : 1;
}

// A matrix as the [1, rows, columns] that kernels read a row of.
Tensor as_tokens(const Tensor& m) {
  return {m.data, m.dtype, {1, m.shape[0], m.shape[1]}, {0, m.stride[0], m.stride[1]}};
}

class Backward {
 public:
  Backward(const ProjectionBackward& backward, const Machine& machine)
      : backward_(backward),
        forward_(backward.forward),
        kernels_(*machine.kernels),
        tokens_(forward_.x.shape[0] * forward_.x.shape[1]),
        K_(forward_.x.shape[2]),
        slab_(even_part(tokens_, kSlabTokens)),
        threads_(threads_for(K_ * std::max(tokens_, forward_.segments[0].out.shape[3]), machine)) {
    job_.slab = slab_;
    Job& product = job_.product;
    product.projection = &forward_;
    product.method = machine.winograd ? Method::kWinograd : Method::kTiled;
    for (int s = 0; s < forward_.num_segments; s++) {
      product.K += round_up(forward_.segments[s].out.shape[3], kRowChunk);
      job_.first_row[s + 1] = product.K;
    }
    product.chunk = kRowChunk;
    product.chunks = product.K / kRowChunk;
    count_ranks(product);
    add_loras();
    if (backward.x_grad.data) add_product();
    const int64_t ranks = round_up(product.first_rank[forward_.num_segments], 16);
    scratch_size_ =
        std::max({2 * product.K, 4 * K_, (slab_ + kTermTokens) * kItemRows, kGroupTokens * ranks});
    scratch_ = floats(scratch_size_ * threads_);
  }

  void run() {
    for (job_.first_token = 0; job_.first_token < tokens_; job_.first_token += slab_) {
      job_.product.tokens = std::min(slab_, tokens_ - job_.first_token);
      run_slab(job_.product.tokens);
    }
    for (size_t i = 0; i < loras_.size(); i++) store_lora(loras_[i], backward_.loras[i]);
  }

 private:
  struct Task {
    Patch patch;
    const LoraJob* lora;  // null for a patch of the input's gradient
    bool is_down;
  };

  float* floats(int64_t count) { return floats_.emplace_back(count).data(); }
  float* scratch(int thread) const { return scratch_ + thread * scratch_size_; }

  // A float copy, with zeros at the end of each row.
  const float* widened(const Tensor& matrix, int64_t stride) {
    float* copy = floats(matrix.shape[0] * stride);
    for (int64_t row = 0; row < matrix.shape[0]; row++) {
      kernels_.read_token(as_tokens(matrix), row, copy + row * stride);
      std::fill(copy + row * stride + matrix.shape[1], copy + (row + 1) * stride, 0.0f);
    }
    return copy;
  }

  void add_loras() {
    int64_t ranks = 0;
    for (int s = 0; s < forward_.num_segments; s++) {
      const Segment& segment = forward_.segments[s];
      const int64_t rows = job_.first_row[s + 1] - job_.first_row[s];
      for (const Lora* lora = segment.loras; lora != segment.loras + segment.num_loras; lora++) {
        const int64_t rank = lora->down.shape[0], stride = round_up(rank, 16);
        const Tensor up = some_rows(lora->up, segment.first_row, segment.out.shape[3]);
        loras_.push_back({lora, s, rank, ranks, stride, widened(lora->down, K_),
                          widened(up, stride), floats(rank * K_), floats(rank * rows)});
        ranks += rank;
      }
    }
    if (loras_.empty()) return;
    job_.loras = loras_.data();
    job_.num_loras = loras_.size();
    job_.inputs = floats(slab_ * round_up(K_, kItemRows));
    job_.grads = floats(slab_ * job_.product.K);
    job_.product.lows = floats(slab_ * ranks);
    job_.low_grads = floats(slab_ * ranks);
  }

  void add_product() {
    Job& product = job_.product;
    const int64_t chunks = slab_ * round_up(product.chunks, kPanelChunks);
    product.pairs = integers_.emplace_back(chunks * kRowChunk / 2).data();
    product.crosses = integers_.emplace_back(chunks).data();
    product.steps = floats(chunks);
    product.gains = floats(slab_);
    job_.input_grads = floats(slab_ * round_up(K_, kItemRows));
    float* sizes = floats(product.K);
    job_.row_sizes = sizes;
    parallel_chunks(product.K, kRowChunk, threads_, [&](int64_t first, int64_t end) {
      int s = 0;
      while (first >= job_.first_row[s + 1]) s++;
      const Segment& segment = forward_.segments[s];
      for (int64_t n = first, row = first - job_.first_row[s]; n < end; n++, row++) {
        const bool exists = row < segment.out.shape[3];
        sizes[n] = exists ? kernels_.row_size(segment.weight, segment.first_row + row) : 0;
      }
    });
  }

  void run_slab(int64_t tokens) const {
    parallel_for(ceil_div(tokens, kGroupTokens), threads_, [&](int64_t group, int thread) {
      const int64_t first = group * kGroupTokens;
      const int64_t count = std::min<int64_t>(kGroupTokens, tokens - first);
      kernels_.prepare_gradients(job_, first, count, scratch(thread));
    });
    const std::vector<Task> tasks = tasks_of_slab(tokens);
    parallel_for(tasks.size(), threads_, [&](int64_t i, int thread) {
      const auto& [patch, lora, is_down] = tasks[i];
      if (!lora) return kernels_.input_gradients(job_, patch, scratch(thread));
      kernels_.lora_gradient(job_, *lora, is_down, patch, scratch(thread));
    });
    if (!job_.input_grads) return;
    parallel_for(tokens, threads_, [&](int64_t t, int thread) {
      kernels_.store_gradients(job_, t, backward_.x_grad, backward_.gate_grad, scratch(thread));
    });
  }

  // The large ones come first, so that the threads end together.
  std::vector<Task> tasks_of_slab(int64_t tokens) const {
    std::vector<Task> tasks;
    const auto add = [&](int64_t first, int64_t count, int64_t width, const LoraJob* lora,
                         bool is_down) {
      for (int64_t k = 0; k < width; k += kItemRows) {
        tasks.push_back(
            {{first, count, k, std::min<int64_t>(kItemRows, width - k)}, lora, is_down});
      }
    };
    const bool has_enough_strips = K_ / kItemRows >= 4 * threads_;
    const int64_t step = has_enough_strips ? tokens : even_part(tokens, kFewTokens);
    for (int64_t first = 0; first < tokens && job_.input_grads; first += step) {
      add(first, std::min(step, tokens - first), K_, nullptr, false);
    }
    for (const LoraJob& lora : loras_) {
      add(0, tokens, K_, &lora, true);
      add(0, tokens, job_.first_row[lora.segment + 1] - job_.first_row[lora.segment], &lora, false);
    }
    return tasks;
  }

  void store_lora(const LoraJob& lora, const LoraGradients& to) const {
    const int64_t stride = job_.first_row[lora.segment + 1] - job_.first_row[lora.segment];
    const Tensor& up = to.up;
    const Tensor up_by_rank{
        up.data, up.dtype, {up.shape[1], up.shape[0]}, {up.stride[1], up.stride[0]}};
    for (int64_t j = 0; j < lora.rank; j++) {
      kernels_.write_token(as_tokens(to.down), j, lora.down_grad + j * K_);
      kernels_.write_token(as_tokens(up_by_rank), j, lora.up_grad + j * stride);
    }
  }

  const ProjectionBackward& backward_;
  const Projection& forward_;
  const Kernels& kernels_;
  const int64_t tokens_, K_, slab_;
  const int threads_;
  BackwardJob job_{};
  std::vector<LoraJob> loras_;
  std::list<Buffer<float>> floats_;
  std::list<Buffer<int32_t>> integers_;
  float* scratch_;
  int64_t scratch_size_;
};

}  // namespace

void project_backward(const ProjectionBackward& backward, const Machine& machine) {
  Backward(backward, machine).run();
}

void norm_backward(const Projection& forward, const Tensor& grad, const Tensor& x_grad,
                   const Machine& machine) {
  const int64_t tokens = grad.shape[0] * grad.shape[1], size = round_up(grad.shape[2], 16);
  const int threads = threads_for(tokens * size, machine);
  const Buffer<float> scratch(4 * size * threads);
  parallel_for(tokens, threads, [&](int64_t token, int thread) {
    float* own = scratch.data() + 4 * size * thread;
    machine.kernels->read_token(grad, token, own);
    machine.kernels->prologue_backward(forward, token, own, x_grad, {}, own + size);
  });
}

void rotary_backward(const Projection& forward, const Tensor& grad, const Tensor& out,
                     const Machine& machine) {
  const int64_t tokens = grad.shape[0] * grad.shape[2], size = round_up(2 * grad.shape[3], 16);
  const int threads = threads_for(tokens * grad.shape[1] * grad.shape[3], machine);
  const Buffer<float> scratch(size * threads);
  parallel_for(tokens, threads, [&](int64_t token, int thread) {
    machine.kernels->unrotate(forward, token, grad, out, scratch.data() + size * thread);
  });
}

}  // namespace nf4fuse
