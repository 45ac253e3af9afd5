// The text of report.html and report.js, which the build embeds.
#pragma once

namespace aliquot::tools::trace {

extern const char* const kReportHtml;
extern const char* const kReportScript;

}  // namespace aliquot::tools::trace
