// The cell of Ba et al. (2016) and its derivative, for a team of threads that shares one row.
#pragma once

#include "core/lstm_cell.h"

namespace torchops {

// The parameters of one hidden unit. The first three have an entry for each gate.
enum LayerNormSlot : uint8_t {
  kGainInputSlot = 0,
  kGainHiddenSlot = 4,
  kBiasSlot = 8,
  kGainCellSlot = 12,
  kBiasCellSlot = 13,
  kLayerNormSlots = 14
};

template <class S>
struct Norm {
  S origin, offset, scale;  // the mean is origin + offset, which is exact for a constant row

  TORCHOPS_INLINE S operator()(const S& x) const { return (x - origin - offset) * scale; }

  // `means` are those of the normalised values' gradient, and of its product with them.
  TORCHOPS_INLINE S backward(const S& x, const S& grad, const S* means) const {
    return (grad - means[0] - (*this)(x)*means[1]) * scale;
  }
};

// Norm k is over value(k, n, h), for n < Values and h < width. Its two moments are the sums of the
// values' distances from its origin, and of their squares.
template <int Values, class S, int Count, class Value>
TORCHOPS_INLINE void deviations_of_unit(const Value& value, const S (&origins)[Count], int h,
                                        S (&moments)[2 * Count]) {
  TORCHOPS_UNROLL
  for (int k = 0; k < Count; ++k) {
    moments[2 * k] = moments[2 * k + 1] = S{};
    TORCHOPS_UNROLL
    for (int n = 0; n < Values; ++n) {
      S distance = value(k, n, h) - origins[k];
      moments[2 * k] += distance;
      moments[2 * k + 1] += distance * distance;
    }
  }
}

// Finds origins near the means, and the moments about them.
template <int Values, class S, int Count, class Team, class Value>
TORCHOPS_INLINE void sum_deviations(const Team& team, int width, const Value& value,
                                    S (&origins)[Count], S (&moments)[2 * Count]) {
  const PartOf<S> share = PartOf<S>{1} / Values / width;
  team.sum(width, origins, [&](int h, S(&terms)[Count]) {
    TORCHOPS_UNROLL
    for (int k = 0; k < Count; ++k) {
      terms[k] = S{};
      TORCHOPS_UNROLL
      for (int n = 0; n < Values; ++n) terms[k] += value(k, n, h) * share;
    }
  });
  team.sum(width, moments, [&](int h, S(&terms)[2 * Count]) {
    deviations_of_unit<Values>(value, origins, h, terms);
  });
}

template <int Values, class S, int Count, class Team, class Value>
TORCHOPS_INLINE void measure_norms(const Team& team, int width, PartOf<S> eps, const Value& value,
                                   Norm<S> (&norms)[Count]) {
  const PartOf<S> share = PartOf<S>{1} / Values / width;
  S origins[Count] = {};
  S moments[2 * Count] = {};
  sum_deviations<Values>(team, width, value, origins, moments);
  TORCHOPS_UNROLL
  for (int k = 0; k < Count; ++k) {
    S offset = moments[2 * k] * share;
    S variance = moments[2 * k + 1] * share - offset * offset;
    norms[k] = {origins[k], offset,
                reciprocal(sqrt(zero_unless(!(primal(variance) < 0), variance) + eps))};
  }
}

template <class S>
struct ActivatedGates {
  CellUpdate<S> update;
  S output_gate;  // before its activation
  S next_cell;
};

constexpr int kGateNotes = 5, kAllNotes = 7;

// Memory for `Count` rows of scalars, which spare the cell's passes the same activations. Parts of
// dual numbers lie apart, so that loops over them vectorise.
template <class S, int Count>
struct Notes {
  PartOf<S>* data;
  int width;

  // These return a function with the results of the one they are given, stored if there is room.
  template <class Team, class Gates>
  TORCHOPS_INLINE auto of_gates(const Team& team, const Gates& gates_at) const {
    if constexpr (Count < kGateNotes) {
      return gates_at;
    } else {
      each(team, [&](int h) __attribute__((always_inline)) {
        ActivatedGates<S> gates = gates_at(h);
        set(0, h, gates.update.input);
        set(1, h, gates.update.update);
        set(2, h, gates.update.forget);
        set(3, h, gates.output_gate);
        set(4, h, gates.next_cell);
      });
      team.sync();
      return [notes = *this](int h) {
        return ActivatedGates<S>{{notes(0, h), notes(1, h), notes(2, h)}, notes(3, h), notes(4, h)};
      };
    }
  }

  template <class Team, class Gates, class Output>
  TORCHOPS_INLINE auto of_outputs(const Team& team, const Gates& gates_at,
                                  const Output& output_of) const {
    if constexpr (Count < kAllNotes) {
      return output_of;
    } else {
      each(team, [&](int h) __attribute__((always_inline)) {
        CellOutput<S> output = output_of(gates_at(h), h);
        set(5, h, output.output);
        set(6, h, output.squashed);
      });
      team.sync();
      return [notes = *this](const ActivatedGates<S>& /*gates*/, int h) {
        return CellOutput<S>{notes(5, h), notes(6, h)};
      };
    }
  }

  // Only a CPU has room for all notes. Its last vector then overlaps the one before.
  template <class Team, class Body>
  TORCHOPS_INLINE void each(const Team& team, const Body& body) const {
    if constexpr (Count < kAllNotes) {
      team.each(width, body);
    } else {
      team.cover(width, body);
    }
  }

  TORCHOPS_INLINE void set(int n, int h, const S& x) const {
    data[n * width + h] = primal(x);
    if constexpr (kIsDual<S>) data[(Count + n) * width + h] = leading(x);
  }
  TORCHOPS_INLINE S operator()(int n, int h) const {
    return make_scalar<S>(data[n * width + h], data[((kParts<S> - 1) * Count + n) * width + h]);
  }
};

// The gates are in PyTorch's order. For hidden unit h, `row` offers:
//   product(side, n, h)    gate n's product with the input (side 0) or the hidden state (side 1)
//   parameter(slot, h), cell(h), grad_next_cell(h), grad_next_hidden(h)
//   notes()
//   finish(h, next_cell, next_hidden)
//   add(slot, h, gradient)
//   finish_backward(h, grad_cell, grad_products[2][4])
template <bool Forward, bool Backward, class S, class Team, class Row>
TORCHOPS_INLINE void layer_norm_cell(const Team& team, const Row& row, int width,
                                     PartOf<S> forget_bias, PartOf<S> eps) {
  const PartOf<S> share = PartOf<S>{1} / width;
  const auto gain = [&](int side, int n, int h) {
    return row.parameter((side == 0 ? kGainInputSlot : kGainHiddenSlot) + n, h);
  };
  Norm<S> norms[2];
  measure_norms<4>(
      team, width, eps, [&](int side, int n, int h) { return row.product(side, n, h); }, norms);
  const auto notes = row.notes();
  auto gates_at = notes.of_gates(team, [&](int h) __attribute__((always_inline)) {
    S gates[4];
    TORCHOPS_UNROLL
    for (int n = 0; n < 4; ++n) {
      gates[n] = norms[0](row.product(0, n, h)) * gain(0, n, h) +
                 norms[1](row.product(1, n, h)) * gain(1, n, h) + row.parameter(kBiasSlot + n, h);
    }
    auto update = CellUpdate<S>::from(gates[0], gates[2], gates[1] + forget_bias);
    return ActivatedGates<S>{update, gates[3], update.next_cell(row.cell(h))};
  });
  Norm<S> cell_norm[1];
  measure_norms<1>(
      team, width, eps, [&](int /*norm*/, int /*n*/, int h) { return gates_at(h).next_cell; },
      cell_norm);
  const auto output_of =
      notes.of_outputs(team, gates_at, [&](const ActivatedGates<S>& gates, int h) {
        return CellOutput<S>::from(gates.output_gate,
                                   cell_norm[0](gates.next_cell) * row.parameter(kGainCellSlot, h) +
                                       row.parameter(kBiasCellSlot, h));
      });
  if constexpr (Forward) {
    team.each(width, [&](int h) {
      ActivatedGates<S> gates = gates_at(h);
      row.finish(h, gates.next_cell, output_of(gates, h).next_hidden());
    });
  }
  if constexpr (Backward) {
    S cell_means[2] = {};
    team.sum(width, cell_means, [&](int h, S(&terms)[2]) {
      ActivatedGates<S> gates = gates_at(h);
      S grad_shown = output_of(gates, h).grad_shown(row.grad_next_hidden(h));
      S normalised = cell_norm[0](gates.next_cell);
      row.add(kGainCellSlot, h, grad_shown * normalised);
      row.add(kBiasCellSlot, h, grad_shown);
      terms[0] = grad_shown * row.parameter(kGainCellSlot, h) * share;
      terms[1] = terms[0] * normalised;
    });
    // Returns the cell's gradient.
    const auto backward_at = [&](int h, S(&grad_gates)[4]) {
      ActivatedGates<S> gates = gates_at(h);
      CellOutput<S> output = output_of(gates, h);
      S grad_hidden = row.grad_next_hidden(h);
      S through_norm = cell_norm[0].backward(
          gates.next_cell, output.grad_shown(grad_hidden) * row.parameter(kGainCellSlot, h),
          cell_means);
      auto grad = gates.update.backward(row.cell(h), row.grad_next_cell(h) + through_norm);
      grad_gates[0] = grad.i;
      grad_gates[1] = grad.f;
      grad_gates[2] = grad.u;
      grad_gates[3] = output.grad_o(grad_hidden);
      return grad.cell;
    };
    S means[4] = {};
    team.sum(width, means, [&](int h, S(&terms)[4]) {
      S grad_gates[4];
      backward_at(h, grad_gates);
      TORCHOPS_UNROLL
      for (int side = 0; side < 2; ++side) {
        terms[2 * side] = terms[2 * side + 1] = S{};
        TORCHOPS_UNROLL
        for (int n = 0; n < 4; ++n) {
          S normalised = norms[side](row.product(side, n, h));
          S part = grad_gates[n] * gain(side, n, h) * (share / 4);
          row.add((side == 0 ? kGainInputSlot : kGainHiddenSlot) + n, h,
                  grad_gates[n] * normalised);
          if (side == 0) row.add(kBiasSlot + n, h, grad_gates[n]);
          terms[2 * side] += part;
          terms[2 * side + 1] += part * normalised;
        }
      }
    });
    team.each(width, [&](int h) {
      S grad_gates[4];
      S grad_cell = backward_at(h, grad_gates);
      S grad_products[2][4];
      TORCHOPS_UNROLL
      for (int side = 0; side < 2; ++side) {
        TORCHOPS_UNROLL
        for (int n = 0; n < 4; ++n) {
          grad_products[side][n] = norms[side].backward(
              row.product(side, n, h), grad_gates[n] * gain(side, n, h), means + 2 * side);
        }
      }
      row.finish_backward(h, grad_cell, grad_products);
    });
  }
}

}  // namespace torchops
