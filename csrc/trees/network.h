// The operands of a tree network, their checks, and the network composed from ATen.
#pragma once

#include "core/tensors.h"
#include "trees/walk.h"

namespace torchops {

constexpr Checks kNetworkCheck("tree network");

// The differentiable arguments of the fused operator, or their tangents or gradients. With
// `leaf_cells` it is an LSTM.
struct Network {
  Tensor leaves, leaf_cells, tensor, weight, bias;

  Tensors list() const { return {leaves, leaf_cells, tensor, weight, bias}; }

  bool is_recorded() const {
    const Tensors all = list();
    return std::ranges::any_of(all, may_be_recorded);
  }

  // Only the symmetric part of each slice counts, so transposed ones need no copy.
  Tensor tensor_as_it_lies() const {
    return tensor.defined() && has_turned_planes(tensor) ? tensor.mT() : tensor;
  }

  TreeCell cell() const {
    return leaf_cells.defined() ? TreeCell::lstm
           : tensor.defined()   ? TreeCell::tensor
                                : TreeCell::plain;
  }
  SymInt size() const { return leaves.sym_size(1); }
  SymInt gates() const { return size() * (leaf_cells.defined() ? 5 : 1); }
  SymInt products() const { return tensor.defined() ? size() * size() * 2 : gates(); }
};

void check_parameters(const Checks& check, const Network& network);

// Returns the number of inner nodes. Without a schedule, the two halves of the leaves are paired.
SymInt check_network(const Network& network, const Tensor& schedule);

// Whether the walks of tensor_units.h serve it.
bool suits_units(const Network& network);

// Whether cuBLAS finds the products of such a level sooner than a walk that is not by units.
bool is_large_level(const Network& network, const SymInt& rows);

// Calls the fused operator for the states and the cells of all nodes, as reals.
Tensors walk(const Network& network, const Tensor& schedule);

// Returns the states and, for an LSTM, the cells of a level's nodes.
Tensors compose_level(const Network& network, const Tensor& pairs, const Tensor& left_cells,
                      const Tensor& right_cells);

Tensors network_reference(const Tensor& leaves, const Tensor& leaf_cells, const Tensor& tensor,
                          const Tensor& weight, const Tensor& bias, const Tensor& schedule,
                          bool lean);

}  // namespace torchops
