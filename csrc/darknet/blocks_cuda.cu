// A thread takes a few coarse cells (packs of channels, if they come last) and their blocks.
#include "core/cuda.cuh"
#include "darknet/blocks.h"

namespace torchops {
namespace {

constexpr int kThreads = 256;

template <class Index>
struct Shape {
  Index count, inner, line, period;  // `line` is a coarse row
  DivisorOf<Index> by_inner, by_line, by_period;
};

template <int V>
constexpr int kCells = V == 1 ? 4 : 2;

// `Stride` is 0 where it is known only at run time. `Paired` is a planar stride of two, whose two
// fine cells are one access.
template <class T, int V, int Stride, bool Paired, bool ToFine, bool Copies, class Index>
__global__ void __launch_bounds__(kThreads)
    blocks_kernel(Shape<Index> shape, int any_stride, RealOf<T> scale, const T* __restrict__ source,
                  T* __restrict__ target) {
  using R = RealOf<T>;
  constexpr int kRun = Paired ? 2 : 1;
  const int stride = Stride > 0 ? Stride : any_stride;
  const auto read = [&](Index at, auto& values) {
    Reader<R, T>(shifted(source, at), nullptr).load(0, values);
  };
  Index fine[kCells<V>];
  Index coarse[kCells<V>];
  bool inside[kCells<V>];
  TORCHOPS_UNROLL
  for (int u = 0; u < kCells<V>; ++u) {
    const Index own = ((Index(blockIdx.x) * kCells<V> + u) * kThreads + threadIdx.x) * V;
    inside[u] = own < shape.count;
    const Index cell = inside[u] ? own : 0;
    const Index pixel_start = Paired ? cell : shape.by_inner.quotient(cell) * shape.inner;
    fine[u] =
        cell + (pixel_start + shape.by_line.quotient(cell) * shape.line * stride) * (stride - 1);
    coarse[u] = Copies
                    ? cell + shape.by_period.quotient(cell) * shape.period * (stride * stride - 1)
                    : cell;
  }
  R shared[kCells<V>][V] = {};
  TORCHOPS_UNROLL
  for (int u = 0; u < kCells<V>; ++u) {
    if (ToFine && !Copies) read(coarse[u], shared[u]);
  }
#pragma unroll(Stride > 0 ? Stride * Stride : 1)
  for (int place = 0; place < stride * stride; place += kRun) {
    const Index shift = place / stride * stride * shape.line + place % stride * shape.inner;
    R values[kCells<V>][kRun * V];
    TORCHOPS_UNROLL
    for (int u = 0; u < kCells<V>; ++u) {
      if (!ToFine) read(fine[u] + shift, values[u]);
      TORCHOPS_UNROLL
      for (int run = 0; ToFine && run < kRun; ++run) {
        if (Copies) read(coarse[u] + (place + run) * shape.period, shared[u]);
        TORCHOPS_UNROLL
        for (int v = 0; v < V; ++v) values[u][run * V + v] = shared[u][v] * scale;
      }
    }
    TORCHOPS_UNROLL
    for (int u = 0; u < kCells<V>; ++u) {
      if (ToFine && inside[u]) store(shifted(target, fine[u] + shift), values[u]);
      TORCHOPS_UNROLL
      for (int run = 0; !ToFine && run < kRun; ++run) {
        TORCHOPS_UNROLL
        for (int v = 0; v < V; ++v)
          shared[u][v] = values[u][run * V + v] * scale + (Copies ? R{-0.0} : shared[u][v]);
        if (Copies && inside[u])
          store(shifted(target, coarse[u] + (place + run) * shape.period), shared[u]);
      }
    }
  }
  TORCHOPS_UNROLL
  for (int u = 0; u < kCells<V>; ++u) {
    if (!ToFine && !Copies && inside[u]) store(shifted(target, coarse[u]), shared[u]);
  }
}

constexpr int kPacks = 2;

// Writes a planar fine image in whole packs, since its short rows are not whole sectors. With a
// stride of two, a `Paired` thread finds two sources at a time.
template <class T, bool Paired, bool Copies>
__global__ void __launch_bounds__(kThreads)
    fine_planes_kernel(int count, Divisor by_stride, Divisor by_width, Divisor by_period,
                       RealOf<T> scale, const T* __restrict__ source, T* __restrict__ target) {
  constexpr int V = kPackSize<T>;
  constexpr int kRun = Paired ? 2 : 1;
  const int stride = Paired ? 2 : by_stride.divisor;
  const int period = Copies ? by_period.divisor : 0;
  RealOf<T> values[kPacks][V];
  const int first = blockIdx.x * kPacks * kThreads + threadIdx.x;
  TORCHOPS_UNROLL
  for (int i = 0; i < kPacks * V; i += kRun) {
    int row = min((first + i / V * kThreads) * (V / kRun) + i % V / kRun, count / kRun - 1);
    const int dx = Paired ? 0 : by_stride.split(row);
    const int x = by_width.split(row);
    const int coarse_row = Paired ? row >> 1 : by_stride.quotient(row);
    const int cell = coarse_row * by_width.divisor + x;
    const int place = (row - coarse_row * stride) * stride + dx;
    const int at = cell + ((stride * stride - 1) * by_period.quotient(cell) + place) * period;
    RealOf<T>* run = values[i / V] + i % V;
    run[0] = scale * widen(*shifted(source, at));
    if (Paired) run[1] = Copies ? scale * widen(*shifted(source, at + period)) : run[0];
  }
  TORCHOPS_UNROLL
  for (int u = 0; u < kPacks; ++u) {
    const int at = (first + u * kThreads) * V;
    if (at + V <= count) {
      store(shifted(target, at), values[u]);
    } else {
      TORCHOPS_UNROLL
      for (int v = 0; v < V - 1; ++v) {
        if (at + v < count) target[at + v] = narrow<T>(values[u][v]);
      }
    }
  }
}

struct ReorgShape {
  Divisor by_target_channels, by_source_area, by_stride, by_width, by_period, by_tiles;
  int target_area;
};

constexpr int kReorgImages = 8;

// A thread finds the sources of one pack of the result, which lie alike in every image.
template <class Word, int V>
__global__ void __launch_bounds__(kThreads)
    reorg_channels_last_kernel(const ChannelsLastReorg args, const ReorgShape shape) {
  int group = blockIdx.x;
  const int first = (shape.by_tiles.split(group) * kThreads + threadIdx.x) * V;
  if (first >= args.elements) return;
  int sources[V];
  TORCHOPS_UNROLL
  for (int v = 0; v < V; ++v) {
    int pixel = first + v;
    int planar = shape.by_target_channels.split(pixel) * shape.target_area;
    planar += pixel;
    if (args.to_fine) {
      const int dx = shape.by_stride.split(planar);
      const int x = shape.by_width.split(planar);
      const int dy = shape.by_stride.split(planar);
      planar = (dy * args.stride + dx) * shape.by_period.divisor + planar * args.width + x;
    } else {
      int row = shape.by_period.split(planar);
      const int x = shape.by_width.split(row);
      const int dx = shape.by_stride.split(planar);
      planar = ((row * args.stride + planar) * args.width + x) * args.stride + dx;
    }
    const int source_pixel = shape.by_source_area.split(planar);
    sources[v] = source_pixel * args.source_channels + planar;
  }
  const int64_t end = min((group + int64_t{1}) * kReorgImages, args.images);
#pragma unroll 2
  for (int64_t image = int64_t{group} * kReorgImages; image < end; ++image) {
    const Word* source = static_cast<const Word*>(args.source) + image * args.elements;
    Pack<Word, V> pack;
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) pack.at[v] = __ldg(shifted(source, sources[v]));
    store_pack(static_cast<Word*>(args.target) + image * args.elements + first, pack);
  }
}

template <class T, int V, int Stride, bool Paired, class Index>
void launch_blocks(const Gpu& gpu, const Blocks& args) {
  using By = DivisorOf<Index>;
  const int64_t line = args.width * args.inner;
  const Shape<Index> shape{Index(args.rows * line), Index(args.inner), Index(line),
                           Index(args.period),      By(args.inner),    By(line),
                           By(args.period)};
  with_flag(args.to_fine, [&](auto to_fine) {
    const auto kernel = args.period != 0
                            ? blocks_kernel<T, V, Stride, Paired, to_fine, true, Index>
                            : blocks_kernel<T, V, Stride, Paired, to_fine, false, Index>;
    launch(gpu, kernel, {ceil_div(args.rows * line, V * kCells<V> * kThreads), kThreads}, shape,
           args.stride, static_cast<RealOf<T>>(args.scale), static_cast<const T*>(args.source),
           static_cast<T*>(args.target));
  });
}

}  // namespace

void run(const Gpu& gpu, const ChannelsLastReorg& args) {
  with_word(args.element_bytes, [&](auto word) {
    using Word = decltype(word);
    const int pack = args.elements % kPackSize<Word> == 0 ? kPackSize<Word> : 1;
    const int tiles = ceil_div(args.elements, kThreads * pack);
    const ReorgShape shape{Divisor(args.target_channels),
                           Divisor(args.elements / args.source_channels),
                           Divisor(args.stride),
                           Divisor(args.width),
                           Divisor(args.elements / (args.stride * args.stride)),
                           Divisor(tiles),
                           args.elements / args.target_channels};
    launch(gpu,
           pack > 1 ? reorg_channels_last_kernel<Word, kPackSize<Word>>
                    : reorg_channels_last_kernel<Word, 1>,
           {tiles * ceil_div(args.images, kReorgImages), kThreads}, args, shape);
  });
}

void run(const Gpu& gpu, const Blocks& args) {
  with_storage(args.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int V = kPackSize<T>;
    const int64_t fine = args.rows * args.width * args.inner * args.stride * args.stride;
    if (fine > 1 << 30) return launch_blocks<T, 1, 0, false, int64_t>(gpu, args);
    if (args.inner % V == 0)
      return args.stride == 2 ? launch_blocks<T, V, 2, false, int>(gpu, args)
                              : launch_blocks<T, V, 0, false, int>(gpu, args);
    if (args.inner == 1 && args.to_fine) {
      return with_flag(args.stride == 2, [&](auto paired) {
        launch(gpu,
               args.period == 0 ? fine_planes_kernel<T, paired, false>
                                : fine_planes_kernel<T, paired, true>,
               {ceil_div(fine, V * kPacks * kThreads), kThreads}, static_cast<int>(fine),
               Divisor(args.stride), Divisor(args.width), Divisor(args.period),
               static_cast<RealOf<T>>(args.scale), static_cast<const T*>(args.source),
               static_cast<T*>(args.target));
      });
    }
    // With a constant stride, all reads of a sector are made before it leaves the cache.
    if (args.inner == 1 && args.stride == 3) return launch_blocks<T, 1, 3, false, int>(gpu, args);
    args.inner == 1 && args.stride == 2 ? launch_blocks<T, 1, 2, true, int>(gpu, args)
                                        : launch_blocks<T, 1, 0, false, int>(gpu, args);
  });
}

}  // namespace torchops
