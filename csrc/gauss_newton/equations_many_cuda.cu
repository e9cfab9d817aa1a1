// equation_construction for any number of parameters, for float64, and for dual numbers.
//
// A tile's rows of J lie in shared memory as reals. The forward is the symmetric rank update
// Jᵀ[MJ | m], and the backward the product J[S | r]; both are tiled in registers. A dual row is two
// real rows, so the products never see dual numbers.
#include "core/span.cuh"
#include "gauss_newton/equations_cuda.cuh"

namespace torchops {
namespace {

constexpr int kForwardThreads = 320;  // two per tile of the triangle for BA-Net's 134 parameters
constexpr int kBackwardThreads = 256;
constexpr int kRowsPerFlush = 512;  // bounds the rounding error of a running sum
constexpr int kQuad = 4;

struct Tiling {
  int lanes;  // threads per point, for its channels
  int lane_bits;
  int points;
  int width;   // P + 1, rounded up to whole register tiles
  int stride;  // between rows in shared memory
  Divisor by_width, by_parameters;
};

template <class S, int K>
struct SharedPoint {
  PointSystem<S, K> system;
  int rows_with_weight;
};

template <class S, int K>
size_t shared_bytes(const Tiling& tiling) {
  return (2 * sizeof(S) * K * tiling.stride + sizeof(SharedPoint<S, K>)) * tiling.points;
}

// As many points as fit, with lanes enough to give every thread some channels.
template <class S, int K>
Tiling tiling_for(const Equations& args, int edge, int stride_bits, int threads, int most_points,
                  size_t budget) {
  Tiling tiling{};
  tiling.width = round_up(args.parameters + 1, edge);
  tiling.stride = tiling.width | stride_bits;
  tiling.points = 1;
  const int64_t fitting =
      std::min<int64_t>(budget / shared_bytes<S, K>(tiling), INT_MAX / K / args.channels);
  tiling.points = static_cast<int>(std::clamp<int64_t>(fitting, 1, std::min(most_points, threads)));
  tiling.lanes = power_of_two_for(std::max(threads / tiling.points / 2 + 1, args.channels / 16));
  tiling.lane_bits = __builtin_ctz(tiling.lanes);
  tiling.by_width = Divisor(tiling.width);
  tiling.by_parameters = Divisor(args.parameters);
  return tiling;
}

// Rows of scalars in shared memory. The parts of a dual row are adjacent real rows.
template <class S>
struct Rows {
  PartOf<S>* data;
  int stride;

  __device__ __forceinline__ S load(int row, int column) const {
    const PartOf<S>* at = data + row * kParts<S> * stride + column;
    return make_scalar<S>(at[0], at[(kParts<S> - 1) * stride]);
  }

  __device__ __forceinline__ void store(int row, int column, const S& x) const {
    PartOf<S>* at = data + row * kParts<S> * stride + column;
    at[0] = primal(x);
    if constexpr (kIsDual<S>) at[stride] = leading(x);
  }
};

template <class S, class T, int K>
struct Tile {
  using R = PartOf<S>;
  const Equations& args;
  const Tiling& tiling;
  int64_t first;
  int count;

  __device__ __forceinline__ int real_rows() const { return count * K * kParts<S>; }

  // Buffer 0 holds J, and buffer 1 its product.
  __device__ __forceinline__ Rows<S> rows(int buffer) const {
    return {shared_memory<R>() + buffer * tiling.points * K * kParts<S> * tiling.stride,
            tiling.stride};
  }

  __device__ __forceinline__ SharedPoint<S, K>* shared_points() const {
    return reinterpret_cast<SharedPoint<S, K>*>(rows(2).data);
  }

  __device__ __forceinline__ int64_t weight_offset() const {
    return first * args.weights_per_point() * size_of(args.weight_dtype);
  }

  __device__ __forceinline__ PointRun<S, T, K> run() const {
    const auto shifted = [&](const void* data) {
      return data == nullptr ? nullptr : static_cast<const char*>(data) + weight_offset();
    };
    return {args,
            Reader<S, T>(args.gradient) + first * args.channels * K,
            Reader<S, T>(args.difference) + first * args.channels,
            {shifted(args.weight.value), shifted(args.weight.tangent)}};
  }

  __device__ __forceinline__ Reader<S, T> jacobian() const {
    return Reader<S, T>(args.jacobian) + first * K * args.parameters;
  }

  __device__ __forceinline__ void prefetch() const {
    const auto fetch = [&](const Input& input, int64_t elements) {
      const int64_t bytes = elements * sizeof(T);
      prefetch_span(input.value, first * bytes, count * bytes);
      if (kIsDual<S>) prefetch_span(input.tangent, first * bytes, count * bytes);
    };
    fetch(args.jacobian, K * args.parameters);
    fetch(args.gradient, K * args.channels);
    fetch(args.difference, args.channels);
  }

  // Calls visit(point, active, walk) with whole warps, a group of lanes to each point.
  template <class Visit>
  __device__ __forceinline__ void for_each_point(const Visit& visit) const {
    const ChannelWalk by{tiling.lanes, static_cast<int>(threadIdx.x) & (tiling.lanes - 1), 0};
    const int warp_start = threadIdx.x / kWarp * kWarp >> tiling.lane_bits;
    for (int base = 0; base + warp_start < count; base += blockDim.x >> tiling.lane_bits) {
      const int point = base + (threadIdx.x >> tiling.lane_bits);
      visit(point, point < count, by);
    }
  }

  // Calls visit(point, p, column p of its J as it is read) over the padded width.
  template <class Visit>
  __device__ __forceinline__ void for_each_column(const Visit& visit) const {
    constexpr int kAhead = sizeof(S) * K <= 8 ? 4 : 2;
    const Reader<S, T> source = jacobian();
    for (int base = threadIdx.x; base < count * tiling.width; base += kAhead * blockDim.x) {
      S columns[kAhead][K];
      int point[kAhead];
      int p[kAhead];
      TORCHOPS_UNROLL
      for (int u = 0; u < kAhead; ++u) {
        point[u] = base + u * blockDim.x;
        p[u] = tiling.by_width.split(point[u]);
        const bool inside = point[u] < count && p[u] < args.parameters;
        TORCHOPS_UNROLL
        for (int k = 0; k < K; ++k) {
          columns[u][k] = inside ? source[(point[u] * K + k) * args.parameters + p[u]] : S{};
        }
      }
      TORCHOPS_UNROLL
      for (int u = 0; u < kAhead; ++u) {
        if (point[u] >= count) break;
        const int rows = args.weight.value ? shared_points()[point[u]].rows_with_weight : -1;
        TORCHOPS_UNROLL
        for (int k = 0; k < K; ++k) {
          columns[u][k] = zero_unless(is_read(columns[u][k], rows >> k & 1), columns[u][k]);
        }
        visit(point[u], p[u], columns[u]);
      }
    }
  }
};

// One thread's Edge×Edge tile of the triangle, over its share of the rows.
template <class R, int Edge>
struct RankUpdate {
  R sums[Edge][Edge] = {};
  int tiles_here;
  int sharers;  // threads with the same tile
  int tile;
  int share;

  __device__ __forceinline__ explicit RankUpdate(const PartialLayout& layout)
      : tiles_here(min(layout.tiles, kForwardThreads)),
        sharers(kForwardThreads / tiles_here),
        tile(blockIdx.y * kForwardThreads + threadIdx.x % tiles_here),
        share(tile < layout.tiles ? threadIdx.x / tiles_here : sharers) {}

  // Each quad of a tile's columns lies in its own part of the row, so that lanes read adjacent
  // quads.
  static __device__ __forceinline__ int position(int p, int width) {
    if (Edge == kQuad) return p;
    return p / kQuad % 2 * (width / 2) + p / Edge * kQuad + p % kQuad;
  }

  __device__ __forceinline__ void add(const R* left, const R* right, int rows, int width) {
    if (share >= sharers) return;
    const int2 corner = PartialLayout::row_and_column(tile);
    left += corner.x * kQuad + share * width;
    right += corner.y * kQuad + share * width;
#pragma unroll 2
    for (int row = share; row < rows; row += sharers) {
      Pack<R, kQuad> x[Edge / kQuad];
      Pack<R, kQuad> y[Edge / kQuad];
      TORCHOPS_UNROLL
      for (int part = 0; part < Edge / kQuad; ++part) {
        x[part] = load_pack<kQuad>(left + part * (width / 2));
        y[part] = load_pack<kQuad>(right + part * (width / 2));
      }
      TORCHOPS_UNROLL
      for (int i = 0; i < Edge; ++i) {
        TORCHOPS_UNROLL
        for (int j = 0; j < Edge; ++j) {
          sums[i][j] += x[i / kQuad].at[i % kQuad] * y[j / kQuad].at[j % kQuad];
        }
      }
      left += sharers * width;
      right += sharers * width;
    }
  }

  static constexpr int kFlushRows = Edge == kQuad ? kQuad : 2;
  static constexpr size_t kFlushBytes = sizeof(R) * kFlushRows * Edge * kForwardThreads;

  // Moves the sums into this block's partial sums, through shared memory.
  __device__ __forceinline__ void flush(const PartialLayout& layout, R* partial, bool first) {
    R* exchange = shared_memory<R>();
    TORCHOPS_UNROLL
    for (int top = 0; top < Edge; top += kFlushRows) {
      TORCHOPS_UNROLL
      for (int i = 0; i < kFlushRows * Edge; ++i) {
        R& sum = sums[top + i / Edge][i % Edge];
        exchange[i * kForwardThreads + threadIdx.x] = sum;
        sum = 0;
      }
      __syncthreads();
#pragma unroll 1
      for (int i = share; share < sharers && i < kFlushRows * Edge; i += sharers) {
        const R* parts = exchange + i * kForwardThreads + tile % kForwardThreads;
        R total = 0;
        for (int other = 0; other < sharers; ++other) total += parts[other * tiles_here];
        R& slot = partial[layout.slot(tile, top, i)];
        slot = first ? total : slot + total;
      }
      __syncthreads();
    }
  }
};

template <class S, class T, int K, int Edge>
__global__ void __launch_bounds__(kForwardThreads, sizeof(S) == 4 && Edge == kQuad ? 3 : 2)
    many_forward_kernel(const __grid_constant__ Equations args,
                        const __grid_constant__ Tiling tiling, PartialLayout layout,
                        PartOf<S>* partials) {
  using Update = RankUpdate<PartOf<S>, Edge>;
  Update update(layout);
  const PointRange range(args, layout.splits);
  const auto tile_at = [&](int64_t first) {
    const int64_t count = max(min(range.end - first, int64_t{tiling.points}), int64_t{0});
    return Tile<S, T, K>{args, tiling, first, static_cast<int>(count)};
  };
  partials += int64_t{blockIdx.x} * layout.slots();
  bool first_flush = true;
  int unflushed = 0;
  int64_t first = range.begin;
  tile_at(first).prefetch();
  do {  // once at least, since a block without points must still write its zeros
    const Tile<S, T, K> tile = tile_at(first);
    first += tiling.points;
    tile.for_each_point([&](int point, bool active, const ChannelWalk& by) {
      const PointRun<S, T, K> run = tile.run();
      const int rows = run.rows_with_weight(point, active, by);
      const PointSystem<S, K> system = run.template reduce<4>(point, active, by);
      if (active && by.lane == 0) tile.shared_points()[point] = {system, rows};
    });
    tile_at(first).prefetch();
    __syncthreads();
    tile.for_each_column([&](int point, int p, const S(&column)[K]) {
      const PointSystem<S, K> system = tile.shared_points()[point].system;
      const int position = Update::position(p, tiling.width);
      TORCHOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        const S weighted = p == args.parameters ? system.vector(k) : system.times(k, column);
        tile.rows(0).store(point * K + k, position, column[k]);
        // Swapped parts pair each value with a tangent, which is the product rule.
        tile.rows(1).store(point * K + k, position,
                           make_scalar<S>(leading(weighted), primal(weighted)));
      }
    });
    __syncthreads();
    update.add(tile.rows(0).data, tile.rows(1).data, tile.real_rows(), tiling.width);
    unflushed += tile.real_rows();
    if (unflushed >= kRowsPerFlush * update.sharers || first >= range.end) {
      __syncthreads();
      update.flush(layout, partials, first_flush);
      first_flush = false;
      unflushed = 0;
    }
  } while (first < range.end);
}

template <class R>
constexpr int kRowsPerThread = sizeof(R) == 4 ? 8 : 4;

// products = rows · factors. A thread takes a quad of columns of a few interleaved rows.
template <class R>
__device__ __forceinline__ void multiply_rows(const R* rows, int row_count,
                                              const R* __restrict__ factors, int depth,
                                              const Tiling& tiling, R* products) {
  constexpr int kRows = kRowsPerThread<R>;
  const int quads = tiling.width / kQuad;
  const int groups = ceil_div(row_count, kRows);
  for (int item = threadIdx.x; item < groups * quads; item += kBackwardThreads) {
    const int group = item / quads;
    const int column = item % quads * kQuad;
    int starts[kRows];
    TORCHOPS_UNROLL
    for (int i = 0; i < kRows; ++i)
      starts[i] = min(group + i * groups, row_count - 1) * tiling.stride;
    Pack<R, kQuad> sums[kRows] = {};
    const R* factor = factors + column;
#pragma unroll 1
    for (int p = 0; p < depth; p += kQuad, factor += kQuad * tiling.width) {
      Pack<R, kQuad> f[kQuad];
      TORCHOPS_UNROLL
      for (int u = 0; u < kQuad; ++u) f[u] = load_pack<kQuad>(factor + u * tiling.width);
      TORCHOPS_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Pack<R, kQuad> x = load_pack<kQuad>(rows + starts[i] + p);
        TORCHOPS_UNROLL
        for (int u = 0; u < kQuad * kQuad; ++u) {
          sums[i].at[u % kQuad] += x.at[u / kQuad] * f[u / kQuad].at[u % kQuad];
        }
      }
    }
    TORCHOPS_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (group + i * groups < row_count) store_pack(products + starts[i] + column, sums[i]);
    }
  }
}

template <class R>
struct WriteFactors {
  EquationsBackward args;
  int depth, width;
  R* factors;

  __device__ void operator()(int64_t i) const {
    factors[i] = backward_factor<R>(args, i / width / depth, i / width % depth, i % width);
  }
};

template <class S, class T, int K>
__global__ void __launch_bounds__(kBackwardThreads, sizeof(S) == 4 ? 3 : 2)
    many_backward_kernel(const __grid_constant__ EquationsBackward args,
                         const __grid_constant__ Tiling tiling, int tiles_per_problem,
                         const PartOf<S>* __restrict__ factors) {
  const int problem = blockIdx.x / tiles_per_problem;
  const int64_t offset = int64_t{blockIdx.x % tiles_per_problem} * tiling.points;
  const int count = static_cast<int>(min(args.points - offset, int64_t{tiling.points}));
  const Tile<S, T, K> tile{args, tiling, problem * args.points + offset, count};
  const int parameters = args.parameters;
  const int depth = round_up(parameters, kQuad);
  factors += int64_t{problem} * depth * tiling.width;
  const Rows<S> jacobian = tile.rows(0);
  const Rows<S> pulled = tile.rows(1);

  tile.prefetch();
  if (args.weight.value != nullptr) {
    tile.for_each_point([&](int point, bool active, const ChannelWalk& by) {
      const int rows = tile.run().rows_with_weight(point, active, by);
      if (active && by.lane == 0) tile.shared_points()[point].rows_with_weight = rows;
    });
    __syncthreads();
  }
  tile.for_each_column([&](int point, int p, const S(&column)[K]) {
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) jacobian.store(point * K + k, p, column[k]);
  });
  __syncthreads();
  multiply_rows(jacobian.data, tile.real_rows(), factors, depth, tiling, pulled.data);
  __syncthreads();

  tile.for_each_point([&](int point, bool active, const ChannelWalk& by) {
    PointSystem<S, K> adjoint{};
    for (int p = by.lane; active && p < parameters; p += by.lanes) {
      TORCHOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        TORCHOPS_UNROLL
        for (int l = 0; l <= k; ++l) {
          adjoint.matrix(k, l) += pulled.load(point * K + k, p) * jacobian.load(point * K + l, p);
        }
      }
    }
    sum_over_lanes(adjoint.values, by.lanes);
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      if (active) adjoint.vector(k) = pulled.load(point * K + k, parameters);
    }
    const auto shifted = [&](void* data, int64_t elements) {
      return data == nullptr ? nullptr : static_cast<T*>(data) + tile.first * elements;
    };
    const PointSystem<S, K> system =
        tile.run().template backward < sizeof(S) == 4
            ? 4
            : 1 > (point, active, by, adjoint, shifted(args.grad_gradient, args.channels * K),
                   shifted(args.grad_difference, args.channels),
                   args.grad_weight ? static_cast<char*>(args.grad_weight) + tile.weight_offset()
                                    : nullptr);
    if (active && by.lane == 0) tile.shared_points()[point].system = system;
  });
  if (args.grad_jacobian == nullptr) return;
  // J is spent, so r takes its place.
  __syncthreads();
  for (int p = threadIdx.x; p < parameters; p += kBackwardThreads) {
    jacobian.data[p] = factors[p * tiling.width + parameters];
  }
  __syncthreads();

  T* grad_jacobian = static_cast<T*>(args.grad_jacobian) + tile.first * K * parameters;
#pragma unroll 2
  for (int i = threadIdx.x; i < count * parameters; i += kBackwardThreads) {
    int point = i;
    const int p = tiling.by_parameters.split(point);
    const SharedPoint<S, K>& shared = tile.shared_points()[point];
    S column[K];
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) column[k] = pulled.load(point * K + k, p);
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      const int at = (point * K + k) * parameters + p;
      S grad = shared.system.times(k, column) + shared.system.vector(k) * jacobian.data[p];
      if (kIsDual<S> && args.weight.value != nullptr && (shared.rows_with_weight >> k & 1) == 0) {
        grad = zero_unless(is_finite(tile.jacobian()[at]), grad);
      }
      grad_jacobian[at] = narrow<T>(leading(grad));
    }
  }
}

template <class Body>
void with_instance(const Equations& args, const Body& body) {
  with_types(args.dtype, args.dual, [&](auto scalar, auto type) {
    with_bound<1, 2, 3, kMostCoordinates>(
        args.coordinates, [&](auto coordinates) { body(scalar, type, coordinates); });
  });
}

template <class S, class T, int K, int Edge>
void launch_forward(const Gpu& gpu, const EquationsForward& args) {
  using R = PartOf<S>;
  const size_t budget = (Edge == kQuad ? 56 : 80) * 1024;
  const Tiling tiling = tiling_for<S, K>(args, Edge, 0, kForwardThreads, kForwardThreads, budget);
  const size_t shared = std::max(shared_bytes<S, K>(tiling), RankUpdate<R, Edge>::kFlushBytes);
  const auto kernel = many_forward_kernel<S, T, K, Edge>;
  const int side = tiling.width / Edge;
  const int tiles = side * (side + 1) / 2;
  const int blocks_y = ceil_div(tiles, kForwardThreads);
  const int resident = resident_blocks(gpu, kernel, kForwardThreads, shared) / blocks_y;
  const PartialLayout layout{Edge, tiles, splits_for(args, resident, tiling.points)};
  const int64_t blocks = args.batch * layout.splits;
  const auto partials = allocate_scratch(gpu, blocks * layout.slots() * sizeof(R));
  launch(gpu, kernel, {blocks, kForwardThreads, shared, blocks_y}, Equations(args), tiling, layout,
         static_cast<R*>(partials.get()));
  add_partials(gpu, args, layout, partials.get());
}

}  // namespace

void run_many(const Gpu& gpu, const EquationsForward& args) {
  constexpr int kMostForSmallTiles = 47;
  with_instance(args, [&](auto scalar, auto type, auto coordinates) {
    using S = decltype(scalar);
    using T = decltype(type);
    if constexpr (std::is_same_v<S, float>) {
      if (args.parameters > kMostForSmallTiles)
        return launch_forward<S, T, coordinates, 8>(gpu, args);
    }
    launch_forward<S, T, coordinates, kQuad>(gpu, args);
  });
}

void run_many(const Gpu& gpu, const EquationsBackward& args) {
  with_instance(args, [&](auto scalar, auto type, auto coordinates) {
    using S = decltype(scalar);
    using R = PartOf<S>;
    constexpr int K = coordinates;
    // One round of the product should occupy the whole block.
    const int groups = kBackwardThreads / ceil_div(args.parameters + 1, kQuad);
    const int most_points = std::max(groups * kRowsPerThread<R> / (K * kParts<S>), 1);
    const Tiling tiling =
        tiling_for<S, K>(args, kQuad, kQuad, kBackwardThreads, most_points, 70 * 1024);
    const int depth = round_up(args.parameters, kQuad);
    const int64_t entries = args.batch * depth * tiling.width;
    const auto scratch = allocate_scratch(gpu, entries * sizeof(R));
    R* factors = static_cast<R*>(scratch.get());
    for_each(gpu, entries, WriteFactors<R>{args, depth, tiling.width, factors});
    const int64_t tiles = ceil_div(args.points, tiling.points);
    launch(gpu, many_backward_kernel<S, decltype(type), K>,
           {args.batch * tiles, kBackwardThreads, shared_bytes<S, K>(tiling)}, args, tiling,
           static_cast<int>(tiles), factors);
  });
}

}  // namespace torchops
