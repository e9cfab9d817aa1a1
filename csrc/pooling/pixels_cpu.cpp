// Small windows over many channels that come last, on the CPU: one pass over each window's pixels,
// straight from the input.
#include "pooling/pixels_cpu.h"

#include <array>

#include "core/cpu.h"

namespace torchops {
namespace {

constexpr int kMostCells = 9;
constexpr int kLeastChannels = 32;

// A window with fewer than `Cells` cells inside the input repeats its last, to no effect.
template <class T, int Cells>
TORCHOPS_INLINE void reduce_row(const PoolForward& args, int64_t row, uint8_t* unwanted) {
  const auto& height = args.height;
  const auto& width = args.width;
  const int64_t inner = args.inner;
  const int64_t y = row % height.output;
  const T* image = static_cast<const T*>(args.input) + row / height.output * args.input_plane();
  const int first_row = height.first_tap(y);
  const int end_row = height.end_tap(y);
  for (int64_t x = 0; x < width.output; ++x) {
    std::array<const T*, Cells> pixels;
    std::array<int, Cells> cells;
    int count = 0;
    for (int j = first_row, first = width.first_tap(x), end = width.end_tap(x); j < end_row; ++j) {
      for (int k = first; k < end; ++k, ++count) {
        pixels[count] = image + ((height.start(y) + j * height.dilation) * width.input +
                                 width.start(x) + k * width.dilation) *
                                    inner;
        cells[count] = j * width.kernel + k;
      }
    }
    for (; count < Cells; ++count) {
      pixels[count] = pixels[count - 1];
      cells[count] = cells[count - 1];
    }
    const int64_t at = (row * width.output + x) * inner;
    T* output = static_cast<T*>(args.output) + at;
    uint8_t* offsets =
        args.offsets == nullptr ? unwanted : static_cast<uint8_t*>(args.offsets) + at;
    const auto reduce = [](std::array<const T*, Cells> from, std::array<int, Cells> names,
                           T* values, uint8_t* chosen, int64_t channels) {
      const auto reduce_channel = [&](int64_t c) __attribute__((always_inline)) {
        RealOf<T> value = widen(from[0][c]);
        int cell = names[0];
        TORCHOPS_UNROLL
        for (int n = 1; n < Cells; ++n) {
          const RealOf<T> later = widen(from[n][c]);
          const int name = names[n];
          const bool taken = replaces(later, value);
          value = taken ? later : value;
          cell = taken ? name : cell;
        }
        put(values[c], value);
        return cell;
      };
      // A loop that writes bytes takes at least 32 channels at a time.
      const int64_t whole = channels & -int64_t{kLeastChannels};
      TORCHOPS_SIMD
      for (int64_t c = 0; c < whole; ++c) chosen[c] = static_cast<uint8_t>(reduce_channel(c));
      if (whole == channels) return;
      const int64_t rest = greater<int64_t>(channels - whole, kLeastChannels / 2);
      const auto reduce_piece = [&](auto size, int64_t start) __attribute__((always_inline)) {
        const int64_t first = channels - rest + start;
        int found[size];
        TORCHOPS_SIMD
        for (int i = 0; i < decltype(size)::value; ++i) found[i] = reduce_channel(first + i);
        std::copy_n(found, decltype(size)::value, chosen + first);
      };
      each_overlapping_piece(rest, reduce_piece);
    };
    reduce(pixels, cells, output, offsets, inner);
  }
}

}  // namespace

bool try_pixels(const PoolForward& args) {
  // Tiles convert float16 in hardware, which gains more.
  const bool suits = args.inner >= kLeastChannels && args.cells() <= kMostCells &&
                     args.depth.input * args.depth.kernel == 1 &&
                     (args.dtype == DType::float32 || args.dtype == DType::bfloat16);
  if (!suits) return false;
  const auto reduce = [&](auto type) {
    with_bound<4, kMostCells>(args.cells(), [&](auto cells) {
      vectorized_ranges(args.outer * args.height.output, args.width.output * args.inner * cells / 2,
                        [&](int64_t begin, int64_t end) {
                          const PoolForward own = args;
                          std::vector<uint8_t> unwanted(own.offsets == nullptr ? own.inner : 0);
                          for (int64_t row = begin; row < end; ++row)
                            reduce_row<decltype(type), decltype(cells)::value>(own, row,
                                                                               unwanted.data());
                        });
    });
  };
  args.dtype == DType::float32 ? reduce(float{}) : reduce(BFloat16{});
  return true;
}

}  // namespace torchops
