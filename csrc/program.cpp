// Runs a program: gives each op its values, after the checks that memory safety needs.
#include "program.h"

#include <cstring>
#include <optional>

#include "buffer.h"
#include "parallel.h"
#include "require.h"

namespace nf4fuse {
namespace {

constexpr int64_t kParallelValues = 1 << 15;  // for fewer, waking the other threads takes longer

size_t used_bytes(const Projection& p) {
  return offsetof(Projection, segments) + p.num_segments * sizeof(Segment);
}

void prefetch_bytes(const void* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const char*>(data) + at, 0, 2);
}

// The weights that passed since the last step have pushed the ops out of the cache, and while the
// leader waits for one, so do its helpers. So each is fetched ahead: first itself, and then its
// norm.
void prefetch_ahead(const std::vector<Op>& ops, size_t current) {
  constexpr int64_t kUsualBytes = sizeof(Op) - kMaxSegments / 2 * sizeof(Segment);
  if (current + 2 < ops.size()) {
    prefetch_bytes(&ops[current + 2], kUsualBytes);
    prefetch_bytes(reinterpret_cast<const char*>(&ops[current + 2] + 1) - 8, 1);  // its kind
  }
  const auto* next =
      current + 1 < ops.size() ? std::get_if<ProjectionOp>(&ops[current + 1]) : nullptr;
  if (const Tensor* weight = next ? &next->projection.norm.weight : nullptr;
      weight && weight->data) {
    prefetch_bytes(weight->data, weight->shape[0] * size_of(weight->dtype));
  }
}

// Whether the program has loops that are worth sharing, whatever its inputs.
bool needs_team(const Program& program) {
  return std::any_of(program.ops.begin(), program.ops.end(), [](const Op& op) {
    const auto* product = std::get_if<ProjectionOp>(&op);
    const Weight* weight = product ? &product->projection.segments[0].weight : nullptr;
    return weight && weight->rows * weight->columns >= kParallelProducts;
  });
}

void check_range(const int32_t* indices, int64_t count, int64_t low, int64_t end,
                 const char* name) {
  for (int64_t i = 0; i < count; i++) {
    if (low <= indices[i] && indices[i] < end) continue;
    throw std::invalid_argument(std::string(name) + " must be under " + std::to_string(end) +
                                " and at least " + std::to_string(low) + ", got " +
                                std::to_string(indices[i]));
  }
}

// The memory of one name's values. It has room for two, since an op may read the one that it
// replaces. So all blocks of a step use what the first one took.
class ValueMemory {
 public:
  const Tensor& next(DType dtype, int64_t B, int64_t T, int64_t width) {
    latest_ = !latest_;
    std::optional<Temporary>& own = both_[latest_];
    if (!own || own->tensor.dtype != dtype || !has_shape(own->tensor, {B, T, width})) {
      own.emplace(dtype, B, T, width);
    }
    return own->tensor;
  }

  bool holds(const Tensor& t) const {
    return both_[latest_] && both_[latest_]->tensor.data == t.data;
  }

 private:
  std::optional<Temporary> both_[2];
  bool latest_ = false;
};

class Run {
 public:
  Run(const Vector<Value>& inputs, const Vector<Value>& outputs, const Machine& machine)
      : values_(inputs), outputs_(outputs), memory_(inputs.size()), machine_(machine) {}

  void operator()(const ProjectionOp& op) {
    Projection p;  // most of its bytes are segments that it does not have
    std::memcpy(&p, &op.projection, used_bytes(op.projection));
    const int64_t K = p.segments[0].weight.columns;
    p.x = floats(op.x);
    const int64_t B = p.x.shape[0], T = p.x.shape[1];
    require(p.x.shape[2] == K, "the layers", "have shapes that do not fit together");
    check_size(B, T, K);
    p.gate = optional(op.gate, B, T, K);
    p.segments[0].addend = optional(op.residual, B, T, p.segments[0].weight.rows);
    if (op.cos != kAbsent) set_rotary(p, angles(op.cos, op.doubled), angles(op.sin, op.doubled));
    Tensor like = p.x;
    if (op.is_partial) like.dtype = DType::kFloat32;
    for (int i = 0; i < p.num_segments; i++) {
      Segment& segment = p.segments[i];
      const int64_t heads = segment.out.shape[1], D = segment.out.shape[3];
      check_rotary(p, segment);
      require(!segment.raw.data || has_shape(segment.raw, {B, T, heads * D}), "raw",
              "does not match its segment");
      if (op.cache.keys.data && i >= p.num_segments - 2) {
        segment.out = i == p.num_segments - 2 ? op.cache.keys : op.cache.values;
        segment.slots = slots(op.cache, B, T);
      } else {
        segment.out = heads_for(op.outs[i], like, T, heads, D);
      }
    }
    project(p, machine_);
  }

  void operator()(const AttentionOp& op) {
    const Tensor x = floats(op.q), &keys = op.cache.keys;
    const Tensor starts = indices(op.starts, 1), lengths = indices(op.lengths, 1);
    const Tensor tables = indices(kTables, 3);
    const int64_t M = x.shape[1], D = keys.shape[3], count = lengths.shape[0];
    require(has_shape(x, {1, M, op.heads * D}) && M < (1 << 30) / op.heads, "q",
            "does not match k");
    require(starts.shape[0] == count + 1 && tables.shape[1] == count &&
                op.cache.table < tables.shape[0],
            "starts, lengths and tables", "do not match");
    const Tensor q = by_head(x, op.heads), out = heads_for(op.out, x, M, op.heads, D);
    const Tensor& bias = op.attention.bias;
    const int64_t room = std::min<int64_t>(tables.shape[2] * kPageTokens, 1 << 30);
    check_range(at(lengths), count, 0, 1 + (bias.data ? std::min(room, bias.shape[3]) : room),
                "a length");
    check_range(at(starts), count + 1, 0, M + 1, "a start");

    Vector<Attention> sequences;
    sequences.reserve(count);
    for (int64_t i = 0; i < count; i++) {
      const int64_t first = at(starts)[i], T = at(starts)[i + 1] - first;
      Attention& a = sequences.emplace_back(op.attention);
      a.length = at(lengths)[i];
      require(0 <= T && T <= a.length, "a sequence", "has more tokens than its length");
      a.q = some_tokens(q, first, T);
      a.out = some_tokens(out, first, T);
      a.k = keys;
      a.v = op.cache.values;
      a.pages = at(tables) + (op.cache.table * count + i) * tables.shape[2];
      // The pages behind the window may have been given back.
      const int64_t behind = a.window ? std::max<int64_t>(a.length - T + 1 - a.window, 0) : 0;
      const int64_t page = behind / kPageTokens, end = ceil_div(a.length, kPageTokens);
      check_range(a.pages + page, end - page, 0, keys.shape[0], "a page");
    }
    attend(sequences, machine_);
  }

  void operator()(const DeltaNetOp& op) {
    DeltaNet d = op.delta_net;
    for (int i = 0; i < kDeltaInputs; i++) d.inputs[i] = floats(op.inputs[i]);
    const Tensor& v = d.inputs[kValues];
    d.out = rows_for(op.out, v, v.shape[1], v.shape[2]);
    check_values(d);
    const Tensor starts = indices(kStarts, 1);
    check_range(at(starts), starts.shape[0], 0, v.shape[1] + 1, "a start");
    Vector<Recurrence> sequences;
    for (int64_t i = 1; i < starts.shape[0]; i++) {
      sequences.push_back({at(starts)[i - 1], at(starts)[i] - at(starts)[i - 1]});
      require(sequences.back().count >= 0, "starts", "must rise");
    }
    if (d.matrices.data) add_transitions(op, sequences);
    recur(d, sequences, machine_);
  }

  void operator()(const RowwiseOp& op) {
    Rowwise r = op.rowwise;
    if (op.x != kAbsent) r.x = floats(op.x);
    if (op.columns) {
      require(op.first_column + op.columns <= r.x.shape[2], "a slice", "ends past its value");
      r.x.data =
          static_cast<char*>(r.x.data) + op.first_column * r.x.stride[2] * size_of(r.x.dtype);
      r.x.shape[2] = op.columns;
    }
    int64_t T = r.x.shape[1];
    if (op.rows != kAbsent) {
      const Tensor rows = indices(op.rows, 1);
      check_range(r.rows = at(rows), T = rows.shape[0], 0, r.x.shape[1], "an index");
    }
    const int64_t B = r.x.shape[0], K = r.x.shape[2];
    require(K > 0 && (!r.norm.weight.data || K % r.norm.weight.shape[0] == 0), "the layers",
            "have shapes that do not fit together");
    r.residual = optional(op.residual, B, T, K);
    if (op.factors != kAbsent) r.factors = optional(op.factors, B, T, 1);
    r.out = rows_for(op.out, r.x, T, K);
    map_rows(r);
  }

  void operator()(const AllReduceOp& op) {
    Rowwise r{};
    r.x = floats(op.x);
    r.scale = 1;
    const int64_t B = r.x.shape[0], T = r.x.shape[1], K = r.x.shape[2];
    // Only the run's own memory is sure to be contiguous, and free to be written.
    require(memory_[op.x].holds(r.x) && r.x.dtype == DType::kFloat32, "an all-reduce",
            "must follow a partial projection");
    Tensor like = r.x;
    like.dtype = floats(op.like).dtype;
    r.residual = optional(op.residual, B, T, K);
    r.out = rows_for(op.out, like, T, K);
    if (B * T > 0) op.all_reduce(static_cast<float*>(r.x.data), B * T * K);
    map_rows(r);
  }

  void operator()(const MixtureOp& op) {
    Mixture m = op.mixture;
    m.x = floats(op.x);
    const int64_t B = m.x.shape[0], T = m.x.shape[1], K = m.gate_up.columns;
    require(m.x.shape[2] == K, "the layers", "have shapes that do not fit together");
    require(B < 2 || m.x.stride[0] == T * m.x.stride[1], "the experts' input", "is not contiguous");
    require(1.0 * B * T * m.top_k < 0x1p31, "the experts' input", "has too many tokens");
    check_size(B * T, m.top_k, std::max(K, 2 * m.down.columns));
    m.logits = optional(op.logits, B, T, m.experts);
    m.residual = optional(op.residual, B, T, K);
    m.out = rows_for(op.out, m.x, T, K);
    mix(m, machine_);
  }

 private:
  static const int32_t* at(const Tensor& indices) { return static_cast<int32_t*>(indices.data); }

  void add_transitions(const DeltaNetOp& op, Vector<Recurrence>& sequences) const {
    const Tensor states = indices(kStates, 3);
    const int64_t count = sequences.size();
    require(op.table < states.shape[0] && states.shape[1] == 4 && states.shape[2] == count,
            "starts and states", "do not match");
    const int32_t* own = at(states) + op.table * 4 * count;
    check_range(own, 2 * count, -1, op.delta_net.matrices.shape[0], "a page");
    check_range(own + 2 * count, 2 * count, 0, kLoggedTokens + 1, "a count of logged tokens");
    for (int64_t i = 0; i < count; i++) {
      Recurrence& run = sequences[i];
      run.source = own[i];
      run.target = own[count + i];
      run.replayed = own[2 * count + i];
      run.logged = own[3 * count + i];
      require(run.logged < run.count || !run.count, "a run",
              "must have a token that is not logged");
      require(run.target < 0 || run.target != run.source, "a state", "may not replace its source");
    }
  }

  void map_rows(const Rowwise& r) const {
    const int64_t tokens = r.out.shape[0] * r.out.shape[1], K = r.out.shape[2];
    const int threads = tokens > 1 && tokens * K >= kParallelValues ? machine_.threads : 1;
    const int64_t size = tokens > 0 ? round_up(K, 16) : 0;
    const Buffer<float> scratch(2 * size * threads);
    parallel_for(tokens, threads, [&](int64_t token, int thread) {
      float* own = scratch.data() + 2 * size * thread;
      machine_.kernels->map_row(r, token, own, own + size);
    });
  }

  Tensor floats(int name) const {
    const Value& value = values_[name];
    require(value.ndim == 3 && value.tensor.dtype != DType::kInt32, "an op's input",
            "is missing, or is not floats in three dimensions");
    return value.tensor;
  }

  Tensor angles(int name, bool doubled) const {
    Tensor table = floats(name);
    table.shape[2] /= doubled ? 2 : 1;
    return table;
  }

  Tensor optional(int name, int64_t B, int64_t T, int64_t width) const {
    if (name == kAbsent) return {};
    require(has_shape(floats(name), {B, T, width}), "the layers",
            "have shapes that do not fit together");
    return values_[name].tensor;
  }

  Tensor indices(int name, int ndim) const {
    const Value& value = values_[name];
    require(value.ndim == ndim && value.tensor.dtype == DType::kInt32, "an op's indices",
            "are missing, or have other dimensions");
    return value.tensor;
  }

  const int32_t* slots(const Pages& cache, int64_t B, int64_t T) const {
    const Tensor all = indices(kSlots, 2);
    require(B == 1 && cache.table < all.shape[0] && all.shape[1] == T, "slots", "do not match x");
    const int32_t* own = at(all) + cache.table * T;
    check_range(own, T, -1, cache.keys.shape[0] * kPageTokens, "a slot");
    return own;
  }

  // Where a name's next value goes, as [B, heads, T, D]. The op may still read the last one.
  Tensor heads_for(int name, const Tensor& x, int64_t T, int64_t heads, int64_t D) {
    const int64_t B = x.shape[0], width = heads * D;
    Value& value = values_[name] = outputs_[name];
    if (!value.ndim) {
      check_size(B, T, width);
      value = {memory_[name].next(x.dtype, B, T, width), 3};
    }
    Tensor t = value.tensor;
    if (value.ndim == 4 && t.shape[2] > T) t = some_tokens(t, t.shape[2] - T, T);  // a cache
    require(value.ndim == 3 ? has_shape(t, {B, T, width}) : has_shape(t, {B, heads, T, D}),
            "the layers", "have shapes that do not fit together");
    return value.ndim == 3 ? by_head(t, heads) : t;
  }

  // Likewise, as [B, T, K].
  Tensor rows_for(int name, const Tensor& x, int64_t T, int64_t K) {
    const Tensor t = heads_for(name, x, T, 1, K);
    return {t.data, t.dtype, {x.shape[0], T, K}, {t.stride[0], t.stride[2], t.stride[3]}};
  }

  Vector<Value> values_;
  const Vector<Value>& outputs_;
  Vector<ValueMemory> memory_;
  const Machine& machine_;
};

}  // namespace

void run(const Program& program, const Vector<Value>& inputs, const Vector<Value>& outputs,
         const Machine& machine) {
  Run run(inputs, outputs, machine);
  with_team(needs_team(program) ? machine.threads : 1, [&] {
    for (size_t i = 0; i < program.ops.size(); i++) {
      prefetch_ahead(program.ops, i);
      std::visit(run, program.ops[i]);
    }
  });
}

}  // namespace nf4fuse
