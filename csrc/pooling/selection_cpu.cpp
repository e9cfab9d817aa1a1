// Mᵀg and Mv on the CPU. An offset that leads outside the plane selects nothing.
#include "core/cpu.h"
#include "pooling/pool.h"

namespace torchops {
namespace {

constexpr int64_t kBandCells = 16384;

struct Range {
  int64_t begin, end;
};

struct Windows {
  Range depth, height, width;
};

// Visits windows in memory order, with the position in the plane of each cell that they select.
template <class T, class Offset>
class Selection {
 public:
  explicit Selection(const PoolSelection& args)
      : args_(args), distances_(std::max(args.cells(), kMostByteCells)) {
    int cell = 0;
    for (int64_t z = 0; z < args.depth.kernel; ++z) {
      for (int64_t y = 0; y < args.height.kernel; ++y) {
        for (int64_t x = 0; x < args.width.kernel; ++x) {
          distances_[cell++] =
              position(z * args.depth.dilation, y * args.height.dilation, x * args.width.dilation);
        }
      }
    }
  }

  // Calls visit(window, position), which must check the position.
  template <class Visit>
  TORCHOPS_INLINE void for_each(int64_t outer, const Windows& windows, const Visit& visit) const {
    const int64_t inner = args_.inner;
    const int64_t step = args_.width.stride * inner;
    const auto* offsets = static_cast<const Offset*>(args_.offsets);
    const int64_t* distances = distances_.data();
    const auto last_cell = static_cast<uint32_t>(distances_.size() - 1);
    const auto distance = [=](int64_t window) {
      return distances[sizeof(Offset) == 1 ? offsets[window]
                                           : std::min<uint32_t>(offsets[window], last_cell)];
    };
    for (int64_t z = windows.depth.begin; z < windows.depth.end; ++z) {
      for (int64_t y = windows.height.begin; y < windows.height.end; ++y) {
        const int64_t row =
            ((outer * args_.depth.output + z) * args_.height.output + y) * args_.width.output;
        int64_t corner = position(args_.depth.start(z), args_.height.start(y),
                                  args_.width.start(windows.width.begin));
        const int64_t end = row + windows.width.end;
        if (inner == 1) {
          for (int64_t at = row + windows.width.begin; at < end; ++at, corner += step)
            visit(at, corner + distance(at));
        } else {
          for (int64_t at = (row + windows.width.begin) * inner; at < end * inner;
               at += inner, corner += step) {
            for (int64_t c = 0; c < inner; ++c) visit(at + c, corner + c + distance(at + c));
          }
        }
      }
    }
  }

  // Small windows over runs of adjacent cells are faster tap by tap, which vectorises.
  bool goes_by_taps() const {
    constexpr int kMostTaps = 9;
    const int64_t run = args_.width.stride == 1 ? args_.width.output * args_.inner : args_.inner;
    return args_.input != nullptr || (args_.cells() <= kMostTaps && run >= 64);
  }

  // Calls visit(window, position, whether selected) for each window's cells that lie in `cells`.
  template <class Visit>
  void for_each_tap(int64_t outer, const Windows& windows, const Range& cells,
                    const Visit& visit) const {
    const auto& depth = args_.depth;
    const auto& height = args_.height;
    with_flag(args_.input != nullptr, [&](auto all_ties) {
      vectorized([&](auto /*bytes*/) {
        for (int64_t z = windows.depth.begin; z < windows.depth.end; ++z) {
          for (int64_t y = windows.height.begin; y < windows.height.end; ++y) {
            const int64_t row =
                ((outer * depth.output + z) * height.output + y) * args_.width.output;
            for (int i = depth.first_tap(z); i < depth.end_tap(z); ++i) {
              for (int j = height.first_tap(y); j < height.end_tap(y); ++j) {
                const int64_t line = position(depth.start(z) + i * depth.dilation,
                                              height.start(y) + j * height.dilation, 0);
                for (int k = 0; k < args_.width.kernel; ++k) {
                  visit_tap<decltype(all_ties)::value>(
                      outer, row, line, windows.width, k,
                      (i * height.kernel + j) * args_.width.kernel + k, cells, visit);
                }
              }
            }
          }
        }
      });
    });
  }

 private:
  int64_t position(int64_t z, int64_t y, int64_t x) const {
    return ((z * args_.height.input + y) * args_.width.input + x) * args_.inner;
  }

  // The run of one tap through a row of windows, as far as its cells lie in `cells`.
  template <bool AllTies, class Visit>
  TORCHOPS_INLINE void visit_tap(int64_t outer, int64_t row, int64_t line, Range windows,
                                 int column, int tap, const Range& cells,
                                 const Visit& visit) const {
    const int64_t inner = args_.inner;
    const int64_t step = args_.width.stride * inner;
    const int64_t origin =
        line + (int64_t{column} * args_.width.dilation - args_.width.padding) * inner;
    const auto first_from = [&](int64_t cell) {
      return cell <= origin ? 0 : cell - origin <= step ? 1 : ceil_div(cell - origin, step);
    };
    windows.begin = std::max(windows.begin, first_from(std::max(line, cells.begin)));
    windows.end =
        std::min(windows.end, first_from(std::min(line + args_.width.input * inner, cells.end)));
    const auto* offsets = static_cast<const Offset*>(args_.offsets);
    const T* input =
        AllTies ? static_cast<const T*>(args_.input) + outer * args_.input_plane() : nullptr;
    const T* output = static_cast<const T*>(args_.output);
    const auto run = [=](int64_t window, int64_t cell, auto stride, int64_t count) {
      const auto one = [&](int64_t i, bool selected) __attribute__((always_inline)) {
        if constexpr (AllTies)
          selected |= widen(input[cell + i * stride]) == widen(output[window + i]);
        visit(window + i, cell + i * stride, selected);
      };
      // A loop that reads bytes leaves up to 31 elements to single steps, so 16 are taken apart.
      constexpr int kLanes = 16;
      const bool apart =
          std::is_same_v<decltype(stride), Int<1>> && count > 0 && (count & kLanes) != 0;
      if (apart) {
        int chosen[kLanes];
        std::copy_n(offsets + window, kLanes, chosen);
        TORCHOPS_SIMD
        for (int lane = 0; lane < kLanes; ++lane) one(lane, chosen[lane] == tap);
      }
      TORCHOPS_SIMD
      for (int64_t i = apart ? kLanes : 0; i < count; ++i) one(i, offsets[window + i] == tap);
    };
    const int64_t window = (row + windows.begin) * inner;
    const int64_t cell = origin + windows.begin * step;
    if (step == inner) return run(window, cell, Int<1>{}, (windows.end - windows.begin) * inner);
    if (inner == 1) return run(window, cell, step, windows.end - windows.begin);
    for (int64_t x = 0; x < windows.end - windows.begin; ++x)
      run(window + x * inner, cell + x * step, Int<1>{}, inner);
  }

  const PoolSelection& args_;
  std::vector<int64_t> distances_;  // from a window's corner to each of its cells
};

// Cuts the input or output planes into bands along their slowest axis. A band is contiguous, fits
// in cache, and belongs to one thread.
struct Bands {
  const PoolAxis<int64_t>* axis;
  Range Windows::* range;
  int64_t length, unit, size, count;

  Bands(const Pool& pool, bool of_input) {
    const auto length_of = [&](const PoolAxis<int64_t>& each) {
      return of_input ? each.input : each.output;
    };
    const bool deep = length_of(pool.depth) > 1;
    const bool tall = length_of(pool.height) > 1;
    axis = deep ? &pool.depth : tall ? &pool.height : &pool.width;
    range = deep ? &Windows::depth : tall ? &Windows::height : &Windows::width;
    length = length_of(*axis);
    unit = (of_input ? pool.input_plane() : pool.output_plane()) / length;
    // Windows that straddle two bands of the input are visited for both.
    const int64_t overlap = of_input ? axis->extent() - 1 : 0;
    size = std::min(std::max({kBandCells / unit, 4 * overlap, int64_t{1}}), length);
    count = ceil_div(length, size);
  }

  Range at(int64_t task) const {
    return {task % count * size, std::min((task % count + 1) * size, length)};
  }

  Windows windows(const Pool& pool, const Range& along) const {
    Windows all{{0, pool.depth.output}, {0, pool.height.output}, {0, pool.width.output}};
    all.*range = along;
    return all;
  }
};

template <class T, class Offset>
void scatter(const PoolScatter& args) {
  const Selection<T, Offset> selection(args);
  const Bands bands(args, true);
  const auto& axis = *bands.axis;
  const int64_t area = args.input_plane();
  const T* values = static_cast<const T*>(args.values);
  parallel_ranges(
      args.outer * bands.count, bands.size * bands.unit, [&](int64_t begin, int64_t end) {
        Staging<RealOf<T>> staging;
        // Small planes are cleared and converted several at a time.
        const int64_t together = bands.count == 1 ? std::max<int64_t>(kBandCells / 4 / area, 1) : 1;
        for (int64_t task = begin; task < end; task += together) {
          const Range band = bands.at(task);
          const Range covering{
              std::max<int64_t>(band.begin + axis.padding - axis.extent() + axis.stride, 0) /
                  axis.stride,
              std::min((band.end - 1 + axis.padding) / axis.stride + 1, axis.output)};
          const Windows windows = bands.windows(args, covering);
          const int64_t first = band.begin * bands.unit;
          const int64_t count = (band.end - band.begin) * bands.unit;
          const Range planes{task / bands.count,
                             task / bands.count + std::min(together, end - task)};
          const int64_t start = planes.begin * area + first;
          const int64_t size = (planes.end - planes.begin) * count;
          RealOf<T>* sums = staging.target(args.result, args.dtype, start, size);
          std::fill_n(sums, size, 0);
          for (int64_t plane = planes.begin; plane < planes.end; ++plane, sums += count) {
            if (selection.goes_by_taps()) {
              selection.for_each_tap(plane, windows, {first, first + count},
                                     [=](int64_t window, int64_t cell, bool selected) {
                                       sums[cell - first] +=
                                           zero_unless(selected, widen(values[window]));
                                     });
            } else {
              selection.for_each(plane, windows, [=](int64_t window, int64_t cell) {
                if (static_cast<uint64_t>(cell - first) < static_cast<uint64_t>(count))
                  sums[cell - first] += widen(values[window]);
              });
            }
          }
          staging.commit(args.result, args.dtype, start, size);
        }
      });
}

template <class T, class Offset>
void gather(const PoolGather& args) {
  const Selection<T, Offset> selection(args);
  const Bands bands(args, false);
  const auto plane = static_cast<uint64_t>(args.input_plane());
  parallel_ranges(
      args.outer * bands.count, bands.size * bands.unit, [&](int64_t begin, int64_t end) {
        Staging<RealOf<T>> staging;
        for (int64_t task = begin; task < end; ++task) {
          const int64_t outer = task / bands.count;
          const Range band = bands.at(task);
          const Windows windows = bands.windows(args, band);
          if (args.values == nullptr) {
            auto* indices = static_cast<int64_t*>(args.result);
            const int64_t inner = args.inner;
            const int64_t period = args.index_period;
            selection.for_each(outer, windows, [=](int64_t window, int64_t cell) {
              const int64_t index = inner == 1 ? cell : cell / inner;
              indices[window] = index < period ? index : index % period;
            });
            continue;
          }
          const int64_t step = args.value_step;
          const T* values = static_cast<const T*>(args.values) + outer * plane * step;
          if (step != 1 || !selection.goes_by_taps()) {
            T* result = static_cast<T*>(args.result);
            selection.for_each(outer, windows, [=](int64_t window, int64_t cell) {
              result[window] = static_cast<uint64_t>(cell) < plane ? values[cell * step] : T{};
            });
            continue;
          }
          const int64_t first = outer * args.output_plane() + band.begin * bands.unit;
          const int64_t count = (band.end - band.begin) * bands.unit;
          RealOf<T>* sums = staging.target(args.result, args.dtype, first, count);
          std::fill_n(sums, count, 0);
          selection.for_each_tap(outer, windows, {0, args.input_plane()},
                                 [=](int64_t window, int64_t cell, bool selected) {
                                   sums[window - first] +=
                                       zero_unless(selected, widen(values[cell]));
                                 });
          staging.commit(args.result, args.dtype, first, count);
        }
      });
}

}  // namespace

void run(Cpu /*device*/, const PoolScatter& args) {
  with_storage(args.dtype, [&](auto type) {
    with_offset_type(args, [&](auto offset) { scatter<decltype(type), decltype(offset)>(args); });
  });
}

void run(Cpu /*device*/, const PoolGather& args) {
  with_storage(args.dtype, [&](auto type) {
    with_offset_type(args, [&](auto offset) { gather<decltype(type), decltype(offset)>(args); });
  });
}

}  // namespace torchops
