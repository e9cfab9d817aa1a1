#include "core/cuda.cuh"
#include "lstm/joined_factors.h"

namespace torchops {
namespace {

// A thread writes one pack.
template <class T>
struct JoinPack {
  JoinedFactors args;
  Divisor by_packs;

  __device__ __forceinline__ void operator()(int64_t number) const {
    constexpr int V = kPackSize<T>;
    int row = static_cast<int>(number);
    const int first = by_packs.split(row) * V;
    Pack<T, V> pack;
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) {
      int column = first + v;
      const T* source = nullptr;
      TORCHOPS_UNROLL
      for (const JoinedFactors::Block& block : args.blocks) {
        if (column >= 0 && column < block.columns && block.data != nullptr)
          source = static_cast<const T*>(block.data) + row * block.row_stride +
                   column * block.column_stride;
        column -= block.columns;
      }
      pack.at[v] = source != nullptr                  ? *source
                   : column == -1 && args.ends_in_one ? narrow<T>(1.0F)
                                                      : T{};
    }
    store_pack(static_cast<T*>(args.target) + number * V, pack);
  }
};

}  // namespace

void run(const Gpu& gpu, const JoinedFactors& args) {
  with_storage(args.dtype, [&](auto type) {
    using T = decltype(type);
    const int packs = args.columns / kPackSize<T>;
    for_each(gpu, args.rows * packs, JoinPack<T>{args, Divisor(packs)});
  });
}

}  // namespace torchops
