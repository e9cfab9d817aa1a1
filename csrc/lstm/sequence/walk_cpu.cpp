// Walks on the CPU. Threads take whole sequences if they can, and otherwise share each step.
#include "core/packed_matrix.h"
#include "core/rows_cpu.h"
#include "lstm/sequence/plain_step_cpu.h"

namespace torchops {
namespace {

// Absent rows read as zeros and are written to a spare row, so that loops test no pointer.
template <class R>
struct SpareRows {
  static constexpr bool projects = true, has_notes = true;

  template <class T>
  using Source = const T*;

  template <class T>
  struct Target {
    T* data;

    TORCHOPS_INLINE void set(int i, T value) const { data[i] = value; }
    TORCHOPS_INLINE void add(int i, T value) const { data[i] += value; }
  };

  const R* zeros;
  R* spare;
  R* notes;

  TORCHOPS_INLINE const R* source(const R* data, int64_t offset, bool present) const {
    return present ? data + offset : zeros;
  }
  TORCHOPS_INLINE Target<R> target(R* data, int64_t offset, bool present) const {
    return {present ? data + offset : spare};
  }
};

template <class R>
class CpuWalk {
 public:
  explicit CpuWalk(const Walk& walk)
      : walk_(walk),
        row_size_(round_up(greater(kLayerNormSlots * walk.hidden, walk.width), 64)),
        zeros_(row_size_),
        spares_(new R[2 * tracks() * row_size_]) {
    memory_.resize(buffers_.arrange(walk, nullptr, sizeof(CacheLine)) / sizeof(CacheLine));
    buffers_.arrange(walk, reinterpret_cast<char*>(memory_.data()), sizeof(CacheLine));
    constexpr int kFewestStepsToPack = 4;
    for (const Link* link : {&buffers_.recurrent, &buffers_.projection}) {
      if (link->weights.data == nullptr || walk.steps < kFewestStepsToPack) continue;
      for (int direction = 0; direction < walk.directions; ++direction)
        packed_.emplace_back(link->weights.member(direction, walk.dtype), link->depth,
                             link->columns, walk.rounded);
    }
  }

  void run() const {
    // Apart, each thread reads all the weights at every step: they must be few, or serve many rows.
    constexpr int64_t kCachedBytes = 1 << 19;
    constexpr int64_t kRowsThatHideMemory = 12;
    const int64_t weights = int64_t{4} * walk_.hidden * walk_.width;
    const int64_t threads = thread_count();
    const bool cached = weights * static_cast<int64_t>(sizeof(R)) <= kCachedBytes;
    if (packed_.empty() || !(cached || tracks() >= threads * kRowsThatHideMemory)) {
      return walk_tracks(0, tracks());
    }
    parallel_ranges(tracks(), weights / 16 * walk_.steps,
                    [&](int64_t begin, int64_t end) { walk_tracks(begin, end); });
  }

 private:
  struct alignas(64) CacheLine {
    char bytes[64];
  };

  int64_t tracks() const { return int64_t{walk_.directions} * walk_.batch; }

  // Tracks are numbered as [D, B]. Inside a parallel loop, the loops below run on one thread.
  void walk_tracks(int64_t begin, int64_t end) const {
    const auto each_direction = [&](int rows, const auto& body) {
      for (int direction = 0; direction < walk_.directions; ++direction) {
        const int64_t origin = int64_t{direction} * walk_.batch;
        const int64_t first = greater(begin, origin);
        const int64_t count = lesser(end, origin + rows) - first;
        if (count > 0) body(direction, static_cast<int>(first - origin), static_cast<int>(count));
      }
    };
    const auto multiply = [&](int /*phase*/, const Link& link, int rows) {
      if (packed_.empty()) return torchops::run(Cpu{}, product_of(walk_, link, rows));
      each_direction(rows, [&](int direction, int row, int count) {
        const MatrixProduct one = product_of(walk_, link, rows).member(direction);
        packed_[(&link == &buffers_.recurrent ? 0 : walk_.directions) + direction].multiply(
            one.a.from(row, 0, walk_.dtype), count, one.c.from(row, 0, walk_.dtype));
      });
    };
    walk_by_steps(walk_, buffers_, multiply, [&](int phase, Stages stages, int rows) {
      each_direction(rows, [&](int direction, int row, int count) {
        parallel_ranges(count, int64_t{16} * walk_.hidden, [&](int64_t first, int64_t last) {
          advance(phase, stages, direction, row + static_cast<int>(first),
                  row + static_cast<int>(last));
        });
      });
    });
  }

  void advance(int phase, Stages stages, int direction, int begin, int end) const {
    if (try_plain_step(walk_, buffers_, phase, direction, begin, end)) return;
    static_assert(2 * kAllNotes <= kLayerNormSlots, "a row holds the notes of dual numbers");
    R* spare = spares_.get() + 2 * Track::of(walk_, begin, direction).slot(walk_) * row_size_;
    const SpareRows<R> memory{zeros_.data(), spare, spare + row_size_};
    with_kind<R>(walk_, [&](auto kind) {
      vectorized([&](auto /*bytes*/) {
        for (int row = begin; row < end; ++row) {
          const Track track = Track::of(walk_, row, direction);
          RowStep<decltype(kind), SpareRows<R>>(walk_, buffers_, memory, track, phase)(VectorTeam{},
                                                                                       stages);
        }
      });
    });
  }

  const Walk& walk_;
  int row_size_;
  std::vector<R> zeros_;
  std::unique_ptr<R[]> spares_;  // two rows for each track, of which a thread touches one pair
  std::vector<CacheLine> memory_;
  StepBuffers buffers_{};
  std::vector<PackedMatrix<R>> packed_;  // by link, then direction
};

}  // namespace

void run(Cpu /*device*/, const Walk& walk) {
  with_real(walk.dtype, [&](auto real) { CpuWalk<decltype(real)>(walk).run(); });
}

}  // namespace torchops
