// A list of ops over named values, as in backends/program.py: a block, or a model's whole step.
//
// Whoever builds a Program checks its weights, once. `run` checks all that a call can change.
#pragma once

#include <functional>
#include <variant>
#include <vector>

#include "attention.h"
#include "delta_net.h"
#include "experts.h"
#include "rowwise.h"

namespace nf4fuse {

// Values go by number. The first are the indices of a flat batch, which backends/program.py
// defines.
enum : int { kAbsent = -1, kSlots, kTables, kStarts, kStates };

// One layer's part of a paged cache.
struct Pages {
  Tensor keys, values;  // [pages, kv_heads, kPageTokens, D]
  int64_t table;        // its row of kSlots and kTables
};

// Each op has the arguments that never change, and the names of the others.
struct ProjectionOp {
  int x, gate, residual, cos, sin, outs[kMaxSegments];
  Pages cache;              // if it has keys, the last two segments go there
  bool doubled = false;     // cos and sin hold every angle twice
  bool is_partial = false;  // its output is float32
  Projection projection;    // a segment's `out` has only its heads and their size
};

struct AttentionOp {
  Attention attention;  // its bias is [1, heads, 1, positions]
  int q, out, starts, lengths;
  int64_t heads;
  Pages cache;
};

struct DeltaNetOp {
  DeltaNet delta_net;
  int inputs[kDeltaInputs], out;
  int64_t table;  // its row of kStates
};

struct RowwiseOp {
  Rowwise rowwise;  // with a table for x, such as an embedding, if x has no name
  int x, rows, residual, out;
  int factors = kAbsent;
  int64_t first_column = 0, columns = 0;  // of x, if it takes only some
};

struct MixtureOp {
  Mixture mixture;
  int x, logits, residual, out;
};

struct AllReduceOp {
  std::function<void(float* values, int64_t count)> all_reduce;  // over the ranks, in place
  int x, like, residual, out;
};

using Op = std::variant<ProjectionOp, AttentionOp, DeltaNetOp, RowwiseOp, MixtureOp, AllReduceOp>;

struct Program {
  std::vector<Op> ops;
  int names;
};

// Floats of [B, T, width], or contiguous indices. An output may also be [B, heads, T, D].
struct Value {
  Tensor tensor;
  int ndim;  // 0 if it is absent
};

// Both lists have an entry for each name. Values that are not outputs live in the run's own memory.
// Throws std::invalid_argument if one does not fit its op.
void run(const Program& program, const Vector<Value>& inputs, const Vector<Value>& outputs,
         const Machine& machine);

}  // namespace nf4fuse
