// The row programs of the LSTM family.
#pragma once

#include "core/rows.h"
#include "lstm/layer_norm_cell.h"

namespace torchops {

// y = max(x − mean − alpha·deviation, 0). Inputs: x, grad_y. Outputs: y, grad_x.
struct SparseRelu {
  using Inputs = Parts<1, 1>;
  using Outputs = Parts<1, 1>;
  using Parameters = Parts<>;
  static constexpr int work = 0, forward_inputs = 1;

  Input alpha;  // one real, or null for `constant_alpha`
  double constant_alpha;
  void* grad_alpha;  // a real for each row, or null

  template <class Team, class AnyRow>
  TORCHOPS_INLINE void operator()(const Team& team, const AnyRow& row) const {
    using S = typename AnyRow::S;
    using R = PartOf<S>;
    const auto& x = row.inputs[0];
    const RowMoments<S> moments(team, row, row.width, x);
    // The root has no derivative at zero; a constant row takes it as zero.
    const bool varies = primal(moments.variance) != 0;
    const S deviation = zero_unless(varies, sqrt(moments.variance));
    const S factor = alpha.value == nullptr ? make_scalar<S>(constant<S>(constant_alpha))
                                            : Reader<S, R>(alpha)[0];
    const S threshold = factor * deviation;
    const auto passed = [=](const S& value, const S& payload) {
      return zero_unless(!(primal(moments.centred(value)) <= primal(threshold)), payload);
    };
    if constexpr (AnyRow::pass != 1) {
      row.map(
          team, 0,
          [=](const S& value) { return passed(value, moments.centred(value) - threshold); }, x);
    }
    if constexpr (AnyRow::pass != 0) {
      const S total = row.sum(team, row.width, passed, x, row.inputs[1]);
      const S through_mean = total * (R{1} / row.width);
      const S through_deviation =
          zero_unless(varies, through_mean * factor * reciprocal(deviation));
      row.map(
          team, 1,
          [=](const S& value, const S& grad) {
            return passed(value, grad) - through_mean - through_deviation * moments.centred(value);
          },
          x, row.inputs[1]);
      if (grad_alpha != nullptr && team.leads())
        static_cast<R*>(grad_alpha)[row.index] = leading(-(total * deviation));
    }
  }
};

// One step of `layer_norm_cell`.
struct LayerNormGates {
  enum : uint8_t { kCell, kInputProducts, kHiddenProducts, kGradNextCell, kGradNextHidden };
  enum : uint8_t { kGainInput, kGainHidden, kBias, kGainCell, kBiasCell };
  enum : uint8_t { kNextCell, kNextHidden, kGradCell, kGradInputProducts, kGradHiddenProducts };
  using Inputs = Parts<1, 4, 4, 1, 1>;
  using Parameters = Parts<4, 4, 4, 1, 1>;
  using Outputs = Parts<1, 1, 1, 4, 4>;
  static constexpr int work = kGateNotes;

  double forget_bias, eps;

  template <class AnyRow>
  struct Units {
    using S = typename AnyRow::S;
    const AnyRow& row;

    static TORCHOPS_INLINE int tensor_of(int slot) {
      return slot < kGainCellSlot ? slot / 4 : kGainCell + slot - kGainCellSlot;
    }
    TORCHOPS_INLINE int index_of(int slot, int h) const {
      return slot < kGainCellSlot ? slot % 4 * row.width + h : h;
    }

    TORCHOPS_INLINE S product(int side, int n, int h) const {
      return row.inputs[kInputProducts + side][n * row.width + h];
    }
    TORCHOPS_INLINE S parameter(int slot, int h) const {
      return row.or_zero(row.parameters[tensor_of(slot)], index_of(slot, h));
    }
    TORCHOPS_INLINE S cell(int h) const { return row.inputs[kCell][h]; }
    TORCHOPS_INLINE S grad_next_cell(int h) const {
      return row.or_zero(row.inputs[kGradNextCell], h);
    }
    TORCHOPS_INLINE S grad_next_hidden(int h) const {
      return row.or_zero(row.inputs[kGradNextHidden], h);
    }

    TORCHOPS_INLINE Notes<S, work + AnyRow::spare_work> notes() const {
      return {reinterpret_cast<PartOf<S>*>(row.work), row.width};
    }

    TORCHOPS_INLINE void finish(int h, const S& next_cell, const S& next_hidden) const {
      row.write(kNextCell, h, next_cell);
      row.write(kNextHidden, h, next_hidden);
    }
    TORCHOPS_INLINE void add(int slot, int h, const S& gradient) const {
      row.sums[tensor_of(slot)][index_of(slot, h)] += leading(gradient);
    }
    TORCHOPS_INLINE void finish_backward(int h, const S& grad_cell,
                                         const S (&grad_products)[2][4]) const {
      row.write(kGradCell, h, grad_cell);
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n) {
        row.write(kGradInputProducts, n * row.width + h, grad_products[0][n]);
        row.write(kGradHiddenProducts, n * row.width + h, grad_products[1][n]);
      }
    }
  };

  template <class Team, class AnyRow>
  TORCHOPS_INLINE void operator()(const Team& team, const AnyRow& row) const {
    using S = typename AnyRow::S;
    layer_norm_cell<AnyRow::pass != 1, AnyRow::pass != 0, S>(
        team, Units<AnyRow>{row}, row.width, constant<S>(forget_bias), constant<S>(eps));
  }
};

}  // namespace torchops
