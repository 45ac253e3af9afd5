#include "runtime/model/total_limit.h"

#include <algorithm>
#include <charconv>

#include "allocator/system/byte_size.h"

namespace aliquot::internal {
namespace {

constexpr size_t kCacheShareDivisor = 16;
constexpr size_t kGuessedPlanBytesPerNode = 2048;
constexpr size_t kPlanBytesMargin = size_t{16} << 10;

// Of an error from PastMemoryLimit, which callers have put their own words before.
std::optional<size_t> BytesThatStepNeeds(const absl::Status& status) {
  constexpr std::string_view kWords = "the step needs at least ";
  const std::string_view message(status.message().data(), status.message().size());
  const size_t at = message.find(kWords);
  size_t bytes = 0;
  if (!absl::IsResourceExhausted(status) || at == std::string_view::npos ||
      std::from_chars(message.data() + at + kWords.size(), message.data() + message.size(), bytes)
              .ec != std::errc()) {
    return std::nullopt;
  }
  return bytes;
}

// The most that one plan takes, which is with every cut, and once all its code is generated.
size_t MeasurePlan(ModelOptions options, const Graph& graph, const std::vector<FeedForm>& forms) {
  options.prefer = Prefer::kMemory;
  options.memory_limit.reset();
  options.max_cache_bytes = 0;
  PlanCache trial(options);
  if (!trial.For(graph, forms, 0).ok()) return graph.nodes.size() * kGuessedPlanBytesPerNode;
  return trial.bytes() + trial.code().UngeneratedBytes();
}

}  // namespace

absl::Status TotalLimit::Apply(ModelOptions& options, const Graph& graph, size_t weight_bytes,
                               const std::vector<FeedForm>& forms, bool fixed) {
  total_ = options.total_memory_limit;
  if (!total_) return absl::OkStatus();
  weight_bytes_ = weight_bytes;
  max_cache_bytes_ = options.max_cache_bytes;
  // Larger shapes take more cuts.
  const size_t measured = MeasurePlan(options, graph, forms);
  plan_bytes_ = (fixed ? measured + measured / 8 : 2 * measured) + kPlanBytesMargin;

  const size_t room = *total_ - std::min(*total_, weight_bytes);
  const size_t for_steps = room - std::min(room, CacheShare(room));
  options.max_cache_bytes = std::min(max_cache_bytes_, CacheShare(room));
  caps_steps_ = !options.memory_limit || for_steps < *options.memory_limit;
  if (caps_steps_) options.memory_limit = for_steps;

  const absl::Status status = PlanCache(options).For(graph, forms, 0).status();
  if (caps_steps_ && BytesThatStepNeeds(status)) return Explain(status);
  return room < plan_bytes_ ? PastLimit(0, plan_bytes_) : absl::OkStatus();
}

absl::Status TotalLimit::Check(size_t arena_bytes, size_t cache_bytes) const {
  if (!total_ || weight_bytes_ + cache_bytes + arena_bytes <= *total_) return absl::OkStatus();
  return PastLimit(arena_bytes, cache_bytes);
}

absl::Status TotalLimit::Explain(const absl::Status& status) const {
  const std::optional<size_t> needed = caps_steps_ ? BytesThatStepNeeds(status) : std::nullopt;
  if (!needed) return status;
  size_t room = *needed + plan_bytes_;
  while (room < *needed + CacheShare(room)) room = *needed + CacheShare(room);
  const std::string_view details(status.message().data(), status.message().size());
  const size_t holders = std::min(details.find(". Live at node"), details.size());
  return absl::ResourceExhaustedError(
      Text(PastLimit(*needed, room - *needed).message(), details.substr(holders)));
}

size_t TotalLimit::CacheShare(size_t room) const {
  return std::max(plan_bytes_, std::min(max_cache_bytes_, room / kCacheShareDivisor));
}

absl::Status TotalLimit::PastLimit(size_t step_bytes, size_t cache_bytes) const {
  const auto size = [](size_t bytes) { return FormatBytes(static_cast<double>(bytes)); };
  return absl::ResourceExhaustedError(Text(
      "the model needs at least ", weight_bytes_ + cache_bytes + step_bytes,
      " bytes, past the total memory limit of ", *total_, ": ", size(weight_bytes_),
      " for weights, ", size(cache_bytes), " for plans and ", size(step_bytes), " for a step"));
}

}  // namespace aliquot::internal
