// Turns a head's description into a Screen, and checks what a call gives it.
#pragma once

#include <optional>

#include "arguments.h"
#include "screen.h"

namespace nf4fuse {
namespace {

// It keeps the head's memory alive and never changes, so many threads may use it at once.
class PreparedScreen {
 public:
  PreparedScreen(py::handle weight, py::handle bias, float softcap, const Machine& machine) {
    Head head{to_dense_weight(reader_, weight), {}, softcap};
    columns_ = head.weight.columns;
    require(columns_ <= kMostScreenColumns, "the head", "is too wide to screen");
    head.bias = reader_.optional(bias, "bias", {head.weight.rows});
    py::gil_scoped_release release;
    screen_.emplace(head, machine);
  }

  std::vector<int64_t> argmax(py::handle hidden, const Machine& machine) const {
    Reader reader;
    const Tensor x = reader.floats(hidden, "x", 3);
    require(x.shape[0] == 1 && x.shape[2] == columns_, "x", "does not match the head");
    py::gil_scoped_release release;
    return screen_->argmax(x, machine);
  }

 private:
  Reader reader_;
  int64_t columns_;
  std::optional<Screen> screen_;
};

}  // namespace
}  // namespace nf4fuse
