#include "trees/network.h"
#include "trees/topology.h"

namespace torchops {
namespace {

// These keep positions in the matrix within 32 bits.
constexpr int64_t kLargestTensorSize = 512;
constexpr int64_t kLargestSize = 8192;

}  // namespace

void check_parameters(const Checks& check, const Network& network) {
  const SymInt size = network.size();
  const int64_t largest = network.tensor.defined() ? kLargestTensorSize : kLargestSize;
  check.that(size <= largest, "expected states of at most ", largest, " values, but got ", size);
  check.floating("weight", network.weight);
  check.shape("tensor", network.tensor, {size, size * 2, size * 2}, "[d, 2d, 2d]");
  check.shape("weight", network.weight, {network.gates(), size * 2},
              network.leaf_cells.defined() ? "[5H, 2H]" : "[d, 2d]");
  check.shape("bias", network.bias, {network.gates()},
              network.leaf_cells.defined() ? "[5H]" : "[d]");
  check.dtype("tensor", network.tensor, {network.leaves.scalar_type()});
  check.dtype("weight", network.weight, {network.leaves.scalar_type()});
  check.parameter_dtype("bias", network.bias, network.leaves);
}

SymInt check_network(const Network& network, const Tensor& schedule) {
  const Checks& check = kNetworkCheck;
  check.rank("leaves", network.leaves, 2, 2, "[num_leaves, d]");
  check.floating("leaves", network.leaves);
  check.floating("bias", network.bias);
  check.like("leaf_cells", network.leaf_cells, "leaves", network.leaves);
  check.that(!network.tensor.defined() || !network.leaf_cells.defined(),
             "expected no tensor in an LSTM");
  check_parameters(check, network);
  const SymInt leaves = network.leaves.sym_size(0);
  check.that(leaves <= kMostNodes, "expected at most ", kMostNodes, " leaves, but got ", leaves);
  if (!schedule.defined()) {
    check.that(leaves % 2 == 0, "expected an even number of leaves without a schedule, but got ",
               leaves);
    return leaves / 2;
  }
  check.rank("schedule", schedule, 2, 2, "a Forest's");
  check.shape("schedule", schedule, {schedule.sym_size(0), int64_t{kScheduleColumns}},
              "a Forest's");
  check.dtype("schedule", schedule, {at::kInt});
  check.that(schedule.sym_size(0) <= leaves, "expected more leaves than the ", schedule.sym_size(0),
             " inner nodes, but got ", leaves);
  return schedule.sym_size(0);
}

}  // namespace torchops
