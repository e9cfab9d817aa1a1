// A few adjacent elements as reals, inside a `vectorized` body. Compilers vectorise no conversion
// of float16 in hardware, so loops over that type take their elements through these.
#pragma once

#include "core/cpu.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace torchops {

// What one conversion takes at most.
constexpr int kHalfLanes = 16;

namespace detail {

#ifdef __x86_64__
// Every processor with AVX2 has these instructions.
template <int N>
__attribute__((target("avx,f16c"))) inline void convert_f16c(const Half* source, float* target) {
  const auto* halves = reinterpret_cast<const __m128i*>(source);
  if constexpr (N == 1) {
    *target = _cvtsh_ss(source->bits);
  } else if constexpr (N == 4) {
    _mm_storeu_ps(target, _mm_cvtph_ps(_mm_loadl_epi64(halves)));
  } else {
    _mm256_storeu_ps(target, _mm256_cvtph_ps(_mm_loadu_si128(halves)));
    if constexpr (N > 8) convert_f16c<N - 8>(source + 8, target + 8);
  }
}

template <int N>
__attribute__((target("avx,f16c"))) inline void convert_f16c(const float* source, Half* target) {
  auto* halves = reinterpret_cast<__m128i*>(target);
  if constexpr (N == 1) {
    target->bits = _cvtss_sh(*source, _MM_FROUND_TO_NEAREST_INT);
  } else if constexpr (N == 4) {
    _mm_storel_epi64(halves, _mm_cvtps_ph(_mm_loadu_ps(source), _MM_FROUND_TO_NEAREST_INT));
  } else {
    _mm_storeu_si128(halves, _mm256_cvtps_ph(_mm256_loadu_ps(source), _MM_FROUND_TO_NEAREST_INT));
    if constexpr (N > 8) convert_f16c<N - 8>(source + 8, target + 8);
  }
}

__attribute__((target("avx512f"))) inline void convert_avx512(const Half* source, float* target) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
  _mm512_storeu_ps(target, _mm512_maskz_cvtph_ps(0xffff, halves));
}

__attribute__((target("avx512f"))) inline void convert_avx512(const float* source, Half* target) {
  const __m256i halves =
      _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(source), _MM_FROUND_TO_NEAREST_INT);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(target), halves);
}
#endif

}  // namespace detail

// N is a size of `each_overlapping_piece`, and `Bytes` is what the body was called with.
template <int N, int Bytes, class From, class To>
TORCHOPS_INLINE void convert_lanes(Int<Bytes> /*bytes*/, const From* source, To* target) {
#ifdef __x86_64__
  if constexpr (Bytes > 16 && (std::is_same_v<void(From, To), void(Half, float)> ||
                               std::is_same_v<void(From, To), void(float, Half)>)) {
    if constexpr (Bytes == 64 && N == kHalfLanes) return detail::convert_avx512(source, target);
    return detail::convert_f16c<N>(source, target);
  }
#endif
  TORCHOPS_SIMD
  for (int lane = 0; lane < N; ++lane) put(target[lane], widen(source[lane]));
}

}  // namespace torchops
