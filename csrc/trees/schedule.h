// The schedule that all the tree networks share: a row for each inner node, sorted by height, so
// that each level is a run of rows whose children are ready.
#pragma once

#include "core/scalar.h"

namespace torchops {

enum ScheduleColumn : uint8_t {
  kLeftChild,
  kRightChild,
  kOwnNode,
  kLevelBegin,
  kLevelEnd,
  kScheduleColumns
};

// All that is read is clamped, so a hand-made schedule can neither hang a kernel nor lead it
// outside.
struct Schedule {
  const int32_t* rows;  // or null for one level, with all the left children and then all the right
  int count;
  int nodes;

  TORCHOPS_INLINE int64_t node(int row, int column) const {
    if (rows == nullptr) return int64_t{column} * count + row;
    return greater(lesser(at(row, column), nodes - 1), 0);
  }

  TORCHOPS_INLINE int level_end(int begin) const {
    return rows == nullptr ? count : greater(lesser(at(begin, kLevelEnd), count), begin + 1);
  }

  TORCHOPS_INLINE int level_begin(int end) const {
    return rows == nullptr ? 0 : greater(lesser(at(end - 1, kLevelBegin), end - 1), 0);
  }

  TORCHOPS_INLINE int at(int row, int column) const {
    return rows[int64_t{row} * kScheduleColumns + column];
  }
};

}  // namespace torchops
