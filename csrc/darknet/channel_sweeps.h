// Runs the maps of batch norm and channel_moments over one tensor's shape and layout.
#pragma once

#include "core/pointwise_operator.h"
#include "darknet/batch_norm_math.h"

namespace torchops {

class ChannelSweeps {
 public:
  // Sweeps that pass over x once may read it with gaps.
  enum class Gaps : uint8_t { closed, kept };

  // The batch may be several `groups` of equal size, each with its own statistics.
  explicit ChannelSweeps(const Tensor& x, Gaps gaps = Gaps::closed, SymInt groups = 1)
      : x_(x), groups_(std::move(groups)), format_(x.suggest_memory_format()) {
    if (has_data() && (gaps == Gaps::closed || !placement(x))) x_ = dense_in(x, format_);
  }

  bool has_data() const { return !x_.is_meta() && x_.numel() > 0; }
  double count() const {
    return static_cast<double>(x_.numel()) / static_cast<double>(groups_.expect_int() * x_.size(1));
  }
  const Tensor& x() const { return x_; }
  Tensor like_x(bool wanted = true) const { return gradient_for(x_, wanted, format_); }
  Tensor per_channel() const {
    return empty({groups_ * x_.sym_size(1)}, x_.options().dtype(real_type(x_)));
  }

  // For a tensor that several sweeps read, which the kernels that keep it on the chip need in dense
  // rows. Those may lie apart, as the backward of a concatenation leaves them.
  Tensor readable(const Tensor& tensor) const {
    if (!tensor.defined() || tensor.is_contiguous(format_)) return tensor;
    const std::optional<Placement> found = placement(tensor);
    const bool in_rows = found && found->spacing.is_dense() && found->pitch > 0;
    return in_rows ? tensor : dense_in(tensor, format_);
  }

  template <class Map>
  MapSweep<Map> job(const Map& map, const Tensors& inputs, c10::ArrayRef<Tensor> parameters,
                    const Tensors& outputs, const Tensors& sums = {}) const {
    MapSweep<Map> result{map, sweep(), !sums.empty()};
    for (size_t n = 0; n < inputs.size(); ++n)
      place_input(result.sweep, n, inputs[n], format_, held_);
    for (size_t n = 0; n < parameters.size(); ++n)
      result.sweep.parameters[n] = {held_.dense(parameters[n]), dtype_of(parameters[n])};
    for (size_t n = 0; n < outputs.size(); ++n)
      result.sweep.outputs[n] = {target_of(outputs[n]), result.sweep.columns()};
    for (size_t n = 0; n < sums.size(); ++n)
      result.sweep.sums[n] = {target_of(sums[n]), dtype_of(sums[n])};
    return result;
  }

  template <class Map>
  void run(const Map& map, const Tensors& inputs, c10::ArrayRef<Tensor> parameters,
           const Tensors& outputs, const Tensors& sums = {}) const {
    run_on_device_of(x_, job(map, inputs, parameters, outputs, sums));
  }

  // What fills `results` with the mean and the variance, once its prologue has run.
  std::pair<ChannelCentres, MapSweep<Moments>> moments_job(double correction,
                                                           const Tensors& results) const {
    const Tensor centres = per_channel();
    const auto sums = job(Moments{{}, count(), divisor(correction)}, {x_}, centres, {}, results);
    const Sweep& shape = sums.sweep;
    return {{shape.dtype, shape.groups, shape.rows, shape.channels, shape.inner, shape.inputs[0],
             shape.spacings[0], target_of(centres)},
            sums};
  }

  // The mean and the variance, which are NaN without values.
  Tensors moments(double correction) const {
    Tensors results{per_channel(), per_channel()};
    if (has_data()) {
      const auto [centres, sums] = moments_job(correction, results);
      run_on_device_of(x_, PreparedSweep<Moments, ChannelCentres>{sums, centres});
    } else if (!x_.is_meta()) {
      for (const Tensor& result : results) result.fill_(std::numeric_limits<double>::quiet_NaN());
    }
    return results;
  }

  Tensors moment_tangents(const Tensor& tangent, const Tensor& mean, double correction) const {
    Tensors results{per_channel(), per_channel()};
    run(MomentTangents{{}, count(), divisor(correction)}, {x_, tangent}, mean, {}, results);
    return results;
  }

  double divisor(double correction) const { return std::max(count() - correction, 0.0); }

  Sweep sweep() const {
    Sweep result = sweep_over(x_.sizes(), format_, Channels::second, dtype_of(x_));
    result.groups = groups_.expect_int();
    result.rows /= result.groups;
    return result;
  }

 private:
  std::optional<Placement> placement(const Tensor& tensor) const {
    const bool planar = format_ == at::MemoryFormat::Contiguous;
    return placement_of(tensor, format_, planar ? x_.numel() / x_.size(0) : x_.size(1));
  }

  Tensor x_;
  SymInt groups_;
  at::MemoryFormat format_;
  mutable Inputs held_;
};

// The dimensions that statistics run over, of an x whose batch is dimension `batch`.
inline c10::DimVector all_but_channels(const Tensor& x, int64_t batch) {
  c10::DimVector dims{batch};
  for (int64_t dim = batch + 2; dim < x.dim(); ++dim) dims.push_back(dim);
  return dims;
}

inline SymInt values_per_channel(const Tensor& x, int64_t batch = 0) {
  SymInt count = 1;
  for (const int64_t dim : all_but_channels(x, batch)) count *= x.sym_size(dim);
  return count;
}

inline Tensor along_channels(Tensor values, const Tensor& x) {
  for (int64_t dim = 2; dim < x.dim(); ++dim) values = values.unsqueeze(-1);
  return values;
}

// The same from ATen.
inline Tensors moments_reference(const Tensor& x, double correction, int64_t batch = 0) {
  const c10::DimVector dims = all_but_channels(x, batch);
  const Tensor real = x.to(real_type(x));
  const Tensor mean = real.mean(dims, /*keepdim=*/true);
  const Tensor squares = real.sub(mean).square().sum(dims);
  const Tensor count = squares.new_ones({}).mul(values_per_channel(x, batch));
  return {mean.squeeze(dims), squares.div(count.sub(correction).clamp_min(0))};
}

}  // namespace torchops
