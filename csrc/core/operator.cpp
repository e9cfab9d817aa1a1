#include "core/operator.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <deque>
#include <sstream>

#include "core/checks.h"
#include "core/derivatives.h"
#include "core/transforms.h"

namespace torchops {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using detail::tensor_of;

std::deque<Operator>& operators() {
  static std::deque<Operator> all;
  return all;
}

// "name" or "name.overload"
std::string short_name(const c10::OperatorName& name) {
  const std::string base = name.name.substr(name.name.rfind(':') + 1);
  return name.overload_name.empty() ? base : base + "." + name.overload_name;
}

Operator& operator_named(std::string_view name) {
  for (Operator& op : operators()) {
    if (short_name(op.handle.operator_name()) == name) return op;
  }
  TORCH_CHECK(false, "torchops has no operator ", name);
}

int position_of(const std::vector<c10::Argument>& arguments, std::string_view name) {
  const auto found = std::ranges::find_if(
      arguments, [&](const c10::Argument& each) { return each.name() == name; });
  return found == arguments.end() ? -1 : static_cast<int>(found - arguments.begin());
}

int position_with_affixes(const std::vector<c10::Argument>& arguments, const std::string& prefix,
                          const std::string& suffix, const std::string& name) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (std::string(prefix).append(arguments[i].name()).append(suffix) == name) {
      return static_cast<int>(i);
    }
  }
  return -1;
}

Source find_source(const Operator& op, const std::string& name) {
  using Kind = Source::Kind;
  if (name == "wanted") return {Kind::wanted};
  for (const Source source :
       {Source{Kind::argument, position_of(op.arguments(), name)},
        {Kind::gradient, position_with_affixes(op.returns(), "grad_", "", name)},
        {Kind::output, position_of(op.returns(), name)},
        {Kind::size, position_with_affixes(op.arguments(), "", "_size", name)}}) {
    if (source.position >= 0) return source;
  }
  TORCH_CHECK(false, op.handle.operator_name(), " has nothing to pass as ", name);
}

void connect(Operator& op, const Operator& backward) {
  op.backward = &backward;
  for (const c10::Argument& argument : backward.arguments()) {
    op.sources.push_back(find_source(op, argument.name()));
  }
  for (const c10::Argument& result : backward.returns()) {
    op.targets.push_back(position_with_affixes(op.arguments(), "grad_", "", result.name()));
    TORCH_CHECK(op.targets.back() >= 0, op.handle.operator_name(), " cannot take ", result.name());
  }
}

c10::IValue* arguments_of(const Operator& op, Stack& stack) {
  return stack.data() + stack.size() - op.arguments().size();
}

// The device of every tensor argument. Composites move scalars from the CPU themselves.
std::optional<c10::Device> common_device(const Operator& op, const c10::IValue* arguments) {
  std::optional<c10::Device> device;
  size_t first = 0;
  const auto visit = [&](const Tensor& tensor, size_t i) {
    if (!tensor.defined()) return;
    if (!op.kernel && tensor.is_cpu() &&
        (tensor.dim() == 0 || static_cast<int>(i) == op.host_argument))
      return;
    if (!device) {
      device = tensor.device();
      first = i;
    }
    TORCH_CHECK(tensor.device() == *device, op.handle.operator_name().name, ": expected ",
                op.arguments()[i].name(), " on the device of ", op.arguments()[first].name(), ", ",
                *device, ", but it is on ", tensor.device());
  };
  for (size_t i = 0, count = op.arguments().size(); i < count; ++i) {
    if (arguments[i].isTensor()) visit(arguments[i].toTensor(), i);
    if (!arguments[i].isList()) continue;
    for (const c10::IValue& item : arguments[i].toListRef()) {
      if (item.isTensor()) visit(item.toTensor(), i);
    }
  }
  return device;
}

// Kernels shift these bits.
void check_wanted(const Operator& op, const c10::IValue* arguments) {
  if (!op.takes_wanted) return;
  const int64_t wanted = arguments[op.arguments().size() - 1].toInt();
  TORCH_CHECK_VALUE(wanted >= 0 && wanted < int64_t{1} << op.returns().size(),
                    op.handle.operator_name().name, ": expected wanted with a bit for each of ",
                    op.returns().size(), " results, but got ", wanted);
}

void promote(const Operator& op, c10::IValue* arguments) {
  const auto castable = [](const Tensor& tensor) {
    return tensor.defined() && tensor.is_floating_point();
  };
  std::optional<at::ScalarType> widest;
  for (const int i : op.promoted) {
    const Tensor& tensor = tensor_of(arguments[i]);
    if (!castable(tensor)) continue;
    widest = c10::promoteTypes(widest.value_or(tensor.scalar_type()), tensor.scalar_type());
  }
  if (!widest) return;
  for (int i = 0; i < static_cast<int>(op.arguments().size()); ++i) {
    const Tensor& tensor = tensor_of(arguments[i]);
    if (!castable(tensor) || tensor.scalar_type() == *widest ||
        op.arguments()[i].alias_info() != nullptr)
      continue;
    // Parameters may be wider than the rest, but not narrower.
    const bool promoted = std::ranges::contains(op.promoted, i);
    arguments[i] = tensor.to(promoted ? *widest : c10::promoteTypes(tensor.scalar_type(), *widest));
  }
}

DispatchKeySet suspended_autocast(const Operator& op) {
  return op.follows_autocast ? DispatchKeySet() : c10::autocast_dispatch_keyset;
}

void run_backend(const Operator& op, DispatchKeySet /*keys*/, Stack& stack) {
  replace_arguments(op, stack, run_kernel(op, arguments_of(op, stack)));
}

void run_composed(const Operator& op, DispatchKeySet /*keys*/, Stack& stack) {
  const c10::IValue* arguments = arguments_of(op, stack);
  common_device(op, arguments);
  replace_arguments(op, stack, run_reference(op, arguments));
}

void run_untracked(const Operator& op, DispatchKeySet keys, Stack& stack) {
  if (at::GradMode::is_enabled()) {
    const c10::IValue* arguments = arguments_of(op, stack);
    for (size_t i = 0; i < op.arguments().size(); ++i) {
      const c10::AliasInfo* alias = op.arguments()[i].alias_info();
      if (alias == nullptr) continue;
      const auto tracked = [](const c10::IValue& value) {
        return tensor_of(value).defined() && value.toTensor().requires_grad();
      };
      const auto values =
          arguments[i].isList() ? arguments[i].toListRef() : c10::ArrayRef(arguments[i]);
      TORCH_CHECK(std::ranges::none_of(values, tracked), op.handle.operator_name().name, ": ",
                  op.arguments()[i].name(),
                  " requires a gradient, and an update in place has none. Call this under "
                  "torch.no_grad().");
    }
  }
  const at::AutoGradMode untracked(false);
  op.handle.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
}

void run_autocast(const Operator& op, DispatchKeySet keys, Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard suspended(suspended_autocast(op));
  promote(op, arguments_of(op, stack));
  op.handle.redispatchBoxed(keys - c10::autocast_dispatch_keyset, &stack);
}

thread_local bool transformed_in_autocast = false;

// torch.func's key comes before autocast's, so the cast is made here too.
void run_transformed(const Operator& op, DispatchKeySet keys, Stack& stack) {
  const bool autocast = keys.has_any(c10::autocast_dispatch_keyset);
  if (autocast) promote(op, arguments_of(op, stack));
  const auto restore = c10::make_scope_exit(
      [before = std::exchange(transformed_in_autocast, autocast || transformed_in_autocast)] {
        transformed_in_autocast = before;
      });
  const c10::impl::ExcludeDispatchKeyGuard suspended(suspended_autocast(op));
  if (!try_differentiating(op, stack) && !try_mapping(op, stack)) run_composed(op, keys, stack);
}

using Handler = void(const Operator&, DispatchKeySet, Stack&);

class BoundHandler : public c10::OperatorKernel {
 public:
  BoundHandler(const Operator& op, Handler* handler) : op_(op), handler_(handler) {}

  void operator()(const c10::OperatorHandle& /*handle*/, DispatchKeySet keys, Stack* stack) {
    handler_(op_, keys, *stack);
  }

 private:
  const Operator& op_;
  Handler* handler_;
};

void implement(torch::Library& library, const Operator& op, Handler* handler,
               std::initializer_list<DispatchKey> keys) {
  for (const DispatchKey key : keys) {
    auto function =
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoundHandler>(op, handler));
    library.impl(short_name(op.handle.operator_name()).c_str(),
                 torch::dispatch(key, std::move(function)));
  }
}

Operator& declare(torch::Library& library, const char* schema, Kernel kernel, Kernel reference) {
  c10::FunctionSchema parsed = torch::schema(schema);
  const std::string name = "torchops::" + parsed.name();
  const std::string overload = parsed.overload_name();
  for (const Kernel* function : {&kernel, &reference}) {
    TORCH_CHECK(!*function || function->arity() == parsed.arguments().size(), name,
                ": a function takes other arguments than the schema");
  }
  TORCH_CHECK(
      parsed.arguments().size() <= kMostArguments && parsed.returns().size() <= kMostReturns, name,
      " has too many arguments or returns");
  library.def(std::move(parsed), {at::Tag::pt2_compliant_tag});
  Operator& op = operators().emplace_back(
      Operator{static_cast<int64_t>(operators().size()),
               c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()),
               std::move(kernel), std::move(reference)});
  op.takes_wanted = op.arguments().back().name() == "wanted";
  implement(library, op, run_autocast, {DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA});
  if (op.kernel) {
    implement(library, op, run_backend, {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::Meta});
  }
  return op;
}

Operator& declare_differentiable(torch::Library& library, const char* schema, Kernel kernel,
                                 Kernel reference) {
  Operator& op = declare(library, schema, std::move(kernel), std::move(reference));
  implement(library, op, run_transformed, {DispatchKey::FuncTorchDynamicLayerFrontMode});
  if (op.kernel) {
    implement(library, op, run_autograd, {DispatchKey::Autograd});
  } else {
    implement(library, op, run_composed, {DispatchKey::CompositeImplicitAutograd});
  }
  return op;
}

}  // namespace

bool backward_may_be_autocast() { return transformed_in_autocast; }

const Operator& operator_with_id(int64_t id) { return operators()[id]; }

void replace_arguments(const Operator& op, Stack& stack, Tensors results) {
  stack.resize(stack.size() - op.arguments().size());
  for (Tensor& result : results) stack.emplace_back(std::move(result));
}

Tensors run_kernel(const Operator& op, const c10::IValue* arguments) {
  check_wanted(op, arguments);
  const c10::OptionalDeviceGuard guard(common_device(op, arguments));
  return op.kernel(arguments);
}

Tensors dispatch(const Operator& op, Stack& stack) {
  op.handle.callBoxed(&stack);
  Tensors results;
  for (c10::IValue& result : stack)
    results.push_back(result.isTensor() ? std::move(result).toTensor() : Tensor());
  return results;
}

Definition define(torch::Library& library, const char* schema, Kernel kernel, Kernel reference) {
  return {library,
          declare_differentiable(library, schema, std::move(kernel), std::move(reference))};
}

Definition define_composite(torch::Library& library, const char* schema, Kernel composition) {
  return define(library, schema, {}, std::move(composition));
}

void define_nondifferentiable(torch::Library& library, const char* schema, Kernel kernel) {
  const Operator& op = declare(library, schema, std::move(kernel), {});
  implement(library, op, run_untracked, {DispatchKey::Autograd});
}

Definition Definition::promoting(std::initializer_list<const char*> arguments) const {
  for (const char* name : arguments) {
    op_.promoted.push_back(position_of(op_.arguments(), name));
    TORCH_CHECK(op_.promoted.back() >= 0, op_.handle.operator_name(), " has no argument ", name);
  }
  return *this;
}

Definition Definition::sharing_gradient(const char* argument,
                                        std::initializer_list<const char*> others) const {
  // The backward receives them too, and its own backward treats them the same way.
  for (Operator* op : {&op_, &operators()[op_.backward->id]}) {
    for (const char* other : others)
      op->shared_gradients.emplace_back(position_of(op->arguments(), other),
                                        position_of(op->arguments(), argument));
  }
  return *this;
}

Definition Definition::batching(int count, int unbatched_rank) const {
  op_.batched = count;
  op_.mapping = Mapping::batching;
  op_.unbatched_rank = unbatched_rank;
  return *this;
}

Definition Definition::broadcasting(int count, int least_rank) const {
  batching(count, least_rank);
  op_.mapping = Mapping::broadcasting;
  return *this;
}

Definition Definition::mapping_channels() const {
  op_.mapping = Mapping::channels;
  return *this;
}

Definition Definition::mapping_samples() const {
  op_.maps_samples = true;
  return *this;
}

Definition Definition::adding(const char* argument) const {
  op_.addend = position_of(op_.arguments(), argument);
  return *this;
}

Definition Definition::trying_first(Kernel native) const {
  op_.native = std::move(native);
  return *this;
}

Definition Definition::accepting_on_host(const char* argument) const {
  op_.host_argument = position_of(op_.arguments(), argument);
  return *this;
}

Definition Definition::following_autocast() const {
  op_.follows_autocast = true;
  return *this;
}

Definition Definition::backward(const char* schema, Kernel kernel, Kernel reference) const {
  Operator& backward =
      declare_differentiable(library_, schema, std::move(kernel), std::move(reference));
  backward.parent = &op_;
  connect(op_, backward);
  return {library_, backward};
}

Definition Definition::backward(Kernel kernel, int tensors) const {
  const std::string name = short_name(op_.handle.operator_name());
  std::ostringstream schema;
  schema << (name[0] == '_' ? "" : "_") << name << "_backward(";
  for (const c10::Argument& result : op_.returns())
    schema << "Tensor? grad_" << result.name() << ", ";
  for (const c10::Argument& argument : op_.arguments()) {
    schema << c10::Argument(argument.name(), argument.type(), argument.real_type()) << ", ";
  }
  schema << "int wanted) -> (";
  for (int i = 0; i < tensors; ++i)
    schema << (i == 0 ? "" : ", ") << "Tensor grad_" << op_.arguments()[i].name();
  schema << ")";
  return backward(schema.str().c_str(), std::move(kernel));
}

Definition Definition::double_backward(Kernel kernel) const {
  std::ostringstream schema;
  const std::string name = short_name(op_.handle.operator_name());
  schema << name.substr(0, name.rfind("backward")) << "double_backward(";
  for (const c10::Argument& result : op_.returns())
    schema << "Tensor? grad_" << result.name() << ", ";
  std::string results;
  for (size_t i = 0; i < op_.arguments().size(); ++i) {
    schema << (i == 0 ? "" : ", ") << op_.arguments()[i];
    if (op_.parent->sources[i].kind == Source::Kind::gradient) {
      results += ", Tensor grad_" + op_.arguments()[i].name();
    }
  }
  for (const c10::Argument& result : op_.returns()) results += ", Tensor " + result.name();
  if (!op_.takes_wanted) schema << ", int wanted";
  schema << ") -> (" << results.substr(2) << ")";
  return backward(schema.str().c_str(), std::move(kernel));
}

Definition Definition::transposed_by(const char* name) const {
  Operator& transpose = operator_named(name);
  op_.backward = &transpose;
  op_.targets = {0};
  op_.sources = {{Source::Kind::gradient, 0}};
  for (size_t i = 1; i < transpose.arguments().size(); ++i) {
    op_.sources.push_back(find_source(op_, transpose.arguments()[i].name()));
  }
  return {library_, transpose};
}

Call::Call(const char* name) : op_(operator_named(name)) {}

Tensors Call::call(Stack& stack) const { return dispatch(op_, stack); }

}  // namespace torchops
