// How the stages of a walk reach memory on a GPU.
#pragma once

#include "core/cuda.cuh"
#include "lstm/sequence/walk.h"

namespace torchops {

// For a thread that takes any units of its row.
struct GuardedRows {
  static constexpr bool projects = true, has_notes = false;

  template <class T>
  struct Source {
    const T* data;
    bool present;

    TORCHOPS_INLINE T operator[](int i) const { return present ? data[i] : T{}; }
  };

  template <class T>
  struct Target {
    T* data;
    bool present;

    TORCHOPS_INLINE void set(int i, RealOf<T> value) const {
      if (present) data[i] = narrow<T>(value);
    }

    // One thread owns the sum, so its order is fixed. Atomics only spare it waiting for a load.
    TORCHOPS_INLINE void add(int i, T value) const {
#ifdef __CUDA_ARCH__
      if (present) atomicAdd(data + i, value);
#endif
    }
  };

  template <class T>
  static TORCHOPS_INLINE Source<T> source(const T* data, int64_t offset, bool present) {
    return {data + offset, present};
  }
  template <class T>
  static TORCHOPS_INLINE Target<T> target(T* data, int64_t offset, bool present) {
    return {data + offset, present};
  }
};

__device__ __forceinline__ void check_length(const Walk& walk, const Track& track) {
  if (walk.lengths == nullptr || !track.exists) return;
  TORCHOPS_DEVICE_CHECK(static_cast<uint64_t>(walk.lengths[track.row]) <= walk.steps,
                        "lstm_layer: expected lengths from 0 to the steps of the input");
}

}  // namespace torchops
