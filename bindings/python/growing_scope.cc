#include "bindings/python/growing_scope.h"

#include "aliquot/scoped/growing_scope.h"
#include "bindings/python/capsule.h"
#include "bindings/python/host_memory.h"
#include "bindings/python/tensor_object.h"

namespace aliquot::python {
namespace {

constexpr char kGrowingCapsule[] = "aliquot.GrowingScope";

// Takes the scope and then up to two numbers.
GrowingScope& ParseGrowing(PyObject* args, int64_t* first = nullptr, int64_t* second = nullptr) {
  PyObject* capsule = nullptr;
  Parse(args, second != nullptr ? "Oll" : first != nullptr ? "Ol" : "O", &capsule, first, second);
  return FromCapsule<GrowingScope>(capsule, kGrowingCapsule);
}

Object NewGrowing(PyObject* args) {
  const char* dtype = nullptr;
  PyObject* row_shape = nullptr;
  Parse(args, "sO", &dtype, &row_shape);
  const auto meter = [](const void* pages, size_t bytes) {
    return HostMemory::Get().Charge(pages, bytes);
  };
  return ToCapsule(ValueOrRaise(GrowingScope::Create(ToDType(dtype), ToShape(row_shape),
                                                     GrowingScope::kDefaultReservation, meter)),
                   kGrowingCapsule);
}

Object CloneGrowing(PyObject* args) { return ToCapsule(ParseGrowing(args), kGrowingCapsule); }

Object JoinGrowing(PyObject* args) { return FromTensor(ParseGrowing(args).joined()); }

Object ExtendGrowing(PyObject* args) {
  int64_t count = 0;
  GrowingScope& scope = ParseGrowing(args, &count);
  return FromTensor(ValueOrRaise(scope.Extend(count)));
}

Object KeepGrowing(PyObject* args) {
  int64_t begin = 0, end = 0;
  GrowingScope& scope = ParseGrowing(args, &begin, &end);
  if (const absl::Status status = scope.Keep(begin, end); !status.ok()) Raise(status);
  return None();
}

Object CopiedByGrowing(PyObject* args) { return Build("k", ParseGrowing(args).copied_bytes()); }

}  // namespace

void AddGrowingScopeFunctions(PyObject* module) {
  static PyMethodDef table[] = {Entry<NewGrowing>("growing_new"),
                                Entry<CloneGrowing>("growing_clone"),
                                Entry<JoinGrowing>("growing_joined"),
                                Entry<ExtendGrowing>("growing_extend"),
                                Entry<KeepGrowing>("growing_keep"),
                                Entry<CopiedByGrowing>("growing_copied"),
                                {}};
  if (PyModule_AddFunctions(module, table) != 0) throw Raised();
}

}  // namespace aliquot::python
