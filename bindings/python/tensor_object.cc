#include "bindings/python/tensor_object.h"

namespace aliquot::python {
namespace {

static_assert(std::is_same_v<Py_ssize_t, int64_t>, "shapes are handed to Python as they are");

struct TensorObject {
  PyObject base;
  Tensor tensor;
  Shape strides;  // In bytes.
};

PyTypeObject* tensor_type = nullptr;

TensorObject& Self(PyObject* self) { return *reinterpret_cast<TensorObject*>(self); }

Shape StridesOf(const Shape& shape, int64_t element) {
  Shape strides(shape.size());
  for (int axis = 0; axis < shape.rank(); ++axis) {
    strides[axis] = element * shape.elements(axis + 1, shape.rank());
  }
  return strides;
}

struct TypeCodes {
  const char* format;  // For the buffer protocol; null if it has none.
  uint8_t dlpack;
};

TypeCodes CodesOf(DType dtype) {
  enum : uint8_t { kInt = 0, kUint = 1, kFloat = 2, kBfloat = 4, kComplex = 5, kBool = 6 };
  // In the order of DType's numbers.
  constexpr TypeCodes kCodes[] = {{},
                                  {"f", kFloat},
                                  {"B", kUint},
                                  {"b", kInt},
                                  {"H", kUint},
                                  {"h", kInt},
                                  {"i", kInt},
                                  {"l", kInt},
                                  {},
                                  {"?", kBool},
                                  {"e", kFloat},
                                  {"d", kFloat},
                                  {"I", kUint},
                                  {"L", kUint},
                                  {"Zf", kComplex},
                                  {"Zd", kComplex},
                                  {nullptr, kBfloat}};
  return kCodes[static_cast<size_t>(dtype)];
}

int GetBuffer(PyObject* self, Py_buffer* view, int flags) {
  Tensor& tensor = Self(self).tensor;
  const auto bytes = static_cast<Py_ssize_t>(tensor.bytes());
  if (PyBuffer_FillInfo(view, self, tensor.raw(), bytes, /*readonly=*/0, flags) != 0) return -1;
  if ((flags & PyBUF_ND) == 0) return 0;
  view->itemsize = static_cast<Py_ssize_t>(SizeOf(tensor.dtype()));
  view->ndim = tensor.shape().rank();
  view->shape = const_cast<int64_t*>(tensor.shape().data());
  if (view->strides != nullptr) view->strides = Self(self).strides.data();
  if (view->format != nullptr) view->format = const_cast<char*>(CodesOf(tensor.dtype()).format);

  const char* refusal = nullptr;
  if ((flags & PyBUF_FORMAT) != 0 && view->format == nullptr) {
    refusal = "the buffer protocol has no bfloat16; use DLPack";
  } else if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS &&
             PyBuffer_IsContiguous(view, 'F') == 0) {
    refusal = "the tensor is not in Fortran order";
  }
  if (refusal == nullptr) return 0;
  PyBuffer_Release(view);
  PyErr_SetString(PyExc_BufferError, refusal);
  return -1;
}

// The layouts that the DLPack standard fixes, before and since its version 1.0.
struct DlTensor {
  void* data;
  int32_t device_type = 1;  // The CPU.
  int32_t device_id = 0;
  int32_t rank;
  uint8_t type_code;
  uint8_t bits;
  uint16_t lanes = 1;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset = 0;
};

struct DlLegacy {
  static constexpr char kName[] = "dltensor";
  DlTensor tensor;
  void* context;
  void (*deleter)(DlLegacy*);
};

struct DlVersioned {
  static constexpr char kName[] = "dltensor_versioned";
  uint32_t major = 1;
  uint32_t minor = 0;
  void* context;
  void (*deleter)(DlVersioned*);
  uint64_t flags = 0;
  DlTensor tensor;
};

// The consumer keeps a handle of its own, which it can drop without the GIL.
template <typename Managed>
Object Export(const Tensor& tensor, [[maybe_unused]] bool is_copy) {
  struct Context {
    Tensor tensor;
    Shape strides;
    Managed managed{};
  };
  std::unique_ptr<Context> context(new Context{tensor, StridesOf(tensor.shape(), 1)});
  Managed& managed = context->managed;
  managed.tensor = {.data = context->tensor.raw(),
                    .rank = tensor.shape().rank(),
                    .type_code = CodesOf(tensor.dtype()).dlpack,
                    .bits = static_cast<uint8_t>(8 * SizeOf(tensor.dtype())),
                    .shape = context->tensor.shape().data(),
                    .strides = context->strides.data()};
  if constexpr (std::is_same_v<Managed, DlVersioned>) {
    constexpr uint64_t kIsCopied = 2;
    managed.flags = is_copy ? kIsCopied : 0;
  }
  managed.deleter = [](Managed* self) { delete static_cast<Context*>(self->context); };
  Object capsule = Own(PyCapsule_New(&managed, Managed::kName, [](PyObject* self) {
    // A consumer that takes the tensor renames the capsule.
    if (PyCapsule_IsValid(self, Managed::kName) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  }));
  managed.context = context.release();
  return capsule;
}

PyObject* DlPack(PyObject* self, PyObject* args, PyObject* keywords) {
  return Translate([&] {
    const char* names[] = {"stream", "max_version", "dl_device", "copy", nullptr};
    PyObject *stream = Py_None, *version = Py_None, *device = Py_None, *copy = Py_None;
    if (PyArg_ParseTupleAndKeywords(args, keywords, "|$OOOO", const_cast<char**>(names), &stream,
                                    &version, &device, &copy) == 0) {
      throw Raised();
    }
    if (stream != Py_None || (device != Py_None && ToShape(device) != Shape{1, 0})) {
      Raise(PyExc_BufferError, "the tensor can be exported only to the CPU, with no stream");
    }
    Tensor tensor = Self(self).tensor;
    const bool is_copy = copy == Py_True;
    if (is_copy) tensor = ValueOrRaise(tensor.Clone());
    const bool versioned = version != Py_None && ToShape(version) >= Shape{1};
    return versioned ? Export<DlVersioned>(tensor, is_copy) : Export<DlLegacy>(tensor, is_copy);
  });
}

PyObject* DlPackDevice(PyObject*, PyObject*) { return Py_BuildValue("(ii)", 1, 0); }

PyObject* GetShape(PyObject* self, void*) {
  return Translate([self] { return ToTuple(Self(self).tensor.shape(), FromInt); });
}

PyObject* GetDType(PyObject* self, void*) {
  return Translate([self] { return FromText(NameOf(Self(self).tensor.dtype())); });
}

void Destroy(PyObject* self) {
  std::destroy_at(&Self(self).tensor);
  std::destroy_at(&Self(self).strides);
  PyObject_Free(self);
  Py_DecRef(reinterpret_cast<PyObject*>(tensor_type));
}

}  // namespace

void AddTensorType(PyObject* module) {
  static PyMethodDef methods[] = {
      {"__dlpack__", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(DlPack)),
       METH_VARARGS | METH_KEYWORDS},
      {"__dlpack_device__", DlPackDevice, METH_NOARGS},
      {}};
  static PyGetSetDef properties[] = {{"shape", GetShape}, {"dtype", GetDType}, {}};
  PyType_Slot slots[] = {
      {Py_tp_doc, const_cast<char*>("Memory for numpy.asarray, torch.from_dlpack or memoryview.")},
      {Py_tp_dealloc, reinterpret_cast<void*>(Destroy)},
      {Py_bf_getbuffer, reinterpret_cast<void*>(GetBuffer)},
      {Py_tp_methods, methods},
      {Py_tp_getset, properties},
      {}};
  PyType_Spec spec = {"aliquot.Tensor", sizeof(TensorObject), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  tensor_type = reinterpret_cast<PyTypeObject*>(Own(PyType_FromSpec(&spec)).release());
  if (PyModule_AddType(module, tensor_type) != 0) throw Raised();
}

Object FromTensor(Tensor tensor) {
  Shape strides = StridesOf(tensor.shape(), static_cast<int64_t>(SizeOf(tensor.dtype())));
  Object object = Own(PyType_GenericAlloc(tensor_type, 0));
  std::construct_at(&Self(object.get()).tensor, std::move(tensor));
  std::construct_at(&Self(object.get()).strides, std::move(strides));
  return object;
}

}  // namespace aliquot::python
