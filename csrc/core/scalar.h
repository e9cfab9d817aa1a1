// Storage types, and the types that arithmetic on them runs in. For host and device.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define TORCHOPS_INLINE __host__ __device__ __forceinline__
#define TORCHOPS_UNROLL _Pragma("unroll")
#define TORCHOPS_ROLLED _Pragma("unroll 1")
#else
#define TORCHOPS_INLINE inline __attribute__((always_inline))
#define TORCHOPS_UNROLL _Pragma("GCC unroll 16")
#define TORCHOPS_ROLLED
#endif

namespace torchops {

enum class DType : uint8_t { float32, float64, float16, bfloat16, boolean };

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

TORCHOPS_INLINE constexpr int size_of(DType dtype) {
  return dtype == DType::float32   ? 4
         : dtype == DType::float64 ? 8
         : dtype == DType::boolean ? 1
                                   : 2;
}

inline const void* advance(const void* data, DType dtype, int64_t count) {
  return static_cast<const char*>(data) + count * size_of(dtype);
}

inline void* advance(void* data, DType dtype, int64_t count) {
  return static_cast<char*>(data) + count * size_of(dtype);
}

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::float32
                           : std::is_same_v<T, double> ? DType::float64
                           : std::is_same_v<T, Half>   ? DType::float16
                                                       : DType::bfloat16;

template <class To, class From>
TORCHOPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
TORCHOPS_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TORCHOPS_INLINE constexpr T greater(T a, T b) {
  return b > a ? b : a;
}

template <class A, class B>
TORCHOPS_INLINE constexpr A ceil_div(A a, B b) {
  return static_cast<A>((a + b - 1) / b);
}

template <class A, class B>
TORCHOPS_INLINE constexpr A round_up(A a, B b) {
  return static_cast<A>(ceil_div(a, b) * b);
}

TORCHOPS_INLINE float widen(float x) { return x; }
TORCHOPS_INLINE double widen(double x) { return x; }
TORCHOPS_INLINE float widen(const BFloat16& x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

// The host forms of the 16-bit conversions have no branches, so that loops over them vectorise.
TORCHOPS_INLINE float widen(const Half& x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
#else
  // For a shifted sign, GCC may spill 16 bits and load 32, which stalls the processor.
  const auto extended = static_cast<uint32_t>(static_cast<int16_t>(x.bits));
  const uint32_t magnitude = extended & 0x7fffU;
  const uint32_t rebias = magnitude >= 0x7c00U ? 0x70000000U : 0x38000000U;
  const auto subnormal = static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F;
  const uint32_t bits =
      magnitude < 0x400U ? bit_cast<uint32_t>(subnormal) : (magnitude << 13) + rebias;
  return bit_cast<float>(bits | (extended & 0x80000000U));
#endif
}

TORCHOPS_INLINE uint32_t bfloat16_bits(float x) {
  const auto bits = bit_cast<uint32_t>(x);
  const uint32_t rounded = (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
  return (bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded;
}

TORCHOPS_INLINE BFloat16 to_bfloat16(float x) {
#ifdef __CUDA_ARCH__
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
#else
  return {static_cast<uint16_t>(bfloat16_bits(x))};
#endif
}

TORCHOPS_INLINE Half to_half(float x) {
#ifdef __CUDA_ARCH__
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
#else
  const auto bits = bit_cast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7fffffffU;
  // Floats near 0.5 are spaced as half's subnormals are, so this addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  const uint32_t normal = (magnitude - 0x38000000U + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
  uint32_t result = magnitude < 0x38800000U ? subnormal : lesser(normal, 0x7c00U);
  result = magnitude > 0x7f800000U ? 0x7e00U : result;
  return {static_cast<uint16_t>(result | (bits >> 16 & 0x8000U))};
#endif
}

template <class T, class R>
TORCHOPS_INLINE T narrow(R x) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(static_cast<float>(x));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(static_cast<float>(x));
  } else {
    return static_cast<T>(x);
  }
}

// `target = narrow<T>(x)`, in the form that GCC vectorises: it cannot do so for whole structs.
template <class T, class R>
TORCHOPS_INLINE void put(T& target, R x) {
  if constexpr (sizeof(T) == 2) {
    target.bits = narrow<T>(x).bits;
  } else {
    target = narrow<T>(x);
  }
}

// Access with the type chosen at run time: for small or cold operands, which then cost no
// template instances.
template <class R>
TORCHOPS_INLINE R load_as(const void* data, DType dtype, int64_t i) {
  if (dtype == DType::float32) return static_cast<R>(static_cast<const float*>(data)[i]);
  if (dtype == DType::bfloat16) return widen(static_cast<const BFloat16*>(data)[i]);
  if (dtype == DType::float16) return widen(static_cast<const Half*>(data)[i]);
  if constexpr (std::is_same_v<R, double>) {
    if (dtype == DType::float64) return static_cast<const double*>(data)[i];
  }
  return static_cast<const uint8_t*>(data)[i] != 0 ? R{1} : R{0};
}

template <class R>
TORCHOPS_INLINE void store_as(void* data, DType dtype, int64_t i, R x) {
  if (dtype == DType::bfloat16) {
    static_cast<BFloat16*>(data)[i] = narrow<BFloat16>(x);
  } else if (dtype == DType::float16) {
    static_cast<Half*>(data)[i] = narrow<Half>(x);
  } else if (dtype == DType::float32) {
    static_cast<float*>(data)[i] = static_cast<float>(x);
  } else if constexpr (std::is_same_v<R, double>) {
    static_cast<double*>(data)[i] = x;
  }
}

// The visitors below turn a run-time choice into a template argument of `body`.
template <int N>
using Int = std::integral_constant<int, N>;

template <class Body>
void with_storage(DType dtype, Body&& body) {
  if (dtype == DType::float32) return body(float{});
  if (dtype == DType::float64) return body(double{});
  if (dtype == DType::float16) return body(Half{});
  return body(BFloat16{});
}

// For kernels that float64 does not take.
template <class Body>
void with_narrow_storage(DType dtype, Body&& body) {
  if (dtype == DType::float32) return body(float{});
  return dtype == DType::float16 ? body(Half{}) : body(BFloat16{});
}

template <class Body>
void with_real(DType dtype, Body&& body) {
  return dtype == DType::float64 ? body(double{}) : body(float{});
}

// For kernels that only move elements.
template <class Body>
void with_word(int bytes, const Body& body) {
  return bytes == 2 ? body(uint16_t{}) : bytes == 4 ? body(uint32_t{}) : body(uint64_t{});
}

template <class Body>
void with_flag(bool flag, Body&& body) {
  return flag ? body(std::true_type{}) : body(std::false_type{});
}

// Picks the first choice that is at least `value`, or else the last.
template <int First, int... Rest, class Body>
void with_bound(int64_t value, Body&& body) {
  if constexpr (sizeof...(Rest) > 0) {
    if (value > First) return with_bound<Rest...>(value, body);
  }
  return body(Int<First>{});
}

}  // namespace torchops
