// The CPU loop: one body, compiled for each instruction set and chosen at run time.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "core/access.h"
#include "core/device.h"
#include "core/math.h"
#include "core/simd.h"

// Precedes a loop whose iterations do not depend on each other.
#ifdef __clang__
#define TORCHOPS_SIMD _Pragma("clang loop vectorize(assume_safety)")
#else
#define TORCHOPS_SIMD _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

namespace torchops {

// Elements of cheap work that are worth another thread.
constexpr int64_t kGrain = 16384;

namespace detail {

template <class Body>
__attribute__((flatten, noinline)) void run_baseline(const Body& body) {
  body(Int<16>{});
}

#ifdef __x86_64__
template <class Body>
__attribute__((flatten, target("avx2,fma,f16c"))) void run_avx2(const Body& body) {
  body(Int<32>{});
}

template <class Body>
__attribute__((flatten, target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c"))) void run_avx512(
    const Body& body) {
  body(Int<64>{});
}
#endif

}  // namespace detail

// Calls body(Int<bytes in a register>), with all that it calls inlined for that instruction set.
template <class Body>
void vectorized(const Body& body) {
#ifdef __x86_64__
  const InstructionSet set = instruction_set();
  if (set == InstructionSet::avx512) return detail::run_avx512(body);
  if (set == InstructionSet::avx2) return detail::run_avx2(body);
#endif
  detail::run_baseline(body);
}

// Threads over [0, count), where each item has `cost` elements of work.
template <class Body>
void parallel_ranges(int64_t count, int64_t cost, const Body& body) {
  parallel_for(count, kGrain / std::max<int64_t>(cost, 1), std::cref(body));
}

// The same, with body(begin, end) vectorised.
template <class Body>
void vectorized_ranges(int64_t count, int64_t cost, const Body& body) {
  parallel_ranges(count, cost, [&](int64_t begin, int64_t end) {
    vectorized([&](auto /*bytes*/) { body(begin, end); });
  });
}

// The floats in the widest vector, and so the longest piece.
constexpr int kMostLanes = 16;

// The reals in a vector, or else the shortest piece of several.
template <class R, int Bytes>
constexpr int kPieceLanes = std::max<int>(Bytes / sizeof(R), 4);

// Calls body(Int<size>) with the longest piece that `count` elements fill. Arrays stay in registers
// only if `Most` is no more than a vector's lanes.
template <int Most = kMostLanes, class Body>
TORCHOPS_INLINE void with_piece_size(int64_t count, const Body& body) {
  if constexpr (Most < 4) {
    body(Int<1>{});
  } else {
    count >= Most ? body(Int<Most>{}) : with_piece_size<Most / 2>(count, body);
  }
}

// Calls body(size, first) for pieces that cover [begin, end). The last overlaps the one before, so
// that none is left to a scalar loop; the body must not mind.
template <int Size, class Body>
TORCHOPS_INLINE void each_overlapping_piece(Int<Size> size, int64_t begin, int64_t end,
                                            const Body& body) {
  for (int64_t start = begin; start < end; start += Size)
    body(size, lesser<int64_t>(start, end - Size));
}

// The same for [0, count), with the longest pieces that fit.
template <class Body>
TORCHOPS_INLINE void each_overlapping_piece(int64_t count, const Body& body) {
  with_piece_size(count, [&](auto size) __attribute__((always_inline)) {
    each_overlapping_piece(size, 0, count, body);
  });
}

// Whether a lane lies past the first `repeated`, whose type is as wide as the vector's elements.
template <class Lane>
TORCHOPS_INLINE bool is_lane_new(int lane, Lane repeated) {
  if constexpr (std::is_same_v<Lane, Int<0>>) {
    return true;
  } else {
    static constexpr Lane kNumbers[kMostLanes] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                  8, 9, 10, 11, 12, 13, 14, 15};
    return kNumbers[lane] >= repeated;
  }
}

// Adds body(i, terms)'s N terms to `sums`, for i in [0, count). A fixed number of running sums per
// term lets the loop vectorise without the compiler's licence to reorder. The body must
// take i in the type of `count`: narrowing it would turn its loads into gathers. If it is
// `Repeatable`, the last vector overlaps the one before, and adds only what is new.
template <bool Repeatable = false, class Index, class S, int N, class Body>
TORCHOPS_INLINE void add_terms(Index count, S (&sums)[N], const Body& body) {
  using R = PartOf<S>;
  using Lane = typename Simd<R, 16>::Lane;
  constexpr Index kRun = 1024;  // bounds the rounding error of a running sum
  Index i = 0;
  const auto add_vectors = [&](auto width) __attribute__((always_inline)) {
    constexpr int kLanes = width;
    while (i <= count - kLanes) {
      R running[N][kParts<S>][kLanes] = {};
      const auto add_vector = [&](Index first, auto repeated) __attribute__((always_inline)) {
        TORCHOPS_SIMD
        for (int lane = 0; lane < kLanes; ++lane) {
          const bool is_new = is_lane_new(lane, repeated);
          S terms[N];
          body(first + lane, terms);
          TORCHOPS_UNROLL
          for (int n = 0; n < N; ++n) {
            running[n][0][lane] += either(is_new, primal(terms[n]), R{0});
            if constexpr (kIsDual<S>)
              running[n][1][lane] += either(is_new, leading(terms[n]), R{0});
          }
        }
      };
      for (const Index end = i + lesser<Index>(kRun, count - i); i <= end - kLanes; i += kLanes)
        add_vector(i, Int<0>{});
      if (Repeatable && kLanes == kMostLanes && i < count && i > count - kLanes) {
        add_vector(count - kLanes, static_cast<Lane>(kLanes - (count - i)));
        i = count;
      }
      // Read as they were written, which for a few doubles is in halves.
      using Parts = Simd<R, kLanes == kMostLanes ? kLanes * sizeof(R) : 16>;
      const auto total = [](const R* lanes) {
        auto sum = Parts::load(lanes);
        if constexpr (Parts::lanes < kLanes) sum += Parts::load(lanes + Parts::lanes);
        return Parts::sum(sum);
      };
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n)
        sums[n] += make_scalar<S>(total(running[n][0]), total(running[n][kParts<S> - 1]));
    }
  };
  add_vectors(Int<kMostLanes>{});
  add_vectors(Int<4>{});
  for (; i < count; ++i) {
    S terms[N];
    body(i, terms);
    TORCHOPS_UNROLL
    for (int n = 0; n < N; ++n) sums[n] += terms[n];
    asm("");  // too short to gain from vectorising
  }
}

void convert(const void* source, DType dtype, float* target, int64_t count);
void convert(const void* source, DType dtype, double* target, int64_t count);
void convert(const float* source, void* target, DType dtype, int64_t count);
void convert(const double* source, void* target, DType dtype, int64_t count);

// Short rows that lie `stride` elements apart in a tensor, and side by side as reals.
struct SpacedRows {
  int64_t rows, width, stride;
  int step = 1;  // between the elements of a row that is read

  int64_t size() const { return rows * width; }
  bool is_dense() const { return step == 1 && (rows == 1 || width == stride); }

  template <class R>
  void gather(const void* source, DType dtype, R* target) const;
  template <class R>
  void scatter(const R* source, void* target, DType dtype) const;
};

// Memory that starts on a cache line, since a vector that straddles two takes twice as long to
// store. A little of it lies in the object, which spares small calls the allocator.
template <class R, int InlineBytes>
class Scratch {
 public:
  Scratch() {}  // NOLINT(modernize-use-equals-default): that would let `inline_` be zeroed
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  R* data() const { return data_; }
  int64_t capacity() const { return capacity_; }

  // The contents are lost.
  void resize(int64_t count) {
    capacity_ = count;
    data_ = inline_;
    if (count * sizeof(R) <= InlineBytes) return;
    constexpr int64_t kLine = 64 / sizeof(R);
    heap_.reset(new R[count + kLine]);
    data_ = heap_.get() + (-reinterpret_cast<uintptr_t>(heap_.get()) / sizeof(R)) % kLine;
  }

 private:
  alignas(64) R inline_[InlineBytes / sizeof(R)];
  std::unique_ptr<R[]> heap_;
  R* data_ = nullptr;
  int64_t capacity_ = -1;
};

// Presents a short run of a tensor as reals, in place if it has that type, so that loops are
// compiled for no other type and test no pointer. An absent tensor reads as zeros.
template <class R>
class Staging {
 public:
  __attribute__((noinline)) const R* read(const void* data, DType dtype, int64_t first,
                                          int64_t count) {
    if (data == nullptr) return reserve(count);
    if (dtype == kDTypeOf<R>) return static_cast<const R*>(data) + first;
    return copy(data, dtype, first, count);
  }

  // A private copy, with `slack` more elements that may be read.
  __attribute__((noinline)) R* copy(const void* data, DType dtype, int64_t first, int64_t count,
                                    int64_t slack = 0) {
    R* target = reserve(count + slack);
    if (data != nullptr) convert(advance(data, dtype, first), dtype, target, count);
    return target;
  }

  // Where to put results; `commit` then delivers them.
  __attribute__((noinline)) R* target(void* data, DType dtype, int64_t first, int64_t count) {
    const bool direct = data != nullptr && dtype == kDTypeOf<R>;
    return direct ? static_cast<R*>(data) + first : reserve(count);
  }

  __attribute__((noinline)) void commit(void* data, DType dtype, int64_t first, int64_t count) {
    if (data == nullptr || dtype == kDTypeOf<R>) return;
    convert(scratch_.data(), advance(data, dtype, first), dtype, count);
  }

  // The same three for rows that lie apart.
  const R* read(const void* data, DType dtype, int64_t first, const SpacedRows& run) {
    if (data == nullptr || run.is_dense()) return read(data, dtype, first, run.size());
    run.gather(advance(data, dtype, first), dtype, reserve(run.size()));
    return scratch_.data();
  }
  R* target(void* data, DType dtype, int64_t first, const SpacedRows& run) {
    return target(run.is_dense() ? data : nullptr, dtype, first, run.size());
  }
  void commit(void* data, DType dtype, int64_t first, const SpacedRows& run) {
    if (data == nullptr || run.is_dense()) return commit(data, dtype, first, run.size());
    run.scatter(scratch_.data(), advance(data, dtype, first), dtype);
  }

 private:
  R* reserve(int64_t count) {
    if (scratch_.capacity() < count) {
      scratch_.resize(count);
      std::fill_n(scratch_.data(), count, 0);
    }
    return scratch_.data();
  }

  Scratch<R, 64> scratch_;
};

template <class S>
using Staged = Reader<S, PartOf<S>, true>;

template <class S>
struct InputStaging {
  Staging<PartOf<S>> value, tangent;

  Staged<S> read(const Input& input, DType dtype, int64_t first, int64_t count) {
    return {value.read(input.value, dtype, first, count),
            kIsDual<S> ? tangent.read(input.tangent, dtype, first, count) : nullptr};
  }
};

}  // namespace torchops
