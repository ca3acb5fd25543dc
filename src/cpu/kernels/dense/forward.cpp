// Dense attention's forward pass over one item, head after head. Each tile of keys is loaded once, and all
// the item's panels of rows pass over it.

#include "cpu/kernels/dense/forward.h"

#include "cpu/kernels/dense/panel.h"
#include "cpu/kernels/gemm/tile_fetcher.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Rows that lie an odd number of cache lines apart spread a column over all the sets of level 1.
Matrix take_tile(Arena& arena, int channels) {
  constexpr int kLineFloats = kCacheLine / 4;
  const int64_t stride = (ceil_div(padded(channels), kLineFloats) | 1) * kLineFloats;
  return {arena.take<float>(kTileKeys * stride), stride};
}

template <class Gemm>
class DenseForward {
 public:
  DenseForward(const AttentionProblem& p, int64_t most_rows, Arena& arena)
      : p_(p),
        unmasked_rule_(p.rule.without_mask()),
        // Dropout cancels no offset anyway, and its sums have to include the weights that it drops.
        has_rounded_sums_(kRoundsWeights<Gemm> && !p.rule.dropout),
        output_rows_(p.values.channels + (has_rounded_sums_ ? 1 : 0)),
        query_floats_(round_up(p.keys.channels, std::max(+kLanes, +kKeyAlignment)) * kPanelRows),
        output_floats_(round_up(p.values.channels + 1, kLanes) * kPanelRows),
        tasks_(arena.take<PanelTask>(ceil_div(most_rows, kPanelRows))),
        queries_(arena.take<float>(ceil_div(most_rows, kPanelRows) * query_floats_)),
        outputs_(arena.take<float>(ceil_div(most_rows, kPanelRows) * output_floats_)),
        scores_(arena.take<float>(kTileKeys * kPanelRows)),
        mask_(arena.take<float>(kTileKeys * kPanelRows)),
        key_floats_(take_tile(arena, p.keys.channels)),
        value_floats_(take_tile(arena, p.values.channels + 1)),
        packed_keys_(arena.take<float>(kTileKeys * Gemm::a_words(padded(p.keys.channels)))),
        packed_values_(arena.take<float>(Gemm::a_words(kTileKeys) * padded(p.values.channels + 1))),
        fetcher_(arena) {}

  void run(const AttentionItem& item, float* states) {
    [[maybe_unused]] const typename Gemm::ThreadSetup setup;
    item_ = &item;
    states_ = states;
    panels_ = ceil_div(item.rows.size(), kPanelRows);
    for (int64_t index = 0; index < panels_; ++index) {
      const int64_t first = item.rows.begin + index * kPanelRows;
      tasks_[index].panel.place(item.rows.intersect({first, first + kPanelRows}), p_.group,
                                outputs_ + index * output_floats_);
    }
    const bool heads_differ = p_.rule.alibi_slopes || p_.rule.mask.rows.strides[2] != 0;
    bool knows_keys = false;
    for (DenseHead head(p_, item.kv.sequence, item.kv.tokens, item.kv_heads.begin);
         head.kv_head < item.kv_heads.end; ++head.kv_head) {
      load_queries(head);
      if (!knows_keys) find_keys(head, true);
      const bool is_done = attend(head, false);
      if (!is_done) {
        find_keys(head, false);
        attend(head, true);
      }
      knows_keys = is_done && !heads_differ;
    }
  }

 private:
  static_assert(Gemm::kTile.columns == kPanelRows);
  // Ranges of keys start at multiples of this, so that leaving out hidden keys changes no bit.
  static constexpr int kKeyAlignment = std::max(Panel::kKeyStep, Gemm::kTile.depth);

  struct PanelTask {
    Panel panel;
    PackedB queries;
    bool is_open;  // whether its results are still to be written
  };

  // The tile of keys and values that is loaded, as the As of the two GEMMs.
  struct Tile {
    Range keys;
    Matrix key_rows;
    Matrix value_columns;
    uint64_t non_finite;  // a bit for each key whose value holds elements that were set to 0
  };

  static Range aligned(Range keys) { return {keys.begin / kKeyAlignment * kKeyAlignment, keys.end}; }
  static Range tile_at(int64_t key, Range keys) {
    const int64_t first = key / kTileKeys * kTileKeys;
    return aligned(keys.intersect({first, first + kTileKeys}));
  }

  template <class Body>
  void for_open_panels(Body body) const {
    for (PanelTask* task = tasks_; task != tasks_ + panels_; ++task) {
      if (task->is_open) body(*task);
    }
  }

  void load_queries(const DenseHead& head) {
    for (int64_t index = 0; index < panels_; ++index) {
      PanelTask& task = tasks_[index];
      float* queries = queries_ + index * query_floats_;
      task.panel.load_queries(head, {queries, kPanelRows});
      task.queries = Gemm::pack_b(queries, p_.keys.channels, task.panel.columns());
      task.is_open = true;
    }
  }

  void find_keys(const DenseHead& head, bool trusts_finite_mask) {
    MaskScanner scan(p_.rule.mask, item_->keys);
    for_open_panels([&](PanelTask& task) { task.panel.find_keys(head, scan, trusts_finite_mask); });
  }

  // Returns whether every panel is written. The quick attempt takes a finite mask to hide its keys, and lets
  // a hidden value that is not finite spread as 0 x NaN. A panel for which either may have mattered stays
  // open for the careful one, in which the other rows get the same bits again.
  bool attend(const DenseHead& head, bool is_careful) {
    Range keys;
    for_open_panels([&](PanelTask& task) {
      task.panel.start(head);
      keys = keys.hull(task.panel.keys());
    });
    for (Range tile = tile_at(keys.begin, keys); !tile.empty();) {
      const Range following = tile_at(round_up(tile.end, kTileKeys), keys);
      fetch(head, following, keys);
      attend_tile(head, tile, is_careful);
      tile = following;
    }
    float score_bound = -1;
    bool is_done = true;
    for_open_panels([&](PanelTask& task) {
      Panel& panel = task.panel;
      if (panel.relies_on_finite_mask() && score_bound < 0)
        score_bound = head.score_bound(item_->rows, item_->keys);
      const bool is_proven = !panel.relies_on_finite_mask() || panel.is_proven(score_bound);
      task.is_open = !(panel.finish(head, has_rounded_sums_, item_->splits > 1) && is_proven) && !is_careful;
      if (!task.is_open) panel.write(results(head), p_.values.channels);
      is_done = is_done && !task.is_open;
    });
    return is_done;
  }

  Panel::Results results(const DenseHead& head) const {
    if (item_->splits == 1) {
      return {head.rows(p_.out), head.rows(p_.softmax_max), head.rows(p_.softmax_sum), head.rows(p_.lse)};
    }
    const int channels = p_.values.channels;
    const int64_t floats = partial_state_floats(channels);
    const int64_t rows_before = head.kv_head * item_->kv.tokens.size() * p_.group;
    float* first = states_ + (item_->first_state + rows_before * item_->splits + item_->split) * floats;
    const int64_t row_bytes = item_->splits * floats * 4;
    const auto from = [&](int offset) {
      return View{reinterpret_cast<std::byte*>(first + offset),
                  {p_.group * row_bytes, row_bytes, 4},
                  DType::kFloat32,
                  true};
    };
    return {from(0), from(channels), from(channels + 1), {}};
  }

  // Has the GEMMs prefetch the following tile. After the last come this head's outputs, and the next head.
  void fetch(const DenseHead& head, Range following, Range keys) {
    const auto list_keys = [&](const DenseHead& of, Range tile) {
      fetcher_.will_read(of.keys(tile));
      fetcher_.will_read(of.values(tile));
    };
    const auto list_rows = [&](const DenseHead& of, const View& tensor, int channels) {
      of.for_query_tiles(tensor, item_->rows, channels,
                         [&](const TileView& tile) { fetcher_.will_read(tile); });
    };
    if (!following.empty()) {
      list_keys(head, following);
    } else {
      if (item_->splits == 1) list_rows(head, p_.out, p_.values.channels);
      if (const DenseHead next = head.next(); next.kv_head < item_->kv_heads.end) {
        list_rows(next, p_.query, p_.keys.channels);
        list_keys(next, tile_at(keys.begin, keys));
      }
    }
    fetcher_.start_fetching();
  }

  void attend_tile(const DenseHead& head, Range tile_keys, bool is_careful) {
    Tile tile{};
    for_open_panels([&](PanelTask& task) {
      Panel& panel = task.panel;
      const Range keys = aligned(panel.keys().intersect(tile_keys));
      if (keys.empty() || (panel.reads_mask() && panel.mask_hides(p_.rule.mask, keys))) return;
      if (tile.keys.empty()) tile = load_keys(head, tile_keys, is_careful);
      const auto first = static_cast<int>(keys.begin - tile_keys.begin);
      const auto count = static_cast<int>(keys.size());
      Gemm::multiply(tile.key_rows.at(first, 0), count, task.queries, {{scores_, kPanelRows}},
                     fetcher_.prefetcher());
      const Target outputs{panel.outputs(), panel.has_outputs() || tile.non_finite != 0};
      if (!panel.has_outputs() && outputs.accumulate) clear(outputs.matrix, output_rows_, kPanelRows);
      panel.step(panel.reads_mask() ? p_.rule : unmasked_rule_, keys, scores_, mask_, output_rows_);
      if (tile.non_finite != 0) add_non_finite(head.values(keys), tile.non_finite >> first, panel);
      Gemm::multiply_transposed(Gemm::transposed_from(tile.value_columns, first), output_rows_,
                                Gemm::pack_b(scores_, count, panel.columns()), outputs,
                                fetcher_.prefetcher());
    });
  }

  Tile load_keys(const DenseHead& head, Range keys, bool is_careful) {
    const auto count = static_cast<int>(keys.size());
    const int channels = p_.values.channels;
    load_tile(head.keys(keys), key_floats_);
    load_tile(head.values(keys), value_floats_);
    uint64_t non_finite = 0;
    for (int key = 0; is_careful && key < count; ++key) {
      float* value = value_floats_.row(key);
      if (all_finite(value, channels)) continue;
      non_finite |= uint64_t{1} << key;
      for (int c = 0; c < channels; c += kLanes) {
        store(value + c, abs(load(value + c)) < kInfinity ? load(value + c) : Vec{});
      }
    }
    // One more channel, of ones, makes the PV product add up the weights as it sees them.
    for (int key = 0; has_rounded_sums_ && key < count; ++key) value_floats_.row(key)[channels] = 1;
    return {keys, Gemm::pack_a(key_floats_, count, p_.keys.channels, packed_keys_),
            Gemm::pack_a_transposed(value_floats_, count, output_rows_, packed_values_), non_finite};
  }

  // Adds the elements that were set to 0 to the rows that give them weight. `flags` has a bit for each value.
  void add_non_finite(const TileView& values, uint64_t flags, const Panel& panel) const {
    FloatRow value;
    for (int key = 0; key < values.rows; ++key) {
      if ((flags >> key & 1) == 0) continue;
      load_row(values.row(key), values.dtype, values.channel_stride, values.channels, value.values);
      for (int c = 0; c < values.channels; ++c) {
        for (int r = 0; __builtin_isfinite(value.values[c]) == 0 && r < panel.columns(); r += kLanes) {
          float* output = panel.outputs().row(c) + r;
          store(output,
                load(scores_ + key * kPanelRows + r) != 0 ? load(output) + value.values[c] : load(output));
        }
      }
    }
  }

  const AttentionProblem& p_;
  ScoreRule unmasked_rule_;
  bool has_rounded_sums_;
  int output_rows_;
  int64_t query_floats_;  // of each panel, as are the outputs'
  int64_t output_floats_;
  PanelTask* tasks_;
  float* queries_;
  float* outputs_;
  float* scores_;
  float* mask_;
  Matrix key_floats_;
  Matrix value_floats_;
  float* packed_keys_;
  float* packed_values_;
  TileFetcher fetcher_;
  const AttentionItem* item_ = nullptr;
  float* states_ = nullptr;  // of the KV splits
  int64_t panels_ = 0;
};

}  // namespace

void take_panel_memory(const AttentionProblem& problem, const AttentionSchedule& schedule, Arena& arena) {
  if (schedule.max_panel_rows == 0) return;
  with_training_kernel(operands_for(problem.query.dtype), [&]<class Gemm>(Gemm) {
    const DenseForward<Gemm> counted(problem, schedule.max_panel_rows, arena);
  });
}

void attend_in_panels(const AttentionProblem& problem, const AttentionSchedule& schedule,
                      const AttentionItem& item, Arena& arena, float* states) {
  with_training_kernel(operands_for(problem.query.dtype), [&]<class Gemm>(Gemm) {
    DenseForward<Gemm>(problem, schedule.max_panel_rows, arena).run(item, states);
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
