// Walks on a GPU: in one launch where that is faster, and otherwise step by step.
#include <vector>

#include "core/gpu_team.cuh"
#include "lstm/sequence/own_units.cuh"
#include "lstm/sequence/resident_plan.h"
#include "lstm/sequence/small_walk.h"
#include "lstm/sequence/stepwise.h"

namespace torchops {
namespace {

constexpr int kStepThreads = 128;
constexpr int kNormThreads = 256;

// A thread that has one pack of its row's units, or none.
struct OwnPack {
  int unit;

  template <class Body>
  __device__ __forceinline__ void each(int count, const Body& body) const {
    if (unit < count) body(0);
  }
};

// A row's team is one block with layer norm, and otherwise a thread for each V units. Rows of packs
// lie end to end in the blocks.
template <class Kind, int V>
__global__ void __launch_bounds__(Kind::layer_norm ? kNormThreads : kStepThreads)
    step_kernel(const __grid_constant__ Walk walk, const __grid_constant__ StepBuffers buffers,
                int phase, Stages stages, int rows, Divisor by_packs) {
  wait_for_previous_kernel();
  const int both = walk.directions - 1;
  int slot = V == 1 ? blockIdx.x : blockIdx.x * kStepThreads + threadIdx.x;
  const int rank = V == 1 ? blockDim.x * blockIdx.y + threadIdx.x : by_packs.split(slot);
  if (V > 1 && slot >> both >= rows) return;
  const Track track = Track::of(walk, slot >> both, slot & both);
  if (phase == 0) check_length(walk, track);
  if constexpr (V == 1) {
    const GuardedRows memory;
    const GpuTeam team{static_cast<int>(blockDim.x * gridDim.y), rank};
    RowStep<Kind, GuardedRows>(walk, buffers, memory, track, phase)(team, stages);
  } else {
    const OwnUnits<V, true> memory{rank * V};
    RowStep<PackedKind<Kind, V>, OwnUnits<V, true>>(walk, buffers, memory, track, phase)(
        OwnPack{memory.unit}, stages);
  }
}

template <class Kind>
auto step_kernel_for(int pack) -> decltype(&step_kernel<Kind, 1>) {
  if constexpr (!Kind::dual && !Kind::layer_norm && sizeof(typename Kind::T) <= 4) {
    if (pack > 1) return pack == 4 ? step_kernel<Kind, 4> : step_kernel<Kind, 2>;
  }
  return step_kernel<Kind, 1>;
}

// Float32 products that L2 cannot keep are most of a step's traffic. Adding them to the 16-bit ones
// instead rounds each gate a second time, as cuDNN does.
bool suits_adding_in_place(const Walk& walk) {
  constexpr int64_t kMostCachedGates = 1 << 22;
  return walk.is_plain() && !walk.backward && size_of(walk.dtype) == 2 && walk.hidden % 2 == 0 &&
         int64_t{4} * walk.hidden * walk.batch * walk.directions > kMostCachedGates;
}

void add_to_products(const Gpu& gpu, const Walk& walk, int phase, const MatrixProduct& product) {
  const int64_t line = product.columns * walk.directions;
  const Matrices all{walk.products.value, line, product.columns};
  for (int direction = 0; direction < walk.directions; ++direction) {
    MatrixProduct one = product.member(direction);
    one.c = all.member(direction, walk.dtype)
                .from(int64_t{walk.time_of(phase, direction)} * walk.batch, 0, walk.dtype);
    one.accumulate = true;
    one.real_result = false;
    run(gpu, one);
  }
}

template <class Kind>
void walk_stepwise(const Gpu& gpu, const Walk& walk) {
  StepBuffers buffers{};
  buffers.adds_in_place = suits_adding_in_place(walk);
  // Rows have room for the padded products' reals.
  constexpr int kRowAlignment = 2 * kBlasAlignment;
  const size_t bytes = buffers.arrange(walk, nullptr, kRowAlignment);
  const auto scratch = allocate_scratch(gpu, bytes);
  buffers.arrange(walk, static_cast<char*>(scratch.get()), kRowAlignment);
  check_cuda(cudaMemsetAsync(scratch.get(), 0, bytes, static_cast<cudaStream_t>(gpu.stream)));
  constexpr int kFewestStepsToPad = 4;
  std::vector<PaddedMatrices> weights;
  for (Link* link : {&buffers.recurrent, &buffers.projection}) {
    if (link->weights.data == nullptr || walk.steps < kFewestStepsToPad) continue;
    const PaddedMatrices::Size size{link->depth, link->columns};
    link->depth = round_up(link->depth, kBlasAlignment / size_of(walk.dtype));
    link->columns = round_up(link->columns, kBlasAlignment / size_of(walk.dtype));
    weights.emplace_back(gpu, link->weights, walk.dtype, size,
                         PaddedMatrices::Size{link->depth, link->columns}, walk.directions);
    link->weights = weights.back().get();
  }
  const int pack = walk.dtype != DType::float64 && walk.is_compact() ? walk.widest_pack() : 1;
  const int widest = greater(walk.hidden, walk.width) / pack;
  const Divisor by_packs(widest);
  const int threads =
      greater(power_of_two_for(widest, Kind::layer_norm ? kNormThreads : kStepThreads), kWarp);
  walk_by_steps(
      walk, buffers,
      [&](int phase, const Link& link, int rows) {
        const MatrixProduct product = product_of(walk, link, rows);
        buffers.adds_in_place ? add_to_products(gpu, walk, phase - 1, product) : run(gpu, product);
      },
      [&](int phase, Stages stages, int rows) {
        const int64_t slots = int64_t{rows} * walk.directions;
        Grid grid = pack > 1 ? Grid{ceil_div(slots * widest, kStepThreads), kStepThreads}
                             : Grid{slots, dim3(threads), 0,
                                    Kind::layer_norm ? 1 : ceil_div(widest, threads)};
        grid.overlapped = true;
        launch(gpu, step_kernel_for<Kind>(pack), grid, walk, buffers, phase, stages, rows,
               by_packs);
      });
}

}  // namespace

void run(const Gpu& gpu, const Walk& walk) {
  const double small = small_walk_cycles(gpu, walk);
  const double tiled = tiled_walk_cycles(gpu, walk);
  const double least = std::min({small, tiled, stepwise_cycles(gpu, walk)});
  if (const std::optional<ResidentPlan> plan = plan_residence(gpu, walk, least))
    return run(gpu, walk, *plan);
  if (least == tiled) return run_tiled_walk(gpu, walk);
  if (least == small) return run_small_walk(gpu, walk);
  with_storage(walk.dtype, [&](auto type) {
    with_kind<decltype(type)>(walk, [&](auto kind) { walk_stepwise<decltype(kind)>(gpu, walk); });
  });
}

}  // namespace torchops
