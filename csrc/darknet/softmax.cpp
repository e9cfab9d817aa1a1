// softmax and tree_softmax: checks, reference and registration.
#include "darknet/softmax.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>

#include "core/row_operator.h"

namespace torchops {
namespace {

// The segments are `groups` equal runs, or else lie between `bounds`.
struct Settings {
  Tensor bounds;
  int64_t dim, groups;
  double temperature;
  bool logarithm;

  Checks check() const { return Checks(bounds.defined() ? "tree_softmax" : "softmax"); }

  // Returns the dimension, counted from the front.
  int64_t checked_dim(const Tensor& x) const {
    check().floating("x", x);
    check().rank("x", x, 1, INT_MAX, "[..., K, ...]");
    TORCH_CHECK_INDEX(dim >= -x.dim() && dim < x.dim(),
                      bounds.defined() ? "tree_softmax" : "softmax", ": expected a dim from ",
                      -x.dim(), " to ", x.dim() - 1, ", but got ", dim);
    check().that(temperature > 0, "expected a temperature above 0, but got ", temperature);
    check().that(groups >= 1 && x.sym_size(dim) % groups == 0,
                 "expected groups that divide dimension ", dim, " of x, ", x.sym_sizes(),
                 ", but got ", groups);
    check().that(x.sym_size(dim) / groups <= kWidestRow, "expected x with softmaxes of at most ",
                 kWidestRow, " elements, but got ", x.sym_sizes());
    if (bounds.defined()) {
      check().rank("bounds", bounds, 1, 1, "[groups + 1]");
      check().dtype("bounds", bounds, {at::kInt});
      check().that(bounds.sym_size(0) <= x.sym_size(dim) + 1 &&
                       (bounds.sym_size(0) >= 2 || x.sym_size(dim) == 0),
                   "expected bounds of 1 to ", x.sym_size(dim),
                   " groups, the length of x along dim, but got ", bounds.sym_size(0) - 1);
    }
    return dim < 0 ? dim + x.dim() : dim;
  }
};

Tensor reference(const Tensor& x, const Tensor& bounds, int64_t dim, int64_t groups,
                 double temperature, bool logarithm) {
  dim = Settings{bounds, dim, groups, temperature, logarithm}.checked_dim(x);
  if (x.sym_numel() == 0) return x.clone();
  const Tensor rows = x.to(real_type(x)).movedim(dim, -1);
  Tensor y;
  if (bounds.defined()) {
    const Tensor group =
        at::bucketize(at::arange(x.sym_size(dim), bounds.options()), bounds, false, /*right=*/true)
            .sub(1);
    const Tensor index = group.expand_as(rows);
    const Tensor zeros =
        rows.detach().narrow_symint(-1, 0, bounds.sym_size(0) - 1).mul(0).nan_to_num();
    const Tensor largest =
        zeros.scatter_reduce(-1, index, rows.detach(), "amax", /*include_self=*/false);
    const Tensor logits = rows.sub(largest.gather(-1, index)).div(temperature);
    const Tensor totals = zeros.scatter_add(-1, index, logits.exp()).gather(-1, index);
    y = logarithm ? logits.sub(totals.log()) : logits.exp().div(totals);
  } else {
    const Tensor runs = rows.unflatten_symint(-1, {groups, x.sym_size(dim) / groups});
    y = runs.sub(runs.detach().amax(-1, /*keepdim=*/true)).div(temperature).softmax(-1).flatten(-2);
  }
  return y.movedim(-1, dim).to(x.scalar_type());
}

// Returns y, or its tangent, and grad_x, by the bits of `wanted`.
template <int Pass>
Tensors evaluate(const Tensor& x, const Settings& settings, int64_t wanted,
                 const Tensor& grad_y = {}, const Tensor& tangent = {}) {
  const int64_t dim = settings.checked_dim(x);
  if (Pass > 0) settings.check().floating("grad_y", grad_y);
  if (Pass > 1) settings.check().floating("grad_grad_x", tangent);
  settings.check().like("grad_y", grad_y, "x", x);
  settings.check().like("grad_grad_x", tangent, "x", x);
  Tensors results(2);
  for (const int n : {0, 1}) {
    if (wants(wanted, n)) results[n] = empty_in_order_of(x);
  }
  const Tensor& model = results[results[0].defined() ? 0 : 1];
  if (!model.defined()) return results;
  if (x.is_meta() || x.numel() == 0) return results;

  const int64_t length = x.size(dim) / settings.groups;
  const int64_t inner = x.size(dim) == 1 ? 1 : model.stride(dim);
  settings.check().that(inner <= INT_MAX || length == 1,
                        "expected x with fewer than 2^31 elements after dim, but got ", x.sizes());
  const double most = x.scalar_type() == at::kDouble ? std::numeric_limits<double>::max()
                                                     : std::numeric_limits<float>::max();
  const Softmax formula{std::min(1 / settings.temperature, most), settings.logarithm};
  Inputs inputs;
  const SegmentedSoftmax job{
      formula,
      dtype_of(x),
      Pass,
      x.numel() / (length * inner),
      inner,
      static_cast<int>(length),
      settings.bounds.defined() ? static_cast<int>(settings.bounds.numel() - 1) : 1,
      static_cast<const int32_t*>(inputs.dense(settings.bounds)),
      {inputs.aligned_like(model, x), inputs.aligned_like(model, tangent)},
      inputs.aligned_like(model, grad_y),
      target_of(results[0]),
      target_of(results[1])};
  run_on_device_of(x, job);
  return results;
}

Tensor forward(const Tensor& x, const Tensor& bounds, int64_t dim, int64_t groups,
               double temperature, bool logarithm) {
  Checks("_segmented_softmax").that(dim < 0, "expected a negative dim, but got ", dim);
  return evaluate<0>(x, {bounds, dim, groups, temperature, logarithm}, 0b01)[0];
}

Tensor backward(const Tensor& grad_y, const Tensor& x, const Tensor& bounds, int64_t dim,
                int64_t groups, double temperature, bool logarithm, int64_t /*wanted*/) {
  return evaluate<1>(x, {bounds, dim, groups, temperature, logarithm}, 0b10, grad_y)[1];
}

Tensors double_backward(const Tensor& grad_grad_x, const Tensor& grad_y, const Tensor& x,
                        const Tensor& bounds, int64_t dim, int64_t groups, double temperature,
                        bool logarithm, int64_t wanted) {
  return evaluate<2>(x, {bounds, dim, groups, temperature, logarithm}, wanted, grad_y, grad_grad_x);
}

Tensors call_fused(const Tensor& x, const Settings& settings) {
  static const Call fused("_segmented_softmax");
  // Counted from the end, the dimension stays the same when vmap adds one in front.
  return fused(x, settings.bounds, settings.checked_dim(x) - x.dim(), settings.groups,
               settings.temperature, settings.logarithm);
}

Tensors softmax(const Tensor& x, int64_t dim, int64_t groups, double temperature) {
  return call_fused(x, {{}, dim, groups, temperature, false});
}

Tensors tree_softmax(const Tensor& x, const Tensor& bounds, int64_t dim, double temperature,
                     bool log) {
  Checks("tree_softmax").rank("bounds", bounds, 1, 1, "[groups + 1]");
  return call_fused(x, {bounds, dim, 1, temperature, log});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define(library,
         "_segmented_softmax(Tensor x, Tensor? bounds, int dim, int groups, float temperature, "
         "bool log) -> Tensor y",
         forward, reference)
      .broadcasting(1, 1)
      .backward(backward, 1)
      .double_backward(double_backward);
  define_composite(library,
                   "softmax(Tensor x, int dim, int groups=1, float temperature=1.0) -> Tensor",
                   softmax);
  define_composite(library,
                   "tree_softmax(Tensor x, Tensor bounds, int dim, float temperature=1.0, bool "
                   "log=False) -> Tensor",
                   tree_softmax);
}

}  // namespace torchops
