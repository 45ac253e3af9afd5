// What `_check.py` calls. `_core.pyi` gives the signatures.
#include "bindings/python/check/checker.h"
#include "bindings/python/check/hosts.h"
#include "bindings/python/check/saved_tensors.h"

namespace aliquot::python {
namespace {

Object IsChecking(PyObject*) { return Own(PyBool_FromLong(Guard() != nullptr ? 1 : 0)); }

Object CheckTableAddress(PyObject*) {
  return Build("k", reinterpret_cast<uintptr_t>(&TheCheckTable()));
}

Object WatchNumpy(PyObject* args) {
  PyObject *module = nullptr, *ufuncs = nullptr;
  Parse(args, "OO", &module, &ufuncs);
  CheckNumpy(module, ufuncs);
  return None();
}

Object ForgetSaved(PyObject*) {
  ForgetAllSaved();
  return None();
}

Object HandOverFindings(PyObject*) { return ToTuple(TakeFindings(), FromText); }

Object EmptyQuarantine(PyObject*) {
  if (const internal::GuardInspector* guard = Guard()) guard->EmptyQuarantine();
  return None();
}

Object StartTrial(PyObject* args) {
  int other_fill = 0;
  Parse(args, "p", &other_fill);
  BeginTrial(other_fill != 0);
  return None();
}

Object FinishTrial(PyObject*) { return ToTuple(EndTrial(), FromText); }

}  // namespace

void AddCheckFunctions(PyObject* module) {
  static PyMethodDef entries[] = {Entry<IsChecking>("is_checking"),
                                  Entry<CheckTableAddress>("check_table"),
                                  Entry<WatchNumpy>("check_numpy"),
                                  Entry<ForgetSaved>("forget_saved_tensors"),
                                  Entry<HandOverFindings>("take_findings"),
                                  Entry<EmptyQuarantine>("empty_quarantine"),
                                  Entry<StartTrial>("begin_trial"),
                                  Entry<FinishTrial>("end_trial"),
                                  {}};
  if (PyModule_AddFunctions(module, entries) != 0) throw Raised();
}

}  // namespace aliquot::python
