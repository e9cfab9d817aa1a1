#include "trees/topology.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "trees/schedule.h"

namespace torchops {
namespace {

[[noreturn]] void refuse(int64_t node, const std::string& problem) {
  throw std::invalid_argument("Forest: node " + std::to_string(node) + " " + problem);
}

}  // namespace

Topology::Topology(int64_t leaves, Numbers children, Numbers labels, Numbers roots)
    : leaves_(leaves),
      children_(std::move(children)),
      labels_(std::move(labels)),
      roots_(std::move(roots)) {
  const auto inner = static_cast<int64_t>(children_.size() / 2);
  if (leaves < 0 || leaves > kMostNodes - inner) {
    throw std::invalid_argument("Forest: expected num_leaves of at least 0, and at most " +
                                std::to_string(kMostNodes) + " nodes, but got " +
                                std::to_string(leaves) + " leaves");
  }
  const int64_t nodes = leaves + inner;
  std::vector<bool> has_parent(nodes);
  for (int64_t i = 0; i < 2 * inner; ++i) {
    const int64_t node = leaves + i / 2;
    const int64_t child = children_[i];
    const auto named = [&] { return "has the child " + std::to_string(child); };
    if (child < 0 || child >= nodes)
      refuse(node, named() + ", which is out of range for " + std::to_string(nodes) + " nodes");
    if (child >= node)
      refuse(node, named() + ", which does not come before it: a cycle, or a wrong order");
    if (has_parent[child]) refuse(node, named() + ", which already has a parent");
    has_parent[child] = true;
  }
  labels_.resize(nodes, -1);
  if (roots_.empty()) {
    for (int64_t node = 0; node < nodes; ++node) {
      if (!has_parent[node]) roots_.push_back(node);
    }
  }
  for (const int64_t root : roots_) {
    if (root < 0 || root >= nodes || has_parent[root]) refuse(root, "is not a root");
  }
}

Topology Topology::select(const Numbers& trees, Numbers& leaf_origin) const {
  const auto count = static_cast<int64_t>(roots_.size());
  TopologyBuilder builder;
  Numbers pending;  // nodes to visit, and as ~node those whose children are done
  Numbers done;
  for (const int64_t tree : trees) {
    if (tree < -count || tree >= count) {
      throw std::out_of_range("Forest.select: expected trees below " + std::to_string(count) +
                              ", but got " + std::to_string(tree));
    }
    pending.push_back(roots_[tree < 0 ? tree + count : tree]);
    while (!pending.empty()) {
      const int64_t node = pending.back();
      pending.pop_back();
      if (node < 0) {
        const int64_t right = done.back();
        done.pop_back();
        done.back() = builder.add_inner(labels_[~node], done.back(), right);
      } else if (node < leaves_) {
        leaf_origin.push_back(node);
        done.push_back(builder.add_leaf(labels_[node]));
      } else {
        pending.insert(pending.end(), {~node, children_[2 * (node - leaves_) + 1],
                                       children_[2 * (node - leaves_)]});
      }
    }
    builder.add_root(done.back());
    done.clear();
  }
  return builder.finish();
}

std::vector<int32_t> Topology::schedule() const {
  const auto inner = static_cast<int64_t>(children_.size() / 2);
  std::vector<int32_t> heights(leaves_ + inner);
  std::vector<int32_t> ends(1);  // of each height's rows
  for (int64_t i = 0; i < inner; ++i) {
    const int32_t height = heights[leaves_ + i] =
        std::max(heights[children_[2 * i]], heights[children_[2 * i + 1]]) + 1;
    ends.resize(std::max<size_t>(ends.size(), height + 1));
    ++ends[height];
  }
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<int32_t> next = ends;
  std::vector<int32_t> rows(inner * kScheduleColumns);
  for (int64_t i = 0; i < inner; ++i) {
    const int32_t height = heights[leaves_ + i];
    int32_t* row = &rows[int64_t{next[height - 1]++} * kScheduleColumns];
    row[kLeftChild] = static_cast<int32_t>(children_[2 * i]);
    row[kRightChild] = static_cast<int32_t>(children_[2 * i + 1]);
    row[kOwnNode] = static_cast<int32_t>(leaves_ + i);
    row[kLevelBegin] = ends[height - 1];
    row[kLevelEnd] = ends[height];
  }
  return rows;
}

int64_t TopologyBuilder::add_leaf(int64_t label) {
  leaf_labels_.push_back(label);
  return static_cast<int64_t>(leaf_labels_.size()) - 1;
}

int64_t TopologyBuilder::add_inner(int64_t label, int64_t left, int64_t right) {
  inner_labels_.push_back(label);
  children_.insert(children_.end(), {left, right});
  return -static_cast<int64_t>(inner_labels_.size());
}

Topology TopologyBuilder::finish() {
  const auto leaves = static_cast<int64_t>(leaf_labels_.size());
  for (Topology::Numbers* handles : {&children_, &roots_}) {
    for (int64_t& handle : *handles) handle = handle >= 0 ? handle : leaves + ~handle;
  }
  leaf_labels_.insert(leaf_labels_.end(), inner_labels_.begin(), inner_labels_.end());
  return {leaves, std::move(children_), std::move(leaf_labels_), std::move(roots_)};
}

}  // namespace torchops
