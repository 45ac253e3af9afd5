// Makes a Graph of the nodes of a GraphDef that the fetches need.
#include <algorithm>
#include <charconv>
#include <map>
#include <set>
#include <unordered_map>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "aliquot/runtime/kernel.h"
#include "runtime/formats/model_file.h"
#include "runtime/formats/tensorflow/graph_def.h"
#include "runtime/formats/tensorflow/groups.h"
#include "runtime/formats/tensorflow/lowering.h"
#include "runtime/graph/depth_first.h"
#include "runtime/graph/normalize.h"

namespace aliquot::internal {
namespace {

constexpr int kControl = -1;
// Up to this producer, a Placeholder's empty shape is an unknown one as well as a scalar's.
constexpr int kLastWithVagueShapes = 21;

// An output of a node, or a control edge from it.
struct Port {
  int node = 0;
  int index = 0;
  auto operator<=>(const Port&) const = default;
};

bool IsPlaceholder(const NodeDef& def) {
  return def.op == "Placeholder" || def.op == "PlaceholderWithDefault";
}

absl::Status AtDef(const absl::Status& status, const NodeDef& def) {
  return Annotate(status, "node '", def.name, "' (", def.op, ")");
}

// The types that the words of a signature stand for in one node.
class Signature {
 public:
  explicit Signature(const NodeDef& def) : def_(def) {}

  // A word for each tensor.
  absl::StatusOr<std::vector<std::string>> Expand(std::string_view words) {
    std::vector<std::string> tensors;
    const std::string text(words);
    for (const auto word : absl::StrSplit(text, ' ', absl::SkipEmpty())) {
      const std::pair<std::string, std::string> parts = absl::StrSplit(word, '*');
      const auto& [type, counter] = parts;
      if (counter == "list") {
        const Ints& listed = def_.attributes.Get<Ints>(type);
        if (listed.empty())
          return Invalid("it needs the attribute '", type, "' with a list of types");
        for (const int64_t number : listed) {
          tensors.push_back(Text(type, "#", tensors.size()));
          bound_[tensors.back()] = static_cast<DType>(number);
        }
        attributes_.push_back(type);
        continue;
      }
      const int64_t count = counter.empty() ? 1 : def_.attributes.Get<int64_t>(counter);
      if (count < 1 || std::cmp_greater(count, kMaxNodes)) {
        return Invalid("it needs the attribute '", counter, "', from 1 to ", kMaxNodes);
      }
      tensors.insert(tensors.end(), count, type);
      attributes_.insert(attributes_.end(), {type, counter});
    }
    return tensors;
  }

  // A type that the node leaves out is that of the first input to have it.
  absl::Status CheckInput(int index, const std::string& word, DType given) {
    const DType wanted = Find(word).value_or(given);
    bound_[word] = wanted;
    if (given == wanted) return absl::OkStatus();
    return Invalid("input ", index, " is ", given, ", where the node takes ", wanted);
  }

  absl::StatusOr<DType> OutputType(const std::string& word) const {
    if (const std::optional<DType> dtype = Find(word)) return *dtype;
    if (word == "output_type") return DType::kInt64;
    if (word == "out_idx" || word == "out_type") return DType::kInt32;
    return Invalid("it needs the attribute '", word, "' with a type");
  }

  // Drops the attributes that the signature has checked, unless the graph's op takes them too.
  void Consume(Attributes& attributes, const OpDef* op) const {
    for (const std::string& name : attributes_) {
      if (op == nullptr || op->attributes.Find(name) == nullptr) attributes.Erase(name);
    }
  }

 private:
  std::optional<DType> Find(const std::string& word) const {
    for (const DType dtype : {DType::kFloat32, DType::kInt32, DType::kInt64, DType::kBool}) {
      if (word == NameOf(dtype)) return dtype;
    }
    const int64_t number = def_.attributes.Get<int64_t>(word);
    if (std::in_range<uint8_t>(number) && SizeOf(static_cast<DType>(number)) > 0) {
      return static_cast<DType>(number);
    }
    const auto bound = bound_.find(word);
    return bound != bound_.end() ? std::optional(bound->second) : std::nullopt;
  }

  const NodeDef& def_;
  std::map<std::string, DType> bound_;
  std::vector<std::string> attributes_;
};

// A reservation is advice: the runtime forwards what is safe, and nothing else.
absl::Status CheckReservations(const Node& node) {
  const Attribute* given = node.attributes.Find("_forward_input");
  if (given == nullptr) return absl::OkStatus();
  const auto* pairs = std::get_if<Ints>(given);
  if (pairs == nullptr || pairs->size() % 2 != 0) {
    return Invalid("_forward_input must list pairs of an input and an output");
  }
  for (size_t i = 0; i < pairs->size(); ++i) {
    const int64_t index = (*pairs)[i];
    if (index < 0 || index >= std::ssize(i % 2 == 0 ? node.inputs : node.outputs)) {
      return Invalid("_forward_input names the ", i % 2 == 0 ? "input " : "output ", index,
                     ", which the node does not have");
    }
  }
  return absl::OkStatus();
}

class Importer {
 public:
  Importer(GraphDef file, const ImportOptions& options)
      : defs_(std::move(file.nodes)),
        producer_(file.producer),
        options_(options),
        outputs_(defs_.size()) {}

  absl::StatusOr<Graph> Run() && {
    for (int index = 0; index < std::ssize(defs_); ++index) {
      if (!by_name_.emplace(defs_[index].name, index).second) {
        return Invalid("two nodes have the name '", defs_[index].name, "'");
      }
    }
    for (const std::string& name : options_.feeds) {
      ALIQUOT_RETURN_IF_ERROR(Annotate(AddFeed(name), "the feed '", name, "'"));
    }
    std::vector<Port> fetches;
    for (const std::string& name : options_.fetches) {
      const absl::StatusOr<Port> port = FindTensor(name);
      ALIQUOT_RETURN_IF_ERROR(Annotate(port.status(), "the fetch '", name, "'"));
      fetches.push_back(*port);
    }
    const bool by_default = fetches.empty();
    if (by_default) fetches = Sinks();
    ALIQUOT_ASSIGN_OR_RETURN(const std::vector<int> order, Needed(fetches));
    ALIQUOT_RETURN_IF_ERROR(CheckOps(order));
    for (const int index : order) ALIQUOT_RETURN_IF_ERROR(AtDef(Import(index), defs_[index]));
    for (Port port : fetches) {
      do {
        ALIQUOT_RETURN_IF_ERROR(Fetch(port));
      } while (by_default && ++port.index < std::ssize(outputs_[port.node]));
    }
    ImplyGroups(graph_);
    return std::move(graph_);
  }

 private:
  absl::StatusOr<Port> FindPort(std::string_view text) const {
    Port port;
    std::string_view name = text;
    if (name.starts_with('^')) {
      name.remove_prefix(1);
      port.index = kControl;
    } else if (const size_t colon = name.rfind(':'); colon != std::string_view::npos) {
      const auto [end, error] = std::from_chars(name.data() + colon + 1, name.end(), port.index);
      if (error != std::errc() || end != name.end() || port.index < 0) {
        return Invalid("'", text, "' is not the name of a tensor");
      }
      name = name.substr(0, colon);
    }
    const auto found = by_name_.find(name);
    if (found == by_name_.end()) return Invalid("the graph has no node '", name, "'");
    port.node = found->second;
    return port;
  }

  absl::StatusOr<Port> FindTensor(std::string_view name) const {
    if (name.starts_with('^')) return Invalid("it names a control edge, not a tensor");
    return FindPort(name);
  }

  // The nodes on which no other depends, but for unused placeholders and constants.
  std::vector<Port> Sinks() const {
    std::vector<bool> used(defs_.size());
    for (const NodeDef& def : defs_) {
      for (const std::string& input : def.inputs) {
        if (const absl::StatusOr<Port> port = FindPort(input); port.ok()) used[port->node] = true;
      }
    }
    std::vector<Port> sinks;
    std::vector<Port> leaves;
    for (int index = 0; index < std::ssize(defs_); ++index) {
      if (!used[index]) (defs_[index].inputs.empty() ? leaves : sinks).push_back({index});
    }
    if (!sinks.empty()) return sinks;
    if (!leaves.empty()) return leaves;
    // Every node is used, so there is a cycle, which a walk from all of them finds.
    for (int index = 0; index < std::ssize(defs_); ++index) sinks.push_back({index});
    return sinks;
  }

  bool IsFed(Port port) const {
    if (port.index == kControl && IsPlaceholder(defs_[port.node])) port.index = 0;
    return fed_.contains(port);
  }

  // The nodes that the ports need, each after its inputs and otherwise in the order of the file.
  absl::StatusOr<std::vector<int>> Needed(const std::vector<Port>& ports) const {
    std::vector<int> roots;
    for (const Port port : ports) {
      if (!IsFed(port)) roots.push_back(port.node);
    }
    ALIQUOT_ASSIGN_OR_RETURN(roots, InputsFirst(roots));
    std::ranges::sort(roots);
    return InputsFirst(roots);
  }

  absl::StatusOr<std::vector<int>> InputsFirst(const std::vector<int>& roots) const {
    const auto count_inputs = [&](int node) {
      // A loop's back edge is left for CheckOps, which names the op.
      const NodeDef& def = defs_[node];
      return def.op == "Placeholder" || def.op == "NextIteration" ? 0 : def.inputs.size();
    };
    const auto input = [&](int node, size_t i) -> absl::StatusOr<int> {
      const absl::StatusOr<Port> port = FindPort(defs_[node].inputs[i]);
      ALIQUOT_RETURN_IF_ERROR(AtDef(port.status(), defs_[node]));
      return IsFed(*port) ? -1 : port->node;
    };
    return internal::DepthFirst(defs_.size(), roots, count_inputs, input, [&](int node, size_t i) {
      return AtDef(Invalid("the graph has a cycle through '", defs_[*input(node, i)].name, "'"),
                   defs_[node]);
    });
  }

  absl::Status CheckOps(const std::vector<int>& order) const {
    std::set<std::string> unknown;
    for (const int index : order) {
      const NodeDef& def = defs_[index];
      if (def.op != "Placeholder" && def.op != "Const" && FindLowering(def.op) == nullptr) {
        unknown.insert(def.op);
      }
    }
    if (unknown.empty()) return absl::OkStatus();
    return Unsupported("unsupported ops: ", absl::StrJoin(unknown, ", "));
  }

  absl::StatusOr<DType> DeclaredType(Port port) const {
    const NodeDef& def = defs_[port.node];
    ALIQUOT_RETURN_IF_ERROR(def.fault);
    // Of an op that is not known here, as of a placeholder, `dtype` tells the first output's type.
    const Lowering* lowering = FindLowering(def.op);
    Signature signature(def);
    ALIQUOT_ASSIGN_OR_RETURN(const std::vector<std::string> words,
                             signature.Expand(lowering != nullptr ? lowering->outputs : "dtype"));
    if (port.index >= std::ssize(words)) return Invalid("it has no output ", port.index);
    return signature.OutputType(words[port.index]);
  }

  // The type that some node states for this input of its own.
  std::optional<DType> TypeAtReaders(Port port) const {
    for (const NodeDef& def : defs_) {
      const Lowering* lowering = FindLowering(def.op);
      for (size_t i = 0; lowering != nullptr && i < def.inputs.size(); ++i) {
        if (FindPort(def.inputs[i]).value_or(Port{kControl}) != port) continue;
        Signature signature(def);
        const auto words = signature.Expand(lowering->inputs);
        if (!words.ok() || i >= words->size()) continue;
        if (const absl::StatusOr<DType> dtype = signature.OutputType((*words)[i]); dtype.ok()) {
          return *dtype;
        }
      }
    }
    return std::nullopt;
  }

  // Front ends such as Mfcc and DecodeJpeg state no type, and they are where a graph is cut.
  absl::StatusOr<DType> InputType(Port port, const std::string& name) const {
    absl::StatusOr<DType> declared = DeclaredType(port);
    const NodeDef& def = defs_[port.node];
    const bool has_no_such_output = FindLowering(def.op) != nullptr && port.index > 0;
    if (declared.ok() || IsPlaceholder(def) || has_no_such_output) return declared;
    if (const std::optional<DType> dtype = TypeAtReaders(port)) return *dtype;
    if (options_.type_of_feed) return options_.type_of_feed(name);
    return Invalid("neither its node nor any that reads it states its type");
  }

  absl::StatusOr<ValueId> AddInput(Port port, const std::string& name) {
    const NodeDef& def = defs_[port.node];
    ALIQUOT_ASSIGN_OR_RETURN(const DType dtype, InputType(port, name));
    GraphInput input = {.value = graph_.AddValue(name), .dtype = dtype};
    const auto& shapes = def.attributes.Get<Shapes>("shape");
    const bool is_invented = options_.invents_other_feeds && !fed_.contains(port);
    const bool is_vague = def.op == "Placeholder" && producer_ <= kLastWithVagueShapes &&
                          shapes == Shapes{Shape()} && !is_invented;
    if (IsPlaceholder(def) && !shapes.empty() && !is_vague) {
      input.shape = shapes[0];
      for (int axis = 0; axis < shapes[0].rank(); ++axis) {
        if (shapes[0][axis] < kAnyDim) return Invalid("its shape is ", shapes[0]);
        input.dim_names.push_back(shapes[0][axis] == kAnyDim ? Text(def.name, ".", axis) : "");
      }
    }
    dtypes_[input.value] = dtype;
    return graph_.inputs.emplace_back(std::move(input)).value;
  }

  absl::Status AddFeed(const std::string& name) {
    ALIQUOT_ASSIGN_OR_RETURN(const Port port, FindTensor(name));
    if (fed_.contains(port)) return Invalid("that tensor is fed twice");
    ValueId& value = fed_[port];
    ALIQUOT_ASSIGN_OR_RETURN(value, AddInput(port, name));
    return absl::OkStatus();
  }

  absl::StatusOr<ValueId> ValueAt(Port port) const {
    if (const auto fed = fed_.find(port); fed != fed_.end()) return fed->second;
    const std::vector<ValueId>& outputs = outputs_[port.node];
    if (port.index < std::ssize(outputs)) return outputs[std::max(port.index, 0)];
    return Invalid("the node '", defs_[port.node].name, "' has no output ", port.index);
  }

  absl::Status Fetch(Port port) {
    ALIQUOT_ASSIGN_OR_RETURN(ValueId value, ValueAt(port));
    if (const auto gate = gates_.find(value); gate != gates_.end()) {
      value = graph_.AddNode("Identity", {value}, {}, defs_[port.node].name);
      graph_.nodes.back().after = {gate->second};
    }
    graph_.outputs.push_back(value);
    return absl::OkStatus();
  }

  absl::StatusOr<Node> Wire(const NodeDef& def) const {
    Node node = {.op = def.op, .attributes = def.attributes, .name = def.name};
    for (const std::string& input : def.inputs) {
      ALIQUOT_ASSIGN_OR_RETURN(const Port port, FindPort(input));
      if (port.index == kControl && IsFed(port)) continue;
      ALIQUOT_ASSIGN_OR_RETURN(const ValueId value, ValueAt(port));
      (port.index == kControl ? node.after : node.inputs).push_back(value);
      if (const auto gate = gates_.find(value); gate != gates_.end()) {
        node.after.push_back(gate->second);
      }
    }
    return node;
  }

  // A constant stays one, so that shapes can be read from it. Its readers take its control edges.
  absl::StatusOr<ValueId> AddConstant(Node node) {
    const auto& tensor = node.attributes.Get<Tensor>("value");
    if (!tensor || !node.inputs.empty()) return Invalid("it needs a value, and no inputs");
    const int64_t declared = node.attributes.Get<int64_t>("dtype");
    if (declared != 0 && declared != static_cast<int64_t>(tensor.dtype())) {
      return Invalid("dtype is ", static_cast<DType>(declared), ", but its value ", tensor.dtype());
    }
    const ValueId value = graph_.AddConstant(tensor, node.name);
    dtypes_[value] = tensor.dtype();
    if (!node.after.empty()) {
      gates_[value] = graph_.AddNode("NoOp", {}, {}, node.name + "/gate");
      graph_.nodes.back().after = std::move(node.after);
    }
    return value;
  }

  absl::Status Import(int index) {
    const NodeDef& def = defs_[index];
    std::vector<ValueId>& outputs = outputs_[index];
    ALIQUOT_RETURN_IF_ERROR(def.fault);
    if (def.op == "Placeholder") {
      ALIQUOT_ASSIGN_OR_RETURN(outputs.emplace_back(), AddInput({index}, def.name));
      return absl::OkStatus();
    }
    ALIQUOT_ASSIGN_OR_RETURN(Node node, Wire(def));
    if (def.op == "Const") {
      ALIQUOT_ASSIGN_OR_RETURN(outputs.emplace_back(), AddConstant(std::move(node)));
      return absl::OkStatus();
    }
    const Lowering& lowering = *FindLowering(def.op);
    Signature signature(def);
    ALIQUOT_ASSIGN_OR_RETURN(const auto takes, signature.Expand(lowering.inputs));
    if (takes.size() != node.inputs.size()) {
      return Invalid("it has ", node.inputs.size(), " inputs, where the op takes ", takes.size());
    }
    for (int i = 0; i < std::ssize(takes); ++i) {
      ALIQUOT_RETURN_IF_ERROR(signature.CheckInput(i, takes[i], dtypes_[node.inputs[i]]));
    }
    ALIQUOT_ASSIGN_OR_RETURN(const auto gives, signature.Expand(lowering.outputs));
    if (graph_.values.size() + gives.size() > kMaxTensors) {
      return Invalid("the graph passes the limit of ", kMaxTensors, " tensors");
    }
    for (const std::string& word : gives) {
      const std::string name = outputs.empty() ? def.name : Text(def.name, ":", outputs.size());
      ALIQUOT_ASSIGN_OR_RETURN(dtypes_[outputs.emplace_back(graph_.AddValue(name))],
                               signature.OutputType(word));
    }
    node.outputs = outputs;
    ALIQUOT_RETURN_IF_ERROR(CheckReservations(node));
    const std::string_view target = lowering.target.empty() ? lowering.op : lowering.target;
    signature.Consume(node.attributes, FindOp(target));
    Source source = {graph_, twins_, parameters_, std::move(node), dtypes_[outputs[0]]};
    return lowering.lower(source, target);
  }

  static constexpr size_t kMaxTensors = 2 * kMaxNodes;

  const std::vector<NodeDef> defs_;
  const int producer_;
  const ImportOptions& options_;
  std::unordered_map<std::string_view, int> by_name_;
  std::map<Port, ValueId> fed_;
  std::vector<std::vector<ValueId>> outputs_;  // Of each node that is imported.
  absl::flat_hash_map<ValueId, DType> dtypes_;
  absl::flat_hash_map<ValueId, ValueId> gates_;  // What the readers of a constant wait for.
  Twins twins_;
  Parameters parameters_;
  Graph graph_;
};

}  // namespace

absl::StatusOr<Graph> ReadTensorFlowGraph(ModelSource& source, const ImportOptions& options) {
  ALIQUOT_ASSIGN_OR_RETURN(GraphDef file,
                           ReadGraphDef(source.file(), IsTextGraphDef(source.path())));
  return Importer(std::move(file), options).Run();
}

}  // namespace aliquot::internal
