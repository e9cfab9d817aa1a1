// A few adjacent elements as reals, inside a `vectorized` body. GCC does not find the hardware's
// conversion of float16 in `widen`, and converts a few bfloat16 values in vectors of half the
// width.
#pragma once

#include "core/cpu.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace torchops {

namespace detail {

#ifdef __x86_64__
// Every processor with AVX2 also has F16C.
template <int N, class T>
__attribute__((target("avx2,f16c"))) inline void convert_avx2(const T* source, float* target) {
  constexpr bool kHalf = std::is_same_v<T, Half>;
  const auto* packed = reinterpret_cast<const __m128i*>(source);
  if constexpr (N == 1) {
    *target = kHalf ? _cvtsh_ss(source->bits) : widen(*source);
  } else if constexpr (N == 4) {
    const __m128i bits = _mm_loadl_epi64(packed);
    _mm_storeu_ps(target, kHalf ? _mm_cvtph_ps(bits)
                                : _mm_castsi128_ps(_mm_slli_epi32(_mm_cvtepu16_epi32(bits), 16)));
  } else {
    const __m128i bits = _mm_loadu_si128(packed);
    _mm256_storeu_ps(
        target, kHalf ? _mm256_cvtph_ps(bits)
                      : _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16)));
    if constexpr (N > 8) convert_avx2<N - 8>(source + 8, target + 8);
  }
}

// As bfloat16, each in a lane of 32 bits.
template <class Vector>
TORCHOPS_INLINE void round_lanes(const float* source, Vector& rounded) {
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
  uint32_t bits[kLanes];
  TORCHOPS_SIMD
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = bfloat16_bits(source[lane]);
  memcpy(&rounded, bits, sizeof(Vector));
}

template <int N, class T>
__attribute__((target("avx2,f16c"))) inline void convert_avx2(const float* source, T* target) {
  constexpr bool kHalf = std::is_same_v<T, Half>;
  auto* packed = reinterpret_cast<__m128i*>(target);
  if constexpr (N == 1) {
    target->bits = kHalf ? _cvtss_sh(*source, _MM_FROUND_TO_NEAREST_INT) : narrow<T>(*source).bits;
  } else if constexpr (N == 4) {
    __m128i rounded;
    round_lanes(source, rounded);
    _mm_storel_epi64(packed, kHalf ? _mm_cvtps_ph(_mm_loadu_ps(source), _MM_FROUND_TO_NEAREST_INT)
                                   : _mm_packus_epi32(rounded, rounded));
  } else {
    __m256i rounded;
    round_lanes(source, rounded);
    _mm_storeu_si128(packed,
                     kHalf ? _mm256_cvtps_ph(_mm256_loadu_ps(source), _MM_FROUND_TO_NEAREST_INT)
                           : _mm_packus_epi32(_mm256_castsi256_si128(rounded),
                                              _mm256_extracti128_si256(rounded, 1)));
    if constexpr (N > 8) convert_avx2<N - 8>(source + 8, target + 8);
  }
}

// GCC warns of the forms without a mask, whose unused operand it leaves undefined.
constexpr __mmask16 kAllLanes = 0xffff;

template <class T>
__attribute__((target("avx512f"))) inline void convert_avx512(const T* source, float* target) {
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
  if constexpr (std::is_same_v<T, Half>) {
    _mm512_storeu_ps(target, _mm512_maskz_cvtph_ps(kAllLanes, bits));
  } else {
    const __m512i spread = _mm512_maskz_cvtepu16_epi32(kAllLanes, bits);
    _mm512_storeu_ps(target, _mm512_castsi512_ps(_mm512_maskz_slli_epi32(kAllLanes, spread, 16)));
  }
}

template <class T>
__attribute__((target("avx512f"))) inline void convert_avx512(const float* source, T* target) {
  __m512i rounded;
  round_lanes(source, rounded);
  _mm256_storeu_si256(
      reinterpret_cast<__m256i*>(target),
      std::is_same_v<T, Half>
          ? _mm512_maskz_cvtps_ph(kAllLanes, _mm512_loadu_ps(source), _MM_FROUND_TO_NEAREST_INT)
          : _mm512_maskz_cvtepi32_epi16(kAllLanes, rounded));
}
#endif

}  // namespace detail

// N is a size of `each_overlapping_piece`, and `Bytes` is what the body was called with.
template <int N, int Bytes, class From, class To>
TORCHOPS_INLINE void convert_lanes(Int<Bytes> /*bytes*/, const From* source, To* target) {
#ifdef __x86_64__
  if constexpr (Bytes > 16 && sizeof(From) + sizeof(To) == sizeof(Half) + sizeof(float)) {
    if constexpr (Bytes == 64 && N == kMostLanes) return detail::convert_avx512(source, target);
    return detail::convert_avx2<N>(source, target);
  }
#endif
  TORCHOPS_SIMD
  for (int lane = 0; lane < N; ++lane) put(target[lane], widen(source[lane]));
}

}  // namespace torchops
