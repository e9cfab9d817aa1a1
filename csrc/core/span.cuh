// Moves runs of global memory to and from shared memory in 16-byte pieces, whatever their length
// and element size. A run keeps its offset within a piece, so a buffer needs `span_bytes`.
#pragma once

#include "core/cuda.cuh"

namespace torchops {

TORCHOPS_INLINE constexpr int64_t span_bytes(int64_t bytes) {
  return round_up(bytes, kPackBytes) + kPackBytes;
}

// Starts copying one item of 4, 8 or 16 bytes.
template <class T>
__device__ __forceinline__ void fetch_element(T* target, const T* source) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(target));
  if constexpr (sizeof(T) == kPackBytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(source),
                 "n"(sizeof(T))
                 : "memory");
  }
}

// Starts copying bytes [first, first + count) of `base`, which is 16-byte aligned, and returns
// where they will lie after `finish_fetches`. `Threads` is the size of the block, or 0 if that
// varies.
template <int Threads>
__device__ __forceinline__ char* fetch_span(char* buffer, const void* base, int64_t first,
                                            int count) {
  const int lead = static_cast<int>(first) & (kPackBytes - 1);
  const char* source = static_cast<const char*>(base) + (first - lead);

  const int end = count == 0 ? 0 : lead + count;
#pragma unroll 2
  for (int at = threadIdx.x * kPackBytes; at + kPackBytes <= end;
       at += (Threads > 0 ? Threads : blockDim.x) * kPackBytes) {
    fetch_element(reinterpret_cast<uint4*>(buffer + at),
                  reinterpret_cast<const uint4*>(source + at));
  }
  // The last piece may reach past the tensor, so it goes by words and then by bytes.
  if (end % kPackBytes != 0 && threadIdx.x < 3) {
    const int word = (end & -kPackBytes) + 4 * threadIdx.x;
    const int byte = (end & -4) + threadIdx.x;
    if (word + 4 <= end)
      fetch_element(reinterpret_cast<uint32_t*>(buffer + word),
                    reinterpret_cast<const uint32_t*>(source + word));
    if (byte < end) buffer[byte] = source[byte];
  }
  return buffer + lead;
}

// Waits for this thread's own batches of fetches, but for the latest few.
template <int Latest>
__device__ __forceinline__ void finish_own_fetches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Latest) : "memory");
}

__device__ __forceinline__ void end_fetch_batch() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

__device__ __forceinline__ void finish_fetches() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// The reverse of `fetch_span`, for elements of at least two bytes.
template <int Threads>
__device__ __forceinline__ void store_span(const char* buffer, void* base, int64_t first,
                                           int count) {
  const int lead = static_cast<int>(first) & (kPackBytes - 1);
  char* target = static_cast<char*>(base) + (first - lead);
  const int end = lead + count;
  const int whole_begin = min(lead == 0 ? 0 : kPackBytes, end);
  const int whole_end = max(end & -kPackBytes, whole_begin);
#pragma unroll 2
  for (int at = whole_begin + threadIdx.x * kPackBytes; at < whole_end;
       at += Threads * kPackBytes) {
    *reinterpret_cast<uint4*>(target + at) = *reinterpret_cast<const uint4*>(buffer + at);
  }
  if (threadIdx.x < kPackBytes) {
    const bool head = threadIdx.x < kPackBytes / 2;
    const int at = (head ? lead : whole_end - kPackBytes) + 2 * threadIdx.x;
    if (at < (head ? whole_begin : end)) {
      *reinterpret_cast<uint16_t*>(target + at) = *reinterpret_cast<const uint16_t*>(buffer + at);
    }
  }
}

// For kernels whose blocks pass through a tensor in order: asks for a later block's share to be
// brought into L2, so that short-lived threads do not wait on memory.
struct Lookahead {
  const char* data = nullptr;
  int64_t bytes = 0;
  unsigned block_bytes = 0;

  Lookahead() = default;
  Lookahead(const Gpu& gpu, const void* tensor, int64_t size, int64_t blocks) {
    constexpr int64_t kMostBlockBytes = 1 << 17;
    if (!gpu.hopper || size / blocks > kMostBlockBytes) return;
    data = static_cast<const char*>(tensor);
    bytes = size / kPackBytes * kPackBytes;
    block_bytes = round_up(ceil_div(size, blocks), kPackBytes);
    // Just past the blocks that are running.
    distance = std::min<int64_t>(16 * gpu.multiprocessors, ceil_div(kReach, block_bytes));
  }

  __device__ __forceinline__ void fetch() const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x != 0) return;
    const int64_t first = (blockIdx.x + int64_t{distance}) * block_bytes;
    if (first >= bytes) return;
    const auto count = static_cast<unsigned>(min(bytes - first, int64_t{block_bytes}));
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data + first), "r"(count));
#endif
  }

 private:
  static constexpr int64_t kReach = 8 << 20;
  int distance = 0;
};

}  // namespace torchops
