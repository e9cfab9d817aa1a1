#include "core/rows_cuda.cuh"
#include "darknet/softmax.h"

namespace torchops {

TORCHOPS_ROW_PROGRAM(const Gpu&, Softmax);

namespace {

constexpr int kThreads = 256;
constexpr int kTreeThreads = 640;

// Threads along y share a softmax whose elements lie `stride` apart; those along x take its
// neighbours. Its indices are thus multiples of the stride.
struct ColumnTeam {
  int stride;

  template <class Body>
  __device__ __forceinline__ void each(int count, const Body& body) const {
#pragma unroll 4
    for (int i = threadIdx.y; i < count; i += blockDim.y) body(int64_t{i} * stride);
  }

  template <class S, class Body>
  __device__ __forceinline__ void sum(int count, S (&sums)[1], const Body& body) const {
    each(count, [&](int64_t i) {
      S terms[1];
      body(i, terms);
      sums[0] += terms[0];
    });
    sums[0] = combine(sums[0], [](const S& a, const S& b) { return a + b; });
  }

  template <class R, class Body>
  __device__ __forceinline__ R largest(int count, const Body& body) const {
    R best = -infinity<R>();
    each(count, [&](int64_t i) { best = fmax(best, body(i)); });
    return combine(best, [](R a, R b) { return fmax(a, b); });
  }

  template <class S, class Operation>
  static __device__ __forceinline__ S combine(S value, const Operation& operation) {
    if (blockDim.y == 1) return value;
    S* parts = shared_memory<S>() + threadIdx.x;
    parts[threadIdx.y * blockDim.x] = value;
    __syncthreads();
    value = parts[0];
    for (int y = 1; y < blockDim.y; ++y) value = operation(value, parts[y * blockDim.x]);
    __syncthreads();
    return value;
  }
};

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

// A block stages one contiguous row of a tree, and replaces it by its results. A thread takes a
// small segment alone, and its warp takes a large one together.
template <int Pass, class T>
__global__ void __launch_bounds__(kTreeThreads, Pass == 2 || sizeof(T) == 8 ? 1 : 3)
    softmax_tree_kernel(const __grid_constant__ SegmentedSoftmax args, int span, Lookahead x_ahead,
                        Lookahead grad_ahead) {
  constexpr int kLargestAlone = 16;
  const int bytes = args.length * sizeof(T);
  const int64_t first = int64_t{blockIdx.x} * bytes;
  const auto stage = [&](int slot, const void* data) {
    return fetch_span<kTreeThreads>(shared_memory() + slot * span, data, first, bytes);
  };
  SegmentedSoftmax staged = args;
  staged.x.value = staged.y = stage(0, args.x.value);
  if (Pass != 0) staged.grad_y = staged.grad_x = stage(1, args.grad_y);
  if (Pass == 2) staged.x.tangent = stage(2, args.x.tangent);
  x_ahead.fetch();
  grad_ahead.fetch();
  finish_fetches();
  const int lane = threadIdx.x % kWarp;
  for (int base = threadIdx.x - lane; base < args.segments; base += kTreeThreads) {
    const int segment = min(base + lane, args.segments - 1);
    TORCHOPS_DEVICE_CHECK(args.is_valid(segment),
                          "tree_softmax: bounds must rise from 0 to the length of x along dim");
    const int begin = args.bounds[segment];
    const int count = base + lane < args.segments ? args.bounds[segment + 1] - begin : 0;
    if (count <= kLargestAlone)
      args.formula(GpuTeam{1, 0}, staged.segment_at<Pass, T>(begin, count));
    for (unsigned large = __ballot_sync(kWholeWarp, count > kLargestAlone); large != 0;
         large &= large - 1) {
      const int owner = __ffs(large) - 1;
      args.formula(GpuTeam{kWarp, lane},
                   staged.segment_at<Pass, T>(__shfl_sync(kWholeWarp, begin, owner),
                                              __shfl_sync(kWholeWarp, count, owner)));
    }
  }
  __syncthreads();
  if (args.y != nullptr) store_span<kTreeThreads>(shared_memory(), args.y, first, bytes);
  if (args.grad_x != nullptr)
    store_span<kTreeThreads>(shared_memory() + span, args.grad_x, first, bytes);
}

template <int Pass, class T>
void run_pass(const Gpu& gpu, const SegmentedSoftmax& args) {
  constexpr int kShortestStaged = 512;
  const int64_t span = span_bytes(int64_t{args.length} * sizeof(T));
  const auto ahead = [&](const void* data, int64_t blocks) {
    return data == nullptr
               ? Lookahead()
               : Lookahead(gpu, data, args.outer * args.length * args.inner * sizeof(T), blocks);
  };
  if (args.bounds != nullptr && args.inner == 1 && args.length >= kShortestStaged &&
      (Pass + 1) * span <= gpu.shared_bytes) {
    return launch(gpu, softmax_tree_kernel<Pass, T>,
                  {args.outer, kTreeThreads, static_cast<size_t>((Pass + 1) * span)}, args,
                  static_cast<int>(span), ahead(args.x.value, args.outer),
                  ahead(args.grad_y, args.outer));
  }
  // Few elements to a thread keep what it reads again in the first-level cache.
  const int sharers = args.bounds != nullptr ? 1 : power_of_two_for(args.length / 12, 16);
  const dim3 threads(std::max(kThreads / sharers, kWarp), sharers);
  const int64_t count = args.outer * args.segments * args.inner;
  const Grid grid{ceil_div(count, threads.x), threads,
                  sizeof(Dual<RealOf<T>>) * threads.x * sharers};
  const auto go = [&](auto index) {
    using By = DivisorOf<decltype(index)>;
    launch(gpu, softmax_columns_kernel<Pass, T, decltype(index)>, grid, args, By(args.inner),
           By(args.segments));
  };
  count <= INT_MAX ? go(int{}) : go(int64_t{});
}

}  // namespace

void run(const Gpu& gpu, const SegmentedSoftmax& args) {
  with_storage(args.dtype, [&](auto type) {
    with_bound<0, 1, 2>(args.pass, [&](auto pass) { run_pass<pass, decltype(type)>(gpu, args); });
  });
}

}  // namespace torchops
