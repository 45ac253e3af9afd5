#include "tools/plan/drawing.h"

#include <algorithm>

#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include "allocator/plan/buffers.h"
#include "tools/command.h"
#include "tools/plan/csv.h"

namespace aliquot::tools {
namespace {

constexpr double kLeft = 90, kTop = 40, kWidth = 1080, kHeight = 600;
constexpr double kLetterWidth = 7, kLineHeight = 14;

std::string XmlText(const std::string& text) {
  return absl::StrReplaceAll(
      ToUtf8(text, "UTF-8") ? Printable(text) : absl::CHexEscape(text),
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\uFFFE", "?"}, {"\uFFFF", "?"}});
}

struct Canvas {
  double X(int64_t time) const {
    const auto from = static_cast<double>(start);
    return kLeft + kWidth * (static_cast<double>(time) - from) /
                       std::max(static_cast<double>(end) - from, 1.0);
  }
  double Y(int64_t offset) const {
    return kTop + kHeight * (1 - static_cast<double>(offset) / static_cast<double>(top));
  }

  void Label(double x, double y, const char* anchor, const std::string& text) {
    absl::StrAppendFormat(&svg, "<text x='%.1f' y='%.1f' text-anchor='%s'>%s</text>\n", x, y,
                          anchor, text);
  }
  void Rule(int64_t offset, const char* style) {
    absl::StrAppendFormat(&svg, "<path d='M%.1f %.1fh%.1f' %s/>\n", kLeft, Y(offset), kWidth,
                          style);
  }

  void Axes() {
    for (int quarter = 0; quarter <= 4; ++quarter) {
      const int64_t offset = top / 4 * quarter + top % 4 * quarter / 4;
      Rule(offset, "stroke='#ccc'");
      Label(kLeft - 6, Y(offset) + 4, "end", FormatBytes(static_cast<double>(offset)));
    }
    const double y = kTop + kHeight + 18;
    Label(kLeft, y, "start", Text(start));
    Label(kLeft + kWidth / 2, y, "middle", "time");
    Label(kLeft + kWidth, y, "end", Text(end));
  }

  void Buffer(const PlanBuffer& buffer, int64_t offset, int64_t hue) {
    const std::string name = XmlText(buffer.id);
    absl::StrAppendFormat(&svg, "<g><title>%s: %d bytes at %d during [%d, %d)</title>\n", name,
                          buffer.size, offset, buffer.lower, buffer.upper);
    internal::ForEachUse(buffer, [&](int64_t lower, int64_t upper, int64_t low, int64_t high) {
      const double x = X(lower), y = Y(offset + high);
      const double width = X(upper) - x, height = Y(offset + low) - y;
      absl::StrAppendFormat(
          &svg, "<rect x='%.2f' y='%.2f' width='%.5g' height='%.5g' fill='hsl(%d,60%%,55%%)'/>\n",
          x, y, width, height, hue);
      if (height >= kLineHeight && width >= kLetterWidth * static_cast<double>(name.size() + 1)) {
        Label(x + width / 2, y + height / 2 + 4, "middle", name);
      }
    });
    svg += "</g>\n";
  }

  int64_t start = 0, end = 0, top = 1;
  std::string svg;
};

}  // namespace

std::string DrawPlan(const std::vector<PlanBuffer>& buffers, const std::vector<int64_t>& offsets,
                     std::optional<int64_t> capacity) {
  Canvas canvas;
  int64_t height = 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    canvas.start = i == 0 ? buffers[i].lower : std::min(canvas.start, buffers[i].lower);
    canvas.end = i == 0 ? buffers[i].upper : std::max(canvas.end, buffers[i].upper);
    height = std::max(height, offsets[i] + buffers[i].size);
  }
  canvas.top = std::max<int64_t>(height, 1);
  canvas.svg =
      "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 1200 680' font-family='sans-serif' "
      "font-size='12'>\n<style>g rect{fill-opacity:.6;stroke:#333;stroke-width:.3}</style>\n"
      "<path d='M0 0h1200v680H0z' fill='white'/>\n";
  canvas.Label(kLeft, kTop - 16, "start",
               Text(buffers.size(), " buffers, height ", height, " bytes",
                    capacity ? Text(", capacity ", *capacity, " bytes") : ""));
  canvas.Axes();
  for (int64_t i = 0; i < std::ssize(buffers); ++i) {
    const int64_t colour = buffers[i].group < 0 ? i : std::ssize(buffers) + buffers[i].group;
    canvas.Buffer(buffers[i], offsets[i], colour * 137 % 360);  // The golden angle.
  }
  if (capacity && *capacity <= height) canvas.Rule(*capacity, "stroke='red' stroke-dasharray='6'");
  return canvas.svg + "</svg>\n";
}

}  // namespace aliquot::tools
