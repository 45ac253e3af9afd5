// How the shim in torch_check.cpp tells the extension what PyTorch runs. Everything may be called
// from any thread, and what is passed by reference is valid during the call only.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace aliquot::python {

struct ElementType {
  enum class Kind : uint8_t { kFloat, kInteger, kBool };

  const char* name = "";  // Static.
  size_t bytes = 1;
  Kind kind = Kind::kInteger;
};

// An argument or a result in an op's schema.
struct TorchArgument {
  const char* name = "";
  bool aliased = false;  // Tensor(a), and Tensor(a!) too.
  bool written = false;  // Tensor(a!).
  bool is_out = false;
};

struct TorchSchema {
  const char* name = "";  // As in "aten::mm".
  std::span<const TorchArgument> arguments;
  std::span<const TorchArgument> results;
};

// Which tensor it is. None of these is ever dereferenced outside the shim.
struct TorchIdentity {
  const void* tensor = nullptr;
  const void* storage = nullptr;
  const void* family = nullptr;  // The version counter, which views share; null if it has none.
};

// A strided tensor in the CPU's memory. Others are left out.
struct TorchTensor {
  int argument = 0;  // Its place in the schema.
  int item = -1;     // Its place in a list.
  TorchIdentity identity;
  std::span<const std::byte> storage;
  bool shared = false;  // With other processes.
  bool requires_grad = false;
  ElementType type;
  int64_t offset = 0;  // In elements, as the strides are.
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
};

// Follows a tensor without keeping its memory. While it lives, its storage and its family keep
// their identities. Using or dropping it may take the GIL.
class TorchWeakTensor {
 public:
  virtual ~TorchWeakTensor() = default;
  virtual int64_t Version() const = 0;  // Only if it has a family.
  // Calls `use` with the storage as it is now, unless that is gone.
  virtual void WithStorage(void* context, void (*use)(void*, std::span<const std::byte>)) const = 0;
};

struct TorchCall {
  enum class Kind : uint8_t {
    kOp,
    kFunction,  // The forward pass of a torch.autograd.Function.
    kBackward,  // A node of the backward pass.
  };

  Kind kind = Kind::kOp;
  const char* name = "";
  const TorchSchema* schema = nullptr;  // Of an op.
  bool ignores_self = false;            // Its `beta` is zero.
  bool evaluates = false;               // Its `training` or `train` is false.
  std::span<const TorchTensor> inputs;
  // Autograd numbers the nodes that each thread makes. For a node, these are its own; otherwise,
  // those of the first that the call makes.
  uint64_t thread = 0;
  uint64_t sequence = 0;
  // For a tensor of this call. The caller owns the result.
  TorchWeakTensor* (*follow)(const TorchIdentity&) = nullptr;
};

struct TorchReturn {
  bool threw = false;
  std::span<const TorchTensor> inputs;  // As they are now. Only ops have these two.
  std::span<const TorchTensor> results;
  uint64_t sequence = 0;  // Of the next node that the thread will make.
};

struct CheckTable {
  // False within one of PyTorch's own ops, whose inside is not looked at.
  bool (*is_watching)();
  // `end` gets the result, on the same thread, unless it is null. Calls nest.
  void* (*begin)(const TorchCall&);
  void (*end)(void* call, const TorchReturn&);
};

}  // namespace aliquot::python
