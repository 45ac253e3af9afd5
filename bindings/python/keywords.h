// Arguments and results that cross between Python and C++ by name.
//
//   Object Halve(Keywords& given) {
//     return Record({{"half", FromInt(ToInt(given["number"]) / 2)}});
//   }
//   PyMethodDef functions[] = {Entry<Halve>("halve"), {}};
#pragma once

#include <map>
#include <string>

#include <absl/container/flat_hash_map.h>

#include "aliquot/allocator/status.h"
#include "bindings/python/interop.h"

namespace aliquot::python {

// The arguments of one call, which owns them. There may be up to 64.
class Keywords {
 public:
  Keywords(PyObject* const* values, PyObject* names)
      : values_(values), names_(names), count_(names != nullptr ? PyTuple_Size(names) : 0) {}

  // Raises TypeError if there is none of that name.
  PyObject* operator[](const char* name) {
    for (Py_ssize_t i = 0; i < count_; ++i) {
      if (was_read(i)) continue;
      if (PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names_, i), name) != 0) continue;
      read_ |= uint64_t{1} << i;
      return values_[i];
    }
    Raise(PyExc_TypeError, Text("the argument '", name, "' is missing, or is read twice").c_str());
  }

  // Raises TypeError if the function has passed over one.
  void CheckAllWereRead() const {
    for (Py_ssize_t i = 0; i < count_; ++i) {
      if (was_read(i)) continue;
      Own(PyErr_Format(PyExc_TypeError, "the argument %R is unknown", PyTuple_GetItem(names_, i)));
    }
  }

 private:
  bool was_read(Py_ssize_t index) const { return (read_ >> index & 1) != 0; }

  PyObject* const* values_;
  PyObject* names_;
  Py_ssize_t count_;
  uint64_t read_ = 0;
};

// A function of a module, which takes keywords only, and must read each of them once.
template <Object (*kFunction)(Keywords&)>
PyMethodDef Entry(const char* name) {
  const auto call = +[](PyObject*, PyObject* const* values, Py_ssize_t unnamed, PyObject* names) {
    return Translate([&] {
      if (unnamed > 0) Raise(PyExc_TypeError, "the function takes keywords only");
      Keywords given(values, names);
      Object result = kFunction(given);
      given.CheckAllWereRead();
      return result;
    });
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
          METH_FASTCALL | METH_KEYWORDS, nullptr};
}

// The string for a literal, made once and kept.
inline PyObject* Interned(const char* literal) {
  static auto* const strings = new absl::flat_hash_map<const void*, PyObject*>;
  if (const auto known = strings->find(literal); known != strings->end()) return known->second;
  PyObject* const made = Own(PyUnicode_InternFromString(literal)).release();
  return (*strings)[literal] = made;
}

struct Field {
  const char* name;  // A literal.
  Object value;
};

inline void AddField(PyObject* record, const Field& field) {
  if (PyDict_SetItem(record, Interned(field.name), field.value.get()) != 0) throw Raised();
}

// A dict of the fields.
inline Object Record(std::initializer_list<Field> fields) {
  Object record = Own(PyDict_New());
  for (const Field& field : fields) AddField(record.get(), field);
  return record;
}

inline bool ToBool(PyObject* value) {
  const int truth = PyObject_IsTrue(value);
  if (truth < 0) throw Raised();
  return truth != 0;
}

inline Object FromBool(bool value) { return Object(Py_NewRef(value ? Py_True : Py_False)); }

inline Object FromTextMap(const std::map<std::string, std::string>& texts) {
  Object dict = Own(PyDict_New());
  for (const auto& [key, text] : texts) {
    if (PyDict_SetItem(dict.get(), FromText(key).get(), FromText(text).get()) != 0) throw Raised();
  }
  return dict;
}

// Valid while the object is.
inline std::string_view ToBytes(PyObject* bytes) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(bytes, &data, &size) != 0) throw Raised();
  return {data, static_cast<size_t>(size)};
}

// The reverse of FromText.
inline std::string ToName(PyObject* name) {
  return std::string(
      ToBytes(Own(PyUnicode_AsEncodedString(name, "utf-8", "surrogateescape")).get()));
}

}  // namespace aliquot::python
