#include "bindings/python/state_functions.h"

#include "aliquot/runtime/state.h"
#include "bindings/python/arrays.h"
#include "bindings/python/capsule.h"
#include "bindings/python/keywords.h"

namespace aliquot::python {
namespace {

State& StateIn(Keywords& given) { return FromCapsule<State>(given["state"], kStateCapsule); }

void RaiseIfFailed(const absl::Status& status) {
  if (absl::IsNotFound(status)) Raise(PyExc_KeyError, std::string(status.message()).c_str());
  if (!status.ok()) Raise(status);
}

Object NewState(Keywords& given) {
  const Model& model = FromCapsule<Model>(given["model"], kModelCapsule);
  const std::vector<std::string> targets = ToVector(given["inputs"], ToName);
  StatePairs pairs;
  size_t index = 0;
  for (const std::string& output : ToVector(given["outputs"], ToName)) {
    pairs[output] = targets.at(index++);
  }
  return ToCapsule(ValueOrRaise(WithoutGil([&] { return State::Create(model, pairs); })),
                   kStateCapsule);
}

Object DescribeState(Keywords& given) {
  const State& state = StateIn(given);
  return Record({{"pairs", FromTextMap(state.pairs())},
                 {"output_names", ToTuple(state.output_names(), FromText)}});
}

Object LengthOfState(Keywords& given) { return FromInt(StateIn(given).length()); }

Object BytesOfState(Keywords& given) {
  return FromInt(static_cast<int64_t>(StateIn(given).bytes()));
}

Object GetFromState(Keywords& given) {
  absl::StatusOr<Tensor> value = StateIn(given).Get(ToName(given["name"]));
  RaiseIfFailed(value.status());
  return ToArray(*std::move(value));
}

Object SetInState(Keywords& given) {
  Loans loans;
  RaiseIfFailed(StateIn(given).Set(ToName(given["name"]), loans.Read(given["value"])));
  return None();
}

Object TruncateState(Keywords& given) {
  RaiseIfFailed(StateIn(given).Truncate(ToInt(given["length"])));
  return None();
}

Object ReorderState(Keywords& given) {
  RaiseIfFailed(StateIn(given).Reorder(ToVector(given["indices"], ToInt)));
  return None();
}

// Puts a new state in the place of one that a fork has left half changed, which is never freed.
Object AbandonState(Keywords& given) {
  State& state = StateIn(given);
  const Model& model = FromCapsule<Model>(given["model"], kModelCapsule);
  new (&state) State(ValueOrRaise(State::Create(model, state.pairs())));
  return None();
}

Object ResetState(Keywords& given) {
  StateIn(given).Reset();
  return None();
}

Object CloneState(Keywords& given) { return ToCapsule(StateIn(given).Clone(), kStateCapsule); }

}  // namespace

void AddStateFunctions(PyObject* module) {
  static PyMethodDef table[] = {
      Entry<NewState>("state_new"),           Entry<DescribeState>("state_describe"),
      Entry<LengthOfState>("state_length"),   Entry<BytesOfState>("state_bytes"),
      Entry<GetFromState>("state_get"),       Entry<SetInState>("state_set"),
      Entry<TruncateState>("state_truncate"), Entry<ResetState>("state_reset"),
      Entry<CloneState>("state_clone"),       Entry<ReorderState>("state_reorder"),
      Entry<AbandonState>("state_abandon"),   {}};
  if (PyModule_AddFunctions(module, table) != 0) throw Raised();
}

}  // namespace aliquot::python
