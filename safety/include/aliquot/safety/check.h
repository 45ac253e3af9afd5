// Is the sharing in a model safe?
//
//   CheckReport report = *CheckSharing(model, feeds);
//   for (const Finding& finding : report.findings) std::cerr << finding << '\n';
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

#include "aliquot/runtime/model.h"

namespace aliquot {

// The ways in which sharing memory changes a result.
enum class Hazard : uint8_t {
  kOverwritesOwnInput,  // A node overwrites what it has yet to read.
  kOverwritesAlias,     // A write in place reaches a reader through a view or a join.
  kRecycledWhileLive,   // Bytes are handed out again while they are still to be read.
  kOutsideSlot,         // A range is not the dense, aligned run that a kernel keeps to.
  kWrongOwner,          // A feed or a constant is written, or an output is not the caller's own.
  kSlotNotWritten,      // A producer leaves its place, or part of it, unwritten.
  kWrongPlace,          // A part or a view is bound to the wrong offset.
  kTooSmall,            // The reused bytes do not fit the result.
  kStaleShapes,         // The plan was made for other shapes.
  kEmptyPart,           // An empty tensor is given room, or its address is used.
  kUnordered,           // The reuse is safe only in another order.
  kResultDiffers,       // A result changes with sharing, though the node does not work in place.
  kTensorFlowWiring,    // TensorFlow would run a hand-wired scope or reservation wrongly.
  kReadsPastInput,      // A result depends on the bytes before or after an input.
  kWrongPass,           // A pass changes a result by more than rounding.
};

// A name that does not change, such as "overwrites-alias".
std::string_view NameOf(Hazard hazard);

// Names that do not apply are empty.
struct Finding {
  Hazard hazard{};
  std::string node;  // The one at fault.
  std::string op;
  std::string tensor;  // What it makes.
  std::string victim;  // The tensor whose bytes are wrong; it may be `tensor` itself.
  int64_t begin = 0;   // Those bytes, from the start of `victim`, or else of `tensor`.
  int64_t end = 0;
  std::string reader;  // The node that reads them wrong, or "the caller".
  std::string cause;   // A clause with the node as its subject.
  std::string pass;    // The one that is wrong.
};

// A few indented lines, with no newline at the end.
std::ostream& operator<<(std::ostream& out, const Finding& finding);

inline constexpr size_t kMaxFindings = 100;

struct CheckReport {
  std::vector<Finding> findings;  // At most kMaxFindings.
  int64_t nodes = 0;              // After fusion and cuts.
  int64_t reads_proved = 0;
  int64_t unplanned_nodes = 0;   // Their shapes depend on values, so only the runs check them.
  int64_t tensors_compared = 0;  // Zero if the plan is faulty, since it is then not run.
  int64_t passes_compared = 0;   // Zero after other findings, or if a user's op has side effects.
  // The outputs differ from those of the graph as written, though each node agrees within rounding.
  bool rounding_is_amplified = false;
};

// Proves that in the plan for these feeds each read sees the write that it should. Then runs the
// model with its sharing and with none, compares every node's outputs bit for bit, and checks that
// each kernel wrote all of its outputs and nothing else. Last, it compares the results with and
// without the passes that see shapes, and names the first pass and node at which they part.
//
// Kernels run four to six times, and more if something is wrong. No other thread may use the model
// meanwhile. Fails if the feeds are wrong, memory runs out, or a kernel returns an error.
absl::StatusOr<CheckReport> CheckSharing(const Model& model, const Feeds& feeds);

// The same, with the passes that run at load too. `written` is the graph that the model was made
// of.
absl::StatusOr<CheckReport> CheckSharing(const Model& model, const Feeds& feeds, Graph written);

// Finds the scopes and reservations of an imported GraphDef that TensorFlow would run wrongly,
// refuse or crash on, though aliquot may cope. Fails if the graph is malformed.
absl::StatusOr<std::vector<Finding>> CheckTensorFlowWiring(Graph graph);

}  // namespace aliquot
