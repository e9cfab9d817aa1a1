// Vectors run across planes: each lane takes the same window of another plane.
#include "pooling/planes_cpu.h"

#include "core/cpu.h"
#include "core/transpose.h"

namespace torchops {
namespace {

constexpr int kLanes = 16;

// The maxima of one window in all lanes, as vectors of N that do not wait for each other. `cells`
// holds `planes` planes side by side, and lanes past the last are of no use.
template <class R, int N>
struct WindowMaxima {
  using Cell = typename Simd<R, 16>::Lane;
  R values[kLanes];
  Cell offsets[kLanes];

  TORCHOPS_INLINE WindowMaxima(const Pool& pool, const R* cells, int64_t planes, int64_t z,
                               int64_t y, int64_t x) {
    // Unlike the members, these are never indexed at run time, and so stay in registers.
    R best[kLanes / N][N];
    Cell chosen[kLanes / N][N];
    const auto each_lane = [](const auto& body) __attribute__((always_inline)) {
      TORCHOPS_UNROLL
      for (int vector = 0; vector < kLanes / N; ++vector) {
        TORCHOPS_SIMD
        for (int lane = 0; lane < N; ++lane) body(vector, lane);
      }
    };
    const Cell first = first_offset(pool, z, y, x);
    each_lane([&](int vector, int lane) {
      best[vector][lane] = -infinity<R>();
      chosen[vector][lane] = first;
    });
    for_each_tap(pool, z, y, x, [&](int64_t at, Cell tap) __attribute__((always_inline)) {
      each_lane([&](int vector, int lane) {
        const R later = cells[at * planes + vector * N + lane];
        const bool taken = replaces(later, best[vector][lane]);
        best[vector][lane] = either(taken, later, best[vector][lane]);
        chosen[vector][lane] ^= (chosen[vector][lane] ^ tap) & -Cell{taken};
      });
    });
    memcpy(values, best, sizeof(best));
    memcpy(offsets, chosen, sizeof(chosen));
  }
};

template <class R>
void reduce_planes(const PoolForward& args, int64_t begin, int64_t end) {
  const int64_t inputs = args.input_plane();
  const int64_t outputs = args.output_plane();
  Staging<R> source, target;
  Scratch<R, 2048> cells;
  cells.resize(inputs * std::min<int64_t>(kLanes, end - begin) + kLanes);
  for (int64_t plane = begin; plane < end; plane += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, end - plane);
    const R* planes = source.read(args.input, args.dtype, plane * inputs, lanes * inputs);
    R* maxima = target.target(args.output, args.dtype, plane * outputs, lanes * outputs);
    run(Cpu{}, Transpose{sizeof(R), 1, lanes, inputs, planes, cells.data()});
    std::fill_n(cells.data() + lanes * inputs, kLanes, 0);
    vectorized([&](auto bytes) {
      constexpr int N = kPieceLanes<R, decltype(bytes)::value>;
      const Pool pool = args;
      auto* offsets = static_cast<uint8_t*>(args.offsets);
      for (int64_t z = 0, window = 0; z < pool.depth.output; ++z) {
        for (int64_t y = 0; y < pool.height.output; ++y) {
          for (int64_t x = 0; x < pool.width.output; ++x, ++window) {
            const WindowMaxima<R, N> best(pool, cells.data(), lanes, z, y, x);
            for (int64_t lane = 0; lane < lanes; ++lane) {
              maxima[lane * outputs + window] = best.values[lane];
              if (offsets != nullptr)
                offsets[(plane + lane) * outputs + window] =
                    static_cast<uint8_t>(best.offsets[lane]);
            }
          }
        }
      }
    });
    target.commit(args.output, args.dtype, plane * outputs, lanes * outputs);
  }
}

}  // namespace

bool try_small_planes(PoolForward args) {
  // Rows that windows do not cross are planes too.
  if (args.depth.input * args.depth.kernel * args.height.kernel * args.height.stride == 1) {
    args.outer *= args.height.input;
    args.height = {};
  }
  constexpr int64_t kWidestRow = 8;
  constexpr int64_t kLargestPlane = 1 << 16;
  constexpr int kLargestWindow = 36;  // beyond it, rows and then columns take fewer comparisons
  if (args.inner > 1 || args.width.output > kWidestRow || args.input_plane() > kLargestPlane ||
      args.cells() > kMostByteCells || args.height.kernel * args.width.kernel > kLargestWindow ||
      args.outer * args.width.kernel < kLanes)
    return false;
  with_real(args.dtype, [&](auto real) {
    parallel_ranges(
        ceil_div(args.outer, kLanes), kLanes * args.input_plane(), [&](int64_t begin, int64_t end) {
          reduce_planes<decltype(real)>(args, begin * kLanes, std::min(end * kLanes, args.outer));
        });
  });
  return true;
}

}  // namespace torchops
