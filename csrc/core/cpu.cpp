#include "core/cpu.h"

#include "core/lanes.h"

namespace torchops {
namespace {

template <class From, class To>
void convert_run(const From* source, To* target, int64_t count) {
  if constexpr (std::is_same_v<From, To>) {
    memcpy(target, source, count * sizeof(To));
  } else {
    vectorized([=](auto bytes) {
      each_overlapping_piece(count, [=](auto size, int64_t first) __attribute__((always_inline)) {
        convert_lanes<decltype(size)::value>(bytes, source + first, target + first);
      });
    });
  }
}

template <class From, class To>
TORCHOPS_INLINE void assign(To& target, const From& source) {
  put(target, widen(source));
}

TORCHOPS_INLINE void assign(Half& target, const Half& source) { target.bits = source.bits; }

// A row's last piece overlaps the one before it, so that every piece is a whole vector.
template <class From, class To>
void convert_rows(const From* source, int64_t source_stride, To* target, int64_t target_stride,
                  int64_t rows, int64_t width) {
  with_piece_size(width, [&](auto piece) {
    vectorized([=](auto bytes) {
      for (int64_t row = 0; row < rows; ++row) {
        each_overlapping_piece(piece, 0, width, [=](auto size, int64_t first) {
          const From* from = source + row * source_stride + first;
          To* to = target + row * target_stride + first;
          if constexpr (std::is_same_v<From, To>) {
            memcpy(to, from, size * sizeof(To));
          } else {
            convert_lanes<decltype(size)::value>(bytes, from, to);
          }
        });
      }
    });
  });
}

template <class From, class To>
void gather_spaced(const SpacedRows& run, const From* source, To* target) {
  vectorized([=](auto /*bytes*/) {
    const auto gather = [=](auto step) {
      for (int64_t row = 0; row < run.rows; ++row) {
        TORCHOPS_SIMD
        for (int64_t i = 0; i < run.width; ++i)
          assign(target[row * run.width + i], source[row * run.stride + i * step]);
      }
    };
    run.step == 0 ? gather(Int<0>{}) : run.step == 2 ? gather(Int<2>{}) : gather(run.step);
  });
}

// Moves a whole vector for each row, whose excess the next rows overwrite. The last rows have
// nothing after them, so this returns how many it did.
template <class From, class To>
int64_t gather_narrow_rows(const SpacedRows& run, const From* source, To* target) {
  constexpr int kWidest = 64 / sizeof(RealOf<To>);
  if (run.width >= kWidest || run.stride < run.width) return 0;
  int64_t rows = 0;
  with_bound<kWidest / 4, kWidest / 2, kWidest>(static_cast<int>(run.width), [&](auto size) {
    constexpr int kPiece = size;
    rows = std::max<int64_t>(run.rows - ceil_div(kPiece - run.width, run.width), 0);
    vectorized([=](auto /*bytes*/) {
      const From* from = source;
      To* to = target;
      const int64_t stride = run.stride, width = run.width;
      for (int64_t left = rows; left > 0; --left, from += stride, to += width) {
        // With TORCHOPS_SIMD, GCC would interleave the stores of two rows.
        To piece[kPiece];
        for (int i = 0; i < kPiece; ++i) assign(piece[i], from[i]);
        memcpy(to, piece, sizeof(piece));
      }
    });
  });
  return rows;
}

template <class From, class To>
void gather_rows(const SpacedRows& run, const From* source, To* target) {
  // Only a dense run of float16 is converted in hardware.
  constexpr int64_t kMostHalves = 2048;
  if constexpr (std::is_same_v<void(From, To), void(Half, float)>) {
    if (run.size() <= kMostHalves) {
      Half dense[kMostHalves];
      gather_rows(run, source, dense);
      return convert_run(dense, target, run.size());
    }
  }
  if (run.step != 1) return gather_spaced(run, source, target);
  const int64_t done = gather_narrow_rows(run, source, target);
  convert_rows(source + done * run.stride, run.stride, target + done * run.width, run.width,
               run.rows - done, run.width);
}

template <class R>
void convert_from(const void* source, DType dtype, R* target, int64_t count) {
  if (dtype == DType::boolean) {
    const auto* flags = static_cast<const uint8_t*>(source);
    std::transform(flags, flags + count, target, [](uint8_t flag) { return R(flag != 0); });
    return;
  }
  with_storage(dtype, [&](auto type) {
    convert_run(static_cast<const decltype(type)*>(source), target, count);
  });
}

template <class R>
void convert_to(const R* source, void* target, DType dtype, int64_t count) {
  with_storage(
      dtype, [&](auto type) { convert_run(source, static_cast<decltype(type)*>(target), count); });
}

}  // namespace

template <class R>
void SpacedRows::gather(const void* source, DType dtype, R* target) const {
  with_storage(dtype, [&](auto type) {
    if constexpr (std::is_same_v<RealOf<decltype(type)>, R>) {
      gather_rows(*this, static_cast<const decltype(type)*>(source), target);
    }
  });
}

template <class R>
void SpacedRows::scatter(const R* source, void* target, DType dtype) const {
  with_storage(dtype, [&](auto type) {
    if constexpr (std::is_same_v<RealOf<decltype(type)>, R>)
      convert_rows(source, width, static_cast<decltype(type)*>(target), stride, rows, width);
  });
}

template void SpacedRows::gather(const void*, DType, float*) const;
template void SpacedRows::gather(const void*, DType, double*) const;
template void SpacedRows::scatter(const float*, void*, DType) const;
template void SpacedRows::scatter(const double*, void*, DType) const;

void convert(const void* source, DType dtype, float* target, int64_t count) {
  convert_from(source, dtype, target, count);
}

void convert(const void* source, DType dtype, double* target, int64_t count) {
  convert_from(source, dtype, target, count);
}

void convert(const float* source, void* target, DType dtype, int64_t count) {
  convert_to(source, target, dtype, count);
}

void convert(const double* source, void* target, DType dtype, int64_t count) {
  convert_to(source, target, dtype, count);
}

}  // namespace torchops
