#include "core/cpu.h"
#include "core/transpose.h"

namespace torchops {
namespace {

constexpr int kEdge = 16;

// With constant sizes, the compiler turns this into shuffles.
template <int Rows, int Columns, class Word>
TORCHOPS_INLINE void transpose_tile(const Word* source, int64_t source_stride, Word* target,
                                    int64_t target_stride) {
  if constexpr (Rows * Columns <= 32 && sizeof(Word) > 2) {  // too few to repay shuffles
    TORCHOPS_UNROLL
    for (int64_t column = 0; column < Columns; ++column) {
      TORCHOPS_UNROLL
      for (int64_t row = 0; row < Rows; ++row)
        target[column * target_stride + row] = source[row * source_stride + column];
    }
    return;
  }
  Word tile[Rows * Columns];
  Word turned[Rows * Columns];
  for (int64_t row = 0; row < Rows; ++row) {
    memcpy(tile + row * Columns, source + row * source_stride, sizeof(Word) * Columns);
  }
  TORCHOPS_SIMD
  for (int64_t row = 0; row < Rows; ++row) {
    TORCHOPS_UNROLL
    for (int64_t column = 0; column < Columns; ++column)
      turned[column * Rows + row] = tile[row * Columns + column];
  }
  for (int64_t column = 0; column < Columns; ++column) {
    memcpy(target + column * target_stride, turned + column * Rows, sizeof(Word) * Rows);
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
  vectorized_ranges(
      args.batch * tasks, args.rows * args.columns / tasks, [&](int64_t begin, int64_t end) {
        const Side down(args.rows, args.columns);
        const Side across(args.columns, args.rows);
        for (int64_t task = begin; task < end; ++task) {
          const int64_t matrix = task / tasks;
          const Word* source = static_cast<const Word*>(args.source) + matrix * args.source_stride;
          Word* target = static_cast<Word*>(args.target) + matrix * down.size * across.size;
          // The shorter side runs fastest, which keeps the number of memory streams low.
          const int64_t within = task % tasks;
          const bool wide = down.tasks < across.tasks;
          const int64_t top = wide ? within % down.tasks : within / across.tasks;
          const int64_t left = wide ? within / down.tasks : within % across.tasks;
          down.each_tile(
              Int<Rows>{}, top, [&](auto /*size*/, int64_t row) __attribute__((always_inline)) {
                across.each_tile(Int<Columns>{}, left,
                                 [&](auto /*size*/, int64_t column) __attribute__((always_inline)) {
                                   transpose_tile<Rows, Columns>(
                                       source + row * across.size + column, across.size,
                                       target + column * down.size + row, down.size);
                                 });
              });
        }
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
