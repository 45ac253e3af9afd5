#include <algorithm>
#include <array>
#include <bit>
#include <forward_list>
#include <memory>
#include <stdexcept>

#include "aliquot/allocator/arena.h"
#include "aliquot/allocator/plan/planner.h"
#include "aliquot/bindings/aliquot.h"
#include "aliquot/scoped/growing_scope.h"
#include "allocator/arena/block_table.h"
#include "allocator/system/fork_safe_mutex.h"
#include "bindings/c_errors.h"
#include "bindings/ort_allocator.h"
#include "bindings/whole_scope.h"

struct aliquot_arena {
  std::shared_ptr<aliquot::Arena> arena;
  aliquot::internal::BlockTable blocks;
  aliquot::internal::ForkSafeMutex ort_mutex;
  std::forward_list<aliquot::internal::OrtAdaptor> ort_adaptors ALIQUOT_GUARDED_BY(ort_mutex);
};

struct aliquot_scope {
  std::shared_ptr<aliquot::Arena> arena;  // Outlives the tensors.
  aliquot::internal::WholeScope tensors;
};

struct aliquot_growing_scope {
  aliquot::GrowingScope bytes;
};

namespace aliquot::c {
namespace {

// Of fixed size, so that running out of memory can be reported.
thread_local std::array<char, 2048> last_error;

aliquot_status OutOfMemory() { return Fail(ALIQUOT_OUT_OF_MEMORY, "out of memory"); }

void* Checked(void* block) {
  if (block == nullptr) OutOfMemory();
  return block;
}

int64_t Signed(size_t bytes) { return static_cast<int64_t>(std::min<size_t>(bytes, INT64_MAX)); }

constexpr char kForeign[] = "the pointer is not a live block of this arena";

absl::StatusOr<std::vector<PlanBuffer>> ReadBuffers(const aliquot_buffer* buffers, size_t count,
                                                    const int64_t* offsets, const int64_t* height) {
  if (height == nullptr || (count > 0 && (buffers == nullptr || offsets == nullptr))) {
    return Invalid("buffers, offsets and height must not be null");
  }
  std::vector<PlanBuffer> result(count);
  std::transform(buffers, buffers + count, result.begin(), [](const aliquot_buffer& buffer) {
    return PlanBuffer{buffer.lower, buffer.upper, buffer.size,
                      buffer.alignment == 0 ? 1 : buffer.alignment};
  });
  return result;
}

}  // namespace

aliquot_status Fail(aliquot_status status, absl::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

aliquot_status Run(absl::FunctionRef<absl::Status()> function) try {
  const absl::Status status = function();
  if (status.ok()) return ALIQUOT_OK;
  return Fail(absl::IsResourceExhausted(status) ? ALIQUOT_OUT_OF_MEMORY
              : absl::IsUnimplemented(status)   ? ALIQUOT_UNSUPPORTED
              : absl::IsCancelled(status)       ? ALIQUOT_CANCELLED
                                                : ALIQUOT_INVALID_ARGUMENT,
              status.message());
} catch (const std::bad_alloc&) {
  return OutOfMemory();
} catch (const std::exception& error) {
  return Fail(ALIQUOT_INVALID_ARGUMENT, error.what());
}

}  // namespace aliquot::c

using namespace aliquot;
using namespace aliquot::c;

const char* aliquot_last_error() { return last_error.data(); }

aliquot_arena* aliquot_arena_create(size_t limit) try {
  return new aliquot_arena{std::make_shared<Arena>(ArenaOptions{.limit = limit})};
} catch (const std::bad_alloc&) {
  OutOfMemory();
  return nullptr;
}

void aliquot_arena_destroy(aliquot_arena* arena) { delete arena; }

void* aliquot_arena_allocate(aliquot_arena* arena, size_t bytes, size_t alignment) {
  if (arena == nullptr) return Refuse("the arena is null");
  if (std::popcount(alignment) > 1) return Refuse("the alignment is not a power of two");
  return Checked(arena->blocks.Allocate(*arena->arena, bytes, std::max(alignment, kAlignment)));
}

void* aliquot_arena_reallocate(aliquot_arena* arena, void* block, size_t bytes) {
  if (arena == nullptr || block == nullptr) return aliquot_arena_allocate(arena, bytes, 0);
  if (!arena->blocks.Owns(block)) return Refuse(kForeign);
  return Checked(arena->blocks.Reallocate(block, bytes));
}

aliquot_status aliquot_arena_free(aliquot_arena* arena, void* block) {
  if (block == nullptr || (arena != nullptr && arena->blocks.Free(block))) return ALIQUOT_OK;
  return Fail(ALIQUOT_INVALID_ARGUMENT, kForeign);
}

size_t aliquot_arena_trim(aliquot_arena* arena) {
  return arena != nullptr ? arena->arena->Trim() : 0;
}

aliquot_stats aliquot_arena_stats(const aliquot_arena* arena) {
  const AllocatorStats stats = arena != nullptr ? arena->arena->Stats() : AllocatorStats{};
  return {stats.live_bytes,  stats.held_bytes, stats.peak_live_bytes, stats.peak_held_bytes,
          stats.allocations, stats.releases,   stats.failures};
}

OrtAllocator* aliquot_arena_ort_allocator(aliquot_arena* arena, const OrtMemoryInfo* info) try {
  if (arena == nullptr || info == nullptr) return Refuse("the arena or the memory info is null");
  const internal::Lock lock(arena->ort_mutex);
  return reinterpret_cast<OrtAllocator*>(&arena->ort_adaptors.emplace_front(
      info, [arena](size_t bytes) { return aliquot_arena_allocate(arena, bytes, 0); },
      [arena](void* block) { aliquot_arena_free(arena, block); }));
} catch (const std::bad_alloc&) {
  OutOfMemory();
  return nullptr;
}

aliquot_scope* aliquot_scope_create(aliquot_arena* arena, const size_t* field_bytes, size_t count,
                                    aliquot_layout layout) {
  if (field_bytes == nullptr) return Refuse("the sizes of the fields are null");
  aliquot_scope* scope = nullptr;
  Run([&]() -> absl::Status {
    std::vector<Shape> shapes(count);
    for (size_t i = 0; i < count; ++i) {
      shapes[i] = {Signed(field_bytes[i])};
    }
    ALIQUOT_ASSIGN_OR_RETURN(
        internal::WholeScope tensors,
        internal::MakeWholeScope(DType::kUint8, shapes, layout == ALIQUOT_PADDED,
                                 arena != nullptr ? *arena->arena : DefaultAllocator()));
    scope = new aliquot_scope{arena != nullptr ? arena->arena : nullptr, std::move(tensors)};
    return absl::OkStatus();
  });
  return scope;
}

void aliquot_scope_destroy(aliquot_scope* scope) { delete scope; }

void* aliquot_scope_field(aliquot_scope* scope, size_t index) {
  if (scope == nullptr) return Refuse("the scope is null");
  if (index >= scope->tensors.fields.size()) return Refuse("the scope has no such field");
  return scope->tensors.fields[index].raw();
}

void* aliquot_scope_joined(aliquot_scope* scope, size_t* bytes) {
  if (scope == nullptr) return Refuse("the scope is null");
  if (bytes != nullptr) *bytes = scope->tensors.joined.bytes();
  return scope->tensors.joined.raw();
}

aliquot_growing_scope* aliquot_growing_scope_create() {
  aliquot_growing_scope* scope = nullptr;
  Run([&]() -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(GrowingScope bytes, GrowingScope::Create(DType::kUint8, {}));
    scope = new aliquot_growing_scope{std::move(bytes)};
    return absl::OkStatus();
  });
  return scope;
}

aliquot_growing_scope* aliquot_growing_scope_clone(const aliquot_growing_scope* scope) {
  if (scope == nullptr) return Refuse("the scope is null");
  return static_cast<aliquot_growing_scope*>(
      Checked(new (std::nothrow) aliquot_growing_scope(*scope)));
}

void aliquot_growing_scope_destroy(aliquot_growing_scope* scope) { delete scope; }

void* aliquot_growing_scope_extend(aliquot_growing_scope* scope, size_t bytes) {
  if (scope == nullptr) return Refuse("the scope is null");
  void* first = nullptr;
  Run([&]() -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor tail, scope->bytes.Extend(Signed(bytes)));
    first = tail.raw();
    return absl::OkStatus();
  });
  return first;
}

aliquot_status aliquot_growing_scope_keep(aliquot_growing_scope* scope, size_t begin, size_t end) {
  if (scope == nullptr) return Fail(ALIQUOT_INVALID_ARGUMENT, "the scope is null");
  return Run([&] { return scope->bytes.Keep(Signed(begin), Signed(end)); });
}

const void* aliquot_growing_scope_joined(const aliquot_growing_scope* scope, size_t* bytes) {
  if (scope == nullptr) return Refuse("the scope is null");
  if (bytes != nullptr) *bytes = scope->bytes.joined().bytes();
  return scope->bytes.joined().raw();
}

aliquot_status aliquot_plan(const aliquot_buffer* buffers, size_t count, double time_limit,
                            int64_t* offsets, int64_t* height) {
  return Run([&]() -> absl::Status {
    if (!(time_limit >= 0)) return Invalid("the time limit must not be negative");
    ALIQUOT_ASSIGN_OR_RETURN(const auto problem, ReadBuffers(buffers, count, offsets, height));
    PlanOptions options;
    if (time_limit > 0) options = {.work_budget = kUnlimitedPlanBudget, .time_limit = time_limit};
    ALIQUOT_ASSIGN_OR_RETURN(const Plan plan, PlanArena(problem, options));
    std::ranges::copy(plan.offsets, offsets);
    *height = plan.height;
    return absl::OkStatus();
  });
}

aliquot_status aliquot_validate_plan(const aliquot_buffer* buffers, size_t count,
                                     const int64_t* offsets, int64_t* height) {
  return Run([&]() -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(const auto problem, ReadBuffers(buffers, count, offsets, height));
    ALIQUOT_ASSIGN_OR_RETURN(*height, ValidatePlan(problem, {offsets, offsets + count}));
    return absl::OkStatus();
  });
}
