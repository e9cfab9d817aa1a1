#include "core/lanes.h"
#include "core/rows_cpu.h"
#include "core/transpose.h"
#include "darknet/softmax.h"

namespace torchops {

TORCHOPS_ROW_PROGRAM(Cpu, Softmax);

namespace {

constexpr int kColumns = 256;
constexpr int kFewestColumns = 32;
constexpr int kTileElements = 16384;

template <int Pass, class T>
using ScalarOf = typename Row<Pass, T, T, 1, true>::S;

// N adjacent scalars of an input.
template <class S, int N>
struct Lanes {
  PartOf<S> parts[kParts<S>][N];

  template <class Bytes, class T>
  TORCHOPS_INLINE Lanes(Bytes bytes, const Reader<S, T, true>& input, int64_t at) {
    convert_lanes<N>(bytes, input.value + at, parts[0]);
    if constexpr (kIsDual<S>) convert_lanes<N>(bytes, input.tangent + at, parts[1]);
  }

  TORCHOPS_INLINE S operator[](int lane) const {
    return make_scalar<S>(parts[0][lane], parts[kParts<S> - 1][lane]);
  }
};

// One segment of adjacent softmaxes, a row of columns at a time. The last N columns overlap those
// before them, but have places of their own in `weights` and the sums.
template <int Pass, bool Logarithm, class T, int N, class Bytes>
TORCHOPS_INLINE void run_columns(Bytes bytes, const SegmentedSoftmax& args, int64_t first,
                                 int length, int columns, ScalarOf<Pass, T>* weights) {
  using R = RealOf<T>;
  using S = ScalarOf<Pass, T>;
  const Softmax formula = args.formula;
  const Reader<S, T, true> x(args.x);
  const Reader<R, T, true> grad_y(Input{args.grad_y});
  const int64_t inner = args.inner;
  const int pitch = round_up(columns, N);
  // Calls body(first place, first element, weights) for each piece.
  const auto each = [&](const auto& body) __attribute__((always_inline)) {
    for (int64_t i = 0, at = first; i < length; ++i, at += inner) {
      for (int64_t c = 0; c < pitch; c += N)
        body(c, at + lesser<int64_t>(c, columns - N), weights + i * pitch + c);
    }
  };
  const auto write = [&](void* output, int64_t at,
                         const auto& value) __attribute__((always_inline)) {
    R results[N];
    VectorTeam::each(N, [&](int lane) { results[lane] = leading(value(lane)); });
    convert_lanes<N>(bytes, results, static_cast<T*>(output) + at);
  };
  R largest[kColumns + kMostLanes];
  S totals[kColumns + kMostLanes];
  S inverses[kColumns + kMostLanes];
  VectorTeam::each(pitch, [&](int c) {
    largest[c] = -infinity<R>();
    totals[c] = {};
  });
  each([&](int64_t c, int64_t at, S* own) {
    const Lanes<S, N> values(bytes, x, at);
    VectorTeam::each(N, [&](int lane) {
      S value = values[lane];
      own[lane] = value;
      largest[c + lane] = greater(largest[c + lane], primal(value));
    });
  });
  for (S* row = weights; row < weights + int64_t{length} * pitch; row += pitch) {
    VectorTeam::each(pitch, [&](int c) {
      S value = exp(formula.logit(row[c], largest[c]));
      row[c] = value;
      totals[c] += value;
    });
  }
  VectorTeam::each(pitch, [&](int c) {
    inverses[c] = reciprocal(totals[c]);
    if (Logarithm) totals[c] = log(totals[c]);
  });
  if (void* y = args.y; Pass != 1 && y != nullptr) {
    each([&](int64_t c, int64_t at, const S* own) {
      const Lanes<S, N> values(bytes, x, at);
      write(y, at, [&](int lane) {
        return Logarithm ? formula.logit(values[lane], largest[c + lane]) - totals[c + lane]
                         : own[lane] * inverses[c + lane];
      });
    });
  }
  if (void* grad_x = args.grad_x; Pass != 0 && grad_x != nullptr) {
    VectorTeam::each(pitch, [&](int c) { totals[c] = {}; });
    each([&](int64_t c, int64_t at, const S* own) {
      const Lanes<R, N> grad(bytes, grad_y, at);
      VectorTeam::each(N, [&](int lane) {
        totals[c + lane] +=
            Softmax::pull<Logarithm>(own[lane] * inverses[c + lane], make_scalar<S>(grad[lane]));
      });
    });
    each([&](int64_t c, int64_t at, const S* own) {
      const Lanes<R, N> grad(bytes, grad_y, at);
      write(grad_x, at, [&](int lane) {
        return formula.gradient<Logarithm>(own[lane] * inverses[c + lane],
                                           make_scalar<S>(grad[lane]), totals[c + lane]);
      });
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
  // The last tile also takes the columns that might fill no piece.
  const int64_t tiles = std::max<int64_t>(args.inner - kMostLanes, 0) / width + 1;
  const int64_t cost = 4 * width * (args.length / args.segments);
  with_flag(args.formula.logarithm, [&](auto logarithm) {
    parallel_ranges(args.outer * args.segments * tiles, cost, [&](int64_t begin, int64_t end) {
      Scratch<ScalarOf<Pass, T>, 4096> weights;
      const int64_t widest = std::min(width + kMostLanes, args.inner);
      weights.resize(longest * (widest + std::min<int64_t>(widest, kMostLanes)));
      vectorized([&](auto bytes) {
        with_piece_size<kPieceLanes<RealOf<T>, decltype(bytes)::value>>(
            width, [&](auto size) __attribute__((always_inline)) {
              for (int64_t task = begin; task < end; ++task) {
                const int64_t run = tiles == 1 ? task : task / tiles;
                const int64_t tile = task - run * tiles;
                const auto segment = static_cast<int>(run % args.segments);
                run_columns<Pass, decltype(logarithm)::value, T, decltype(size)::value>(
                    bytes, args,
                    (run / args.segments * args.length + args.begin(segment)) * args.inner +
                        tile * width,
                    args.end(segment) - args.begin(segment),
                    static_cast<int>(tile + 1 < tiles ? width : args.inner - tile * width),
                    weights.data());
              }
            });
      });
    });
  });
}

// Short segments would not fill a vector, so bands of rows are turned into columns.
template <int Pass, class T>
void run_transposed(const SegmentedSoftmax& args) {
  const int64_t band = std::min<int64_t>(columns_for(2 * int64_t{args.length}), args.outer);
  const int64_t size = band * args.length;
  parallel_ranges(ceil_div(args.outer, band), 4 * size, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<T[]> buffer(new T[(Pass + 3) * size]);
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
      turned.x.value = stage(0, args.x.value);
      if (Pass > 0) turned.grad_y = stage(1, args.grad_y);
      if (Pass > 1) turned.x.tangent = stage(2, args.x.tangent);
      turned.y = args.y == nullptr ? nullptr : &buffer[(Pass + 1) * size];
      turned.grad_x = args.grad_x == nullptr ? nullptr : &buffer[(Pass + 2) * size];
      run_planes<Pass, T>(turned);
      deliver(turned.y, args.y);
      deliver(turned.grad_x, args.grad_x);
    }
  });
}

template <int Pass, class T>
void run_pass(const SegmentedSoftmax& args) {
  // Whole rows keep their weights, and so gain from fewer elements than a tree's segments.
  const int longest_turned = args.bounds == nullptr && Pass < 2 ? 192 / sizeof(RealOf<T>) : 128;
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
