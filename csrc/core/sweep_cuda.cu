#include <numeric>

#include "core/sweep_cuda.cuh"

namespace torchops::detail {

bool is_dense(const Sweep& sweep) {
  return sweep.parameter_spacing.is_dense() && sweep.has_dense_columns();
}

bool allows_packs(const Sweep& sweep, int pack) {
  const auto aligned = [&](const void* data, DType dtype) {
    return reinterpret_cast<uintptr_t>(data) % std::min(pack * size_of(dtype), kPackBytes) == 0;
  };
  if (!is_dense(sweep)) return false;
  for (int n = 0; n < Sweep::kMost; ++n) {
    if (!aligned(sweep.inputs[n].data, sweep.dtype) || !aligned(sweep.outputs[n].data, sweep.dtype))
      return false;
    const auto& parameter = sweep.parameters[n];
    if (sweep.inner == 1 && !aligned(parameter.data, parameter.dtype)) return false;
  }
  return true;
}

bool has_packed_rows(const Sweep& sweep, int pack) {
  for (int n = 0; n < Sweep::kMost; ++n) {
    const int64_t pitches = sweep.inputs[n].pitch | sweep.outputs[n].pitch;
    if (sweep.groups * sweep.rows > 1 && pitches % pack != 0) return false;
  }
  return true;
}

int rows_to_join(const Sweep& sweep, int pack) {
  const int rows = pack / static_cast<int>(std::gcd<int64_t>(sweep.channels, pack));
  const auto is_whole = [&](const auto& operand) {
    return operand.data == nullptr || (operand.pitch == sweep.channels &&
                                       reinterpret_cast<uintptr_t>(operand.data) % kPackBytes == 0);
  };
  const bool joins = sweep.groups == 1 && sweep.inner == 1 && sweep.rows % rows == 0 &&
                     sweep.channels < kSmallSweep && sweep.rows * sweep.channels > kSmallSweep &&
                     is_dense(sweep) &&
                     std::all_of(sweep.inputs, std::end(sweep.inputs), is_whole) &&
                     std::all_of(sweep.outputs, std::end(sweep.outputs), is_whole);
  return joins ? rows : 0;
}

Sweep with_joined_rows(Sweep sweep, int rows) {
  sweep.rows /= rows;
  sweep.channels *= rows;
  for (int n = 0; n < Sweep::kMost; ++n)
    sweep.inputs[n].pitch = sweep.outputs[n].pitch = sweep.channels;
  return sweep;
}

GpuTiling gpu_tiling(const Sweep& sweep, const SweepShape& shape) {
  constexpr int64_t kMostSumRows = 1024;  // of one thread, which bounds its rounding error
  const int64_t packs = sweep.columns() / shape.pack;
  // A small sum is one launch, of narrow blocks that take all the rows.
  const bool small = shape.summing && sweep.inner == 1 && sweep.rows <= 512 &&
                     sweep.rows * sweep.columns() <= kSmallSweep;
  // Many small sums fill the GPU even if a thread takes several rows, and read whole cache lines.
  const bool many = small && sweep.groups * sweep.rows * sweep.columns() > kSmallSweep;
  const int64_t tallest = many ? ceil_div(sweep.rows, 2 * shape.rows_ahead) : sweep.rows;
  // Tall blocks leave fewer partial sums, and wide ones are all that few rows can fill.
  const int narrowest = small ? (many && shape.pack < 4 ? kWarp : 8)
                        : !shape.summing || sweep.inner > 1 || shape.pack < 4 ? kSweepThreads
                                                                              : 64;
  const int widest = std::max(narrowest, kSweepThreads / power_of_two_for(tallest, kSweepThreads));
  const int across = static_cast<int>(
      packs <= widest ? packs
                      : round_up(ceil_div(packs, ceil_div(packs, widest)), std::min(widest, 16)));
  constexpr int64_t kMostBlockElements = 1 << 28;
  const int64_t most_rows =
      std::clamp<int64_t>(kMostBlockElements / sweep.columns(), 1, sweep.rows);
  // Of many short groups, a block takes one, with enough rows for each thread.
  const int64_t most_down =
      sweep.groups > shape.resident ? ceil_div(most_rows, shape.rows_ahead) : most_rows;
  const int down = static_cast<int>(std::min<int64_t>(kSweepThreads / across, most_down));
  const int64_t others = sweep.groups * ceil_div(packs, across);
  const int64_t step = int64_t{down} * shape.rows_ahead;
  const int64_t steps = ceil_div(sweep.rows, step);
  int64_t block_steps = 1;
  if (small) {
    block_steps = steps;
  } else if (shape.summing) {
    // Blocks fill the GPU exactly once, or else often enough that a last partial wave is cheap.
    const int64_t splits = others * 8 <= shape.resident && shape.pack >= 4
                               ? shape.resident / others
                               : ceil_div(4 * shape.resident, others);
    block_steps =
        std::clamp(ceil_div(steps, splits), std::min<int64_t>(ceil_div(8, shape.rows_ahead), steps),
                   kMostSumRows / shape.rows_ahead);
  } else if (shape.has_parameters) {
    block_steps = std::clamp<int64_t>(steps * others / (8 * shape.resident), 1,
                                      ceil_div(8, shape.rows_ahead));
  }
  const int64_t block_rows = std::min(block_steps * step, most_rows);
  const PartialSums partials(sweep, int64_t{across} * shape.pack, ceil_div(sweep.rows, block_rows));
  const bool finishes =
      partials.splits == 1 && (partials.tiles == 1 || partials.tile_columns % sweep.inner == 0);
  return {across,
          down,
          sweep.columns(),
          sweep.columns(),
          0,
          0,
          false,
          static_cast<int>(block_rows),
          finishes,
          Divisor(across),
          Divisor(partials.tiles),
          Divisor(partials.splits),
          Divisor(std::min<int64_t>(sweep.inner, INT_MAX)),
          partials};
}

ChannelPieces::ChannelPieces(const Sweep& sweep) {
  const int pack = kPackBytes / size_of(sweep.dtype);
  if (sweep.dtype == DType::float64 || sweep.groups > 1 || sweep.inner < 2 * pack ||
      sweep.rows * sweep.columns() % pack != 0 || !allows_packs(sweep, pack))
    return;
  for (const auto& input : sweep.inputs) {
    const bool dense = input.data == nullptr || input.pitch == sweep.columns();
    if (sweep.rows * std::max(input.pitch, sweep.columns()) > 1 << 30) return;
    if (!dense && (input.pitch | sweep.columns()) % pack != 0) return;
  }
  const int64_t of_row =
      sweep.inner % pack == 0 ? sweep.inner / pack : (sweep.inner + 2 * pack - 2) / pack;
  count = static_cast<int>(of_row * sweep.rows);
  inner = static_cast<int>(sweep.inner);
  columns = static_cast<int>(sweep.columns());
  by_row = Divisor(of_row);
}

TeamTiling team_tiling(const Gpu& gpu, const ChannelPieces& pieces, const Sweep& sweep) {
  constexpr int kMostPieces = 1024;  // of one thread, which bounds its rounding error
  const bool clusters = gpu.hopper && has_hopper_code();
  const int size = power_of_two_for(
      sweep.rows == 1 ? std::max(pieces.count / 3, 4) : std::max(pieces.count / 8, 2),
      kMostTeamThreads * (clusters ? kLargestCluster : 1));
  const bool fills_gpu =
      sweep.channels * size >= gpu.multiprocessors * kMostTeamThreads || pieces.count <= 16 * size;
  if (!fills_gpu || pieces.count > kMostPieces * size) return {};
  return {size, __builtin_ctz(size), std::max(size / kMostTeamThreads, 1), pieces};
}

}  // namespace torchops::detail
