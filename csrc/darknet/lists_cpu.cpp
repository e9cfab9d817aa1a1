#include <atomic>
#include <numeric>

#include "core/lanes.h"
#include "darknet/lists.h"

namespace torchops {
namespace {

constexpr int64_t kChunk = 2048;

// One loop reads and writes every operand, so that memory serves them all at once.
template <class T, class Update>
bool update_chunk(const Update& shared_update, const ListEntry<Update::operands>& shared_entry,
                  int64_t first) {
  using R = RealOf<T>;
  constexpr int N = Update::operands;
  bool raised = false;
  vectorized([&](auto bytes) {
    const Update update = shared_update;
    const auto entry = shared_entry;
    const auto shared = update.template start<R>(entry.extra);
    const int64_t end = std::min(first + kChunk, entry.count);
    int64_t i = first;
    const auto update_pieces = [&](auto size) __attribute__((always_inline)) {
      constexpr int kLanes = decltype(size)::value;
      typename Simd<R, 16>::Lane flags[kLanes] = {};
      for (; i <= end - kLanes; i += kLanes) {
        R values[N][kLanes];
        TORCHOPS_UNROLL
        for (int n = 0; n < N; ++n)
          convert_lanes<kLanes>(bytes, static_cast<const T*>(entry.data[n]) + i, values[n]);
        TORCHOPS_SIMD
        for (int lane = 0; lane < kLanes; ++lane) {
          R x[N];
          TORCHOPS_UNROLL
          for (int n = 0; n < N; ++n) x[n] = values[n][lane];
          flags[lane] |= update(shared, x, i + lane) ? -1 : 0;
          TORCHOPS_UNROLL
          for (int n = 0; n < N; ++n) values[n][lane] = x[n];
        }
        TORCHOPS_UNROLL
        for (int n = 0; n < N; ++n) {
          if ((update.writes() >> n & 1) != 0)
            convert_lanes<kLanes>(bytes, values[n], static_cast<T*>(entry.data[n]) + i);
        }
      }
      raised |= std::accumulate(flags, flags + kLanes, int64_t{0}, std::bit_or<>()) != 0;
    };
    update_pieces(Int<decltype(bytes)::value / sizeof(R)>{});
    update_pieces(Int<1>{});
  });
  return raised;
}

}  // namespace

template <class Update>
void run(Cpu /*device*/, const ListJob<Update>& job) {
  std::vector<int64_t> starts{0};
  for (const auto& entry : job.entries)
    starts.push_back(starts.back() + ceil_div(entry.count, kChunk));
  std::atomic<bool> raised{false};
  with_storage(job.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_ranges(starts.back(), kChunk, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        const auto index =
            std::upper_bound(starts.begin(), starts.end(), chunk) - starts.begin() - 1;
        const auto& entry = job.entries[index];
        const int64_t first = (chunk - starts[index]) * kChunk;
        // Repairs are rare and do not vectorise, so they are looked for first.
        if constexpr (std::is_same_v<Update, FixNonfinite>) {
          if (!update_chunk<T>(FindNonfinite{}, entry, first)) continue;
        }
        if (update_chunk<T>(job.update, entry, first)) raised = true;
      }
    });
  });
  if (raised) *job.flag = true;
}

TORCHOPS_LIST_UPDATES(Cpu);

}  // namespace torchops
