// Holds one call of a custom op to its schema.
#pragma once

#include <vector>

#include "bindings/python/check/operand.h"

namespace aliquot::python {

class SchemaCheck {
 public:
  // Copies what the op must not change. The schema must outlive this.
  SchemaCheck(const TorchCall& call, const std::vector<Operand>& inputs);

  // Reports what the op did that its schema does not allow. `inputs` are as they are now. Unless
  // the op ran `alone`, a change beside its outputs may be the rightful work of another thread.
  void Finish(const std::vector<Operand>& inputs, const std::vector<Operand>& results, bool alone);

 private:
  // An input, with a copy of its bytes, and if it may be written, of the bytes round it too.
  struct Copy {
    Operand operand;
    const std::byte* from;
    std::vector<std::byte> bytes;
  };

  bool IsWritten(const Operand& input) const;
  void CheckUnchanged(const Copy& copy) const;
  void CheckNeighbours(const Copy& copy) const;
  void CheckDeclaredAlias(const Operand& result, const std::vector<Operand>& inputs) const;
  // These three return false if they have reported an alias.
  bool CheckNoAlias(const Operand& result, const std::vector<Operand>& inputs,
                    std::span<const Operand> earlier_results) const;
  bool CheckIsNew(const Operand& result) const;
  bool ReportAlias(const Operand& result, ByteOffsets bytes, const std::string& other) const;
  void CheckWritten(const Operand& output, std::string name) const;

  const TorchSchema& schema_;
  TorchWeakTensor* (*const follow_)(const TorchIdentity&);
  const uint64_t began_;
  std::vector<Copy> copies_;
};

}  // namespace aliquot::python
