#include "runtime/formats/onnx/function.h"

#include <google/protobuf/unknown_field_set.h>

namespace aliquot::internal {
namespace {

// Newer than some distributions' ONNX.
constexpr int kDefaultsField = 11, kFunctionOverloadField = 13, kNodeOverloadField = 8;

std::vector<std::string> FieldsOf(const google::protobuf::MessageLite& message, int number) {
  google::protobuf::UnknownFieldSet fields;
  fields.ParseFromString(message.SerializeAsString());
  std::vector<std::string> found;
  for (int i = 0; i < fields.field_count(); ++i) {
    const google::protobuf::UnknownField& field = fields.field(i);
    if (field.number() == number &&
        field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      found.emplace_back(field.length_delimited());
    }
  }
  return found;
}

std::string OverloadOf(const google::protobuf::MessageLite& message, int number) {
  const std::vector<std::string> fields = FieldsOf(message, number);
  return fields.empty() ? "" : fields.back();
}

}  // namespace

FunctionTable::FunctionTable(const onnx::ModelProto& model) {
  for (const onnx::FunctionProto& proto : model.functions()) {
    Function& function =
        functions_[{proto.domain(), proto.name(), OverloadOf(proto, kFunctionOverloadField)}];
    function.proto = &proto;
    for (const std::string& bytes : FieldsOf(proto, kDefaultsField)) {
      function.defaults.emplace_back().ParseFromString(bytes);
    }
  }
}

const FunctionTable::Function* FunctionTable::Find(const onnx::NodeProto& node) const {
  if (functions_.empty()) return nullptr;
  const auto found =
      functions_.find({node.domain(), node.op_type(), OverloadOf(node, kNodeOverloadField)});
  return found != functions_.end() ? &found->second : nullptr;
}

FunctionCall::FunctionCall(const FunctionTable::Function& function, const onnx::NodeProto& node,
                           const FunctionCall* outer, std::string prefix)
    : prefix_(std::move(prefix)), names_{{"", ""}} {
  const auto outside = [&](const std::string& name) {
    return outer != nullptr ? outer->Rename(name) : name;
  };
  const onnx::FunctionProto& proto = *function.proto;
  for (int i = 0; i < proto.input_size(); ++i) {
    names_.emplace(proto.input(i), i < node.input_size() ? outside(node.input(i)) : "");
  }
  for (int i = 0; i < std::min(proto.output_size(), node.output_size()); ++i) {
    if (!node.output(i).empty()) names_.emplace(proto.output(i), outside(node.output(i)));
  }
  for (const onnx::AttributeProto& given : node.attribute()) {
    const onnx::AttributeProto* value = outer != nullptr ? outer->Resolve(given) : &given;
    if (value != nullptr) attributes_.emplace(given.name(), value);
  }
  for (const onnx::AttributeProto& fallback : function.defaults)
    attributes_.emplace(fallback.name(), &fallback);
}

std::string FunctionCall::Rename(const std::string& name) const {
  const auto found = names_.find(name);
  return found != names_.end() ? found->second : prefix_ + name;
}

const onnx::AttributeProto* FunctionCall::Resolve(const onnx::AttributeProto& attribute) const {
  if (attribute.ref_attr_name().empty()) return &attribute;
  const auto found = attributes_.find(attribute.ref_attr_name());
  return found != attributes_.end() ? found->second : nullptr;
}

}  // namespace aliquot::internal
