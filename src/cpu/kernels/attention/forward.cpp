// Paged attention's loop over one item: tile by tile and head by head, scores, weights, values.

#include "cpu/kernels/attention/mask_skipper.h"
#include "cpu/kernels/attention/non_finite_fallback.h"
#include "cpu/kernels/attention/prefetch_planner.h"
#include "cpu/kernels/attention/rows.h"
#include "cpu/kernels/entry_points.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

using detail::AttentionSchedule;

struct Scratch {
  Scratch(const AttentionProblem& p, const AttentionSchedule& schedule, Arena& arena) {
    const int64_t key_channels = padded(p.keys.channels);
    const int64_t value_channels = padded(p.values.channels);
    const int64_t packed_keys = schedule.any_packed ? kTileKeys : 0;
    rows = arena.take<Row>(schedule.max_rows);
    queries = arena.take<float>(schedule.max_rows * key_channels);
    outputs = arena.take<float>(schedule.max_rows * value_channels);
    scores = arena.take<float>(schedule.max_rows * kTileKeys);
    gains = arena.take<float>(schedule.max_rows);
    key_panels = arena.take<float>(packed_keys * key_channels);
    value_panels = arena.take<float>(packed_keys * round_up(value_channels, kPanelWidth));
    staged_keys = arena.take<std::byte>(kTileKeys * key_channels * size_of(p.keys.rows.dtype));
    staged_values = arena.take<std::byte>(kTileKeys * value_channels * size_of(p.values.rows.dtype));
  }

  Row* rows;
  float* queries;
  float* outputs;
  float* scores;
  float* gains;
  float* key_panels;
  float* value_panels;
  std::byte* staged_keys;
  std::byte* staged_values;
};

template <class Dot>
class ItemRun {
 public:
  ItemRun(const AttentionProblem& problem, const AttentionItem& item, const Scratch& scratch)
      : p_(problem),
        item_(item),
        scratch_(scratch),
        key_format_(cache_format<Dot>(problem.keys.rows.dtype)),
        value_format_(cache_format<Dot>(problem.values.rows.dtype)),
        all_{scratch.rows,
             {scratch.queries, padded(problem.keys.channels) / Dot::kDepth},
             {scratch.outputs, padded(problem.values.channels)}},
        head_rows_(static_cast<int>(item.rows.size())),
        keys_(problem.keys, scratch.staged_keys),
        values_(problem.values, scratch.staged_values),
        lookahead_(problem, item, Dot::kDepth) {}

  void run(float* states) {
    load_queries<Dot>(p_, item_, key_format_.key_order, all_);
    attend(nullptr);
    if (!all_finite(all_.outputs.data, output_floats())) {
      Quarantine quarantine(p_.values.rows.dtype, value_format_.value_order);
      attend(&quarantine);
    }
    finish_rows(p_, item_, value_format_.value_order, all_, states);
  }

 private:
  int64_t row_count() const { return item_.kv_heads.size() * head_rows_; }
  int64_t output_floats() const { return row_count() * all_.outputs.stride; }
  int64_t first_row(int64_t head) const { return (head - item_.kv_heads.begin) * head_rows_; }

  void attend(Quarantine* quarantine) {
    quarantine_ = quarantine;
    __builtin_memset(all_.outputs.data, 0, output_floats() * sizeof(float));
    for (Row* row = all_.rows; row != all_.rows + row_count(); ++row) {
      row->sum = row->zero_sum = Vec{};
      row->max = kNoMaximum;
    }
    TileWalk walk(p_, item_);
    while (const Tile* tile = walk.next()) {
      keys_.locate(*tile);
      values_.locate(*tile);
      lookahead_.before_tile(walk.following());
      if (item_.packed) {
        for (int64_t head = item_.kv_heads.begin; head < item_.kv_heads.end; ++head)
          attend_packed(*tile, head);
      } else {
        attend_streamed(*tile, walk.following());
      }
    }
  }

  TileRows value_rows(Range heads, int first_lane, int lanes) {
    const TileRows values = values_.rows(heads, first_lane, lanes);
    return quarantine_ != nullptr ? quarantine_->set_aside(values, lanes) : values;
  }

  // Calls body(heads, their first row) for all the item's heads at once, or one by one.
  template <class Body>
  void for_heads(bool at_once, Body body) const {
    const int64_t step = at_once ? item_.kv_heads.size() : 1;
    for (int64_t head = item_.kv_heads.begin; head < item_.kv_heads.end; head += step) {
      body(Range{head, head + step}, first_row(head));
    }
  }

  void attend_streamed(const Tile& tile, const Tile& following) {
    const Matrix scores{scratch_.scores, kTileKeys};
    Prefetcher& prefetcher = lookahead_.prefetcher();
    for (int piece = 0; piece < tile.pieces(); ++piece) {
      const int lane = tile.piece_lane(piece);
      lookahead_.before_piece(tile, piece, following);
      for_heads(keys_.in_place(), [&](Range heads, int64_t row) {
        key_format_.score(all_.queries.at(row, 0), head_rows_, keys_.rows(heads, lane, kPieceKeys),
                          scores.row(row) + lane, prefetcher);
      });
    }
    for_heads(false, [&](Range heads, int64_t row) {
      terms_.load(p_, tile, heads.begin);
      ScoreStep<Dot>(p_, tile, terms_)
          .apply(all_.rows + row, head_rows_, scores.at(row, 0), all_.outputs.at(row, 0),
                 scratch_.gains + row);
    });
    for (int piece = 0; piece < tile.pieces(); ++piece) {
      const int lane = tile.piece_lane(piece);
      lookahead_.before_piece(tile, tile.pieces() + piece, following);
      for_heads(values_.in_place() && quarantine_ == nullptr, [&](Range heads, int64_t row) {
        const Matrix weights = scores.at(row, lane / Dot::kDepth);
        const Matrix outputs = all_.outputs.at(row, 0);
        value_format_.weigh(weights.data, scratch_.gains + row, head_rows_,
                            value_rows(heads, lane, kPieceKeys), outputs, prefetcher);
        if (quarantine_ != nullptr) quarantine_->add_back<Dot>(weights, head_rows_, outputs);
      });
    }
  }

  void attend_packed(const Tile& tile, int64_t head) {
    constexpr int kValueWords = kTileKeys / Dot::kDepth;
    const auto query_words = static_cast<int>(all_.queries.stride);
    const auto value_vectors = static_cast<int>(all_.outputs.stride / kLanes);
    const Matrix scores{scratch_.scores, kTileKeys};
    Prefetcher& prefetcher = lookahead_.prefetcher();
    terms_.load(p_, tile, head);
    key_format_.pack_keys(keys_.rows({head, head + 1}, 0, kTileKeys), scratch_.key_panels);
    MaskScreen<Dot> screen(p_, tile, scratch_.key_panels, query_words);
    bool values_packed = false;
    const int64_t end = first_row(head + 1);
    for (int64_t row = first_row(head); row < end; row += kBlockRows) {
      const auto count = static_cast<int>(std::min<int64_t>(kBlockRows, end - row));
      const int keys = keys_needed(tile, all_.rows + row, count);
      if (keys == 0 || (p_.mask && screen.silences(all_.rows + row, count))) continue;
      if (!values_packed) {
        value_format_.pack_values(value_rows({head, head + 1}, 0, kTileKeys), kValueWords,
                                  scratch_.value_panels);
        values_packed = true;
      }
      const Matrix outputs = all_.outputs.at(row, 0);
      multiply_packed<Dot>(all_.queries.at(row, 0), count, scratch_.key_panels, query_words, query_words,
                           padded(keys) / kLanes, {scores}, prefetcher);
      ScoreStep<Dot>(p_, tile, terms_).apply(all_.rows + row, count, scores, outputs, scratch_.gains);
      multiply_packed<Dot>(scores, count, scratch_.value_panels, kValueWords, key_words<Dot>(keys),
                           value_vectors, {outputs, true, scratch_.gains}, prefetcher);
      if (quarantine_ != nullptr) quarantine_->add_back<Dot>(scores, count, outputs);
    }
  }

  // How many of the tile's leading lanes cover all that these rows can see.
  static int keys_needed(const Tile& tile, const Row* rows, int count) {
    const Range keys{tile.first_key, tile.first_key + tile.end};
    int64_t end = keys.begin;
    for (int r = count - 1; r >= 0 && end < keys.end; --r)
      end = std::max(+end, rows[r].keys.intersect(keys).end);
    return static_cast<int>(end - keys.begin);
  }

  KeyTerms terms_;
  const AttentionProblem& p_;
  const AttentionItem& item_;
  const Scratch& scratch_;
  const CacheFormat& key_format_;
  const CacheFormat& value_format_;
  ItemRows all_;
  int head_rows_;
  TileSource keys_;
  TileSource values_;
  Lookahead lookahead_;
  Quarantine* quarantine_ = nullptr;
};

}  // namespace

void reserve_attention(const AttentionProblem& problem, AttentionSchedule& schedule) {
  Arena counter;
  const Scratch counted(problem, schedule, counter);
  schedule.scratch_bytes = counter.used();
}

void run_attention(const AttentionProblem& problem, const AttentionSchedule& schedule, const Task& task) {
  auto* states = reinterpret_cast<float*>(task.shared);
  if (task.phase == 1) return merge_parts(problem, schedule.merge[task.item], states);
  Arena arena(task.scratch);
  const Scratch scratch(problem, schedule, arena);
  const AttentionItem& item = schedule.attend[task.item];
  const auto both_caches_are = [&](DType dtype) {
    return problem.keys.rows.dtype == dtype && problem.values.rows.dtype == dtype;
  };
  if (problem.query.dtype == DType::kInt8) return ItemRun<ByteDot>(problem, item, scratch).run(states);
  // In 16-bit fixed point int8 codes need no conversion to float, and an instruction does twice the products.
  // That has 7 bits to spare for a bf16 query's outlier channels, and too few for an fp16 one's.
  if (both_caches_are(DType::kInt8) && problem.query.dtype == DType::kBFloat16) {
    return ItemRun<IntegerDot>(problem, item, scratch).run(states);
  }
#ifdef ATTNKIT_BF16_DOT
  if (both_caches_are(DType::kBFloat16)) return ItemRun<Bf16Dot>(problem, item, scratch).run(states);
#endif
  ItemRun<FloatDot>(problem, item, scratch).run(states);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
