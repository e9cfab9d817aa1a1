// The list travels in the kernel's arguments, so there is no copy to the device.
#include "core/cuda.cuh"
#include "darknet/lists.h"

namespace torchops {
namespace {

constexpr int kThreads = 256;

template <int Operands>
struct Table {
  static constexpr int kMost =
      3800 / (sizeof(ListEntry<Operands>) + sizeof(int));  // arguments may take 4 KB
  ListEntry<Operands> entries[kMost];
  int first_blocks[kMost];
  int count;
};

template <class Update>
constexpr int kPacksPerThread = Update::operands == 1 ? 4 : 1;

template <class Update, class T>
constexpr int kChunk = kThreads * kPackSize<T> * kPacksPerThread<Update>;

template <int V, int Packs, class T, class Update, class Shared>
__device__ __forceinline__ bool update_packs(const Update& update, const Shared& shared,
                                             const ListEntry<Update::operands>& entry,
                                             int64_t first) {
  constexpr int N = Update::operands;
  using R = RealOf<T>;
  R values[Packs][N][V];
  TORCHOPS_UNROLL
  for (int i = 0; i < Packs * N; ++i)
    Reader<R, T>(Input{entry.data[i % N]}).load(first + i / N * kThreads * V, values[i / N][i % N]);
  bool raised = false;
  TORCHOPS_UNROLL
  for (int pack = 0; pack < Packs; ++pack, first += kThreads * V) {
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) {
      R x[N];
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n) x[n] = values[pack][n][v];
      raised |= update(shared, x, first + v);
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n) values[pack][n][v] = x[n];
    }
    TORCHOPS_UNROLL
    for (int n = 0; n < N; ++n) {
      if (update.writes() >> n & 1) store(static_cast<T*>(entry.data[n]) + first, values[pack][n]);
    }
  }
  return raised;
}

template <class Update, class T>
__global__ void __launch_bounds__(kThreads)
    list_kernel(Update update, const __grid_constant__ Table<Update::operands> table, bool* flag) {
  int index = 0;
  for (int step = 128; step > 0; step /= 2) {
    if (index + step < table.count && table.first_blocks[index + step] <= blockIdx.x) index += step;
  }
  const ListEntry<Update::operands>& entry = table.entries[index];
  const int64_t first = int64_t{blockIdx.x - table.first_blocks[index]} * kChunk<Update, T>;
  const int64_t end = min(first + kChunk<Update, T>, entry.count);
  uintptr_t addresses = 0;
  for (const void* data : entry.data) addresses |= reinterpret_cast<uintptr_t>(data);
  const auto shared = update.template start<RealOf<T>>(entry.extra);
  bool raised = false;
  if (addresses % kPackBytes == 0 && end - first == kChunk<Update, T>) {
    raised = update_packs<kPackSize<T>, kPacksPerThread<Update>, T>(
        update, shared, entry, first + threadIdx.x * kPackSize<T>);
  } else {
#pragma unroll 1
    for (int64_t i = first + threadIdx.x; i < end; i += kThreads)
      raised |= update_packs<1, 1, T>(update, shared, entry, i);
  }
  if (raised) *flag = true;
}

}  // namespace

template <class Update>
void run(const Gpu& gpu, const ListJob<Update>& job) {
  with_storage(job.dtype, [&](auto type) {
    using T = decltype(type);
    for (size_t next = 0; next < job.entries.size();) {
      Table<Update::operands> table{};
      int64_t blocks = 0;
      for (; next < job.entries.size() && table.count < table.kMost; ++next, ++table.count) {
        table.entries[table.count] = job.entries[next];
        table.first_blocks[table.count] = static_cast<int>(blocks);
        blocks += ceil_div(job.entries[next].count, kChunk<Update, T>);
      }
      launch(gpu, list_kernel<Update, T>, {blocks, kThreads}, job.update, table, job.flag);
    }
  });
}

TORCHOPS_LIST_UPDATES(const Gpu&);

}  // namespace torchops
