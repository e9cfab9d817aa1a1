// A walk that keeps its state in memory, and takes one product and one pass over the rows at a
// time.
#pragma once

#include "core/matrix_product.h"
#include "lstm/sequence/stages.h"

namespace torchops {

// Scratch memory of [D, B, stride] elements.
struct StridedBuffer {
  void* data;
  int64_t stride;
};

// A product by one of the weights: its factor has the tensors' type, and its result is real.
struct Link {
  Matrices weights;
  int depth, columns;
  StridedBuffer factor, result;
};

struct StepBuffers {
  Link recurrent;
  Link projection;  // without weights, the first stage writes its result directly
  StridedBuffer hidden, cell, cell_tangent;
  // A plain walk may add the recurrent products to its own, and needs `hidden` only at its ends.
  bool adds_in_place, carries_hidden;

  // Lays the buffers out in `memory`, and returns their size. Rows are multiples of `alignment`
  // bytes.
  size_t arrange(const Walk& walk, char* memory, int alignment) {
    const int real_bytes = greater(size_of(walk.dtype), 4);
    size_t size = 0;
    const auto buffer = [&](int width, int element_bytes) {
      const int64_t bytes = round_up(int64_t{width} * element_bytes, alignment);
      void* data = memory == nullptr ? nullptr : memory + size;
      size += bytes * walk.batch * walk.directions;
      return StridedBuffer{data, bytes / element_bytes};
    };
    const auto link = [&](const void* weight, int outputs, int inputs) {
      const Matrices weights{weight, inputs, int64_t{outputs} * inputs, !walk.backward};
      const int depth = walk.backward ? outputs : inputs;
      const int columns = walk.backward ? inputs : outputs;
      return Link{weights, depth, columns,
                  weight == nullptr ? StridedBuffer{} : buffer(depth, size_of(walk.dtype)),
                  buffer(columns, real_bytes)};
    };
    recurrent = link(walk.weight_hh, 4 * walk.hidden, walk.width);
    projection = link(walk.weight_hr, walk.width, walk.hidden);
    hidden = buffer(walk.width, real_bytes);
    carries_hidden = !walk.is_plain();
    cell = buffer(walk.hidden, real_bytes);
    cell_tangent = walk.dual ? buffer(walk.hidden, real_bytes) : StridedBuffer{};
    return size;
  }
};

// The product for the first `rows` rows of each direction.
inline MatrixProduct product_of(const Walk& walk, const Link& link, int rows) {
  const auto matrices = [&](const StridedBuffer& buffer) {
    return Matrices{buffer.data, buffer.stride, buffer.stride * walk.batch};
  };
  return {walk.dtype,
          rows,
          link.columns,
          link.depth,
          matrices(link.factor),
          link.weights,
          matrices(link.result),
          /*accumulate=*/false,
          walk.directions,
          walk.tf32,
          /*real_result=*/true};
}

enum class Stages : uint8_t { first, second, both };

// How many of the leading rows have work in a phase.
inline int rows_in(const Walk& walk, int phase) {
  if (walk.host_starts == nullptr || phase == 0 || phase == walk.steps) return walk.batch;
  int64_t rows = 0;
  for (int direction = 0; direction < walk.directions; ++direction) {
    for (const int time : {walk.time_of(phase - 1, direction), walk.time_of(phase, direction)}) {
      rows = greater(rows, walk.host_starts[time + 1] - walk.host_starts[time]);
    }
  }
  return static_cast<int>(rows);
}

// Calls multiply(phase, link, rows) and advance(phase, stages, rows) in their order.
template <class Multiply, class Advance>
void walk_by_steps(const Walk& walk, const StepBuffers& buffers, const Multiply& multiply,
                   const Advance& advance) {
  for (int phase = 0; phase <= walk.steps; ++phase) {
    const int rows = rows_in(walk, phase);
    if (phase > 0) multiply(phase, buffers.recurrent, rows);
    if (walk.weight_hr == nullptr) {
      advance(phase, Stages::both, rows);
    } else {
      advance(phase, Stages::first, rows);
      multiply(phase, buffers.projection, rows);
      advance(phase, Stages::second, rows);
    }
  }
}

// The stages of one row. Both give unit j to the same thread of the team.
template <class Kind, class Memory>
class RowStep {
  using T = typename Kind::T;
  using R = typename Kind::R;
  using S = typename Kind::S;
  // The other kinds know at compile time that their buffers are there, and so guard no load.
  static constexpr bool kMayBePlain = !Kind::dual && !Kind::layer_norm;

 public:
  TORCHOPS_INLINE RowStep(const Walk& walk, const StepBuffers& buffers, const Memory& memory,
                          const Track& track, int phase)
      : phase_{walk, memory, track, track.at(walk, phase - 1), track.at(walk, phase)},
        buffers_(buffers),
        first_(phase == 0),
        last_(phase == walk.steps) {}

  template <class Team>
  TORCHOPS_INLINE void operator()(const Team& team, Stages stages) const {
    if (stages != Stages::second) {
      const Link& next = buffers_.projection;
      Wires wires{reals(buffers_.recurrent.result, !(kMayBePlain && buffers_.adds_in_place)),
                  target<T>(next.factor, stages != Stages::both),
                  reals(next.result, stages == Stages::both)};
      if constexpr (Kind::backward)
        carry(team, wires);
      else
        cell(team, wires);
    }
    if (stages != Stages::first) {
      Wires wires{reals(buffers_.projection.result), target<T>(buffers_.recurrent.factor, true),
                  reals({}, false)};
      if constexpr (Kind::backward)
        cell(team, wires);
      else
        carry(team, wires);
    }
  }

 private:
  // A row of reals in one of the buffers.
  struct Reals {
    typename Memory::template Source<RealOf<T>> source;
    typename Memory::template Target<RealOf<T>> target;

    TORCHOPS_INLINE R operator[](int i) const { return widen(source[i]); }
    TORCHOPS_INLINE void set(int i, const R& value) const { target.set(i, value); }
  };

  // Where a stage finds a product, and where it leaves its result.
  struct Wires {
    Reals received;
    typename Memory::template Target<T> factor;
    Reals direct;

    TORCHOPS_INLINE void emit(int i, const R& value) const {
      factor.set(i, value);
      direct.set(i, value);
    }
  };

  struct Lanes {
    Wires wires;
    Reals values, tangents;
    int width;

    template <class Sources>
    static TORCHOPS_INLINE auto operand(int /*which*/, const Sources& sources, int index) {
      return sources[index];
    }
    TORCHOPS_INLINE R received(int n, int j) const { return wires.received[n * width + j]; }
    TORCHOPS_INLINE S state(int j) const {
      return make_scalar<S>(values[j], Kind::dual ? tangents[j] : R{});
    }
    TORCHOPS_INLINE void set_state(int j, const S& state) const {
      values.set(j, primal(state));
      if constexpr (Kind::dual) tangents.set(j, leading(state));
    }
    template <int N>
    TORCHOPS_INLINE void emit(int j, const R (&emitted)[N]) const {
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n) wires.emit(n * width + j, emitted[n]);
    }
    static TORCHOPS_INLINE void add(const Cell<Kind, Memory>& stage, int slot, int j,
                                    const R& gradient) {
      stage.add_to_gradient(slot, j, gradient);
    }
  };

  template <class Element>
  TORCHOPS_INLINE auto target(const StridedBuffer& buffer, bool present) const {
    return phase_.memory.target(static_cast<Element*>(buffer.data),
                                phase_.track.slot(phase_.walk) * buffer.stride, present);
  }

  TORCHOPS_INLINE Reals reals(const StridedBuffer& buffer, bool present = true) const {
    return {phase_.memory.source(static_cast<const RealOf<T>*>(buffer.data),
                                 phase_.track.slot(phase_.walk) * buffer.stride, present),
            target<RealOf<T>>(buffer, present)};
  }

  template <class Team>
  TORCHOPS_INLINE void carry(const Team& team, const Wires& wires) const {
    Carry<Kind, Memory> stage(phase_);
    const int width = phase_.walk.width;
    Reals state =
        reals(buffers_.hidden, !kMayBePlain || buffers_.carries_hidden || first_ || last_);
    Ends<Kind, Memory> ends(phase_);
    if (first_) team.each(width, [&](int j) { state.set(j, ends.first_hidden(j)); });
    team.each(width, [&](int j) {
      state.set(j, stage(j, stage.load(j), wires.received[j], state[j],
                         [&](const R& value) { wires.emit(j, value); }));
    });
    if (last_) team.each(width, [&](int j) { ends.set_last_hidden(j, state[j]); });
  }

  template <class Team>
  TORCHOPS_INLINE void cell(const Team& team, const Wires& wires) const {
    Cell<Kind, Memory> stage(phase_);
    const int width = phase_.walk.hidden;
    Lanes lanes{wires, reals(buffers_.cell), reals(buffers_.cell_tangent, Kind::dual), width};
    Ends<Kind, Memory> ends(phase_);
    if (first_) team.each(width, [&](int j) { lanes.set_state(j, ends.first_cell(j)); });
    // What reads the results of a row that does not exist also discards them.
    if ((Kind::backward ? phase_.coming : phase_.done).exists) stage(team, lanes);
    if (last_) team.each(width, [&](int j) { ends.set_last_cell(j, lanes.state(j)); });
  }

  Phase<Kind, Memory> phase_;
  const StepBuffers& buffers_;
  bool first_, last_;
};

}  // namespace torchops
