// equation_construction on the CPU. A tile of points stays in cache through three passes: its
// channels (vectorised over C), its rows of J (over P), and a small matrix product.
#include <numeric>

#include "core/cpu.h"
#include "core/simd.h"
#include "gauss_newton/equations_math.h"

namespace torchops {
namespace {

constexpr int kBlockRows = 8;  // of one register tile of the products
constexpr int kSlack =
    16;  // the most lanes in a vector; buffers may be read that far past their end

int tile_points(const Equations& args) {
  constexpr int kTileElements = 8192;
  const int64_t elements = int64_t{args.coordinates} * std::max(args.channels, args.parameters);
  return static_cast<int>(std::clamp<int64_t>(kTileElements / elements, 1, 64));
}

// A tile's inputs as reals, with nothing absent, a weight for each channel, and J already masked.
template <class S, int K>
class Tile {
 public:
  using R = PartOf<S>;

  explicit Tile(const Equations& args) : args_(args) {
    const int points = tile_points(args);
    if (args.weight.value == nullptr) ones_.assign(static_cast<size_t>(points) * args.channels, 1);
    if (args.gradient.value == nullptr) {
      identities_.resize(points * K * K);
      for (int i = 0; i < points * K; ++i) identities_[i * K + i % K] = 1;
    }
  }

  __attribute__((noinline)) void load(int64_t first, int64_t count) {
    const int64_t channels = args_.channels;
    const int64_t weights = args_.weights_per_point();
    gradient = stage_gradient_.read(args_.gradient, args_.dtype, first * channels * K,
                                    count * channels * K);
    difference =
        stage_difference_.read(args_.difference, args_.dtype, first * channels, count * channels);
    weight = stage_weight_.read(args_.weight, args_.weight_dtype, first * weights, count * weights);
    if (!identities_.empty()) gradient.value = identities_.data();

    const int64_t row = args_.parameters;
    for (int part = 0; part < kParts<S>; ++part) {
      jacobian[part] = stage_jacobian_[part].copy(
          part == 0 ? args_.jacobian.value : args_.jacobian.tangent, args_.dtype, first * K * row,
          count * K * row, kBlockRows * row + kSlack);
    }
    unread.clear();
    for (int64_t point = 0; ones_.empty() && point < count; ++point) {
      int rows = 0;
      for (int c = 0; c < weights && rows != -1; ++c) {
        rows |= weighted_rows(args_, weight.value[point * weights + c], c);
      }
      for (int k = 0; k < K && rows != -1; ++k) {
        if ((rows >> k & 1) == 0) mask_jacobian((point * K + k) * row, row);
      }
    }
    if (weights != channels) {
      if (ones_.empty()) weight.value = spread(weight.value, 0, count);
      if (kIsDual<S>) weight.tangent = spread(weight.tangent, kParts<S> - 1, count);
    }
    if (!ones_.empty()) weight.value = ones_.data();
  }

  // Sums (M, m) over a point's channels, and calls visit(index, channel) for each.
  template <class Visit>
  TORCHOPS_INLINE PointSystem<S, K> reduce(int64_t point, const Visit& visit) const {
    using System = PointSystem<S, K>;
    System system{};
    add_terms(args_.channels, system.values, [&](int64_t c, S(&terms)[System::size]) {
      const int64_t i = point * args_.channels + c;
      Channel<S, K> channel;
      channel.weight = weight[i];
      gradient.load(i * K, channel.gradient);
      channel.difference = difference[i];
      System term{};
      channel.masked().add_to(term);
      TORCHOPS_UNROLL
      for (int v = 0; v < System::size; ++v) terms[v] = term.values[v];
      visit(i, channel);
    });
    return system;
  }

  Staged<S> gradient, difference, weight;
  R* jacobian[kParts<S>];
  std::vector<int64_t> unread;  // the entries of J that were masked

 private:
  const R* spread(const R* weights, int part, int64_t count) {
    spread_[part].resize(count * args_.channels);
    for (int64_t i = 0; i < count; ++i)
      std::fill_n(&spread_[part][i * args_.channels], args_.channels, weights[i]);
    return spread_[part].data();
  }

  void mask_jacobian(int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count; ++i) {
      if (is_read(jacobian[0][i], false)) continue;
      for (R* part : jacobian) part[i] = 0;
      if (kIsDual<S>) unread.push_back(i);
    }
  }

  const Equations& args_;
  InputStaging<S> stage_gradient_, stage_difference_, stage_weight_;
  Staging<R> stage_jacobian_[kParts<S>];
  std::vector<R> ones_, identities_, spread_[kParts<S>];
};

// A vector from each part of a matrix of scalars S.
template <class V, class S, class R>
TORCHOPS_INLINE Like<S, typename V::Vector> load_parts(R* const (&parts)[kParts<S>], int64_t i) {
  return make_scalar<Like<S, typename V::Vector>>(V::load(parts[0] + i),
                                                  V::load(parts[kParts<S> - 1] + i));
}

template <class S, int K>
class Forward {
 public:
  using R = PartOf<S>;

  explicit Forward(const Equations& args)
      : args_(args), width_(round_up(args.parameters, kSlack)), tile_(args) {
    const int rows = tile_points(args) * K;
    systems_.resize(tile_points(args));
    storage_.resize(kParts<S> * rows * kSlack);
    for (int part = 0; part < kParts<S>; ++part) weighted_[part] = &storage_[part * rows * kSlack];
  }

  // Totals have a row for each parameter, rounded up to blocks, and then one for `right`.
  static int64_t total_size(const Equations& args) {
    return int64_t{round_up(args.parameters, kBlockRows) + 1} * round_up(args.parameters, kSlack);
  }

  static double total_at(const Equations& args, const double* totals, int p, int q) {
    const int row = q == args.parameters ? round_up(q, kBlockRows) : q;
    return totals[row * round_up(args.parameters, kSlack) + p];
  }

  void add(int64_t first, int count, double* totals) {
    tile_.load(first, count);
    vectorized([&](auto bytes) {
      using V = Simd<R, bytes>;
      for (int point = 0; point < count; ++point) {
        systems_[point] =
            tile_.reduce(point, [](int64_t /*i*/, const Channel<S, K>& /*channel*/) {});
      }
      for (int p = 0; p < args_.parameters; p += V::lanes) {
        weigh_rows<V>(count, p, totals + total_size(args_) - width_);
        update_triangle<V>(count * K, p, totals);
      }
    });
  }

 private:
  template <class V>
  static TORCHOPS_INLINE void add_vector(double* totals, const typename V::Vector& sums) {
    R lanes[V::lanes];
    V::store(lanes, sums);
    TORCHOPS_SIMD
    for (int i = 0; i < V::lanes; ++i) totals[i] += lanes[i];
  }

  // Columns p... of MJ and of Jᵀm. Lanes past the last parameter hold values that nothing reads.
  template <class V>
  TORCHOPS_INLINE void weigh_rows(int count, int p, double* right) {
    typename V::Vector sums[K] = {};
    for (int point = 0; point < count; ++point) {
      Like<S, typename V::Vector> rows[K];
      TORCHOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        rows[k] = load_parts<V, S>(tile_.jacobian, (point * K + k) * args_.parameters + p);
      }
      TORCHOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        const auto weighted = systems_[point].times(k, rows);
        V::store(weighted_[0] + (point * K + k) * V::lanes, leading(weighted));
        if (kIsDual<S>)
          V::store(weighted_[kParts<S> - 1] + (point * K + k) * V::lanes, primal(weighted));
        sums[k] += leading(systems_[point].vector(k) * rows[k]);
      }
    }
    for (int k = 0; k < K; ++k) add_vector<V>(right + p, sums[k]);
  }

  // The parts of MJ are swapped, so that each value meets a tangent: the product rule.
  template <class V>
  TORCHOPS_INLINE void update_triangle(int rows, int p, double* totals) {
    for (int q = p / kBlockRows * kBlockRows; q < args_.parameters; q += kBlockRows) {
      typename V::Vector sums[kBlockRows] = {};
      for (int part = 0; part < kParts<S>; ++part) {
        V::multiply_add(tile_.jacobian[part] + q, 1, args_.parameters, weighted_[part], V::lanes,
                        rows, sums);
      }
      TORCHOPS_UNROLL
      for (int i = 0; i < kBlockRows; ++i) add_vector<V>(totals + (q + i) * width_ + p, sums[i]);
    }
  }

  const Equations& args_;
  int width_;
  Tile<S, K> tile_;
  std::vector<PointSystem<S, K>> systems_;
  std::vector<R> storage_;
  R* weighted_[kParts<S>];
};

template <class S, int K>
void run_forward(const EquationsForward& args) {
  using Sum = Forward<S, K>;
  const int tile = tile_points(args);
  const int64_t cost = int64_t{K} * (args.channels + args.parameters * (1 + args.parameters / 16));
  // The split ignores the number of threads, so that the sums do too.
  constexpr int64_t kTasks = 64;
  const int64_t splits = std::clamp<int64_t>(
      std::min(args.points * cost / kGrain, args.points / tile), 1, ceil_div(kTasks, args.batch));
  const int64_t share = ceil_div(args.points, splits);
  const int64_t size = Sum::total_size(args);
  std::vector<double> shared(splits > 1 ? args.batch * splits * size : 0);
  const auto finish = [&](int64_t problem, double* totals) {
    for (int64_t split = 1; split < splits; ++split) {
      std::transform(totals, totals + size, totals + split * size, totals, std::plus<>());
    }
    for (int q = 0; q <= args.parameters; ++q) {
      for (int p = 0; p <= q && p < args.parameters; ++p) {
        store_equation(args, problem, p, q,
                       static_cast<PartOf<S>>(Sum::total_at(args, totals, p, q)));
      }
    }
  };
  parallel_ranges(args.batch * splits, share * cost, [&](int64_t begin, int64_t end) {
    Sum sum(args);
    std::vector<double> own;
    for (int64_t task = begin; task < end; ++task) {
      if (splits == 1) own.assign(size, 0);
      double* totals = splits == 1 ? own.data() : &shared[task * size];
      const int64_t last = std::min((task % splits + 1) * share, args.points);
      for (int64_t point = task % splits * share; point < last; point += tile) {
        sum.add(task / splits * args.points + point,
                static_cast<int>(std::min<int64_t>(tile, last - point)), totals);
      }
      if (splits == 1) finish(task, totals);
    }
  });
  if (splits == 1) return;
  parallel_ranges(args.batch, splits * size, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) finish(b, &shared[b * splits * size]);
  });
}

template <class S, int K>
class Backward {
 public:
  using R = PartOf<S>;

  explicit Backward(const EquationsBackward& args)
      : args_(args), width_(round_up(args.parameters + 1, kSlack)), tile_(args) {
    const int rows = round_up(tile_points(args) * K, kBlockRows);
    factors_.resize((args.parameters + 1) * width_);
    storage_.resize(kParts<S> * rows * width_);
    for (int part = 0; part < kParts<S>; ++part) pulled_[part] = &storage_[part * rows * width_];
    grad_jacobian_.resize(rows * args.parameters + kSlack);
    weight_terms_.resize(args.channel_weights ? 0 : tile_points(args) * args.channels);
  }

  // The rows of [S | r], and then r as a row.
  void start_problem(int64_t problem) {
    const int count = args_.parameters;
    for (int p = 0; p < count; ++p) {
      for (int q = 0; q <= count; ++q)
        factors_[p * width_ + q] = backward_factor<R>(args_, problem, p, q);
      factors_[count * width_ + p] = factors_[p * width_ + count];
    }
  }

  void run(int64_t first, int count) {
    const DType dtype = args_.dtype;
    const int64_t channels = args_.channels;
    const int64_t weights = args_.weights_per_point();
    tile_.load(first, count);
    R* grad_gradient = stage_gradient_.target(args_.grad_gradient, dtype, first * channels * K,
                                              count * channels * K);
    R* grad_difference =
        stage_difference_.target(args_.grad_difference, dtype, first * channels, count * channels);
    R* grad_weight = stage_weight_.target(args_.grad_weight, args_.weight_dtype, first * weights,
                                          count * weights);
    R* weight_terms = args_.channel_weights ? grad_weight : weight_terms_.data();
    vectorized([&](auto bytes) {
      using V = Simd<R, bytes>;
      pull_rows<V>(count * K);
      for (int point = 0; point < count; ++point) {
        const PointSystem<S, K> adjoint = adjoint_of<V>(point);
        const auto system = tile_.reduce(point, [&](int64_t i, const Channel<S, K>& channel) {
          const Channel<S, K> grad = channel.backward(adjoint);
          TORCHOPS_UNROLL
          for (int k = 0; k < K; ++k) grad_gradient[i * K + k] = leading(grad.gradient[k]);
          grad_difference[i] = leading(grad.difference);
          weight_terms[i] = leading(grad.weight);
        });
        if (args_.grad_jacobian != nullptr) push_rows<V>(point, system);
      }
    });
    for (int point = 0; args_.grad_weight != nullptr && !args_.channel_weights && point < count;
         ++point) {
      grad_weight[point] =
          std::reduce(weight_terms + point * channels, weight_terms + (point + 1) * channels);
    }
    stage_gradient_.commit(args_.grad_gradient, dtype, first * channels * K, count * channels * K);
    stage_difference_.commit(args_.grad_difference, dtype, first * channels, count * channels);
    stage_weight_.commit(args_.grad_weight, args_.weight_dtype, first * weights, count * weights);
    if (args_.grad_jacobian == nullptr) return;
    for (const int64_t i : tile_.unread) grad_jacobian_[i] = 0;
    const int64_t size = K * args_.parameters;
    convert(grad_jacobian_.data(), advance(args_.grad_jacobian, dtype, first * size), dtype,
            count * size);
  }

 private:
  // [Z | a] = J[S | r]
  template <class V>
  TORCHOPS_INLINE void pull_rows(int rows) {
    const int count = args_.parameters;
    for (int q = 0; q <= count; q += V::lanes) {
      for (int part = 0; part < kParts<S>; ++part) {
        for (int row = 0; row < rows; row += kBlockRows) {
          typename V::Vector sums[kBlockRows] = {};
          V::multiply_add(tile_.jacobian[part] + row * count, count, 1, &factors_[q], width_, count,
                          sums);
          TORCHOPS_UNROLL
          for (int i = 0; i < kBlockRows; ++i)
            V::store(pulled_[part] + (row + i) * width_ + q, sums[i]);
        }
      }
    }
  }

  template <class V>
  TORCHOPS_INLINE PointSystem<S, K> adjoint_of(int point) const {
    using X = Like<S, typename V::Vector>;
    const int count = args_.parameters;
    PointSystem<X, K> sums{};
    for (int p = 0; p < count; p += V::lanes) {
      TORCHOPS_UNROLL
      for (int l = 0; l < K; ++l) {
        const int at = (point * K + l) * count + p;
        const X row = make_scalar<X>(V::load_first(tile_.jacobian[0] + at, count - p),
                                     V::load_first(tile_.jacobian[kParts<S> - 1] + at, count - p));
        TORCHOPS_UNROLL
        for (int k = l; k < K; ++k) {
          sums.matrix(k, l) += load_parts<V, S>(pulled_, (point * K + k) * width_ + p) * row;
        }
      }
    }
    PointSystem<S, K> adjoint;
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      const int at = (point * K + k) * width_ + count;
      adjoint.vector(k) = make_scalar<S>(pulled_[0][at], pulled_[kParts<S> - 1][at]);
      TORCHOPS_UNROLL
      for (int l = 0; l <= k; ++l) {
        adjoint.matrix(k, l) =
            make_scalar<S>(V::sum(primal(sums.matrix(k, l))), V::sum(leading(sums.matrix(k, l))));
      }
    }
    return adjoint;
  }

  // grad_J = MZ + m rᵀ. A row's last vector spills into the next row, which is written after it.
  template <class V>
  TORCHOPS_INLINE void push_rows(int point, const PointSystem<S, K>& system) {
    const int count = args_.parameters;
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      for (int p = 0; p < count; p += V::lanes) {
        Like<S, typename V::Vector> rows[K];
        TORCHOPS_UNROLL
        for (int l = 0; l < K; ++l)
          rows[l] = load_parts<V, S>(pulled_, (point * K + l) * width_ + p);
        const auto grad =
            system.times(k, rows) + system.vector(k) * V::load(&factors_[count * width_ + p]);
        V::store(&grad_jacobian_[(point * K + k) * count + p], leading(grad));
      }
    }
  }

  const EquationsBackward& args_;
  int width_;
  Tile<S, K> tile_;
  Staging<R> stage_gradient_, stage_difference_, stage_weight_;
  std::vector<R> factors_, storage_, grad_jacobian_, weight_terms_;
  R* pulled_[kParts<S>];
};

template <class S, int K>
void run_backward(const EquationsBackward& args) {
  const int tile = tile_points(args);
  const int64_t tiles = ceil_div(args.points, tile);
  const int64_t cost = int64_t{tile} * K * (args.channels + args.parameters);
  parallel_ranges(args.batch * tiles, cost, [&](int64_t begin, int64_t end) {
    Backward<S, K> backward(args);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t offset = task % tiles * tile;
      if (task == begin || offset == 0) backward.start_problem(task / tiles);
      backward.run(task / tiles * args.points + offset,
                   static_cast<int>(std::min<int64_t>(tile, args.points - offset)));
    }
  });
}

template <class Body>
void with_instance(const Equations& args, const Body& body) {
  with_real(args.dtype, [&](auto real) {
    with_scalar<decltype(real)>(args.dual, [&](auto scalar) {
      with_bound<1, 2, 3, kMostCoordinates>(args.coordinates,
                                            [&](auto coordinates) { body(scalar, coordinates); });
    });
  });
}

}  // namespace

void run(Cpu /*device*/, const EquationsForward& args) {
  with_instance(args, [&](auto scalar, auto k) { run_forward<decltype(scalar), k>(args); });
}

void run(Cpu /*device*/, const EquationsBackward& args) {
  with_instance(args, [&](auto scalar, auto k) { run_backward<decltype(scalar), k>(args); });
}

}  // namespace torchops
