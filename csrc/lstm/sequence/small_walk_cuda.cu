// Thread 4j + n has gate n of unit j. The four threads of a unit all keep its state.
#include "core/cuda.cuh"
#include "core/lstm_cell.h"
#include "lstm/sequence/small_walk.h"

namespace torchops {
namespace {

// A thread has a register for each unit, or two for float64.
constexpr int kMostUnits = 96, kMostWideUnits = 64;
constexpr int kAhead = 4;  // steps whose operands are on their way, which hides DRAM's latency

template <class Body>
void with_padded_units(const Walk& walk, const Body& body) {
  with_bound<16, 32, 48, 64, kMostUnits>(walk.hidden, body);
}

// Going forward, from the hidden state to this thread's gate. Going backward, from the gradients of
// all gates to that of this thread's unit. A few threads share four such outputs, and divide the
// depth, so that each factor they read serves four times.
template <class T, int Units, bool Backward>
class RecurrentProduct {
  using R = RealOf<T>;
  using Four = Pack<R, 4>;
  static constexpr int kChunks = Units / 16;
  static constexpr int kSpread = Backward ? 4 : 1;  // threads with the same output
  static constexpr int kSharers = 4 * kSpread;

 public:
  // Output i of a thread is the own output of the thread `i * kSpread` away.
  __device__ __forceinline__ RecurrentProduct(const Walk& walk, int direction) {
    const int units = walk.hidden;
    const T* weights = static_cast<const T*>(walk.weight_hh) + direction * 4 * units * units;
    TORCHOPS_UNROLL
    for (int n = 0; n < 4 * kChunks; ++n) {
      const int owner = threadIdx.x ^ n % 4 * kSpread;
      const int pack = n / 4 * kSharers + threadIdx.x % kSharers;
      TORCHOPS_UNROLL
      for (int e = 0; e < 4; ++e) {
        const int gate = Backward ? e : owner % 4;
        const int to = Backward ? pack : owner / 4;
        const int from = Backward ? owner / 4 : 4 * pack + e;
        weights_[n].at[e] =
            to < units && from < units ? widen(weights[(gate * units + to) * units + from]) : 0;
      }
    }
  }

  // Steps take turns with two buffers, so that one barrier a step is enough.
  static __device__ __forceinline__ R* factors(int step) {
    __shared__ Four buffers[2][Units];
    return buffers[step % 2][0].at;
  }

  __device__ __forceinline__ R operator()(int step) const {
    const Four* packs = reinterpret_cast<const Four*>(factors(step)) + threadIdx.x % kSharers;
    R sums[4] = {};
    TORCHOPS_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Four factor = packs[chunk * kSharers];
      TORCHOPS_UNROLL
      for (int n = 4 * chunk; n < 4 * chunk + 4; ++n) {
        TORCHOPS_UNROLL
        for (int e = 0; e < 4; ++e) sums[n % 4] += weights_[n].at[e] * factor.at[e];
      }
    }
    const R own = (sums[0] + shuffle_xor(sums[1], kSpread)) +
                  (shuffle_xor(sums[2], 2 * kSpread) + shuffle_xor(sums[3], 3 * kSpread));
    return Backward ? sum_over_lanes(own, kSpread) : own;
  }

 private:
  Four weights_[4 * kChunks];
};

// Where a thread's gate and unit lie in the walk's tensors. Threads that only pad the block read
// what the last unit does, and write nothing.
template <class T>
struct Seat {
  const Walk& walk;
  Track track;
  int gate, unit;
  bool exists;

  __device__ __forceinline__ explicit Seat(const Walk& walk)
      : walk(walk),
        track{static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), true, walk.steps},
        gate(threadIdx.x % 4),
        unit(min(threadIdx.x / 4, walk.hidden - 1)),
        exists(threadIdx.x / 4 < walk.hidden) {}

  // This thread's element at each step, in a tensor with `parts` values for each unit.
  struct Column {
    T* first;
    int stride;
    bool present;

    __device__ __forceinline__ T read(int step) const { return *shifted(first, step * stride); }
    __device__ __forceinline__ void write(int step, RealOf<T> value) const {
      if (present) *shifted(first, step * stride) = narrow<T>(value);
    }
  };

  __device__ __forceinline__ Column column(const void* data, int parts) const {
    const auto start = [&](int step) { return track.plain_slot(walk, step) * parts * walk.hidden; };
    return {
        static_cast<T*>(const_cast<void*>(data)) + (start(0) + gate % parts * walk.hidden + unit),
        start(1) - start(0), exists && data != nullptr};
  }

  __device__ __forceinline__ int64_t state_at() const {
    return track.slot(walk) * walk.hidden + unit;
  }
  __device__ __forceinline__ RealOf<T> first_state(const void* data) const {
    return data == nullptr ? 0 : widen(static_cast<const T*>(data)[state_at()]);
  }
  __device__ __forceinline__ void set_last_states(RealOf<T> hidden, RealOf<T> cell) const {
    void* data = gate == 0 ? walk.last_hidden : walk.last_cell;
    if (exists && gate < 2 && data != nullptr)
      static_cast<T*>(data)[state_at()] = narrow<T>(gate == 0 ? hidden : cell);
  }
};

template <class R>
__device__ __forceinline__ R of_gate(int gate, R value) {
  return __shfl_sync(kWholeWarp, value, gate, 4);
}

// Calls step(number, its parity, the elements of `columns` at that step), and then a barrier.
template <class T, int N, class Step>
__device__ __forceinline__ void each_step(int steps, const typename Seat<T>::Column (&columns)[N],
                                          const Step& step) {
  T coming[kAhead][N];
  const auto fetch = [&](T(&elements)[N], int number) {
    TORCHOPS_UNROLL
    for (int n = 0; n < N; ++n) elements[n] = columns[n].read(min(number, steps - 1));
  };
  TORCHOPS_UNROLL
  for (int u = 0; u < kAhead; ++u) fetch(coming[u], u);
  __syncthreads();
  TORCHOPS_ROLLED
  for (int first = 0;; first += kAhead) {
    TORCHOPS_UNROLL
    for (int u = 0; u < kAhead; ++u) {
      RealOf<T> values[N];
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n) values[n] = widen(coming[u][n]);
      step(first + u, u % 2, values);
      fetch(coming[u], first + u + kAhead);
      __syncthreads();
      if (first + u + 1 == steps) return;
    }
  }
}

template <class T, int Units>
__global__ void __launch_bounds__(4 * Units)
    small_forward_kernel(const __grid_constant__ Walk walk) {
  using R = RealOf<T>;
  const Seat<T> seat(walk);
  const RecurrentProduct<T, Units, false> product(walk, seat.track.direction);
  const T* biases = static_cast<const T*>(walk.parameters.value);
  const R bias =
      biases == nullptr
          ? 0
          : widen(biases[(4 * seat.track.direction + seat.gate) * walk.hidden + seat.unit]);
  const auto gates = seat.column(walk.products.value, 4);
  auto saved_gates = gates;
  saved_gates.present = seat.exists && walk.cells.value != nullptr;
  // A unit's threads share its other stores.
  const auto states = seat.column(seat.gate == 0   ? walk.output
                                  : seat.gate == 1 ? walk.recurrent
                                  : seat.gate == 2 ? walk.cells.value
                                                   : nullptr,
                                  1);
  R hidden = seat.first_state(walk.first_hidden);
  R cell = seat.first_state(walk.first_cell.value);
  const auto publish = [&](int turn) {
    if (seat.gate == 0) product.factors(turn)[threadIdx.x / 4] = seat.exists ? hidden : 0;
  };
  publish(0);
  each_step<T>(walk.steps, {gates}, [&](int step, int turn, const R(&values)[1]) {
    const R before = seat.gate == 1 ? hidden : cell;
    const R own = (values[0] + bias) + product(turn);
    cell = CellUpdate<R>::from(of_gate(0, own), of_gate(2, own), of_gate(1, own)).next_cell(cell);
    hidden = CellOutput<R>::from(of_gate(3, own), cell).next_hidden();
    publish(turn + 1);
    saved_gates.write(step, own);
    states.write(step, seat.gate == 0 ? hidden : before);
  });
  seat.set_last_states(hidden, cell);
}

template <class T, int Units>
__global__ void __launch_bounds__(4 * Units)
    small_backward_kernel(const __grid_constant__ Walk walk) {
  using R = RealOf<T>;
  const Seat<T> seat(walk);
  const RecurrentProduct<T, Units, true> product(walk, seat.track.direction);
  const bool has_grad_output = walk.grad_output != nullptr;
  const auto grad_gates = seat.column(walk.grad_products, 4);
  const auto grad_hiddens = seat.column(seat.gate == 0 ? walk.grad_unprojected.value : nullptr, 1);
  const R first_grad = seat.first_state(walk.first_hidden);
  R grad_cell = seat.first_state(walk.first_cell.value);
  R grad_bias = 0;
  product.factors(0)[threadIdx.x] = 0;
  each_step<T>(
      walk.steps,
      {seat.column(walk.products.value, 4),
       seat.column(seat.gate == 1 && has_grad_output ? walk.grad_output : walk.cells.value, 1)},
      [&](int step, int turn, const R(&values)[2]) {
        const R cell = of_gate(0, values[1]);
        const R grad_output = of_gate(1, values[1]);
        const auto update = CellUpdate<R>::from(of_gate(0, values[0]), of_gate(2, values[0]),
                                                of_gate(1, values[0]));
        const auto output = CellOutput<R>::from(of_gate(3, values[0]), update.next_cell(cell));
        const R received = product(turn);
        const R grad_hidden =
            (step == 0 ? first_grad : received) + (has_grad_output ? grad_output : 0);
        const auto grad = update.backward(cell, grad_cell + output.grad_shown(grad_hidden));
        const R own = either(seat.gate < 2, either(seat.gate == 0, grad.i, grad.f),
                             either(seat.gate == 2, grad.u, output.grad_o(grad_hidden)));
        product.factors(turn + 1)[threadIdx.x] = seat.exists ? own : 0;
        grad_cell = grad.cell;
        grad_bias += own;
        grad_gates.write(step, own);
        grad_hiddens.write(step, grad_hidden);
      });
  seat.set_last_states(product(walk.steps), grad_cell);
  if (seat.exists && walk.grad_parameters != nullptr) {
    static_cast<R*>(
        walk.grad_parameters)[(4 * seat.track.slot(walk) + seat.gate) * walk.hidden + seat.unit] +=
        grad_bias;
  }
}

}  // namespace

double small_walk_cycles(const Gpu& gpu, const Walk& walk) {
  const bool wide = walk.dtype == DType::float64;
  double cycles = INFINITY;
  if (!walk.is_plain() || walk.hidden > (wide ? kMostWideUnits : kMostUnits) || !walk.is_compact())
    return cycles;
  with_padded_units(walk, [&](int units) {
    // Fitted to an H100. A multiprocessor overlaps its blocks, but a lone one waits for itself.
    const double blocks = ceil_div(walk.batch * walk.directions, gpu.multiprocessors);
    const double busy = units * units / 8.0 + 45;
    cycles = (walk.steps + 8.0) * greater(blocks * busy, 300 + 0.6 * busy) * (wide ? 4 : 1);
  });
  return cycles;
}

void run_small_walk(const Gpu& gpu, const Walk& walk) {
  with_storage(walk.dtype, [&](auto type) {
    using T = decltype(type);
    with_padded_units(walk, [&](auto padded) {
      constexpr int kUnits = padded;
      if constexpr (sizeof(T) < 8 || kUnits <= kMostWideUnits) {
        launch(gpu,
               walk.backward ? small_backward_kernel<T, kUnits> : small_forward_kernel<T, kUnits>,
               {walk.batch, 4 * kUnits, 0, walk.directions}, walk);
      }
    });
  });
}

}  // namespace torchops
