#include "runtime/state/undo_log.h"

#include <functional>

namespace aliquot::internal {
namespace {

thread_local UndoLog* current_undo_log = nullptr;

}  // namespace

UndoLog::UndoLog() : outer_(std::exchange(current_undo_log, this)) {}
UndoLog::~UndoLog() { current_undo_log = outer_; }

void UndoLog::BeforeWriting(std::byte* data, size_t bytes) {
  UndoLog* const log = current_undo_log;
  const auto holds_data = [&](const Tensor& tensor) {
    return std::less_equal<>()(tensor.raw(), data) &&
           std::less<>()(data, tensor.raw() + tensor.bytes());
  };
  if (log == nullptr || std::ranges::none_of(log->watched_, holds_data)) return;
  log->writes_.emplace_back();  // Empty until the bytes are saved, which may throw.
  log->old_bytes_.insert(log->old_bytes_.end(), data, data + bytes);
  log->writes_.back() = {data, bytes};
}

void UndoLog::RollBack() {
  for (; !writes_.empty(); writes_.pop_back()) {
    const size_t rest = old_bytes_.size() - writes_.back().size();
    std::ranges::copy(std::span(old_bytes_).subspan(rest), writes_.back().begin());
    old_bytes_.resize(rest);
  }
}

}  // namespace aliquot::internal
