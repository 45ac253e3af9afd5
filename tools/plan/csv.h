// Rows of cells, read and written with libcsv.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

namespace aliquot::tools {

using Cells = std::vector<std::string>;

// `text` in UTF-8, if it is valid in `encoding`, which is a name that iconv knows.
std::optional<std::string> ToUtf8(std::string text, const char* encoding);

// Takes the first line off `text`, and returns it with its ending: LF, CRLF or CR.
std::string_view TakeLine(std::string_view& text);

// Calls `visit` with each row that is not blank, and the line on which it starts; `line` is that of
// the text's start. Stops at the first error, and puts the line in front of it.
absl::Status ForEachRow(std::string_view text, char delimiter, int64_t line,
                        const std::function<absl::Status(const Cells&, int64_t)>& visit);

// A cell that holds `text`. What a spreadsheet would take for a formula gets a leading apostrophe,
// which `CellText` takes off again.
std::string TextCell(std::string text);
std::string CellText(const std::string& cell);

}  // namespace aliquot::tools
