#include <utility>

#include "core/cpu.h"
#include "core/transpose.h"

namespace torchops {
namespace {

constexpr int kEdge = 16;

// Transposes one square of N × N words, or two that lie one below the other, by interleaving their
// rows. There is a `Lane` for each row.
template <int N, class Word, size_t... Lane>
TORCHOPS_INLINE void transpose_squares(const Word* source, int64_t source_stride, Word* target,
                                       int64_t target_stride,
                                       std::index_sequence<Lane...> /*lanes*/) {
  constexpr int kRows = sizeof...(Lane);
  // NOLINTBEGIN(modernize-use-using): GCC drops these attributes from an alias.
  typedef Word Row __attribute__((vector_size(N * sizeof(Word))));
  typedef Word Vector __attribute__((vector_size(kRows * sizeof(Word))));
  // NOLINTEND(modernize-use-using)
  Vector lines[N];
  TORCHOPS_UNROLL
  for (int n = 0; n < N; ++n) {
    Row upper, lower;
    memcpy(&upper, source + n * source_stride, sizeof(Row));
    memcpy(&lower, source + (n + kRows - N) * source_stride, sizeof(Row));
    lines[n] = __builtin_shufflevector(upper, lower, Lane...);
  }
  TORCHOPS_UNROLL
  for (int step = 1; step < N; step *= 2) {
    Vector mixed[N];
    TORCHOPS_UNROLL
    for (int n = 0; n < N / 2; ++n) {
      const Vector a = lines[n], b = lines[n + N / 2];
      mixed[2 * n] =
          __builtin_shufflevector(a, b, Lane / N * N + Lane % N / 2 + Lane % 2 * kRows...);
      mixed[2 * n + 1] =
          __builtin_shufflevector(a, b, Lane / N * N + (Lane % N + N) / 2 + Lane % 2 * kRows...);
    }
    TORCHOPS_UNROLL
    for (int n = 0; n < N; ++n) lines[n] = mixed[n];
  }
  TORCHOPS_UNROLL
  for (int n = 0; n < N; ++n) memcpy(target + n * target_stride, &lines[n], sizeof(Vector));
}

template <int Rows, int Columns, int Bytes, class Word>
TORCHOPS_INLINE void transpose_tile(const Word* source, int64_t source_stride, Word* target,
                                    int64_t target_stride) {
  // Within 16 bytes, every instruction set interleaves two vectors in one step.
  constexpr int N = std::min<int>({16 / sizeof(Word), Rows, Columns});
  if constexpr (N > 1) {
    constexpr int kDown = Bytes > 16 && Rows > N ? 2 * N : N;
    for (int64_t column = 0; column < Columns; column += N) {
      for (int64_t row = 0; row < Rows; row += kDown) {
        transpose_squares<N>(source + row * source_stride + column, source_stride,
                             target + column * target_stride + row, target_stride,
                             std::make_index_sequence<kDown>{});
      }
    }
  } else {
    TORCHOPS_UNROLL
    for (int64_t column = 0; column < Columns; ++column) {
      TORCHOPS_UNROLL
      for (int64_t row = 0; row < Rows; ++row)
        target[column * target_stride + row] = source[row * source_stride + column];
    }
  }
}

// How a side is cut into tasks. The last also takes what would fill no tile.
struct Side {
  int64_t size, length, tasks;

  // Beside a narrow side, a single tile would be too little work.
  Side(int64_t size, int64_t other)
      : size(size),
        length(other < kEdge ? kEdge * kEdge : kEdge),
        tasks(std::max<int64_t>(size / length, 1)) {}

  template <int Size, class Body>
  TORCHOPS_INLINE void each_tile(Int<Size> edge, int64_t task, const Body& body) const {
    each_overlapping_piece(edge, task * length, task + 1 < tasks ? (task + 1) * length : size,
                           body);
  }
};

template <class Word, int Rows, int Columns>
void transpose_tiles(const Transpose& args) {
  const int64_t tasks = Side(args.rows, args.columns).tasks * Side(args.columns, args.rows).tasks;
  parallel_ranges(
      args.batch * tasks, args.rows * args.columns / tasks, [&](int64_t begin, int64_t end) {
        vectorized([&](auto bytes) {
          const Side down(args.rows, args.columns);
          const Side across(args.columns, args.rows);
          for (int64_t task = begin; task < end; ++task) {
            const int64_t matrix = task / tasks;
            const Word* source =
                static_cast<const Word*>(args.source) + matrix * args.source_stride;
            Word* target = static_cast<Word*>(args.target) + matrix * down.size * across.size;
            // The shorter side runs fastest, which keeps the number of memory streams low.
            const int64_t within = task % tasks;
            const bool wide = down.tasks < across.tasks;
            const int64_t top = wide ? within % down.tasks : within / across.tasks;
            const int64_t left = wide ? within / down.tasks : within % across.tasks;
            down.each_tile(
                Int<Rows>{}, top, [&](auto /*size*/, int64_t row) __attribute__((always_inline)) {
                  across.each_tile(Int<Columns>{}, left,
                                   [&](auto /*size*/, int64_t column)
                                       __attribute__((always_inline)) {
                                         transpose_tile<Rows, Columns, decltype(bytes)::value>(
                                             source + row * across.size + column, across.size,
                                             target + column * down.size + row, down.size);
                                       });
                });
          }
        });
      });
}

}  // namespace

void run(Cpu /*device*/, const Transpose& args) {
  with_word(args.element_bytes, [&](auto word) {
    with_piece_size<kEdge>(args.rows, [&](auto rows) {
      with_piece_size<kEdge>(args.columns, [&](auto columns) {
        transpose_tiles<decltype(word), decltype(rows)::value, decltype(columns)::value>(args);
      });
    });
  });
}

}  // namespace torchops
