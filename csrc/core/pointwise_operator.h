// Defines an element-wise operator, with both its backward operators and its reference, from a
// formula and a function that checks the arguments.
#pragma once

#include <c10/util/FunctionRef.h>

#include "core/composed.h"
#include "core/pointwise.h"
#include "core/sweep_layout.h"

namespace torchops {

// Checks that x is [B, C, ...], and that each of the others is absent or has a value per channel.
void check_channels(const Checks& check, const Tensor& x,
                    std::initializer_list<std::pair<const char*, const Tensor&>> parameters);

// Refuses a name that is not one of Darknet's, in any letter case.
Activation activation_named(const Checks& check, std::string_view name);

template <class F>
struct Plan {
  F formula;
  Channels channels = Channels::none;
};

namespace detail {

// All that an element-wise operator does with tensors, compiled once.
class PointwiseCall {
 public:
  struct Signature {
    const char* name;
    c10::ArrayRef<int> inputs, parameters, outputs;
    int differentiated;
  };

  // `tensors` are the operator's first arguments: its inputs, then its parameters.
  PointwiseCall(const Signature& signature, Channels channels, const c10::IValue* tensors);

  // Each allocates its results, and fills them with `launch`.
  using Launch = c10::function_ref<void(const Sweep&)>;
  Tensors forward(Launch launch) const;
  Tensors backward(Launch launch, const c10::IValue* gradients, int64_t wanted,
                   const c10::IValue* tangents = nullptr) const;

  // For the reference: every part of the inputs and then of the parameters, as reals that
  // broadcast.
  std::vector<Composed> split() const;
  Tensors join(const Composed* outputs) const;

  const Tensor& first() const { return tensors_[0]; }

 private:
  // Tensors, each with its number of parts.
  struct Operands {
    Tensors tensors;
    c10::SmallVector<int, Sweep::kMost> parts;

    void add(c10::ArrayRef<Tensor> more, c10::ArrayRef<int> their_parts);
  };
  struct Roles {
    Operands inputs, parameters, outputs, sums;
  };

  int64_t axis() const;
  c10::SymDimVector sizes_of(int parts) const;
  Tensor new_tensor(c10::SymIntArrayRef sizes) const;
  void sweep(Launch launch, Roles& roles) const;
  void sweep_padded(Launch launch, const Roles& roles) const;

  const Signature& signature_;
  Channels channels_;
  Tensors tensors_;
  at::MemoryFormat format_;
  bool turned_ = false;  // whether the sweep sees all planes transposed, as the first input's lie
};

}  // namespace detail

// The schema starts with the formula's tensors, and `plan` takes all its arguments.
template <class F, class... Arguments>
Definition define_pointwise(torch::Library& library, const char* name, const std::string& schema,
                            Plan<F> (*plan)(Arguments...)) {
  using detail::PointwiseCall;
  constexpr size_t kArity = sizeof...(Arguments);
  constexpr int kTensors = F::differentiated;
  constexpr int kOutputs = F::Outputs::tensors;
  const PointwiseCall::Signature signature{name, F::Inputs::counts, F::Parameters::counts,
                                           F::Outputs::counts, kTensors};

  // A pass receives the tangents, if any, then the outputs' gradients, if any, then the arguments.
  const auto pass = [=](auto number) {
    constexpr int kPass = number;
    constexpr int kBefore = kPass == 0 ? 0 : kPass == 1 ? kOutputs : kTensors + kOutputs;
    return Kernel(kBefore + kArity + (kPass > 0), [=](const c10::IValue* stack) {
      const c10::IValue* arguments = stack + kBefore;
      const Plan<F> planned = detail::call_boxed(plan, arguments);
      const PointwiseCall call(signature, planned.channels, arguments);
      const auto launch = [&](const Sweep& sweep) {
        MapSweep<FormulaMap<F, kPass>> job{{planned.formula}, sweep, false};
        for (const auto& sum : sweep.sums) job.summing |= sum.data != nullptr;
        if constexpr (F::scales_input && kPass == 1) {
          // On a CPU, zeros from the cache then stand in for the input.
          if (!job.summing && job.map.activation == Activation::linear && call.first().is_cpu()) {
            job.sweep.inputs[0] = {};
            job.sweep.spacings[0] = {};
          }
        }
        run_on_device_of(call.first(), job);
      };
      return kPass == 0 ? call.forward(launch)
                        : call.backward(launch, arguments - kOutputs, arguments[kArity].toInt(),
                                        kPass == 2 ? stack : nullptr);
    });
  };
  const Kernel reference(kArity, [=](const c10::IValue* arguments) {
    const Plan<F> planned = detail::call_boxed(plan, arguments);
    const PointwiseCall call(signature, planned.channels, arguments);
    const std::vector<Composed> parts = call.split();
    const auto activated = [&](const auto& x) {
      if constexpr (F::activating) return activate(planned.formula.activation, x);
    };
    Composed outputs[F::Outputs::total];
    planned.formula.forward(parts.data(), parts.data() + F::Inputs::total, activated, outputs);
    return call.join(outputs);
  });
  const Definition definition = define(library, (name + schema).c_str(), pass(Int<0>{}), reference);
  if constexpr (kIsFlat<FormulaMap<F, 0>>) definition.broadcasting(F::Inputs::tensors, 0);
  if constexpr (kTensors > 0)
    definition.backward(pass(Int<1>{}), kTensors).double_backward(pass(Int<2>{}));
  return definition;
}

}  // namespace torchops
