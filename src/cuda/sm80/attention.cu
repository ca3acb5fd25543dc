// Paged, sparse and dense attention. One block lists the items, the main kernel runs them, and a last one
// merges the splits of the KV sequences that were cut.

#include <algorithm>

#include "cuda/runtime/entry_points.h"
#include "cuda/sm80/attention_block.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;

// The shapes for many rows. The first is for heads of up to 128 value channels, and the second for MLA's 512.
using Tall = BlockShape<4, 2, 1, 64, 128, 2>;
using Wide = BlockShape<4, 1, 2, 32, 512, 1>;
using WideFloat32 = BlockShape<2, 1, 4, 32, 512, 1>;
// The shapes for few rows, and for heads that leave no room for more.
using Narrow = BlockShape<1, 1, 4, 64, 256, 4>;
using NarrowWide = BlockShape<1, 1, 4, 32, 512, 2>;
using Least = BlockShape<1, 1, 2, 16, 256, 2>;

__global__ void __launch_bounds__(kThreads, 1) list_items(const __grid_constant__ AttentionPlan plan) {
  const detail::AttentionProblem& p = plan.p;
  int64_t* scratch = Shared<int64_t>{}.data();
  plan.list_token_starts(scratch);
  for (int list = 0; list < 2; ++list) {
    if (plan.tile_rows[list] == 0) continue;
    find_starts(p.layout.sequences, plan.unit_starts[list], scratch, [&](int64_t sequence) -> int64_t {
      const int64_t tokens = plan.tokens_of(sequence).size();
      int splits = 1;
      for (int64_t head = 0; head < (p.addressing.per_head ? p.kv_heads : 1); ++head) {
        splits = larger(splits, plan.best_splits_of(plan.kv_sequence(sequence, head)).splits);
      }
      return plan.list_of(tokens) == list ? plan.tiles_of(tokens, plan.tile_rows[list]) * splits : 0;
    });
  }
}

// An item without rows stands for a split that only another head's KV sequence has, or that only the plan's
// longer lengths had.
ATTNKIT_DEVICE AttentionItem find_item(const AttentionPlan& plan, int list, int chunks, int chunk_channels,
                                       int64_t index) {
  const detail::AttentionProblem& p = plan.p;
  const int64_t* starts = plan.unit_starts[list];
  const int rows = plan.tile_rows[list];
  AttentionItem item;
  item.chunk = Chunk::of(p.values.channels, static_cast<int>(peel(index, chunks)), chunk_channels);
  const int64_t kv_head = peel(index, p.kv_heads);
  item.kv = plan.kv_sequence(entry_holding(index, starts, p.layout.sequences), kv_head);
  index -= starts[item.kv.sequence];

  const int64_t tokens = item.kv.tokens.size();
  const int64_t tiles = plan.tiles_of(tokens, rows);
  const int64_t together = plan.rows_together(tokens);
  // The last tile goes first: under causality it has the most keys.
  int64_t tile = tiles - 1 - peel(index, tiles);
  const int64_t first = peel(tile, ceil_div(together, rows)) * rows;
  const KvSplits all = plan.splits_of(item.kv);
  item.first_row = tile * together + first;
  item.rows = index < all.splits ? static_cast<int>(smaller(together - first, rows)) : 0;
  item.splits = all.splits;
  item.split = static_cast<int>(index);
  item.split_keys = all.split(item.split);
  item.scale = scale_for(p.rule, item.kv.sequence);
  return item;
}

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, kIsFloat32<T> ? 1 : Shape::kBlocks)
    attend(const __grid_constant__ AttentionArguments<T> a) {
  const AttentionPlan& plan = a.plan;
  // The next item's index stays in shared memory, as the tallest block has no register to spare for it.
  if (thread_index() == 0) a.item->next_index = blockIdx.x;
  for (;;) {
    if (thread_index() == 0) {
      const int64_t index = a.item->next_index;
      const int64_t items = plan.unit_starts[a.list][plan.p.layout.sequences] * plan.p.kv_heads * a.chunks;
      if (index < items) a.item[0] = find_item(plan, a.list, a.chunks, Shape::kChannels, index);
      a.item->next_index = index < items ? index + gridDim.x : -1;
    }
    __syncthreads();
    if (a.item->next_index < 0) return;
    if (a.item->rows > 0) AttentionBlock<T, Shape>(a).run();
    __syncthreads();
  }
}

// A few lanes take each head of each sequence.
__global__ void __launch_bounds__(kThreads, 2) merge_splits(const __grid_constant__ AttentionPlan plan) {
  const detail::AttentionProblem& p = plan.p;
  // It saves a launch to check here. In the main kernel the checks would make registers spill.
  if (blockIdx.x == 0) plan.check_values();
  int64_t sequence = grid_thread_index() / kResultLanes;
  const int64_t head = peel(sequence, p.query_heads);
  if (sequence >= p.layout.sequences) return;
  const KvSequence h = plan.kv_sequence(sequence, head / p.group);
  const int splits = plan.splits_of(h).splits;
  for (int64_t token = 0; splits > 1 && token < h.tokens.size(); ++token) {
    const auto state = [&](int split) { return plan.state_of(sequence, head, token, splits, split); };
    SoftmaxState all{kNoMaximum, 0, 0};
    for (int split = 0; split < splits; ++split) all.max = fmaxf(all.max, plan.softmax_in(state(split)).max);
    const auto share = [&](int split) { return expf(plan.softmax_in(state(split)).max - all.max); };
    for (int split = 0; split < splits; ++split) {
      const SoftmaxState own = plan.softmax_in(state(split));
      all.sum = fmaf(own.sum, share(split), all.sum);
      all.divisor = fmaf(own.divisor, share(split), all.divisor);
    }
    plan.write_result(sequence, h.tokens.begin + token, head, {0, p.values.channels}, all, [&](int c) {
      Floats<kRun> total{};
#pragma unroll 4
      for (int split = 0; split < splits; ++split) {
        const Floats<kRun> run = Floats<kRun>::load<float>(state(split) + c);
        const float factor = share(split);
#pragma unroll
        for (int i = 0; i < kRun; ++i) total.at[i] = fmaf(run.at[i], factor, total.at[i]);
      }
      return total;
    });
  }
}

__global__ void __launch_bounds__(kThreads, 1) check_values(const __grid_constant__ AttentionPlan plan) {
  plan.check_values();
}

bool is_same_view(const View& a, const View& b) {
  return a.data == b.data && a.dtype == b.dtype && a.strides == b.strides;
}

// Whether a tile of keys, once expanded, holds the values too.
bool values_are_in_keys(const detail::AttentionProblem& p) {
  const detail::Cache& k = p.keys;
  const detail::Cache& v = p.values;
  const bool same_rows =
      k.rows.data == v.rows.data && v.channels <= k.channels &&
      std::equal(k.rows.strides.begin(), k.rows.strides.begin() + 3, v.rows.strides.begin()) &&
      k.rows_are_dense() && v.rows_are_dense();
  return same_rows && k.format == v.format && is_same_view(k.scale, v.scale) &&
         is_same_view(k.zero, v.zero) && !p.quirks.value_scale_per_query_head;
}

template <class T>
struct Choice {
  AttentionArguments<T> arguments{};
  void (*kernel)(AttentionArguments<T>) = nullptr;
  int threads = 0;
  int rows = 0;
  int shared_bytes = 0;

  template <class Shape>
  bool take_if_it_fits(int shared_limit) {
    shared_bytes = arguments.template lay_out<Shape>();
    kernel = attend<T, Shape>;
    threads = Shape::kThreads;
    rows = Shape::kRows;
    return shared_bytes <= shared_limit;
  }

  void choose(int shared_limit) {
    const int channels = arguments.plan.p.values.channels;
    if (arguments.list == 1) {
      if constexpr (!kIsFloat32<T>) {
        if (channels <= Tall::kChannels && take_if_it_fits<Tall>(shared_limit)) return;
      }
      if (take_if_it_fits<std::conditional_t<kIsFloat32<T>, WideFloat32, Wide>>(shared_limit)) return;
    }
    if (channels <= Narrow::kChannels && take_if_it_fits<Narrow>(shared_limit)) return;
    if (take_if_it_fits<NarrowWide>(shared_limit) || take_if_it_fits<Least>(shared_limit)) return;
    arguments.values_in_keys = false;  // a chunk of values takes less room than a second tile of keys
    take_if_it_fits<Least>(shared_limit);
  }
};

int64_t most_splits(const AttentionPlan& plan) {
  const detail::AttentionProblem& p = plan.p;
  if (!p.layout.packed() && p.layout.tokens > plan.most_split_tokens()) return 1;
  return larger(
      smaller(ceil_div(p.addressing.most_keys(), AttentionPlan::shortest_split(p.group)), plan.most_states()),
      1);
}

// The most that one sequence's tokens times its splits can be, where it has several splits.
int most_states_of_sequence(const AttentionPlan& plan) {
  const detail::AttentionProblem& p = plan.p;
  int64_t most = 0;
  for (int64_t tokens = 1; tokens <= smaller(p.layout.most_tokens(), plan.most_split_tokens()); ++tokens) {
    const int64_t splits =
        ceil_div(p.addressing.most_keys(), AttentionPlan::shortest_split(plan.rows_together(tokens)));
    if (splits > 1) most = larger(most, tokens * smaller(splits, plan.most_states() / tokens));
  }
  return static_cast<int>(most);
}

// Only the device knows the lengths, so a list is run if the shapes allow a sequence to be in it.
bool may_be_used(const AttentionPlan& plan, int list) {
  const int64_t most = plan.p.layout.most_tokens();
  const int64_t fewest = plan.p.layout.packed() ? 1 : most;
  return list >= plan.list_of(fewest) && list <= plan.list_of(most);
}

template <class T>
void launch_attention(AttentionPlan plan, Launcher& launcher) {
  const detail::AttentionProblem& p = plan.p;
  Choice<T> choices[2];
  for (int list = 0; list < 2; ++list) {
    if (!may_be_used(plan, list)) continue;
    AttentionArguments<T>& a = choices[list].arguments;
    a.plan = plan;
    a.list = list;
    a.query_layout = layout_of<T>(p.query, 3, p.keys.channels);
    a.key_layout = layout_of_cache<T>(p.keys);
    a.value_layout = layout_of_cache<T>(p.values);
    a.values_in_keys = values_are_in_keys(p);
    a.divides_by_rounded_sum = !kIsFloat32<T> && !p.addressing.has_tables();
    a.visible_tile_kind = p.rule.classify(true, true);
    a.has_bias_or_dropout = has_bias(p.rule) || p.rule.dropout;
    choices[list].choose(launcher.shared_limit());
    plan.tile_rows[list] = choices[list].rows;
  }
  launcher.set_plan_key({plan.tile_rows[0], plan.tile_rows[1], plan.states_each, has_bias(p.rule) ? 1 : 0});
  launcher.launch(list_items, 1, kThreads, kThreads / kWarp * sizeof(int64_t), plan, Stage::kPlan);
  for (Choice<T>& choice : choices) {
    if (choice.kernel == nullptr) continue;
    // A block takes every so many items, and ends at once if there are fewer than this estimate.
    constexpr int64_t kMostWaves = 64;
    const int64_t tiles = !p.layout.packed()
                              ? p.layout.sequences * plan.tiles_of(p.layout.tokens, choice.rows)
                              : plan.tiles_of(p.layout.tokens, choice.rows) +
                                    p.layout.sequences * ceil_div(p.group, choice.rows);
    const int64_t items =
        smaller(tiles, detail::kMaxLength) * most_splits(plan) * p.kv_heads * choice.arguments.chunks;
    choice.arguments.plan = plan;
    launcher.launch(choice.kernel, smaller(items, kMostWaves * launcher.multiprocessors()), choice.threads,
                    choice.shared_bytes, choice.arguments);
  }
  if (plan.states_each == 0) {
    if (plan.has_values_to_check()) launcher.launch(check_values, 1, kThreads, 0, plan);
    return;
  }
  launcher.launch(merge_splits, ceil_div(p.layout.sequences * p.query_heads * kResultLanes, kThreads),
                  kThreads, 0, plan);
}

}  // namespace

template <>
void launch(const detail::AttentionProblem& p, Launcher& launcher) {
  AttentionPlan plan{{p, launcher.faults(), launcher.allocate<int64_t>(p.layout.sequences + 1, Stage::kPlan)},
                     {},
                     {},
                     nullptr,
                     0};
  for (int64_t*& starts : plan.unit_starts)
    starts = launcher.allocate<int64_t>(p.layout.sequences + 1, Stage::kPlan);
  plan.states_each = most_splits(plan) > 1 ? most_states_of_sequence(plan) : 0;
  plan.states =
      launcher.allocate<float>(plan.state_owners() * p.query_heads * plan.states_each * plan.state_floats());
  with_element(p.query.dtype, [&](auto element) { launch_attention<decltype(element)>(plan, launcher); });
}

}  // namespace attnkit::cuda
