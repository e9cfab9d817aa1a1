// split4, whose backward joins what it split, and concat4.
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include "core/cpu.h"
#include "core/sweep_layout.h"
#include "lstm/gates_math.h"

namespace torchops {
namespace {

c10::SymDimVector quarter_sizes(const Tensor& x) {
  constexpr Checks check("split4");
  check.floating("x", x);
  check.that(x.dim() >= 1 && x.sym_size(-1) % 4 == 0,
             "expected x with a last dimension that 4 divides, but got ", x.sym_sizes());
  c10::SymDimVector sizes(x.sym_sizes());
  sizes.back() = sizes.back() / 4;
  return sizes;
}

// Returns one that is present; the absent ones are zeros.
const Tensor& check_quarters(const Tensors& quarters) {
  constexpr Checks check("concat4");
  constexpr const char* kNames[] = {"x0", "x1", "x2", "x3"};
  int first = 0;
  while (first < 3 && !quarters[first].defined()) ++first;
  check.floating(kNames[first], quarters[first]);
  check.rank(kNames[first], quarters[first], 1, INT_MAX, "[..., K]");
  for (int n = first + 1; n < 4; ++n)
    check.like(kNames[n], quarters[n], kNames[first], quarters[first]);
  return quarters[first];
}

// Of large tensors on a CPU, ATen's copies already run at the speed of memory.
bool suits_aten(const Tensor& whole) { return whole.is_cpu() && whole.numel() > kGrain; }

Sweep sweep_over_quarter(const Tensor& whole) {
  return {dtype_of(whole), 1, whole.numel() / whole.size(-1), 1, whole.size(-1) / 4};
}

void split_into(const Tensors& quarters, const Tensor& whole) {
  Sweep sweep = sweep_over_quarter(whole);
  Inputs held;
  const auto found = placement_of(whole, at::MemoryFormat::Contiguous, whole.size(-1));
  // The quarters of a transposed matrix are dense matrices themselves.
  constexpr int64_t kLeastTurned = 1024;
  const bool turned = (!found || (whole.is_cpu() && whole.numel() >= kLeastTurned)) &&
                      has_large_turned_planes(whole);
  if (turned || suits_aten(whole)) {
    for (int n = 0; n < 4; ++n) {
      if (!quarters[n].defined()) continue;
      const Tensor part = whole.narrow(-1, n * sweep.inner, sweep.inner);
      turned ? transpose_into(quarters[n], part, sweep.inner, part.size(-2),
                              /*gap=*/3 * sweep.inner * part.size(-2))
             : copy_into(quarters[n], part);
    }
    return;
  }
  const Placement placement = found.value_or(Placement{whole.size(-1), {}});
  const void* source = found ? held.as_is(whole) : held.dense(whole);
  for (int n = 0; n < 4; ++n) {
    if (!quarters[n].defined()) continue;
    sweep.inputs[n] = {advance(source, sweep.dtype, placement.spacing.offset(n * sweep.inner)),
                       placement.pitch};
    sweep.spacings[n] = placement.spacing;
    sweep.outputs[n] = {target_of(quarters[n]), sweep.inner};
  }
  run_on_device_of(whole, MapSweep<MoveQuarters>{{}, sweep});
}

void concat_into(Tensor& whole, const Tensors& quarters) {
  const auto is_dense = [](const Tensor& quarter) {
    return quarter.defined() && quarter.is_contiguous();
  };
  if (suits_aten(whole) && std::ranges::all_of(quarters, is_dense))
    return static_cast<void>(at::cat_out(whole, at::TensorList(quarters), -1));
  Sweep sweep = sweep_over_quarter(whole);
  Inputs held;
  for (int n = 0; n < 4; ++n) {
    place_input(sweep, n, quarters[n], at::MemoryFormat::Contiguous, held);
    sweep.outputs[n] = {advance(target_of(whole), sweep.dtype, n * sweep.inner), whole.size(-1)};
  }
  run_on_device_of(whole, MapSweep<MoveQuarters>{{}, sweep});
}

Tensors split_wanted(const Tensor& x, int64_t wanted) {
  const c10::SymDimVector sizes = quarter_sizes(x);
  Tensors quarters(4);
  for (int n = 0; n < 4; ++n) {
    if (wants(wanted, n)) quarters[n] = empty(sizes, x.options());
  }
  if (!x.is_meta() && x.numel() > 0) split_into(quarters, x);
  return quarters;
}

Tensors split(const Tensor& x) { return split_wanted(x, 0b1111); }

Tensor concat(const Tensor& x0, const Tensor& x1, const Tensor& x2, const Tensor& x3) {
  const Tensors quarters{x0, x1, x2, x3};
  const Tensor& model = check_quarters(quarters);
  c10::SymDimVector sizes(model.sym_sizes());
  sizes.back() = sizes.back() * 4;
  Tensor whole = empty(sizes, model.options());
  if (!whole.is_meta() && whole.numel() > 0) concat_into(whole, quarters);
  return whole;
}

Tensors split_reference(const Tensor& x) {
  const SymInt width = quarter_sizes(x).back();
  Tensors quarters;
  for (int n = 0; n < 4; ++n)
    quarters.push_back(x.narrow_symint(-1, width * n, width).clone(at::MemoryFormat::Contiguous));
  return quarters;
}

Tensors split_wanted_reference(const Tensor& x, int64_t wanted) {
  return only(wanted, split_reference(x));
}

Tensor concat_reference(const Tensor& x0, const Tensor& x1, const Tensor& x2, const Tensor& x3) {
  Tensors quarters{x0, x1, x2, x3};
  const Tensor model = check_quarters(quarters);
  for (Tensor& quarter : quarters) {
    if (!quarter.defined()) quarter = at::zeros_like(model);
  }
  return at::cat(at::TensorList(quarters), -1);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define(library, "split4(Tensor x) -> (Tensor x0, Tensor x1, Tensor x2, Tensor x3)", split,
         split_reference)
      .broadcasting(1, 1)
      .backward(
          "_split4_backward(Tensor? grad_x0, Tensor? grad_x1, Tensor? grad_x2, Tensor? grad_x3) -> "
          "Tensor grad_x",
          concat, concat_reference)
      .backward(
          "_split4_double_backward(Tensor grad_grad_x, int wanted) -> (Tensor grad_grad_x0, Tensor "
          "grad_grad_x1, "
          "Tensor grad_grad_x2, Tensor grad_grad_x3)",
          split_wanted, split_wanted_reference);
  // ATen's cat already runs at memory speed, and its backward only takes views.
  define_composite(library, "concat4(Tensor x0, Tensor x1, Tensor x2, Tensor x3) -> Tensor",
                   concat_reference)
      .promoting({"x0", "x1", "x2", "x3"});
}

}  // namespace torchops
