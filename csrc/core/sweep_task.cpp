#include "core/sweep_task.h"

namespace torchops {
namespace {

constexpr int kRepeated = 16;  // elements that `repeat_each` may write past its end

// Fills `target` with runs of `length` copies of each value, of which the first has only `lead`.
template <class R>
void repeat_each(const R* values, int64_t length, int64_t lead, R* target, int64_t count) {
  vectorized([=](auto /*bytes*/) {
    for (int64_t begin = 0, end = lead, n = 0; begin < count; begin = end, end += length, ++n) {
      const R value = values[n];
      for (int64_t i = begin; i < lesser(end, count); i += kRepeated) {
        std::fill_n(target + i, kRepeated, value);
      }
    }
  });
}

// Reads the items [first, first + count) of a run as reals.
template <class R>
void gather(const void* data, DType dtype, const Spacing& spacing, int64_t first, int64_t count,
            R* target) {
  const int64_t width = spacing.is_even() ? first + count : spacing.sizes[0];
  for (const int64_t end = first + count; first < end;) {
    const int64_t whole = first % width == 0 ? (end - first) / width : 0;
    const SpacedRows piece{
        std::clamp<int64_t>(whole, 1, spacing.sizes[1] - first / width % spacing.sizes[1]),
        std::min(width - first % width, end - first), spacing.steps[1], spacing.steps[0]};
    piece.gather(advance(data, dtype, spacing.offset(first)), dtype, target);
    first += piece.size();
    target += piece.size();
  }
}

int64_t channels_in(int64_t first, int64_t columns, int64_t inner) {
  return (first + columns - 1) / inner + 1 - first / inner;
}

// Moves a cut between two runs to the edge of its plane, if less than a vector lies between them.
int64_t near_edge(int64_t column, int64_t inner) {
  const int64_t within = column % inner;
  return within < kMostLanes           ? column - within
         : inner - within < kMostLanes ? column - within + inner
                                       : column;
}

}  // namespace

template <class R>
SweepTask<R>::SweepTask(const Sweep& sweep, const CpuTiling& tiling, const SweepOperands& counts)
    : sweep_(sweep), tiling_(tiling), counts_(counts) {
  const int64_t tile = tiling.partials.tile_columns;
  const bool by_planes = tiling.plane_run > 0;
  length_ = by_planes ? tile / sweep.inner + 2 : tiling.merged_rows * tile;
  const int64_t run = by_planes ? std::min(tiling.plane_run, tile) + 2 * kMostLanes : length_;
  // The odd pitch keeps the arrays from sharing cache sets.
  const auto pitch = [](int64_t length) { return round_up(length, 32) + kRepeated; };
  const int orders = tiling.streams ? 0 : 3;
  arrays_.resize(pitch(length_) * (counts.parameters + counts.sums) + pitch(run) * orders);
  R* next = arrays_.data();
  const auto take = [&](R** arrays, int count, int64_t length) {
    for (int i = 0; i < count; ++i, next += pitch(length)) arrays[i] = next;
  };
  take(parameters, counts.parameters, length_);
  take(sums, counts.sums, length_);
  take(derivatives, orders, run);
  planes.inner = by_planes ? sweep.inner : 0;
  row_length = run;
  for (int n = 0; n < counts.inputs && tiling.in_place; ++n) {
    if (!is_constant(sweep, n)) continue;
    const int bytes = size_of(sweep.dtype);
    constants_[n].reset(new char[run * bytes]);
    with_word(bytes, [&](auto word) {
      memcpy(&word, sweep.inputs[n].data, sizeof(word));
      std::uninitialized_fill_n(reinterpret_cast<decltype(word)*>(constants_[n].get()), run, word);
    });
  }
  if (!tiling.row_by_row) return;
  row_length = sweep.columns();
  for (int n = 0; n < counts.inputs; ++n)
    gaps[n] = sweep.inputs[n].data == nullptr || is_constant(sweep, n)
                  ? 0
                  : sweep.inputs[n].pitch - row_length;
}

template <class R>
void SweepTask<R>::run(int64_t task, R* partials, const Loop& prepare, const Loop& loop) {
  const PartialSums& layout = tiling_.partials;
  const int64_t split = task % layout.splits;
  const int64_t tile = task / layout.splits % layout.tiles;
  const int64_t group = task / layout.splits / layout.tiles;
  const int64_t width = sweep_.columns();
  const int64_t first = tile * layout.tile_columns;
  const int64_t columns = std::min(layout.tile_columns, width - first);
  if (loaded_for_ != task / layout.splits) load_parameters(group, first, columns, prepare);
  loaded_for_ = task / layout.splits;
  for (int n = 0; n < counts_.sums; ++n) std::fill_n(sums[n], length_, 0);

  const int64_t top = group * sweep_.rows + split * tiling_.task_rows;
  const int64_t end = std::min(top + tiling_.task_rows, (group + 1) * sweep_.rows);
  // A processor does not foresee the jump to the next row of a tile.
  constexpr int64_t kMostCachedBytes = 1 << 23;
  const bool prefetches =
      layout.tiles > 1 && counts_.parameters > 0 && planes.inner == 0 &&
      sweep_.has_dense_columns() &&
      sweep_.groups * sweep_.rows * width * size_of(sweep_.dtype) > kMostCachedBytes;
  for (int64_t row = top; row < end; row += tiling_.merged_rows) {
    if (prefetches && row + 1 < end) prefetch(row + 1, first, columns);
    planes.inner > 0
        ? run_planes(row, first, columns, loop)
        : run_rows(row, std::min(tiling_.merged_rows, end - row), first, columns, loop);
  }
  if (partials != nullptr)
    gather_sums(first, columns, partials + layout.at(group, split, tile, 0) * counts_.sums);
}

// Inlined by force, since GCC drops a call that only prefetches.
template <class R>
TORCHOPS_INLINE void SweepTask<R>::prefetch(int64_t row, int64_t first, int64_t columns) const {
  constexpr int kLineBytes = 64, kSecondLevel = 2;
  const DType dtype = sweep_.dtype;
  for (int64_t column = first; column < first + columns; column += kLineBytes / size_of(dtype)) {
    for (int n = 0; n < counts_.inputs; ++n) {
      const auto [data, pitch] = sweep_.inputs[n];
      if (data != nullptr)
        __builtin_prefetch(advance(data, dtype, row * pitch + column), 0, kSecondLevel);
    }
  }
}

template <class R>
void SweepTask<R>::run_planes(int64_t row, int64_t first, int64_t columns, const Loop& loop) {
  const int64_t inner = planes.inner;
  const int64_t end = near_edge(first + columns, inner);
  for (int64_t column = near_edge(first, inner), next = 0; column < end; column = next) {
    next = column + tiling_.plane_run;
    next = next + kMostLanes > end ? end : near_edge(next, inner);
    planes.lead = inner - column % inner;
    planes.channel = column / inner - first / inner;
    run_rows(row, 1, column, next - column, loop);
  }
}

template <class R>
void SweepTask<R>::run_rows(int64_t row, int64_t rows, int64_t first, int64_t columns,
                            const Loop& loop) {
  const DType dtype = sweep_.dtype;
  const int64_t count = rows * columns;
  // Loops over float16 take whole vectors, which may overlap unless each column has its own sums.
  const bool overlaps = count >= kMostLanes && (counts_.sums == 0 || planes.inner > 0);
  in_place = tiling_.in_place && (dtype != DType::float16 || overlaps || count % kMostLanes == 0);
  for (int n = 0; n < counts_.inputs; ++n) {
    const auto [data, pitch] = sweep_.inputs[n];
    const Spacing& spacing = sweep_.spacings[n];
    if (in_place && constants_[n] != nullptr) {
      inputs[n] = constants_[n].get();
    } else if (in_place && data != nullptr) {
      inputs[n] = advance(data, dtype, row * pitch + first);
    } else if (spacing.is_even()) {
      inputs[n] = input_staging_[n].read(data, dtype, row * pitch + spacing.offset(first),
                                         SpacedRows{rows, columns, pitch, spacing.steps[0]});
    } else {
      R* target = input_staging_[n].target(nullptr, dtype, 0, count);
      for (int64_t i = 0; i < rows; ++i)
        gather(advance(data, dtype, (row + i) * pitch), dtype, spacing, first, columns,
               target + i * columns);
      inputs[n] = target;
    }
  }
  for (int n = 0; n < counts_.outputs; ++n) {
    const auto [data, pitch] = sweep_.outputs[n];
    outputs[n] = in_place && data != nullptr
                     ? advance(data, dtype, row * pitch + first)
                     : output_staging_[n].target(data, dtype, row * pitch + first,
                                                 SpacedRows{rows, columns, pitch});
  }
  loop(count);
  for (int n = 0; n < counts_.outputs && !in_place; ++n) {
    const auto [data, pitch] = sweep_.outputs[n];
    output_staging_[n].commit(data, dtype, row * pitch + first, SpacedRows{rows, columns, pitch});
  }
}

template <class R>
void SweepTask<R>::load_parameters(int64_t group, int64_t first, int64_t columns,
                                   const Loop& prepare) {
  if (counts_.parameters == 0) return;
  const int64_t inner = sweep_.inner;
  const int64_t channel = first / inner;
  const int64_t channels = channels_in(first, columns, inner);
  const int64_t at = group * sweep_.channels + channel;
  for (int n = 0; n < counts_.parameters; ++n) {
    const auto [data, dtype] = sweep_.parameters[n];
    if (data == nullptr) {
      std::fill_n(parameters[n], channels, 0);
    } else if (n > 0 || sweep_.parameter_spacing.is_dense()) {
      convert(advance(data, dtype, at), dtype, parameters[n], channels);
    } else {
      gather(data, dtype, sweep_.parameter_spacing, at, channels, parameters[n]);
    }
  }
  prepare(channels);
  if (planes.inner == 0) spread_parameters(first, columns);
}

template <class R>
void SweepTask<R>::spread_parameters(int64_t first, int64_t columns) {
  const int64_t inner = sweep_.inner;
  for (int n = 0; n < counts_.parameters; ++n) {
    if (inner > 1) {
      std::swap(parameters[n], derivatives[0]);
      repeat_each(derivatives[0], inner, inner - first % inner, parameters[n], columns);
    }
    for (int64_t row = 1; row < tiling_.merged_rows; ++row)
      std::copy_n(parameters[n], columns, parameters[n] + row * columns);
  }
}

template <class R>
void SweepTask<R>::gather_sums(int64_t first, int64_t columns, R* partials) const {
  const int64_t inner = sweep_.inner;
  const int64_t channels = channels_in(first, columns, inner);
  const bool per_channel = inner == 1 || planes.inner > 0;
  const int64_t skipped = first % inner;  // of the first channel's columns
  R* own = partials + first / inner * counts_.sums;
  vectorized([&](auto /*bytes*/) {
    for (int n = 0; n < counts_.sums; ++n) {
      R* terms = sums[n];
      for (int64_t row = 1; row < tiling_.merged_rows; ++row) {
        TORCHOPS_SIMD
        for (int64_t i = 0; i < columns; ++i) terms[i] += terms[row * columns + i];
      }
      if (per_channel) {
        for (int64_t i = 0; i < channels; ++i) own[i * counts_.sums + n] = terms[i];
        continue;
      }
      for (int64_t channel = 0, column = 0; channel < channels; ++channel) {
        const int64_t count = std::min((channel + 1) * inner - skipped, columns) - column;
        R total[1] = {};
        add_terms<true>(count, total, [&](int64_t i, R(&term)[1]) { term[0] = terms[column + i]; });
        own[channel * counts_.sums + n] = total[0];
        column += count;
      }
    }
  });
}

template <class R>
void SweepTask<R>::activate(Activation kind, int order, int64_t count) {
  with_bound<0, 1, 2>(order, [&](auto bound) {
    constexpr int kOrder = bound;
    vectorized([&](auto /*bytes*/) {
      const detail::Columns<R*, kOrder + 1> columns(derivatives);
      with_activation(kind, [&](const auto& function) {
        TORCHOPS_SIMD
        for (int64_t i = 0; i < count; ++i) {
          const auto activated = Activated<R>::template of<kOrder>(function, columns.at[0][i]);
          TORCHOPS_UNROLL
          for (int n = 0; n <= kOrder; ++n) columns.at[n][i] = activated.derivatives[n];
        }
      });
    });
  });
}

template class SweepTask<float>;
template class SweepTask<double>;

}  // namespace torchops
