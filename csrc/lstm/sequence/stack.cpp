// _lstm_stack: the module's layers, composed of lstm_layer, with their dropout and their masks.
#include "lstm/sequence/stack.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/stack.h>

namespace torchops {
namespace {

using Kind = StackParameters::Kind;
constexpr Checks check("LSTM");

// Absent, or else with a first dimension for the directions.
Tensor stacked(const StackParameters& parameters, int layer, Kind kind) {
  if (!parameters.has(kind)) return {};
  const Tensor& first = parameters.at(layer, kind);
  return parameters.directions() == 1 ? first.unsqueeze(0)
                                      : at::stack({first, parameters.at(layer, kind, 1)});
}

std::vector<Tensor> by_layer(const Tensor& state, const StackParameters& parameters) {
  if (!state.defined() || parameters.layers() == 1)
    return std::vector<Tensor>(parameters.layers(), state);
  return state.split_with_sizes(std::vector<int64_t>(parameters.layers(), parameters.directions()));
}

Tensor recurrent_mask(const Tensor& input, c10::SymIntArrayRef sizes, double share, bool training) {
  return share == 0 || !training ? Tensor()
                                 : at::dropout(input.new_ones_symint(sizes), share, true);
}

Tensor zoneout_mask(const Tensor& input, const SymInt& width, double share, bool training) {
  if (share == 0) return {};
  c10::SymDimVector sizes(input.sym_sizes());
  sizes.back() = width;
  return training ? input.new_empty_symint(sizes).bernoulli_(share)
                  : input.new_full({}, share).expand_symint(sizes);
}

Tensors lstm_stack(const Tensor& input, const Tensor& hidden, const Tensor& cell, const List& all,
                   bool bidirectional, bool bias, bool projection, bool layer_norm,
                   const Tensor& lengths, const Tensor& resets,
                   const std::vector<int64_t>& batch_sizes, double dropout,
                   double recurrent_dropout, double zoneout, bool training, double eps) {
  static const Call one_layer("lstm_layer");
  const StackParameters parameters(all, bidirectional, bias, projection, layer_norm);
  check.rank("input", input, batch_sizes.empty() ? 3 : 2, 3, "[T, B, I]");
  const bool drops = training && (dropout != 0 || recurrent_dropout != 0);
  if (!projection && !layer_norm && !lengths.defined() && !resets.defined() &&
      batch_sizes.empty() && !drops && zoneout == 0) {
    if (Tensors results = try_inference(input, hidden, cell, parameters); !results.empty())
      return results;
  }
  const SymInt batch = batch_sizes.empty() ? input.sym_size(1) : SymInt(batch_sizes[0]);
  const int directions = parameters.directions();
  std::vector<Tensor> hiddens = by_layer(hidden, parameters);
  std::vector<Tensor> cells = by_layer(cell, parameters);
  Tensor output = input;
  for (int layer = 0; layer < parameters.layers(); ++layer) {
    const auto own = [&](Kind kind) { return stacked(parameters, layer, kind); };
    const Tensor weight_hh = own(Kind::kWeightHh);
    const SymInt width = weight_hh.sym_size(-1);
    if (layer > 0 && dropout != 0) output = at::dropout(output, dropout, training);
    const Tensor dropped =
        recurrent_mask(output, {directions, batch, width}, recurrent_dropout, training);
    const Tensor kept = zoneout_mask(output, width * directions, zoneout, training);
    const Tensors results = one_layer(
        output, hiddens[layer], cells[layer], own(Kind::kWeightIh), weight_hh,
        bias ? own(Kind::kBiasIh).add(own(Kind::kBiasHh)) : Tensor(), own(Kind::kWeightHr),
        own(Kind::kGainIh), own(Kind::kGainHh), own(Kind::kGainCell), own(Kind::kBiasCell), lengths,
        resets, dropped, kept, batch_sizes, eps);
    output = results[0];
    hiddens[layer] = results[1];
    cells[layer] = results[2];
  }
  if (parameters.layers() == 1) return {output, hiddens[0], cells[0]};
  return {output, at::cat(hiddens), at::cat(cells)};
}

}  // namespace

StackParameters::StackParameters(const List& all, bool bidirectional, bool bias, bool projection,
                                 bool layer_norm)
    : all_(all), directions_(bidirectional ? 2 : 1) {
  const bool present[kKinds] = {
      true, true, bias, bias, projection, layer_norm, layer_norm, layer_norm, layer_norm && bias};
  for (int kind = 0; kind < kKinds; ++kind) places_[kind] = present[kind] ? kinds_++ : -1;
  const int of_layer = kinds_ * directions_;
  layers_ = static_cast<int>(all.size() / of_layer);
  check.that(layers_ > 0 && all.size() % of_layer == 0, "expected ", of_layer,
             " parameters for each layer, but got ", all.size(), " in all");
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define_composite(
      library,
      "_lstm_stack(Tensor input, Tensor? hidden, Tensor? cell, Tensor[] parameters, "
      "bool bidirectional, bool bias, bool projection, bool layer_norm, Tensor? lengths, "
      "Tensor? resets, int[] batch_sizes, float dropout, float recurrent_dropout, float zoneout, "
      "bool training, float eps) -> (Tensor output, Tensor last_hidden, Tensor last_cell)",
      lstm_stack)
      .following_autocast()
      .accepting_on_host("lengths");
}

}  // namespace torchops
