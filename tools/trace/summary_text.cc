#include "tools/trace/summary_text.h"

#include <algorithm>
#include <array>

#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>
#include <nlohmann/json.hpp>

#include "aliquot/allocator/status.h"
#include "tools/command.h"

namespace aliquot::tools::trace {
namespace {

std::string Bytes(const Json& value) {
  return value.is_null() ? "unknown" : FormatBytes(value.get<double>());
}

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

std::string TitleOf(const Json& json) {
  return Shown(json["trace"]) + (json["device"].is_null() ? "" : ", " + Shown(json["device"]));
}

void PrintHeading(std::ostream& out, const Json& json) {
  out << TitleOf(json) << ": " << Count(json["events"], "event") << ", "
      << Count(json["steps"], "step");
  if (!json["seconds"].is_null()) {
    out << absl::StrFormat(", %.3f s", json["seconds"].get<double>());
    if (const double from = json["from_seconds"]; from > 0)
      out << absl::StrFormat(" from %.3f s", from);
  }
  out << '\n';
  if (json["truncated"]) {
    out << "The trace is truncated: it was cut off before it was closed, and is read up to its "
           "last whole record.\n";
  }
  if (const std::string remark = Shown(json["remark"]); !remark.empty()) out << remark << '\n';
}

using Term = std::pair<const char*, const char*>;  // A key, and its meaning.

// Leaves out the terms that are 0.
void PrintTerms(std::ostream& out, const Json& json, std::initializer_list<Term> terms,
                char sign = '+') {
  for (const auto& [key, meaning] : terms) {
    if (json[key] != 0) out << absl::StrFormat("  %c %11s  %s\n", sign, Bytes(json[key]), meaning);
  }
}

void PrintFailures(std::ostream& out, const Json& json) {
  if (json.is_null()) return;
  const std::string where = Shown(json["last_in"]);
  out << "\nOut of memory: " << Count(json["count"], "allocation") << " failed, the last for "
      << Bytes(json["last_bytes"]) << " with " << Bytes(json["live_bytes"]) << " live"
      << (where.empty() ? "" : ", at " + where) << '\n';
  if (json["cause"].is_null()) return;
  out << "The cause is " << (json["cause"] == "live" ? "live bytes" : "fragmentation") << ": "
      << Bytes(json["idle_bytes"]) << " was reserved but idle";
  if (!json["largest_gap_bytes"].is_null()) {
    out << ", in pieces of at most " << Bytes(json["largest_gap_bytes"]);
  }
  out << ", and the device's free memory was " << Bytes(json["device_free_bytes"]) << ".\n";
}

void PrintProcess(std::ostream& out, const Json& json) {
  const Json& process = json["process_at_peak"];
  if (process.is_null()) {
    if (json["device"].is_null())
      out << "\nThe whole process: unknown, since it was not measured.\n";
    return;
  }
  out << "\nThe whole process, at the peak:\n";
  PrintTerms(out, process,
             {{"live_bytes", "live in our blocks"},
              {"idle_bytes", "idle in our allocator"},
              {"mapped_bytes", "weights mapped from files"},
              {"foreign_bytes", "weights and state from other allocators"},
              {"shared_bytes", "shared memory"},
              {"code_bytes", "code, and other mapped files"},
              {"rest_bytes", "the rest of the heap: Python's objects and malloc"}});
  PrintTerms(out, process, {{"untouched_bytes", "of those blocks, not resident"}}, '-');
  out << absl::StrFormat("  = %11s  resident then (the most ever resident is %s)\n",
                         Bytes(process["resident_bytes"]), Bytes(json["peak_resident_bytes"]));
}

void PrintPeak(std::ostream& out, const Json& json) {
  const Json& at = json["peak_at"];
  out << "\nPeak: " << Bytes(json["peak_bytes"]) << " live";
  if (!at["seconds"].is_null()) out << absl::StrFormat(" at %.6f s", at["seconds"].get<double>());
  if (at["step"] >= 0) out << ", in step " << at["step"].get<int64_t>();
  if (const std::string where = Shown(at["in"]); !where.empty()) out << ", at " << where;
  out << '\n';
  PrintTerms(out, json["held_at_peak"],
             {{"live_arena_bytes", "live in the arena"},
              {"live_heap_bytes", "live in blocks of their own"},
              {"live_output_bytes", "live in outputs"},
              {"live_outside_bytes", "live outside the allocator, such as mapped weights"},
              {"idle_arena_bytes", "idle in the arena"},
              {"idle_other_bytes", "idle elsewhere: rounding, cached blocks, unused backings"}});
  out << absl::StrFormat("  = %11s  held then (the most ever held is %s)\n",
                         Bytes(json["held_at_peak"]["held_bytes"]), Bytes(json["peak_held_bytes"]));
  PrintProcess(out, json);

  const auto peak = json["peak_bytes"].get<uint64_t>();
  if (peak == 0) return;
  if (!json["roles"].is_null()) out << "\nBy role, at the peak and at most:\n";
  for (const Json& role : json["roles"]) {
    out << absl::StrFormat("%15s %5.1f%% %12s  %s\n", Bytes(role["bytes"]),
                           100 * role["bytes"].get<double>() / static_cast<double>(peak),
                           Bytes(role["most_bytes"]), Shown(role["name"]));
  }
  if (json["streams"].size() > 1) {
    out << "\nBy stream, at the peak:\n";
    for (const Json& stream : json["streams"]) {
      out << absl::StrFormat("%15s  stream %s\n", Bytes(stream["bytes"]), Shown(stream["name"]));
    }
  }
  out << "\nLive at the peak:\n";
  const auto columns = [&](uint64_t bytes, const std::string& blocks) {
    return absl::StrFormat("%15s %5.1f%% %12s", FormatBytes(bytes), 100.0 * bytes / peak, blocks);
  };
  uint64_t rest = peak;
  for (const Json& row : json["live_at_peak"]) {
    const std::string type = Shown(row["largest_type"]);
    const std::string op = Shown(row["op"]).empty() ? Shown(row["largest_op"]) : "";
    const std::string what =
        op.empty() || op == Shown(row["name"]) ? type : Text(op, type.empty() ? "" : " ", type);
    PrintRow(out, columns(row["bytes"], Count(row["blocks"], "block")), row,
             what.empty() ? "" : "  " + what);
    rest -= row["bytes"].get<uint64_t>();
  }
  if (rest > 0) out << columns(rest, "") << "  the rest\n";
  // As under a framework's training loop, which the user's program calls from one line.
  const bool is_one_line =
      !json["live_at_peak"].empty() && json["live_at_peak"][0]["bytes"] > peak / 2;
  if (!is_one_line || json["modules_at_peak"].size() < 2) return;
  out << "\nBy module, at the peak:\n";
  for (const Json& row : json["modules_at_peak"])
    out << columns(row["bytes"], "") << "  " << Shown(row["name"]) << '\n';
}

void PrintGrowth(std::ostream& out, const Json& json) {
  const bool has_steps = json["growth_by"] == "step";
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

void PrintPins(std::ostream& out, const Json& pins) {
  if (!pins.empty()) out << "\nSmall views that pin large blocks, with what copies would free:\n";
  for (const Json& pin : pins) {
    out << absl::StrFormat("%15s %12s  %s: %s of %s from %s\n", Bytes(pin["bytes"]),
                           Count(pin["count"], "time"), Shown(pin["name"]),
                           Bytes(pin["view_bytes"]), Bytes(pin["base_bytes"]), Shown(pin["base"]));
  }
}

void PrintSavings(std::ostream& out, const Json& json) {
  if (json["savings"].empty()) return;
  out << "\nWhat to do, with what each alone takes off the peak:\n";
  const std::string indent(17, ' ');
  size_t changes = 0;
  for (const Json& saving : json["savings"]) {
    out << absl::StrFormat("%15s  ", Bytes(saving["bytes"]));
    if (const std::string line = Shown(saving["line"]); !line.empty())
      out << line << '\n' << indent;
    out << Shown(saving["finding"]) << '\n' << indent << Shown(saving["change"]) << '\n';
    changes += saving["kind"] != "large_batch" && saving["kind"] != "fragmentation" ? 1 : 0;
  }
  if (changes < 2) return;
  out << absl::StrFormat("%15s  all together%s\n", Bytes(json["savings_together_bytes"]),
                         changes < json["savings"].size() ? ", with the same batch" : "");
}

void PrintOne(std::ostream& out, const Json& json) {
  PrintHeading(out, json);
  if (json.contains("workers")) {
    out << "To open the " << Count(json["workers"].size(), "other trace")
        << " of this job with it, name them too, or their folder: " << Shown(json["workers"][0])
        << (json["workers"].size() > 1 ? " ...\n" : "\n");
  }
  PrintFailures(out, json["failures"]);
  PrintPeak(out, json);
  PrintGrowth(out, json);
  if (json["copied_bytes"].is_null()) out << "\nCopies: unknown, since they were not recorded.\n";
  PrintMissed(out, Text("Largest copies, of ", Bytes(json["copied_bytes"]), " in all"),
              json["copies"]);
  PrintMissed(out, "Largest refused forwards", json["refused_forwards"]);
  PrintPins(out, json["pins"]);
  const Json& plan = json["plan"];
  if (plan.contains("skipped")) {
    out << "\nNo arena was planned: " << Shown(plan["skipped"]) << ".\n";
  } else if (plan["blocks"] != 0) {
    out << "\nA plan for the " << Count(plan["blocks"], "block")
        << (json["steps"] != 0 ? " of the peak's step" : "") << " would need an arena of "
        << Bytes(plan["arena_bytes"]) << " (lower bound " << Bytes(plan["lower_bound_bytes"])
        << ").\n";
  }
  PrintSavings(out, json);
}

std::string ChangeColumns(const Json& before, const Json& after) {
  if (before.is_null() || after.is_null()) {
    return absl::StrFormat("%15s %12s %13s", Bytes(before), Bytes(after), "");
  }
  const double change = after.get<double>() - before.get<double>();
  return absl::StrFormat("%15s %12s %13s", Bytes(before), Bytes(after),
                         (change > 0 ? "+" : "") + FormatBytes(change));
}

}  // namespace

void PrintSummary(std::ostream& out, const Json& json) {
  if (!json.contains("processes")) return PrintOne(out, json);
  out << absl::StrFormat("%15s %12s %14s\n", "peak live", "peak held", "peak resident");
  for (const Json& process : json["processes"]) {
    out << absl::StrFormat("%15s %12s %14s  %s%s\n", Bytes(process["peak_bytes"]),
                           Bytes(process["peak_held_bytes"]), Bytes(process["peak_resident_bytes"]),
                           TitleOf(process),
                           process["failures"].is_null() ? "" : ": out of memory");
  }
  out << absl::StrFormat("%15s  if these peaks came at once\n", Bytes(json["sum_of_peaks_bytes"]));
  for (const Json& process : json["processes"]) PrintOne(out << "\n== ", process);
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
       std::array<std::pair<const char*, const char*>, 5>{{{"peak_bytes", "peak live"},
                                                           {"peak_held_bytes", "peak held"},
                                                           {"peak_resident_bytes", "peak resident"},
                                                           {"copied_bytes", "copied"},
                                                           {"allocated_bytes", "allocated"}}}) {
    out << ChangeColumns(json["before"][key], json["after"][key]) << "  " << meaning << '\n';
  }
  for (const auto& [key, title] :
       std::array<std::pair<const char*, const char*>, 4>{{{"live_at_peak", "Live at the peak"},
                                                           {"copied", "Copied"},
                                                           {"allocated", "Allocated"},
                                                           {"forwarded", "Written in place"}}}) {
    const Json& rows = json["changes"][key];
    if (rows.is_null()) continue;
    out << '\n' << title << (rows.empty() ? ": no change\n" : ":\n");
    for (const Json& row : rows) {
      PrintRow(out, ChangeColumns(row["before_bytes"], row["after_bytes"]), row);
    }
  }
}

}  // namespace aliquot::tools::trace
