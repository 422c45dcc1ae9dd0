// Plans Gated DeltaNet. A thread takes one key head of one sequence, with all its value heads.
#include "delta_net.h"

#include <algorithm>
#include <utility>

#include "buffer.h"
#include "parallel.h"
#include "require.h"

namespace nf4fuse {
namespace {

constexpr int64_t kParallelWork = 1 << 15;  // for less, waking the other threads takes longer

// Every thread's DeltaScratch, in one allocation.
class Scratches {
 public:
  Scratches(const DeltaNet& op, int64_t tokens, bool is_backward, int threads)
      : stride_(round_up(std::max(op.key_dim, op.value_dim), 64)),
        taps_(op.filters.shape[2]),
        of_rows_((tokens + 1) * stride_),
        of_floats_(round_up(tokens + 1, 16)),
        is_backward_(is_backward),
        size_((stride_ + 64 + 2 * taps_ + 3) * stride_ + (is_backward ? 15 : 4) * of_rows_ +
              5 * of_floats_),
        buffer_(size_ * threads) {}

  DeltaScratch operator[](int thread) const {
    float* next = buffer_.data() + thread * size_;
    const auto take = [&](int64_t count) { return std::exchange(next, next + count); };
    DeltaScratch s{};
    s.stride = stride_;
    s.matrix = take(stride_ * stride_);
    s.strip = take(stride_ * 64);
    s.taps = take(taps_ * stride_);
    s.raw = take(taps_ * stride_ + of_rows_);
    s.rows = take(3 * stride_);
    for (float** rows : {&s.q, &s.k, &s.v}) *rows = take(of_rows_);
    for (float** floats : {&s.strengths, &s.decays, &s.decay_slopes}) *floats = take(of_floats_);
    if (!is_backward_) return s;
    for (float** floats : {&s.q_factors, &s.k_factors}) *floats = take(of_floats_);
    for (float** rows :
         {&s.q_slopes, &s.k_slopes, &s.v_slopes, &s.out_grads, &s.q_grads, &s.k_grads, &s.recalled,
          &s.updates, &s.update_grads, &s.recall_grads, &s.terms}) {
      *rows = take(of_rows_);
    }
    return s;
  }

 private:
  int64_t stride_, taps_, of_rows_, of_floats_;
  bool is_backward_;
  int64_t size_;
  Buffer<float> buffer_;
};

// Calls body(sequence, key head, scratch) for all that have a token.
template <class Body>
void for_each_head(const DeltaNet& op, const Vector<Recurrence>& sequences, bool is_backward,
                   const Machine& machine, const Body& body) {
  int64_t longest = 0;
  for (const Recurrence& each : sequences) longest = std::max(longest, each.replayed + each.count);
  const int64_t widest = std::max(op.key_dim, op.value_dim);
  check_size(16 * machine.threads, longest + widest + op.filters.shape[2], widest + 64);
  const int64_t tasks = sequences.size() * op.key_heads;
  const double work = 1.0 * op.out.shape[1] * op.out.shape[2] * op.key_dim;
  const int threads = work >= kParallelWork ? std::clamp<int64_t>(tasks, 1, machine.threads) : 1;
  const Scratches scratches(op, longest, is_backward, threads);
  parallel_for(tasks, threads, [&](int64_t i, int thread) {
    const Recurrence& sequence = sequences[i / op.key_heads];
    if (sequence.count) body(sequence, i % op.key_heads, scratches[thread]);
  });
}

}  // namespace

void check_values(const DeltaNet& op) {
  const int64_t T = op.out.shape[1], keys = op.key_heads * op.key_dim;
  const int64_t widths[] = {keys, keys, op.heads * op.value_dim, op.heads, op.heads};
  bool fits = has_shape(op.out, {1, T, widths[kValues]});
  for (int i = 0; i < kDeltaInputs; i++) fits = fits && has_shape(op.inputs[i], {1, T, widths[i]});
  require(fits, "the layers", "have shapes that do not fit together");
}

void recur(const DeltaNet& op, const Vector<Recurrence>& sequences, const Machine& machine) {
  for_each_head(op, sequences, false, machine,
                [&](const Recurrence& sequence, int64_t key_head, const DeltaScratch& scratch) {
                  machine.kernels->recur_head(op, sequence, key_head, scratch);
                });
}

void recur_backward(const DeltaNet& op, const Vector<Recurrence>& sequences, const Tensor* grads,
                    const Machine& machine) {
  for_each_head(op, sequences, true, machine,
                [&](const Recurrence& sequence, int64_t key_head, const DeltaScratch& scratch) {
                  machine.kernels->recur_head_backward(op, sequence, key_head, grads, scratch);
                });
}

}  // namespace nf4fuse
