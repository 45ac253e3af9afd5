#include "bindings/python/check/checker.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <set>

#include "aliquot/allocator/status.h"
#include "allocator/system/fork_safe_mutex.h"
#include "bindings/python/job_tally.h"
#include "bindings/python/stacks.h"

namespace aliquot::python {
namespace {

class Findings {
 public:
  static Findings& Get() {
    static auto* const findings = new Findings;
    return *findings;
  }

  // Those with one `key` are one finding, so that a loop does not flood the output.
  void Add(std::string key, const std::string& text) {
    {
      const internal::Lock lock(mutex_);
      if (!keys_.insert(std::move(key)).second) return;
      if (texts_.size() < kMostKept) texts_.push_back(text);
    }
    std::fputs(Text("aliquot: ", text, "\n").c_str(), stderr);
    TallyFault();
  }

  size_t Count() {
    const internal::Lock lock(mutex_);
    return keys_.size();
  }

  std::vector<std::string> Take() {
    const internal::Lock lock(mutex_);
    keys_.clear();
    return std::exchange(texts_, {});
  }

 private:
  static constexpr size_t kMostKept = 100;

  // A child answers for its own findings only.
  void ForgetInChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    keys_.clear();
    texts_.clear();
  }

  std::set<std::string> keys_ ALIQUOT_GUARDED_BY(mutex_);
  std::vector<std::string> texts_ ALIQUOT_GUARDED_BY(mutex_);
  internal::ForkSafeMutex mutex_{{.in_child = [this] { ForgetInChild(); }}};
};

struct Checks {
  Checks(Allocator& upstream, GuardOptions options) : guard(upstream, std::move(options)) {}

  GuardAllocator guard;
  internal::GuardInspector inspector{guard};
};

std::atomic<Checks*> current_checks = nullptr;
thread_local size_t reports_on_this_thread = 0;
thread_local std::string_view inspecting_op;
thread_local std::optional<std::vector<std::string>> trial_findings;

// `key` is what makes it the same finding when it is made at the same place.
void AddFinding(const std::string& key, const std::string& text, std::string_view op) {
  ++reports_on_this_thread;
  const std::string line = LineInScript();
  std::string place;
  if (!op.empty()) place += Text(" in ", op);
  if (!line.empty()) place += Text(" at ", line);
  const std::string finding = Text(text, "; caught", place.empty() ? " at the end" : place);
  if (!trial_findings) {
    Findings::Get().Add(key + place, finding);
  } else if (trial_findings->empty()) {
    trial_findings->push_back(finding);
  }
}

void OnGuardFault(const GuardFault& fault) {
  AddFinding(Text(static_cast<int>(fault.kind), fault.origin), Text(fault), inspecting_op);
}

}  // namespace

Allocator& StartChecks(Allocator& upstream) {
  Findings::Get().Take();
  auto* checks = new Checks(upstream, {.report_leaks = false,
                                       .origin = LineInScript,
                                       .on_fault = OnGuardFault,
                                       .large_quarantine_bytes = size_t{512} << 20});
  current_checks = checks;
  return checks->guard;
}

size_t FinishChecks() {
  Checks* checks = current_checks.exchange(nullptr);
  if (checks == nullptr) return 0;
  checks->guard.Verify();
  return Findings::Get().Count();
}

std::string LineInScript() {
  const Stack stack = CurrentStack(256);
  if (stack.empty()) return "";
  auto frame = std::ranges::find_if(stack, [](const StackFrame& candidate) {
    return candidate.file.find("-packages/") == std::string_view::npos;
  });
  if (frame == stack.end()) frame = stack.begin();
  return std::string(frame->file) + ':' + std::to_string(frame->line);
}

const internal::GuardInspector* Guard() {
  const Checks* checks = current_checks;
  return checks == nullptr ? nullptr : &checks->inspector;
}

void Report(const TensorFault& fault, std::string_view op) {
  const internal::GuardInspector* guard = Guard();
  if (guard == nullptr) return;
  const std::string origin = guard->OriginOf(fault.tensor.data());
  AddFinding(Text(fault.kind, fault.name, origin),
             Text(fault.kind, ": bytes [", fault.bytes.begin, ", ", fault.bytes.end, ") of ",
                  fault.name, " (", fault.tensor.Name(), origin.empty() ? "" : ", made at ", origin,
                  ") ", fault.cause),
             op);
}

void InspectBlock(const Elements& tensor, std::string_view op) {
  inspecting_op = op;
  if (const internal::GuardInspector* guard = Guard()) guard->Verify(tensor.data());
  inspecting_op = {};
}

size_t ReportsOnThisThread() { return reports_on_this_thread; }

std::vector<std::string> TakeFindings() {
  if (Checks* checks = current_checks) checks->guard.Verify();
  return Findings::Get().Take();
}

void BeginTrial(bool other_fill) {
  if (Checks* checks = current_checks) {
    checks->guard.Verify();
    checks->inspector.EmptyQuarantine();
    if (other_fill) checks->inspector.SetFreshFill(internal::Fill::kLarge);
  }
  trial_findings.emplace();
}

std::vector<std::string> EndTrial() {
  if (Checks* checks = current_checks) {
    checks->inspector.SetFreshFill(internal::Fill::kFresh);
    checks->guard.Verify();
  }
  return std::exchange(trial_findings, std::nullopt).value_or(std::vector<std::string>());
}

}  // namespace aliquot::python
