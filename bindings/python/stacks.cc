#include "bindings/python/stacks.h"

#include <unordered_map>

#include "bindings/python/interop.h"

namespace aliquot::python {
namespace {

struct Names {
  Object code;  // Kept, so that its address stays its own.
  std::string file;
  std::string function;
  bool hidden;
};

// Guarded by the GIL, and never destroyed, since that would be after the interpreter.
auto& hidden_prefix = *new std::string;
auto& names_by_code = *new std::unordered_map<PyObject*, Names>;

std::string TextOf(PyObject* code, const char* attribute) {
  const Object text = Own(PyObject_GetAttrString(code, attribute));
  const Object bytes = Own(PyUnicode_AsEncodedString(text.get(), "utf-8", "backslashreplace"));
  return PyBytes_AsString(bytes.get());
}

const Names& NamesOf(PyFrameObject* frame) {
  Object code(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  PyObject* const key = code.get();
  if (const auto found = names_by_code.find(key); found != names_by_code.end())
    return found->second;
  std::string file = TextOf(key, "co_filename");
  const bool hidden = file.starts_with(hidden_prefix) || file.starts_with("<frozen ");
  Names names{std::move(code), std::move(file), TextOf(key, "co_qualname"), hidden};
  return names_by_code.emplace(key, std::move(names)).first->second;
}

void Walk(size_t depth, std::vector<StackFrame>& frames) {
  static PyObject* const back = PyUnicode_InternFromString("f_back");
  Object object(Py_XNewRef(reinterpret_cast<PyObject*>(PyEval_GetFrame())));
  while (object != nullptr && object.get() != Py_None && frames.size() < depth) {
    auto* frame = reinterpret_cast<PyFrameObject*>(object.get());
    if (const Names& names = NamesOf(frame); !names.hidden) {
      frames.push_back({names.file, names.function, PyFrame_GetLineNumber(frame)});
    }
    object = Own(PyObject_GetAttr(object.get(), back));
  }
}

}  // namespace

void HideFramesFrom(std::string prefix) { hidden_prefix = std::move(prefix); }

Stack CurrentStack(size_t depth) {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return {};
  thread_local std::vector<StackFrame> frames;
  frames.clear();
  const PyGILState_STATE gil = PyGILState_Ensure();
  // Making frame objects must neither disturb a pending exception nor run finalisers in here.
  PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  const bool collecting = PyGC_Disable() != 0;
  Translate([depth] {
    Walk(depth, frames);
    return Object();
  });
  if (collecting) PyGC_Enable();
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
  return frames;
}

}  // namespace aliquot::python
