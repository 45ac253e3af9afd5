// A model's own functions, which the importer reads in the place of each call.
#pragma once

#include <deque>
#include <map>
#include <string>

#include "runtime/formats/onnx/proto_file.h"

namespace aliquot::internal {

// It points into the model.
class FunctionTable {
 public:
  struct Function {
    const onnx::FunctionProto* proto;
    std::deque<onnx::AttributeProto> defaults;
  };

  explicit FunctionTable(const onnx::ModelProto& model);

  // Null unless the node calls one.
  const Function* Find(const onnx::NodeProto& node) const;

 private:
  std::map<std::tuple<std::string, std::string, std::string>, Function> functions_;
};

// What the names and attributes inside a function stand for in one call.
class FunctionCall {
 public:
  // `outer` is the call that the node is in, if any. `prefix` is unique to this one.
  FunctionCall(const FunctionTable::Function& function, const onnx::NodeProto& node,
               const FunctionCall* outer, std::string prefix);

  const std::string& prefix() const { return prefix_; }
  std::string Rename(const std::string& name) const;
  // The attribute that has the value. Null if it refers to one that the call leaves out.
  const onnx::AttributeProto* Resolve(const onnx::AttributeProto& attribute) const;

 private:
  std::string prefix_;
  std::map<std::string, std::string> names_;
  std::map<std::string, const onnx::AttributeProto*> attributes_;
};

}  // namespace aliquot::internal
