// Softmaxes that read their elements from memory in each pass over them.
#include "core/rows_cuda.cuh"
#include "darknet/column_team.cuh"
#include "darknet/softmax.h"

namespace torchops {

TORCHOPS_ROW_PROGRAM(const Gpu&, Softmax);

namespace {

constexpr int kThreads = 256;

template <int Pass, class T, class Index>
__global__ void __launch_bounds__(2 * kThreads)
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
  args.formula(ColumnTeam{static_cast<int>(args.inner)}, row);
}

template <int Pass, class T>
void launch_columns(const Gpu& gpu, const SegmentedSoftmax& args) {
  constexpr int kMostSharers = 16, kShare = 12;
  const int64_t count = args.outer * args.segments * args.inner;
  // Few elements to a thread keep what it reads again in the first-level cache.
  int sharers = args.bounds != nullptr ? 1 : std::min(ceil_div(args.length, kShare), kMostSharers);
  int across = round_up(kThreads / sharers, kWarp);
  // A few long columns fill the GPU only with narrower blocks.
  constexpr int kLongShare = 64, kResidentThreads = 2048, kNarrowest = 8;
  while (sharers >= kMostSharers && args.length >= sharers * kLongShare && across > kNarrowest &&
         2 * count * sharers <= int64_t{gpu.multiprocessors} * kResidentThreads) {
    sharers *= 2;
    across /= 2;
  }
  const auto go = [&](auto index) {
    using By = DivisorOf<decltype(index)>;
    launch(gpu, softmax_columns_kernel<Pass, T, decltype(index)>,
           column_grid<T>(count, across, sharers), args, By(args.inner), By(args.segments));
  };
  count <= INT_MAX ? go(int{}) : go(int64_t{});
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
