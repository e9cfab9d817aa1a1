// Both walks evaluate, for each node, bilinear forms aᵀM[x; 1] of its pair x. Going up, a is x and
// there is a form for each unit. Going down, a is the gates' gradient and there is a form for each
// entry of the pair. Block k has the forms of unit k, and the grid meets once for each level.
#include <cooperative_groups.h>
#include <cuda_pipeline_primitives.h>

#include "core/tensor_cores.cuh"
#include "trees/cells_math.h"
#include "trees/tensor_units.h"

namespace torchops {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kTileRows = 16;

TORCHOPS_INLINE int column_tiles(int size) { return ceil_div(2 * size + 1, 8); }

// A warp's 16 nodes in shared memory: their pairs, a one, and zeros; and going down their gates'
// gradients. Rows are read whole, since a tile's nodes lie anywhere.
struct Staged {
  float* pairs;
  float* gates;
  int pair_pitch, gate_pitch;

  // Eight more than a multiple of sixteen spreads a tile's rows over the banks.
  static TORCHOPS_INLINE int pitch_for(int tiles) { return 8 * (tiles | 1); }
};

// Starts to copy the rows that the first `Rows` lanes name, each to target(lane).
template <int Rows, class Target>
__device__ __forceinline__ void copy_rows(const float* own, int length, const Target& target) {
  const int lane = threadIdx.x % kWarp;
  // Even rows go two numbers at a time, and then short ones two rows at a time.
  const int pack =
      length % 2 == 0 && __all_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own) % 8 == 0) ? 2 : 1;
  const int lanes = length <= pack * kWarp / 2 ? kWarp / 2 : kWarp;
#pragma unroll 4
  for (int row = lane / lanes; row < Rows; row += kWarp / lanes) {
    const auto* source = reinterpret_cast<const float*>(
        __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own), row));
    TORCHOPS_ROLLED
    for (int i = (lane & (lanes - 1)) * pack; i < length; i += lanes * pack) {
      pack == 2 ? __pipeline_memcpy_async(target(row) + i, source + i, 8)
                : __pipeline_memcpy_async(target(row) + i, source + i, 4);
    }
  }
}

struct Up {
  using Walk = WalkUp;
  static constexpr int forms = 1;
  static constexpr bool exact = true;
  static constexpr bool triangular = true;  // of M's 8×8 squares, those below the diagonal are zero

  // Entry (i, j) of M, for a unit.
  static __device__ __forceinline__ float entry(const Walk& walk, int unit, int /*form*/, int i,
                                                int j) {
    const int width = 2 * walk.size;
    const float* slice = static_cast<const float*>(walk.matrix) + unit * width * width;
    if (i >= width || j > width || i / 8 > j / 8) return 0;
    if (j == width) return static_cast<const float*>(walk.weight.value)[unit * width + i];
    return slice[i * width + j] + (i / 8 < j / 8 ? slice[j * width + i] : 0);
  }

  static __device__ __forceinline__ int2 next_level(const Schedule& schedule, int2 last) {
    return {last.y, last.y < schedule.count ? schedule.level_end(last.y) : last.y};
  }
  static __device__ __forceinline__ int2 no_level(const Schedule& /*schedule*/) { return {0, 0}; }

  // Starts to stage the nodes. Lanes l and l + 16 have node l.
  static __device__ __forceinline__ void stage(const Walk& walk, const TreeNode<float>& node,
                                               const Staged& staged) {
    const int side = threadIdx.x % kWarp / kTileRows;
    copy_rows<kWarp>(node.child(walk.states, side).value, walk.size, [&](int lane) {
      return staged.pairs + lane % kTileRows * staged.pair_pitch + lane / kTileRows * walk.size;
    });
  }
  static __device__ __forceinline__ float2 factors(const Staged& staged, int row, int i) {
    return *reinterpret_cast<const float2*>(staged.pairs + row * staged.pair_pitch + i);
  }

  static __device__ __forceinline__ void finish(const Walk& walk, const TreeNode<float>& node,
                                                const Staged& staged, int row, int unit,
                                                const float* sums) {
    node.activate(unit, sums[0]);
    for (const int i : {unit, walk.size + unit})
      node.pair.set(i, staged.pairs[row * staged.pair_pitch + i]);
  }
};

struct Down {
  using Walk = WalkDown;
  static constexpr int forms = 2;
  static constexpr bool exact = true, triangular = false;

  static __device__ __forceinline__ float entry(const Walk& walk, int unit, int form, int i,
                                                int j) {
    const int width = 2 * walk.size;
    const int own = form * walk.size + unit;
    const float* slice = static_cast<const float*>(walk.matrix) + i * width * width;
    if (i >= walk.size || j > width) return 0;
    return j < width ? slice[own * width + j] + slice[j * width + own]
                     : static_cast<const float*>(walk.weight.value)[i * width + own];
  }

  static __device__ __forceinline__ int2 next_level(const Schedule& schedule, int2 last) {
    return {last.x > 0 ? schedule.level_begin(last.x) : 0, last.x};
  }
  static __device__ __forceinline__ int2 no_level(const Schedule& schedule) {
    return {schedule.count, schedule.count};
  }

  // The gates' rows have the states' gradients, and then as many rows again the states.
  static __device__ __forceinline__ void stage(const Walk& walk, const TreeNode<float>& node,
                                               const Staged& staged) {
    const bool first = threadIdx.x % kWarp < kTileRows;
    copy_rows<kWarp>(node.own(first ? walk.grad_states : walk.states).value, walk.size,
                     [&](int lane) { return staged.gates + lane * staged.gate_pitch; });
    copy_rows<kTileRows>(node.pair.value, 2 * walk.size,
                         [&](int lane) { return staged.pairs + lane * staged.pair_pitch; });
  }
  static __device__ __forceinline__ float2 factors(const Staged& staged, int row, int i) {
    const auto at = [&](int line) {
      return *reinterpret_cast<const float2*>(staged.gates + line * staged.gate_pitch + i);
    };
    return {through_tanh(at(row).x, at(kTileRows + row).x),
            through_tanh(at(row).y, at(kTileRows + row).y)};
  }

  static __device__ __forceinline__ void finish(const Walk& walk, const TreeNode<float>& node,
                                                const Staged& staged, int row, int unit,
                                                const float* sums) {
    // A node has one parent, so these atomics only spare it waiting for a load.
    atomicAdd(node.child(walk.grad_states, 0).written + unit, sums[0]);
    atomicAdd(node.child(walk.grad_states, 1).written + unit, sums[1]);
    const float2 gradients = factors(staged, row, unit & ~1);
    node.grad_gates(walk).set(unit, unit % 2 == 0 ? gradients.x : gradients.y);
  }
};

// One product of rounded numbers, in place of three.
template <class Pass>
struct Rough : Pass {
  static constexpr bool exact = false;

  static __device__ __forceinline__ float rounded(float x) { return __uint_as_float(to_tf32(x)); }

  static __device__ __forceinline__ float entry(const typename Pass::Walk& walk, int unit, int form,
                                                int i, int j) {
    return rounded(Pass::entry(walk, unit, form, i, j));
  }
  static __device__ __forceinline__ float2 factors(const Staged& staged, int row, int i) {
    const float2 exact = Pass::factors(staged, row, i);
    return {rounded(exact.x), rounded(exact.y)};
  }
};

// A warp's share of the forms of its nodes: every `stride`th tile of columns from `first`. Lane l
// gets the results for node l.
template <class Pass, int Steps>
__device__ __forceinline__ void evaluate(int size, const Staged& staged, int first, int stride,
                                         float (&results)[Pass::forms]) {
  const int lane = threadIdx.x % kWarp;
  const int tiles = column_tiles(size);
  // A lane's two entries of the depth are neighbours, and M's rows are arranged to match.
  SplitFloats<4> factors[Steps];
  TORCHOPS_UNROLL
  for (int step = 0; step < Steps; ++step) {
    const int i = 8 * step + lane % 4 * 2;
    const float2 upper = Pass::factors(staged, lane / 4, i);
    const float2 lower = Pass::factors(staged, lane / 4 + 8, i);
    factors[step] = SplitFloats<4>({upper.x, lower.x, upper.y, lower.y});
  }
  float sums[Pass::forms][2] = {};
  TORCHOPS_ROLLED
  for (int tile = first; tile < tiles; tile += stride) {
    const int column = 8 * tile + lane % 4 * 2;
    const float2 x[2] = {Up::factors(staged, lane / 4, column),
                         Up::factors(staged, lane / 4 + 8, column)};
    TORCHOPS_UNROLL
    for (int form = 0; form < Pass::forms; ++form) {
      const float2* matrix = shared_memory<float2>() + (form * tiles + tile) * Steps * kWarp + lane;
      SplitSums products;
      TORCHOPS_UNROLL
      for (int step = 0; step < Steps; ++step) {
        if (Pass::triangular && step % 2 == 0 && step > tile) break;
        const float2 entries = matrix[step * kWarp];
        const SplitFloats<2> split({entries.x, entries.y});
        Pass::exact ? products.add(factors[step], split) : products.add_high(factors[step], split);
      }
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n) {
        if (column + n % 2 <= 2 * size)
          sums[form][n / 2] += products[n] * (n % 2 == 0 ? x[n / 2].x : x[n / 2].y);
      }
    }
  }
  TORCHOPS_UNROLL
  for (int form = 0; form < Pass::forms; ++form) {
    sum_over_lanes(sums[form], 4);
    results[form] = __shfl_sync(kWholeWarp, lane % 2 == 0 ? sums[form][0] : sums[form][1],
                                lane % 8 * 4 + lane / 8 % 2);
  }
}

// Shared memory has the matrices, and then each warp's nodes. In floats.
template <class Pass, int Steps>
struct UnitLayout {
  int tiles;

  TORCHOPS_INLINE int matrices() const { return Pass::forms * tiles * Steps * 2 * kWarp; }
  TORCHOPS_INLINE int pair_pitch() const {
    return Staged::pitch_for(Pass::forms == 1 ? greater(tiles, Steps) : tiles);
  }
  TORCHOPS_INLINE int gate_pitch() const { return Pass::forms == 1 ? 0 : Staged::pitch_for(Steps); }
  TORCHOPS_INLINE int of_warp() const { return kTileRows * (pair_pitch() + 2 * gate_pitch()); }
  size_t bytes() const { return sizeof(float) * (matrices() + kWarps * of_warp()); }
};

// Blocks along x are the units, and those along y share a level's rows.
template <class Pass, int Steps>
__global__ void __launch_bounds__(kThreads, Steps* Pass::forms <= 8 ? 2 : 1)
    units_kernel(const __grid_constant__ typename Pass::Walk walk) {
  __shared__ float shares[kWarps][Pass::forms][kWarp];
  const int unit = blockIdx.x;
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int tiles = column_tiles(walk.size);
#pragma unroll 4
  for (int fragment = warp; fragment < Pass::forms * tiles * Steps; fragment += kWarps) {
    const int form = fragment / Steps >= tiles ? 1 : 0;
    const int i = fragment % Steps * 8 + lane % 4 * 2;
    const int j = (fragment / Steps - form * tiles) * 8 + lane / 4;
    shared_memory<float2>()[fragment * kWarp + lane] = {Pass::entry(walk, unit, form, i, j),
                                                        Pass::entry(walk, unit, form, i + 1, j)};
  }
  const UnitLayout<Pass, Steps> layout{tiles};
  float* own = shared_memory<float>() + layout.matrices() + warp * layout.of_warp();
  const Staged staged{own, own + kTileRows * layout.pair_pitch(), layout.pair_pitch(),
                      layout.gate_pitch()};
  for (int i = lane; i < layout.of_warp(); i += kWarp) own[i] = 0;
  __syncwarp();
  if (lane < kTileRows) staged.pairs[lane * staged.pair_pitch + 2 * walk.size] = 1;
  __syncthreads();

  bool first_level = true;
  for (int2 level = Pass::next_level(walk.schedule, Pass::no_level(walk.schedule));
       level.x < level.y; first_level = false) {
    const int2 following = Pass::next_level(walk.schedule, level);
    // Several warps share a tile of rows if there are few.
    const int own_tiles = ceil_div(ceil_div(level.y - level.x, kTileRows), gridDim.y);
    const int parts = own_tiles > 4 ? 1 : own_tiles > 2 ? 2 : own_tiles > 1 ? 4 : kWarps;
    const int part = warp & (parts - 1);
    for (int base = 0; base < own_tiles; base += kWarps / parts) {
      const int top = level.x + ((base + warp / parts) * gridDim.y + blockIdx.y) * kTileRows;
      const TreeNode<float> node(walk, min(top + lane % kTileRows, level.y - 1));
      if (base == 0 && !first_level) cooperative_groups::this_grid().sync();
      float results[Pass::forms] = {};
      if (top < level.y) {
        Pass::stage(walk, node, staged);
        __pipeline_commit();
        __pipeline_wait_prior(0);
        __syncwarp();
        evaluate<Pass, Steps>(walk.size, staged, part, parts, results);
      }
      if (parts > 1) {
        TORCHOPS_UNROLL
        for (int form = 0; form < Pass::forms; ++form) shares[warp][form][lane] = results[form];
        __syncthreads();
        for (int other = 1; part == 0 && other < parts; ++other) {
          TORCHOPS_UNROLL
          for (int form = 0; form < Pass::forms; ++form)
            results[form] += shares[warp + other][form][lane];
        }
      }
      if (part == 0 && lane < kTileRows && top + lane < level.y)
        Pass::finish(walk, node, staged, lane, unit, results);
      __syncwarp();
    }
    level = following;
  }
}

// `depth` is the length of a.
template <class Pass>
bool launch_units(const Gpu& gpu, const typename Pass::Walk& walk, int depth) {
  constexpr int kQuarter = 2 * kMostResidentUnits / Pass::forms / 8 / 4;
  constexpr int kStaticBytes = 4096;
  // A larger grid meets later.
  constexpr int kRowsToShareMultiprocessors = 8192;
  bool fits = false;
  with_bound<kQuarter, 2 * kQuarter, 3 * kQuarter, 4 * kQuarter>(
      ceil_div(depth, 8), [&](auto steps) {
        const auto kernel = units_kernel<Pass, decltype(steps)::value>;
        const size_t bytes =
            UnitLayout<Pass, decltype(steps)::value>{column_tiles(walk.size)}.bytes();
        fits = walk.size <= gpu.multiprocessors && bytes + kStaticBytes <= gpu.shared_bytes;
        if (!fits) return;
        const int blocks = walk.schedule.count < kRowsToShareMultiprocessors
                               ? gpu.multiprocessors
                               : resident_blocks(gpu, kernel, kThreads, bytes);
        Grid grid{walk.size, kThreads, bytes,
                  lesser(blocks / walk.size, ceil_div(walk.schedule.count, 4 * kTileRows))};
        grid.cooperative = true;
        launch(gpu, kernel, grid, walk);
      });
  return fits;
}

}  // namespace

bool try_by_units(const Gpu& gpu, const WalkUp& walk) {
  return (walk.rough ? launch_units<Rough<Up>> : launch_units<Up>)(gpu, walk, 2 * walk.size);
}
bool try_by_units(const Gpu& gpu, const WalkDown& walk) {
  return (walk.rough ? launch_units<Rough<Down>> : launch_units<Down>)(gpu, walk, walk.size);
}

}  // namespace torchops
