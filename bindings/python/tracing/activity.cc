#include "bindings/python/tracing/activity.h"

#include <algorithm>

#include "bindings/python/stacks.h"
#include "bindings/python/tracing/tracer.h"

namespace aliquot::python {
namespace {

using internal::trace::Pass;
using internal::trace::Role;

// The engine wraps each node in a call of this name, which also sums the node's results.
constexpr std::string_view kEvaluatesNode = "autograd::engine::evaluate_function: ";
constexpr std::string_view kAccumulatesGradient = "AccumulateGrad";

// Custom autograd functions and compiled regions are reported too, but have no namespace.
bool IsOperator(std::string_view name) { return name.find("::") != std::string_view::npos; }

// `stack`, `contiguous`, `to` and a `reshape` that copies all come down to these.
bool IsCopyingOp(std::string_view name) {
  return name == "aten::cat" || name == "aten::clone" || name == "aten::_to_copy" ||
         name == "aten::stack";
}

// An optimizer's state is named once its step is over, but a first step is where memory runs out.
bool MakesOptimizerState(std::string_view op) {
  if (op == "aten::zeros_like" || op == "aten::full_like") return true;
  if (op != "aten::clone") return false;
  const Stack stack = CurrentStack(internal::trace::kMaxStackDepth);
  return !stack.empty() && stack[0].function.ends_with("_sgd");  // Its momentum.
}

}  // namespace

// Remembers the latest nodes of all threads, since a backward pass may run on another.
class Activity::Causes {
 public:
  static Causes& Get() {
    static auto* const causes = new Causes;
    return *causes;
  }

  void Set(NodeNumber node, const Cause& cause) {
    const internal::Lock lock(mutex_);
    SlotOf(node) = {node, cause};
  }

  Cause Find(NodeNumber node) {
    const internal::Lock lock(mutex_);
    const auto& [owner, cause] = SlotOf(node);
    return owner.thread == node.thread && owner.number == node.number ? cause : Cause();
  }

 private:
  using Slot = std::pair<NodeNumber, Cause>;

  // A thread numbers its nodes in turn, so they follow one another round the ring.
  Slot& SlotOf(NodeNumber node) ALIQUOT_REQUIRES(mutex_) {
    constexpr uint64_t kThreadStride = 40'503;
    return ring_[(node.thread * kThreadStride + node.number) % ring_.size()];
  }

  internal::ForkSafeMutex mutex_;
  std::array<Slot, size_t{1} << 16> ring_ ALIQUOT_GUARDED_BY(mutex_) = {};
};

Activity& Activity::OfThisThread() {
  // A tensor may be freed after the thread's own destructors have run. It then gets a new one.
  thread_local Activity* activity = nullptr;
  if (activity == nullptr) {
    struct Cleanup {
      ~Cleanup() { delete std::exchange(activity, nullptr); }
    };
    thread_local const Cleanup cleanup;
    activity = new Activity;
  }
  return *activity;
}

const ObserverTable& Activity::Table() {
  static constexpr ObserverTable kTable = {
      [](const char* name, NodeNumber next) { return OfThisThread().BeginOp(name, next); },
      [](const char* name, const ObservedOutput* outputs, size_t count) {
        return OfThisThread().EndOp(name, {outputs, count});
      },
      [](NodeNumber node) { OfThisThread().BeginNode(node); },
      []() -> const void* { return CurrentLine(); },
      [](const void* block, size_t viewed_bytes, const void* line) {
        Tracer::Latest()->Pin(block, viewed_bytes, static_cast<const StackFrame*>(line));
      }};
  return kTable;
}

bool Activity::EnterModule(std::string_view path) {
  const bool begins_pass = modules_.empty() && nodes_.empty();
  modules_.push_back(path);
  if (begins_pass) Tracer::Latest()->BeginStepIfDue();
  return begins_pass;
}

void Activity::LeaveModule() {
  if (!modules_.empty()) modules_.pop_back();
}

Pass Activity::pass() const {
  if (!modules_.empty()) return Pass::kForward;
  if (!nodes_.empty()) return Pass::kBackward;
  return optimizing_ ? Pass::kOptimizer : Pass::kNone;
}

internal::trace::Entry Activity::NewEntry() {
  const bool is_state = pass() == Pass::kOptimizer && MakesOptimizerState(op_);
  internal::trace::Entry entry{.event = {.op = op_},
                               .stack = CurrentStack(internal::trace::kMaxStackDepth),
                               .role = Role::kTemporary,
                               .pass = pass()};
  // Within an op it is scratch, until it turns out to outlive the op.
  if (op_depth_ == 0 && entry.pass == Pass::kNone) entry.role = Role::kOther;
  if (op_depth_ == 0 && entry.pass == Pass::kForward) entry.role = Role::kActivation;
  if (is_state) entry.role = Role::kOptimizer;
  if (entry.pass == Pass::kForward) entry.module = modules_.back();
  if (entry.pass != Pass::kBackward) return entry;
  const Node& node = nodes_.back();
  entry.event.node = node.name;
  entry.module = node.cause.module;
  if (node.cause.line != nullptr) {
    // As if `backward()` had called the line that made the node.
    stack_.assign(1, *node.cause.line);
    stack_.insert(stack_.end(), entry.stack.begin(), entry.stack.end());
    entry.stack = stack_;
  }
  return entry;
}

void Activity::Allocated(const void* block, size_t bytes) {
  if (op_depth_ > 0) fresh_[block] = {.bytes = bytes};
}

bool Activity::BeginOp(std::string_view name, NodeNumber next_node) {
  if (name.starts_with(kEvaluatesNode)) {
    name.remove_prefix(kEvaluatesNode.size());
    nodes_.push_back({name.ends_with(kAccumulatesGradient) ? kAccumulatesGradient : name});
    Tracer::Latest()->BeginStepIfDue();
    return false;
  }
  if (op_depth_ == 0) op_line_.reset();
  if (next_node.number >= 0 && pass() != Pass::kBackward) {
    // An op that makes no node passes its number on, and is overwritten by the one that does.
    if (!op_line_) op_line_ = CurrentLine();
    Causes::Get().Set(next_node, {modules_.empty() ? "" : modules_.back(), *op_line_});
  }
  if (!IsOperator(name) || op_depth_++ > 0) return false;
  op_ = name;
  return true;
}

bool Activity::EndOp(std::string_view name, std::span<const ObservedOutput> outputs) {
  if (name.starts_with(kEvaluatesNode)) {
    if (!nodes_.empty()) nodes_.pop_back();
    return false;
  }
  if (!IsOperator(name) || op_depth_ == 0) return false;
  for (const ObservedOutput& output : outputs) NoteResult(name, output);
  if (--op_depth_ > 0) return false;
  DescribeSurvivors(outputs);
  op_ = {};
  return true;
}

void Activity::BeginNode(NodeNumber node) {
  if (!nodes_.empty() && node.number >= 0) nodes_.back().cause = Causes::Get().Find(node);
}

// The observer is not given inputs. The source of a `contiguous` is taken to be the latest view of
// the same shape that was not contiguous.
const void*& Activity::LastStridedLike(const ObservedOutput& output) {
  size_t hash = output.bytes;
  for (const int64_t extent : std::span(output.shape, output.rank)) hash = hash * 31 + extent;
  return last_strided_[hash % last_strided_.size()];
}

void Activity::NoteResult(std::string_view op, const ObservedOutput& output) {
  if (!output.is_contiguous) LastStridedLike(output) = output.block;
  const auto found = fresh_.find(output.block);
  if (found == fresh_.end() || found->second.bytes != output.bytes) return;
  Fresh& fresh = found->second;
  // Within an op, views of every shape come and go. Those that count made the block or return it.
  if (fresh.shape.empty() || op_depth_ == 1 || IsCopyingOp(op)) {
    fresh.dtype = output.dtype;
    fresh.shape.assign(output.shape, output.shape + output.rank);
  }
  // Ops convert their scalar arguments with `to`.
  if (!IsCopyingOp(op) || output.rank == 0 || std::exchange(fresh.is_copy, true)) return;
  internal::trace::Entry entry = NewEntry();
  entry.tag = internal::trace::TagOf(EventKind::kCopy);
  entry.event.dtype = fresh.dtype;
  entry.event.shape = fresh.shape;
  entry.event.address = output.block;
  entry.event.bytes = output.bytes;
  if (op_ == "aten::contiguous") entry.event.source = LastStridedLike(output);
  Tracer::Latest()->Record(entry);
}

void Activity::DescribeSurvivors(std::span<const ObservedOutput> outputs) {
  Tracer& tracer = *Tracer::Latest();
  Pass now = pass();
  if (now == Pass::kBackward && nodes_.back().name == kAccumulatesGradient) {
    // It detaches a block that an earlier node made, or else copies it.
    for (const ObservedOutput& output : outputs) {
      if (op_ != "aten::detach" && !fresh_.contains(output.block)) continue;
      fresh_.erase(output.block);
      tracer.Record({.tag = internal::trace::Tag::kDescribe,
                     .event = {.dtype = output.dtype,
                               .shape = {output.shape, output.rank},
                               .address = output.block},
                     .role = Role::kGradient});
    }
  }
  if (fresh_.empty()) return;
  if (now != Pass::kBackward && std::ranges::any_of(outputs, &ObservedOutput::has_graph)) {
    now = Pass::kForwardWithGraph;
    tracer.BeginStepIfDue();
  }
  const bool is_forward = now == Pass::kForward || now == Pass::kForwardWithGraph;
  const Role role = is_forward                                            ? Role::kActivation
                    : now == Pass::kNone                                  ? Role::kOther
                    : now == Pass::kOptimizer && MakesOptimizerState(op_) ? Role::kOptimizer
                                                                          : Role::kTemporary;
  for (const auto& [block, fresh] : fresh_) {
    tracer.Record({.tag = internal::trace::Tag::kDescribe,
                   .event = {.dtype = fresh.dtype, .shape = fresh.shape, .address = block},
                   .role = role,
                   .pass = now});
  }
  fresh_.clear();
}

}  // namespace aliquot::python
