#include "tests/safety/random_graph.h"

#include <algorithm>
#include <cmath>

#include "runtime/graph/prepare.h"

namespace aliquot {
namespace {

class Generator {
 public:
  explicit Generator(uint64_t seed) : random_(seed), images_(seed % 8 == 7) {}

  RandomCase Run() && {
    const Shape shape = images_ ? Shape{Pick({1, 1, 2, 3}), Pick({3, 8, 16, 32}), 8, Pick({6, 8})}
                                : Shape{Pick({1, 2, 5, 16}), Pick({1, 3, 4})};
    for (int64_t inputs = 1 + Below(2); inputs > 0; --inputs) {
      pool_.push_back(Feed(RandomTensor(random_, shape)));
    }
    for (int64_t steps = 3 + Below(images_ ? 14 : 24); steps > 0; --steps) Grow(Recent());

    std::vector<bool> read(graph_.values.size());
    for (const Node& node : graph_.nodes) {
      for (const ValueId value : node.inputs) read[value] = true;
    }
    for (const ValueId value : pool_) {
      if (value != pool_.back() && (read[value] ? !OneIn(16) : OneIn(4))) continue;
      // A node after it keeps the value in the arena.
      graph_.outputs.push_back(OneIn(2) ? value : graph_.AddNode("Add", {value, value}));
      if (OneIn(16)) graph_.outputs.push_back(value);
    }
    return {std::move(graph_),
            std::move(feeds_),
            {.prefer = OneIn(2) ? Prefer::kSpeed : Prefer::kMemory,
             .alias = !OneIn(10),
             .forward = !OneIn(10),
             .plan = !OneIn(5)}};
  }

 private:
  int64_t Below(int64_t count) { return static_cast<int64_t>(random_() % count); }
  bool OneIn(int64_t count) { return Below(count) == 0; }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(std::ssize(choices))];
  }

  ValueId Recent() {
    const int64_t window = std::min<int64_t>(std::ssize(pool_), OneIn(3) ? 100 : 3);
    return pool_[pool_.size() - 1 - Below(window)];
  }

  ValueId Remember(ValueId value, const Tensor& tensor) {
    types_[value] = {tensor.dtype(), tensor.shape()};
    if (tensor.dtype() == DType::kInt64) integers_[value] = tensor;
    return value;
  }
  ValueId Feed(const Tensor& tensor) {
    const std::string name = Text("feed_", feeds_.size());
    feeds_[name] = tensor;
    return Remember(graph_.AddInput(name, tensor.dtype(), tensor.shape()), tensor);
  }
  ValueId Constant(const Tensor& tensor) { return Remember(graph_.AddConstant(tensor), tensor); }
  ValueId Weights(const Shape& shape, double scale = 1) {
    return Constant(RandomTensor(random_, shape, DType::kFloat32, -scale, scale));
  }
  // Now and then a feed, so that shapes are not known before the step.
  ValueId List(const Ints& values) {
    const Tensor tensor = *Tensor::FromValues({std::ssize(values)}, values);
    return OneIn(40) ? Feed(tensor) : Constant(tensor);
  }

  // Adds the node if its op accepts it and its results are small. Gives the first of them.
  ValueId Try(const char* op, const std::vector<ValueId>& inputs, Attributes attributes = {},
              int outputs = 1) {
    for (const auto& [name, fallback] : FindOp(op)->attributes) {
      if (attributes.Find(name) == nullptr) attributes.Set(name, fallback);
    }
    std::vector<const TensorType*> types;
    std::vector<const Tensor*> values;
    for (const ValueId input : inputs) {
      types.push_back(&types_.at(input));
      const Tensor& constant = graph_.values[input].constant;
      values.push_back(integers_.contains(input) ? &integers_[input]
                       : constant                ? &constant
                                                 : nullptr);
    }
    const Node node{op, inputs, std::vector<ValueId>(outputs), attributes};
    const auto prepared =
        internal::PreparedNode::Make(node, types, values, internal::Context::Bare());
    constexpr size_t kMostBytes = 64 << 10;
    if (!prepared.ok() || prepared->deferred || prepared->outputs[0].type->bytes() > kMostBytes) {
      return inputs[0];
    }
    const std::vector<ValueId> results = graph_.AddNodeWithOutputs(outputs, op, inputs, attributes);
    if (OneIn(30)) graph_.nodes.back().after = {Recent()};
    for (int i = 0; i < outputs; ++i) {
      types_[results[i]] = *prepared->outputs[i].type;
      if (types_[results[i]].dtype == DType::kFloat32) pool_.push_back(results[i]);
    }
    return results[0];
  }

  // A value shaped like `like` but for one axis, if there is one.
  ValueId Partner(ValueId like, int free_axis = -1) {
    std::vector<ValueId> fitting;
    for (const ValueId value : pool_) {
      Shape shape = types_[value].shape;
      if (free_axis >= 0 && free_axis < shape.rank()) {
        shape[free_axis] = types_[like].shape[free_axis];
      }
      if (shape == types_[like].shape && (value != like || OneIn(4))) fitting.push_back(value);
    }
    return fitting.empty() ? like : fitting[Below(std::ssize(fitting))];
  }

  // Mostly the axis along which parts are runs of bytes.
  int Axis(const Shape& shape) {
    if (OneIn(5)) return static_cast<int>(Below(shape.rank()));
    return shape.rank() == 4 ? 1 : 0;
  }

  // Mostly whole blocks of channels, for images.
  int64_t Position(int64_t size) {
    return images_ && size >= 16 && !OneIn(4) ? Below(size / 8 + 1) * 8 : Below(size + 1);
  }

  void Concat(ValueId x, Shape shape) {
    const int axis = Axis(shape);
    std::vector<ValueId> parts = {x};
    for (int64_t more = Pick({0, 1, 1, 1, 2, 3}); more > 0; --more) {
      shape[axis] = Below(3);
      const ValueId part = OneIn(12) ? Weights(shape) : Partner(x, axis);
      parts.insert(parts.begin() + (OneIn(3) ? Below(std::ssize(parts)) : std::ssize(parts)), part);
    }
    Try("Concat", parts, {{"axis", OneIn(4) ? axis - shape.rank() : axis}});
  }

  void Split(ValueId x, const Shape& shape) {
    const int axis = Axis(shape);
    Ints sizes = {shape[axis]};
    for (int64_t cuts = 1 + Below(2); cuts > 0; --cuts) {
      sizes.push_back(Position(sizes[0]));
      sizes[0] -= sizes.back();
    }
    Try("Split", {x, List(sizes)}, {{"axis", axis}}, static_cast<int>(sizes.size()));
  }

  void Slice(ValueId x, const Shape& shape) {
    const int axis = Axis(shape);
    const int64_t size = OneIn(2) ? std::max<int64_t>(shape[axis] - 1, 0) : Position(shape[axis]);
    for (int64_t count = 1 + Below(2); count > 0; --count) {
      const int64_t first = Position(shape[axis] - size);
      Try("Slice", {x, List({first}), List({first + size}), List({axis})});
    }
  }

  void View(ValueId x, const Shape& shape) {
    switch (Below(4)) {
      case 0:
        Try("Identity", {x});
        break;
      case 1:
        Try("Transpose", {x}, {{"perm", shape.rank() == 4 ? Ints{0, 1, 3, 2} : Ints{}}});
        break;
      case 2:
        Try("Cast", {Try("Cast", {x}, {{"to", Pick({1, 11})}})}, {{"to", 1}});
        break;
      default:
        const ValueId flat = Try("Reshape", {x, List({shape.elements(), 1})}, {{"allowzero", 1}});
        const ValueId back = OneIn(2) ? flat : Try("Neg", {flat});
        Try("Reshape", {back, List(Ints(shape.begin(), shape.end()))}, {{"allowzero", 1}});
    }
  }

  void Combine(ValueId x, const Shape& shape) {
    const char* op = Pick({"Add", "Sub", "Max", "AddN", "Mul"});
    if (op == std::string_view("AddN")) {
      Try(op, {x, Partner(x), Partner(x)});
    } else if (op == std::string_view("Mul")) {
      Try(op, {x, Weights(shape.rank() == 4 ? Shape{shape[1], 1, 1} : Shape{shape.back()})});
    } else {
      Try(op, OneIn(2) ? std::vector{x, Partner(x)} : std::vector{Partner(x), x});
    }
  }

  void Convolve(ValueId x, const Shape& shape) {
    const int64_t channels = shape[1];
    const int64_t size = Pick({1, 3});
    const int64_t groups = OneIn(5) ? std::max<int64_t>(channels, 1) : 1;
    const int64_t filters = groups > 1 || OneIn(3) ? channels : Pick({5, 8, 16, 32, 64});
    const int64_t fan_in = channels / groups * size * size;
    const double scale = 2 / std::sqrt(1.0 + fan_in);
    ValueId y = Try(
        "Conv", {x, Weights({filters, channels / groups, size, size}, scale), Weights({filters})},
        {{"group", groups}, {"pads", Ints(4, size / 2)}, {"strides", Ints(2, Pick({1, 1, 1, 2}))}});
    if (OneIn(3)) y = Try("Add", {y, Partner(y)});
    if (OneIn(2)) Try("Relu", {y});
  }

  void ImageOp(ValueId x, const Shape& shape) {
    const Shape channels = {shape[1]};
    switch (Below(8)) {
      case 0:
        Try(Pick({"MaxPool", "AveragePool"}), {x},
            {{"kernel_shape", Ints{3, 3}},
             {"pads", Ints(4, 1)},
             {"strides", Ints(2, Pick({1, 2}))}});
        break;
      case 1:
        // It has no kernel to ask: a pass lowers it.
        pool_.push_back(
            graph_.AddNode("BatchNormalization",
                           {x, Weights(channels), Weights(channels), Weights(channels),
                            Constant(RandomTensor(random_, channels, DType::kFloat32, 1, 2))}));
        types_[pool_.back()] = types_[x];
        break;
      case 2:
        Try("Mul", {x, Try("Sigmoid", {Try("GlobalAveragePool", {x})})});
        break;
      case 3:
        Try("ConvTranspose", {x, Weights({shape[1], Pick({3, 16}), 2, 2}, 0.2)},
            {{"strides", Ints{2, 2}}});
        break;
      default:
        Convolve(x, shape);
    }
  }

  void Grow(ValueId x) {
    const Shape shape = types_[x].shape;
    if (shape.rank() == 4 && shape.elements() > 0 && !OneIn(2)) return ImageOp(x, shape);
    const int64_t roll = Below(100);
    if (roll < 25) return Concat(x, shape);
    if (roll < 36) return Split(x, shape);
    if (roll < 45) return Slice(x, shape);
    if (roll < 55) return View(x, shape);
    if (roll < 72) return Combine(x, shape);
    if (roll < (images_ ? 80 : 73)) {
      const ValueId y = Try("MatMul", {x, Weights({shape.back(), shape.back()}, 0.5)});
      if (OneIn(2)) Try("Add", {y, Partner(y)});
    } else {
      Try(Pick({"Relu", "Neg", "Neg", "Abs", "Tanh", "Sigmoid", "Softmax"}), {x});
    }
  }

  std::mt19937_64 random_;
  const bool images_;
  Graph graph_;
  Feeds feeds_;
  std::vector<ValueId> pool_;
  std::map<ValueId, TensorType> types_;
  std::map<ValueId, Tensor> integers_;
};

}  // namespace

Tensor RandomTensor(std::mt19937_64& random, Shape shape, DType dtype, double low, double high) {
  Tensor tensor = *Tensor::Allocate(dtype, std::move(shape));
  const auto real = [&] {
    return low + (high - low) * static_cast<double>(random() >> 11) * 0x1p-53;
  };
  for (float& value : tensor.values<float>()) value = static_cast<float>(real());
  for (double& value : tensor.values<double>()) value = real();
  for (int32_t& value : tensor.values<int32_t>()) value = 1 + static_cast<int32_t>(random() % 3);
  for (int64_t& value : tensor.values<int64_t>()) value = 1 + static_cast<int64_t>(random() % 3);
  for (bool& value : tensor.values<bool>()) value = random() % 2 == 0;
  return tensor;
}

RandomCase MakeRandomCase(uint64_t seed) { return Generator(seed).Run(); }

std::string Listing(const Graph& graph) {
  const auto names = [&](const std::vector<ValueId>& ids) {
    std::string text;
    for (const ValueId id : ids) {
      if (id == kNoValue) continue;
      const Value& value = graph.values[id];
      text += Text(" ", value.name, value.type ? Text(value.type->shape) : "");
    }
    return text;
  };
  std::string text;
  for (const Node& node : graph.nodes) {
    text += Text(names(node.outputs), " = ", node.op, names(node.inputs), "\n");
  }
  return Text(text, " outputs:", names(graph.outputs));
}

}  // namespace aliquot
