// equation_construction for up to eight parameters, where memory is the bound.
//
// A tile of points is one contiguous run in each input, so it is copied to shared memory in whole
// 16-byte pieces for any C, K, P and type. The backward overwrites the tile with its gradients and
// copies it out the same way. Several small blocks per multiprocessor overlap copies and
// arithmetic.
#include "core/span.cuh"
#include "gauss_newton/equations_cuda.cuh"

namespace torchops {
namespace {

constexpr int kThreads = 128;
constexpr int kTileBytes = 24 * 1024;
constexpr int kUnroll = 4;

enum Operand { kJacobian, kGradient, kDifference, kWeight, kOperands };

struct Tiling {
  int lanes;  // threads per point
  int lane_bits;
  int points;
  int point_bytes[kOperands];
  int offsets[kOperands + 1];  // in shared memory; the last is the total
};

int64_t bytes_per_point(const Equations& args, int operand) {
  const int64_t element = size_of(args.dtype);
  const int64_t channels = args.channels;
  if (operand == kJacobian) return element * args.coordinates * args.parameters;
  if (operand == kDifference) return element * channels;
  if (operand == kGradient) return args.gradient.value ? element * channels * args.coordinates : 0;
  return args.weight.value ? int64_t{size_of(args.weight_dtype)} * args.weights_per_point() : 0;
}

int64_t bytes_per_point(const Equations& args) {
  int64_t bytes = 0;
  for (int i = 0; i < kOperands; ++i) bytes += bytes_per_point(args, i);
  return bytes;
}

Tiling tiling_for(const Equations& args) {
  const int64_t bytes = bytes_per_point(args);
  Tiling tiling{};
  tiling.lanes = power_of_two_for(ceil_div(bytes * kThreads, kTileBytes));
  tiling.lane_bits = __builtin_ctz(tiling.lanes);
  const int groups = kThreads / tiling.lanes;
  tiling.points =
      groups * static_cast<int>(std::clamp<int64_t>(kTileBytes / (bytes * groups), 1, 4));
  for (int i = 0; i < kOperands; ++i) {
    tiling.point_bytes[i] = static_cast<int>(bytes_per_point(args, i));
    tiling.offsets[i + 1] = tiling.offsets[i] + span_bytes(tiling.points * tiling.point_bytes[i]);
  }
  return tiling;
}

template <class T, int K, int Bound>
struct Tile {
  const Equations& args;
  const Tiling& tiling;
  char* data[kOperands];

  __device__ __forceinline__ void start_fetch(int64_t first, int count) {
    const void* sources[] = {args.jacobian.value, args.gradient.value, args.difference.value,
                             args.weight.value};
    TORCHOPS_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      const int bytes = tiling.point_bytes[i];
      data[i] = fetch_span<kThreads>(shared_memory() + tiling.offsets[i], sources[i], first * bytes,
                                     count * bytes);
    }
  }

  __device__ __forceinline__ T* typed(int operand) const {
    return reinterpret_cast<T*>(data[operand]);
  }

  __device__ __forceinline__ PointRun<float, T, K> run() const {
    return {args,
            {typed(kGradient), nullptr},
            {typed(kDifference), nullptr},
            {args.weight.value == nullptr ? nullptr : data[kWeight]}};
  }

  __device__ __forceinline__ ChannelWalk walk() const {
    const int lane = threadIdx.x & (tiling.lanes - 1);
    const int group_start = threadIdx.x % kWarp - lane;
    return {tiling.lanes, lane, args.channels % 8 == 0 ? group_start % args.channels : 0};
  }

  // A point's J by columns, with zeros past the last parameter.
  __device__ __forceinline__ void load_jacobian(int point, int rows_with_weight,
                                                float (&columns)[Bound][K]) const {
    const Reader<float, T> jacobian(typed(kJacobian) + point * K * args.parameters, nullptr);
    float flat[K * Bound];
    if (args.parameters == Bound) {
      jacobian.load(0, flat);
    } else {
      TORCHOPS_UNROLL
      for (int i = 0; i < K * Bound; ++i) {
        flat[i] =
            i % Bound < args.parameters ? jacobian[i / Bound * args.parameters + i % Bound] : 0;
      }
    }
    if (args.weight.value != nullptr) {
      TORCHOPS_UNROLL
      for (int i = 0; i < K * Bound; ++i) {
        flat[i] = zero_unless(is_read(flat[i], rows_with_weight >> (i / Bound) & 1), flat[i]);
      }
    }
    TORCHOPS_UNROLL
    for (int i = 0; i < K * Bound; ++i) columns[i % Bound][i / Bound] = flat[i];
  }

  __device__ __forceinline__ void store_jacobian(int point, const float (&flat)[K * Bound]) const {
    T* target = typed(kJacobian) + point * K * args.parameters;
    if (args.parameters == Bound) return store(target, flat);
    TORCHOPS_UNROLL
    for (int i = 0; i < K * Bound; ++i) {
      if (i % Bound < args.parameters) {
        target[i / Bound * args.parameters + i % Bound] = narrow<T>(flat[i]);
      }
    }
  }
};

template <class T, int K, int Bound>
__global__ void __launch_bounds__(kThreads)
    few_forward_kernel(const __grid_constant__ Equations args,
                       const __grid_constant__ Tiling tiling, PartialLayout layout,
                       float* partials) {
  // Column q of the triangle starts at q(q+1)/2, and `right` comes last, as column Bound.
  constexpr int kRight = Bound * (Bound + 1) / 2;
  constexpr int kSums = kRight + Bound;
  float sums[kSums] = {};
  Tile<T, K, Bound> tile{args, tiling};
  const ChannelWalk by = tile.walk();
  const PointRange range(args, layout.splits);
  for (int64_t first = range.begin; first < range.end; first += tiling.points) {
    const int count = static_cast<int>(min(range.end - first, int64_t{tiling.points}));
    tile.start_fetch(first, count);
    finish_fetches();
    const PointRun<float, T, K> run = tile.run();
    for (int base = 0; base < count; base += kThreads >> tiling.lane_bits) {
      const int point = base + (threadIdx.x >> tiling.lane_bits);
      const bool active = point < count;
      const int rows = run.rows_with_weight(point, active, by);
      const PointSystem<float, K> system = run.template reduce<kUnroll>(point, active, by);
      if (!active || by.lane != 0) continue;
      float columns[Bound][K];
      tile.load_jacobian(point, rows, columns);
      TORCHOPS_UNROLL
      for (int q = 0; q < Bound; ++q) {
        TORCHOPS_UNROLL
        for (int k = 0; k < K; ++k) {
          const float weighted = system.times(k, columns[q]);
          sums[kRight + q] += columns[q][k] * system.vector(k);
          TORCHOPS_UNROLL
          for (int p = 0; p <= q; ++p) sums[q * (q + 1) / 2 + p] += columns[p][k] * weighted;
        }
      }
    }
    __syncthreads();
  }

  __shared__ float warp_sums[kThreads / kWarp][kSums];
  sum_over_lanes(sums);
  if (threadIdx.x % kWarp == 0) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kSums; ++i) warp_sums[threadIdx.x / kWarp][i] = sums[i];
  }
  __syncthreads();
  if (threadIdx.x >= kSums) return;
  float total = 0;
  for (int warp = 0; warp < kThreads / kWarp; ++warp) total += warp_sums[warp][threadIdx.x];
  const int2 entry = PartialLayout::row_and_column(threadIdx.x);
  if (entry.y < args.parameters || (entry.y == Bound && entry.x < args.parameters)) {
    const int slot = layout.slot(0, entry.x, min(entry.y, args.parameters));
    partials[int64_t{blockIdx.x} * layout.slots() + slot] = total;
  }
}

template <class T, int K, int Bound>
__global__ void __launch_bounds__(kThreads)
    few_backward_kernel(const __grid_constant__ EquationsBackward args,
                        const __grid_constant__ Tiling tiling, int tiles_per_problem) {
  const int problem = blockIdx.x / tiles_per_problem;
  const int64_t offset = int64_t{blockIdx.x % tiles_per_problem} * tiling.points;
  const int64_t first = problem * args.points + offset;
  const int count = static_cast<int>(min(args.points - offset, int64_t{tiling.points}));
  Tile<T, K, Bound> tile{args, tiling};
  tile.start_fetch(first, count);

  __shared__ __align__(16) float factors[Bound + 1][Bound];  // S, then r
  if (threadIdx.x < (Bound + 1) * Bound) {
    const int q = threadIdx.x / Bound;
    const int p = threadIdx.x % Bound;
    const bool inside = q == Bound || q < args.parameters;
    factors[q][p] = inside ? backward_factor<float>(args, problem, p, min(q, args.parameters)) : 0;
  }
  finish_fetches();

  const ChannelWalk by = tile.walk();
  const PointRun<float, T, K> run = tile.run();
  for (int base = 0; base < count; base += kThreads >> tiling.lane_bits) {
    const int point = base + (threadIdx.x >> tiling.lane_bits);
    const bool active = point < count;
    const int rows = run.rows_with_weight(point, active, by);
    float columns[Bound][K] = {};
    if (active) tile.load_jacobian(point, rows, columns);
    __syncwarp();  // the weights and J are read before their gradients replace them
    float pulled[Bound][K] = {};
    PointSystem<float, K> adjoint{};
    TORCHOPS_UNROLL
    for (int q = 0; q < Bound; ++q) {
      TORCHOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        TORCHOPS_UNROLL
        for (int p = 0; p < Bound; ++p) pulled[q][k] += columns[p][k] * factors[q][p];
        adjoint.vector(k) += columns[q][k] * factors[Bound][q];
        TORCHOPS_UNROLL
        for (int l = 0; l <= k; ++l) adjoint.matrix(k, l) += pulled[q][k] * columns[q][l];
      }
    }
    const PointSystem<float, K> system = run.template backward<2>(
        point, active, by, adjoint, args.grad_gradient ? tile.typed(kGradient) : nullptr,
        tile.typed(kDifference), args.grad_weight ? tile.data[kWeight] : nullptr);
    if (!active || by.lane != 0 || args.grad_jacobian == nullptr) continue;
    float grad[K * Bound];
    TORCHOPS_UNROLL
    for (int i = 0; i < K * Bound; ++i) {
      grad[i] = system.times(i / Bound, pulled[i % Bound]) +
                system.vector(i / Bound) * factors[Bound][i % Bound];
    }
    tile.store_jacobian(point, grad);
  }
  __syncthreads();

  void* targets[] = {args.grad_jacobian, args.grad_gradient, args.grad_difference,
                     args.grad_weight};
  TORCHOPS_UNROLL
  for (int i = 0; i < kOperands; ++i) {
    if (targets[i] == nullptr) continue;
    const int bytes = tiling.point_bytes[i];
    store_span<kThreads>(shared_memory() + tiling.offsets[i], targets[i], first * bytes,
                         count * bytes);
  }
}

template <class Body>
void with_instance(const Equations& args, const Body& body) {
  with_storage(args.dtype, [&](auto type) {
    if constexpr (!std::is_same_v<decltype(type), double>) {
      with_bound<1, 2, 3, kMostCoordinates>(args.coordinates, [&](auto coordinates) {
        with_bound<4, 6, kMostFewParameters>(args.parameters,
                                             [&](auto bound) { body(type, coordinates, bound); });
      });
    }
  });
}

}  // namespace

bool has_few_parameters(const Gpu& gpu, const Equations& args) {
  const int64_t smallest_tile = bytes_per_point(args) * (kThreads / kWarp);
  return !args.dual && args.dtype != DType::float64 && args.parameters <= kMostFewParameters &&
         smallest_tile <= gpu.shared_bytes / 3;
}

void run_few(const Gpu& gpu, const EquationsForward& args) {
  const Tiling tiling = tiling_for(args);
  const size_t shared = tiling.offsets[kOperands];
  with_instance(args, [&](auto type, auto coordinates, auto bound) {
    const auto kernel = few_forward_kernel<decltype(type), coordinates, bound>;
    const int resident = resident_blocks(gpu, kernel, kThreads, shared);
    const PartialLayout layout{args.parameters + 1, 1, splits_for(args, resident, tiling.points)};
    const int64_t blocks = args.batch * layout.splits;
    const auto partials = allocate_scratch(gpu, blocks * layout.slots() * sizeof(float));
    launch(gpu, kernel, {blocks, kThreads, shared}, Equations(args), tiling, layout,
           static_cast<float*>(partials.get()));
    add_partials(gpu, args, layout, partials.get());
  });
}

void run_few(const Gpu& gpu, const EquationsBackward& args) {
  const Tiling tiling = tiling_for(args);
  const int64_t tiles = ceil_div(args.points, tiling.points);
  with_instance(args, [&](auto type, auto coordinates, auto bound) {
    launch(gpu, few_backward_kernel<decltype(type), coordinates, bound>,
           {args.batch * tiles, kThreads, static_cast<size_t>(tiling.offsets[kOperands])}, args,
           tiling, static_cast<int>(tiles));
  });
}

}  // namespace torchops
