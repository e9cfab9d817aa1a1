#include "core/pointwise_operator.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>

#include <utility>

namespace torchops {

Composed activate(Activation kind, const Composed& x) {
  Composed result;
  with_activation(kind, [&](const auto& function) { result = function(x).value; });
  return result;
}

void check_channels(const Checks& check, const Tensor& x,
                    std::initializer_list<std::pair<const char*, const Tensor&>> parameters) {
  check.floating("x", x);
  check.rank("x", x, 2, 5, "[B, C, ...], of at most 5 dimensions");
  for (const auto& [name, parameter] : parameters) {
    check.shape(name, parameter, {x.sym_size(1)}, "[C]");
    check.parameter_dtype(name, parameter, x);
  }
}

Activation activation_named(const Checks& check, std::string_view name) {
  const auto same = [](char given, char known) {
    return std::tolower(static_cast<unsigned char>(given)) == known;
  };
  for (size_t i = 0; i < kActivationNames.size(); ++i) {
    const std::string_view known = kActivationNames[i];
    if (std::ranges::equal(name, known, same)) return static_cast<Activation>(i);
  }
  check.that(false, "expected an activation among ", c10::Join(", ", kActivationNames),
             ", but got \"", name, '"');
  return {};
}

namespace detail {

PointwiseCall::PointwiseCall(const Signature& signature, Channels channels,
                             const c10::IValue* tensors)
    : signature_(signature), channels_(channels) {
  for (size_t i = 0; i < signature.inputs.size() + signature.parameters.size(); ++i)
    tensors_.push_back(tensor_of(tensors[i]));
  format_ =
      channels == Channels::last ? at::MemoryFormat::Contiguous : first().suggest_memory_format();
  // Of two layouts the larger tensor's is kept, so that the smaller is the one to be copied.
  for (size_t i = 1; i < signature.inputs.size() && channels == Channels::second; ++i) {
    if (signature.inputs[i] > 1) format_ = tensors_[i].suggest_memory_format();
  }
  turned_ = channels == Channels::last
                ? std::all_of(tensors_.begin(), tensors_.begin() + signature.inputs.size(),
                              has_turned_planes)
                : channels != Channels::none && first().dim() >= 4 &&
                      format_ == at::MemoryFormat::Contiguous && has_turned_planes(first());
}

int64_t PointwiseCall::axis() const { return channels_ == Channels::last ? first().dim() - 1 : 1; }

c10::SymDimVector PointwiseCall::sizes_of(int parts) const {
  c10::SymDimVector sizes(first().sym_sizes());
  if (parts != signature_.inputs[0]) sizes[axis()] = sizes[axis()] / signature_.inputs[0] * parts;
  return sizes;
}

Tensor PointwiseCall::new_tensor(c10::SymIntArrayRef sizes) const {
  if (turned_) return empty_turned(sizes, first().options());
  return channels_ == Channels::none ? empty_in_order_of(first())
                                     : empty(sizes, first().options(), format_);
}

void PointwiseCall::Operands::add(c10::ArrayRef<Tensor> more, c10::ArrayRef<int> their_parts) {
  tensors.append(more.begin(), more.end());
  parts.append(their_parts.begin(), their_parts.end());
}

void PointwiseCall::sweep(Launch launch, Roles& roles) const {
  Inputs held;
  if (channels_ == Channels::none)
    return launch(flat_sweep(roles.inputs.tensors, roles.outputs.tensors, held));
  for (Operands* role : {&roles.inputs, &roles.parameters, &roles.outputs, &roles.sums}) {
    for (Tensor& each : role->tensors) {
      if (turned_ && each.defined() && each.dim() == first().dim()) each = each.mT();
    }
  }
  if (channels_ == Channels::padded) return sweep_padded(launch, roles);
  Sweep sweep =
      sweep_over(C10_AS_INTARRAYREF_SLOW(sizes_of(1)), format_, channels_, dtype_of(first()));
  if (channels_ == Channels::last && turned_) {
    sweep.inner = first().size(-2);
    sweep.rows /= sweep.inner;
  }
  if (channels_ == Channels::of_each_sample && format_ == at::MemoryFormat::Contiguous)
    give_planes_rows(sweep, roles.inputs.tensors);
  // Each part of a tensor takes a slot.
  const auto fill = [&](auto* slot, const Operands& operands, const auto& data_of) {
    for (size_t i = 0; i < operands.tensors.size(); ++i) {
      const DType dtype = dtype_of(operands.tensors[i]);
      auto* data = data_of(operands.tensors[i]);
      for (int part = 0; part < operands.parts[i]; ++part, ++slot) {
        if (data == nullptr) continue;
        if constexpr (std::is_same_v<decltype(slot), Sweep::Full<decltype(data)>*>) {
          *slot = {advance(data, dtype, part * sweep.columns()),
                   operands.parts[i] * sweep.columns()};
        } else {
          *slot = {advance(data, dtype, part * sweep.channels), dtype};
        }
      }
    }
  };
  const auto is_whole = [](int parts) { return parts == 1; };
  const bool whole = std::ranges::all_of(roles.inputs.parts, is_whole) &&
                     std::ranges::all_of(roles.outputs.parts, is_whole);
  if (whole && channels_ == Channels::second && roles.sums.tensors.empty() && first().is_cuda() &&
      has_few_odd_rows(sweep)) {
    for (Tensor& each : roles.parameters.tensors)
      each = each.defined() ? each.expand({sweep.rows, sweep.channels}) : each;
    sweep.channels *= std::exchange(sweep.rows, 1);
  }
  if (whole) {
    for (size_t n = 0; n < roles.inputs.tensors.size(); ++n)
      place_input(sweep, n, roles.inputs.tensors[n], format_, held);
  } else {
    fill(sweep.inputs, roles.inputs, [&](const Tensor& each) { return held.dense(each, format_); });
  }
  fill(sweep.parameters, roles.parameters, [&](const Tensor& each) {
    // A GPU reads no packs beside a parameter with gaps, which costs more than a copy of it.
    const bool leads =
        &each == roles.parameters.tensors.data() &&
        (first().is_cpu() || first().numel() <= 2 * kSmallSweep || !sweep.has_dense_columns());
    const auto placement = whole && leads && each.defined()
                               ? placement_of(each, at::MemoryFormat::Contiguous, each.numel())
                               : std::nullopt;
    if (placement) sweep.parameter_spacing = placement->spacing;
    return placement ? held.as_is(each) : held.dense(each);
  });
  fill(sweep.outputs, roles.outputs, target_of);
  fill(sweep.sums, roles.sums, target_of);
  if (const auto odd = whole && first().is_cuda() ? take_odd_channels(sweep) : std::nullopt)
    launch(*odd);
  launch(sweep);
}

// One sweep for each range of channels in which the same tensors are present.
void PointwiseCall::sweep_padded(Launch launch, const Roles& roles) const {
  for (int64_t begin = 0, end = 0; begin < first().size(1); begin = end) {
    const auto reaches = [&](const Tensor& tensor) {
      return tensor.defined() && tensor.size(1) > begin;
    };
    end = first().size(1);
    for (const Tensor& input : roles.inputs.tensors)
      end = reaches(input) ? std::min(end, input.size(1)) : end;
    const auto narrowed = [&](Tensors tensors) {
      for (Tensor& each : tensors)
        each = reaches(each) ? each.narrow(1, begin, end - begin) : Tensor();
      return tensors;
    };
    const Tensors& outputs = roles.outputs.tensors;
    Inputs held;
    if (std::ranges::any_of(outputs, reaches))
      launch(flat_sweep(narrowed(roles.inputs.tensors), narrowed(outputs), held));
  }
}

Tensors PointwiseCall::forward(Launch launch) const {
  Tensors results;
  for (const int parts : signature_.outputs) results.push_back(new_tensor(sizes_of(parts)));
  if (first().is_meta() || first().numel() == 0) return results;
  const c10::ArrayRef<Tensor> arguments = tensors_;
  Roles roles;
  roles.inputs.add(arguments.slice(0, signature_.inputs.size()), signature_.inputs);
  roles.parameters.add(arguments.slice(signature_.inputs.size()), signature_.parameters);
  roles.outputs.add(results, signature_.outputs);
  sweep(launch, roles);
  return results;
}

Tensors PointwiseCall::backward(Launch launch, const c10::IValue* gradients, int64_t wanted,
                                const c10::IValue* tangents) const {
  const Checks check(signature_.name);
  const size_t inputs = signature_.inputs.size();
  Tensors incoming;
  Tensors output_tangents;
  for (int i = 0; i < static_cast<int>(signature_.outputs.size()); ++i) {
    const c10::SymDimVector sizes = sizes_of(signature_.outputs[i]);
    incoming.push_back(tensor_of(gradients[i]));
    check.shape("a gradient", incoming[i], sizes, "its output's");
    check.dtype("a gradient", incoming[i], {first().scalar_type()});
    if (tangents != nullptr)
      output_tangents.push_back(wants(wanted, i) ? new_tensor(sizes) : Tensor());
  }
  Tensors directions(tensors_.size());
  Tensors found(tensors_.size());
  for (int i = 0; i < signature_.differentiated; ++i) {
    if (tangents != nullptr) directions[i] = tensor_of(tangents[i]);
    check.like("a second gradient", directions[i], "its argument", tensors_[i]);
    if (!wants(wanted >> output_tangents.size(), i) || !tensors_[i].defined()) continue;
    const bool like_inputs =
        i < static_cast<int>(inputs) || (turned_ && channels_ == Channels::pixels);
    found[i] = like_inputs ? new_tensor(tensors_[i].sym_sizes()) : gradient_for(tensors_[i], true);
  }
  Tensors results = output_tangents;
  results.append(found.begin(), found.begin() + signature_.differentiated);
  const auto defined = [](const Tensor& result) { return result.defined(); };
  if (first().is_meta() || std::ranges::none_of(results, defined)) return results;
  if (first().numel() == 0) return zeroed(results);

  Roles roles;
  const auto split = [&](c10::ArrayRef<Tensor> all, Operands& full, Operands& per_channel) {
    full.add(all.slice(0, inputs), signature_.inputs);
    per_channel.add(all.slice(inputs), signature_.parameters);
  };
  split(tensors_, roles.inputs, roles.parameters);
  roles.inputs.add(incoming, signature_.outputs);
  split(found, roles.outputs, roles.sums);
  if (tangents != nullptr) {
    split(directions, roles.inputs, roles.parameters);
    roles.outputs.add(output_tangents, signature_.outputs);
  }
  sweep(launch, roles);
  return results;
}

std::vector<Composed> PointwiseCall::split() const {
  const at::ScalarType real = real_type(first());
  const size_t inputs = signature_.inputs.size();
  std::vector<Composed> parts;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const int count = i < inputs ? signature_.inputs[i] : signature_.parameters[i - inputs];
    Tensor whole = cast(tensors_[i], real);
    if (!whole.defined()) {
      parts.insert(parts.end(), count, {at::zeros({}, first().options().dtype(real))});
      continue;
    }
    if (channels_ == Channels::padded)
      whole = at::constant_pad_nd_symint(whole,
                                         {0, 0, 0, 0, 0, first().sym_size(1) - whole.sym_size(1)});
    if (i >= inputs && (channels_ == Channels::last || channels_ == Channels::second)) {
      whole = whole.flatten();
      for (int64_t dim = axis() + 1; dim < first().dim(); ++dim) whole = whole.unsqueeze(-1);
    }
    const int64_t dim = i < inputs ? axis() : 0;
    if (count == 1) {
      parts.push_back({whole});
      continue;
    }
    const std::vector<SymInt> widths(count, whole.sym_size(dim) / count);
    for (Tensor& part : whole.split_with_sizes_symint(widths, dim))
      parts.push_back({std::move(part)});
  }
  return parts;
}

Tensors PointwiseCall::join(const Composed* outputs) const {
  Tensors joined;
  for (const int count : signature_.outputs) {
    std::vector<Tensor> parts(count);
    for (Tensor& part : parts) part = (outputs++)->tensor;
    const Tensor whole = count == 1 ? parts[0] : at::cat(parts, axis());
    // A formula may return an input as it is, and an operator must not.
    const bool copy =
        std::ranges::any_of(tensors_, [&](const Tensor& input) { return input.is_same(whole); });
    joined.push_back(whole.to(first().scalar_type(), /*non_blocking=*/false, copy));
  }
  return joined;
}

}  // namespace detail
}  // namespace torchops
