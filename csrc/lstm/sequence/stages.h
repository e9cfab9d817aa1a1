// The two stages of a phase, for one row. Forward, the cell comes first and then the carry;
// backward, the carry comes first. A projection, if there is one, lies between them.
//
// A stage loads its operands apart from using them, so that a GPU can load them early, and hands on
// its result before it stores anything. `Memory` turns a tensor's row into something to index:
// source(data, offset, present) and target(data, offset, present). It says whether it `projects`,
// and whether it `has_notes` for the layer norm.
#pragma once

#include "lstm/layer_norm_cell.h"
#include "lstm/sequence/walk.h"

namespace torchops {

// Everything that the stages of one row need to know in one phase.
template <class Kind, class Memory>
struct Phase {
  using T = typename Kind::T;

  const Walk& walk;
  const Memory& memory;
  const Track& track;
  Place done;    // the step whose product has just arrived
  Place coming;  // the step whose product is next

  // `certain` spares a GPU the test for a tensor that is always there.
  TORCHOPS_INLINE auto source(const void* data, const Place& place, int width,
                              bool certain = false) const {
    return memory.source(static_cast<const T*>(data), place.slot * width,
                         place.exists && (certain || data != nullptr));
  }
  TORCHOPS_INLINE auto target(void* data, const Place& place, int width,
                              bool certain = false) const {
    return memory.target(static_cast<T*>(data), place.slot * width,
                         place.exists && (certain || data != nullptr));
  }
  TORCHOPS_INLINE Place whole_track() const { return {track.slot(walk), track.exists}; }
};

// What becomes of the hidden state from step to step: zoneout, padding, resets and recurrent
// dropout. It is linear, so dual walks run it on tangents alone.
template <class Kind, class Memory>
class Carry {
  using T = typename Kind::T;
  using R = typename Kind::R;
  using Source = typename Memory::template Source<T>;
  using Target = typename Memory::template Target<T>;
  using Loaded = std::decay_t<decltype(std::declval<Source>()[0])>;

 public:
  struct Operands {
    Loaded addend, kept, mask, grad_output;

    TORCHOPS_INLINE void take_constants(const Operands& other) { mask = other.mask; }
  };

  TORCHOPS_INLINE explicit Carry(const Phase<Kind, Memory>& phase)
      : done_(phase.done),
        coming_(phase.coming),
        masked_(phase.walk.recurrent_mask != nullptr),
        zoned_(phase.walk.zoneout_mask != nullptr) {
    const Walk& walk = phase.walk;
    const int width = walk.width;
    addend_ = phase.source(walk.addend, done_, width);
    kept_ = phase.source(walk.zoneout_mask, Kind::backward ? coming_ : done_, width);
    mask_ = phase.source(walk.recurrent_mask, phase.whole_track(), width);
    grad_output_ = phase.source(walk.grad_output, coming_, width);
    output_ = phase.target(walk.output, done_, width, !Kind::dual);
    void* projected = Memory::projects ? walk.grad_projected : nullptr;
    emitted_ = phase.target(Kind::backward ? projected : walk.recurrent, coming_, width);
  }

  TORCHOPS_INLINE Operands load(int j) const {
    return {Kind::dual && (Kind::backward || Memory::projects) ? addend_[j] : Loaded{}, kept_[j],
            mask_[j], Kind::backward ? grad_output_[j] : Loaded{}};
  }

  // Calls emit(the factor of the next product), and returns the next state.
  template <class Emit>
  TORCHOPS_INLINE R operator()(int j, const Operands& operands, R received, R state,
                               const Emit& emit) const {
    if constexpr (Kind::dual) received += widen(operands.addend);
    const R kept = widen(operands.kept);
    const R mask = either(masked_, widen(operands.mask), R{1});
    R emitted;
    if constexpr (Kind::backward) {
      state = either(done_.resets(), R{}, either(done_.live, state + received * mask, state));
      const R total = state + widen(operands.grad_output);
      emitted = either(coming_.live, (1 - kept) * total, R{});
      emit(emitted);
      state = either(coming_.live, either(zoned_, kept * total, R{}), state);
    } else {
      const R output = either(zoned_, kept * state, R{}) + (1 - kept) * received;
      state = either(coming_.resets(), R{}, either(done_.live, output, state));
      emitted = either(coming_.live, state * mask, R{});
      emit(emitted);
      output_.set(j, either(done_.live, output, R{}));
    }
    emitted_.set(j, emitted);
    return state;
  }

 private:
  Place done_, coming_;
  bool masked_, zoned_;
  Source addend_, kept_, mask_, grad_output_;
  Target output_, emitted_;
};

// The gates. For unit j, `Lanes` offers operand(which, sources, index), received(n, j), state(j),
// set_state(j, state), emit(j, values) and add(this stage, slot, j, a parameter's gradient). Four
// values are received going forward, and emitted going backward.
template <class Kind, class Memory>
class Cell {
  using T = typename Kind::T;
  using R = typename Kind::R;
  using S = typename Kind::S;
  using Source = typename Memory::template Source<T>;
  using Target = typename Memory::template Target<T>;
  using Loaded = std::decay_t<decltype(std::declval<Source>()[0])>;
  static constexpr bool kNorm = Kind::layer_norm;
  static constexpr int kParameters = parameter_slots(kNorm);

  enum : uint8_t { kProducts = 0, kInputProducts = 4, kCell = 8, kGradHidden, kFirstParameter };

  struct Stored {
    Loaded value, tangent;

    TORCHOPS_INLINE S get() const { return make_scalar<S>(widen(value), widen(tangent)); }
  };

  struct Sources {
    Source value, tangent;

    TORCHOPS_INLINE Stored operator[](int i) const {
      return {value[i], Kind::dual ? tangent[i] : Loaded{}};
    }
  };

 public:
  // Loads of those that a walk does not use are optimised away.
  struct Operands {
    Stored at[kFirstParameter + kParameters];

    TORCHOPS_INLINE void take_constants(const Operands& other) {
      TORCHOPS_UNROLL
      for (int n = 0; n < kParameters; ++n) at[kFirstParameter + n] = other.at[kFirstParameter + n];
    }
  };

  TORCHOPS_INLINE explicit Cell(const Phase<Kind, Memory>& phase)
      : place_(Kind::backward ? phase.coming : phase.done),
        width_(phase.walk.hidden),
        eps_(static_cast<RealOf<T>>(phase.walk.eps)) {
    const Walk& walk = phase.walk;
    const auto sources = [&](const Input& input, int count, bool certain) {
      return Sources{phase.source(input.value, place_, count * width_, certain),
                     phase.source(input.tangent, place_, count * width_, certain)};
    };
    const auto parameters = [&](const void* data) {
      return phase.source(data, {phase.track.direction, phase.track.exists}, kParameters * width_);
    };
    const auto target = [&](void* data, int count, bool certain = false) {
      return phase.target(data, place_, count * width_, certain);
    };
    const auto written = [](const Record& record) {
      return Kind::dual ? record.tangent : record.value;
    };
    if constexpr (Memory::has_notes) notes_ = phase.memory.notes;
    products_ = sources(walk.products.input(), 4, Kind::backward || !kNorm);
    input_products_ = sources(walk.input_products, 4, kNorm);
    parameters_ = {parameters(walk.parameters.value), parameters(walk.parameters.tangent)};
    cells_ = sources(walk.cells.input(), 1, Kind::backward);
    grad_hidden_ = sources(
        {walk.grad_unprojected.value, Memory::projects ? walk.grad_unprojected.tangent : nullptr},
        1, false);
    if constexpr (Kind::backward) {
      new_products_ = target(walk.grad_products, 4, true);
      new_hidden_ = target(walk.grad_unprojected.value, 1);
      new_input_products_ = target(walk.grad_input_products, 4, true);
      sums_ = phase.memory.target(static_cast<RealOf<T>*>(walk.grad_parameters),
                                  phase.track.slot(walk) * kParameters * width_,
                                  phase.track.exists && walk.grad_parameters != nullptr);
    } else {
      // The cells are kept if and only if the products are.
      new_cells_ = target(written(walk.cells), 1);
      new_products_ = target(written(walk.cells) == nullptr ? nullptr : written(walk.products), 4);
      new_hidden_ = target(Memory::projects ? walk.unprojected : nullptr, 1);
    }
  }

  TORCHOPS_INLINE Operands load(int j) const {
    Operands operands;
    TORCHOPS_UNROLL
    for (int n = 0; n < 4; ++n) {
      operands.at[kProducts + n] = products_[n * width_ + j];
      operands.at[kInputProducts + n] = input_products_[n * width_ + j];
    }
    TORCHOPS_UNROLL
    for (int n = 0; n < kParameters; ++n)
      operands.at[kFirstParameter + n] = parameters_[n * width_ + j];
    operands.at[kCell] = cells_[j];
    operands.at[kGradHidden] = grad_hidden_[j];
    return operands;
  }

  TORCHOPS_INLINE void add_to_gradient(int slot, int j, const R& gradient) const {
    sums_.add(slot * width_ + j, gradient);
  }

  template <class Team, class Lanes>
  TORCHOPS_INLINE void operator()(const Team& team, const Lanes& lanes) const {
    Units<Lanes> units{*this, lanes};
    if constexpr (kNorm) {
      layer_norm_cell<!Kind::backward, Kind::backward, S>(team, units, width_, 0, eps_);
    } else {
      // GCC would leave this a call, which keeps the loop from vectorising.
      team.each(width_, [&](int j) __attribute__((always_inline)) { plain(units, j); });
    }
  }

 private:
  template <class Units>
  static TORCHOPS_INLINE void plain(const Units& units, int j) {
    auto update =
        CellUpdate<S>::from(units.product(1, 0, j), units.product(1, 2, j), units.product(1, 1, j));
    S next_cell = update.next_cell(units.cell(j));
    auto output = CellOutput<S>::from(units.product(1, 3, j), next_cell);
    if constexpr (Kind::backward) {
      S grad_hidden = units.grad_next_hidden(j);
      auto grad =
          update.backward(units.cell(j), units.grad_next_cell(j) + output.grad_shown(grad_hidden));
      S grad_products[2][4] = {{}, {grad.i, grad.f, grad.u, output.grad_o(grad_hidden)}};
      units.finish_backward(j, grad.cell, grad_products);
    } else {
      units.finish(j, next_cell, output.next_hidden());
    }
  }

  // The row, as `layer_norm_cell` wants it.
  template <class Lanes>
  struct Units {
    const Cell& stage;
    const Lanes& lanes;

    // Without layer norm, side 1 is the whole gate.
    TORCHOPS_INLINE S product(int side, int n, int j) const {
      if (side == 0)
        return lanes.operand(kInputProducts + n, stage.input_products_, n * stage.width_ + j).get();
      S stored = lanes.operand(kProducts + n, stage.products_, n * stage.width_ + j).get();
      if constexpr (Kind::backward) return stored;
      R before = Kind::dual || !kNorm ? leading(stored) : R{};
      if constexpr (!kNorm) before += leading(parameter(n, j));
      const R sum = before + lanes.received(n, j);
      return make_scalar<S>(Kind::dual ? primal(stored) : sum, sum);
    }
    TORCHOPS_INLINE S parameter(int slot, int j) const {
      return lanes.operand(kFirstParameter + slot, stage.parameters_, slot * stage.width_ + j)
          .get();
    }
    TORCHOPS_INLINE S cell(int j) const {
      if constexpr (Kind::backward) return lanes.operand(kCell, stage.cells_, j).get();
      return either(stage.place_.resets(), S{}, lanes.state(j));
    }
    TORCHOPS_INLINE S grad_next_cell(int j) const { return lanes.state(j); }
    TORCHOPS_INLINE S grad_next_hidden(int j) const {
      if constexpr (!Kind::dual) return lanes.received(0, j);
      S stored = lanes.operand(kGradHidden, stage.grad_hidden_, j).get();
      return make_scalar<S>(primal(stored), leading(stored) + lanes.received(0, j));
    }

    TORCHOPS_INLINE Notes<S, Memory::has_notes ? kAllNotes : 0> notes() const {
      return {stage.notes_, stage.width_};
    }

    TORCHOPS_INLINE void finish(int j, const S& next_cell, const S& next_hidden) const {
      R products[4];
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n) products[n] = leading(product(1, n, j));
      const R before = leading(cell(j));
      const R emitted[1] = {either(stage.place_.live, leading(next_hidden), R{})};
      lanes.emit(j, emitted);
      lanes.set_state(j, either(stage.place_.live, next_cell, lanes.state(j)));
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n) stage.new_products_.set(n * stage.width_ + j, products[n]);
      stage.new_cells_.set(j, before);
      stage.new_hidden_.set(j, emitted[0]);
    }

    TORCHOPS_INLINE void add(int slot, int j, const S& gradient) const {
      lanes.add(stage, slot, j, either(stage.place_.live, leading(gradient), R{}));
    }

    TORCHOPS_INLINE void finish_backward(int j, const S& grad_cell,
                                         const S (&grad_products)[2][4]) const {
      const Place& place = stage.place_;
      const R received = lanes.received(0, j);
      R emitted[4];
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n)
        emitted[n] = either(place.live, leading(grad_products[1][n]), R{});
      lanes.emit(j, emitted);
      lanes.set_state(j,
                      either(place.resets(), S{}, either(place.live, grad_cell, lanes.state(j))));
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n) {
        stage.new_products_.set(n * stage.width_ + j, emitted[n]);
        if constexpr (kNorm) {
          stage.new_input_products_.set(n * stage.width_ + j,
                                        either(place.live, leading(grad_products[0][n]), R{}));
        } else {
          lanes.add(stage, n, j, emitted[n]);
        }
      }
      if constexpr (!Kind::dual) stage.new_hidden_.set(j, received);
    }
  };

  Place place_;
  int width_;
  RealOf<T> eps_;
  RealOf<T>* notes_ = nullptr;
  Sources products_, input_products_, parameters_, cells_, grad_hidden_;
  Target new_products_, new_input_products_, new_cells_, new_hidden_;
  typename Memory::template Target<RealOf<T>> sums_;
};

// The states at the two ends of a walk.
template <class Kind, class Memory>
struct Ends {
  using R = typename Kind::R;
  using S = typename Kind::S;

  const Phase<Kind, Memory>& phase;

  TORCHOPS_INLINE explicit Ends(const Phase<Kind, Memory>& phase) : phase(phase) {}

  TORCHOPS_INLINE R first_hidden(int j) const {
    return widen(phase.source(phase.walk.first_hidden, phase.whole_track(), phase.walk.width)[j]);
  }
  TORCHOPS_INLINE S first_cell(int j) const {
    const Input& cell = phase.walk.first_cell;
    return make_scalar<S>(
        widen(phase.source(cell.value, phase.whole_track(), phase.walk.hidden)[j]),
        widen(phase.source(cell.tangent, phase.whole_track(), phase.walk.hidden)[j]));
  }
  TORCHOPS_INLINE void set_last_hidden(int j, R hidden) const {
    phase.target(phase.walk.last_hidden, phase.whole_track(), phase.walk.width).set(j, hidden);
  }
  TORCHOPS_INLINE void set_last_cell(int j, const S& cell) const {
    phase.target(phase.walk.last_cell, phase.whole_track(), phase.walk.hidden)
        .set(j, leading(cell));
  }
};

}  // namespace torchops
