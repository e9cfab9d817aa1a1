// What the GPU kernels of equation_construction share: how blocks split the points and meet again.
#pragma once

#include "gauss_newton/equations_stage.cuh"

namespace torchops {

// Up to this many parameters, a thread keeps the whole triangle in registers.
constexpr int kMostFewParameters = 8;

// The kernels for few parameters, and those for any number.
bool has_few_parameters(const Gpu& gpu, const Equations& args);
void run_few(const Gpu& gpu, const EquationsForward& args);
void run_few(const Gpu& gpu, const EquationsBackward& args);
void run_many(const Gpu& gpu, const EquationsForward& args);
void run_many(const Gpu& gpu, const EquationsBackward& args);

// Partial sums of [left | right], as square tiles on and above the diagonal.
struct PartialLayout {
  int edge;
  int tiles;
  int splits;     // blocks that share one problem's points
  int64_t share;  // points to each

  TORCHOPS_INLINE int slots() const { return edge * edge * tiles; }
  TORCHOPS_INLINE int slot(int tile, int i, int j) const { return (i * edge + j) * tiles + tile; }

  static __device__ __forceinline__ int2 row_and_column(int tile) {
    const int column = static_cast<int>((sqrtf(8.0F * tile + 1.5F) - 1) / 2);
    return {tile - column * (column + 1) / 2, column};
  }
};

// Adds the partial sums, in a fixed order, into the outputs.
void add_partials(const Gpu& gpu, const EquationsForward& args, const PartialLayout& layout,
                  const void* partials);

// Enough blocks per problem to fill the GPU once, each with at least a tile of points.
inline PartialLayout partial_layout(const Equations& args, int edge, int tiles, int resident,
                                    int tile_points) {
  const int64_t splits =
      std::clamp<int64_t>(resident / args.batch, 1, ceil_div(args.points, tile_points));
  return {edge, tiles, static_cast<int>(splits), ceil_div(args.points, splits)};
}

// The points that this block takes, counted over the whole batch.
struct PointRange {
  int64_t begin, end;

  __device__ PointRange(const Equations& args, int splits, int64_t share) {
    const int64_t problem = blockIdx.x / splits * args.points;
    begin = problem + min(blockIdx.x % splits * share, args.points);
    end = min(begin + share, problem + args.points);
  }

  __device__ __forceinline__ int count_from(int64_t first, int most) const {
    return static_cast<int>(max(min(end - first, int64_t{most}), int64_t{0}));
  }
};

}  // namespace torchops
