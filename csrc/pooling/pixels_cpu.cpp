// Windows that overlap little, over many channels that come last, on the CPU: one pass over each
// window's pixels, straight from the input.
#include "pooling/pixels_cpu.h"

#include <utility>

#include "core/cpu.h"

namespace torchops {
namespace {

constexpr int kMostCells = 9;  // of one loop
constexpr int kByteLanes = 32, kLeastChannels = 16;

// How values are compared. 16-bit ones become integers in the same order, with NaN above all, of
// which a vector holds twice as many as of reals.
template <class T, bool Narrow = sizeof(T) == 2>
struct Order {
  using Value = T;
  using Cell = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

  static TORCHOPS_INLINE T rank(T value) { return value; }
  static TORCHOPS_INLINE bool is_replaced(T best, T later) { return replaces(later, best); }
};

template <class T>
struct Order<T, true> {
  using Value = int16_t;
  using Cell = int16_t;

  static TORCHOPS_INLINE int16_t rank(Value bits) {
    constexpr int16_t kInfinity = std::is_same_v<T, Half> ? 0x7c00 : 0x7f80;
    const auto size = static_cast<int16_t>(bits & INT16_MAX);
    const auto ordered = static_cast<int16_t>(bits < 0 ? -size : size);
    return size > kInfinity ? int16_t{INT16_MAX} : ordered;
  }

  static TORCHOPS_INLINE bool is_replaced(int16_t best, int16_t later) {
    return later > lesser(best, int16_t{INT16_MAX - 1});
  }
};

// Some of a window's cells, and how far each lies from its corner. A short group repeats its last,
// to no effect.
template <class T, int Cells>
struct Group {
  int64_t distances[Cells];
  typename Order<T>::Cell cells[Cells];
};

// With `Resumed`, the results hold the maxima of the window's earlier cells.
template <class T, bool Resumed, int Cells>
TORCHOPS_INLINE void reduce_group(const Group<T, Cells> group,
                                  const typename Order<T>::Value* image, int64_t corner,
                                  typename Order<T>::Value* values, uint8_t* chosen,
                                  int64_t channels) {
  using Cell = typename Order<T>::Cell;
  const auto reduce_channel = [&](int64_t c, Cell earlier) __attribute__((always_inline)) {
    auto value = Resumed ? values[c] : image[corner + group.distances[0] + c];
    auto best = Order<T>::rank(value);
    Cell cell = Resumed ? earlier : group.cells[0];
    TORCHOPS_UNROLL
    for (int n = Resumed ? 0 : 1; n < Cells; ++n) {
      const auto later = image[corner + group.distances[n] + c];
      const Cell name = group.cells[n];
      const auto rank = Order<T>::rank(later);
      const bool taken = Order<T>::is_replaced(best, rank);
      best = taken ? rank : best;
      value = taken ? later : value;
      cell = taken ? name : cell;
    }
    values[c] = value;
    return cell;
  };
  // A loop that writes bytes takes at least 32 channels at a time.
  const int64_t whole = channels & -int64_t{kByteLanes};
  TORCHOPS_SIMD
  for (int64_t c = 0; c < whole; ++c)
    chosen[c] = static_cast<uint8_t>(reduce_channel(c, chosen[c]));
  each_overlapping_piece(Int<kLeastChannels>{}, whole, channels,
                         [&](auto /*size*/, int64_t first) __attribute__((always_inline)) {
                           Cell found[kLeastChannels] = {};
                           if (Resumed) std::copy_n(chosen + first, kLeastChannels, found);
                           TORCHOPS_SIMD
                           for (int i = 0; i < kLeastChannels; ++i)
                             found[i] = reduce_channel(first + i, found[i]);
                           std::copy_n(found, kLeastChannels, chosen + first);
                         });
}

template <class T, int Cells>
TORCHOPS_INLINE void reduce_row(const PoolForward& args, int64_t row, uint8_t* unwanted) {
  using Value = typename Order<T>::Value;
  const int64_t y = row % args.height.output;
  const int64_t z = row / args.height.output % args.depth.output;
  const Value* image = static_cast<const Value*>(args.input) +
                       row / args.height.output / args.depth.output * args.input_plane();
  const auto& width = args.width;
  Group<T, Cells> groups[ceil_div(kMostByteCells, kMostCells)];
  int count = 0;
  bool inside = false;  // whether the groups are those of a window that no side cuts
  for (int64_t x = 0; x < width.output; ++x) {
    const int64_t corner = width.start(x) * args.inner;
    const bool was_inside =
        std::exchange(inside, corner >= 0 && width.start(x) + width.extent() <= width.input);
    if (!(inside && was_inside)) {
      count = 0;
      for_each_tap(args, z, y, x, [&](int64_t position, int cell) {
        Group<T, Cells>& group = groups[count / Cells];
        std::fill(group.distances + count % Cells, group.distances + Cells, position - corner);
        std::fill(group.cells + count % Cells, group.cells + Cells, cell);
        ++count;
      });
    }
    const int64_t at = (row * width.output + x) * args.inner;
    Value* output = static_cast<Value*>(args.output) + at;
    uint8_t* offsets =
        args.offsets == nullptr ? unwanted : static_cast<uint8_t*>(args.offsets) + at;
    reduce_group<T, false>(groups[0], image, corner, output, offsets, args.inner);
    for (int n = 1; Cells == kMostCells && n * Cells < count; ++n)
      reduce_group<T, true>(groups[n], image, corner, output, offsets, args.inner);
  }
}

}  // namespace

bool try_pixels(const PoolForward& args) {
  // Tiles share the work of windows that overlap much.
  constexpr int64_t kMostOverlap = 4;
  const int64_t strides = lesser(args.depth.stride, args.depth.kernel) *
                          lesser(args.height.stride, args.height.kernel) *
                          lesser(args.width.stride, args.width.kernel);
  if (args.inner < (args.cells() <= 4 ? kLeastChannels : kByteLanes) ||
      args.cells() > kMostByteCells ||
      args.cells() > greater<int64_t>(kMostCells, kMostOverlap * strides))
    return false;
  with_storage(args.dtype, [&](auto type) {
    with_bound<4, kMostCells>(args.cells(), [&](auto cells) {
      vectorized_ranges(args.outer * args.depth.output * args.height.output,
                        args.width.output * args.inner * ceil_div(args.cells(), 2),
                        [&](int64_t begin, int64_t end) {
                          const PoolForward own = args;
                          std::vector<uint8_t> unwanted(own.offsets == nullptr ? own.inner : 0);
                          for (int64_t row = begin; row < end; ++row)
                            reduce_row<decltype(type), decltype(cells)::value>(own, row,
                                                                               unwanted.data());
                        });
    });
  });
  return true;
}

}  // namespace torchops
