// A walk of few units on a GPU. One block takes a sequence, and holds all the weights in its
// registers, so a step costs a single barrier. It serves the plain real walks alone.
#pragma once

#include "lstm/sequence/walk.h"

namespace torchops {

// The time in clock cycles, or infinity if the walk is not of that kind.
double small_walk_cycles(const Gpu& gpu, const Walk& walk);

void run_small_walk(const Gpu& gpu, const Walk& walk);

}  // namespace torchops
