#include "core/rows_cpu.h"
#include "core/transpose.h"
#include "darknet/softmax.h"

namespace torchops {

TORCHOPS_ROW_PROGRAM(Cpu, Softmax);

namespace {

constexpr int kColumns = 256;
constexpr int kFewestColumns = 32;
constexpr int kTileElements = 16384;

// Rounds up to whole vectors, since a few single exponentials cost as much as the rest of a row.
int64_t padded(int64_t columns) {
  constexpr int64_t kLanes = 16;
  return columns < kLanes ? columns : round_up(columns, kLanes);
}

template <int Pass, class T>
using ScalarOf = typename Row<Pass, T, T, 1, true>::S;

// One segment of adjacent softmaxes, a row of columns at a time. `weights` has room for them all,
// in padded rows.
template <int Pass, bool Logarithm, class T>
TORCHOPS_INLINE void run_columns(const SegmentedSoftmax& args, int64_t first, int length,
                                 int columns, ScalarOf<Pass, T>* weights) {
  using R = RealOf<T>;
  using S = ScalarOf<Pass, T>;
  const Softmax formula = args.formula;
  const Reader<S, T, true> x(args.x);
  const T* grad_y = static_cast<const T*>(args.grad_y);
  const int64_t inner = args.inner;
  const auto pitch = static_cast<int>(padded(columns));
  const auto each = [&](const auto& body) {
    for (int64_t i = 0, at = first; i < length; ++i, at += inner)
      VectorTeam::each(columns, [&](int c) { body(c, at + c, weights[i * pitch + c]); });
  };
  R largest[kColumns];
  S totals[kColumns];
  S inverses[kColumns];
  VectorTeam::each(pitch, [&](int c) {
    largest[c] = -infinity<R>();
    totals[c] = {};
  });
  each([&](int c, int64_t at, S& weight) {
    S value = x[at];
    weight = value;
    largest[c] = greater(largest[c], primal(value));
  });
  for (S* row = weights; row < weights + int64_t{length} * pitch; row += pitch) {
    VectorTeam::each(pitch, [&](int c) {
      S value = exp(formula.logit(row[c], largest[c]));
      row[c] = value;
      totals[c] += value;
    });
  }
  VectorTeam::each(columns, [&](int c) {
    inverses[c] = reciprocal(totals[c]);
    if (Logarithm) totals[c] = log(totals[c]);
  });
  if (T* y = static_cast<T*>(args.y); Pass != 1 && y != nullptr) {
    each([&](int c, int64_t at, const S& weight) {
      put(y[at],
          leading(Logarithm ? formula.logit(x[at], largest[c]) - totals[c] : weight * inverses[c]));
    });
  }
  if (T* grad_x = static_cast<T*>(args.grad_x); Pass != 0 && grad_x != nullptr) {
    const auto grad = [&](int64_t at) { return make_scalar<S>(widen(grad_y[at])); };
    VectorTeam::each(columns, [&](int c) { totals[c] = {}; });
    each([&](int c, int64_t at, const S& weight) {
      totals[c] += Softmax::pull<Logarithm>(weight * inverses[c], grad(at));
    });
    each([&](int c, int64_t at, const S& weight) {
      put(grad_x[at],
          leading(formula.gradient<Logarithm>(weight * inverses[c], grad(at), totals[c])));
    });
  }
}

int64_t columns_for(int64_t length) {
  return std::clamp<int64_t>(kTileElements / length / kFewestColumns * kFewestColumns,
                             kFewestColumns, kColumns);
}

template <int Pass, class T>
void run_planes(const SegmentedSoftmax& args) {
  int longest = 1;
  for (int segment = 0; segment < args.segments; ++segment)
    longest = std::max(longest, args.end(segment) - args.begin(segment));
  const int64_t width = std::min<int64_t>(columns_for(longest), args.inner);
  const int64_t tiles = ceil_div(args.inner, width);
  const int64_t cost = 4 * width * (args.length / args.segments);
  with_flag(args.formula.logarithm, [&](auto logarithm) {
    vectorized_ranges(args.outer * args.segments * tiles, cost, [&](int64_t begin, int64_t end) {
      std::vector<ScalarOf<Pass, T>> weights(longest * padded(width));
      for (int64_t task = begin; task < end; ++task) {
        const int64_t run = tiles == 1 ? task : task / tiles;
        const int64_t column = (task - run * tiles) * width;
        const auto segment = static_cast<int>(run % args.segments);
        run_columns<Pass, decltype(logarithm)::value, T>(
            args, (run / args.segments * args.length + args.begin(segment)) * args.inner + column,
            args.end(segment) - args.begin(segment),
            static_cast<int>(std::min(width, args.inner - column)), weights.data());
      }
    });
  });
}

// Short segments would not fill a vector, so bands of rows are turned into columns.
template <int Pass, class T>
void run_transposed(const SegmentedSoftmax& args) {
  const int64_t band = std::min<int64_t>(columns_for(2 * int64_t{args.length}), args.outer);
  const int64_t size = band * args.length;
  parallel_ranges(ceil_div(args.outer, band), 4 * size, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<T[]> buffer(new T[(Pass + 1) * size]);
    for (int64_t number = begin; number < end; ++number) {
      SegmentedSoftmax turned = args;
      turned.outer = 1;
      turned.inner = std::min(band, args.outer - number * band);
      const auto stage = [&](int slot, const void* data) {
        run(Cpu{}, Transpose{sizeof(T), 1, turned.inner, args.length,
                             static_cast<const T*>(data) + number * size, &buffer[slot * size]});
        return &buffer[slot * size];
      };
      const auto deliver = [&](const void* staged, void* data) {
        if (data == nullptr) return;
        run(Cpu{}, Transpose{sizeof(T), 1, args.length, turned.inner, staged,
                             static_cast<T*>(data) + number * size});
      };
      turned = turned.staged<Pass>(stage);
      run_planes<Pass, T>(turned);
      deliver(turned.y, args.y);
      deliver(turned.grad_x, args.grad_x);
    }
  });
}

template <int Pass, class T>
void run_pass(const SegmentedSoftmax& args) {
  // Whole rows keep their weights, and so gain from fewer elements than a tree's segments.
  const int longest_turned = args.bounds == nullptr && Pass < 2 ? 64 : 128;
  constexpr int kFewestRowsTurned = 8;
  if (args.inner > 1) return run_planes<Pass, T>(args);
  if (args.length / args.segments <= longest_turned && args.outer >= kFewestRowsTurned)
    return run_transposed<Pass, T>(args);
  if (args.bounds == nullptr) return run(Cpu{}, args.as_rows<Pass>());
  vectorized_ranges(args.outer, 8 * int64_t{args.length}, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int segment = 0; segment < args.segments; ++segment) {
        args.formula(VectorTeam{},
                     args.segment_at<Pass, T>(row * args.length + args.begin(segment),
                                              args.end(segment) - args.begin(segment)));
      }
    }
  });
}

}  // namespace

void run(Cpu /*device*/, const SegmentedSoftmax& args) {
  for (int segment = 0; segment < args.segments; ++segment) {
    if (args.is_valid(segment)) continue;
    throw_index_error("tree_softmax: expected bounds that rise from 0 to " +
                      std::to_string(args.length) + ", the length of x along dim, but got " +
                      std::to_string(args.begin(segment)) + " and " +
                      std::to_string(args.end(segment)) + " for group " + std::to_string(segment));
  }
  with_storage(args.dtype, [&](auto type) {
    with_bound<0, 1, 2>(args.pass, [&](auto pass) { run_pass<pass, decltype(type)>(args); });
  });
}

}  // namespace torchops
