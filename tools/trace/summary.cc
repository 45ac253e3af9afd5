// Each answer is first built as JSON, and the text is printed from that, so the two always agree.
#include "tools/trace/summary.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "aliquot/allocator/status.h"
#include "tools/command.h"
#include "tools/trace/advice.h"
#include "tools/trace/arena_estimate.h"
#include "tools/trace/input.h"
#include "tools/trace/summary_text.h"

namespace aliquot::tools::trace {
namespace {

constexpr size_t kMaxSavings = 6;

// What was not measured is null.
template <typename Number>
Json Known(const std::optional<Number>& value) {
  return value ? Json(*value) : Json();
}
Json KnownIf(bool is_known, Json value) { return is_known ? std::move(value) : Json(); }

// The `top` rows of greatest weight, leaving out those that have none.
template <typename Row, typename Weight>
std::vector<const Row*> TopRows(const std::vector<Row>& rows, size_t top, Weight weight) {
  std::vector<std::pair<uint64_t, size_t>> order;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (const uint64_t value = weight(rows[i]); value > 0) order.emplace_back(~value, i);
  }
  std::sort(order.begin(), order.end());
  std::vector<const Row*> heaviest;
  for (size_t i = 0; i < std::min(top, order.size()); ++i) {
    heaviest.push_back(&rows[order[i].second]);
  }
  return heaviest;
}

double Seconds(uint64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e9; }

std::string Where(const Names& names, const Label& label) {
  if ((label.node != 0 && label.role == Role::kUnknown) || label.stack == 0)
    return names.text(label.node);
  return names.Describe(names.frame(label.stack).site);
}

Json OwnerRow(const Names& names, const Profile& profile, const Owner& owner, uint64_t bytes) {
  Json row;
  row["name"] = profile.NameOf(owner);
  row["op"] = names.text(owner.op);
  row["bytes"] = bytes;
  return row;
}

Json Overview(const Replay& replay, const Profile& profile) {
  const Origin& origin = replay.reader().origin();
  // Copies are seen in a model's steps and in PyTorch's ops. Version 1 made no such difference.
  const bool sees_copies = origin.kind == Origin::Kind::kTrace &&
                           (origin.version == 1 || profile.CanGroupBy(GroupBy::kOp) ||
                            !profile.CanGroupBy(GroupBy::kLine));
  const uint64_t from = replay.range().starts_late() ? replay.first().time : 0;
  Json json;
  json["trace"] = origin.path;
  json["process"] = KnownIf(origin.process != 0, origin.process);
  json["device"] = KnownIf(!origin.device.empty(), origin.device);
  json["remark"] = origin.remark;
  json["truncated"] = replay.reader().cut_off();
  json["events"] = replay.events();
  json["steps"] = replay.steps();
  json["seconds"] = KnownIf(origin.has_times, Seconds(replay.now().time - from));
  json["from_seconds"] = KnownIf(origin.has_times, Seconds(from));
  json["peak_bytes"] = replay.peak().levels.live;
  json["peak_held_bytes"] = KnownIf(origin.has_held, profile.totals().peak_held_bytes);
  json["peak_resident_bytes"] = Known(profile.totals().peak_resident_bytes);
  json["end_bytes"] = replay.now().levels.live;
  json["allocations"] = profile.totals().allocations;
  json["allocated_bytes"] = profile.totals().allocated_bytes;
  json["copied_bytes"] = KnownIf(sees_copies, profile.totals().copied_bytes);
  json["forwarded"] = profile.totals().forwards;
  json["views"] = profile.totals().views;
  return json;
}

Json HeldAtPeak(const Levels& levels, const Profile& profile, bool has_held) {
  const auto live = [&](Place place) {
    return profile.totals().peak_bytes_by_place[static_cast<int>(place)];
  };
  const uint64_t idle = levels.held - levels.live;
  const uint64_t idle_arena =
      std::min(idle, std::max(levels.arena_held, live(Place::kArena)) - live(Place::kArena));
  Json json;
  json["live_arena_bytes"] = live(Place::kArena);
  json["live_heap_bytes"] = live(Place::kHeap) + live(Place::kReadOnly);
  json["live_output_bytes"] = live(Place::kOutput);
  json["live_outside_bytes"] = levels.outside;
  json["idle_arena_bytes"] = idle_arena;
  json["idle_other_bytes"] = KnownIf(has_held, idle - idle_arena);
  json["held_bytes"] = KnownIf(has_held, levels.held);
  return json;
}

// The parts, less what is untouched, add up to the resident set.
Json ProcessAtPeak(const Replay& replay, const Profile& profile) {
  Json json;
  if (!replay.fullest_measurement()) return json;
  const auto& [process, levels] = *replay.fullest_measurement();
  const auto excess = [](uint64_t a, uint64_t b) { return a - std::min(a, b); };
  const uint64_t shared = process.shared.value_or(levels.shared);
  const uint64_t anonymous = levels.held - levels.mapped - levels.shared;
  const uint64_t counted = anonymous + levels.mapped + shared;
  // Our blocks cannot have more pages than the process has of their kind.
  const uint64_t untouched =
      std::max(excess(anonymous, excess(process.resident, process.files.value_or(0) + shared)),
               excess(counted, process.resident));
  json["live_bytes"] = levels.live - levels.outside;
  json["idle_bytes"] = levels.held - levels.live;
  json["mapped_bytes"] = KnownIf(profile.CanGroupBy(GroupBy::kRole), levels.mapped);
  json["foreign_bytes"] = levels.outside - levels.mapped - levels.shared;
  json["shared_bytes"] = KnownIf(process.shared || shared > 0, shared);
  const uint64_t rest = process.resident + untouched - counted;
  const uint64_t code = std::min(rest, excess(process.files.value_or(0), levels.mapped));
  json["code_bytes"] = code;
  json["rest_bytes"] = rest - code;
  json["untouched_bytes"] = untouched;
  json["resident_bytes"] = process.resident;
  return json;
}

Json Roles(const Profile& profile) {
  Json rows;
  if (!profile.CanGroupBy(GroupBy::kRole)) return rows;
  for (int role = 1; role <= internal::trace::kRoleCount; ++role) {
    const int index = role % internal::trace::kRoleCount;  // The unknown come last.
    const uint64_t bytes = profile.totals().peak_bytes_by_role[index];
    const uint64_t most = std::max(bytes, profile.totals().most_bytes_by_role[index]);
    if (most == 0) continue;
    Json& row = rows.emplace_back();
    row["name"] = NameOf(static_cast<Role>(index));
    row["bytes"] = bytes;
    row["most_bytes"] = most;
  }
  return rows;
}

Json Streams(const Names& names, const Profile& profile) {
  Json rows;
  for (const auto& [stream, bytes] : profile.totals().peak_bytes_by_stream) {
    if (stream == 0) continue;
    Json& row = rows.emplace_back();
    row["name"] = names.text(stream);
    row["bytes"] = bytes;
  }
  return rows;
}

// Numbered modules, such as the layers of a stack, share a row.
Json ModulesAtPeak(const Names& names, const Profile& profile, size_t top) {
  std::map<std::string, uint64_t> sums;
  for (const auto& [module, bytes] : profile.totals().peak_bytes_by_module) {
    std::vector<std::string> parts = absl::StrSplit(names.text(module), '.');
    std::ranges::replace_if(parts, IsNumeral, std::string("*"));
    sums[absl::StrJoin(parts, ".")] += bytes;
  }
  using Row = std::pair<std::string, uint64_t>;
  const std::vector<Row> all(sums.begin(), sums.end());
  Json rows = Json::array();
  for (const Row* row : TopRows(all, top, [](const Row& each) { return each.second; })) {
    rows.push_back({{"name", row->first}, {"bytes", row->second}});
  }
  return rows;
}

Json LiveAtPeak(const Names& names, const Profile& profile, size_t top) {
  Json rows = Json::array();
  for (const Owner* owner :
       TopRows(profile.owners(), top, [](const Owner& row) { return row.peak_bytes; })) {
    Json& row = rows.emplace_back(OwnerRow(names, profile, *owner, owner->peak_bytes));
    row["blocks"] = owner->peak_blocks;
    row["largest_tensor"] = names.text(owner->largest_at_peak.label.tensor);
    row["largest_type"] = names.text(owner->largest_at_peak.label.type);
    row["largest_op"] = names.text(owner->largest_at_peak.label.op);
    row["largest_module"] = names.text(owner->largest_at_peak.label.module);
  }
  return rows;
}

Json Rises(const Replay& replay, const Profile& profile, size_t top) {
  Json rows = Json::array();
  for (const Owner* owner : TopRows(profile.owners(), top, [](const Owner& row) {
         return row.rise ? row.rise->bytes : 0;
       })) {
    Json& row = rows.emplace_back(OwnerRow(replay.names(), profile, *owner, owner->rise->bytes));
    if (!profile.has_steps()) continue;
    row["bytes_per_step"] = static_cast<double>(owner->rise->bytes) / owner->rise->periods;
  }
  return rows;
}

Json MissedRows(const Names& names, const Profile& profile, const std::vector<Missed>& all,
                size_t top) {
  Json rows = Json::array();
  for (const Missed* missed : TopRows(all, top, [](const Missed& row) { return row.bytes; })) {
    Json& row =
        rows.emplace_back(OwnerRow(names, profile, profile.owners()[missed->owner], missed->bytes));
    row["op"] = names.text(missed->largest.label.op);
    row["count"] = missed->count;
    row["largest_source"] = names.text(missed->largest.source_tensor);
    row["reason"] = Describe(missed->reason);
  }
  return rows;
}

Json Failures(const Replay& replay, const Profile::Totals& totals) {
  Json json;
  if (totals.failures == 0) return json;
  json["count"] = totals.failures;
  json["last_bytes"] = totals.last_failure.bytes;
  json["last_in"] = Where(replay.names(), totals.last_failure.label);
  json["live_bytes"] = totals.at_last_failure.live;
  // Of a device's caching allocator: it was fragmentation if the free bytes, all in one piece,
  // would have been enough.
  const Origin& origin = replay.reader().origin();
  const bool is_cached = origin.kind != Origin::Kind::kTrace && origin.has_held;
  const uint64_t idle = totals.at_last_failure.held - totals.at_last_failure.live;
  const uint64_t coded_free = is_cached ? totals.last_failure.source_bytes : 0;
  const uint64_t device_free = std::max<uint64_t>(coded_free, 1) - 1;
  const bool would_fit = idle > 0 && idle + device_free >= totals.last_failure.bytes;
  json["idle_bytes"] = KnownIf(origin.has_held, idle);
  json["largest_gap_bytes"] = Known(totals.largest_gap_at_last_failure);
  json["device_free_bytes"] = KnownIf(coded_free != 0, device_free);
  json["cause"] = KnownIf(is_cached, would_fit ? "fragmentation" : "live");
  return json;
}

std::string LineOf(const Names& names, FrameId line) {
  return line != 0 ? names.Describe(line) : "";
}

Json PinRows(const Names& names, const Advisor& advisor, size_t top) {
  using Row = std::pair<FrameId, Advisor::Pins>;
  const std::vector<Row> all(advisor.pins().begin(), advisor.pins().end());
  Json rows = Json::array();
  for (const Row* pin : TopRows(all, top, [](const Row& row) { return row.second.freed_bytes; })) {
    Json& row = rows.emplace_back();
    row["name"] = LineOf(names, pin->first);
    row["bytes"] = pin->second.freed_bytes;
    row["count"] = pin->second.count;
    row["view_bytes"] = pin->second.viewed_bytes;
    row["base_bytes"] = pin->second.base_bytes;
    row["base"] = LineOf(names, pin->second.base_line);
  }
  return rows;
}

// What a device's allocator reserves beyond the peak, if that is much or made a request fail.
std::optional<Advisor::Saving> Fragmentation(const Json& json) {
  if (json["device"].is_null() || json["peak_held_bytes"].is_null()) return std::nullopt;
  const auto peak = json["peak_bytes"].get<uint64_t>();
  uint64_t idle = json["peak_held_bytes"].get<uint64_t>() - peak;
  if (!json["failures"].is_null() && json["failures"]["cause"] == "fragmentation") {
    idle = json["failures"]["idle_bytes"];
  } else if (idle <= peak / 10) {
    return std::nullopt;
  }
  return Advisor::Saving{"fragmentation", 0, idle,
                         "This much is reserved but idle, so it comes off the reserved peak.",
                         "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."};
}

void AddSavings(const Names& names, Advisor& advisor, Json& json) {
  Advisor::Advice advice = advisor.Advise(kMaxSavings);
  if (auto saving = Fragmentation(json)) advice.savings.push_back(*std::move(saving));
  json["savings"] = Json::array();
  for (const Advisor::Saving& saving : advice.savings) {
    Json& row = json["savings"].emplace_back();
    row["kind"] = saving.kind;
    row["bytes"] = saving.bytes;
    row["line"] = LineOf(names, saving.line);
    row["finding"] = saving.finding;
    row["change"] = saving.change;
    if (saving.accumulated_bytes) row["accumulated_bytes"] = *saving.accumulated_bytes;
  }
  json["savings_together_bytes"] = advice.together_bytes;
}

// Runs the replay. It leaves out the plan.
absl::StatusOr<Json> SummaryOf(Replay& replay, Profile& profile, size_t top, Visitor& other) {
  Advisor advisor(replay);
  ALIQUOT_RETURN_IF_ERROR(profile.Run({&advisor, &other}));
  const Names& names = replay.names();
  const Origin& origin = replay.reader().origin();
  Json json = Overview(replay, profile);
  json["peak_at"]["seconds"] = KnownIf(origin.has_times, Seconds(replay.peak().time));
  json["peak_at"]["step"] = replay.peak().step;
  json["peak_at"]["in"] = Where(names, replay.peak().label);
  json["held_at_peak"] = HeldAtPeak(replay.peak().levels, profile, origin.has_held);
  json["process_at_peak"] = ProcessAtPeak(replay, profile);
  json["roles"] = Roles(profile);
  json["streams"] = Streams(names, profile);
  json["live_at_peak"] = LiveAtPeak(names, profile, top);
  json["modules_at_peak"] = ModulesAtPeak(names, profile, top);
  json["growth_by"] = profile.has_steps() ? "step" : "allocation";
  json["growth"] = Rises(replay, profile, top);
  json["copies"] = MissedRows(names, profile, profile.copies(), top);
  json["refused_forwards"] = MissedRows(names, profile, profile.refusals(), top);
  json["pins"] = PinRows(names, advisor, top);
  json["failures"] = Failures(replay, profile.totals());
  AddSavings(names, advisor, json);
  return json;
}

// The summary that stands for a job: of a process that ran out of memory, or else of the fullest.
Json JobOf(Json processes) {
  const auto weight = [](const Json& process) {
    return std::pair(!process["failures"].is_null(), process["peak_bytes"].get<uint64_t>());
  };
  size_t chosen = 0;
  uint64_t sum = 0;
  for (size_t i = 0; i < processes.size(); ++i) {
    if (weight(processes[i]) > weight(processes[chosen])) chosen = i;
    sum += processes[i]["peak_bytes"].get<uint64_t>();
  }
  Json json = processes[chosen];
  json["sum_of_peaks_bytes"] = sum;
  json["processes"] = std::move(processes);
  return json;
}

absl::Status CheckGrouping(const Replay& replay, const Profile& profile, GroupBy group_by) {
  if (profile.CanGroupBy(group_by) || !profile.CanGroupBy(GroupBy::kDefault)) {
    return absl::OkStatus();
  }
  std::string wanted;
  std::string others;
  for (const auto& [name, grouping] : Groupings()) {
    if (grouping == group_by) wanted = name;
    if (profile.CanGroupBy(grouping)) others += (others.empty() ? "" : ", ") + name;
  }
  return Invalid(replay.reader().origin().path, ": cannot group by ", wanted,
                 ": no block of this recording has one. It can be grouped by ", others);
}

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json PlanOf(ArenaEstimate& estimate) {
  const absl::StatusOr<ArenaEstimate::Result> plan = estimate.Plan();
  Json json;
  if (!plan.ok()) {
    json["skipped"] = std::string(plan.status().message());
    return json;
  }
  json["arena_bytes"] = plan->arena_bytes;
  json["lower_bound_bytes"] = plan->lower_bound;
  json["blocks"] = plan->blocks;
  return json;
}

struct Measure {
  const char* key;
  uint64_t Owner::* bytes;
};
constexpr std::array<Measure, 4> kMeasures = {{
    {"live_at_peak", &Owner::peak_bytes},
    {"copied", &Owner::copied_bytes},
    {"allocated", &Owner::allocated_bytes},
    {"forwarded", &Owner::forwarded_bytes},
}};

// One owner, in each of two runs.
struct Match {
  std::string name;
  std::string op;
  std::array<const Owner*, 2> sides{};
};

std::vector<Match> MatchOwners(const std::array<const Replay*, 2>& replays,
                               const std::array<Profile, 2>& profiles) {
  std::map<std::string, size_t> index;
  std::vector<Match> matches;
  for (int side = 0; side < 2; ++side) {
    for (const Owner& owner : profiles[side].owners()) {
      const auto [entry, is_new] = index.try_emplace(profiles[side].NameOf(owner), matches.size());
      if (is_new) matches.push_back({entry->first, replays[side]->names().text(owner.op)});
      matches[entry->second].sides[side] = &owner;
    }
  }
  return matches;
}

Json Changes(const std::vector<Match>& matches, const Measure& measure, size_t top) {
  const auto bytes = [&](const Match& match, int side) {
    return match.sides[side] != nullptr ? match.sides[side]->*measure.bytes : 0;
  };
  const auto distance = [&](const Match& match) {
    return std::max(bytes(match, 0), bytes(match, 1)) - std::min(bytes(match, 0), bytes(match, 1));
  };
  Json rows = Json::array();
  for (const Match* match : TopRows(matches, top, distance)) {
    Json& row = rows.emplace_back();
    row["name"] = match->name;
    row["op"] = match->op;
    row["before_bytes"] = bytes(*match, 0);
    row["after_bytes"] = bytes(*match, 1);
  }
  return rows;
}

}  // namespace

const std::map<std::string, GroupBy>& Groupings() {
  static const std::map<std::string, GroupBy> kGroupings = {
      {"node", GroupBy::kNode},   {"op", GroupBy::kOp},         {"line", GroupBy::kLine},
      {"stack", GroupBy::kStack}, {"module", GroupBy::kModule}, {"role", GroupBy::kRole}};
  return kGroupings;
}

absl::Status Summarize(std::span<Replay> replays, const SummaryOptions& options,
                       std::ostream& out) {
  Json processes;
  absl::Status grouping;  // One process that can give it is enough.
  for (Replay& replay : replays) {
    Profile profile(replay, options.group_by);
    ArenaEstimate estimate(replay);
    ALIQUOT_ASSIGN_OR_RETURN(Json json, SummaryOf(replay, profile, options.top, estimate));
    if (processes.empty() || !grouping.ok())
      grouping = CheckGrouping(replay, profile, options.group_by);
    json["plan"] = PlanOf(estimate);
    processes.push_back(std::move(json));
  }
  ALIQUOT_RETURN_IF_ERROR(grouping);
  Json json = replays.size() == 1 ? std::move(processes[0]) : JobOf(std::move(processes));
  if (replays.size() == 1) {
    for (const std::string& path : TracesOfWorkers(replays[0].reader().origin())) {
      json["workers"].push_back(path);
    }
  }
  if (options.json) {
    out << Dump(json, 2) << '\n';
  } else {
    PrintSummary(out, json);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> SummaryAsJson(Replay& replay, Visitor& other) {
  Profile profile(replay, GroupBy::kDefault);
  ALIQUOT_ASSIGN_OR_RETURN(const Json json,
                           SummaryOf(replay, profile, SummaryOptions().top, other));
  return Dump(json, -1);
}

absl::Status Diff(Replay& before, Replay& after, const SummaryOptions& options, std::ostream& out) {
  std::array<Profile, 2> profiles = {Profile(before, options.group_by),
                                     Profile(after, options.group_by)};
  for (Profile& profile : profiles) ALIQUOT_RETURN_IF_ERROR(profile.Run());
  ALIQUOT_RETURN_IF_ERROR(CheckGrouping(before, profiles[0], options.group_by));
  ALIQUOT_RETURN_IF_ERROR(CheckGrouping(after, profiles[1], options.group_by));
  const std::vector<Match> matches = MatchOwners({&before, &after}, profiles);
  Json json;
  json["before"] = Overview(before, profiles[0]);
  json["after"] = Overview(after, profiles[1]);
  for (const Measure& measure : kMeasures) {
    json["changes"][measure.key] = Changes(matches, measure, options.top);
  }
  if (json["before"]["copied_bytes"].is_null() || json["after"]["copied_bytes"].is_null()) {
    json["changes"]["copied"] = json["changes"]["forwarded"] = nullptr;
  }
  if (options.json) {
    out << Dump(json, 2) << '\n';
  } else {
    PrintDiff(out, json);
  }
  return absl::OkStatus();
}

}  // namespace aliquot::tools::trace
