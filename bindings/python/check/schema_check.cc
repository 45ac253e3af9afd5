#include "bindings/python/check/schema_check.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>

#include "aliquot/allocator/status.h"
#include "allocator/system/fork_safe_mutex.h"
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

// To PyTorch, two tensors on one storage are aliases even if they have no element in common.
std::optional<ByteOffsets> SharedBytes(const Operand& result, const Operand& other) {
  const Elements& own = result.elements;
  const std::optional<ByteOffsets> common = own.Overlap(other.elements);
  if (common || result.identity.storage != other.identity.storage) return common;
  return ByteOffsets{own.begin() - own.data(), own.end() - own.data()};
}

// What each op returned last. Results are dropped outside the lock, since that may take the GIL.
class LastResults {
 public:
  static LastResults& Get() {
    static auto* const results = new LastResults;
    return *results;
  }

  struct Entry {
    WeakOperand result;
    uint64_t time;
  };

  uint64_t Now() { return ++clock_; }

  std::optional<Entry> Exchange(const std::string& op, WeakOperand result) {
    const internal::Lock lock(mutex_);
    std::optional<Entry>& last = results_[{op, result.operand.argument}];
    return std::exchange(last, Entry{std::move(result), Now()});
  }

 private:
  std::atomic<uint64_t> clock_ = 0;
  internal::ForkSafeMutex mutex_;
  std::map<std::pair<std::string, int>, std::optional<Entry>> results_ ALIQUOT_GUARDED_BY(mutex_);
};

}  // namespace

SchemaCheck::SchemaCheck(const TorchCall& call, const std::vector<Operand>& inputs)
    : schema_(*call.schema), follow_(call.follow), began_(LastResults::Get().Now()) {
  for (const Operand& input : inputs) {
    // Another process may be writing beside an output.
    if (IsWritten(input) ? input.shared : input.is_shared_weight) continue;
    if (ContentsOf(input.elements) == Contents::kFreed) continue;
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
    if (schema_.results[result.argument].aliased) {
      CheckDeclaredAlias(result, inputs);
    } else if (CheckNoAlias(result, inputs, {results.data(), i}) && !allocates &&
               CheckIsNew(result)) {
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
  for (const Operand& input : inputs) {
    if (const auto common = SharedBytes(result, input)) {
      return ReportAlias(result, *common, input.NameAsInput(schema_));
    }
  }
  for (const Operand& other : earlier_results) {
    if (const auto common = result.elements.Overlap(other.elements)) {
      return ReportAlias(result, *common, other.NameAsResult(schema_));
    }
  }
  return true;
}

void SchemaCheck::CheckDeclaredAlias(const Operand& result,
                                     const std::vector<Operand>& inputs) const {
  const auto is_declared = [&](const Operand& input) {
    return schema_.arguments[input.argument].aliased && SharedBytes(result, input);
  };
  if (std::ranges::none_of(inputs, is_declared)) CheckNoAlias(result, inputs, {});
}

bool SchemaCheck::CheckIsNew(const Operand& result) const {
  const auto last = LastResults::Get().Exchange(
      schema_.name, {result, std::unique_ptr<TorchWeakTensor>(follow_(result.identity))});
  std::optional<ByteOffsets> common;
  // An op may call itself, as its kernel for autograd does.
  if (last && last->time < began_) {
    last->result.IfAlive([&](const Elements& old) { common = result.elements.Overlap(old); });
  }
  return !common || ReportAlias(result, *common, "the result of its last call");
}

bool SchemaCheck::ReportAlias(const Operand& result, ByteOffsets bytes,
                              const std::string& other) const {
  Report({"undeclared alias", result.elements, bytes, result.NameAsResult(schema_),
          Text("share memory with ", other, ", which the op's schema does not declare")},
         schema_.name);
  return false;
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
