// The shape of a batch of binary trees, and the order in which a network visits it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace torchops {

constexpr int64_t kMostNodes = int64_t{1} << 30;

// Nodes are numbered leaves first, and children before their parents. Nothing here recurses.
class Topology {
 public:
  using Numbers = std::vector<int64_t>;

  // Throws std::invalid_argument, naming the node. Without `roots`, they are in their own order.
  Topology(int64_t leaves, Numbers children, Numbers labels, Numbers roots = {});

  // The chosen trees, numbered anew. `leaf_origin` receives each leaf's number here.
  Topology select(const Numbers& trees, Numbers& leaf_origin) const;

  // A row of ScheduleColumns for each inner node, sorted by height.
  std::vector<int32_t> schedule() const;

  int64_t leaves() const { return leaves_; }
  const Numbers& children() const { return children_; }
  const Numbers& labels() const { return labels_; }
  const Numbers& roots() const { return roots_; }

 private:
  int64_t leaves_;
  Numbers children_, labels_, roots_;
};

// Collects trees in post-order, before the number of leaves is known.
class TopologyBuilder {
 public:
  // Each returns a handle for the node.
  int64_t add_leaf(int64_t label);
  int64_t add_inner(int64_t label, int64_t left, int64_t right);
  void add_root(int64_t node) { roots_.push_back(node); }
  Topology finish();

 private:
  Topology::Numbers leaf_labels_, inner_labels_, children_, roots_;
};

// One bracketed tree per line. Throws std::invalid_argument, naming the line.
Topology parse_trees(const std::vector<std::string>& lines, std::vector<std::string>& words);

}  // namespace torchops
