#include "core/cuda.cuh"
#include "trees/classify.h"

namespace torchops {
namespace {

template <class S, class T>
struct ClassifyNode {
  Classify args;

  __device__ void operator()(int64_t node) const {
    TORCHOPS_DEVICE_CHECK(args.has_valid_label(node),
                          "node_classify: a target is past the last class");
    classify_nodes<S, T, 1>(args, node, [](const auto& body) { body(0); });
  }
};

}  // namespace

void run(const Gpu& gpu, const Classify& args) {
  with_types(args.dtype, args.dual, [&](auto scalar, auto type) {
    for_each(gpu, args.nodes, ClassifyNode<decltype(scalar), decltype(type)>{args});
  });
}

}  // namespace torchops
