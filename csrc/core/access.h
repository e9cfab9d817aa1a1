// How kernels read and write tensors: real or dual scalars, one or several at a time.
#pragma once

#include "core/dual.h"

namespace torchops {

// A kernel's input. A null tangent is zero; only kernels on dual numbers read it.
struct Input {
  const void* value = nullptr;
  const void* tangent = nullptr;
};

struct StridedMatrix {
  const void* data;
  int64_t row_stride, column_stride;
};

// The widest access, in bytes, that one GPU thread makes.
constexpr int kPackBytes = 16;

template <class T>
constexpr int kPackSize = kPackBytes / sizeof(T);

// V elements, aligned to the largest power of two that divides their size.
template <class T, int V>
struct alignas(lesser<int>((sizeof(T) * V) & -(sizeof(T) * V), kPackBytes)) Pack {
  T at[V];
};

template <int V, class T>
TORCHOPS_INLINE Pack<T, V> load_pack(const T* data) {
#ifdef __CUDA_ARCH__
  // Whole words, or the compiler splits the access and tracks each 16-bit half alone.
  if constexpr (sizeof(T) < 4 && sizeof(T) * V % 4 == 0) {
    using Words = Pack<uint32_t, sizeof(T) * V / 4>;
    return bit_cast<Pack<T, V>>(Words(*reinterpret_cast<const Words*>(data)));
  } else {
    return *reinterpret_cast<const Pack<T, V>*>(data);
  }
#else
  Pack<T, V> pack;
  TORCHOPS_UNROLL
  for (int v = 0; v < V; ++v) pack.at[v] = data[v];
  return pack;
#endif
}

template <int V, class T>
TORCHOPS_INLINE void store_pack(T* data, const Pack<T, V>& pack) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) < 4 && sizeof(T) * V % 4 == 0) {
    using Words = Pack<uint32_t, sizeof(T) * V / 4>;
    *reinterpret_cast<Words*>(data) = bit_cast<Words>(pack);
  } else {
    *reinterpret_cast<Pack<T, V>*>(data) = pack;
  }
#else
  TORCHOPS_UNROLL
  for (int v = 0; v < V; ++v) data[v] = pack.at[v];
#endif
}

// Element v of a pack, widened.
template <class T, int V>
TORCHOPS_INLINE RealOf<T> widen(const Pack<T, V>& pack, int v) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, BFloat16> && V % 2 == 0) {
    const uint32_t word = bit_cast<Pack<uint32_t, V / 2>>(pack).at[v / 2];
    return bit_cast<float>(v % 2 == 0 ? word << 16 : word & 0xffff0000U);
  }
#endif
  return widen(pack.at[v]);
}

template <class T, class S, int V>
TORCHOPS_INLINE Pack<T, V> narrow_pack(const S (&x)[V]) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2 && V % 2 == 0 && std::is_same_v<PartOf<S>, float>) {
    Pack<uint32_t, V / 2> words;
    TORCHOPS_UNROLL
    for (int v = 0; v < V / 2; ++v) {
      const float low = leading(x[2 * v]);
      const float high = leading(x[2 * v + 1]);
      if constexpr (std::is_same_v<T, Half>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(words.at[v]) : "f"(high), "f"(low));
      } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words.at[v]) : "f"(high), "f"(low));
      }
    }
    return bit_cast<Pack<T, V>>(words);
  }
#endif
  Pack<T, V> pack;
  TORCHOPS_UNROLL
  for (int v = 0; v < V; ++v) pack.at[v] = narrow<T>(leading(x[v]));
  return pack;
}

// Stores the leading parts of V scalars. On a GPU, `data` must be aligned as a Pack<T, V> is.
template <class T, class S, int V>
TORCHOPS_INLINE void store(T* data, const S (&x)[V]) {
  store_pack(data, narrow_pack<T>(x));
}

// Reads scalars S from storage T. With `Complete`, the caller vouches that a tangent is there.
template <class S, class T, bool Complete = false>
struct Reader {
  const T* value;
  const T* tangent;

  Reader() = default;
  TORCHOPS_INLINE Reader(const T* value, const T* tangent) : value(value), tangent(tangent) {}
  TORCHOPS_INLINE explicit Reader(const Input& input)
      : Reader(static_cast<const T*>(input.value), static_cast<const T*>(input.tangent)) {}

  TORCHOPS_INLINE bool has_tangent() const {
    return kIsDual<S> && (Complete || tangent != nullptr);
  }

  template <class Index>
  TORCHOPS_INLINE Reader operator+(Index i) const {
    return {value + i, has_tangent() ? tangent + i : nullptr};
  }

  template <class Index>
  TORCHOPS_INLINE S operator[](Index i) const {
    return make_scalar<S>(widen(value[i]), has_tangent() ? widen(tangent[i]) : 0);
  }

  template <class Index, int V>
  TORCHOPS_INLINE void load(Index i, S (&x)[V]) const {
#ifdef __CUDA_ARCH__
    const auto values = load_pack<V>(value + i);
    const auto tangents = has_tangent() ? load_pack<V>(tangent + i) : Pack<T, V>{};
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) x[v] = make_scalar<S>(widen(values, v), widen(tangents, v));
#else
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) x[v] = (*this)[i + v];
#endif
  }
};

// Calls body(S{}, T{}) with the storage type T of `dtype`, and its real or dual scalar S.
template <class Body>
void with_types(DType dtype, bool dual, const Body& body) {
  with_storage(dtype, [&](auto type) {
    with_scalar<RealOf<decltype(type)>>(dual, [&](auto scalar) { body(scalar, type); });
  });
}

template <class S>
TORCHOPS_INLINE S read_as(const Input& input, DType dtype, int64_t i) {
  using R = PartOf<S>;
  const bool has_tangent = kIsDual<S> && input.tangent != nullptr;
  return make_scalar<S>(load_as<R>(input.value, dtype, i),
                        has_tangent ? load_as<R>(input.tangent, dtype, i) : 0);
}

}  // namespace torchops
