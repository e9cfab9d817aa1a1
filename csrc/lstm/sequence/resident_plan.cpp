// Chooses among plans by estimates of their time, in clock cycles, fitted to an H100.
#include "lstm/sequence/resident_plan.h"

namespace torchops {
namespace {

constexpr double kStartCycles = 12000, kShortestPhase = 1850;

// Whether float32 is multiplied at its full accuracy. cuDNN's small recurrences are, whatever the
// switch for TF32 says, and ours should be no less accurate.
bool is_exact_float(const Walk& walk) {
  constexpr int kMostUnitsAlwaysExact = 128;
  return walk.dtype == DType::float32 && (!walk.tf32 || walk.hidden <= kMostUnitsAlwaysExact);
}

bool divide_rows(const Gpu& gpu, const Walk& walk, int most_rows, ResidentPlan& plan) {
  plan.members = ceil_div(walk.hidden, plan.units);
  // A group publishes whole bundles' worth, if need be with the help of a member that has no units.
  const int member_bytes = plan.units * (walk.backward ? 4 : 1) * size_of(walk.dtype);
  const int bundle_chunks = kBundleFragments / plan.tiles;
  if (plan.members > 1 && plan.members * member_bytes % (bundle_chunks * kChunkBytes) != 0)
    ++plan.members;
  plan.chunks = round_up(ceil_div(plan.members * member_bytes, kChunkBytes), bundle_chunks);
  const int most_groups = gpu.multiprocessors / (plan.members * walk.directions);
  if (most_groups == 0) return false;
  plan.rounds = ceil_div(walk.batch, most_groups * plan.sets * most_rows);
  plan.rows = ceil_div(walk.batch, most_groups * plan.sets * plan.rounds);
  plan.groups = ceil_div(walk.batch, plan.rows * plan.sets * plan.rounds);
  plan.pack = 1;
  while (plan.rows * plan.units > plan.pack * kCellThreads) plan.pack *= 2;
  return plan.sets == 1 || plan.pack > 1;
}

bool divide_product(const Gpu& gpu, const Walk& walk, ResidentPlan& plan) {
  const int bundles = ceil_div(plan.chunks * plan.tiles, kBundleFragments);
  plan.depth_warps = 1;
  while (2 * plan.product_warps() <= kProductWarps && plan.depth_warps < bundles)
    plan.depth_warps *= 2;
  plan.warp_bundles = ceil_div(bundles, plan.depth_warps);
  plan.register_bundles = lesser(plan.warp_bundles, held_bundles(plan.tiles, plan.exact));

  plan.partial_stride = plan.output_warps * plan.tiles * kTileOutputs + 4;  // spreads the banks
  plan.partial_bytes = plan.depth_warps * plan.rows * plan.partial_stride * 4;
  plan.factor_bytes = ceil_div(plan.rows, kTileRows) * plan.chunks * kFactorChunkBytes;
  plan.factors_at = kBarrierBytes + plan.sets * plan.partial_bytes;
  plan.weights_at = plan.factors_at + (plan.members == 1 ? plan.sets * plan.factor_bytes : 0);
  const int layer_bytes = plan.product_warps() * kBundleBytes;
  plan.shared_bundles = lesser(plan.warp_bundles - plan.register_bundles,
                               (gpu.shared_bytes - plan.weights_at) / layer_bytes);
  plan.shared_bytes = plan.weights_at + plan.shared_bundles * layer_bytes;
  return plan.weights_at + layer_bytes <= gpu.shared_bytes;
}

// The rounds that a group takes are made equal, which may leave a set fewer than `most_rows`.
std::optional<ResidentPlan> lay_out(const Gpu& gpu, const Walk& walk, int units, int most_rows,
                                    int sets) {
  ResidentPlan plan{};
  plan.units = units;
  plan.sets = sets;
  plan.exact = is_exact_float(walk);
  const int output_tiles = units * (walk.backward ? 1 : 4) / kTileOutputs;
  plan.tiles = walk.backward ? lesser(output_tiles, 2) : 4;
  plan.output_warps = ceil_div(output_tiles, plan.tiles);
  if (divide_rows(gpu, walk, most_rows, plan) && divide_product(gpu, walk, plan)) return plan;
  return {};
}

double resident_cycles(const Walk& walk, const ResidentPlan& plan) {
  const double row_tiles = ceil_div(plan.rows, kTileRows);
  const double layer_bytes = plan.product_warps() * kBundleBytes;
  const int streamed = plan.warp_bundles - plan.register_bundles - plan.shared_bundles;
  const double multiplying = plan.warp_bundles * (plan.exact ? 450 : 100);
  const double reading = (plan.shared_bundles / 128.0 + streamed / 40.0) * layer_bytes;
  const double gathering =
      plan.members == 1 ? 0 : plan.output_warps * plan.chunks * plan.rows * 1.0;
  const double product = row_tiles * (500 + multiplying + reading) + gathering;
  const double cell = (400 + 250 * plan.pack) * (walk.dual ? 2 : 1) + (walk.layer_norm ? 5000 : 0);
  const double exchange = plan.members == 1 ? 0 : (walk.backward ? 300 : 600) + 6 * plan.members;
  const double latency = product + cell + exchange;
  const double phase = greater(latency, plan.sets * greater(product + 300, cell + 1200));
  return kStartCycles + plan.warp_bundles * layer_bytes / 10 +
         plan.rounds * (walk.steps + 1.0) * phase;
}

}  // namespace

double stepwise_cycles(const Gpu& gpu, const Walk& walk) {
  const double rows = static_cast<double>(walk.rows()) / walk.steps;
  const double weights = 4.0 * walk.hidden * walk.hidden * walk.directions;
  const double sums_per_cycle = size_of(walk.dtype) == 2                    ? 900
                                : walk.dtype == DType::float32 && walk.tf32 ? 260
                                                                            : 90;
  const double product = greater(weights * rows / (sums_per_cycle * gpu.multiprocessors),
                                 weights * size_of(walk.dtype) / 1800);
  const double gates = rows * walk.hidden * walk.directions / 40 + (walk.layer_norm ? 6000 : 0);
  // Called eagerly, a step waits for the host.
  return (walk.steps + 0.5) * greater(12000 + product + gates, 24000.0);
}

std::optional<ResidentPlan> plan_residence(const Gpu& gpu, const Walk& walk, double least) {
  if (walk.dtype == DType::float64 || walk.weight_hr != nullptr) return {};
  if ((walk.dual && walk.layer_norm) || !walk.is_compact()) return {};
  // The search takes microseconds.
  if (least < kStartCycles + walk.steps * kShortestPhase) return {};

  std::optional<ResidentPlan> best;
  const int most_units = lesser(kProductWarps * kTileOutputs, round_up(walk.hidden, kTileOutputs));
  for (int units = kTileOutputs; units <= most_units; units += kTileOutputs) {
    for (int sets = 1; sets <= 2; ++sets) {
      for (int rows = walk.widest_pack() * kCellThreads / units; rows > 0;) {
        const std::optional<ResidentPlan> plan = lay_out(gpu, walk, units, rows, sets);
        if (plan && resident_cycles(walk, *plan) < least) {
          least = resident_cycles(walk, *plan);
          best = plan;
        }
        if (plan) rows = plan->rows;
        rows = rows > kTileRows ? (rows - 1) / kTileRows * kTileRows : rows / 2;
      }
    }
  }
  return best;
}

}  // namespace torchops
