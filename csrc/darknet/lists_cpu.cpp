#include <atomic>

#include "core/cpu.h"
#include "darknet/lists.h"

namespace torchops {
namespace {

constexpr int64_t kChunk = 2048;

template <class R, class Update>
bool update_chunk(const ListJob<Update>& job, const ListEntry<Update::operands>& entry,
                  int64_t first, Staging<R>* staging) {
  constexpr int N = Update::operands;
  const int64_t count = std::min(kChunk, entry.count - first);
  // Operands that are only read are updated in a copy, or not stored at all.
  const int writes = job.update.writes();
  R* data[N];
  for (int n = 0; n < N; ++n) {
    const bool direct = job.dtype == kDTypeOf<R> && (N == 1 || (writes >> n & 1) != 0);
    data[n] = direct ? static_cast<R*>(entry.data[n]) + first
                     : staging[n].copy(entry.data[n], job.dtype, first, count);
  }
  int raised = 0;
  vectorized([&](auto /*bytes*/) {
    const Update update = job.update;
    const auto shared = update.template start<R>(entry.extra);
    R* columns[N];
    std::copy_n(data, N, columns);
    int any = 0;
    TORCHOPS_SIMD
    for (int64_t i = 0; i < count; ++i) {
      R x[N];
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n) x[n] = columns[n][i];
      any |= static_cast<int>(update(shared, x, first + i));
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n) {
        if (N > 1 || update.writes() != 0) columns[n][i] = x[n];
      }
    }
    raised = any;
  });
  for (int n = 0; n < N; ++n)
    staging[n].commit((writes >> n & 1) != 0 ? entry.data[n] : nullptr, job.dtype, first, count);
  return raised != 0;
}

}  // namespace

template <class Update>
void run(Cpu /*device*/, const ListJob<Update>& job) {
  std::vector<int64_t> starts{0};
  for (const auto& entry : job.entries)
    starts.push_back(starts.back() + ceil_div(entry.count, kChunk));
  std::atomic<bool> raised{false};
  with_real(job.dtype, [&](auto real) {
    using R = decltype(real);
    parallel_ranges(starts.back(), kChunk, [&](int64_t begin, int64_t end) {
      Staging<R> staging[Update::operands];
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        const auto index =
            std::upper_bound(starts.begin(), starts.end(), chunk) - starts.begin() - 1;
        const auto& entry = job.entries[index];
        const int64_t first = (chunk - starts[index]) * kChunk;
        // Repairs are rare and do not vectorise, so they are looked for first.
        if constexpr (std::is_same_v<Update, FixNonfinite>) {
          if (!update_chunk(ListJob<FindNonfinite>{{}, job.dtype}, entry, first, staging)) continue;
        }
        if (update_chunk(job, entry, first, staging)) raised = true;
      }
    });
  });
  if (raised) *job.flag = true;
}

TORCHOPS_LIST_UPDATES(Cpu);

}  // namespace torchops
