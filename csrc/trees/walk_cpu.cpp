// The walks on the CPU: one matrix product for each level, and threads over its nodes for the rest.
#include "core/packed_matrix.h"
#include "core/rows_cpu.h"
#include "trees/cells_math.h"

namespace torchops {
namespace {

template <class S, class Body>
void each_node(const TreeWalk& walk, int begin, int end, int64_t cost, const Body& body) {
  vectorized_ranges(end - begin, cost, [&](int64_t first, int64_t last) {
    const TreeWalk own = walk;
    for (auto row = static_cast<int>(begin + first); row < begin + last; ++row)
      body(TreeNode<S>(own, row), row);
  });
}

// Not forced inline, since GCC would then leave a large body outside the vectorised function.
template <class Body>
void each_unit(int count, const Body& body) {
  TORCHOPS_SIMD
  for (int k = 0; k < count; ++k) body(k);
}

template <class R>
std::vector<R> symmetric_parts(const TreeWalk& walk) {
  const int64_t side = 2 * walk.size;
  std::vector<R> parts(walk.size * side * side);
  parallel_ranges(walk.size, side * side, [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k) {
      const R* slice = static_cast<const R*>(walk.matrix) + k * side * side;
      for (int64_t i = 0; i < side; ++i) {
        for (int64_t j = 0; j < side; ++j)
          parts[(k * side + i) * side + j] = (slice[i * side + j] + slice[j * side + i]) / 2;
      }
    }
  });
  return parts;
}

template <class S>
void sum_tensor_terms(const TreeNode<S>& node, int size, S* sums) {
  // Sums that fill no vector run side by side instead.
  if (2 * size < kMostLanes) {
    return with_bound<1, 2, 3, 4, 5, 6, 7>(size, [&](auto units) {
      constexpr int kUnits = units;
      S own[kUnits] = {};
      for (int j = 0; j < 2 * kUnits; ++j) {
        TORCHOPS_UNROLL
        for (int k = 0; k < kUnits; ++k) own[k] += node.tensor_term(k, j);
      }
      std::copy_n(own, size, sums);
    });
  }
  for (int k = 0; k < size; ++k) {
    S sum[1] = {};
    add_terms<true>(2 * size, sum, [&](int j, S(&term)[1]) { term[0] = node.tensor_term(k, j); });
    sums[k] = sum[0];
  }
}

template <class S>
void walk_up(const WalkUp& walk) {
  using R = PartOf<S>;
  const int size = walk.size;
  const int64_t products = walk.product_count();
  const bool kept = walk.products.value != nullptr;
  // Only the way down, which reads the products, needs the tensor to be symmetric.
  const std::vector<R> symmetric =
      walk.cell == TreeCell::tensor && kept ? symmetric_parts<R>(walk) : std::vector<R>();
  const void* matrix = symmetric.empty() ? walk.matrix : symmetric.data();
  const PackedMatrix<R> packed(Matrices{matrix, 2 * size}.t(), 2 * size, products);
  // Levels go in runs, whose products are still in the cache when the cells read them.
  constexpr int64_t kRunBytes = 1 << 19, kRowsOfThread = 96;
  const int64_t run = lesser<int64_t>(
      greater<int64_t>(kRunBytes / sizeof(R) / products, kRowsOfThread) * thread_count(),
      walk.schedule.count);
  const std::unique_ptr<R[]> passing(kept ? nullptr : new R[run * products]);
  const std::unique_ptr<S[]> sums(walk.cell == TreeCell::tensor ? new S[run * size] : nullptr);
  for (int begin = 0, end = 0; begin < walk.schedule.count; begin = end) {
    end = static_cast<int>(lesser<int64_t>(walk.schedule.level_end(begin), begin + run));
    const auto products_of = [&](int row) {
      return kept ? BufferRow<S>(walk.products, row, products)
                  : BufferRow<S>({passing.get()}, row - begin, products);
    };
    each_node<S>(walk, begin, end, size, [&](const TreeNode<S>& node, int /*row*/) {
      for (int side = 0; side < 2; ++side)
        std::copy_n(node.child(walk.states, side).written, size, node.pair.written + side * size);
    });
    packed.multiply({TreeNode<S>(walk, begin).pair.written, 2 * size}, end - begin,
                    {products_of(begin).written, products}, kIsDual<S>);
    each_node<S>(walk, begin, end, 2 * products, [&](TreeNode<S> node, int row) {
      node.z = products_of(row);
      if (walk.cell == TreeCell::lstm) return each_unit(size, [&](int k) { node.lstm_forward(k); });
      if (walk.cell == TreeCell::plain)
        return each_unit(size, [&](int k) { node.activate(k, node.z[k]); });
      sum_tensor_terms(node, size, &sums[int64_t{row - begin} * size]);
    });
    if (walk.cell != TreeCell::tensor) continue;
    // In a pass of their own, the activations of small nodes do not wait for their sums.
    each_node<S>(walk, begin, end, 8 * size, [&](const TreeNode<S>& node, int row) {
      const S* own = &sums[int64_t{row - begin} * size];
      VectorTeam::cover(size, [&](auto k) { node.activate(k, own[k]); });
    });
  }
}

template <class S>
void walk_down(const WalkDown& walk) {
  using R = PartOf<S>;
  const int size = walk.size;
  const auto grad_pair = [&](int row) {
    return static_cast<R*>(walk.grad_pairs) + int64_t{row} * 2 * size;
  };
  const PackedMatrix<R> packed({walk.matrix, 2 * size},
                               walk.cell == TreeCell::tensor ? 0 : walk.gates(), 2 * size);
  for (int end = walk.schedule.count, begin = 0; end > 0; end = begin) {
    begin = walk.schedule.level_begin(end);
    each_node<S>(walk, begin, end, 2 * walk.product_count(), [&](const TreeNode<S>& node, int row) {
      if (walk.cell == TreeCell::lstm)
        return each_unit(size, [&](int k) { node.lstm_backward(walk, k); });
      const BufferRow<S> grad_gates = node.grad_gates(walk);
      each_unit(size, [&](int k) { grad_gates.set(k, node.grad_sum(walk, k)); });
      R* sums = grad_pair(row);
      for (int k = 0; k < size && walk.cell == TreeCell::tensor; ++k) {
        const S grad = grad_gates[k];
        each_unit(2 * size, [&](int j) { sums[j] += leading(grad * node.tensor_slope(k, j)); });
      }
    });
    if (walk.cell != TreeCell::tensor) {
      const R* grad_gates = TreeNode<S>(walk, begin).grad_gates(walk).written;
      packed.multiply({grad_gates, walk.gates()}, end - begin, {grad_pair(begin), 2 * size},
                      /*accumulate=*/true);
    }
    each_node<S>(walk, begin, end, size, [&](const TreeNode<S>& node, int row) {
      for (int side = 0; side < 2; ++side) {
        R* target = node.child(walk.grad_states, side).written;
        const R* source = grad_pair(row) + side * size;
        each_unit(size, [&](int k) { target[k] += source[k]; });
      }
    });
  }
}

}  // namespace

void run(Cpu /*device*/, const WalkUp& args) {
  with_real(args.dtype, [&](auto real) {
    with_scalar<decltype(real)>(args.dual, [&](auto scalar) { walk_up<decltype(scalar)>(args); });
  });
}

void run(Cpu /*device*/, const WalkDown& args) {
  with_real(args.dtype, [&](auto real) {
    with_scalar<decltype(real)>(args.dual, [&](auto scalar) { walk_down<decltype(scalar)>(args); });
  });
}

}  // namespace torchops
