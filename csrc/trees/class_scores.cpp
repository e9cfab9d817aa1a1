// The linear layer of node_classify: checks, reference and registration.
#include "trees/class_scores.h"

#include <ATen/ops/linear.h>
#include <ATen/ops/zeros_like.h>

#include "core/packed_matrix.h"
#include "core/sweep.h"
#include "core/tensors.h"

namespace torchops {
namespace {

constexpr Checks check("node_classify");

void check_layer(const Tensor& states, const Tensor& weight, const Tensor& bias) {
  check.floating("states", states);
  check.rank("states", states, 2, 2, "[N, d]");
  check.rank("weight", weight, 2, 2, "[classes, d]");
  check.shape("weight", weight, {weight.sym_size(0), states.sym_size(1)}, "[classes, d]");
  check.shape("bias", bias, {weight.sym_size(0)}, "[classes]");
  check.dtype("weight", weight, {states.scalar_type()});
  check.dtype("bias", bias, {states.scalar_type()});
}

// Runs job(what the kernels share, inputs), and returns true, if the kernels take these tensors.
template <class Job>
bool try_kernel([[maybe_unused]] const Tensor& states, [[maybe_unused]] const Tensor& weight,
                [[maybe_unused]] const Job& job) {
#ifdef TORCHOPS_WITH_CUDA
  // cuBLAS reads rows with gaps where they lie, which saves more than the kernels would.
  const bool spaced_rows =
      states.stride(1) == 1 && states.stride(0) > states.size(1) && states.numel() > kSmallSweep;
  if (states.is_cuda() && states.numel() > 0 && !spaced_rows &&
      ClassScores::suits(dtype_of(states), states.size(1), weight.size(0))) {
    Inputs inputs;
    run(current_gpu(),
        job(ClassScores{dtype_of(states), states.size(0), static_cast<int>(states.size(1)),
                        static_cast<int>(weight.size(0)), inputs.aligned(states),
                        inputs.aligned(weight)},
            inputs));
    return true;
  }
#endif
  return false;
}

Tensor reference(const Tensor& states, const Tensor& weight, const Tensor& bias) {
  check_layer(states, weight, bias);
  return at::linear(states, weight, bias);
}

Tensor forward(const Tensor& states, const Tensor& weight, const Tensor& bias) {
  check_layer(states, weight, bias);
  Tensor scores;
  const auto allocate = [&] {
    return empty({states.sym_size(0), weight.sym_size(0)}, states.options());
  };
  if (states.is_meta()) return allocate();
  const bool done = try_kernel(states, weight, [&](const ClassScores& layer, Inputs& inputs) {
    scores = allocate();
    return ScoresForward{layer, inputs.dense(bias), target_of(scores)};
  });
  if (done) return scores;
  // For many states in float64, cuBLAS has a better kernel if the classes are adjacent.
  constexpr int64_t kManyValues = 1 << 22;
  const bool turns = states.is_cuda() && states.scalar_type() == at::kDouble &&
                     states.numel() >= kManyValues && weight.size(0) <= ClassScores::kMostClasses;
  return at::linear(states, turns ? weight.t().contiguous().t() : weight, bias);
}

void find_weight_gradient(const Tensor& result, const Tensor& grad_scores, const Tensor& states) {
  // For transposed states, ATen's BLAS has a slow kernel on Intel's processors, and for the
  // transposed product one on AMD's.
  const bool packs = states.is_cpu() && states.scalar_type() == real_type(states) &&
                     has_turned_planes(states) && instruction_set() == InstructionSet::avx512 &&
                     result.numel() > 0;
  if (!packs) return static_cast<void>(result.addmm_(grad_scores.t(), states, 0));
  const int64_t nodes = states.size(0);
  const int64_t classes = result.size(0);
  const Tensor turned = empty({states.size(1), classes}, result.options());
  Inputs inputs;
  multiply_packed({dtype_of(states),
                   states.size(1),
                   classes,
                   nodes,
                   {inputs.as_is(states), nodes},
                   {inputs.dense(grad_scores), classes},
                   {target_of(turned), classes}});
  result.copy_(turned.t());
}

Tensors backward(const Tensor& grad_scores, const Tensor& states, const Tensor& weight,
                 const Tensor& bias, int64_t wanted) {
  check_layer(states, weight, bias);
  check.floating("grad_scores", grad_scores);
  check.shape("grad_scores", grad_scores, {states.sym_size(0), weight.sym_size(0)}, "[N, classes]");
  check.dtype("grad_scores", grad_scores, {states.scalar_type()});
  // cuBLAS finds a long, narrow gradient sooner if that is transposed, as such states are.
  const bool turned =
      wants(wanted, 0) && has_turned_planes(states) &&
      !ClassScores::suits(dtype_of(states), states.sym_size(1).guard_int(__FILE__, __LINE__),
                          weight.sym_size(0).guard_int(__FILE__, __LINE__));
  Tensors results = gradients_for({turned ? Tensor() : states, weight, bias}, wanted);
  if (turned) results[0] = empty_in_order_of(states);
  const auto job = [&](const ClassScores& layer, Inputs& inputs) {
    return ScoresBackward{layer, inputs.dense(grad_scores), target_of(results[0]),
                          target_of(results[1]), target_of(results[2])};
  };
  if (states.is_meta() || try_kernel(states, weight, job)) return results;
  if (results[0].defined()) results[0].addmm_(grad_scores, weight, 0);
  if (results[1].defined()) find_weight_gradient(results[1], grad_scores, states);
  if (results[2].defined()) results[2] = grad_scores.sum(0);
  return results;
}

// The layer is linear in the states and in its parameters, so the same two passes serve.
Tensors double_backward(const Tensor& along_states, const Tensor& along_weight,
                        const Tensor& along_bias, const Tensor& grad_scores, const Tensor& states,
                        const Tensor& weight, const Tensor& bias, int64_t wanted) {
  check_layer(states, weight, bias);
  check.like("grad_grad_states", along_states, "states", states);
  check.like("grad_grad_weight", along_weight, "weight", weight);
  check.like("grad_grad_bias", along_bias, "bias", bias);
  const Tensor weight_slope = along_weight.defined() ? along_weight : at::zeros_like(weight);
  Tensor tangent;
  if (wants(wanted, 0)) {
    tangent = forward(states, weight_slope, along_bias);
    if (along_states.defined()) tangent.add_(forward(along_states, weight, {}));
  }
  const int64_t asked = wanted >> 1 & (along_states.defined() ? 0b11 : 0b01);
  Tensors gradients = backward(grad_scores, along_states.defined() ? along_states : states,
                               weight_slope, {}, asked);
  const Tensors zeros = zeroed(gradients_for({states, weight, bias}, wanted >> 1 & ~asked));
  for (const int n : {1, 2}) {
    if (zeros[n].defined()) gradients[n] = zeros[n];
  }
  return joined({tangent}, gradients);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define(library, "_class_scores(Tensor states, Tensor weight, Tensor? bias) -> Tensor scores",
         forward, reference)
      .batching(1)
      .backward(backward, 3)
      .double_backward(double_backward);
}

}  // namespace torchops
