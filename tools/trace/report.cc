// Gathers a bounded amount of data for the report page, however long the trace.
#include <algorithm>
#include <cmath>
#include <map>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "aliquot/allocator/status.h"
#include "tools/trace/export.h"
#include "tools/trace/report_page.h"
#include "tools/trace/summary.h"

namespace aliquot::tools::trace {
namespace {

constexpr size_t kMaxPoints = 8192;
constexpr size_t kMaxBlocks = 20'000;
constexpr size_t kMaxPeakBlocks = 10'000;
constexpr size_t kMaxCells = 8192;
constexpr size_t kMaxOthers = 5000;  // Each of views, notes, holds and steps.

template <typename... Values>
std::string Row(const Values&... values) {
  return absl::StrCat("[", absl::StrJoin(std::make_tuple(values...), ","), "]");
}

// Keeps the items of greatest weight, and hands the rest to `drop`.
template <typename Item>
class Heaviest {
 public:
  explicit Heaviest(size_t limit) : limit_(limit) {}

  template <typename Drop>
  void Add(double weight, const Item& item, Drop drop) {
    if (weight <= least_) return drop(item);
    entries_.emplace_back(weight, item);
    if (entries_.size() == 2 * limit_) Trim(drop);
  }
  void Add(double weight, const Item& item) {
    Add(weight, item, [](const Item&) {});
  }

  template <typename Drop>
  std::vector<Item> Take(Drop drop) {
    Trim(drop);
    std::vector<Item> items;
    items.reserve(entries_.size());
    for (const auto& [weight, item] : entries_) items.push_back(item);
    return items;
  }
  std::vector<Item> Take() {
    return Take([](const Item&) {});
  }

 private:
  template <typename Drop>
  void Trim(Drop drop) {
    if (entries_.size() <= limit_) return;
    const auto cut = entries_.begin() + limit_;
    std::nth_element(entries_.begin(), cut, entries_.end(),
                     [](const auto& a, const auto& b) { return a.first > b.first; });
    least_ = cut->first;
    for (auto at = cut; at != entries_.end(); ++at) drop(at->second);
    entries_.erase(cut, entries_.end());
  }

  size_t limit_;
  double least_ = -1;
  std::vector<std::pair<double, Item>> entries_;
};

// A block, a view or a hold, with the end of its time.
struct Shape {
  Block block;
  Tick until = 0;
  TextId source = 0;  // What a slice is of.
  bool is_join = false;

  double area() const {
    return static_cast<double>(block.bytes) * static_cast<double>(until - block.since);
  }
};

// Merges the blocks that are not drawn singly into the cells of a grid, which coarsens as it fills.
class Grid {
 public:
  struct Cell {
    Tick since = 0;
    Tick until = 0;
    uint64_t low = 0;
    uint64_t high = 0;
    uint64_t blocks = 0;
    double area = 0;
  };
  using Cells = absl::flat_hash_map<std::pair<uint64_t, uint64_t>, Cell>;

  void Add(const Shape& shape) {
    Merge(
        {shape.block.since, shape.until, shape.block.address, shape.block.end(), 1, shape.area()});
    while (cells_.size() > kMaxCells) Coarsen();
  }

  const Cells& cells() const { return cells_; }

 private:
  void Merge(const Cell& added) {
    const auto [entry, is_new] =
        cells_.try_emplace({added.until >> tick_shift_, added.low >> address_shift_}, added);
    if (is_new) return;
    Cell& cell = entry->second;
    cell = {std::min(cell.since, added.since), std::max(cell.until, added.until),
            std::min(cell.low, added.low),     std::max(cell.high, added.high),
            cell.blocks + added.blocks,        cell.area + added.area};
  }

  void Coarsen() {
    absl::flat_hash_set<uint64_t> columns;
    absl::flat_hash_set<uint64_t> rows;
    for (const auto& [key, cell] : cells_) {
      columns.insert(key.first);
      rows.insert(key.second);
    }
    ++(columns.size() > rows.size() ? tick_shift_ : address_shift_);
    for (const auto& [key, cell] : std::exchange(cells_, {})) Merge(cell);
  }

  Cells cells_;
  int tick_shift_ = 0;
  int address_shift_ = 12;
};

// Levels over time. A point stands for the `stride_` ticks from its own, and has their highest.
class Timeline {
 public:
  void Add(const Moment& now, uint64_t resident) {
    if (count_++ % stride_ == 0) {
      if (points_.size() == kMaxPoints) Halve();
      points_.push_back({now.tick, now.time, now.levels.live, now.levels.held, resident});
    }
    points_.back().Raise({.live = now.levels.live, .held = now.levels.held, .resident = resident});
  }

  std::vector<std::string> Rows() const {
    std::vector<std::string> rows;
    rows.reserve(points_.size());
    for (const Point& point : points_) {
      rows.push_back(Row(point.tick, point.time, point.live, point.held, point.resident));
    }
    return rows;
  }

 private:
  struct Point {
    Tick tick = 0;
    uint64_t time = 0;
    uint64_t live = 0;
    uint64_t held = 0;
    uint64_t resident = 0;  // As last measured, or 0.

    void Raise(const Point& other) {
      live = std::max(live, other.live);
      held = std::max(held, other.held);
      resident = std::max(resident, other.resident);
    }
  };

  void Halve() {
    for (size_t i = 0; i < kMaxPoints / 2; ++i) {
      points_[i] = points_[2 * i];
      points_[i].Raise(points_[2 * i + 1]);
    }
    points_.resize(kMaxPoints / 2);
    stride_ *= 2;
  }

  std::vector<Point> points_;
  uint64_t count_ = 0;
  uint64_t stride_ = 1;
};

// Numbers the texts and frames that the page uses, so that it carries no others.
class Tables {
 public:
  explicit Tables(const Names& names) : names_(names) {}

  size_t Text(TextId id) {
    const auto [entry, is_new] = text_numbers_.try_emplace(id, texts.size());
    if (is_new) texts.push_back(Quoted(names_.text(id)));
    return entry->second;
  }

  size_t Stack(FrameId id) {
    if (const auto known = frame_numbers_.find(id); known != frame_numbers_.end()) {
      return known->second;
    }
    const size_t number = frame_numbers_[id] = frames.size();
    frames.emplace_back();
    const Frame& frame = names_.frame(id);
    std::string row = Row(Stack(frame.caller), Text(frame.file), Text(frame.function), frame.line,
                          Stack(frame.site));
    frames[number] = std::move(row);
    return number;
  }

  std::string Columns(const Label& label) {
    return absl::StrCat(Text(label.tensor), ",", Text(label.type), ",", Text(label.node), ",",
                        Text(label.op), ",", Stack(label.stack), ",", Text(label.module), ",",
                        static_cast<int>(label.role), ",", Text(label.stream));
  }

  std::vector<std::string> texts;
  std::vector<std::string> frames = {"[0,0,0,0,0]"};

 private:
  const Names& names_;
  absl::flat_hash_map<TextId, size_t> text_numbers_;
  absl::flat_hash_map<FrameId, size_t> frame_numbers_ = {{0, 0}};
};

class Gatherer final : public Visitor {
 public:
  explicit Gatherer(const Replay& replay) : replay_(replay), tables_(replay.names()) {
    tables_.Text(0);
  }

  void Begin() override { timeline_.Add(replay_.now(), resident_); }
  void Measured(const ProcessMemory& memory) override { resident_ = memory.resident; }
  void NewPeak() override;
  void Vanish(const Block& block, Change change) override;
  void Held(const Hold& hold, Change) override { hold_starts_[hold.address] = replay_.now().tick; }
  void Dropped(const Hold& hold, Change) override;
  void Visit(const TraceEvent& event) override;

  void WriteJson(const std::string& summary, std::ostream& out);

 private:
  void AddBlock(const Shape& shape) {
    blocks_.Add(shape.area(), shape, [this](const Shape& dropped) { grid_.Add(dropped); });
  }
  std::vector<Shape> TakeBlocks();
  std::vector<std::string> Rows(const std::vector<Shape>& shapes);

  const Replay& replay_;
  Tables tables_;
  Timeline timeline_;
  uint64_t resident_ = 0;
  std::vector<Shape> at_peak_;  // They join `blocks_` if a higher peak comes.
  Heaviest<Shape> blocks_{kMaxBlocks};
  Grid grid_;
  std::multimap<uint64_t, Shape> open_views_;  // By address.
  Heaviest<Shape> views_{kMaxOthers};
  absl::flat_hash_map<uint64_t, Tick> hold_starts_;
  Heaviest<Shape> holds_{kMaxOthers};
  Heaviest<std::pair<Tick, TraceEvent>> notes_{kMaxOthers};
  uint64_t note_count_ = 0;
  uint64_t step_stride_ = 1;
  std::vector<std::pair<Tick, int64_t>> steps_;  // Every `step_stride_`th.
};

void Gatherer::NewPeak() {
  for (const Shape& shape : at_peak_) AddBlock(shape);
  at_peak_.clear();
}

void Gatherer::Vanish(const Block& block, Change change) {
  const Shape shape{block, replay_.now().tick};
  if (block.since <= replay_.peak().tick) {
    at_peak_.push_back(shape);
  } else if (block.since < shape.until) {
    AddBlock(shape);
  }
  if (change == Change::kSplit) return;
  // A trace does not say when a view goes, so it is drawn for as long as its first byte lasts.
  for (auto at = open_views_.lower_bound(block.address);
       at != open_views_.end() && at->first < block.end(); at = open_views_.erase(at)) {
    at->second.until = shape.until;
    views_.Add(at->second.area(), at->second);
  }
}

void Gatherer::Dropped(const Hold& hold, Change) {
  const Tick since = hold_starts_.extract(hold.address).mapped();
  const Shape shape{
      {.address = hold.address, .bytes = hold.bytes, .place = hold.place, .since = since},
      replay_.now().tick};
  holds_.Add(shape.area(), shape);
}

void Gatherer::Visit(const TraceEvent& event) {
  const Tick tick = replay_.now().tick;
  timeline_.Add(replay_.now(), resident_);
  if (event.Is(EventKind::kStepBegin) && (replay_.steps() - 1) % step_stride_ == 0) {
    if (steps_.size() == kMaxOthers) {
      for (size_t i = 0; i < kMaxOthers / 2; ++i) steps_[i] = steps_[2 * i];
      steps_.resize(kMaxOthers / 2);
      step_stride_ *= 2;
    }
    steps_.emplace_back(tick, event.step);
  } else if (event.Is(EventKind::kCopy) || event.Is(EventKind::kForwardRefused) ||
             event.tag == Tag::kFailure) {
    ++note_count_;
    notes_.Add(event.tag == Tag::kFailure ? HUGE_VAL : static_cast<double>(event.bytes),
               {tick, event});
  } else if (event.Is(EventKind::kSlice) || event.Is(EventKind::kJoin)) {
    bool is_live = false;  // A view of a feed or a constant is not on the map.
    replay_.ForEachBlock(event.address, 1, [&](const Block&) { is_live = true; });
    if (!is_live || open_views_.size() >= kMaxOthers) return;
    const Block view{event.address, event.bytes, event.label, event.place, event.step, tick, tick};
    open_views_.emplace(event.address,
                        Shape{view, tick, event.source_tensor, event.Is(EventKind::kJoin)});
  }
}

// What is live at the peak is chosen by size, and the rest by size and lifetime.
std::vector<Shape> Gatherer::TakeBlocks() {
  const auto add_block = [this](const Shape& shape) { AddBlock(shape); };
  Heaviest<Shape> largest(kMaxPeakBlocks);
  for (const Shape& shape : at_peak_) {
    largest.Add(static_cast<double>(shape.block.bytes), shape, add_block);
  }
  std::vector<Shape> shapes = largest.Take(add_block);
  const std::vector<Shape> rest = blocks_.Take([this](const Shape& shape) { grid_.Add(shape); });
  shapes.insert(shapes.end(), rest.begin(), rest.end());
  return shapes;
}

std::vector<std::string> Gatherer::Rows(const std::vector<Shape>& shapes) {
  std::vector<std::string> rows;
  rows.reserve(shapes.size());
  for (const auto& [block, until, source, is_join] : shapes) {
    rows.push_back(Row(tables_.Columns(block.label), block.since, until, block.address, block.bytes,
                       static_cast<int>(block.place), block.step, block.born, block.backing,
                       block.backing_bytes, tables_.Text(source), static_cast<int>(is_join)));
  }
  return rows;
}

// report.js names the columns.
void Gatherer::WriteJson(const std::string& summary, std::ostream& out) {
  const auto write = [&](const char* key, const std::vector<std::string>& rows) {
    out << ",\n\"" << key << "\":[" << absl::StrJoin(rows, ",") << ']';
  };
  const Moment& peak = replay_.peak();
  out << R"({"summary":)" << absl::StrReplaceAll(summary, {{"<", "\\u003c"}}) << R"(,"noteCount":)"
      << note_count_ << R"(,"peak":)"
      << Row(peak.tick, peak.time, peak.levels.live, peak.levels.held) << R"(,"end":)"
      << Row(replay_.now().tick, replay_.now().time);
  write("points", timeline_.Rows());
  write("blocks", Rows(TakeBlocks()));
  write("views", Rows(views_.Take()));
  write("holds", Rows(holds_.Take()));
  std::vector<std::string> rows;
  for (const auto& [key, cell] : grid_.cells()) {
    rows.push_back(
        Row(cell.since, cell.until, cell.low, cell.high - cell.low, cell.blocks, cell.area));
  }
  std::ranges::sort(rows);  // The same trace gives the same page.
  write("cells", std::exchange(rows, {}));
  for (const auto& [tick, event] : notes_.Take()) {
    const int kind = event.Is(EventKind::kCopy) ? 0 : event.tag == Tag::kFailure ? 2 : 1;
    rows.push_back(Row(tables_.Columns(event.label), tick, kind, event.address, event.bytes,
                       event.step, event.source, tables_.Text(event.source_tensor),
                       Quoted(Describe(event.reason))));
  }
  write("notes", std::exchange(rows, {}));
  for (const auto& [tick, step] : steps_) rows.push_back(Row(tick, step));
  write("steps", rows);
  write("frames", tables_.frames);
  write("texts", tables_.texts);
  out << '}';
}

}  // namespace

absl::Status WriteReport(std::span<Replay> replays, std::ostream& out) {
  out << kReportHtml << R"(<script id="data" type="application/json">[)";
  for (Replay& replay : replays) {
    Gatherer gatherer(replay);
    ALIQUOT_ASSIGN_OR_RETURN(const std::string summary, SummaryAsJson(replay, gatherer));
    if (&replay != replays.data()) out << ",\n";
    gatherer.WriteJson(summary, out);
  }
  out << "]</script>\n<script>\n" << kReportScript << "</script>\n";
  return absl::OkStatus();
}

}  // namespace aliquot::tools::trace
