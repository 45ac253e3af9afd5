// The two runs fill fresh memory differently, so bytes that a kernel leaves unwritten differ too.
// So do the bytes beside their tensors, which shows a kernel that reads those.
#include <algorithm>

#include "runtime/compile/compile.h"
#include "safety/checkers.h"
#include "safety/watched_run.h"

namespace aliquot::internal {
namespace {

constexpr Fill kSharedFill = Fill::kFresh;
constexpr Fill kUnsharedFill = Fill::kOtherFresh;

// A slice of one-byte elements may start at an odd address, and so in the middle of the fill.
bool IsFill(Fill fill, std::byte byte) {
  return byte == FillByte(fill, 0) || byte == FillByte(fill, 1);
}

// The values that differ though all that their nodes read is the same.
std::set<ValueId> FirstDifferences(const Program& program, const WatchedRun& shared,
                                   const WatchedRun& unshared) {
  const auto differs = [&](ValueId value) {
    return value != kNoValue && shared.values[value].digest != unshared.values[value].digest;
  };
  std::set<ValueId> first;
  for (const Instruction& instruction : program.instructions) {
    if (std::ranges::any_of(instruction.node->inputs, differs)) continue;
    for (const ValueId value : instruction.node->outputs) {
      if (!differs(value) || first.size() == kMaxFindings) continue;
      if (shared.values[value].digest != 0 && unshared.values[value].digest != 0) {
        first.insert(value);
      }
    }
  }
  return first;
}

Finding Explain(const Program& program, const Instruction& instruction, ValueId value,
                const WatchedRun& shared, const WatchedRun& unshared, bool depends_on_margins) {
  const std::string& name = program.graph.values[value].name;
  Finding finding{.node = instruction.node->name,
                  .op = instruction.node->op,
                  .tensor = name,
                  .victim = name,
                  .reader = NextReader(program, instruction, value)};
  const std::vector<std::byte>& a = shared.captured.at(value);
  const std::vector<std::byte>& b = unshared.captured.at(value);
  bool shared_is_fill = a.size() == b.size() && a != b;
  bool unshared_is_fill = shared_is_fill;
  for (int64_t i = 0; i < std::min(std::ssize(a), std::ssize(b)); ++i) {
    if (a[i] == b[i]) continue;
    if (finding.end == 0) finding.begin = i;
    finding.end = i + 1;
    shared_is_fill &= IsFill(kSharedFill, a[i]);
    unshared_is_fill &= IsFill(kUnsharedFill, b[i]);
  }
  if (const auto& type = program.graph.values[value].type) {
    const auto element = static_cast<int64_t>(SizeOf(type->dtype));
    finding.begin -= finding.begin % element;
    finding.end = RoundUp(finding.end, element);
  }
  if (depends_on_margins) {
    finding.hazard = Hazard::kReadsPastInput;
    finding.cause = "reads past an input: its result depends on the bytes before or after one";
  } else if (shared_is_fill || unshared_is_fill) {
    finding.hazard = Hazard::kSlotNotWritten;
    finding.cause = "leaves part of its output unwritten, or reads it before writing it";
  } else if (shared.values[value].in_place) {
    finding.hazard = Hazard::kOverwritesOwnInput;
    finding.cause = "gives another result when it works in place";
  } else {
    finding.hazard = Hazard::kResultDiffers;
    finding.cause =
        "gives another result from equal inputs: it depends on their alignment, or on bytes "
        "that it never wrote, or is not repeatable";
  }
  return finding;
}

}  // namespace

absl::Status CompareRuns(const Program& program, const Context& context,
                         std::span<const Tensor* const> feeds, CheckReport& report) {
  ModelOptions no_sharing = *context.options;
  no_sharing.alias = no_sharing.forward = no_sharing.plan = false;
  Context off = context;
  off.options = &no_sharing;
  ALIQUOT_ASSIGN_OR_RETURN(const std::unique_ptr<Program> plain, Compile(program.graph, off));

  WatchedRun shared;
  WatchedRun unshared;
  const auto run_both = [&](WatchOptions watch) {
    watch.fill = kUnsharedFill;
    watch.margin_fill = Fill::kLarge;
    unshared = Watch(*plain, off, feeds, watch);
    watch.fill = watch.margin_fill = kSharedFill;
    shared = Watch(program, context, feeds, watch);
  };
  run_both({});
  // Only a faulty model pays for the details.
  const std::set<ValueId> suspects = FirstDifferences(program, shared, unshared);
  const bool damaged = shared.saw_damage || unshared.saw_damage;
  const std::vector<WatchedRun::Made> first = unshared.values;
  if (damaged || !suspects.empty()) run_both({.after_each_node = damaged, .capture = suspects});
  const WatchedRun other_margins =
      suspects.empty() ? WatchedRun() : Watch(*plain, off, feeds, {.fill = kUnsharedFill});
  const auto depends_on_margins = [&](ValueId value) {
    const size_t digest = unshared.values[value].digest;
    return first[value].digest == digest && other_margins.values[value].digest != digest;
  };

  std::vector<Finding>& findings = report.findings = shared.stray_writes;
  for (const Finding& finding : unshared.stray_writes) {
    if (std::ranges::count(findings, finding.node, &Finding::node) == 0)
      findings.push_back(finding);
  }
  for (const Instruction& instruction : program.instructions) {
    for (const ValueId value : instruction.node->outputs) {
      if (value == kNoValue) continue;
      report.tensors_compared += shared.values[value].digest != 0 ? 1 : 0;
      if (shared.captured.contains(value) && unshared.captured.contains(value)) {
        findings.push_back(
            Explain(program, instruction, value, shared, unshared, depends_on_margins(value)));
      }
    }
  }
  findings.resize(std::min(findings.size(), kMaxFindings));
  if (!findings.empty()) return absl::OkStatus();
  if (damaged) {
    findings.push_back(
        {.hazard = Hazard::kOutsideSlot,
         .cause = "ran a kernel that writes outside its outputs, but not every time"});
    return absl::OkStatus();
  }

  ALIQUOT_RETURN_IF_ERROR(unshared.status);
  ALIQUOT_RETURN_IF_ERROR(Annotate(shared.status, "only with sharing"));
  for (size_t i = 0; i < shared.output_digests.size(); ++i) {
    if (shared.output_digests[i] == unshared.output_digests[i]) continue;
    findings.push_back({.hazard = Hazard::kWrongOwner,
                        .victim = program.graph.values[program.outputs[i].value].name,
                        .reader = kTheCaller,
                        .cause = "hands over other bytes than were computed"});
  }
  return absl::OkStatus();
}

}  // namespace aliquot::internal
