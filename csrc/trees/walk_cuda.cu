// Each walk is one launch. The whole grid shares every level, since the tensor of a network with
// d = 30 already outgrows one block's shared memory, and meets between the product and the cell.
#include <cooperative_groups.h>

#include "trees/cells_math.h"
#include "trees/level_product.cuh"

namespace torchops {
namespace {

__device__ __forceinline__ void meet() { cooperative_groups::this_grid().sync(); }

// Calls body(node, row, unit) for the rows [begin, end).
template <class S, class Body>
__device__ __forceinline__ void each_unit(const TreeWalk& walk, int begin, int end, int units,
                                          const Body& body) {
  for (int64_t i = global_thread(); i < int64_t{end - begin} * units; i += grid_threads()) {
    const int row = begin + static_cast<int>(i / units);
    body(TreeNode<S>(walk, row), row, static_cast<int>(i % units));
  }
}

// The same with a warp to every `Units` units, whose first it is given.
template <class S, int Units, class Body>
__device__ __forceinline__ void each_warp(const TreeWalk& walk, int begin, int end, int units,
                                          const Body& body) {
  const int groups = ceil_div(units, Units);
  for (int64_t i = global_thread() / kWarp; i < int64_t{end - begin} * groups;
       i += grid_threads() / kWarp) {
    body(TreeNode<S>(walk, begin + static_cast<int>(i / groups)),
         static_cast<int>(i % groups) * Units);
  }
}

template <class S>
__device__ __forceinline__ void activate_tensor_cells(const TreeWalk& walk, int begin, int end) {
  const int size = walk.size;
  each_warp<S, 4>(walk, begin, end, size, [&](const TreeNode<S>& node, int first) {
    const int k = first + threadIdx.x % kWarp / 8;
    S sum{};
#pragma unroll 8
    for (int j = threadIdx.x % 8; j < 2 * size; j += 8)
      sum += node.tensor_term(min(k, size - 1), j);
    sum = sum_over_lanes(sum, 8);
    if (k < size && threadIdx.x % 8 == 0) node.activate(k, sum);
  });
}

template <class R>
__global__ void __launch_bounds__(kWalkThreads)
    tensor_cells_kernel(const __grid_constant__ WalkUp walk) {
  activate_tensor_cells<R>(walk, 0, walk.schedule.count);
}

template <class S>
__global__ void __launch_bounds__(kWalkThreads, 2)
    walk_up_kernel(const __grid_constant__ WalkUp walk,
                   const __grid_constant__ LevelProduct<PartOf<S>> product) {
  using R = PartOf<S>;
  const int size = walk.size;
  const int width = 2 * size;
  const R* matrix = static_cast<const R*>(walk.matrix);
  product.pack([&](int column, int k) {
    const R entry = matrix[column * width + k];
    return walk.cell == TreeCell::tensor
               ? (entry + matrix[(column - column % width + k) * width + column % width]) / 2
               : entry;
  });
  const auto pair_of = [&](int row) {
    const TreeNode<S> node(walk, row);
    return [size, left = node.child(walk.states, 0).written,
            right = node.child(walk.states, 1).written](int k) {
      return *(k < size ? left + k : right + (k - size));
    };
  };
  for (int begin = 0, end = 0; begin < walk.schedule.count; begin = end) {
    end = walk.schedule.level_end(begin);
    meet();
    product.multiply(begin, end, pair_of, [&](int row) {
      return [z = BufferRow<S>(walk.products, row, product.columns).written](int column, R sum) {
        z[column] = kIsDual<S> ? z[column] + sum : sum;
      };
    });
    // From the far end of the grid, where small levels leave blocks idle.
    for (int64_t i = grid_threads() - 1 - global_thread(); i < int64_t{end - begin} * width;
         i += grid_threads()) {
      const int row = begin + static_cast<int>(i / width);
      BufferRow<S>(walk.pairs, row, width).written[i % width] =
          pair_of(row)(static_cast<int>(i % width));
    }
    meet();
    if (walk.cell == TreeCell::tensor) {
      activate_tensor_cells<S>(walk, begin, end);
    } else {
      each_unit<S>(walk, begin, end, size, [&](const TreeNode<S>& node, int /*row*/, int k) {
        walk.cell == TreeCell::lstm ? node.lstm_forward(k) : node.activate(k, node.z[k]);
      });
    }
  }
}

// Adds to the children's gradients. A warp takes `Entries` of a pair's.
template <class S, int Entries>
__device__ __forceinline__ void pass_down_tensor_cells(const WalkDown& walk, int begin, int end) {
  const int size = walk.size;
  const int width = 2 * size;
  each_warp<S, Entries>(walk, begin, end, width, [&](const TreeNode<S>& node, int first) {
    const int j = first + threadIdx.x % Entries;
    PartOf<S> sum = 0;
#pragma unroll 8
    for (int k = threadIdx.x % kWarp / Entries; k < size; k += kWarp / Entries)
      sum += leading(node.grad_sum(walk, k) * node.tensor_slope(k, min(j, width - 1)));
    TORCHOPS_UNROLL
    for (int distance = Entries; distance < kWarp; distance *= 2) sum += shuffle_xor(sum, distance);
    if (j < width && threadIdx.x % kWarp < Entries)
      node.child(walk.grad_states, j >= size).written[j >= size ? j - size : j] += sum;
  });
}

template <class S>
__global__ void __launch_bounds__(kWalkThreads, 2)
    walk_down_kernel(const __grid_constant__ WalkDown walk,
                     const __grid_constant__ LevelProduct<PartOf<S>> product) {
  using R = PartOf<S>;
  const int size = walk.size;
  const int width = 2 * size;
  product.pack(
      [&](int column, int k) { return static_cast<const R*>(walk.matrix)[k * width + column]; });
  for (int end = walk.schedule.count, begin = 0; end > 0; end = begin) {
    begin = walk.schedule.level_begin(end);
    each_unit<S>(walk, begin, end, size, [&](const TreeNode<S>& node, int /*row*/, int k) {
      walk.cell == TreeCell::lstm ? node.lstm_backward(walk, k)
                                  : node.grad_gates(walk).set(k, node.grad_sum(walk, k));
    });
    if (walk.cell == TreeCell::tensor) {
      // A small level is done sooner if several lanes share each sum.
      int64_t{end - begin} * width < 4 * grid_threads()
          ? pass_down_tensor_cells<S, 8>(walk, begin, end)
          : pass_down_tensor_cells<S, kWarp>(walk, begin, end);
    } else {
      meet();
      product.multiply(
          begin, end,
          [&](int row) {
            return [gates = BufferRow<S>(walk.grad_gates, row, product.depth).written](int k) {
              return gates[k];
            };
          },
          [&](int row) {
            const TreeNode<S> node(walk, row);
            return [size, extra = static_cast<const R*>(walk.grad_pairs) + int64_t{row} * width,
                    left = node.child(walk.grad_states, 0).written,
                    right = node.child(walk.grad_states, 1).written](int j, R sum) {
              *(j < size ? left + j : right + (j - size)) += kIsDual<S> ? sum + extra[j] : sum;
            };
          });
    }
    meet();
  }
}

// A cooperative launch waits until all its blocks can run, also beside other streams.
template <class R, class Kernel, class Walk>
void launch_walk(const Gpu& gpu, Kernel* kernel, const Walk& walk, int columns, int depth) {
  LevelProduct<R> product{columns, depth};
  const auto scratch = allocate_scratch(gpu, product.packed_size() * sizeof(R));
  product.packed = static_cast<R*>(scratch.get());
  constexpr size_t kShared = LevelProduct<R>::kSharedBytes;
  // A smaller grid meets sooner.
  constexpr int64_t kProductsPerBlock = 8192;
  const int64_t useful =
      std::max(walk.schedule.count * walk.product_count(), product.packed_size() * 4) /
          kProductsPerBlock +
      1;
  Grid grid{std::min<int64_t>(resident_blocks(gpu, kernel, kWalkThreads, kShared), useful),
            kWalkThreads, kShared};
  grid.cooperative = true;
  launch(gpu, kernel, grid, walk, product);
}

}  // namespace

void run(const Gpu& gpu, const WalkUp& args) {
  with_real(args.dtype, [&](auto real) {
    if (args.multiplied) {
      const auto kernel = tensor_cells_kernel<decltype(real)>;
      return launch(gpu, kernel, {resident_blocks(gpu, kernel, kWalkThreads, 0), kWalkThreads},
                    args);
    }
    with_scalar<decltype(real)>(args.dual, [&](auto scalar) {
      launch_walk<decltype(real)>(gpu, walk_up_kernel<decltype(scalar)>, args,
                                  static_cast<int>(args.product_count()), 2 * args.size);
    });
  });
}

void run(const Gpu& gpu, const WalkDown& args) {
  with_real(args.dtype, [&](auto real) {
    with_scalar<decltype(real)>(args.dual, [&](auto scalar) {
      launch_walk<decltype(real)>(gpu, walk_down_kernel<decltype(scalar)>, args, 2 * args.size,
                                  args.cell == TreeCell::tensor ? 0 : args.gates());
    });
  });
}

}  // namespace torchops
