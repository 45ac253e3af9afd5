// A view or a join writes nothing, so it is right if its address is. A read is then right if no
// write has touched the tensor's bytes since the tensor was made. The verifier keeps the latest
// write of every byte, and checks both.
#include <algorithm>
#include <map>
#include <set>

#include "runtime/graph/prepare.h"
#include "safety/checkers.h"

namespace aliquot::internal {
namespace {

// Bytes of one block of memory: the arena, a region outside it, a feed or any other allocation.
struct Extent {
  int64_t block = -1;
  int64_t begin = 0;
  int64_t end = 0;

  int64_t bytes() const { return end - begin; }
  Extent Part(size_t offset, size_t bytes) const {
    const int64_t first = begin + static_cast<int64_t>(offset);
    return {block, first, first + static_cast<int64_t>(bytes)};
  }
  bool Overlaps(const Extent& other) const {
    return block == other.block && std::max(begin, other.begin) < std::min(end, other.end);
  }
  bool operator==(const Extent&) const = default;
};

constexpr int64_t kArena = 0;  // The block of region r is r + 1.

// For each byte, the number of the write that touched it last.
class LatestWrites {
 public:
  void Set(const Extent& range, size_t write) {
    if (range.bytes() <= 0) return;
    const auto last = Cut({range.block, range.end});
    runs_.erase(Cut({range.block, range.begin}), last);
    runs_[{range.block, range.begin}] = {range.end, write};
  }

  // Whether a write numbered `since` or later has touched `range`.
  bool TouchedSince(const Extent& range, size_t since) const {
    auto run = runs_.upper_bound({range.block, range.begin});
    if (run != runs_.begin()) --run;
    for (; run != runs_.end() && run->first < Address{range.block, range.end}; ++run) {
      const auto& [block, begin] = run->first;
      if (run->second.write >= since && range.Overlaps({block, begin, run->second.end}))
        return true;
    }
    return false;
  }

 private:
  using Address = std::pair<int64_t, int64_t>;
  struct Run {
    int64_t end;
    size_t write;
  };

  // Makes sure that no run spans `at`, and gives the first from there on.
  std::map<Address, Run>::iterator Cut(Address at) {
    const auto next = runs_.lower_bound(at);
    if (next == runs_.begin()) return next;
    auto& [start, run] = *std::prev(next);
    if (start.first != at.first || run.end <= at.second) return next;
    return runs_.emplace_hint(next, at, Run{std::exchange(run.end, at.second), run.write});
  }

  std::map<Address, Run> runs_;
};

class Verifier {
 public:
  Verifier(const Program& program, const Context& context)
      : program_(program),
        graph_(program.graph),
        context_(context),
        values_(graph_.values.size()),
        slots_(program.slot_count, kNoValue),
        next_block_(std::ssize(program.regions) + 1) {
    FindProducersAndLastReaders();
  }

  CheckReport Run(std::span<const Tensor* const> feeds) && {
    for (ValueId value = 0; value < std::ssize(values_); ++value) {
      const Tensor& constant = graph_.values[value].constant;
      if (constant) Define(value, ReadOnly(constant.bytes()));
    }
    for (size_t i = 0; i < feeds.size(); ++i) {
      if (feeds[i] != nullptr)
        Feed(graph_.inputs[i].value, program_.input_slots[i], feeds[i]->shape(), feeds[i]->bytes());
    }
    for (const Instruction& instruction : program_.instructions) Visit(instruction);
    current_ = nullptr;
    for (size_t i = 0; i < program_.outputs.size(); ++i) HandOver(static_cast<int>(i));
    report_.nodes += std::ssize(program_.instructions);
    return std::move(report_);
  }

 private:
  struct Known {
    const Instruction* producer = nullptr;
    const Instruction* first_reader = nullptr;
    const Instruction* last_reader = nullptr;
    int reads = 0;
    bool is_output = false;
    bool defined = false;
    Extent range;
    size_t since = 0;  // The first write that may not touch it.
  };
  struct Write {
    const Instruction* writer;
    Extent range;
    ValueId value;
    ValueId over;  // The input, for a write in place.
  };

  std::string Name(ValueId value) const {
    return value == kNoValue ? "" : graph_.values[value].name;
  }

  // Blames `node`. The victim's reader is its first, until the caller says otherwise.
  Finding& Add(Hazard hazard, const Instruction* node, ValueId tensor, ValueId victim,
               std::string cause) {
    Finding finding{.hazard = hazard, .tensor = Name(tensor), .victim = Name(victim)};
    finding.cause = std::move(cause);
    if (node != nullptr) {
      finding.node = node->node->name;
      finding.op = node->node->op;
    }
    if (victim != kNoValue) {
      const auto& type = graph_.values[victim].type;
      finding.end = type ? static_cast<int64_t>(type->bytes()) : 0;
      const Instruction* reader = values_[victim].first_reader;
      finding.reader = reader != nullptr ? reader->node->name : kTheCaller;
    }
    if (report_.findings.size() == kMaxFindings) return dropped_ = std::move(finding);
    return report_.findings.emplace_back(std::move(finding));
  }
  void Blame(Hazard hazard, const Result& result, std::string cause) {
    Add(hazard, current_, result.value, result.value, std::move(cause));
  }
  std::string CurrentReader() const {
    return current_ != nullptr ? current_->node->name : kTheCaller;
  }

  void FindProducersAndLastReaders() {
    for (const Instruction& instruction : program_.instructions) {
      for (const ValueId value : instruction.node->outputs) {
        if (value != kNoValue) values_[value].producer = &instruction;
      }
      for (const ValueId value : instruction.node->inputs) {
        if (value == kNoValue) continue;
        if (values_[value].first_reader == nullptr) values_[value].first_reader = &instruction;
        values_[value].last_reader = &instruction;
        ++values_[value].reads;
      }
    }
    for (const ValueId value : graph_.outputs) {
      values_[value].is_output = true;
      ++values_[value].reads;
    }
  }

  Extent NewBlock(size_t bytes) { return Extent{next_block_++}.Part(0, bytes); }
  Extent ReadOnly(size_t bytes) {
    read_only_.insert(next_block_);
    return NewBlock(bytes);
  }

  void Define(ValueId value, const Extent& range) {
    if (value == kNoValue) return;
    values_[value].defined = true;
    values_[value].range = range;
    values_[value].since = writes_.size();
  }

  void Store(const Extent& range, ValueId value, ValueId over = kNoValue) {
    latest_.Set(range, writes_.size());
    writes_.push_back({current_, range, value, over});
  }

  void Feed(ValueId value, int slot, const Shape& shape, size_t bytes) {
    const auto& planned = graph_.values[value].type;
    if (planned && planned->shape != shape) {
      Add(Hazard::kStaleShapes, values_[value].first_reader, kNoValue, value,
          Text("was planned for ", *planned, ", but is fed ", shape));
    }
    Define(value, ReadOnly(planned ? planned->bytes() : bytes));
    if (slot >= 0) slots_[slot] = value;
  }

  void Read(const Operand& operand) {
    if (operand.value == kNoValue) return;
    const Known& known = values_[operand.value];
    if (!known.defined) {
      Add(Hazard::kUnordered, current_, kNoValue, operand.value, "reads it before it is made");
      return;
    }
    if (operand.constant == nullptr &&
        (operand.slot < 0 || slots_[operand.slot] != operand.value)) {
      Add(Hazard::kRecycledWhileLive, current_, kNoValue, operand.value,
          "reads it after its handle is dropped")
          .reader = CurrentReader();
      return;
    }
    if (!latest_.TouchedSince(known.range, known.since)) {
      ++report_.reads_proved;
      return;
    }
    if (report_.findings.size() == kMaxFindings) return;
    const Write& write =
        *std::ranges::find_if(std::span(writes_).subspan(known.since),
                              [&](const Write& each) { return each.range.Overlaps(known.range); });
    using Cause = std::pair<Hazard, std::string>;
    const auto [hazard, cause] =
        write.writer == current_ ? Cause(Hazard::kOverwritesOwnInput, "writes over its own operand")
        : write.over == kNoValue
            ? Cause(Hazard::kRecycledWhileLive, "is given bytes that are still to be read")
        : write.over == operand.value
            ? Cause(Hazard::kUnordered, "works in place before another reader of its input has run")
            : Cause(Hazard::kOverwritesAlias, Text("works in place on '", Name(write.over),
                                                   "', whose bytes have another name"));
    Finding& finding = Add(hazard, write.writer, write.value, operand.value, cause);
    finding.begin = std::max(write.range.begin, known.range.begin) - known.range.begin;
    finding.end = std::min(write.range.end, known.range.end) - known.range.begin;
    finding.reader = CurrentReader();
  }

  Extent RangeOf(int index) const {
    const Region& region = program_.regions[index];
    const bool in_arena = region.place == Place::kArena;
    return Extent{in_arena ? kArena : index + 1, in_arena ? region.arena_offset : 0}.Part(
        0, region.bytes);
  }

  // The bytes that the executor takes for an allocation with this home.
  Extent Allocate(const Home& home, size_t bytes, size_t alignment, ValueId value) {
    if (!home.allocated) return NewBlock(bytes);
    const auto blame = [&](Hazard hazard, std::string cause) {
      Add(hazard, current_, value, value, std::move(cause));
    };
    const Region& region = program_.regions[home.region];
    Extent room = RangeOf(home.region);
    if (region.scope) {
      const auto field = static_cast<size_t>(home.field_id - region.scope_id - 1);
      if (field >= region.scope->fields().size() || !fields_taken_.insert(home.field_id).second) {
        blame(Hazard::kWrongPlace, Text("is given field ", home.field_id, ", which is not free"));
        return NewBlock(bytes);
      }
      room = room.Part(region.scope->fields()[field].offset, region.scope->fields()[field].bytes);
    }
    const Extent range = room.Part(0, bytes);
    const Extent bounds =
        room.block == kArena ? Extent{kArena}.Part(0, program_.arena_bytes) : RangeOf(home.region);
    if (range.end > room.end) {
      blame(Hazard::kTooSmall, Text("needs ", bytes, " bytes, but is given ", room.bytes()));
    } else if (range.begin < bounds.begin || range.end > bounds.end) {
      blame(Hazard::kOutsideSlot, Text("is given bytes [", range.begin, ", ", range.end,
                                       ") of a block of ", bounds.bytes()));
    } else if (range.begin % static_cast<int64_t>(alignment) != 0) {
      blame(Hazard::kOutsideSlot,
            Text("is given the offset ", range.begin, ", which is not aligned to ", alignment));
    }
    return range;
  }

  Extent AllocateAndStore(const Home& home, const TensorType& type, ValueId value) {
    const Extent range = Allocate(home, type.bytes(), SizeOf(type.dtype), value);
    Store(range, value);
    return range;
  }

  // Whether the instruction says what its op says for these shapes.
  bool MatchesDeclaration(const PreparedNode& declared) {
    const size_t before = report_.findings.size();
    const Instruction& instruction = *current_;
    for (size_t i = 0; i < instruction.outputs.size(); ++i) {
      const Result& result = instruction.outputs[i];
      if (i >= declared.outputs.size() || result.type != declared.outputs[i].type) {
        Blame(Hazard::kStaleShapes, result, "was planned for another type than its inputs give");
      } else if (result.view_of != declared.outputs[i].view_of) {
        Blame(Hazard::kOutsideSlot, result, "is taken for a view of a dense run, and is not one");
      } else if (result.view_offset != declared.outputs[i].view_offset) {
        Blame(Hazard::kWrongPlace, result,
              Text("views its input from byte ", result.view_offset, ", not from ",
                   declared.outputs[i].view_offset));
      } else if (instruction.join_offsets.has_value() != declared.join_offsets.has_value()) {
        Blame(Hazard::kOutsideSlot, result, "is taken for a join of dense runs, and is not one");
      } else if (instruction.join_offsets != declared.join_offsets) {
        Blame(Hazard::kWrongPlace, result, "joins its parts at other offsets than it declares");
      }
    }
    // A body may be planned otherwise each time, so VisitBody compares the one that will run.
    if (instruction.kernel && instruction.bodies.empty() &&
        instruction.scratch_bytes < declared.scratch_bytes) {
      Add(Hazard::kTooSmall, current_, kNoValue, kNoValue, "has less scratch than it asks for");
    }
    return report_.findings.size() == before && before < kMaxFindings;
  }

  void Visit(const Instruction& instruction) {
    current_ = &instruction;
    for (const ValueId value : instruction.node->after) {
      if (values_[value].producer == nullptr || values_[value].producer < current_) continue;
      Add(Hazard::kUnordered, current_, kNoValue, kNoValue,
          Text("runs before '", Name(value), "', which it must follow"));
    }
    std::vector<bool> was_read(instruction.inputs.size());
    if (instruction.deferred) {
      VisitDeferred();
    } else if (const auto declared = PreparedNode::Make(graph_, *instruction.node, context_);
               !declared.ok()) {
      Add(Hazard::kStaleShapes, current_, kNoValue, kNoValue,
          Text("does not accept its inputs: ", declared.status().message()));
    } else if (MatchesDeclaration(*declared)) {
      MakeOutputs(*declared, was_read);
    }
    // After the writes, since a kernel may read an operand at any time.
    for (size_t i = 0; i < was_read.size(); ++i) {
      if (!was_read[i]) Read(instruction.inputs[i]);
    }
    for (const Result& result : instruction.outputs) {
      slots_[result.slot] = result.value;
      if (result.value != kNoValue && result.reads != values_[result.value].reads) {
        Blame(Hazard::kRecycledWhileLive, result, "miscounts the readers of its output");
      }
      if (result.value == kNoValue || values_[result.value].defined) continue;
      const auto& type = graph_.values[result.value].type;
      Define(result.value, NewBlock(type ? type->bytes() : 0));
    }
    for (const auto& body : instruction.bodies) VisitBody(*body);
  }

  // A body sees only its own inputs and the node's scratch, so it is verified on its own.
  void VisitBody(const Program& body) {
    if (current_->kernel && body.arena_bytes > current_->scratch_bytes) {
      Add(Hazard::kTooSmall, current_, kNoValue, kNoValue, "has less scratch than its body needs");
    }
    Verifier inner(body, context_);
    for (size_t i = 0; i < body.input_slots.size(); ++i) {
      const ValueId input = body.graph.inputs[i].value;
      if (body.input_slots[i] >= 0)
        inner.Feed(input, body.input_slots[i], body.graph.values[input].type->shape, 0);
    }
    CheckReport found = std::move(inner).Run({});
    report_.nodes += found.nodes;
    report_.reads_proved += found.reads_proved;
    report_.unplanned_nodes += found.unplanned_nodes;
    for (Finding& finding : found.findings) {
      finding.node = Text(current_->node->name, "/", finding.node);
      if (report_.findings.size() < kMaxFindings) report_.findings.push_back(std::move(finding));
    }
  }

  // It may view or overwrite the operands that it is told no plan and no later node depends on.
  void VisitDeferred() {
    ++report_.unplanned_nodes;
    for (const Operand& operand : current_->inputs) {
      if (operand.value == kNoValue || !operand.outside_plan) continue;
      const Known& known = values_[operand.value];
      if (known.defined && known.range.block <= std::ssize(program_.regions)) {
        Add(Hazard::kRecycledWhileLive, current_, kNoValue, operand.value,
            "may keep a view of bytes that the plan hands out again");
      } else if (operand.last_use && (known.is_output || known.last_reader != current_)) {
        Add(Hazard::kUnordered, current_, kNoValue, operand.value,
            "may work in place before another reader of its input has run")
            .reader = known.is_output ? kTheCaller : known.last_reader->node->name;
      }
    }
  }

  void MakeOutputs(const PreparedNode& declared, std::vector<bool>& was_read) {
    const Instruction& instruction = *current_;
    for (const Result& result : instruction.outputs) {
      if (result.constant) {
        Define(result.value, ReadOnly(result.constant.bytes()));
      } else if (result.view_of >= 0 && result.copied == Reason::kNone &&
                 result.type->bytes() > 0) {
        const Extent& source = values_[instruction.inputs[result.view_of].value].range;
        Define(result.value, source.Part(result.view_offset, result.type->bytes()));
      }
    }
    for (int i = 0; i < std::ssize(instruction.outputs); ++i) {
      const Result& result = instruction.outputs[i];
      if (!result.type || result.constant) continue;
      if (result.type->bytes() == 0) {
        if (result.home.allocated || result.forward_from >= 0) {
          Blame(Hazard::kEmptyPart, result, "is given room for an empty tensor");
        }
      } else if (result.forward_from >= 0) {
        was_read[result.forward_from] = true;
        Forward(result, declared.ForwardCandidates(*instruction.node, i));
      } else if (result.copied != Reason::kNone ||
                 (result.view_of < 0 && !instruction.join_offsets)) {
        Define(result.value, AllocateAndStore(result.home, *result.type, result.value));
      } else if (instruction.join_offsets) {
        Join(result);
      }
    }
    if (instruction.scratch_bytes > 0) {
      Store(Allocate(instruction.scratch_home, instruction.scratch_bytes, kAlignment, kNoValue),
            kNoValue);
    }
  }

  void Forward(const Result& result, const std::vector<int>& allowed) {
    const Operand& operand = current_->inputs[result.forward_from];
    Read(operand);
    const TensorType& type = *graph_.values[operand.value].type;
    const Extent range = values_[operand.value].range;
    const auto blame = [&](Hazard hazard, std::string cause) {
      Add(hazard, current_, result.value, operand.value, std::move(cause));
    };
    if (type.dtype != result.type->dtype || type.bytes() != result.type->bytes() ||
        type.layout != result.type->layout) {
      return blame(Hazard::kTooSmall, Text("writes ", *result.type, " over ", type));
    }
    if (std::ranges::count(allowed, result.forward_from) == 0) {
      return blame(Hazard::kOverwritesOwnInput, "works in place, which its op does not allow");
    }
    if (read_only_.contains(range.block)) {
      return blame(Hazard::kWrongOwner, "works in place on a feed or a constant");
    }
    Store(range, result.value, operand.value);
    Define(result.value, range);
  }

  void Join(const Result& result) {
    if (result.home.region < 0) return Blame(Hazard::kWrongPlace, result, "has nowhere to join");
    const Extent region = RangeOf(result.home.region);
    const Extent whole = region.Part(result.home.offset, result.type->bytes());
    if (whole.begin < region.begin || whole.end > region.end) {
      return Blame(Hazard::kTooSmall, result, "joins more bytes than its region has");
    }
    int64_t covered = whole.begin;
    for (size_t i = 0; i < current_->inputs.size(); ++i) {
      const Operand& part = current_->inputs[i];
      const TensorType& type = *graph_.values[part.value].type;
      if (type.bytes() == 0) {
        if (part.copied == Reason::kNone) continue;
        Add(Hazard::kEmptyPart, current_, result.value, part.value, "gives an empty part a slot");
        continue;
      }
      const Extent slot = whole.Part((*current_->join_offsets)[i], type.bytes());
      const bool copied = part.copied != Reason::kNone;
      const Extent found =
          copied ? AllocateAndStore(part.copy_home, type, result.value) : values_[part.value].range;
      if (found != slot) {
        const Instruction* producer = values_[part.value].producer;
        Finding& finding =
            copied || found.Overlaps(whole)
                ? Add(Hazard::kWrongPlace, current_, result.value, result.value,
                      Text("finds '", Name(part.value), "' at the wrong offset"))
                : Add(Hazard::kSlotNotWritten, producer != nullptr ? producer : current_,
                      part.value, result.value,
                      "does not fill its slot of a join, and nothing copies it there");
        finding.begin = slot.begin - whole.begin;
        finding.end = slot.end - whole.begin;
      }
      Store({whole.block, covered, slot.begin}, result.value);  // Padding is zeroed.
      covered = slot.end;
    }
    Store({whole.block, covered, whole.end}, result.value);
    Define(result.value, whole);
  }

  void HandOver(int index) {
    const Operand& output = program_.outputs[index];
    Read(output);
    const Known& known = values_[output.value];
    if (output.copied != Reason::kNone) return;
    const int64_t region = known.range.block - 1;
    if (region < 0 || region >= std::ssize(program_.regions) ||
        program_.regions[region].place != Place::kOutput ||
        program_.regions[region].output != index ||
        known.range != RangeOf(static_cast<int>(region))) {
      Add(Hazard::kWrongOwner, known.producer, output.value, output.value,
          "makes an output that is not copied, in memory that is not the caller's alone")
          .reader = kTheCaller;
    }
  }

  const Program& program_;
  const Graph& graph_;
  const Context& context_;
  std::vector<Known> values_;
  std::vector<ValueId> slots_;
  int64_t next_block_;
  std::set<int64_t> read_only_;
  std::set<int64_t> fields_taken_;
  std::vector<Write> writes_;
  LatestWrites latest_;
  const Instruction* current_ = nullptr;
  CheckReport report_;
  Finding dropped_;
};

}  // namespace

CheckReport VerifyProgram(const Program& program, std::span<const Tensor* const> feeds,
                          const Context& context) {
  return Verifier(program, context).Run(feeds);
}

}  // namespace aliquot::internal
