#include "core/pointwise_operator.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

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
    if (std::equal(name.begin(), name.end(), known.begin(), known.end(), same))
      return static_cast<Activation>(i);
  }
  check.that(false, "expected an activation among ", c10::Join(", ", kActivationNames),
             ", but got \"", name, '"');
  return {};
}

Sweep sweep_over(at::IntArrayRef sizes, at::MemoryFormat format, Channels channels, DType dtype) {
  const int64_t count = c10::multiply_integers(sizes);
  if (channels == Channels::none) return {dtype, 1, 1, 1, count};
  if (channels == Channels::last) return {dtype, 1, count / sizes.back(), sizes.back(), 1};
  const int64_t batch = sizes[0];
  const int64_t depth = sizes[1];
  const int64_t area = count / (batch * depth);
  const bool planar = format == at::MemoryFormat::Contiguous;
  if (channels == Channels::second)
    return planar ? Sweep{dtype, 1, batch, depth, area} : Sweep{dtype, 1, batch * area, depth, 1};
  if (channels == Channels::of_each_sample)
    return planar ? Sweep{dtype, 1, 1, batch * depth, area} : Sweep{dtype, batch, area, depth, 1};
  return planar ? Sweep{dtype, batch, depth, area, 1} : Sweep{dtype, 1, 1, batch * area, depth};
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
}

int64_t PointwiseCall::axis() const { return channels_ == Channels::last ? first().dim() - 1 : 1; }

c10::SymDimVector PointwiseCall::sizes_of(int parts) const {
  c10::SymDimVector sizes(first().sym_sizes());
  if (parts != signature_.inputs[0]) sizes[axis()] = sizes[axis()] / signature_.inputs[0] * parts;
  return sizes;
}

Sweep PointwiseCall::start() const {
  return sweep_over(C10_AS_INTARRAYREF_SLOW(sizes_of(1)), format_, channels_, dtype_of(first()));
}

namespace {

// Fills a sweep's slots, a tensor at a time.
class Slots {
 public:
  explicit Slots(Sweep& sweep)
      : sweep_(sweep),
        input_(sweep.inputs),
        output_(sweep.outputs),
        parameter_(sweep.parameters),
        sum_(sweep.sums) {}

  void input(const void* data, int parts) {
    add(input_, data, parts, sweep_.dtype, sweep_.columns(), parts);
  }
  void output(const Tensor& tensor, int parts) {
    add(output_, target_of(tensor), parts, sweep_.dtype, sweep_.columns(), parts);
  }
  void parameter(const void* data, DType dtype, int parts) {
    add(parameter_, data, parts, dtype, sweep_.channels, dtype);
  }
  void sum(const Tensor& tensor, int parts) {
    add(sum_, target_of(tensor), parts, dtype_of(tensor), sweep_.channels, dtype_of(tensor));
  }

 private:
  template <class Slot, class Pointer, class Detail>
  static void add(Slot*& slot, Pointer data, int parts, DType dtype, int64_t part_size,
                  Detail detail) {
    for (int part = 0; part < parts; ++part)
      *slot++ = {data == nullptr ? nullptr : advance(data, dtype, part * part_size), detail};
  }

  Sweep& sweep_;
  Sweep::Full<const void*>* input_;
  Sweep::Full<void*>* output_;
  Sweep::PerChannel<const void*>* parameter_;
  Sweep::PerChannel<void*>* sum_;
};

}  // namespace

bool PointwiseCall::forward(Sweep& sweep) {
  for (const int parts : signature_.outputs)
    results.push_back(empty(sizes_of(parts), first().options(), format_));
  if (first().is_meta() || first().numel() == 0) return false;
  sweep = start();
  Slots slots(sweep);
  const Tensor* tensor = tensors_.data();
  for (const int parts : signature_.inputs) slots.input(held_.dense(*tensor++, format_), parts);
  for (const int parts : signature_.parameters) {
    slots.parameter(held_.dense(*tensor), dtype_of(*tensor), parts);
    ++tensor;
  }
  for (size_t i = 0; i < results.size(); ++i) slots.output(results[i], signature_.outputs[i]);
  return true;
}

bool PointwiseCall::backward(Sweep& sweep, const c10::IValue* gradients, int64_t wanted,
                             const c10::IValue* tangents) {
  const Checks check(signature_.name);
  const auto inputs = static_cast<int>(signature_.inputs.size());
  const auto outputs = static_cast<int>(signature_.outputs.size());
  const auto tensors = static_cast<int>(tensors_.size());
  for (int i = 0; i < outputs; ++i) {
    const c10::SymDimVector sizes = sizes_of(signature_.outputs[i]);
    check.shape("a gradient", tensor_of(gradients[i]), sizes, "its output's");
    check.dtype("a gradient", tensor_of(gradients[i]), {first().scalar_type()});
    if (tangents != nullptr)
      results.push_back(wants(wanted, i) ? empty(sizes, first().options(), format_) : Tensor());
  }
  const auto before = static_cast<int>(results.size());
  for (int i = 0; i < signature_.differentiated; ++i) {
    if (tangents != nullptr)
      check.like("a second gradient", tensor_of(tangents[i]), "its argument", tensors_[i]);
    results.push_back(gradient_for(tensors_[i], wants(wanted, before + i),
                                   i < inputs ? format_ : at::MemoryFormat::Contiguous));
  }
  if (first().is_meta()) return false;
  if (first().numel() == 0) {
    zeroed(results);
    return false;
  }
  sweep = start();
  Slots slots(sweep);
  const auto add_operands = [&](const auto& tensor_at) {
    for (int i = 0; i < inputs; ++i)
      slots.input(held_.dense(tensor_at(i), format_), signature_.inputs[i]);
    for (int i = inputs; i < tensors; ++i)
      slots.parameter(held_.dense(tensor_at(i)), dtype_of(tensors_[i]),
                      signature_.parameters[i - inputs]);
  };
  add_operands([&](int i) -> const Tensor& { return tensors_[i]; });
  for (int i = 0; i < outputs; ++i)
    slots.input(held_.dense(tensor_of(gradients[i]), format_), signature_.outputs[i]);
  if (tangents != nullptr)
    add_operands(
        [&](int i) { return i < signature_.differentiated ? tensor_of(tangents[i]) : Tensor(); });
  for (int i = 0; i < inputs; ++i)
    slots.output(i < signature_.differentiated ? results[before + i] : Tensor(),
                 signature_.inputs[i]);
  for (int i = 0; i < before; ++i) slots.output(results[i], signature_.outputs[i]);
  for (int i = inputs; i < tensors; ++i)
    slots.sum(results[before + i], signature_.parameters[i - inputs]);
  return true;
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
    if (i >= inputs && (channels_ == Channels::last || channels_ == Channels::second)) {
      whole = whole.flatten();
      for (int64_t dim = axis() + 1; dim < first().dim(); ++dim) whole = whole.unsqueeze(-1);
    }
    const int64_t dim = i < inputs ? axis() : 0;
    for (int part = 0; part < count; ++part) {
      parts.push_back({count == 1 ? whole
                                  : whole.narrow_symint(dim, whole.sym_size(dim) / count * part,
                                                        whole.sym_size(dim) / count)});
    }
  }
  return parts;
}

Tensors PointwiseCall::join(const Composed* outputs) const {
  Tensors joined;
  for (const int count : signature_.outputs) {
    std::vector<Tensor> parts(count);
    for (Tensor& part : parts) part = (outputs++)->tensor;
    // A formula may return an input as it is, and an operator must not.
    joined.push_back((count == 1 ? parts[0] : at::cat(parts, axis()))
                         .to(first().scalar_type(), false, /*copy=*/true));
  }
  return joined;
}

}  // namespace detail
}  // namespace torchops
