#include "core/cpu.h"
#include "core/transpose.h"

namespace torchops {
namespace {

constexpr int64_t kEdge = 16;

// With constant sizes, the compiler turns this into shuffles.
template <class Word>
TORCHOPS_INLINE void transpose_whole_tile(const Word* source, int64_t source_stride, Word* target,
                                          int64_t target_stride) {
  Word tile[kEdge * kEdge];
  Word turned[kEdge * kEdge];
  for (int64_t row = 0; row < kEdge; ++row) {
    memcpy(tile + row * kEdge, source + row * source_stride, sizeof(Word) * kEdge);
  }
  TORCHOPS_SIMD
  for (int64_t row = 0; row < kEdge; ++row) {
    TORCHOPS_UNROLL
    for (int64_t column = 0; column < kEdge; ++column)
      turned[column * kEdge + row] = tile[row * kEdge + column];
  }
  for (int64_t column = 0; column < kEdge; ++column) {
    memcpy(target + column * target_stride, turned + column * kEdge, sizeof(Word) * kEdge);
  }
}

}  // namespace

void run(Cpu /*device*/, const Transpose& args) {
  const int64_t down = ceil_div(args.rows, kEdge);
  const int64_t across = ceil_div(args.columns, kEdge);
  with_word(args.element_bytes, [&](auto word) {
    using Word = decltype(word);
    vectorized_ranges(args.batch * down * across, kEdge * kEdge, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        // The shorter side runs fastest, which keeps the number of memory streams low.
        const int64_t within = tile % (down * across);
        const int64_t top = (down < across ? within % down : within / across) * kEdge;
        const int64_t left = (down < across ? within / down : within % across) * kEdge;
        const int64_t base = tile / (down * across) * args.rows * args.columns;
        const Word* source =
            static_cast<const Word*>(args.source) + base + top * args.columns + left;
        Word* target = static_cast<Word*>(args.target) + base + left * args.rows + top;
        const int64_t rows = std::min(kEdge, args.rows - top);
        const int64_t columns = std::min(kEdge, args.columns - left);
        if (rows == kEdge && columns == kEdge) {
          transpose_whole_tile(source, args.columns, target, args.rows);
          continue;
        }
        for (int64_t column = 0; column < columns; ++column) {
          for (int64_t row = 0; row < rows; ++row)
            target[column * args.rows + row] = source[row * args.columns + column];
        }
      }
    });
  });
}

}  // namespace torchops
