// lstm_layer: checks, reference and registration.
#include "lstm/sequence/layer.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include <numeric>

#include "core/composed.h"
#include "lstm/sequence/walk.h"

namespace torchops {
namespace {

using detail::tensor_of;
constexpr const Checks& check = kLstmLayerCheck;
constexpr int64_t kMostUnits = int64_t{1} << 22;
constexpr int64_t kMostStepsOrRows = int64_t{1} << 29;

// A symbolic size is checked when it has a value, so that tracing sets it no bound.
bool exceeds(const SymInt& size, int64_t limit) { return size.maybe_as_int().value_or(0) > limit; }

void check_operand(const char* name, const Tensor& tensor, const Tensor& input,
                   c10::SymIntArrayRef sizes, const char* layout) {
  check.shape(name, tensor, sizes, layout);
  check.dtype(name, tensor, {input.scalar_type()});
}

void check_weight_hh(const Tensor& weight) {
  check.floating("weight_hh", weight);
  check.rank("weight_hh", weight, 3, 3, "[D, 4H, P]");
  check.that(weight.sym_size(0) >= 1 && weight.sym_size(0) <= 2 && weight.sym_size(1) >= 4 &&
                 weight.sym_size(1) % 4 == 0 && weight.sym_size(1) <= 4 * kMostUnits &&
                 weight.sym_size(2) >= 1 && weight.sym_size(2) <= kMostUnits,
             "expected weight_hh of shape [D, 4H, P], with one or two directions D, and H and P "
             "from 1 to ",
             kMostUnits, ", but got ", weight.sym_sizes());
}

void check_packing(const LstmLayer& layer) {
  const std::vector<int64_t>& sizes = layer.batch_sizes;
  check.rank("input", layer.input, 2, 2, "[N, I], beside batch_sizes,");
  check.that(std::is_sorted(sizes.rbegin(), sizes.rend()) && sizes.back() > 0 &&
                 sizes.front() <= kMostStepsOrRows,
             "expected batch_sizes that are positive and never increase");
  const int64_t rows = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  check.that(layer.input.sym_size(0) == rows, "expected input of ", rows,
             " rows, the sum of batch_sizes, but got ", layer.input.sym_sizes());
  check.that(!layer.lengths.defined() && !layer.resets.defined(),
             "expected no lengths and no resets beside the batch_sizes of packed sequences");
}

// One direction of the reference. States are in the real type.
struct ComposedDirection {
  const LstmLayer& layer;
  int64_t direction;

  Tensor own(const Tensor& tensor) const {
    return tensor.defined() ? cast(tensor.select(0, direction), real_type(tensor)) : tensor;
  }

  // Returns the next cell and hidden state.
  Tensors gates(const Tensor& of_input, const Tensor& of_hidden, const Tensor& cell,
                const Tensor& parameters) const {
    const SymInt units = layer.units();
    if (layer.eps) {
      static const Call normalised("layer_norm_lstm_gates");
      const auto slots = [&](int first, int count) {
        return parameters.narrow_symint(0, units * first, units * count);
      };
      return normalised(cell, of_input, of_hidden, slots(kGainInputSlot, 4),
                        slots(kGainHiddenSlot, 4), slots(kBiasSlot, 4), slots(kGainCellSlot, 1),
                        slots(kBiasCellSlot, 1), 0.0, *layer.eps);
    }
    Tensor sum = of_input.add(of_hidden);
    if (parameters.defined()) sum = sum.add(parameters);
    const auto gate = [&](int n) { return Composed{sum.narrow_symint(1, units * n, units)}; };
    const Composed next = CellUpdate<Composed>::from(gate(0), gate(2), gate(1)).next_cell({cell});
    return {next.tensor, CellOutput<Composed>::from(gate(3), next).next_hidden().tensor};
  }

  LayerResults walk(const Tensor& input) const {
    const auto by_step = [&](const Tensor& x) {
      return layer.packed() ? x.split_with_sizes(layer.batch_sizes) : x.unbind();
    };
    const auto state = [&](const Tensor& given, const SymInt& width) {
      return given.defined() ? own(given) : input.new_zeros_symint({layer.batch(), width});
    };
    const SymInt width = layer.width();
    const Tensor weight_hh = own(layer.weight_hh).t();
    const Tensor weight_hr = own(layer.weight_hr);
    const Tensor parameters = own(layer.parameters);
    const Tensor mask = own(layer.recurrent_mask);
    const std::vector<Tensor> of_inputs = by_step(input.matmul(own(layer.weight_ih).t()));
    std::vector<Tensor> kept;
    if (layer.zoneout_mask.defined()) {
      kept = by_step(cast(layer.zoneout_mask.narrow_symint(-1, width * direction, width),
                          input.scalar_type()));
    }
    Tensor hidden = state(layer.hidden, width);
    Tensor cell = state(layer.cell, layer.units());
    const auto steps = static_cast<int64_t>(of_inputs.size());
    std::vector<Tensor> outputs(steps);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t time = direction == 0 ? step : steps - 1 - step;
      const auto active = [&](const Tensor& x) {
        return layer.packed() ? x.narrow(0, 0, layer.batch_sizes[time]) : x;
      };
      const auto started = [&](const Tensor& x) {
        return layer.resets.defined() ? x.masked_fill(layer.resets[time].unsqueeze(1), 0)
                                      : active(x);
      };
      const Tensor live = layer.lengths.defined() ? layer.lengths.gt(time).unsqueeze(1) : Tensor();
      const auto updated = [&](const Tensor& before, const Tensor& after) {
        if (layer.packed()) return at::cat({after, before.slice(0, layer.batch_sizes[time])});
        return live.defined() ? at::where(live, after, before) : after;
      };
      const Tensor before = started(hidden);
      const Tensor recurrent = mask.defined() ? before.mul(active(mask)) : before;
      const Tensors next =
          gates(of_inputs[time], recurrent.mm(weight_hh), started(cell), parameters);
      Tensor output = weight_hr.defined() ? next[1].mm(weight_hr.t()) : next[1];
      if (!kept.empty()) output = kept[time].mul(before).add(kept[time].neg().add(1).mul(output));
      outputs[time] = live.defined() ? at::where(live, output, 0.0) : output;
      hidden = updated(hidden, output);
      cell = updated(cell, next[0]);
    }
    return {layer.packed() ? at::cat(outputs) : at::stack(outputs), hidden, cell};
  }
};

Tensors reference(const c10::IValue* arguments) {
  const LstmLayer layer(arguments);
  const Tensor input = layer.without_padding(cast(layer.input, real_type(layer.input)));
  std::vector<Tensor> outputs, hiddens, cells;
  for (int64_t direction = 0; direction < layer.directions(); ++direction) {
    const LayerResults results = ComposedDirection{layer, direction}.walk(input);
    outputs.push_back(results.output);
    hiddens.push_back(results.last_hidden);
    cells.push_back(results.last_cell);
  }
  const at::ScalarType type = layer.input.scalar_type();
  return joined(
      {at::cat(outputs, -1).to(type), at::stack(hiddens).to(type), at::stack(cells).to(type)},
      LayerTrace().list());
}

Tensors forward(const c10::IValue* arguments) {
  const LstmLayer layer(arguments);
  const auto [results, trace] = layer_forward(layer, layer.saving);
  return joined(results.list(), trace.list());
}

// What both backward operators receive: gradients, the arguments, the trace and `wanted`.
struct Differentiation {
  static constexpr size_t kArity =
      LayerResults::kCount + LstmLayer::kArity + LayerTrace::kCount + 1;

  LayerResults gradients;
  LstmLayer layer;
  LayerTrace trace;
  int64_t wanted;

  explicit Differentiation(const c10::IValue* stack)
      : gradients(LayerResults::from(stack)),
        layer(stack + LayerResults::kCount),
        trace(LayerTrace::from(stack + LayerResults::kCount + LstmLayer::kArity)),
        wanted(stack[kArity - 1].toInt()) {
    layer.check_gradients(gradients);
    // A graph that was traced without gradients may be differentiated after all.
    if (!layer.saving) trace = layer_forward(layer, /*saving=*/true).second;
    layer.check_trace(trace);
  }
};

Tensors backward(const c10::IValue* stack) {
  const Differentiation call(stack);
  return layer_backward(call.layer, call.trace, call.gradients, call.wanted).list();
}

Tensors double_backward(const c10::IValue* stack) {
  const LayerOperands tangents = LayerOperands::from(stack);
  const Differentiation call(stack + LayerOperands::kCount);
  const Tensors operands = call.layer.list();
  const Tensors given = tangents.list();
  for (int n = 0; n < LayerOperands::kCount; ++n)
    check.like("a second gradient", given[n], "its operand", operands[n]);
  const auto [results, gradients] =
      layer_double_backward(call.layer, call.trace, call.gradients, tangents, call.wanted);
  return joined(results.list(), gradients.list());
}

// An operator of its own, so that tracing need not see the values. A GPU checks its own.
Tensor checked_lengths(const Tensor& lengths, const SymInt& steps) {
  check.dtype("lengths", lengths, {at::kInt, at::kLong});
  Tensor wide = lengths.to(lengths.options().dtype(at::kLong), /*non_blocking=*/false,
                           /*copy=*/true, at::MemoryFormat::Contiguous);
  for (int64_t row = 0; wide.is_cpu() && row < wide.numel(); ++row) {
    const int64_t length = wide.const_data_ptr<int64_t>()[row];
    check.that(length >= 0 && length <= steps, "expected lengths from 0 to the ", steps,
               " steps of the input, but row ", row, " has ", length);
  }
  return wide;
}

Tensor lengths_beside(const Tensor& input, const Tensor& lengths) {
  if (!lengths.defined() || input.dim() != 3) return lengths;
  if (!lengths.is_cpu() && lengths.scalar_type() == at::kLong) return lengths;
  static const Call checked("_checked_lengths");
  return checked(lengths, input.sym_size(0))[0].to(input.options().dtype(at::kLong),
                                                   /*non_blocking=*/true);
}

// The bias, or with layer norm all of a direction's parameters in one row.
Tensor joined_parameters(const Tensor& weight_hh, const Tensor& bias, const Tensor& gain_ih,
                         const Tensor& gain_hh, const Tensor& gain_cell, const Tensor& bias_cell) {
  check_weight_hh(weight_hh);
  const c10::SymDimVector gates{weight_hh.sym_size(0), weight_hh.sym_size(1)};
  const c10::SymDimVector units{gates[0], gates[1] / 4};
  check_operand("bias", bias, weight_hh, gates, "[D, 4H]");
  if (!gain_ih.defined() && !gain_hh.defined() && !gain_cell.defined() && !bias_cell.defined())
    return bias;
  check.that(gain_ih.defined() && gain_hh.defined() && gain_cell.defined(),
             "expected all of gain_ih, gain_hh and gain_cell for layer norm, or none of them and "
             "no bias_cell");
  check_operand("gain_ih", gain_ih, weight_hh, gates, "[D, 4H]");
  check_operand("gain_hh", gain_hh, weight_hh, gates, "[D, 4H]");
  check_operand("gain_cell", gain_cell, weight_hh, units, "[D, H]");
  check_operand("bias_cell", bias_cell, weight_hh, units, "[D, H]");
  return at::cat({gain_ih, gain_hh, bias.defined() ? bias : at::zeros_like(gain_ih), gain_cell,
                  bias_cell.defined() ? bias_cell : at::zeros_like(gain_cell)},
                 1);
}

Tensors lstm_layer(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                   const Tensor& weight_ih, const Tensor& weight_hh, const Tensor& bias,
                   const Tensor& weight_hr, const Tensor& gain_ih, const Tensor& gain_hh,
                   const Tensor& gain_cell, const Tensor& bias_cell, const Tensor& lengths,
                   const Tensor& resets, const Tensor& recurrent_mask, const Tensor& zoneout_mask,
                   const std::vector<int64_t>& batch_sizes, double eps) {
  static const Call fused("_lstm_layer");
  check.floating("input", input);
  for (const Tensor& mask : {recurrent_mask, zoneout_mask}) {
    check.that(!mask.defined() || !mask.requires_grad() || !at::GradMode::is_enabled(),
               "expected a recurrent_mask and a zoneout_mask that require no gradient");
  }
  const at::DeviceType device = input.device().type();
  const bool autocast = (input.is_cpu() || input.is_cuda()) &&
                        at::autocast::is_autocast_enabled(device) &&
                        input.scalar_type() != at::kDouble;
  const at::ScalarType type =
      autocast ? at::autocast::get_autocast_dtype(device) : input.scalar_type();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  // The CPU's kernels take only reals.
  const at::ScalarType computed = input.is_cpu() && type != at::kDouble ? at::kFloat : type;
  bool saving = false;
  const auto ready = [&](const char* name, const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    check.floating(name, tensor);
    if (!autocast) check.dtype(name, tensor, {type});
    saving = saving || (tensor.requires_grad() && at::GradMode::is_enabled());
    return cast(tensor, computed);
  };
  const Tensor recurrent_weight = ready("weight_hh", weight_hh);
  const Tensors operands{
      ready("input", input),
      ready("hidden", hidden),
      ready("cell", cell),
      ready("weight_ih", weight_ih),
      ready("weight_hr", weight_hr),
      joined_parameters(recurrent_weight, ready("bias", bias), ready("gain_ih", gain_ih),
                        ready("gain_hh", gain_hh), ready("gain_cell", gain_cell),
                        ready("bias_cell", bias_cell)),
      ready("recurrent_mask", recurrent_mask),
      ready("zoneout_mask", zoneout_mask)};
  const Tensors results =
      fused(operands[0], operands[1], operands[2], operands[3], recurrent_weight, operands[4],
            operands[5], lengths_beside(input, lengths), resets, operands[6], operands[7],
            batch_sizes, gain_ih.defined() ? std::optional(eps) : std::nullopt, saving,
            computed != type && type == at::kBFloat16);
  return {cast(results[0], type), cast(results[1], type), cast(results[2], type)};
}

}  // namespace

LayerOperands LayerOperands::from(const c10::IValue* arguments) {
  return {tensor_of(arguments[kInput]),     tensor_of(arguments[kHidden]),
          tensor_of(arguments[kCell]),      tensor_of(arguments[kWeightIh]),
          tensor_of(arguments[kWeightHh]),  tensor_of(arguments[kWeightHr]),
          tensor_of(arguments[kParameters])};
}

LayerResults LayerResults::from(const c10::IValue* arguments) {
  return {tensor_of(arguments[0]), tensor_of(arguments[1]), tensor_of(arguments[2])};
}

LayerTrace LayerTrace::from(const c10::IValue* arguments) {
  return {tensor_of(arguments[0]), tensor_of(arguments[1]), tensor_of(arguments[2]),
          tensor_of(arguments[3]), tensor_of(arguments[4])};
}

LstmLayer::LstmLayer(const c10::IValue* arguments)
    : LayerOperands(from(arguments)),
      lengths(tensor_of(arguments[kCount])),
      resets(tensor_of(arguments[kCount + 1])),
      recurrent_mask(tensor_of(arguments[kCount + 2])),
      zoneout_mask(tensor_of(arguments[kCount + 3])),
      batch_sizes(arguments[kCount + 4].toIntVector()),
      eps(arguments[kCount + 5].toOptional<double>()),
      saving(arguments[kCount + 6].toBool()),
      rounded(arguments[kCount + 7].toBool()) {
  check.floating("input", input);
  if (input.is_cpu()) check.dtype("input", input, {at::kFloat, at::kDouble});
  if (packed()) {
    check_packing(*this);
  } else {
    check.rank("input", input, 3, 3, "[T, B, I]");
  }
  check.that(
      steps() >= 1 && !exceeds(steps(), kMostStepsOrRows) && !exceeds(batch(), kMostStepsOrRows),
      "expected input of at least one step, and at most ", kMostStepsOrRows,
      " steps and sequences, but got ", input.sym_sizes());
  check_weight_hh(weight_hh);
  const SymInt gates = units() * 4;
  check_operand("weight_hh", weight_hh, input,
                {directions(), gates, weight_hr.defined() ? width() : units()},
                "[D, 4H, H], without weight_hr,");
  check.floating("weight_ih", weight_ih);
  check_operand("weight_ih", weight_ih, input, {directions(), gates, input.sym_size(-1)},
                "[D, 4H, I], for the I features of the input,");
  check_operand("weight_hr", weight_hr, input, {directions(), width(), units()}, "[D, P, H]");
  check_operand("hidden", hidden, input, {directions(), batch(), width()}, "[D, B, P]");
  check_operand("cell", cell, input, {directions(), batch(), units()}, "[D, B, H]");
  if (eps) check.floating("parameters", parameters);
  check.that(eps.value_or(0) >= 0, "expected an eps of zero or more, but got ", eps.value_or(0));
  check_operand("parameters", parameters, input,
                {directions(), units() * parameter_slots(eps.has_value())}, "[D, 4H] or [D, 14H]");
  check_operand("recurrent_mask", recurrent_mask, input, {directions(), batch(), width()},
                "[D, B, P]");
  check_operand("zoneout_mask", zoneout_mask, input, output_sizes(), "the output's,");
  check.shape("lengths", lengths, {batch()}, "[B]");
  check.dtype("lengths", lengths, {at::kLong});
  check.shape("resets", resets, {steps(), batch()}, "[T, B]");
  check.dtype("resets", resets, {at::kBool});
  check.that(!resets.defined() || directions() == 1, "expected one direction beside resets");
}

c10::SymDimVector LstmLayer::output_sizes() const {
  c10::SymDimVector sizes(input.sym_sizes());
  sizes.back() = directions() * width();
  return sizes;
}

LayerResults LstmLayer::new_results() const {
  return {empty(output_sizes(), input.options()),
          empty({directions(), batch(), width()}, input.options()),
          empty({directions(), batch(), units()}, input.options())};
}

namespace {

// The widths of a trace's tensors, with zero for those that the layer does not need.
std::array<SymInt, LayerTrace::kCount> trace_widths(const LstmLayer& layer) {
  const SymInt units = layer.units();
  return {units * 4, layer.eps ? units * 4 : SymInt(0), units, layer.width(),
          layer.weight_hr.defined() ? units : SymInt(0)};
}

}  // namespace

LayerTrace LstmLayer::new_trace() const {
  const auto widths = trace_widths(*this);
  const auto tensor = [&](int n) {
    return widths[n] == 0 ? Tensor() : empty({rows(), directions(), widths[n]}, input.options());
  };
  return {tensor(0), tensor(1), tensor(2), tensor(3), tensor(4)};
}

void LstmLayer::check_gradients(const LayerResults& gradients) const {
  check_operand("grad_output", gradients.output, input, output_sizes(), "the output's,");
  check_operand("grad_last_hidden", gradients.last_hidden, input, {directions(), batch(), width()},
                "[D, B, P]");
  check_operand("grad_last_cell", gradients.last_cell, input, {directions(), batch(), units()},
                "[D, B, H]");
}

void LstmLayer::check_trace(const LayerTrace& trace) const {
  const auto widths = trace_widths(*this);
  const Tensors tensors = trace.list();
  for (int n = 0; n < LayerTrace::kCount; ++n) {
    if (widths[n] != 0) check.floating("a saved tensor", tensors[n]);
    check_operand("a saved tensor", tensors[n], input, {rows(), directions(), widths[n]},
                  "[N, D, width]");
  }
}

Tensor LstmLayer::without_padding(const Tensor& x) const {
  if (!lengths.defined() || !x.defined()) return x;
  const Tensor times = at::arange(c10::Scalar(steps()), lengths.options());
  return at::where(times.unsqueeze(1).lt(lengths).unsqueeze(2), x, 0.0);
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  const std::string arguments =
      "Tensor input, Tensor? hidden, Tensor? cell, Tensor weight_ih, Tensor weight_hh, "
      "Tensor? weight_hr, Tensor? parameters, Tensor? lengths, Tensor? resets, "
      "Tensor? recurrent_mask, Tensor? zoneout_mask, int[] batch_sizes, float? eps, bool saving, "
      "bool rounded";
  const auto trace = [](const char* type) {
    return c10::str(type, " products, ", type, " input_products, ", type, " cells, ", type,
                    " recurrent, ", type, " unprojected");
  };
  const std::string results = "Tensor output, Tensor last_hidden, Tensor last_cell";
  define(library,
         ("_lstm_layer(" + arguments + ") -> (" + results + ", " + trace("Tensor") + ")").c_str(),
         {LstmLayer::kArity, forward}, {LstmLayer::kArity, reference})
      .mapping_samples()
      .backward(("_lstm_layer_backward(Tensor? grad_output, Tensor? grad_last_hidden, "
                 "Tensor? grad_last_cell, " +
                 arguments + ", " + trace("Tensor?") +
                 ", int wanted) -> (Tensor grad_input, Tensor grad_hidden, Tensor grad_cell, "
                 "Tensor grad_weight_ih, Tensor grad_weight_hh, Tensor grad_weight_hr, "
                 "Tensor grad_parameters)")
                    .c_str(),
                {Differentiation::kArity, backward})
      .double_backward({LayerOperands::kCount + Differentiation::kArity, double_backward});
  define_nondifferentiable(library, "_checked_lengths(Tensor lengths, SymInt steps) -> Tensor",
                           checked_lengths);
  define_composite(
      library,
      ("lstm_layer(Tensor input, Tensor? hidden, Tensor? cell, Tensor weight_ih, Tensor weight_hh, "
       "Tensor? bias=None, Tensor? weight_hr=None, Tensor? gain_ih=None, Tensor? gain_hh=None, "
       "Tensor? gain_cell=None, Tensor? bias_cell=None, Tensor? lengths=None, Tensor? resets=None, "
       "Tensor? recurrent_mask=None, Tensor? zoneout_mask=None, int[] batch_sizes=[], "
       "float eps=1e-05) -> (" +
       results + ")")
          .c_str(),
      lstm_layer)
      .following_autocast()
      .accepting_on_host("lengths");
}

}  // namespace torchops
