// Attention's forward pass over one item. For each tile of keys and each head it computes QK^T, one step of
// the online softmax, and the PV product.

#include "cpu/kernels/dense/forward.h"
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
        key_loops_(decode_loops_for(Gemm::kOperands, state.reading.keys.encoding)),
        value_loops_(decode_loops_for(Gemm::kOperands, state.reading.values.encoding)),
        key_step_(key_loops_.subtile_keys),
        folder_(state.p.keys, state.item, state.scratch.for_folder) {
    // The keys that are multiplied together have to share their scales.
    while (s_.reading.folds_key_pages && s_.p.keys.slots % key_step_ != 0) key_step_ /= 2;
  }

  const ChannelOrder& output_order() const { return value_loops_.value_order; }

  void load_rows() {
    if (s_.reading.folds_key_pages) {
      load_queries(s_.p, s_.item, QueryPacking::of<VectorKernelFor<Operands::kFloat32>>(key_loops_.key_order),
                   {s_.all.rows, folder_.queries(), s_.all.outputs});
    } else {
      load_queries(s_.p, s_.item, QueryPacking::of<Gemm>(key_loops_.key_order), s_.all);
    }
  }

  void attend(const KvTile& tile, const KvTile& following) {
    const Matrix scores{s_.scratch.scores, kTileKeys};
    float* gains = s_.scratch.gains;
    Prefetcher& prefetcher = s_.planner.prefetcher();
    int step = 0;
    for (int lane = tile.begin & -key_step_; lane < tile.end; lane += key_step_) {
      s_.planner.before_subtile(tile, step++, following);
      if (kMayFold && s_.reading.folds_key_pages)
        folder_.fold_page<Gemm>(tile.page_at(lane), s_.all.queries, prefetcher);
      for_heads(s_.keys.in_place(), [&](Range heads, int64_t row) {
        key_loops_.qk(s_.all.queries.at(row, 0), s_.head_rows, s_.key_rows(heads, lane, key_step_),
                      scores.row(row) + lane, s_.scratch.for_loops, prefetcher);
      });
      if (kMayFold && s_.reading.folds_key_pages) folder_.unfold(scores.at(0, lane), key_step_);
    }
    s_.planner.before_softmax(following);
    // Every head has the same tokens, and so sees the same keys.
    const TileRule rule = s_.rule_for(tile, visibility_of(s_.all.rows, s_.head_rows, tile.keys()));
    for_heads(!KeyTerms::differ_by_head(s_.p), [&](Range heads, int64_t row) {
      s_.terms.load(s_.p, tile, heads.begin);
      OnlineSoftmax<Gemm>(s_.p, rule, s_.terms)
          .step(s_.all.rows + row, static_cast<int>(heads.size()) * s_.head_rows, scores.at(row, 0),
                s_.all.outputs.at(row, 0), gains + row, &prefetcher);
    });
    const int value_step = value_loops_.subtile_keys;
    for (int lane = tile.begin & -value_step; lane < tile.end; lane += value_step) {
      s_.planner.before_subtile(tile, step++, following);
      for_heads(s_.values.in_place() && s_.fallback == nullptr, [&](Range heads, int64_t row) {
        const Matrix weights = scores.at(row, Gemm::a_words(lane));
        const Matrix outputs = s_.all.outputs.at(row, 0);
        value_loops_.pv(weights.data, gains + row, s_.head_rows, s_.value_rows(heads, lane, value_step),
                        outputs, s_.scratch.for_loops, prefetcher);
        if (s_.fallback != nullptr) s_.fallback->add_back<Gemm>(weights, s_.head_rows, outputs);
      });
    }
  }

 private:
  static constexpr bool kMayFold =
      Gemm::kOperands == Operands::kFloat32 || Gemm::kOperands == Operands::kInt16;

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
  int key_step_;
  PageFolder folder_;
};

// For many rows a head, which share each tile of keys and values once it is packed.
template <class PackedKernel>
class PrefillPath {
 public:
  using Gemm = PackedKernel;

  explicit PrefillPath(ItemState& state)
      : s_(state),
        key_packers_(packers_for(Gemm::kOperands, state.reading.keys.encoding)),
        value_packers_(packers_for(Gemm::kOperands, state.reading.values.encoding)) {}

  const ChannelOrder& output_order() const { return value_packers_.column_order; }

  void load_rows() {
    load_queries(s_.p, s_.item,
                 QueryPacking::of<Gemm>(key_packers_.depth_order, static_cast<bool>(s_.p.rule.mask)), s_.all);
    seen_by_all_ = visibility_of(s_.all.rows, s_.head_rows, s_.item.keys).to_all;
  }

  void attend(const KvTile& tile, const KvTile& /*following*/) {
    for (int64_t head = s_.item.kv_heads.begin; head < s_.item.kv_heads.end; ++head) attend_head(tile, head);
  }

 private:
  void attend_head(const KvTile& tile, int64_t head) {
    const Matrix scores{s_.scratch.scores, kTileKeys};
    Prefetcher& prefetcher = s_.planner.prefetcher();
    s_.terms.load(s_.p, tile, head);
    const PackedB keys =
        key_packers_.b_columns(s_.key_rows({head, head + 1}, 0, kTileKeys), s_.scratch.packed_keys);
    PackedB values{};  // packed only once some row needs them
    MaskSkipper<Gemm> skipper(s_.p, keys);
    const int64_t end = s_.first_row(head + 1);
    for (int64_t row = s_.first_row(head); row < end; row += kBlockRows<Gemm>) {
      Row* rows = s_.all.rows + row;
      const auto count = static_cast<int>(std::min<int64_t>(kBlockRows<Gemm>, end - row));
      const Visibility visible = seen_by_all_.contains(tile.keys()) ? Visibility{tile.keys(), tile.keys()}
                                                                    : visibility_of(rows, count, tile.keys());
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
      // A GEMM on floats applies the decays as it adds to the outputs.
      float* factors = s_.scratch.gains;
      OnlineSoftmax<Gemm>(s_.p, rule, s_.terms)
          .step(rows, count, scores, Gemm::kIsInteger ? outputs : Matrix{}, factors);
      Gemm::multiply(
          scores, count, values.first_rows(seen),
          {outputs, true, Gemm::kIsInteger ? factors : nullptr, Gemm::kIsInteger ? nullptr : factors},
          prefetcher);
      if (s_.fallback != nullptr) s_.fallback->add_back<Gemm>(scores, count, outputs);
    }
  }

  ItemState& s_;
  const Packers& key_packers_;
  const Packers& value_packers_;
  Range seen_by_all_;  // the keys
};

template <class Path>
void run_item(const AttentionProblem& p, const AttentionItem& item, const Reading& reading,
              const AttentionScratch& scratch, float* states) {
  using Gemm = typename Path::Gemm;
  [[maybe_unused]] const typename Gemm::ThreadSetup setup;
  ItemState s(Gemm{}, p, item, reading, scratch);
  Path path(s);
  const int64_t rows = s.first_row(item.kv_heads.end);
  const int64_t output_floats = rows * s.all.outputs.stride;
  // Takes the walk's tiles up to the end of these keys.
  const auto sweep = [&](KvTileWalk & walk, Range keys, NonFiniteFallback * fallback)
      __attribute__((noinline)) {
    s.fallback = fallback;
    __builtin_memset(s.all.outputs.data, 0, output_floats * sizeof(float));
    for (Row* row = s.all.rows; row != s.all.rows + rows; ++row) {
      row->sum = row->zero_sum = Vec{};
      row->max = kNoMaximum;
    }
    while (const KvTile* tile = walk.next(keys.end)) {
      s.keys.locate(*tile);
      s.values.locate(*tile);
      s.planner.before_tile(walk.following());
      path.attend(*tile, walk.following());
    }
  };
  // One walk goes through all the item's splits, so the prefetching never pauses between them.
  KvTileWalk walk(p, item, item.keys);
  s.planner.before_item(walk.following());
  path.load_rows();
  // Widened codes may count in larger units, which the scores and the outputs make up for.
  for (int64_t r = 0; r < rows; ++r) s.all.rows[r].rule.dot_scale *= reading.keys.unit;
  for (AttentionItem split = item; split.split < item.split + item.run; ++split.split) {
    const Range keys = item.keys_of(split.split);
    sweep(walk, keys, nullptr);
    if (!all_finite(s.all.outputs.data, output_floats)) {
      NonFiniteFallback fallback(reading.values.encoding, path.output_order());
      KvTileWalk again(p, item, keys);
      sweep(again, keys, &fallback);
    }
    for (int64_t r = 0; divides_by_rounded_sum<Gemm>(p) && r < rows; ++r) {
      const SoftmaxState state{s.all.outputs.row(r), s.all.rows[r].max, reduce_sum(s.all.rows[r].sum)};
      state.adjust_to(reduce_sum(s.all.rows[r].zero_sum), static_cast<int>(s.all.outputs.stride));
    }
    for (int64_t i = 0; reading.values.unit != 1 && i < output_floats; i += kLanes) {
      store(s.all.outputs.data + i, load(s.all.outputs.data + i) * reading.values.unit);
    }
    finish_rows(p, split, path.output_order(), s.all, states);
  }
}

void run_on_path(const AttentionProblem& p, const AttentionItem& item, const AttentionScratch& scratch,
                 float* states) {
  const Reading reading = reading_for_attention(p, item.prefill);
  detail::with_constant(reading.operands, [&]<Operands Kind>(Constant<Kind>) {
    if (item.prefill) return run_item<PrefillPath<MicroKernelFor<Kind>>>(p, item, reading, scratch, states);
    run_item<DecodePath<VectorKernelFor<Kind>>>(p, item, reading, scratch, states);
  });
}

}  // namespace

template <>
void reserve_workspace(const AttentionProblem& problem, AttentionSchedule& schedule) {
  Arena counter;
  take_panel_memory(problem, schedule, counter);
  if (schedule.max_rows > 0) {
    [[maybe_unused]] const AttentionScratch counted(problem, schedule, counter);
  }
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
  const AttentionScratch scratch(problem, schedule, arena);
  run_on_path(problem, item, scratch, item.in_turn ? scratch.running_states : states);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
