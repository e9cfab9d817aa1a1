// The arguments of _lstm_stack, which runs all the layers of the module LSTM.
#pragma once

#include "core/tensors.h"

namespace torchops {

// The module's parameters, by layer, then by kind, and then by direction.
class StackParameters {
 public:
  enum Kind : uint8_t {
    kWeightIh,
    kWeightHh,
    kBiasIh,
    kBiasHh,
    kWeightHr,
    kGainIh,
    kGainHh,
    kGainCell,
    kBiasCell,
    kKinds
  };

  StackParameters(const List& all, bool bidirectional, bool bias, bool projection, bool layer_norm);

  int layers() const { return layers_; }
  int directions() const { return directions_; }
  bool has(Kind kind) const { return places_[kind] >= 0; }

  const Tensor& at(int layer, Kind kind, int direction = 0) const {
    return all_[(layer * kinds_ + places_[kind]) * directions_ + direction];
  }

 private:
  List all_;
  int directions_, layers_, kinds_ = 0;
  std::array<int, kKinds> places_{};
};

// The output and the last states of plain layers, if nothing has to see or to differentiate them
// and all is well with the arguments, and else nothing.
Tensors try_inference(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                      const StackParameters& parameters);

}  // namespace torchops
