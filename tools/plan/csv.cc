#include "tools/plan/csv.h"

#include <csv.h>
#include <iconv.h>

#include <algorithm>
#include <memory>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include "aliquot/allocator/status.h"

namespace aliquot::tools {
namespace {

// Also after apostrophes, so that text which has its own comes back unchanged.
bool LooksLikeFormula(const std::string& text) {
  const size_t start = text.find_first_not_of("' ");
  int64_t number = 0;
  return start != std::string::npos &&
         std::string_view("=+-@\t\r").find(text[start]) != std::string_view::npos &&
         !absl::SimpleAtoi(text, &number);
}

}  // namespace

std::optional<std::string> ToUtf8(std::string text, const char* encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (converter == reinterpret_cast<iconv_t>(-1)) return std::nullopt;
  std::string result(2 * text.size(), '\0');
  char* in = text.data();
  char* out = result.data();
  size_t in_left = text.size(), out_left = result.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left > 0) return std::nullopt;
  result.resize(result.size() - out_left);
  return result;
}

std::string_view TakeLine(std::string_view& text) {
  size_t end =
      std::ranges::find_if(text, [](char c) { return c == '\r' || c == '\n'; }) - text.begin();
  end += text.substr(end).starts_with("\r\n") ? 2 : 1;
  const std::string_view line = text.substr(0, end);
  text.remove_prefix(line.size());
  return line;
}

absl::Status ForEachRow(std::string_view text, char delimiter, int64_t line,
                        const std::function<absl::Status(const Cells&, int64_t)>& visit) {
  struct Row {
    Cells cells;
    bool ended = true;
  } row;
  const auto on_cell = [](void* bytes, size_t size, void* to) {
    const absl::string_view cell(static_cast<const char*>(bytes), size);
    static_cast<Row*>(to)->cells.emplace_back(absl::StripAsciiWhitespace(cell));
  };
  const auto on_end = [](int, void* to) { static_cast<Row*>(to)->ended = true; };
  csv_parser parser;
  csv_init(&parser, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL);
  const std::unique_ptr<csv_parser, void (*)(csv_parser*)> owner(&parser, csv_free);
  csv_set_delim(&parser, delimiter);

  for (int64_t start = line; !text.empty(); ++line) {
    if (row.ended) start = line;
    row.ended = false;
    const std::string_view piece = TakeLine(text);
    if (csv_parse(&parser, piece.data(), piece.size(), on_cell, on_end, &row) != piece.size() ||
        (text.empty() && csv_fini(&parser, on_cell, on_end, &row) != 0)) {
      return Invalid("line ", start, ": a quote is misplaced or never closed");
    }
    if (!row.ended) continue;
    if (!std::ranges::all_of(row.cells, &std::string::empty)) {
      ALIQUOT_RETURN_IF_ERROR(Annotate(visit(row.cells, start), "line ", start));
    }
    row.cells.clear();
  }
  return absl::OkStatus();
}

std::string TextCell(std::string text) {
  if (LooksLikeFormula(text)) text.insert(text.begin(), '\'');
  if (text.find_first_of(",;\t\"\r\n") == std::string::npos) return text;
  std::string quoted(2 * text.size() + 2, '\0');
  quoted.resize(csv_write(quoted.data(), quoted.size(), text.data(), text.size()));
  return quoted;
}

std::string CellText(const std::string& cell) {
  return cell.starts_with('\'') && LooksLikeFormula(cell.substr(1)) ? cell.substr(1) : cell;
}

}  // namespace aliquot::tools
