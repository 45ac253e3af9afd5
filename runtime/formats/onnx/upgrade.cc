#include "runtime/formats/onnx/upgrade.h"

#include <algorithm>
#include <initializer_list>
#include <limits>

#include "aliquot/allocator/status.h"

namespace aliquot::internal {
namespace {

// An attribute that became an input in the opset `since`.
struct MovedAttribute {
  std::string_view op;
  int since;
  std::string_view attribute;
  size_t input;
};

constexpr MovedAttribute kMoves[] = {
    {"Clip", 11, "min", 1},
    {"Clip", 11, "max", 2},
    {"Dropout", 12, "ratio", 1},
    {"Pad", 11, "pads", 1},
    {"Pad", 11, "value", 2},
    {"ReduceL1", 18, "axes", 1},
    {"ReduceL2", 18, "axes", 1},
    {"ReduceLogSum", 18, "axes", 1},
    {"ReduceLogSumExp", 18, "axes", 1},
    {"ReduceMax", 18, "axes", 1},
    {"ReduceMean", 18, "axes", 1},
    {"ReduceMin", 18, "axes", 1},
    {"ReduceProd", 18, "axes", 1},
    {"ReduceSum", 13, "axes", 1},
    {"ReduceSumSquare", 18, "axes", 1},
    {"Reshape", 5, "shape", 1},
    {"Slice", 10, "starts", 1},
    {"Slice", 10, "ends", 2},
    {"Slice", 10, "axes", 3},
    {"Split", 13, "split", 1},
    {"Squeeze", 13, "axes", 1},
    {"Unsqueeze", 13, "axes", 1},
    {"Upsample", 9, "scales", 1},
};

// Before these opsets the op meant something else.
constexpr std::pair<std::string_view, int> kOldestOpsets[] = {
    {"PRelu", 7}, {"Selu", 6}, {"Tile", 6}};

class Upgrade {
 public:
  Upgrade(Graph& graph, Node node, int opset)
      : graph_(graph), node_(std::move(node)), opset_(opset) {}

  absl::Status Add() && {
    for (const auto& [op, oldest] : kOldestOpsets) {
      if (Is({op}, oldest)) node_.op += Text(" (opset ", opset_, ")");
    }
    ALIQUOT_RETURN_IF_ERROR(RefuseTraining());
    DropSpentAttributes();
    if (node_.inputs.empty() || node_.inputs[0] == kNoValue || node_.outputs.empty()) {
      graph_.nodes.push_back(std::move(node_));  // Nothing to rewrite; its arity is checked later.
      return absl::OkStatus();
    }
    if (Is({"Clip"}, 11)) {  // These defaults clip infinity.
      if (!Has("min")) node_.attributes.Set("min", std::numeric_limits<float>::lowest());
      if (!Has("max")) node_.attributes.Set("max", std::numeric_limits<float>::max());
    }
    for (const MovedAttribute& move : kMoves) {
      if (Is({move.op}, move.since)) ALIQUOT_RETURN_IF_ERROR(MoveToInput(move));
    }
    if (Is({"Split"}, 18) && (node_.inputs.size() < 2 || node_.inputs[1] == kNoValue)) {
      node_.attributes.Set("num_outputs", std::ssize(node_.outputs));
    }
    if (Is({"Upsample"}, 11) || Is({"Resize"}, 11)) UpgradeResize();
    if (Is({"HammingWindow"}, 29)) {
      node_.attributes.Set("alpha", 25 / 46.0f);
      node_.attributes.Set("beta", 21 / 46.0f);
    }
    if (Is({"RoiAlign"}, 16) && !Has("coordinate_transformation_mode")) {
      node_.attributes.Set("coordinate_transformation_mode", "output_half_pixel");
    }
    if (Is({"Softmax", "LogSoftmax", "Hardmax"}, 13)) FlattenAroundSoftmax();
    if (node_.op == "Gemm" && opset_ >= 29 && Flag("transA") != 0) {
      node_.inputs[0] = graph_.AddNode("_SwapLastAxes", {node_.inputs[0]}, {}, Name("transA"));
      node_.attributes.Erase("transA");  // It stands for a matrix's, where A may have any rank.
    }
    if (Is({"Dropout"}, 10) && node_.outputs.size() > 1) {
      PostProcess(1, "CastLike", node_.inputs[0]);  // The mask had the type of the data.
    }
    graph_.nodes.push_back(std::move(node_));
    if (follower_) graph_.nodes.push_back(*std::move(follower_));
    return absl::OkStatus();
  }

 private:
  // Whether the node is one of `ops`, from an opset before `until`.
  bool Is(std::initializer_list<std::string_view> ops, int until) const {
    return opset_ < until && std::ranges::find(ops, node_.op) != ops.end();
  }
  int64_t Flag(std::string_view name) const { return node_.attributes.Get<int64_t>(name); }
  bool Has(std::string_view name) const { return node_.attributes.Find(name) != nullptr; }

  absl::Status RefuseTraining() const {
    if ((Is({"BatchNormalization", "Dropout"}, 7) && Flag("is_test") == 0) ||
        (Is({"BatchNormalization"}, 14) && node_.outputs.size() > 1)) {
      return Unsupported("training mode is not supported");
    }
    return absl::OkStatus();
  }

  // Attributes that ask for what the newest form does anyway.
  void DropSpentAttributes() {
    Attributes& attributes = node_.attributes;
    if (opset_ < 6) attributes.Erase("consumed_inputs");  // A hint to work in place.
    if (opset_ < 7 && !Has("axis")) attributes.Erase("broadcast");
    if (Is({"BatchNormalization", "Dropout"}, 7)) attributes.Erase("is_test");
    if (Is({"BatchNormalization"}, 9) && Flag("spatial") == 1) attributes.Erase("spatial");
  }

  absl::Status MoveToInput(const MovedAttribute& move) {
    const Attribute* attribute = node_.attributes.Find(move.attribute);
    if (attribute == nullptr) return absl::OkStatus();
    absl::StatusOr<Tensor> tensor =
        Invalid("the attribute '", move.attribute, "' has the wrong type");
    if (const auto* ints = std::get_if<Ints>(attribute)) {
      tensor = Tensor::FromValues({std::ssize(*ints)}, *ints);
    } else if (const auto* floats = std::get_if<Floats>(attribute)) {
      tensor = Tensor::FromValues({std::ssize(*floats)}, *floats);
    } else if (const auto* number = std::get_if<float>(attribute)) {
      tensor = Tensor::FromValues<float>({}, {*number});
    }
    ALIQUOT_RETURN_IF_ERROR(tensor.status());
    ValueId value = graph_.AddConstant(*std::move(tensor), Name(move.attribute));
    // Types are not inferred yet. The cast of a scalar folds once they are, in time to be fused.
    if (std::holds_alternative<float>(*attribute) && node_.op != "Dropout") {
      value =
          graph_.AddNode("CastLike", {value, node_.inputs[0]}, {}, Name(move.attribute) + "_cast");
    }
    node_.inputs.resize(std::max(node_.inputs.size(), move.input + 1), kNoValue);
    node_.inputs[move.input] = value;
    node_.attributes.Erase(move.attribute);
    return absl::OkStatus();
  }

  void UpgradeResize() {
    node_.op = "Resize";
    node_.inputs.insert(node_.inputs.begin() + 1, kNoValue);  // The region of interest.
    node_.attributes.Set("coordinate_transformation_mode", "asymmetric");
    node_.attributes.Set("nearest_mode", "ceil_if_shrinking");
  }

  // The old Softmax treats all the axes from `axis` on as one.
  void FlattenAroundSoftmax() {
    const Attribute axis = Has("axis") ? *node_.attributes.Find("axis") : Attribute(1);
    if (Flag("axis") == -1) return;
    const ValueId x = node_.inputs[0];
    node_.inputs[0] = graph_.AddNode("Flatten", {x}, {{"axis", axis}}, Name("flatten"));
    node_.attributes.Set("axis", -1);
    PostProcess(0, "Reshape", graph_.AddNode("Shape", {x}, {}, Name("shape")), {{"allowzero", 1}});
  }

  // Passes an output through `op` before anything reads it.
  void PostProcess(int output, const char* op, ValueId operand, Attributes attributes = {}) {
    const ValueId result = node_.outputs[output];
    if (result == kNoValue) return;
    node_.outputs[output] = graph_.AddValue(Name("result"));
    follower_ = {op, {node_.outputs[output], operand}, {result}, std::move(attributes), Name(op)};
  }

  std::string Name(std::string_view part) const { return Text(node_.name, "/", part); }

  Graph& graph_;
  Node node_;
  std::optional<Node> follower_;
  const int opset_;
};

}  // namespace

absl::Status AddUpgraded(Graph& graph, Node node, int opset) {
  return Upgrade(graph, std::move(node), opset).Add();
}

}  // namespace aliquot::internal
