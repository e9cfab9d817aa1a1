// Row programs on the GPU.
#pragma once

#include "core/cluster_team.cuh"
#include "core/grid_team.cuh"
#include "core/rows.h"
#include "core/span.cuh"

namespace torchops {

namespace detail {

template <class T, int Pass>
constexpr int kPackOf = Pass < 2         ? kPackSize<T>
                        : sizeof(T) == 8 ? 1
                                         : 4;

template <class Program, class AnyRow>
__device__ __forceinline__ void point_inputs(const RowJob& job, AnyRow& row) {
  TORCHOPS_UNROLL
  for (int n = 0; n < Program::Inputs::tensors; ++n) {
    const std::remove_reference_t<decltype(row.inputs[n])> input(job.inputs[n]);
    row.inputs[n] =
        input.value == nullptr ? input : input + row.index * Program::Inputs::count(n) * job.width;
  }
}

template <class Program, class AnyRow>
__device__ __forceinline__ void point_outputs(const RowJob& job, AnyRow& row, bool active) {
  row.head = min(static_cast<int>(-row.index * job.width & (AnyRow::pack - 1)), job.width);
  TORCHOPS_UNROLL
  for (int n = 0; n < Program::Outputs::tensors; ++n) {
    auto* data = static_cast<std::remove_reference_t<decltype(row.outputs[n])>>(job.outputs[n]);
    row.outputs[n] = data != nullptr && active
                         ? data + row.index * Program::Outputs::count(n) * job.width
                         : nullptr;
  }
}

// For programs that only pass over their inputs several times: a block's rows are first copied to
// shared memory, in whole pieces for any width.
template <class Program, int Pass, class T, int V>
__global__ void __launch_bounds__(kMostTeamThreads)
    staged_rows_kernel(const __grid_constant__ RowProgram<Program, Pass> call, int team_bits,
                       int span) {
  const RowJob& job = call.job;
  const int teams = blockDim.x >> team_bits;
  const int64_t first = int64_t{blockIdx.x} * teams;
  const int rows = static_cast<int>(min(job.rows - first, int64_t{teams}));
  const int own = threadIdx.x >> team_bits;
  Row<Pass, T, T, V, false> row{first + min(own, rows - 1), job.width};
  char* buffer = shared_memory();
  const auto stage = [&](const void* data) -> const T* {
    const int bytes = job.width * sizeof(T);
    const char* start = fetch_span<0>(buffer, data, first * bytes, rows * bytes);
    buffer += span;
    return reinterpret_cast<const T*>(start) + min(own, rows - 1) * job.width;
  };
  TORCHOPS_UNROLL
  for (int n = 0; n < (Pass == 0 ? Program::forward_inputs : Program::Inputs::tensors); ++n) {
    row.inputs[n].value = stage(job.inputs[n].value);
    if (Pass == 2 && job.inputs[n].tangent != nullptr)
      row.inputs[n].tangent = stage(job.inputs[n].tangent);
  }
  point_outputs<Program>(job, row, own < rows);
  finish_fetches();
  call.program(GpuTeam{1 << team_bits, static_cast<int>(threadIdx.x) & ((1 << team_bits) - 1)},
               row);
}

// A block, or a cluster of several, takes rows in turn, with its work and its share of the sums in
// scratch memory.
template <class Program, int Pass, class T, class P, int Blocks>
__global__ void __launch_bounds__(kMostTeamThreads)
    rows_kernel(const __grid_constant__ RowProgram<Program, Pass> call, void* work,
                RealOf<T>* sums) {
  using AnyRow = Row<Pass, T, P, Program::Parameters::tensors == 0 ? kPackOf<T, Pass> : 1, false>;
  using S = typename AnyRow::S;
  const RowJob& job = call.job;
  const auto team = [] {
    if constexpr (Blocks > 1) {
      return ClusterTeam(Blocks);
    } else {
      return ClusterTeam::own_block();
    }
  }();
  const auto sync = [&] { Blocks > 1 ? team.sync() : __syncthreads(); };
  let_next_kernel_start();
  AnyRow row{blockIdx.x / Blocks, job.width};
  row.work = work == nullptr ? shared_memory<S>()
                             : static_cast<S*>(work) + row.index * Program::work * job.width;
  sums += row.index * Program::Parameters::total * job.width;
  if (Pass > 0) team.each(Program::Parameters::total * job.width, [&](int i) { sums[i] = 0; });
  sync();
  TORCHOPS_UNROLL
  for (int n = 0; n < Program::Parameters::tensors; ++n) {
    row.parameters[n] = Reader<S, P>(job.parameters[n]);
    row.sums[n] = sums;
    sums += Program::Parameters::count(n) * job.width;
  }
  for (; job.rows > row.index; row.index += gridDim.x / Blocks) {
    point_inputs<Program>(job, row);
    point_outputs<Program>(job, row, true);
    call.program(team, row);
    sync();
  }
}

// For programs without parameters, on rows too long for shared memory. With several blocks on each
// row, few rows are in flight, and the passes after the first find theirs in L2.
template <class Program, int Pass, class T, class Team, class... Memory>
__global__ void __launch_bounds__(kMostTeamThreads, 2)
    long_rows_kernel(const __grid_constant__ RowProgram<Program, Pass> call, int blocks,
                     Memory... memory) {
  const RowJob& job = call.job;
  Row<Pass, T, T, kPackOf<T, Pass>, false> row{blockIdx.x / blocks, job.width};
  point_inputs<Program>(job, row);
  point_outputs<Program>(job, row, true);
  const Team team(blocks, memory...);
  call.program(team, row);
}

template <class Parameters, class R>
__global__ void finish_rows_kernel(RowJob job, const R* sums, int blocks) {
  __shared__ R parts[kWarp][kWarp];
  const int size = Parameters::total * job.width;
  int i = blockIdx.x * kWarp + threadIdx.x;
  R total = 0;
  wait_for_previous_kernel();
#pragma unroll 4
  for (int block = threadIdx.y; i < size && block < blocks; block += blockDim.y)
    total += sums[int64_t{block} * size + i];
  parts[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y != 0) return;
  for (int y = 1; y < blockDim.y; ++y) total += parts[y][threadIdx.x];
  TORCHOPS_UNROLL
  for (int n = 0; n < Parameters::tensors; i -= Parameters::count(n++) * job.width) {
    if (i >= 0 && i < Parameters::count(n) * job.width && job.sums[n] != nullptr)
      store_as(job.sums[n], job.parameter_dtype, i, total);
  }
}

template <class T, class Program, int Pass>
bool try_staged_rows(const Gpu& gpu, const RowProgram<Program, Pass>& call) {
  constexpr int kSmallBlock = 128;
  const RowJob& job = call.job;
  int operands = 0;
  for (const Input& input : job.inputs)
    operands += (input.value != nullptr) + (input.tangent != nullptr);
  const int64_t row_bytes = int64_t{job.width} * sizeof(T);
  const int team = row_bytes <= 2048 ? power_of_two_for(row_bytes / 64)
                                     : power_of_two_for(row_bytes / 128, kMostTeamThreads);
  const int threads = team > kWarp ? team : kSmallBlock;
  const int64_t span = span_bytes(threads / team * row_bytes);
  if (operands * span + 1024 > gpu.shared_bytes) return false;
  constexpr int V = kPackOf<T, Pass>;
  const auto kernel = staged_rows_kernel<Program, Pass, T, V>;
  launch(gpu, kernel,
         {ceil_div(job.rows, threads / team), static_cast<unsigned>(threads),
          static_cast<size_t>(operands * span)},
         call, __builtin_ctz(team), static_cast<int>(span));
  return true;
}

// For rows so few that a cluster on each would leave most of the GPU idle.
template <class T, class Program, int Pass>
bool try_few_rows(const Gpu& gpu, const RowProgram<Program, Pass>& call) {
  constexpr int64_t kLeastBlockBytes = 1 << 15;
  const RowJob& job = call.job;
  const auto kernel = long_rows_kernel<Program, Pass, T, GridTeam, GridTeam::Slot*>;
  const int64_t most =
      std::min<int64_t>(resident_blocks(gpu, kernel, kMostTeamThreads, 0) / job.rows,
                        job.width * sizeof(T) / kLeastBlockBytes);
  const int blocks = power_of_two_for(most + 1, INT_MAX) / 2;
  if (blocks <= kLargestCluster) return false;
  const int64_t all = job.rows * blocks;
  const auto slots = allocate_scratch(gpu, GridTeam::kSlotsOfBlock * all * sizeof(GridTeam::Slot));
  return launch_together(gpu, kernel, {all, kMostTeamThreads}, call, blocks,
                         static_cast<GridTeam::Slot*>(slots.get()));
}

template <class T, class P, int Blocks = 1, class Program, int Pass>
void launch_rows(const Gpu& gpu, const RowProgram<Program, Pass>& call) {
  using R = RealOf<T>;
  constexpr size_t kMostSharedWork = 64 * 1024;
  const RowJob& job = call.job;
  if constexpr (Blocks == 1 && Program::Parameters::tensors > 0) {
    // The wider the rows, the more of them may have a cluster each.
    constexpr int kWideRow = 8192, kMostShares = 4;
    const int shares = std::min(job.width / kWideRow, kMostShares);
    if (job.rows * kMostShares <= gpu.multiprocessors * shares && gpu.hopper && has_hopper_code())
      return launch_rows<T, P, kLargestCluster>(gpu, call);
  }
  const int threads = std::max(
      power_of_two_for(job.width / (job.rows > 2 * gpu.multiprocessors ? 4 : 1), kMostTeamThreads),
      kWarp);
  const size_t work_bytes = sizeof(R) * (Pass == 2 ? 2 : 1) * Program::work * job.width;
  const size_t shared = Blocks == 1 && work_bytes <= kMostSharedWork ? work_bytes : 0;
  const auto kernel = rows_kernel<Program, Pass, T, P, Blocks>;
  const int64_t teams =
      job.rows <= gpu.multiprocessors
          ? job.rows
          : std::min<int64_t>(job.rows, resident_blocks(gpu, kernel, threads, shared));
  const int64_t size = Pass == 0 ? 0 : int64_t{Program::Parameters::total} * job.width;
  const auto work = shared == work_bytes ? nullptr : allocate_scratch(gpu, teams * work_bytes);
  const auto sums = size == 0 ? nullptr : allocate_scratch(gpu, teams * size * sizeof(R));
  Grid grid{teams * Blocks, static_cast<unsigned>(threads), shared};
  grid.cluster = Blocks;
  launch(gpu, kernel, grid, call, work.get(), static_cast<R*>(sums.get()));
  launch(
      gpu, finish_rows_kernel<typename Program::Parameters, R>,
      {ceil_div(size, kWarp), dim3(kWarp, power_of_two_for(teams / 8)), 0, 1, /*overlapped=*/true},
      job, static_cast<const R*>(sums.get()), static_cast<int>(teams));
}

}  // namespace detail

template <class Program, int Pass>
void run(const Gpu& gpu, const RowProgram<Program, Pass>& call) {
  with_storage(call.job.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (Program::Parameters::tensors == 0) {
      if (detail::try_staged_rows<T>(gpu, call) || detail::try_few_rows<T>(gpu, call)) return;
      if (gpu.hopper && has_hopper_code()) {
        Grid grid{call.job.rows * kLargestCluster, kMostTeamThreads};
        grid.cluster = kLargestCluster;
        return launch(gpu, detail::long_rows_kernel<Program, Pass, T, ClusterTeam>, grid, call,
                      grid.cluster);
      }
    } else if (call.job.parameter_dtype != call.job.dtype) {
      return detail::launch_rows<T, RealOf<T>>(gpu, call);
    }
    detail::launch_rows<T, T>(gpu, call);
  });
}

}  // namespace torchops
