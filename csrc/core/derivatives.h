// The record of one operator, and how autograd treats it. Private to the registration glue.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

#include "core/operator.h"

namespace torchops {

// Where an argument of a backward operator comes from.
struct Source {
  enum class Kind : uint8_t { gradient, argument, output, size, wanted };
  Kind kind;
  int position = 0;
};

// How vmap reaches a kernel, as the methods of `Definition` describe.
enum class Mapping : uint8_t { composed, batching, broadcasting, channels };

constexpr size_t kMostArguments = 36, kMostReturns = 16;

struct Operator {
  int64_t id;
  c10::OperatorHandle handle;
  Kernel kernel;
  Kernel reference;
  Kernel native;  // tried first
  std::vector<int> promoted;
  Mapping mapping = Mapping::composed;
  int batched = 0;  // how many of the first arguments lead with the results' batch dimension
  int unbatched_rank = 0;
  bool maps_samples = false;  // where `mapping` does not serve

  bool takes_wanted = false;  // as its last argument
  bool follows_autocast = false;
  int host_argument = -1;  // may be on the CPU, wherever the others are

  const Operator* backward = nullptr;
  std::vector<Source> sources;       // one for each argument of the backward
  std::vector<int> targets;          // for each of its returns, the argument whose gradient that is
  const Operator* parent = nullptr;  // the operator that this is the backward of

  // An argument, and the one whose gradient it shares.
  std::vector<std::pair<int, int>> shared_gradients;
  int addend = -1;  // the argument that has the first output's gradient

  const std::vector<c10::Argument>& arguments() const { return handle.schema().arguments(); }
  const std::vector<c10::Argument>& returns() const { return handle.schema().returns(); }
};

const Operator& operator_with_id(int64_t id);

// Replaces the arguments at the end of the stack by the results.
void replace_arguments(const Operator& op, Stack& stack, Tensors results);

// Calls through the dispatcher, with a stack that holds the arguments alone.
Tensors dispatch(const Operator& op, Stack& stack);

bool carries_gradient(const Operator& op, int output);

Tensors run_kernel(const Operator& op, const c10::IValue* arguments);
Tensors run_reference(const Operator& op, const c10::IValue* arguments);

// Gives `results` their history, from the arguments whose bit is set in `tracked`.
void record(const Operator& op, const c10::IValue* arguments, int64_t tracked, Tensors& results);

// The kernel for the Autograd keys.
void run_autograd(const Operator& op, c10::DispatchKeySet keys, Stack& stack);

}  // namespace torchops
