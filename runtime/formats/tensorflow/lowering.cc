#include "runtime/formats/tensorflow/lowering.h"

#include <algorithm>

#include "aliquot/allocator/status.h"

namespace aliquot::internal {
namespace {

using Target = std::string_view;

// Removes an attribute that the lowering understands. Those that remain go to the graph's op, which
// refuses any that it does not know.
template <typename T>
absl::StatusOr<T> Take(Source& source, std::string_view name, T fallback) {
  const Attribute* given = source.node.attributes.Find(name);
  if (given == nullptr) return fallback;
  if (!std::holds_alternative<T>(*given)) {
    return Invalid("the attribute '", name, "' has the wrong type");
  }
  T value = std::get<T>(*given);
  source.node.attributes.Erase(name);
  return value;
}

absl::Status Rename(Source& source, std::string_view from, std::string_view to) {
  ALIQUOT_ASSIGN_OR_RETURN(const int64_t value, Take<int64_t>(source, from, 0));
  source.node.attributes.Set(to, value);
  return absl::OkStatus();
}

absl::Status Emit(Source& source, Target op) {
  source.node.op = op;
  source.graph.nodes.push_back(std::move(source.node));
  return absl::OkStatus();
}

// Adds a node that prepares an input of the source.
ValueId Aux(Source& source, const std::string& op, std::vector<ValueId> inputs,
            Attributes attributes = {}) {
  return source.graph.AddNode(op, std::move(inputs), std::move(attributes),
                              Text(source.node.name, "/", op, "_", source.graph.values.size()));
}

absl::StatusOr<ValueId> AddInts(Source& source, const Ints& values) {
  ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::FromValues({std::ssize(values)}, values));
  return source.graph.AddConstant(std::move(tensor));
}

ValueId CastTo(Source& source, ValueId value, DType dtype) {
  return Aux(source, "Cast", {value}, {{"to", static_cast<int64_t>(dtype)}});
}

absl::StatusOr<ValueId> Reshaped(Source& source, ValueId value, const Ints& shape) {
  ALIQUOT_ASSIGN_OR_RETURN(const ValueId dims, AddInts(source, shape));
  return Aux(source, "Reshape", {value, dims});
}

// ONNX takes axes and shapes as vectors of int64.
absl::Status MakeIndexVector(Source& source, ValueId& value) {
  ALIQUOT_ASSIGN_OR_RETURN(value, Reshaped(source, CastTo(source, value, DType::kInt64), {-1}));
  return absl::OkStatus();
}

// Removes an input that ONNX takes as an attribute.
absl::StatusOr<Ints> TakeConstant(Source& source, size_t input, const char* what) {
  std::vector<ValueId>& inputs = source.node.inputs;
  const Tensor& tensor = source.graph.values[inputs[input]].constant;
  inputs.erase(inputs.begin() + static_cast<int64_t>(input));
  source.node.attributes.Erase("_forward_input");
  if (!tensor) return Unsupported("its ", what, " must be a Const");
  if (tensor.dtype() == DType::kInt32) {
    return Ints(tensor.values<int32_t>().begin(), tensor.values<int32_t>().end());
  }
  if (tensor.dtype() != DType::kInt64) return Invalid("its ", what, " is ", tensor.dtype());
  return Ints(tensor.values<int64_t>().begin(), tensor.values<int64_t>().end());
}

absl::StatusOr<int64_t> TakeAxis(Source& source, size_t input) {
  ALIQUOT_ASSIGN_OR_RETURN(const Ints axes, TakeConstant(source, input, "axis"));
  if (axes.size() != 1) return Invalid("its axis has ", axes.size(), " values");
  source.node.attributes.Set("axis", axes[0]);
  return axes[0];
}

// ---- Images ----

// Whether the node can move to the twins of its first `count` inputs. One that is wired to a scope
// or reserves an input stays as it is.
bool HasTwins(const Source& source, size_t count) {
  const Node& node = source.node;
  return node.attributes.Find("_scoped_allocator") == nullptr &&
         node.attributes.Find("_forward_input") == nullptr &&
         std::ranges::all_of(std::span(node.inputs).first(count),
                             [&](ValueId input) { return source.twins.contains(input); });
}

// Emits a node whose first `count` inputs and first output are NHWC images as one on NCHW.
absl::Status EmitOnTwins(Source& source, Target op, size_t count = 1) {
  Node& node = source.node;
  for (ValueId& input : std::span(node.inputs).first(count)) {
    const auto twin = source.twins.find(input);
    input = twin != source.twins.end()
                ? twin->second
                : Aux(source, "Transpose", {input}, {{"perm", Ints{0, 3, 1, 2}}});
  }
  Node back = {"Transpose", {}, {node.outputs[0]}, {{"perm", Ints{0, 2, 3, 1}}}, node.name};
  if (const Attribute* fields = node.attributes.Find("_scoped_allocator")) {
    back.attributes.Set("_scoped_allocator", *fields);
    node.attributes.Erase("_scoped_allocator");
  }
  node.name += "/nchw";
  back.inputs = node.outputs = {source.graph.AddValue(node.name)};
  source.twins[back.outputs[0]] = back.inputs[0];
  ALIQUOT_RETURN_IF_ERROR(Emit(source, op));
  source.graph.nodes.push_back(std::move(back));
  return absl::OkStatus();
}

absl::StatusOr<bool> TakeChannelsLast(Source& source) {
  ALIQUOT_ASSIGN_OR_RETURN(const auto format, Take<std::string>(source, "data_format", "NHWC"));
  if (format == "NHWC" || format == "NCHW") return format == "NHWC";
  return Unsupported("data_format is '", format, "', not NHWC or NCHW");
}

// The part for height and width of an attribute with `width` numbers an axis. The rest is
// `neutral`.
absl::StatusOr<Ints> TakeSpatial(Source& source, std::string_view name, bool channels_last,
                                 int width, int64_t neutral) {
  ALIQUOT_ASSIGN_OR_RETURN(Ints all, Take(source, name, Ints(4 * width, neutral)));
  if (std::ssize(all) != 4 * width) return Invalid(name, " needs ", 4 * width, " values");
  const auto first = all.begin() + (channels_last ? 1 : 2) * width;
  Ints spatial(first, first + 2 * width);
  all.erase(first, first + 2 * width);
  if (std::ranges::count(all, neutral) != 2 * width) {
    return Unsupported(name, " must be ", neutral, " for the batch and the channels");
  }
  return spatial;
}

// Emits a convolution or pooling. `extent` is its own list, which ONNX calls `renamed`.
absl::Status EmitWindowed(Source& source, Target op, const char* extent, const char* renamed) {
  Attributes& attributes = source.node.attributes;
  ALIQUOT_ASSIGN_OR_RETURN(const bool last, TakeChannelsLast(source));
  ALIQUOT_ASSIGN_OR_RETURN(const auto padding, Take<std::string>(source, "padding", ""));
  ALIQUOT_ASSIGN_OR_RETURN(const Ints sizes, TakeSpatial(source, extent, last, 1, 1));
  ALIQUOT_ASSIGN_OR_RETURN(const Ints strides, TakeSpatial(source, "strides", last, 1, 1));
  attributes.Set(renamed, sizes);
  attributes.Set("strides", strides);
  if (padding == "EXPLICIT") {
    ALIQUOT_ASSIGN_OR_RETURN(const Ints pads, TakeSpatial(source, "explicit_paddings", last, 2, 0));
    attributes.Set("pads", Ints{pads[0], pads[2], pads[1], pads[3]});
  } else if (padding == "SAME") {
    attributes.Set("auto_pad", "SAME_UPPER");
  } else if (padding != "VALID") {
    return Invalid("padding is '", padding, "', not SAME, VALID or EXPLICIT");
  }
  return last ? EmitOnTwins(source, op) : Emit(source, op);
}

absl::Status Pool(Source& source, Target op) {
  if (source.node.attributes.Find("ksize") == nullptr) return Invalid("it needs ksize");
  return EmitWindowed(source, op, "ksize", "kernel_shape");
}

absl::Status Conv2D(Source& source, Target op) {
  source.node.attributes.Erase("use_cudnn_on_gpu");
  ValueId& filter = source.node.inputs[1];
  filter = Aux(source, "Transpose", {filter}, {{"perm", Ints{3, 2, 0, 1}}});
  return EmitWindowed(source, op, "dilations", "dilations");
}

const Shape* ParameterShape(const Source& source, ValueId value) {
  const Tensor& constant = source.graph.values[value].constant;
  if (constant) return constant.shape().rank() <= 4 ? &constant.shape() : nullptr;
  const auto found = source.parameters.find(value);
  return found != source.parameters.end() ? &found->second : nullptr;
}

absl::Status DepthwiseConv2D(Source& source, Target op) {
  ValueId& filter = source.node.inputs[1];
  const Shape* shape = ParameterShape(source, filter);
  const bool known = shape != nullptr && shape->rank() == 4;
  source.node.attributes.Set("group", known ? (*shape)[2] : 0);
  if (!known) source.node.attributes.Set("_implied_groups", 1);
  ALIQUOT_ASSIGN_OR_RETURN(filter, Reshaped(source, filter, {0, 0, 1, -1}));
  return Conv2D(source, op);
}

absl::Status Conv2DBackpropInput(Source& source, Target op) {
  Node& node = source.node;
  if (node.attributes.Get<std::string>("padding") == "EXPLICIT") {
    return Unsupported("EXPLICIT padding is not supported");
  }
  std::ranges::reverse(node.inputs);
  node.attributes.Set("height_axis",
                      node.attributes.Get<std::string>("data_format") == "NCHW" ? 2 : 1);
  return Conv2D(source, op);
}

absl::Status Pad(Source& source, Target op) {
  if (!HasTwins(source, 1)) return Emit(source, op);
  source.node.attributes.Set("nchw", 1);
  return EmitOnTwins(source, op);
}

absl::Status Resize(Source& source, Target op) {
  Node& node = source.node;
  const bool nearest = node.op == "ResizeNearestNeighbor";
  node.attributes.Set("mode", nearest                       ? "nearest"
                              : node.op == "ResizeBilinear" ? "linear"
                                                            : "cubic");
  if (!nearest && !HasTwins(source, 1))
    node.inputs[0] = CastTo(source, node.inputs[0], source.dtype);
  return EmitOnTwins(source, op);
}

absl::Status Blocks(Source& source, Target op) {
  ALIQUOT_RETURN_IF_ERROR(Rename(source, "block_size", "blocksize"));
  ALIQUOT_ASSIGN_OR_RETURN(const bool last, TakeChannelsLast(source));
  return last ? EmitOnTwins(source, op) : Emit(source, op);
}

absl::Status BiasAdd(Source& source, Target op) {
  if (!HasTwins(source, 1) || source.node.attributes.Get<std::string>("data_format") == "NCHW") {
    return Emit(source, op);
  }
  ALIQUOT_RETURN_IF_ERROR(TakeChannelsLast(source).status());
  ALIQUOT_ASSIGN_OR_RETURN(source.node.inputs[1],
                           Reshaped(source, source.node.inputs[1], {-1, 1, 1}));
  return EmitOnTwins(source, "Add");
}

// For inference after a convolution, ONNX's op computes the image, so that it can be folded away.
absl::Status FusedBatchNorm(Source& source, Target op) {
  Node& node = source.node;
  const bool inference = node.attributes.Find("is_training") != nullptr &&
                         node.attributes.Get<int64_t>("is_training") == 0;
  if (!inference || !HasTwins(source, 1) ||
      node.attributes.Get<std::string>("data_format") == "NCHW") {
    return Emit(source, op);
  }
  Node statistics = node;
  statistics.op = op;
  statistics.outputs[0] = kNoValue;
  source.graph.nodes.push_back(std::move(statistics));
  ALIQUOT_RETURN_IF_ERROR(TakeChannelsLast(source).status());
  ALIQUOT_ASSIGN_OR_RETURN(const float epsilon, Take(source, "epsilon", 1e-4F));
  node.attributes.Erase("is_training");
  node.attributes.Erase("exponential_avg_factor");
  node.attributes.Set("epsilon", epsilon);
  return EmitOnTwins(source, "BatchNormalization");
}

// ---- Coefficient-wise ----

// An image stays in ONNX's order if the other operands are such images too, or parameters.
absl::Status Each(Source& source, Target op) {
  Node& node = source.node;
  size_t images = 0;
  size_t parameters = 0;
  Shape largest;
  for (const ValueId input : node.inputs) {
    const Shape* shape = ParameterShape(source, input);
    images += shape == nullptr && source.twins.contains(input) ? 1 : 0;
    parameters += shape != nullptr ? 1 : 0;
    if (shape != nullptr && shape->elements() >= largest.elements()) largest = *shape;
  }
  if (parameters == node.inputs.size()) source.parameters[node.outputs[0]] = largest;
  if (images == 0 || images + parameters < node.inputs.size() || !HasTwins(source, 0)) {
    return Emit(source, op);
  }
  for (ValueId& input : node.inputs) {
    if (ParameterShape(source, input) == nullptr) continue;
    ALIQUOT_ASSIGN_OR_RETURN(const ValueId four_axes, AddInts(source, {1, 1, 1, 1}));
    input = Aux(source, "Expand", {input, four_axes});
  }
  return EmitOnTwins(source, op, node.inputs.size());
}

absl::Status IdentityN(Source& source, Target op) {
  const Node all = std::move(source.node);
  for (size_t i = 0; i < all.inputs.size(); ++i) {
    source.node = {all.op,
                   {all.inputs[i]},
                   {all.outputs[i]},
                   all.attributes,
                   source.graph.values[all.outputs[i]].name,
                   all.after};
    ALIQUOT_RETURN_IF_ERROR(Each(source, op));
  }
  return absl::OkStatus();
}

absl::Status Compare(Source& source, Target op) {
  ALIQUOT_ASSIGN_OR_RETURN(const int64_t strict,
                           Take<int64_t>(source, "incompatible_shape_error", 1));
  return strict != 0 ? Emit(source, op) : Unsupported("incompatible_shape_error must be true");
}

absl::Status FloorDiv(Source& source, Target op) {
  source.node.attributes.Set("real", NameOf(source.dtype).find("float") != Target::npos ? 1 : 0);
  return Emit(source, op);
}

absl::Status Leaky(Source& source, Target op) {
  ALIQUOT_ASSIGN_OR_RETURN(const float alpha, Take(source, "alpha", 0.2F));
  source.node.attributes.Set("alpha", alpha);
  return Each(source, op);
}

absl::Status Relu6(Source& source, Target op) {
  for (const float bound : {0.0F, 6.0F}) {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor scalar, Tensor::FromValues<float>({}, {bound}));
    source.node.inputs.push_back(
        CastTo(source, source.graph.AddConstant(std::move(scalar)), source.dtype));
  }
  return HasTwins(source, 1) ? EmitOnTwins(source, op) : Emit(source, op);
}

absl::Status Cast(Source& source, Target op) {
  ALIQUOT_ASSIGN_OR_RETURN(const int64_t truncate, Take<int64_t>(source, "Truncate", 0));
  if (truncate != 0) return Unsupported("Truncate is not supported");
  source.node.attributes.Set("to", static_cast<int64_t>(source.dtype));
  return ParameterShape(source, source.node.inputs[0]) != nullptr ? Each(source, op)
                                                                  : Emit(source, op);
}

// ---- Shapes ----

absl::Status Reshape(Source& source, Target op) {
  source.node.attributes.Set("allowzero", 1);
  ALIQUOT_RETURN_IF_ERROR(MakeIndexVector(source, source.node.inputs[1]));
  return Emit(source, op);
}

absl::Status ShapeOf(Source& source, Target op) {
  source.node.inputs = {Aux(source, std::string(op), source.node.inputs)};
  return Cast(source, "Cast");
}

absl::Status Rank(Source& source, Target /*op*/) {
  source.node.inputs = {Aux(source, "Shape", source.node.inputs)};
  return ShapeOf(source, "Size");
}

absl::Status GatherNd(Source& source, Target op) {
  ALIQUOT_ASSIGN_OR_RETURN(const auto policy, Take<std::string>(source, "bad_indices_policy", ""));
  if (policy == "IGNORE") return Unsupported("bad indices cannot be ignored");
  source.node.inputs[1] = CastTo(source, source.node.inputs[1], DType::kInt64);
  return Emit(source, op);
}

absl::Status Fill(Source& source, Target op) {
  std::ranges::reverse(source.node.inputs);
  ALIQUOT_RETURN_IF_ERROR(MakeIndexVector(source, source.node.inputs[1]));
  return Emit(source, op);
}

// For an op whose second input lists axes or sizes.
absl::Status WithList(Source& source, Target op) {
  ALIQUOT_RETURN_IF_ERROR(MakeIndexVector(source, source.node.inputs[1]));
  return Emit(source, op);
}

absl::Status Squeeze(Source& source, Target op) {
  ALIQUOT_ASSIGN_OR_RETURN(const Ints axes, Take(source, "squeeze_dims", Ints()));
  if (!axes.empty()) {
    ALIQUOT_ASSIGN_OR_RETURN(source.node.inputs.emplace_back(), AddInts(source, axes));
  }
  return Emit(source, op);
}

absl::Status Transpose(Source& source, Target op) {
  ALIQUOT_ASSIGN_OR_RETURN(const Ints perm, TakeConstant(source, 1, "permutation"));
  source.node.attributes.Set("perm", perm);
  return Emit(source, op);
}

absl::Status Concat(Source& source, Target op) {
  ALIQUOT_ASSIGN_OR_RETURN(const int64_t axis, TakeAxis(source, source.node.inputs.size() - 1));
  const size_t count = source.node.inputs.size();
  if ((axis != 3 && axis != -1) || !HasTwins(source, count)) return Emit(source, op);
  source.node.attributes.Set("axis", 1);
  return EmitOnTwins(source, op, count);
}

// Split has the axis and the value; SplitV has the value, the sizes and the axis.
absl::Status Split(Source& source, Target op) {
  Node& node = source.node;
  ALIQUOT_ASSIGN_OR_RETURN(const int64_t axis, TakeAxis(source, node.inputs.size() == 2 ? 0 : 2));
  const Attributes cut = {{"axis", axis}, {"count", std::ssize(node.outputs)}};
  node.inputs = {node.inputs[0], Aux(source, "_SplitSizes", node.inputs, cut)};
  return Emit(source, op);
}

// ---- The rest ----

// A placeholder that is not fed, and passes its default on.
absl::Status Default(Source& source, Target op) {
  source.node.attributes.Erase("shape");
  return Emit(source, op);
}

absl::Status Reduce(Source& source, Target op) {
  ALIQUOT_RETURN_IF_ERROR(Rename(source, "keep_dims", "keepdims"));
  ALIQUOT_RETURN_IF_ERROR(MakeIndexVector(source, source.node.inputs[1]));
  source.node.attributes.Set("noop_with_empty_axes", 1);
  return Emit(source, op);
}

absl::Status ArgExtreme(Source& source, Target op) {
  ALIQUOT_ASSIGN_OR_RETURN(const int64_t axis, TakeAxis(source, 1));
  source.node.attributes.Erase("axis");
  source.node.inputs = {
      Aux(source, std::string(op), source.node.inputs, {{"axis", axis}, {"keepdims", 0}})};
  return Cast(source, "Cast");
}

absl::Status MatMul(Source& source, Target op) {
  // These two only mark a product as part of a gradient.
  source.node.attributes.Erase("grad_a");
  source.node.attributes.Erase("grad_b");
  ALIQUOT_RETURN_IF_ERROR(Rename(source, "transpose_a", "transA"));
  ALIQUOT_RETURN_IF_ERROR(Rename(source, "transpose_b", "transB"));
  return Emit(source, op);
}

constexpr Lowering kLowerings[] = {
    {"Abs", "T", "T", Each},
    {"AccumulateNV2", "T*N", "T", Emit},
    {"Add", "T T", "T", Each},
    {"AddN", "T*N", "T", Emit},
    {"AddV2", "T T", "T", Each, "Add"},
    {"AdjustHue", "T float32", "T", Emit},
    {"All", "bool Tidx", "bool", Reduce, "ReduceMin"},
    {"Any", "bool Tidx", "bool", Reduce, "ReduceMax"},
    {"ArgMax", "T Tidx", "output_type", ArgExtreme},
    {"ArgMin", "T Tidx", "output_type", ArgExtreme},
    {"Atan", "T", "T", Each},
    {"AvgPool", "T", "T", Pool, "AveragePool"},
    {"AvgPoolGrad", "int32 T", "T", Emit},
    {"BatchMatMul", "T T", "T", Emit, "tf.BatchMatMul"},
    {"BatchMatMulV2", "T T", "T", Emit, "tf.BatchMatMul"},
    {"BatchMatMulV3", "Ta Tb", "Tout", Emit, "tf.BatchMatMul"},
    {"BatchNormWithGlobalNormalization", "T T T T T", "T", Emit},
    {"BatchNormWithGlobalNormalizationGrad", "T T T T T", "T T T T T", Emit},
    {"BatchToSpaceND", "T Tblock_shape Tcrops", "T", Emit, "tf.BatchToSpace"},
    {"BiasAdd", "T T", "T", BiasAdd},
    {"BiasAddGrad", "T", "T", Emit},
    {"BroadcastTo", "T Tidx", "T", WithList, "Expand"},
    {"Cast", "SrcT", "DstT", Cast},
    {"Ceil", "T", "T", Each},
    {"Cholesky", "T", "T", Emit},
    {"ClipByValue", "T T T", "T", Emit, "tf.ClipByValue"},
    {"CollectiveReduce", "T", "T", Emit},
    {"ConcatV2", "T*N Tidx", "T", Concat, "Concat"},
    {"Conv2D", "T T", "T", Conv2D, "Conv"},
    {"Conv2DBackpropInput", "int32 T T", "T", Conv2DBackpropInput, "tf.ConvTranspose"},
    {"Cos", "T", "T", Each},
    {"Cumsum", "T Tidx", "T", Emit, "CumSum"},
    {"DepthToSpace", "T", "T", Blocks},
    {"DepthwiseConv2dNative", "T T", "T", DepthwiseConv2D, "Conv"},
    {"DepthwiseConv2dNativeBackpropFilter", "T int32 T", "T", Emit},
    {"DepthwiseConv2dNativeBackpropInput", "int32 T T", "T", Emit},
    {"Div", "T T", "T", Each},
    {"DivNoNan", "T T", "T", Each, "tf.DivNoNan"},
    {"Einsum", "T*N", "T", Emit},
    {"Elu", "T", "T", Each},
    {"EluGrad", "T T", "T", Each},
    {"Equal", "T T", "bool", Compare},
    {"Erf", "T", "T", Each},
    {"Erfc", "T", "T", Each, "tf.Erfc"},
    {"Exp", "T", "T", Each},
    {"ExpandDims", "T Tdim", "T", WithList, "Unsqueeze"},
    {"Expm1", "T", "T", Each, "tf.Expm1"},
    {"Fill", "index_type T", "T", Fill, "Expand"},
    {"Floor", "T", "T", Each},
    {"FloorDiv", "T T", "T", FloorDiv, "tf.FloorDiv"},
    {"FloorMod", "T T", "T", Emit, "Mod"},
    {"FractionalAvgPool", "T", "T int64 int64", Emit},
    {"FractionalAvgPoolGrad", "int64 T int64 int64", "T", Emit},
    {"FusedBatchNorm", "T T T T T", "T T T T T", FusedBatchNorm},
    {"FusedBatchNormGrad", "T T T T T", "T T T T T", Emit},
    {"FusedBatchNormGradV2", "T T float32 U U", "T U U U U", Emit, "FusedBatchNormGrad"},
    {"FusedBatchNormGradV3", "T T float32 U U U", "T U U U U", Emit, "FusedBatchNormGrad"},
    {"FusedBatchNormV2", "T U U U U", "T U U U U", FusedBatchNorm, "FusedBatchNorm"},
    {"FusedBatchNormV3", "T U U U U", "T U U U U U", FusedBatchNorm, "FusedBatchNorm"},
    {"Gather", "Tparams Tindices", "Tparams", Emit, "tf.Gather"},
    {"GatherNd", "Tparams Tindices", "Tparams", GatherNd, "GatherND"},
    {"GatherV2", "Tparams Tindices Taxis", "Tparams", Emit, "tf.Gather"},
    {"Greater", "T T", "bool", Emit},
    {"GreaterEqual", "T T", "bool", Emit, "GreaterOrEqual"},
    {"Identity", "T", "T", Each},
    {"IdentityN", "T*list", "T*list", IdentityN, "Identity"},
    {"IsNan", "T", "bool", Emit, "IsNaN"},
    {"LeakyRelu", "T", "T", Leaky},
    {"LeakyReluGrad", "T T", "T", Leaky},
    {"Less", "T T", "bool", Emit},
    {"LessEqual", "T T", "bool", Emit, "LessOrEqual"},
    {"Log", "T", "T", Each},
    {"Log1p", "T", "T", Each, "tf.Log1p"},
    {"LogSoftmax", "T", "T", Emit},
    {"LogicalAnd", "bool bool", "bool", Emit, "And"},
    {"LogicalNot", "bool", "bool", Emit, "Not"},
    {"LogicalOr", "bool bool", "bool", Emit, "Or"},
    {"MatMul", "T T", "T", MatMul, "Gemm"},
    {"MatrixDeterminant", "T", "T", Emit},
    {"MatrixInverse", "T", "T", Emit},
    {"MatrixSetDiag", "T T", "T", Emit},
    {"MatrixSolve", "T T", "T", Emit},
    {"MatrixTriangularSolve", "T T", "T", Emit},
    {"Max", "T Tidx", "T", Reduce, "ReduceMax"},
    {"MaxPool", "T", "T", Pool},
    {"MaxPoolGrad", "T T T", "T", Emit},
    {"Maximum", "T T", "T", Each, "Max"},
    {"Mean", "T Tidx", "T", Reduce, "ReduceMean"},
    {"Min", "T Tidx", "T", Reduce, "ReduceMin"},
    {"Minimum", "T T", "T", Each, "Min"},
    {"MirrorPad", "T Tpaddings", "T", Pad, "tf.Pad"},
    {"Mul", "T T", "T", Each},
    {"Neg", "T", "T", Each},
    {"NoOp", "", "float32", Emit},
    {"NotEqual", "T T", "bool", Compare, "tf.NotEqual"},
    {"OneHot", "TI int32 T T", "T", Emit, "tf.OneHot"},
    {"OnesLike", "T", "T", Each, "tf.OnesLike"},
    {"Pack", "T*N", "T", Emit, "tf.Pack"},
    {"Pad", "T Tpaddings", "T", Pad, "tf.Pad"},
    {"PadV2", "T Tpaddings T", "T", Pad, "tf.Pad"},
    {"PlaceholderWithDefault", "dtype", "dtype", Default, "Identity"},
    {"Pow", "T T", "T", Each},
    {"Prod", "T Tidx", "T", Reduce, "ReduceProd"},
    {"Qr", "T", "T T", Emit},
    {"Range", "Tidx Tidx Tidx", "Tidx", Emit},
    {"Rank", "T", "int32", Rank},
    {"RealDiv", "T T", "T", Each, "Div"},
    {"Reciprocal", "T", "T", Each},
    {"Relu", "T", "T", Each},
    {"Relu6", "T", "T", Relu6, "Clip"},
    {"Relu6Grad", "T T", "T", Each},
    {"ReluGrad", "T T", "T", Each},
    {"Reshape", "T Tshape", "T", Reshape},
    {"ResizeBicubic", "T int32", "float32", Resize, "tf.Resize"},
    {"ResizeBilinear", "T int32", "float32", Resize, "tf.Resize"},
    {"ResizeNearestNeighbor", "T int32", "T", Resize, "tf.Resize"},
    {"ReverseV2", "T Tidx", "T", Emit, "tf.Reverse"},
    {"Round", "T", "T", Each},
    {"Rsqrt", "T", "T", Each},
    {"Select", "bool T T", "T", Emit},
    {"SelectV2", "bool T T", "T", Emit, "Where"},
    {"SelfAdjointEigV2", "T", "T T", Emit},
    {"Selu", "T", "T", Each},
    {"SeluGrad", "T T", "T", Each},
    {"Shape", "T", "out_type", ShapeOf},
    {"Sigmoid", "T", "T", Each},
    {"SigmoidGrad", "T T", "T", Each},
    {"Sign", "T", "T", Each},
    {"Sin", "T", "T", Each},
    {"Size", "T", "out_type", ShapeOf},
    {"Slice", "T Index Index", "T", Emit, "tf.Slice"},
    {"Snapshot", "T", "T", Each, "Identity"},
    {"Softmax", "T", "T", Emit},
    {"SoftmaxCrossEntropyWithLogits", "T T", "T T", Emit},
    {"Softplus", "T", "T", Each},
    {"SoftplusGrad", "T T", "T", Each},
    {"Softsign", "T", "T", Each},
    {"SoftsignGrad", "T T", "T", Each},
    {"SpaceToBatchND", "T Tblock_shape Tpaddings", "T", Emit, "tf.SpaceToBatch"},
    {"SpaceToDepth", "T", "T", Blocks},
    {"SparseSoftmaxCrossEntropyWithLogits", "T Tlabels", "T T", Emit},
    {"Split", "int32 T", "T*num_split", Split},
    {"SplitV", "T Tlen int32", "T*num_split", Split, "Split"},
    {"Sqrt", "T", "T", Each},
    {"Square", "T", "T", Each},
    {"SquaredDifference", "T T", "T", Each},
    {"Squeeze", "T", "T", Squeeze},
    {"StopGradient", "T", "T", Each, "Identity"},
    {"StridedSlice", "T Index Index Index", "T", Emit, "tf.StridedSlice"},
    {"Sub", "T T", "T", Each},
    {"Sum", "T Tidx", "T", Reduce, "ReduceSum"},
    {"Svd", "T", "T T T", Emit},
    {"Tan", "T", "T", Each},
    {"Tanh", "T", "T", Each},
    {"TanhGrad", "T T", "T", Each},
    {"Tile", "T Tmultiples", "T", WithList},
    {"TopKV2", "T Tk", "T int32", Emit, "tf.TopK"},
    {"Transpose", "T Tperm", "T", Transpose},
    {"Unique", "T", "T out_idx", Emit, "UniqueInOrder"},
    {"Unpack", "T", "T*num", Emit, "tf.Unpack"},
    {"ZerosLike", "T", "T", Emit},
    {"_ScopedAllocator", "", "T", Emit},
    {"_ScopedAllocatorConcat", "T T*N", "T", Emit},
    {"_ScopedAllocatorSplit", "T T*N", "T*N", Emit},
};
static_assert(std::ranges::is_sorted(kLowerings, {}, &Lowering::op));

}  // namespace

const Lowering* FindLowering(std::string_view op) {
  const Lowering* found = std::ranges::lower_bound(kLowerings, op, {}, &Lowering::op);
  return found != std::end(kLowerings) && found->op == op ? found : nullptr;
}

}  // namespace aliquot::internal
