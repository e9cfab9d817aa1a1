// Darknet's element-wise layers: checks and registration.

#include <ATen/ops/hardshrink.h>

#include "core/pointwise_operator.h"
#include "darknet/elementwise_math.h"

namespace torchops {
namespace {

using Name = std::string_view;

struct Named {
  const char* name;
  const Tensor& tensor;
  bool optional = false;
};

// All must be like the first.
Checks check_alike(const char* op, std::initializer_list<Named> operands) {
  const Checks check(op);
  const Named& first = *operands.begin();
  for (const Named& operand : operands) {
    if (!operand.optional) check.floating(operand.name, operand.tensor);
    check.like(operand.name, operand.tensor, first.name, first.tensor);
  }
  return check;
}

template <class F>
F activating(const Checks& check, Name activation) {
  F formula{};
  formula.activation = activation_named(check, activation);
  return formula;
}

Plan<Affine> channel_affine(const Tensor& x, const Tensor& scale, const Tensor& bias,
                            Name activation) {
  constexpr Checks check("channel_affine");
  check_channels(check, x, {{"scale", scale}, {"bias", bias}});
  auto formula = activating<Affine>(check, activation);
  formula.absent_scale = scale.defined() ? 0 : 1;
  return {formula, Channels::second};
}

Plan<Gated> gated(const Tensor& x, const Tensor& gate, Name activation) {
  constexpr Checks check("scale_channels");
  check.image("x", x);
  check.rank("gate", gate, 4, 4, "[B, C, 1, 1] or [B, 1, H, W]");
  const c10::SymIntArrayRef sizes = x.sym_sizes();
  const bool per_channel =
      gate.sym_size(2) == 1 && gate.sym_size(3) == 1 && gate.sym_size(1) == sizes[1];
  if (per_channel) {
    check.shape("gate", gate, {sizes[0], sizes[1], 1, 1}, "[B, C, 1, 1]");
  } else {
    check.shape("gate", gate, {sizes[0], 1, sizes[2], sizes[3]}, "[B, C, 1, 1], or [B, 1, H, W]");
  }
  check.dtype("gate", gate, {x.scalar_type()});
  return {activating<Gated>(check, activation),
          per_channel ? Channels::of_each_sample : Channels::pixels};
}

Plan<ActivatedProduct> sam(const Tensor& x, const Tensor& gate, Name activation) {
  return {activating<ActivatedProduct>(check_alike("sam", {{"x", x}, {"gate", gate}}), activation)};
}

Plan<ActivatedSum> activated_sum(const Tensor& a, const Tensor& b, const Tensor& c,
                                 Name activation) {
  return {activating<ActivatedSum>(
      check_alike("add_activate", {{"a", a}, {"b", b}, {"c", c, true}}), activation)};
}

void check_shortcut(const Tensor& x, const Tensor& source) {
  constexpr Checks check("shortcut");
  check.image("x", x);
  check.rank("source", source, 4, 4, "[B, C, H, W]");
  check.shape("source", source,
              {x.sym_size(0), source.sym_size(1), source.sym_size(2), source.sym_size(3)},
              "[B, C, H, W]");
  check.dtype("source", source, {x.scalar_type()});
}

Plan<PaddedSum> padded_sum(const Tensor& x, const Tensor& source, Name activation) {
  constexpr Checks check("shortcut");
  check_shortcut(x, source);
  check.shape("source", source,
              {x.sym_size(0), source.sym_size(1).min(x.sym_size(1)), x.sym_size(2), x.sym_size(3)},
              "[B, at most C, H, W]");
  return {activating<PaddedSum>(check, activation), Channels::padded};
}

Plan<ActivateMultiply> activate_multiply(const Tensor& a, const Tensor& b, Name activation) {
  return {activating<ActivateMultiply>(check_alike("activate_multiply", {{"a", a}, {"b", b}}),
                                       activation)};
}

Plan<SumOfProducts> sum_of_products(const Tensor& a1, const Tensor& a2, const Tensor& b1,
                                    const Tensor& b2) {
  check_alike("sum_of_products", {{"a1", a1}, {"a2", a2}, {"b1", b1}, {"b2", b2}});
  return {};
}

Plan<WeightedSum> weighted_sum(const Tensor& a, const Tensor& b, const Tensor& s) {
  check_alike("weighted_sum", {{"a", a}, {"b", b, true}, {"s", s}});
  return {{{}, b.defined()}};
}

Plan<ScaleAdd> scale_add(const Tensor& x, double alpha, double beta) {
  check_alike("scale_add", {{"x", x}});
  return {{{}, alpha, beta}};
}

Plan<ScaleAdd> scale(const Tensor& x, double alpha) { return scale_add(x, alpha, -0.0); }

Plan<Suppress> suppress(const Tensor& x, double alpha) {
  check_alike("suppress", {{"x", x}});
  return {{{}, std::fmax(std::abs(alpha), 0)}};
}

Plan<MaskFill> fill_like_mask(const Tensor& x, const Tensor& mask, double mask_value,
                              double value) {
  check_alike("mask_fill", {{"x", x}, {"mask", mask}});
  with_storage(dtype_of(mask),
               [&](auto type) { mask_value = widen(narrow<decltype(type)>(mask_value)); });
  return {{{}, mask_value, value}};
}

template <class F>
Plan<F> error(const Tensor& prediction, const Tensor& truth) {
  const char* name = std::is_same_v<F, L2Error>         ? "l2_error"
                     : std::is_same_v<F, SmoothL1Error> ? "smooth_l1_error"
                                                        : "cross_entropy_error";
  check_alike(name, {{"prediction", prediction}, {"truth", truth}});
  return {};
}

// A plain sum saves nothing and has a free backward.
Tensor add_activate(const Tensor& a, const Tensor& b, const Tensor& c, Name activation) {
  static const Call fused("_add_activate");
  const bool plain = activated_sum(a, b, c, activation).formula.activation == Activation::linear;
  if (plain && !c.defined()) return a.add(b);
  return fused(a, b, c, std::string(activation))[0];
}

// A small product without an activation. In these layouts, ATen's result lies as ours would.
template <auto Check>
Tensor small_product(const Tensor& x, const Tensor& gate, Name activation) {
  constexpr int64_t kSmallOnCpu = 1 << 12;
  const bool suits = activation == "linear" && x.defined() && gate.defined() &&
                     x.device() == gate.device() &&
                     x.sym_numel().maybe_as_int().value_or(INT64_MAX) <=
                         (x.is_cpu() ? kSmallOnCpu : kSmallSweep) &&
                     (x.is_contiguous(x.suggest_memory_format()) || has_turned_planes(x));
  if (!suits) return {};
  Check(x, gate, activation);
  return x.mul(gate);
}

// For the gate's gradient, ATen would take two more launches on a GPU, and round 16-bit products.
Tensor small_gated(const Tensor& x, const Tensor& gate, Name activation) {
  const bool suits = x.defined() && x.is_cpu() && (x.element_size() > 2 || !may_be_recorded(gate));
  return suits ? small_product<gated>(x, gate, activation) : Tensor();
}

// With nothing to fuse or to convert, ATen's product already runs at the speed of a CPU's memory,
// and in float64 of a GPU's. Under vmap, joining and parting small batches would cost more than it.
Tensor scale_channels(const Tensor& x, const Tensor& gate, Name activation) {
  static const Call fused("_scale_channels");
  const bool recorded = may_be_recorded(x) || may_be_recorded(gate);
  const bool mapped = x.key_set().has(c10::DispatchKey::FuncTorchBatched);
  const bool streams = x.scalar_type() == (x.is_cpu() ? real_type(x) : at::kDouble);
  const bool suits_aten =
      (mapped && x.sym_numel().maybe_as_int().value_or(INT64_MAX) <= kSmallSweep) ||
      (!recorded && streams && (mapped || x.is_contiguous(x.suggest_memory_format())));
  if (suits_aten && gated(x, gate, activation).formula.activation == Activation::linear)
    return x.mul(gate);
  return fused(x, gate, std::string(activation))[0];
}

// The largest number of that type below the limit, which is not negative.
double number_below(double limit, DType dtype) {
  double below = -1;
  with_storage(dtype, [&](auto type) {
    using T = decltype(type);
    const auto bound = static_cast<RealOf<T>>(limit);
    T nearest = narrow<T>(bound);
    if (bound == 0) return;
    if constexpr (sizeof(T) == 2) {
      if (widen(nearest) >= bound) --nearest.bits;
    } else {
      nearest = std::nextafter(nearest, T{0});
    }
    below = widen(nearest);
  });
  return below;
}

// On a GPU, ATen's hardshrink is as fast. On a CPU it is slower in 16 bits, and the gradient that
// it gives a NaN depends on the place.
Tensor shrunk_on_gpu(const Tensor& x, double alpha) {
  if (!x.defined() || !x.is_cuda()) return {};
  return at::hardshrink(x, number_below(suppress(x, alpha).formula.limit, dtype_of(x)));
}

// The cells that a shortcut pairs: every few of the larger image, and all of the smaller.
Tensor paired_cells(Tensor image, c10::SymIntArrayRef other) {
  const c10::SymDimVector own(image.sym_sizes());
  image = image.narrow_symint(1, 0, own[1].min(other[1]));
  for (const int dim : {2, 3}) {
    const SymInt step = (own[dim] / other[dim].max(1)).max(1);
    image = image.slice_symint(dim, 0, own[dim].min(other[dim]) * step, step);
  }
  return image;
}

void check_alignment(const Tensor& x, const std::vector<SymInt>& sizes) {
  constexpr Checks check("shortcut");
  check.image("source", x);
  check.that(sizes.size() == 4 && sizes[0] == x.sym_size(0),
             "expected source with the batch of x, ", c10::SymIntArrayRef(sizes), ", but got ",
             x.sym_sizes());
}

// x on a grid of other sizes, with zeros where it has nothing. Its transpose is the way back.
Tensor align(const Tensor& x, const std::vector<SymInt>& sizes) {
  check_alignment(x, sizes);
  Tensor y = has_turned_planes(x) ? empty_turned(sizes, x.options())
                                  : empty(sizes, x.options(), x.suggest_memory_format());
  if (y.is_meta()) return y;
  const Tensor paired = paired_cells(y, x.sym_sizes());
  if (paired.numel() < y.numel()) y.zero_();
  paired.copy_(paired_cells(x, sizes));
  return y;
}

Tensor align_reference(const Tensor& x, const std::vector<SymInt>& sizes) {
  check_alignment(x, sizes);
  Tensor y = x.new_zeros_symint(sizes);
  paired_cells(y, x.sym_sizes()).copy_(paired_cells(x, sizes));
  return y;
}

Tensor shortcut(const Tensor& x, const Tensor& source, Name activation) {
  static const Call aligned("_align");
  static const Call padded("_padded_sum");
  constexpr Checks check("shortcut");
  check_shortcut(x, source);
  activation_named(check, activation);
  const auto ratio = [&](int dim) {
    return x.sym_size(dim).max(source.sym_size(dim)) /
           x.sym_size(dim).min(source.sym_size(dim)).max(1);
  };
  const bool same = x.sym_sizes() == source.sym_sizes();
  check.that(
      x.sym_sizes().slice(2) == source.sym_sizes().slice(2) ||
          (ratio(2) == ratio(3) && (ratio(2) == 1 || (x.sym_size(2) < source.sym_size(2)) ==
                                                         (x.sym_size(3) < source.sym_size(3)))),
      "expected a source whose height and width have the same ratio to those of x, ", x.sym_sizes(),
      ", but got ", source.sym_sizes());
  if (same) return add_activate(x, source, {}, activation);
  c10::SymDimVector sizes(x.sym_sizes());
  sizes[1] = sizes[1].min(source.sym_size(1));
  const Tensor paired =
      source.sym_sizes().equals(sizes) ? source : aligned(source, c10::SymIntArrayRef(sizes))[0];
  return sizes[1] == x.sym_size(1) ? add_activate(x, paired, {}, activation)
                                   : padded(x, paired, std::string(activation))[0];
}

Tensor mask_fill(const Tensor& x, const Tensor& mask, const at::Scalar& mask_value,
                 const std::optional<at::Scalar>& value) {
  static const Call fused("_mask_fill");
  constexpr Checks check("mask_fill");
  check.floating("x", x);
  check.rank("mask", mask, x.dim(), x.dim(), "x's");
  check.shape("mask", mask, x.sym_sizes(), "x's");
  const double filling = value.value_or(mask_value).toDouble();
  // The backward would read a float64 mask again, which takes longer than to make one of flags.
  const bool wide = x.scalar_type() == at::kDouble && may_be_recorded(x);
  if (mask.scalar_type() == x.scalar_type() && !wide)
    return fused(x, mask.detach(), mask_value.toDouble(), filling)[0];
  return at::where(mask.eq(mask_value), filling, x);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  const auto activated = [](const char* arguments) {
    return std::string(arguments) + R"(, str activation="linear") -> Tensor y)";
  };
  define_pointwise(library, "channel_affine",
                   activated("(Tensor x, Tensor? scale=None, Tensor? bias=None"), channel_affine)
      .batching(1);
  define_pointwise(library, "_scale_channels",
                   "(Tensor x, Tensor gate, str activation) -> Tensor y", gated)
      .trying_first(small_gated)
      .batching(2);
  define_composite(library, ("scale_channels" + activated("(Tensor x, Tensor gate")).c_str(),
                   scale_channels)
      .promoting({"x", "gate"});
  define_pointwise(library, "sam", activated("(Tensor x, Tensor gate"), sam)
      .trying_first(small_product<sam>)
      .promoting({"x", "gate"});
  define_pointwise(library, "activate_multiply", "(Tensor a, Tensor b, str activation) -> Tensor y",
                   activate_multiply)
      .promoting({"a", "b"});
  define_pointwise(library, "sum_of_products",
                   "(Tensor a1, Tensor a2, Tensor b1, Tensor b2) -> Tensor y", sum_of_products)
      .promoting({"a1", "a2", "b1", "b2"});
  define_pointwise(library, "weighted_sum", "(Tensor a, Tensor? b, Tensor s) -> Tensor y",
                   weighted_sum)
      .promoting({"a", "b", "s"});
  define_pointwise(library, "suppress", "(Tensor x, float alpha) -> Tensor y", suppress)
      .trying_first(shrunk_on_gpu);

  const char* of_error = "(Tensor prediction, Tensor truth) -> (Tensor error, Tensor delta)";
  define_pointwise(library, "l2_error", of_error, error<L2Error>)
      .promoting({"prediction", "truth"});
  define_pointwise(library, "smooth_l1_error", of_error, error<SmoothL1Error>)
      .promoting({"prediction", "truth"});
  define_pointwise(library, "cross_entropy_error", of_error, error<CrossEntropyError>)
      .promoting({"prediction", "truth"});

  define_pointwise(library, "_scale", "(Tensor x, float alpha) -> Tensor y", scale)
      .transposed_by("_scale");
  define_pointwise(library, "scale_add", "(Tensor x, float alpha, float beta) -> Tensor y",
                   scale_add)
      .transposed_by("_scale");

  define_pointwise(library, "_add_activate",
                   "(Tensor a, Tensor b, Tensor? c, str activation) -> Tensor y", activated_sum)
      .sharing_gradient("a", {"b", "c"});
  define_composite(library,
                   ("add_activate" + activated("(Tensor a, Tensor b, Tensor? c=None")).c_str(),
                   add_activate)
      .promoting({"a", "b", "c"});
  define_pointwise(library, "_padded_sum", "(Tensor x, Tensor source, str activation) -> Tensor y",
                   padded_sum)
      .batching(2);
  const Definition aligning =
      define(library, "_align(Tensor x, SymInt[] y_size) -> Tensor", align, align_reference);
  define(library, "_align_back(Tensor y, SymInt[] x_size) -> Tensor", align, align_reference)
      .transposed_by("_align");
  aligning.transposed_by("_align_back");
  define_composite(library, ("shortcut" + activated("(Tensor x, Tensor source")).c_str(), shortcut)
      .promoting({"x", "source"});

  define_pointwise(library, "_mask_fill",
                   "(Tensor x, Tensor mask, float mask_value, float value) -> Tensor y",
                   fill_like_mask);
  define_composite(
      library, "mask_fill(Tensor x, Tensor mask, Scalar mask_value, Scalar? value=None) -> Tensor",
      mask_fill);
}

}  // namespace torchops
