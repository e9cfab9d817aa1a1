// batch_norm_act: checks, reference and registration.
#include "darknet/channel_sweeps.h"

namespace torchops {
namespace {

using Gaps = ChannelSweeps::Gaps;
using Name = std::string_view;
constexpr Checks check("batch_norm_act");

// `mean` and `variance` are absent where the batch's own are used.
NormSettings settings_of(const Tensor& x, const Tensor& weight, const Tensor& bias,
                         const Tensor& residual, const Tensor& mean, const Tensor& variance,
                         double eps, Name activation) {
  check_channels(
      check, x,
      {{"weight", weight}, {"bias", bias}, {"running_mean", mean}, {"running_var", variance}});
  check.like("residual", residual, "x", x);
  check.that(mean.defined() == variance.defined(),
             "expected both running_mean and running_var, or neither");
  check.that(eps >= 0, "expected an eps of at least 0, but got ", eps);
  return {activation_named(check, activation), eps, weight.defined() ? 0.0 : 1.0, 0};
}

Tensors reference(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& residual,
                  const Tensor& mean, const Tensor& variance, double eps, Name activation) {
  const NormSettings settings =
      settings_of(x, weight, bias, residual, mean, variance, eps, activation);
  const at::ScalarType real = real_type(x);
  const Tensors moments =
      mean.defined() ? Tensors{mean.detach(), variance.detach()} : moments_reference(x, 0);
  const auto spread = [&](const Tensor& values) { return along_channels(values.to(real), x); };
  Tensor z = x.to(real).sub(spread(moments[0])).mul(spread(moments[1]).add(eps).rsqrt());
  if (weight.defined()) z = z.mul(spread(weight));
  if (bias.defined()) z = z.add(spread(bias));
  Tensor y = activate(settings.activation, {z}).tensor;
  if (residual.defined()) y = y.add(residual);
  if (mean.defined()) return {y.to(x.scalar_type()), {}, {}};
  return {y.to(x.scalar_type()), moments[0].detach(), moments[1].detach()};
}

Tensors forward(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& residual,
                const Tensor& mean, const Tensor& variance, double eps, Name activation) {
  const NormSettings settings =
      settings_of(x, weight, bias, residual, mean, variance, eps, activation);
  const ChannelSweeps sweeps(x, mean.defined() ? Gaps::kept : Gaps::closed);
  const Tensor y = sweeps.like_x();
  if (!sweeps.has_data()) return joined({y}, mean.defined() ? Tensors(2) : sweeps.moments(0));
  const Tensors own =
      mean.defined() ? Tensors(2) : Tensors{sweeps.per_channel(), sweeps.per_channel()};
  const auto normalising = sweeps.job(
      NormForward{{}, {settings}}, {sweeps.x(), sweeps.readable(residual)},
      {mean.defined() ? mean : own[0], mean.defined() ? variance : own[1], weight, bias}, {y});
  if (mean.defined()) {
    run_on_device_of(x, normalising);
  } else {
    const auto [centres, moments] = sweeps.moments_job(0, own);
    run_on_device_of(
        x, ChainedSweeps<Moments, NormForward, ChannelCentres>{moments, normalising, centres});
  }
  return joined({y}, own);
}

struct Saved {
  Tensor grad_y, x, weight, bias, mean, variance, batch_mean, batch_variance;
  double eps;
  Name activation;
};

// Returns the output's tangent and the gradients of x, the weight and the bias, by the bits of
// `wanted`. On dual numbers, `tangents` are those of these three.
template <bool IsDual>
Tensors differentiate(const Saved& saved, int64_t wanted, const Tensors& tangents) {
  const Tensor& x = saved.x;
  NormSettings settings = settings_of(x, saved.weight, saved.bias, {}, saved.mean, saved.variance,
                                      saved.eps, saved.activation);
  check_channels(check, x,
                 {{"batch_mean", saved.batch_mean}, {"batch_variance", saved.batch_variance}});
  check.like("grad_y", saved.grad_y, "x", x);
  check.like("grad_grad_x", tangents[0], "x", x);
  check.like("grad_grad_weight", tangents[1], "weight", saved.weight);
  check.like("grad_grad_bias", tangents[2], "bias", saved.bias);
  const ChannelSweeps sweeps(x, saved.mean.defined() ? Gaps::kept : Gaps::closed);
  Tensors results = gradients_for({Tensor(), Tensor(), saved.weight, saved.bias}, wanted);
  results[0] = sweeps.like_x(wants(wanted, 0));
  results[1] = sweeps.like_x(wants(wanted, 1));
  if (!sweeps.has_data()) return x.is_meta() ? results : zeroed(results);

  settings.share = 1 / sweeps.count();
  const bool fixed = saved.mean.defined();
  const Tensors inputs{sweeps.x(), sweeps.readable(saved.grad_y), sweeps.readable(tangents[0])};
  Tensors values{fixed ? saved.mean : saved.batch_mean,
                 fixed ? saved.variance : saved.batch_variance, saved.weight, saved.bias};
  Tensors slopes = IsDual && !fixed ? sweeps.moment_tangents(inputs[2], values[0], 0) : Tensors(2);
  slopes.append({tangents[1], tangents[2]});

  Tensors sums{sweeps.per_channel(), sweeps.per_channel()};
  if (IsDual) sums.append({sweeps.per_channel(), sweeps.per_channel()});
  const auto summing = sweeps.job(NormSums<IsDual>{{}, {settings}}, inputs, joined(values, slopes),
                                  {fixed ? results[1] : Tensor(), results[0]}, sums);
  if (!fixed && results[1].defined()) {
    values.append({sums[0], sums[1]});
    if (IsDual) slopes.append({sums[2], sums[3]});
    const auto correcting = sweeps.job(NormBackward<IsDual>{{}, {settings}}, inputs,
                                       joined(values, slopes), {results[1]});
    run_on_device_of(
        x, ChainedSweeps<NormSums<IsDual>, NormBackward<IsDual>>{summing, correcting, {}});
  } else {
    run_on_device_of(x, summing);
  }
  for (const int n : {2, 3}) {
    if (results[n].defined())
      results[n] = cast(sums[sums.size() + 1 - n], results[n].scalar_type());
  }
  return results;
}

Tensors backward(const Tensor& grad_y, const Tensor& x, const Tensor& weight, const Tensor& bias,
                 const Tensor& mean, const Tensor& variance, const Tensor& batch_mean,
                 const Tensor& batch_variance, double eps, Name activation, int64_t wanted) {
  const Tensors results = differentiate<false>(
      {grad_y, x, weight, bias, mean, variance, batch_mean, batch_variance, eps, activation},
      wanted << 1, Tensors(3));
  return {results[1], results[2], results[3]};
}

Tensors double_backward(const Tensor& grad_grad_x, const Tensor& grad_grad_weight,
                        const Tensor& grad_grad_bias, const Tensor& grad_y, const Tensor& x,
                        const Tensor& weight, const Tensor& bias, const Tensor& mean,
                        const Tensor& variance, const Tensor& batch_mean,
                        const Tensor& batch_variance, double eps, Name activation, int64_t wanted) {
  return differentiate<true>(
      {grad_y, x, weight, bias, mean, variance, batch_mean, batch_variance, eps, activation},
      wanted, {grad_grad_x, grad_grad_weight, grad_grad_bias});
}

void update_running(const Tensor& running_mean, const Tensor& running_var, const Tensor& batches,
                    const Tensor& mean, const Tensor& variance, const Tensor& momentum,
                    double constant_momentum, const SymInt& count) {
  check.floating("running_mean", running_mean);
  check.floating("running_var", running_var);
  check.floating("mean", mean);
  check.floating("variance", variance);
  check.rank("running_mean", running_mean, 1, 1, "[C]");
  check.like("running_var", running_var, "running_mean", running_mean);
  check.shape("mean", mean, running_mean.sym_sizes(), "[C]");
  check.like("variance", variance, "mean", mean);
  check.dtype("mean", mean, {real_type(running_mean)});
  check.shape("momentum", momentum, {}, "a 0-dimensional tensor");
  check.dtype("momentum", momentum, {mean.scalar_type()});
  check.shape("num_batches_tracked", batches, {}, "a 0-dimensional tensor");
  check.dtype("num_batches_tracked", batches, {at::kLong});
  if (mean.is_meta()) return;
  if (mean.numel() == 0 || count == 0) {
    if (batches.defined()) batches.add_(1);
    return;
  }
  const UpdatedInPlace first(running_mean);
  const UpdatedInPlace second(running_var);
  const auto values = static_cast<double>(count.expect_int());
  Inputs held;
  run_on_device_of(mean, RunningUpdate{dtype_of(running_mean),
                                       mean.numel(),
                                       {target_of(first.dense()), target_of(second.dense())},
                                       {held.dense(mean), held.dense(variance)},
                                       held.as_is(momentum),
                                       constant_momentum,
                                       values / (values - 1),
                                       static_cast<uint64_t*>(target_of(batches))});
  if (batches.defined()) UpdatedInPlace(batches).commit();
  first.commit();
  second.commit();
}

// The same from ATen, for statistics that torch.func maps or functionalizes.
void update_composed(const Tensors& running, const Tensors& batch, const Tensor& rate,
                     const SymInt& count) {
  const at::NoGradGuard untracked;
  const Tensors targets{batch[0], batch[1].mul(count).div(count - 1)};
  for (const int n : {0, 1}) running[n].copy_(running[n].to(rate.dtype()).lerp(targets[n], rate));
}

bool is_transformed(const Tensor& tensor) {
  const c10::DispatchKeySet keys = tensor.key_set();
  return keys.has(c10::DispatchKey::FuncTorchBatched) ||
         (keys.has(c10::DispatchKey::Functionalize) && !keys.has(c10::DispatchKey::Python));
}

Tensor normalise(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                 const Tensor& weight, const Tensor& bias, bool training, const Tensor& momentum,
                 double constant_momentum, double eps, Name activation, const Tensor& residual,
                 const Tensor& batches = {}) {
  static const Call fused("_batch_norm_act");
  static const Call update("_update_running_statistics");
  settings_of(x, weight, bias, residual, running_mean, running_var, eps, activation);
  check.like("running_var", running_var, "running_mean", running_mean);
  if (!training) {
    check.that(running_mean.defined(), "expected running_mean and running_var when not training");
    return fused(x, weight, bias, residual, running_mean, running_var, eps,
                 std::string(activation))[0];
  }
  const SymInt count = values_per_channel(x);
  check.that(count != 1, "expected x with more than one value per channel when training, but got ",
             x.sym_sizes());
  const Tensors results =
      fused(x, weight, bias, residual, Tensor(), Tensor(), eps, std::string(activation));
  const bool composed =
      running_mean.defined() && (is_transformed(running_mean) || is_transformed(results[1]));
  const bool counts = running_mean.defined() && !composed && batches.defined() &&
                      batches.dim() == 0 && batches.scalar_type() == at::kLong &&
                      batches.device() == x.device();
  if (batches.defined() && !counts) batches.add_(1);
  const Tensor rate = momentum.defined() ? momentum.detach().to(results[1].options()) : momentum;
  if (composed && count > 0) {
    update_composed({running_mean, running_var}, {results[1], results[2]},
                    rate.defined() ? rate : results[1].new_full({}, constant_momentum), count);
  } else if (running_mean.defined() && !composed) {
    update(running_mean, running_var, counts ? batches : Tensor(), results[1], results[2], rate,
           constant_momentum, count);
  }
  return results[0];
}

Tensor with_number(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                   const Tensor& weight, const Tensor& bias, bool training, double momentum,
                   double eps, Name activation, const Tensor& residual) {
  return normalise(x, running_mean, running_var, weight, bias, training, {}, momentum, eps,
                   activation, residual);
}

// Training, with the module's count of batches, which then needs no launch of its own.
Tensor counting(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                const Tensor& batches, const Tensor& weight, const Tensor& bias, double momentum,
                double eps, Name activation, const Tensor& residual) {
  return normalise(x, running_mean, running_var, weight, bias, true, {}, momentum, eps, activation,
                   residual, batches);
}

Tensor with_tensor(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                   const Tensor& weight, const Tensor& bias, bool training, const Tensor& momentum,
                   double eps, Name activation, const Tensor& residual) {
  return normalise(x, running_mean, running_var, weight, bias, training, momentum, 0, eps,
                   activation, residual);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define(library,
         "_batch_norm_act(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mean, "
         "Tensor? variance, float eps, "
         "str activation) -> (Tensor y, Tensor batch_mean, Tensor batch_variance)",
         forward, reference)
      .mapping_channels()
      .adding("residual")
      .backward(
          "_batch_norm_act_backward(Tensor? grad_y, Tensor x, Tensor? weight, Tensor? bias, "
          "Tensor? mean, Tensor? variance, "
          "Tensor? batch_mean, Tensor? batch_variance, float eps, str activation, int wanted) "
          "-> (Tensor grad_x, Tensor grad_weight, Tensor grad_bias)",
          backward)
      .double_backward(double_backward);
  define_nondifferentiable(library,
                           "_update_running_statistics(Tensor(a!) running_mean, Tensor(b!) "
                           "running_var, Tensor(c!)? batches, Tensor mean, Tensor variance, "
                           "Tensor? momentum, float constant_momentum, SymInt count) -> ()",
                           update_running);
  define_composite(
      library,
      "_counting_batch_norm_act(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
      "Tensor(c!) batches, Tensor? weight, Tensor? bias, float momentum, float eps, "
      "str activation, Tensor? residual) -> Tensor",
      counting)
      .promoting({"x", "residual"});
  const std::string first = "(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, ";
  const std::string last =
      R"(, float eps=1e-05, str activation="linear", Tensor? residual=None) -> Tensor)";
  define_composite(
      library,
      ("batch_norm_act" + first +
       "Tensor? weight=None, Tensor? bias=None, bool training=False, float momentum=0.1" + last)
          .c_str(),
      with_number)
      .promoting({"x", "residual"});
  define_composite(library,
                   ("batch_norm_act.tensor_momentum" + first +
                    "Tensor? weight, Tensor? bias, bool training, Tensor momentum" + last)
                       .c_str(),
                   with_tensor)
      .promoting({"x", "residual"});
}

}  // namespace torchops
