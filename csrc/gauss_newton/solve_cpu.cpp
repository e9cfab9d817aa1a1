#include "core/cpu.h"
#include "gauss_newton/solve_math.h"

namespace torchops {
namespace {

struct OneThread {
  template <class Body>
  TORCHOPS_INLINE void each_in_row(int begin, int end, const Body& body) const {
    for (int i = begin; i < end; ++i) body(i);
  }
  template <class Body>
  TORCHOPS_INLINE void each_independent(int begin, int end, const Body& body) const {
    TORCHOPS_SIMD
    for (int i = begin; i < end; ++i) body(i);
  }
  template <class Body>
  TORCHOPS_INLINE void each_row(int begin, int end, const Body& body) const {
    each_in_row(begin, end, body);
  }
  template <class Body>
  TORCHOPS_INLINE void each(int count, const Body& body) const {
    each_in_row(0, count, body);
  }
  static void sync() {}
  static bool all(bool condition) { return condition; }
};

}  // namespace

void run(Cpu /*device*/, const Solve& args) {
  with_scalar<double>(args.dual, [&](auto scalar) {
    using S = decltype(scalar);
    vectorized_ranges(
        args.batch, int64_t{args.workspace()} * (4 + args.parameters / 8),
        [&](int64_t begin, int64_t end) {
          std::vector<S> workspace(args.workspace());
          for (int64_t problem = begin; problem < end; ++problem) {
            DampedSolver<S, OneThread>(args, problem, workspace.data(), OneThread{}).run();
          }
        });
  });
}

}  // namespace torchops
