#include "core/cpu.h"
#include "gauss_newton/se3_math.h"

namespace torchops {

void run(Cpu /*device*/, const Se3Exp& args) {
  constexpr int64_t kCost = 64;
  with_scalar<double>(args.dual, [&](auto scalar) {
    vectorized_ranges(args.count, kCost, [&](int64_t begin, int64_t end) {
      const Se3Formula<decltype(scalar)> formula{args};
      for (int64_t item = begin; item < end; ++item) formula(item);
    });
  });
}

}  // namespace torchops
