#include "core/span.cuh"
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

  const Word* source = static_cast<const Word*>(args.source) + matrix * args.source_stride +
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
  Word* target = static_cast<Word*>(args.target) +
                 (matrix * args.columns + left + threadIdx.x / kRows) * args.rows + top +
                 threadIdx.x % kRows;
  TORCHOPS_UNROLL
  for (int i = 0; i < kPerThread; ++i, target += kThreads / kRows * args.rows) {
    const int column = i * (kThreads / kRows) + threadIdx.x / kRows;
    if (column < columns && threadIdx.x % kRows < rows) *target = tile[threadIdx.x % kRows][column];
  }
}

// For short rows of the result, which tiles would cut inside their sectors: a block takes all the
// rows of a few columns, and writes one run.
template <class Word>
__global__ void __launch_bounds__(kThreads)
    transpose_to_runs_kernel(Transpose args, int column_bits, Divisor across) {
  constexpr int kAhead = 8;
  int matrix = blockIdx.x;
  const int64_t left = int64_t{across.split(matrix)} << column_bits;
  const auto rows = static_cast<int>(args.rows);
  const int columns = static_cast<int>(min(args.columns - left, int64_t{1} << column_bits));
  const int64_t first = (matrix * args.columns + left) * rows * sizeof(Word);
  const int column = threadIdx.x & ((1 << column_bits) - 1);
  const int down = kThreads >> column_bits;
  const Word* source =
      static_cast<const Word*>(args.source) + matrix * args.source_stride + left + column;
  Word* turned = reinterpret_cast<Word*>(shared_memory() + first % kPackBytes) + column * rows;
  for (int row = threadIdx.x >> column_bits; column < columns && row < rows; row += kAhead * down) {
    Word loaded[kAhead];
    TORCHOPS_UNROLL
    for (int u = 0; u < kAhead; ++u)
      loaded[u] = source[min(row + u * down, rows - 1) * args.columns];
    TORCHOPS_UNROLL
    for (int u = 0; u < kAhead; ++u) {
      if (row + u * down < rows) turned[row + u * down] = loaded[u];
    }
  }
  __syncthreads();
  store_span<kThreads>(shared_memory(), args.target, first, columns * rows * sizeof(Word));
}

bool try_runs(const Gpu& gpu, const Transpose& args) {
  constexpr int kRunBytes = 24 * 1024;
  constexpr int kLeastReadBytes = 64;
  const int64_t row_bytes = args.rows * args.element_bytes;
  // Rows of whole packs would meet in the banks of shared memory, and tiles suit them.
  if (row_bytes % kPackBytes == 0 || args.rows * kLeastReadBytes > 2 * kRunBytes) return false;
  const int columns =
      std::max(power_of_two_for(std::min(kRunBytes / 2 / row_bytes, args.columns), kThreads),
               kLeastReadBytes / args.element_bytes);
  if (args.columns * args.element_bytes < kLeastReadBytes) return false;
  const int64_t across = ceil_div(args.columns, columns);
  with_word(args.element_bytes, [&](auto word) {
    launch(gpu, transpose_to_runs_kernel<decltype(word)>,
           {args.batch * across, kThreads, static_cast<size_t>(span_bytes(columns * row_bytes))},
           args, __builtin_ctz(columns), Divisor(across));
  });
  return true;
}

}  // namespace

void run(const Gpu& gpu, const Transpose& args) {
  if (try_runs(gpu, args)) return;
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
