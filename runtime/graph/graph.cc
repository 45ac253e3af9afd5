#include "aliquot/runtime/graph.h"

#include <ostream>

namespace aliquot {

std::ostream& operator<<(std::ostream& out, const TensorType& type) {
  return out << type.dtype << type.shape << (type.layout == Layout::kBlocked ? " blocked" : "");
}

ValueId Graph::AddValue(std::string name) {
  values.push_back({.name = std::move(name)});
  return static_cast<ValueId>(values.size() - 1);
}

ValueId Graph::AddInput(std::string name, DType dtype, Shape shape) {
  inputs.push_back({.value = AddValue(std::move(name)), .dtype = dtype, .shape = std::move(shape)});
  return inputs.back().value;
}

ValueId Graph::AddConstant(Tensor tensor, std::string name) {
  const ValueId id =
      AddValue(name.empty() ? "constant_" + std::to_string(values.size()) : std::move(name));
  values[id].type = TensorType{tensor.dtype(), tensor.shape()};
  values[id].constant = std::move(tensor);
  return id;
}

ValueId Graph::AddNode(std::string op, std::vector<ValueId> inputs, Attributes attributes,
                       std::string name) {
  return AddNodeWithOutputs(1, std::move(op), std::move(inputs), std::move(attributes),
                            std::move(name))[0];
}

std::vector<ValueId> Graph::AddNodeWithOutputs(int count, std::string op,
                                               std::vector<ValueId> inputs, Attributes attributes,
                                               std::string name) {
  if (name.empty()) name = op + "_" + std::to_string(values.size());
  std::vector<ValueId> results;
  results.reserve(std::max(count, 0));
  for (int i = 0; i < count; ++i) {
    results.push_back(AddValue(i == 0 ? name : name + ":" + std::to_string(i)));
  }
  nodes.push_back(
      {std::move(op), std::move(inputs), results, std::move(attributes), std::move(name)});
  return results;
}

}  // namespace aliquot
