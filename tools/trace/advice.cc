#include "tools/trace/advice.h"

#include <algorithm>

#include "aliquot/allocator/status.h"
#include "allocator/system/byte_size.h"

namespace aliquot::tools::trace {
namespace {

// Results accumulate if one outlives this many steps, or, with its graph, this many more calls.
constexpr size_t kKeptSteps = 2;
constexpr uint64_t kKeptCalls = 3;

constexpr uint64_t kLeastCatRises = 3;
constexpr size_t kActivationsInUse = 4;  // Without a graph, about as many are live at once.
constexpr size_t kMaxCasesTried = 64;

bool IsJoiningOp(std::string_view op) {
  return op == "aten::cat" || op.starts_with("aten::concat") || op == "aten::hstack" ||
         op == "aten::vstack";
}

bool IsModelState(Role role) {
  return role == Role::kParameter || role == Role::kGradient || role == Role::kOptimizer;
}

}  // namespace

void Advisor::Case::Add(const Spare& spare) {
  ++count;
  bytes += spare.bytes;
  largest_bytes = std::max(largest_bytes, spare.bytes);
  if (spare.from < spare.to) spares.push_back(spare);
}

void Advisor::Case::Absorb(const Case& other) {
  spares.insert(spares.end(), other.spares.begin(), other.spares.end());
  count += other.count;
  bytes += other.bytes;
  largest_bytes = std::max(largest_bytes, other.largest_bytes);
}

Advisor::Life* Advisor::LifeOf(std::pair<uint64_t, Tick> block) {
  const auto found = lives_.find(block.first);
  return found != lives_.end() && found->second.born == block.second ? &found->second : nullptr;
}

void Advisor::Appear(const Block& block, Change change) {
  const Label& label = block.label;
  if (label.stack == 0 || change == Change::kSplit) return;
  const Tick now = replay_.now().tick;
  Source& source = sources_[{label.stack, label.module, label.op}];
  if (source.calls == 0) {
    source.line = names_.frame(label.stack).site;
    source.first_born = block.born;
    source.backwards_in_step = backwards_ - backwards_before_step_;
  }
  // The blocks that it makes one after another are of one call.
  if (std::exchange(last_source_, &source) != &source) {
    ++source.calls;
    for (const auto& earlier : source.latest) {
      if (Life* life = LifeOf(earlier)) life->superseded = now;
    }
    source.latest.clear();
  }
  constexpr size_t kMaxBlocksOfCall = 64;
  if (source.latest.size() < kMaxBlocksOfCall)
    source.latest.emplace_back(block.address, block.born);
  source.last_step = std::max(source.last_step, block.step);
  lives_[block.address] = {.born = block.born,
                           .source = &source,
                           .calls = source.calls,
                           .steps = step_begins_.size(),
                           .backwards = backwards_,
                           .step_without_gradients = without_gradients_since_,
                           .call = checkpoints_.NoteBlock(block, &source)};
}

void Advisor::Relabelled(const Block& block, const Label& before) {
  if (block.label.pass != Pass::kForwardWithGraph || before.pass == block.label.pass) return;
  in_backward_ = false;
  recent_activations_.emplace_back(block.address, block.born);
  if (recent_activations_.size() < kActivationsInUse) return;
  if (Life* life = LifeOf(recent_activations_.front())) life->spent = replay_.now().tick;
  recent_activations_.pop_front();
}

void Advisor::Begin() { what_if_.Add(replay_.now().tick, replay_.now().levels.live); }

void Advisor::Visit(const TraceEvent& event) {
  if (event.Is(EventKind::kAllocate)) {
    allocated_bytes_ += event.bytes;
    if (what_if_.Add(replay_.now().tick, replay_.now().levels.live)) Forget();
    if (first_line_of_step_ == 0) first_line_of_step_ = names_.frame(event.label.stack).site;
    if (event.label.pass == Pass::kBackward && !std::exchange(in_backward_, true)) ++backwards_;
  } else if (event.Is(EventKind::kStepBegin)) {
    step_begins_.push_back(replay_.now().tick);
    without_gradients_since_ = replay_.now().tick;
    backwards_before_step_ = backwards_;
    in_backward_ = false;
    last_source_ = nullptr;
    first_line_of_step_ = 0;
  } else if (event.Is(EventKind::kCopy)) {
    NoteCopy(event);
  } else if (event.tag == Tag::kPin) {
    NotePin(event);
  } else if (event.tag == Tag::kFailure) {
    has_failed_ = true;
  }
}

void Advisor::NoteCopy(const TraceEvent& event) {
  const Block* block = replay_.BlockAt(event.address);
  Life* life = block != nullptr ? LifeOf({block->address, block->born}) : nullptr;
  if (life == nullptr || event.label.pass == Pass::kBackward) return;
  const std::string& op = names_.text(event.label.op);
  if (IsJoiningOp(op)) NoteCat(*life->source, *block);
  // One that a library calls is not the user's to drop.
  if (op != "aten::contiguous" ||
      internal::trace::IsInstalled(names_.text(names_.frame(event.label.stack).file))) {
    return;
  }
  life->is_contiguous_copy = true;
  const auto original = lives_.find(event.source);
  if (original == lives_.end() || event.source == event.address) return;
  auto& copies = original->second.copies;
  if (copies.size() == copies.capacity()) {
    std::erase_if(copies, [this](const auto& copy) { return LifeOf(copy) == nullptr; });
    copies.reserve(2 * copies.size());
  }
  copies.emplace_back(block->address, block->born);
}

void Advisor::NoteCat(Source& source, const Block& block) {
  Life* shorter = LifeOf(source.last_cat);
  if (shorter != nullptr && block.bytes > source.last_cat_bytes) {
    const uint64_t rise = block.bytes - source.last_cat_bytes;
    source.rises += std::exchange(source.last_rise, rise) == rise ? 2 : 1;
    shorter->joined = block.born;
  } else if (source.last_cat_bytes != 0) {
    ++source.falls;
  }
  source.last_cat = {block.address, block.born};
  source.last_cat_bytes = block.bytes;
}

void Advisor::NotePin(const TraceEvent& event) {
  const Block* block = replay_.BlockAt(event.address);
  Life* life = block != nullptr ? LifeOf({block->address, block->born}) : nullptr;
  if (life == nullptr || life->pinned != 0 || event.bytes >= block->bytes) return;
  life->pinned = replay_.now().tick;
  life->viewed_bytes = event.bytes;
  life->view_line = names_.frame(event.label.stack).site;
  life->allocated_before_pin = allocated_bytes_;
}

// Whether the block was pinned for longer than it takes to copy, convert or reduce its views.
bool Advisor::JudgePin(const Block& block, const Life& life, bool is_released) {
  if (life.pinned == 0 ||
      (is_released && allocated_bytes_ - life.allocated_before_pin <= 2 * life.viewed_bytes)) {
    return false;
  }
  Pins& pins = pins_[life.view_line];
  ++pins.count;
  pins.freed_bytes += block.bytes - life.viewed_bytes;
  if (block.bytes > pins.base_bytes) {
    pins.base_line = life.source->line;
    pins.base_bytes = block.bytes;
    pins.viewed_bytes = life.viewed_bytes;
  }
  return true;
}

void Advisor::Vanish(const Block& block, Change change) {
  const Life* life = LifeOf({block.address, block.born});
  if (life == nullptr) return;
  if (change == Change::kLifetime || change == Change::kEdge) {
    Judge(block, *life, change == Change::kLifetime);
  }
  for (const auto& copy : life->copies) {
    if (Life* other = LifeOf(copy)) other->original_died = replay_.now().tick;
  }
  lives_.erase(block.address);
}

void Advisor::Judge(const Block& block, const Life& life, bool is_released) {
  const Tick now = replay_.now().tick;
  const Label& label = block.label;
  const FrameId line = life.source->line;
  const auto add = [&](Habit habit, FrameId at, Tick from, Tick to, uint64_t bytes) {
    cases_[{habit, at}].Add({block.born, from, to, bytes});
  };
  if (JudgePin(block, life, is_released)) {
    return add(Habit::kPin, life.view_line, life.pinned, now, block.bytes - life.viewed_bytes);
  }
  if (label.role == Role::kGradient && is_released && life.steps + 1 == step_begins_.size()) {
    add(Habit::kLateZeroGrad, first_line_of_step_, step_begins_.back(), now, block.bytes);
  }
  if (label.role == Role::kGradient) {
    absent_gradients_.Add({block.born, life.step_without_gradients, block.born, block.bytes});
    without_gradients_since_ = now;
  }
  if (IsModelState(label.role)) return;
  if (life.joined != 0) life.source->copied_again.Add({block.born, life.joined, now, block.bytes});
  if (life.is_contiguous_copy) {
    // A view in its place would keep the original alive, so nothing is gained once that has gone.
    add(Habit::kContiguous, line, block.born, life.original_died != 0 ? life.original_died : now,
        block.bytes);
  }
  if (is_released && IsInUnfusedOptimizer(label.stack)) {
    add(Habit::kUnfusedOptimizer, line, block.born, now, block.bytes);
  }
  // PyTorch's own recordings have no roles.
  const bool is_activation = label.role == Role::kActivation ||
                             (label.role == Role::kUnknown && label.pass == Pass::kForward);
  if (JudgeKeeping(block, life, is_released) || !is_activation) return;
  if (life.spent != 0 && backwards_ == 0)
    add(Habit::kNeedlessGraph, line, life.spent, now, block.bytes);
  if (life.call != nullptr && replay_.now().label.pass == Pass::kBackward) {
    checkpoints_.NoteUse(block, *life.call, life.source);
  }
  if (const std::string& type = names_.text(label.type); std::ranges::count(type, ',') >= 2) {
    (type.find("[1,") != std::string::npos ? single_sample_bytes_ : batched_bytes_) += block.bytes;
  }
  add(Habit::kLargeBatch, line, block.born, now, block.bytes / 2);
}

// Whether the block was kept beyond its use. A variable keeps the last result until the next one
// replaces it, so that counts only if the results of its source accumulate.
bool Advisor::JudgeKeeping(const Block& block, const Life& life, bool is_released) {
  if (is_released && replay_.now().label.pass == Pass::kBackward) return false;
  Source& source = *life.source;
  const bool has_graph = block.label.pass == Pass::kForwardWithGraph;
  const size_t steps = block.step >= 0 ? step_begins_.size() - life.steps : 0;
  const uint64_t backwards = backwards_ - life.backwards;
  Tick from = has_graph ? life.superseded : 0;
  if (steps > 0 && (from == 0 || step_begins_[life.steps] < from)) from = step_begins_[life.steps];
  if (from == 0) return false;
  source.outliving.Add({block.born, from, replay_.now().tick, block.bytes});
  source.has_graph |= has_graph;
  source.accumulates |= steps >= kKeptSteps && source.last_step > block.step;
  source.accumulates |= has_graph && source.calls - life.calls >= kKeptCalls &&
                        (backwards >= kKeptCalls || (backwards == 0 && !has_failed_));
  return true;
}

// The optimizers that have a fused form, when they do not use it.
bool Advisor::IsInUnfusedOptimizer(FrameId stack) {
  const auto [entry, is_new] = in_unfused_optimizer_.try_emplace(stack, false);
  if (!is_new) return entry->second;
  const std::string& function = names_.text(names_.frame(stack).function);
  constexpr std::array kFusable = {"_tensor_adam", "_tensor_adamw", "_tensor_sgd"};
  return entry->second = (function.starts_with("_single_") || function.starts_with("_multi_")) &&
                         std::ranges::any_of(
                             kFusable, [&](const char* end) { return function.ends_with(end); });
}

void Advisor::Forget() {
  const auto forget = [this](Case& found) {
    std::erase_if(found.spares, [this](const Spare& spare) { return !what_if_.Covers(spare); });
  };
  for (auto& [key, found] : cases_) forget(found);
  forget(absent_gradients_);
  for (auto& [family, spares] : checkpoints_.spares_by_family()) {
    std::erase_if(spares, [this](const Spare& spare) { return !what_if_.Covers(spare); });
  }
  for (auto& [key, source] : sources_) {
    forget(source.outliving);
    forget(source.copied_again);
  }
}

void Advisor::GatherSources() {
  // What is made between the same two backward passes is taken for one graph. It is kept by its
  // last tensor, so that line is the one to name.
  std::map<uint64_t, const Source*> heads;
  for (const auto& [key, source] : sources_) {
    if (!source.accumulates || !source.has_graph) continue;
    const Source*& head = heads[source.backwards_in_step];
    if (head == nullptr || source.first_born > head->first_born) head = &source;
  }
  for (const auto& [key, source] : sources_) {
    if (source.rises >= kLeastCatRises && source.rises > 3 * source.falls) {
      cases_[{Habit::kGrowingCat, source.line}].Absorb(source.copied_again);
    }
    if (!source.accumulates) continue;
    const auto habit = source.has_graph
                           ? std::pair(Habit::kKeptGraph, heads[source.backwards_in_step]->line)
                           : std::pair(Habit::kKeptResults, source.line);
    cases_[habit].Absorb(source.outliving);
  }
  // These two are one change each, which is put at the line that has the most bytes.
  for (const Habit habit : {Habit::kNeedlessGraph, Habit::kLargeBatch}) {
    Case whole;
    std::pair<uint64_t, FrameId> heaviest;
    for (auto at = cases_.lower_bound({habit, 0}); at != cases_.end() && at->first.first == habit;
         at = cases_.erase(at)) {
      whole.Absorb(at->second);
      heaviest = std::max(heaviest, {at->second.bytes, at->first.second});
    }
    const bool may_train = backwards_ > 0 || has_failed_ || replay_.reader().cut_off() ||
                           replay_.range().starts_late();
    if (whole.count == 0 || (habit == Habit::kNeedlessGraph && may_train)) continue;
    if (habit == Habit::kLargeBatch && single_sample_bytes_ > batched_bytes_) continue;
    cases_[{habit, heaviest.second}] = std::move(whole);
  }
}

void Advisor::ChooseCheckpoints() {
  uint64_t most = 0;
  for (const auto& [family, spares] : checkpoints_.spares_by_family()) {
    const uint64_t bytes = what_if_.Saving(spares);
    if (bytes <= most) continue;
    most = bytes;
    checkpointed_family_ = family;
    Case& found = cases_[{Habit::kCheckpoints, 0}] = {};
    for (const Spare& spare : spares) found.Add(spare);
  }
}

Advisor::Saving Advisor::Describe(Habit habit, FrameId line, const Case& found) const {
  using internal::FormatBytes;
  const std::string all = FormatBytes(found.bytes);
  const std::string times = found.count == 1 ? "once" : Text(found.count, " times");
  const auto say = [&](std::string_view kind, std::string finding, std::string change) {
    return Saving{kind, line, 0, std::move(finding), std::move(change)};
  };
  switch (habit) {
    case Habit::kPin: {
      const Pins& pins = pins_.at(line);
      return say("pinned_base",
                 Text("A view of ", FormatBytes(pins.viewed_bytes), " pins a base of ",
                      FormatBytes(pins.base_bytes), " from ", names_.Describe(pins.base_line), ", ",
                      times, "."),
                 "Keep a copy of the view: .clone(), or .copy() in NumPy.");
    }
    case Habit::kKeptGraph:
      return say(
          "kept_graph",
          Text("This result is kept with its autograd graph, again and again: ", all, " in all."),
          "Keep .item() or .detach() of it, or compute it under torch.no_grad().");
    case Habit::kKeptResults:
      return say("kept_results",
                 Text("What this line makes is kept from step to step: ", all, " in all."),
                 "Drop it after its step, or keep only what you need of it.");
    case Habit::kGrowingCat:
      return say(
          "growing_cat",
          Text("A cat grows in a loop. It copied its own last result ", times, ", ", all,
               " in all."),
          "Append to an aliquot.GrowingScope, which grows in place, or keep the parts in a list.");
    case Habit::kContiguous:
      return say(
          "contiguous",
          Text("contiguous() copies up to ", FormatBytes(found.largest_bytes), ", ", times, "."),
          "Drop the call, unless what follows needs it, as view() does.");
    case Habit::kLateZeroGrad:
      return say("late_zero_grad", "The last step's gradients are live during the forward pass.",
                 "Call zero_grad() straight after the optimizer's step.");
    case Habit::kUnfusedOptimizer:
      return say("unfused_optimizer",
                 Text("The optimizer's step makes temporaries of up to ",
                      FormatBytes(found.largest_bytes), "."),
                 "Give the optimizer fused=True.");
    case Habit::kNeedlessGraph:
      return say("needless_graph", "Autograd keeps activations, but no backward pass runs.",
                 "Run the model under torch.no_grad().");
    case Habit::kCheckpoints:
      return say("checkpointing",
                 Text("The modules ", checkpointed_family_,
                      " keep their activations for the backward pass."),
                 "Wrap each in torch.utils.checkpoint, which runs its forward pass twice.");
    case Habit::kLargeBatch:
      break;
  }
  Saving saving = say("large_batch", "Activations grow with the batch.", "Halve the batch.");
  if (absent_gradients_.count == 0) return saving;
  saving.accumulated_bytes = what_if_.Saving(found.spares, absent_gradients_.spares);
  saving.change +=
      Text(" If you then accumulate the gradients of two, to train as before, it saves ",
           FormatBytes(*saving.accumulated_bytes), ".");
  return saving;
}

Advisor::Advice Advisor::Advise(size_t most) {
  GatherSources();
  ChooseCheckpoints();
  std::vector<const Cases::value_type*> tried;
  tried.reserve(cases_.size());
  for (const auto& entry : cases_) tried.push_back(&entry);
  std::ranges::stable_sort(tried, std::greater(),
                           [](const auto* entry) { return entry->second.bytes; });
  tried.resize(std::min(tried.size(), kMaxCasesTried));

  // A fault is worth naming if it is large, even where the peak lies elsewhere. A kept graph always
  // is, since it never stops growing.
  const uint64_t least = std::max<uint64_t>(replay_.peak().levels.live / 100, 1);
  std::vector<std::pair<uint64_t, const Cases::value_type*>> worthy;
  for (const auto* entry : tried) {
    const auto& [key, found] = *entry;
    const uint64_t bytes = what_if_.Saving(found.spares);
    const bool is_large_fault = key.first <= Habit::kContiguous && found.largest_bytes >= least;
    if (bytes >= least || is_large_fault || key.first == Habit::kKeptGraph) {
      worthy.emplace_back(bytes, entry);
    }
  }
  std::ranges::stable_sort(worthy, std::greater(), [](const auto& entry) { return entry.first; });
  worthy.resize(std::min(worthy.size(), most));

  Advice advice;
  advice.savings.reserve(worthy.size());
  Case together;
  for (const auto& [bytes, entry] : worthy) {
    const auto& [key, found] = *entry;
    Saving& saving = advice.savings.emplace_back(Describe(key.first, key.second, found));
    saving.bytes = bytes;
    if (bytes == 0) saving.finding += " The peak comes at another moment.";
    if (key.first != Habit::kLargeBatch) together.Absorb(found);
  }
  advice.together_bytes = what_if_.Saving(std::move(together.spares));
  return advice;
}

}  // namespace aliquot::tools::trace
