#include "pooling/window.h"

namespace torchops {
namespace {

constexpr int64_t kMostCells = 1 << 24;
constexpr int64_t kLongestReach = 1 << 29;
constexpr size_t kSettings = 4;

// With dilation, a window that starts in the padding can step over a short input. The places where
// windows enter the input repeat, so `size + 1` of them show every case.
bool some_window_misses(PoolAxis<int64_t> axis, int64_t size, int64_t windows) {
  axis.input = size;
  for (int64_t window = 0; window < std::min(windows, size + 1) && axis.start(window) < 0;
       ++window) {
    if (axis.first_tap(window) >= axis.end_tap(window)) return true;
  }
  return false;
}

}  // namespace

Window::Window(const Checks& check, int dimensions, const Ints& kernel_size, const Ints& stride,
               const Ints& padding, const Ints& dilation, bool ceil_mode)
    : check_(check), ceil_mode_(ceil_mode) {
  for (int i = 0; i < dimensions; ++i) {
    const auto pick = [&](const char* name, const Ints& values) {
      check.that(values.size() == 1 || static_cast<int>(values.size()) == dimensions, "expected ",
                 name, " of 1 or ", dimensions, " values, but got ", at::IntArrayRef(values));
      return values[values.size() == 1 ? 0 : i];
    };
    const int64_t kernel = pick("kernel_size", kernel_size);
    add_axis(kernel, stride.empty() ? kernel : pick("stride", stride), pick("padding", padding),
             pick("dilation", dilation));
  }
}

Window::Window(const Checks& check, const Ints& packed) : check_(check) {
  check.that(
      packed.size() % kSettings == 1 && packed.size() > 1 && packed.size() <= 3 * kSettings + 1,
      "expected a window of 1 to 3 dimensions, but got ", at::IntArrayRef(packed));
  for (size_t i = 0; i + 1 < packed.size(); i += kSettings)
    add_axis(packed[i], packed[i + 1], packed[i + 2], packed[i + 3]);
  ceil_mode_ = packed.back() != 0;
}

void Window::add_axis(int64_t kernel, int64_t stride, int64_t padding, int64_t dilation) {
  for (const auto& [name, value] :
       {std::pair("kernel_size", kernel), {"stride", stride}, {"dilation", dilation}}) {
    check_.that(value >= 1 && value <= kLongestReach, "expected ", name, " from 1 to ",
                kLongestReach, ", but got ", value);
  }
  const int64_t extent = (kernel - 1) * dilation + 1;
  check_.that(extent <= kLongestReach, "expected kernel_size and dilation to span at most ",
              kLongestReach, " cells, but got ", extent);
  check_.that(padding >= 0 && padding < extent,
              "expected padding from 0 to below the window's extent, ", extent, ", but got ",
              padding);
  axes_.push_back({1, 1, static_cast<int>(kernel), static_cast<int>(stride),
                   static_cast<int>(padding), static_cast<int>(dilation)});
  check_.that(cells() <= kMostCells, "expected a kernel_size of at most ", kMostCells,
              " cells in all, but got ", cells());
}

Ints Window::packed() const {
  Ints values;
  for (const auto& axis : axes_)
    values.append({axis.kernel, axis.stride, axis.padding, axis.dilation});
  values.push_back(ceil_mode_ ? 1 : 0);
  return values;
}

int64_t Window::cells() const {
  int64_t count = 1;
  for (const auto& axis : axes_) count *= axis.kernel;
  return count;
}

Window Window::raised() const {
  Window result = *this;
  result.axes_.insert(result.axes_.begin(), PoolAxis<int64_t>{});
  return result;
}

c10::SymDimVector Window::output_sizes(c10::SymIntArrayRef input_sizes) const {
  c10::SymDimVector sizes(input_sizes);
  for (int i = 0; i < dimensions(); ++i) {
    const auto& axis = axes_[i];
    const auto windows_over = [&](const auto& size) {
      const auto room =
          size + (2 * int64_t{axis.padding} - axis.extent() + (ceil_mode_ ? axis.stride - 1 : 0));
      check_.that(room >= 0, "expected a window no larger than the padded input, but kernel_size ",
                  axis.kernel, " with dilation ", axis.dilation, " spans ", axis.extent(),
                  " cells, and input ", input_sizes, " has ", size, " with padding ", axis.padding);
      auto count = room / axis.stride + 1;
      if (ceil_mode_ && (count - 1) * axis.stride >= size + axis.padding) count = count - 1;
      const auto known = [](const SymInt& value) { return value.guard_int(__FILE__, __LINE__); };
      const bool missed = size == 0 || (size < axis.dilation &&
                                        some_window_misses(axis, known(size), known(count)));
      check_.that(!missed, "expected every window to hold a cell of input ", input_sizes,
                  ", but padding ", axis.padding, " and dilation ", axis.dilation,
                  " leave one without");
      return SymInt(count);
    };
    // Each operation on a SymInt is a call, and together they would take a tenth of a small
    // pooling.
    SymInt& size = sizes[sizes.size() - dimensions() + i];
    size = size.is_heap_allocated() ? windows_over(size) : windows_over(size.as_int_unchecked());
  }
  return sizes;
}

Pool Window::describe(DType dtype, at::IntArrayRef input_sizes, at::IntArrayRef output_sizes,
                      bool channels_last) const {
  Pool pool{dtype, input_sizes[0] * (channels_last ? 1 : input_sizes[1]),
            channels_last ? input_sizes[1] : 1};
  const std::array targets{&pool.depth, &pool.height, &pool.width};
  for (int i = 0; i < dimensions(); ++i) {
    PoolAxis<int64_t>& axis = *targets[3 - dimensions() + i];
    axis = axes_[i];
    axis.input = input_sizes[2 + i];
    axis.output = output_sizes[2 + i];
    // Buffers grow with the stride, and a longer one than this changes nothing.
    axis.stride = static_cast<int>(std::min<int64_t>(axis.stride, axis.input + axis.padding));
  }
  // Kernels work on several rows at once, so planes of one row are stacked.
  if (pool.depth.input * pool.depth.kernel * pool.height.input * pool.height.kernel == 1) {
    pool.height = {pool.outer, pool.outer};
    pool.outer = 1;
  }
  return pool;
}

}  // namespace torchops
