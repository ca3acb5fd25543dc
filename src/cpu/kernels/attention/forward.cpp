// Attention's forward pass over one item. For each tile of keys and each head it computes QK^T, one step of
// the online softmax, and the PV product.

#include "cpu/kernels/dense/forward.h"
#include "cpu/kernels/attention/decode_loops.h"
#include "cpu/kernels/attention/item_state.h"
#include "cpu/kernels/attention/mask_skipper.h"
#include "cpu/kernels/entry_points.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// For a few rows a head, which read the cache in place and in the order of memory.
template <class VectorKernel>
class DecodePath {
 public:
  using Gemm = VectorKernel;

  explicit DecodePath(ItemState& state)
      : s_(state),
        key_loops_(decode_loops_for(Gemm::kOperands, state.p.keys.format.encoding)),
        value_loops_(decode_loops_for(Gemm::kOperands, state.p.values.format.encoding)) {}

  const ChannelOrder& query_order() const { return key_loops_.key_order; }
  const ChannelOrder& output_order() const { return value_loops_.value_order; }

  void attend(const KvTile& tile, const KvTile& following) {
    const Matrix scores{s_.scratch.scores, kTileKeys};
    float* gains = s_.scratch.gains;
    Prefetcher& prefetcher = s_.planner.prefetcher();
    for (int subtile = 0; subtile < tile.subtiles(); ++subtile) {
      const int lane = tile.subtile_lane(subtile);
      s_.planner.before_subtile(tile, subtile, following);
      for_heads(s_.keys.in_place(), [&](Range heads, int64_t row) {
        key_loops_.qk(s_.all.queries.at(row, 0), s_.head_rows, s_.keys.rows(heads, lane, kSubtileKeys),
                      scores.row(row) + lane, prefetcher);
      });
    }
    // Every head has the same tokens, and so sees the same keys.
    const TileRule rule = s_.rule_for(tile, visibility_of(s_.all.rows, s_.head_rows, tile.keys()));
    for_heads(false, [&](Range heads, int64_t row) {
      s_.terms.load(s_.p, tile, heads.begin);
      OnlineSoftmax<Gemm>(s_.p, rule, s_.terms)
          .step(s_.all.rows + row, s_.head_rows, scores.at(row, 0), s_.all.outputs.at(row, 0), gains + row);
    });
    for (int subtile = 0; subtile < tile.subtiles(); ++subtile) {
      const int lane = tile.subtile_lane(subtile);
      s_.planner.before_subtile(tile, tile.subtiles() + subtile, following);
      for_heads(s_.values.in_place() && s_.fallback == nullptr, [&](Range heads, int64_t row) {
        const Matrix weights = scores.at(row, Gemm::a_words(lane));
        const Matrix outputs = s_.all.outputs.at(row, 0);
        value_loops_.pv(weights.data, gains + row, s_.head_rows, s_.value_rows(heads, lane, kSubtileKeys),
                        outputs, prefetcher);
        if (s_.fallback != nullptr) s_.fallback->add_back<Gemm>(weights, s_.head_rows, outputs);
      });
    }
  }

 private:
  // Calls body(heads, their first row) for all the item's heads at once, or one by one.
  template <class Body>
  void for_heads(bool at_once, Body body) const {
    const Range heads = s_.item.kv_heads;
    const int64_t step = at_once ? heads.size() : 1;
    for (int64_t head = heads.begin; head < heads.end; head += step)
      body(Range{head, head + step}, s_.first_row(head));
  }

  ItemState& s_;
  const DecodeLoops& key_loops_;
  const DecodeLoops& value_loops_;
};

// For many rows a head, which share each tile of keys and values once it is packed.
template <class PackedKernel>
class PrefillPath {
 public:
  using Gemm = PackedKernel;

  explicit PrefillPath(ItemState& state)
      : s_(state),
        key_packers_(packers_for(Gemm::kOperands, state.p.keys.format.encoding)),
        value_packers_(packers_for(Gemm::kOperands, state.p.values.format.encoding)) {}

  const ChannelOrder& query_order() const { return key_packers_.depth_order; }
  const ChannelOrder& output_order() const { return value_packers_.column_order; }

  void attend(const KvTile& tile, const KvTile& /*following*/) {
    for (int64_t head = s_.item.kv_heads.begin; head < s_.item.kv_heads.end; ++head) attend_head(tile, head);
  }

 private:
  void attend_head(const KvTile& tile, int64_t head) {
    const Matrix scores{s_.scratch.scores, kTileKeys};
    Prefetcher& prefetcher = s_.planner.prefetcher();
    s_.terms.load(s_.p, tile, head);
    const PackedB keys =
        key_packers_.b_columns(s_.keys.rows({head, head + 1}, 0, kTileKeys), s_.scratch.packed_keys);
    PackedB values{};  // packed only once some row needs them
    MaskSkipper<Gemm> skipper(s_.p, keys);
    const int64_t end = s_.first_row(head + 1);
    for (int64_t row = s_.first_row(head); row < end; row += kBlockRows<Gemm>) {
      Row* rows = s_.all.rows + row;
      const auto count = static_cast<int>(std::min<int64_t>(kBlockRows<Gemm>, end - row));
      const Visibility visible = visibility_of(rows, count, tile.keys());
      const TileRule rule = s_.rule_for(tile, visible);
      if (rule.kind == TileKind::kHidden || skipper.can_skip_tile(rule, rows, count)) continue;
      if (values.words == nullptr) {
        values =
            value_packers_.b_rows(s_.value_rows({head, head + 1}, 0, kTileKeys), s_.scratch.packed_values);
      }
      // On the causal diagonal the rows see only the tile's leading keys.
      const auto seen = static_cast<int>(visible.to_any.end - tile.first_key);
      const Matrix outputs = s_.all.outputs.at(row, 0);
      Gemm::multiply(s_.all.queries.at(row, 0), count, keys.first_columns(seen), {scores}, prefetcher);
      OnlineSoftmax<Gemm>(s_.p, rule, s_.terms).step(rows, count, scores, outputs, s_.scratch.gains);
      Gemm::multiply(scores, count, values.first_rows(seen), {outputs, true, s_.scratch.gains}, prefetcher);
      if (s_.fallback != nullptr) s_.fallback->add_back<Gemm>(scores, count, outputs);
    }
  }

  ItemState& s_;
  const Packers& key_packers_;
  const Packers& value_packers_;
};

template <class Path>
void run_item(const AttentionProblem& p, const AttentionItem& item, const AttentionScratch& scratch,
              float* states) {
  using Gemm = typename Path::Gemm;
  [[maybe_unused]] const typename Gemm::ThreadSetup setup;
  ItemState s(Gemm{}, p, item, scratch);
  Path path(s);
  const int64_t rows = s.first_row(item.kv_heads.end);
  const int64_t output_floats = rows * s.all.outputs.stride;
  const auto sweep = [&](NonFiniteFallback * fallback) __attribute__((noinline)) {
    s.fallback = fallback;
    __builtin_memset(s.all.outputs.data, 0, output_floats * sizeof(float));
    for (Row* row = s.all.rows; row != s.all.rows + rows; ++row) {
      row->sum = row->zero_sum = Vec{};
      row->max = kNoMaximum;
    }
    KvTileWalk walk(p, item);
    while (const KvTile* tile = walk.next()) {
      s.keys.locate(*tile);
      s.values.locate(*tile);
      s.planner.before_tile(walk.following());
      path.attend(*tile, walk.following());
    }
  };
  load_queries(p, item, QueryPacking::of<Gemm>(path.query_order()), s.all);
  sweep(nullptr);
  if (!all_finite(s.all.outputs.data, output_floats)) {
    NonFiniteFallback fallback(p.values, path.output_order());
    sweep(&fallback);
  }
  for (int64_t r = 0; divides_by_rounded_sum<Gemm>(p) && r < rows; ++r) {
    const SoftmaxState state{s.all.outputs.row(r), s.all.rows[r].max, reduce_sum(s.all.rows[r].sum)};
    state.adjust_to(reduce_sum(s.all.rows[r].zero_sum), static_cast<int>(s.all.outputs.stride));
  }
  finish_rows(p, item, path.output_order(), s.all, states);
}

Operands operands_of(const AttentionProblem& p) {
  return operands_for(p.query.dtype, p.keys.format, p.values.format);
}

}  // namespace

template <>
void reserve_workspace(const AttentionProblem& problem, AttentionSchedule& schedule) {
  Arena counter;
  take_panel_memory(problem, schedule, counter);
  with_micro_kernel(operands_of(problem), [&](auto gemm) {
    if (schedule.max_rows == 0) return;
    [[maybe_unused]] const AttentionScratch counted(gemm, problem, schedule, counter);
  });
  schedule.scratch_bytes = counter.used();
}

template <>
void run_task(const AttentionProblem& problem, const AttentionSchedule& schedule, const Task& task) {
  auto* states = reinterpret_cast<float*>(task.shared);
  if (task.phase == 1) return merge_splits(problem, schedule.merge[task.item], states);
  const AttentionItem& item = schedule.attend[task.item];
  Arena arena(task.scratch);
  if (item.in_panels) return attend_in_panels(problem, schedule, item, arena, states);
  // Each path keeps to its own memory, since the redzones of one would lie inside the other's arrays.
  take_panel_memory(problem, schedule, arena);
  detail::with_constant(operands_of(problem), [&]<Operands Kind>(Constant<Kind>) {
    const AttentionScratch scratch(MicroKernelFor<Kind>{}, problem, schedule, arena);
    if (item.prefill) return run_item<PrefillPath<MicroKernelFor<Kind>>>(problem, item, scratch, states);
    run_item<DecodePath<VectorKernelFor<Kind>>>(problem, item, scratch, states);
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
