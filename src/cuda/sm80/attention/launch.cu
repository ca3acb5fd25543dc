// Paged, sparse and dense attention. One block lists the items, the main kernel runs them, and a last one
// merges the splits of the KV sequences that were cut.

#include <algorithm>
#include <optional>

#include "cuda/runtime/entry_points.h"
#include "cuda/sm80/attention/shapes.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;

// The splits of the sequence's longest KV sequence.
ATTNKIT_DEVICE int wanted_splits(const AttentionPlan& plan, int64_t sequence) {
  int splits = 1;
  for (int64_t head = 0; head < (plan.p.addressing.per_head ? plan.p.kv_heads : 1); ++head)
    splits = larger(splits, plan.best_splits_of(plan.kv_sequence(sequence, head)).splits);
  return splits;
}

__global__ void __launch_bounds__(kThreads, 1) list_items(const __grid_constant__ AttentionPlan plan) {
  const int64_t sequences = plan.p.layout.sequences;
  int64_t* scratch = Shared<int64_t>{}.data();
  plan.list_token_starts(scratch);
  find_starts(sequences, plan.state_starts, scratch, [&](int64_t sequence) -> int64_t {
    const int splits = wanted_splits(plan, sequence);
    return splits > 1 ? splits * plan.tokens_of(sequence).size() : 0;
  });
  for (int list = 0; list < 2; ++list) {
    if (plan.tile_rows[list] == 0) continue;
    find_starts(sequences, plan.unit_starts[list], scratch, [&](int64_t sequence) -> int64_t {
      const int64_t tokens = plan.tokens_of(sequence).size();
      const Range states{plan.state_starts[sequence], plan.state_starts[sequence + 1]};
      // Only bad starts of packed keys can ask for more states than there is room for.
      const int64_t splits = states.empty() || states.end > plan.state_room ? 1 : states.size() / tokens;
      return plan.list_of(tokens) == list ? plan.tiles_of(tokens, plan.tile_rows[list]) * splits : 0;
    });
  }
}

struct MergeArguments {
  AttentionPlan plan;
  int token_groups;  // into which a sequence's tokens are dealt
  int chunks;        // of the channels
};

// A few lanes take each chunk of each head of each sequence.
__global__ void __launch_bounds__(kThreads, 2) merge_splits(const __grid_constant__ MergeArguments a) {
  const AttentionPlan& plan = a.plan;
  const detail::AttentionProblem& p = plan.p;
  // It saves a launch to check here. In the main kernel the checks would make registers spill.
  if (blockIdx.x == 0) plan.check_values();
  int64_t sequence = grid_thread_index();
  const int channel = static_cast<int>(peel(sequence, a.chunks * kResultLanes)) * kRun;
  const int64_t head = peel(sequence, p.query_heads);
  const int64_t first_token = peel(sequence, a.token_groups);
  if (sequence >= p.layout.sequences || channel >= p.values.channels) return;
  if (plan.state_starts[sequence] == plan.state_starts[sequence + 1]) return;
  const KvSequence h = plan.kv_sequence(sequence, head / p.group);
  const int splits = plan.splits_of(h).splits;
  for (int64_t token = first_token; splits > 1 && token < h.tokens.size(); token += a.token_groups) {
    float* const first = plan.state_of(sequence, head, token, splits, 0);
    const auto state = [&](int split) { return first + split * plan.state_floats(); };
    SoftmaxState all{kNoMaximum, 0, 0};
#pragma unroll 4
    for (int split = 0; split < splits; ++split) all.max = fmaxf(all.max, plan.softmax_in(state(split)).max);
    Floats<kRun> total{};
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const SoftmaxState own = plan.softmax_in(state(split));
      const Floats<kRun> run = Floats<kRun>::load<float>(state(split) + channel);
      const float share = expf(own.max - all.max);
      all.sum = fmaf(own.sum, share, all.sum);
      all.divisor = fmaf(own.divisor, share, all.divisor);
#pragma unroll
      for (int i = 0; i < kRun; ++i) total.at[i] = fmaf(run.at[i], share, total.at[i]);
    }
    const RowResult result = plan.finish_row(sequence, h.tokens.begin + token, head, all, channel == 0);
    result.normalize<float>(total);
    plan.output_line(result).run(channel).store(total);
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

// A bound on the items of a list whose tiles have this many rows.
int64_t most_items(const AttentionPlan& plan, int rows) {
  const detail::AttentionProblem& p = plan.p;
  const int64_t fewest_tokens = p.layout.packed() ? 1 : p.layout.tokens;
  int64_t tiles = p.layout.sequences * plan.tiles_of(fewest_tokens, rows);
  if (p.layout.most_tokens() > fewest_tokens) tiles += plan.tiles_of(p.layout.tokens, rows);
  return smaller(tiles, detail::kMaxLength) * plan.most_splits(fewest_tokens, p.addressing.most_keys()) *
         p.kv_heads;
}

// The kernel for one list.
template <class T>
class Choice {
 public:
  Choice(const AttentionPlan& plan, int list, const Launcher& launcher)
      : shared_limit_(launcher.shared_limit()) {
    const detail::AttentionProblem& p = plan.p;
    a_.plan = plan;
    a_.list = list;
    a_.query_layout = layout_of(p.query, 3, p.keys.channels);
    a_.key_layout = layout_of_cache(p.keys, p.query.dtype);
    a_.value_layout = layout_of_cache(p.values, p.query.dtype);
    a_.divides_by_rounded_sum = !kIsFloat32<T> && !p.addressing.has_tables();
    a_.unit = ScoreUnit::of<T>(p);
    if (!take_fixed_shape(launcher.multiprocessors())) take_general_shape();
  }

  int rows() const { return a_.sizes.rows(); }

  void launch(const AttentionPlan& plan, Launcher& launcher) {
    // A block takes every so many items, and ends at once if there are fewer than the bound.
    constexpr int64_t kMostWaves = 64;
    a_.plan = plan;
    launcher.launch(kernel_,
                    smaller(most_items(plan, rows()) * a_.chunks, kMostWaves * launcher.multiprocessors()),
                    a_.sizes.threads(), shared_bytes_, a_);
  }

 private:
  // Takes the first of the shapes that can serve the call. If none can, the last stays.
  template <class... Shapes>
  bool take(bool values_in_keys) {
    return (take(Shapes::kSizes, attention_kernel<T, Shapes>(), values_in_keys) || ...);
  }

  bool take(BlockSizes sizes, void (*kernel)(AttentionArguments<T>), bool values_in_keys) {
    a_.sizes = sizes;
    a_.values_in_keys = values_in_keys;
    kernel_ = kernel;
    shared_bytes_ = a_.lay_out();
    const bool suits = a_.query_layout.suits(sizes.key_width) && a_.key_layout.suits(sizes.key_width) &&
                       a_.value_layout.suits(sizes.channels) && has_dense_mask_rows(a_.plan.p.rule);
    return shared_bytes_ <= shared_limit_ && (suits || !sizes.is_fixed());
  }

  bool take_fixed_shape(int multiprocessors) {
    if constexpr (kIsFloat32<T>) {
      return false;
    } else {
      if (a_.list == 0 && take<Decode<64>, Decode<128>, Decode<256>>(false)) return true;
      if (a_.list == 1 && take<Prefill<64>, Prefill<128>, Prefill<256>>(false)) return true;
      if (!values_are_in_keys(a_.plan.p)) return false;
      const bool fills_gpu =
          a_.list == 1 && most_items(a_.plan, Latent<64>::kSizes.rows()) >= multiprocessors;
      return (fills_gpu && take<Latent<64>>(true)) || take<Latent<16>>(true);
    }
  }

  void take_general_shape() {
    const bool values_in_keys = values_are_in_keys(a_.plan.p);
    if ((a_.list == 1 && take<Wide>(values_in_keys)) || take<Narrow, Least>(values_in_keys)) return;
    take<Least>(false);  // a chunk of values takes less room than a second tile of keys
  }

  AttentionArguments<T> a_{};
  void (*kernel_)(AttentionArguments<T>) = nullptr;
  int shared_bytes_ = 0;
  int shared_limit_;
};

// A bound on the states of one query head, from the shapes alone.
int64_t most_states(const AttentionPlan& plan) {
  const detail::AttentionProblem& p = plan.p;
  const int64_t keys = p.addressing.most_keys();
  int64_t of_sequence = 0;
  for (int64_t tokens = p.layout.packed() ? 1 : p.layout.tokens;
       tokens <= smaller(p.layout.most_tokens(), plan.most_split_tokens()); ++tokens) {
    const int splits = plan.most_splits(tokens, keys);
    if (splits > 1) of_sequence = larger(of_sequence, tokens * splits);
  }
  int64_t most = p.layout.sequences * of_sequence;
  if (p.layout.packed()) most = smaller(most, p.layout.tokens * plan.most_splits(1, keys));
  if (p.addressing.packed()) most = smaller(most, keys / (AttentionPlan::kKeysForEachRow * p.group));
  return most;
}

// Only the device knows the lengths, so a list is run if the shapes allow a sequence to be in it.
bool may_be_used(const AttentionPlan& plan, int list) {
  const int64_t most = plan.p.layout.most_tokens();
  const int64_t fewest = plan.p.layout.packed() ? 1 : most;
  return list >= plan.list_of(fewest) && list <= plan.list_of(most);
}

void launch_merge(const AttentionPlan& plan, Launcher& launcher) {
  constexpr int64_t kMostTokenGroups = 16;
  const detail::AttentionProblem& p = plan.p;
  const int64_t mean_tokens = p.layout.packed() ? p.layout.tokens / p.layout.sequences : p.layout.tokens;
  const MergeArguments a{plan, static_cast<int>(std::clamp<int64_t>(mean_tokens, 1, kMostTokenGroups)),
                         static_cast<int>(ceil_div(p.values.channels, kResultLanes * kRun))};
  const int64_t threads = p.layout.sequences * a.token_groups * p.query_heads * a.chunks * kResultLanes;
  launcher.launch(merge_splits, ceil_div(threads, kThreads), kThreads, 0, a);
}

template <class T>
void launch_attention(AttentionPlan plan, Launcher& launcher) {
  std::optional<Choice<T>> choices[2];
  for (int list = 0; list < 2; ++list) {
    if (may_be_used(plan, list)) plan.tile_rows[list] = choices[list].emplace(plan, list, launcher).rows();
  }
  launcher.set_plan_key({plan.tile_rows[0], plan.tile_rows[1], plan.state_room});
  launcher.launch(list_items, 1, kThreads, kThreads / kWarp * sizeof(int64_t), plan, Stage::kPlan);
  for (std::optional<Choice<T>>& choice : choices) {
    if (choice) choice->launch(plan, launcher);
  }
  if (plan.state_room > 0) return launch_merge(plan, launcher);
  if (plan.has_values_to_check()) launcher.launch(check_values, 1, kThreads, 0, plan);
}

}  // namespace

template <>
void launch(const detail::AttentionProblem& p, Launcher& launcher) {
  const auto starts = [&] { return launcher.allocate<int64_t>(p.layout.sequences + 1, Stage::kPlan); };
  AttentionPlan plan{{p, launcher.faults(), starts()}, {starts(), starts()}, {}, nullptr, starts(), 0};
  plan.state_room = most_states(plan);
  plan.states = launcher.allocate<float>(p.query_heads * plan.state_room * plan.state_floats());
  // fp16 holds an int8 query's codes and weights exactly, and so its GEMMs are those on integers. A cache
  // that has to be dequantised would be rounded, and takes fp32.
  const auto stays_codes = [](detail::KvFormat format) {
    return !format.dequantizes_each_key() && !format.scale_per_page();
  };
  const bool is_exact_in_half = p.int8_query && stays_codes(p.keys.format) && stays_codes(p.values.format);
  with_element(is_exact_in_half ? DType::kFloat16 : p.query.dtype,
               [&]<class T>(T) { launch_attention<T>(plan, launcher); });
}

}  // namespace attnkit::cuda
