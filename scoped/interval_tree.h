// A set of byte ranges, which may overlap, that finds those overlapping a range in logarithmic
// time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace aliquot::internal {

// The range [begin, end). Derive from it to put an object in a tree.
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;
  // The tree's own.
  int64_t subtree_end = 0;
  Interval* left = nullptr;
  Interval* right = nullptr;
};

// A treap that allocates nothing and owns nothing. An interval is in one tree at most, and does not
// move or change while it is. Not thread-safe.
class IntervalTree {
 public:
  void Insert(Interval* interval) { root_ = Insert(root_, interval); }
  void Erase(Interval* interval) { root_ = Erase(root_, interval); }

  // The first interval, in order of `begin`, that overlaps [begin, end) and satisfies `accept`.
  template <typename Accept>
  Interval* Find(int64_t begin, int64_t end, Accept&& accept) const {
    return Find(root_, begin, end, accept);
  }
  bool Overlaps(int64_t begin, int64_t end, const Interval* except = nullptr) const {
    return Find(begin, end, [except](const Interval& other) { return &other != except; }) !=
           nullptr;
  }

  // Calls `visit(begin, end)` for each piece of the range that no interval covers.
  template <typename Visit>
  void ForEachGap(int64_t begin, int64_t end, Visit&& visit) const {
    int64_t covered = begin;
    Find(begin, end, [&](const Interval& other) {
      if (other.begin > covered) visit(covered, other.begin);
      covered = std::max(covered, other.end);
      return covered >= end;
    });
    if (covered < end) visit(covered, end);
  }

 private:
  static uint64_t Priority(const Interval* node) {
    const uint64_t mixed = reinterpret_cast<uintptr_t>(node) * 0x9E3779B97F4A7C15ULL;
    return (mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93ULL;
  }
  static bool Before(const Interval* a, const Interval* b) {
    return a->begin != b->begin ? a->begin < b->begin : std::less<>()(a, b);
  }
  static Interval* Update(Interval* node) {
    node->subtree_end = node->end;
    for (const Interval* child : {node->left, node->right}) {
      if (child != nullptr) node->subtree_end = std::max(node->subtree_end, child->subtree_end);
    }
    return node;
  }

  // Parts `tree` into the nodes before `key` and the others.
  static void Split(Interval* tree, const Interval* key, Interval*& before, Interval*& after) {
    if (tree == nullptr) {
      before = after = nullptr;
      return;
    }
    if (Before(tree, key)) {
      before = tree;
      Split(tree->right, key, tree->right, after);
    } else {
      after = tree;
      Split(tree->left, key, before, tree->left);
    }
    Update(tree);
  }
  static Interval* Merge(Interval* before, Interval* after) {
    if (before == nullptr) return after;
    if (after == nullptr) return before;
    if (Priority(before) > Priority(after)) {
      before->right = Merge(before->right, after);
      return Update(before);
    }
    after->left = Merge(before, after->left);
    return Update(after);
  }
  static Interval* Insert(Interval* tree, Interval* node) {
    if (tree == nullptr || Priority(node) > Priority(tree)) {
      Split(tree, node, node->left, node->right);
      return Update(node);
    }
    Interval*& side = Before(node, tree) ? tree->left : tree->right;
    side = Insert(side, node);
    return Update(tree);
  }
  static Interval* Erase(Interval* tree, Interval* node) {
    if (tree == node) return Merge(node->left, node->right);
    Interval*& side = Before(node, tree) ? tree->left : tree->right;
    side = Erase(side, node);
    return Update(tree);
  }
  template <typename Accept>
  static Interval* Find(Interval* tree, int64_t begin, int64_t end, Accept& accept) {
    for (; tree != nullptr && tree->subtree_end > begin; tree = tree->right) {
      if (Interval* found = Find(tree->left, begin, end, accept)) return found;
      if (tree->begin >= end) return nullptr;
      if (tree->end > begin && accept(*tree)) return tree;
    }
    return nullptr;
  }

  Interval* root_ = nullptr;
};

}  // namespace aliquot::internal
