// Bilinear samples of an image and of its central differences, and their derivatives.
#pragma once

#include "core/math.h"
#include "gauss_newton/sample.h"

namespace torchops {

// Where a coordinate falls on one axis: between cells[1] and cells[2].
template <class S>
struct Axis {
  using R = PartOf<S>;
  int cells[4];
  R scales[2];  // of the differences at those two cells, which are one-sided at the border
  S weights[2];
  bool inside;

  TORCHOPS_INLINE Axis(const S& coordinate, int size) {
    inside = primal(coordinate) >= 0 && primal(coordinate) <= static_cast<R>(size - 1);
    const S position = zero_unless(inside, coordinate);
    const int low = greater(lesser(static_cast<int>(primal(position)), size - 2), 0);
    TORCHOPS_UNROLL
    for (int i = 0; i < 4; ++i) cells[i] = greater(lesser(low + i - 1, size - 1), 0);
    TORCHOPS_UNROLL
    for (int i = 0; i < 2; ++i) scales[i] = cells[i + 2] - cells[i] == 2 ? R{0.5} : R{1};
    weights[1] = position - static_cast<R>(low);
    weights[0] = R{1} - weights[1];
  }
};

// A value, and its differences along x and y.
template <class S>
struct Jet {
  S value, x, y;
};

template <class S>
struct Stencil {
  using R = PartOf<S>;
  Axis<S> x, y;

  TORCHOPS_INLINE Stencil(const S& at_x, const S& at_y, int width, int height)
      : x(at_x, width), y(at_y, height) {}

  TORCHOPS_INLINE bool valid() const { return x.inside && y.inside; }

  // Taps count along the rows of the patch.
  static TORCHOPS_INLINE constexpr int tap(int row, int column) {
    return 4 * row + column - (row == 0 ? 1 : row == 3 ? 3 : 2);
  }
  static TORCHOPS_INLINE constexpr int row_of(int tap) { return (tap + 2) / 4; }
  static TORCHOPS_INLINE constexpr int column_of(int t) { return t - tap(row_of(t), 0); }

  TORCHOPS_INLINE int pixel(int tap, int width) const {
    return y.cells[row_of(tap)] * width + x.cells[column_of(tap)];
  }

  // At the corner (i, j) of the point's cell.
  TORCHOPS_INLINE Jet<S> corner(const S (&taps)[kSampleTaps], int i, int j) const {
    return {taps[tap(i + 1, j + 1)], (taps[tap(i + 1, j + 2)] - taps[tap(i + 1, j)]) * x.scales[j],
            (taps[tap(i + 2, j + 1)] - taps[tap(i, j + 1)]) * y.scales[i]};
  }

  TORCHOPS_INLINE Jet<S> sample(const S (&taps)[kSampleTaps]) const {
    Jet<S> sum{};
    TORCHOPS_UNROLL
    for (int c = 0; c < 4; ++c) {
      const Jet<S> at = corner(taps, c / 2, c % 2);
      const S weight = y.weights[c / 2] * x.weights[c % 2];
      sum.value += weight * at.value;
      sum.x += weight * at.x;
      sum.y += weight * at.y;
    }
    return sum;
  }

  TORCHOPS_INLINE void point_backward(const S (&taps)[kSampleTaps], const Jet<R>& grad,
                                      R (&result)[2]) const {
    S pulls[4];
    TORCHOPS_UNROLL
    for (int c = 0; c < 4; ++c) {
      const Jet<S> at = corner(taps, c / 2, c % 2);
      pulls[c] = at.value * grad.value + at.x * grad.x + at.y * grad.y;
    }
    result[0] =
        leading(y.weights[0] * (pulls[1] - pulls[0]) + y.weights[1] * (pulls[3] - pulls[2]));
    result[1] =
        leading(x.weights[0] * (pulls[2] - pulls[0]) + x.weights[1] * (pulls[3] - pulls[1]));
  }

  TORCHOPS_INLINE void taps_backward(const Jet<R>& grad, R (&result)[kSampleTaps]) const {
    TORCHOPS_UNROLL
    for (int t = 0; t < kSampleTaps; ++t) result[t] = 0;
    TORCHOPS_UNROLL
    for (int c = 0; c < 4; ++c) {
      const int i = c / 2;
      const int j = c % 2;
      const R weight = leading(y.weights[i] * x.weights[j]);
      const R along_x = weight * x.scales[j] * grad.x;
      const R along_y = weight * y.scales[i] * grad.y;
      result[tap(i + 1, j + 1)] += weight * grad.value;
      result[tap(i + 1, j + 2)] += along_x;
      result[tap(i + 1, j)] -= along_x;
      result[tap(i + 2, j + 1)] += along_y;
      result[tap(i, j + 1)] -= along_y;
    }
  }
};

template <class S>
TORCHOPS_INLINE Stencil<S> stencil_at(const Sample& args, int64_t point) {
  S at[2];
  Reader<S, PartOf<S>>(args.coordinates).load(2 * point, at);
  return {at[0], at[1], args.width, args.height};
}

}  // namespace torchops
