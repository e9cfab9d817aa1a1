// node_classify: checks, reference and registration.
#include "trees/classify.h"

#include <ATen/ops/where.h>

#include "core/tensors.h"

namespace torchops {
namespace {

constexpr Checks check("node_classify");

void check_target(const Tensor& target, const SymInt& nodes, const SymInt& classes,
                  at::ScalarType type) {
  if (!target.defined()) return;
  check.dtype("target", target, {at::kLong, type});
  if (target.is_floating_point()) {
    check.shape("target", target, {nodes, classes}, "[N, classes], for distributions,");
  } else {
    check.shape("target", target, {nodes}, "[N], for indices,");
  }
}

void check_logits(const Tensor& logits, const Tensor& target) {
  check.rank("logits", logits, 2, 2, "[N, classes]");
  check.floating("logits", logits);
  check_target(target, logits.sym_size(0), logits.sym_size(1), logits.scalar_type());
}

Tensors reference(const Tensor& logits, const Tensor& target) {
  check_logits(logits, target);
  const Tensor probabilities = logits.softmax(1);
  if (!target.defined()) return {probabilities, {}};
  const Tensor surprises = logits.log_softmax(1).neg();
  if (target.is_floating_point()) return {probabilities, surprises.mul(target).sum(1)};
  return {
      probabilities,
      at::where(target.ge(0), surprises.gather(1, target.clamp_min(0).unsqueeze(1)).squeeze(1), 0)};
}

// Returns the probabilities and the loss, and the gradients of the logits and the target, by the
// bits of `wanted`.
Tensors evaluate(const Tensor& logits, const Tensor& target, int64_t wanted,
                 const Tensor& grad_probabilities = {}, const Tensor& grad_loss = {},
                 const Tensors& tangents = {}) {
  check_logits(logits, target);
  check.like("grad_probabilities", grad_probabilities, "logits", logits);
  check.shape("grad_loss", grad_loss, {logits.sym_size(0)}, "[N]");
  check.dtype("grad_loss", grad_loss, {logits.scalar_type()});
  const Tensors along = tangents.empty() ? Tensors(2) : tangents;
  check.like("grad_grad_logits", along[0], "logits", logits);
  check.like("grad_grad_target", along[1], "target", target);
  Tensors results = gradients_for({logits, Tensor(), logits, target}, wanted);
  if (wants(wanted, 1) && target.defined())
    results[1] = empty({logits.sym_size(0)}, logits.options());
  if (logits.is_meta()) return results;
  const bool labelled = target.defined() && !target.is_floating_point();
  Inputs inputs;
  run_on_device_of(
      logits,
      Classify{dtype_of(logits), !tangents.empty(), logits.size(0), logits.size(1),
               inputs.dense(logits, along[0]),
               labelled ? static_cast<const int64_t*>(inputs.dense(target)) : nullptr,
               labelled ? Input{} : inputs.dense(target, along[1]),
               inputs.dense(grad_probabilities), inputs.dense(grad_loss), target_of(results[0]),
               target_of(results[1]), target_of(results[2]), target_of(results[3])});
  return results;
}

Tensors forward(const Tensor& logits, const Tensor& target) {
  const Tensors results = evaluate(logits, target, 0b11);
  return {results[0], results[1]};
}

Tensors backward(const Tensor& grad_probabilities, const Tensor& grad_loss, const Tensor& logits,
                 const Tensor& target, int64_t wanted) {
  const Tensors results = evaluate(logits, target, wanted << 2, grad_probabilities, grad_loss);
  return {results[2], results[3]};
}

Tensors double_backward(const Tensor& grad_grad_logits, const Tensor& grad_grad_target,
                        const Tensor& grad_probabilities, const Tensor& grad_loss,
                        const Tensor& logits, const Tensor& target, int64_t wanted) {
  return evaluate(logits, target, wanted, grad_probabilities, grad_loss,
                  {grad_grad_logits, grad_grad_target});
}

Tensors node_classify(const Tensor& states, const Tensor& weight, const Tensor& bias,
                      const Tensor& target) {
  static const Call linear("_class_scores");
  static const Call fused("_node_classify");
  check.floating("states", states);
  check.rank("states", states, 2, 2, "[N, d]");
  check.rank("weight", weight, 2, 2, "[classes, d]");
  check.that(weight.sym_size(0) > 0, "expected a weight with at least one class, but got ",
             weight.sym_sizes());
  check.shape("bias", bias, {weight.sym_size(0)}, "[classes]");
  check.parameter_dtype("bias", bias, states);
  check_target(target, states.sym_size(0), weight.sym_size(0), states.scalar_type());
  if (!bias.defined() || bias.scalar_type() == states.scalar_type())
    return fused(linear(states, weight, bias)[0], target);
  const Tensor logits = linear(states, weight, Tensor())[0].add(bias);
  const bool soft = target.defined() && target.is_floating_point();
  const Tensors results = fused(logits, soft ? cast(target, logits.scalar_type()) : target);
  return {cast(results[0], states.scalar_type()), cast(results[1], states.scalar_type())};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define(library,
         "_node_classify(Tensor logits, Tensor? target) -> (Tensor probabilities, Tensor loss)",
         forward, reference)
      .batching(2)
      .backward(backward, 2)
      .double_backward(double_backward);
  define_composite(library,
                   "node_classify(Tensor states, Tensor weight, Tensor? bias=None, Tensor? "
                   "target=None) -> (Tensor, Tensor)",
                   node_classify)
      .promoting({"states", "weight", "target"});
}

}  // namespace torchops
