// The segmented softmax, and its derivative, which is computed again from x.
#pragma once

#include "core/rows.h"

namespace torchops {

// A function of each element of a row in memory, which is evaluated whenever it is read.
template <class Function, class Source>
struct Derived {
  Function function;
  Source source;

  template <class Index>
  TORCHOPS_INLINE auto operator[](Index i) const {
    return function(source[i]);
  }

  template <class Index, class S, int V>
  TORCHOPS_INLINE void load(Index i, S (&x)[V]) const {
    source.load(i, x);
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) x[v] = function(x[v]);
  }
};

template <class Function, class Source>
TORCHOPS_INLINE Derived<Function, Source> derive(const Function& function, const Source& source) {
  return {function, source};
}

// For a row in registers it is evaluated once.
template <class Function, class S, int N>
TORCHOPS_INLINE Pack<S, N> derive(const Function& function, const Pack<S, N>& source) {
  Pack<S, N> result;
  TORCHOPS_UNROLL
  for (int n = 0; n < N; ++n) result.at[n] = function(source.at[n]);
  return result;
}

// A row program for one segment. Inputs: x, grad_y. Outputs: y, grad_x.
struct Softmax {
  using Inputs = Parts<1, 1>;
  using Outputs = Parts<1, 1>;
  using Parameters = Parts<>;
  static constexpr int work = 0, forward_inputs = 1;

  double sharpness;  // one over the temperature
  bool logarithm;

  // The maximum is subtracted first, so that no temperature overflows.
  template <class S>
  TORCHOPS_INLINE S logit(const S& x, PartOf<S> largest) const {
    return (x - largest) * constant<S>(sharpness);
  }

  // A term of the sum that the gradient needs.
  template <bool Logarithm, class S>
  static TORCHOPS_INLINE S pull(const S& probability, const S& grad) {
    return Logarithm ? grad : probability * grad;
  }

  template <bool Logarithm, class S>
  TORCHOPS_INLINE S gradient(const S& probability, const S& grad, const S& pulled) const {
    return (Logarithm ? grad - probability * pulled : probability * (grad - pulled)) *
           constant<S>(sharpness);
  }

  template <class Team, class AnyRow>
  TORCHOPS_INLINE void operator()(const Team& team, const AnyRow& row) const {
    logarithm ? evaluate<true>(team, row) : evaluate<false>(team, row);
  }

  template <class S, class Source>
  TORCHOPS_INLINE auto weights_of(const Source& x, PartOf<S> largest) const {
    return derive([this, largest](const S& value) { return exp(logit(value, largest)); }, x);
  }

  template <bool Logarithm, class Team, class AnyRow>
  TORCHOPS_INLINE void evaluate(const Team& team, const AnyRow& row) const {
    using S = typename AnyRow::S;
    const PartOf<S> largest = row.largest(team, row.inputs[0]);
    const auto weights = [&] {
      const auto derived = weights_of<S>(row.inputs[0], largest);
      if constexpr (AnyRow::spare_work > 0 && !kIsDual<S>) {
        team.cover(row.width, [derived, kept = row.work](int i) { kept[i] = derived[i]; });
        return row.work;
      } else {
        return derived;
      }
    }();
    const S total = row.sum(team, row.width, [](const S& weight) { return weight; }, weights);
    S pulled{};
    if constexpr (AnyRow::pass != 0 && AnyRow::spare_work > 0 && !Logarithm) {
      // A CPU overlaps this sum with the other, for which it does not wait. A mean cannot overflow.
      const PartOf<S> share = PartOf<S>{1} / row.width;
      const auto term = [share](const S& weight, const S& grad) {
        return pull<false>(weight * share, grad);
      };
      pulled = row.sum(team, row.width, term, weights, row.inputs[1]) * reciprocal(total * share);
    } else if constexpr (AnyRow::pass != 0) {
      const S inverse = reciprocal(total);
      pulled = row.sum(
          team, row.width,
          [&](const S& weight, const S& grad) { return pull<Logarithm>(weight * inverse, grad); },
          weights, row.inputs[1]);
    }
    write<Logarithm>(team, row, weights, largest, total, pulled);
  }

  // grad_x is written before y, so that on a GPU they may replace grad_y and x.
  template <bool Logarithm, class Team, class AnyRow, class Weights, class S>
  TORCHOPS_INLINE void write(const Team& team, const AnyRow& row, const Weights& weights,
                             PartOf<S> largest, const S& total, const S& pulled) const {
    const S inverse = reciprocal(total);
    if constexpr (AnyRow::pass != 0) {
      row.map(
          team, 1,
          [&](const S& weight, const S& grad) {
            return gradient<Logarithm>(weight * inverse, grad, pulled);
          },
          weights, row.inputs[1]);
    }
    if constexpr (AnyRow::pass != 1 && Logarithm) {
      const S offset = log(total);
      row.map(
          team, 0, [&](const S& value) { return logit(value, largest) - offset; }, row.inputs[0]);
    } else if constexpr (AnyRow::pass != 1) {
      row.map(team, 0, [&](const S& weight) { return weight * inverse; }, weights);
    }
  }
};

// Softmaxes along the middle of [outer, length, inner]: over each segment between two bounds, or
// else over the whole length. Dense, 16-byte aligned and not empty. The outputs may be null.
struct SegmentedSoftmax {
  Softmax formula;
  DType dtype;
  int pass;  // as for a row program
  int64_t outer, inner;
  int length, segments;
  const int32_t* bounds;  // segments + 1 of them, or null
  Input x;
  const void* grad_y;
  void* y;
  void* grad_x;

  TORCHOPS_INLINE int begin(int segment) const { return bounds == nullptr ? 0 : bounds[segment]; }
  TORCHOPS_INLINE int end(int segment) const {
    return bounds == nullptr ? length : bounds[segment + 1];
  }

  // The contiguous elements [first, first + count), as a row.
  template <int Pass, class T>
  TORCHOPS_INLINE Row<Pass, T, T, 1, false> segment_at(int64_t first, int count) const {
    Row<Pass, T, T, 1, false> row{0, count};
    using Source = std::decay_t<decltype(row.inputs[0])>;
    row.inputs[0] = Source(x) + first;
    if (Pass != 0) row.inputs[1] = Source(Input{grad_y}) + first;
    row.outputs[0] = y == nullptr ? nullptr : static_cast<T*>(y) + first;
    row.outputs[1] = grad_x == nullptr ? nullptr : static_cast<T*>(grad_x) + first;
    return row;
  }

  // With the operands that stage(slot, data) copies elsewhere, where the results replace them.
  template <int Pass, class Stage>
  TORCHOPS_INLINE SegmentedSoftmax staged(const Stage& stage) const {
    SegmentedSoftmax copy = *this;
    copy.x.value = copy.y = stage(0, x.value);
    if constexpr (Pass != 0) copy.grad_y = copy.grad_x = stage(1, grad_y);
    if constexpr (Pass == 2) copy.x.tangent = stage(2, x.tangent);
    return copy;
  }

  // Without bounds, and with an `inner` of one.
  template <int Pass>
  RowProgram<Softmax, Pass> as_rows() const {
    return {formula, {dtype, dtype, outer, length, {x, {grad_y}}, {y, grad_x}}};
  }

  // If every segment is valid, they cover the length exactly once.
  TORCHOPS_INLINE bool is_valid(int segment) const {
    const int first = begin(segment);
    const int last = end(segment);
    return first >= 0 && first < last && last <= length && (segment > 0 || first == 0) &&
           (segment + 1 < segments || last == length);
  }
};

void run(Cpu, const SegmentedSoftmax& args);
void run(const Gpu& gpu, const SegmentedSoftmax& args);

// The part of that for bounds and an `inner` of one.
void run_tree_rows(const Gpu& gpu, const SegmentedSoftmax& args);

// The part for short softmaxes. Returns false, having done nothing, for any others.
bool try_held_softmax(const Gpu& gpu, const SegmentedSoftmax& args);

}  // namespace torchops
