#include "bindings/python/check/saved_tensors.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "aliquot/allocator/status.h"
#include "allocator/system/fork_safe_mutex.h"
#include "bindings/python/check/checker.h"

namespace aliquot::python {

struct SavedRecord {
  struct Tensor {
    WeakOperand candidate;
    int64_t version;
    Imprint imprint;
  };

  SavingCall call;
  std::string line;
  std::vector<Tensor> tensors;  // In order of family.
  size_t held_bytes = 0;
};

namespace {

using RecordPointer = std::shared_ptr<const SavedRecord>;

const void* FamilyOf(const SavedRecord::Tensor& tensor) {
  return tensor.candidate.operand.identity.family;
}

// Records are dropped outside the lock, since that may take the GIL.
class SavedRecords {
 public:
  static SavedRecords& Get() {
    static auto* const records = new SavedRecords;
    return *records;
  }

  void Add(const RecordPointer& record) {
    const internal::Lock lock(mutex_);
    // Calls within this one have ended, and know better what their nodes saved.
    for (uint64_t node = record->call.first_node; node < record->call.end_node; ++node) {
      by_node_.try_emplace({record->call.thread, node}, record);
    }
    held_bytes_ += record->held_bytes;
    by_age_.push_back(record);
  }

  void Shrink(size_t most_bytes) {
    std::vector<RecordPointer> dropped;
    const internal::Lock lock(mutex_);
    for (; held_bytes_ > most_bytes; by_age_.pop_front()) {
      const SavedRecord& oldest = *dropped.emplace_back(std::move(by_age_.front()));
      held_bytes_ -= oldest.held_bytes;
      by_node_.erase(by_node_.lower_bound({oldest.call.thread, oldest.call.first_node}),
                     by_node_.lower_bound({oldest.call.thread, oldest.call.end_node}));
    }
  }

  RecordPointer Find(uint64_t thread, uint64_t node) {
    const internal::Lock lock(mutex_);
    const auto found = by_node_.find({thread, node});
    return found == by_node_.end() ? nullptr : found->second;
  }

 private:
  internal::ForkSafeMutex mutex_;
  std::deque<RecordPointer> by_age_ ALIQUOT_GUARDED_BY(mutex_);
  std::map<std::pair<uint64_t, uint64_t>, RecordPointer> by_node_ ALIQUOT_GUARDED_BY(mutex_);
  size_t held_bytes_ ALIQUOT_GUARDED_BY(mutex_) = 0;
};

}  // namespace

void RememberSaved(SavingCall call, std::vector<WeakOperand> candidates) {
  constexpr size_t kMostBytes = size_t{32} << 20;
  constexpr size_t kPyTorchsShare = 256;  // What a weak pointer keeps of a storage.
  auto record = std::make_shared<SavedRecord>(SavedRecord{std::move(call), LineInScript()});
  std::set<std::tuple<const void*, const void*, const std::byte*, size_t>> seen;
  for (WeakOperand& candidate : candidates) {
    const Operand& operand = candidate.operand;
    const auto [first, is_first] = seen.emplace(operand.identity.tensor, operand.identity.family,
                                                operand.elements.data(), operand.elements.bytes());
    if (!is_first) continue;
    std::optional<Imprint> imprint;
    candidate.IfAlive([&](const Elements& elements) { imprint.emplace(elements); });
    if (!imprint) continue;
    record->held_bytes += sizeof(SavedRecord::Tensor) + kPyTorchsShare + imprint->held_bytes();
    const int64_t version = candidate.weak->Version();
    record->tensors.push_back({std::move(candidate), version, *std::move(imprint)});
  }
  if (record->tensors.empty()) return;
  std::ranges::stable_sort(record->tensors, {}, FamilyOf);
  SavedRecords::Get().Add(record);
  SavedRecords::Get().Shrink(kMostBytes);
}

void ForgetAllSaved() { SavedRecords::Get().Shrink(0); }

BackwardNode::BackwardNode(std::string name, uint64_t thread, uint64_t sequence)
    : name_(std::move(name)), record_(SavedRecords::Get().Find(thread, sequence)) {
  if (record_ == nullptr) return;
  progress_.resize(record_->tensors.size());
  if (!record_->call.is_users) return;
  for (size_t i = 0; i < progress_.size(); ++i) {
    const SavedRecord::Tensor& tensor = record_->tensors[i];
    tensor.candidate.IfAlive([&](const Elements& elements) {
      if (!tensor.imprint.FindChange(elements)) progress_[i] = Progress::kStorageIsSound;
    });
  }
}

void BackwardNode::Uses(const Operand& operand) {
  if (record_ == nullptr) return;
  for (const SavedRecord::Tensor& tensor :
       std::ranges::equal_range(record_->tensors, operand.identity.family, {}, FamilyOf)) {
    Progress& progress = progress_[&tensor - record_->tensors.data()];
    const Operand& saved = tensor.candidate.operand;
    if (progress == Progress::kChecked || tensor.candidate.weak->Version() != tensor.version)
      continue;

    std::optional<Elements> now;
    if (operand.identity.storage == saved.identity.storage) {
      if (progress == Progress::kUnchecked) now = saved.In(operand.storage);
      if (now && !now->Overlap(operand.elements)) continue;
    } else if (operand.identity.tensor == saved.identity.tensor &&
               operand.elements.HasLayoutOf(saved.elements)) {
      now = operand.elements;  // Its `data` was assigned.
    }
    if (!now) continue;
    progress = Progress::kChecked;
    if (const std::optional<ByteOffsets> change = tensor.imprint.FindChange(*now)) {
      const std::string& line = record_->line;
      Report(
          {"saved tensor changed", *now, *change,
           Text("a tensor that ", record_->call.name, " saved", line.empty() ? "" : " at ", line),
           "changed behind autograd's back, so the gradient is wrong"},
          name_);
      return;
    }
  }
}

}  // namespace aliquot::python
