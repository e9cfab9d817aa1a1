#include "core/cuda.cuh"
#include "core/strided_copy.h"

namespace torchops {
namespace {

constexpr int kThreads = 256;
constexpr int kPacks = 2;

template <class Word>
constexpr int kBlockElements = kThreads * kPacks * kPackSize<Word>;

// Far parts of the target may read the same sectors. Blocks take turns among such `siblings`, each
// a `part` of so many elements, so that the second finds those sectors in L2.
struct Turns {
  Divisor siblings, blocks_of_part;
  int part;
};

template <int Dims>
struct Digits {
  Divisor sizes[Dims];
  // An item's offset is the sum of these times its number, and times each quotient of that.
  unsigned steps[Dims];

  __device__ __forceinline__ int offset(int item) const {
    unsigned sum = item * steps[0];
    TORCHOPS_UNROLL
    for (int dim = 1; dim < Dims; ++dim) {
      item = sizes[dim - 1].quotient(item);
      sum += item * steps[dim];
    }
    return static_cast<int>(sum);
  }
};

template <class Word, int Dims>
__global__ void __launch_bounds__(kThreads)
    strided_copy_kernel(int count, Digits<Dims> digits, Turns turns,
                        const Word* __restrict__ source, Word* __restrict__ target) {
  constexpr int V = kPackSize<Word>;
  int outer = blockIdx.x;
  const int sibling = turns.siblings.split(outer);
  const int within = turns.blocks_of_part.split(outer);
  const int start = (outer * turns.siblings.divisor + sibling) * turns.part;
  const int corner = round_up(start, kBlockElements<Word>) + within * kBlockElements<Word>;
  if (corner >= start + turns.part) return;
  const int first = corner + threadIdx.x * V;
  Pack<Word, V> packs[kPacks];
  TORCHOPS_UNROLL
  for (int i = 0; i < kPacks * V; ++i) {
    const int item = min(first + i / V * kThreads * V + i % V, count - 1);
    packs[i / V].at[i % V] = __ldg(shifted(source, digits.offset(item)));
  }
  TORCHOPS_UNROLL
  for (int u = 0; u < kPacks; ++u) {
    const int at = first + u * kThreads * V;
    if (at + V <= count) {
      store_pack(shifted(target, at), packs[u]);
    } else {
      TORCHOPS_UNROLL
      for (int v = 0; v < V - 1; ++v) {
        if (at + v < count) target[at + v] = packs[u].at[v];
      }
    }
  }
}

Turns turns_of(const StridedCopy& args, int block_elements) {
  constexpr int kLeastPart = 1 << 16;
  int siblings = 1;
  int part = args.count;
  int nearest = args.strides[0];
  for (int dim = 1, below = args.sizes[0]; dim < args.dims; below *= args.sizes[dim++]) {
    if (args.strides[dim] >= nearest || below < kLeastPart) continue;
    nearest = args.strides[dim];
    siblings = args.sizes[dim];
    part = below;
  }
  return {Divisor(siblings), Divisor(ceil_div(part, block_elements)), part};
}

}  // namespace

void run(const Gpu& gpu, const StridedCopy& args) {
  with_word(args.element_bytes, [&](auto word) {
    using Word = decltype(word);
    with_bound<1, 2, 3, 4, StridedCopy::kMostDims>(args.dims, [&](auto dims) {
      Digits<dims> digits{};
      for (int dim = 0; dim < args.dims; ++dim) {
        digits.sizes[dim] = Divisor(args.sizes[dim]);
        digits.steps[dim] = args.strides[dim];
        if (dim > 0) digits.steps[dim] -= digits.sizes[dim - 1].divisor * args.strides[dim - 1];
      }
      const Turns turns = turns_of(args, kBlockElements<Word>);
      launch(gpu, strided_copy_kernel<Word, dims>,
             {int64_t{args.count / turns.part} * turns.blocks_of_part.divisor, kThreads},
             args.count, digits, turns, static_cast<const Word*>(args.source),
             static_cast<Word*>(args.target));
    });
  });
}

}  // namespace torchops
