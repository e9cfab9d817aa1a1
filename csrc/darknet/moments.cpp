// channel_moments: checks and registration.
#include <ATen/ScalarOps.h>
#include <ATen/ops/div.h>

#include "darknet/channel_sweeps.h"

namespace torchops {
namespace {

using Gaps = ChannelSweeps::Gaps;
constexpr Checks check("channel_moments");

// The last `rank` dimensions of x are [B, C, ...]. vmap puts others before them, which the kernels
// see as groups of one long batch.
class Groups {
 public:
  Groups(const Tensor& x, int64_t rank) : x_(x) {
    check.floating("x", x);
    check.that(rank >= 2 && rank <= 5 && rank <= x.dim(),
               "expected x of shape [B, C, ...], of 2 to 5 dimensions, but got ", x.sym_sizes());
    batch_ = x.dim() - rank;
    turned_ = rank >= 4 && has_turned_planes(x);
    statistics_ = x.sym_sizes().slice(0, batch_);
    count_ = c10::multiply_integers(statistics_);
    statistics_.push_back(x.sym_size(batch_ + 1));
  }

  int64_t batch() const { return batch_; }
  int64_t count() const { return count_.expect_int(); }
  ChannelSweeps sweeps(Gaps gaps) const { return ChannelSweeps(joined(x_), gaps, count_); }

  void check_statistics(std::initializer_list<std::pair<const char*, const Tensor&>> all) const {
    for (const auto& [name, tensor] : all) {
      check.shape(name, tensor, statistics_, "[C]");
      check.parameter_dtype(name, tensor, x_);
    }
  }

  // An equal share of each statistic for every element of its channel, stored once.
  Tensor shared_out(const Tensor& statistics) const {
    Tensor shares = empty(statistics_, x_.options());
    if (!x_.is_meta())
      at::div_out(shares, statistics,
                  at::native::wrapped_scalar_tensor(values_per_channel(x_, batch_).expect_int()));
    c10::SymDimVector sizes(statistics_);
    sizes.insert(sizes.begin() + batch_, 1);
    sizes.resize(x_.dim(), 1);
    return shares.view_symint(sizes).expand_symint(x_.sym_sizes());
  }

  Tensor joined(const Tensor& like_x) const {
    if (!like_x.defined()) return like_x;
    const Tensor ordered = turned_ ? like_x.mT() : like_x;
    return batch_ == 0 ? ordered : ordered.flatten(0, batch_);
  }

  // For the mean and the variance, or their tangents, and perhaps a gradient of x.
  Tensors parted(Tensors results) const {
    if (turned_ && results.size() > 2 && results[2].defined()) results[2] = results[2].mT();
    for (size_t n = 0; n < results.size() && batch_ > 0; ++n) {
      if (results[n].defined())
        results[n] = results[n].view_symint(n < 2 ? statistics_ : x_.sym_sizes());
    }
    return results;
  }

 private:
  const Tensor& x_;
  int64_t batch_;
  bool turned_;  // the order within a plane does not matter, so the kernels see it as it lies
  SymInt count_;
  c10::SymDimVector statistics_;
};

Tensors reference(const Tensor& x, int64_t rank, double correction) {
  return moments_reference(x, correction, Groups(x, rank).batch());
}

#ifdef TORCHOPS_WITH_CUDA
// A thread keeps one column of the images. Of a few images that have gaps or fill no packs, it
// would read a few single elements, and so it is given the rows of one plane instead.
bool suits_planes(const ChannelSweeps& images, int64_t groups) {
  constexpr int64_t kLargestBatch = 16, kLeastSide = 16;
  const Tensor& x = images.x();
  if (!images.has_data() || x.dim() != 4 || std::min(x.size(2), x.size(3)) < kLeastSide)
    return false;
  if (x.is_contiguous()) return has_few_odd_rows(images.sweep());
  return x.numel() > 16 * kSmallSweep && x.size(0) <= groups * kLargestBatch &&
         x.stride(3) < x.stride(2) && x.stride(1) == x.size(2) * x.stride(2) &&
         x.stride(0) == x.size(1) * x.stride(1);
}

Tensors moments_by_planes(const ChannelSweeps& images, int64_t groups, double correction) {
  const Tensor& x = images.x();
  const ChannelSweeps planes(x.view({-1, 1, x.size(3)}), Gaps::kept, x.size(0) * x.size(1));
  const Tensors sums{planes.per_channel(), planes.per_channel()};
  auto [centres, job] = planes.moments_job(0, sums);
  job.map.raw = true;
  run(current_gpu(), PreparedSweep<Moments, ChannelCentres>{job, centres});
  Tensors results{images.per_channel(), images.per_channel()};
  run(current_gpu(), PooledPlanes{{{}, images.count(), images.divisor(correction)},
                                  dtype_of(sums[0]),
                                  groups,
                                  x.size(0) / groups,
                                  x.size(1),
                                  centres.centres,
                                  {target_of(sums[0]), target_of(sums[1])},
                                  {target_of(results[0]), target_of(results[1])}});
  return results;
}
#endif

Tensors forward(const Tensor& x, int64_t rank, double correction) {
  const Groups groups(x, rank);
  const ChannelSweeps sweeps = groups.sweeps(Gaps::kept);
#ifdef TORCHOPS_WITH_CUDA
  if (x.is_cuda() && suits_planes(sweeps, groups.count()))
    return groups.parted(moments_by_planes(sweeps, groups.count(), correction));
#endif
  return groups.parted(sweeps.moments(correction));
}

MomentsBackward spreading(const ChannelSweeps& sweeps, const Tensor& grad_variance,
                          double correction) {
  return {{}, 1 / sweeps.count(), grad_variance.defined() ? 2 / sweeps.divisor(correction) : 0};
}

Tensor backward(const Tensor& grad_mean, const Tensor& grad_variance, const Tensor& x,
                const Tensor& mean, int64_t rank, double correction) {
  const Groups groups(x, rank);
  groups.check_statistics(
      {{"grad_mean", grad_mean}, {"grad_variance", grad_variance}, {"mean", mean}});
  if (grad_mean.defined() && !grad_variance.defined()) return groups.shared_out(grad_mean);
  const ChannelSweeps sweeps = groups.sweeps(Gaps::kept);
  const Tensor grad_x = sweeps.like_x();
  if (sweeps.has_data())
    sweeps.run(spreading(sweeps, grad_variance, correction),
               {grad_variance.defined() ? sweeps.x() : Tensor()}, {grad_mean, mean, grad_variance},
               {grad_x});
  return groups.parted({{}, {}, grad_x})[2];
}

Tensors double_backward(const Tensor& grad_grad_x, const Tensor& grad_mean,
                        const Tensor& grad_variance, const Tensor& x, const Tensor& mean,
                        int64_t rank, double correction, int64_t wanted) {
  const Groups groups(x, rank);
  groups.check_statistics(
      {{"grad_mean", grad_mean}, {"grad_variance", grad_variance}, {"mean", mean}});
  check.like("grad_grad_x", grad_grad_x, "x", x);
  const ChannelSweeps sweeps = groups.sweeps(Gaps::kept);
  const Tensor grad_x = sweeps.like_x(wants(wanted, 2));
  if (!sweeps.has_data()) {
    const Tensors results = only(wanted, {sweeps.per_channel(), sweeps.per_channel(), grad_x});
    return groups.parted(x.is_meta() ? results : zeroed(results));
  }
  const Tensor tangent = sweeps.readable(groups.joined(grad_grad_x));
  const Tensors tangents = sweeps.moment_tangents(tangent, mean, correction);
  if (grad_x.defined())
    sweeps.run(spreading(sweeps, grad_variance, correction), {tangent},
               {Tensor(), tangents[0], grad_variance}, {grad_x});
  return groups.parted(only(wanted, joined(tangents, {grad_x})));
}

Tensors channel_moments(const Tensor& x, double correction) {
  static const Call fused("_channel_moments");
  check_channels(check, x, {});
  return fused(x, x.dim(), correction);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define(library,
         "_channel_moments(Tensor x, int rank, float correction) -> (Tensor mean, Tensor variance)",
         forward, reference)
      .broadcasting(1, 2)
      .backward(
          "_channel_moments_backward(Tensor? grad_mean, Tensor? grad_variance, Tensor x, Tensor "
          "mean, int rank, float correction) -> Tensor grad_x",
          backward)
      .double_backward(double_backward);
  define_composite(
      library, "channel_moments(Tensor x, float correction=1) -> (Tensor mean, Tensor variance)",
      channel_moments);
}

}  // namespace torchops
