#include "runtime/formats/onnx/survey.h"

#include <algorithm>

#include <absl/functional/function_ref.h>

#include "aliquot/allocator/status.h"
#include "runtime/formats/model_file.h"
#include "runtime/graph/missing_ops.h"

namespace aliquot::internal {
namespace {

using NodeList = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

void ForEachNode(const NodeList& nodes, absl::FunctionRef<void(const onnx::NodeProto&)> visit) {
  for (const onnx::NodeProto& node : nodes) {
    visit(node);
    for (const onnx::AttributeProto& attribute : node.attribute())
      ForEachNode(attribute.g().node(), visit);
  }
}

bool ReadsAsWeights(const onnx::NodeProto& node, int input) {
  const auto is_plain = [](const onnx::AttributeProto& attribute) {
    if (attribute.name() == "alpha" || attribute.name() == "beta") return attribute.f() == 1;
    return attribute.name() != "axis" || attribute.i() == 0;
  };
  const std::string op = OpName(node);
  return (input == 1 ? op == "MatMul" || op == "Gemm" : input == 0 && op == "Gather") &&
         std::ranges::all_of(node.attribute(), is_plain);
}

// Says that the tensors whose data was left in the file have it elsewhere.
void DisownData(onnx::GraphProto& graph) {
  const auto disown = [](onnx::TensorProto& tensor) {
    const bool has_data =
        tensor.has_raw_data() || tensor.float_data_size() + tensor.double_data_size() +
                                         tensor.int32_data_size() + tensor.int64_data_size() +
                                         tensor.uint64_data_size() + tensor.string_data_size() >
                                     0;
    if (has_data || std::ranges::count(tensor.dims(), 0) > 0) return;
    tensor.set_data_location(onnx::TensorProto::EXTERNAL);
    tensor.clear_external_data();
    onnx::StringStringEntryProto& entry = *tensor.add_external_data();
    entry.set_key("location");
    entry.set_value("#");  // To ONNX's checker, that names no file.
  };
  for (onnx::TensorProto& tensor : *graph.mutable_initializer()) disown(tensor);
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) disown(*attribute.mutable_t());
      if (attribute.has_g()) DisownData(*attribute.mutable_g());
    }
  }
}

}  // namespace

std::string OpName(const onnx::NodeProto& node) {
  return IsOnnxDomain(node.domain()) ? node.op_type() : node.domain() + "." + node.op_type();
}

std::set<std::string> MissingOps(const onnx::ModelProto& model) {
  std::set<std::string> missing;
  const auto note = [&](const onnx::NodeProto& node) {
    const std::string op = OpName(node);
    if (op != "Constant" && op != "Upsample" && IsMissingOp(op)) missing.insert(op);
  };
  ForEachNode(model.graph().node(), note);
  for (const onnx::FunctionProto& function : model.functions()) ForEachNode(function.node(), note);
  for (const onnx::FunctionProto& function : model.functions()) {
    missing.erase(IsOnnxDomain(function.domain()) ? function.name()
                                                  : function.domain() + "." + function.name());
  }
  return missing;
}

WeightUses::WeightUses(const onnx::GraphProto& graph) {
  std::set<std::string_view> others;
  std::multimap<std::string_view, std::string_view>
      turned;  // From a Transpose's input to its output.
  const auto note_outputs = [&](const onnx::GraphProto& each) {
    for (const onnx::ValueInfoProto& output : each.output()) others.insert(output.name());
  };
  note_outputs(graph);
  ForEachNode(graph.node(), [&](const onnx::NodeProto& node) {
    for (const onnx::AttributeProto& attribute : node.attribute()) note_outputs(attribute.g());
    if (node.op_type() == "MatMul" && node.input_size() == 2) factors.insert(node.input(1));
    if (OpName(node) == "Transpose" && node.input_size() == 1 && node.output_size() == 1) {
      turned.emplace(node.input(0), node.output(0));
      return;
    }
    for (int i = 0; i < node.input_size(); ++i)
      (ReadsAsWeights(node, i) ? narrowable : others).insert(node.input(i));
  });
  std::set<std::string_view> through_turns;
  for (const auto& [source, result] : turned) {
    const bool is_weights =
        narrowable.contains(result) && !others.contains(result) && !turned.contains(result);
    (is_weights ? through_turns : others).insert(source);
  }
  narrowable.merge(through_turns);
  for (const std::string_view name : others) narrowable.erase(name);
}

absl::StatusOr<std::set<std::string>> DefaultsAmong(ModelSource& source,
                                                    const std::vector<std::string>& feeds) {
  std::set<std::string> fed;
  if (feeds.empty()) return fed;
  onnx::ModelProto model;
  ALIQUOT_RETURN_IF_ERROR(ProtoFile(source).Parse(model));
  for (const onnx::TensorProto& tensor : model.graph().initializer()) {
    if (std::ranges::count(feeds, tensor.name()) > 0) fed.insert(tensor.name());
  }
  return fed;
}

absl::StatusOr<std::string> OutlineOnnxModel(ModelSource& source) {
  onnx::ModelProto model;
  ALIQUOT_RETURN_IF_ERROR(ProtoFile(source).Parse(model));
  DisownData(*model.mutable_graph());
  return model.SerializeAsString();
}

absl::Status CheckOnnxOps(ModelSource& source) {
  onnx::ModelProto model;
  ALIQUOT_RETURN_IF_ERROR(ProtoFile(source).Parse(model));
  if (!model.has_graph()) return Invalid("it is not an ONNX model");
  return RefuseOps(MissingOps(model));
}

}  // namespace aliquot::internal
