#include "aliquot/runtime/onnx/import.h"

#include <set>
#include <unordered_map>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>

#include "aliquot/runtime/kernel.h"
#include "runtime/formats/model_file.h"
#include "runtime/formats/onnx/function.h"
#include "runtime/formats/onnx/proto_file.h"
#include "runtime/formats/onnx/survey.h"
#include "runtime/formats/onnx/upgrade.h"
#include "runtime/formats/wrong_file.h"
#include "runtime/graph/missing_ops.h"
#include "runtime/graph/normalize.h"

namespace aliquot {
namespace {

using internal::IsOnnxDomain;
using internal::OpName;
using internal::ProtoFile;
using onnx::AttributeProto;

// Before this version of the format, every initializer had to be listed as an input.
constexpr int kIrWithDefaults = 4;
// An initializer larger than this is a weight, even if it is listed as an input.
constexpr size_t kMaxDefaultBytes = 4096;

// A smaller matrix stays in the caches, where its width saves no time.
constexpr int64_t kLeastNarrowedElements = 16 << 10;
// Calls may be nested, so a small file can stand for any number of nodes.
constexpr int64_t kMaxNodesInCalls = 1'000'000;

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

// What the importers of a model's graph and of its bodies share.
struct ModelReading {
  ProtoFile& file;
  const onnx::ModelProto& model;
  const internal::ImportOptions& options;
  const internal::WeightUses uses{model.graph()};
  const internal::FunctionTable functions{model};
  // The constants that are held in another form than the file declares, which each reader undoes.
  std::unordered_map<std::string, const onnx::TensorProto*> compact;
  std::set<const std::byte*> narrowed;
  internal::ImportNotes notes;
  int64_t nodes_in_calls = 0;
};

class Importer {
 public:
  explicit Importer(ModelReading& reading, int opset = 0, int depth = 0,
                    const internal::FunctionCall* call = nullptr)
      : reading_(reading), opset_(opset), depth_(depth), call_(call) {}

  absl::StatusOr<Graph> Import() && {
    if (!model_.has_graph()) return Invalid("it is not an ONNX model, or it is truncated");
    if (model_.opset_import_size() == 0) return Invalid("it names no opset, or it is truncated");
    ALIQUOT_RETURN_IF_ERROR(ReadOpset(model_.opset_import()));
    ALIQUOT_RETURN_IF_ERROR(ReadGraph(model_.graph()));
    return std::move(graph_);
  }

 private:
  absl::Status ReadGraph(const onnx::GraphProto& source) {
    if (source.sparse_initializer_size() > 0) {
      return Unsupported("sparse initializers are not supported");
    }
    const std::set<std::string_view> defaults =
        depth_ == 0 ? OpenDefaults() : std::set<std::string_view>();
    for (const onnx::TensorProto& tensor : source.initializer()) {
      const bool must_be_plain = defaults.contains(tensor.name()) ||
                                 std::ranges::count(reading_.options.fetches, tensor.name()) > 0;
      ALIQUOT_RETURN_IF_ERROR(
          Annotate(AddInitializer(tensor, must_be_plain), "initializer '", tensor.name(), "'"));
    }
    std::set<std::string_view> initialized;
    for (const onnx::TensorProto& tensor : source.initializer()) initialized.insert(tensor.name());
    for (const onnx::ValueInfoProto& input : source.input()) {
      if (initialized.contains(input.name()) && !defaults.contains(input.name())) continue;
      ALIQUOT_RETURN_IF_ERROR(Annotate(AddInput(input), "input '", input.name(), "'"));
    }
    ALIQUOT_RETURN_IF_ERROR(AddNodes(source.node()));
    for (const onnx::ValueInfoProto& output : source.output()) {
      if (output.name().empty()) return Invalid("an output has no name");
      ALIQUOT_ASSIGN_OR_RETURN(graph_.outputs.emplace_back(), Read(output.name(), "an output"));
    }
    return absl::OkStatus();
  }

  absl::Status AddNodes(const google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes) {
    for (const onnx::NodeProto& node : nodes) {
      const std::string name =
          (call_ != nullptr ? call_->prefix() : "") +
          (node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name());
      const auto* function =
          internal::IsMissingOp(OpName(node)) ? reading_.functions.Find(node) : nullptr;
      const absl::Status status =
          function != nullptr ? AddCall(*function, node, name) : AddNode(node, name);
      if (!status.ok()) return Annotate(status, "node '", name, "' (", OpName(node), ")");
    }
    return absl::OkStatus();
  }

  absl::Status AddCall(const internal::FunctionTable::Function& function,
                       const onnx::NodeProto& node, const std::string& name) {
    const onnx::FunctionProto& proto = *function.proto;
    if (depth_ == internal::kMaxNesting) {
      return Invalid("functions are nested past the limit of ", internal::kMaxNesting, " levels");
    }
    reading_.nodes_in_calls += proto.node_size() + 1;
    if (reading_.nodes_in_calls > kMaxNodesInCalls) {
      return Invalid("the calls of functions pass the limit of ", kMaxNodesInCalls, " nodes");
    }
    if (node.input_size() > proto.input_size() || node.output_size() > proto.output_size()) {
      return Invalid("it has more inputs or outputs than its function");
    }
    const internal::FunctionCall call(function, node, call_,
                                      Text(name, "#", reading_.nodes_in_calls, "/"));
    const absl::Cleanup leave = [this, outer = std::tuple(call_, opset_, depth_)] {
      std::tie(call_, opset_, depth_) = outer;
    };
    call_ = &call;
    ++depth_;
    ALIQUOT_RETURN_IF_ERROR(ReadOpset(proto.opset_import()));
    return AddNodes(proto.node());
  }

  absl::Status ReadOpset(
      const google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>& opsets) {
    for (const onnx::OperatorSetIdProto& opset : opsets) {
      if (!IsOnnxDomain(opset.domain())) continue;
      if (opset.version() < 1 || opset.version() > internal::kNewestOpset) {
        return Unsupported("opset ", opset.version(), " is not supported: the newest is ",
                           internal::kNewestOpset);
      }
      opset_ = static_cast<int>(opset.version());
    }
    return absl::OkStatus();
  }

  std::string Renamed(const std::string& name) const {
    return call_ != nullptr ? call_->Rename(name) : name;
  }
  ValueId Id(const std::string& name) { return IdOfRenamed(Renamed(name)); }

  ValueId IdOfRenamed(const std::string& name) {
    if (name.empty()) return kNoValue;
    const auto [entry, is_new] = ids_.try_emplace(name);
    if (is_new) entry->second = graph_.AddValue(name);
    return entry->second;
  }

  // The value in the form that the file declares, for a node of this op.
  absl::StatusOr<ValueId> Read(const std::string& name, const std::string& reader) {
    const ValueId id = Id(name);
    const auto compact = reading_.compact.find(Renamed(name));
    if (compact == reading_.compact.end()) return id;
    const onnx::TensorProto& proto = *compact->second;
    const auto add = [&](const char* op, std::vector<ValueId> inputs, Attributes attributes = {}) {
      return graph_.AddNode(op, std::move(inputs), std::move(attributes),
                            Text(name, "#", graph_.nodes.size()));
    };
    if (!internal::HasNibbles(proto.data_type())) return add("Cast", {id}, {{"to", 1}});
    if (reader != "Cast" && !reader.ends_with("DequantizeLinear") &&
        !reader.ends_with(".GatherBlockQuantized")) {
      return Unsupported("'", name, "' has the element type ",
                         internal::OnnxTypeName(proto.data_type()),
                         ", which only Cast, DequantizeLinear and GatherBlockQuantized can read");
    }
    const ValueId codes = add("_UnpackNibbles", {id},
                              {{"signed", int64_t{proto.data_type() == internal::kOnnxInt4}}});
    const Ints dims(proto.dims().begin(), proto.dims().end());
    if (!dims.empty() && dims.back() % 2 == 0) return codes;
    ALIQUOT_ASSIGN_OR_RETURN(Tensor start, Tensor::FromValues<int64_t>({1}, {0}));
    ALIQUOT_ASSIGN_OR_RETURN(
        Tensor end, Tensor::FromValues<int64_t>({1}, {Shape(dims.begin(), dims.end()).elements()}));
    ALIQUOT_ASSIGN_OR_RETURN(Tensor shape, Tensor::FromValues({std::ssize(dims)}, dims));
    const ValueId meant = add(
        "Slice", {codes, graph_.AddConstant(std::move(start)), graph_.AddConstant(std::move(end))});
    return add("Reshape", {meant, graph_.AddConstant(std::move(shape))}, {{"allowzero", 1}});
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
  absl::Status AddInitializer(const onnx::TensorProto& proto, bool must_be_plain) {
    const std::string name = Renamed(proto.name());
    const ValueId id = IdOfRenamed(name);
    if (internal::HasNibbles(proto.data_type()) && !must_be_plain) {
      reading_.compact[name] = &proto;
      return Define(id, file_.LoadNibbles(proto));
    }
    const bool is_weight = !must_be_plain && call_ == nullptr;
    const bool is_large_matrix = proto.dims_size() == 2 && proto.dims(1) > 0 &&
                                 proto.dims(0) >= kLeastNarrowedElements / proto.dims(1);
    bool transposed = false;
    const internal::Leeway leeway = {
        .transposed = is_weight && reading_.uses.factors.contains(name) ? &transposed : nullptr,
        .narrow = is_weight && is_large_matrix && reading_.options.narrows &&
                  reading_.uses.narrowable.contains(name)};
    ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, file_.Load(proto, leeway));
    reading_.compact.erase(name);  // Another body may have had this name.
    if (static_cast<int>(tensor.dtype()) != proto.data_type()) {
      reading_.compact[name] = &proto;
      if (reading_.narrowed.insert(tensor.raw()).second)
        reading_.notes.narrowed_bytes += tensor.bytes();
    }
    if (!transposed) return Define(id, std::move(tensor));
    graph_.nodes.push_back({.op = "Transpose",
                            .inputs = {graph_.AddConstant(std::move(tensor))},
                            .outputs = {id},
                            .name = proto.name()});
    return absl::OkStatus();
  }

  // An initializer that is also an input is that input's default. Some exporters list every weight
  // that way, though, and weights have to be constants to be folded and packed.
  // So if any is large, this gives just those that the caller will feed.
  std::set<std::string_view> OpenDefaults() {
    if (model_.ir_version() < kIrWithDefaults) return {};
    std::set<std::string_view> inputs, open;
    for (const onnx::ValueInfoProto& input : model_.graph().input()) inputs.insert(input.name());
    std::vector<DeclaredOutput> defaults;
    bool has_weights = false;
    for (const onnx::TensorProto& tensor : model_.graph().initializer()) {
      if (!inputs.contains(tensor.name())) continue;
      const absl::StatusOr<DType> dtype = internal::DTypeFromOnnx(tensor.data_type());
      if (!dtype.ok()) continue;
      const Shape shape(tensor.dims().begin(), tensor.dims().end());
      has_weights |= ByteSize(*dtype, shape).value_or(0) > kMaxDefaultBytes;
      open.insert(tensor.name());
      if (std::ranges::count(reading_.options.feeds, tensor.name()) == 0)
        defaults.push_back({tensor.name(), *dtype, shape});
    }
    if (!has_weights) return open;
    for (const DeclaredOutput& each : defaults) open.erase(each.name);
    reading_.notes.folded_defaults = std::move(defaults);
    return open;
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
      Importer& body = bodies.emplace_back(reading_, opset_, depth_ + 1, call_);
      const auto outside = reading_.compact;  // Its own names end with it.
      ALIQUOT_RETURN_IF_ERROR(Annotate(body.ReadGraph(attribute->g()), key));
      reading_.compact = outside;
      std::ranges::move(body.FreeNames(), std::inserter(captured, captured.end()));
    }
    for (const std::string& name : captured) node.inputs.push_back(IdOfRenamed(name));
    node.attributes.Set("captured", std::ssize(captured));
    for (Importer& body : bodies) {
      const std::vector<std::string> free = body.FreeNames();
      const std::set<std::string> used(free.begin(), free.end());
      for (const std::string& name : captured) {
        body.graph_.inputs.push_back(
            {used.contains(name) ? body.IdOfRenamed(name) : body.graph_.AddValue(name)});
      }
      node.bodies.push_back(std::make_shared<const Graph>(std::move(body.graph_)));
    }
    return absl::OkStatus();
  }

  absl::Status AddNode(const onnx::NodeProto& proto, const std::string& name) {
    Node node{.op = OpName(proto), .name = name};
    for (const std::string& input : proto.input()) {
      ALIQUOT_ASSIGN_OR_RETURN(node.inputs.emplace_back(), Read(input, node.op));
    }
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
      const AttributeProto* given = call_ != nullptr ? call_->Resolve(attribute) : &attribute;
      if (given == nullptr) continue;
      absl::StatusOr<Attribute> value = Convert(*given);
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

  ModelReading& reading_;
  ProtoFile& file_ = reading_.file;
  const onnx::ModelProto& model_ = reading_.model;
  int opset_;
  int depth_;                           // Among bodies and calls.
  const internal::FunctionCall* call_;  // Whose function is being read, if any.
  Graph graph_;
  std::unordered_map<std::string, ValueId> ids_;
};

// A refusal here comes before the runtime can list the missing ops, so it lists them too.
absl::Status WithMissingOps(const absl::Status& refusal, const onnx::ModelProto& model) {
  const absl::Status listed = internal::RefuseOps(internal::MissingOps(model));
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
  ModelReading reading{file, model, options};
  absl::StatusOr<Graph> graph = Importer(reading).Import();
  if (absl::IsUnimplemented(graph.status())) return WithMissingOps(graph.status(), model);
  ALIQUOT_RETURN_IF_ERROR(graph.status());
  ALIQUOT_RETURN_IF_ERROR(CheckFeedsAreInputs(*graph, options.feeds));
  ALIQUOT_RETURN_IF_ERROR(ChooseOutputs(*graph, options.fetches));
  DescribeModel(model, *graph);
  if (options.notes != nullptr) *options.notes = std::move(reading.notes);
  return graph;
}

absl::StatusOr<Tensor> ReadOnnxTensor(const std::string& path) {
  absl::StatusOr<Tensor> tensor = ReadTensor(path);
  if (tensor.ok()) return tensor;
  return internal::AtFile(tensor.status(), path, internal::FileKind::kTensor);
}

}  // namespace aliquot
