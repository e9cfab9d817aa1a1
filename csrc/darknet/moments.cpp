// channel_moments: checks and registration.
#include "darknet/channel_sweeps.h"

namespace torchops {
namespace {

constexpr Checks check("channel_moments");

Tensors reference(const Tensor& x, double correction) {
  check_channels(check, x, {});
  return moments_reference(x, correction);
}

Tensors forward(const Tensor& x, double correction) {
  check_channels(check, x, {});
  return ChannelSweeps(x, ChannelSweeps::Gaps::kept).moments(correction);
}

void check_backward(const Tensor& grad_mean, const Tensor& grad_variance, const Tensor& x,
                    const Tensor& mean) {
  check_channels(check, x,
                 {{"grad_mean", grad_mean}, {"grad_variance", grad_variance}, {"mean", mean}});
}

MomentsBackward spreading(const ChannelSweeps& sweeps, const Tensor& grad_variance,
                          double correction) {
  return {{}, 1 / sweeps.count(), grad_variance.defined() ? 2 / sweeps.divisor(correction) : 0};
}

Tensor backward(const Tensor& grad_mean, const Tensor& grad_variance, const Tensor& x,
                const Tensor& mean, double correction) {
  check_backward(grad_mean, grad_variance, x, mean);
  const ChannelSweeps sweeps(x, ChannelSweeps::Gaps::kept);
  Tensor grad_x = sweeps.like_x();
  if (sweeps.has_data())
    sweeps.run(spreading(sweeps, grad_variance, correction), {sweeps.x()},
               {mean, grad_mean, grad_variance}, {grad_x});
  return grad_x;
}

Tensors double_backward(const Tensor& grad_grad_x, const Tensor& grad_mean,
                        const Tensor& grad_variance, const Tensor& x, const Tensor& mean,
                        double correction, int64_t wanted) {
  check_backward(grad_mean, grad_variance, x, mean);
  check.like("grad_grad_x", grad_grad_x, "x", x);
  const ChannelSweeps sweeps(x);
  const Tensor grad_x = sweeps.like_x(wants(wanted, 2));
  if (!sweeps.has_data()) {
    const Tensors results = only(wanted, {sweeps.per_channel(), sweeps.per_channel(), grad_x});
    return x.is_meta() ? results : zeroed(results);
  }
  const Tensor tangent = sweeps.readable(grad_grad_x);
  const Tensors tangents = sweeps.moment_tangents(tangent, mean, correction);
  if (grad_x.defined())
    sweeps.run(spreading(sweeps, grad_variance, correction), {tangent},
               {tangents[0], Tensor(), grad_variance}, {grad_x});
  return only(wanted, joined(tangents, {grad_x}));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define(library, "channel_moments(Tensor x, float correction=1) -> (Tensor mean, Tensor variance)",
         forward, reference)
      .mapping_channels()
      .backward(
          "_channel_moments_backward(Tensor? grad_mean, Tensor? grad_variance, Tensor x, Tensor "
          "mean, float correction) -> Tensor grad_x",
          backward)
      .double_backward(double_backward);
}

}  // namespace torchops
