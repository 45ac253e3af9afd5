#include "tools/plan/lifetimes.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <optional>
#include <sstream>
#include <string_view>
#include <unordered_map>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>

#include "aliquot/allocator/status.h"
#include "allocator/plan/buffers.h"
#include "tools/plan/csv.h"

namespace aliquot::tools {
namespace {

// Those up to kSize are required.
enum Column { kId, kLower, kUpper, kSize, kAlignment, kHint, kGaps, kGroup, kGroupOffset, kOffset };

// The first name of each column is the one that is written.
constexpr std::pair<std::string_view, Column> kNames[] = {
    {"id", kId},         {"lower", kLower},         {"upper", kUpper},
    {"size", kSize},     {"alignment", kAlignment}, {"hint", kHint},
    {"gaps", kGaps},     {"group", kGroup},         {"group_offset", kGroupOffset},
    {"offset", kOffset}, {"buffer", kId},           {"buffer_id", kId},
    {"start", kLower},   {"begin", kLower},         {"end", kUpper},
};

constexpr int kMaxTitleLines = 100;

std::string Quoted(std::string_view text) {
  constexpr size_t kShown = 60;
  return Text('"', text.substr(0, kShown), text.size() > kShown ? "...\"" : "\"");
}

// "Buffer ID" and "buffer-id" give "buffer_id".
std::string Normalized(const std::string& name) {
  std::string result = absl::AsciiStrToLower(name);
  absl::RemoveExtraAsciiWhitespace(&result);
  std::ranges::replace_if(result, [](char c) { return c == ' ' || c == '-'; }, '_');
  return result;
}

std::optional<Column> ColumnNamed(const std::string& name) {
  const std::string normal = Normalized(name);
  for (const auto& [known, column] : kNames) {
    if (normal == known) return column;
  }
  return std::nullopt;
}

// Spreadsheets add ".0" and ".00", but "1.000" may be a thousand.
absl::StatusOr<int64_t> ParseInteger(Column column, std::string_view text) {
  const std::string_view name = kNames[column].first;
  if (text.empty()) return Invalid("the ", name, " is missing");
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const bool plus = text.starts_with('+') && !text.starts_with("+-");
  const auto [next, error] = std::from_chars(text.data() + plus, end, value);
  if (error == std::errc::result_out_of_range) {
    return Invalid("the ", name, " ", Quoted(text), " overflows 64 bits");
  }
  const std::string_view rest(next, end);
  if (error == std::errc() && (rest.empty() || rest == ".0" || rest == ".00")) return value;
  return Invalid("the ", name, " ", Quoted(text),
                 " is not a whole number; write plain digits, with no separator, exponent or unit");
}

// "a-b" or "a-b@x:y".
absl::StatusOr<PlanGap> ParseGap(const std::string& text) {
  PlanGap gap;
  std::istringstream in(text);
  const auto read = [&](char separator, int64_t& value) {
    return in.get() == separator && in >> value;
  };
  if (in >> gap.lower && read('-', gap.upper) &&
      (in.eof() || (read('@', gap.begin) && read(':', gap.end) && in.eof()))) {
    return gap;
  }
  return Invalid("the gap ", Quoted(text), " is not like 2-5 or 2-5@0:64, in 64-bit numbers");
}

// Takes the header, then each row.
class Reader {
 public:
  explicit Reader(Lifetimes& result) : result_(result) {}

  absl::Status ReadHeader(const Cells& cells, int64_t line) {
    header_ = cells;
    for (size_t i = 0; i < cells.size(); ++i) {
      if (const std::optional<Column> column = ColumnNamed(cells[i])) {
        if (const std::optional<size_t> other = std::exchange(places_[*column], i)) {
          return Invalid("the columns ", Quoted(cells[*other]), " and ", Quoted(cells[i]),
                         " mean the same");
        }
      } else if (!cells[i].empty()) {
        result_.notes.push_back(Text("line ", line, ": ignored the column ", Quoted(cells[i])));
      }
    }
    for (const Column column : {kId, kLower, kUpper, kSize}) {
      if (!places_[column])
        return Invalid("the header has no column ", Quoted(kNames[column].first));
    }
    inclusive_ = Normalized(cells[*places_[kUpper]]) == "end";
    while (header_.back().empty()) header_.pop_back();
    return absl::OkStatus();
  }

  absl::Status ReadRow(const Cells& cells, int64_t line) {
    if (cells.size() < header_.size() ||
        !std::all_of(cells.begin() + std::ssize(header_), cells.end(),
                     std::mem_fn(&std::string::empty))) {
      return Invalid("the row has ", cells.size(), " cells, but the header has ", header_.size());
    }
    PlanBuffer buffer = {.id = CellText(Cell(cells, kId))};
    if (buffer.id.empty()) return Invalid("the id is missing");
    if (const auto [first, added] = id_lines_.try_emplace(buffer.id, line); !added) {
      return Invalid("duplicate id ", Quoted(buffer.id), ", first used on line ", first->second);
    }
    int64_t hint = -1;
    for (const auto& [column, value] : {std::pair{kLower, &buffer.lower},
                                        {kUpper, &buffer.upper},
                                        {kSize, &buffer.size},
                                        {kAlignment, &buffer.alignment},
                                        {kHint, &hint},
                                        {kGroupOffset, &buffer.group_offset}}) {
      if (column > kSize && Cell(cells, column).empty()) continue;
      ALIQUOT_ASSIGN_OR_RETURN(*value, ParseInteger(column, Cell(cells, column)));
    }
    if (!Cell(cells, kOffset).empty()) {
      ALIQUOT_ASSIGN_OR_RETURN(buffer.pinned_offset, ParseInteger(kOffset, Cell(cells, kOffset)));
    }
    ALIQUOT_RETURN_IF_ERROR(MakeExclusive(buffer.lower, buffer.upper));
    ALIQUOT_RETURN_IF_ERROR(ReadGaps(Cell(cells, kGaps), buffer));
    ALIQUOT_RETURN_IF_ERROR(ReadGroup(CellText(Cell(cells, kGroup)), buffer));
    ALIQUOT_RETURN_IF_ERROR(internal::CheckBuffer(buffer));
    result_.buffers.push_back(std::move(buffer));
    result_.lines.push_back(line);
    result_.hints.push_back(hint);
    return absl::OkStatus();
  }

 private:
  const std::string& Cell(const Cells& cells, Column column) const {
    static const std::string absent;
    return places_[column] ? cells[*places_[column]] : absent;
  }

  absl::Status MakeExclusive(int64_t lower, int64_t& upper) const {
    if (!inclusive_) return absl::OkStatus();
    if (upper < lower) return Invalid("the times ", lower, " to ", upper, " are reversed");
    if (upper == std::numeric_limits<int64_t>::max()) return Invalid("the end overflows 64 bits");
    ++upper;
    return absl::OkStatus();
  }

  absl::Status ReadGaps(const std::string& cell, PlanBuffer& buffer) const {
    if (cell.empty()) return absl::OkStatus();
    std::istringstream words(cell);
    for (std::string word; words >> word;) {
      ALIQUOT_ASSIGN_OR_RETURN(PlanGap gap, ParseGap(word));
      ALIQUOT_RETURN_IF_ERROR(MakeExclusive(gap.lower, gap.upper));
      buffer.gaps.push_back(gap);
    }
    std::ranges::sort(buffer.gaps, {},
                      [](const PlanGap& gap) { return std::pair(gap.lower, gap.upper); });
    return absl::OkStatus();
  }

  absl::Status ReadGroup(const std::string& name, PlanBuffer& buffer) {
    if (name.empty()) {
      return buffer.group_offset == 0 ? absl::OkStatus()
                                      : Invalid("there is a group_offset but no group");
    }
    const auto [group, added] = group_numbers_.try_emplace(name, std::ssize(result_.groups));
    if (added) result_.groups.push_back(name);
    buffer.group = group->second;
    return absl::OkStatus();
  }

  Lifetimes& result_;
  Cells header_;
  std::array<std::optional<size_t>, kOffset + 1> places_;
  bool inclusive_ = false;
  std::unordered_map<std::string, int64_t> id_lines_, group_numbers_;
};

// How many cells of a line pass the test. None, if it is not CSV with this delimiter.
int CountCells(std::string_view line, char delimiter, bool (*test)(const std::string&)) {
  int count = 0;
  ForEachRow(line, delimiter, 1, [&](const Cells& cells, int64_t) {
    count = static_cast<int>(std::ranges::count_if(cells, test));
    return absl::OkStatus();
  }).IgnoreError();
  return count;
}

// Takes what is above the header off `text`, counts it in `line`, and returns the delimiter.
absl::StatusOr<char> SkipTitle(std::string_view& text, int64_t& line, Lifetimes& result) {
  const auto is_name = [](const std::string& cell) { return ColumnNamed(cell).has_value(); };
  const auto is_number = [](const std::string& cell) {
    double number = 0;
    return absl::SimpleAtod(cell, &number);
  };
  for (std::string_view rest = text; !rest.empty() && result.notes.size() < kMaxTitleLines;
       ++line) {
    text = rest;
    const std::string_view next = TakeLine(rest);
    for (const char delimiter : {',', ';', '\t'}) {
      if (CountCells(next, delimiter, is_name) >= 3) return delimiter;
      if (CountCells(next, delimiter, is_number) >= 3) {
        return Invalid("line ", line, ": this row has no header above it that names the columns ",
                       "id, lower, upper and size");
      }
    }
    if (next.find_first_not_of(",;\t \r\n\"") == std::string_view::npos) continue;
    result.notes.push_back(Text("line ", line, ": skipped the title ",
                                Quoted(next.substr(0, next.find_first_of("\r\n")))));
  }
  return Invalid("line 1: found no header that names the columns id, lower, upper and size, ",
                 "separated by commas, semicolons or tabs");
}

// A spreadsheet's row of sums would pass for a buffer.
absl::Status CheckForTotal(const Lifetimes& lifetimes) {
  if (lifetimes.buffers.size() < 3) return absl::OkStatus();
  const PlanBuffer& last = lifetimes.buffers.back();
  uint64_t sum = 0;
  for (const PlanBuffer& buffer : lifetimes.buffers) sum += buffer.size;
  const std::string id = Normalized(last.id);
  if (sum != 2 * static_cast<uint64_t>(last.size) || (id != "total" && id != "sum")) {
    return absl::OkStatus();
  }
  return Invalid("line ", lifetimes.lines.back(), ": the row ", Quoted(last.id),
                 " adds up the others; remove it, or rename it if it is a buffer");
}

std::string FormatGaps(const std::vector<PlanGap>& gaps) {
  std::string text;
  for (const PlanGap& gap : gaps) {
    absl::StrAppend(&text, text.empty() ? "" : " ", gap.lower, "-", gap.upper);
    if (gap.begin < gap.end) absl::StrAppend(&text, "@", gap.begin, ":", gap.end);
  }
  return text;
}

}  // namespace

absl::StatusOr<Lifetimes> ParseLifetimes(std::string text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    std::optional<std::string> utf8 = ToUtf8(std::move(text), "UTF-16");
    if (!utf8) return Invalid("it starts as UTF-16 but is not; save it as UTF-8");
    text = *std::move(utf8);
  }
  if (text.find('\0') != std::string::npos) return Invalid("it is not text; save it as UTF-8 CSV");
  std::string_view rest = text;
  if (rest.starts_with("\xEF\xBB\xBF")) rest.remove_prefix(3);

  Lifetimes result;
  int64_t header_line = 1;
  ALIQUOT_ASSIGN_OR_RETURN(const char delimiter, SkipTitle(rest, header_line, result));
  Reader reader(result);
  ALIQUOT_RETURN_IF_ERROR(
      ForEachRow(rest, delimiter, header_line, [&](const Cells& cells, int64_t line) {
        return line == header_line ? reader.ReadHeader(cells, line) : reader.ReadRow(cells, line);
      }));
  ALIQUOT_RETURN_IF_ERROR(CheckForTotal(result));
  return result;
}

std::string FormatLifetimes(const Lifetimes& lifetimes, const std::vector<int64_t>& offsets) {
  const std::vector<PlanBuffer>& buffers = lifetimes.buffers;
  const bool aligned = std::ranges::any_of(buffers, [](auto& b) { return b.alignment != 1; });
  const bool hinted = std::ranges::any_of(lifetimes.hints, [](int64_t hint) { return hint >= 0; });
  const bool gapped = std::ranges::any_of(buffers, [](auto& b) { return !b.gaps.empty(); });
  const bool grouped = !lifetimes.groups.empty();
  std::string text =
      absl::StrCat("id,lower,upper,size", aligned ? ",alignment" : "", hinted ? ",hint" : "",
                   gapped ? ",gaps" : "", grouped ? ",group,group_offset" : "", ",offset\n");
  for (size_t i = 0; i < buffers.size(); ++i) {
    const PlanBuffer& buffer = buffers[i];
    absl::StrAppend(&text, TextCell(buffer.id), ",", buffer.lower, ",", buffer.upper, ",",
                    buffer.size);
    if (aligned) absl::StrAppend(&text, ",", buffer.alignment);
    if (hinted) absl::StrAppend(&text, ",", lifetimes.hints[i]);
    if (gapped) absl::StrAppend(&text, ",", FormatGaps(buffer.gaps));
    if (buffer.group >= 0) {
      absl::StrAppend(&text, ",", TextCell(lifetimes.groups[buffer.group]), ",",
                      buffer.group_offset);
    } else if (grouped) {
      text += ",,";
    }
    absl::StrAppend(&text, ",", offsets[i], "\n");
  }
  return text;
}

}  // namespace aliquot::tools
