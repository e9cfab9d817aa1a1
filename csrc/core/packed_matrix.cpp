#include "core/packed_matrix.h"

#include "core/cpu.h"
#include "core/math.h"
#include "core/transpose.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace torchops {
namespace {

constexpr int kMostRows = 6;    // whose sums are in registers together
constexpr int kBlockRows = 96;  // that stay in the cache while the panels pass
constexpr int kBlockDepth = 512;

// Two numbers as bfloat16, in the place of one float.
TORCHOPS_INLINE float paired(float first, float second) {
  return bit_cast<float>(uint32_t{narrow<BFloat16>(second).bits} << 16 |
                         narrow<BFloat16>(first).bits);
}

// target[k / 2, i] = the pair from source[k, i], for k < depth and i < count. It may be in place.
TORCHOPS_INLINE void pair_up(const float* source, int64_t line, int64_t depth, int64_t count,
                             float* target, int64_t target_line) {
  for (int64_t k = 0; k < depth; k += 2) {
    const float* second = source + (k + 1 < depth ? k + 1 : k) * line;
    TORCHOPS_SIMD
    for (int64_t i = 0; i < count; ++i)
      target[k / 2 * target_line + i] =
          paired(source[k * line + i], either(k + 1 < depth, second[i], 0.0F));
  }
}

// The same along one row.
TORCHOPS_INLINE void pair_along(const float* source, int64_t depth, float* target) {
  TORCHOPS_SIMD
  for (int64_t k = 0; k < depth / 2; ++k) target[k] = paired(source[2 * k], source[2 * k + 1]);
  if (depth % 2 != 0) target[depth / 2] = paired(source[depth - 1], 0);
}

struct PlainProducts {
  template <class Vector, class R>
  TORCHOPS_INLINE void operator()(Vector& sums, R factor, const Vector& line) const {
    sums += factor * line;
  }
};

#ifdef __x86_64__
// The gain was measured on AMD's processors alone.
bool gains_from_pairs() {
  return instruction_set() == InstructionSet::avx512 && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_is("amd");
}

struct PairedProducts {
  using Vector = Simd<float, 64>::Vector;

  __attribute__((target("avx512f,avx512bf16"))) void operator()(Vector& sums, float factor,
                                                                const Vector& line) const {
    sums = _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_ps(factor), (__m512bh)line);
  }
};

template <class Body>
__attribute__((flatten, target("avx512f,avx512bf16"))) void run_paired(const Body& body) {
  body();
}
#else
bool gains_from_pairs() { return false; }
#endif

// A few rows of the factor, and the part of the result that they make with one panel.
template <class R>
struct Tile {
  static constexpr int kPanel = PackedMatrix<R>::kPanel;

  const R* factor;
  int64_t row_stride, depth_stride;
  R* result;
  int64_t result_stride;
  int columns;
  bool accumulate, in_pairs;

  void multiply(int rows, const R* panel, int64_t depth) const {
    const int unit = instruction_set() == InstructionSet::avx512 ? kPanel / 4 : kPanel;
    if (columns % unit == 0) return multiply_whole(rows, panel, depth);
    R sums[kMostRows][kPanel];
    Tile{factor, row_stride, depth_stride, sums[0], kPanel, columns, false, in_pairs}
        .multiply_whole(rows, panel, depth);
    for (int i = 0; i < rows; ++i) {
      R* target = result + i * result_stride;
      for (int j = 0; j < columns; ++j)
        target[j] = accumulate ? target[j] + sums[i][j] : sums[i][j];
    }
  }

  // Each height is a function of its own, or the compiler runs out of registers.
  void multiply_whole(int rows, const R* panel, int64_t depth) const {
    with_bound<1, 2, 3, 4, 5, kMostRows>(rows, [&](auto height) {
      constexpr int kRows = height;
#ifdef __x86_64__
      // A panel is four of these vectors, of which the last panel may need fewer.
      if (instruction_set() == InstructionSet::avx512) {
        return with_bound<1, 2, 3, 4>(ceil_div(columns, kPanel / 4), [&](auto vectors) {
          const auto with = [&](auto products) __attribute__((always_inline)) {
            multiply_in_registers<64, kRows, decltype(vectors)::value>(panel, depth, products);
          };
          if constexpr (std::is_same_v<R, float>) {
            if (in_pairs) return run_paired([&] { with(PairedProducts{}); });
          }
          detail::run_avx512([&](auto /*bytes*/) { with(PlainProducts{}); });
        });
      }
#endif
      vectorized([&](auto bytes) {
        constexpr int kVectors = kRows == 1 ? 8 : kRows == 2 ? 4 : 2;
        if constexpr (bytes < 64)
          multiply_in_registers<decltype(bytes)::value, kRows, kVectors>(panel, depth,
                                                                         PlainProducts{});
      });
    });
  }

  template <int Bytes, int Rows, int Vectors, class Products>
  TORCHOPS_INLINE void multiply_in_registers(const R* panel, int64_t depth, Products add) const {
    using Lanes = Simd<R, Bytes>;
    for (int first = 0; first < columns; first += Vectors * Lanes::lanes) {
      const auto target = [&](int i, int v) {
        return result + i * result_stride + first + v * Lanes::lanes;
      };
      typename Lanes::Vector sums[Rows][Vectors];
      TORCHOPS_UNROLL
      for (int i = 0; i < Rows; ++i) {
        TORCHOPS_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          sums[i][v] = typename Lanes::Vector{};
          __builtin_prefetch(target(i, v), 1);
        }
      }
      const R* lines = panel + first;
      const R* factors = factor;
      for (int64_t k = 0; k < depth; ++k, lines += kPanel, factors += depth_stride) {
        typename Lanes::Vector line[Vectors];
        TORCHOPS_UNROLL
        for (int v = 0; v < Vectors; ++v) line[v] = Lanes::load(lines + v * Lanes::lanes);
        TORCHOPS_UNROLL
        for (int i = 0; i < Rows; ++i) {
          TORCHOPS_UNROLL
          for (int v = 0; v < Vectors; ++v) add(sums[i][v], factors[i * row_stride], line[v]);
        }
      }
      const Tile tile = *this;  // which the stores cannot be thought to change
      TORCHOPS_UNROLL
      for (int i = 0; i < Rows; ++i) {
        TORCHOPS_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          R* place = tile.result + i * tile.result_stride + first + v * Lanes::lanes;
          Lanes::store(place, tile.accumulate ? sums[i][v] + Lanes::load(place) : sums[i][v]);
        }
      }
    }
  }
};

}  // namespace

template <class R>
PackedMatrix<R>::PackedMatrix(const Matrices& matrix, int64_t depth, int64_t columns, bool rounded)
    : in_pairs_(rounded && std::is_same_v<R, float> && gains_from_pairs()),
      depth_(depth),
      columns_(columns),
      panels_(ceil_div(columns, kPanel)),
      lines_(new Line[depth * panels_]) {
  constexpr int kTogether = 16;  // lines that are filled from one cache line of each column
  const R* data = static_cast<const R*>(matrix.data);
  parallel_ranges(panels_, depth * kPanel, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const int64_t first = panel * kPanel;
      const int64_t count = lesser<int64_t>(kPanel, columns - first);
      Line* lines = lines_.get() + panel * depth;
      if (count < kPanel) std::fill_n(lines, depth, Line{});
      const bool by_tiles = matrix.transposed && count == kPanel && matrix.line_stride == depth;
      if (by_tiles) run(Cpu{}, Transpose{sizeof(R), 1, kPanel, depth, data + first * depth, lines});
      for (int64_t start = 0; start < depth && !by_tiles; start += kTogether) {
        const int64_t stop = lesser(start + kTogether, depth);
        for (int64_t k = start; k < stop && !matrix.transposed; ++k)
          std::copy_n(data + k * matrix.line_stride + first, count, lines[k].at);
        for (int64_t i = 0; i < count && matrix.transposed; ++i) {
          for (int64_t k = start; k < stop; ++k)
            lines[k].at[i] = data[(first + i) * matrix.line_stride + k];
        }
      }
      if constexpr (std::is_same_v<R, float>) {
        if (in_pairs_)
          vectorized([&](auto /*bytes*/) {
            pair_up(lines->at, kPanel, depth, kPanel, lines->at, kPanel);
          });
      }
    }
  });
}

// Copies `count` rows of the factor, keeping their orientation.
template <class R>
void PackedMatrix<R>::gather(const Matrices& block, int count, R* target) const {
  const R* source = static_cast<const R*>(block.data);
  if constexpr (std::is_same_v<R, float>) {
    if (in_pairs_) {
      return vectorized([&](auto /*bytes*/) {
        if (block.transposed)
          return pair_up(source, block.line_stride, depth_, count, target, kBlockRows);
        for (int row = 0; row < count; ++row)
          pair_along(source + row * block.line_stride, depth_, target + row * words());
      });
    }
  }
  for (int64_t k = 0; k < depth_; ++k)
    std::copy_n(source + k * block.line_stride, count, target + k * kBlockRows);
}

template <class R>
void PackedMatrix<R>::multiply(const Matrices& factor, int64_t rows, const Matrices& result,
                               bool accumulate) const {
  const int64_t cost = depth_ * kPanel * (lesser<int64_t>(rows, kBlockRows) + 16) / 128;
  parallel_ranges(ceil_div(rows, kBlockRows) * panels_, cost, [&](int64_t begin, int64_t end) {
    // A transposed block is gathered, since its lines may all fall in one set of the cache.
    const bool gathers = factor.transposed || in_pairs_;
    const std::unique_ptr<R[]> gathered(gathers ? new R[words() * kBlockRows] : nullptr);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / panels_ * kBlockRows;
      const int64_t column = task % panels_ * kPanel;
      const int count = static_cast<int>(lesser<int64_t>(kBlockRows, rows - first));
      const Matrices block = factor.from(first, 0, kDTypeOf<R>);
      if (gathers && (task == begin || column == 0)) gather(block, count, gathered.get());
      Tile<R> tile{gathers ? gathered.get() : static_cast<const R*>(block.data),
                   factor.transposed ? 1
                   : in_pairs_       ? words()
                                     : factor.line_stride,
                   factor.transposed ? kBlockRows : 1,
                   static_cast<R*>(result.from(first, column, kDTypeOf<R>).writable()),
                   result.line_stride,
                   static_cast<int>(lesser<int64_t>(kPanel, columns_ - column)),
                   accumulate,
                   in_pairs_};
      for (int left = count, tiles = ceil_div(count, kMostRows); tiles > 0; --tiles) {
        const int height = ceil_div(left, tiles);
        tile.multiply(height, lines_[task % panels_ * depth_].at, words());
        tile.factor += height * tile.row_stride;
        tile.result += height * tile.result_stride;
        left -= height;
      }
    }
  });
}

template class PackedMatrix<float>;
template class PackedMatrix<double>;

void multiply_packed(const MatrixProduct& product) {
  const int64_t share = ceil_div(product.depth, ceil_div(product.depth, kBlockDepth));
  with_real(product.dtype, [&](auto real) {
    for (int64_t first = 0; first < product.depth; first += share) {
      const PackedMatrix<decltype(real)> packed(product.b.from(first, 0, product.dtype),
                                                lesser(share, product.depth - first),
                                                product.columns, product.rounded);
      packed.multiply(product.a.from(0, first, product.dtype), product.rows, product.c,
                      product.accumulate || first > 0);
    }
  });
}

}  // namespace torchops
