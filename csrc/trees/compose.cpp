// tensor_compose: one level of a tree network, with quicker ways where no backward follows.
#include <ATen/Context.h>
#include <ATen/ops/cat.h>

#include "core/tensors.h"
#include "trees/narrow_compose.h"
#include "trees/network.h"

namespace torchops {
namespace {

constexpr Checks check("tensor_compose");

Network checked(const Tensor& left, const Tensor& right, const Tensor& tensor, const Tensor& weight,
                const Tensor& bias) {
  check.floating("left", left);
  check.rank("left", left, 2, 2, "[N, d]");
  check.floating("right", right);
  check.like("right", right, "left", left);
  Network network{left, {}, tensor, weight, bias};
  check_parameters(check, network);
  return network;
}

// Without a backward, a single large level is just two products.
bool suits_cublas(const Network& network) {
  const Tensor& left = network.leaves;
  // Types whose products cuBLAS keeps as accurate as docs/operators.md promises.
  const bool accurate =
      left.scalar_type() == at::kDouble || (left.element_size() == 2 && network.tensor.defined()) ||
      (left.scalar_type() == at::kFloat &&
       at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) !=
           at::Float32Precision::TF32);
  return accurate && !suits_units(network) && is_large_level(network, left.sym_size(0));
}

bool is_narrow(const Network& network) {
  const Tensor& left = network.leaves;
  return left.is_cuda() && left.scalar_type() != real_type(left) && network.tensor.defined() &&
         network.size() <= NarrowCompose::kMostUnits;
}

Tensor reference(const Tensor& left, const Tensor& right, const Tensor& tensor,
                 const Tensor& weight, const Tensor& bias) {
  checked(left, right, tensor, weight, bias);
  const auto real = [&](const Tensor& x) { return cast(x, real_type(left)); };
  const Network network{left, {}, real(tensor), real(weight), real(bias)};
  return cast(compose_level(network, real(at::cat({left, right}, 1)), {}, {})[0],
              left.scalar_type());
}

Tensor narrow_compose(const Tensor& left, const Tensor& right, const Tensor& tensor,
                      const Tensor& weight, const Tensor& bias) {
  const Network network = checked(left, right, tensor, weight, bias);
  if (!left.is_meta() && !is_narrow(network)) return reference(left, right, tensor, weight, bias);
  Tensor output = empty(left.sym_sizes(), left.options());
#ifdef TORCHOPS_WITH_CUDA
  if (output.is_meta() || output.numel() == 0) return output;
  Inputs inputs;
  run(current_gpu(),
      NarrowCompose{dtype_of(left), dtype_of(bias), left.size(0), static_cast<int>(left.size(1)),
                    matrix_of(left), matrix_of(right), inputs.aligned(network.tensor_as_it_lies()),
                    inputs.aligned(weight), inputs.dense(bias), target_of(output)});
#endif
  return output;
}

Tensor tensor_compose(const Tensor& left, const Tensor& right, const Tensor& tensor,
                      const Tensor& weight, const Tensor& bias) {
  static const Call narrow("_narrow_compose");
  const Network network = checked(left, right, tensor, weight, bias);
  if (!network.is_recorded() && !may_be_recorded(right)) {
    if (is_narrow(network)) return narrow(left, right, tensor, weight, bias)[0];
    if (suits_cublas(network))
      return cast(compose_level(network, at::cat({left, right}, 1), {}, {})[0], left.scalar_type());
  }
  // A copy, since the backward needs the states as they are.
  return walk({at::cat({left, right}), {}, tensor, weight, bias}, {})[0]
      .narrow_symint(0, left.sym_size(0) * 2, left.sym_size(0))
      .to(left.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define(
      library,
      "_narrow_compose(Tensor left, Tensor right, Tensor tensor, Tensor weight, Tensor? bias) -> "
      "Tensor",
      narrow_compose, reference)
      .batching(2);
  define_composite(library,
                   "tensor_compose(Tensor left, Tensor right, Tensor? tensor, Tensor weight, "
                   "Tensor? bias=None) -> Tensor",
                   tensor_compose)
      .batching(2)
      .promoting({"left", "right", "tensor", "weight"});
}

}  // namespace torchops
