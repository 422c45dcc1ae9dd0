// Runs random ragged problems on every instruction set that this CPU has, with no Python, so that
// an emulator can run it. It fails unless all give the bits of the scalar kernels, and prints a
// digest of those, which must be the same on every machine. Each buffer has its exact size.
#include <cstdio>
#include <cstring>
#include <functional>
#include <list>
#include <random>
#include <thread>
#include <vector>

#include "backward.h"
#include "dispatch.h"
#include "parallel.h"
#include "program.h"
#include "quantizer.h"
#include "sampler.h"
#include "screen.h"

using namespace nf4fuse;

namespace {

using Bytes = std::vector<uint8_t>;

// Compilers evaluate a call's arguments in different orders, so no call has two draws in it.
class Problem {
 public:
  explicit Problem(int seed) : random_(seed), dtype_(static_cast<DType>(below(3))) {}

  int64_t below(int64_t end) { return random_() % end; }
  int64_t among(std::initializer_list<int64_t> all) { return all.begin()[below(all.size())]; }

  Tensor floats(const std::vector<int64_t>& shape) { return tensor(shape, dtype_); }
  Tensor maybe(const std::vector<int64_t>& shape) { return below(2) ? floats(shape) : Tensor{}; }

  Tensor output(const std::vector<int64_t>& shape) {
    const Tensor t = floats(shape);
    outputs_.push_back(&memory_.back());
    return t;
  }

  Tensor tensor(const std::vector<int64_t>& shape, DType dtype) {
    Tensor t{nullptr, dtype, {}, {}};
    int64_t count = 1;
    for (int d = shape.size() - 1; d >= 0; count *= shape[d--]) {
      t.shape[d] = shape[d];
      t.stride[d] = count;
    }
    const int size = size_of(dtype);
    uint8_t* data = bytes(count * size);
    for (uint8_t* top = data + size - 1; top < data + count * size; top += size) {
      // Sign and exponent, for values of up to 2.
      const int small = dtype == DType::kFloat16 ? 0x30 | (*top & 15) : 0x3e | (*top & 1);
      *top = dtype == DType::kBool ? *top > 60 : (*top & 0x80) | small;
    }
    t.data = data;
    return t;
  }

  const float* array(int64_t count) {
    return static_cast<float*>(tensor({count}, DType::kFloat32).data);
  }

  Value indices(const std::vector<int32_t>& values, const std::vector<int64_t>& shape) {
    const Tensor t = tensor(shape, DType::kInt32);
    std::memcpy(t.data, values.data(), 4 * values.size());
    return {t, static_cast<int>(shape.size())};
  }

  Norm norm(int64_t D) {
    return {maybe({D}), maybe({D}), 1e-5f, 1.0f * below(2), below(2) == 1, below(2) == 1};
  }

  const Lora* lora(int64_t N, int64_t K) {
    const int64_t rank = among({1, 8, 19});
    const uint32_t threshold = among({0, 0, 1 << 22});
    const uint32_t seed = random_();
    return &loras_.emplace_back(Lora{floats({rank, K}), floats({N, rank}), 0.1f, threshold, seed});
  }

  Weight weight(int64_t rows, int64_t columns) {
    Weight w{
        bytes((rows * columns + 1) / 2), rows, columns, 0, nullptr, nullptr, nullptr, array(1), {}};
    w.block_shift = among({5, 6, 6, 6, 8});
    const int64_t blocks = ((rows * columns - 1) >> w.block_shift) + 1;
    if (below(2)) {
      w.scale_codes = bytes(blocks);
      w.scale_table = array(256);
    }
    w.absmax = array(w.scale_codes ? (blocks + 255) / 256 : blocks);
    return w;
  }

  // Gives all that was written, and spoils it for the next run.
  Bytes take_outputs() {
    Bytes all;
    for (Bytes* output : outputs_) {
      all.insert(all.end(), output->begin(), output->end());
      output->assign(output->size(), 0xff);
    }
    return all;
  }

 private:
  uint8_t* bytes(int64_t count) {
    for (uint8_t& byte : memory_.emplace_back(count)) byte = random_();
    return memory_.back().data();
  }

  std::mt19937_64 random_;
  DType dtype_;
  std::list<Bytes> memory_;
  std::list<Lora> loras_;
  std::vector<Bytes*> outputs_;
};

using Run = std::function<void(const Machine&)>;

Run projection(Problem& draw) {
  const int64_t B = 1 + draw.below(2), T = draw.among({1, 1, 2, 3, 4, 5, 7, 9, 13, 33});
  const int64_t K = draw.among({1, 31, 32, 50, 64, 96, 192, 576, 1056, 1088});
  const int64_t D = draw.among({2, 7, 16, 33, 64, 80});
  Projection p{};
  p.x = draw.floats({B, T, K});
  p.norm = draw.norm(K);
  p.activation = static_cast<Activation>(draw.below(5));
  p.gate = draw.maybe({B, T, K});
  p.cos = draw.floats({B, T, 1 + draw.below(D / 2)});
  p.sin = draw.floats({B, T, p.cos.shape[2]});
  p.interleaved = draw.below(2);
  p.num_segments = 1 + draw.below(kMaxSegments);
  for (int i = 0; i < p.num_segments; i++) {
    Segment& s = p.segments[i];
    s.run = 1 + draw.below(2);
    s.first_row = draw.below(3);
    const int64_t N = s.first_row + s.run * D;
    s.weight = draw.weight(N, K);
    if (!draw.below(5)) s.weight.dense = draw.floats({N, K});
    s.bias = draw.maybe({N});
    s.addend = draw.maybe({B, T, N});
    s.out = draw.output({B, s.run, T, D});
    s.clip = draw.among({0, 0, 9});
    if (draw.below(2)) s.raw = draw.output({B, T, s.run * D});
    s.norm = draw.norm(D);
    s.loras = draw.lora(N, K);
    s.num_loras = draw.below(2);
    s.rotates = draw.below(2);
  }
  const Weight weight = p.segments[0].weight;
  const Tensor values = draw.output({weight.rows, K});
  return [=](const Machine& machine) {
    project(p, machine);
    dequantize(weight, values, machine);
  };
}

Attention attention_of(Problem& draw) {
  const int64_t B = 1 + draw.below(2), G = 1 + draw.below(2), H = G * draw.among({1, 3, 4});
  const int64_t T = draw.among({1, 1, 2, 7, 19}), S = draw.among({1, 15, 17, 128, 129, 400});
  const int64_t D = draw.among({1, 6, 16, 24, 64, 80});
  Attention a{};
  a.q = draw.floats({B, H, T, D});
  a.k = draw.floats({B, G, S, D});
  a.v = draw.floats({B, G, S, D});
  a.out = draw.output({B, H, T, D});
  a.length = draw.below(2) ? S : draw.below(S + 1);
  a.mask = draw.below(2) ? draw.tensor({B, H, T, S}, DType::kBool) : Tensor{};
  a.bias = draw.maybe({B, H, T, S});
  a.slopes = draw.below(2) ? draw.array(H) : nullptr;
  a.causal = draw.below(2);
  a.window = a.causal ? draw.among({0, 0, 5, 130}) : 0;
  a.softcap = draw.among({0, 0, 3});
  a.sinks = draw.maybe({H});
  a.scale = 0.3f;
  return a;
}

Run attention(Problem& draw) {
  const Attention a = attention_of(draw);
  return [=](const Machine& machine) { attend({a}, machine); };
}

Run attention_gradients(Problem& draw) {
  Attention a = attention_of(draw);
  const int64_t B = a.q.shape[0], H = a.q.shape[1], T = a.q.shape[2], D = a.q.shape[3];
  const Tensor q_grad = a.out;
  a.out = draw.floats({B, H, T, D});
  a.masked_rows_attend_uniformly = a.mask.data && !a.causal && draw.below(2);
  const AttentionBackward backward{a, q_grad, draw.output({B, H, a.length, D}),
                                   draw.output({B, H, a.length, D})};
  return [=](const Machine& machine) { attend_backward({backward}, machine); };
}

// Those of a projection, and of its norm and its rotary tables alone.
Run projection_gradients(Problem& draw) {
  const int64_t B = 1 + draw.below(2), T = draw.among({1, 2, 5, 13, 33, 270});
  const int64_t K = T > 100 ? 32 : draw.among({32, 64, 96, 192});
  ProjectionBackward backward{};
  Projection& p = backward.forward;
  p.x = draw.floats({B, T, K});
  p.activation = static_cast<Activation>(draw.below(5));
  if (p.activation == Activation::kNone) p.norm = draw.norm(K);
  if (p.activation != Activation::kNone) p.gate = draw.maybe({B, T, K});
  if (draw.below(4)) backward.x_grad = draw.output({B, T, K});
  if (backward.x_grad.data && p.gate.data) backward.gate_grad = draw.output({B, T, K});
  p.num_segments = 1 + draw.below(kMaxSegments);
  for (int i = 0; i < p.num_segments; i++) {
    Segment& s = p.segments[i];
    const int64_t N = draw.among({1, 17, 64, 65, 400});
    s.weight = draw.weight(N, K);
    s.out = draw.floats({B, 1, T, N});
    s.loras = draw.lora(N, K);
    s.num_loras = draw.below(2);
    const int64_t rank = s.loras->down.shape[0];
    if (s.num_loras) backward.loras.push_back({draw.output({rank, K}), draw.output({N, rank})});
  }

  const int64_t D = draw.among({2, 7, 16, 33});
  Projection alone{};
  alone.x = draw.floats({B, T, D});
  alone.norm = draw.norm(D);
  alone.cos = draw.floats({B, T, 1 + draw.below(D / 2)});
  alone.sin = draw.floats({B, T, alone.cos.shape[2]});
  alone.interleaved = draw.below(2);
  const Tensor grad = draw.floats({B, T, D}), x_grad = draw.output({B, T, D});
  const Tensor heads = draw.floats({B, 2, T, D}), turned = draw.output({B, 2, T, D});
  return [=](const Machine& machine) {
    project_backward(backward, machine);
    norm_backward(alone, grad, x_grad, machine);
    rotary_backward(alone, heads, turned, machine);
  };
}

// A flat batch of two sequences, from their ids through a paged cache to capped logits.
Run step(Problem& draw) {
  enum : int { kIds = kStates + 1, kLengths, kX, kQ, kHeads, kLogits, kNames };
  const int64_t G = 1 + draw.below(2), H = 2 * G, D = draw.among({6, 16, 24}), K = H * D;
  const int32_t first = draw.among({1, 3, 20}), M = first + 1;
  const std::vector<int32_t> starts{0, first, M}, tables{4, 0, 2, 5, 1, 3};
  const std::vector<int32_t> lengths{int32_t(draw.among({20, 128, 130})),
                                     int32_t(draw.among({1, 129, 384}))};
  std::vector<int32_t> ids, slots;
  for (int i = 0; i < M; i++) {
    const int sequence = i >= first, position = lengths[sequence] - starts[sequence + 1] + i;
    ids.push_back(draw.below(9));
    slots.push_back(tables[3 * sequence + position / 128] * 128 + position % 128);
  }
  const Pages cache{draw.floats({6, G, kPageTokens, D}), draw.floats({6, G, kPageTokens, D}), 0};

  RowwiseOp embed{{}, kAbsent, kIds, kAbsent, kX}, finish{{}, kHeads, kAbsent, kX, kLogits};
  embed.rowwise = {draw.floats({1, 9, K}), nullptr, {}, 1.5f, {}, 0, {}, {}};
  finish.rowwise = {{}, nullptr, draw.norm(K), 1, {}, 2.0f, {}, {}};
  ProjectionOp qkv{kX, kAbsent, kAbsent, kAbsent, kAbsent, {kQ}, cache, false, false, {}};
  for (const int64_t heads : {H, G, G}) {
    Segment& s = qkv.projection.segments[qkv.projection.num_segments++];
    s.weight = draw.weight(heads * D, K);
    s.run = s.out.shape[1] = heads;
    s.out.shape[3] = D;
    if (draw.below(3) == 0) s.norm = draw.norm(heads * D);
  }
  AttentionOp attend{{}, kQ, kHeads, kStarts, kLengths, H, cache};
  attend.attention.causal = true;
  attend.attention.scale = 0.1f;
  attend.attention.window = draw.among({0, 5, 130});
  attend.attention.bias = draw.maybe({1, H, 1, 384});
  attend.attention.bias.stride[2] = 0;

  Vector<Value> inputs(kNames), outputs(kNames);
  inputs[kIds] = draw.indices(ids, {M});
  inputs[kSlots] = draw.indices(slots, {1, M});
  inputs[kTables] = draw.indices(tables, {1, 2, 3});
  inputs[kStarts] = draw.indices(starts, {3});
  inputs[kLengths] = draw.indices(lengths, {2});
  outputs[kLogits] = {draw.output({1, M, K}), 3};
  const Program program{{embed, qkv, attend, finish}, kNames};
  return [=](const Machine& machine) { run(program, inputs, outputs, machine); };
}

Stack stack(Problem& draw, int64_t E, int64_t N, int64_t K) {
  Stack s{draw.weight(E * N, K), draw.maybe({E * N}), {}};
  for (int64_t count = draw.below(3); count > 0; count--) {
    const int64_t ranks = E * draw.among({1, 8, 19});
    s.loras.push_back({draw.floats({ranks, K}), draw.floats({N, ranks}), 0.1f, 0, 0});
  }
  return s;
}

Gate gate(Problem& draw) {
  return {draw.below(2) ? Activation::kSilu : Activation::kNone, 1.702f, 1.5f, draw.below(2) == 0};
}

// A mixture of experts, some of which get no token.
Run mixture(Problem& draw) {
  const int64_t T = draw.among({1, 2, 9, 30}), K = draw.among({24, 64}),
                width = draw.among({7, 32});
  const int64_t E = draw.among({1, 4, 17});
  const Mixture m{draw.floats({2, T, K}),
                  draw.floats({2, T, K}),
                  draw.output({2, T, K}),
                  draw.floats({2, T, E}),
                  stack(draw, E, 2 * width, K),
                  stack(draw, E, K, width),
                  E,
                  1 + draw.below(std::min<int64_t>(E, 3)),
                  draw.below(2) == 0,
                  draw.maybe({E}),
                  gate(draw)};
  return [=](const Machine& machine) { mix(m, machine); };
}

Run mixture_gradients(Problem& draw) {
  const int64_t T = draw.among({1, 9, 30}), K = draw.among({32, 96}), width = draw.among({32, 64});
  MixtureBackward b{};
  Mixture& m = b.forward;
  m.experts = draw.among({1, 4, 17});
  m.top_k = 1 + draw.below(std::min<int64_t>(m.experts, 3));
  m.x = draw.floats({1, T, K});
  m.gate_up = stack(draw, m.experts, 2 * width, K);
  m.down = stack(draw, m.experts, K, width);
  m.gate = gate(draw);
  const int64_t pairs = T * m.top_k;
  std::vector<int32_t> choices(pairs);
  for (int32_t& choice : choices) choice = draw.below(m.experts);
  b.choices = static_cast<int32_t*>(draw.indices(choices, {pairs}).tensor.data);
  b.weights = draw.array(pairs);
  b.weights_grad = static_cast<float*>(draw.output({4 * pairs / size_of(m.x.dtype)}).data);
  b.grad = draw.floats({1, T, K});
  b.x_grad = draw.output({1, T, K});
  for (const Stack* each : {&m.gate_up, &m.down}) {
    for (const Lora& lora : each->loras) {
      b.loras.push_back({draw.output({lora.down.shape[0], lora.down.shape[1]}),
                         draw.output({lora.up.shape[0], lora.up.shape[1]})});
    }
  }
  return [=](const Machine& machine) { mix_backward(b, machine); };
}

// Two sequences, of which the first goes on from a state, and the gradients of both from zeros.
Run recurrence(Problem& draw) {
  DeltaNet op{};
  op.key_heads = 1 + draw.below(2);
  op.heads = op.key_heads * draw.among({1, 2});
  op.key_dim = draw.among({5, 16, 70});
  op.value_dim = draw.among({7, 64, 128});
  const int64_t T = draw.among({4, 20}), taps = draw.among({1, 4});
  const int64_t keys = op.key_heads * op.key_dim, values = op.heads * op.value_dim;
  const int64_t widths[] = {keys, keys, values, op.heads, op.heads};
  std::vector<Tensor> grads;
  for (int i = 0; i < kDeltaInputs; i++) {
    op.inputs[i] = draw.floats({1, T, widths[i]});
    grads.push_back(draw.output({1, T, widths[i]}));
  }
  op.filters = draw.floats({2 * keys + values, 1, taps});
  op.log_rates = draw.floats({op.heads});
  op.step_bias = draw.floats({op.heads});
  DeltaNet backward = op;
  backward.out = draw.floats({1, T, values});
  op.out = draw.output({1, T, values});
  op.matrices = draw.tensor({2, op.heads, op.key_dim, op.value_dim}, DType::kFloat32);
  op.log = draw.floats({2, taps - 1 + kLoggedTokens, 2 * keys + values + 2 * op.heads});
  const int32_t replayed = draw.below(kLoggedTokens + 1);
  return [=](const Machine& machine) {
    recur(op, {{0, T - 1, 0, 1, replayed, 2}, {T - 1, 1}}, machine);
    recur_backward(backward, {{0, T - 1}, {T - 1, 1}}, grads.data(), machine);
  };
}

// Draws from a dense head's bounds, and from logits.
Run sampling(Problem& draw) {
  const int64_t N = draw.among({1, 63, 64, 200, 3000}), K = draw.among({1, 15, 16, 100});
  const int32_t T = draw.among({1, 3, 4, 5, 33});
  Head head{draw.weight(N, K), draw.maybe({N}), 30.0f * draw.below(2)};
  head.weight.dense = draw.floats({N, K});
  const Tensor x = draw.floats({1, T, K}), logits = draw.floats({1, T, N});
  const Tensor bounds = draw.output({1, T, N}), out = draw.output({T, 8});
  std::vector<int32_t> words(1 + T * sizeof(Draw) / 4, T);
  for (int32_t t = 0; t < T; t++) {
    const float top_p = t % 3 ? 1 : 0.6f;
    const int32_t top_k = draw.among({0, 5});
    const uint32_t key = draw.below(1 << 30);
    const Draw own{t, {key, 7}, top_k, 0.5f * (t % 4), top_p, 1 - top_p, -9, {}, -1};
    std::memcpy(&words[1 + t * sizeof(Draw) / 4], &own, sizeof(own));
  }
  return [=](const Machine& machine) {
    std::vector<int64_t> tokens(2 * T);
    const Exact exact{head, x};
    Screen(head, machine).bound(x, bounds, machine);
    sample(bounds, &exact, {words.data()}, tokens.data(), machine);
    sample(logits, nullptr, {words.data()}, tokens.data() + T, machine);
    std::memset(out.data, 0, 8 * T * size_of(out.dtype));
    std::memcpy(out.data, tokens.data(), 16 * T);
  };
}

Run quantization(Problem& draw) {
  const int64_t count = draw.among({1, 63, 4097, 70000}), blocksize = draw.among({32, 64, 4096});
  const Tensor values = draw.floats({count}), out = draw.output({count + 4});
  return [=](const Machine& machine) {
    std::memset(out.data, 0, (count + 4) * size_of(out.dtype));
    auto* absmax = static_cast<float*>(out.data);
    auto* packed = reinterpret_cast<uint8_t*>(absmax + (count + blocksize - 1) / blocksize);
    quantize({values, int(blocksize), packed, absmax}, machine);
  };
}

int32_t new_threads(int64_t begin, int64_t end, int64_t, void (*run)(int64_t, int64_t, void*),
                    void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = begin + 1; i < end; i++) threads.emplace_back(run, i, i + 1, context);
  run(begin, begin + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

}  // namespace

int main() {
  pool = new_threads;
  uint64_t digest = 0;
  for (int seed = 0; seed < 530; seed++) {
    Problem problem(seed);
    const auto kind = seed >= 520   ? quantization
                      : seed >= 500 ? recurrence
                      : seed >= 460 ? attention_gradients
                      : seed >= 420 ? projection_gradients
                      : seed >= 410 ? mixture_gradients
                      : seed >= 390 ? mixture
                      : seed >= 360 ? sampling
                      : seed >= 300 ? step
                      : seed % 3    ? projection
                                    : attention;
    const Run run = kind(problem);
    run({&kScalar, 1, false});
    const Bytes expected = problem.take_outputs();
    for (const uint8_t byte : expected) digest = digest * 1099511628211 + byte;
    for (const Kernels* kernels : supported_kernels()) {
      run({kernels, 3, seed % 2 == 0});
      if (problem.take_outputs() == expected) continue;
      std::fprintf(stderr, "%s differs from scalar on problem %d\n", kernels->name, seed);
      return 1;
    }
  }
  std::printf("%s %016llx\n", supported_kernels()[0]->name,
              static_cast<unsigned long long>(digest));
}
