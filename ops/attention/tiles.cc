// Attention by tiles. A tile is up to 64 queries, each in a lane of its own, which go over the keys
// block by block. Each lane keeps its highest score, the sum of its weights and its result so far,
// and rescales the last two when the first rises, so no more than a block of scores exists.
//
// With many queries a tile has those of one head. Both products then have the queries along their
// columns, so keys and values are read an element at a time, in whatever order they lie. With a few
// queries, as when decoding, a tile has those of many heads, and reads the cache once, in order.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "kernels/attention/loops.h"
#include "ops/attention/problem.h"
#include "ops/prepare/support.h"
#include "ops/quantized/codes.h"
#include "runtime/state/carried_state.h"

namespace aliquot::ops::attention {
namespace {

constexpr int64_t kTileLanes = 64;
constexpr int64_t kFewQueries = 6;
constexpr int64_t kKeysForFew = internal::Past::kRowsTogether;
constexpr int64_t kKeysForMany = 64;
// A key whose score is lower by this much has a weight of exactly zero.
constexpr float kDecisive = 1e30f;

bool HasFewQueries(const Problem& p) { return p.query_count() <= kFewQueries; }

bool Holds(const Condition& condition, const KernelContext& context, int64_t a, int64_t b) {
  const Tensor& first = context.input(condition.a.input);
  if (condition.test <= kFalse) return first.data<bool>()[a] == (condition.test == kTrue);
  const int64_t x = first.data<int64_t>()[a];
  const int64_t y = context.input(condition.b.input).data<int64_t>()[b];
  return condition.test == kLess ? x < y : condition.test == kEqual ? x == y : x <= y;
}

struct Tile {
  int64_t sample, first_head, heads, first_query, queries;

  int64_t size() const { return heads * queries; }
  int64_t head(int64_t lane) const { return first_head + lane / queries; }
  int64_t At(const Strided& operand, int64_t lane) const {
    return operand.At(sample, head(lane), first_query + lane % queries);
  }
};

// Where the parts of a thread's scratch start, in floats.
struct TileScratch {
  explicit TileScratch(const Problem& p) {
    const bool few = HasFewQueries(p);
    const int64_t lanes = std::min(
        kTileLanes, RoundUp<int64_t>(p.query_count() * (few ? p.heads() : 1), simd::kMaxLanes));
    const int64_t keys = few ? kKeysForFew : kKeysForMany;
    const auto take = [&](int64_t floats) {
      return std::exchange(end, end + RoundUp<int64_t>(floats, simd::kMaxLanes));
    };
    queries = take(p.width() * lanes);
    results = take(p.value_width() * lanes);
    scores = take((keys + 1) * lanes);
    bias = take(p.bias.input >= 0 ? keys * lanes : 0);
    top = take(lanes);
    total = take(lanes);
    widened = take(p.gathers() ? keys * std::max(p.width(), p.value_width()) : 0);
    allowed = take(p.conditions.empty() ? 0 : 2 * p.key_count);
  }

  int64_t end = 0;
  int64_t queries, results, scores, bias, top, total, widened, allowed;
};

using Pasts = std::array<const internal::Past*, 2>;  // Of the keys and the values, if in a state.

// One thread's share of a node.
class TileWorker {
 public:
  TileWorker(const Problem& problem, const KernelContext& context, const Pasts& pasts,
             std::byte* scratch)
      : p_(problem),
        context_(context),
        pasts_(pasts),
        few_(HasFewQueries(problem)),
        scratch_(reinterpret_cast<float*>(scratch)),
        at_(problem),
        allowed_(problem.conditions.empty() ? nullptr
                                            : reinterpret_cast<uint64_t*>(scratch_ + at_.allowed)) {
  }

  void Run(const Tile& tile, float* result) {
    const bool same_conditions =
        tile.sample == tile_.sample && tile.first_query == tile_.first_query &&
        tile.size() == tile_.size() && std::ranges::all_of(p_.conditions, [](const Condition& c) {
          return c.a.strides[1] == 0 && c.b.strides[1] == 0;
        });
    tile_ = tile;
    lanes_ = RoundUp<int64_t>(tile.size(), simd::kMaxLanes);
    if (allowed_ != nullptr && !same_conditions) EvaluateConditions();
    LoadQueries();
    // Keys that count for no query are skipped, unless some query turns out to have nothing else.
    const bool skipped = GoOverKeys(/*may_skip=*/allowed_ != nullptr && p_.fill <= -kDecisive);
    const float* top = scratch_ + at_.top;
    if (skipped && std::isfinite(p_.fill) &&
        *std::min_element(top, top + tile.size()) < p_.fill / 2) {
      GoOverKeys(/*may_skip=*/false);
    }
    StoreResults(result);
  }

 private:
  const float* Data(const Strided& operand) const {
    return context_.input(operand.input).data<float>();
  }

  // Clears the bit of each lane and key for which `holds(a, b)` is false, given the offsets.
  template <typename Predicate>
  void Restrict(const Condition& c, const Predicate& holds) {
    std::array<int64_t, kTileLanes> a{}, b{};
    bool alike = true;
    for (int64_t lane = 0; lane < tile_.size(); ++lane) {
      a[lane] = tile_.At(c.a, lane);
      b[lane] = tile_.At(c.b, lane);
      alike &= a[lane] == a[0] && b[lane] == b[0];
    }
    const int64_t lanes = alike ? 1 : tile_.size();
    for (int64_t key = 0; key < p_.key_count; ++key) {
      uint64_t bits = 0;
      for (int64_t lane = 0; lane < lanes; ++lane) {
        bits |= uint64_t{holds(a[lane] + key * c.a.strides[3], b[lane] + key * c.b.strides[3])}
                << lane;
      }
      allowed_[key] &= alike ? 0 - bits : bits;
    }
  }

  void EvaluateConditions() {
    std::fill_n(allowed_, p_.key_count, ~uint64_t{0});
    for (const Condition& c : p_.conditions) {
      const bool* flags = context_.input(c.a.input).data<bool>();
      const int64_t* x = context_.input(c.a.input).data<int64_t>();
      const int64_t* y = context_.input(c.b.input).data<int64_t>();
      if (c.test <= kFalse) {
        Restrict(c,
                 [=, wanted = c.test == kTrue](int64_t a, int64_t) { return flags[a] == wanted; });
      } else {
        Restrict(c, [=, less = c.test != kEqual, equal = c.test != kLess](int64_t a, int64_t b) {
          return x[a] == y[b] ? equal : less && x[a] < y[b];
        });
      }
    }
  }

  // The queries and the results have a row for each lane if there are few, and else a column.
  void LoadQueries() {
    float* const queries = scratch_ + at_.queries;
    const int64_t width = p_.width();
    if (few_) {
      for (int64_t lane = 0; lane < tile_.size(); ++lane) {
        std::copy_n(Data(p_.queries) + tile_.At(p_.queries, lane), width, queries + lane * width);
      }
    } else {
      if (tile_.size() < lanes_) std::fill_n(queries, width * lanes_, 0.0f);
      simd::Transpose(Data(p_.queries) + tile_.At(p_.queries, 0), p_.queries.strides[2], queries,
                      lanes_, tile_.size(), width);
    }
    Scale(queries, width * (few_ ? tile_.size() : lanes_),
          p_.softcap > 0 ? p_.scale / p_.softcap : p_.scale);
  }

  static void Scale(float* x, int64_t count, float factor) {
    simd::Combine(Arithmetic::kMul, x, 1, &factor, 0, x, count);
  }

  // Returns whether it skipped any.
  bool GoOverKeys(bool may_skip) {
    std::fill_n(scratch_ + at_.top, lanes_, std::numeric_limits<float>::lowest());
    std::fill_n(scratch_ + at_.total, lanes_, 0.0f);
    std::fill_n(scratch_ + at_.results, p_.value_width() * lanes_, 0.0f);
    const int64_t block = few_ ? kKeysForFew : kKeysForMany;
    bool skipped = false;
    int64_t base = 0;
    for (const Problem::Part& part : p_.parts) {
      const int64_t length = std::min(part.keys.sizes[2], p_.key_count - base);
      for (int64_t first = 0; first < length; first += block) {
        int64_t count = std::min(block, length - first);
        for (; may_skip && count > 0 && allowed_[base + first + count - 1] == 0; --count) {
          skipped = true;
        }
        if (count == 0) continue;
        const bool more = first + 2 * block <= length;
        Score(part.keys, first, count, more);
        Weigh(base + first, count);
        Accumulate(part.values, first, count, more);
      }
      base += length;
    }
    return skipped;
  }

  // Rows that lie at equal distances.
  struct Stored {
    narrow::Codes first;
    int64_t count, stride;
  };

  Stored StoredFrom(const Strided& operand, int64_t lane, int64_t first) const {
    const int64_t head = tile_.head(lane) / p_.group;
    if (operand.part < 0) {
      return {CodesOf(context_.input(operand.input)) + operand.At(tile_.sample, head, first),
              operand.sizes[2] - first, operand.strides[2]};
    }
    const auto [data, count, stride] = pasts_[operand.input - kPastKeys]->At(first, tile_.sample);
    return {narrow::Codes{operand.dtype, data} + head * operand.strides[1], count, stride};
  }

  struct Floats {
    const float* rows;
    int64_t stride;
  };

  // A lane's keys or values, valid until the next call. Those of 16 bits, and those that lie in
  // several blocks of a past, come through scratch.
  Floats Rows(const Strided& operand, int64_t lane, int64_t first, int64_t count) {
    Stored stored = StoredFrom(operand, lane, first);
    if (operand.dtype == DType::kFloat32 && stored.count >= count) {
      return {reinterpret_cast<const float*>(stored.first.data), stored.stride};
    }
    float* const rows = scratch_ + at_.widened;
    const int64_t width = operand.sizes[3];
    for (int64_t row = 0, own = 0; row < count; ++row, ++own) {
      if (own == stored.count) stored = StoredFrom(operand, lane, first + row), own = 0;
      narrow::Widen(stored.first + own * stored.stride, 0, 1, rows + row * width, width);
    }
    return {rows, width};
  }

  // Calls `visit(lane, lanes, rows, next)` for each run of lanes that share their keys or values.
  // `next` is where their following block starts, if `more` says that a whole one does.
  template <typename Visit>
  void ForEachGroup(const Strided& operand, int64_t first, int64_t count, bool more, Visit visit) {
    for (int64_t lane = 0, lanes = 0; lane < tile_.size(); lane += lanes) {
      lanes =
          std::min((p_.group - tile_.head(lane) % p_.group) * tile_.queries, tile_.size() - lane);
      const bool fetches = more && operand.dtype == DType::kFloat32;
      const std::byte* const next =
          fetches ? StoredFrom(operand, lane, first + kKeysForFew).first.data : nullptr;
      const auto [rows, stride] = Rows(operand, lane, first, count);
      visit(lane,
            loops::FewRows{.lanes = lanes,
                           .count = count,
                           .width = operand.sizes[3],
                           .rows = rows,
                           .stride = stride,
                           .next = next != nullptr ? reinterpret_cast<const float*>(next) : rows,
                           .scores = scratch_ + at_.scores + lane,
                           .score_stride = lanes_});
    }
  }

  // Here and in Accumulate, `more` says that a whole block follows.
  void Score(const Strided& keys, int64_t first, int64_t count, bool more) {
    const float* const queries = scratch_ + at_.queries;
    float* const scores = scratch_ + at_.scores;
    if (!few_) {
      const auto [rows, stride] = Rows(keys, 0, first, count);
      return loops::Multiply(
          {count, p_.width(), lanes_, rows, stride, 1, queries, lanes_, scores, lanes_});
    }
    std::fill_n(scores, count * lanes_, 0.0f);
    ForEachGroup(keys, first, count, more, [&](int64_t lane, const loops::FewRows& rows) {
      loops::ScoreRows(rows, queries + lane * p_.width());
    });
  }

  const float* LoadBias(int64_t first, int64_t count) {
    if (p_.bias.input < 0) return nullptr;
    float* const block = scratch_ + at_.bias;
    const std::array<int64_t, 4>& strides = p_.bias.strides;
    const float* const bias = Data(p_.bias) + first * strides[3];
    if (tile_.size() < lanes_) std::fill_n(block, count * lanes_, 0.0f);
    if (!few_ && strides[3] == 1) {
      simd::Transpose(bias + tile_.At(p_.bias, 0), strides[2], block, lanes_, tile_.size(), count);
      return block;
    }
    for (int64_t lane = 0; lane < tile_.size(); ++lane) {
      const float* const row = bias + tile_.At(p_.bias, lane);
      for (int64_t key = 0; key < count; ++key) block[key * lanes_ + lane] = row[key * strides[3]];
    }
    return block;
  }

  // Turns the scores into weights. The row after them gets the factor for what was summed before.
  void Weigh(int64_t first, int64_t count) {
    float* const scores = scratch_ + at_.scores;
    if (p_.softcap > 0) {
      simd::Activate({Function::kTanh}, scores, scores, count * lanes_);
      Scale(scores, count * lanes_, p_.softcap);
    }
    loops::MaskAndCentre({count, lanes_, scores, allowed_ != nullptr ? allowed_ + first : nullptr,
                          !p_.fill_replaces, p_.fill, LoadBias(first, count), p_.bias_first,
                          scratch_ + at_.top});
    simd::Activate({Function::kExp}, scores, scores, (count + 1) * lanes_);
    const float one = 1;
    loops::Multiply({1, count, lanes_, &one, 0, 0, scores, lanes_, scratch_ + at_.total, 0,
                     scores + count * lanes_});
  }

  void Accumulate(const Strided& values, int64_t first, int64_t count, bool more) {
    const float* const weights = scratch_ + at_.scores;
    const float* const factors = weights + count * lanes_;
    float* const results = scratch_ + at_.results;
    const int64_t width = p_.value_width();
    if (!few_) {
      const auto [rows, stride] = Rows(values, 0, first, count);
      return loops::Multiply(
          {width, count, lanes_, rows, 1, stride, weights, lanes_, results, lanes_, factors});
    }
    ForEachGroup(values, first, count, more, [&](int64_t lane, const loops::FewRows& rows) {
      loops::AddRows(rows, results + lane * width);
    });
  }

  void StoreResults(float* result) {
    const float* const results = scratch_ + at_.results;
    const int64_t width = p_.value_width();
    if (!few_) {
      simd::Transpose(results, lanes_, result + tile_.At(p_.result, 0), p_.result.strides[2], width,
                      tile_.size());
    }
    for (int64_t lane = 0; lane < tile_.size(); ++lane) {
      float* const row = result + tile_.At(p_.result, lane);
      float total = scratch_[at_.total + lane];
      if (p_.sinks.input >= 0) {
        total += std::exp(Data(p_.sinks)[tile_.At(p_.sinks, lane)] - scratch_[at_.top + lane]);
      }
      const float inverse = total > 0 ? 1 / total : std::numeric_limits<float>::quiet_NaN();
      simd::Combine(Arithmetic::kMul, few_ ? results + lane * width : row, 1, &inverse, 0, row,
                    width);
      if (total == 0 && (p_.zero_if_no_key || p_.key_count == 0)) std::fill_n(row, width, 0.0f);
      if (std::isnan(total) && p_.zero_if_undefined) WeighByZero(lane, row);
    }
  }

  // Not simply zeros, since a value that is NaN or infinite must still show.
  void WeighByZero(int64_t lane, float* row) {
    std::fill_n(row, p_.value_width(), 0.0f);
    int64_t left = p_.key_count;
    for (const auto& [keys, values] : p_.parts) {
      for (int64_t key = 0; key < keys.sizes[2] && left > 0; ++key, --left) {
        const float* const value = Rows(values, lane, key, 1).rows;
        for (int64_t i = 0; i < p_.value_width(); ++i) row[i] += 0 * value[i];
      }
    }
  }

  const Problem& p_;
  const KernelContext& context_;
  const Pasts& pasts_;
  const bool few_;
  float* const scratch_;
  const TileScratch at_;
  uint64_t* const allowed_;  // For each key, a bit for each lane. Null without conditions.
  Tile tile_{};
  int64_t lanes_ = 0;  // The tile's size, in whole vectors.
};

}  // namespace

size_t ScratchBytes(const Problem& problem) { return TileScratch(problem).end * sizeof(float); }

absl::Status Attend(const Problem& p, KernelContext& context, float* result) {
  Pasts pasts{};
  for (const Strided* past : {&p.parts[0].keys, &p.parts[0].values}) {
    if (past->part < 0) continue;
    ALIQUOT_ASSIGN_OR_RETURN(
        pasts[past->input - kPastKeys],
        internal::CarriedState::PastOf(context, past->part, context.input(past->input)));
  }
  const int64_t threads = context.threads();
  const int64_t queries = std::min(p.query_count(), kTileLanes);
  const int64_t heads = HasFewQueries(p) ? std::min(kTileLanes / queries,
                                                    CeilDiv(p.heads(), CeilDiv(threads, p.batch())))
                                         : 1;
  const int64_t head_tiles = CeilDiv(p.heads(), heads);
  const int64_t query_tiles = CeilDiv(p.query_count(), queries);
  const int64_t tiles = p.batch() * query_tiles * head_tiles;
  const int64_t workers = std::min(threads, tiles);
  // Under a causal mask tiles differ in cost, so each thread takes the next one that is left.
  std::atomic<int64_t> next = 0;
  const int64_t cost = p.batch() * p.heads() * queries * p.width() * p.key_count / workers;
  ParallelFor(workers, cost, [&](int64_t slot, int64_t /*end*/) {
    TileWorker worker(p, context, pasts, context.scratch().data() + slot * ScratchBytes(p));
    for (int64_t index = next++; index < tiles; index = next++) {
      const int64_t head = index % head_tiles * heads;
      const int64_t query = index / head_tiles % query_tiles * queries;
      worker.Run({index / head_tiles / query_tiles, head, std::min(heads, p.heads() - head), query,
                  std::min(queries, p.query_count() - query)},
                 result);
    }
  });
  return absl::OkStatus();
}

void WriteScores(const Problem& p, Stage stage, KernelContext& context, float* scores) {
  const int64_t length = p.parts[0].keys.sizes[2] + p.parts[1].keys.sizes[2];
  const auto data = [&](const Strided& x) { return context.input(x.input).data<float>(); };
  for (int64_t index = 0; index < p.batch() * p.heads() * p.query_count(); ++index) {
    const Tile one{index / p.query_count() / p.heads(), index / p.query_count() % p.heads(), 1,
                   index % p.query_count(), 1};
    const auto at = [&](const Strided& x, int64_t key) {
      return one.At(x, 0) + key * x.strides[3];
    };
    float* const row = scores + index * length;
    float* next = row;
    for (const auto& [keys, values] : p.parts) {
      if (keys.sizes[2] == 0) continue;
      const float* rows = data(keys) + keys.At(one.sample, one.first_head / p.group, 0);
      loops::ScoreRows({1, keys.sizes[2], p.width(), rows, keys.strides[2], rows, next, 1},
                       data(p.queries) + one.At(p.queries, 0));
      next += keys.sizes[2];
    }
    for (int64_t key = 0; key < length; ++key) {
      float& score = row[key];
      score *= p.scale;
      if (stage >= kCapped && p.softcap > 0) score = p.softcap * std::tanh(score / p.softcap);
      if (stage < kMasked) continue;
      if (key >= p.key_count || !std::ranges::all_of(p.conditions, [&](const Condition& c) {
            return Holds(c, context, at(c.a, key), at(c.b, key));
          })) {
        score = -kInfinity;
      } else if (p.bias.input >= 0) {
        score += data(p.bias)[at(p.bias, key)];
      }
    }
    if (stage != kWeights) continue;
    if (std::count(row, row + length, -kInfinity) == length) {
      std::fill_n(row, length, 0.0f);
    } else {
      simd::Softmax(row, row, length, /*logarithm=*/false);
    }
  }
}

}  // namespace aliquot::ops::attention
