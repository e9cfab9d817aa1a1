#include "core/sweep_tiling.h"

#include <numeric>

#include "core/cpu.h"

namespace torchops {
namespace {

constexpr int64_t kLongestRunBytes = 8192;
constexpr int64_t kWidestGathered = 128;  // wider rows that lie apart are not copied together
constexpr int64_t kMostRuns = 256;        // of a task, which bounds the rounding error of its sums

// Whether every input that loops read from its tensor meets condition(n).
template <class Condition>
bool all_read(const Sweep& sweep, const SweepOperands& counts, const Condition& condition) {
  for (int n = 0; n < counts.inputs; ++n) {
    if (sweep.inputs[n].data != nullptr && !is_constant(sweep, n) && !condition(n)) return false;
  }
  return true;
}

// A run of every operand fits the first-level cache.
int64_t cached_run(const Sweep& sweep, const SweepOperands& counts) {
  const int bytes = sweep.dtype == DType::float64 ? sizeof(double) : sizeof(float);
  return kLongestRunBytes / bytes / (counts.total() > 8 ? 4 : counts.total() > 4 ? 2 : 1);
}

// Memory idles at the end of each run, so those that keep nothing in the cache are long. An absent
// or constant operand is kept there.
int64_t streamed_run(const Sweep& sweep, const SweepOperands& counts) {
  constexpr int64_t kLongest = 1 << 17, kLongestWithAbsent = 1 << 13, kRunsOfThread = 4;
  const auto is_absent = [](const auto& operand) { return operand.data == nullptr; };
  const bool absent = !sweep.has_dense_columns() ||
                      std::any_of(sweep.inputs, sweep.inputs + counts.inputs, is_absent) ||
                      std::any_of(sweep.outputs, sweep.outputs + counts.outputs, is_absent);
  return std::clamp(ceil_div(sweep.rows * sweep.columns(), kRunsOfThread * thread_count()),
                    cached_run(sweep, counts), absent ? kLongestWithAbsent : kLongest);
}

// Spreading parameters out pays only where many rows of small planes share them.
bool has_large_planes(const Sweep& sweep, const SweepOperands& counts) {
  constexpr int64_t kLargePlane = 128, kLeastColumns = 512;
  return counts.parameters > 0 && sweep.columns() >= kLeastColumns &&
         sweep.inner >= std::clamp<int64_t>(sweep.rows * kMostLanes / 2, kMostLanes, kLargePlane);
}

int64_t even_tile(int64_t columns, int64_t most) {
  return columns <= most ? columns : round_up(ceil_div(columns, ceil_div(columns, most)), 16);
}

CpuTiling tiling_of(const Sweep& sweep, int64_t tile, int64_t merged_rows,
                    int64_t most_runs = kMostRuns) {
  constexpr int64_t kTasks = 32;
  const int64_t others = sweep.groups * ceil_div(sweep.columns(), tile);
  const int64_t runs = std::max(ceil_div(sweep.rows / merged_rows, ceil_div(kTasks, others)),
                                kGrain / (merged_rows * tile));
  const int64_t task_rows = std::min(std::min(runs, most_runs) * merged_rows, sweep.rows);
  return {merged_rows, task_rows, PartialSums(sweep, tile, ceil_div(sweep.rows, task_rows))};
}

}  // namespace

bool is_constant(const Sweep& sweep, int n) {
  const Spacing& spacing = sweep.spacings[n];
  return sweep.inputs[n].data != nullptr && spacing.is_even() && spacing.steps[0] == 0 &&
         (sweep.inputs[n].pitch == 0 || sweep.groups * sweep.rows == 1);
}

CpuTiling CpuTiling::of(const Sweep& sweep, const SweepOperands& counts, bool staged) {
  const int64_t columns = sweep.columns();
  const bool halves = sweep.dtype == DType::float16;
  const bool readable =
      all_read(sweep, counts, [&](int n) { return sweep.spacings[n].is_dense(); }) &&
      !(halves && instruction_set() == InstructionSet::baseline);
  if (has_large_planes(sweep, counts)) {
    // Runs that need no arrays end only to bound the rounding error of their sums.
    constexpr int64_t kWidestTile = 1 << 15, kDirectRun = 4096;
    const SweepOperands in_arrays{counts.inputs, staged ? 2 : 0, counts.outputs, 0};
    const int64_t run = readable && !staged ? kDirectRun : cached_run(sweep, in_arrays);
    const int64_t tile = even_tile(columns, kWidestTile);
    CpuTiling tiling =
        tiling_of(sweep, tile, 1, ceil_div(kMostRuns, ceil_div(std::min(sweep.inner, tile), run)));
    tiling.in_place = readable;
    tiling.plane_run = run;
    return tiling;
  }
  const bool dense_outputs = std::all_of(
      sweep.outputs, std::end(sweep.outputs),
      [&](const auto& output) { return output.data == nullptr || output.pitch == columns; });
  const bool dense = dense_outputs && all_read(sweep, counts, [&](int n) {
                       return sweep.inputs[n].pitch == columns;
                     });
  // Gathering narrower rows costs less than mapping the overlap of their vectors.
  const bool row_by_row = !dense && dense_outputs && readable && counts.parameters == 0 &&
                          columns >= (staged ? 2 : 1) * kMostLanes;
  const bool streams =
      !staged && counts.parameters == 0 && readable && (sweep.rows == 1 || row_by_row);
  const int64_t run = streams ? streamed_run(sweep, counts) : cached_run(sweep, counts);
  int64_t merged = dense || row_by_row || columns <= kWidestGathered
                       ? std::clamp<int64_t>(run / columns, 1, sweep.rows)
                       : 1;
  const int64_t fills_vectors = kMostLanes / std::gcd<int64_t>(columns, kMostLanes);
  if (halves && counts.sums > 0 && merged > fills_vectors) merged -= merged % fills_vectors;
  CpuTiling tiling = tiling_of(sweep, even_tile(columns, run), merged);
  tiling.row_by_row = row_by_row && merged > 1;
  tiling.in_place = readable && (dense || tiling.row_by_row || merged == 1);
  tiling.streams = streams;
  return tiling;
}

}  // namespace torchops
