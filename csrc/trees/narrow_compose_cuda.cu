// A block keeps the pairs x of its rows, and streams the tensor's rows T[k, i] past them. A warp
// finds the slopes T[k, i]·x + W[k, i] on tensor cores, and adds them up, each times x[i]. Sizes
// count words, which hold two values.
#include "core/math.h"
#include "core/span.cuh"
#include "core/tensor_cores.cuh"
#include "trees/narrow_compose.h"

namespace torchops {
namespace {

constexpr int kWarps = 4;
constexpr int kRows = kWarps * kWarp;
constexpr int kSlabRows = 32;
constexpr int kDepthWords = 8;  // of one product

// The extra words keep the rows of a tile in different banks.
TORCHOPS_INLINE constexpr int pitch_of(int size) { return round_up(size, kDepthWords) + 4; }

template <class T>
__device__ __forceinline__ void load_pairs(const NarrowCompose& args, int64_t first, int pitch,
                                           uint32_t* pairs) {
  const int last = static_cast<int>(min(args.rows - first, int64_t{kWarp})) - 1;
  for (int column = threadIdx.x % kWarp; column < 2 * pitch; column += kWarp) {
    const bool left = column < args.size;
    const auto [data, row_stride, column_stride] = left ? args.left : args.right;
    const T* source = static_cast<const T*>(data) + first * row_stride +
                      (left ? column : column - args.size) * column_stride;
#pragma unroll 16
    for (int row = 0; row < kWarp; ++row) {
      reinterpret_cast<T*>(pairs + row * pitch)[column] =
          column < 2 * args.size ? source[min(row, last) * row_stride] : T{};
    }
  }
}

// `Steps` products cover a pair.
template <class T, int Steps>
__global__ void __launch_bounds__(kRows)
    narrow_compose_kernel(const __grid_constant__ NarrowCompose args, int block_units) {
  using Word = Pack<T, 2>;
  const int size = args.size;
  const int pitch = pitch_of(size);
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int64_t first_row = int64_t{blockIdx.x} * kRows + warp * kWarp;
  const bool has_rows = first_row < args.rows;
  uint32_t* pairs = shared_memory<uint32_t>() + warp * kWarp * pitch;
  uint32_t* slabs = shared_memory<uint32_t>() + kRows * pitch;
  for (int row = warp; row < 2 * kSlabRows; row += kWarps) {
    if (size + lane < pitch) slabs[row * pitch + size + lane] = 0;
  }
  const auto fetch = [&](int unit, int top, uint32_t* slab) {
    const auto* source = static_cast<const uint32_t*>(args.tensor) + (unit * 2 * size + top) * size;
    const int rows = min(2 * size - top, kSlabRows);
    if (size % 4 == 0) {
      for (int word = threadIdx.x % 4 * 4, row = threadIdx.x / 4; row < rows && word < size;
           word += 16) {
        fetch_element(reinterpret_cast<uint4*>(slab + row * pitch + word),
                      reinterpret_cast<const uint4*>(source + row * size + word));
      }
      return;
    }
    for (int word = lane; word < size; word += kWarp) {
      TORCHOPS_UNROLL
      for (int n = 0; n < kSlabRows / kWarps; ++n) {
        const int row = n * kWarps + warp;
        if (row < rows) fetch_element(slab + row * pitch + word, source + row * size + word);
      }
    }
  };
  const int end = min(static_cast<int>(blockIdx.y + 1) * block_units, size);
  fetch(blockIdx.y * block_units, 0, slabs);
  if (has_rows) load_pairs<T>(args, first_row, pitch, pairs);
  __syncwarp();
  uint32_t factors[Steps][2][4];
  TORCHOPS_UNROLL
  for (int i = 0; i < 2 * Steps; ++i) {
    const int word = i / 2 * kDepthWords;
    if (word < size)
      load_tiles(pairs + (i % 2 * 16 + lane % 16) * pitch + word + lane / 16 * 4,
                 factors[i / 2][i % 2]);
  }

  int turn = 0;
  for (int unit = blockIdx.y * block_units; unit < end; ++unit) {
    float totals[4] = {};
    for (int top = 0; top < 2 * size; top += kSlabRows, turn ^= 1) {
      const int own_word = top / 2 + lane % 4;
      Word weights[4];
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n) {
        weights[n] = load_pack<2>(static_cast<const T*>(args.weight) +
                                  2 * (unit * size + min(own_word + 4 * n, size - 1)));
      }
      finish_fetches();
      const bool last = top + kSlabRows >= 2 * size;
      if (!last || unit + 1 < end)
        fetch(unit + last, last ? 0 : top + kSlabRows, slabs + (turn ^ 1) * kSlabRows * pitch);
      if (!has_rows) continue;

      const uint32_t* b_row =
          slabs + (turn * kSlabRows + lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * 4;
      float slopes[2][4][4];
      TORCHOPS_UNROLL
      for (int i = 0; i < 32; ++i)
        slopes[i / 16][i / 4 % 4][i % 4] = widen(weights[i / 4 % 4], i % 2);
      TORCHOPS_UNROLL
      for (int step = 0; step < Steps; ++step) {
        if (step * kDepthWords >= size) break;
        uint32_t b[2][4];
        load_tiles(b_row + step * kDepthWords, b[0]);
        load_tiles(b_row + 16 * pitch + step * kDepthWords, b[1]);
        TORCHOPS_UNROLL
        for (int i = 0; i < 8; ++i) {
          const int n = i % 4;
          const uint32_t column[2] = {b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]};
          multiply_add<T>(factors[step][i / 4], column, slopes[i / 4][n]);
        }
      }
      // Slopes past the tensor's rows come from whatever the slab held.
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n) {
        if (own_word + 4 * n >= size) break;
        TORCHOPS_UNROLL
        for (int r = 0; r < 4; ++r) {
          const auto x = bit_cast<Word>(pairs[(8 * r + lane / 4) * pitch + own_word + 4 * n]);
          const float* own = slopes[r / 2][n] + r % 2 * 2;
          totals[r] = fmaf(own[1], widen(x, 1), fmaf(own[0], widen(x, 0), totals[r]));
        }
      }
    }
    sum_over_lanes(totals, 4);
    float total = totals[0];
    TORCHOPS_UNROLL
    for (int r = 1; r < 4; ++r) total = lane % 4 == r ? totals[r] : total;
    if (args.bias != nullptr) total += load_as<float>(args.bias, args.bias_dtype, unit);
    const int64_t row = first_row + lane % 4 * 8 + lane / 4;
    if (row < args.rows) static_cast<T*>(args.output)[row * size + unit] = narrow<T>(tanh(total));
  }
}

}  // namespace

void run(const Gpu& gpu, const NarrowCompose& args) {
  void (*kernel)(NarrowCompose, int) = nullptr;
  with_bound<4, 8, NarrowCompose::kMostUnits / kDepthWords>(
      ceil_div(args.size, kDepthWords), [&](auto steps) {
        kernel = args.dtype == DType::float16 ? narrow_compose_kernel<Half, steps>
                                              : narrow_compose_kernel<BFloat16, steps>;
      });
  const size_t shared = sizeof(uint32_t) * (kRows + 2 * kSlabRows) * pitch_of(args.size);
  const int64_t tiles = ceil_div(args.rows, kRows);
  const int64_t splits =
      std::clamp<int64_t>(resident_blocks(gpu, kernel, kRows, shared) / tiles, 1, args.size);
  const int units = ceil_div(args.size, splits);
  launch(gpu, kernel, {tiles, kRows, shared, ceil_div(args.size, units)}, args, units);
}

}  // namespace torchops
