#include "aliquot/runtime/onnx/import.h"

#include <set>
#include <unordered_map>

#include <absl/strings/str_join.h>

#include "aliquot/runtime/kernel.h"
#include "runtime/formats/model_file.h"
#include "runtime/formats/onnx/proto_file.h"
#include "runtime/formats/onnx/upgrade.h"
#include "runtime/formats/wrong_file.h"
#include "runtime/graph/missing_ops.h"
#include "runtime/graph/normalize.h"

namespace aliquot {
namespace {

using internal::ProtoFile;
using onnx::AttributeProto;

// Before this version of the format, every initializer had to be listed as an input.
constexpr int kIrWithDefaults = 4;
// An initializer larger than this is a weight, even if it is listed as an input.
constexpr size_t kMaxDefaultBytes = 4096;

bool IsOnnxDomain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

std::string OpName(const onnx::NodeProto& node) {
  return IsOnnxDomain(node.domain()) ? node.op_type() : node.domain() + "." + node.op_type();
}

void ReadShape(const onnx::TypeProto::Tensor& type, std::optional<Shape>& shape,
               std::vector<std::string>& dim_names) {
  if (type.has_shape()) shape.emplace();
  for (const onnx::TensorShapeProto::Dimension& dim : type.shape().dim()) {
    const bool fixed = dim.has_dim_value() && dim.dim_value() >= 0;
    shape->push_back(fixed ? dim.dim_value() : kAnyDim);
    // Some exporters call every free dimension "?", which does not make them equal.
    dim_names.push_back(dim.dim_param() == "?" ? "" : dim.dim_param());
  }
}

// The value of a Constant node, from its one attribute.
absl::StatusOr<Tensor> ConstantValue(const Node& node) {
  if (!node.inputs.empty() || node.outputs.size() != 1 ||
      node.attributes.end() - node.attributes.begin() != 1) {
    return Invalid("it needs no input, one output and one attribute");
  }
  const auto& [name, value] = *node.attributes.begin();
  if (const auto* tensor = std::get_if<Tensor>(&value); tensor && name == "value") return *tensor;
  if (const auto* one = std::get_if<float>(&value); one && name == "value_float") {
    return Tensor::FromValues<float>({}, {*one});
  }
  if (const auto* one = std::get_if<int64_t>(&value); one && name == "value_int") {
    return Tensor::FromValues<int64_t>({}, {*one});
  }
  if (const auto* list = std::get_if<Floats>(&value); list && name == "value_floats") {
    return Tensor::FromValues({std::ssize(*list)}, *list);
  }
  if (const auto* list = std::get_if<Ints>(&value); list && name == "value_ints") {
    return Tensor::FromValues({std::ssize(*list)}, *list);
  }
  return Unsupported("the attribute '", name, "' is not supported");
}

// The names by which products multiply, in bodies too, and which need not be constants while the
// graph is read, as the defaults of inputs do.
std::set<std::string_view> PlainFactors(const onnx::GraphProto& graph) {
  std::set<std::string_view> names;
  for (const onnx::NodeProto& node : graph.node()) {
    for (const AttributeProto& attribute : node.attribute()) {
      if (attribute.has_g()) names.merge(PlainFactors(attribute.g()));
    }
    if (node.op_type() == "MatMul" && node.input_size() == 2) names.insert(node.input(1));
  }
  for (const onnx::ValueInfoProto& input : graph.input()) names.erase(input.name());
  names.erase("");
  return names;
}

class Importer {
 public:
  Importer(ProtoFile& file, const onnx::ModelProto& model, int opset = 0, int depth = 0)
      : file_(file), model_(model), opset_(opset), depth_(depth) {}

  absl::StatusOr<Graph> Import() && {
    if (!model_.has_graph()) return Invalid("it is not an ONNX model, or it is truncated");
    ALIQUOT_RETURN_IF_ERROR(ReadOpset());
    ALIQUOT_RETURN_IF_ERROR(ReadGraph(model_.graph()));
    return std::move(graph_);
  }

 private:
  absl::Status ReadGraph(const onnx::GraphProto& source) {
    if (source.sparse_initializer_size() > 0) {
      return Unsupported("sparse initializers are not supported");
    }
    const std::set<std::string_view> factors = PlainFactors(source);
    for (const onnx::TensorProto& tensor : source.initializer()) {
      ALIQUOT_RETURN_IF_ERROR(Annotate(AddInitializer(tensor, factors.contains(tensor.name())),
                                       "initializer '", tensor.name(), "'"));
    }
    const bool has_defaults = depth_ == 0 && InputsHaveDefaults();
    for (const onnx::ValueInfoProto& input : source.input()) {
      if (!has_defaults && IsConstant(input.name())) continue;
      ALIQUOT_RETURN_IF_ERROR(Annotate(AddInput(input), "input '", input.name(), "'"));
    }
    for (const onnx::NodeProto& node : source.node()) {
      const std::string& name =
          node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name();
      if (const absl::Status status = AddNode(node, name); !status.ok()) {
        return Annotate(status, "node '", name, "' (", OpName(node), ")");
      }
    }
    for (const onnx::ValueInfoProto& output : source.output()) {
      if (output.name().empty()) return Invalid("an output has no name");
      graph_.outputs.push_back(Id(output.name()));
    }
    return absl::OkStatus();
  }

  absl::Status ReadOpset() {
    if (model_.opset_import_size() == 0) return Invalid("it names no opset, or it is truncated");
    for (const onnx::OperatorSetIdProto& opset : model_.opset_import()) {
      if (!IsOnnxDomain(opset.domain())) continue;
      if (opset.version() < 1 || opset.version() > internal::kNewestOpset) {
        return Unsupported("opset ", opset.version(), " is not supported: the newest is ",
                           internal::kNewestOpset);
      }
      opset_ = static_cast<int>(opset.version());
    }
    return absl::OkStatus();
  }

  ValueId Id(const std::string& name) {
    if (name.empty()) return kNoValue;
    const auto [entry, is_new] = ids_.try_emplace(name);
    if (is_new) entry->second = graph_.AddValue(name);
    return entry->second;
  }

  bool IsConstant(const std::string& name) {
    const ValueId id = Id(name);
    return id != kNoValue && graph_.values[id].constant;
  }

  absl::Status Define(ValueId id, absl::StatusOr<Tensor> tensor) {
    ALIQUOT_RETURN_IF_ERROR(tensor.status());
    if (id == kNoValue) return Invalid("its value has no name");
    Value& value = graph_.values[id];
    if (value.constant) return Invalid("'", value.name, "' is defined twice");
    value.type = TensorType{tensor->dtype(), tensor->shape()};
    value.constant = *std::move(tensor);
    return absl::OkStatus();
  }

  // Some exporters write a tied table a second time, transposed. That one is never read in.
  absl::Status AddInitializer(const onnx::TensorProto& proto, bool may_transpose) {
    bool transposed = false;
    ALIQUOT_ASSIGN_OR_RETURN(
        Tensor tensor, file_.Load(proto, {.transposed = may_transpose ? &transposed : nullptr}));
    const ValueId id = Id(proto.name());
    if (!transposed) return Define(id, std::move(tensor));
    graph_.nodes.push_back({.op = "Transpose",
                            .inputs = {graph_.AddConstant(std::move(tensor))},
                            .outputs = {id},
                            .name = proto.name()});
    return absl::OkStatus();
  }

  // An initializer that is also an input is that input's default. Some exporters list every weight
  // that way, though, and weights have to be constants to be folded and packed.
  bool InputsHaveDefaults() {
    const auto is_weight = [&](const onnx::ValueInfoProto& input) {
      return IsConstant(input.name()) &&
             graph_.values[Id(input.name())].constant.bytes() > kMaxDefaultBytes;
    };
    return model_.ir_version() >= kIrWithDefaults &&
           std::ranges::none_of(model_.graph().input(), is_weight);
  }

  absl::Status AddInput(const onnx::ValueInfoProto& proto) {
    if (proto.name().empty()) return Invalid("it has no name");
    // A body's inputs get their types from its node, and need declare none.
    if (depth_ > 0 && proto.type().value_case() == onnx::TypeProto::VALUE_NOT_SET) {
      graph_.inputs.push_back({Id(proto.name())});
      return absl::OkStatus();
    }
    if (!proto.type().has_tensor_type())
      return Unsupported("only dense tensors are supported, not sequences, maps or optionals");
    const onnx::TypeProto::Tensor& type = proto.type().tensor_type();
    GraphInput input{.value = Id(proto.name())};
    ALIQUOT_ASSIGN_OR_RETURN(input.dtype, internal::DTypeFromOnnx(type.elem_type()));
    ReadShape(type, input.shape, input.dim_names);
    input.fallback = std::move(graph_.values[input.value].constant);
    graph_.values[input.value].type.reset();
    graph_.inputs.push_back(std::move(input));
    return absl::OkStatus();
  }

  absl::StatusOr<Attribute> Convert(const AttributeProto& proto) {
    switch (proto.type()) {
      case AttributeProto::INT:
        return Attribute(proto.i());
      case AttributeProto::FLOAT:
        return Attribute(proto.f());
      case AttributeProto::STRING:
        return Attribute(proto.s());
      case AttributeProto::STRINGS:  // Only lists of names, such as an RNN's activations.
        return Attribute(absl::StrJoin(proto.strings(), ","));
      case AttributeProto::INTS:
        return Attribute(Ints(proto.ints().begin(), proto.ints().end()));
      case AttributeProto::FLOATS:
        return Attribute(Floats(proto.floats().begin(), proto.floats().end()));
      case AttributeProto::TENSOR: {
        ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, file_.Load(proto.t()));
        return Attribute(std::move(tensor));
      }
      default:
        return Unsupported("the type ", AttributeProto::AttributeType_Name(proto.type()),
                           " is not supported");
    }
  }

  // The names that the graph uses and does not define, which a body takes from the graphs round it.
  std::vector<std::string> FreeNames() const {
    std::vector<bool> defined(graph_.values.size());
    for (const GraphInput& input : graph_.inputs) defined[input.value] = true;
    for (const Node& node : graph_.nodes) {
      for (const ValueId output : node.outputs) {
        if (output != kNoValue) defined[output] = true;
      }
    }
    std::vector<std::string> names;
    for (const auto& [name, id] : ids_) {
      if (!defined[id] && !graph_.values[id].constant) names.push_back(name);
    }
    return names;
  }

  // Gives the node its bodies, and what they capture as further inputs.
  absl::Status AddBodies(const onnx::NodeProto& proto, Node& node) {
    if (depth_ == internal::kMaxNesting)
      return Invalid("bodies are nested past the limit of ", internal::kMaxNesting, " levels");
    if (node.op == "Scan" && opset_ < 9) return Unsupported("the form of opset 8 is not supported");
    if (node.op == "Loop") {
      node.inputs.resize(std::max<size_t>(node.inputs.size(), 2), kNoValue);
      ALIQUOT_ASSIGN_OR_RETURN(
          Tensor forever, Tensor::FromValues<int64_t>({}, {std::numeric_limits<int64_t>::max()}));
      ALIQUOT_ASSIGN_OR_RETURN(Tensor yes, Tensor::FromValues<bool>({}, {true}));
      if (node.inputs[0] == kNoValue) node.inputs[0] = graph_.AddConstant(std::move(forever));
      if (node.inputs[1] == kNoValue) node.inputs[1] = graph_.AddConstant(std::move(yes));
    }
    std::vector<Importer> bodies;
    std::set<std::string> captured;
    for (const char* key :
         node.op == "If" ? std::vector{"then_branch", "else_branch"} : std::vector{"body"}) {
      const auto attribute = std::ranges::find(proto.attribute(), key, &AttributeProto::name);
      if (attribute == proto.attribute().end() || !attribute->has_g())
        return Invalid("it needs the graph '", key, "'");
      Importer& body = bodies.emplace_back(file_, model_, opset_, depth_ + 1);
      ALIQUOT_RETURN_IF_ERROR(Annotate(body.ReadGraph(attribute->g()), key));
      std::ranges::move(body.FreeNames(), std::inserter(captured, captured.end()));
    }
    for (const std::string& name : captured) node.inputs.push_back(Id(name));
    node.attributes.Set("captured", std::ssize(captured));
    for (Importer& body : bodies) {
      const std::vector<std::string> free = body.FreeNames();
      const std::set<std::string> used(free.begin(), free.end());
      for (const std::string& name : captured) {
        body.graph_.inputs.push_back(
            {used.contains(name) ? body.Id(name) : body.graph_.AddValue(name)});
      }
      node.bodies.push_back(std::make_shared<const Graph>(std::move(body.graph_)));
    }
    return absl::OkStatus();
  }

  absl::Status AddNode(const onnx::NodeProto& proto, const std::string& name) {
    Node node{.op = OpName(proto), .name = name};
    for (const std::string& input : proto.input()) node.inputs.push_back(Id(input));
    for (const std::string& output : proto.output()) node.outputs.push_back(Id(output));
    while (!node.inputs.empty() && node.inputs.back() == kNoValue) node.inputs.pop_back();
    if (node.op == "If" || node.op == "Loop" || node.op == "Scan")
      ALIQUOT_RETURN_IF_ERROR(AddBodies(proto, node));
    for (const AttributeProto& attribute : proto.attribute()) {
      const std::string& key = attribute.name();
      if (attribute.has_g() && !node.bodies.empty()) continue;
      // The runtime takes a leading underscore to mark a note of its own, and would pass over it.
      if (key.starts_with('_')) return Unsupported("the attribute '", key, "' is not supported");
      if (node.attributes.Find(key) != nullptr) {
        return Invalid("the attribute '", key, "' is given twice");
      }
      absl::StatusOr<Attribute> value = Convert(attribute);
      if (!value.ok()) return Annotate(value.status(), "attribute '", key, "'");
      node.attributes.Set(key, *std::move(value));
    }
    if (node.op == "Constant") {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor value, ConstantValue(node));
      return Define(node.outputs[0], std::move(value));
    }
    if (!IsOnnxDomain(proto.domain())) {
      graph_.nodes.push_back(std::move(node));
      return absl::OkStatus();
    }
    if (opset_ == 0) return Invalid("the model names no opset for ONNX's own ops");
    return internal::AddUpgraded(graph_, std::move(node), opset_);
  }

  ProtoFile& file_;
  const onnx::ModelProto& model_;
  int opset_;
  int depth_;  // Of the graph, among bodies.
  Graph graph_;
  std::unordered_map<std::string, ValueId> ids_;
};

// A refusal here comes before the runtime can list the missing ops, so it lists them too.
absl::Status WithMissingOps(const absl::Status& refusal, const onnx::GraphProto& graph) {
  std::set<std::string> missing;
  for (const onnx::NodeProto& node : graph.node()) {
    const std::string op = OpName(node);
    if (op != "Constant" && op != "Upsample" && internal::IsMissingOp(op)) missing.insert(op);
  }
  const absl::Status listed = internal::RefuseOps(missing);
  if (listed.ok()) return refusal;
  return Unsupported(listed.message(), "; ", refusal.message());
}

absl::Status CheckFeedsAreInputs(const Graph& graph, const std::vector<std::string>& feeds) {
  std::vector<std::string> inputs;
  inputs.reserve(graph.inputs.size());
  for (const GraphInput& input : graph.inputs) inputs.push_back(graph.values[input.value].name);
  for (const std::string& name : feeds) {
    if (std::ranges::count(inputs, name) > 0) continue;
    return Invalid("the model has no input '", name, "'; it has ",
                   inputs.empty() ? "none" : absl::StrJoin(inputs, ", "),
                   ", and only a GraphDef can be fed tensors other than its inputs");
  }
  return absl::OkStatus();
}

absl::Status ChooseOutputs(Graph& graph, const std::vector<std::string>& fetches) {
  if (!fetches.empty()) graph.outputs.clear();
  for (const std::string& name : fetches) {
    const auto found = std::ranges::find(graph.values, name, &Value::name);
    if (found == graph.values.end()) return Invalid("there is no tensor '", name, "' to fetch");
    graph.outputs.push_back(static_cast<ValueId>(found - graph.values.begin()));
  }
  return absl::OkStatus();
}

// Copies what the file says of the graph's outputs, which may be any of its tensors, and of itself.
void DescribeModel(const onnx::ModelProto& model, Graph& graph) {
  std::unordered_map<std::string_view, const onnx::TypeProto::Tensor*> types;
  for (const auto* list : {&model.graph().output(), &model.graph().value_info()}) {
    for (const onnx::ValueInfoProto& info : *list) {
      types.emplace(info.name(), &info.type().tensor_type());
    }
  }
  for (const ValueId value : graph.outputs) {
    DeclaredOutput& output = graph.declared_outputs.emplace_back();
    output.name = graph.values[value].name;
    const auto type = types.find(output.name);
    if (type == types.end()) continue;
    const absl::StatusOr<DType> dtype = internal::DTypeFromOnnx(type->second->elem_type());
    if (dtype.ok()) output.dtype = *dtype;
    ReadShape(*type->second, output.shape, output.dim_names);
  }
  for (const onnx::StringStringEntryProto& entry : model.metadata_props()) {
    graph.metadata[entry.key()] = entry.value();
  }
}

absl::StatusOr<Tensor> ReadTensor(const std::string& path) {
  ALIQUOT_ASSIGN_OR_RETURN(internal::ModelSource source, internal::ModelSource::Open(path));
  ProtoFile file(source);
  onnx::TensorProto tensor;
  ALIQUOT_RETURN_IF_ERROR(file.Parse(tensor));
  return file.Load(tensor);
}

}  // namespace

absl::StatusOr<Graph> internal::ReadOnnxGraph(ModelSource& source, const ImportOptions& options) {
  ProtoFile file(source, *options.allocator);
  onnx::ModelProto model;
  ALIQUOT_RETURN_IF_ERROR(file.Parse(model));
  absl::StatusOr<Graph> graph = Importer(file, model).Import();
  if (absl::IsUnimplemented(graph.status())) return WithMissingOps(graph.status(), model.graph());
  ALIQUOT_RETURN_IF_ERROR(graph.status());
  ALIQUOT_RETURN_IF_ERROR(CheckFeedsAreInputs(*graph, options.feeds));
  ALIQUOT_RETURN_IF_ERROR(ChooseOutputs(*graph, options.fetches));
  DescribeModel(model, *graph);
  return graph;
}

absl::StatusOr<Tensor> ReadOnnxTensor(const std::string& path) {
  absl::StatusOr<Tensor> tensor = ReadTensor(path);
  if (tensor.ok()) return tensor;
  return internal::AtFile(tensor.status(), path, internal::FileKind::kTensor);
}

}  // namespace aliquot
