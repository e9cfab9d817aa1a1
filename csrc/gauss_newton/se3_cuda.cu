#include "core/cuda.cuh"
#include "gauss_newton/se3_math.h"

namespace torchops {

void run(const Gpu& gpu, const Se3Exp& args) {
  with_scalar<double>(args.dual, [&](auto scalar) {
    for_each(gpu, args.count, Se3Formula<decltype(scalar)>{args});
  });
}

}  // namespace torchops
