// Batch norm with an activation, and channel moments, as maps of the element-wise kernel.
//
// With x̂ = (x − mean)·r, r = 1/√(variance + eps), z = weight·x̂ + bias and dz = grad·act'(z):
//   grad_bias = Σ dz      grad_weight = Σ dz·x̂      grad_x = weight·r·(dz − mean(dz) −
//   x̂·mean(dz·x̂))
#pragma once

#include "core/sweep.h"

namespace torchops {

// A typical value of each channel: the median of five of its elements. Sums taken from there lose
// nothing to a large mean, and unlike the first element it is not moved by an outlier.
struct ChannelCentres {
  DType dtype;
  int64_t groups, rows, channels, inner;
  Sweep::Full<const void*> x;
  Spacing spacing;
  void* centres;

  TORCHOPS_INLINE void operator()(int64_t channel) const {
    constexpr int kSamples = 5;
    const int64_t count = rows * inner;
    const int64_t group = groups == 1 ? 0 : channel / channels;
    double samples[kSamples];
    TORCHOPS_UNROLL
    for (int n = 0; n < kSamples; ++n) {
      // The golden ratio keeps the samples out of step with rows and images.
      const double turn = 0.381966011 * (n + 1);
      const auto i =
          static_cast<int64_t>((turn - static_cast<int>(turn)) * static_cast<double>(count));
      const int64_t row = static_cast<int64_t>(static_cast<double>(i) / static_cast<double>(inner));
      const int64_t column = (channel - group * channels - row) * inner + i;
      samples[n] =
          load_as<double>(x.data, dtype, (group * rows + row) * x.pitch + spacing.offset(column));
    }
    TORCHOPS_UNROLL
    for (int n = 0; n < 3 * (kSamples - 1); ++n) {
      const int i = n % (kSamples - 1);
      const double low = lesser(samples[i], samples[i + 1]);
      samples[i + 1] = greater(samples[i], samples[i + 1]);
      samples[i] = low;
    }
    store_as(centres, dtype == DType::float64 ? DType::float64 : DType::float32, channel,
             is_finite(samples[2]) ? samples[2] : 0);
  }
};

// From x and its centres to the mean and the variance.
struct Moments : SweepCounts<1, 1, 0, 2> {
  double count, divisor;
  bool raw = false;  // whether the sums are stored as they are

  TORCHOPS_MAP {
    terms[0] = in[0] - p[0];
    terms[1] = terms[0] * terms[0];
  }

  template <class R>
  TORCHOPS_INLINE void to_moments(R centre, R (&sums)[2]) const {
    const double offset = sums[0] / count;
    sums[1] = static_cast<R>(greater(sums[1] - sums[0] * offset, 0.0) / divisor);
    sums[0] = static_cast<R>(centre + offset);
  }

  template <class R>
  TORCHOPS_INLINE void finish(const Sweep& sweep, int64_t channel, R (&sums)[2]) const {
    if (!raw) to_moments(static_cast<const R*>(sweep.parameters[0].data)[channel], sums);
    sweep.store_sums(channel, sums);
  }
};

// From the centres and the raw sums of planes, [groups, batch, channels], to their channels'
// moments.
struct PooledPlanes {
  Moments moments;
  DType dtype;  // a real type
  int64_t groups, batch, channels;
  const void* centres;
  const void* sums[2];
  void* results[2];

  TORCHOPS_INLINE void operator()(int64_t channel) const {
    const int64_t first = channel + channel / channels * channels * (batch - 1);
    const auto centre = load_as<double>(centres, dtype, first);
    const double area = moments.count / static_cast<double>(batch);
    double totals[2] = {};
    for (int64_t plane = first; plane < first + batch * channels; plane += channels) {
      const double shift = load_as<double>(centres, dtype, plane) - centre;
      const auto sum = load_as<double>(sums[0], dtype, plane);
      totals[0] += sum + area * shift;
      totals[1] += load_as<double>(sums[1], dtype, plane) + shift * (2 * sum + area * shift);
    }
    moments.to_moments(centre, totals);
    store_as(results[0], dtype, channel, totals[0]);
    store_as(results[1], dtype, channel, totals[1]);
  }
};

void run(const Gpu& gpu, const PooledPlanes& job);

// From x, its tangent and its mean to the tangents of the mean and the variance.
struct MomentTangents : SweepCounts<2, 1, 0, 2> {
  double count, divisor;

  TORCHOPS_MAP {
    terms[0] = in[1];
    terms[1] = in[1] * (in[0] - p[0]);
  }

  template <class R>
  TORCHOPS_INLINE void finish(const Sweep& sweep, int64_t channel, const R (&sums)[2]) const {
    const R results[] = {static_cast<R>(sums[0] / count), static_cast<R>(2 * sums[1] / divisor)};
    sweep.store_sums(channel, results);
  }
};

// From x, the mean's gradient, the mean and the variance's gradient, to the gradient of x.
struct MomentsBackward : SweepCounts<1, 3, 1, 0> {
  double mean_share, variance_share;

  TORCHOPS_MAP {
    out[0] = p[0] * constant<R>(mean_share) + p[2] * constant<R>(variance_share) * (in[0] - p[1]);
  }
};

// Moves the running mean and variance towards the batch's, which are reals, and counts the batch.
struct RunningUpdate {
  DType dtype;
  int64_t channels;
  void* running[2];
  const void* batch[2];
  const void* momentum;  // a real on the device, or null for the constant
  double constant_momentum, unbias;
  uint64_t* batches;  // may be null; unsigned, so that it may wrap

  template <class R>
  TORCHOPS_INLINE void update(int64_t channel) const {
    const R rate =
        momentum != nullptr ? *static_cast<const R*>(momentum) : constant<R>(constant_momentum);
    TORCHOPS_UNROLL
    for (int n = 0; n < 2; ++n) {
      const R value = static_cast<const R*>(batch[n])[channel] * constant<R>(n == 0 ? 1 : unbias);
      store_as(running[n], dtype, channel,
               (1 - rate) * load_as<R>(running[n], dtype, channel) + rate * value);
    }
  }

  TORCHOPS_INLINE void operator()(int64_t channel) const {
    dtype == DType::float64 ? update<double>(channel) : update<float>(channel);
    if (channel == 0 && batches != nullptr) ++*batches;
  }
};

void run(Cpu, const RunningUpdate& job);
void run(const Gpu& gpu, const RunningUpdate& job);

struct NormSettings {
  Activation activation;
  double eps;
  double absent_weight;  // added to the weight, which reads as zero if it is absent
  double share;          // one over the values in a channel
};

// The parameters that every map of batch norm starts with. The tangents of all `Count` follow them.
enum NormParameter : uint8_t { kMean, kVariance, kWeight, kBias, kGradBias, kGradWeight };

template <bool IsDual, int Count>
struct Normalising : NormSettings {
  static constexpr bool prepares = true;
  template <class R>
  using Scalar = std::conditional_t<IsDual, Dual<R>, R>;

  template <class R>
  static TORCHOPS_INLINE Scalar<R> get(const R* p, int n) {
    return make_scalar<Scalar<R>>(p[n], p[IsDual ? Count + n : n]);
  }

  // Replaces the variance by r.
  template <class R>
  TORCHOPS_INLINE void prepare(R* p) const {
    const Scalar<R> inverse = reciprocal(sqrt(get(p, kVariance) + constant<R>(eps)));
    p[kVariance] = primal(inverse);
    if (IsDual) p[IsDual ? Count + kVariance : 0] = leading(inverse);
    p[kWeight] += constant<R>(absent_weight);
  }

  template <class R>
  TORCHOPS_INLINE R argument(const R* in, const R* p) const {
    return (in[0] - p[kMean]) * p[kVariance] * p[kWeight] + p[kBias];
  }

  template <class R>
  struct Element {
    Scalar<R> normalised, z, grad_z, scale;
  };

  // The inputs are x, the output's gradient, and the tangent of x.
  template <class R>
  static TORCHOPS_INLINE Element<R> element(const R* in, const R* p,
                                            const Activated<R>& activated) {
    const Scalar<R> normalised =
        (make_scalar<Scalar<R>>(in[0], in[IsDual ? 2 : 0]) - get(p, kMean)) * get(p, kVariance);
    const Scalar<R> z = normalised * get(p, kWeight) + get(p, kBias);
    return {normalised, z, activated.slope(z) * in[1], get(p, kWeight) * get(p, kVariance)};
  }
};

// From x and the residual to the output.
struct NormForward : SweepCounts<2, 4, 1, 0, 0>, Normalising<false, 4> {
  using Normalising::prepares;

  TORCHOPS_MAP { out[0] = activated.derivatives[0] + in[1]; }
};

// Sums the gradients of the bias and the weight, and then their tangents. Its outputs are grad_x
// as it is for fixed statistics, and the output's tangent.
template <bool IsDual>
struct NormSums : SweepCounts<2 + IsDual, 4 << IsDual, 1 + IsDual, 2 << IsDual, 1 + IsDual>,
                  Normalising<IsDual, 4> {
  using Normalising<IsDual, 4>::prepares;

  TORCHOPS_MAP {
    auto element = this->element(in, p, activated);
    const auto weighted = element.grad_z * element.normalised;
    terms[0] = primal(element.grad_z);
    terms[1] = primal(weighted);
    out[0] = leading(element.grad_z * element.scale);
    if constexpr (IsDual) {
      terms[2] = leading(element.grad_z);
      terms[3] = leading(weighted);
      out[1] = leading(activated(element.z));
    }
  }

  template <class R, int N>
  TORCHOPS_INLINE void finish(const Sweep& sweep, int64_t channel, const R (&sums)[N]) const {
    sweep.store_sums(channel, sums);
  }
};

// grad_x for the batch's own statistics.
template <bool IsDual>
struct NormBackward : SweepCounts<2 + IsDual, 6 << IsDual, 1, 0, 1 + IsDual>,
                      Normalising<IsDual, 6> {
  using Normalising<IsDual, 6>::prepares;

  TORCHOPS_MAP {
    auto element = this->element(in, p, activated);
    const auto through_statistics =
        this->get(p, kGradBias) + element.normalised * this->get(p, kGradWeight);
    out[0] =
        leading(element.scale * (element.grad_z - through_statistics * constant<R>(this->share)));
  }
};

#define TORCHOPS_BATCH_NORM_FORWARD(Device)                                 \
  template void run(Device, const PreparedSweep<Moments, ChannelCentres>&); \
  template void run(Device, const MapSweep<MomentTangents>&);               \
  template void run(Device, const MapSweep<MomentsBackward>&);              \
  template void run(Device, const MapSweep<NormForward>&);                  \
  template void run(Device, const ChainedSweeps<Moments, NormForward, ChannelCentres>&)

#define TORCHOPS_BATCH_NORM_BACKWARD(Device, IsDual)              \
  template void run(Device, const MapSweep<NormSums<(IsDual)>>&); \
  template void run(Device, const ChainedSweeps<NormSums<(IsDual)>, NormBackward<(IsDual)>>&)

}  // namespace torchops
