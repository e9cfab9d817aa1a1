// Softmaxes that are short enough for a team to hold in its registers.
#include "core/gpu_team.cuh"
#include "core/span.cuh"
#include "darknet/column_team.cuh"
#include "darknet/softmax.h"

namespace torchops {
namespace {

constexpr int kThreads = 256;
constexpr int kUsualShare = 12, kLargestShare = 32;  // elements of one thread
constexpr int kSectorBytes = 32;

struct OwnsAll {
  __device__ __forceinline__ bool operator()(const void* /*element*/) const { return true; }
};

// Blocks overlap by a sector's columns, and each writes the sectors that begin in its first `own`.
template <class T>
struct OwnsSectors {
  int column, own;

  __device__ __forceinline__ bool operator()(const T* element) const {
    const auto within = static_cast<unsigned>(reinterpret_cast<uintptr_t>(element)) % kSectorBytes /
                        unsigned{sizeof(T)};
    return threadIdx.x - min(within, static_cast<unsigned>(column)) < own;
  }
};

// A thread's share of one softmax: every `sharers`-th element, read once into registers. A share is
// at least half full, and the rest holds −inf, which adds nothing to any sum.
template <int Pass, class T, int Held, class Owns>
struct HeldRow {
  using Whole = Row<Pass, T, T, 1, false>;
  using S = typename Whole::S;
  using R = RealOf<T>;
  static constexpr int pass = Pass, spare_work = 0;

  int width, step;
  Pack<S, Held> inputs[2];
  T* outputs[2];
  Owns owns;

  // Elements of `whole` lie `stride` apart, and every share has at least `least` of them.
  __device__ __forceinline__ HeldRow(const Whole& whole, int stride, int rank, int sharers,
                                     int least, const Owns& owns = {})
      : width(least + (least * sharers + rank < whole.width)), step(sharers * stride), owns(owns) {
    const auto x = whole.inputs[0] + rank * stride;
    const auto grad = whole.inputs[1] + rank * stride;
    TORCHOPS_UNROLL
    for (int n = 0; n < Held; ++n) {
      inputs[0].at[n] = holds(n) ? x[n * step] : make_scalar<S>(-infinity<R>());
      if (Pass != 0) inputs[1].at[n] = holds(n) ? grad[n * step] : S{};
    }
    TORCHOPS_UNROLL
    for (int n = 0; n < 2; ++n)
      outputs[n] = whole.outputs[n] == nullptr ? nullptr : whole.outputs[n] + rank * stride;
  }

  __device__ __forceinline__ bool holds(int n) const { return n < Held / 2 || n < width; }

  template <class Team, class Term, class... Sources>
  __device__ __forceinline__ S sum(const Team& team, int /*count*/, const Term& term,
                                   const Sources&... sources) const {
    S total[1] = {};
    TORCHOPS_UNROLL
    for (int n = 0; n < Held; ++n) total[0] += term(sources.at[n]...);
    team.combine(total, [](const S& a, const S& b) { return a + b; });
    return total[0];
  }

  template <class Team>
  __device__ __forceinline__ R largest(const Team& team, const Pack<S, Held>& source) const {
    R best[1] = {-infinity<R>()};
    TORCHOPS_UNROLL
    for (int n = 0; n < Held; ++n) best[0] = fmax(best[0], primal(source.at[n]));
    team.combine(best, [](R a, R b) { return fmax(a, b); });
    return best[0];
  }

  template <class Team, class Value, class... Sources>
  __device__ __forceinline__ void map(const Team& /*team*/, int output, const Value& value,
                                      const Sources&... sources) const {
    if (outputs[output] == nullptr) return;
    TORCHOPS_UNROLL
    for (int n = 0; n < Held; ++n) {
      const T result = narrow<T>(leading(value(sources.at[n]...)));
      if (holds(n) && owns(outputs[output] + n * step)) outputs[output][n * step] = result;
    }
  }
};

template <int Pass, int Held>
constexpr int kMostHolders = Pass == 0 && Held <= kUsualShare ? 4 * kThreads : 2 * kThreads;

template <int Pass, class T, int Held, bool Overlapping>
__global__ void __launch_bounds__((kMostHolders<Pass, Held>),
                                  Pass == 0 && Held > kUsualShare ? 2 : 1)
    softmax_held_columns_kernel(const __grid_constant__ SegmentedSoftmax args, Divisor by_inner,
                                int count, int least) {
  const int advance = blockDim.x - (Overlapping ? kSectorBytes / sizeof(T) : 0);
  const int own = blockIdx.x * advance + threadIdx.x;
  const int inner = by_inner.divisor;
  int outer = min(own, count - 1);
  const int column = by_inner.split(outer);
  // Threads past the end write what the last column's do.
  const auto row =
      args.segment_at<Pass, T>(int64_t{outer} * (args.length * inner) + column, args.length);
  std::conditional_t<Overlapping, OwnsSectors<T>, OwnsAll> owns;
  if constexpr (Overlapping) owns = {column, advance};
  args.formula.evaluate<false>(
      ColumnTeam{inner},
      HeldRow<Pass, T, Held, decltype(owns)>(row, inner, threadIdx.y, blockDim.y, least, owns));
}

// For short rows that are not whole packs: a block moves a run of them in and out in one piece.
template <int Pass, class T, int Held>
__global__ void __launch_bounds__(kThreads)
    softmax_short_rows_kernel(const __grid_constant__ SegmentedSoftmax args, int team_bits,
                              int block_rows, int span) {
  const int64_t first_row = int64_t{blockIdx.x} * block_rows;
  const int rows = static_cast<int>(min(args.outer - first_row, int64_t{block_rows}));
  const int64_t first = first_row * args.length * sizeof(T);
  const int bytes = rows * args.length * sizeof(T);
  const SegmentedSoftmax staged = args.staged<Pass>([&](int slot, const void* data) {
    return fetch_span<kThreads>(shared_memory() + slot * span, data, first, bytes);
  });
  finish_fetches();
  const GpuTeam team{1 << team_bits, static_cast<int>(threadIdx.x) & ((1 << team_bits) - 1)};
  // A buffer has whole rounds of rows, so those past the end of the tensor do no harm.
  for (int base = 0; base < rows; base += kThreads >> team_bits) {
    const int row = base + (threadIdx.x >> team_bits);
    const HeldRow<Pass, T, Held, OwnsAll> held(
        staged.segment_at<Pass, T>(row * args.length, args.length), 1, team.rank, team.size,
        args.length >> team_bits);
    args.formula.evaluate<false>(team, held);
  }
  __syncthreads();
  if (args.y != nullptr) store_span<kThreads>(shared_memory(), args.y, first, bytes);
  if (args.grad_x != nullptr)
    store_span<kThreads>(shared_memory() + span, args.grad_x, first, bytes);
}

template <int Pass, class T, int Held>
void launch_short_rows(const Gpu& gpu, const SegmentedSoftmax& args) {
  constexpr int kThreadBytes = 96;
  const int team = power_of_two_for(ceil_div(args.length, Held));
  const bool large = args.outer * team > int64_t{kThreads} * 16 * gpu.multiprocessors;
  const int block_rows = kThreads / team * (large ? kThreadBytes / (Held * sizeof(T)) : 1);
  const auto span = static_cast<int>(span_bytes(block_rows * args.length * sizeof(T)));
  launch(gpu, softmax_short_rows_kernel<Pass, T, Held>,
         {ceil_div(args.outer, block_rows), kThreads, static_cast<size_t>((Pass + 1) * span)}, args,
         __builtin_ctz(team), block_rows, span);
}

template <int Pass, class T, int Held>
void launch_held_columns(const Gpu& gpu, const SegmentedSoftmax& args) {
  const int sharers = ceil_div(args.length, Held);
  const auto count = static_cast<int>(args.outer * args.inner);
  // A sector that two blocks write costs a read from memory. Wider blocks share fewer, and in
  // float32's forward pass, which has instructions to spare, overlapping ones share almost none.
  constexpr bool kMayOverlap = Pass == 0 && sizeof(T) == 4;
  const bool cuts_sectors = args.inner * sizeof(T) % kSectorBytes != 0;
  const int threads = cuts_sectors && (Pass == 0 || sizeof(T) == 4) ? 2 * kThreads : kThreads;
  const int across = sharers * kWarp > kMostHolders<Pass, Held>
                         ? kWarp / 2
                         : std::max(threads / sharers / kWarp, 1) * kWarp;
  const bool overlapping = kMayOverlap && cuts_sectors && across >= kWarp;
  Grid grid = column_grid<T>(count, across, sharers);
  if (overlapping) grid.blocks = ceil_div(count, across - kSectorBytes / sizeof(T));
  launch(gpu,
         overlapping ? softmax_held_columns_kernel<Pass, T, Held, kMayOverlap>
                     : softmax_held_columns_kernel<Pass, T, Held, false>,
         grid, args, Divisor(args.inner), count, args.length / sharers);
}

// Returns false, having done nothing, if the softmaxes do not suit shares of `Held` elements.
template <int Pass, class T, int Held>
bool try_held(const Gpu& gpu, const SegmentedSoftmax& args) {
  if (args.length <= Held / 2 || args.length > (Held < kUsualShare ? Held : Held * kWarp))
    return false;
  if (args.inner == 1) {
    if (Held > kUsualShare || (sizeof(T) <= 4 && args.length % kPackSize<T> == 0)) return false;
    launch_short_rows<Pass, T, std::min(Held, kUsualShare)>(gpu, args);
    return true;
  }
  if constexpr (sizeof(T) <= 4) {
    if (std::max<int64_t>(args.outer, 2 * args.length) * args.inner > INT_MAX / 2) return false;
    launch_held_columns<Pass, T, Held>(gpu, args);
  }
  return sizeof(T) <= 4;
}

template <int Pass, class T>
bool try_any_share(const Gpu& gpu, const SegmentedSoftmax& args) {
  if (try_held<Pass, T, kUsualShare / 4>(gpu, args) ||
      try_held<Pass, T, kUsualShare / 2>(gpu, args) || try_held<Pass, T, kUsualShare>(gpu, args))
    return true;
  if constexpr (Pass < 2) return try_held<Pass, T, kLargestShare>(gpu, args);
  return false;
}

}  // namespace

bool try_held_softmax(const Gpu& gpu, const SegmentedSoftmax& args) {
  if (args.bounds != nullptr || args.formula.logarithm) return false;
  // A share's padding of −inf must not be multiplied by zero.
  if (args.formula.sharpness < std::numeric_limits<float>::min()) return false;
  bool held = false;
  with_storage(args.dtype, [&](auto type) {
    with_bound<0, 1, 2>(args.pass,
                        [&](auto pass) { held = try_any_share<pass, decltype(type)>(gpu, args); });
  });
  return held;
}

}  // namespace torchops
