// A phase of a plain walk in float32, on a CPU with AVX-512. The general stages prepare for each
// row and take its last units one at a time, which costs narrow layers more than their arithmetic.
#pragma once

#include "lstm/sequence/stepwise.h"

namespace torchops {

// Takes the rows [begin, end). Returns false, having done nothing, for any other walk or processor.
bool try_plain_step(const Walk& walk, const StepBuffers& buffers, int phase, int direction,
                    int begin, int end);

}  // namespace torchops
