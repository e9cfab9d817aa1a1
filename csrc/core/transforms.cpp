#include "core/transforms.h"

#include <ATen/FuncTorchTLS.h>
#include <ATen/functorch/ADInterpreters.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/ops/stack.h>
#include <c10/util/ScopeExit.h>

namespace torchops {
namespace {

namespace functorch = at::functorch;
using detail::tensor_of;
using functorch::BatchedTensorImpl;
using functorch::maybeGetBatchedImpl;

// Hides the running transforms, in which a C++ autograd function refuses to run.
class OutsideTransforms {
 public:
  OutsideTransforms() = default;
  ~OutsideTransforms() { functorch::functorchTLSAccessor() = std::move(transforms_); }
  OutsideTransforms(const OutsideTransforms&) = delete;
  OutsideTransforms& operator=(const OutsideTransforms&) = delete;

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_{
      c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                           c10::DispatchKey::FuncTorchDynamicLayerBackMode})};
  std::unique_ptr<functorch::FuncTorchTLSBase> transforms_ =
      std::move(functorch::functorchTLSAccessor());
};

// What a `grad` at this level has wrapped, or null.
const Tensor* wrapped_at(int64_t level, const Tensor& tensor) {
  const functorch::TensorWrapper* wrapper = functorch::maybeGetTensorWrapper(tensor);
  return wrapper != nullptr && wrapper->level() == level ? &wrapper->value() : nullptr;
}

bool are_all(functorch::TransformType type) {
  const auto& layers = functorch::getDynamicLayerStack();
  return !layers.empty() &&
         std::ranges::all_of(layers, [&](const auto& layer) { return layer.key() == type; });
}

Stack arguments_on(const Operator& op, const Stack& stack) {
  return {stack.end() - static_cast<std::ptrdiff_t>(op.arguments().size()), stack.end()};
}

bool is_transformed(const Tensor& tensor) {
  return tensor.key_set().has_any(c10::functorch_transforms_ks |
                                  c10::DispatchKeySet(c10::DispatchKey::Functionalize));
}

// One of the mapped arguments, if no other transform touches any.
const BatchedTensorImpl* sole_mapping(const Stack& arguments) {
  const BatchedTensorImpl* found = nullptr;
  for (const c10::IValue& argument : arguments) {
    const Tensor& tensor = tensor_of(argument);
    if (!tensor.defined()) continue;
    const BatchedTensorImpl* mapped = maybeGetBatchedImpl(tensor);
    if (is_transformed(mapped != nullptr ? mapped->value() : tensor)) return nullptr;
    if (mapped != nullptr && found != nullptr && mapped->level() != found->level()) return nullptr;
    if (mapped != nullptr) found = mapped;
  }
  return found;
}

bool is_mapped(const c10::IValue& argument) {
  return tensor_of(argument).defined() && maybeGetBatchedImpl(argument.toTensor()) != nullptr;
}

bool is_number(const c10::IValue& argument) {
  return tensor_of(argument).defined() && argument.toTensor().dim() == 0;
}

// With the mapped dimension first.
Tensor unmapped(const Tensor& tensor, const SymInt& count) {
  if (const BatchedTensorImpl* mapped = maybeGetBatchedImpl(tensor))
    return mapped->bdim() == 0 ? mapped->value() : mapped->value().movedim(mapped->bdim(), 0);
  c10::SymDimVector sizes(tensor.sym_sizes());
  sizes.insert(sizes.begin(), count);
  return tensor.expand_symint(sizes);
}

// Each of these returns the results with the mapped dimension first, or none, with the arguments
// unchanged, if it cannot.
Tensors map_batch(const Operator& op, Stack& arguments, const SymInt& count) {
  const Tensor& first = tensor_of(arguments[0]);
  if (!first.defined() || first.dim() < op.unbatched_rank) return {};
  const bool joins = op.mapping == Mapping::batching && first.dim() > op.unbatched_rank;
  const auto rest = arguments.begin() + op.batched;
  if (std::any_of(rest, arguments.end(), is_mapped)) return {};
  if (joins && std::any_of(arguments.begin(), rest, is_number)) return {};
  for (int i = 0; i < op.batched; ++i) {
    if (!tensor_of(arguments[i]).defined()) continue;
    const Tensor whole = unmapped(tensor_of(arguments[i]), count);
    arguments[i] = joins ? whole.flatten(0, 1) : whole;
  }
  Tensors results = dispatch(op, arguments);
  for (Tensor& result : results) {
    if (joins && result.defined())
      result = result.unflatten_symint(0, {count, result.sym_size(0) / count});
  }
  return results;
}

Tensors map_channels(const Operator& op, Stack& arguments, const SymInt& count) {
  if (std::ranges::any_of(arguments, is_number)) return {};
  for (c10::IValue& argument : arguments) {
    if (!tensor_of(argument).defined()) continue;
    const Tensor whole = unmapped(argument.toTensor(), count);
    argument = whole.dim() == 2 ? whole.flatten() : whole.transpose(0, 1).flatten(1, 2);
  }
  Tensors results = dispatch(op, arguments);
  for (Tensor& result : results) {
    if (!result.defined()) continue;
    const int64_t dim = result.dim() == 1 ? 0 : 1;
    result = result.unflatten_symint(dim, {count, result.sym_size(dim) / count});
    if (dim == 1) result = result.transpose(0, 1);
  }
  return results;
}

Tensors map_samples(const Operator& op, const Stack& arguments, const SymInt& count) {
  constexpr int64_t kMostSamples = 16;
  const int64_t samples = count.maybe_as_int().value_or(kMostSamples + 1);
  if (samples > kMostSamples) return {};
  std::vector<Stack> calls(samples, arguments);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_mapped(arguments[i])) continue;
    const std::vector<Tensor> parts = unmapped(arguments[i].toTensor(), count).unbind();
    for (int64_t n = 0; n < samples; ++n) calls[n][i] = parts[n];
  }
  std::vector<std::vector<Tensor>> found(op.returns().size());
  for (Stack& call : calls) {
    const Tensors results = dispatch(op, call);
    for (size_t i = 0; i < results.size(); ++i) found[i].push_back(results[i]);
  }
  Tensors results(found.size());
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i][0].defined() && carries_gradient(op, static_cast<int>(i)))
      results[i] = at::stack(found[i]);
  }
  return results;
}

}  // namespace

bool try_mapping(const Operator& op, Stack& stack) {
  if (op.mapping == Mapping::composed && !op.maps_samples) return false;
  if (!are_all(functorch::TransformType::Vmap)) return false;
  Stack arguments = arguments_on(op, stack);
  const BatchedTensorImpl* mapping = sole_mapping(arguments);
  if (mapping == nullptr) return false;
  const int64_t level = mapping->level();
  const SymInt count = mapping->value().sym_size(mapping->bdim());
  if (count == 0) return false;

  const OutsideTransforms outside;
  Tensors results = op.mapping == Mapping::composed   ? Tensors()
                    : op.mapping == Mapping::channels ? map_channels(op, arguments, count)
                                                      : map_batch(op, arguments, count);
  if (results.empty() && op.maps_samples) results = map_samples(op, arguments, count);
  if (results.empty()) return false;
  for (Tensor& result : results) {
    if (result.defined()) result = functorch::makeBatched(result, 0, level);
  }
  replace_arguments(op, stack, std::move(results));
  return true;
}

bool try_differentiating(const Operator& op, Stack& stack) {
  if (!op.kernel || !are_all(functorch::TransformType::Grad)) return false;
  const int64_t level = functorch::getDynamicLayerStack().back().layerId();
  const bool recording = at::GradMode::is_enabled();
  Stack arguments = arguments_on(op, stack);
  Stack unwrapped = arguments;
  int64_t tracked = 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!tensor_of(arguments[i]).defined()) continue;
    const Tensor tensor = OwnGradLevel::enter(arguments[i].toTensor());
    const Tensor* inside = wrapped_at(level, tensor);
    if (inside != nullptr && recording && tensor.requires_grad()) tracked |= int64_t{1} << i;
    unwrapped[i] = inside != nullptr ? *inside : tensor;
    arguments[i] = tensor;
  }
  Tensors results;
  {
    functorch::DynamicLayer layer = functorch::popDynamicLayer();
    const auto restore =
        c10::make_scope_exit([&] { functorch::pushDynamicLayer(std::move(layer)); });
    const at::AutoGradMode below(
        recording && functorch::GradInterpreterPtr(&layer.interpreter()).prevGradMode());
    results = dispatch(op, unwrapped);
  }
  for (Tensor& result : results) {
    if (result.defined()) result = functorch::makeTensorWrapper(result, level);
  }
  const OutsideTransforms outside;
  record(op, arguments.data(), tracked, results);
  replace_arguments(op, stack, std::move(results));
  return true;
}

const Tensor& innermost(const Tensor& tensor) {
  const Tensor* inside = &tensor;
  while (inside->defined() && inside->key_set().has(c10::DispatchKey::FuncTorchGradWrapper))
    inside = &functorch::maybeGetTensorWrapper(*inside)->value();
  return *inside;
}

OwnGradLevel::OwnGradLevel() {
  if (functorch::getDynamicLayerStack().empty()) return;
  level_ = functorch::initAndPushDynamicLayer(functorch::TransformType::Grad, std::nullopt,
                                              std::nullopt, at::GradMode::is_enabled());
}

OwnGradLevel::~OwnGradLevel() {
  if (level_) functorch::popDynamicLayerAndDeleteMetadata();
}

Tensor OwnGradLevel::enter(const Tensor& tensor) {
  Tensor result = tensor;
  while (result.defined() && functorch::isDeadTensorWrapper(result))
    result = functorch::unwrapIfDead(result);
  return result;
}

Tensor OwnGradLevel::variable(const Tensor& tensor) const {
  // Without an alias, an argument that another was computed from would get both gradients.
  Tensor result = level_ ? functorch::makeTensorWrapper(tensor, *level_) : tensor.alias();
  if (!result.requires_grad()) result.set_requires_grad(true);
  return result;
}

Tensor OwnGradLevel::leave(const Tensor& tensor) const {
  const Tensor* inside = level_ ? wrapped_at(*level_, tensor) : nullptr;
  return inside != nullptr ? *inside : tensor;
}

}  // namespace torchops
