// Each step is two passes over a few rows. One would be a chain of dependent instructions too long
// for the processor to overlap with the next.
#include "lstm/sequence/plain_step_cpu.h"

#ifdef __x86_64__
#include <immintrin.h>

#include "lstm/sequence/unit_values.h"

namespace torchops {
namespace {

constexpr int kLanes = 16;
using Units = Floats<kLanes>;

// A tensor's rows for one direction, and at one step if it has steps. It may be absent.
struct Rows {
  float* data;
  int64_t stride;
};

// A vector of units in one row. The last of a row is masked.
struct Spot {
  int row, unit, units;
  __mmask16 mask;

  float* in(const Rows& rows, int gate) const {
    return rows.data + (row * rows.stride + gate * units + unit);
  }

  __attribute__((target("avx512f"))) Units read(const Rows& rows, int gate = 0) const {
    Units values;
    _mm512_storeu_ps(values.at, rows.data == nullptr ? _mm512_setzero_ps()
                                                     : _mm512_maskz_loadu_ps(mask, in(rows, gate)));
    return values;
  }

  // The processor does not foresee four interleaved runs.
  Units read_and_fetch_ahead(const Rows& rows, int gate) const {
    constexpr int kUnitsAhead = 128;
    __builtin_prefetch(in(rows, gate) + (kUnitsAhead / units + 1) * rows.stride);
    return read(rows, gate);
  }

  __attribute__((target("avx512f"))) void write(const Rows& rows, const Units& values,
                                                int gate = 0) const {
    if (rows.data != nullptr)
      _mm512_mask_storeu_ps(in(rows, gate), mask, _mm512_loadu_ps(values.at));
  }
};

class PlainStep {
 public:
  PlainStep(const Walk& walk, const StepBuffers& buffers, int direction, int begin, int end)
      : walk_(walk),
        direction_(direction),
        begin_(begin),
        end_(end),
        units_(walk.hidden),
        factor_(of_tracks(buffers.recurrent.factor.data, buffers.recurrent.factor.stride)),
        product_(of_tracks(buffers.recurrent.result.data, buffers.recurrent.result.stride)),
        cell_(of_tracks(buffers.cell.data, buffers.cell.stride)) {}

  void run(int phase) const {
    const Rows& hidden = walk_.backward ? product_ : factor_;
    if (phase == 0) {
      copy(of_tracks(walk_.first_hidden, units_), hidden);
      copy(of_tracks(walk_.first_cell.value, units_), cell_);
    }
    if (walk_.backward && phase < walk_.steps) backward(walk_.time_of(phase, direction_));
    if (!walk_.backward && phase > 0) forward(walk_.time_of(phase - 1, direction_));
    if (phase == walk_.steps) {
      copy(hidden, of_tracks(walk_.last_hidden, units_));
      copy(cell_, of_tracks(walk_.last_cell, units_));
    }
  }

 private:
  static Rows rows_from(const void* data, int64_t first, int64_t stride) {
    return {data == nullptr ? nullptr : static_cast<float*>(const_cast<void*>(data)) + first,
            stride};
  }
  Rows of_tracks(const void* data, int64_t width) const {
    return rows_from(data, int64_t{direction_} * walk_.batch * width, width);
  }
  Rows of_step(const void* data, int time, int64_t parts) const {
    const int64_t slot = int64_t{time} * walk_.batch * walk_.directions + direction_;
    return rows_from(data, slot * parts * units_, walk_.directions * parts * units_);
  }

  template <class Body>
  void each(const Body& shared_body) const {
    detail::run_avx512([&](auto /*bytes*/) {
      const Body body = shared_body;
      const int units = units_;
      for (int row = begin_, end = end_; row < end; ++row) {
        int unit = 0;
        for (; unit + kLanes <= units; unit += kLanes) body(Spot{row, unit, units, 0xffff});
        if (unit < units)
          body(Spot{row, unit, units, static_cast<__mmask16>((1 << (units - unit)) - 1)});
      }
    });
  }

  void copy(Rows source, Rows target) const {
    each([=](const Spot& at) { at.write(target, at.read(source)); });
  }

  void forward(int time) const {
    const Rows inputs = of_step(walk_.products.value, time, 4);
    const Rows biases = rows_from(walk_.parameters.value, int64_t{4} * direction_ * units_, 0);
    const Rows saved_cells = of_step(walk_.cells.value, time, 1);
    const Rows saved_gates = saved_cells.data == nullptr ? Rows{} : inputs;
    each([=, product = product_, cell = cell_](const Spot& at) {
      Units gates[4];
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n)
        gates[n] = at.read_and_fetch_ahead(inputs, n) + at.read(biases, n) + at.read(product, n);
      const Units before = at.read(cell);
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n) at.write(saved_gates, gates[n], n);
      at.write(saved_cells, before);
      at.write(product, gates[3]);
      at.write(cell, CellUpdate<Units>::from(gates[0], gates[2], gates[1]).next_cell(before));
    });
    const Rows output = of_step(walk_.output, time, 1);
    const Rows recurrent = of_step(walk_.recurrent, time, 1);
    each([=, output_gate = product_, cell = cell_, hidden = factor_](const Spot& at) {
      if (recurrent.data != nullptr) at.write(recurrent, at.read(hidden));
      const Units next = CellOutput<Units>::from(at.read(output_gate), at.read(cell)).next_hidden();
      at.write(hidden, next);
      at.write(output, next);
    });
  }

  void backward(int time) const {
    const Rows gates = of_step(walk_.products.value, time, 4);
    const Rows cells = of_step(walk_.cells.value, time, 1);
    each([=, activated = factor_](const Spot& at) {
      const auto gate = [&](int n) { return at.read_and_fetch_ahead(gates, n); };
      const auto update = CellUpdate<Units>::from(gate(0), gate(2), gate(1));
      at.write(activated, update.input, 0);
      at.write(activated, update.update, 1);
      at.write(activated, update.forget, 2);
    });
    const Rows grad_output = of_step(walk_.grad_output, time, 1);
    const Rows grad_hiddens = of_step(walk_.grad_unprojected.value, time, 1);
    const Rows grad_gates = of_step(walk_.grad_products, time, 4);
    const Rows sums = of_tracks(walk_.grad_parameters, int64_t{4} * units_);
    each([=, factor = factor_, product = product_, grad_cell = cell_](const Spot& at) {
      const CellUpdate<Units> update{at.read(factor, 0), at.read(factor, 1), at.read(factor, 2)};
      const Units cell = at.read(cells);
      const auto output =
          CellOutput<Units>::from(at.read_and_fetch_ahead(gates, 3), update.next_cell(cell));
      const Units grad_hidden = at.read(product) + at.read(grad_output);
      const auto grad = update.backward(cell, at.read(grad_cell) + output.grad_shown(grad_hidden));
      const Units own[] = {grad.i, grad.f, grad.u, output.grad_o(grad_hidden)};
      Units totals[4];
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n) totals[n] = at.read(sums, n) + own[n];
      at.write(grad_cell, grad.cell);
      at.write(grad_hiddens, grad_hidden);
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n) {
        at.write(factor, own[n], n);
        at.write(grad_gates, own[n], n);
        at.write(sums, totals[n], n);
      }
    });
  }

  const Walk& walk_;
  int direction_, begin_, end_, units_;
  Rows factor_, product_, cell_;
};

}  // namespace

bool try_plain_step(const Walk& walk, const StepBuffers& buffers, int phase, int direction,
                    int begin, int end) {
  if (!walk.is_plain() || walk.dtype != DType::float32 ||
      instruction_set() != InstructionSet::avx512)
    return false;
  constexpr int kCachedUnits = 512;  // the second pass finds these in the first-level cache
  const int together = greater(kCachedUnits / walk.hidden, 1);
  for (int first = begin; first < end; first += together)
    PlainStep(walk, buffers, direction, first, lesser(first + together, end)).run(phase);
  return true;
}

}  // namespace torchops
#else
bool torchops::try_plain_step(const Walk&, const StepBuffers&, int, int, int, int) { return false; }
#endif
