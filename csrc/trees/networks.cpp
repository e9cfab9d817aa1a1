// The tree networks: the passes of their operator, and registration.
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "core/matrix_product.h"
#include "core/tensors.h"
#include "trees/network.h"
#include "trees/tensor_units.h"

namespace torchops {
namespace {

constexpr const Checks& check = kNetworkCheck;

// Each tensor in the type type_of(its number), through one launch for all.
template <class TypeOf>
Tensors converted(Tensors tensors, const TypeOf& type_of) {
  Tensors sources, targets;
  for (size_t n = 0; n < tensors.size(); ++n) {
    if (!tensors[n].defined() || tensors[n].scalar_type() == type_of(n)) continue;
    sources.push_back(tensors[n]);
    tensors[n] = empty(tensors[n].sym_sizes(), tensors[n].options().dtype(type_of(n)));
    targets.push_back(tensors[n]);
  }
  if (!targets.empty() && !targets[0].is_meta()) at::_foreach_copy_(targets, sources);
  return tensors;
}

// 16-bit networks run in float32, which keeps errors from growing with the height. The leaves are
// converted later, as they are copied.
Network with_real_parameters(const Network& network) {
  const Tensors reals = converted({network.tensor_as_it_lies(), network.weight, network.bias},
                                  [&](size_t /*n*/) { return real_type(network.leaves); });
  return {network.leaves, network.leaf_cells, reals[0], reals[1], reals[2]};
}

// result = rows · matrix, which unlike ATen's product does not follow the switch for TF32.
Tensor multiply_into(const Tensor& result, const Tensor& rows, const Tensor& matrix,
                     bool transposed, bool tf32 = false) {
  Inputs inputs;
  run_on_device_of(result, MatrixProduct{dtype_of(result),
                                         result.size(0),
                                         result.size(1),
                                         rows.size(1),
                                         {inputs.dense(rows), rows.size(1)},
                                         {inputs.dense(matrix), matrix.size(1), 0, transposed},
                                         {target_of(result), result.size(1)},
                                         /*accumulate=*/false,
                                         /*batch=*/1,
                                         tf32});
  return result;
}

// Σ gates ⊗ middle ⊗ last over the rows, where `middle` may be absent. Going by runs of rows bounds
// both the memory of the outer product and the rounding error of a long sum.
Tensor sum_over_rows(const Tensor& gates, const Tensor& middle, const Tensor& last,
                     bool tf32 = false) {
  constexpr int64_t kLongestRun = 8192;
  const int64_t most_elements = gates.is_cpu() ? 1 << 19 : 1 << 24;
  const int64_t width = gates.size(1) * (middle.defined() ? middle.size(1) : 1);
  const int64_t run =
      middle.defined() || gates.is_cpu()
          ? std::clamp<int64_t>(most_elements / width, 256, gates.is_cpu() ? 1024 : kLongestRun)
          : gates.size(0);
  Tensor sum = at::empty({width, last.size(1)}, last.options());
  for (int64_t first = 0; first < gates.size(0); first += run) {
    const auto rows = [&](const Tensor& x) {
      return run >= x.size(0) ? x : x.slice(0, first, first + run);
    };
    const Tensor factor = middle.defined()
                              ? rows(gates).unsqueeze(2).mul(rows(middle).unsqueeze(1)).flatten(1)
                              : rows(gates);
    const Tensor other = rows(last);
    Inputs inputs;
    run_on_device_of(sum, MatrixProduct{dtype_of(sum),
                                        width,
                                        other.size(1),
                                        other.size(0),
                                        Matrices{inputs.dense(factor), width}.t(),
                                        {inputs.dense(other), other.size(1)},
                                        {target_of(sum), other.size(1)},
                                        /*accumulate=*/first > 0,
                                        /*batch=*/1,
                                        tf32});
  }
  return sum;
}

// What a walk up leaves: values, or their tangents.
struct Trace {
  Tensor states, cells, pairs, products;
};

// The gradients that a walk down leaves.
struct Adjoint {
  Tensor states, cells, gates;
};

class Walker {
 public:
  // A `lean` trace leaves out the products, which neither inference nor the walks by units need.
  Walker(const Network& network, const Tensor& schedule, bool lean)
      : schedule_(schedule),
        lean_(lean && network.tensor.defined()),
        rows_(check_network(network, schedule)),
        nodes_(network.leaves.sym_size(0) + rows_),
        given_(network.list()),
        network_(with_real_parameters(network)) {}

  Trace up() {
    Trace trace = allocate(network_, !lean_);
    if (!has_work() || by_units(WalkUp{describe(trace, {}, nullptr)})) return trace;
    Trace whole = trace;
    if (lean_ && trace.states.is_cuda()) whole.products = matrix_of(rows_, network_.products());
    const bool multiplied =
        !schedule_.defined() && network_.tensor.defined() && is_large_level(network_, rows_);
    if (multiplied) {
      const int64_t rows = whole.pairs.size(0);
      const Tensor leaves = trace.states.narrow(0, 0, 2 * rows);
      copy_into(whole.pairs.view({rows, 2, -1}), leaves.view({2, rows, -1}).transpose(0, 1));
      products_by(network_.tensor, whole.pairs, whole.products);
    }
    run_on_device_of(trace.states, WalkUp{describe(whole, {}, nullptr), multiplied});
    return trace;
  }

  // With its products, which a lean trace must compute again.
  Trace completed(Trace trace) const {
    if (lean_ && has_work() && trace.products.size(1) == 0)
      trace.products = products_by(network_.tensor, trace.pairs);
    return trace;
  }

  Trace up_along(const Trace& trace, const Network& tangents) {
    Trace result = allocate(tangents, /*with_products=*/false);
    if (!has_work()) return result;
    result.products =
        products_by(network_.tensor.defined() ? tangents.tensor : tangents.weight, trace.pairs);
    run_on_device_of(trace.states, WalkUp{describe(trace, result, &tangents)});
    return result;
  }

  Adjoint down(const Trace& trace, const Tensor& grad_states, const Tensor& grad_cells) {
    check_trace(trace, grad_states, grad_cells);
    const Adjoint adjoint = start_adjoint(grad_states, grad_cells);
    if (has_work() && !by_units(describe_down(describe(trace, {}, nullptr), adjoint, {}, {})))
      walk_down(describe(completed(trace), {}, nullptr), adjoint, {}, {});
    return adjoint;
  }

  Adjoint down_along(const Trace& trace, const Trace& slopes, const Adjoint& adjoint,
                     const Network& tangents) {
    const Adjoint result = start_adjoint({}, {});
    if (has_work()) {
      walk_down(describe(trace, slopes, &tangents), adjoint, result,
                network_.tensor.defined()
                    ? Tensor()
                    : multiply_into(matrix_of(rows_, network_.size() * 2), adjoint.gates,
                                    tangents.weight, /*transposed=*/false));
    }
    return result;
  }

  Tensors in_given_types(const Tensors& gradients) const {
    return converted(gradients, [&](size_t n) { return given_[n].scalar_type(); });
  }

  // The parameters' gradients are products over all nodes at once. They are linear in the gates'
  // gradients, so `slopes` and `along` give their tangents by the product rule.
  Tensors gradients(int64_t wanted, const Trace& trace, const Adjoint& adjoint,
                    const Trace* slopes = nullptr, const Adjoint* along = nullptr) const {
    const Network& network = network_;
    if (!has_work()) {
      const Tensors rest =
          gradients_for({network.tensor, network.weight, network.bias}, wanted >> 2);
      return joined(leaf_gradients(wanted, along != nullptr ? *along : adjoint),
                    network.leaves.is_meta() ? rest : zeroed(rest));
    }
    const Adjoint& leading = along != nullptr ? *along : adjoint;
    Tensors results = leaf_gradients(wanted, leading);
    results.resize(5);
    if (wants(wanted, 2) && network.tensor.defined()) {
      results[2] = tensor_gradient(leading.gates, trace.pairs);
      if (slopes != nullptr) {
        const Tensor mixed =
            sum_over_rows(adjoint.gates, trace.pairs, slopes->pairs).view(network.tensor.sizes());
        results[2].add_(mixed).add_(mixed.mT());
      }
    }
    if (wants(wanted, 3)) {
      results[3] = sum_over_rows(leading.gates, {}, trace.pairs);
      if (slopes != nullptr) results[3].add_(sum_over_rows(adjoint.gates, {}, slopes->pairs));
    }
    if (wants(wanted, 4)) results[4] = leading.gates.sum(0);
    return results;
  }

 private:
  bool has_work() const { return !network_.leaves.is_meta() && rows_ > 0 && network_.size() > 0; }
  // TF32 is as precise as either 16-bit type, and in one level no error grows.
  bool is_rough() const { return !schedule_.defined() && network_.leaves.element_size() == 2; }

  Tensor matrix_of(const SymInt& rows, const SymInt& columns) const {
    return empty({rows, columns}, network_.weight.options());
  }

  Tensor products_by(const Tensor& matrix, const Tensor& pairs, const Tensor& result = {}) const {
    return multiply_into(
        result.defined() ? result : matrix_of(rows_, network_.products()), pairs,
        matrix.dim() == 3 ? matrix.add(matrix.mT()).mul_(0.5).flatten(0, 1) : matrix,
        /*transposed=*/true, /*tf32=*/is_rough());
  }

  // Runs a walk by units, and returns true, if the network and the device allow it.
  template <class Walk>
  bool by_units([[maybe_unused]] const Walk& walk) const {
#ifdef TORCHOPS_WITH_CUDA
    return lean_ && suits_units(network_) && try_by_units(current_gpu(), walk);
#else
    return false;
#endif
  }

  Tensor tensor_gradient(const Tensor& gates, const Tensor& pairs) const {
#ifdef TORCHOPS_WITH_CUDA
    if (suits_units(network_)) {
      const int size = static_cast<int>(gates.size(1));
      const int rows = static_cast<int>(gates.size(0));
      const int splits = TensorGradient::splits_for(current_gpu(), size, rows);
      const Tensor sums = at::empty({splits, size, pairs.size(1), pairs.size(1)}, pairs.options());
      Inputs inputs;
      run(current_gpu(), TensorGradient{size, rows, splits, gates.const_data_ptr<float>(),
                                        static_cast<const float*>(inputs.aligned(pairs)),
                                        sums.mutable_data_ptr<float>()});
      return splits == 1 ? sums[0] : sums.sum(0);
    }
#endif
    return sum_over_rows(gates, pairs, pairs, /*tf32=*/is_rough()).view(network_.tensor.sizes());
  }

  Trace allocate(const Network& from, bool with_products) const {
    const auto with_room = [&](const Tensor& leaves) {
      if (!leaves.defined()) return Tensor();
      Tensor all = matrix_of(nodes_, network_.size());
      if (!all.is_meta()) all.narrow(0, 0, leaves.size(0)).copy_(leaves);
      return all;
    };
    return {with_room(from.leaves), with_room(from.leaf_cells),
            matrix_of(rows_, network_.size() * 2),
            matrix_of(rows_, with_products ? network_.products() : SymInt(0))};
  }

  Adjoint start_adjoint(const Tensor& grad_states, const Tensor& grad_cells) const {
    const auto own = [&](const Tensor& grad) {
      Tensor result = matrix_of(nodes_, network_.size());
      return result.is_meta() ? result : grad.defined() ? result.copy_(grad) : result.zero_();
    };
    return {own(grad_states), network_.leaf_cells.defined() ? own(grad_cells) : Tensor(),
            matrix_of(rows_, network_.gates())};
  }

  Tensors leaf_gradients(int64_t wanted, const Adjoint& adjoint) const {
    const auto of_leaves = [&](const Tensor& all) {
      return all.defined() ? all.narrow_symint(0, 0, nodes_ - rows_) : all;
    };
    return only(wanted, {of_leaves(adjoint.states), of_leaves(adjoint.cells)});
  }

  void check_trace(const Trace& trace, const Tensor& grad_states, const Tensor& grad_cells) const {
    const auto expect = [&](const char* name, const Tensor& tensor, const SymInt& rows,
                            const SymInt& columns) {
      check.floating(name, tensor);
      check.shape(name, tensor, {rows, columns}, "the forward pass's");
      check.dtype(name, tensor, {real_type(network_.leaves)});
    };
    expect("states", trace.states, nodes_, network_.size());
    if (network_.leaf_cells.defined()) expect("cells", trace.cells, nodes_, network_.size());
    expect("pairs", trace.pairs, rows_, network_.size() * 2);
    expect("products", trace.products, rows_, lean_ ? SymInt(0) : network_.products());
    check.like("grad_states", grad_states, "states", trace.states);
    check.like("grad_cells", grad_cells, "cells", trace.cells);
  }

  // A walk writes only tensors that were made here, which are dense.
  Buffer buffer(const Tensor& value, const Tensor& tangent) {
    return {const_cast<void*>(held_.dense(value)), target_of(tangent)};
  }

  TreeWalk describe(const Trace& trace, const Trace& slopes, const Network* tangents) {
    const Network& along = tangents != nullptr ? *tangents : Network{};
    const Schedule schedule{static_cast<const int32_t*>(held_.dense(schedule_)),
                            static_cast<int>(rows_.expect_int()),
                            static_cast<int>(nodes_.expect_int())};
    return {dtype_of(network_.weight),
            tangents != nullptr,
            network_.cell(),
            schedule,
            static_cast<int>(network_.leaves.size(1)),
            held_.dense(network_.tensor.defined() ? network_.tensor : network_.weight),
            held_.dense(network_.weight, along.weight),
            held_.dense(network_.bias, along.bias),
            buffer(trace.states, slopes.states),
            buffer(trace.cells, slopes.cells),
            buffer(trace.pairs, slopes.pairs),
            buffer(trace.products, slopes.products),
            is_rough()};
  }

  void walk_down(const TreeWalk& walk, const Adjoint& adjoint, const Adjoint& tangents,
                 Tensor grad_pairs) {
    // The CPU sums each pair's gradient here before it hands it on.
    if (!grad_pairs.defined() && network_.leaves.is_cpu())
      grad_pairs = matrix_of(rows_, network_.size() * 2).zero_();
    run_on_device_of(adjoint.states, describe_down(walk, adjoint, tangents, grad_pairs));
  }

  WalkDown describe_down(const TreeWalk& walk, const Adjoint& adjoint, const Adjoint& tangents,
                         const Tensor& grad_pairs) {
    return {walk, buffer(adjoint.states, tangents.states), buffer(adjoint.cells, tangents.cells),
            buffer(adjoint.gates, tangents.gates), target_of(grad_pairs)};
  }

  Tensor schedule_;
  bool lean_;
  SymInt rows_, nodes_;
  Tensors given_;
  Network network_;
  Inputs held_;
};

Tensors forward(const Tensor& leaves, const Tensor& leaf_cells, const Tensor& tensor,
                const Tensor& weight, const Tensor& bias, const Tensor& schedule, bool lean) {
  const Trace trace = Walker({leaves, leaf_cells, tensor, weight, bias}, schedule, lean).up();
  return {trace.states, trace.cells, trace.pairs, trace.products};
}

Tensors backward(const Tensor& grad_states, const Tensor& grad_cells, const Tensor& leaves,
                 const Tensor& leaf_cells, const Tensor& tensor, const Tensor& weight,
                 const Tensor& bias, const Tensor& schedule, bool lean, const Tensor& states,
                 const Tensor& cells, const Tensor& pairs, const Tensor& products, int64_t wanted) {
  Walker walker({leaves, leaf_cells, tensor, weight, bias}, schedule, lean);
  const Trace trace{states, cells, pairs, products};
  return walker.in_given_types(
      walker.gradients(wanted, trace, walker.down(trace, grad_states, grad_cells)));
}

Tensors double_backward(const Tensor& grad_grad_leaves, const Tensor& grad_grad_leaf_cells,
                        const Tensor& grad_grad_tensor, const Tensor& grad_grad_weight,
                        const Tensor& grad_grad_bias, const Tensor& grad_states,
                        const Tensor& grad_cells, const Tensor& leaves, const Tensor& leaf_cells,
                        const Tensor& tensor, const Tensor& weight, const Tensor& bias,
                        const Tensor& schedule, bool lean, const Tensor& states,
                        const Tensor& cells, const Tensor& pairs, const Tensor& products,
                        int64_t wanted) {
  Walker walker({leaves, leaf_cells, tensor, weight, bias}, schedule, lean);
  const auto along = [](const Tensor& tangent, const char* name, const Tensor& value) {
    check.like("a second gradient", tangent, name, value);
    return tangent.defined() || !value.defined() ? tangent : at::zeros_like(value);
  };
  const Network tangents = with_real_parameters(
      {along(grad_grad_leaves, "leaves", leaves),
       along(grad_grad_leaf_cells, "leaf_cells", leaf_cells),
       along(grad_grad_tensor, "tensor", tensor), along(grad_grad_weight, "weight", weight),
       along(grad_grad_bias, "bias", bias)});
  const Trace saved{states, cells, pairs, products};
  const Adjoint adjoint = walker.down(saved, grad_states, grad_cells);
  const Trace trace = walker.completed(saved);
  const Trace slopes = walker.up_along(trace, tangents);
  const Adjoint adjoint_slopes = walker.down_along(trace, slopes, adjoint, tangents);
  return joined(only(wanted, {slopes.states, slopes.cells}),
                walker.in_given_types(
                    walker.gradients(wanted >> 2, trace, adjoint, &slopes, &adjoint_slopes)));
}

Tensor recursive_network(const Tensor& leaves, const Tensor& tensor, const Tensor& weight,
                         const Tensor& bias, const Tensor& schedule) {
  const Checks named(tensor.defined() ? "RNTN" : "RecursiveNN");
  named.floating("leaves", leaves);
  named.rank("leaves", leaves, 2, 2, "[num_leaves, d]");
  check_parameters(named, {leaves, {}, tensor, weight, bias});
  return cast(walk({leaves, {}, tensor, weight, bias}, schedule)[0], leaves.scalar_type());
}

Tensors tree_lstm(const Tensor& leaves, const Tensor& leaf_cells, const Tensor& weight,
                  const Tensor& bias, const Tensor& schedule) {
  constexpr Checks named("TreeLSTM");
  named.floating("leaves", leaves);
  named.rank("leaves", leaves, 2, 2, "[num_leaves, H]");
  check_parameters(named, {leaves, leaf_cells, {}, weight, bias});
  const Tensors results = walk({leaves, leaf_cells, {}, weight, bias}, schedule);
  return {cast(results[0], leaves.scalar_type()), cast(results[1], leaves.scalar_type())};
}

}  // namespace

bool suits_units(const Network& network) {
  return network.tensor.defined() && network.leaves.is_cuda() &&
         real_type(network.leaves) == at::kFloat && network.size() <= kMostResidentUnits;
}

bool is_large_level(const Network& network, const SymInt& rows) {
  constexpr double kLeastProducts = 1 << 27;
  const auto known = [](const SymInt& size) {
    return static_cast<double>(size.maybe_as_int().value_or(0));
  };
  return network.leaves.is_cuda() &&
         known(rows * network.size()) * 2 * known(network.products()) >= kLeastProducts;
}

Tensors walk(const Network& network, const Tensor& schedule) {
  static const Call fused("_tree_network");
  const Tensor bias = network.bias.defined()
                          ? network.bias
                          : at::zeros_symint({network.gates()}, network.leaves.options());
  return fused(network.leaves, network.leaf_cells, network.tensor, network.weight, bias, schedule,
               suits_units(network) || (network.leaves.is_cpu() && !network.is_recorded()));
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  const std::string arguments =
      "Tensor leaves, Tensor? leaf_cells, Tensor? tensor, Tensor weight, Tensor bias, Tensor? "
      "schedule, bool lean";
  define(library,
         ("_tree_network(" + arguments +
          ") -> (Tensor states, Tensor cells, Tensor pairs, Tensor products)")
             .c_str(),
         forward, network_reference)
      .mapping_samples()
      .backward(("_tree_network_backward(Tensor? grad_states, Tensor? grad_cells, " + arguments +
                 ", Tensor states, Tensor? cells, Tensor pairs, Tensor products, int wanted) "
                 "-> (Tensor grad_leaves, Tensor grad_leaf_cells, Tensor grad_tensor, Tensor "
                 "grad_weight, Tensor grad_bias)")
                    .c_str(),
                backward)
      .double_backward(double_backward);
  define_composite(library,
                   "_recursive_network(Tensor leaves, Tensor? tensor, Tensor weight, Tensor? bias, "
                   "Tensor schedule) -> Tensor",
                   recursive_network)
      .promoting({"leaves", "tensor", "weight"});
  define_composite(library,
                   "_tree_lstm(Tensor leaves, Tensor leaf_cells, Tensor weight, Tensor? bias, "
                   "Tensor schedule) -> (Tensor, Tensor)",
                   tree_lstm)
      .promoting({"leaves", "leaf_cells", "weight"});
}

}  // namespace torchops
