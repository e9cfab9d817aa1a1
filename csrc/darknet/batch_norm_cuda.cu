#include "core/chained_sweeps.cuh"
#include "darknet/batch_norm_math.h"

namespace torchops {

TORCHOPS_BATCH_NORM_FORWARD(const Gpu&);
TORCHOPS_BATCH_NORM_BACKWARD(const Gpu&, false);
TORCHOPS_BATCH_NORM_BACKWARD(const Gpu&, true);

void run(const Gpu& gpu, const PooledPlanes& job) { for_each(gpu, job.groups * job.channels, job); }

void run(const Gpu& gpu, const RunningUpdate& job) { for_each(gpu, job.channels, job); }

}  // namespace torchops
