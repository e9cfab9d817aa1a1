// Chooses the GPU kernels of equation_construction, and adds up their partial sums.
#include "gauss_newton/equations_cuda.cuh"

namespace torchops {
namespace {

constexpr int kMostAdders = 32;

// Threads along x take slots, and those along y share the splits.
template <class R>
__global__ void add_partials_kernel(EquationsForward args, PartialLayout layout,
                                    const R* partials) {
  __shared__ R sums[kMostAdders][kWarp];
  const int slots = layout.slots();
  const int slot = blockIdx.y * kWarp + threadIdx.x;
  const int2 tile = PartialLayout::row_and_column(slot % layout.tiles);
  const int p = tile.x * layout.edge + slot / layout.tiles / layout.edge;
  const int q = tile.y * layout.edge + slot / layout.tiles % layout.edge;
  const bool used = slot < slots && p <= q && p < args.parameters && q <= args.parameters;
  const R* column = partials + int64_t{blockIdx.x} * layout.splits * slots + slot;
  R sum = 0;
  wait_for_previous_kernel();
#pragma unroll 8
  for (int split = threadIdx.y; used && split < layout.splits; split += blockDim.y) {
    sum += column[int64_t{split} * slots];
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (!used || threadIdx.y != 0) return;
#pragma unroll 8
  for (int adder = 1; adder < blockDim.y; ++adder) sum += sums[adder][threadIdx.x];
  store_equation(args, blockIdx.x, p, q, sum);
}

}  // namespace

void add_partials(const Gpu& gpu, const EquationsForward& args, const PartialLayout& layout,
                  const void* partials) {
  const dim3 threads(kWarp, power_of_two_for(ceil_div(layout.splits, 8), kMostAdders));
  with_real(args.dtype, [&](auto real) {
    using R = decltype(real);
    launch(gpu, add_partials_kernel<R>,
           {args.batch, threads, 0, ceil_div(layout.slots(), kWarp), /*overlapped=*/true}, args,
           layout, static_cast<const R*>(partials));
  });
}

void run(const Gpu& gpu, const EquationsForward& args) {
  has_few_parameters(gpu, args) ? run_few(gpu, args) : run_many(gpu, args);
}

void run(const Gpu& gpu, const EquationsBackward& args) {
  has_few_parameters(gpu, args) ? run_few(gpu, args) : run_many(gpu, args);
}

}  // namespace torchops
