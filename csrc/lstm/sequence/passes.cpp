// The passes of an LSTM layer: walks through time, between products that cover all steps at once.
#include <ATen/Context.h>
#include <ATen/ops/sum.h>
#include <ATen/ops/zeros.h>

#include <numeric>

#include "core/matrix_product.h"
#include "core/transpose.h"
#include "lstm/sequence/layer.h"
#include "lstm/sequence/walk.h"

namespace torchops {
namespace {

void* data_of(const Tensor& tensor) {
  return tensor.defined() && tensor.numel() > 0 ? const_cast<void*>(tensor.const_data_ptr())
                                                : nullptr;
}

// The gradients that a backward walk leaves for each row, [N, D, width].
struct RowGradients {
  Tensor products, input_products, projected, unprojected;
};

// A term of a sum of products. It is left out if either factor is absent.
using Term = std::pair<const Tensor&, const Tensor&>;
using Terms = std::initializer_list<Term>;

class Passes {
 public:
  explicit Passes(const LstmLayer& layer)
      : layer_(layer),
        rows_(layer.rows().expect_int()),
        features_(layer.input.size(-1)),
        common_(common_walk()) {}

  // With `primal`, this is the walk on dual numbers: `moved` holds the operands' tangents, and the
  // results and the trace are tangents too.
  void forward(const LayerOperands& moved, const LayerTrace* primal, const LayerResults& results,
               const LayerTrace& trace) {
    Walk walk = common_;
    const Tensor& of_input = walk.layer_norm ? trace.input_products : trace.products;
    Tensor addend;
    walk.first_hidden = dense(moved.hidden);
    if (primal == nullptr) {
      apply_input_weights(of_input, {{layer_.input, layer_.weight_ih}});
      walk.first_cell = {dense(layer_.cell)};
      walk.products = {data_of(trace.products)};
      walk.input_products = {data_of(trace.input_products)};
      walk.cells = {data_of(trace.cells)};
    } else {
      apply_input_weights(of_input,
                          {{moved.input, layer_.weight_ih}, {layer_.input, moved.weight_ih}});
      apply(trace.products, {primal->recurrent, moved.weight_hh}, /*transposed=*/true,
            /*accumulate=*/!walk.layer_norm);
      addend = applied({primal->unprojected, moved.weight_hr}, /*transposed=*/true);
      read_trace(walk, *primal, &trace);
      walk.parameters.tangent = dense(moved.parameters);
      walk.first_cell = {dense(layer_.cell), dense(moved.cell)};
    }

    walk.addend = data_of(addend);
    walk.output = data_of(results.output);
    walk.recurrent = data_of(trace.recurrent);
    walk.unprojected = data_of(trace.unprojected);
    walk.last_hidden = data_of(results.last_hidden);
    walk.last_cell = data_of(results.last_cell);
    run_on_device_of(layer_.input, walk);
  }

  // Fills the gradients of the states and the parameters in `found`.
  RowGradients backward(const LayerTrace& trace, const LayerResults& gradients,
                        const LayerOperands& found, bool before_dual) {
    Walk walk = common_;
    read_trace(walk, trace, nullptr);
    walk.first_hidden = dense(gradients.last_hidden);
    walk.first_cell = {dense(gradients.last_cell)};
    walk.grad_output = dense(gradients.output);
    const Tensor unprojected = before_dual ? per_row(walk.hidden) : Tensor();
    walk.grad_unprojected = {data_of(unprojected)};
    RowGradients rows = walk_backward(walk, found);
    rows.unprojected = unprojected;
    return rows;
  }

  // The same on dual numbers, after the real walk that gave `primal`.
  RowGradients dual_backward(const LayerTrace& trace, const LayerTrace& trace_tangents,
                             const LayerResults& gradients, const RowGradients& primal,
                             const LayerOperands& tangents, const LayerOperands& found) {
    Walk walk = common_;
    read_trace(walk, trace, &trace_tangents);
    const Tensor addend = applied({primal.products, tangents.weight_hh}, /*transposed=*/false);
    const Tensor unprojected =
        applied({primal.projected, tangents.weight_hr}, /*transposed=*/false);
    walk.parameters.tangent = dense(tangents.parameters);
    walk.first_cell = {dense(gradients.last_cell)};
    walk.addend = data_of(addend);
    walk.grad_unprojected = {data_of(primal.unprojected), data_of(unprojected)};
    return walk_backward(walk, found);
  }

  // target = Σ gradients · weights
  void input_gradient(const Tensor& target, Terms terms) {
    if (!target.defined()) return;
    // Tensor cores take TF32 only with the depth dense on both sides; otherwise cuBLAS is half as
    // fast.
    const bool transposes = common_.tf32 && common_.dtype == DType::float32 && target.is_cuda() &&
                            rows_ >= 4 * features_;
    Tensor transposed;
    sum(target, terms, [&](const void* gradients, const void* weights) {
      Matrices factor{weights, features_};
      if (transposes) {
        transposed = at::empty({features_, all_gates()}, target.options());
        run_on_device_of(target, Transpose{sizeof(float), 1, all_gates(), features_, weights,
                                           data_of(transposed)});
        factor = Matrices{data_of(transposed), all_gates()}.t();
      }
      return product(rows_, features_, all_gates(), {gradients, all_gates()}, factor,
                     {data_of(target), features_});
    });
  }

  // target = Σ gradientsᵀ · inputs
  void input_weight_gradient(const Tensor& target, Terms terms) {
    if (!target.defined()) return;
    sum(target, terms, [&](const void* gradients, const void* inputs) {
      return product(all_gates(), features_, rows_, Matrices{gradients, all_gates()}.t(),
                     {inputs, features_}, {data_of(target), features_});
    });
  }

  // The same for each direction apart.
  void weight_gradient(const Tensor& target, Terms terms) {
    if (!target.defined()) return;
    const int64_t outputs = target.size(1);
    const int64_t inputs = target.size(2);
    sum(target, terms, [&](const void* gradients, const void* factors) {
      return product(outputs, inputs, rows_, by_direction(gradients, outputs).t(),
                     by_direction(factors, inputs), {data_of(target), inputs, outputs * inputs},
                     common_.directions);
    });
  }

  Tensor per_row(int64_t width) const {
    return at::empty({rows_, common_.directions, width}, layer_.input.options());
  }

 private:
  const void* dense(const Tensor& tensor) {
    return tensor.defined() && tensor.numel() > 0 ? held_.aligned(tensor) : nullptr;
  }

  Walk common_walk() {
    const auto size = [](const SymInt& value) { return static_cast<int>(value.expect_int()); };
    Walk walk{};
    walk.dtype = dtype_of(layer_.input);
    walk.layer_norm = layer_.eps.has_value();
    walk.tf32 = at::globalContext().allowTF32CuDNN(at::Float32Op::RNN);
    walk.rounded = layer_.rounded;
    walk.steps = size(layer_.steps());
    walk.batch = size(layer_.batch());
    walk.directions = size(layer_.directions());
    walk.hidden = size(layer_.units());
    walk.width = size(layer_.width());
    walk.eps = layer_.eps.value_or(0);
    if (layer_.packed()) {
      const bool pinned = layer_.input.is_cuda();
      const Tensor starts =
          at::zeros({walk.steps + 1}, at::TensorOptions(at::kLong).pinned_memory(pinned));
      std::partial_sum(layer_.batch_sizes.begin(), layer_.batch_sizes.end(),
                       starts.mutable_data_ptr<int64_t>() + 1);
      walk.host_starts = static_cast<const int64_t*>(dense(starts));
      walk.starts = static_cast<const int64_t*>(
          dense(starts.to(layer_.input.options().dtype(at::kLong), /*non_blocking=*/true)));
    }
    walk.lengths = static_cast<const int64_t*>(dense(layer_.lengths));
    walk.resets = static_cast<const uint8_t*>(dense(layer_.resets));
    walk.recurrent_mask = dense(layer_.recurrent_mask);
    walk.zoneout_mask = dense(layer_.zoneout_mask);
    walk.weight_hh = dense(layer_.weight_hh);
    walk.weight_hr = dense(layer_.weight_hr);
    walk.parameters = {dense(layer_.parameters)};
    return walk;
  }

  void read_trace(Walk& walk, const LayerTrace& trace, const LayerTrace* tangents) {
    const auto record = [&](Tensor LayerTrace::* member) {
      return Record{const_cast<void*>(dense(trace.*member)),
                    tangents == nullptr ? nullptr : data_of(tangents->*member)};
    };
    walk.dual = tangents != nullptr;
    walk.products = record(&LayerTrace::products);
    walk.input_products = record(&LayerTrace::input_products).input();
    walk.cells = record(&LayerTrace::cells);
  }

  RowGradients walk_backward(Walk& walk, const LayerOperands& found) const {
    RowGradients rows{per_row(int64_t{4} * walk.hidden)};
    rows.input_products = walk.layer_norm ? per_row(int64_t{4} * walk.hidden) : rows.products;
    if (walk.weight_hr != nullptr) rows.projected = per_row(walk.width);
    Tensor sums;
    if (found.parameters.defined()) {
      sums = at::zeros({walk.directions, walk.batch, found.parameters.size(1)},
                       layer_.input.options().dtype(real_type(layer_.input)));
    }
    walk.backward = true;
    walk.grad_products = data_of(rows.products);
    walk.grad_input_products = data_of(rows.input_products);
    walk.grad_projected = data_of(rows.projected);
    walk.grad_parameters = data_of(sums);
    walk.last_hidden = data_of(found.hidden);
    walk.last_cell = data_of(found.cell);
    run_on_device_of(layer_.input, walk);
    if (sums.defined()) {
      Tensor total = found.parameters;
      total.dtype() == sums.dtype() ? at::sum_out(total, sums, 1) : total.copy_(sums.sum(1));
    }
    return rows;
  }

  int64_t all_gates() const { return int64_t{4} * common_.hidden * common_.directions; }

  Matrices by_direction(const void* data, int64_t width) const {
    return {data, width * common_.directions, width};
  }

  MatrixProduct product(int64_t rows, int64_t columns, int64_t depth, const Matrices& a,
                        const Matrices& b, const Matrices& c, int batch = 1) const {
    return {common_.dtype,         rows,           columns,      depth, a, b, c,
            /*accumulate=*/false,  batch,          common_.tf32,
            /*real_result=*/false, common_.rounded};
  }

  template <class Describe>
  void sum(const Tensor& target, Terms terms, const Describe& describe, bool accumulate = false) {
    for (const Term& term : terms) {
      if (data_of(term.first) == nullptr || data_of(term.second) == nullptr) continue;
      Inputs factors;
      MatrixProduct each = describe(factors.dense(term.first), factors.dense(term.second));
      each.accumulate = std::exchange(accumulate, true);
      run_on_device_of(target, each);
    }
    if (!accumulate) target.zero_();
  }

  // target = Σ inputs · weightsᵀ
  void apply_input_weights(const Tensor& target, Terms terms) {
    sum(target, terms, [&](const void* inputs, const void* weights) {
      return product(rows_, all_gates(), features_, {inputs, features_},
                     Matrices{weights, features_}.t(), {data_of(target), all_gates()});
    });
  }

  // target (+)= rows · weights, for each direction apart.
  void apply(const Tensor& target, const Term& term, bool transposed, bool accumulate) {
    const auto describe = [&](const void* factors, const void* weights) {
      const int64_t depth = term.first.size(2);
      const int64_t columns = target.size(2);
      return product(rows_, columns, depth, by_direction(factors, depth),
                     {weights, term.second.size(2), depth * columns, transposed},
                     by_direction(data_of(target), columns), common_.directions);
    };
    sum(target, {term}, describe, accumulate);
  }

  // The same in a new tensor, if there are such weights.
  Tensor applied(const Term& term, bool transposed) {
    if (!term.second.defined()) return {};
    Tensor target = per_row(term.second.size(transposed ? 1 : 2));
    apply(target, term, transposed, /*accumulate=*/false);
    return target;
  }

  const LstmLayer& layer_;
  Inputs held_;
  int64_t rows_, features_;
  Walk common_;
};

bool has_work(const LstmLayer& layer) { return !layer.input.is_meta() && layer.batch() > 0; }

LayerOperands new_gradients(const LstmLayer& layer, int64_t wanted) {
  Tensors all = gradients_for(layer.list(), wanted);
  if (!layer.input.is_meta() && !has_work(layer)) zeroed(all);
  return {all[0], all[1], all[2], all[3], all[4], all[5], all[6]};
}

// Padding may hold NaN, which a gradient of zero would not keep out of this product.
Tensor factor_for(const Tensor& grad_weight_ih, const LstmLayer& layer, const Tensor& input) {
  return grad_weight_ih.defined() ? layer.without_padding(input) : Tensor();
}

}  // namespace

std::pair<LayerResults, LayerTrace> layer_forward(const LstmLayer& layer, bool saving) {
  LayerResults results = layer.new_results();
  LayerTrace trace = saving ? layer.new_trace() : LayerTrace();
  if (has_work(layer)) {
    Passes passes(layer);
    LayerTrace used = trace;
    if (!saving) {
      (layer.eps ? used.input_products : used.products) = passes.per_row(layer.weight_hh.size(1));
    }
    passes.forward(layer, nullptr, results, used);
  }
  return {std::move(results), std::move(trace)};
}

LayerOperands layer_backward(const LstmLayer& layer, const LayerTrace& trace,
                             const LayerResults& gradients, int64_t wanted) {
  LayerOperands found = new_gradients(layer, wanted);
  if (!has_work(layer)) return found;
  Passes passes(layer);
  const RowGradients rows = passes.backward(trace, gradients, found, /*before_dual=*/false);
  passes.weight_gradient(found.weight_hh, {{rows.products, trace.recurrent}});
  passes.weight_gradient(found.weight_hr, {{rows.projected, trace.unprojected}});
  passes.input_weight_gradient(
      found.weight_ih, {{rows.input_products, factor_for(found.weight_ih, layer, layer.input)}});
  passes.input_gradient(found.input, {{rows.input_products, layer.weight_ih}});
  return found;
}

std::pair<LayerResults, LayerOperands> layer_double_backward(const LstmLayer& layer,
                                                             const LayerTrace& trace,
                                                             const LayerResults& gradients,
                                                             const LayerOperands& tangents,
                                                             int64_t wanted) {
  const Tensors kept = only(wanted, layer.new_results().list());
  const LayerResults results{kept[0], kept[1], kept[2]};
  const LayerOperands found = new_gradients(layer, wanted >> LayerResults::kCount);
  if (!has_work(layer)) return {results, found};
  Passes passes(layer);
  const LayerTrace moved = layer.new_trace();
  passes.forward(tangents, &trace, results, moved);
  if (!wants_any(wanted >> LayerResults::kCount, LayerOperands::kCount)) return {results, found};

  const RowGradients real = passes.backward(trace, gradients, {}, /*before_dual=*/true);
  const RowGradients dual = passes.dual_backward(trace, moved, gradients, real, tangents, found);
  passes.weight_gradient(found.weight_hh,
                         {{dual.products, trace.recurrent}, {real.products, moved.recurrent}});
  passes.weight_gradient(
      found.weight_hr, {{dual.projected, trace.unprojected}, {real.projected, moved.unprojected}});
  passes.input_weight_gradient(
      found.weight_ih, {{dual.input_products, factor_for(found.weight_ih, layer, layer.input)},
                        {real.input_products, factor_for(found.weight_ih, layer, tangents.input)}});
  passes.input_gradient(found.input, {{dual.input_products, layer.weight_ih},
                                      {real.input_products, tangents.weight_ih}});
  return {results, found};
}

}  // namespace torchops
