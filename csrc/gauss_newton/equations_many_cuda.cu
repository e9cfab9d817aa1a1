// equation_construction for any number of parameters, for float64, and for dual numbers.
//
// A staged tile's J is laid out again as padded rows of reals. The forward is the symmetric rank
// update Jᵀ[MJ | m], and the backward the product J[S | r]; both are tiled in registers. A dual row
// is two real rows, so the products never see dual numbers.
#include "gauss_newton/equations_cuda.cuh"

namespace torchops {
namespace {

constexpr int kForwardThreads = 320;  // two per tile of the triangle for BA-Net's 134 parameters
constexpr int kBackwardThreads = 256;
constexpr int kRowsPerFlush = 512;  // bounds the rounding error of a running sum
constexpr int kQuad = 4;

template <class S, int K>
struct SharedPoint {
  PointSystem<S, K> system;
  int weighted_rows;
};

// Shared memory holds the matrices of rows, the SharedPoints and then the stage.
struct Tiling {
  StageLayout stage;
  int width;   // P + 1, rounded up to whole register tiles
  int stride;  // between rows
  int matrix_size, points_offset, stage_offset, bytes;
  Divisor by_width;
};

struct TileRequest {
  int edge, matrices, threads, most_points, budget;
  int reserved;  // the least room before the stage
};

template <class S, int K>
Tiling tiling_for(const Gpu& gpu, const Equations& args, const TileRequest& request) {
  const int width = round_up(args.parameters + 1, request.edge);
  // A single matrix is read down its columns, so its rows start on different banks.
  const int stride = request.matrices == 1 ? width | kQuad : width;
  const int row_bytes = request.matrices * sizeof(S) * K * stride;
  const int point_bytes =
      row_bytes + sizeof(SharedPoint<S, K>) + kParts<S> * StageLayout::bytes_per_point(args);
  const int most =
      static_cast<int>(std::min<int64_t>({request.most_points, request.threads, args.points}));
  const int budget = std::min(request.budget, gpu.shared_bytes) - 512;
  const int staged = kParts<S> * StageLayout::bytes_per_point(args);
  const int points =
      std::clamp(std::min(budget / point_bytes, (budget - request.reserved) / staged), 1, most);
  const StageLayout stage(args, points, power_of_two_for(request.threads / points / 2 + 1));
  const int stage_offset = std::max<int>(
      round_up(points * (row_bytes + sizeof(SharedPoint<S, K>)), kPackBytes), request.reserved);
  return {stage,
          width,
          stride,
          points * K * kParts<S> * stride,
          points * row_bytes,
          stage_offset,
          stage_offset + kParts<S> * stage.part_bytes,
          Divisor(width)};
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

template <class S, class T, int K, bool Plain, int Threads>
struct Tile : Stage<S, T, K, Plain> {
  const Equations& args;
  const Tiling& tiling;
  int count;

  __device__ __forceinline__ Tile(const Equations& args, const Tiling& tiling, int64_t first,
                                  int count)
      : Stage<S, T, K, Plain>(args, tiling.stage, shared_memory() + tiling.stage_offset, first,
                              count),
        args(args),
        tiling(tiling),
        count(count) {}

  __device__ __forceinline__ int real_rows() const { return count * K * kParts<S>; }

  __device__ __forceinline__ Rows<S> rows(int matrix) const {
    return {shared_memory<PartOf<S>>() + matrix * tiling.matrix_size, tiling.stride};
  }

  __device__ __forceinline__ SharedPoint<S, K>& shared(int point) const {
    return reinterpret_cast<SharedPoint<S, K>*>(shared_memory() + tiling.points_offset)[point];
  }

  // Column p of a point's J, as it is read.
  __device__ __forceinline__ void load_column(int point, int p, int weighted_rows,
                                              S (&column)[K]) const {
    const auto source = this->reader(kJacobian) + (point * K * args.parameters + p);
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) column[k] = source[k * args.parameters];
    if (weighted_rows == this->kAllRows) return;
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k)
      column[k] = zero_unless(is_read(column[k], weighted_rows >> k & 1), column[k]);
  }

  // Calls start(p) once for each of this thread's columns, and what that returns for each of its
  // points.
  template <class Start>
  __device__ __forceinline__ void for_each_column(const Start& start) const {
    int first_point = threadIdx.x;
    const int first_column = tiling.by_width.split(first_point);
    const int step = max(tiling.by_width.quotient(Threads), 1);
#pragma unroll 1
    for (int p = first_column; first_point < step && p < tiling.width; p += Threads) {
      const auto visit = start(p);
#pragma unroll 2
      for (int point = first_point; point < count; point += step) visit(point);
    }
  }

  // The columns past the last repeat it.
  __device__ __forceinline__ void load_padded(int point, int p, S (&column)[K]) const {
    load_column(point, min(p, args.parameters - 1),
                args.weight.value ? shared(point).weighted_rows : this->kAllRows, column);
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

  static constexpr int kFlushRows = 64 / (Edge * sizeof(R));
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

template <class S, class T, int K, bool Plain, int Edge>
__global__ void __launch_bounds__(kForwardThreads, sizeof(S) == 4 && Edge == kQuad ? 3 : 2)
    many_forward_kernel(const __grid_constant__ Equations args,
                        const __grid_constant__ Tiling tiling, PartialLayout layout,
                        PartOf<S>* partials) {
  using Update = RankUpdate<PartOf<S>, Edge>;
  const PointRange range(args, layout.splits, layout.share);
  const auto tile_at = [&](int64_t first) {
    return Tile<S, T, K, Plain, kForwardThreads>(args, tiling, first,
                                                 range.count_from(first, tiling.stage.points));
  };
  int64_t first = range.begin;
  tile_at(first).template start_fetch<kForwardThreads>();
  let_next_kernel_start();
  Update update(layout);
  bool first_flush = true;
  int unflushed = 0;
  do {  // once at least, since a block without points must still write its zeros
    const auto tile = tile_at(first);
    first += tiling.stage.points;
    finish_fetches();
    tile.template for_each_point<kForwardThreads>([&](const auto& point) {
      const PointSystem<S, K> system = tile.reduce(point);
      const bool counts = kIsDual<S> || point.weighted_rows != 0;
      if (point.active && tile.leads())
        tile.shared(point.index) = {counts ? system : PointSystem<S, K>{}, point.weighted_rows};
    });
    __syncthreads();
    tile.for_each_column([&](int p) {
      return [&, p, position = Update::position(p, tiling.width)](int point) {
        const PointSystem<S, K> system = tile.shared(point).system;
        S column[K];
        tile.load_padded(point, p, column);
        TORCHOPS_UNROLL
        for (int k = 0; k < K; ++k) {
          const S weighted =
              select(p == args.parameters, system.vector(k), system.times(k, column));
          tile.rows(0).store(point * K + k, position, column[k]);
          // Swapped parts pair each value with a tangent, which is the product rule.
          tile.rows(1).store(point * K + k, position,
                             make_scalar<S>(leading(weighted), primal(weighted)));
        }
      };
    });
    __syncthreads();
    tile_at(first).template start_fetch<kForwardThreads>();
    update.add(tile.rows(0).data, tile.rows(1).data, tile.real_rows(), tiling.width);
    unflushed += tile.real_rows();
    if (unflushed >= kRowsPerFlush * update.sharers || first >= range.end) {
      __syncthreads();
      update.flush(layout, partials + int64_t{blockIdx.x} * layout.slots(), first_flush);
      first_flush = false;
      unflushed = 0;
    }
  } while (first < range.end);
}

template <class R>
constexpr int kRowsPerThread = sizeof(R) == 4 ? 8 : 4;

TORCHOPS_INLINE int row_sharers(int width) { return lesser(kBackwardThreads * kQuad / width, 8); }

// rows ← rows · factors. A thread takes a quad of columns of a few interleaved rows.
template <class R>
__device__ __forceinline__ void multiply_rows(R* rows, int row_count, const R* __restrict__ factors,
                                              int depth, const Tiling& tiling) {
  constexpr int kRows = kRowsPerThread<R>;
  const int groups = ceil_div(row_count, kRows);
  // Adjacent lanes share their columns, so that a warp reads few of the factors.
  const int sharers = row_sharers(tiling.width);
  int group = threadIdx.x / sharers * kQuad;
  const int column = tiling.by_width.split(group);
  group = group * sharers + threadIdx.x % sharers;
  int starts[kRows];
  TORCHOPS_UNROLL
  for (int i = 0; i < kRows; ++i)
    starts[i] = min(group + i * groups, row_count - 1) * tiling.stride;
  Pack<R, kQuad> sums[kRows] = {};
  if (group < groups) {
    const auto load_factors = [&](int p, Pack<R, kQuad>(&f)[kQuad]) {
      TORCHOPS_UNROLL
      for (int u = 0; u < kQuad; ++u)
        f[u] = load_pack<kQuad>(shifted(factors + column, (p + u) * tiling.width));
    };
    Pack<R, kQuad> next[kQuad];
    load_factors(0, next);
#pragma unroll 2
    for (int p = 0; p < depth; p += kQuad) {
      const Pack<R, kQuad> f[kQuad] = {next[0], next[1], next[2], next[3]};
      load_factors(min(p + kQuad, depth - kQuad), next);
      TORCHOPS_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Pack<R, kQuad> x = load_pack<kQuad>(rows + starts[i] + p);
        TORCHOPS_UNROLL
        for (int u = 0; u < kQuad * kQuad; ++u)
          sums[i].at[u % kQuad] += x.at[u / kQuad] * f[u / kQuad].at[u % kQuad];
      }
    }
  }
  __syncthreads();
  TORCHOPS_UNROLL
  for (int i = 0; i < kRows; ++i) {
    if (group < groups && group + i * groups < row_count)
      store_pack(rows + starts[i] + column, sums[i]);
  }
}

template <class R>
__global__ void write_factors_kernel(EquationsBackward args, int depth, Divisor by_width,
                                     R* factors) {
  let_next_kernel_start();
  int p = blockIdx.y * blockDim.x + threadIdx.x;
  R* target = factors + int64_t{blockIdx.x} * depth * by_width.divisor + p;
  const int q = by_width.split(p);
  if (p < depth) *target = backward_factor<R>(args, blockIdx.x, p, q);
}

template <class S, class T, int K, bool Plain>
__global__ void __launch_bounds__(kBackwardThreads, 2)
    many_backward_kernel(const __grid_constant__ EquationsBackward args,
                         const __grid_constant__ Tiling tiling, int tiles_per_problem,
                         const PartOf<S>* factors) {
  const PointRange range(args, tiles_per_problem, tiling.stage.points);
  const Tile<S, T, K, Plain, kBackwardThreads> tile(args, tiling, range.begin,
                                                    static_cast<int>(range.end - range.begin));
  const int parameters = args.parameters;
  const int depth = round_up(parameters, kQuad);
  factors += int64_t{blockIdx.x / tiles_per_problem} * depth * tiling.width;
  const Rows<S> rows = tile.rows(0);

  tile.template start_fetch<kBackwardThreads>();
  finish_fetches();
  if (args.weight.value != nullptr) {
    tile.template for_each_point<kBackwardThreads>([&](const auto& point) {
      if (point.active && tile.leads())
        tile.shared(point.index).weighted_rows = point.weighted_rows;
    });
    __syncthreads();
  }
  tile.for_each_column([&](int p) {
    return [&, p](int point) {
      S column[K];
      tile.load_padded(point, p, column);
      TORCHOPS_UNROLL
      for (int k = 0; k < K; ++k)
        rows.store(point * K + k, p, zero_unless(p < parameters, column[k]));
    };
  });
  __syncthreads();
  wait_for_previous_kernel();
  multiply_rows(rows.data, tile.real_rows(), factors, depth, tiling);
  __syncthreads();

  tile.template for_each_point<kBackwardThreads>([&](const auto& point) {
    PointSystem<S, K> adjoint{};
#pragma unroll 2
    for (int p = tile.lane(); p < parameters; p += tiling.stage.lanes) {
      S column[K];
      tile.load_column(point.index, p, point.weighted_rows, column);
      TORCHOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        TORCHOPS_UNROLL
        for (int l = 0; l <= k; ++l)
          adjoint.matrix(k, l) += rows.load(point.index * K + k, p) * column[l];
      }
    }
    sum_over_lanes(adjoint.values, tiling.stage.lanes);
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) adjoint.vector(k) = rows.load(point.index * K + k, parameters);
    const PointSystem<S, K> system = tile.backward(point, adjoint, args.grad_weight != nullptr);
    if (point.active && tile.leads()) tile.shared(point.index).system = system;
  });
  __syncthreads();

  const PartOf<S>* right = static_cast<const PartOf<S>*>(args.grad_right) +
                           int64_t{blockIdx.x / tiles_per_problem} * parameters;
  if (args.grad_jacobian != nullptr) {
    tile.for_each_column([&](int p) {
      return [&, p, r = args.grad_right == nullptr || p >= parameters ? 0 : right[p]](int point) {
        if (p >= parameters) return;
        const SharedPoint<S, K> shared = tile.shared(point);
        S column[K];
        TORCHOPS_UNROLL
        for (int k = 0; k < K; ++k) column[k] = rows.load(point * K + k, p);
        TORCHOPS_UNROLL
        for (int k = 0; k < K; ++k) {
          T& entry = tile.data(kJacobian)[(point * K + k) * parameters + p];
          S grad = shared.system.times(k, column) + shared.system.vector(k) * r;
          if (kIsDual<S> && args.weight.value != nullptr)
            grad = zero_unless(is_read(widen(entry), shared.weighted_rows >> k & 1), grad);
          entry = narrow<T>(leading(grad));
        }
      };
    });
  }
  __syncthreads();
  tile.template store_gradients<kBackwardThreads>(args);
}

template <class Body>
void with_instance(const Equations& args, const Body& body) {
  with_types(args.dtype, args.dual, [&](auto scalar, auto type) {
    with_coordinates(args,
                     [&](auto coordinates, auto plain) { body(scalar, type, coordinates, plain); });
  });
}

template <class S, class T, int K, bool Plain, int Edge>
void launch_forward(const Gpu& gpu, const EquationsForward& args) {
  using R = PartOf<S>;
  const int budget = (sizeof(S) == 4 && Edge == kQuad ? 72 : 108) * 1024;
  // A flush must not reach the stage, where the next tile is arriving.
  constexpr int kReserved = RankUpdate<R, Edge>::kFlushBytes;
  const Tiling tiling =
      tiling_for<S, K>(gpu, args, {Edge, 2, kForwardThreads, kForwardThreads, budget, kReserved});
  const auto kernel = many_forward_kernel<S, T, K, Plain, Edge>;
  const int side = tiling.width / Edge;
  const int tiles = side * (side + 1) / 2;
  const int blocks_y = ceil_div(tiles, kForwardThreads);
  const int resident = resident_blocks(gpu, kernel, kForwardThreads, tiling.bytes) / blocks_y;
  const PartialLayout layout = partial_layout(args, Edge, tiles, resident, tiling.stage.points);
  const int64_t blocks = args.batch * layout.splits;
  const auto partials = allocate_scratch(gpu, blocks * layout.slots() * sizeof(R));
  launch(gpu, kernel, {blocks, kForwardThreads, static_cast<size_t>(tiling.bytes), blocks_y},
         Equations(args), tiling, layout, static_cast<R*>(partials.get()));
  add_partials(gpu, args, layout, partials.get());
}

}  // namespace

void run_many(const Gpu& gpu, const EquationsForward& args) {
  constexpr int kMostForSmallTiles = 47;
  with_instance(args, [&](auto scalar, auto type, auto coordinates, auto plain) {
    using S = decltype(scalar);
    using T = decltype(type);
    if constexpr (std::is_same_v<S, float>) {
      if (args.parameters > kMostForSmallTiles)
        return launch_forward<S, T, coordinates, plain, 8>(gpu, args);
    }
    launch_forward<S, T, coordinates, plain, kQuad>(gpu, args);
  });
}

void run_many(const Gpu& gpu, const EquationsBackward& args) {
  with_instance(args, [&](auto scalar, auto type, auto coordinates, auto plain) {
    using S = decltype(scalar);
    using R = PartOf<S>;
    constexpr int K = coordinates;
    // The product is one round, so that it can overwrite its rows.
    const int width = round_up(args.parameters + 1, kQuad);
    const int groups = kBackwardThreads * kQuad / width / row_sharers(width) * row_sharers(width);
    const int most_points = groups * kRowsPerThread<R> / (K * kParts<S>);
    const Tiling tiling =
        tiling_for<S, K>(gpu, args, {kQuad, 1, kBackwardThreads, most_points, 108 * 1024, 0});
    const int depth = round_up(args.parameters, kQuad);
    const auto scratch = allocate_scratch(gpu, args.batch * depth * tiling.width * sizeof(R));
    R* factors = static_cast<R*>(scratch.get());
    launch(gpu, write_factors_kernel<R>,
           {args.batch, kBackwardThreads, 0, ceil_div(depth * tiling.width, kBackwardThreads)},
           args, depth, tiling.by_width, factors);
    const int64_t tiles = ceil_div(args.points, tiling.stage.points);
    launch(gpu, many_backward_kernel<S, decltype(type), K, plain>,
           {args.batch * tiles, kBackwardThreads, static_cast<size_t>(tiling.bytes), 1,
            /*overlapped=*/true},
           args, tiling, static_cast<int>(tiles), static_cast<const R*>(factors));
  });
}

}  // namespace torchops
