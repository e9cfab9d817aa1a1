// From tensors to a row program's kernel.
#pragma once

#include "core/rows.h"
#include "core/tensors.h"

namespace torchops {

constexpr int64_t kWidestRow = int64_t{1} << 27;

// Checks that `tensor` is [..., K] and floating.
inline void check_rows(const Checks& check, const char* name, const Tensor& tensor) {
  check.floating(name, tensor);
  check.rank(name, tensor, 1, INT_MAX, "[..., K]");
  check.that(tensor.sym_size(-1) <= kWidestRow, "expected ", name, " with rows of at most ",
             kWidestRow, " elements, but got ", tensor.sym_sizes());
}

// A program's tensors, in its own order. The lists may stop early, and hold absent tensors.
struct RowTensors {
  Tensors inputs, outputs, input_tangents, parameters, parameter_tangents, sums;
};

// The first input has rows of `width`. Parameters have one type.
template <int Pass, class Program>
void run_rows(const Program& program, int64_t width, const RowTensors& tensors) {
  const Tensor& first = tensors.inputs[0];
  if (first.is_meta()) return;
  if (first.numel() == 0) return static_cast<void>(zeroed(tensors.sums));
  const auto at = [](const Tensors& list, size_t n) {
    return n < list.size() ? list[n] : Tensor();
  };
  RowProgram<Program, Pass> call{program,
                                 {dtype_of(first), dtype_of(at(tensors.parameters, 0)),
                                  first.numel() / width, static_cast<int>(width)}};
  Inputs inputs;
  for (size_t n = 0; n < RowJob::kMost; ++n) {
    call.job.inputs[n] = inputs.aligned(at(tensors.inputs, n), at(tensors.input_tangents, n));
    call.job.parameters[n] =
        inputs.dense(at(tensors.parameters, n), at(tensors.parameter_tangents, n));
    call.job.outputs[n] = target_of(at(tensors.outputs, n));
    call.job.sums[n] = target_of(at(tensors.sums, n));
  }
  run_on_device_of(first, call);
}

}  // namespace torchops
