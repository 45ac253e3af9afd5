// Shows PyTorch's ops and autograd nodes to the checks, which are in the extension. It only looks,
// through the profiler's callbacks, so every thread is covered and no op takes another path. It is
// compiled against the user's own PyTorch, on the first use of --check.
#include <ATen/MapAllocator.h>
#include <ATen/SequenceNumber.h>
#include <ATen/core/function_schema.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "check_table.h"
#include "torch_ops.h"

namespace {

using namespace aliquot::python;

const CheckTable* table = nullptr;

ElementType TypeOf(c10::ScalarType type) {
  using enum ElementType::Kind;
  constexpr std::array kFloats = {c10::kFloat,    c10::kDouble,       c10::kHalf,
                                  c10::kBFloat16, c10::kComplexFloat, c10::kComplexDouble};
  const bool is_float = std::ranges::find(kFloats, type) != kFloats.end();
  return {NameOf(type), c10::elementSize(type),
          is_float             ? kFloat
          : type == c10::kBool ? kBool
                               : kInteger};
}

std::span<const std::byte> BytesOf(const c10::StorageImpl& storage) {
  const auto* data = static_cast<const std::byte*>(storage.data());
  return {data, data == nullptr ? 0 : storage.nbytes()};
}

// The tensors among some values, kept alive.
class Tensors {
 public:
  void Add(c10::ArrayRef<const c10::IValue> values) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (!values[i].isList()) {
        Add(values[i], i, -1);
        continue;
      }
      int item = 0;
      for (const c10::IValue& value : values[i].toListRef()) Add(value, i, item++);
    }
  }

  // As they are now.
  std::span<const TorchTensor> Describe() {
    for (size_t i = 0; i < held_.size(); ++i) {
      const c10::TensorImpl& tensor = *held_[i];
      const c10::StorageImpl& storage = *tensor.unsafe_storage().unsafeGetStorageImpl();
      TorchTensor& described = described_[i];
      described.identity = {&tensor, &storage};
      // It is one pointer, to which there is no other way.
      static_assert(sizeof tensor.version_counter() == sizeof described.identity.family);
      std::memcpy(&described.identity.family, &tensor.version_counter(), sizeof(void*));
      described.storage = BytesOf(storage);
      described.shared = at::MapAllocator::fromDataPtr(storage.data_ptr()) != nullptr;
      described.requires_grad = tensor.requires_grad();
      described.type = TypeOf(tensor.dtype().toScalarType());
      described.offset = tensor.storage_offset();
      described.sizes = {tensor.sizes().data(), tensor.sizes().size()};
      described.strides = {tensor.strides().data(), tensor.strides().size()};
    }
    return described_;
  }

 private:
  void Add(const c10::IValue& value, size_t argument, int item) {
    if (!value.isTensor() || !IsPlain(*value.unsafeToTensorImpl())) return;
    held_.push_back(value.toTensor().getIntrusivePtr());
    described_.push_back({static_cast<int>(argument), item});
  }

  std::vector<c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> held_;
  std::vector<TorchTensor> described_;
};

// It has no weak pointer to the tensor itself, which torch.utils.swap_tensors would refuse.
class WeakTensor final : public TorchWeakTensor {
 public:
  explicit WeakTensor(const c10::TensorImpl& tensor)
      : storage_(tensor.unsafe_storage().getWeakStorageImpl()), family_(tensor.version_counter()) {}

  int64_t Version() const override { return family_.current_version(); }
  void WithStorage(void* context, void (*use)(void*, std::span<const std::byte>)) const override {
    if (const auto storage = storage_.lock()) use(context, BytesOf(*storage));
  }

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  c10::VariableVersion family_;
};

TorchWeakTensor* Follow(const TorchIdentity& identity) {
  return new WeakTensor(*static_cast<const c10::TensorImpl*>(identity.tensor));
}

struct Schema {
  explicit Schema(c10::FunctionSchema from) : source(std::move(from)) {
    for (const auto* list : {&source.arguments(), &source.returns()}) {
      for (size_t i = 0; i < list->size(); ++i) {
        const c10::Argument& argument = (*list)[i];
        const c10::AliasInfo* alias = argument.alias_info();
        if (argument.name() == "beta") beta = i;
        if (argument.name() == "training" || argument.name() == "train") training = i;
        all.push_back({argument.name().c_str(), alias != nullptr,
                       alias != nullptr && alias->isWrite(), argument.is_out()});
      }
    }
    const size_t count = source.arguments().size();
    described = {source.name().c_str(), std::span(all).first(count), std::span(all).subspan(count)};
  }

  const c10::FunctionSchema source;
  std::vector<TorchArgument> all;
  TorchSchema described;
  size_t beta = SIZE_MAX;
  size_t training = SIZE_MAX;
};

// Null for what is no op. ATen's ops stay for good, and the address of the name tells them apart.
std::shared_ptr<const Schema> SchemaOf(const at::RecordFunction& function) {
  thread_local std::unordered_map<const char*, std::shared_ptr<const Schema>> of_aten;
  if (const auto found = of_aten.find(function.name()); found != of_aten.end()) {
    return found->second;
  }
  auto source = function.operator_schema();
  if (!source) return nullptr;
  auto schema = std::make_shared<const Schema>(*std::move(source));
  if (std::strncmp(function.name(), "aten::", 6) == 0) of_aten[function.name()] = schema;
  return schema;
}

struct Context final : at::ObserverContext {
  std::shared_ptr<const Schema> schema;
  Tensors inputs;
  int exceptions = std::uncaught_exceptions();
  void* call = nullptr;
};

bool IsZero(c10::ArrayRef<const c10::IValue> values, size_t index) {
  if (index >= values.size()) return false;
  const c10::IValue& value = values[index];
  if (value.isBool()) return !value.toBool();
  return value.isInt() ? value.toInt() == 0 : value.isDouble() && value.toDouble() == 0;
}

std::unique_ptr<at::ObserverContext> Begin(const at::RecordFunction& function) {
  const bool backward = function.scope() == at::RecordScope::BACKWARD_FUNCTION;
  if (function.isAsync() || !(backward || table->is_watching())) return nullptr;
  auto context = std::make_unique<Context>();
  TorchCall call{.name = function.name(), .follow = Follow};
  if (backward) {
    call.kind = TorchCall::Kind::kBackward;
    call.thread = function.forwardThreadId();
    call.sequence = function.seqNr();
  } else {
    context->schema = SchemaOf(function);
    if (const Schema* schema = context->schema.get()) {
      call.schema = &schema->described;
      call.ignores_self = IsZero(function.inputs(), schema->beta);
      call.evaluates = IsZero(function.inputs(), schema->training);
      call.sequence = at::sequence_number::peek();
    } else if (function.seqNr() >= 0) {
      call.kind = TorchCall::Kind::kFunction;
      call.sequence = function.seqNr();
    } else {
      return nullptr;
    }
    context->inputs.Add(function.inputs());
    call.inputs = context->inputs.Describe();
    call.thread = at::RecordFunction::currentThreadId();
  }
  context->call = table->begin(call);
  if (call.kind == TorchCall::Kind::kFunction) context->inputs = {};
  return context;
}

void End(const at::RecordFunction& function, at::ObserverContext* given) {
  auto* context = static_cast<Context*>(given);
  if (context == nullptr || context->call == nullptr) return;
  Tensors results;
  const std::vector<c10::IValue>& outputs = function.outputs();
  if (context->schema)
    results.Add(c10::ArrayRef<const c10::IValue>(outputs.data(), outputs.size()));
  table->end(context->call,
             {std::uncaught_exceptions() > context->exceptions, context->inputs.Describe(),
              results.Describe(), at::sequence_number::peek()});
}

}  // namespace

// Starts watching, or with a null table, stops.
extern "C" void aliquot_check_torch(const CheckTable* check_table) {
  if (check_table == nullptr) return SetCallbacks({});
  table = check_table;
  // A node's inputs are not asked for: holding a gradient would make autograd copy it.
  SetCallbacks(
      {at::RecordFunctionCallback(Begin, End)
           .needsInputs(true)
           .needsOutputs(true)
           .scopes({at::RecordScope::FUNCTION}),
       at::RecordFunctionCallback(Begin, End).scopes({at::RecordScope::BACKWARD_FUNCTION})});
}
