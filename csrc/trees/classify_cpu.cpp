#include "core/cpu.h"
#include "trees/classify.h"

namespace torchops {
namespace {

// Vectors run across nodes. The last overlaps the one before, and is in the same task.
template <class S, class T, int N>
void classify(const Classify& shared_args) {
  const int64_t pieces = shared_args.nodes / N;
  const auto each_lane = [](const auto& body) {
    TORCHOPS_SIMD
    for (int n = 0; n < N; ++n) body(n);
  };
  vectorized_ranges(pieces, 4 * kMostLanes * shared_args.classes, [&](int64_t begin, int64_t end) {
    const Classify args = shared_args;
    each_overlapping_piece(
        Int<N>{}, begin * N, end == pieces ? args.nodes : end * N,
        [&](auto /*size*/, int64_t node) { classify_nodes<S, T, N>(args, node, each_lane); });
  });
}

}  // namespace

void run(Cpu /*device*/, const Classify& args) {
  for (int64_t node = 0; node < args.nodes; ++node) {
    if (args.has_valid_label(node)) continue;
    throw_index_error("node_classify: expected each target below the " +
                      std::to_string(args.classes) + " classes, but got " +
                      std::to_string(args.labels[node]));
  }
  with_types(args.dtype, args.dual, [&](auto scalar, auto type) {
    using S = decltype(scalar);
    using T = decltype(type);
    args.nodes < kMostLanes ? classify<S, T, 1>(args) : classify<S, T, kMostLanes>(args);
  });
}

}  // namespace torchops
