// Checks what the sampler is given, and turns a head's description into a Screen.
#pragma once

#include <pybind11/numpy.h>

#include <optional>

#include "arguments.h"
#include "sampler.h"
#include "screen.h"

namespace nf4fuse {
namespace {

using Words = py::array_t<int32_t, py::array::c_style>;
using Tokens = py::array_t<int64_t>;

Tokens checked_sample(const Tensor& logits, const Exact* exact, const Words& words,
                      const Machine& machine) {
  // A copy, which no other thread can change once it is checked.
  const Vector<int32_t> own(words.data(), words.data() + words.size());
  const Draws draws{own.data()};
  require(logits.shape[0] == 1, "the logits", "are a batch");
  check_draws(draws, own.size(), logits.shape[1], logits.shape[2]);
  Tokens tokens(draws.count());
  int64_t* out = tokens.mutable_data();
  {
    py::gil_scoped_release release;
    sample(logits, exact, draws, out, machine);
  }
  return tokens;
}

// It keeps the head's memory alive and never changes, so many threads may use it at once.
class PreparedScreen {
 public:
  PreparedScreen(py::handle weight, py::handle bias, float softcap, const Machine& machine)
      : head_{to_dense_weight(reader_, weight), {}, softcap} {
    require(head_.weight.columns <= kMostScreenColumns, "the head", "is too wide to screen");
    head_.bias = reader_.optional(bias, "bias", {head_.weight.rows});
    py::gil_scoped_release release;
    screen_.emplace(head_, machine);
  }

  void bound(py::handle hidden, py::handle out, const Machine& machine) const {
    Reader reader;
    const Tensor x = reader.floats(hidden, "x", 3), bounds = reader.output(out, 3);
    check(x, bounds);
    py::gil_scoped_release release;
    screen_->bound(x, bounds, machine);
  }

  Tokens sample(py::handle hidden, py::handle given, const Words& words,
                const Machine& machine) const {
    Reader reader;
    const Exact exact{head_, reader.floats(hidden, "x", 3)};
    const Tensor bounds = reader.floats(given, "bounds", 3);
    check(exact.x, bounds);
    return checked_sample(bounds, &exact, words, machine);
  }

 private:
  void check(const Tensor& x, const Tensor& bounds) const {
    require(x.shape[0] == 1 && x.shape[2] == head_.weight.columns, "x", "does not match the head");
    require(has_shape(bounds, {1, x.shape[1], head_.weight.rows}) && bounds.dtype == x.dtype,
            "the bounds", "do not match x and the head");
  }

  Reader reader_;
  Head head_;
  std::optional<Screen> screen_;
};

}  // namespace
}  // namespace nf4fuse
