#include "safety/watched_run.h"

#include <algorithm>
#include <string_view>

#include "allocator/guard/poison.h"
#include "runtime/execute/draws.h"
#include "runtime/execute/step.h"
#include "safety/checkers.h"

namespace aliquot::internal {
namespace {

Bytes BytesOf(const Tensor& tensor) { return {tensor.raw(), tensor.bytes()}; }

size_t Digest(std::span<const int64_t> shape, Bytes bytes) {
  const auto hash = [](Bytes data) {
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(data.data()), data.size()});
  };
  return (hash(bytes) ^ (hash(std::as_bytes(shape)) * 31)) | 1;
}

bool Overlap(Bytes a, Bytes b) {
  return std::max(a.data(), b.data()) < std::min(a.data() + a.size(), b.data() + b.size());
}

class Watcher final : public EventSink {
 public:
  Watcher(const Program& program, Allocator& upstream, const WatchOptions& options, WatchedRun& run)
      : program_(program),
        options_(options),
        run_(run),
        memory_(upstream, options.fill, options.margin_fill,
                [this](Bytes bytes) { Damaged(bytes); }),
        bytes_of_(program.graph.values.size()),
        read_only_(program.graph.values.size()) {
    run.values.resize(bytes_of_.size());
    for (size_t value = 0; value < bytes_of_.size(); ++value) {
      const Tensor& constant = program.graph.values[value].constant;
      if (constant) Given(static_cast<ValueId>(value), constant);
    }
  }

  ShadowMemory& memory() { return memory_; }

  void Given(ValueId value, const Tensor& tensor) {
    bytes_of_[value] = BytesOf(tensor);
    read_only_[value] = true;
    memory_.Watch(bytes_of_[value]);
    memory_.Accept(bytes_of_[value]);
  }

  void Record(const Event& event) override {
    const Bytes bytes(static_cast<const std::byte*>(event.address),
                      event.address != nullptr ? event.bytes : 0);
    switch (event.kind) {
      case EventKind::kOpBegin:
        current_ = &program_.instructions[next_++];
        for (const Operand& input : current_->inputs) Compare(input);
        // The steps of a body send no events.
        if (!current_->node->bodies.empty()) memory_.BeginTrust();
        break;
      case EventKind::kHold:
        // A memory tool must not stop at what this is here to name.
        Reveal(bytes.data(), bytes.size());
        break;
      case EventKind::kAllocate:
        memory_.Compare(bytes);
        memory_.Refill(bytes);
        writable_.push_back(bytes);
        break;
      case EventKind::kForward:
        in_place_.push_back(bytes);
        writable_.push_back(bytes);
        break;
      case EventKind::kRelease:
        Reveal(bytes.data(), bytes.size());
        // Scratch goes before the node ends, and perhaps its block with it.
        std::erase_if(writable_, [&](Bytes range) {
          if (!Overlap(range, bytes)) return false;
          memory_.Accept(range);
          return true;
        });
        break;
      case EventKind::kCopy:
        if (event.node.empty()) memory_.Accept(bytes);  // An output is handed over.
        break;
      case EventKind::kOutput:
        Made(current_->outputs[event.slot].value, event.shape, bytes);
        break;
      case EventKind::kOpEnd:
        for (const Bytes range : std::exchange(writable_, {})) memory_.Accept(range);
        memory_.EndTrust();
        in_place_.clear();
        if (options_.after_each_node) memory_.CompareAll();
        break;
      default:
        break;
    }
  }

  // A kernel that fails need not have written its outputs.
  void ForgetLastOutputs() {
    if (current_ == nullptr) return;
    for (const Result& result : current_->outputs) {
      if (result.value != kNoValue) run_.values[result.value] = {};
    }
  }

 private:
  void Compare(const Operand& input) {
    if (input.value != kNoValue) memory_.Compare(bytes_of_[input.value]);
  }

  void Made(ValueId value, std::span<const int64_t> shape, Bytes bytes) {
    bytes_of_[value] = bytes;
    run_.values[value] = {Digest(shape, bytes), std::ranges::any_of(in_place_, [&](Bytes range) {
                            return Overlap(range, bytes);
                          })};
    if (options_.capture.contains(value)) run_.captured[value].assign(bytes.begin(), bytes.end());
  }

  // Charges the damage to the node in hand, once.
  void Damaged(Bytes damage) {
    run_.saw_damage = true;
    if (!options_.after_each_node || current_ == nullptr) return;
    if (std::exchange(blamed_, current_) == current_) return;
    if (run_.stray_writes.size() == kMaxFindings) return;
    const Graph& graph = program_.graph;
    Finding finding{.hazard = Hazard::kOutsideSlot,
                    .node = current_->node->name,
                    .op = current_->node->op,
                    .cause = "writes outside its outputs"};
    const auto locate = [&](Bytes tensor) {
      finding.begin = damage.data() - tensor.data();
      finding.end = finding.begin + std::ssize(damage);
    };
    const auto distance = [&](const Result& result) {
      if (result.value == kNoValue || bytes_of_[result.value].empty()) return PTRDIFF_MAX;
      const Bytes made = bytes_of_[result.value];
      return std::min(std::abs(damage.data() - made.data()),
                      std::abs(damage.data() - made.data() - std::ssize(made)));
    };
    const auto nearest = std::ranges::min_element(current_->outputs, {}, distance);
    if (nearest != current_->outputs.end() && distance(*nearest) != PTRDIFF_MAX) {
      finding.tensor = graph.values[nearest->value].name;
      locate(bytes_of_[nearest->value]);
    }
    for (ValueId value = 0; value < std::ssize(bytes_of_); ++value) {
      if (!Overlap(bytes_of_[value], damage)) continue;
      const std::string reader = NextReader(program_, *current_, value);
      const bool is_input = std::ranges::count(current_->inputs, value, &Operand::value) > 0;
      if (reader.empty() && !is_input && !read_only_[value]) continue;  // It is dead.
      if (read_only_[value]) {
        finding.hazard = Hazard::kWrongOwner;
        finding.cause = "writes to a feed or a constant";
      } else if (is_input && !Adjoins(damage)) {
        finding.hazard = Hazard::kOverwritesOwnInput;
        finding.cause = "writes to an input that it was not given to overwrite";
      }
      finding.victim = graph.values[value].name;
      finding.reader = reader.empty() && read_only_[value] ? kTheCaller : reader;
      locate(bytes_of_[value]);
      finding.begin = std::max<int64_t>(finding.begin, 0);
      finding.end = std::min<int64_t>(finding.end, std::ssize(bytes_of_[value]));
      if (!finding.reader.empty()) break;
    }
    run_.stray_writes.push_back(std::move(finding));
  }

  // Whether the bytes start where an output of the node ends, as an overrun's do.
  bool Adjoins(Bytes damage) const {
    constexpr ptrdiff_t kWidestElement = 16;
    return std::ranges::any_of(current_->outputs, [&](const Result& result) {
      if (result.value == kNoValue) return false;
      const Bytes made = bytes_of_[result.value];
      return std::abs(damage.data() - made.data() - std::ssize(made)) < kWidestElement;
    });
  }

  const Program& program_;
  const WatchOptions& options_;
  WatchedRun& run_;
  ShadowMemory memory_;
  std::vector<Bytes> bytes_of_;
  std::vector<bool> read_only_;

  size_t next_ = 0;
  const Instruction* current_ = nullptr;
  const Instruction* blamed_ = nullptr;
  std::vector<Bytes> writable_;  // For the node in hand.
  std::vector<Bytes> in_place_;
};

absl::Status RunWatched(const Program& program, const Context& context,
                        std::span<const Tensor* const> feeds, Watcher& watcher, WatchedRun& run) {
  std::vector<Tensor> copies(feeds.size());
  std::vector<const Tensor*> fed(feeds.size());
  for (size_t i = 0; i < feeds.size(); ++i) {
    if (feeds[i] == nullptr) continue;
    ALIQUOT_ASSIGN_OR_RETURN(copies[i], feeds[i]->Clone(watcher.memory()));
    fed[i] = &copies[i];
    watcher.Given(program.graph.inputs[i].value, copies[i]);
  }
  ScopedAllocatorMgr scopes(watcher.memory());
  Step::Resources resources{.manager = &scopes};
  if (program.arena_bytes > 0) {
    ALIQUOT_ASSIGN_OR_RETURN(resources.arena,
                             Storage::Allocate(program.arena_bytes, watcher.memory()));
  }
  ALIQUOT_ASSIGN_OR_RETURN(const StepResult result,
                           Step::Run(program, context, fed, {.events = &watcher}, resources));
  for (const Tensor& output : result.outputs) {
    run.output_digests.push_back(Digest(output.shape(), BytesOf(output)));
  }
  return absl::OkStatus();
}

}  // namespace

WatchedRun Watch(const Program& program, Context context, std::span<const Tensor* const> feeds,
                 const WatchOptions& watch) {
  WatchedRun run;
  ModelOptions options = *context.options;
  Draws draws(0);
  context.options = &options;
  context.draws = &draws;
  Watcher watcher(program, *options.allocator, watch, run);
  options.allocator = &watcher.memory();
  run.status = RunWatched(program, context, feeds, watcher, run);
  if (!run.status.ok()) watcher.ForgetLastOutputs();
  watcher.memory().CompareAll();
  return run;
}

std::string NextReader(const Program& program, const Instruction& writer, ValueId value) {
  const Instruction* const end = program.instructions.data() + program.instructions.size();
  for (const Instruction* later = &writer + 1; later != end; ++later) {
    if (std::ranges::count(later->node->inputs, value) > 0) return later->node->name;
  }
  return std::ranges::count(program.graph.outputs, value) > 0 ? kTheCaller : "";
}

}  // namespace aliquot::internal
