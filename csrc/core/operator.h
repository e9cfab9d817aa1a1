// Defines an operator with all that it promises: kernels, derivatives of any order, forward mode,
// torch.func and autocast. docs/adding_an_operator.md walks through one.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>
#include <torch/library.h>

#include <algorithm>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

namespace torchops {

using at::Tensor;
using c10::SymInt;
using Tensors = c10::SmallVector<Tensor, 8>;
using Stack = std::vector<c10::IValue>;

namespace detail {

// An absent tensor is None on the stack, and undefined in our functions.
inline const Tensor& tensor_of(const c10::IValue& value) {
  static const Tensor undefined;
  return value.isTensor() ? value.toTensor() : undefined;
}

}  // namespace detail

// A `Tensor[]` argument where it lies, since a copy would count a reference to each tensor.
class List {
 public:
  explicit List(const c10::IValue& value) : items_(value.toListRef()) {}

  size_t size() const { return items_.size(); }
  const Tensor& operator[](size_t i) const { return detail::tensor_of(items_[i]); }

 private:
  c10::ArrayRef<c10::IValue> items_;
};

namespace detail {

template <class T>
decltype(auto) unbox(const c10::IValue& value) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return tensor_of(value);
  } else if constexpr (std::is_same_v<T, List>) {
    return List(value);
  } else if constexpr (std::is_same_v<T, std::vector<SymInt>>) {
    return value.toSymIntVector();
  } else if constexpr (std::is_base_of_v<c10::SmallVectorImpl<int64_t>, T>) {
    T numbers;
    for (const c10::IValue& item : value.toListRef()) numbers.push_back(item.toInt());
    return numbers;
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    return std::string_view(value.toStringRef());
  } else {
    return value.to<T>();
  }
}

template <class Result, class... Arguments, size_t... I>
Result call_boxed(Result (*function)(Arguments...), const c10::IValue* arguments,
                  std::index_sequence<I...> /*positions*/) {
  return function(unbox<std::decay_t<Arguments>>(arguments[I])...);
}

template <class Result, class... Arguments>
Result call_boxed(Result (*function)(Arguments...), const c10::IValue* arguments) {
  return call_boxed(function, arguments, std::index_sequence_for<Arguments...>{});
}

template <class T>
c10::IValue box(const T& value) {
  if constexpr (std::is_same_v<T, Tensor>) {
    if (!value.defined()) return {};
  }
  if constexpr (std::is_base_of_v<c10::SmallVectorImpl<int64_t>, T>) {
    return c10::IValue(at::IntArrayRef(value));
  } else {
    return c10::IValue(value);
  }
}

}  // namespace detail

// A plain function, which takes the schema's arguments and returns nothing, a Tensor or Tensors.
class Kernel {
 public:
  Kernel() = default;

  template <class Result, class... Arguments>
  Kernel(Result (*function)(Arguments...))  // NOLINT(google-explicit-constructor)
      : arity_(sizeof...(Arguments)), call_([function](const c10::IValue* arguments) {
          if constexpr (std::is_void_v<Result>) {
            detail::call_boxed(function, arguments);
            return Tensors();
          } else {
            return Tensors{detail::call_boxed(function, arguments)};
          }
        }) {}

  Kernel(size_t arity, std::function<Tensors(const c10::IValue*)> call)
      : arity_(arity), call_(std::move(call)) {}

  explicit operator bool() const { return static_cast<bool>(call_); }
  size_t arity() const { return arity_; }
  Tensors operator()(const c10::IValue* arguments) const { return call_(arguments); }

 private:
  size_t arity_ = 0;
  std::function<Tensors(const c10::IValue*)> call_;
};

struct Operator;

// Adds to the definition of an operator.
class Definition {
 public:
  Definition(torch::Library& library, Operator& op) : library_(library), op_(op) {}

  // Under autocast, these arguments are cast to the widest of their types.
  Definition promoting(std::initializer_list<const char*> arguments) const;

  // The first `count` arguments lead with a batch dimension, as all results do, and its items do
  // not meet. vmap of those arguments then reaches the kernel. A first argument of at most
  // `unbatched_rank` dimensions has no batch yet.
  Definition batching(int count, int unbatched_rank = 1) const;

  // The same for an operator that takes any number of leading dimensions before `least_rank`
  // others.
  Definition broadcasting(int count, int least_rank) const;

  // Every tensor is [C] or [B, C, ...], and channels do not meet, so vmap makes more of them.
  Definition mapping_channels() const;

  // The reference takes so many steps that vmap over a few samples calls the kernel for each,
  // unless one call serves all. Like the reference, that leaves out the results without a gradient.
  Definition mapping_samples() const;

  // These arguments enter only through their sum with `argument`, and so have its gradient.
  Definition sharing_gradient(const char* argument,
                              std::initializer_list<const char*> others) const;

  // This argument is just added to the first output, and so has that output's gradient.
  Definition adding(const char* argument) const;

  // Where one of ATen's operators is the quicker way, not least to record, `native` returns its
  // result, and else none. torch.func.grad and vjp keep the backward, which notices changed inputs.
  Definition trying_first(Kernel native) const;

  // A composite accepts this argument on the CPU beside tensors on any device.
  Definition accepting_on_host(const char* argument) const;

  // Leaves autocast on inside a composite, for the matrix products that it calls.
  Definition following_autocast() const;

  // Defines this operator's backward, and returns that. Names alone connect the two. It receives:
  //   grad_<output>   that output's gradient, or None
  //   <name>          that argument or output, which is saved
  //   <name>_size     the sizes of that argument, which is not
  //   wanted          a bit for each of its returns that is needed
  // and it returns grad_<argument>. What has no grad_ counterpart has no derivative. Without a
  // reference of its own it differentiates this operator's, and so must receive every argument.
  Definition backward(const char* schema, Kernel kernel, Kernel reference = {}) const;

  // The same with the usual schema, `_x_backward`: it receives a gradient for each return,
  // then all the arguments and `wanted`, and returns a gradient for each of the first `tensors`.
  Definition backward(Kernel kernel, int tensors) const;

  // For a backward operator `_x_backward`, defines its own backward, `_x_double_backward`. That
  // receives a gradient for each return and then all the arguments, and returns the gradients of
  // the incoming gradients, followed by what `_x_backward` returns.
  Definition double_backward(Kernel kernel) const;

  // For an operator that is linear in its first argument: the backward is `name`, whose first
  // argument takes the gradient, and whose other arguments are found by name.
  Definition transposed_by(const char* name) const;

 private:
  torch::Library& library_;
  Operator& op_;
};

// `kernel` serves the CPU, CUDA and Meta backends. `reference` is the same function composed from
// ATen: it serves forward mode, nested torch.func transforms, and the derivatives beyond the last
// backward operator.
Definition define(torch::Library& library, const char* schema, Kernel kernel, Kernel reference);

// An operator that only calls others.
Definition define_composite(torch::Library& library, const char* schema, Kernel composition);

// An operator that has no derivative, such as one that updates its arguments.
void define_nondifferentiable(torch::Library& library, const char* schema, Kernel kernel);

// Calls one of our operators through the dispatcher, with all its arguments.
class Call {
 public:
  explicit Call(const char* name);

  template <class... Arguments>
  Tensors operator()(const Arguments&... arguments) const {
    Stack stack;
    stack.reserve(sizeof...(Arguments));
    (stack.push_back(detail::box(arguments)), ...);
    return call(stack);
  }

 private:
  Tensors call(Stack& stack) const;

  const Operator& op_;
};

inline bool wants(int64_t wanted, int result) { return (wanted >> result & 1) != 0; }

// Whether any of the first `results` is wanted.
inline bool wants_any(int64_t wanted, int results) { return wanted % (1 << results) != 0; }

}  // namespace torchops
