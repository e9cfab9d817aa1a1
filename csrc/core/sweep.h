// The element-wise kernel, with parameters and sums per channel.
//
// It sees tensors as [groups, rows, columns], where a column's channel is column / inner. That
// covers both image layouts: planar images are rows of inner = H·W, and channels-last pixels are
// rows of inner = 1. Each group has its own parameters and sums.
//
// A Map says what happens to one element. It has the counts of SweepCounts, and
//   TORCHOPS_MAP                    from `in` and `p` to `out`, and to terms for its channel's sums
//   finish(sweep, channel, sums)    with sums: stores the results, and may leave them in `sums`
//   activation, argument(in, p)     with an activation
//   prepare(p)                      if it `prepares` its parameters once
#pragma once

#include <algorithm>

#include "core/access.h"
#include "core/activation.h"
#include "core/device.h"

#define TORCHOPS_MAP                                                              \
  template <class R>                                                              \
  TORCHOPS_INLINE void operator()(const R* in, [[maybe_unused]] const R* p,       \
                                  [[maybe_unused]] const Activated<R>& activated, \
                                  [[maybe_unused]] R* out, [[maybe_unused]] R* terms) const

namespace torchops {

constexpr int kNoActivation = -1;

// Up to this many elements, a GPU's launch costs more than any way to read them.
constexpr int64_t kSmallSweep = 1 << 18;

// `Order` is how many derivatives of its activation a map needs.
template <int Inputs, int Parameters, int Outputs, int Sums, int Order = kNoActivation>
struct SweepCounts {
  static constexpr int inputs = Inputs, parameters = Parameters, outputs = Outputs, sums = Sums,
                       order = Order;

  static constexpr bool prepares = false;

  // An operand may be one of several blocks of columns that lie side by side in a tensor's rows.
  static TORCHOPS_INLINE constexpr int input_parts(int /*input*/) { return 1; }
  static TORCHOPS_INLINE constexpr int output_parts(int /*output*/) { return 1; }
};

template <class Map>
constexpr bool kHasParts = Map::input_parts(0) * Map::input_parts(1) * Map::output_parts(0) > 1;

// A flat map knows no channels, so its rows may end anywhere.
template <class Map>
constexpr bool kIsFlat = Map::parameters + Map::sums == 0 && !kHasParts<Map>;

// The size of an array of N items, where N may be zero.
TORCHOPS_INLINE constexpr int slots(int count) { return count > 0 ? count : 1; }

// Where the items of a run lie. An item's number is read as digits, the fastest first, and each
// digit has a step. A run of several digits has fewer than 2^31 items.
struct Spacing {
  static constexpr int kDigits = 3, kUnbounded = INT32_MAX;
  int steps[kDigits] = {1, 0, 0};
  int sizes[kDigits - 1] = {kUnbounded, kUnbounded};

  TORCHOPS_INLINE bool is_even() const { return sizes[0] == kUnbounded; }
  TORCHOPS_INLINE bool is_dense() const { return is_even() && steps[0] == 1; }

  TORCHOPS_INLINE int64_t offset(int64_t item) const {
    if (is_even()) return item * steps[0];
    const unsigned second = static_cast<unsigned>(item) / sizes[0];
    const unsigned third = second / sizes[1];
    return (item - int64_t{second} * sizes[0]) * steps[0] +
           int64_t{second - third * sizes[1]} * steps[1] + int64_t{third} * steps[2];
  }
};

// Null inputs and parameters read as zero, and null outputs are skipped.
struct Sweep {
  static constexpr int kMost = 14;

  template <class Pointer>
  struct Full {
    Pointer data = nullptr;
    int64_t pitch = 0;  // between rows; for a map with parts, their number times the columns

    template <class T>
    TORCHOPS_INLINE auto* as() const {
      return static_cast<std::conditional_t<std::is_same_v<Pointer, void*>, T, const T>*>(data);
    }
  };

  // Of the sweep's type or of its real type.
  template <class Pointer>
  struct PerChannel {
    Pointer data = nullptr;
    DType dtype = DType::float32;
  };

  DType dtype;
  int64_t groups = 1, rows = 1, channels = 1, inner = 1;
  Full<const void*> inputs[kMost];
  Full<void*> outputs[kMost];
  PerChannel<const void*> parameters[kMost];
  PerChannel<void*> sums[kMost];
  // For a map without parts: of each input's columns, and of the first parameter.
  Spacing spacings[kMost], parameter_spacing;

  TORCHOPS_INLINE int64_t columns() const { return channels * inner; }

  bool has_dense_columns() const {
    return std::all_of(spacings, spacings + kMost,
                       [](const Spacing& each) { return each.is_dense(); });
  }

  template <class R, int N>
  TORCHOPS_INLINE void store_sums(int64_t channel, const R (&totals)[N]) const {
    TORCHOPS_UNROLL
    for (int n = 0; n < N; ++n) {
      if (sums[n].data != nullptr) store_as(sums[n].data, sums[n].dtype, channel, totals[n]);
    }
  }
};

// Not empty. sweep_cpu.h and sweep_cuda.cuh define `run`, and a family instantiates it for its
// maps.
template <class Map>
struct MapSweep {
  Map map;
  Sweep sweep;
  bool summing = Map::sums > 0;
};

template <class Map>
void run(Cpu, const MapSweep<Map>& job);
template <class Map>
void run(const Gpu& gpu, const MapSweep<Map>& job);

struct NoPrologue {
  TORCHOPS_INLINE void operator()(int64_t /*channel*/) const {}
};

template <class Prologue>
constexpr bool kHasPrologue = !std::is_same_v<Prologue, NoPrologue>;

// A sweep whose prologue runs first, once for each channel.
template <class Map, class Prologue>
struct PreparedSweep {
  MapSweep<Map> job;
  Prologue prologue;
};

template <class Map, class Prologue>
void run(Cpu, const PreparedSweep<Map, Prologue>& prepared);
template <class Map, class Prologue>
void run(const Gpu& gpu, const PreparedSweep<Map, Prologue>& prepared);

// Two sweeps over the same inputs, of which the second reads what the first's `finish` stores and
// leaves. The prologue runs first, once for each channel. A GPU may do it all in one kernel.
template <class First, class Second, class Prologue = NoPrologue>
struct ChainedSweeps {
  MapSweep<First> first;
  MapSweep<Second> second;
  Prologue prologue;
};

template <class First, class Second, class Prologue>
void run(Cpu, const ChainedSweeps<First, Second, Prologue>& job);
template <class First, class Second, class Prologue>
void run(const Gpu& gpu, const ChainedSweeps<First, Second, Prologue>& job);

// Partial sums have a slot for each pair of a column tile and a channel in it. Both rise together,
// so their sum numbers the pairs.
struct PartialSums {
  int64_t tile_columns, tiles, splits, slots;

  PartialSums(const Sweep& sweep, int64_t tile_columns, int64_t splits)
      : tile_columns(tile_columns),
        tiles(ceil_div(sweep.columns(), tile_columns)),
        splits(splits),
        slots(tiles + sweep.channels) {}

  TORCHOPS_INLINE int64_t size(const Sweep& sweep) const { return sweep.groups * splits * slots; }
  TORCHOPS_INLINE int64_t at(int64_t group, int64_t split, int64_t tile, int64_t channel) const {
    return (group * splits + split) * slots + tile + channel;
  }
  TORCHOPS_INLINE int64_t first_tile(const Sweep& sweep, int64_t channel) const {
    return channel * sweep.inner / tile_columns;
  }
  TORCHOPS_INLINE int64_t last_tile(const Sweep& sweep, int64_t channel) const {
    return ((channel + 1) * sweep.inner - 1) / tile_columns;
  }
};

}  // namespace torchops
