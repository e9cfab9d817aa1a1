// How a GPU thread reaches its own few units of a row.
#pragma once

#include "lstm/sequence/gpu_memory.cuh"
#include "lstm/sequence/unit_values.h"

namespace torchops {

// Elements as they were loaded, in whole registers. Packing or converting them would wait for them.
template <class T, int V>
struct Arriving {
  static constexpr int kWords = ceil_div(V * static_cast<int>(sizeof(T)), 4);
  Pack<uint32_t, kWords> words;
};

template <class T, int V>
TORCHOPS_INLINE UnitValues<V> widen(const Arriving<T, V>& x) {
  const auto elements = bit_cast<Pack<T, sizeof(x) / sizeof(T)>>(x.words);
  return bit_cast<UnitValues<V>>(Floats<V>::of([&](int v) { return widen(elements, v); }));
}

// The thread sees its units as unit zero. Tensors are aligned, and have fewer than 2³¹ elements.
template <int V, bool Projects = false>
struct OwnUnits {
  static constexpr bool projects = Projects, has_notes = false;
  int unit;

  template <class T>
  struct Target {
    T* data;
    unsigned offset;
    bool present;

    TORCHOPS_INLINE T* address(int i) const { return data + (offset + i); }

    TORCHOPS_INLINE void set(int i, const UnitValues<V>& values) const {
      if (present) store(address(i), bit_cast<Pack<float, V>>(values).at);
    }
    TORCHOPS_INLINE void add(int i, const UnitValues<V>& values) const {
      if (present) set(i, values + bit_cast<UnitValues<V>>(load_pack<V>(address(i))));
    }
  };

  template <class T>
  struct Source : Target<const T> {
    TORCHOPS_INLINE Arriving<T, V> operator[](int i) const {
      Arriving<T, V> loaded{};
      if constexpr (V * sizeof(T) >= 4) {
        if (this->present)
          loaded.words =
              load_pack<loaded.kWords>(reinterpret_cast<const uint32_t*>(this->address(i)));
      } else {
#ifdef __CUDA_ARCH__
        asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1];}"
            : "+r"(loaded.words.at[0])
            : "l"(this->address(i)), "r"(int{this->present}));
#endif
      }
      return loaded;
    }
  };

  template <class T>
  TORCHOPS_INLINE Source<T> source(const T* data, int64_t offset, bool present) const {
    return {target(data, offset, present)};
  }
  template <class T>
  TORCHOPS_INLINE Target<T> target(T* data, int64_t offset, bool present) const {
    return {data, static_cast<unsigned>(offset + unit), present};
  }
};

}  // namespace torchops
