// The step of LSTMCell. Small steps are bound by the host, so it is one call and, where nothing
// else needs to see its matrix products, one node for autograd.
#include <ATen/autocast_mode.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>

#include "core/matrix_product.h"
#include "core/tensors.h"
#include "lstm/joined_factors.h"
#include "lstm/small_cell.h"

namespace torchops {
namespace {

enum Gradient : uint8_t {
  kInput,
  kHidden,
  kCell,
  kWeightIh,
  kWeightHh,
  kBiasIh,
  kBiasHh,
  kGradients
};

// Whether a tracer, a tensor subclass or a dispatch mode looks at each operator.
bool is_watched(c10::DispatchKeySet keys) {
  keys = keys | c10::impl::tls_local_dispatch_key_set().included_;
  return keys.has(c10::DispatchKey::Python) || keys.has(c10::DispatchKey::PreDispatch);
}

void check_shapes(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                  const Tensor& weight_ih, const Tensor& weight_hh, const Tensor& bias_ih,
                  const Tensor& bias_hh) {
  constexpr Checks check("LSTMCell");
  check.rank("weight_ih", weight_ih, 2, 2, "[4H, I]");
  check.rank("weight_hh", weight_hh, 2, 2, "[4H, H]");
  check.rank("input", input, 2, 2, "[B, input_size]");
  const SymInt gates = weight_hh.sym_size(1) * 4;
  check.rank("the hidden state", hidden, 2, 2, "[B, hidden_size]");
  check.rank("the cell state", cell, 2, 2, "[B, hidden_size]");
  check.shape("weight_ih", weight_ih, {gates, weight_ih.sym_size(1)}, "[4H, I]");
  check.shape("weight_hh", weight_hh, {gates, weight_hh.sym_size(1)}, "[4H, H]");
  check.shape("input", input, {input.sym_size(0), weight_ih.sym_size(1)}, "[B, input_size]");
  check.shape("the hidden state", hidden, {input.sym_size(0), weight_hh.sym_size(1)},
              "[B, hidden_size]");
  check.shape("the cell state", cell, hidden.sym_sizes(), "[B, hidden_size]");
  check.shape("bias_ih", bias_ih, {gates}, "[4H]");
  check.shape("bias_hh", bias_hh, {gates}, "[4H]");
}

// Returns the next cell, the next hidden state, and the gates, which lack `bias_hh`.
Tensors activated(const Tensor& cell, const Tensor& gates, const Tensor& bias_hh,
                  double forget_bias) {
  static const Call activate("_lstm_cell_gates");
  return joined(activate(cell, gates, bias_hh, forget_bias, false), {gates});
}

Tensors step(const Tensor& input, const Tensor& hidden, const Tensor& cell, const Tensor& weight_ih,
             const Tensor& weight_hh, const Tensor& bias_ih, const Tensor& bias_hh,
             double forget_bias) {
  check_shapes(input, hidden, cell, weight_ih, weight_hh, bias_ih, bias_hh);
  Tensor gates = at::linear(input, weight_ih, bias_ih);
  // Adding in place saves a copy, but autocast, vmap and counters of operations do not expect it.
  const c10::DispatchKeySet keys = gates.key_set() | hidden.key_set() | weight_hh.key_set();
  const bool in_place = hidden.scalar_type() == gates.scalar_type() &&
                        weight_hh.scalar_type() == gates.scalar_type() &&
                        !keys.has_any(c10::functorch_transforms_ks) && !is_watched(keys);
  gates = in_place ? gates.addmm_(hidden, weight_hh.t()) : at::addmm(gates, hidden, weight_hh.t());
  return activated(cell, gates, bias_hh, forget_bias);
}

#ifdef TORCHOPS_WITH_CUDA
Tensors small_step(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                   const Tensor& weight_ih, const Tensor& weight_hh, const Tensor& bias_ih,
                   const Tensor& bias_hh, double forget_bias) {
  const int64_t rows = cell.size(0);
  const auto units = static_cast<int>(cell.size(1));
  Tensors results;
  for (const int width : {units, units, 4 * units})
    results.push_back(at::empty({rows, width}, input.options()));
  run(current_gpu(),
      SmallCell{dtype_of(input), rows, static_cast<int>(input.size(1)), units, matrix_of(input),
                matrix_of(hidden), matrix_of(cell), matrix_of(weight_ih), matrix_of(weight_hh),
                matrix_of(bias_ih), matrix_of(bias_hh), forget_bias, target_of(results[0]),
                target_of(results[1]), target_of(results[2])});
  return results;
}

int64_t joined_depth(const Tensor& input, const Tensor& hidden) {
  return round_up(input.size(1) + hidden.size(1) + 1, kBlasAlignment / input.element_size());
}

// One product spares the passes over the gates that add the bias and the second product, and lets
// cuBLAS read aligned rows. The copies pay if either counts for more than the multiplications.
bool suits_joining(const Tensor& input, const Tensor& hidden) {
  constexpr int64_t kFewestRows = 512, kShallowest = 20, kShallow = 256, kLeastProducts = 1 << 30;
  const int64_t rows = input.size(0);
  const int64_t gates = 4 * hidden.size(1);
  const int64_t depth = joined_depth(input, hidden);
  if (rows < kFewestRows || depth <= kShallowest || std::max(rows, gates) > INT_MAX / depth ||
      rows * gates < kLeastProducts / std::max(depth, kShallow))
    return false;
  const int64_t bytes = input.element_size();
  const bool misaligned = (input.size(1) | hidden.size(1)) * bytes % kBlasAlignment != 0;
  const bool small_copies = depth <= gates && rows >= gates;
  return bytes == 8 ? small_copies
                    : misaligned && (bytes == 2 || (small_copies && depth <= kShallow));
}

Tensor joined_gates(const Tensor& input, const Tensor& hidden, const Tensor& weight_ih,
                    const Tensor& weight_hh, const Tensor& bias_ih) {
  const auto depth = static_cast<int>(joined_depth(input, hidden));
  const auto join = [&](const Tensor& left, const Tensor& right, const Tensor& last, bool ones) {
    const auto block = [](const Tensor& x) {
      return JoinedFactors::Block{matrix_of(x), static_cast<int>(x.size(1))};
    };
    Tensor factor = at::empty({left.size(0), depth}, left.options());
    run(current_gpu(),
        JoinedFactors{dtype_of(left),
                      left.size(0),
                      depth,
                      {block(left), block(right),
                       last.defined() ? block(last.unsqueeze(1)) : JoinedFactors::Block{{}, 1}},
                      ones,
                      target_of(factor)});
    return factor;
  };
  return join(input, hidden, {}, true).mm(join(weight_ih, weight_hh, bias_ih, false).t());
}
#endif

Tensors forward(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                const Tensor& weight_ih, const Tensor& weight_hh, const Tensor& bias_ih,
                const Tensor& bias_hh, double forget_bias) {
#ifdef TORCHOPS_WITH_CUDA
  const auto are_like_input = [&](const auto&... tensors) {
    return ((!tensors.defined() || tensors.dtype() == input.dtype()) && ...);
  };
  if (input.is_cuda() && are_like_input(hidden, cell, weight_ih, weight_hh, bias_ih, bias_hh)) {
    Checks("LSTMCell").floating("input", input);
    check_shapes(input, hidden, cell, weight_ih, weight_hh, bias_ih, bias_hh);
    if (suits_joining(input, hidden)) {
      return activated(cell, joined_gates(input, hidden, weight_ih, weight_hh, bias_ih), bias_hh,
                       forget_bias);
    }
    if (SmallCell::suits(input.size(0), input.size(1), cell.size(1)))
      return small_step(input, hidden, cell, weight_ih, weight_hh, bias_ih, bias_hh, forget_bias);
  }
#endif
  return step(input, hidden, cell, weight_ih, weight_hh, bias_ih, bias_hh, forget_bias);
}

// Composed of differentiable operators, which give the later orders.
Tensors backward(const Tensor& grad_next_cell, const Tensor& grad_next_hidden,
                 const Tensor& grad_gates, const Tensor& input, const Tensor& hidden,
                 const Tensor& cell, const Tensor& weight_ih, const Tensor& weight_hh,
                 const Tensor& bias_hh, const Tensor& gates, double forget_bias, int64_t wanted) {
  static const Call through_gates("_lstm_cell_gates_backward");
  const bool biases = wants(wanted, kBiasIh) || wants(wanted, kBiasHh);
  const int64_t asked = (wants(wanted, kCell) ? 0b001 : 0) | 0b010 | (biases ? 0b100 : 0);
  const Tensors found = through_gates(grad_next_cell, grad_next_hidden, cell, gates, bias_hh,
                                      forget_bias, false, asked);
  const Tensor total = grad_gates.defined() ? found[1].add(grad_gates) : found[1];
  const Tensor transposed = total.t();
  Tensors results(kGradients);
  if (wants(wanted, kInput)) results[kInput] = total.mm(weight_ih);
  if (wants(wanted, kHidden)) results[kHidden] = total.mm(weight_hh);
  results[kCell] = found[0];
  if (wants(wanted, kWeightIh)) results[kWeightIh] = transposed.mm(input);
  if (wants(wanted, kWeightHh)) results[kWeightHh] = transposed.mm(hidden);
  if (wants(wanted, kBiasIh))
    results[kBiasIh] =
        found[2].defined() && !grad_gates.defined() ? found[2].clone() : total.sum(0);
  if (wants(wanted, kBiasHh)) results[kBiasHh] = found[2];
  return results;
}

Tensors lstm_cell(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                  const Tensor& weight_ih, const Tensor& weight_hh, const Tensor& bias_ih,
                  const Tensor& bias_hh, double forget_bias) {
  static const Call fused("_lstm_cell_step");
  // Frozen weights need no input to be saved.
  const bool saves_needlessly =
      at::GradMode::is_enabled() && !(weight_ih.requires_grad() && weight_hh.requires_grad());
  const bool one_node = !saves_needlessly && (input.is_cuda() || input.is_cpu()) &&
                        !at::autocast::is_autocast_enabled(input.device().type()) &&
                        !is_watched(input.key_set() | weight_ih.key_set() | weight_hh.key_set());
  Tensors results =
      one_node ? fused(input, hidden, cell, weight_ih, weight_hh, bias_ih, bias_hh, forget_bias)
               : step(input, hidden, cell, weight_ih, weight_hh, bias_ih, bias_hh, forget_bias);
  results.pop_back();
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  const std::string operands =
      "Tensor input, Tensor hidden, Tensor cell, Tensor weight_ih, Tensor weight_hh, ";
  const std::string signature = "(" + operands +
                                "Tensor? bias_ih, Tensor? bias_hh, float forget_bias) -> (Tensor "
                                "next_cell, Tensor next_hidden";
  define(library, ("_lstm_cell_step" + signature + ", Tensor gates)").c_str(), forward, step)
      .backward(
          ("_lstm_cell_step_backward(Tensor? grad_next_cell, Tensor? grad_next_hidden, "
           "Tensor? grad_gates, " +
           operands +
           "Tensor? bias_hh, Tensor gates, float forget_bias, int wanted) -> (Tensor grad_input, "
           "Tensor grad_hidden, Tensor grad_cell, Tensor grad_weight_ih, Tensor grad_weight_hh, "
           "Tensor grad_bias_ih, Tensor grad_bias_hh)")
              .c_str(),
          {}, backward);
  define_composite(library, ("_lstm_cell" + signature + ")").c_str(), lstm_cell)
      .following_autocast();
}

}  // namespace torchops
