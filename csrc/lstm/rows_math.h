// The row programs of the LSTM family.
#pragma once

#include "core/lstm_cell.h"
#include "core/rows.h"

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

// The gates of Ba et al. (2016), in PyTorch's order, with their three layer norms.
struct LayerNormGates {
  enum : uint8_t { kCell, kInputProducts, kHiddenProducts, kGradNextCell, kGradNextHidden };
  enum : uint8_t { kGainInput, kGainHidden, kBias, kGainCell, kBiasCell };
  enum : uint8_t { kNextCell, kNextHidden, kGradCell, kGradInputProducts, kGradHiddenProducts };
  using Inputs = Parts<1, 4, 4, 1, 1>;
  using Parameters = Parts<4, 4, 4, 1, 1>;
  using Outputs = Parts<1, 1, 1, 4, 4>;
  static constexpr int work =
      5;  // the activated gates and the next cell, and later their gradients

  double forget_bias, eps;

  template <class S>
  struct Norm {
    RowMoments<S> moments;
    S scale;

    template <class Team, class AnyRow, class Source>
    TORCHOPS_INLINE Norm(const Team& team, const AnyRow& row, int count, const Source& source,
                         double eps)
        : moments(team, row, count, source),
          scale(reciprocal(sqrt(moments.variance + constant<S>(eps)))) {}

    TORCHOPS_INLINE S operator()(const S& x) const { return moments.centred(x) * scale; }

    // `means` are those of the normalised values' gradient, and of its product with them.
    TORCHOPS_INLINE S backward(const S& x, const S& grad, const S* means) const {
      return (grad - means[0] - (*this)(x)*means[1]) * scale;
    }
  };

  // Parts of dual numbers lie apart, so that loops over them vectorise.
  template <class S>
  struct Work {
    PartOf<S>* data;
    int width;

    TORCHOPS_INLINE S operator[](int i) const {
      return make_scalar<S>(data[i], data[i + (kParts<S> - 1) * width]);
    }
    TORCHOPS_INLINE void set(int i, const S& x) const {
      data[i] = primal(x);
      if constexpr (kIsDual<S>) data[i + width] = leading(x);
    }
  };

  template <class Team, class AnyRow>
  TORCHOPS_INLINE void operator()(const Team& team, const AnyRow& row) const {
    using S = typename AnyRow::S;
    using R = PartOf<S>;
    const int width = row.width;
    const auto& in = row.inputs;
    const auto& p = row.parameters;
    const auto saved = [&](int n) {
      return Work<S>{reinterpret_cast<R*>(row.work + n * width), width};
    };
    const Norm<S> input_norm(team, row, 4 * width, in[kInputProducts], eps);
    const Norm<S> hidden_norm(team, row, 4 * width, in[kHiddenProducts], eps);
    team.each(width, [&](int h) {
      S gates[4];
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n) {
        const int i = n * width + h;
        gates[n] = input_norm(in[kInputProducts][i]) * p[kGainInput][i] +
                   hidden_norm(in[kHiddenProducts][i]) * p[kGainHidden][i] +
                   row.or_zero(p[kBias], i);
      }
      const auto update =
          CellUpdate<S>::from(gates[0], gates[2], gates[1] + constant<S>(forget_bias));
      saved(0).set(h, update.input);
      saved(1).set(h, update.forget);
      saved(2).set(h, update.update);
      saved(3).set(h, gates[3]);
      saved(4).set(h, update.next_cell(in[kCell][h]));
    });
    team.sync();
    const Norm<S> cell_norm(team, row, width, saved(4), eps);
    const auto output_at = [&](int h) {
      return CellOutput<S>::from(
          saved(3)[h], cell_norm(saved(4)[h]) * p[kGainCell][h] + row.or_zero(p[kBiasCell], h));
    };
    if constexpr (AnyRow::pass != 1) {
      team.each(width, [&](int h) {
        row.write(kNextCell, h, saved(4)[h]);
        row.write(kNextHidden, h, output_at(h).next_hidden());
      });
    }
    if constexpr (AnyRow::pass != 0) {
      S cell_means[2] = {};
      team.sum(width, cell_means, [&](int h, S(&terms)[2]) {
        const S grad_shown = output_at(h).grad_shown(row.or_zero(in[kGradNextHidden], h));
        const S normalised = cell_norm(saved(4)[h]);
        row.sums[kGainCell][h] += leading(grad_shown * normalised);
        row.sums[kBiasCell][h] += leading(grad_shown);
        terms[0] = grad_shown * p[kGainCell][h] * (R{1} / width);
        terms[1] = terms[0] * normalised;
      });
      S means[4] = {};
      team.sum(width, means, [&](int h, S(&terms)[4]) {
        const CellOutput<S> output = output_at(h);
        const S grad_hidden = row.or_zero(in[kGradNextHidden], h);
        const S through_norm = cell_norm.backward(
            saved(4)[h], output.grad_shown(grad_hidden) * p[kGainCell][h], cell_means);
        auto grad = CellUpdate<S>{saved(0)[h], saved(2)[h], saved(1)[h]}.backward(
            in[kCell][h], row.or_zero(in[kGradNextCell], h) + through_norm);
        row.write(kGradCell, h, grad.cell);
        const S grad_gates[4] = {grad.i, grad.f, grad.u, output.grad_o(grad_hidden)};
        TORCHOPS_UNROLL
        for (int n = 0; n < 4; ++n) terms[n] = S{};
        TORCHOPS_UNROLL
        for (int n = 0; n < 4; ++n) {
          const int i = n * width + h;
          saved(n).set(h, grad_gates[n]);
          row.sums[kBias][i] += leading(grad_gates[n]);
          const auto add = [&](const S& normalised, int gain, S* sums) {
            row.sums[gain][i] += leading(grad_gates[n] * normalised);
            const S share = grad_gates[n] * p[gain][i] * (R{0.25} / width);
            sums[0] += share;
            sums[1] += share * normalised;
          };
          add(input_norm(in[kInputProducts][i]), kGainInput, terms);
          add(hidden_norm(in[kHiddenProducts][i]), kGainHidden, terms + 2);
        }
      });
      for (int n = 0; n < 4; ++n) {
        team.each(width, [&](int h) {
          const int i = n * width + h;
          row.write(
              kGradInputProducts, i,
              input_norm.backward(in[kInputProducts][i], saved(n)[h] * p[kGainInput][i], means));
          row.write(kGradHiddenProducts, i,
                    hidden_norm.backward(in[kHiddenProducts][i], saved(n)[h] * p[kGainHidden][i],
                                         means + 2));
        });
      }
    }
  }
};

}  // namespace torchops
