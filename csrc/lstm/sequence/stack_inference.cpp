// A stack of plain layers without gradients. Short sequences wait for the host, so a layer here is
// one product and one walk, with no tensor of its own.
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <c10/core/DeviceGuard.h>

#include "core/matrix_product.h"
#include "lstm/sequence/stack.h"
#include "lstm/sequence/walk.h"

namespace torchops {
namespace {

using Kind = StackParameters::Kind;

// Whether its memory may be read here, past autograd and every other layer of the dispatcher.
bool is_ordinary(const Tensor& tensor) {
  const c10::DispatchKeySet passed = c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                     c10::autocast_dispatch_keyset |
                                     c10::DispatchKeySet(c10::DispatchKey::BackendSelect);
  const c10::DispatchKeySet keys =
      tensor.key_set() | c10::impl::tls_local_dispatch_key_set().included_;
  const c10::DispatchKey next = (keys - passed).highestPriorityTypeId();
  return (next == c10::DispatchKey::CPU || next == c10::DispatchKey::CUDA) &&
         !(tensor.requires_grad() && at::GradMode::is_enabled()) &&
         !tensor._fw_grad(/*level=*/0).defined();
}

class Inference {
 public:
  Inference(const Tensor& input, const StackParameters& parameters)
      : input_(input),
        parameters_(parameters),
        layers_(parameters.layers()),
        directions_(parameters.directions()),
        batch_(input.size(1)),
        units_(parameters.at(0, Kind::kWeightHh).size(1)) {}

  bool accepts(const Tensor& hidden, const Tensor& cell) const {
    constexpr int64_t kMostElements = int64_t{1} << 29;
    bool fits = input_.numel() > 0 && units_ > 0 && units_ <= kMostElements / rows();
    for (const Tensor& state : {hidden, cell})
      fits = fits && (!state.defined() || has_sizes(state, state_sizes()));
    for (int n = 0; fits && n < layers_ * directions_; ++n) {
      const auto own = [&](Kind kind) {
        return parameters_.at(n / directions_, kind, n % directions_);
      };
      fits = has_sizes(own(Kind::kWeightIh), {4 * units_, features(n / directions_)}) &&
             has_sizes(own(Kind::kWeightHh), {4 * units_, units_}) &&
             (!parameters_.has(Kind::kBiasIh) || (has_sizes(own(Kind::kBiasIh), {4 * units_}) &&
                                                  has_sizes(own(Kind::kBiasHh), {4 * units_})));
    }
    return fits;
  }

  Tensors run(const Tensor& hidden, const Tensor& cell) {
    const at::TensorOptions options = input_.options();
    const Tensors results{at::empty({input_.size(0), batch_, directions_ * units_}, options),
                          at::empty(state_sizes(), options), at::empty(state_sizes(), options)};
    const int64_t gates = directions_ * 4 * units_;
    const Tensor products = at::empty({rows(), gates}, options);
    const void* biases = summed_biases();
    const void* first_hidden = held_.aligned(hidden);
    const void* first_cell = held_.aligned(cell);
    Walk walk{dtype_of(input_)};
    walk.tf32 = at::globalContext().allowTF32CuDNN(at::Float32Op::RNN);
    walk.steps = static_cast<int>(input_.size(0));
    walk.batch = static_cast<int>(batch_);
    walk.directions = directions_;
    walk.hidden = walk.width = static_cast<int>(units_);
    walk.products = {target_of(products)};
    // A layer's input is used up before its walk starts, so all write the same output.
    walk.output = target_of(results[0]);
    for (int layer = 0; layer < layers_; ++layer) {
      const auto own = [&](auto* data, int64_t count) {
        return data == nullptr ? data : advance(data, walk.dtype, layer * count);
      };
      const int64_t depth = features(layer);
      MatrixProduct product{walk.dtype,
                            rows(),
                            gates,
                            depth,
                            {layer == 0 ? held_.dense(input_) : walk.output, depth},
                            Matrices{weights(layer, Kind::kWeightIh), depth}.t(),
                            {walk.products.value, gates}};
      product.tf32 = walk.tf32;
      run_on_device_of(input_, product);
      const int64_t states = directions_ * batch_ * units_;
      walk.weight_hh = weights(layer, Kind::kWeightHh);
      walk.parameters = {own(biases, gates)};
      walk.first_hidden = own(first_hidden, states);
      walk.first_cell = {own(first_cell, states)};
      walk.last_hidden = own(target_of(results[1]), states);
      walk.last_cell = own(target_of(results[2]), states);
      run_on_device_of(input_, walk);
    }
    return results;
  }

 private:
  int64_t rows() const { return input_.size(0) * batch_; }
  int64_t features(int layer) const { return layer == 0 ? input_.size(2) : directions_ * units_; }
  c10::DimVector state_sizes() const { return {int64_t{layers_} * directions_, batch_, units_}; }

  bool has_sizes(const Tensor& tensor, at::IntArrayRef sizes) const {
    return is_ordinary(tensor) && tensor.sizes() == sizes && tensor.dtype() == input_.dtype();
  }

  const void* weights(int layer, Kind kind) {
    const Tensor& first = parameters_.at(layer, kind);
    return held_.aligned(directions_ == 1 ? first
                                          : at::cat({first, parameters_.at(layer, kind, 1)}));
  }

  const void* summed_biases() {
    if (!parameters_.has(Kind::kBiasIh)) return nullptr;
    Tensors terms;
    for (const Kind kind : {Kind::kBiasIh, Kind::kBiasHh}) {
      for (int n = 0; n < layers_ * directions_; ++n)
        terms.push_back(parameters_.at(n / directions_, kind, n % directions_));
    }
    if (terms.size() == 2) return held_.dense(terms[0].add(terms[1]));
    const std::vector<Tensor> halves = at::cat(at::TensorList(terms)).chunk(2);
    return held_.as_is(halves[0].add_(halves[1]));
  }

  const Tensor& input_;
  const StackParameters& parameters_;
  int layers_, directions_;
  int64_t batch_, units_;
  Inputs held_;
};

}  // namespace

Tensors try_inference(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                      const StackParameters& parameters) {
  const at::ScalarType type = input.scalar_type();
  const bool walkable =
      type == real_type(input) || (input.is_cuda() && (type == at::kHalf || type == at::kBFloat16));
  const Tensor& weight = parameters.at(0, Kind::kWeightHh);
  if (!walkable || !is_ordinary(input) || !is_ordinary(weight) || weight.dim() != 2 ||
      at::autocast::is_autocast_enabled(input.device().type()))
    return {};
  Inference inference(input, parameters);
  if (!inference.accepts(hidden, cell)) return {};
  const at::AutoDispatchBelowADInplaceOrView below;
  const c10::DeviceGuard guard(input.device());
  return inference.run(hidden, cell);
}

}  // namespace torchops
