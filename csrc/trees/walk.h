// The kernels of the tree networks: a walk up the levels of a forest, and a walk back down. At each
// level a matrix product and a cell take turns.
//
// The product turns a node's pair x = [left; right] into z, which is saved. On dual numbers a walk
// computes only tangents, from the values that an earlier walk left.
#pragma once

#include "core/access.h"
#include "core/device.h"
#include "trees/schedule.h"

namespace torchops {

enum class TreeCell : uint8_t {
  plain,   // z = Wx, and the state is tanh(z + bias)
  tensor,  // z[k] = sym(T[k])x, and the state is tanh(x·(z[k] + W[k]) + bias[k])
  lstm,    // z = Wx holds the gates i, f_left, f_right, u and o, without their bias
};

// Dense reals. A walk writes the values, or on dual numbers the tangents.
struct Buffer {
  void* value = nullptr;
  void* tangent = nullptr;
};

struct TreeWalk {
  DType dtype;
  bool dual;
  TreeCell cell;
  Schedule schedule;
  int size;            // d
  const void* matrix;  // [products, 2d]: T for the tensor cell, else W
  Input weight, bias;
  Buffer states, cells;  // [nodes, d], with the leaves filled in
  Buffer pairs;          // [rows, 2d]
  Buffer products;       // [rows, products]; a dual walk adds to the tangents that are there.
                         // Going up on a CPU, they may be null.
  bool rough;            // whether a walk by units may round its factors to TF32

  TORCHOPS_INLINE int gates() const { return cell == TreeCell::lstm ? 5 * size : size; }
  TORCHOPS_INLINE int64_t product_count() const {
    return cell == TreeCell::tensor ? int64_t{2} * size * size : gates();
  }
};

struct WalkUp : TreeWalk {
  bool multiplied =
      false;  // on a GPU, whether one level of tensor cells has its pairs and products already
};

struct WalkDown : TreeWalk {
  Buffer grad_states, grad_cells;  // [nodes, d]: the incoming gradients, to which it adds
  Buffer grad_gates;               // [rows, gates]: the gradients of what the bias is added to
  void* grad_pairs;  // [rows, 2d]: what else the children receive, besides the product
};

void run(Cpu, const WalkUp& args);
void run(Cpu, const WalkDown& args);
void run(const Gpu& gpu, const WalkUp& args);
void run(const Gpu& gpu, const WalkDown& args);

}  // namespace torchops
