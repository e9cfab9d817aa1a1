// Threads for a scatter on the CPU.
#pragma once

#include "core/cpu.h"

namespace torchops {

// Calls body(b, first channel, last channel) in parallel. Each task owns what it adds to, so the
// order of the sums is fixed.
template <class Body>
void for_each_channel_block(int64_t batch, int64_t channels, int64_t taps, const Body& body) {
  constexpr int64_t kTasks = 16;
  constexpr int64_t kLeastChannels = 32;
  const int64_t block = round_up(ceil_div(channels, ceil_div(kTasks, batch)), kLeastChannels);
  const int64_t blocks = ceil_div(channels, block);
  vectorized_ranges(batch * blocks, taps * std::min(block, channels),
                    [&](int64_t begin, int64_t end) {
                      for (int64_t task = begin; task < end; ++task) {
                        body(task / blocks, task % blocks * block,
                             std::min((task % blocks + 1) * block, channels));
                      }
                    });
}

}  // namespace torchops
