// A matrix product inside a kernel that the whole grid runs: rows that a function supplies, times
// one fixed matrix, on tensor cores and at the type's full accuracy.
#pragma once

#include "core/tensor_cores.cuh"

namespace torchops {

constexpr int kWalkThreads = 256;

__device__ __forceinline__ int64_t grid_threads() { return int64_t{gridDim.x} * kWalkThreads; }

template <class R>
struct LevelProduct {
  static constexpr int kTileRows = 64, kWarpColumns = 32,
                       kTileColumns = kWarpColumns * kWalkThreads / kWarp;
  static constexpr int kChunk = 128;  // of the depth, in shared memory

  int columns, depth;
  R* packed;  // the matrix: for float32, in the order that lanes load it

  TORCHOPS_INLINE int steps() const { return ceil_div(depth, 16); }
  TORCHOPS_INLINE int64_t packed_size() const {
    return int64_t{round_up(columns, kWarpColumns)} * steps() * 16;
  }

  // The whole grid must synchronise after this.
  template <class Entry>
  __device__ __forceinline__ void pack(const Entry& entry) const {
#pragma unroll 4
    for (int i = static_cast<int>(global_thread()); i < packed_size();
         i += static_cast<int>(grid_threads())) {
      const int lane = i / 4 % kWarp;
      const int column = sizeof(R) == 4 ? i / 128 / steps() * 8 + lane / 4 : i % columns;
      const int k = sizeof(R) == 4 ? i / 128 % steps() * 16 + i % 4 * 4 + lane % 4 : i / columns;
      packed[i] = column < columns && k < depth ? entry(column, k) : 0;
    }
  }

  // Calls output(row, column, Σₖ input(row)(k) · entry(column, k)) for the rows [begin, end).
  template <class Input, class Output>
  __device__ __forceinline__ void multiply(int begin, int end, const Input& input,
                                           const Output& output) const {
    if constexpr (sizeof(R) == 8) {
      const int across = ceil_div(columns, kWarpColumns);
      for (int64_t tile = global_thread() / kWarp;
           tile < int64_t{ceil_div(end - begin, 16)} * across; tile += grid_threads() / kWarp) {
        multiply_doubles(begin + static_cast<int>(tile / across) * 16, end,
                         static_cast<int>(tile % across) * kWarpColumns, input, output);
      }
    } else {
      // Small levels take short tiles, which spread over more blocks.
      const int across = ceil_div(columns, kTileColumns);
      const bool tall = int64_t{ceil_div(end - begin, kTileRows)} * across * 2 > gridDim.x;
      const int height = tall ? kTileRows : 16;
      for (int64_t tile = blockIdx.x; tile < int64_t{ceil_div(end - begin, height)} * across;
           tile += gridDim.x) {
        const int top = begin + static_cast<int>(tile / across) * height;
        const int left =
            static_cast<int>(tile % across) * kTileColumns + threadIdx.x / kWarp * kWarpColumns;
        tall ? multiply_tile<kTileRows / 16>(top, end, left, input, output)
             : multiply_tile<1>(top, end, left, input, output);
      }
    }
  }

 private:
  static constexpr int kPitch = kChunk + 4;

  // One warp's 16 rows of float64.
  template <class Input, class Output>
  __device__ __forceinline__ void multiply_doubles(int top, int end, int left, const Input& input,
                                                   const Output& output) const {
    constexpr int kAcross = kWarpColumns / 8;
    const int line = threadIdx.x % kWarp / 4;
    const int within = threadIdx.x % 4;
    const decltype(input(0)) rows[] = {input(min(top + line, end - 1)),
                                       input(min(top + 8 + line, end - 1))};
    double sums[2][kAcross][2] = {};
#pragma unroll 2
    for (int start = 0; start < depth; start += 4) {
      const int k = start + within;
      const double a[] = {k < depth ? rows[0](k) : 0, k < depth ? rows[1](k) : 0};
      double b[kAcross];
      TORCHOPS_UNROLL
      for (int n = 0; n < kAcross; ++n)
        b[n] = packed[k * columns + min(left + 8 * n + line, columns - 1)];
      TORCHOPS_UNROLL
      for (int i = 0; i < 2 * kAcross; ++i) multiply_add(a[i % 2], b[i / 2], sums[i % 2][i / 2]);
    }
    TORCHOPS_UNROLL
    for (int m = 0; m < 2; ++m) {
      if (top + 8 * m + line >= end) continue;
      const auto write = output(top + 8 * m + line);
      TORCHOPS_UNROLL
      for (int j = 0; j < 2 * kAcross; ++j) {
        const int column = left + j / 2 * 8 + 2 * within + j % 2;
        if (column < columns) write(column, sums[m][j / 2][j % 2]);
      }
    }
  }

  // Splitting an infinity gives NaN, where the plain product may not.
  template <class Values>
  __device__ __noinline__ float plain_sum(Values values, int column) const {
    float sum = 0;
    for (int k = 0; k < depth && sum == sum; ++k) {
      sum += values(k) *
             packed[((column / 8 * steps() + k / 16) * kWarp + column % 8 * 4 + k % 4) * 4 +
                    k % 16 / 4];
    }
    return sum;
  }

  template <int Down, class Input, class Output>
  __device__ __forceinline__ void multiply_tile(int top, int end, int left, const Input& input,
                                                const Output& output) const {
    constexpr int kAcross = kWarpColumns / 8;
    constexpr int kWarps = kWalkThreads / kWarp;
    float* rows = shared_memory<float>();
    const int lane = threadIdx.x % kWarp;
    const bool active = left < columns;
    const float4* matrix =
        reinterpret_cast<const float4*>(packed) + (active ? left : 0) / 8 * steps() * kWarp + lane;
    float4 next[kAcross];
    const auto load_step = [&](int step) {
      TORCHOPS_UNROLL
      for (int n = 0; n < kAcross; ++n)
        next[n] = matrix[(n * steps() + min(step, steps() - 1)) * kWarp];
    };
    load_step(0);
    float sums[Down][kAcross][4] = {};
    for (int start = 0; start < depth; start += kChunk) {
#pragma unroll 2
      for (int row = threadIdx.x / kWarp; row < 16 * Down; row += kWarps) {
        const auto values = input(min(top + row, end - 1));
        float loaded[kChunk / kWarp];
        TORCHOPS_UNROLL
        for (int i = 0; i < kChunk / kWarp; ++i)
          loaded[i] = values(min(start + i * kWarp + lane, depth - 1));
        TORCHOPS_UNROLL
        for (int i = 0; i < kChunk / kWarp; ++i)
          rows[row * kPitch + i * kWarp + lane] = start + i * kWarp + lane < depth ? loaded[i] : 0;
      }
      __syncthreads();
#pragma unroll 1
      for (int k = 0; active && k < min(kChunk, depth - start); k += 16) {
        const float4 now[kAcross] = {next[0], next[1], next[2], next[3]};
        load_step((start + k) / 16 + 1);
        TORCHOPS_UNROLL
        for (int half = 0; half < 2; ++half) {
          SplitFloats<2> b[kAcross];
          TORCHOPS_UNROLL
          for (int n = 0; n < kAcross; ++n)
            b[n] =
                SplitFloats<2>({half == 0 ? now[n].x : now[n].z, half == 0 ? now[n].y : now[n].w});
          TORCHOPS_UNROLL
          for (int m = 0; m < Down; ++m) {
            const float* corner = rows + (16 * m + lane / 4) * kPitch + k + 8 * half + lane % 4;
            const SplitFloats<4> a(
                {corner[0], corner[8 * kPitch], corner[4], corner[8 * kPitch + 4]});
            TORCHOPS_UNROLL
            for (int n = 0; n < kAcross; ++n) multiply_add(a, b[n], sums[m][n]);
          }
        }
      }
      __syncthreads();
    }
    TORCHOPS_UNROLL
    for (int i = 0; i < 2 * Down; ++i) {
      const int row = top + 8 * i + lane / 4;
      if (row >= end) continue;
      const auto write = output(row);
      TORCHOPS_UNROLL
      for (int j = 0; j < 2 * kAcross; ++j) {
        const int column = left + j / 2 * 8 + lane % 4 * 2 + j % 2;
        const float sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        if (column < columns) write(column, sum == sum ? sum : plain_sum(input(row), column));
      }
    }
  }

 public:
  static constexpr size_t kSharedBytes = sizeof(float) * kTileRows * kPitch;
};

}  // namespace torchops
