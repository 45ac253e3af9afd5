#include "bindings/python/check/schema_check.h"

#include <algorithm>
#include <cstring>

#include "aliquot/allocator/status.h"
#include "bindings/python/check/checker.h"
#include "bindings/python/check/op_rules.h"
#include "bindings/python/check/unwritten.h"

namespace aliquot::python {
namespace {

// Any other argument that is written may be a cache, which is filled bit by bit.
constexpr std::string_view kOutputNames = "out* *_out *_output res result* dst* dest* y z";

// A schema that PyTorch inferred from a C++ signature promises nothing.
bool IsInferred(const TorchSchema& schema) {
  return !schema.arguments.empty() && std::string_view(schema.arguments[0].name) == "_0";
}

// The memory round a tensor, as far as it is known to exist. A scope's field has a storage of its
// own, and its neighbours are in the same block of the guard.
std::span<const std::byte> SurroundingsOf(const Operand& operand) {
  constexpr ptrdiff_t kReach = ptrdiff_t{1} << 20;
  const Elements& elements = operand.elements;
  std::span<const std::byte> whole = operand.storage;
  if (const internal::GuardInspector* guard = Guard()) {
    const auto block = guard->Find(elements.data());
    if (block && elements.end() <= block->data + block->bytes) whole = {block->data, block->bytes};
  }
  return {elements.begin() - std::min(kReach, elements.begin() - whole.data()),
          elements.end() + std::min(kReach, std::to_address(whole.end()) - elements.end())};
}

}  // namespace

SchemaCheck::SchemaCheck(const TorchSchema& schema, const std::vector<Operand>& inputs)
    : schema_(schema) {
  for (const Operand& input : inputs) {
    // Another process may write to shared memory at any time.
    if (input.shared || ContentsOf(input.elements) == Contents::kFreed) continue;
    const std::span<const std::byte> bytes =
        IsWritten(input) ? SurroundingsOf(input)
                         : std::span(input.elements.begin(), input.elements.end());
    if (IsWritten(input) && input.elements.dense() && bytes.size() == input.elements.bytes())
      continue;
    copies_.push_back({input, bytes.data(), {bytes.begin(), bytes.end()}});
  }
}

bool SchemaCheck::IsWritten(const Operand& input) const {
  return schema_.arguments[input.argument].written || IsInferred(schema_);
}

void SchemaCheck::Finish(const std::vector<Operand>& inputs, const std::vector<Operand>& results,
                         bool alone) {
  const size_t reports = ReportsOnThisThread();
  // The op may have resized an input, whose old memory is then gone.
  std::erase_if(copies_, [&](const Copy& copy) {
    return std::ranges::none_of(inputs, [&](const Operand& input) {
      return input.storage.data() == copy.operand.storage.data() &&
             input.storage.size() == copy.operand.storage.size();
    });
  });
  for (Copy& copy : copies_) {
    // What the op may write is taken as it is now, and what is left must not have changed.
    const std::byte* const to = copy.from + copy.bytes.size();
    const bool is_output = IsWritten(copy.operand);
    for (const Operand& input : inputs) {
      if (input.elements.begin() >= to || input.elements.end() <= copy.from) continue;
      if (!is_output && !IsWritten(input)) continue;
      input.elements.ForEachRun([&](const std::byte* run, size_t bytes) {
        const std::byte* begin = std::clamp(run, copy.from, to);
        std::copy(begin, std::clamp(run + bytes, copy.from, to),
                  copy.bytes.data() + (begin - copy.from));
      });
    }
    if (!is_output) {
      CheckUnchanged(copy);
    } else if (alone) {
      CheckNeighbours(copy);
    }
  }
  for (const Operand& input : inputs) InspectBlock(input.elements, schema_.name);
  for (const Operand& result : results) InspectBlock(result.elements, schema_.name);
  // What was written in the wrong place is missing from the right one.
  if (ReportsOnThisThread() != reports || IsInferred(schema_)) return;

  for (const Operand& input : inputs) {
    const TorchArgument& argument = schema_.arguments[input.argument];
    if (argument.is_out || (argument.written && MatchesAny(argument.name, kOutputNames))) {
      CheckWritten(input, input.NameAsInput(schema_));
    }
  }
  const bool allocates = MatchesAny(schema_.name, "*empty* *alloc*");
  for (size_t i = 0; i < results.size(); ++i) {
    const Operand& result = results[i];
    if (schema_.results[result.argument].aliased) continue;
    if (CheckNoAlias(result, inputs, {results.data(), i}) && !allocates) {
      CheckWritten(result, result.NameAsResult(schema_));
    }
  }
}

void SchemaCheck::CheckUnchanged(const Copy& copy) const {
  const Elements& input = copy.operand.elements;
  std::optional<ByteOffsets> change;
  input.ForEachRun([&](const std::byte* run, size_t bytes) {
    if (const auto found = FindDifference(input, run, &copy.bytes[run - copy.from], bytes)) {
      Widen(change, *found);
    }
  });
  if (!change) return;
  Report({"undeclared write", input, *change, copy.operand.NameAsInput(schema_),
          "were changed, which the op's schema does not declare"},
         schema_.name);
}

void SchemaCheck::CheckNeighbours(const Copy& copy) const {
  const Elements& output = copy.operand.elements;
  if (const auto change = FindDifference(output, copy.from, copy.bytes.data(), copy.bytes.size())) {
    Report({"write outside output", output, *change, copy.operand.NameAsInput(schema_),
            "were changed where they are not its own elements"},
           schema_.name);
  }
}

bool SchemaCheck::CheckNoAlias(const Operand& result, const std::vector<Operand>& inputs,
                               std::span<const Operand> earlier_results) const {
  const auto report = [&](ByteOffsets bytes, const std::string& other) {
    Report({"undeclared alias", result.elements, bytes, result.NameAsResult(schema_),
            Text("share memory with ", other, ", which the op's schema does not declare")},
           schema_.name);
    return false;
  };
  for (const Operand& input : inputs) {
    if (const auto common = result.elements.Overlap(input.elements)) {
      return report(*common, input.NameAsInput(schema_));
    }
  }
  for (const Operand& other : earlier_results) {
    if (const auto common = result.elements.Overlap(other.elements)) {
      return report(*common, other.NameAsResult(schema_));
    }
  }
  return true;
}

void SchemaCheck::CheckWritten(const Operand& output, std::string name) const {
  const std::optional<BadElements> bad = FindBadElements(output.elements);
  if (!bad) return;
  Report({bad->freed ? "read after free" : "unwritten output", output.elements, bad->bytes,
          std::move(name),
          bad->freed ? "come from freed memory"
                     : "were left unwritten, or come from memory that was never written"},
         schema_.name);
  SetContents(output.elements, Contents::kWritten,
              /*is_new=*/false);  // Its readers are not to blame.
}

}  // namespace aliquot::python
