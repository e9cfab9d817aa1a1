// A block takes eight sequences forward on tensor cores. A warp holds the weights of eight units,
// and each thread the states of two of them in one row, as PTX's mma lays out its result.
#include "core/lstm_cell.h"
#include "core/tensor_cores.cuh"
#include "lstm/sequence/small_walk.h"

namespace torchops {
namespace {

constexpr int kMostUnits = 128, kWarpUnits = 8, kChunk = 16;
// Half of what an mma takes. The rest of a step is slower, so whole tiles gain under a fifth.
constexpr int kRows = 8;

// Two neighbouring units of one row.
template <class T>
struct UnitPair {
  uint32_t bits;

  static __device__ __forceinline__ UnitPair read(const void* data, int at) {
    return {*reinterpret_cast<const uint32_t*>(shifted(static_cast<const T*>(data), at))};
  }
  static __device__ __forceinline__ UnitPair read_or_zero(const void* data, int at) {
    return data == nullptr ? UnitPair{} : read(data, at);
  }
  static __device__ __forceinline__ UnitPair of(const float (&values)[2]) {
    return bit_cast<UnitPair>(narrow_pack<T>(values));
  }
  __device__ __forceinline__ float operator[](int i) const {
    return widen(bit_cast<Pack<T, 2>>(bits), i);
  }
  __device__ __forceinline__ void write(void* data, int at) const {
    if (data != nullptr) *reinterpret_cast<uint32_t*>(shifted(static_cast<T*>(data), at)) = bits;
  }
};

// Within a chunk of the depth, a lane takes four neighbours, of both the states and the weights.
template <class T, int Chunks>
__global__ void __launch_bounds__(kWarp * Chunks * kChunk / kWarpUnits)
    tiled_forward_kernel(const __grid_constant__ Walk walk) {
  using Pair = UnitPair<T>;
  // An odd number of chunks spreads the rows over the banks.
  __shared__ __align__(8) Pair states[2][kRows][(Chunks | 1) * kChunk / 2];
  const int units = walk.hidden;
  const int direction = blockIdx.y;
  const int line = threadIdx.x % kWarp / 4;
  const int quarter = threadIdx.x % 4;
  const int first_unit = threadIdx.x / kWarp * kWarpUnits;
  const int unit = first_unit + 2 * quarter;
  Pack<uint32_t, 2> weights[4][Chunks] = {};
  Pair biases[4];
  TORCHOPS_UNROLL
  for (int n = 0; n < 4; ++n) {
    const int gate = (4 * direction + n) * units;
    biases[n] = Pair::read_or_zero(walk.parameters.value, gate + unit);
    const T* own = static_cast<const T*>(walk.weight_hh) + (gate + first_unit + line) * units;
    TORCHOPS_UNROLL
    for (int chunk = 0; chunk < Chunks; ++chunk) {
      const int k = chunk * kChunk + 4 * quarter;
      if (k < units) weights[n][chunk] = load_pack<2>(reinterpret_cast<const uint32_t*>(own + k));
    }
  }
  for (int i = threadIdx.x; i < sizeof(states) / sizeof(Pair); i += blockDim.x)
    (&states[0][0][0])[i] = {};
  __syncthreads();

  // Rows past the batch repeat its last, and write nothing.
  const int wanted_row = blockIdx.x * kRows + line;
  const Track track{min(wanted_row, walk.batch - 1), direction, wanted_row < walk.batch};
  const int state_at = static_cast<int>(track.slot(walk)) * units + unit;
  const int first_slot = track.plain_slot(walk, 0);
  const int slot_step = track.plain_slot(walk, 1) - first_slot;
  Pair hidden = Pair::read_or_zero(walk.first_hidden, state_at);
  const Pair first_cells = Pair::read_or_zero(walk.first_cell.value, state_at);
  float cells[2] = {first_cells[0], first_cells[1]};
  states[0][line][unit / 2] = hidden;

  // The products of the next two steps are on their way.
  Pair coming[2][4];
  const auto fetch = [&](int step, int turn) {
    const int at = (first_slot + min(step, walk.steps - 1) * slot_step) * 4 * units + unit;
    TORCHOPS_UNROLL
    for (int n = 0; n < 4; ++n) coming[turn][n] = Pair::read(walk.products.value, at + n * units);
  };
  const auto advance = [&](int step, int turn) {
    float gates[4][4] = {};
    TORCHOPS_UNROLL
    for (int i = 0; i < 8; ++i)
      gates[i / 2][i % 2] = coming[turn][i / 2][i % 2] + biases[i / 2][i % 2];
    fetch(step + 2, turn);
    __syncthreads();
    TORCHOPS_UNROLL
    for (int chunk = 0; chunk < Chunks; ++chunk) {
      const auto words = load_pack<2>(&states[turn][line][chunk * kChunk / 2 + 2 * quarter].bits);
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n)
        multiply_add<T>({words.at[0], 0, words.at[1], 0}, weights[n][chunk].at, gates[n]);
    }
    const Pair hidden_before = hidden;
    const Pair cells_before = Pair::of(cells);
    float next[2];
    TORCHOPS_UNROLL
    for (int v = 0; v < 2; ++v) {
      cells[v] = CellUpdate<float>::from(gates[0][v], gates[2][v], gates[1][v]).next_cell(cells[v]);
      next[v] = CellOutput<float>::from(gates[3][v], cells[v]).next_hidden();
    }
    hidden = states[1 - turn][line][unit / 2] = Pair::of(next);
    if (!track.exists) return;
    const int row_at = (first_slot + step * slot_step) * units;
    hidden.write(walk.output, row_at + unit);
    if (walk.cells.value == nullptr) return;
    hidden_before.write(walk.recurrent, row_at + unit);
    cells_before.write(walk.cells.value, row_at + unit);
    TORCHOPS_UNROLL
    for (int n = 0; n < 4; ++n)
      Pair::of({gates[n][0], gates[n][1]})
          .write(walk.products.value, 4 * row_at + n * units + unit);
  };
  fetch(0, 0);
  fetch(1, 1);
  TORCHOPS_ROLLED
  for (int step = 0; step < walk.steps; step += 2) {
    advance(step, 0);
    if (step + 1 < walk.steps) advance(step + 1, 1);
  }
  if (!track.exists) return;
  hidden.write(walk.last_hidden, state_at);
  Pair::of(cells).write(walk.last_cell, state_at);
}

}  // namespace

double tiled_walk_cycles(const Gpu& gpu, const Walk& walk) {
  if (!walk.is_plain() || walk.backward || size_of(walk.dtype) != 2 || walk.hidden > kMostUnits ||
      walk.hidden % kWarpUnits != 0 || !walk.is_compact())
    return INFINITY;
  // Fitted to an H100.
  const double blocks =
      ceil_div(ceil_div(walk.batch, kRows) * walk.directions, gpu.multiprocessors);
  const double busy = walk.hidden * (walk.cells.value == nullptr ? 12.0 : 19.0);
  return (walk.steps + 4.0) * greater(blocks * busy, 380 + 1.25 * busy);
}

void run_tiled_walk(const Gpu& gpu, const Walk& walk) {
  const Grid grid{ceil_div(walk.batch, kRows),
                  static_cast<unsigned>(walk.hidden / kWarpUnits * kWarp), 0, walk.directions};
  with_bound<1, 2, 3, 4, 6, kMostUnits / kChunk>(ceil_div(walk.hidden, kChunk), [&](auto chunks) {
    launch(gpu,
           walk.dtype == DType::float16 ? tiled_forward_kernel<Half, chunks>
                                        : tiled_forward_kernel<BFloat16, chunks>,
           grid, walk);
  });
}

}  // namespace torchops
