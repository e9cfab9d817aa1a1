// The gate operators: checks and registration.

#include "core/pointwise_operator.h"
#include "lstm/gates_math.h"

namespace torchops {
namespace {

void check_gates(const Checks& check, const Tensor& cell, const Tensor& gates, const Tensor& bias,
                 bool image) {
  check.floating("cell", cell);
  check.rank("cell", cell, image ? 3 : 1, image ? 5 : INT_MAX,
             image ? "[B, H, height, width]" : "[..., K]");
  c10::SymDimVector sizes(cell.sym_sizes());
  SymInt& channels = image ? sizes[1] : sizes.back();
  channels = channels * 4;
  check.floating("gates", gates);
  check.shape("gates", gates, sizes,
              image ? "[B, 4H, height, width], with four times the cell's channels,"
                    : "[..., 4K], with a last dimension four times the cell's,");
  check.dtype("gates", gates, {cell.scalar_type()});
  check.shape("bias", bias, {channels}, image ? "[4H]" : "[4K]");
  check.parameter_dtype("bias", bias, cell);
}

Plan<PackedGates> plan_gates(const Tensor& cell, const Tensor& gates, const Tensor& bias,
                             double forget_bias) {
  check_gates(Checks("lstm_gates"), cell, gates, bias, false);
  return {{{}, forget_bias, false}, Channels::last};
}

Plan<PackedGates> plan_cell_gates(const Tensor& cell, const Tensor& gates, const Tensor& bias,
                                  double forget_bias, bool image) {
  check_gates(Checks(image ? "conv_lstm_gates" : "lstm_cell"), cell, gates, bias, image);
  return {{{}, forget_bias, true}, image ? Channels::second : Channels::last};
}

Plan<PeepholeGates> plan_peephole_gates(const Tensor& cell, const Tensor& gates, const Tensor& bias,
                                        const Tensor& peephole, double forget_bias) {
  constexpr Checks check("conv_lstm_gates");
  check_gates(check, cell, gates, bias, true);
  check.shape("peephole", peephole, {3, cell.sym_size(1)}, "[3, H]");
  check.parameter_dtype("peephole", peephole, cell);
  return {{{}, forget_bias, true}, Channels::second};
}

Plan<SeparateGates> plan_gates4(const Tensor& cell, const Tensor& i, const Tensor& u,
                                const Tensor& f, const Tensor& o, double forget_bias) {
  constexpr Checks check("lstm_gates4");
  check.floating("cell", cell);
  for (const auto& [name, gate] : {std::pair("i", &i), {"u", &u}, {"f", &f}, {"o", &o}}) {
    check.floating(name, *gate);
    check.like(name, *gate, "cell", cell);
  }
  return {{{}, forget_bias, false}};
}

Tensors cell_gates(const Tensor& cell, const Tensor& gates, const Tensor& bias, double forget_bias,
                   bool image) {
  static const Call fused("_lstm_cell_gates");
  return fused(cell, gates, bias, forget_bias, image);
}

Tensors conv_lstm_gates(const Tensor& cell, const Tensor& gates, const Tensor& bias,
                        const Tensor& peephole, double forget_bias) {
  static const Call peeping("_conv_lstm_gates");
  return peephole.defined() ? peeping(cell, gates, bias, peephole, forget_bias)
                            : cell_gates(cell, gates, bias, forget_bias, true);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  const auto returning = [](const char* arguments) {
    return std::string(arguments) + " -> (Tensor next_cell, Tensor next_hidden)";
  };
  define_pointwise(
      library, "lstm_gates",
      returning("(Tensor cell, Tensor gates, Tensor? bias=None, float forget_bias=1.0)"),
      plan_gates)
      .broadcasting(2, 1)
      .mapping_samples()
      .promoting({"cell", "gates"});
  define_pointwise(
      library, "lstm_gates4",
      returning("(Tensor cell, Tensor i, Tensor u, Tensor f, Tensor o, float forget_bias=1.0)"),
      plan_gates4)
      .promoting({"cell", "i", "u", "f", "o"});
  define_pointwise(
      library, "_lstm_cell_gates",
      returning("(Tensor cell, Tensor gates, Tensor? bias, float forget_bias, bool image)"),
      plan_cell_gates)
      .batching(2)
      .mapping_samples()
      .promoting({"cell", "gates"});
  define_pointwise(
      library, "_conv_lstm_gates",
      returning("(Tensor cell, Tensor gates, Tensor? bias, Tensor peephole, float forget_bias)"),
      plan_peephole_gates)
      .batching(2)
      .mapping_samples();
  define_composite(library,
                   returning("conv_lstm_gates(Tensor cell, Tensor gates, Tensor? bias=None, "
                             "Tensor? peephole=None, float forget_bias=0.0)")
                       .c_str(),
                   conv_lstm_gates)
      .promoting({"cell", "gates"});
}

}  // namespace torchops
