// The kernel for operators that sum along each row: a team of threads runs a program on one row.
//
// A Program has Inputs, Parameters and Outputs, as Parts in units of the job's width, `work` such
// units of scalars for itself, and operator()(team, row). One without parameters says how many
// `forward_inputs` it has. A team offers each(count, body), sum(count, sums, body),
// largest(count, body) and leads(). One for a program with work also offers sync(). One whose rows
// are complete offers cover and sum_covering, which may call the body twice for an index.
#pragma once

#include "core/pointwise.h"

namespace torchops {

// Dense, 16-byte aligned and not empty. Any pointer may be null; inputs then read as zero.
struct RowJob {
  static constexpr int kMost = 5;

  DType dtype;
  DType parameter_dtype;
  int64_t rows;
  int width;
  Input inputs[kMost];
  void* outputs[kMost];
  Input parameters[kMost];
  void* sums[kMost];  // over the rows, each like a parameter
};

// Pass 0 is the forward, pass 1 the backward, and pass 2 both on dual numbers.
template <class Program, int Pass>
struct RowProgram {
  Program program;
  RowJob job;
};

template <class Program, int Pass>
void run(Cpu, const RowProgram<Program, Pass>& call);
template <class Program, int Pass>
void run(const Gpu& gpu, const RowProgram<Program, Pass>& call);

// Compiles a program's kernels, in a file that includes rows_cpu.h or rows_cuda.cuh.
#define TORCHOPS_ROW_PROGRAM(Device, Program)               \
  template void run(Device, const RowProgram<Program, 0>&); \
  template void run(Device, const RowProgram<Program, 1>&); \
  template void run(Device, const RowProgram<Program, 2>&)

// One row of every operand. It is read and written V elements at a time. `Complete` says that no
// pointer is null.
template <int Pass, class T, class P, int V, bool Complete>
struct Row {
  using R = RealOf<T>;
  using S = std::conditional_t<Pass == 2, Dual<R>, R>;
  static constexpr int pass = Pass;
  static constexpr int pack = V;
  // Units of work beyond the program's own. Rows are complete on a CPU, which has room for them.
  static constexpr int spare_work = Complete ? 2 : 0;

  int64_t index;
  int width;
  Reader<S, T, Complete> inputs[RowJob::kMost];
  Reader<S, P, Complete> parameters[RowJob::kMost];
  T* outputs[RowJob::kMost];
  R* sums[RowJob::kMost];  // this team's own
  S* work;
  int head = 0;  // elements before the first aligned pack

  template <class Source>
  static TORCHOPS_INLINE S or_zero(const Source& source, int i) {
    return Complete || source.value != nullptr ? source[i] : S{};
  }

  TORCHOPS_INLINE void write(int output, int i, const S& x) const {
    if (Complete || outputs[output] != nullptr) put(outputs[output][i], leading(x));
  }

  // Calls body(v, elements...) for the pack at element i.
  template <int Size, class Index, class Body, class... Sources>
  static TORCHOPS_INLINE void visit(Index i, const Body& body, const Sources&... sources) {
    if constexpr (Size == 1) {
      body(0, sources[i]...);
    } else {
      const auto each = [&](const auto&... packs) {
        TORCHOPS_UNROLL
        for (int v = 0; v < Size; ++v) body(v, packs.at[v]...);
      };
      const auto load = [&](const auto& source) {
        Pack<S, Size> loaded;
        source.load(i, loaded.at);
        return loaded;
      };
      each(load(sources)...);
    }
  }

  // Calls body(Int<size>, first element) for the whole packs, and the single elements around them.
  template <class Team, class Body>
  TORCHOPS_INLINE void each_piece(const Team& team, int count, const Body& body) const {
    const int packs = V == 1 ? count : (count - head) / V;
    team.each(packs, [&](auto i) { body(Int<V>{}, V == 1 ? i : head + i * V); });
    if constexpr (V > 1) {
      TORCHOPS_ROLLED
      for (int i = team.rank; i < count - packs * V; i += team.size)
        body(Int<1>{}, i < head ? i : i + packs * V);
    }
  }

  // Σ term(elements...) over the first `count` elements of the sources.
  template <class Team, class Term, class... Sources>
  TORCHOPS_INLINE S sum(const Team& team, int count, const Term& term,
                        const Sources&... sources) const {
    S total[1] = {};
    if constexpr (Complete) {
      team.sum_covering(count, total,
                        [&](auto i, S(&terms)[1]) { terms[0] = term(sources[i]...); });
    } else if constexpr (V == 1) {
      team.sum(count, total, [&](auto i, S(&terms)[1]) { terms[0] = term(sources[i]...); });
    } else {
      each_piece(team, count, [&](auto size, int i) {
        visit<size>(i, [&](int /*v*/, const auto&... x) { total[0] += term(x...); }, sources...);
      });
      team.combine(total, [](const S& a, const S& b) { return a + b; });
    }
    return total[0];
  }

  // The largest element, NaN aside.
  template <class Team, class Source>
  TORCHOPS_INLINE R largest(const Team& team, const Source& source) const {
    if constexpr (V == 1) {
      return team.template largest<R>(width, [&](auto i) { return primal(source[i]); });
    } else {
      R best[1] = {-infinity<R>()};
      each_piece(team, width, [&](auto size, int i) {
        visit<size>(
            i, [&](int /*v*/, const S& x) { best[0] = std::fmax(best[0], primal(x)); }, source);
      });
      team.combine(best, [](R a, R b) { return std::fmax(a, b); });
      return best[0];
    }
  }

  // Writes value(elements...) to an output of the row's width.
  template <class Team, class Value, class... Sources>
  TORCHOPS_INLINE void map(const Team& team, int output, const Value& value,
                           const Sources&... sources) const {
    T* target = outputs[output];
    if (target == nullptr) return;
    if constexpr (Complete)
      return team.cover(width, [&](auto i) { put(target[i], leading(value(sources[i]...))); });
    each_piece(team, width, [&](auto size, auto i) {
      S results[size];
      visit<size>(i, [&](int v, const auto&... x) { results[v] = value(x...); }, sources...);
      if constexpr (size == 1) {
        put(target[i], leading(results[0]));
      } else {
        store(target + i, results);
      }
    });
  }
};

// A row's mean and population variance. The mean is kept as a distance from the first element,
// which makes it exact for a constant row.
template <class S>
struct RowMoments {
  S origin, offset, variance;

  template <class Team, class AnyRow, class Source>
  TORCHOPS_INLINE RowMoments(const Team& team, const AnyRow& row, int count, const Source& source)
      : origin(source[0]), offset{}, variance{} {
    const PartOf<S> share = PartOf<S>{1} / count;
    const S first = origin;
    const S mean = offset =
        row.sum(team, count, [=](const S& x) { return x - first; }, source) * share;
    variance = row.sum(
                   team, count, [=](const S& x) { return (x - first - mean) * (x - first - mean); },
                   source) *
               share;
  }

  TORCHOPS_INLINE S centred(const S& x) const { return x - origin - offset; }
};

}  // namespace torchops
