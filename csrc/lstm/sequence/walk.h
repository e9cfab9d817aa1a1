// A walk through time: the part of an LSTM layer that cannot be done for all steps at once.
//
// There are four. The forward walk and the backward walk are real; the second backward repeats each
// on dual numbers. A walk has T + 1 phases, with a product by the recurrent weights between any
// two.
#pragma once

#include "core/access.h"
#include "core/device.h"
#include "lstm/layer_norm_cell.h"

namespace torchops {

// A unit's parameters: the biases of its gates, or all of those for layer norm.
TORCHOPS_INLINE constexpr int parameter_slots(bool layer_norm) {
  return layer_norm ? kLayerNormSlots : 4;
}

// A tensor that a real walk writes, or whose tangent a dual walk does, and that later walks read.
struct Record {
  void* value = nullptr;
  void* tangent = nullptr;

  TORCHOPS_INLINE Input input() const { return {value, tangent}; }
};

// Dense and not empty. N counts the rows of all steps. A null tensor is zero, or is not written.
struct Walk {
  DType dtype;
  bool backward, dual, layer_norm;
  bool tf32, rounded;  // as in MatrixProduct
  int steps;           // T
  int batch;           // B
  int directions;      // D; the second runs from the last step to the first
  int hidden;          // H
  int width;           // P, which is H without a projection
  double eps;

  const int64_t* starts;       // [T + 1]: each step's first row, if the sequences are packed
  const int64_t* host_starts;  // the same, on the CPU
  const int64_t* lengths;      // [B]
  const uint8_t* resets;       // [N]
  const void* recurrent_mask;  // [D, B, P]; null is one
  const void* zoneout_mask;    // [N, D, P]
  const void* weight_hh;       // [D, 4H, P]
  const void* weight_hr;       // [D, P, H]
  Input parameters;            // [D, parameter_slots, H]

  // Where the walk starts and ends: states going forward, and their gradients going backward. A
  // dual walk takes the hidden state's tangent alone, and gives tangents.
  const void* first_hidden;  // [D, B, P]
  Input first_cell;          // [D, B, H]
  void* last_hidden;
  void* last_cell;

  // [N, D, 4H]. A forward walk adds the recurrent products to this: to the input products and the
  // bias without layer norm, and otherwise to nothing but the tangents.
  Record products;

  Input input_products;  // [N, D, 4H], with layer norm
  Record cells;          // [N, D, H], before each step
  const void* addend;    // [N, D, P]: what the weights' tangents add to the product of that width

  // Going forward.
  void* output;       // [N, D, P]
  void* recurrent;    // [N, D, P]: what weight_hh multiplies
  void* unprojected;  // [N, D, H]: what weight_hr multiplies

  // Going backward.
  const void* grad_output;    // [N, D, P]
  void* grad_products;        // [N, D, 4H]
  void* grad_input_products;  // [N, D, 4H], with layer norm
  void* grad_projected;       // [N, D, P]
  Record grad_unprojected;    // [N, D, H]; the tangent is only read, as an addend
  void* grad_parameters;      // [D, B, parameter_slots, H] reals, which are added to

  int64_t rows() const {
    return host_starts == nullptr ? int64_t{steps} * batch : host_starts[steps];
  }

  // Whether it is real, and has nothing that nn.LSTM lacks, no projection and no packing.
  bool is_plain() const {
    return !dual && !layer_norm && weight_hr == nullptr && starts == nullptr &&
           lengths == nullptr && resets == nullptr && recurrent_mask == nullptr &&
           zoneout_mask == nullptr;
  }

  // Whether 32 bits can index every tensor.
  bool is_compact() const {
    const int64_t widest = int64_t{directions} * greater(hidden, width);
    return greater(4 * rows(), int64_t{kLayerNormSlots} * batch) <= INT32_MAX / 2 / widest;
  }

  // How many neighbouring units a GPU thread may take at once. Only the plain real walks are
  // compiled for more than one.
  int widest_pack() const {
    const int both = hidden | width;
    return dual || layer_norm ? 1 : lesser(both & -both, 4);
  }

  // The step that phase `phase` prepares, and that the next phase completes; it may not exist.
  TORCHOPS_INLINE int time_of(int phase, int direction) const {
    return backward == (direction == 1) ? phase : steps - 1 - phase;
  }
};

void run(Cpu, const Walk& walk);
void run(const Gpu& gpu, const Walk& walk);

// What is fixed when a walk is compiled.
template <class Storage, bool Backward, bool IsDual, bool LayerNorm>
struct WalkKind {
  using T = Storage;
  using R = RealOf<T>;
  using S = std::conditional_t<IsDual, Dual<R>, R>;
  static constexpr bool backward = Backward, dual = IsDual, layer_norm = LayerNorm;
};

template <class T, class Body>
void with_kind(const Walk& walk, const Body& body) {
  with_flag(walk.backward, [&](auto backward) {
    with_flag(walk.dual, [&](auto dual) {
      with_flag(walk.layer_norm, [&](auto layer_norm) {
        body(WalkKind<T, decltype(backward)::value, decltype(dual)::value,
                      decltype(layer_norm)::value>{});
      });
    });
  });
}

// One row at one step.
struct Place {
  int64_t slot;  // its index among the [N, D]
  bool exists;   // false outside the walk, and past the end of a packed sequence
  bool live;     // also false in padding
  int flag;      // from `resets`

  TORCHOPS_INLINE bool resets() const { return live && flag != 0; }
};

// One sequence in one direction.
struct Track {
  int row, direction;
  bool exists;
  int length;

  static TORCHOPS_INLINE Track of(const Walk& walk, int row, int direction, bool exists = true) {
    const bool padded = exists && walk.lengths != nullptr;
    return {row, direction, exists, padded ? static_cast<int>(walk.lengths[row]) : walk.steps};
  }

  // Its index among the [D, B].
  TORCHOPS_INLINE int64_t slot(const Walk& walk) const {
    return int64_t{direction} * walk.batch + row;
  }

  // Its index among the [N, D] in a phase of a walk that is plain and compact.
  TORCHOPS_INLINE int plain_slot(const Walk& walk, int phase) const {
    return (walk.time_of(phase, direction) * walk.batch + row) * walk.directions + direction;
  }

  template <class Index = int64_t>
  TORCHOPS_INLINE Place at(const Walk& walk, int phase) const {
    const int time = walk.time_of(phase, direction);
    bool there = exists && static_cast<unsigned>(time) < static_cast<unsigned>(walk.steps);
    Index first = static_cast<Index>(time) * walk.batch;
    if (walk.starts != nullptr && there) {
      first = static_cast<Index>(walk.starts[time]);
      there = first + row < static_cast<Index>(walk.starts[time + 1]);
    }
    const Index slot = (first + row) * walk.directions + direction;
    const int flag = there && walk.resets != nullptr ? walk.resets[slot] : 0;
    return {static_cast<int64_t>(slot), there, there && time < length, flag};
  }
};

}  // namespace torchops
