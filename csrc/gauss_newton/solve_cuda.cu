#include "core/cuda.cuh"
#include "gauss_newton/solve_math.h"

namespace torchops {
namespace {

// Threads along x share a row, and those along y share the rows.
struct Block {
  template <class Body>
  __device__ __forceinline__ void each(int count, const Body& body) const {
    for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < count; i += blockDim.x * blockDim.y)
      body(i);
  }
  template <class Body>
  __device__ __forceinline__ void each_row(int begin, int end, const Body& body) const {
#pragma unroll 1
    for (int i = begin + threadIdx.y; i < end; i += blockDim.y) body(i);
  }
  template <class Body>
  __device__ __forceinline__ void each_in_row(int begin, int end, const Body& body) const {
#pragma unroll 1
    for (int i = begin + threadIdx.x; i < end; i += blockDim.x) body(i);
  }
  template <class Body>
  __device__ __forceinline__ void each_independent(int begin, int end, const Body& body) const {
    each_in_row(begin, end, body);
  }
  __device__ __forceinline__ void sync() const { __syncthreads(); }
  __device__ __forceinline__ bool all(bool condition) const {
    return __syncthreads_and(condition) != 0;
  }
};

template <class S, bool OnChip>
__global__ void __launch_bounds__(1024)
    solve_kernel(const __grid_constant__ Solve args, S* scratch) {
  S* workspace = OnChip ? shared_memory<S>() : scratch + int64_t{blockIdx.x} * args.workspace();
  for (int64_t problem = blockIdx.x; problem < args.batch; problem += gridDim.x) {
    DampedSolver<S, Block>(args, problem, workspace, Block{}).run();
    __syncthreads();
  }
}

}  // namespace

void run(const Gpu& gpu, const Solve& args) {
  const int across = std::max(power_of_two_for(args.columns() / 2), 8);
  const bool crowded = args.batch > 4 * gpu.multiprocessors;
  const dim3 threads(
      across, std::max(power_of_two_for(args.parameters / (crowded ? 8 : 1)), kWarp / across));
  with_scalar<double>(args.dual, [&](auto scalar) {
    using S = decltype(scalar);
    const size_t bytes = sizeof(S) * args.workspace();
    if (bytes <= static_cast<size_t>(gpu.shared_bytes)) {
      return launch(gpu, solve_kernel<S, true>,
                    {std::min<int64_t>(args.batch, INT_MAX), threads, bytes}, args,
                    static_cast<S*>(nullptr));
    }
    const int64_t blocks = std::min<int64_t>(args.batch, gpu.multiprocessors);
    const auto scratch = allocate_scratch(gpu, blocks * bytes);
    launch(gpu, solve_kernel<S, false>, {blocks, threads}, args, static_cast<S*>(scratch.get()));
  });
}

}  // namespace torchops
