// A few lanes share a node. Each keeps its columns of the weight, and of the weight's gradient.
#include "core/span.cuh"
#include "trees/class_scores.h"

namespace torchops {
namespace {

constexpr int kThreads = 128;
constexpr int kClasses = ClassScores::kMostClasses;
constexpr int kUsualClasses = 5;
constexpr int kAhead = 8;

template <class T, int V, int Classes>
struct Lane {
  int lanes, rank, column;
  bool inside;
  int64_t first, stride;  // of its nodes
  float weight[Classes][V] = {};

  __device__ __forceinline__ Lane(const ClassScores& args, int lane_bits)
      : lanes(1 << lane_bits),
        rank(threadIdx.x & (lanes - 1)),
        column(rank * V),
        inside(column < args.size),
        first(global_thread() >> lane_bits),
        stride(int64_t{gridDim.x} * kThreads >> lane_bits) {
    TORCHOPS_UNROLL
    for (int c = 0; c < Classes; ++c) {
      if (inside && c < args.classes)
        Reader<float, T>(Input{args.weight}).load(c * args.size + column, weight[c]);
    }
  }

  // Calls body(node, whether it exists, state, the gradient of this rank's class), equally often on
  // all lanes of a warp. `grads` may be null.
  template <class Body>
  __device__ __forceinline__ void each(const ClassScores& args, const void* grads,
                                       const Body& body) const {
    for (int64_t base = 0; base < args.nodes; base += kAhead * stride) {
      // In whole words, or each load would be waited for, to part its 16-bit halves.
      using Word = std::conditional_t<sizeof(T) * V % 4 == 0, uint32_t, T>;
      constexpr int kWords = sizeof(T) * V / sizeof(Word);
      Pack<Word, kWords> packs[kAhead] = {};
      T own[kAhead] = {};
      TORCHOPS_UNROLL
      for (int u = 0; u < kAhead; ++u) {
        const int64_t node = base + u * stride + first;
        if (inside && node < args.nodes)
          packs[u] = load_pack<kWords>(reinterpret_cast<const Word*>(
              static_cast<const T*>(args.states) + node * args.size + column));
        if (grads != nullptr && rank < args.classes && node < args.nodes)
          own[u] = static_cast<const T*>(grads)[node * args.classes + rank];
      }
      TORCHOPS_UNROLL
      for (int u = 0; u < kAhead; ++u) {
        const int64_t node = base + u * stride + first;
        body(node, node < args.nodes, bit_cast<Pack<T, V>>(packs[u]), widen(own[u]));
      }
    }
  }
};

template <class T, int V, int Classes>
__global__ void __launch_bounds__(kThreads) scores_kernel(const ScoresForward args, int lane_bits) {
  const Lane<T, V, Classes> lane(args, lane_bits);
  float bias[Classes] = {};
  TORCHOPS_UNROLL
  for (int c = 0; c < Classes; ++c) {
    if (args.bias != nullptr && c < args.classes && lane.rank == 0)
      bias[c] = widen(static_cast<const T*>(args.bias)[c]);
  }
  lane.each(args, nullptr, [&](int64_t node, bool exists, const Pack<T, V>& state, float /*grad*/) {
    float sums[kClasses] = {};
    TORCHOPS_UNROLL
    for (int c = 0; c < Classes; ++c) {
      sums[c] = bias[c];
      TORCHOPS_UNROLL
      for (int v = 0; v < V; ++v) sums[c] += lane.weight[c][v] * widen(state, v);
    }
    // Each exchange halves the classes that a lane keeps, until it has the one of its rank.
    TORCHOPS_UNROLL
    for (int half = kClasses / 2; half > 0; half /= 2) {
      const bool upper = (lane.rank & half) != 0;
      TORCHOPS_UNROLL
      for (int c = 0; c < half; ++c) {
        // A choice between the elements themselves would move the array to local memory.
        const float low = sums[c];
        const float high = sums[half + c];
        sums[c] = (upper ? high : low) + shuffle_xor(upper ? low : high, half);
      }
    }
    for (int distance = kClasses; distance < lane.lanes; distance *= 2)
      sums[0] += shuffle_xor(sums[0], distance);
    if (exists && lane.rank < args.classes)
      static_cast<T*>(args.scores)[node * args.classes + lane.rank] = narrow<T>(sums[0]);
  });
}

// A thread for each node, whose short packs would leave lanes more to exchange than to multiply.
// `Staged` states are first copied to shared memory, whose banks suit rows of no whole packs.
template <class T, bool Staged>
__global__ void __launch_bounds__(kThreads) node_scores_kernel(const ScoresForward args) {
  const int64_t node = global_thread();
  const T* state = static_cast<const T*>(args.states) + node * args.size;
  if constexpr (Staged) {
    const int64_t first = node - threadIdx.x;
    const int bytes = args.size * sizeof(T);
    const auto nodes = static_cast<int>(min(args.nodes - first, int64_t{kThreads}));
    state = reinterpret_cast<const T*>(
                fetch_span<kThreads>(shared_memory(), args.states, first * bytes, nodes * bytes)) +
            threadIdx.x * args.size;
    finish_fetches();
  }
  if (node >= args.nodes) return;
  const T* weight = static_cast<const T*>(args.weight);
  float sums[kClasses] = {};
#pragma unroll 4
  for (int k = 0; k < args.size; ++k) {
    const float value = widen(state[k]);
    TORCHOPS_UNROLL
    for (int c = 0; c < kClasses; ++c) {
      if (c < args.classes) sums[c] += value * widen(weight[c * args.size + k]);
    }
  }
  TORCHOPS_UNROLL
  for (int c = 0; c < kClasses; ++c) {
    if (c >= args.classes) break;
    const float bias = args.bias == nullptr ? 0 : widen(static_cast<const T*>(args.bias)[c]);
    static_cast<T*>(args.scores)[node * args.classes + c] = narrow<T>(sums[c] + bias);
  }
}

// `partials` is [classes, size + 1, blocks], with the bias's gradient as the last column.
template <class T, int V, int Classes>
__global__ void __launch_bounds__(kThreads, 4)
    scores_backward_kernel(const ScoresBackward args, int lane_bits, float* partials) {
  const Lane<T, V, Classes> lane(args, lane_bits);
  let_next_kernel_start();
  float sums[Classes][V + 1] = {};
  lane.each(
      args, args.grad_scores, [&](int64_t node, bool exists, const Pack<T, V>& state, float own) {
        float grad_state[V] = {};
        TORCHOPS_UNROLL
        for (int c = 0; c < Classes; ++c) {
          const float grad = __shfl_sync(kWholeWarp, own, c, lane.lanes);
          sums[c][V] += grad;
          TORCHOPS_UNROLL
          for (int v = 0; v < V; ++v) {
            grad_state[v] += grad * lane.weight[c][v];
            sums[c][v] += grad * widen(state, v);
          }
        }
        if (exists && lane.inside && args.grad_states != nullptr)
          store(static_cast<T*>(args.grad_states) + node * args.size + lane.column, grad_state);
      });
  if (partials == nullptr) return;
  __shared__ float exchange[V + 1][kThreads];
  TORCHOPS_UNROLL
  for (int c = 0; c < Classes; ++c) {
    if (c >= args.classes) break;
    TORCHOPS_UNROLL
    for (int v = 0; v <= V; ++v) exchange[v][threadIdx.x] = sums[c][v];
    __syncthreads();
    for (int column = threadIdx.x; column <= args.size; column += kThreads) {
      const float* parts = column == args.size ? exchange[V] : exchange[column % V] + column / V;
      float total = 0;
      for (int thread = 0; thread < kThreads; thread += lane.lanes) total += parts[thread];
      partials[(c * (args.size + 1) + column) * gridDim.x + blockIdx.x] = total;
    }
    __syncthreads();
  }
}

// A warp adds up one element of a gradient.
__global__ void finish_scores_kernel(const ScoresBackward args, const float* partials, int blocks) {
  const auto element = static_cast<int>(global_thread() / kWarp);
  const int c = element / (args.size + 1);
  const int column = element % (args.size + 1);
  if (c >= args.classes) return;
  wait_for_previous_kernel();
  float total = 0;
#pragma unroll 8
  for (int block = threadIdx.x % kWarp; block < blocks; block += kWarp)
    total += partials[element * blocks + block];
  total = sum_over_lanes(total);
  void* target = column == args.size ? args.grad_bias : args.grad_weight;
  if (target != nullptr && threadIdx.x % kWarp == 0)
    store_as(target, args.dtype, column == args.size ? c : c * args.size + column, total);
}

// Calls body(T{}, Int<V>{}, Int<Classes>{}, lane_bits, blocks that would each take one round of
// nodes).
template <class Body>
void with_lanes(const ClassScores& args, const Body& body) {
  with_narrow_storage(args.dtype, [&](auto type) {
    const int pack = ClassScores::pack_for(args.size);
    const int lanes = std::max(power_of_two_for(args.size / pack), kClasses);
    with_bound<1, 2, 4>(pack, [&](auto bound) {
      with_bound<kUsualClasses, kClasses>(args.classes, [&](auto classes) {
        body(type, bound, classes, __builtin_ctz(lanes),
             ceil_div(args.nodes * lanes, kThreads * kAhead));
      });
    });
  });
}

}  // namespace

void run(const Gpu& gpu, const ScoresForward& args) {
  constexpr int kWidestNarrow = 16;
  if (args.size <= kWidestNarrow || ClassScores::pack_for(args.size) < 4) {
    return with_narrow_storage(args.dtype, [&](auto type) {
      using T = decltype(type);
      const bool staged = args.size > kWidestNarrow;
      const size_t shared = staged ? span_bytes(kThreads * args.size * sizeof(T)) : 0;
      launch(gpu, staged ? node_scores_kernel<T, true> : node_scores_kernel<T, false>,
             {ceil_div(args.nodes, kThreads), kThreads, shared}, args);
    });
  }
  with_lanes(args, [&](auto type, auto /*pack*/, auto classes, int lane_bits, int64_t blocks) {
    const auto kernel = scores_kernel<decltype(type), 4, classes>;
    blocks = std::min<int64_t>(blocks, resident_blocks(gpu, kernel, kThreads, 0));
    launch(gpu, kernel, {blocks, kThreads}, args, lane_bits);
  });
}

void run(const Gpu& gpu, const ScoresBackward& args) {
  with_lanes(args, [&](auto type, auto pack, auto classes, int lane_bits, int64_t blocks) {
    const auto kernel = scores_backward_kernel<decltype(type), pack, classes>;
    blocks = std::min<int64_t>(blocks, resident_blocks(gpu, kernel, kThreads, 0));
    const bool summing = args.grad_weight != nullptr || args.grad_bias != nullptr;
    const int elements = summing ? args.classes * (args.size + 1) : 0;
    const auto scratch =
        summing ? allocate_scratch(gpu, sizeof(float) * elements * blocks) : nullptr;
    auto* partials = static_cast<float*>(scratch.get());
    launch(gpu, kernel, {blocks, kThreads}, args, lane_bits, partials);
    launch(gpu, finish_scores_kernel,
           {ceil_div(elements * kWarp, kThreads), kThreads, 0, 1, /*overlapped=*/true}, args,
           static_cast<const float*>(partials), static_cast<int>(blocks));
  });
}

}  // namespace torchops
