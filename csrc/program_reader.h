// Turns the ops of backends/program.py into a Program, and binds its values for a call.
#pragma once

#include <cstring>
#include <list>
#include <map>

#include "arguments.h"
#include "delta_net_reader.h"
#include "experts_reader.h"
#include "program.h"

namespace nf4fuse {
namespace {

// It keeps its weights' memory alive. A run changes nothing in it, so many threads may run it at
// once.
class PreparedProgram {
 public:
  PreparedProgram(const py::tuple& ops, const py::tuple& inputs, const py::tuple& outputs) {
    for (const py::handle op : ops) add(Fields(op));
    for (const py::handle name : inputs) inputs_.push_back(number_of(name));
    for (const py::handle name : outputs) outputs_.push_back(number_of(name));
    program_.names = numbers_.size();
  }

  // Finds the cache's pages again, after their tensors got new memory. No run may be under way.
  void reread_pages() {
    Reader reader;
    for (const auto& [index, fields] : caches_) {
      Op& op = program_.ops[index];
      if (auto* recurrent = std::get_if<DeltaNetOp>(&op)) {
        read_state_pages(reader, Fields(fields), recurrent->delta_net);
        continue;
      }
      Pages& pages = std::holds_alternative<ProjectionOp>(op) ? std::get<ProjectionOp>(op).cache
                                                              : std::get<AttentionOp>(op).cache;
      const Pages moved = to_pages(reader, Fields(fields));
      require(std::equal(moved.keys.shape, moved.keys.shape + 4, pages.keys.shape), "the cache",
              "has changed its shape");
      pages = moved;
    }
    pages_reader_ = std::move(reader);
  }

  void run(const py::tuple& inputs, const py::tuple& outputs, const Machine& machine) const {
    require(inputs.size() == inputs_.size() && outputs.size() == outputs_.size(), "the tensors",
            "do not match the program's names");
    Reader reader;
    Vector<Value> given(program_.names), wanted(program_.names);
    for (size_t i = 0; i < inputs_.size(); i++) given[inputs_[i]] = reader.value(inputs[i], true);
    for (size_t i = 0; i < outputs_.size(); i++) {
      wanted[outputs_[i]] = reader.value(outputs[i], false);
    }
    py::gil_scoped_release release;
    nf4fuse::run(program_, given, wanted, machine);
  }

 private:
  int number_of(py::handle name) {
    return numbers_.emplace(name.cast<std::string>(), numbers_.size()).first->second;
  }
  int optional_number_of(py::handle name) { return name.is_none() ? kAbsent : number_of(name); }

  void add(const Fields& op) {
    const std::string kind = op.kind();
    if (kind == "Projection") {
      program_.ops.emplace_back(to_projection(op));
    } else if (kind == "Attention") {
      program_.ops.emplace_back(to_attention(op));
    } else if (kind == "DeltaNet") {
      program_.ops.emplace_back(to_delta_net(op));
    } else if (kind == "Mixture") {
      program_.ops.emplace_back(to_mixture(op));
    } else if (kind == "AllReduce") {
      program_.ops.emplace_back(to_all_reduce(op));
    } else {
      program_.ops.emplace_back(to_rowwise(op, kind));
    }
  }

  ProjectionOp to_projection(const Fields& fields) {
    ProjectionOp op{};
    Projection& p = op.projection;
    for (const py::handle segment : fields["segments"]) {
      Segment& added = add_segment(reader_, segment, p);
      add_loras(reader_, Fields(segment)["loras"], loras_.emplace_back(), added);
      if (const py::object raw = Fields(segment)["raw"]; !raw.is_none())
        added.raw = reader_.output(raw, 3);
    }
    require(p.num_segments > 0, "segments", "must be 1 to 6");
    const int64_t K = p.segments[0].weight.columns;
    p.norm = to_norm(reader_, fields["norm"], K);
    p.activation = to_activation(fields.get<std::string>("activation"));
    op.x = number_of(fields["x"]);
    op.gate = optional_number_of(fields["gate"]);
    op.residual = optional_number_of(fields["residual"]);
    op.is_partial = fields.get<bool>("is_partial");
    op.cos = op.sin = kAbsent;
    if (const py::object rotary = fields["rotary"]; !rotary.is_none()) {
      op.cos = number_of(Fields(rotary)["cos"]);
      op.sin = number_of(Fields(rotary)["sin"]);
      op.doubled = Fields(rotary).get<bool>("doubled");
      p.interleaved = Fields(rotary).get<bool>("interleaved");
    }
    int outs = p.num_segments;
    if (!fields["cache"].is_none()) {
      op.cache = add_cache(fields["cache"]);
      require((outs -= 2) >= 0, "a cache", "needs two segments");
      for (int i = outs; i < p.num_segments; i++) {
        const int64_t *shape = p.segments[i].out.shape, *pages = op.cache.keys.shape;
        require(shape[1] == pages[1] && shape[3] == pages[3], "the cache", "has other heads");
      }
    }
    const py::tuple names = fields["outs"];
    require(int(names.size()) == outs, "outs", "do not match the segments");
    for (int i = 0; i < outs; i++) op.outs[i] = number_of(names[i]);
    return op;
  }

  // Of the op that is being added.
  Pages add_cache(const py::object& cache) {
    caches_.emplace_back(program_.ops.size(), cache);
    return to_pages(pages_reader_, Fields(cache));
  }

  static Pages to_pages(Reader& reader, const Fields& fields) {
    const Pages pages{reader.output(fields["keys"], 4), reader.output(fields["values"], 4),
                      fields.get<int64_t>("table")};
    const int64_t* shape = pages.keys.shape;
    require(shape[0] > 0 && shape[1] > 0 && shape[2] == kPageTokens && shape[3] > 0 &&
                std::equal(shape, shape + 4, pages.values.shape) && pages.table >= 0,
            "the cache", "is not made of pages");
    return pages;
  }

  AttentionOp to_attention(const Fields& fields) {
    AttentionOp op{{},
                   number_of(fields["q"]),
                   number_of(fields["out"]),
                   number_of(fields["starts"]),
                   number_of(fields["lengths"]),
                   fields.get<int32_t>("heads"),
                   add_cache(fields["cache"])};
    require(op.heads > 0 && op.heads % op.cache.keys.shape[1] == 0, "heads", "do not match k");
    Attention& a = op.attention;
    a.causal = true;
    read_softmax(reader_, fields, op.heads, a);
    if (!fields["bias"].is_none()) {
      const Tensor t = reader_.floats(fields["bias"], "bias", 2);
      require(t.shape[0] == op.heads, "bias", "has other heads");
      a.bias = {t.data, t.dtype, {1, op.heads, 1, t.shape[1]}, {0, t.stride[0], 0, t.stride[1]}};
    }
    return op;
  }

  DeltaNetOp to_delta_net(const Fields& fields) {
    DeltaNetOp op{nf4fuse::to_delta_net(reader_, fields["rule"]), {}, number_of(fields["out"]), 0};
    const py::tuple names = fields["inputs"];
    for (int i = 0; i < kDeltaInputs; i++) op.inputs[i] = number_of(names[i]);
    if (const py::object state = fields["state"]; !state.is_none()) {
      caches_.emplace_back(program_.ops.size(), state);
      read_state_pages(pages_reader_, Fields(state), op.delta_net);
      op.table = Fields(state).get<int32_t>("table");
      require(op.table >= 0, "a table", "is negative");
    }
    return op;
  }

  MixtureOp to_mixture(const Fields& fields) {
    return {nf4fuse::to_mixture(reader_, fields), number_of(fields["x"]),
            number_of(fields["logits"]), optional_number_of(fields["residual"]),
            number_of(fields["out"])};
  }

  // Python gets a copy, since a transfer that has failed may hold on to its memory.
  AllReduceOp to_all_reduce(const Fields& fields) {
    const auto all_reduce = [function = fields["all_reduce"]](float* values, int64_t count) {
      py::gil_scoped_acquire acquire;
      const size_t size = count * sizeof(float);
      const py::bytearray copy(reinterpret_cast<char*>(values), size);
      function(copy);
      require(copy.size() == size, "an all-reduce", "has changed its size");
      std::memcpy(values, PyByteArray_AsString(copy.ptr()), size);
    };
    return {all_reduce, number_of(fields["x"]), number_of(fields["like"]),
            optional_number_of(fields["residual"]), number_of(fields["out"])};
  }

  RowwiseOp to_rowwise(const Fields& fields, const std::string& kind) {
    RowwiseOp op{{}, kAbsent, kAbsent, kAbsent, number_of(fields["out"])};
    Rowwise& r = op.rowwise;
    r.scale = 1;
    if (Reader::is_tensor(fields["x"])) {
      const Tensor t = reader_.floats(fields["x"], "a table", 2);
      r.x = {t.data, t.dtype, {1, t.shape[0], t.shape[1]}, {0, t.stride[0], t.stride[1]}};
    } else {
      op.x = number_of(fields["x"]);
    }
    if (kind == "Gather") {
      op.rows = number_of(fields["rows"]);
      r.scale = fields.get<float>("scale");
    } else if (kind == "Scale") {
      r.scale = fields.get<float>("scale");
      r.takes_sigmoid = fields.get<bool>("takes_sigmoid");
      if (Reader::is_tensor(fields["factors"])) {
        const Tensor factor = reader_.optional(fields["factors"], "a factor", {1});
        r.factors = {factor.data, factor.dtype, {}, {}};
      } else {
        op.factors = optional_number_of(fields["factors"]);
      }
      op.residual = optional_number_of(fields["residual"]);
    } else if (kind == "Slice") {
      op.first_column = fields.get<int32_t>("first");
      op.columns = fields.get<int32_t>("width");
      require(op.first_column >= 0 && op.columns > 0, "a slice", "is empty, or starts before 0");
    } else if (kind == "Normalize") {
      require(py::len(Fields(fields["norm"])["weight"]) > 0, "a norm", "is empty");
      r.norm = to_norm(reader_, fields["norm"], py::len(Fields(fields["norm"])["weight"]));
      op.residual = optional_number_of(fields["residual"]);
    } else {
      require(kind == "Softcap", "an op", "is of an unknown kind");
      r.softcap = fields.get<float>("cap");
    }
    return op;
  }

  Reader reader_, pages_reader_;
  std::list<std::vector<Lora>> loras_;
  std::map<std::string, int> numbers_{
      {"slots", kSlots}, {"tables", kTables}, {"starts", kStarts}, {"states", kStates}};
  Program program_;
  std::vector<int> inputs_, outputs_;
  std::vector<std::pair<size_t, py::object>> caches_;  // an op's index, and its pages
};

}  // namespace
}  // namespace nf4fuse
