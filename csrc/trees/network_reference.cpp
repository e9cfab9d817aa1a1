#include <ATen/ops/arange.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/where.h>

#include "core/composed.h"
#include "core/lstm_cell.h"
#include "core/tensors.h"
#include "trees/network.h"

namespace torchops {
namespace {

Tensor sums_of(const Network& network, const Tensor& pairs) {
  if (!network.tensor.defined()) return at::linear(pairs, network.weight, network.bias);
  const Tensor slopes = at::linear(pairs, network.tensor.flatten(0, 1), network.weight.flatten())
                            .unflatten_symint(1, network.weight.sym_sizes());
  const Tensor sums = at::bmm(pairs.unsqueeze(1), slopes.mT()).squeeze(1);
  return network.bias.defined() ? sums.add(network.bias) : sums;
}

// Returns the vectors of the levels between the rows `bounds`; an LSTM's hold the state and then
// the cell. `sources` has the rows of every row's two children, or -1 for a leaf. `children` has
// the vectors, [rows, 2, width], of those that come before the first level.
//
// Halving the levels copies a node log(height) times. A table of all the nodes would be copied at
// every level, as autograd needs it out of place.
// NOLINTNEXTLINE(misc-no-recursion)
Tensor compose_levels(const Network& network, at::IntArrayRef bounds, const Tensor& sources,
                      const Tensor& children) {
  if (bounds.size() == 2) {
    const Tensor cells = children.slice_symint(2, network.size());
    const Tensors parents =
        compose_level(network, children.narrow_symint(2, 0, network.size()).flatten(1),
                      cells.select(1, 0), cells.select(1, 1));
    return parents[1].defined() ? at::cat({parents[0], parents[1]}, 1) : parents[0];
  }
  const size_t half = bounds.size() / 2;
  const int64_t count = bounds[half] - bounds[0];
  const Tensor lower =
      compose_levels(network, bounds.slice(0, half + 1), sources, children.slice(0, 0, count));
  const Tensor rows = sources.slice(0, bounds[half], bounds.back()).sub(bounds[0]);
  // A child from the upper half gets a stand-in, which is replaced further down.
  const Tensor fresh = lower.index_select(0, rows.clamp_min(0).clamp_max(count - 1).flatten())
                           .unflatten(0, rows.sizes());
  const Tensor known = at::where(rows.ge(0).unsqueeze(2), fresh, children.slice(0, count));
  return at::cat({lower, compose_levels(network, bounds.slice(half), sources, known)});
}

// It reads where the schedule's levels end on the host.
Tensors composed_walk(const Network& network, const Tensor& schedule, const SymInt& count) {
  const Tensor& leaves = network.leaves;
  const Tensor& leaf_cells = network.leaf_cells;
  if (!schedule.defined()) {
    const auto half = [&](const Tensor& x, int side) {
      return x.defined() ? x.narrow_symint(0, count * side, count) : x;
    };
    const Tensors parents = compose_level(network, at::cat({half(leaves, 0), half(leaves, 1)}, 1),
                                          half(leaf_cells, 0), half(leaf_cells, 1));
    return {at::cat({leaves, parents[0]}),
            leaf_cells.defined() ? at::cat({leaf_cells, parents[1]}) : Tensor(),
            {},
            {}};
  }
  const Tensor bottom = leaf_cells.defined() ? at::cat({leaves, leaf_cells}, 1) : leaves;
  Tensor all = at::cat({bottom, bottom.new_zeros_symint({count, bottom.sym_size(1)})});
  if (const int64_t rows = count.guard_int(__FILE__, __LINE__); rows > 0) {
    const Tensor ends = schedule.select(1, kLevelEnd).cpu();
    std::vector<int64_t> bounds{0};
    while (bounds.back() < rows) {
      const int64_t begin = bounds.back();
      bounds.push_back(std::clamp<int64_t>(ends[begin].item<int64_t>(), begin + 1, rows));
    }
    const Tensor own = schedule.select(1, kOwnNode).to(at::kLong);
    const Tensor pairs = schedule.slice(1, kLeftChild, kRightChild + 1).to(at::kLong);
    const auto of_children = [&](const Tensor& x) {
      return x.index_select(0, pairs.flatten()).unflatten(0, pairs.sizes());
    };
    const Tensor row_of_node = own.new_full_symint({all.sym_size(0)}, -1)
                                   .index_copy(0, own, at::arange(rows, own.options()));
    all = all.index_copy(
        0, own, compose_levels(network, bounds, of_children(row_of_node), of_children(all)));
  }
  if (!leaf_cells.defined()) return {all, {}, {}, {}};
  const SymInt size = network.size();
  const auto part = [&](int n) { return all.narrow_symint(1, size * n, size).contiguous(); };
  return {part(0), part(1), {}, {}};
}

}  // namespace

Tensors compose_level(const Network& network, const Tensor& pairs, const Tensor& left_cells,
                      const Tensor& right_cells) {
  const SymInt size = network.size();
  const Tensor sums = sums_of(network, pairs);
  if (!network.leaf_cells.defined()) return {sums.tanh(), {}};
  const auto gate = [&](int n) { return Composed{sums.narrow_symint(1, size * n, size)}; };
  const Composed cell =
      CellUpdate<Composed>::from(gate(0), gate(3), gate(1)).next_cell({left_cells}) +
      sigmoid(gate(2)) * Composed{right_cells};
  return {CellOutput<Composed>::from(gate(4), cell).next_hidden().tensor, cell.tensor};
}

Tensors network_reference(const Tensor& leaves, const Tensor& leaf_cells, const Tensor& tensor,
                          const Tensor& weight, const Tensor& bias, const Tensor& schedule,
                          bool /*lean*/) {
  const SymInt count = check_network({leaves, leaf_cells, tensor, weight, bias}, schedule);
  const auto real = [&](const Tensor& x) { return cast(x, real_type(leaves)); };
  return composed_walk({real(leaves), real(leaf_cells), real(tensor), real(weight), real(bias)},
                       schedule, count);
}

}  // namespace torchops
