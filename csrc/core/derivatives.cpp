#include "core/derivatives.h"

#include <ATen/ops/zeros_like.h>
#include <c10/util/bit_cast.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/interpreter.h"
#include "core/transforms.h"

namespace torchops {
namespace {

using detail::tensor_of;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Positions = c10::SmallVector<int, 8>;

int64_t bit(size_t position) { return int64_t{1} << position; }

bool is_floating(const Tensor& tensor) { return tensor.defined() && tensor.is_floating_point(); }

// The gradients of the arguments at `positions`, from differentiating the reference.
Tensors reference_gradients(const Operator& op, Stack arguments, const Tensors& output_gradients,
                            const Positions& positions) {
  const bool create_graph = at::GradMode::is_enabled();
  const OwnGradLevel level;
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor()) argument = OwnGradLevel::enter(argument.toTensor());
  }
  variable_list inputs;
  Tensors outputs;
  {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::AutoGradMode recording(true);
    for (const int position : positions) {
      inputs.push_back(level.variable(arguments[position].toTensor()));
      arguments[position] = inputs.back();
    }
    outputs = run_reference(op, arguments.data());
  }
  variable_list roots;
  variable_list seeds;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (output_gradients[i].defined() && outputs[i].defined() && outputs[i].requires_grad()) {
      roots.push_back(outputs[i]);
      seeds.push_back(output_gradients[i]);
    }
  }
  Tensors gradients(inputs.size());
  if (!roots.empty() && !inputs.empty()) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    without_python_lock([&] {
      const variable_list found = torch::autograd::grad(roots, inputs, seeds, /*retain_graph=*/true,
                                                        create_graph, /*allow_unused=*/true);
      std::ranges::copy(found, gradients.begin());
    });
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    gradients[i] = level.leave(gradients[i].defined() ? gradients[i] : at::zeros_like(inputs[i]));
  }
  return gradients;
}

// The reference of a backward operator that has none of its own.
Tensors differentiate_parent(const Operator& op, const c10::IValue* arguments) {
  const Operator& parent = *op.parent;
  Stack parent_arguments(parent.arguments().size());
  Tensors output_gradients(parent.returns().size());
  int64_t wanted = -1;
  for (size_t i = 0; i < parent.sources.size(); ++i) {
    const auto [kind, position] = parent.sources[i];
    if (kind == Source::Kind::argument) parent_arguments[position] = arguments[i];
    if (kind == Source::Kind::gradient) output_gradients[position] = tensor_of(arguments[i]);
    if (kind == Source::Kind::wanted) wanted = arguments[i].toInt();
  }
  // A parent that is itself a backward need only compute the results that have a gradient.
  if (parent.takes_wanted) {
    int64_t used = 0;
    for (size_t i = 0; i < output_gradients.size(); ++i) {
      if (output_gradients[i].defined()) used |= bit(i);
    }
    parent_arguments.back() = used;
  }
  Positions positions;
  Positions slots;
  for (int slot = 0; slot < static_cast<int>(parent.targets.size()); ++slot) {
    const int position = parent.targets[slot];
    if (wants(wanted, slot) && is_floating(tensor_of(parent_arguments[position]))) {
      positions.push_back(position);
      slots.push_back(slot);
    }
  }
  const Tensors found =
      reference_gradients(parent, std::move(parent_arguments), output_gradients, positions);
  Tensors results(parent.targets.size());
  for (size_t i = 0; i < slots.size(); ++i) results[slots[i]] = found[i];
  return results;
}

// Which return of the backward is this argument's gradient, or -1.
int slot_of(const Operator& op, int argument) {
  for (const auto& [sharer, owner] : op.shared_gradients) {
    if (argument == sharer) argument = owner;
  }
  const auto slot = std::ranges::find(op.targets, argument);
  return slot == op.targets.end() ? -1 : static_cast<int>(slot - op.targets.begin());
}

bool has_derivative(const Operator& op, int argument) {
  return op.backward == nullptr || argument == op.addend || slot_of(op, argument) >= 0;
}

struct Invocation {
  const Operator& op;
  const c10::IValue* arguments;
  const Tensors& results;
  int64_t input_bits;   // the arguments that are the Function's inputs
  int64_t output_bits;  // the results that are its outputs
};

// One Function serves every operator, since schemas say what to save and where gradients go.
struct Backward : torch::autograd::Function<Backward> {
  static constexpr bool is_traceable = true;
  // A larger table would be too large for the allocator's quickest path.
  static constexpr size_t kUsualSettings = 4;

  // Each entry in the context's table takes time, so this is a single one.
  struct Header {
    uint64_t id : 12, output_bits : kMostReturns, input_bits : kMostArguments;
  };

  static variable_list forward(AutogradContext* context, at::TensorList /*inputs*/,
                               const Invocation* call) {
    save(*context, *call);
    variable_list outputs;
    outputs.reserve(call->results.size());
    for (int i = 0; i < static_cast<int>(call->results.size()); ++i) {
      if (wants(call->output_bits, i)) outputs.push_back(call->results[i]);
    }
    return outputs;
  }

  // Tensors and settings are kept in the order, and under the names, of the backward's arguments.
  static void save(AutogradContext& context, const Invocation& call) {
    const Operator& op = call.op;
    const auto& names = (op.backward != nullptr ? *op.backward : op).arguments();
    variable_list saved;
    saved.reserve(names.size());
    context.saved_data.reserve(kUsualSettings);
    for (size_t i = 0; i < names.size(); ++i) {
      const Source source = source_of(op, i);
      if (source.kind == Source::Kind::output) {
        saved.push_back(call.results[source.position]);
      } else if (source.kind == Source::Kind::size) {
        context.saved_data[names[i].name()] =
            call.arguments[source.position].toTensor().sym_sizes();
      } else if (source.kind == Source::Kind::argument) {
        const c10::IValue& value = call.arguments[source.position];
        if (value.isTensor() || value.isNone()) {
          saved.push_back(tensor_of(value));
        } else {
          context.saved_data[names[i].name()] = value;
        }
      }
    }
    // The wrappers of torch.func count versions of their own, and miss changes made outside.
    for (size_t i = 0, count = saved.size(); i < count; ++i) {
      const Tensor& inside = innermost(saved[i]);
      if (!inside.is_same(saved[i]) && !inside.is_inference()) saved.push_back(inside);
    }
    context.save_for_backward(std::move(saved));
    context.set_materialize_grads(false);
    const Header header{static_cast<uint64_t>(op.id), static_cast<uint64_t>(call.output_bits),
                        static_cast<uint64_t>(call.input_bits)};
    context.saved_data[""] = c10::bit_cast<int64_t>(header);
  }

  // With no backward operator, the reference is differentiated, which needs every argument.
  static Source source_of(const Operator& op, size_t i) {
    return op.backward != nullptr ? op.sources[i]
                                  : Source{Source::Kind::argument, static_cast<int>(i)};
  }

  static Stack restore(AutogradContext& context, const Operator& op, const Tensors& gradients,
                       int64_t wanted) {
    const auto& names = (op.backward != nullptr ? *op.backward : op).arguments();
    const variable_list saved = context.get_saved_variables();
    auto next_saved = saved.begin();
    Stack stack;
    stack.reserve(names.size());
    for (size_t i = 0; i < names.size(); ++i) {
      const Source source = source_of(op, i);
      if (source.kind == Source::Kind::gradient) {
        stack.push_back(detail::box(gradients[source.position]));
      } else if (source.kind == Source::Kind::wanted) {
        stack.emplace_back(wanted);
      } else {
        const auto setting = context.saved_data.find(names[i].name());
        stack.push_back(setting != context.saved_data.end() ? setting->second
                                                            : detail::box(*next_saved++));
      }
    }
    return stack;
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const auto [id, output_bits, input_bits] =
        c10::bit_cast<Header>(context->saved_data[""].toInt());
    const Operator& op = operator_with_id(id);

    Tensors gradients(op.returns().size());
    for (int i = 0, next = 0; i < static_cast<int>(gradients.size()); ++i) {
      if (wants(output_bits, i)) gradients[i] = incoming[next++];
    }
    Positions positions;  // of the arguments whose gradients are needed
    Positions edges;
    int inputs = 0;
    for (int i = 0; i < static_cast<int>(op.arguments().size()); ++i) {
      if (wants(input_bits, i) && context->needs_input_grad(inputs++)) {
        positions.push_back(i);
        edges.push_back(inputs - 1);
      }
    }
    variable_list results(inputs + 1);  // the last stands for the Invocation
    const auto defined = [](const Tensor& gradient) { return gradient.defined(); };
    if (std::ranges::none_of(incoming, defined)) return results;

    const Tensors found =
        op.backward != nullptr
            ? call_backward(*context, op, gradients, positions)
            : reference_gradients(op, restore(*context, op, gradients, 0), gradients, positions);
    for (size_t i = 0; i < edges.size(); ++i) results[edges[i]] = found[i];
    return results;
  }

  static Tensors call_backward(AutogradContext& context, const Operator& op,
                               const Tensors& gradients, const Positions& positions) {
    Positions slots;
    int64_t wanted = 0;
    for (const int position : positions) {
      slots.push_back(slot_of(op, position));
      if (slots.back() >= 0) wanted |= bit(slots.back());
    }
    Tensors all;
    if (wanted != 0) {
      Stack stack = restore(context, op, gradients, wanted);
      all = dispatch(*op.backward, stack);
    }
    Tensors found;
    for (const int slot : slots) found.push_back(slot >= 0 ? all[slot] : gradients[0]);
    return found;
  }
};

Tensors run_below_autograd(const Operator& op, c10::DispatchKeySet keys,
                           const c10::IValue* arguments) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const c10::DispatchKey next = keys.highestPriorityTypeId();
  if (next == c10::DispatchKey::CPU || next == c10::DispatchKey::CUDA)
    return run_kernel(op, arguments);
  Stack call(arguments, arguments + op.arguments().size());
  op.handle.redispatchBoxed(keys, &call);
  Tensors results;
  for (const c10::IValue& result : call) results.push_back(tensor_of(result));
  return results;
}

}  // namespace
}  // namespace torchops

// PyTorch's own version demangles the node's name at every call, which costs as much as all the
// rest of a small backward's bookkeeping.
template <>
torch::autograd::variable_list torch::autograd::CppNode<torchops::Backward>::apply(
    variable_list&& inputs) {
  static const std::string own_name = name();
  const std::lock_guard<std::mutex> lock(mutex_);
  return CppNode_apply_functional<torchops::Backward>(std::move(inputs), ctx_, is_variable_input_,
                                                      output_info_, own_name);
}

namespace torchops {

bool carries_gradient(const Operator& op, int output) {
  return op.backward == nullptr || std::ranges::any_of(op.sources, [&](const Source& source) {
           return source.kind == Source::Kind::gradient && source.position == output;
         });
}

Tensors run_reference(const Operator& op, const c10::IValue* arguments) {
  return op.reference ? op.reference(arguments) : differentiate_parent(op, arguments);
}

void record(const Operator& op, const c10::IValue* arguments, int64_t tracked, Tensors& results) {
  Invocation call{op, arguments, results, 0, 0};
  Tensors inputs;
  for (int i = 0; i < static_cast<int>(op.arguments().size()); ++i) {
    if (!wants(tracked, i) || !has_derivative(op, i)) continue;
    inputs.push_back(arguments[i].toTensor());
    call.input_bits |= bit(i);
  }
  if (inputs.empty()) return;
  for (int i = 0; i < static_cast<int>(results.size()); ++i) {
    if (is_floating(results[i]) && carries_gradient(op, i)) call.output_bits |= bit(i);
  }
  variable_list outputs = Backward::apply(at::TensorList(inputs), &std::as_const(call));
  for (int i = 0, next = 0; i < static_cast<int>(results.size()); ++i) {
    if (wants(call.output_bits, i)) results[i] = std::move(outputs[next++]);
  }
}

void run_autograd(const Operator& op, c10::DispatchKeySet keys, Stack& stack) {
  const size_t count = op.arguments().size();
  const c10::IValue* arguments = stack.data() + stack.size() - count;
  if (op.native) {
    Tensors results = op.native(arguments);
    if (results[0].defined()) return replace_arguments(op, stack, std::move(results));
  }
  const bool recording = at::GradMode::is_enabled();
  int64_t tracked = 0;
  for (size_t i = 0; i < count; ++i) {
    const Tensor& tensor = tensor_of(arguments[i]);
    if (!tensor.defined()) continue;
    if (tensor._fw_grad(/*level=*/0).defined()) {
      return replace_arguments(op, stack, run_reference(op, arguments));
    }
    if (recording && tensor.requires_grad()) tracked |= bit(i);
  }
  Tensors results = run_below_autograd(op, keys & c10::after_autograd_keyset, arguments);
  if (tracked != 0) record(op, arguments, tracked, results);
  replace_arguments(op, stack, std::move(results));
}

}  // namespace torchops
