// Dense attention's backward pass: an item recomputes the scores of some queries and some keys, for a KV head
// and all its query heads.

#include "cpu/kernels/dense/kept_gradients.h"
#include "cpu/kernels/dense/row_terms.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/gemm/tile_gemm.h"
#include "cpu/scalar/mask_planes.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// The fp32 sums of the gradients, and the rows' terms, which last as long.
struct Sums {
  Sums(AttentionGradSchedule::Rows rows, int width, int value_width, Arena& arena)
      : queries{arena.take<float>(rows.queries * width), width},
        terms(arena.take<RowTerms>(rows.queries)),
        keys{arena.take<float>(rows.keys * width), width},
        values{arena.take<float>(rows.keys * value_width), value_width} {}

  Matrix queries;  // a block's rows are [member of the group][token]
  RowTerms* terms;
  Matrix keys;
  Matrix values;
};

class DenseBackward {
 public:
  DenseBackward(const AttentionGradProblem& p, const AttentionGradSchedule& s, Arena& shared, Arena& scratch)
      : p_(p),
        schedule_(s),
        unmasked_rule_(p.rule.without_mask()),
        mask_planes_(shared.take<float>(s.plane_floats)),
        spans_(shared.take<MaskSpan>(s.spans)),
        strip_terms_(shared.take<RowTerms>(s.strip_rows)),
        kept_(s, shared),
        shared_(s.shared_rows, padded(p.keys.channels), padded(p.values.channels), shared),
        own_(s.scratch_rows, padded(p.keys.channels), padded(p.values.channels), scratch),
        gemm_(p.query.dtype, std::max(+p.keys.channels, +p.values.channels), scratch),
        scores_{scratch.take<float>(kTileKeys * kTileKeys), kTileKeys},
        gradients_{scratch.take<float>(kTileKeys * kTileKeys), kTileKeys},
        transposed_keys_(scratch.take<float>(gemm_.packed_floats(p.keys.channels))),
        transposed_values_(scratch.take<float>(gemm_.packed_floats(p.values.channels))),
        packed_keys_(scratch.take<float>(gemm_.packed_floats(p.keys.channels))),
        row_keys_(scratch.take<Range>(s.most_query_rows)) {}

  // A plan also serves calls with another mask or none, whose blocks then scan for themselves.
  void run(const MaskScanItem& item) const {
    const int64_t length = item.keys.size;
    const int64_t first_position = p_.layout.first_position(item.sequence_tokens, length);
    for (int64_t token = item.tokens.begin; p_.heads_share_mask_rows() && token < item.tokens.end; ++token) {
      const Range in_band = p_.rule.visible_keys(length, first_position + token);
      for (int64_t tile = in_band.begin / item.keys.length; tile * item.keys.length < in_band.end; ++tile) {
        spans_[item.first_span + tile * item.sequence_tokens + token] =
            scan_mask_row(p_.rule.mask, p_.rule.mask.rows.at(item.sequence, token), item.keys.tile(tile));
      }
    }
  }

  void run(const AttentionGradItem& item) {
    item_ = &item;
    const bool owns_query_sums = item.along_keys.first && item.along_keys.last;
    query_sums_ = owns_query_sums ? own_.queries : shared_.queries.at(item.first_query_row, 0);
    terms_ = owns_query_sums ? own_.terms : shared_.terms + item.first_query_row;
    gemm_.set_up_and_run([&] {
      for (DenseHead head(p_, item.sequence, item.sequence_tokens, item.kv_heads.begin);
           head.kv_head < item.kv_heads.end; ++head.kv_head) {
        run_head(head);
      }
    });
  }

  void run(const StripItem& item) {
    const GradSequence& sequence = *item.sequence;
    const DenseHead head(p_, sequence.index, sequence.tokens, item.kv_head);
    const Queries queries{item.members.begin, item.tokens};
    kept_.choose_head(item, p_.group);
    gemm_.set_up_and_run([&] {
      if (item.kind == StripItem::Kind::kKeys) return run_strip(head, item);
      if (item.kind == StripItem::Kind::kQueries) return add_up_queries(head, sequence, queries);
      const Range block = sequence.queries.tile(item.tokens.begin / sequence.queries.length);
      find_row_terms(p_, head, queries,
                     strip_terms_ + item.first_row + block.begin * p_.group + first_row(queries, block));
    });
  }

 private:
  // A tile of keys, as the Bs of the GEMMs, and its gradients' sums.
  struct KeyTile {
    Range keys;
    Matrix key_sums, value_sums;
    PackedB key_columns{}, value_columns{}, key_rows{};
  };

  template <class Body>
  void for_query_tiles(Range tokens, Body body) const {
    for_tiles(tokens, [&](Range some) {
      for (int64_t member = 0; member < p_.group; ++member) body(Queries{member, some});
    });
  }

  static TileView tile_of(const DenseHead& head, const View& tensor, const Queries& queries, int channels) {
    return head.query_tile(tensor, queries.tokens, queries.member, channels);
  }
  static int64_t first_row(const Queries& queries, Range block) {
    return queries.member * block.size() + queries.tokens.begin - block.begin;
  }
  int64_t first_row(const Queries& queries) const { return first_row(queries, item_->tokens); }
  bool keeps_gradients() const { return !schedule_.strips.empty(); }
  Matrix query_sums(const Queries& queries) const { return query_sums_.at(first_row(queries), 0); }

  void run_head(const DenseHead& head) {
    if (item_->along_keys.first) {
      for_query_tiles(item_->tokens, [&](const Queries& queries) {
        clear(query_sums(queries), static_cast<int>(queries.tokens.size()), p_.keys.channels);
        find_row_terms(p_, head, queries, terms_ + first_row(queries));
      });
    }
    SeenKeys seen = find_seen_keys(head);
    for_tiles(item_->keys, [&](Range keys) { run_keys(head, seen, keys); });
    if (!item_->along_keys.last) return;
    for_query_tiles(item_->tokens, [&](const Queries& queries) {
      gemm_.write_sums(query_sums(queries), tile_of(head, p_.grad_query, queries, p_.keys.channels));
    });
  }

  SeenKeys find_seen_keys(const DenseHead& head) const {
    const bool is_scanned = item_->first_span >= 0 && p_.heads_share_mask_rows();
    return {head,   item_->tokens, item_->keys, is_scanned ? spans_ + item_->first_span : nullptr,
            terms_, row_keys_};
  }

  // Takes some keys through each of the blocks that hold them, in the blocks' order.
  void run_strip(const DenseHead& head, const StripItem& strip) {
    const GradSequence& sequence = *strip.sequence;
    const int64_t key_block = strip.keys.begin / sequence.keys.length;
    const int64_t start = sequence.order.start({0, 0, key_block}, 0);
    for (int64_t turn = 0, turns = sequence.queries.count(); turn < turns; ++turn) {
      AttentionGradItem block{};
      block.tokens = sequence.queries.tile((start + turn) % turns);
      block.keys = sequence.keys.tile(key_block);
      block.along_tokens = {turn == 0, turn + 1 == turns};
      block.first_span = sequence.span_at(key_block, block.tokens.begin);
      item_ = &block;
      terms_ = strip_terms_ + strip.first_row + block.tokens.begin * p_.group;
      for (int64_t member = 0; member < p_.group; ++member)
        kept_.note({member, block.tokens}, strip.keys.begin, {});
      SeenKeys seen = find_seen_keys(head);
      run_keys(head, seen, strip.keys);
    }
    item_ = nullptr;
  }

  void add_up_queries(const DenseHead& head, const GradSequence& sequence, const Queries& queries) {
    const auto rows = static_cast<int>(queries.tokens.size());
    const int64_t start = sequence.order.start({queries.tokens.begin / sequence.queries.length, 0, 0}, 2);
    const int64_t tiles = ceil_div(head.length, kTileKeys);
    const auto first_key = [&](int64_t turn) {
      return (start * sequence.keys.length / kTileKeys + turn) % tiles * kTileKeys;
    };
    clear(own_.queries, rows, p_.keys.channels);
    for (int64_t turn = 0; turn < tiles; ++turn) {
      const int64_t key = first_key(turn);
      if (const int64_t next = first_key(turn + 1);
          turn + 1 < tiles && kept_.extents(queries, next)[rows - 1].keys > 0) {
        gemm_.will_read(head.keys(Range{next, next + kTileKeys}.intersect({0, head.length})));
        gemm_.will_read(kept_.gradients(queries, next), rows, kTileKeys);
      }
      gemm_.start_fetching();
      const KeptGradients::Extent* extents = kept_.extents(queries, key);
      for (int first = 0, end = 0; first < rows; first = end) {
        const KeptGradients::Extent extent = extents[first];
        while (end < rows && extents[end] == extent) ++end;
        if (extent.keys == 0) continue;
        const PackedB keys = gemm_.pack(head.keys({key, key + extent.packed_keys}));
        gemm_.pv(kept_.gradients(queries, key).at(first, 0), end - first, keys.first_rows(extent.keys),
                 {own_.queries.at(first, 0), true});
      }
    }
    gemm_.write_sums(own_.queries, tile_of(head, p_.grad_query, queries, p_.keys.channels));
  }

  // The keys are packed once, and all the queries that see any of them pass over. Half a tile takes the same
  // queries together as the whole would.
  void run_keys(const DenseHead& head, SeenKeys& seen, Range keys) {
    const Turn turn = item_->along_tokens;
    const Sums& sums = (turn.first && turn.last) || keeps_gradients() ? own_ : shared_;
    const int64_t row = &sums == &own_ ? 0 : item_->first_key_row + keys.begin - item_->keys.begin;
    const int64_t first_key = keys.begin / kTileKeys * kTileKeys;
    const Range whole = Range{first_key, first_key + kTileKeys}.intersect({0, seen.keys().end});
    KeyTile tile{keys.intersect(whole), sums.keys.at(row, 0), sums.values.at(row, 0)};
    if (turn.first) {
      clear(tile.key_sums, static_cast<int>(keys.size()), p_.keys.channels);
      clear(tile.value_sums, static_cast<int>(keys.size()), p_.values.channels);
    }
    const Range seeing = seen.tokens_seeing(whole.intersect(seen.keys()));
    for_query_tiles(seeing, [&](const Queries& queries) {
      const Visibility visible = seen.visibility(queries, whole);
      const Range used = keys.intersect({0, visible.to_any.end});
      if (used.empty()) return;
      if (tile.key_columns.words == nullptr) {
        tile.key_columns = gemm_.pack_transposed(head.keys(tile.keys), transposed_keys_);
        tile.value_columns = gemm_.pack_transposed(head.values(tile.keys), transposed_values_);
        if (!keeps_gradients()) tile.key_rows = gemm_.pack(head.keys(tile.keys), packed_keys_);
      }
      fetch_after(head, seen, queries, seeing, keys);
      differentiate(head, score_block(head, seen, queries, used, visible), queries, tile);
      if (!keeps_gradients()) return;
      kept_.note(queries, keys.begin,
                 {static_cast<uint8_t>(visible.to_any.end - first_key), static_cast<uint8_t>(whole.size())});
    });
    if (!turn.last) return;
    gemm_.write_sums(tile.key_sums, head.key_tile(p_.grad_key, keys, p_.keys.channels));
    gemm_.write_sums(tile.value_sums, head.key_tile(p_.grad_value, keys, p_.values.channels));
  }

  ScoreBlock score_block(const DenseHead& head, const SeenKeys& seen, const Queries& queries, Range keys,
                         const Visibility& visible) const {
    const int64_t token = queries.tokens.begin;
    ScoreBlock block(seen.reads_mask() ? p_.rule : unmasked_rule_, head.rule(token, queries.member),
                     p_.rule.mask.rows.strides[1], static_cast<int>(queries.tokens.size()), keys, visible,
                     static_cast<int>(round_up(keys.size(), kLanes)));
    block.first_row_number = head.row_number(token, queries.member);
    block.row_number_step = p_.query_heads;
    block.row_keys = seen.of_rows(queries);
    return block;
  }

  void differentiate(const DenseHead& head, const ScoreBlock& block, const Queries& queries,
                     const KeyTile& tile) {
    const TileView query = tile_of(head, p_.query, queries, p_.keys.channels);
    const TileView grad_out = tile_of(head, p_.grad_out, queries, p_.values.channels);
    gemm_.qk(query, tile.key_columns.first_columns(block.keys), {scores_});
    gemm_.qk(grad_out, tile.value_columns.first_columns(block.keys), {gradients_});
    scores_to_gradients(block, terms_ + first_row(queries), scores_, gradients_,
                        mask_sums(head, queries, tile.keys));
    if (keeps_gradients()) {
      const Matrix kept = kept_.gradients(queries, tile.keys.begin);
      for (int r = 0; r < block.rows; ++r) {
        for (int key = 0; key < block.keys; key += kLanes)
          store(kept.row(r) + key, load(gradients_.row(r) + key));
      }
    }
    gemm_.pv_transposed(scores_, block.keys, grad_out, {tile.value_sums, true});
    gemm_.pv_transposed(gradients_, block.keys, query, {tile.key_sums, true});
    if (keeps_gradients()) return;
    gemm_.pv(gradients_, query.rows, tile.key_rows.first_rows(block.keys), {query_sums(queries), true});
  }

  Matrix mask_sums(const DenseHead& head, const Queries& queries, Range keys) const {
    if (!p_.grad_mask) return {};
    const MaskPlane& plane = schedule_.planes[item_->first_plane + head.kv_head - item_->kv_heads.begin];
    return {mask_planes_ + plane.place(queries.member, queries.tokens.begin, 0, keys.begin),
            plane.n_stride()};
  }

  // Has the GEMMs of these queries prefetch what comes after them: more queries, the next keys, or the next
  // head.
  void fetch_after(const DenseHead& head, const SeenKeys& seen, const Queries& queries, Range seeing,
                   Range keys) {
    const auto list_keys = [&](const DenseHead& of, int64_t first) {
      const Range tile = seen.keys().intersect({first, first + kTileKeys});
      gemm_.will_read(of.keys(tile));
      gemm_.will_read(of.values(tile));
      return !tile.empty();
    };
    const Range later = seeing.intersect({queries.tokens.end, queries.tokens.end + kTileKeys});
    const Queries next =
        queries.member + 1 < p_.group ? Queries{queries.member + 1, queries.tokens} : Queries{0, later};
    if (!next.tokens.empty()) {
      gemm_.will_read(tile_of(head, p_.query, next, p_.keys.channels));
      gemm_.will_read(tile_of(head, p_.grad_out, next, p_.values.channels));
      if (seen.reads_mask()) gemm_.will_read(score_block(head, seen, next, keys, {}).mask_entries());
      const auto rows = static_cast<int>(next.tokens.size());
      if (keeps_gradients()) {
        gemm_.will_read(kept_.gradients(next, keys.begin), rows, static_cast<int>(keys.size()));
      } else {
        gemm_.will_read(query_sums(next), rows, p_.keys.channels);
      }
    } else {
      if (item_->along_tokens.last) {
        gemm_.will_read(head.key_tile(p_.grad_key, keys, p_.keys.channels));
        gemm_.will_read(head.key_tile(p_.grad_value, keys, p_.values.channels));
      }
      if (!keeps_gradients() && !list_keys(head, keys.end) && head.kv_head + 1 < item_->kv_heads.end) {
        for (int64_t member = 0; member < p_.group; ++member) {
          const Queries all{member, item_->tokens};
          gemm_.will_read(tile_of(head, p_.grad_query, all, p_.keys.channels));
          gemm_.will_read(tile_of(head.next(), p_.grad_out, all, p_.values.channels));
          gemm_.will_read(tile_of(head.next(), p_.out, all, p_.values.channels));
          gemm_.will_read(tile_of(head.next(), p_.query, all, p_.keys.channels));
        }
        list_keys(head.next(), seen.keys().begin);
      }
    }
    gemm_.start_fetching();
  }

  const AttentionGradProblem& p_;
  const AttentionGradSchedule& schedule_;
  ScoreRule unmasked_rule_;
  float* mask_planes_;
  MaskSpan* spans_;
  RowTerms* strip_terms_;  // a head's lie as its blocks' would
  KeptGradients kept_;
  Sums shared_;  // for a gradient to which several items add
  Sums own_;     // for the others, which so stay in the thread's cache
  TileGemm gemm_;
  Matrix scores_;
  Matrix gradients_;
  float* transposed_keys_;
  float* transposed_values_;
  float* packed_keys_;
  Range* row_keys_;
  const AttentionGradItem* item_ = nullptr;
  Matrix query_sums_{};
  RowTerms* terms_ = nullptr;
};

}  // namespace

template <>
void reserve_workspace(const AttentionGradProblem& problem, AttentionGradSchedule& schedule) {
  count_workspace<DenseBackward>(problem, schedule);
}

template <>
void run_task(const AttentionGradProblem& problem, const AttentionGradSchedule& schedule, const Task& task) {
  if (run_mask_phase(problem.grad_mask, schedule, task)) return;
  if (task.phase >= std::ssize(schedule.first_items)) return add_up_sink_gradient(problem, task.item);
  Arena shared(task.shared);
  Arena scratch(task.scratch);
  DenseBackward pass(problem, schedule, shared, scratch);
  if (task.phase == 0 && !schedule.scans.empty()) return pass.run(schedule.scans[task.item]);
  const int64_t item = schedule.first_items[task.phase] + task.item;
  schedule.strips.empty() ? pass.run(schedule.items[item]) : pass.run(schedule.strips[item]);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
