// The element-wise kernel on the CPU: how a map meets its activation, its tasks and its sums.
#pragma once

#include <optional>

#include "core/sweep_loops.h"

namespace torchops {

namespace detail {

// An activation that is a line on each side of zero, with a slope of one above it. It costs less
// than a pass of its own would.
template <class R>
struct Rectifier {
  R slope;

  static std::optional<Rectifier> of(Activation kind) {
    if (kind != Activation::linear && kind != Activation::relu && kind != Activation::leaky)
      return {};
    Rectifier rectifier{};
    with_activation(kind, [&](const auto& function) { rectifier.slope = function(R{-1}).slope; });
    return rectifier;
  }

  TORCHOPS_INLINE Activated<R> operator()(R x) const {
    return {{x <= 0 ? either(slope == 0, R{0}, slope * x) : x, x <= 0 ? slope : 1, 0}};
  }
};

template <class R, class Map>
void prepare_parameters(const Map& shared_map, SweepTask<R>& task, int64_t count) {
  if constexpr (Map::prepares) {
    vectorized([&](auto /*bytes*/) {
      const Map map = shared_map;
      const Columns<R*, Map::parameters> parameters(task.parameters);
      TORCHOPS_SIMD
      for (int64_t i = 0; i < count; ++i) {
        R p[Map::parameters];
        parameters.read(i, p);
        map.prepare(p);
        TORCHOPS_UNROLL
        for (int n = 0; n < Map::parameters; ++n) parameters.at[n][i] = p[n];
      }
    });
  }
}

// Maps a run, with the activation that activated(map, i, inputs, parameters) gives.
template <class T, bool Writes = true, int Bytes, class R, class Map, class Activate>
TORCHOPS_INLINE void map_run(Int<Bytes> bytes, const Map& shared_map, const SweepTask<R>& task,
                             int64_t count, const Activate& activated) {
  each_element<T, Kept<Writes * Map::outputs, Map::sums>>(
      bytes, shared_map, task, count,
      [activated](const Map& map, int64_t i, const R* x, const R* p, R* y, R* terms)
          __attribute__((always_inline)) { map(x, p, activated(map, i, x, p), y, terms); });
}

// Returns false, having done nothing, if no loop was compiled with this activation in it. A curve
// gains only in wide vectors of reals: with conversions around it, the chain of dependent
// instructions is too long for the processor to overlap.
template <class T, class R, class Map>
bool try_inlined(const Map& map, const std::optional<Rectifier<R>>& rectifier,
                 const SweepTask<R>& task, int64_t count) {
  const auto map_with = [&](auto bytes, const auto& function,
                            auto writes) __attribute__((always_inline)) {
    map_run<T, decltype(writes)::value>(
        bytes, map, task, count,
        [function](const Map& own, int64_t /*i*/, const R* x, const R* p)
            __attribute__((always_inline)) { return function(own.argument(x, p)); });
  };
  if (rectifier) {
    // Beside so little arithmetic, it pays to leave out results that nobody wants.
    constexpr bool kMaySumOnly = Map::sums > 0 && Map::outputs > 0;
    if (kMaySumOnly && !task.writes()) {
      vectorized(
          [&](auto bytes) { map_with(bytes, *rectifier, std::bool_constant<!kMaySumOnly>{}); });
    } else {
      vectorized([&](auto bytes) { map_with(bytes, *rectifier, std::true_type{}); });
    }
    return true;
  }
  if constexpr (Map::order < 2 && std::is_same_v<T, R>) {
    const auto inline_curve = [&](const auto& curve) {
      vectorized([&](auto bytes) {
        if constexpr (decltype(bytes)::value > 16) {
          const auto function = [curve](R x) __attribute__((always_inline)) {
            return Activated<R>::template of<Map::order>(curve, x);
          };
          map_with(bytes, function, std::true_type{});
        }
      });
    };
    return instruction_set() != InstructionSet::baseline &&
           with_common_curve(map.activation, inline_curve);
  }
  return false;
}

// For any activation: one loop finds its arguments, a shared one activates them, and a third maps.
template <class T, class R, class Map>
void sweep_in_stages(const Map& shared_map, SweepTask<R>& task, int64_t count) {
  const Columns<R*, Map::order + 1> derivatives(task.derivatives);
  vectorized([&](auto bytes) {
    each_element<T, Kept<0, 0>>(
        bytes, shared_map, task, count,
        [derivatives](const Map& map, int64_t i, const R* x, const R* p, R* /*y*/, R* /*terms*/) {
          derivatives.at[0][i] = map.argument(x, p);
        });
  });
  task.activate(shared_map.activation, Map::order, count);
  vectorized([&](auto bytes) {
    map_run<T>(bytes, shared_map, task, count,
               [derivatives](const Map& /*map*/, int64_t i, const R* /*x*/, const R* /*p*/) {
                 Activated<R> activated{};
                 derivatives.read(i, activated.derivatives);
                 return activated;
               });
  });
}

template <class T, class R, class Map>
void sweep_run(const Map& map, const std::optional<Rectifier<R>>& rectifier, SweepTask<R>& task,
               int64_t count) {
  if constexpr (Map::order == kNoActivation) {
    vectorized([&](auto bytes) {
      map_run<T>(bytes, map, task, count,
                 [](const auto&... /*element*/) { return Activated<R>{}; });
    });
  } else {
    if (!try_inlined<T>(map, rectifier, task, count)) sweep_in_stages<T>(map, task, count);
  }
}

// Channels that are single columns lie in one tile each, and are added `Most` at a time.
template <int64_t Most, class R, class Map>
void finish_sums(const MapSweep<Map>& job, const PartialSums& layout, const R* partials) {
  const Sweep& sweep = job.sweep;
  const int64_t cost = layout.splits * Map::sums * (1 + sweep.inner / layout.tile_columns);
  parallel_ranges(sweep.groups * sweep.channels, cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end;) {
      const int64_t group = sweep.groups == 1 ? 0 : i / sweep.channels;
      const int64_t channel = i - group * sweep.channels;
      const int64_t first = layout.first_tile(sweep, channel);
      const int64_t last = Most > 1 ? first : layout.last_tile(sweep, channel);
      const int64_t count = Most == 1 ? 1
                                      : std::min({Most, end - i, sweep.channels - channel,
                                                  (first + 1) * layout.tile_columns - channel});
      double wide[Most * Map::sums];
      std::fill_n(wide, count * Map::sums, 0);
      for (int64_t split = 0; split < layout.splits; ++split) {
        for (int64_t tile = first; tile <= last; ++tile) {
          const R* terms = partials + layout.at(group, split, tile, channel) * Map::sums;
          for (int64_t n = 0; n < count * Map::sums; ++n) wide[n] += terms[n];
        }
      }
      for (int64_t n = 0; n < count; ++n) {
        R totals[Map::sums];
        std::copy_n(wide + n * Map::sums, Map::sums, totals);
        job.map.finish(sweep, i++, totals);
      }
    }
  });
}

}  // namespace detail

template <class Map>
void run(Cpu /*device*/, const MapSweep<Map>& job) {
  const Sweep& sweep = job.sweep;
  static_assert(Map::sums == 0 || Map::parameters > 0,
                "elements without parameters may be mapped twice");
  static constexpr SweepOperands kCounts{Map::inputs, Map::parameters, Map::outputs, Map::sums};
  with_real(sweep.dtype, [&](auto real) {
    using R = decltype(real);
    std::optional<detail::Rectifier<R>> rectifier;
    if constexpr (Map::order != kNoActivation)
      rectifier = detail::Rectifier<R>::of(job.map.activation);
    const CpuTiling tiling =
        CpuTiling::of(sweep, kCounts, Map::order != kNoActivation && !rectifier);
    const PartialSums& layout = tiling.partials;
    const std::unique_ptr<R[]> partials(job.summing ? new R[layout.size(sweep) * Map::sums]
                                                    : nullptr);
    const int64_t cost = tiling.task_rows * layout.tile_columns * (1 + kCounts.total() / 4);
    parallel_ranges(sweep.groups * layout.splits * layout.tiles, cost,
                    [&](int64_t begin, int64_t end) {
                      SweepTask<R> task(sweep, tiling, kCounts);
                      const typename SweepTask<R>::Loop prepare = [&](int64_t count) {
                        detail::prepare_parameters(job.map, task, count);
                      };
                      const typename SweepTask<R>::Loop loop = [&](int64_t count) {
                        if constexpr (std::is_same_v<R, float>) {
                          if (task.in_place && sweep.dtype == DType::bfloat16)
                            return detail::sweep_run<BFloat16>(job.map, rectifier, task, count);
                          if (task.in_place && sweep.dtype == DType::float16)
                            return detail::sweep_run<Half>(job.map, rectifier, task, count);
                        }
                        detail::sweep_run<R>(job.map, rectifier, task, count);
                      };
                      for (int64_t i = begin; i < end; ++i)
                        task.run(i, partials.get(), prepare, loop);
                    });
    if constexpr (Map::sums > 0) {
      if (!job.summing) return;
      sweep.inner == 1 ? detail::finish_sums<64>(job, layout, partials.get())
                       : detail::finish_sums<1>(job, layout, partials.get());
    }
  });
}

template <class Map, class Prologue>
void run(Cpu device, const PreparedSweep<Map, Prologue>& prepared) {
  const Sweep& sweep = prepared.job.sweep;
  for (int64_t channel = 0; channel < sweep.groups * sweep.channels; ++channel)
    prepared.prologue(channel);
  run(device, prepared.job);
}

template <class First, class Second, class Prologue>
void run(Cpu device, const ChainedSweeps<First, Second, Prologue>& job) {
  run(device, PreparedSweep<First, Prologue>{job.first, job.prologue});
  run(device, job.second);
}

}  // namespace torchops
