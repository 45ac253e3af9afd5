// Follows each thread through PyTorch's ops, autograd Functions and backward nodes.
#include <algorithm>
#include <atomic>
#include <unordered_map>

#include "aliquot/allocator/status.h"
#include "bindings/python/check/checker.h"
#include "bindings/python/check/hosts.h"
#include "bindings/python/check/op_rules.h"
#include "bindings/python/check/saved_tensors.h"
#include "bindings/python/check/schema_check.h"
#include "bindings/python/check/self_overlap.h"
#include "bindings/python/check/unwritten.h"

namespace aliquot::python {
namespace {

// The shim keeps each thread's schemas of ATen as long as the thread lives.
std::shared_ptr<const OpRules> CachedRulesOf(const TorchSchema& schema) {
  thread_local std::unordered_map<const TorchSchema*, std::shared_ptr<const OpRules>> of_aten;
  if (const auto found = of_aten.find(&schema); found != of_aten.end()) return found->second;
  auto rules = std::make_shared<const OpRules>(RulesOf(schema));
  if (std::string_view(schema.name).starts_with("aten::")) of_aten[&schema] = rules;
  return rules;
}

// Tells whether other threads ran ops during one of this thread's.
class CheckedCall {
 public:
  CheckedCall() : others_(Others()), others_were_idle_(all_open.load() == own_open) {
    ++all_begun, ++own_begun, ++all_open, ++own_open;
  }
  ~CheckedCall() { --all_open, --own_open; }
  CheckedCall(const CheckedCall&) = delete;
  CheckedCall& operator=(const CheckedCall&) = delete;

  bool alone() const { return others_were_idle_ && Others() == others_; }

 private:
  static size_t Others() { return all_begun.load() - own_begun; }

  static inline std::atomic<size_t> all_begun = 0, all_open = 0;
  static inline thread_local size_t own_begun = 0, own_open = 0;
  size_t others_;
  bool others_were_idle_;
};

// The checks of one call of an op, but for what it saves.
class OpCheck {
 public:
  OpCheck(const TorchCall& call, const std::vector<Operand>& inputs)
      : schema_(*call.schema),
        rules_(CachedRulesOf(schema_)),
        ignores_self_(call.ignores_self),
        evaluates_(call.evaluates) {
    for (const Operand& input : inputs) CheckRead(input);
    if (rules_->makes_empty) carried_ = Contents::kUnwritten;
    for (const TorchTensor& input : call.inputs) {
      if (schema_.arguments[input.argument].written) old_storage_bytes_ = input.storage.size();
    }
    if (rules_->bears != Bears::kAnyOverlap) FindOverlap(inputs);
    if (!rules_->makes_empty) FindSelfOverlap(inputs);
    if (!rules_->built_in) schema_check_.emplace(call, inputs);
  }

  const OpRules& rules() const { return *rules_; }

  Use UseOf(const Operand& input) const {
    const Use use = rules_->uses[input.argument];
    if (use == Use::kStatistics && evaluates_ && !input.shared) return Use::kRead;
    if (!ignores_self_ || input.argument != 0 || !rules_->built_in) return use;
    return IsWritten(input) ? Use::kOverwritten : Use::kIgnored;
  }

  // `inputs` are as they are now.
  void Finish(const std::vector<Operand>& inputs, const std::vector<Operand>& results) {
    // What was found inside a custom op is the cause of whatever else is wrong with it.
    const bool reported = !rules_->built_in && ReportsOnThisThread() != reports_;
    if (self_overlap_ && !reported) {
      const auto still = FindInput(inputs, self_overlap_->written());
      if (still != inputs.end()) {
        self_overlap_->ReportIfChanged(still->NameAsInput(schema_), schema_.name);
      }
    } else if (overlap_ && !reported) {
      ReportOverlap(inputs);
    }
    if (!rules_->built_in) {
      if (!reported) schema_check_->Finish(inputs, results, activity_.alone());
      return;
    }
    for (const Operand& result : results) {
      if (rules_->leaves_new_bytes && result.storage.size() > old_storage_bytes_) {
        RestoreFreshFill(result.storage.subspan(old_storage_bytes_));
      }
      NoteContents(result, inputs);
    }
    if (writes_freed_memory_) {
      for (const Operand& input : inputs) InspectBlock(input.elements, schema_.name);
    }
  }

 private:
  struct Overlap {
    Operand written;
    Operand read;
    ByteOffsets bytes;
    std::optional<Imprint> imprint;  // Of `read`, if all is well as long as that does not change.
  };

  bool IsWritten(const Operand& input) const { return schema_.arguments[input.argument].written; }

  void CheckRead(const Operand& input) {
    const Use use = UseOf(input);
    if (use == Use::kIgnored || use == Use::kStatistics) return;
    const Contents contents = ContentsOf(input.elements);
    const bool freed = contents == Contents::kFreed;
    writes_freed_memory_ |= freed && IsWritten(input);
    if (contents == Contents::kWritten || use == Use::kOverwritten) return;
    if (use == Use::kRead || (use == Use::kMoved && freed && !IsWritten(input))) {
      if (const std::optional<BadElements> bad = FindBadElements(input.elements)) {
        ReportBadRead(input.elements, *bad, input.NameAsInput(schema_), schema_.name);
      }
    } else {
      carried_ = std::max(carried_, std::min(contents, Contents::kUnwritten));
    }
  }

  void FindOverlap(const std::vector<Operand>& inputs) {
    for (const Operand& written : inputs) {
      if (!IsWritten(written)) continue;
      for (const Operand& read : inputs) {
        // An op on several lists works on one item of each at a time.
        if (read.item >= 0 && written.item >= 0 && read.item != written.item) continue;
        if (read.argument == written.argument) continue;
        if (UseOf(read) != Use::kRead && UseOf(read) != Use::kMoved) continue;
        const std::optional<ByteOffsets> bytes = written.elements.Overlap(read.elements);
        // PyTorch converts an input of another type into a copy first.
        if (!bytes || written.elements.type().name != read.elements.type().name) continue;
        const bool mixed = rules_->bears == Bears::kNoOverlap ||
                           (rules_->bears == Bears::kOnlySelf &&
                            !MatchesAny(schema_.arguments[read.argument].name, "self bias"));
        if (!mixed && written.elements.data() == read.elements.data() &&
            written.elements.HasLayoutOf(read.elements)) {
          continue;
        }
        overlap_ = {written, read, *bytes};
        if (!mixed) overlap_->imprint.emplace(read.elements);
        return;
      }
    }
  }

  void FindSelfOverlap(const std::vector<Operand>& inputs) {
    for (const Operand& written : inputs) {
      if (!IsWritten(written)) continue;
      self_overlap_ = SelfOverlap::Find(written.elements);
      if (!self_overlap_) continue;
      const auto is_uniform = [&](const Operand& input) {
        return IsWritten(input) || (written.item >= 0 && input.item != written.item) ||
               self_overlap_->IsUniformIn(input.elements);
      };
      if (!rules_->is_idempotent || !std::ranges::all_of(inputs, is_uniform)) return;
      self_overlap_.reset();
    }
  }

  // An op may move an input to other memory, or change its shape.
  static std::vector<Operand>::const_iterator FindInput(const std::vector<Operand>& inputs,
                                                        const Elements& elements) {
    return std::ranges::find_if(inputs, [&](const Operand& input) {
      return input.elements.data() == elements.data() && input.elements.HasLayoutOf(elements);
    });
  }

  // Only now, since PyTorch refuses many overlaps by itself.
  void ReportOverlap(const std::vector<Operand>& inputs) const {
    const auto& [written, read, bytes, imprint] = *overlap_;
    if (imprint &&
        (FindInput(inputs, read.elements) == inputs.end() || !imprint->FindChange(read.elements))) {
      return;
    }
    Report({"overlapping operands", written.elements, bytes, written.NameAsInput(schema_),
            Text("are written while they are still to be read as ", read.NameAsInput(schema_))},
           schema_.name);
  }

  void NoteContents(const Operand& result, const std::vector<Operand>& inputs) const {
    const auto same = std::ranges::find(inputs, result.identity.storage, [](const Operand& input) {
      return input.identity.storage;
    });
    if (same == inputs.end() && !schema_.results[result.argument].written) {
      SetContents(result.elements, carried_, /*is_new=*/true);
    } else if (same != inputs.end() && UseOf(*same) == Use::kOverwritten) {
      SetContents(result.elements, carried_, /*is_new=*/false);
    } else {
      RaiseContents(result.elements, carried_);
    }
    if (!rules_->converts || carried_ == Contents::kWritten) return;
    for (const Operand& input : inputs) {
      const bool is_source = UseOf(input) == Use::kMoved || UseOf(input) == Use::kViewed;
      if (is_source && input.elements.type().name != result.elements.type().name) {
        CarryFill(input.elements, result.elements);
      }
    }
  }

  const TorchSchema& schema_;
  const std::shared_ptr<const OpRules> rules_;
  const bool ignores_self_;
  const bool evaluates_;
  const CheckedCall activity_;
  const size_t reports_ = ReportsOnThisThread();
  Contents carried_ = Contents::kWritten;  // The worst that its results may be given.
  bool writes_freed_memory_ = false;
  size_t old_storage_bytes_ = 0;  // Of the input that it writes.
  std::optional<Overlap> overlap_;
  std::optional<SelfOverlap> self_overlap_;
  std::optional<SchemaCheck> schema_check_;
};

// A call in progress on this thread.
class CallFrame {
 public:
  static inline thread_local CallFrame* innermost = nullptr;

  explicit CallFrame(const TorchCall& call)
      : outer_(innermost),
        follow_(call.follow),
        saving_{call.name, /*is_users=*/true, call.thread, call.sequence} {
    if (call.kind == TorchCall::Kind::kBackward) {
      node_ = &own_node_.emplace(call.name, call.thread, call.sequence);
      innermost = this;
      return;
    }
    if (outer_ != nullptr) {
      node_ = outer_->node_;
      function_ = outer_->function_;
    }
    const std::vector<Operand> inputs = Operand::All(call.inputs);
    if (call.kind == TorchCall::Kind::kFunction) {
      function_ = this;
      for (const Operand& input : inputs) AddCandidate(input);
    } else {
      saving_.is_users = !op_.emplace(call, inputs).rules().built_in;
    }
    for (const Operand& input : inputs) {
      const Use use = op_ ? op_->UseOf(input) : Use::kRead;
      if (node_ != nullptr && use != Use::kStatistics && use != Use::kOverwritten)
        node_->Uses(input);
    }
    innermost = this;
  }

  bool is_opaque() const { return op_ && op_->rules().built_in; }

  void End(const TorchReturn& returned) {
    innermost = outer_;
    if (returned.threw || own_node_ || Guard() == nullptr) return;
    saving_.end_node = returned.sequence;
    const bool saves = saving_.end_node > saving_.first_node && (!op_ || op_->rules().may_save);
    if (op_) {
      const std::vector<Operand> inputs = Operand::All(returned.inputs);
      const std::vector<Operand> results = Operand::All(returned.results);
      op_->Finish(inputs, results);
      // A Function may save whatever it has touched.
      for (CallFrame* saver : {saves ? this : nullptr, function_}) {
        if (saver == nullptr) continue;
        for (const Operand& input : inputs) {
          if (op_->UseOf(input) != Use::kStatistics) saver->AddCandidate(input);
        }
        for (const Operand& result : results) saver->AddCandidate(result);
      }
    }
    if (saves) RememberSaved(std::move(saving_), std::move(candidates_));
  }

 private:
  void AddCandidate(const Operand& operand) {
    if (operand.identity.family == nullptr || operand.is_shared_weight) return;
    candidates_.push_back({operand, std::unique_ptr<TorchWeakTensor>(follow_(operand.identity))});
  }

  CallFrame* const outer_;
  TorchWeakTensor* (*const follow_)(const TorchIdentity&);
  SavingCall saving_;
  std::vector<WeakOperand> candidates_;
  std::optional<OpCheck> op_;
  std::optional<BackwardNode> own_node_;
  BackwardNode* node_ = nullptr;   // The one that is running.
  CallFrame* function_ = nullptr;  // The Function that is running, within that node.
};

}  // namespace

const CheckTable& TheCheckTable() {
  static constexpr CheckTable kTable = {
      .is_watching =
          [] { return CallFrame::innermost == nullptr || !CallFrame::innermost->is_opaque(); },
      .begin = [](const TorchCall& call) -> void* {
        return Guard() == nullptr ? nullptr : new CallFrame(call);
      },
      .end =
          [](void* call, const TorchReturn& returned) {
            std::unique_ptr<CallFrame>(static_cast<CallFrame*>(call))->End(returned);
          }};
  return kTable;
}

}  // namespace aliquot::python
