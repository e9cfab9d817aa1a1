// A damped symmetric solve by LDLᵀ (Cholesky without the roots), in float64, and its derivative.
//
// With x = A⁻¹right and y = A⁻¹grad_step: grad_right = y and grad_A = −yxᵀ.
#pragma once

#include "core/math.h"
#include "gauss_newton/solve.h"

namespace torchops {

// `Team` is the threads that share one problem. It shares out indices (`each`), or rows
// (`each_row`) and their entries (`each_in_row`, or `each_independent` where the loop may
// vectorise). `sync` makes writes visible, and so does `all`, which combines a condition.
template <class S, class Team>
class DampedSolver {
 public:
  TORCHOPS_INLINE DampedSolver(const Solve& args, int64_t problem, S* workspace, const Team& team)
      : args_(args),
        problem_(problem),
        size_(args.parameters),
        columns_(args.columns()),
        workspace_(workspace),
        team_(team) {}

  TORCHOPS_INLINE void run() {
    const bool ok = load() && eliminate() && substitute();
    if (args_.ok != nullptr) team_.each(1, [&](int /*i*/) { args_.ok[problem_] = ok; });
    store_sides(args_.step, size_, ok);
    if (args_.grad_step == nullptr) return;
    store_sides(args_.grad_right, size_ + args_.sides, ok);
    store_matrix_gradients(ok);
  }

 private:
  // Indexed by column, from the diagonal on.
  TORCHOPS_INLINE S* row(int i) const { return workspace_ + i * columns_ - i * (i + 1) / 2; }
  TORCHOPS_INLINE S* least_pivots() const { return workspace_ + args_.workspace() - size_; }

  TORCHOPS_INLINE S left(int i, int j) const {
    return read_as<S>(args_.left, args_.dtype, (problem_ * size_ + i) * size_ + j);
  }

  TORCHOPS_INLINE S damping(int i) const {
    if (args_.damping.value == nullptr) return make_scalar<S>(args_.constant_damping);
    return read_as<S>(args_.damping, args_.damping_dtype, problem_ * size_ + i);
  }

  static TORCHOPS_INLINE bool scales_damping(const S& diagonal) {
    return primal(diagonal) >= kLeastDiagonal;
  }

  static TORCHOPS_INLINE S damping_scale(const S& diagonal) {
    return select(scales_damping(diagonal), diagonal, make_scalar<S>(kLeastDiagonal));
  }

  TORCHOPS_INLINE bool load() {
    bool finite = true;
    team_.each_row(0, size_, [&](int i) {
      team_.each_in_row(i, columns_, [&](int j) {
        const int64_t side = (problem_ * size_ + i) * args_.sides + j - size_;
        S entry;
        if (j >= size_ + args_.sides) {
          row(i)[j] =
              make_scalar<S>(load_as<double>(args_.grad_step, args_.dtype, side - args_.sides));
          return;
        }
        if (j >= size_) {
          entry = read_as<S>(args_.right, args_.dtype, side);
        } else {
          entry = 0.5 * left(i, j) + 0.5 * left(j, i);
        }
        if (j == i) {
          entry += damping(i) * damping_scale(entry);
          least_pivots()[i] = entry * args_.tolerance;
        }
        finite &= is_finite(entry);
        row(i)[j] = entry;
      });
    });
    return team_.all(finite);
  }

  TORCHOPS_INLINE bool has_pivot(int j) const {
    const double pivot = primal(row(j)[j]);
    return pivot > 0 && pivot >= primal(least_pivots()[j]);
  }

  // Two pivots at a time, which halves the passes over the rows below them.
  TORCHOPS_INLINE bool eliminate() {
    for (int j = 0; j < size_; j += 2) {
      if (!has_pivot(j)) return false;
      // `substitute` overwrites the least pivots, which other threads may still be reading.
      if (j + 1 == size_) return team_.all(true);
      const S* first = row(j);
      S* second = row(j + 1);
      const S first_inverse = reciprocal(first[j]);
      team_.each_row(j + 1, j + 2, [&](int i) {
        const S factor = first[i] * first_inverse;
        team_.each_independent(i, columns_, [&](int k) { second[k] -= factor * first[k]; });
      });
      team_.sync();
      if (!has_pivot(j + 1)) return false;
      const S second_inverse = reciprocal(second[j + 1]);
      team_.each_row(j + 2, size_, [&](int i) {
        const S factors[] = {first[i] * first_inverse, second[i] * second_inverse};
        S* target = row(i);
        team_.each_independent(i, columns_, [&](int k) {
          target[k] = target[k] - factors[0] * first[k] - factors[1] * second[k];
        });
      });
      team_.sync();
    }
    return true;
  }

  // Leaves the solutions in the columns past the matrix.
  TORCHOPS_INLINE bool substitute() {
    const int sides = columns_ - size_;
    team_.each(size_, [&](int i) { least_pivots()[i] = reciprocal(row(i)[i]); });
    team_.sync();
    const S* inverses = least_pivots();
    for (int j = size_ - 1; j > 0; --j) {
      for (int side = size_; side < columns_; ++side) {
        const S solution = row(j)[side] * inverses[j];
        team_.each(j, [&](int i) { row(i)[side] -= row(i)[j] * solution; });
      }
      team_.sync();
    }
    bool finite = true;
    team_.each(size_, [&](int i) {
      for (int side = 0; side < sides; ++side) {
        S& solution = row(i)[size_ + side];
        solution = solution * inverses[i];
        finite &= side >= args_.sides || magnitude(primal(solution)) <= args_.largest;
      }
    });
    return team_.all(finite);
  }

  TORCHOPS_INLINE void store_sides(void* target, int first_column, bool ok) const {
    if (target == nullptr) return;
    team_.each(size_ * args_.sides, [&](int i) {
      const double value = ok ? leading(row(i / args_.sides)[first_column + i % args_.sides]) : 0;
      store_as(target, args_.dtype, problem_ * size_ * args_.sides + i, value);
    });
  }

  // Entry (i, j) of the symmetric part of grad_A.
  TORCHOPS_INLINE S damped_gradient(int i, int j) const {
    S sum{};
    for (int x = size_, y = size_ + args_.sides; y < columns_; ++x, ++y) {
      sum += row(i)[y] * row(j)[x] + row(j)[y] * row(i)[x];
    }
    return -0.5 * sum;
  }

  TORCHOPS_INLINE void store_matrix_gradients(bool ok) const {
    if (args_.grad_damping != nullptr) {
      team_.each(size_, [&](int i) {
        const double grad = ok ? leading(damped_gradient(i, i) * damping_scale(left(i, i))) : 0;
        store_as(args_.grad_damping, args_.damping_dtype, problem_ * size_ + i, grad);
      });
    }
    if (args_.grad_left == nullptr) return;
    team_.each_row(0, size_, [&](int i) {
      team_.each_in_row(0, size_, [&](int j) {
        S grad = ok ? damped_gradient(i, j) : S{};
        if (ok && i == j && scales_damping(left(i, i))) grad += grad * damping(i);
        store_as(args_.grad_left, args_.dtype, (problem_ * size_ + i) * size_ + j, leading(grad));
      });
    });
  }

  const Solve& args_;
  int64_t problem_;
  int size_, columns_;
  S* workspace_;
  const Team& team_;
};

// A team of one. A GPU unrolls its loops where their bounds are constants.
struct OneThread {
  template <class Body>
  TORCHOPS_INLINE void each_in_row(int begin, int end, const Body& body) const {
#ifdef __CUDA_ARCH__
    TORCHOPS_UNROLL
#endif
    for (int i = begin; i < end; ++i) body(i);
  }
  template <class Body>
  TORCHOPS_INLINE void each_independent(int begin, int end, const Body& body) const {
    each_in_row(begin, end, body);
  }
  template <class Body>
  TORCHOPS_INLINE void each_row(int begin, int end, const Body& body) const {
    each_in_row(begin, end, body);
  }
  template <class Body>
  TORCHOPS_INLINE void each(int count, const Body& body) const {
    each_in_row(0, count, body);
  }
  static TORCHOPS_INLINE void sync() {}
  static TORCHOPS_INLINE bool all(bool condition) { return condition; }
};

}  // namespace torchops
