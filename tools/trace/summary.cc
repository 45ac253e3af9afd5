// Each answer is first built as JSON, and the text is printed from that, so the two always agree.
#include "tools/trace/summary.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>

#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>
#include <nlohmann/json.hpp>

#include "aliquot/allocator/status.h"
#include "tools/command.h"
#include "tools/trace/arena_estimate.h"

namespace aliquot::tools::trace {
namespace {

using Json = nlohmann::ordered_json;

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
  if (label.node != 0 || label.stack == 0) return names.text(label.node);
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
  Json json;
  json["trace"] = replay.reader().path();
  json["truncated"] = replay.reader().cut_off();
  json["events"] = replay.events();
  json["steps"] = replay.steps();
  json["seconds"] = Seconds(replay.now().time - replay.first().time);
  json["peak_bytes"] = replay.peak().levels.live;
  json["peak_held_bytes"] = profile.totals().peak_held_bytes;
  json["end_bytes"] = replay.now().levels.live;
  json["allocations"] = profile.totals().allocations;
  json["allocated_bytes"] = profile.totals().allocated_bytes;
  json["copied_bytes"] = profile.totals().copied_bytes;
  json["forwarded"] = profile.totals().forwards;
  json["views"] = profile.totals().views;
  return json;
}

Json HeldAtPeak(const Levels& levels, const Profile& profile) {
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
  json["idle_arena_bytes"] = idle_arena;
  json["idle_other_bytes"] = idle - idle_arena;
  json["held_bytes"] = levels.held;
  return json;
}

Json LiveAtPeak(const Names& names, const Profile& profile, size_t top) {
  Json rows = Json::array();
  for (const Owner* owner :
       TopRows(profile.owners(), top, [](const Owner& row) { return row.peak_bytes; })) {
    Json& row = rows.emplace_back(OwnerRow(names, profile, *owner, owner->peak_bytes));
    row["blocks"] = owner->peak_blocks;
    row["largest_tensor"] = names.text(owner->largest_at_peak.label.tensor);
    row["largest_type"] = names.text(owner->largest_at_peak.label.type);
  }
  return rows;
}

Json Rises(const Replay& replay, const Profile& profile, size_t top) {
  Json rows = Json::array();
  for (const Owner* owner : TopRows(profile.owners(), top, [](const Owner& row) {
         return row.rise ? row.rise->bytes : 0;
       })) {
    Json& row = rows.emplace_back(OwnerRow(replay.names(), profile, *owner, owner->rise->bytes));
    if (replay.steps() == 0) continue;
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
    row["count"] = missed->count;
    row["largest_source"] = names.text(missed->largest.source_tensor);
    row["reason"] = Describe(missed->reason);
  }
  return rows;
}

Json Failures(const Names& names, const Profile::Totals& totals) {
  Json json;
  if (totals.failures == 0) return json;
  json["count"] = totals.failures;
  json["last_bytes"] = totals.last_failure.bytes;
  json["last_in"] = Where(names, totals.last_failure.label);
  json["live_bytes"] = totals.live_at_last_failure;
  return json;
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

std::string Bytes(const Json& value) { return FormatBytes(value.get<double>()); }

// A name on one line.
std::string Shown(const Json& text) {
  return absl::StrReplaceAll(Printable(text.get<std::string>()), {{"\n", "\\n"}});
}

std::string Count(const Json& value, const char* noun) {
  return Text(value.get<uint64_t>(), ' ', noun, value == 1 ? "" : "s");
}

// Prints `columns`, then the owner and `remark`. The callers in a stack go on lines below.
void PrintRow(std::ostream& out, const std::string& columns, const Json& row,
              const std::string& remark = "") {
  const std::string name = Printable(row["name"].get<std::string>());
  const size_t first_line = std::min(name.find('\n'), name.size());
  const std::string indent = '\n' + std::string(columns.size() + 4, ' ');
  out << columns << "  " << name.substr(0, first_line);
  if (const std::string op = Shown(row["op"]); !op.empty() && op != name) out << " (" << op << ')';
  out << remark << absl::StrReplaceAll(name.substr(first_line), {{"\n", indent}}) << '\n';
}

void PrintHeading(std::ostream& out, const Json& json) {
  out << Shown(json["trace"]) << ": " << Count(json["events"], "event") << ", "
      << Count(json["steps"], "step")
      << absl::StrFormat(", %.3f s\n", json["seconds"].get<double>());
  if (json["truncated"]) {
    out << "The trace is truncated: it was cut off before it was closed, and is read up to its "
           "last whole record.\n";
  }
}

void PrintPeak(std::ostream& out, const Json& json) {
  const Json& at = json["peak_at"];
  out << "\nPeak: " << Bytes(json["peak_bytes"]) << " live"
      << absl::StrFormat(" at %.6f s", at["seconds"].get<double>());
  if (at["step"] >= 0) out << ", in step " << at["step"].get<int64_t>();
  if (const std::string where = Shown(at["in"]); !where.empty()) out << ", at " << where;
  out << '\n';
  for (const auto& [key, meaning] : std::array<std::pair<const char*, const char*>, 5>{
           {{"live_arena_bytes", "live in the arena"},
            {"live_heap_bytes", "live in blocks of their own"},
            {"live_output_bytes", "live in outputs"},
            {"idle_arena_bytes", "idle in the arena"},
            {"idle_other_bytes", "idle elsewhere: rounding, cached blocks, unused backings"}}}) {
    const Json& bytes = json["held_at_peak"][key];
    if (bytes != 0) out << absl::StrFormat("  + %11s  %s\n", Bytes(bytes), meaning);
  }
  out << absl::StrFormat("  = %11s  held then (the most ever held is %s)\n",
                         Bytes(json["held_at_peak"]["held_bytes"]), Bytes(json["peak_held_bytes"]));

  const auto peak = json["peak_bytes"].get<uint64_t>();
  if (peak == 0) return;
  out << "\nLive at the peak:\n";
  const auto columns = [&](uint64_t bytes, const std::string& blocks) {
    return absl::StrFormat("%15s %5.1f%% %12s", FormatBytes(bytes), 100.0 * bytes / peak, blocks);
  };
  uint64_t rest = peak;
  for (const Json& row : json["live_at_peak"]) {
    const std::string type = Shown(row["largest_type"]);
    PrintRow(out, columns(row["bytes"], Count(row["blocks"], "block")), row,
             type.empty() ? "" : "  " + type);
    rest -= row["bytes"].get<uint64_t>();
  }
  if (rest > 0) out << columns(rest, "") << "  the rest\n";
}

void PrintGrowth(std::ostream& out, const Json& json) {
  const bool has_steps = json["steps"] != 0;
  out << (has_steps ? "\nGrowth from step to step:"
                    : "\nGrowth through the run (no steps marked):");
  if (!json["growth"].empty()) {
    out << '\n';
  } else {
    out << (has_steps && json["steps"] < 3 ? " it takes 3 steps to tell\n" : " none\n");
  }
  for (const Json& row : json["growth"]) {
    std::string columns = absl::StrFormat("%15s", '+' + Bytes(row["bytes"]));
    if (has_steps) absl::StrAppendFormat(&columns, " %12s a step", Bytes(row["bytes_per_step"]));
    PrintRow(out, columns, row);
  }
}

void PrintMissed(std::ostream& out, const std::string& title, const Json& rows) {
  if (!rows.empty()) out << '\n' << title << ":\n";
  for (const Json& row : rows) {
    const std::string reason = Shown(row["reason"]);
    PrintRow(out, absl::StrFormat("%15s %12s", Bytes(row["bytes"]), Count(row["count"], "time")),
             row, reason.empty() ? "" : ": " + reason);
  }
}

void PrintSummary(std::ostream& out, const Json& json) {
  PrintHeading(out, json);
  if (const Json& failures = json["failures"]; !failures.is_null()) {
    const std::string where = Shown(failures["last_in"]);
    out << "\nOut of memory: " << Count(failures["count"], "allocation") << " failed, the last for "
        << Bytes(failures["last_bytes"]) << " with " << Bytes(failures["live_bytes"]) << " live"
        << (where.empty() ? "" : ", at " + where) << '\n';
  }
  PrintPeak(out, json);
  PrintGrowth(out, json);
  PrintMissed(out, Text("Largest copies, of ", Bytes(json["copied_bytes"]), " in all"),
              json["copies"]);
  PrintMissed(out, "Largest refused forwards", json["refused_forwards"]);
  const Json& plan = json["plan"];
  if (plan.contains("skipped")) {
    out << "\nNo arena was planned: " << Shown(plan["skipped"]) << ".\n";
  } else if (plan["blocks"] != 0) {
    out << "\nA plan for the " << Count(plan["blocks"], "block")
        << (json["steps"] != 0 ? " of the peak's step" : "") << " would need an arena of "
        << Bytes(plan["arena_bytes"]) << " (lower bound " << Bytes(plan["lower_bound_bytes"])
        << ").\n";
  }
}

void PrintJson(std::ostream& out, const Json& json) {
  out << json.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

struct Measure {
  const char* key;
  const char* title;
  uint64_t Owner::* bytes;
};
constexpr std::array<Measure, 4> kMeasures = {{
    {"live_at_peak", "Live at the peak", &Owner::peak_bytes},
    {"copied", "Copied", &Owner::copied_bytes},
    {"allocated", "Allocated", &Owner::allocated_bytes},
    {"forwarded", "Written in place", &Owner::forwarded_bytes},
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

std::string ChangeColumns(const Json& before, const Json& after) {
  const double change = after.get<double>() - before.get<double>();
  return absl::StrFormat("%15s %12s %13s", Bytes(before), Bytes(after),
                         (change > 0 ? "+" : "") + FormatBytes(change));
}

void PrintDiff(std::ostream& out, const Json& json) {
  for (const char* side : {"before", "after"}) {
    out << absl::StrFormat("%-7s", side);
    PrintHeading(out, json[side]);
  }
  if (json["before"]["steps"] != json["after"]["steps"]) {
    out << "The runs differ in their number of steps, and so will their totals: see --steps.\n";
  }
  out << absl::StrFormat("\n%15s %12s %13s\n", "before", "after", "change");
  for (const auto& [key, meaning] :
       std::array<std::pair<const char*, const char*>, 4>{{{"peak_bytes", "peak live"},
                                                           {"peak_held_bytes", "peak held"},
                                                           {"copied_bytes", "copied"},
                                                           {"allocated_bytes", "allocated"}}}) {
    out << ChangeColumns(json["before"][key], json["after"][key]) << "  " << meaning << '\n';
  }
  for (const Measure& measure : kMeasures) {
    const Json& rows = json["changes"][measure.key];
    out << '\n' << measure.title << (rows.empty() ? ": no change\n" : ":\n");
    for (const Json& row : rows) {
      PrintRow(out, ChangeColumns(row["before_bytes"], row["after_bytes"]), row);
    }
  }
}

}  // namespace

absl::Status Summarize(Replay& replay, const SummaryOptions& options, std::ostream& out) {
  Profile profile(replay, options.group_by);
  ArenaEstimate estimate(replay);
  ALIQUOT_RETURN_IF_ERROR(profile.Run({&estimate}));
  const Names& names = replay.names();
  Json json = Overview(replay, profile);
  json["peak_at"]["seconds"] = Seconds(replay.peak().time);
  json["peak_at"]["step"] = replay.peak().step;
  json["peak_at"]["in"] = Where(names, replay.peak().label);
  json["held_at_peak"] = HeldAtPeak(replay.peak().levels, profile);
  json["live_at_peak"] = LiveAtPeak(names, profile, options.top);
  json["growth"] = Rises(replay, profile, options.top);
  json["copies"] = MissedRows(names, profile, profile.copies(), options.top);
  json["refused_forwards"] = MissedRows(names, profile, profile.refusals(), options.top);
  json["failures"] = Failures(names, profile.totals());
  json["plan"] = PlanOf(estimate);
  (options.json ? PrintJson : PrintSummary)(out, json);
  return absl::OkStatus();
}

absl::Status Diff(Replay& before, Replay& after, const SummaryOptions& options, std::ostream& out) {
  std::array<Profile, 2> profiles = {Profile(before, options.group_by),
                                     Profile(after, options.group_by)};
  for (Profile& profile : profiles) ALIQUOT_RETURN_IF_ERROR(profile.Run());
  const std::vector<Match> matches = MatchOwners({&before, &after}, profiles);
  Json json;
  json["before"] = Overview(before, profiles[0]);
  json["after"] = Overview(after, profiles[1]);
  for (const Measure& measure : kMeasures) {
    json["changes"][measure.key] = Changes(matches, measure, options.top);
  }
  (options.json ? PrintJson : PrintDiff)(out, json);
  return absl::OkStatus();
}

}  // namespace aliquot::tools::trace
