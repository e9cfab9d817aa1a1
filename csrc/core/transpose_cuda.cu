#include "core/cuda.cuh"
#include "core/transpose.h"

namespace torchops {
namespace {

constexpr int kThreads = 256;
constexpr int kTileBits = 12;
constexpr int kPerThread = (1 << kTileBits) / kThreads;

// A tile has 2^kTileBits elements, in a shape that suits narrow matrices too.
template <class Word, int ColumnBits>
__global__ void __launch_bounds__(kThreads)
    transpose_kernel(Transpose args, Divisor down, Divisor across) {
  constexpr int kColumns = 1 << ColumnBits;
  constexpr int kRows = 1 << (kTileBits - ColumnBits);
  __shared__ Word tile[kRows][kColumns + (sizeof(Word) == 2 ? 2 : 1)];
  int matrix = blockIdx.x;
  // Consecutive blocks write adjacent memory, so that the sectors they share are soon complete.
  const int64_t top = int64_t{down.split(matrix)} * kRows;
  const int64_t left = int64_t{across.split(matrix)} * kColumns;
  const int rows = static_cast<int>(min(args.rows - top, int64_t{kRows}));
  const int columns = static_cast<int>(min(args.columns - left, int64_t{kColumns}));
  const int64_t base = matrix * args.rows * args.columns;

  const Word* source = static_cast<const Word*>(args.source) + base +
                       (top + threadIdx.x / kColumns) * args.columns + left +
                       threadIdx.x % kColumns;
  Word loaded[kPerThread];
  TORCHOPS_UNROLL
  for (int i = 0; i < kPerThread; ++i, source += kThreads / kColumns * args.columns) {
    const int row = i * (kThreads / kColumns) + threadIdx.x / kColumns;
    loaded[i] = row < rows && threadIdx.x % kColumns < columns ? *source : 0;
  }
  TORCHOPS_UNROLL
  for (int i = 0; i < kPerThread; ++i) {
    tile[i * (kThreads / kColumns) + threadIdx.x / kColumns][threadIdx.x % kColumns] = loaded[i];
  }
  __syncthreads();
  Word* target = static_cast<Word*>(args.target) + base + (left + threadIdx.x / kRows) * args.rows +
                 top + threadIdx.x % kRows;
  TORCHOPS_UNROLL
  for (int i = 0; i < kPerThread; ++i, target += kThreads / kRows * args.rows) {
    const int column = i * (kThreads / kRows) + threadIdx.x / kRows;
    if (column < columns && threadIdx.x % kRows < rows) *target = tile[threadIdx.x % kRows][column];
  }
}

}  // namespace

void run(const Gpu& gpu, const Transpose& args) {
  const int bits = args.columns <= 16   ? 4
                   : args.columns <= 32 ? 5
                   : args.rows <= 16    ? 8
                   : args.rows <= 32    ? 7
                                        : 6;
  const int64_t down = ceil_div(args.rows, 1 << (kTileBits - bits));
  const int64_t across = ceil_div(args.columns, 1 << bits);
  with_word(args.element_bytes, [&](auto word) {
    with_bound<4, 5, 6, 7, 8>(bits, [&](auto column_bits) {
      launch(gpu, transpose_kernel<decltype(word), column_bits>,
             {args.batch * down * across, kThreads}, args, Divisor(down), Divisor(across));
    });
  });
}

}  // namespace torchops
