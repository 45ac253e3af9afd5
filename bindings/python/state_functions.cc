#include "bindings/python/state_functions.h"

#include "aliquot/runtime/state.h"
#include "bindings/python/capsule.h"
#include "bindings/python/loans.h"
#include "bindings/python/tensor_object.h"

namespace aliquot::python {
namespace {

// Takes the state and then up to two objects.
State& ParseState(PyObject* args, PyObject** first = nullptr, PyObject** second = nullptr) {
  PyObject* capsule = nullptr;
  Parse(args, second != nullptr ? "OOO" : first != nullptr ? "OO" : "O", &capsule, first, second);
  return FromCapsule<State>(capsule, kStateCapsule);
}

void RaiseIfFailed(const absl::Status& status) {
  if (absl::IsNotFound(status)) Raise(PyExc_KeyError, std::string(status.message()).c_str());
  if (!status.ok()) Raise(status);
}

Object NewState(PyObject* args) {
  PyObject *capsule = nullptr, *outputs = nullptr, *inputs = nullptr;
  Parse(args, "OOO", &capsule, &outputs, &inputs);
  const Model& model = FromCapsule<Model>(capsule, kModelCapsule);
  const std::vector<std::string> targets = ToVector(inputs, ToName);
  StatePairs pairs;
  size_t index = 0;
  for (const std::string& output : ToVector(outputs, ToName)) pairs[output] = targets.at(index++);
  return ToCapsule(ValueOrRaise(WithoutGil([&] { return State::Create(model, pairs); })),
                   kStateCapsule);
}

Object DescribeState(PyObject* args) {
  const State& state = ParseState(args);
  const auto from_pair = [](const auto& pair) {
    return Build("(OO)", FromText(pair.first).get(), FromText(pair.second).get());
  };
  return Build("(OO)", ToTuple(state.pairs(), from_pair).get(),
               ToTuple(state.output_names(), FromText).get());
}

Object MeasureState(PyObject* args) {
  const State& state = ParseState(args);
  return Build("(lk)", state.length(), state.bytes());
}

Object GetFromState(PyObject* args) {
  PyObject* name = nullptr;
  const State& state = ParseState(args, &name);
  absl::StatusOr<Tensor> value = state.Get(ToName(name));
  RaiseIfFailed(value.status());
  return FromTensor(*std::move(value));
}

Object SetInState(PyObject* args) {
  PyObject *name = nullptr, *array = nullptr;
  State& state = ParseState(args, &name, &array);
  Loans loans;
  RaiseIfFailed(state.Set(ToName(name), loans.Borrow(array, 0)));
  return None();
}

Object TruncateState(PyObject* args) {
  PyObject* length = nullptr;
  State& state = ParseState(args, &length);
  RaiseIfFailed(state.Truncate(ToInt(length)));
  return None();
}

Object ResetState(PyObject* args) {
  ParseState(args).Reset();
  return None();
}

Object CloneState(PyObject* args) { return ToCapsule(ParseState(args).Clone(), kStateCapsule); }

}  // namespace

void AddStateFunctions(PyObject* module) {
  static PyMethodDef table[] = {Entry<NewState>("state_new"),
                                Entry<DescribeState>("state_describe"),
                                Entry<MeasureState>("state_sizes"),
                                Entry<GetFromState>("state_get"),
                                Entry<SetInState>("state_set"),
                                Entry<TruncateState>("state_truncate"),
                                Entry<ResetState>("state_reset"),
                                Entry<CloneState>("state_clone"),
                                {}};
  if (PyModule_AddFunctions(module, table) != 0) throw Raised();
}

}  // namespace aliquot::python
