// The layers that only move values: upsample, reorg and reorg3d.
#include "darknet/blocks.h"

#include "core/sweep.h"
#include "core/tensors.h"

namespace torchops {
namespace {

constexpr int64_t kLongestStride = 1024;

void check_stride(const Checks& check, int64_t stride) {
  check.that(stride >= 1 && stride <= kLongestStride, "expected a stride from 1 to ",
             kLongestStride, ", but got ", stride);
}

void check_divides(const Checks& check, const Tensor& x, int64_t stride, bool plane,
                   int64_t channel_factor) {
  check.that(!plane || (x.sym_size(2) % stride == 0 && x.sym_size(3) % stride == 0),
             "expected x with a height and width that stride ", stride, " divides, but got ",
             x.sym_sizes());
  check.that(x.sym_size(1) % channel_factor == 0, "expected x with channels that ", channel_factor,
             " divides, for stride ", stride, ", but got ", x.sym_sizes());
}

// With `copies`, the places of a block are channels of the coarse grid: the place is the slow
// index.
template <bool ToFine>
c10::SymDimVector mapped_sizes(const Tensor& x, int64_t stride, bool copies) {
  constexpr Checks check("upsample or reorg");
  check.image("x", x);
  check_stride(check, stride);
  const int64_t places = copies ? stride * stride : 1;
  check_divides(check, x, stride, !ToFine, ToFine ? places : 1);
  const c10::SymIntArrayRef sizes = x.sym_sizes();
  if (ToFine) return {sizes[0], sizes[1] / places, sizes[2] * stride, sizes[3] * stride};
  return {sizes[0], sizes[1] * places, sizes[2] / stride, sizes[3] / stride};
}

// A copy reads across transposed planes sooner if their elements are wide, or a GPU's L2 keeps
// them.
bool suits_transposing(const Tensor& x) {
  constexpr int64_t kMostCached = 1 << 23;
  return x.element_size() < 8 &&
         (x.is_cpu() ? has_turned_planes(x)
                     : has_large_turned_planes(x) && x.numel() > kMostCached);
}

// Whether one value in memory stands for all, as in the gradient of a sum.
bool is_one_value(const Tensor& x) {
  const c10::SymIntArrayRef strides = x.sym_strides();
  return std::ranges::all_of(strides,
                             [](const SymInt& stride) { return stride.maybe_as_int() == 0; });
}

template <bool ToFine>
Tensor map_blocks(const Tensor& x, int64_t stride, bool copies, double scale) {
  const c10::SymDimVector sizes = mapped_sizes<ToFine>(x, stride, copies);
  if (is_one_value(x) && x.sym_numel() > 0) {
    const auto terms = static_cast<double>(ToFine || copies ? 1 : stride * stride);
    return x.as_strided({}, {}).mul(scale * terms).expand_symint(sizes);
  }
  // A single channel lies the same way in both formats, and counts as planar.
  const bool planar = x.suggest_memory_format() == at::MemoryFormat::Contiguous ||
                      (ToFine ? sizes[1] : x.sym_size(1)) == 1;
  const auto format = planar ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast;
  Tensor y = empty(sizes, x.options(), format);
  if (y.is_meta() || y.numel() == 0) return y;
  const Tensor& fine = ToFine ? y : x;
  const int64_t channels = fine.size(1);
  const int64_t height = fine.size(2) / stride;
  const int64_t width = fine.size(3) / stride;
  // Making x dense would take as long as the whole permutation, unless tiles transpose it. A GPU's
  // copy also writes whole packs where the channels fill none, and whole sectors where they fill
  // one.
  const bool odd_channels =
      x.is_cuda() && !planar && x.numel() > kSmallSweep &&
      (channels * x.element_size() % kPackBytes != 0 || channels * x.element_size() == kPackBytes);
  const bool has_gaps = !x.is_contiguous(format) && !suits_transposing(x);
  if (copies && scale == 1 && (has_gaps || odd_channels)) {
    const Tensor blocks = fine.unflatten(3, {width, stride})
                              .unflatten(2, {height, stride})
                              .permute({0, 3, 5, 1, 2, 4});
    const Tensor places = (ToFine ? x : y).unflatten(1, {stride, stride, channels});
    ToFine ? copy_into(blocks, places) : copy_into(places, blocks);
    return y;
  }
  const int64_t period = !copies ? 0 : planar ? channels * height * width : channels;
  Inputs inputs;
  run_on_device_of(
      x, Blocks{dtype_of(x), ToFine, static_cast<int>(stride),
                x.size(0) * (planar ? channels : 1) * height, width, planar ? 1 : channels, period,
                scale, inputs.aligned(x, format), target_of(y)});
  return y;
}

template <bool ToFine>
Tensor blocks_reference(const Tensor& x, int64_t stride, bool copies, double scale) {
  const c10::SymDimVector sizes = mapped_sizes<ToFine>(x, stride, copies);
  const c10::SymIntArrayRef fine = ToFine ? c10::SymIntArrayRef(sizes) : x.sym_sizes();
  const c10::SymDimVector blocked{fine[0], fine[1],          fine[2] / stride,
                                  stride,  fine[3] / stride, stride};
  const Tensor real = x.to(real_type(x));
  Tensor y;
  if (ToFine) {
    const SymInt side = copies ? stride : 1;
    y = real.reshape_symint({blocked[0], side, side, blocked[1], blocked[2], blocked[4]})
            .permute({0, 3, 4, 1, 5, 2})
            .expand_symint(blocked);
  } else {
    y = copies ? real.reshape_symint(blocked).permute({0, 3, 5, 1, 2, 4})
               : real.reshape_symint(blocked).sum({3, 5});
  }
  return y.reshape_symint(sizes).mul(scale).to(x.scalar_type());
}

// Darknet's other form reads the planar memory of x as an image of fewer, larger channels.
struct Reinterpreted {
  c10::SymDimVector seen, result;

  Reinterpreted(const Tensor& x, int64_t stride, bool to_fine) {
    const Checks check(to_fine ? "reorg3d" : "reorg");
    check.image("x", x);
    check_stride(check, stride);
    const int64_t places = stride * stride;
    check_divides(check, x, stride, !to_fine, to_fine ? places * places : places);
    const c10::SymIntArrayRef sizes = x.sym_sizes();
    seen = result = {sizes[0], sizes[1] / places, sizes[2] * stride, sizes[3] * stride};
    if (!to_fine) result = {sizes[0], sizes[1] * places, sizes[2] / stride, sizes[3] / stride};
  }
};

template <bool ToFine>
Tensor reinterpret(const Tensor& x, int64_t stride) {
  const Reinterpreted sizes(x, stride, ToFine);
  const at::MemoryFormat format = x.suggest_memory_format();
  if (x.is_meta() || x.numel() == 0) return empty(sizes.result, x.options(), format);
#ifdef TORCHOPS_WITH_CUDA
  const int64_t elements = x.numel() / x.size(0);
  if (x.is_cuda() && format == at::MemoryFormat::ChannelsLast && elements < 1 << 30) {
    Tensor y = empty(sizes.result, x.options(), format);
    Inputs inputs;
    run(current_gpu(),
        ChannelsLastReorg{static_cast<int>(x.element_size()), ToFine, static_cast<int>(stride),
                          static_cast<int>(x.size(3) * (ToFine ? stride : 1)), x.size(0),
                          static_cast<int>(elements), static_cast<int>(x.size(1)),
                          static_cast<int>(y.size(1)), inputs.dense(x, format), target_of(y)});
    return y;
  }
#endif
  // Evenly spaced elements flatten to a view, which needs no copy of its own.
  const Tensor ordered =
      x.is_non_overlapping_and_dense() ? dense_in(x, at::MemoryFormat::Contiguous) : x;
  const Tensor planar = ordered.flatten().view_symint(sizes.seen);
  return dense_in(map_blocks<ToFine>(planar, stride, true, 1).flatten().view_symint(sizes.result),
                  format);
}

template <bool ToFine>
Tensor reinterpret_reference(const Tensor& x, int64_t stride) {
  const Reinterpreted sizes(x, stride, ToFine);
  return blocks_reference<ToFine>(x.reshape_symint(sizes.seen), stride, true, 1)
      .reshape_symint(sizes.result);
}

Tensor mapped(const Tensor& x, bool to_fine, int64_t stride, bool copies, double scale = 1) {
  static const Call finer("_blocks_to_fine");
  static const Call coarser("_blocks_to_coarse");
  const Tensor y = (to_fine ? finer : coarser)(x, stride, copies, scale)[0];
  // Unlike a gradient, a result must take updates in place.
  return is_one_value(y) ? y.clone(at::MemoryFormat::Contiguous) : y;
}

Tensor upsample(const Tensor& x, int64_t stride, double scale) {
  constexpr Checks check("upsample");
  check.image("x", x);
  const int64_t length = stride < 0 && stride >= -kLongestStride ? -stride : stride;
  check_stride(check, length);
  check_divides(check, x, length, stride < 0, 1);
  return mapped(x, stride > 0, length, false, scale);
}

template <bool ThreeD>
Tensor reorg(const Tensor& x, int64_t stride, bool reverse) {
  static const Call reinterpreting(ThreeD ? "_reorg_to_fine" : "_reorg_to_coarse");
  if (ThreeD == reverse) return reinterpreting(x, stride)[0];
  constexpr Checks check(ThreeD ? "reorg3d" : "reorg");
  check.image("x", x);
  check_stride(check, stride);
  check_divides(check, x, stride, !reverse, reverse ? stride * stride : 1);
  return mapped(x, reverse, stride, true);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  const Definition finer =
      define(library, "_blocks_to_fine(Tensor x, int stride, bool copies, float scale) -> Tensor",
             map_blocks<true>, blocks_reference<true>)
          .batching(1);
  define(library, "_blocks_to_coarse(Tensor x, int stride, bool copies, float scale) -> Tensor",
         map_blocks<false>, blocks_reference<false>)
      .batching(1)
      .transposed_by("_blocks_to_fine");
  finer.transposed_by("_blocks_to_coarse");
  const Definition reorganising = define(library, "_reorg_to_fine(Tensor x, int stride) -> Tensor",
                                         reinterpret<true>, reinterpret_reference<true>)
                                      .batching(1);
  define(library, "_reorg_to_coarse(Tensor x, int stride) -> Tensor", reinterpret<false>,
         reinterpret_reference<false>)
      .batching(1)
      .transposed_by("_reorg_to_fine");
  reorganising.transposed_by("_reorg_to_coarse");

  define_composite(library, "upsample(Tensor x, int stride, float scale=1.0) -> Tensor", upsample);
  define_composite(library, "reorg(Tensor x, int stride, bool reverse=False) -> Tensor",
                   reorg<false>);
  define_composite(library, "reorg3d(Tensor x, int stride, bool reverse=False) -> Tensor",
                   reorg<true>);
}

}  // namespace torchops
