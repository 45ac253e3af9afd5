#include "runtime/graph/missing_ops.h"

#include <algorithm>

#include <absl/strings/str_join.h>

#include "aliquot/runtime/kernel.h"
#include "allocator/system/fork_safe_mutex.h"

namespace aliquot::internal {
namespace {

struct LoweredOps {
  ForkSafeMutex mutex;
  std::set<std::string, std::less<>> names ALIQUOT_GUARDED_BY(mutex);
};

LoweredOps& TheLoweredOps() {
  static auto* const ops = new LoweredOps;
  return *ops;
}

// Empty unless the op is of a kind that is left out.
std::string_view WhyLeftOut(std::string_view op) {
  const auto has = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::any_of(words, [&](auto word) { return op.find(word) != op.npos; });
  };
  if (op.starts_with("ai.onnx.ml.")) return "the domain ai.onnx.ml is not supported";
  if (has({".nchwc.", ".nhwc.", ".Nhwc", "com.microsoft.FusedConv", "com.microsoft.FusedGemm"})) {
    return "ONNX Runtime's ops for one machine are not supported: give the model as it was before "
           "ONNX Runtime optimised and saved it";
  }
  if (has({"String", "Regex", "TfIdf", "Tokenizer"})) return "strings are not supported";
  if (has({"Sequence", "Optional"})) {
    return "sequences and optionals are not supported";
  }
  return "";
}

}  // namespace

void NoteLoweredOp(std::string_view op) {
  LoweredOps& ops = TheLoweredOps();
  const Lock lock(ops.mutex);
  ops.names.emplace(op);
}

bool IsMissingOp(std::string_view op) {
  if (FindOp(op) != nullptr) return false;
  LoweredOps& ops = TheLoweredOps();
  const Lock lock(ops.mutex);
  return !ops.names.contains(op);
}

std::string OnnxTypeName(int64_t number) {
  constexpr int kFirst = 17;
  constexpr const char* kNames[] = {
      "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4",
      "int4",         "float4e2m1",     "float8e8m0", "uint2",          "int2"};
  if (number == 8) return "string";
  return number >= kFirst && number - kFirst < std::ssize(kNames) ? kNames[number - kFirst]
                                                                  : Text(number);
}

absl::Status RefuseOps(const std::set<std::string>& ops) {
  if (ops.empty()) return absl::OkStatus();
  std::set<std::string_view> reasons;
  for (const std::string& op : ops) reasons.insert(WhyLeftOut(op));
  std::string message = absl::StrJoin(ops, ", ");
  for (const std::string_view reason : reasons) {
    if (!reason.empty()) message.append("; ").append(reason);
  }
  return Unsupported("unsupported ops: ", message);
}

}  // namespace aliquot::internal
