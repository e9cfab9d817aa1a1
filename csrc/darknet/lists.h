// Element-wise updates of many tensors in one launch: Adam, and the checks for NaN and infinity.
//
// An Update has `operands` tensors for each entry, of which it `writes` a mask. `start(extra)`
// makes what the entry's elements share, and operator()(shared, x, position) updates one element
// and returns whether to raise the flag.
#pragma once

#include <vector>

#include "core/access.h"
#include "core/device.h"
#include "core/pointwise.h"

namespace torchops {

template <int Operands>
struct ListEntry {
  void* data[Operands];  // dense, in one layout
  const float* extra;
  int64_t count;
};

template <class Update>
struct ListJob {
  Update update;
  DType dtype;
  std::vector<ListEntry<Update::operands>> entries;
  bool* flag = nullptr;
};

template <class Update>
void run(Cpu, const ListJob<Update>& job);
template <class Update>
void run(const Gpu& gpu, const ListJob<Update>& job);

// The operands are the parameter, the two averages and the gradient; the extra is the step.
struct AdamUpdate {
  static constexpr int operands = 4;
  double rate, log_beta1, log_beta2, rest1, rest2, eps, weight_decay, clamp;
  bool zero_grad;

  TORCHOPS_INLINE int writes() const { return zero_grad ? 0b1111 : 0b0111; }

  template <class R>
  struct Shared {
    R step_size, root_correction;
  };

  template <class R>
  TORCHOPS_INLINE Shared<R> start(const float* step) const {
    const auto correction = [&](double log_beta) {
      return -std::expm1(static_cast<R>(*step) * static_cast<R>(log_beta));
    };
    return {static_cast<R>(rate) / correction(log_beta1), 1 / sqrt(correction(log_beta2))};
  }

  template <class R>
  TORCHOPS_INLINE bool operator()(const Shared<R>& shared, R (&x)[operands],
                                  int64_t /*position*/) const {
    const R clamped = lesser(greater(x[3], static_cast<R>(-clamp)), static_cast<R>(clamp));
    const R grad =
        either(weight_decay == 0, clamped, clamped + static_cast<R>(weight_decay) * x[0]);
    x[1] += static_cast<R>(rest1) * (grad - x[1]);
    x[2] = static_cast<R>(1 - rest2) * x[2] + static_cast<R>(rest2) * grad * grad;
    x[0] -= shared.step_size * x[1] / (sqrt(x[2]) * shared.root_correction + static_cast<R>(eps));
    x[3] = 0;
    return false;
  }
};

template <bool Writes>
struct OfOneTensor {
  static constexpr int operands = 1;

  static TORCHOPS_INLINE int writes() { return Writes ? 1 : 0; }
  template <class R>
  static TORCHOPS_INLINE int start(const float* /*extra*/) {
    return 0;
  }
};

struct FindNonfinite : OfOneTensor<false> {
  template <class R>
  TORCHOPS_INLINE bool operator()(int /*shared*/, R (&x)[operands], int64_t /*position*/) const {
    return !is_finite(x[0]);
  }
};

// For a tensor whose memory is [batch, pixels, channels], with one channel if it is planar.
struct FixNonfinite : OfOneTensor<true> {
  int64_t pixels, channels;

  template <class R>
  TORCHOPS_INLINE bool operator()(int /*shared*/, R (&x)[operands], int64_t position) const {
    if (is_finite(x[0])) return false;
    const int64_t pixel = position / channels;
    const int64_t row_major =
        (pixel / pixels * channels + position % channels) * pixels + pixel % pixels;
    x[0] = 1 / static_cast<R>(row_major + 1);
    return false;
  }
};

struct CountStep : OfOneTensor<true> {
  template <class R>
  TORCHOPS_INLINE bool operator()(int /*shared*/, R (&x)[operands], int64_t /*position*/) const {
    x[0] += 1;
    return false;
  }
};

#define TORCHOPS_LIST_UPDATES(Device)                       \
  template void run(Device, const ListJob<CountStep>&);     \
  template void run(Device, const ListJob<AdamUpdate>&);    \
  template void run(Device, const ListJob<FindNonfinite>&); \
  template void run(Device, const ListJob<FixNonfinite>&)

}  // namespace torchops
