// The loops over a run of the element-wise kernel on the CPU, which are compiled for each map.
#pragma once

#include "core/lanes.h"
#include "core/sweep_task.h"

namespace torchops::detail {

// What a loop keeps of each element.
template <int Outputs, int Sums>
struct Kept {
  static constexpr int outputs = Outputs, sums = Sums;
};

// A run's tensors, and what happens to their elements. The loops below hold it as a local constant.
template <class T, class Keeps, class R, class Map, class Visit>
struct Elements {
  using Terms = R[slots(Map::sums)];

  Map map;
  Visit visit;
  Columns<const T*, Map::inputs> inputs;
  Columns<T*, Keeps::outputs> outputs;

  // Maps element i, which is `at` in the given columns.
  template <class From, class To>
  TORCHOPS_INLINE void one(int64_t i, const From& from, const To& to, int64_t at, const R* p,
                           Terms& terms) const {
    R x[Map::inputs];
    R y[slots(Map::outputs)] = {};
    TORCHOPS_UNROLL
    for (int n = 0; n < Map::inputs; ++n) x[n] = widen(from[n][at]);
    visit(map, i, x, p, y, terms);
    TORCHOPS_UNROLL
    for (int n = 0; n < Keeps::outputs; ++n) put(to[n][at], y[n]);
  }

  // Calls body(lane, from, to) for the vector that starts at element i, with columns of reals.
  template <int Bytes, class Body>
  TORCHOPS_INLINE void vector(Int<Bytes> bytes, int64_t i, const Body& body) const {
    constexpr int kLanes = Bytes / sizeof(R);
    R from[Map::inputs][kLanes];
    R results[slots(Keeps::outputs)][kLanes];
    R(*const to)[kLanes] = results;
    TORCHOPS_UNROLL
    for (int n = 0; n < Map::inputs; ++n) convert_lanes<kLanes>(bytes, inputs.at[n] + i, from[n]);
    TORCHOPS_SIMD
    for (int lane = 0; lane < kLanes; ++lane) body(lane, from, to);
    TORCHOPS_UNROLL
    for (int n = 0; n < Keeps::outputs; ++n) convert_lanes<kLanes>(bytes, to[n], outputs.at[n] + i);
  }
};

// Each element has its own place in the arrays of parameters and sums.
template <int Bytes, class T, class Keeps, class R, class Map, class Visit>
TORCHOPS_INLINE void each_by_columns(Int<Bytes> bytes, Elements<T, Keeps, R, Map, Visit> elements,
                                     const SweepTask<R>& task, int64_t count) {
  const Columns<const R*, Map::parameters> parameters(task.parameters);
  const Columns<R*, Keeps::sums> sums(task.sums);
  const auto element = [&](int64_t i, const auto& from, const auto& to, int64_t at)
                           __attribute__((always_inline)) {
                             R p[slots(Map::parameters)];
                             R terms[slots(Map::sums)];
                             parameters.read(i, p);
                             elements.one(i, from, to, at, p, terms);
                             TORCHOPS_UNROLL
                             for (int n = 0; n < Keeps::sums; ++n) sums.at[n][i] += terms[n];
                           };
  const int64_t length = Map::parameters > 0 ? count : task.row_length;
  // A row's last vector overlaps the one before. Reading on into the gap would be simpler, but a
  // gap may hold subnormal numbers, which slow some processors tenfold.
  constexpr int kShort = 32 / sizeof(T);  // a loop maps any fewer one at a time
  const int64_t whole = length < count ? length / kShort * kShort : count;
  for (int64_t start = 0; start < count; start += length) {
    const int64_t end = lesser(start + length, count);
    if constexpr (!std::is_same_v<T, Half>) {
      for (int64_t first = start, last = start + whole;; first = end - kShort, last = end) {
        TORCHOPS_SIMD
        for (int64_t i = first; i < last; ++i)
          element(i, elements.inputs.at, elements.outputs.at, i);
        if (Map::parameters > 0 || last == end) break;
      }
    } else {
      constexpr int kLanes = Bytes / sizeof(R);
      for (int64_t next = start; next < end; next += kLanes) {
        const int64_t i = lesser(next, end - kLanes);
        elements.vector(bytes, i,
                        [&](int lane, const auto& from, const auto& to)
                            __attribute__((always_inline)) { element(i + lane, from, to, lane); });
      }
    }
    TORCHOPS_UNROLL
    for (int n = 0; n < Map::inputs; ++n)
      elements.inputs.at[n] += start + length >= count ? 0 : task.gaps[n];
  }
}

// A plane's parameters and sums stay in registers. Its last vector overlaps the one before, and
// adds only what is new.
template <int Bytes, class T, class Keeps, class R, class Map, class Visit>
TORCHOPS_INLINE void each_by_planes(Int<Bytes> bytes,
                                    const Elements<T, Keeps, R, Map, Visit> elements,
                                    const SweepTask<R>& task, int64_t count) {
  using Vectors = Simd<R, Bytes>;
  using Lane = typename Vectors::Lane;
  const Columns<const R*, Map::parameters> parameters(task.parameters);
  const Columns<R*, Keeps::sums> sums(task.sums);
  const auto [inner, lead, first_channel] = task.planes;
  for (int64_t start = 0, end = lead, channel = first_channel; start < count;
       end += inner, ++channel) {
    end = lesser(end, count);
    R p[Map::parameters];
    parameters.read(channel, p);
    R running[slots(Keeps::sums)][Vectors::lanes] = {};
    for (; start < end; start += Vectors::lanes) {
      const int64_t i = lesser(start, end - Vectors::lanes);
      const auto repeated = static_cast<Lane>(start - i);
      elements.vector(
          bytes, i, [&](int lane, const auto& from, const auto& to) __attribute__((always_inline)) {
            R terms[slots(Map::sums)];
            elements.one(i + lane, from, to, lane, p, terms);
            TORCHOPS_UNROLL
            for (int n = 0; n < Keeps::sums; ++n)
              running[n][lane] += either(is_lane_new(lane, repeated), terms[n], R{0});
          });
    }
    TORCHOPS_UNROLL
    for (int n = 0; n < Keeps::sums; ++n)
      sums.at[n][channel] += Vectors::sum(Vectors::load(running[n]));
    start = end;
  }
}

// Calls visit(map, i, inputs, parameters, outputs, terms) for each element of a run.
template <class T, class Keeps, int Bytes, class R, class Map, class Visit>
TORCHOPS_INLINE void each_element(Int<Bytes> bytes, const Map& map, const SweepTask<R>& task,
                                  int64_t count, const Visit& visit) {
  // Without hardware to convert float16, the task presents it as reals.
  if constexpr (Bytes > 16 || !std::is_same_v<T, Half>) {
    const Elements<T, Keeps, R, Map, Visit> elements{map, visit,
                                                     Columns<const T*, Map::inputs>(task.inputs),
                                                     Columns<T*, Keeps::outputs>(task.outputs)};
    if constexpr (Map::parameters > 0) {
      if (task.planes.inner > 0) return each_by_planes(bytes, elements, task, count);
    }
    each_by_columns(bytes, elements, task, count);
  }
}

}  // namespace torchops::detail
