// equation_construction for up to eight parameters, where memory is the bound: one thread holds a
// point's J, and the whole triangle, in registers.
#include "gauss_newton/equations_cuda.cuh"
#include "gauss_newton/partial_sums.cuh"

namespace torchops {
namespace {

constexpr int kThreads = 128;
// The forward has two tiles, so that one arrives while the other is summed. In the backward each
// block takes one, and the blocks of a multiprocessor overlap.
constexpr int kTileBytes = 27 * 1024 + 512;

StageLayout layout_for(const Equations& args) {
  const int bytes = StageLayout::bytes_per_point(args);
  const int lanes = power_of_two_for(ceil_div(bytes * kThreads, kTileBytes));
  const int groups = kThreads / lanes;
  return {args, groups * std::clamp(kTileBytes / (bytes * groups), 1, 4), lanes};
}

// A point's J by columns, with zeros past the last parameter.
template <int Bound, class T, int K>
__device__ __forceinline__ void load_jacobian(const T* point, int parameters, int weighted_rows,
                                              float (&columns)[Bound][K]) {
  const Reader<float, T> jacobian(point, nullptr);
  float flat[K * Bound];
  if (parameters == Bound) {
    jacobian.load(0, flat);
  } else {
    TORCHOPS_UNROLL
    for (int i = 0; i < K * Bound; ++i)
      flat[i] = i % Bound < parameters ? jacobian[i / Bound * parameters + i % Bound] : 0;
  }
  if (weighted_rows != (1 << K) - 1) {
    TORCHOPS_UNROLL
    for (int i = 0; i < K * Bound; ++i)
      flat[i] = zero_unless(is_read(flat[i], weighted_rows >> (i / Bound) & 1), flat[i]);
  }
  TORCHOPS_UNROLL
  for (int i = 0; i < K * Bound; ++i) columns[i % Bound][i / Bound] = flat[i];
}

template <int Bound, int K, class T>
__device__ __forceinline__ void store_jacobian(T* point, int parameters,
                                               const float (&flat)[K * Bound]) {
  if (parameters == Bound) return store(point, flat);
  TORCHOPS_UNROLL
  for (int i = 0; i < K * Bound; ++i) {
    if (i % Bound < parameters) point[i / Bound * parameters + i % Bound] = narrow<T>(flat[i]);
  }
}

template <class T, int K, bool Plain, int Bound>
__global__ void __launch_bounds__(kThreads)
    few_forward_kernel(const __grid_constant__ EquationsForward args,
                       const __grid_constant__ StageLayout stages, PartialLayout layout,
                       float* partials) {
  const PointRange range(args, layout.splits, layout.share);
  const auto stage_at = [&](int64_t first, int buffer) {
    return Stage<float, T, K, Plain>(args, stages, shared_memory() + buffer * stages.part_bytes,
                                     first, range.count_from(first, stages.points));
  };
  stage_at(range.begin, 0).template start_fetch<kThreads>();
  end_fetch_batch();
  let_next_kernel_start();
  TriangleSums<float, Bound> sums{};
  int buffer = 0;
  for (int64_t first = range.begin; first < range.end; first += stages.points, buffer ^= 1) {
    stage_at(first + stages.points, buffer ^ 1).template start_fetch<kThreads>();
    end_fetch_batch();
    finish_own_fetches<1>();
    __syncthreads();
    const auto stage = stage_at(first, buffer);
    stage.template for_each_point<kThreads>([&](const auto& point) {
      const PointSystem<float, K> system = stage.reduce(point);
      if (!point.active || !stage.leads() || point.weighted_rows == 0) return;
      float columns[Bound][K];
      load_jacobian(stage.data(kJacobian) + point.index * K * args.parameters, args.parameters,
                    Plain ? stage.kAllRows : point.weighted_rows, columns);
      sums.add(system, columns);
    });
    __syncthreads();
  }

  const auto deliver = [&](int slot, float total) {
    const int2 entry = PartialLayout::row_and_column(slot);
    if (entry.x >= args.parameters || (entry.y >= args.parameters && entry.y != Bound)) return;
    const int q = min(entry.y, args.parameters);
    if (layout.splits == 1) return store_equation(args, blockIdx.x, entry.x, q, total);
    partials[int64_t{blockIdx.x} * layout.slots() + layout.slot(0, entry.x, q)] = total;
  };
  sum_over_block<kThreads, sums.size>(
      shared_memory<float>(), [&](int slot) { return sums.values[slot]; }, deliver);
}

template <class T, int K, bool Plain, int Bound>
__global__ void __launch_bounds__(kThreads)
    few_backward_kernel(const __grid_constant__ EquationsBackward args,
                        const __grid_constant__ StageLayout layout, int tiles_per_problem) {
  const PointRange range(args, tiles_per_problem, layout.points);
  const Stage<float, T, K, Plain> stage(args, layout, shared_memory(), range.begin,
                                        static_cast<int>(range.end - range.begin));
  stage.template start_fetch<kThreads>();

  __shared__ __align__(16) float factors[Bound + 1][Bound];  // S, then r
  if (threadIdx.x < (Bound + 1) * Bound) {
    const int q = threadIdx.x / Bound;
    const int p = threadIdx.x % Bound;
    const bool inside = q == Bound || q < args.parameters;
    factors[q][p] = inside ? backward_factor<float>(args, blockIdx.x / tiles_per_problem, p,
                                                    min(q, args.parameters))
                           : 0;
  }
  finish_fetches();

  stage.template for_each_point<kThreads>([&](const auto& point) {
    T* jacobian = stage.data(kJacobian) + point.index * K * args.parameters;
    float columns[Bound][K] = {};
    if (point.active) load_jacobian(jacobian, args.parameters, point.weighted_rows, columns);
    const auto factor = [&](int p, int q) { return factors[q][p]; };
    const PointAdjoint<float, K, Bound> adjoint(columns, factor);
    const PointSystem<float, K> system =
        stage.backward(point, adjoint.system, args.grad_weight != nullptr);
    if (!point.active || !stage.leads() || args.grad_jacobian == nullptr) return;
    float grad[K * Bound];
    adjoint.jacobian_gradient(system, factor,
                              [&](int p, int k, float entry) { grad[k * Bound + p] = entry; });
    store_jacobian<Bound, K>(jacobian, args.parameters, grad);
  });
  __syncthreads();
  stage.template store_gradients<kThreads>(args);
}

template <class Body>
void with_instance(const Equations& args, const Body& body) {
  with_narrow_storage(args.dtype, [&](auto type) {
    with_coordinates(args, [&](auto coordinates, auto plain) {
      with_bound<4, 6, kMostFewParameters>(
          args.parameters, [&](auto bound) { body(type, coordinates, plain, bound); });
    });
  });
}

}  // namespace

bool has_few_parameters(const Gpu& gpu, const Equations& args) {
  const int smallest_tile = StageLayout::bytes_per_point(args) * (kThreads / kWarp);
  return !args.dual && args.dtype != DType::float64 && args.parameters <= kMostFewParameters &&
         smallest_tile <= gpu.shared_bytes / 4;
}

void run_few(const Gpu& gpu, const EquationsForward& args) {
  const StageLayout stages = layout_for(args);
  with_instance(args, [&](auto type, auto coordinates, auto plain, auto bound) {
    const auto kernel = few_forward_kernel<decltype(type), coordinates, plain, bound>;
    const size_t shared = std::max<size_t>(
        2 * stages.part_bytes,
        sizeof(float) * block_sum_room(kThreads, TriangleSums<float, bound>::size));
    const int resident =
        args.points <= stages.points ? 1 : resident_blocks(gpu, kernel, kThreads, shared);
    const PartialLayout layout =
        partial_layout(args, args.parameters + 1, 1, resident, stages.points);
    const int64_t blocks = args.batch * layout.splits;
    const auto partials = layout.splits == 1
                              ? nullptr
                              : allocate_scratch(gpu, blocks * layout.slots() * sizeof(float));
    launch(gpu, kernel, {blocks, kThreads, shared}, args, stages, layout,
           static_cast<float*>(partials.get()));
    if (layout.splits > 1) add_partials(gpu, args, layout, partials.get());
  });
}

void run_few(const Gpu& gpu, const EquationsBackward& args) {
  const StageLayout layout = layout_for(args);
  const int64_t tiles = ceil_div(args.points, layout.points);
  with_instance(args, [&](auto type, auto coordinates, auto plain, auto bound) {
    launch(gpu, few_backward_kernel<decltype(type), coordinates, plain, bound>,
           {args.batch * tiles, kThreads, static_cast<size_t>(layout.part_bytes)}, args, layout,
           static_cast<int>(tiles));
  });
}

}  // namespace torchops
