// warp: checks, reference and registration.
#include "gauss_newton/warp.h"

#include "gauss_newton/scatter_buffer.h"

namespace torchops {
namespace {

constexpr Checks check("warp");

struct Operands {
  Tensor input, index, weight;
};

// Returns the output's sizes.
c10::SymDimVector check_operands(const Operands& operands) {
  const auto& [input, index, weight] = operands;
  check.floating("input", input);
  check.rank("input", input, 2, 3, "[M, C] or [B, M, C]");
  const bool batched = input.dim() == 3;
  const char* layout = batched ? "[B, N, T]" : "[N, T]";
  check.rank("index", index, input.dim(), input.dim(), layout);
  check.dtype("index", index, {at::kInt, at::kLong});
  if (batched)
    check.shape("index", index, {input.sym_size(0), index.sym_size(1), index.sym_size(2)}, layout);
  check.floating("weight", weight);
  check.shape("weight", weight, index.sym_sizes(), layout);
  check.parameter_dtype("weight", weight, input);
  TORCH_CHECK_INDEX(input.sym_size(-2) != 0 || index.sym_numel() == 0,
                    "warp: index is not empty, but input has no rows");
  c10::SymDimVector sizes(index.sym_sizes());
  sizes.back() = input.sym_size(-1);
  return sizes;
}

Tensor reference(const Tensor& input, const Tensor& index, const Tensor& weight) {
  c10::SymDimVector sizes = check_operands({input, index, weight});
  const at::ScalarType real = real_type(input);
  const Tensor rows = index.flatten(-2, -1).unsqueeze(-1).to(at::kLong);
  sizes[sizes.size() - 2] = rows.sym_size(-2);
  const Tensor taps = cast(input, real)
                          .gather(-2, rows.expand_symint(sizes))
                          .unflatten_symint(-2, {index.sym_size(-2), index.sym_size(-1)});
  return taps.mul(cast(weight, real).unsqueeze(-1)).sum(-2).to(input.scalar_type()).contiguous();
}

bool is_empty(const Operands& operands) {
  return operands.index.numel() == 0 || operands.input.numel() == 0;
}

Warp describe(Inputs& inputs, const Operands& operands, const Operands* tangents,
              bool allows_gaps) {
  const auto& [input, index, weight] = operands;
  const Operands& along = tangents != nullptr ? *tangents : Operands{};
  const int64_t channels = input.size(-1);
  // A copy pays only if it lets kernels read whole vectors, and most rows are read.
  const bool sparse = index.numel() < input.numel() / channels;
  const bool in_place = allows_gaps && tangents == nullptr && !input.is_contiguous() &&
                        (sparse || (input.is_cpu() && input.stride(-1) == 1));
  Warp warp{dtype_of(input),
            dtype_of(weight),
            tangents != nullptr,
            index.scalar_type() == at::kLong,
            input.dim() == 3 ? input.size(0) : 1,
            input.size(-2),
            channels,
            index.size(-2),
            index.size(-1),
            in_place ? Input{inputs.as_is(input)} : inputs.aligned(input, along.input),
            inputs.dense(index),
            inputs.aligned(weight, along.weight),
            {input.size(-2) * channels, channels, 1},
            in_place};
  if (in_place)
    std::copy(input.strides().rbegin(), input.strides().rend(), std::rbegin(warp.input_strides));
  return warp;
}

Tensor forward_pass(const Operands& operands, const Operands* tangents = nullptr) {
  const c10::SymDimVector sizes = check_operands(operands);
  Tensor output = empty(sizes, operands.input.options());
  if (output.is_meta()) return output;
  if (is_empty(operands)) return output.zero_();
  Inputs inputs;
  run_on_device_of(output, WarpForward{describe(inputs, operands, tangents, /*allows_gaps=*/true),
                                       target_of(output)});
  return output;
}

Tensors backward_pass(const Tensor& grad_output, const Operands& operands, int64_t wanted,
                      const Operands* tangents = nullptr) {
  const auto& [input, index, weight] = operands;
  check.shape("grad_output", grad_output, check_operands(operands), "[..., N, C]");
  check.dtype("grad_output", grad_output, {input.scalar_type()});
  if (input.is_meta()) return gradients_for({input, weight}, wanted);
  if (is_empty(operands) || !grad_output.defined())
    return zeroed(gradients_for({input, weight}, wanted));
  const int64_t channels = input.size(-1);
  const ScatterBuffer scatter(input, wants(wanted, 0), input.numel() / channels, channels,
                              index.numel());
  const Tensor grad_weight = gradient_for(weight, wants(wanted, 1));
  Inputs inputs;
  run_on_device_of(
      input, WarpBackward{describe(inputs, operands, tangents, /*allows_gaps=*/input.is_cpu()),
                          inputs.aligned(grad_output), scatter.target(), target_of(grad_weight)});
  return {wants(wanted, 0) ? scatter.finish(input.scalar_type()).view(input.sizes()) : Tensor(),
          grad_weight};
}

Tensor forward(const Tensor& input, const Tensor& index, const Tensor& weight) {
  return forward_pass({input, index, weight});
}

Tensors backward(const Tensor& grad_output, const Tensor& input, const Tensor& index,
                 const Tensor& weight, int64_t wanted) {
  return backward_pass(grad_output, {input, index, weight}, wanted);
}

Tensors double_backward(const Tensor& grad_grad_input, const Tensor& grad_grad_weight,
                        const Tensor& grad_output, const Tensor& input, const Tensor& index,
                        const Tensor& weight, int64_t wanted) {
  check.like("grad_grad_input", grad_grad_input, "input", input);
  check.like("grad_grad_weight", grad_grad_weight, "weight", weight);
  const Operands operands{input, index, weight};
  const Operands tangents{grad_grad_input, {}, grad_grad_weight};
  return joined({wants(wanted, 0) ? forward_pass(operands, &tangents) : Tensor()},
                backward_pass(grad_output, operands, wanted >> 1, &tangents));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define(library, "warp(Tensor input, Tensor index, Tensor weight) -> Tensor output", forward,
         reference)
      .batching(3, /*unbatched_rank=*/2)
      .promoting({"input", "weight"})
      .backward(
          "_warp_backward(Tensor? grad_output, Tensor input, Tensor index, Tensor weight, "
          "int wanted) -> (Tensor grad_input, Tensor grad_weight)",
          backward)
      .double_backward(double_backward);
}

}  // namespace torchops
