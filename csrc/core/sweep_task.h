// A task of the element-wise kernel on the CPU. It takes a tile of columns through some rows. Large
// planes are mapped one by one. For any others the parameters are spread out to one per column, so
// that the inner loop only reads arrays.
#pragma once

#include "core/cpu.h"
#include "core/sweep_tiling.h"

namespace torchops {

// All of a task but the map's own loop, which is thus the only code compiled for each map.
template <class R>
class SweepTask {
 public:
  SweepTask(const Sweep& sweep, const CpuTiling& tiling, const SweepOperands& counts);

  // Calls prepare(count) for new parameters, and loop(count) for each run of the task. Its sums go
  // to `partials`, if that is not null.
  using Loop = std::function<void(int64_t)>;
  void run(int64_t task, R* partials, const Loop& prepare, const Loop& loop);

  // Replaces the arguments in derivatives[0] by their activations, and fills in the rest to
  // `order`.
  void activate(Activation kind, int order, int64_t count);

  bool writes() const {
    return std::any_of(sweep_.outputs, sweep_.outputs + counts_.outputs,
                       [](const auto& output) { return output.data != nullptr; });
  }

  bool in_place = false;  // for this run
  const void* inputs[Sweep::kMost];
  void* outputs[Sweep::kMost];
  R* parameters[Sweep::kMost];
  R* sums[Sweep::kMost];
  R* derivatives[3] = {};
  // A run without parameters may be several rows, which a gap follows in each input. Each fills a
  // vector.
  int64_t row_length;
  int64_t gaps[Sweep::kMost] = {};
  // For large planes, the arrays of parameters and sums have a place for each channel of the tile.
  // A run has at least a vector of every plane that it touches.
  struct {
    int64_t inner, lead, channel;  // `lead` elements of that channel come first
  } planes{};

 private:
  void load_parameters(int64_t group, int64_t first, int64_t columns, const Loop& prepare);
  void spread_parameters(int64_t first, int64_t columns);
  TORCHOPS_INLINE void prefetch(int64_t row, int64_t first, int64_t columns) const;
  void run_planes(int64_t row, int64_t first, int64_t columns, const Loop& loop);
  void run_rows(int64_t row, int64_t rows, int64_t first, int64_t columns, const Loop& loop);
  void gather_sums(int64_t first, int64_t columns, R* partials) const;

  const Sweep& sweep_;
  const CpuTiling& tiling_;
  SweepOperands counts_;
  int64_t length_;
  int64_t loaded_for_ = -1;
  Scratch<R, 8192> arrays_;
  std::unique_ptr<char[]> constants_[Sweep::kMost];  // a run of each input that is one value
  Staging<R> input_staging_[Sweep::kMost], output_staging_[Sweep::kMost];
};

namespace detail {

// Pointers as local constants, which the loop's stores cannot be thought to change.
template <class Pointer, int N>
struct Columns {
  Pointer at[slots(N)] = {};

  template <class Source>
  TORCHOPS_INLINE explicit Columns(const Source* source) {
    TORCHOPS_UNROLL
    for (int i = 0; i < N; ++i) at[i] = static_cast<Pointer>(source[i]);
  }

  template <class R>
  TORCHOPS_INLINE void read(int64_t column, R* values) const {
    TORCHOPS_UNROLL
    for (int i = 0; i < N; ++i) values[i] = widen(at[i][column]);
  }
};

}  // namespace detail
}  // namespace torchops
