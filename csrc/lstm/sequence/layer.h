// The arguments of _lstm_layer, and what is computed from them.
#pragma once

#include "core/tensors.h"

namespace torchops {

constexpr Checks kLstmLayerCheck("lstm_layer");

// The arguments that have derivatives, or their tangents or gradients.
struct LayerOperands {
  enum : uint8_t { kInput, kHidden, kCell, kWeightIh, kWeightHh, kWeightHr, kParameters, kCount };

  Tensor input, hidden, cell, weight_ih, weight_hh, weight_hr, parameters;

  static LayerOperands from(const c10::IValue* arguments);
  Tensors list() const {
    return {input, hidden, cell, weight_ih, weight_hh, weight_hr, parameters};
  }
};

// The results, or their tangents or gradients.
struct LayerResults {
  static constexpr int kCount = 3;

  Tensor output, last_hidden, last_cell;

  static LayerResults from(const c10::IValue* arguments);
  Tensors list() const { return {output, last_hidden, last_cell}; }
};

// What the forward pass leaves for the backward passes, each [N, D, width]. `Walk` describes them.
// Those that are not needed are absent.
struct LayerTrace {
  static constexpr int kCount = 5;

  Tensor products, input_products, cells, recurrent, unprojected;

  static LayerTrace from(const c10::IValue* arguments);
  Tensors list() const { return {products, input_products, cells, recurrent, unprojected}; }
};

// Checked arguments.
struct LstmLayer : LayerOperands {
  static constexpr size_t kArity = LayerOperands::kCount + 8;

  Tensor lengths, resets, recurrent_mask, zoneout_mask;
  std::vector<int64_t> batch_sizes;
  std::optional<double> eps;  // with layer norm
  bool saving;                // whether the trace is returned
  bool rounded;  // whether the operands stand for bfloat16, so that products may round to it

  explicit LstmLayer(const c10::IValue* arguments);

  bool packed() const { return !batch_sizes.empty(); }
  SymInt steps() const {
    return packed() ? SymInt(static_cast<int64_t>(batch_sizes.size())) : input.sym_size(0);
  }
  SymInt batch() const { return packed() ? SymInt(batch_sizes[0]) : input.sym_size(1); }
  SymInt rows() const { return packed() ? input.sym_size(0) : steps() * batch(); }
  SymInt directions() const { return weight_hh.sym_size(0); }
  SymInt units() const { return weight_hh.sym_size(1) / 4; }
  SymInt width() const { return weight_hh.sym_size(2); }

  c10::SymDimVector output_sizes() const;
  LayerResults new_results() const;
  LayerTrace new_trace() const;
  void check_gradients(const LayerResults& gradients) const;
  void check_trace(const LayerTrace& trace) const;

  // `x`, which is shaped like the input, with zeros past the lengths.
  Tensor without_padding(const Tensor& x) const;
};

// The kernels. They leave undefined what is not `wanted`, whose bits follow the results' order.
std::pair<LayerResults, LayerTrace> layer_forward(const LstmLayer& layer, bool saving);
LayerOperands layer_backward(const LstmLayer& layer, const LayerTrace& trace,
                             const LayerResults& gradients, int64_t wanted);
std::pair<LayerResults, LayerOperands> layer_double_backward(const LstmLayer& layer,
                                                             const LayerTrace& trace,
                                                             const LayerResults& gradients,
                                                             const LayerOperands& tangents,
                                                             int64_t wanted);

}  // namespace torchops
