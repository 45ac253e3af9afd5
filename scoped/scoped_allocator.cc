#include "aliquot/scoped/scoped_allocator.h"

#include <atomic>
#include <limits>

#include "aliquot/allocator/status.h"
#include "allocator/system/fork_safe_mutex.h"
#include "scoped/planned_scopes.h"

namespace aliquot {

using internal::Backing;
using internal::Lock;
using internal::Storage;

ScopeLayout::ScopeLayout(internal::Unchecked, DType dtype, std::vector<Field> fields, size_t bytes)
    : dtype_(dtype),
      fields_(std::make_shared<const std::vector<Field>>(std::move(fields))),
      bytes_(bytes) {}

absl::StatusOr<ScopeLayout> ScopeLayout::Aligned(DType dtype, const std::vector<Shape>& shapes,
                                                 size_t alignment) {
  if (shapes.empty()) return Invalid("a scope needs at least one field");
  std::vector<Field> fields;
  fields.reserve(shapes.size());
  size_t end = 0;
  for (const Shape& shape : shapes) {
    ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
    fields.push_back({shape, end, bytes});
    end += RoundUp(bytes, alignment);
    if (end > kMaxTensorBytes) {
      return Invalid("the scope's size overflows the limit of ", kMaxTensorBytes, " bytes");
    }
  }
  return ScopeLayout({}, dtype, std::move(fields), end);
}

absl::StatusOr<ScopeLayout> ScopeLayout::Padded(DType dtype, const std::vector<Shape>& shapes) {
  return Aligned(dtype, shapes, kAlignment);
}

absl::StatusOr<ScopeLayout> ScopeLayout::Unpadded(DType dtype, const std::vector<Shape>& shapes) {
  return Aligned(dtype, shapes, 1);
}

struct ScopedAllocatorContainer::State {
  struct Scope {
    ScopeLayout layout;
    int calls_left;
    std::vector<bool> handed_out;
    Backing backing;  // Held from the first field until the calls are used up.
  };
  struct FieldRef {
    Scope* scope;
    size_t index;
    const ScopeLayout::Field& field() const { return scope->layout.fields()[index]; }
  };

  explicit State(Allocator& allocator) : allocator(allocator) {}

  // The scope whose own id or field ids include `id`.
  std::map<int64_t, Scope>::iterator Owner(int64_t id) ALIQUOT_REQUIRES(mutex) {
    auto next = scopes.upper_bound(id);
    if (next == scopes.begin()) return scopes.end();
    --next;
    return id - next->first <= std::ssize(next->second.handed_out) ? next : scopes.end();
  }

  absl::Status CheckIdsAreFree(int64_t scope_id, const ScopeLayout& layout)
      ALIQUOT_REQUIRES(mutex) {
    const int64_t count = std::ssize(layout.fields());
    if (scope_id < 0 || scope_id > std::numeric_limits<int64_t>::max() - count) {
      return Invalid("the scope id ", scope_id, " is out of range");
    }
    const auto next = scopes.lower_bound(scope_id);
    const auto clash =
        next != scopes.end() && next->first <= scope_id + count ? next : Owner(scope_id);
    if (clash == scopes.end()) return absl::OkStatus();
    return absl::AlreadyExistsError(Text("the ids ", scope_id, " to ", scope_id + count,
                                         " overlap those of scope ", clash->first,
                                         ", already registered in this step"));
  }

  void Add(int64_t scope_id, const ScopeLayout& layout, int calls, Backing backing)
      ALIQUOT_REQUIRES(mutex) {
    scopes.emplace(scope_id, Scope{layout, calls, std::vector<bool>(layout.fields().size()),
                                   std::move(backing)});
  }

  absl::StatusOr<FieldRef> FindFreeField(int64_t id) ALIQUOT_REQUIRES(mutex) {
    const auto owner = Owner(id);
    if (owner == scopes.end()) return absl::NotFoundError(Text("no scope has the field id ", id));
    auto& [scope_id, scope] = *owner;
    if (id == scope_id) return Invalid(id, " is the id of a scope, not of a field");
    const auto index = static_cast<size_t>(id - scope_id - 1);
    if (scope.handed_out[index]) return Invalid("field ", id, " was already handed out");
    if (scope.calls_left == 0) {
      return Invalid("field ", id, " is past the expected call count of scope ", scope_id);
    }
    return FieldRef{&scope, index};
  }

  // Uses up the field, and gives the place where it starts.
  absl::StatusOr<Backing> Take(FieldRef ref) ALIQUOT_REQUIRES(mutex) {
    Scope& scope = *ref.scope;
    if (!scope.backing.storage) {
      ALIQUOT_ASSIGN_OR_RETURN(scope.backing.storage,
                               Storage::Allocate(scope.layout.bytes(), allocator));
    }
    scope.handed_out[ref.index] = true;
    Backing place = --scope.calls_left == 0 ? std::move(scope.backing) : scope.backing;
    place.base += static_cast<int64_t>(ref.field().offset);
    return place;
  }

  absl::StatusOr<Tensor> AllocateField(int64_t id, const Shape* shape) {
    const Lock lock(mutex);
    ALIQUOT_ASSIGN_OR_RETURN(const FieldRef ref, FindFreeField(id));
    const DType dtype = ref.scope->layout.dtype();
    if (shape != nullptr) {
      ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, *shape));
      if (bytes != ref.field().bytes) {
        return Invalid("field ", id, " has ", ref.field().bytes, " bytes, but ", dtype, *shape,
                       " needs ", bytes);
      }
    }
    ALIQUOT_ASSIGN_OR_RETURN(const Backing place, Take(ref));
    Tensor field =
        place.storage->Claim(place.base, dtype, shape != nullptr ? *shape : ref.field().shape);
    if (field) return field;
    return absl::FailedPreconditionError(Text("a live tensor overlaps field ", id));
  }

  absl::StatusOr<ScopeLayout> LayoutOf(int64_t scope_id) {
    const Lock lock(mutex);
    const auto found = scopes.find(scope_id);
    if (found == scopes.end()) return absl::NotFoundError(Text("no scope has the id ", scope_id));
    return found->second.layout;
  }

  Allocator& allocator;
  std::atomic<size_t> copied_bytes = 0;
  internal::Mutex mutex;
  std::map<int64_t, Scope> scopes ALIQUOT_GUARDED_BY(mutex);
};

ScopedAllocatorContainer::ScopedAllocatorContainer(Allocator& allocator)
    : state_(std::make_unique<State>(allocator)) {}

ScopedAllocatorContainer::~ScopedAllocatorContainer() = default;

absl::Status ScopedAllocatorContainer::AddScope(int64_t scope_id, const ScopeLayout& layout,
                                                const ScopeOptions& options) {
  const int calls = options.expected_call_count.value_or(layout.fields().size());
  if (calls < 1) return Invalid("scope ", scope_id, " has an expected call count of ", calls);
  const Lock lock(state_->mutex);
  ALIQUOT_RETURN_IF_ERROR(state_->CheckIdsAreFree(scope_id, layout));
  Backing backing;
  if (options.parent_field) {
    ALIQUOT_ASSIGN_OR_RETURN(const auto parent, state_->FindFreeField(*options.parent_field));
    const DType parent_dtype = parent.scope->layout.dtype();
    if (parent_dtype != layout.dtype() || parent.field().bytes != layout.bytes()) {
      return Invalid("scope ", scope_id, " has ", layout.bytes(), " bytes of ", layout.dtype(),
                     ", but field ", *options.parent_field, " has ", parent.field().bytes, " of ",
                     parent_dtype);
    }
    ALIQUOT_ASSIGN_OR_RETURN(backing, state_->Take(parent));
  }
  state_->Add(scope_id, layout, calls, std::move(backing));
  return absl::OkStatus();
}

absl::Status ScopedAllocatorContainer::AddScope(int64_t scope_id, Backing backing,
                                                const ScopeLayout& layout) {
  const Lock lock(state_->mutex);
  ALIQUOT_RETURN_IF_ERROR(state_->CheckIdsAreFree(scope_id, layout));
  state_->Add(scope_id, layout, static_cast<int>(layout.fields().size()), std::move(backing));
  return absl::OkStatus();
}

absl::StatusOr<Tensor> ScopedAllocatorContainer::AllocateField(int64_t field_id) {
  return state_->AllocateField(field_id, nullptr);
}

absl::StatusOr<Tensor> ScopedAllocatorContainer::AllocateField(int64_t field_id,
                                                               const Shape& shape) {
  return state_->AllocateField(field_id, &shape);
}

absl::StatusOr<Tensor> ScopedAllocatorContainer::Concat(int64_t scope_id,
                                                        std::vector<Tensor> fields) {
  ALIQUOT_ASSIGN_OR_RETURN(const ScopeLayout layout, state_->LayoutOf(scope_id));
  if (fields.size() != layout.fields().size()) {
    return Invalid("scope ", scope_id, " has ", layout.fields().size(), " fields, not ",
                   fields.size());
  }
  // The handles go when this returns, not whenever the caller destroys its arguments.
  const std::vector<Tensor> held = std::move(fields);
  absl::InlinedVector<const Tensor*, 8> parts;
  absl::InlinedVector<size_t, 8> offsets;
  for (const ScopeLayout::Field& field : layout.fields()) {
    const Tensor& part = held[parts.size()];
    if (!part || part.dtype() != layout.dtype() || part.bytes() != field.bytes) {
      return Invalid("field ", parts.size(), " of scope ", scope_id, " is ", layout.dtype(),
                     field.shape, ", not ", part ? Text(part.dtype(), part.shape()) : "null");
    }
    parts.push_back(&part);
    offsets.push_back(field.offset);
  }
  const Shape flat = {layout.elements()};
  const auto allocate = [&] { return Tensor::Allocate(layout.dtype(), flat, state_->allocator); };
  internal::OrElse or_else{/*may_share=*/true, allocate};
  return Concat({parts, offsets, layout.dtype(), flat}, or_else);
}

absl::StatusOr<Tensor> ScopedAllocatorContainer::Concat(const internal::Whole& whole,
                                                        internal::OrElse& or_else) {
  const auto& [parts, offsets, dtype, shape] = whole;
  if (or_else.may_share) {
    if (Tensor view = Storage::Join(parts, offsets, dtype, shape)) return view;
  }
  or_else.copied = true;
  ALIQUOT_ASSIGN_OR_RETURN(Tensor copy, or_else.allocate());
  size_t filled = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const size_t bytes = parts[i]->bytes();
    if (bytes == 0) continue;
    Storage::Zero(copy, filled, offsets[i] - filled);
    Storage::Copy(copy, offsets[i], *parts[i], 0, bytes);
    state_->copied_bytes += bytes;
    filled = offsets[i] + bytes;
  }
  Storage::Zero(copy, filled, copy.bytes() - filled);
  return copy;
}

absl::StatusOr<std::vector<Tensor>> ScopedAllocatorContainer::Split(int64_t scope_id,
                                                                    Tensor joined) {
  const Tensor held = std::move(joined);
  ALIQUOT_ASSIGN_OR_RETURN(const ScopeLayout layout, state_->LayoutOf(scope_id));
  if (!held || held.dtype() != layout.dtype() || held.bytes() != layout.bytes()) {
    return Invalid("scope ", scope_id, " has ", layout.elements(), " elements of ", layout.dtype(),
                   ", not ", held ? Text(held.dtype(), held.shape()) : "null");
  }
  std::vector<Tensor> views;
  views.reserve(layout.fields().size());
  for (const ScopeLayout::Field& field : layout.fields()) {
    views.push_back(Storage::View(held, field.offset, field.shape));
  }
  return views;
}

absl::StatusOr<Tensor> ScopedAllocatorContainer::Split(const internal::Part& part,
                                                       internal::OrElse& or_else) {
  if (or_else.may_share) return Storage::View(part.whole, part.offset, part.shape);
  or_else.copied = true;
  ALIQUOT_ASSIGN_OR_RETURN(Tensor copy, or_else.allocate());
  Storage::Copy(copy, 0, part.whole, part.offset, copy.bytes());
  state_->copied_bytes += copy.bytes();
  return copy;
}

size_t ScopedAllocatorContainer::copied_bytes() const { return state_->copied_bytes; }

namespace {

// Never destroyed, so that a manager may outlive main.
internal::Mutex& ManagersMutex() {
  static auto* const mutex = new internal::ForkSafeMutex;
  return *mutex;
}

}  // namespace

std::shared_ptr<ScopedAllocatorContainer> ScopedAllocatorMgr::GetContainer(int64_t step_id) {
  const Lock lock(ManagersMutex());
  auto& container = containers_[step_id];
  if (!container) container = std::make_shared<ScopedAllocatorContainer>(allocator_);
  return container;
}

void ScopedAllocatorMgr::Cleanup(int64_t step_id) {
  const auto entry = [&] {
    const Lock lock(ManagersMutex());
    return containers_.extract(step_id);
  }();
  if (entry.empty()) return;
  // Whoever still holds the container must not keep its backings.
  ScopedAllocatorContainer::State& state = *entry.mapped()->state_;
  const Lock container_lock(state.mutex);
  state.scopes.clear();
}

}  // namespace aliquot
