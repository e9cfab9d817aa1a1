// How the element-wise kernel is cut into tasks and runs on the CPU.
#pragma once

#include "core/sweep.h"

namespace torchops {

// Whether input n is one value for all elements, as the gradient of a sum is.
bool is_constant(const Sweep& sweep, int n);

struct SweepOperands {
  int inputs, parameters, outputs, sums;

  int total() const { return inputs + parameters + outputs + sums; }
};

// How a sweep is cut into tasks. With sums it ignores the number of threads, so that they do too.
struct CpuTiling {
  int64_t merged_rows;  // narrow rows are taken several at a time
  int64_t task_rows;
  PartialSums partials;
  // Whether loops may read and write the tensors, and not copies of them as reals.
  bool in_place = false;
  bool row_by_row = false;  // whether merged rows stay apart
  bool streams = false;     // whether runs are too long for a task's arrays
  int64_t plane_run = 0;    // the columns of a run, if planes are mapped one by one

  // A map that is not `staged` keeps nothing in arrays of its own.
  static CpuTiling of(const Sweep& sweep, const SweepOperands& counts, bool staged);
};

}  // namespace torchops
