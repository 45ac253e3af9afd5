// TensorFlow's three scope ops, with value semantics. The wiring is checked at load; whether a
// field is really born in its place is then up to the runtime, as for any Concat.
#include "ops/scope/scope_ops.h"

#include <algorithm>
#include <map>

#include <absl/container/flat_hash_map.h>

#include "aliquot/runtime/pass.h"
#include "ops/prepare/support.h"
#include "runtime/graph/prepare.h"

namespace aliquot::ops {
namespace {

using internal::AtNode;

constexpr std::string_view kAllocator = "_ScopedAllocator";
constexpr std::string_view kScopeConcat = "_ScopedAllocatorConcat";
constexpr std::string_view kScopeSplit = "_ScopedAllocatorSplit";

// Nothing reads the backing, so its node only stands for control edges.
absl::StatusOr<Kernel> PrepareAllocator(PrepareContext& node) {
  node.SetOutput(0, DType::kFloat32, {0});
  return Kernel();
}

absl::StatusOr<Kernel> PrepareScopeConcat(PrepareContext& node) {
  const auto dtype = static_cast<DType>(node.attribute<int64_t>("T"));
  const auto& offsets = node.attribute<Ints>("_offsets");
  const auto& shapes = node.attribute<Shapes>("_shapes");
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype));
  for (int i = 0; i < node.num_inputs(); ++i) {
    if (node.input(i).shape.elements() != shapes.at(i).elements()) {
      return Invalid("the field at byte ", offsets[i], " has the shape ", shapes[i],
                     ", but its tensor has ", node.input(i).shape);
    }
  }
  const bool reshape = node.attribute<int64_t>("reshape") != 0;
  node.SetOutput(0, dtype,
                 reshape ? node.attribute<Shapes>("shape").at(0)
                         : Shape{node.attribute<int64_t>("_elements")});
  node.SetJoin({offsets.begin(), offsets.end()});
  return Kernel();
}

absl::StatusOr<Kernel> PrepareScopeSplit(PrepareContext& node) {
  const auto dtype = static_cast<DType>(node.attribute<int64_t>("T"));
  const int64_t elements = node.attribute<int64_t>("_elements");
  if (node.input(0).dtype != dtype || node.input(0).shape.elements() != elements) {
    return Invalid("its first input is ", node.input(0), ", but the scope holds ", elements, " of ",
                   dtype);
  }
  for (int i = 0; i < node.num_outputs(); ++i) {
    node.SetOutput(i, dtype, node.attribute<Shapes>("shapes").at(i));
    node.SetView(i, 0, node.attribute<Ints>("_offsets").at(i));
  }
  return Kernel();
}

// Gives the node the fields' offsets, and returns their shapes.
Shapes SetFields(Node& node, const ScopeLayout& layout, std::span<const int> fields) {
  Ints offsets;
  Shapes shapes;
  for (const int field : fields) {
    offsets.push_back(static_cast<int64_t>(layout.fields()[field].offset));
    shapes.push_back(layout.fields()[field].shape);
  }
  node.attributes.Set("T", static_cast<int64_t>(layout.dtype()));
  node.attributes.Set("_offsets", std::move(offsets));
  node.attributes.Set("_elements", layout.elements());
  return shapes;
}

class ScopeLowering {
 public:
  explicit ScopeLowering(Graph& graph) : graph_(graph) {}

  absl::Status Run() {
    for (const auto step : {&ScopeLowering::AddScope, &ScopeLowering::AddProducer,
                            &ScopeLowering::Lower, &ScopeLowering::CheckBackingIsUnread}) {
      for (Node& node : graph_.nodes) ALIQUOT_RETURN_IF_ERROR(AtNode((this->*step)(node), node));
    }
    for (const ValueId output : graph_.outputs) ALIQUOT_RETURN_IF_ERROR(CheckNotBacking(output));
    return absl::OkStatus();
  }

 private:
  struct Scope {
    const Node* node;
    ScopeLayout layout;
    std::vector<ValueId> producers;  // Of each field, where one says so.
    int64_t calls_left;
  };
  struct Field {
    Scope* scope;
    int index;
  };

  // The scope with this id, or with a field of this id.
  std::optional<Field> FindId(int64_t id) {
    auto scope = scopes_.upper_bound(id);
    if (scope == scopes_.begin()) return std::nullopt;
    const int64_t index = id - (--scope)->first - 1;
    if (index >= std::ssize(scope->second.producers)) return std::nullopt;
    return Field{&scope->second, static_cast<int>(index)};
  }

  absl::Status AddScope(Node& node) {
    if (node.op != kAllocator) return absl::OkStatus();
    const Attributes& attributes = node.attributes;
    const int64_t id = attributes.Get<int64_t>("id");
    const int64_t type = attributes.Get<int64_t>("T");
    if (id < 0 || !std::in_range<int32_t>(id)) return Invalid("its id is ", id);
    if (!std::in_range<uint8_t>(type) || SizeOf(static_cast<DType>(type)) == 0) {
      return Invalid("T is not a type");
    }
    if (node.outputs.size() != 1) return Invalid("it needs one output");
    ALIQUOT_ASSIGN_OR_RETURN(
        const ScopeLayout layout,
        ScopeLayout::Padded(static_cast<DType>(type), attributes.Get<Shapes>("shapes")));
    const int64_t count = std::ssize(layout.fields());
    for (int64_t each = id; each <= id + count; ++each) {
      if (const std::optional<Field> taken = FindId(each)) {
        return Invalid("the id ", each, " belongs to '", taken->scope->node->name, "' already");
      }
    }
    const int64_t calls = attributes.Get<int64_t>("expected_call_count");
    Scope scope = {&node, layout, std::vector(count, kNoValue), calls < 0 ? count : calls};
    backings_[node.outputs[0]] = &scopes_.emplace(id, std::move(scope)).first->second;
    return absl::OkStatus();
  }

  absl::Status AddProducer(Node& node) {
    const Attribute* given = node.attributes.Find("_scoped_allocator");
    if (given == nullptr) return absl::OkStatus();
    const auto* pairs = std::get_if<Ints>(given);
    if (pairs == nullptr || pairs->size() % 2 != 0) {
      return Invalid("_scoped_allocator must list pairs of an output and a field's id");
    }
    for (size_t i = 0; i < pairs->size(); i += 2) {
      const int64_t output = (*pairs)[i];
      const int64_t id = (*pairs)[i + 1];
      if (output < 0 || output >= std::ssize(node.outputs)) {
        return Invalid("_scoped_allocator names the output ", output, ", which it does not have");
      }
      const std::optional<Field> field = FindId(id);
      if (!field) return Invalid("no scope in the step has a field with the id ", id);
      Scope& scope = *field->scope;
      if (field->index < 0) return Invalid("the id ", id, " is that of a backing, not a field");
      if (std::exchange(scope.producers[field->index], node.outputs[output]) != kNoValue) {
        return Invalid("the field with the id ", id, " has two producers");
      }
      if (!fields_.emplace(node.outputs[output], *field).second) {
        return Invalid("output ", output, " is given two fields");
      }
      if (--scope.calls_left < 0) {
        return Invalid("'", scope.node->name, "' has more producers than its expected_call_count");
      }
    }
    return absl::OkStatus();
  }

  // The field of each input but the first: the one that its producer names, or else by position.
  absl::StatusOr<std::vector<int>> FieldsOf(const Node& node, const Scope& scope) const {
    const int count = static_cast<int>(node.inputs.size()) - 1;
    const int64_t stated = node.attributes.Get<int64_t>("N");
    if (count < 1 || count > std::ssize(scope.producers) || (stated != 0 && stated != count)) {
      return Invalid("it lists ", count, " fields, where N is ", stated, " and '", scope.node->name,
                     "' has ", scope.producers.size());
    }
    const int64_t type = node.attributes.Get<int64_t>("T");
    if (type != 0 && type != static_cast<int64_t>(scope.layout.dtype())) {
      return Invalid("T differs from the ", scope.layout.dtype(), " of '", scope.node->name, "'");
    }
    std::vector<int> fields;
    for (int i = 0; i < count; ++i) {
      if (node.inputs[i + 1] == kNoValue) return Invalid("input ", i + 1, " is missing");
      const auto named = fields_.find(node.inputs[i + 1]);
      const bool is_named = named != fields_.end() && named->second.scope == &scope;
      fields.push_back(is_named ? named->second.index : i);
    }
    return fields;
  }

  absl::Status Lower(Node& node) {
    if (node.op == kScopeConcat) return LowerConcat(node);
    return node.op == kScopeSplit ? LowerSplit(node) : absl::OkStatus();
  }

  absl::Status LowerConcat(Node& node) {
    const auto backing = backings_.find(node.inputs.empty() ? kNoValue : node.inputs[0]);
    if (backing == backings_.end()) return Invalid("its first input is not a _ScopedAllocator");
    const Scope& scope = *backing->second;
    ALIQUOT_ASSIGN_OR_RETURN(const std::vector<int> listed, FieldsOf(node, scope));
    ALIQUOT_RETURN_IF_ERROR(CheckJoinedShape(node, scope.layout));
    std::vector<ValueId> parts(scope.producers.size(), kNoValue);
    for (size_t i = 0; i < listed.size(); ++i) {
      if (std::exchange(parts[listed[i]], node.inputs[i + 1]) != kNoValue) {
        return Invalid("two of its inputs are field ", listed[i], " of '", scope.node->name, "'");
      }
    }
    node.after.push_back(backing->first);
    node.inputs.clear();
    std::vector<int> fields;
    for (int field = 0; field < std::ssize(parts); ++field) {
      // A field that nothing produces is like padding.
      if (parts[field] == kNoValue && scope.producers[field] == kNoValue) continue;
      if (parts[field] == kNoValue) {
        return Invalid("it leaves out the field '", graph_.values[scope.producers[field]].name,
                       "'");
      }
      node.inputs.push_back(parts[field]);
      fields.push_back(field);
    }
    SetConcatFields(node, scope.layout, fields);
    return absl::OkStatus();
  }

  static absl::Status CheckJoinedShape(const Node& node, const ScopeLayout& layout) {
    const auto& shapes = node.attributes.Get<Shapes>("shape");
    const bool reshape = node.attributes.Get<int64_t>("reshape") != 0;
    if (shapes.empty()) return reshape ? Invalid("reshape needs a shape") : absl::OkStatus();
    ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(layout.dtype(), shapes[0]));
    if (reshape ? bytes == layout.bytes() : bytes <= layout.bytes()) return absl::OkStatus();
    return Invalid("its shape is ", shapes[0], ", but the backing has ", layout.elements(),
                   " elements, padding included");
  }

  absl::Status LowerSplit(Node& node) {
    if (node.inputs.size() != node.outputs.size() + 1 || node.outputs.empty()) {
      return Invalid("it needs the joined tensor, and then a field for each output");
    }
    const auto named = fields_.find(node.inputs[1]);
    const auto stated = scopes_.find(node.attributes.Get<int64_t>("id"));
    // A field can be in two scopes: born in one, and listed by the Concat of another.
    const Scope* scope = stated != scopes_.end()  ? &stated->second
                         : named != fields_.end() ? named->second.scope
                                                  : nullptr;
    if (scope == nullptr) return Invalid("neither its id nor its fields name a scope");
    ALIQUOT_ASSIGN_OR_RETURN(const std::vector<int> fields, FieldsOf(node, *scope));
    node.after.insert(node.after.end(), node.inputs.begin() + 1, node.inputs.end());
    node.inputs.resize(1);
    SetSplitFields(node, scope->layout, fields);
    return absl::OkStatus();
  }

  absl::Status CheckNotBacking(ValueId value) const {
    if (!backings_.contains(value)) return absl::OkStatus();
    return Invalid("the backing '", graph_.values[value].name,
                   "' has no values of its own: read its _ScopedAllocatorConcat");
  }

  absl::Status CheckBackingIsUnread(Node& node) {
    for (const ValueId input : node.inputs) ALIQUOT_RETURN_IF_ERROR(CheckNotBacking(input));
    return absl::OkStatus();
  }

  Graph& graph_;
  std::map<int64_t, Scope> scopes_;
  absl::flat_hash_map<ValueId, Scope*> backings_;
  absl::flat_hash_map<ValueId, Field> fields_;
};

}  // namespace

void RegisterScopeOps() {
  const auto with = [](Attributes attributes) {
    attributes.Set("T", 0);
    attributes.Set("id", 0);
    attributes.Set("sa_name", "");
    return attributes;
  };
  RegisterOp(
      {.name = std::string(kAllocator),
       .inputs = {0},
       .attributes = with({{"shapes", Shapes{}}, {"shape", Shapes{}}, {"expected_call_count", -1}}),
       .prepare = PrepareAllocator});
  RegisterOp({.name = std::string(kScopeConcat),
              .inputs = {1, kUnbounded},
              .attributes = with({{"N", 0}, {"shape", Shapes{}}, {"reshape", 0}}),
              .views = Views::kJoins,
              .prepare = PrepareScopeConcat});
  RegisterOp({.name = std::string(kScopeSplit),
              .outputs = {1, kUnbounded},
              .attributes = with({{"N", 0}, {"shapes", Shapes{}}}),
              .views = Views::kSlices,
              .prepare = PrepareScopeSplit});
}

absl::Status LowerScopes(Graph& graph, const ModelOptions& /*options*/) {
  return ScopeLowering(graph).Run();
}

void SetConcatFields(Node& concat, const ScopeLayout& layout, std::span<const int> fields) {
  concat.attributes.Set("_shapes", SetFields(concat, layout, fields));
}

void SetSplitFields(Node& split, const ScopeLayout& layout, std::span<const int> fields) {
  Shapes shapes = SetFields(split, layout, fields);
  // The node's own shapes may view the fields differently.
  const auto& stated = split.attributes.Get<Shapes>("shapes");
  const auto fits = [&](const Shape& own, const Shape& field) {
    return ByteSize(layout.dtype(), own).ok() && own.elements() == field.elements();
  };
  if (!std::ranges::equal(stated, shapes, fits)) split.attributes.Set("shapes", std::move(shapes));
}

}  // namespace aliquot::ops
