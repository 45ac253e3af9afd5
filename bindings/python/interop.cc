#include "bindings/python/interop.h"

#include "aliquot/allocator/status.h"

namespace aliquot::python {
namespace {

PyObject* ExceptionFor(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kResourceExhausted:
      return PyExc_MemoryError;
    case absl::StatusCode::kUnimplemented:
      return PyExc_NotImplementedError;
    case absl::StatusCode::kCancelled:
      return PyExc_InterruptedError;
    case absl::StatusCode::kInternal:
      return PyExc_RuntimeError;
    default:
      return PyExc_ValueError;
  }
}

}  // namespace

void Raise(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw Raised();
}

void Raise(const absl::Status& status) {
  PyErr_SetObject(ExceptionFor(status.code()), FromText(std::string(status.message())).get());
  throw Raised();
}

int64_t ToInt(PyObject* number) {
  const int64_t value = PyLong_AsLongLong(number);
  if (value == -1 && PyErr_Occurred() != nullptr) throw Raised();
  return value;
}

std::optional<int64_t> ToOptionalInt(PyObject* number) {
  if (number == Py_None) return std::nullopt;
  return ToInt(number);
}

Shape ToShape(PyObject* sequence) {
  const std::vector<int64_t> dimensions = ToVector(sequence, ToInt);
  return {dimensions.begin(), dimensions.end()};
}

DType ToDType(const char* name) {
  for (int number = 0; number <= static_cast<int>(DType::kBfloat16); ++number) {
    const auto dtype = static_cast<DType>(number);
    if (SizeOf(dtype) > 0 && NameOf(dtype) == name) return dtype;
  }
  Raise(PyExc_TypeError, Text("aliquot has no element type ", name).c_str());
}

Object FromText(std::string_view text) {
  return Own(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape"));
}

}  // namespace aliquot::python
