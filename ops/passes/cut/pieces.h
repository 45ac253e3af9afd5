// _Pieces: a cut as a loop. Its bodies are the cut nodes at the size of one piece, so the plan does
// not grow with the number of pieces.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "aliquot/runtime/graph.h"

namespace aliquot::ops::cut {

// A tensor that the loop reads or writes along `axis`; or reads whole, if that is kWhole.
struct LoopPort {
  ValueId value;
  int axis;
};

// Pieces in a row that run one body. In the nth, port p starts at starts[p] + n × steps[p].
struct PieceRun {
  // Settled. Its inputs and outputs are the ports', at a piece's size, and then what each piece
  // keeps for the next.
  std::shared_ptr<const Graph> body;
  int64_t count = 0;
  Ints starts, steps;  // For the inputs, and then the outputs.
};

// A piece is a view where it is one run of bytes, and is otherwise copied.
Node MakeLoop(const Graph& graph, const std::vector<LoopPort>& inputs,
              const std::vector<LoopPort>& outputs, const std::vector<PieceRun>& runs,
              std::string name, std::string description);

// Builds a body from parts of a graph.
class BodyBuilder {
 public:
  explicit BodyBuilder(const Graph& outer) : outer_(outer) {}

  Graph& body() { return body_; }
  // The type of an outer value with this size along `axis`.
  TensorType PieceType(ValueId value, int axis, int64_t size) const;
  ValueId AddInput(ValueId value, TensorType type);
  ValueId AddValue(ValueId value);  // An outer constant, or else a value of that name.
  ValueId AddEmpty(TensorType type);

 private:
  const Graph& outer_;
  Graph body_;
};

}  // namespace aliquot::ops::cut
