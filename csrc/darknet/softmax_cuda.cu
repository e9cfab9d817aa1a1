// Softmaxes that read their elements from memory in each pass over them.
#include "core/rows_cuda.cuh"
#include "darknet/column_team.cuh"
#include "darknet/softmax.h"

namespace torchops {

TORCHOPS_ROW_PROGRAM(const Gpu&, Softmax);

namespace {

constexpr int kThreads = 256;

// For columns that no cache holds: one pass finds the maximum and both sums, which it scales down
// whenever the maximum rises.
template <class AnyRow>
__device__ __forceinline__ void evaluate_in_two_passes(const Softmax& formula,
                                                       const ColumnTeam& team, const AnyRow& row) {
  using S = typename AnyRow::S;
  using R = PartOf<S>;
  constexpr int kAhead = sizeof(S) <= 4 ? 8 : 4;
  constexpr R kLowest = std::numeric_limits<R>::lowest();
  R largest = kLowest;
  S total[1] = {}, pulled[1] = {};
  const auto raise_to = [&](R higher) {
    const R scale = exp(formula.logit(fmax(largest - higher, kLowest), R{0}));
    total[0] = total[0] * scale;
    pulled[0] = pulled[0] * scale;
    largest = higher;
  };
  const int sharers = blockDim.y;
  for (int first = threadIdx.y; first < row.width; first += kAhead * sharers) {
    S x[kAhead], grad[kAhead] = {};
    R higher = largest;
    TORCHOPS_UNROLL
    for (int u = 0; u < kAhead; ++u) {
      const int64_t at = int64_t{min(first + u * sharers, row.width - 1)} * team.stride;
      x[u] = row.inputs[0][at];
      if (AnyRow::pass != 0) grad[u] = row.inputs[1][at];
      higher = fmax(higher, primal(x[u]));
    }
    raise_to(higher);
    TORCHOPS_UNROLL
    for (int u = 0; u < kAhead; ++u) {
      if (first + u * sharers >= row.width) break;
      const S weight = exp(formula.logit(x[u], largest));
      total[0] += weight;
      pulled[0] += Softmax::pull<false>(weight, grad[u]);
    }
  }
  R overall[1] = {largest};
  team.combine(overall, [](R a, R b) { return fmax(a, b); });
  raise_to(overall[0]);
  const auto add = [](const S& a, const S& b) { return a + b; };
  team.combine(total, add);
  if (AnyRow::pass != 0) team.combine(pulled, add);
  formula.write<false>(team, row, formula.weights_of<S>(row.inputs[0], largest), largest, total[0],
                       pulled[0] * reciprocal(total[0]));
}

template <int Pass, class T, class Index, bool Long>
__global__ void __launch_bounds__(Long ? 4 * kThreads : 2 * kThreads)
    softmax_columns_kernel(const __grid_constant__ SegmentedSoftmax args, DivisorOf<Index> by_inner,
                           DivisorOf<Index> by_segments) {
  const int64_t count = args.outer * args.segments * args.inner;
  Index outer = static_cast<Index>(min(global_thread(), count - 1));
  const Index column = by_inner.split(outer);
  const int segment = static_cast<int>(by_segments.split(outer));
  TORCHOPS_DEVICE_CHECK(args.is_valid(segment),
                        "tree_softmax: bounds must rise from 0 to the length of x along dim");
  const int begin = args.begin(segment);
  auto row = args.segment_at<Pass, T>((int64_t{outer} * args.length + begin) * args.inner + column,
                                      args.end(segment) - begin);
  if (global_thread() >= count) row.outputs[0] = row.outputs[1] = nullptr;
  const ColumnTeam team{static_cast<int>(args.inner)};
  if constexpr (Long) {
    evaluate_in_two_passes(args.formula, team, row);
  } else {
    args.formula(team, row);
  }
}

template <int Pass, class T>
void launch_columns(const Gpu& gpu, const SegmentedSoftmax& args) {
  constexpr int kMostSharers = 16, kShare = 12, kLongShare = 32;
  const int64_t count = args.outer * args.segments * args.inner;
  const auto go = [&](auto index, auto is_long, int across, int sharers) {
    using By = DivisorOf<decltype(index)>;
    launch(gpu, softmax_columns_kernel<Pass, T, decltype(index), is_long>,
           column_grid<T>(count, across, sharers), args, By(args.inner), By(args.segments));
  };
  if (args.bounds == nullptr && !args.formula.logarithm && count <= INT_MAX &&
      args.length >= kMostSharers * kLongShare) {
    // A few long columns fill the GPU only with narrower blocks.
    constexpr int kNarrowest = 4;
    const int across =
        std::max(power_of_two_for(count / (2 * gpu.multiprocessors) + 1), kNarrowest);
    const int sharers = power_of_two_for(args.length / (2 * kLongShare), 4 * kThreads / across);
    return go(int{}, std::true_type{}, across, sharers);
  }
  // Few elements to a thread keep what it reads again in the first-level cache.
  const int sharers =
      args.bounds != nullptr ? 1 : std::min(ceil_div(args.length, kShare), kMostSharers);
  const int across = round_up(kThreads / sharers, kWarp);
  count <= INT_MAX ? go(int{}, std::false_type{}, across, sharers)
                   : go(int64_t{}, std::false_type{}, across, sharers);
}

template <int Pass, class T>
void run_pass(const Gpu& gpu, const SegmentedSoftmax& args) {
  if (args.inner > 1) return launch_columns<Pass, T>(gpu, args);
  args.bounds != nullptr ? run_tree_rows(gpu, args) : run(gpu, args.as_rows<Pass>());
}

}  // namespace

void run(const Gpu& gpu, const SegmentedSoftmax& args) {
  if (try_held_softmax(gpu, args)) return;
  with_storage(args.dtype, [&](auto type) {
    with_bound<0, 1, 2>(args.pass, [&](auto pass) { run_pass<pass, decltype(type)>(gpu, args); });
  });
}

}  // namespace torchops
