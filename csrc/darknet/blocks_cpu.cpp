// Rows go in overlapping pieces of a constant size, which is chosen once for all of them.
#include "core/lanes.h"
#include "darknet/blocks.h"

namespace torchops {
namespace {

// Maps rows of the coarse grid, and the `stride` rows of the fine grid that each stands for.
template <class T, int Bytes>
class BlockRows {
  using R = RealOf<T>;
  using Word = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
  static constexpr int kLanes = kPieceLanes<R, Bytes>;
  static constexpr int64_t kLongRun = 512 / sizeof(T);  // is best written from end to end

 public:
  TORCHOPS_INLINE BlockRows(const Blocks& args, int64_t begin, int64_t end)
      : args_(args), begin_(begin), end_(end), scale_(static_cast<R>(args.scale)) {}

  // Pieces run along the channels.
  TORCHOPS_INLINE void map_pixels() const {
    const bool copies = args_.period > 0;
    with_piece_size<kLanes>(
        args_.inner * (copies ? args_.stride : 1), [&](auto size) __attribute__((always_inline)) {
          constexpr int N = decltype(size)::value;
          if (copies) return reorder_pixels<N>();
          if (args_.to_fine)
            return args_.stride == 2 ? repeat_pixels<N>(Int<2>{}) : repeat_pixels<N>(args_.stride);
          args_.stride == 2 ? sum_four_pixels<N>() : sum_pixels<N>();
        });
  }

  // Pieces run along x. A constant stride turns their interleaving into shuffles.
  TORCHOPS_INLINE void map_planes() const {
    with_stride([&](auto stride) __attribute__((always_inline)) {
      with_piece_size<kLanes>(args_.width, [&](auto size) __attribute__((always_inline)) {
        constexpr int N = decltype(size)::value;
        if (args_.to_fine) {
          each_row([&](const T* coarse, T* fine) __attribute__((always_inline)) {
            const bool repeats = args_.period == 0 && line() >= kLongRun;
            for (int dy = 0; dy < (repeats ? 1 : stride); ++dy)
              spread_line<N>(stride, coarse + dy * stride * args_.period, fine + dy * line());
            if (repeats) repeat_line(fine);
          });
        } else if (args_.period > 0) {
          each_row([&](T* coarse, const T* fine) __attribute__((always_inline)) {
            for (int dy = 0; dy < stride; ++dy)
              collect_line<N>(stride, coarse + dy * stride * args_.period, fine + dy * line());
          });
        } else {
          each_row([&](T* coarse, const T* fine) __attribute__((always_inline)) {
            each_piece<N>(args_.width, [&](int64_t x) __attribute__((always_inline)) {
              sum_blocks<N>(stride, coarse + x, fine + x * stride);
            });
          });
        }
      });
    });
  }

 private:
  // The places of a block's row that one loop takes.
  template <class Stride>
  static constexpr int kPlaces = [] {
    if constexpr (std::is_integral_v<Stride>)
      return 1;
    else
      return Stride::value;
  }();

  // Calls body(stride), which is a constant if it is a usual one.
  template <class Body>
  TORCHOPS_INLINE void with_stride(const Body& body) const {
    const int stride = args_.stride;
    stride == 2   ? body(Int<2>{})
    : stride == 3 ? body(Int<3>{})
    : stride == 4 ? body(Int<4>{})
                  : body(stride);
  }

  TORCHOPS_INLINE int64_t line() const { return args_.width * args_.inner * args_.stride; }

  // Calls body(coarse row, first fine row).
  template <class Body>
  TORCHOPS_INLINE void each_row(const Body& body) const {
    const int64_t count = args_.width * args_.inner;
    const int64_t places = int64_t{args_.stride} * args_.stride;
    T* source = static_cast<T*>(const_cast<void*>(args_.source));
    T* target = static_cast<T*>(args_.target);
    T* coarse = args_.to_fine ? source : target;
    T* fine = args_.to_fine ? target : source;
    // The cells in the periods before a row's, which have copies.
    int64_t copied = args_.period == 0 ? 0 : begin_ * count / args_.period * args_.period;
    for (int64_t first = begin_ * count; first < end_ * count; first += count) {
      if (args_.period > 0 && first >= copied + args_.period) copied = first;
      body(coarse + first + copied * (places - 1), fine + first * places);
    }
  }

  template <int N, class Body>
  static TORCHOPS_INLINE void each_piece(int64_t count, const Body& body) {
    each_overlapping_piece(Int<N>{}, 0, count,
                           [&](auto /*size*/, int64_t first)
                               __attribute__((always_inline)) { body(first); });
  }

  TORCHOPS_INLINE void repeat_line(T* fine) const {
    for (int dy = 1; dy < args_.stride; ++dy) std::copy_n(fine, line(), fine + dy * line());
  }

  template <int N>
  static TORCHOPS_INLINE void add(const T* source, R* sums) {
    R values[N];
    convert_lanes<N>(Int<Bytes>{}, source, values);
    TORCHOPS_SIMD
    for (int i = 0; i < N; ++i) sums[i] += values[i];
  }

  template <int N>
  TORCHOPS_INLINE void put_scaled(R* values, T* target) const {
    TORCHOPS_SIMD
    for (int i = 0; i < N; ++i) values[i] *= scale_;
    convert_lanes<N>(Int<Bytes>{}, values, target);
  }

  // Between elements, or their bits.
  template <int N>
  TORCHOPS_INLINE void move(const void* source, void* target) const {
    if (scale_ == 1) return static_cast<void>(memcpy(target, source, N * sizeof(T)));
    T cells[N];
    memcpy(cells, source, sizeof(cells));
    R values[N];
    convert_lanes<N>(Int<Bytes>{}, cells, values);
    put_scaled<N>(values, cells);
    memcpy(target, cells, sizeof(cells));
  }

  template <int N>
  TORCHOPS_INLINE void move_run(const T* source, T* target, int64_t count) const {
    each_piece<N>(
        count, [&](int64_t i) __attribute__((always_inline)) { move<N>(source + i, target + i); });
  }

  // The places of a block's row are adjacent on both sides, and move as one. The target is written
  // in order.
  template <int N>
  TORCHOPS_INLINE void reorder_pixels() const {
    const int64_t across = args_.stride * args_.inner;
    const int64_t outer = args_.to_fine ? args_.stride : args_.width;
    const int64_t middle = args_.to_fine ? args_.width : args_.stride;
    each_row([&](T* coarse, T* fine) __attribute__((always_inline)) {
      const T* source = args_.to_fine ? coarse : fine;
      T* target = args_.to_fine ? fine : coarse;
      for (int64_t i = 0; i < outer; ++i) {
        for (int64_t j = 0; j < middle; ++j, target += across)
          move_run<N>(source + (j * outer + i) * across, target, across);
      }
    });
  }

  template <int N, class Stride>
  TORCHOPS_INLINE void repeat_pixels(Stride stride) const {
    const int64_t inner = args_.inner;
    each_row([&](const T* coarse, T* fine) __attribute__((always_inline)) {
      for (int64_t at = 0; at < args_.width * inner; at += inner) {
        T* block = fine + at * stride;
        if (N == kLanes && inner >= kLongRun) {
          for (int dx = 0; dx < stride; ++dx) move_run<N>(coarse + at, block + dx * inner, inner);
          continue;
        }
        each_piece<N>(inner, [&](int64_t c) __attribute__((always_inline)) {
          Word cells[N];
          move<N>(coarse + at + c, cells);
          for (int dx = 0; dx < stride; ++dx) memcpy(block + dx * inner + c, cells, sizeof(cells));
        });
      }
      repeat_line(fine);
    });
  }

  template <int N>
  TORCHOPS_INLINE void sum_four_pixels() const {
    const int64_t inner = args_.inner;
    each_row([&](T* coarse, const T* fine) __attribute__((always_inline)) {
      for (int64_t x = 0; x < args_.width; ++x, coarse += inner, fine += 2 * inner) {
        each_piece<N>(inner, [&](int64_t c) __attribute__((always_inline)) {
          R sums[N];
          convert_lanes<N>(Int<Bytes>{}, fine + c, sums);
          for (const int64_t place : {inner, line(), line() + inner})
            add<N>(fine + place + c, sums);
          put_scaled<N>(sums, coarse + c);
        });
      }
    });
  }

  // Memory is slow to serve all the pixels of a larger block at once, so lines are read in order.
  // Each piece has its own sums.
  template <int N>
  TORCHOPS_INLINE void sum_pixels() const {
    const int64_t inner = args_.inner;
    const int64_t pitch = round_up(inner, N);
    Scratch<R, 4096> sums;
    sums.resize(args_.width * pitch);
    const auto each_sum = [&](int places, const auto& body) __attribute__((always_inline)) {
      for (int64_t x = 0, at = 0; x < args_.width; ++x) {
        for (int dx = 0; dx < places; ++dx, at += inner) {
          for (int64_t c = 0; c < pitch; c += N)
            body(at + lesser(c, inner - N), sums.data() + x * pitch + c);
        }
      }
    };
    each_row([&](T* coarse, const T* fine) __attribute__((always_inline)) {
      std::fill_n(sums.data(), sums.capacity(), 0);
      for (int dy = 0; dy < args_.stride; ++dy, fine += line())
        each_sum(args_.stride, [&](int64_t at, R* own)
                                   __attribute__((always_inline)) { add<N>(fine + at, own); });
      each_sum(1, [&](int64_t at, R* own)
                      __attribute__((always_inline)) { put_scaled<N>(own, coarse + at); });
    });
  }

  template <int N, class Stride>
  TORCHOPS_INLINE void spread_line(Stride stride, const T* coarse, T* fine) const {
    constexpr int P = kPlaces<Stride>;
    each_piece<N>(args_.width, [&](int64_t x) __attribute__((always_inline)) {
      for (int dx = 0; dx < stride; dx += P) {
        Word cells[P][N];
        TORCHOPS_UNROLL
        for (int n = 0; n < P; ++n) move<N>(coarse + (dx + n) * args_.period + x, cells[n]);
        Word* words = reinterpret_cast<Word*>(fine) + x * stride + dx;
        TORCHOPS_SIMD
        for (int i = 0; i < N; ++i) {
          TORCHOPS_UNROLL
          for (int n = 0; n < P; ++n) words[i * stride + n] = cells[n][i];
        }
      }
    });
  }

  template <int N, class Stride>
  TORCHOPS_INLINE void collect_line(Stride stride, T* coarse, const T* fine) const {
    constexpr int P = kPlaces<Stride>;
    each_piece<N>(args_.width, [&](int64_t x) __attribute__((always_inline)) {
      for (int dx = 0; dx < stride; dx += P) {
        Word cells[P][N];
        const Word* words = reinterpret_cast<const Word*>(fine) + x * stride + dx;
        TORCHOPS_SIMD
        for (int i = 0; i < N; ++i) {
          TORCHOPS_UNROLL
          for (int n = 0; n < P; ++n) cells[n][i] = words[i * stride + n];
        }
        TORCHOPS_UNROLL
        for (int n = 0; n < P; ++n) move<N>(cells[n], coarse + (dx + n) * args_.period + x);
      }
    });
  }

  // Down the columns of N blocks, and then across.
  template <int N, class Stride>
  TORCHOPS_INLINE void sum_blocks(Stride stride, T* coarse, const T* fine) const {
    constexpr int P = kPlaces<Stride>;
    R sums[N] = {};
    for (int part = 0; part < stride; part += P) {
      R columns[P * N] = {};
      for (int dy = 0; dy < stride; ++dy) {
        TORCHOPS_UNROLL
        for (int n = 0; n < P; ++n) add<N>(fine + dy * line() + (part + n) * N, columns + n * N);
      }
      if constexpr (P == 1) {
        for (int i = 0, block = part * N / stride, next = (block + 1) * stride - part * N; i < N;
             ++i) {
          if (i == next) {
            ++block;
            next += stride;
          }
          sums[block] += columns[i];
        }
      } else {
        TORCHOPS_SIMD
        for (int i = 0; i < N; ++i) {
          TORCHOPS_UNROLL
          for (int n = 0; n < P; ++n) sums[i] += columns[i * P + n];
        }
      }
    }
    put_scaled<N>(sums, coarse);
  }

  Blocks args_;
  int64_t begin_, end_;
  R scale_;
};

template <class T>
void map_rows(const Blocks& args, int64_t begin, int64_t end) {
  const auto rows = [&](auto bytes) {
    return BlockRows<T, decltype(bytes)::value>(args, begin, end);
  };
  if (args.inner > 1) return vectorized([&](auto bytes) { rows(bytes).map_pixels(); });
  vectorized([&](auto bytes) { rows(bytes).map_planes(); });
}

}  // namespace

void run(Cpu /*device*/, const Blocks& args) {
  const int64_t cost = args.width * args.inner * args.stride * args.stride;
  parallel_ranges(args.rows, cost, [&](int64_t begin, int64_t end) {
    with_storage(args.dtype, [&](auto type) { map_rows<decltype(type)>(args, begin, end); });
  });
}

}  // namespace torchops
