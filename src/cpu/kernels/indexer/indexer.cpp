// The indexer's loop over one item. It scores each tile on attention's matrix product, bounds the rounding
// error of those scores, and offers them to each token's shortlist.

#include <new>

#include "cpu/kernels/attention/prefetch_planner.h"
#include "cpu/kernels/attention/rows.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/indexer/exact_scores.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

using detail::IndexerProblem;
using detail::IndexerSchedule;

constexpr int kTileVectors = kTileKeys / kLanes;

// A token's score for a key is off by at most relative * |key| + absolute.
struct ErrorBound {
  float relative;
  float absolute;
};

struct Scratch {
  Scratch(const IndexerProblem& p, const IndexerSchedule& schedule, Arena& arena) {
    const int64_t max_rows = schedule.max_tokens * p.group;
    const int64_t channels = padded(p.keys.channels);
    rows = arena.take<Row>(max_rows);
    queries = arena.take<float>(max_rows * channels);
    weights = arena.take<float>(max_rows);
    dots = arena.take<float>(int64_t{kBlockRows} * kTileKeys);
    panels = arena.take<float>(kTileKeys * channels);
    staging = arena.take<std::byte>(kTileKeys * channels * size_of(p.keys.rows.dtype));
    bounds = arena.take<ErrorBound>(schedule.max_tokens);
    shortlists = arena.take<Shortlist>(schedule.max_tokens);
    lists = arena.take<std::byte>(schedule.max_tokens * schedule.list_bytes());
    spare = arena.take<Candidate>(schedule.list_capacity);
    exact = arena.take<double>(ExactScores::doubles_needed(p));
  }

  Row* rows;
  float* queries;
  float* weights;
  float* dots;
  float* panels;
  std::byte* staging;
  ErrorBound* bounds;
  Shortlist* shortlists;
  std::byte* lists;
  Candidate* spare;
  double* exact;
};

int64_t first_token(const IndexerProblem& p, const AttentionItem& item) {
  return item.history.tokens.begin + item.rows.begin / p.group;
}

template <class Dot>
class IndexerRun {
 public:
  IndexerRun(const IndexerProblem& problem, const AttentionItem& item, const Scratch& scratch)
      : p_(problem),
        item_(item),
        scratch_(scratch),
        format_(cache_format<Dot>(problem.keys.rows.dtype)),
        queries_{scratch.queries, padded(problem.keys.channels) / Dot::kDepth},
        first_token_(first_token(problem, item)),
        exact_(problem, item, scratch.exact) {}

  void run(const IndexerSchedule& schedule, std::byte* shared) {
    const int64_t tokens = item_.rows.size() / p_.group;
    load_queries<Dot>(p_, item_, format_.key_order, {scratch_.rows, queries_, {}});
    for (int64_t t = 0; t < tokens; ++t) {
      std::byte* list = item_.parts == 1 ? scratch_.lists + t * schedule.list_bytes()
                                         : shared + (item_.first_state + t * item_.parts + item_.part) *
                                                        schedule.list_bytes();
      new (scratch_.shortlists + t) Shortlist(list, scratch_.spare, schedule.list_capacity, p_.top_k);
      load_weights_and_bound(t);
    }
    TileSource keys(p_.keys, scratch_.staging);
    Lookahead lookahead(p_, item_, Dot::kDepth);
    TileWalk walk(p_, item_);
    while (const Tile* tile = walk.next()) {
      keys.locate(*tile);
      lookahead.before_tile(walk.following());
      format_.pack_keys(keys.rows(item_.kv_heads, 0, kTileKeys), scratch_.panels);
      score_tile(*tile, lookahead.prefetcher());
    }
    for (int64_t t = 0; item_.parts == 1 && t < tokens; ++t) {
      const int64_t token = first_token_ + t;
      scratch_.shortlists[t].finish(p_, token, item_.kv_heads.begin, exact_.for_token(token));
    }
  }

 private:
  // A sum of n terms in fp32 is off by at most n * 2^-24 of the sum of their magnitudes, which for a dot
  // product is at most |q| |k|. This allows twice that, which covers BFDOT's rounding to odd, and also the
  // rounding of a query to whole numbers and anything flushed to zero.
  void load_weights_and_bound(int64_t t) {
    constexpr double kFlushed = 0x1p-100;
    const int channels = p_.keys.channels;
    const double rounding = static_cast<double>(channels + p_.group + 8) * 0x1p-23;
    const double fixed_point = Dot::kIsInteger ? 0.6 * __builtin_sqrt(channels) : 0;
    double relative = 0;
    double absolute = kFlushed;
    for (int64_t member = 0; member < p_.group; ++member) {
      const int64_t row = t * p_.group + member;
      scratch_.weights[row] = p_.weights.number(first_token_ + t, item_.kv_heads.begin * p_.group + member);
      double squares = 0;
      for (int c = 0; c < padded(channels); ++c) {
        const double operand = Dot::operand(queries_.row(row), c);
        squares += operand * operand;
      }
      // So large a query could overflow a product to -inf, which the relu would then hide.
      const double length = squares < 1e36 ? __builtin_sqrt(squares) : __builtin_inf();
      const double weight = __builtin_fabs(scratch_.weights[row]);
      relative += weight * (__builtin_fabs(scratch_.rows[row].dot_scale) * (rounding * length + fixed_point) +
                            kFlushed);
      absolute += weight * kFlushed;
    }
    scratch_.bounds[t] = {static_cast<float>(relative + kFlushed), static_cast<float>(absolute)};
  }

  [[gnu::flatten]] void score_tile(const Tile& tile, Prefetcher& prefetcher) {
    const int vectors = padded(tile.end) / kLanes;
    const auto words = static_cast<int>(queries_.stride);
    const bool scaled = p_.keys.scale.per_token();
    float key_length = longest_column<Dot>(scratch_.panels, words, vectors);
    if (scaled) {
      tile.load_per_slot(p_.keys.scale.values, item_.kv_heads.begin, key_scales_);
      key_length *= largest_magnitude(key_scales_, tile.end);
    }
    const Matrix dots{scratch_.dots, kTileKeys};
    alignas(kCacheLine) float totals[kTileKeys] = {};
    for (int64_t first = 0, token = 0; first < item_.rows.size(); first += kBlockRows) {
      const int64_t end = std::min(first + kBlockRows, item_.rows.size());
      multiply_packed<Dot>(queries_.at(first, 0), static_cast<int>(end - first), scratch_.panels, words,
                           words, vectors, {dots}, prefetcher);
      for (int64_t row = first; row < end;) {
        const int64_t token_end = (token + 1) * p_.group;
        const Range heads{row, std::min(+end, +token_end)};
        add_heads(heads, dots.at(row - first, 0), scaled, totals);
        row = heads.end;
        if (row < token_end) break;
        offer(token++, tile, totals, key_length);
        __builtin_memset(totals, 0, sizeof totals);
      }
    }
  }

  void add_heads(Range rows, Matrix dots, bool scaled, float* totals) const {
    Vec sums[kTileVectors];
    unroll<kTileVectors>([&](auto v) { sums[v] = load(totals + v * kLanes); });
    for (int64_t row = rows.begin; row < rows.end; ++row, dots = dots.at(1, 0)) {
      const Vec weight = splat(scratch_.weights[row]);
      const Vec dot_scale = splat(scratch_.rows[row].dot_scale);
      unroll<kTileVectors>([&](auto v) {
        Vec dot = load(dots.data + v * kLanes);
        if (Dot::kIsInteger) dot *= dot_scale;
        if (Dot::kIsInteger && scaled) dot *= load(key_scales_ + v * kLanes);
        // An overflow must stay in sight, which dot * 0 sees to.
        sums[v] = fma(weight, max(Dot::kIsInteger ? dot * 0.0F : Vec{}, dot), sums[v]);
      });
    }
    unroll<kTileVectors>([&](auto v) { store(totals + v * kLanes, sums[v]); });
  }

  void offer(int64_t t, const Tile& tile, const float* scores, float key_length) {
    const Range keys =
        scratch_.rows[t * p_.group].keys.intersect({tile.first_key, tile.first_key + tile.end});
    if (keys.empty()) return;
    const float error = scratch_.bounds[t].relative * key_length + scratch_.bounds[t].absolute;
    scratch_.shortlists[t].offer(scores + (keys.begin - tile.first_key), keys, error,
                                 exact_.for_token(first_token_ + t));
  }

  const IndexerProblem& p_;
  const AttentionItem& item_;
  const Scratch& scratch_;
  const CacheFormat& format_;
  Matrix queries_;
  int64_t first_token_;
  ExactScores exact_;
  float key_scales_[kTileKeys + kLanes] = {};
};

void merge_lists(const IndexerProblem& p, const IndexerSchedule& schedule, const AttentionItem& item,
                 const Scratch& scratch, const std::byte* shared) {
  ExactScores exact(p, item, scratch.exact);
  const Rescorer rescorer = exact.for_token(first_token(p, item));
  Shortlist shortlist(scratch.lists, scratch.spare, schedule.list_capacity, p.top_k);
  for (int64_t part = 0; part < item.parts; ++part) {
    shortlist.merge(shared + (item.first_state + part) * schedule.list_bytes(), rescorer);
  }
  shortlist.finish(p, first_token(p, item), item.kv_heads.begin, rescorer);
}

}  // namespace

void reserve_indexer(const IndexerProblem& problem, IndexerSchedule& schedule) {
  Arena counter;
  const Scratch counted(problem, schedule, counter);
  schedule.scratch_bytes = counter.used();
}

void run_indexer(const IndexerProblem& problem, const IndexerSchedule& schedule, const Task& task) {
  Arena arena(task.scratch);
  const Scratch scratch(problem, schedule, arena);
  if (task.phase == 1) return merge_lists(problem, schedule, schedule.merge[task.item], scratch, task.shared);
  const AttentionItem& item = schedule.score[task.item];
  const DType dtype = problem.keys.rows.dtype;
  if (dtype == DType::kInt8) return IndexerRun<IntegerDot>(problem, item, scratch).run(schedule, task.shared);
#ifdef ATTNKIT_BF16_DOT
  if (dtype == DType::kBFloat16)
    return IndexerRun<Bf16Dot>(problem, item, scratch).run(schedule, task.shared);
#endif
  IndexerRun<FloatDot>(problem, item, scratch).run(schedule, task.shared);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
