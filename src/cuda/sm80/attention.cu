// Paged, sparse and dense attention. One block lists the items, the main kernel runs them, and a last one
// merges the parts of the histories that were cut.

#include <algorithm>

#include "cuda/runtime/entry_points.h"
#include "cuda/sm80/attention_block.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;

// For many rows. The first is for heads of up to 128 value channels, and the second for MLA's 512.
using Tall = BlockShape<4, 2, 1, 64, 128, 2>;
using Wide = BlockShape<4, 1, 2, 32, 512, 1>;
using WideFloat32 = BlockShape<2, 1, 4, 32, 512, 1>;
// For few rows, and for heads that leave no room for more.
using Narrow = BlockShape<1, 1, 4, 64, 256, 4>;
using NarrowWide = BlockShape<1, 1, 4, 32, 512, 2>;
using Least = BlockShape<1, 1, 2, 16, 256, 2>;

__global__ void __launch_bounds__(kThreads) list_items(const __grid_constant__ AttentionPlan plan) {
  const detail::AttentionProblem& p = plan.p;
  int64_t* scratch = Shared<int64_t>{}.data();
  plan.list_token_starts(scratch);
  for (int list = 0; list < 2; ++list) {
    if (plan.tile_rows[list] == 0) continue;
    find_starts(p.sequences, plan.unit_starts[list], scratch, [&](int64_t sequence) -> int64_t {
      const int64_t tokens = plan.tokens_of(sequence).size();
      int parts = 1;
      for (int64_t head = 0; head < (p.history_per_head ? p.kv_heads : 1); ++head) {
        parts = larger(parts, plan.best_cuts_of(plan.history(sequence, head)).parts);
      }
      return plan.list_of(tokens) == list ? plan.tiles_of(tokens, plan.tile_rows[list]) * parts : 0;
    });
  }
}

// One without rows stands for a part that only another head's history has.
ATTNKIT_DEVICE AttentionItem find_item(const AttentionPlan& plan, int list, int slabs, int slab_channels,
                                       int64_t index) {
  const detail::AttentionProblem& p = plan.p;
  const int64_t* starts = plan.unit_starts[list];
  const int rows = plan.tile_rows[list];
  AttentionItem item;
  item.slab = Slab::of(p.values.channels, static_cast<int>(peel(index, slabs)), slab_channels);
  const int64_t kv_head = peel(index, p.kv_heads);
  item.history = plan.history(entry_holding(index, starts, p.sequences), kv_head);
  index -= starts[item.history.sequence];

  const int64_t tokens = item.history.tokens.size();
  const int64_t tiles = plan.tiles_of(tokens, rows);
  const int64_t together = plan.rows_together(tokens);
  // The last tile first: under causality it has the most keys.
  int64_t tile = tiles - 1 - peel(index, tiles);
  const int64_t first = peel(tile, ceil_div(together, rows)) * rows;
  const Cuts cuts = plan.cuts_of(item.history);
  item.first_row = tile * together + first;
  item.rows = index < cuts.parts ? static_cast<int>(smaller(together - first, rows)) : 0;
  item.parts = cuts.parts;
  item.part = static_cast<int>(index);
  item.part_keys = cuts.part(item.part);
  return item;
}

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, kIsFloat32<T> ? 1 : Shape::kBlocks)
    attend(const __grid_constant__ AttentionArguments<T> a) {
  const AttentionPlan& plan = a.plan;
  // The last block has the least work, if it has any.
  if (a.checks_values && blockIdx.x == gridDim.x - 1) plan.check_values();
  for (int64_t index = blockIdx.x;
       index < plan.unit_starts[a.list][plan.p.sequences] * plan.p.kv_heads * a.slabs; index += gridDim.x) {
    if (thread_index() == 0) a.item[0] = find_item(plan, a.list, a.slabs, Shape::kChannels, index);
    __syncthreads();
    if (a.item->rows > 0) AttentionBlock<T, Shape>(a).run();
    __syncthreads();
  }
}

// A few lanes for each head of each sequence.
__global__ void __launch_bounds__(kThreads, 2) merge_parts(const __grid_constant__ AttentionPlan plan) {
  const detail::AttentionProblem& p = plan.p;
  int64_t sequence = grid_thread_index() / kResultLanes;
  const int64_t head = peel(sequence, p.query_heads);
  if (sequence >= p.sequences) return;
  const HeadHistory h = plan.history(sequence, head / p.group);
  const int parts = plan.cuts_of(h).parts;
  for (int64_t token = 0; parts > 1 && token < h.tokens.size(); ++token) {
    const auto state = [&](int part) { return plan.state_of(sequence, head, token, parts, part); };
    float max = kNoMaximum;
    for (int part = 0; part < parts; ++part) max = fmaxf(max, state(part)[plan.max_in_state()]);
    const auto share = [&](int part) { return expf(state(part)[plan.max_in_state()] - max); };
    float sum = 0;
    for (int part = 0; part < parts; ++part)
      sum = fmaf(state(part)[plan.max_in_state() + 1], share(part), sum);
    plan.write_result(sequence, h.tokens.begin + token, head, {0, p.values.channels}, max, sum, [&](int c) {
      Floats<kRun> total{};
#pragma unroll 4
      for (int part = 0; part < parts; ++part) {
        const Floats<kRun> run = Floats<kRun>::load<float>(state(part) + c);
        const float factor = share(part);
#pragma unroll
        for (int i = 0; i < kRun; ++i) total.at[i] = fmaf(run.at[i], factor, total.at[i]);
      }
      return total;
    });
  }
}

bool is_same_view(const View& a, const View& b) {
  return a.data == b.data && a.dtype == b.dtype && a.strides == b.strides;
}

// Whether a tile of keys, once expanded, holds the values too.
bool values_are_in_keys(const detail::AttentionProblem& p) {
  const detail::Cache& k = p.keys;
  const detail::Cache& v = p.values;
  const bool same_rows =
      k.rows.data == v.rows.data && k.rows.dtype == v.rows.dtype && v.channels <= k.channels &&
      std::equal(k.rows.strides.begin(), k.rows.strides.begin() + 3, v.rows.strides.begin()) &&
      k.rows_are_dense() && v.rows_are_dense();
  const auto same = [](const detail::QuantParameter& a, const detail::QuantParameter& b) {
    return a.per_token() == b.per_token() && is_same_view(a.values, b.values);
  };
  return same_rows && same(k.scale, v.scale) && same(k.zero, v.zero) && !p.value_scale_per_query_head;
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
    arguments.values_in_keys = false;  // a slab of values takes less room than a second tile of keys
    take_if_it_fits<Least>(shared_limit);
  }
};

// The most tokens that one sequence may have.
int64_t most_tokens(const detail::AttentionProblem& p) { return p.dense() || p.query_lens ? p.tokens : 1; }

int64_t most_keys(const detail::AttentionProblem& p) {
  return p.indices ? p.index_count : p.dense() ? p.keys.slots : p.capacity;
}

int64_t most_parts(const AttentionPlan& plan) {
  const detail::AttentionProblem& p = plan.p;
  if (p.dense() && p.tokens > plan.most_cut_tokens()) return 1;
  return larger(smaller(ceil_div(most_keys(p), AttentionPlan::shortest_part(p.group)), plan.most_states()),
                1);
}

// The most that one sequence's tokens times its parts can be, where it has several parts.
int most_states_of_sequence(const AttentionPlan& plan) {
  const detail::AttentionProblem& p = plan.p;
  int64_t most = 0;
  for (int64_t tokens = 1; tokens <= smaller(most_tokens(p), plan.most_cut_tokens()); ++tokens) {
    const int64_t parts = ceil_div(most_keys(p), AttentionPlan::shortest_part(plan.rows_together(tokens)));
    if (parts > 1) most = larger(most, tokens * smaller(parts, plan.most_states() / tokens));
  }
  return static_cast<int>(most);
}

// Only the device knows the lengths, so a list is run if the shapes allow a sequence to be in it.
bool may_be_used(const AttentionPlan& plan, int list) {
  const int64_t most = most_tokens(plan.p);
  return list >= plan.list_of(plan.p.query_lens ? 1 : most) && list <= plan.list_of(most);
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
    a.query_layout = layout_of<T>(p.query, 2, p.keys.channels);
    a.key_layout = layout_of_cache<T>(p.keys);
    a.value_layout = layout_of_cache<T>(p.values);
    a.values_in_keys = values_are_in_keys(p);
    choices[list].choose(launcher.shared_limit());
    plan.tile_rows[list] = choices[list].rows;
  }
  launcher.set_plan_key(
      {plan.tile_rows[0], plan.tile_rows[1], plan.states_each, p.mask || p.alibi_slopes ? 1 : 0});
  launcher.launch(list_items, 1, kThreads, kThreads / kWarp * sizeof(int64_t), plan, Stage::kPlan);
  choices[choices[0].kernel != nullptr ? 0 : 1].arguments.checks_values = true;
  for (Choice<T>& choice : choices) {
    if (choice.kernel == nullptr) continue;
    // A block takes every so many items, and ends at once if there are fewer than this estimate.
    constexpr int64_t kMostWaves = 64;
    const int64_t tiles =
        p.dense() ? p.sequences * plan.tiles_of(p.tokens, choice.rows)
                  : plan.tiles_of(p.tokens, choice.rows) + p.sequences * ceil_div(p.group, choice.rows);
    const int64_t items =
        smaller(tiles, detail::kMaxLength) * most_parts(plan) * p.kv_heads * choice.arguments.slabs;
    choice.arguments.plan = plan;
    launcher.launch(choice.kernel, smaller(items, kMostWaves * launcher.multiprocessors()), choice.threads,
                    choice.shared_bytes, choice.arguments);
  }
  if (plan.states_each == 0) return;
  launcher.launch(merge_parts, ceil_div(p.sequences * p.query_heads * kResultLanes, kThreads), kThreads, 0,
                  plan);
}

}  // namespace

template <>
void launch(const detail::AttentionProblem& p, Launcher& launcher) {
  AttentionPlan plan{
      {p, launcher.faults(), launcher.allocate<int64_t>(p.sequences + 1, Stage::kPlan)}, {}, {}, nullptr, 0};
  for (int64_t*& starts : plan.unit_starts)
    starts = launcher.allocate<int64_t>(p.sequences + 1, Stage::kPlan);
  plan.states_each = most_parts(plan) > 1 ? most_states_of_sequence(plan) : 0;
  plan.states =
      launcher.allocate<float>(p.sequences * p.query_heads * plan.states_each * plan.state_floats());
  with_element(p.query.dtype, [&](auto element) { launch_attention<decltype(element)>(plan, launcher); });
}

}  // namespace attnkit::cuda
