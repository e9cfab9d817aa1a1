// Row programs on the CPU: one thread to a row, with its loops vectorised.
#pragma once

#include "core/cpu.h"
#include "core/rows.h"

namespace torchops {

struct VectorTeam {
  template <class Body>
  static TORCHOPS_INLINE void each(int count, const Body& body) {
    TORCHOPS_SIMD
    for (int i = 0; i < count; ++i) body(i);
  }

  // The same for a body that may be called twice for one index.
  template <class Body>
  static TORCHOPS_INLINE void cover(int count, const Body& body) {
    each_overlapping_piece(count, [&](auto size, int64_t first) __attribute__((always_inline)) {
      TORCHOPS_SIMD
      for (int lane = 0; lane < decltype(size)::value; ++lane) body(static_cast<int>(first) + lane);
    });
  }

  template <class S, int N, class Body>
  static TORCHOPS_INLINE void sum(int count, S (&sums)[N], const Body& body) {
    add_terms(count, sums, body);
  }

  template <class S, int N, class Body>
  static TORCHOPS_INLINE void sum_covering(int count, S (&sums)[N], const Body& body) {
    add_terms<true>(count, sums, body);
  }

  template <class R, class Body>
  static TORCHOPS_INLINE R largest(int count, const Body& body) {
    R best = -infinity<R>();
    with_piece_size(count, [&](auto size) __attribute__((always_inline)) {
      using Narrow = Simd<R, 16>;
      constexpr int kLanes = decltype(size)::value;
      R lanes[kLanes];
      each(kLanes, [&](int lane) { lanes[lane] = best; });
      each_overlapping_piece(
          size, 0, count, [&](auto /*size*/, int64_t first) __attribute__((always_inline)) {
            each(kLanes, [&](int lane) { lanes[lane] = greater(lanes[lane], body(first + lane)); });
          });
      if constexpr (kLanes == 1)
        best = lanes[0];
      else
        best = Narrow::template fold<kLanes>(lanes, [](auto a, auto b) { return b > a ? b : a; });
    });
    return best;
  }

  static void sync() {}
  static bool leads() { return true; }
};

namespace detail {

template <class R, class Program, int Pass>
void run_rows(const RowProgram<Program, Pass>& call, int64_t begin, int64_t end, R* sums) {
  using Staged = Row<Pass, R, R, 1, true>;
  using S = typename Staged::S;
  const RowJob& job = call.job;
  const int64_t width = job.width;
  InputStaging<S> inputs[RowJob::kMost], parameters[RowJob::kMost];
  Staging<R> outputs[RowJob::kMost];
  std::vector<S> work((Program::work + Staged::spare_work) * width);
  Staged first{0, job.width};
  first.work = work.data();
  for (int n = 0; n < Program::Parameters::tensors; ++n) {
    const int64_t size = Program::Parameters::counts[n] * width;
    first.parameters[n] = parameters[n].read(job.parameters[n], job.parameter_dtype, 0, size);
    first.sums[n] = sums;
    if (sums != nullptr) sums += size;
  }
  // Short rows are staged several at a time.
  const int64_t batch = std::max<int64_t>(1024 / width, 1);
  for (int64_t start = begin; start < end; start += batch) {
    const int64_t rows = std::min(batch, end - start);
    for (int n = 0; n < Program::Inputs::tensors; ++n) {
      const int64_t size = Program::Inputs::counts[n] * width;
      first.inputs[n] = inputs[n].read(job.inputs[n], job.dtype, start * size, rows * size);
    }
    for (int n = 0; n < Program::Outputs::tensors; ++n) {
      const int64_t size = Program::Outputs::counts[n] * width;
      first.outputs[n] = outputs[n].target(job.outputs[n], job.dtype, start * size, rows * size);
    }
    vectorized([&](auto /*bytes*/) {
      const Program program = call.program;
      for (int64_t i = 0; i < rows; ++i) {
        Staged row = first;
        row.index = start + i;
        TORCHOPS_UNROLL
        for (int n = 0; n < Program::Inputs::tensors; ++n)
          row.inputs[n] = row.inputs[n] + i * Program::Inputs::counts[n] * width;
        TORCHOPS_UNROLL
        for (int n = 0; n < Program::Outputs::tensors; ++n)
          row.outputs[n] += i * Program::Outputs::counts[n] * width;
        program(VectorTeam{}, row);
      }
    });
    for (int n = 0; n < Program::Outputs::tensors; ++n) {
      const int64_t size = Program::Outputs::counts[n] * width;
      outputs[n].commit(job.outputs[n], job.dtype, start * size, rows * size);
    }
  }
}

}  // namespace detail

template <class Program, int Pass>
void run(Cpu /*device*/, const RowProgram<Program, Pass>& call) {
  constexpr int64_t kTasks = 32;
  const RowJob& job = call.job;
  const int64_t cost = int64_t{job.width} * (Program::Inputs::total + Program::Parameters::total);
  const int64_t size = Pass == 0 ? 0 : int64_t{job.width} * Program::Parameters::total;
  // Tasks ignore the number of threads, so that the sums do too.
  const int64_t share =
      std::max({ceil_div(job.rows, kTasks), kGrain / cost, int64_t{size > 0 ? 8 : 1}});
  const int64_t tasks = ceil_div(job.rows, share);
  with_real(job.dtype, [&](auto real) {
    using R = decltype(real);
    std::vector<R> sums(tasks * size);
    parallel_ranges(tasks, kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        detail::run_rows(call, task * share, std::min((task + 1) * share, job.rows),
                         sums.data() + task * size);
      }
    });
    for (int64_t task = 1; task < tasks; ++task) {
      std::transform(sums.data(), sums.data() + size, sums.data() + task * size, sums.data(),
                     std::plus<>());
    }
    const R* total = sums.data();
    for (int n = 0; n < Program::Parameters::tensors && Pass > 0; ++n) {
      const int64_t count = Program::Parameters::counts[n] * int64_t{job.width};
      if (job.sums[n] != nullptr) convert(total, job.sums[n], job.parameter_dtype, count);
      total += count;
    }
  });
}

}  // namespace torchops
