// Tells the tracer of PyTorch's ops and autograd nodes, and finds the views that pin their bases.
// Like the allocator's shim it is compiled against the user's own PyTorch, but only for tracing.
//
// Copying a tensor that Python alone holds takes the GIL. So this asks for no op's inputs, and
// keeps only weak references.
#include <c10/core/GradMode.h>

#include <algorithm>
#include <vector>

#include "observer_table.h"
#include "torch_ops.h"

namespace {

using namespace aliquot::python;

const ObserverTable* table = nullptr;

// Since PyTorch 2.10, a Python object that C++ alone keeps alive still counts as a holder.
template <typename Impl>
size_t HoldersOf(const Impl& impl, size_t count) {
  if constexpr (requires { impl.pyobj_slot()->load_pyobj(); }) {
    const auto* references = reinterpret_cast<const uint32_t*>(impl.pyobj_slot()->load_pyobj());
    if (count > 1 && references != nullptr && *references == 1) --count;
  }
  return count;
}

// The small views that one thread has taken of large blocks.
class SmallViews {
 public:
  void Add(const at::TensorBase& tensor, size_t bytes) {
    if (count_ >= kMaxViews) return;
    const at::TensorBase* base = tensor.is_view() ? &tensor._base() : nullptr;
    // A parameter is there to stay.
    if (base != nullptr && base->requires_grad() && base->is_leaf()) return;
    const c10::Storage& storage = tensor.storage();
    auto block = std::find_if(blocks_.rbegin(), blocks_.rend(), [&](const Block& known) {
      return known.storage._unsafe_get_target() == storage.unsafeGetStorageImpl();
    });
    if (block == blocks_.rend()) {
      blocks_.push_back({storage.getWeakStorageImpl(), storage.data(), storage.nbytes()});
      block = blocks_.rbegin();
    }
    // Some ops return their own input, which is then among the latest.
    const size_t recent = std::min(block->views.size(), kViewsPerOp);
    if (std::any_of(block->views.end() - recent, block->views.end(), [&](const View& view) {
          return view.tensor._unsafe_get_target() == tensor.unsafeGetTensorImpl();
        })) {
      return;
    }
    if (base != nullptr && (!block->base || block->base->expired())) {
      block->base.emplace(base->getIntrusivePtr());
    }
    const bool of_base =
        base != nullptr && block->base->_unsafe_get_target() == base->unsafeGetTensorImpl();
    block->views.push_back({Weak(tensor.getIntrusivePtr()), bytes, of_base, table->current_line()});
    ++count_;
  }

  // Looks at about kViewsPerOp views for each call, on average.
  void FindPinsIfDue() {
    if (count_ > 0 && ++calls_ * kViewsPerOp >= count_) FindPins();
  }

  void FindPins() {
    calls_ = count_ = 0;
    std::erase_if(blocks_, [this](Block& block) {
      std::erase_if(block.views, [](const View& view) { return view.tensor.expired(); });
      if (block.views.empty() || block.storage.expired() || ReportIfPinned(block)) return true;
      count_ += block.views.size();
      return false;
    });
  }

 private:
  static constexpr size_t kMaxViews = 4096;
  static constexpr size_t kViewsPerOp = 32;

  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct View {
    Weak tensor;
    size_t bytes;
    bool holds_base;  // Autograd's views hold the tensor that they came from; others, its storage.
    const void* line;
  };
  struct Block {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    const void* address;
    size_t bytes;
    std::optional<Weak> base = {};
    std::vector<View> views = {};
  };

  // It is pinned if the views account for every holder of the storage and of the base.
  static bool ReportIfPinned(const Block& block) {
    size_t bytes = 0;
    size_t holding_base = 0;
    for (const View& view : block.views) {
      bytes += view.bytes;
      holding_base += view.holds_base;
    }
    const auto holders = [](const auto& weak) {
      return HoldersOf(*weak._unsafe_get_target(), weak.use_count());
    };
    const bool has_base = block.base && !block.base->expired();
    if (!IsSmallView(bytes, block.bytes) || (has_base && holders(*block.base) != holding_base) ||
        holders(block.storage) != block.views.size() + has_base) {
      return false;
    }
    table->pinned(block.address, bytes, block.views.front().line);
    return true;
  }

  std::vector<Block> blocks_;
  size_t count_ = 0;
  size_t calls_ = 0;
};

thread_local SmallViews small_views;

// Calls `visit` for each result that has memory of its own on the CPU.
template <typename Visit>
void ForEachResult(c10::ArrayRef<c10::IValue> values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensorList()) ForEachResult(value.toListRef(), visit);
    if (!value.isTensor()) continue;
    const at::TensorBase& tensor = value.toTensor();
    if (IsPlain(*tensor.unsafeGetTensorImpl())) {
      visit(tensor, static_cast<size_t>(tensor.numel()) * tensor.itemsize());
    }
  }
}

std::unique_ptr<at::ObserverContext> BeginOp(const at::RecordFunction& op) {
  if (table->begin_op(op.name(), {op.threadId(), op.seqNr()})) small_views.FindPinsIfDue();
  return nullptr;
}

void EndOp(const at::RecordFunction& op, at::ObserverContext* /*context*/) {
  c10::SmallVector<ObservedOutput, 4> outputs;
  ForEachResult(op.outputs(), [&](const at::TensorBase& tensor, size_t bytes) {
    outputs.push_back({tensor.storage().data(), bytes, NameOf(tensor.scalar_type()),
                       tensor.sizes().data(), tensor.sizes().size(), tensor.is_contiguous(),
                       c10::GradMode::is_enabled() && tensor.requires_grad()});
  });
  if (!table->end_op(op.name(), outputs.data(), outputs.size())) return;
  ForEachResult(op.outputs(), [](const at::TensorBase& tensor, size_t bytes) {
    if (IsSmallView(bytes, tensor.storage().nbytes())) small_views.Add(tensor, bytes);
  });
}

std::unique_ptr<at::ObserverContext> BeginNode(const at::RecordFunction& node) {
  table->begin_node({node.forwardThreadId(), node.seqNr()});
  return nullptr;
}

}  // namespace

// Drops this thread's weak references, with which `swap_tensors` would refuse a tensor.
extern "C" void aliquot_forget_views() {
  small_views.FindPins();
  small_views = {};
}

// A null table stops the observing.
extern "C" void aliquot_observe_torch(const ObserverTable* observer_table) {
  if (observer_table == nullptr) {
    SetCallbacks({});
    return aliquot_forget_views();
  }
  table = observer_table;
  SetCallbacks(
      {at::RecordFunctionCallback(BeginOp, EndOp)
           .needsOutputs(true)
           .scopes({at::RecordScope::FUNCTION}),
       at::RecordFunctionCallback(BeginNode).scopes({at::RecordScope::BACKWARD_FUNCTION})});
}
