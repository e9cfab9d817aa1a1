// Plain walks of so few units that a GPU's block holds all the weights in its registers, and a step
// costs a single barrier. Each kernel gives its time in clock cycles, or infinity for other walks.
#pragma once

#include "lstm/sequence/walk.h"

namespace torchops {

// A block for each sequence.
double small_walk_cycles(const Gpu& gpu, const Walk& walk);
void run_small_walk(const Gpu& gpu, const Walk& walk);

// A block for each tile of sequences, going forward in 16 bits.
double tiled_walk_cycles(const Gpu& gpu, const Walk& walk);
void run_tiled_walk(const Gpu& gpu, const Walk& walk);

}  // namespace torchops
