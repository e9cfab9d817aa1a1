// How a walk is laid over a GPU so that the recurrent weights stay on the chip.
//
// Sequences are independent, so the blocks form groups, each with a copy of the weights and a few
// rows of the batch. A group's members divide the hidden units. In each block, product warps hold
// the weights and cell warps the states, so that neither needs the other's registers and each
// prepares while the other works. With two sets of rows, they work at the same time.
#pragma once

#include <optional>

#include "lstm/sequence/walk.h"

namespace torchops {

constexpr int kProductWarps = 8;
constexpr int kProductThreads = kProductWarps * 32;
constexpr int kCellThreads = 128;
constexpr int kResidentThreads = kProductThreads + kCellThreads;

// A fragment of the weights is a tile of outputs by a chunk of the depth. A warp multiplies them a
// bundle at a time: one chunk of four tiles, two of two, or four of one.
constexpr int kTileOutputs = 16;
constexpr int kTileRows = 8;
constexpr int kChunkBytes = 64;
constexpr int kBundleFragments = 4;
constexpr int kBundleBytes = kBundleFragments * kTileOutputs * kChunkBytes;

constexpr int kBarrierBytes = 128;

// Factors lie as [tiles of rows, chunks, kTileRows, kChunkBytes].
constexpr int kFactorChunkBytes = kTileRows * kChunkBytes;

TORCHOPS_INLINE constexpr int held_bundles(int tiles, bool exact) {
  return exact ? 1 : tiles == 1 ? 2 : 3;
}

struct ResidentPlan {
  int units;    // of a block
  int pack;     // units of a cell thread
  int rows;     // of a set
  int sets;     // that a group walks at once; it takes further rows when it has finished these
  int members;  // of a group
  int groups;   // of a direction
  int rounds;   // in which a group takes rows

  bool exact;  // whether a product of float32 is made of three in TF32
  int tiles;   // of a product warp
  int output_warps, depth_warps;
  int chunks;
  int warp_bundles;  // the first are in registers, the next in shared memory, and the rest in L2
  int register_bundles, shared_bundles;

  // Shared memory has barriers, each set's partial sums [depth_warps, rows, partial_stride], then
  // its factors if the group is one block, and then weights.
  int partial_stride, partial_bytes, factor_bytes;
  int factors_at, weights_at, shared_bytes;

  TORCHOPS_INLINE int product_warps() const { return output_warps * depth_warps; }
};

// The time, in clock cycles, of going step by step.
double stepwise_cycles(const Gpu& gpu, const Walk& walk);

// The fastest plan, if it takes fewer cycles than `least`.
std::optional<ResidentPlan> plan_residence(const Gpu& gpu, const Walk& walk, double least);

void run(const Gpu& gpu, const Walk& walk, const ResidentPlan& plan);

}  // namespace torchops
