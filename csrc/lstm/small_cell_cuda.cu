// A few lanes share the four gates of one unit in four rows, and divide the depth.
#include "core/cuda.cuh"
#include "lstm/gates_math.h"
#include "lstm/small_cell.h"

namespace torchops {
namespace {

constexpr int kThreads = 128;

template <class T>
__device__ __forceinline__ const T* row_of(const StridedMatrix& matrix, int64_t row) {
  return static_cast<const T*>(matrix.data) + row * matrix.row_stride;
}

template <class T>
__device__ __forceinline__ RealOf<T> entry(const StridedMatrix& matrix, int64_t row, int column) {
  return matrix.data == nullptr ? 0 : widen(row_of<T>(matrix, row)[column * matrix.column_stride]);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    small_cell_kernel(const __grid_constant__ SmallCell args, int lane_bits) {
  using R = RealOf<T>;
  const int lanes = 1 << lane_bits;
  const int lane = threadIdx.x & (lanes - 1);
  const int64_t team = global_thread() >> lane_bits;
  const int unit = static_cast<int>(team % args.units);
  const int64_t row = team / args.units * 4 + lane % 4;
  // sums[i] is for the own row of the lane that is i away.
  R sums[4][4] = {};
  const auto multiply = [&](const StridedMatrix& x, const StridedMatrix& weight, int depth) {
    const T* rows[4];
    const T* weights[4];
    TORCHOPS_UNROLL
    for (int i = 0; i < 4; ++i) {
      rows[i] = row_of<T>(x, min(row ^ i, args.rows - 1));
      weights[i] = row_of<T>(weight, i * args.units + unit);
    }
#pragma unroll 4
    for (int k = lane; k < depth; k += lanes) {
      TORCHOPS_UNROLL
      for (int i = 0; i < 16; ++i) {
        sums[i / 4][i % 4] += widen(rows[i / 4][k * x.column_stride]) *
                              widen(weights[i % 4][k * weight.column_stride]);
      }
    }
  };
  multiply(args.input, args.weight_ih, args.features);
  multiply(args.hidden, args.weight_hh, args.units);
  R operands[5];
  R biases[4];
  TORCHOPS_UNROLL
  for (int n = 0; n < 4; ++n) {
    R sum = sums[0][n] + shuffle_xor(sums[1][n], 1) + shuffle_xor(sums[2][n], 2) +
            shuffle_xor(sums[3][n], 3);
    for (int distance = 4; distance < lanes; distance *= 2) sum += shuffle_xor(sum, distance);
    // The backward sees the gates as they are stored.
    operands[1 + n] = widen(narrow<T>(sum + entry<T>(args.bias_ih, 0, n * args.units + unit)));
    biases[n] = entry<T>(args.bias_hh, 0, n * args.units + unit);
  }
  if (lane >= 4 || row >= args.rows) return;
  operands[0] = entry<T>(args.cell, row, unit);
  R states[2];
  PackedGates{{}, args.forget_bias, /*forget_first=*/true}.forward(operands, biases, nullptr,
                                                                   states);
  static_cast<T*>(args.next_cell)[row * args.units + unit] = narrow<T>(states[0]);
  static_cast<T*>(args.next_hidden)[row * args.units + unit] = narrow<T>(states[1]);
  TORCHOPS_UNROLL
  for (int n = 0; n < 4; ++n)
    static_cast<T*>(args.gates)[(4 * row + n) * args.units + unit] = narrow<T>(operands[1 + n]);
}

}  // namespace

void run(const Gpu& gpu, const SmallCell& args) {
  const int lanes = std::max(power_of_two_for((args.features + args.units) / 8), 4);
  with_storage(args.dtype, [&](auto type) {
    launch(gpu, small_cell_kernel<decltype(type)>,
           {ceil_div(ceil_div(args.rows, 4) * args.units * lanes, kThreads), kThreads}, args,
           __builtin_ctz(lanes));
  });
}

}  // namespace torchops
