// Paged attention's loop over one item: tile by tile and head by head, scores, weights, values.

#include "cpu/kernels/attention_rows.h"
#include "cpu/kernels/entry_points.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

using detail::AttentionSchedule;
using detail::kPackedTileKeys;
using detail::kStreamedTileKeys;

// Rows that go through both products together. Their scores take 12 KiB, beside a panel's 16 in level 1.
constexpr int kBlockRows = 8 * kTileRows;

struct Scratch {
  Scratch(const AttentionProblem& p, const AttentionSchedule& schedule, Arena& arena) {
    const int64_t key_channels = padded(p.keys.channels);
    const int64_t value_channels = padded(p.values.channels);
    const int64_t packed_keys = schedule.any_packed ? kPackedTileKeys : 0;
    rows = arena.take<Row>(schedule.max_rows);
    queries = arena.take<float>(schedule.max_rows * key_channels);
    outputs = arena.take<float>(schedule.max_rows * value_channels);
    scores = arena.take<float>(int64_t{kBlockRows} * kPackedTileKeys);
    key_panels = arena.take<float>(packed_keys * key_channels);
    value_panels = arena.take<float>(packed_keys * round_up(value_channels, kPanelWidth));
    staging = arena.take<std::byte>(kMaxTileKeys * std::max(+key_channels, +value_channels) * 4 + kVectorBytes);
  }

  Row* rows;
  float* queries;
  float* outputs;
  float* scores;
  float* key_panels;
  float* value_panels;
  std::byte* staging;  // keys are done with before values are staged
};

// A hidden key has weight 0, but 0 x NaN is NaN. An item whose result is not finite is therefore run
// again with this: the product sees zeros for each value that is not finite, and the value itself is
// added only to the rows that give it weight. The other rows get the bits they would get without it.
class Quarantine {
 public:
  TileRows set_aside(const TileRows& values, int width, DType dtype) {
    alignas(kCacheLine) static constexpr float kZeros[detail::kMaxHeadSize] = {};
    count_ = 0;
    dtype_ = dtype;
    channels_ = values.blocks * kBlock;
    for (int lane = 0; lane < width; ++lane) {
      table_[lane] = values.rows[lane] + values.offset;
      if (all_finite(convert(table_[lane]), channels_)) continue;
      if (lane < values.count) held_[count_++] = {lane, table_[lane]};
      table_[lane] = reinterpret_cast<const std::byte*>(kZeros);
    }
    return {table_, 0, values.count, values.blocks};
  }

  template <class Dot>
  void add_back(Matrix weights, int rows, Matrix outputs, bool even_odd) {
    for (const Held* held = held_; held != held_ + count_; ++held) {
      float* value = convert(held->row);
      if (even_odd) to_even_odd(value, channels_);
      for (int r = 0; r < rows; ++r) {
        const float weight = Dot::operand(weights.row(r), held->lane);
        for (int c = 0; weight != 0 && c < channels_; c += kLanes) {
          store(outputs.row(r) + c, fma(splat(weight), load(value + c), load(outputs.row(r) + c)));
        }
      }
    }
  }

 private:
  struct Held {
    int lane;
    const std::byte* row;
  };

  float* convert(const std::byte* row) {
    load_row(row, dtype_, size_of(dtype_), channels_, buffer_.values);
    return buffer_.values;
  }

  FloatRow buffer_;
  const std::byte* table_[kMaxTileKeys];
  Held held_[kMaxTileKeys];
  int count_ = 0;
  int channels_ = 0;
  DType dtype_ = DType::kFloat32;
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
        keys_(problem.keys, scratch.staging),
        values_(problem.values, scratch.staging) {}

  void run(float* states) {
    load_queries<Dot>(p_, item_, key_format_.keys_even_odd, all_);
    attend(nullptr);
    if (!all_finite(all_.outputs.data, output_floats())) {
      Quarantine quarantine;
      attend(&quarantine);
    }
    finish_rows(p_, item_, value_format_.values_even_odd, all_, states);
  }

 private:
  int64_t row_count() const { return item_.kv_heads.size() * head_rows_; }
  int64_t output_floats() const { return row_count() * all_.outputs.stride; }
  ItemRows rows_from(int64_t first) const {
    return {all_.rows + first, all_.queries.at(first, 0), all_.outputs.at(first, 0)};
  }

  void attend(Quarantine* quarantine) {
    quarantine_ = quarantine;
    __builtin_memset(all_.outputs.data, 0, output_floats() * sizeof(float));
    for (Row* row = all_.rows; row != all_.rows + row_count(); ++row) {
      row->sum = row->zero_sum = Vec{};
      row->max = kNoMaximum;
    }
    const auto passes = static_cast<int>(item_.packed ? 1 : ceil_div(head_rows_, kStreamRows));
    TileWalk walk(p_, item_, item_.packed ? kPackedTileKeys : kStreamedTileKeys, Prefetcher::kFullRate / passes);
    while (const Tile* tile = walk.next()) {
      keys_.locate(*tile);
      values_.locate(*tile);
      for (int64_t head = item_.kv_heads.begin; head < item_.kv_heads.end; ++head) {
        terms_.load(p_, *tile, head);
        const ItemRows rows = rows_from((head - item_.kv_heads.begin) * head_rows_);
        if (item_.packed) {
          attend_packed(*tile, head, rows, walk.prefetcher());
        } else {
          attend_streamed(*tile, head, rows, walk.prefetcher());
        }
      }
    }
  }

  TileRows value_rows(const Tile& tile, int64_t head) {
    const TileRows values = values_.rows(head);
    return quarantine_ != nullptr ? quarantine_->set_aside(values, tile.width, p_.values.rows.dtype) : values;
  }

  void end_quarantine(Matrix weights, int rows, Matrix outputs) {
    if (quarantine_ != nullptr) quarantine_->add_back<Dot>(weights, rows, outputs, value_format_.values_even_odd);
  }

  void attend_streamed(const Tile& tile, int64_t head, const ItemRows& rows, Prefetcher& prefetcher) {
    const Matrix scores{scratch_.scores, kStreamedTileKeys};
    key_format_.score(rows.queries, head_rows_, keys_.rows(head), scores, prefetcher);
    ScoreStep<Dot, kStreamedTileKeys>(p_, tile, terms_).apply(rows.rows, head_rows_, scores, rows.outputs, gains_);
    value_format_.weigh(scores, head_rows_, value_rows(tile, head), {rows.outputs, true, gains_}, prefetcher);
    end_quarantine(scores, head_rows_, rows.outputs);
  }

  void attend_packed(const Tile& tile, int64_t head, const ItemRows& rows, Prefetcher& prefetcher) {
    constexpr int kValueWords = kPackedTileKeys / Dot::kDepth;
    const auto query_words = static_cast<int>(rows.queries.stride);
    const auto value_vectors = static_cast<int>(rows.outputs.stride / kLanes);
    const Matrix scores{scratch_.scores, kPackedTileKeys};
    key_format_.pack_keys(keys_.rows(head), scratch_.key_panels);
    value_format_.pack_values(value_rows(tile, head), kValueWords, scratch_.value_panels);
    for (int first = 0; first < head_rows_; first += kBlockRows) {
      const int count = std::min(+kBlockRows, head_rows_ - first);
      const int keys = keys_needed(tile, rows.rows + first, count);
      if (keys == 0) continue;
      const Matrix outputs = rows.outputs.at(first, 0);
      multiply_packed<Dot>(rows.queries.at(first, 0), count, scratch_.key_panels, query_words, query_words,
                           padded(keys) / kLanes, {scores}, prefetcher);
      ScoreStep<Dot, kPackedTileKeys>(p_, tile, terms_).apply(rows.rows + first, count, scores, outputs, gains_);
      multiply_packed<Dot>(scores, count, scratch_.value_panels, kValueWords, key_words<Dot>(keys),
                           value_vectors, {outputs, true, gains_}, prefetcher);
      end_quarantine(scores, count, outputs);
    }
  }

  // How many of the tile's leading lanes cover all that these rows can see.
  static int keys_needed(const Tile& tile, const Row* rows, int count) {
    const Range keys{tile.first_key, tile.first_key + tile.end};
    int64_t end = keys.begin;
    for (int r = count - 1; r >= 0 && end < keys.end; --r) end = std::max(+end, rows[r].keys.intersect(keys).end);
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
  Quarantine* quarantine_ = nullptr;
  float gains_[kBlockRows];
};

}  // namespace

size_t attention_scratch_bytes(const AttentionProblem& problem, const AttentionSchedule& schedule) {
  Arena counter;
  const Scratch counted(problem, schedule, counter);
  return counter.used();
}

void run_attention(const AttentionProblem& problem, const AttentionSchedule& schedule, const Task& task) {
  auto* states = reinterpret_cast<float*>(task.shared);
  if (task.phase == 1) return merge_parts(problem, schedule.merge[task.item], states);
  Arena arena(task.scratch);
  const Scratch scratch(problem, schedule, arena);
  const AttentionItem& item = schedule.attend[task.item];
  if (problem.query.dtype == DType::kInt8) return ItemRun<IntegerDot>(problem, item, scratch).run(states);
#ifdef ATTNKIT_DOT_INSTRUCTIONS
  if (problem.query.dtype == DType::kBFloat16) return ItemRun<Bf16Dot>(problem, item, scratch).run(states);
#endif
  ItemRun<FloatDot>(problem, item, scratch).run(states);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
