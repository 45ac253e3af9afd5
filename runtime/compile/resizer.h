// Makes a program serve inputs of other sizes, without the passes and the search that made it.
//
// The journal is replayed, but only for nodes whose inputs have changed. What the passes decided
// stands while all that they read is the same. The order always stays. The sharing and the offsets
// stay while each tensor fits its room, and are decided again otherwise.
#pragma once

#include <span>
#include <vector>

#include "runtime/compile/compile.h"
#include "runtime/compile/feed_form.h"
#include "runtime/compile/journal.h"
#include "runtime/compile/plan_bytes.h"
#include "runtime/graph/prepare.h"

namespace aliquot::internal {

// For one thread at a time, and only while no step runs the program.
class Resizer {
 public:
  enum class Outcome : uint8_t {
    kResized,
    // After these two the program cannot run, until another call succeeds.
    kTooLarge,
    kUnlike,  // Planning from scratch will report any error in the shapes.
  };

  // `program` was made of `source` with `journal`. It must outlive the resizer.
  Resizer(Program& program, Journal journal, const Graph& source);

  // `forms` have types and contents where those had that the program was made for.
  Outcome Resize(std::span<const FeedForm> forms, const Context& context,
                 const Allowance& allowance);

  void Count(PlanBytes& bytes) const;

 private:
  // A node of the journal, of the program, or of both.
  struct Task {
    const Node* node = nullptr;
    Instruction* instruction = nullptr;
    bool defines = false;  // Its outputs. Otherwise it must agree with the node that does.
    bool folded = false;
  };

  void ListTasks(Journal& journal);
  void IndexTasks();
  void Touch(ValueId value);
  bool SetType(ValueId value, const TensorType& type);
  bool SetConstant(ValueId value, Tensor tensor, Layout layout);
  bool Redo(const Task& task, const Context& context);
  void Update(Instruction& instruction, PreparedNode prepared);
  bool KeepsPlace(const Instruction& old, const Instruction& next, size_t output);
  bool Fit(const Home& home, size_t before, size_t bytes);

  Program& program_;
  Graph& graph_;
  std::vector<ValueId> inputs_;
  SizeFacts facts_;
  std::deque<Node> removed_nodes_;
  std::vector<Task> tasks_;     // In an order in which they can run.
  std::vector<uint8_t> dirty_;  // By task.
  // The tasks to redo when value v changes are listeners_[first_listener_[v] ... [v + 1]).
  std::vector<int> first_listener_, listeners_;
  std::vector<bool> pinned_;   // By value.
  std::vector<size_t> rooms_;  // By region.
  bool placed_ = true;
};

}  // namespace aliquot::internal
