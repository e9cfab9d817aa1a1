// Max pooling: the public operators, and the fused ones that they call.
#include <ATen/ops/where.h>

#include "core/sweep_layout.h"
#include "pooling/reference.h"

namespace torchops {
namespace {

namespace reference = pooling_reference;
using Sizes = std::vector<SymInt>;

constexpr Checks check("max_pool");

// The window and shapes of one call of a fused operator. `model` gives the type and the layout.
class Pooling {
 public:
  Pooling(const Ints& packed, c10::SymIntArrayRef input_sizes, const Tensor& model)
      : window(check, packed), input_sizes(input_sizes), format(model.suggest_memory_format()) {
    const size_t rank = window.dimensions() + 2;
    check.that(input_sizes.size() == rank && model.dim() == static_cast<int64_t>(rank), "expected ",
               rank, " dimensions, but got ", input_sizes, " and ", model.sym_sizes());
    output_sizes = window.output_sizes(input_sizes);
  }

  void check_offsets(const Tensor& offsets) const {
    check.rank("offsets", offsets, 3, 5, "the output's");
    check.shape("offsets", offsets, output_sizes, "the output's");
    check.dtype("offsets", offsets, {window.offset_type()});
  }

  Pool describe(const Tensor& typed) const {
    return window.describe(dtype_of(typed), C10_AS_INTARRAYREF_SLOW(input_sizes),
                           C10_AS_INTARRAYREF_SLOW(output_sizes),
                           format != at::MemoryFormat::Contiguous);
  }

  // `input` and `output` are absent for ties="first".
  PoolSelection selection(Inputs& inputs, const Tensor& typed, const Tensor& offsets,
                          const Tensor& input, const Tensor& output) const {
    return {describe(typed), inputs.aligned(offsets, format), inputs.aligned(input, format),
            inputs.aligned(output, format)};
  }

  void check_selection(const Tensor& values, const Tensor& offsets, const Tensor& input,
                       const Tensor& output) const {
    check.floating("the gradient", values);
    check_offsets(offsets);
    check.that(input.defined() == output.defined(), "expected both input and output");
    check.shape("input", input, input_sizes, "the gradient's");
    check.shape("output", output, output_sizes, "the offsets'");
    check.dtype("input", input, {values.scalar_type()});
    check.dtype("output", output, {values.scalar_type()});
  }

  Window window;
  c10::SymDimVector input_sizes, output_sizes;
  at::MemoryFormat format;
};

bool needs_kernel(const Tensor& result) { return !result.is_meta() && result.numel() > 0; }

// A narrow volume that needs a copy anyway is pooled sooner on a CPU with its channels last.
bool suits_channels_last(const Tensor& input, at::MemoryFormat format) {
  constexpr int64_t kLeastChannels = 32, kWidest = 32;
  return input.is_cpu() && input.dim() == 5 && format == at::MemoryFormat::Contiguous &&
         !input.is_contiguous() && input.size(1) >= kLeastChannels && input.size(4) <= kWidest;
}

// NOLINTNEXTLINE(misc-no-recursion)
Tensors forward(const Tensor& input, const Ints& window, bool with_offsets) {
  check.floating("input", input);
  const Pooling pooling(window, input.sym_sizes(), input);
  if (suits_channels_last(input, pooling.format)) {
    Tensors results =
        forward(dense_in(input, at::MemoryFormat::ChannelsLast3d), window, with_offsets);
    for (Tensor& each : results) each = each.defined() ? dense_in(each, pooling.format) : each;
    return results;
  }
  const Tensor output = empty(pooling.output_sizes, input.options(), pooling.format);
  const Tensor offsets =
      with_offsets ? empty(pooling.output_sizes,
                           input.options().dtype(pooling.window.offset_type()), pooling.format)
                   : Tensor();
  if (needs_kernel(output)) {
    Inputs inputs;
    run_on_device_of(input,
                     PoolForward{pooling.describe(input), inputs.aligned(input, pooling.format),
                                 target_of(output), target_of(offsets)});
  }
  return {output, offsets};
}

Tensor scatter_any(const Tensor& values, const Tensor& offsets, c10::SymIntArrayRef input_sizes,
                   const Tensor& input, const Tensor& output, const Ints& window) {
  check.rank("offsets", offsets, 3, 5, "the output's");
  const Pooling pooling(window, input_sizes, offsets);
  pooling.check_selection(values, offsets, input, output);
  check.shape("grad_output", values, pooling.output_sizes, "the output's");
  Tensor result = empty(input_sizes, values.options(), pooling.format);
  if (needs_kernel(result)) {
    Inputs inputs;
    run_on_device_of(values,
                     PoolScatter{pooling.selection(inputs, values, offsets, input, output),
                                 inputs.aligned(values, pooling.format), target_of(result)});
  }
  return result;
}

Tensor gather_ties(const Tensor& values, const Tensor& input, const Tensor& output,
                   const Tensor& offsets, const Ints& window) {
  check.rank("offsets", offsets, 3, 5, "the output's");
  const Pooling pooling(window, values.sym_sizes(), offsets);
  pooling.check_selection(values, offsets, input, output);
  Tensor result = empty(pooling.output_sizes, values.options(), pooling.format);
  if (needs_kernel(result)) {
    Inputs inputs;
    // Each window reads one value, so a copy would take longer than the whole gather.
    const auto placement =
        input.defined() ? std::nullopt : placement_of(values, pooling.format, values.numel());
    const bool even = placement && placement->spacing.is_even();
    run_on_device_of(
        values, PoolGather{pooling.selection(inputs, values, offsets, input, output),
                           even ? inputs.as_is(values) : inputs.aligned(values, pooling.format),
                           target_of(result), 1, even ? placement->spacing.steps[0] : 1});
  }
  return result;
}

Tensor indices(const Tensor& offsets, const Sizes& input_size, const Ints& window) {
  const Pooling pooling(window, input_size, offsets);
  pooling.check_offsets(offsets);
  Tensor result = empty(pooling.output_sizes, offsets.options().dtype(at::kLong), pooling.format);
  if (needs_kernel(result)) {
    Inputs inputs;
    const int64_t plane = c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(input_size).slice(2));
    run_on_device_of(offsets, PoolGather{pooling.selection(inputs, {}, offsets, {}, {}), nullptr,
                                         target_of(result), plane});
  }
  return result;
}

Tensor gather(const Tensor& input, const Tensor& offsets, const Ints& window) {
  return gather_ties(input, {}, {}, offsets, window);
}

Tensor scatter(const Tensor& grad_output, const Tensor& offsets, const Sizes& input_size,
               const Ints& window) {
  return scatter_any(grad_output, offsets, input_size, {}, {}, window);
}

Tensors forward_ties(const Tensor& input, const Ints& window) {
  return forward(input, window, true);
}

Tensor scatter_ties(const Tensor& grad_output, const Tensor& input, const Tensor& output,
                    const Tensor& offsets, const Ints& window) {
  check.floating("input", input);
  return scatter_any(grad_output, offsets, input.sym_sizes(), input, output, window);
}

Tensors forward_reference(const Tensor& input, const Ints& packed, bool /*with_offsets*/) {
  const Window window(check, packed);
  const Tensor offsets = reference::find_maxima(input, window).second;
  return {reference::gather(input, offsets, window), offsets};
}

Tensors forward_ties_reference(const Tensor& input, const Ints& packed) {
  const Window window(check, packed);
  const auto [maxima, offsets] = reference::find_maxima(input, window);
  // The derivative is that of the sum of the ties, and the value that of one of them. For a maximum
  // that is not finite, the sum has that value already.
  const auto sum_of_ties = [&, &maxima = maxima, &offsets = offsets](const Tensor& values) {
    return reference::gather_ties(values, input, maxima, offsets, window);
  };
  const Tensor change = at::where(input.isfinite(), input.sub(input.detach()), 0);
  const Tensor output =
      at::where(maxima.isfinite(), maxima.add(sum_of_ties(change)), sum_of_ties(input));
  return {output, offsets};
}

Tensor indices_reference(const Tensor& offsets, const Sizes& input_size, const Ints& window) {
  return reference::indices(offsets, input_size, Window(check, window));
}

Tensor gather_reference(const Tensor& input, const Tensor& offsets, const Ints& window) {
  return reference::gather(input, offsets, Window(check, window));
}

Tensor scatter_reference(const Tensor& grad_output, const Tensor& offsets, const Sizes& input_size,
                         const Ints& window) {
  return reference::scatter(grad_output, offsets, input_size, Window(check, window));
}

Tensor gather_ties_reference(const Tensor& values, const Tensor& input, const Tensor& output,
                             const Tensor& offsets, const Ints& window) {
  return reference::gather_ties(values, input, output, offsets, Window(check, window));
}

// A user's call, with its tensors raised to the batched form of the fused operators. Only in two
// dimensions can PyTorch tell that the channels of [B, C, L] come last.
class Request {
 public:
  Request(const Checks& check, const Tensor& input, const Window& window, std::string_view ties)
      : all_ties(ties == "all"),
        flat_(window.dimensions() == 1 && input.dim() > 1 && !input.is_contiguous() &&
              input.sym_stride(-2) < input.sym_stride(-1)),
        unbatched_(input.dim() == window.dimensions() + 1) {
    constexpr const char* kLayouts[] = {"[B, C, L] or [C, L]", "[B, C, H, W] or [C, H, W]",
                                        "[B, C, D, H, W] or [C, D, H, W]"};
    check.floating("input", input);
    check.rank("input", input, window.dimensions() + 1, window.dimensions() + 2,
               kLayouts[window.dimensions() - 1]);
    check.that(all_ties || ties == "first", R"(expected ties to be "first" or "all", but got ")",
               ties, '"');
    output_sizes = window.output_sizes(input.sym_sizes());
    packed = (flat_ ? window.raised() : window).packed();
  }

  Tensor raise(const Tensor& tensor) const {
    const Tensor batched = unbatched_ ? tensor.unsqueeze(0) : tensor;
    return flat_ ? batched.unsqueeze(2) : batched;
  }

  Tensor lower(const Tensor& tensor) const {
    const Tensor spatial = flat_ ? tensor.squeeze(2) : tensor;
    return unbatched_ ? spatial.squeeze(0) : spatial;
  }

  bool all_ties;
  Ints packed;
  c10::SymDimVector output_sizes;

 private:
  bool flat_, unbatched_;
};

template <int Dimensions, bool WithIndices>
Tensors max_pool(const Tensor& input, const Ints& kernel_size, const Ints& stride,
                 const Ints& padding, const Ints& dilation, bool ceil_mode, std::string_view ties) {
  static const Call first("_max_pool");
  static const Call all("_max_pool_ties");
  static const Call to_indices("_max_pool_indices");
  constexpr Checks named(Dimensions == 1   ? "max_pool1d"
                         : Dimensions == 2 ? "max_pool2d"
                                           : "max_pool3d");
  const Request request(
      named, input, Window(named, Dimensions, kernel_size, stride, padding, dilation, ceil_mode),
      ties);
  const Tensor raised = request.raise(input);
  // A program that is being traced may be trained later.
  const bool recorded = may_be_recorded(input) || input.key_set().has(c10::DispatchKey::Python);
  const Tensors found = request.all_ties ? all(raised, request.packed)
                                         : first(raised, request.packed, recorded || WithIndices);
  if (!WithIndices) return {request.lower(found[0])};
  return {request.lower(found[0]),
          request.lower(to_indices(found[1], raised.sym_sizes(), request.packed)[0])};
}

Tensor max_pool_grad_grad(const Tensor& input, const Tensor& output, const Tensor& grad_grad_input,
                          const Ints& kernel_size, const Ints& stride, const Ints& padding,
                          const Ints& dilation, bool ceil_mode, std::string_view ties) {
  static const Call find("_max_pool");
  static const Call first("_max_pool_gather");
  static const Call all("_max_pool_gather_ties");
  constexpr Checks named("max_pool_grad_grad");
  const auto dimensions = static_cast<int64_t>(kernel_size.size());
  named.that(dimensions >= 1 && dimensions <= 3,
             "expected a kernel_size of 1 to 3 values, but got ", at::IntArrayRef(kernel_size));
  const Request request(named, input,
                        Window(named, static_cast<int>(dimensions), kernel_size, stride, padding,
                               dilation, ceil_mode),
                        ties);
  named.shape("output", output, request.output_sizes, "the pooled input");
  named.dtype("output", output, {input.scalar_type()});
  named.floating("grad_grad_input", grad_grad_input);
  named.like("grad_grad_input", grad_grad_input, "input", input);
  const Tensor raised = request.raise(input.detach());
  const Tensor values = request.raise(grad_grad_input);
  const Tensors found = find(raised, request.packed, true);
  return request.lower(request.all_ties ? all(values, raised, found[0], found[1], request.packed)[0]
                                        : first(values, found[1], request.packed)[0]);
}

template <int Dimensions>
void define_public(torch::Library& library) {
  const std::string list = c10::str("int[", Dimensions, "] ");
  const std::string name = c10::str("max_pool", Dimensions, "d");
  const std::string arguments =
      c10::str("(Tensor input, ", list, "kernel_size, ", list, "stride=[], ", list, "padding=0, ",
               list, R"(dilation=1, bool ceil_mode=False, *, str ties="first"))");
  define_composite(library, (name + arguments + " -> Tensor").c_str(), max_pool<Dimensions, false>);
  define_composite(library, (name + "_with_indices" + arguments + " -> (Tensor, Tensor)").c_str(),
                   max_pool<Dimensions, true>);
}

// A single number serves every dimension of a batched input.
Tensor max_pool_grad_grad_of_number(const Tensor& input, const Tensor& output,
                                    const Tensor& grad_grad_input, int64_t kernel_size,
                                    const Ints& stride, const Ints& padding, const Ints& dilation,
                                    bool ceil_mode, std::string_view ties) {
  Checks("max_pool_grad_grad")
      .rank("input", input, 3, 5, "[B, C, ...], or else a tuple as kernel_size");
  return max_pool_grad_grad(input, output, grad_grad_input, Ints(input.dim() - 2, kernel_size),
                            stride, padding, dilation, ceil_mode, ties);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define_public<1>(library);
  define_public<2>(library);
  define_public<3>(library);
  const std::string operands = "(Tensor input, Tensor output, Tensor grad_grad_input, ";
  const std::string settings =
      R"( kernel_size, int[1] stride=[], int[1] padding=0, int[1] dilation=1, bool ceil_mode=False, *, str ties="first") -> Tensor)";
  define_composite(library, ("max_pool_grad_grad" + operands + "int[]" + settings).c_str(),
                   max_pool_grad_grad)
      .promoting({"input", "output", "grad_grad_input"});
  define_composite(library, ("max_pool_grad_grad.number" + operands + "int" + settings).c_str(),
                   max_pool_grad_grad_of_number)
      .promoting({"input", "output", "grad_grad_input"});

  define(library, "_max_pool_indices(Tensor offsets, SymInt[] input_size, int[] window) -> Tensor",
         indices, indices_reference);
  const Definition gathering = define(
      library, "_max_pool_gather(Tensor input, Tensor offsets, int[] window) -> Tensor output",
      gather, gather_reference);
  define(
      library,
      "_max_pool(Tensor input, int[] window, bool with_offsets) -> (Tensor output, Tensor offsets)",
      forward, forward_reference)
      .batching(1)
      .backward(
          "_max_pool_backward(Tensor grad_output, Tensor offsets, SymInt[] input_size, int[] "
          "window) -> Tensor grad_input",
          scatter, scatter_reference)
      .transposed_by("_max_pool_gather");
  gathering.transposed_by("_max_pool_backward");

  const Definition gathering_ties = define(library,
                                           "_max_pool_gather_ties(Tensor values, Tensor input, "
                                           "Tensor output, Tensor offsets, int[] window) -> Tensor",
                                           gather_ties, gather_ties_reference);
  define(library, "_max_pool_ties(Tensor input, int[] window) -> (Tensor output, Tensor offsets)",
         forward_ties, forward_ties_reference)
      .batching(1)
      .backward(
          "_max_pool_ties_backward(Tensor grad_output, Tensor input, Tensor output, Tensor "
          "offsets, int[] window) -> Tensor grad_input",
          scatter_ties)
      .transposed_by("_max_pool_gather_ties");
  gathering_ties.transposed_by("_max_pool_ties_backward");
}

}  // namespace torchops
