// Dense attention's backward pass. It runs twice, so that no sum needs an atomic and every bit repeats: once
// a block keeps a tile of queries and sweeps the keys, and once it keeps a tile of keys and sweeps the
// queries. The mask's gradient takes a third run.

#include "cuda/common/mask_gradient.h"
#include "cuda/common/packed_sequences.h"
#include "cuda/runtime/entry_points.h"
#include "cuda/sm80/attention_grad/tile.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 128;

template <class T>
using MaskShape = GeneralGradient<kGeneralGradientChannels<T>, false>;
template <class T>
using MaskTile = GradientTile<T, MaskShape<T>>;

template <class T>
struct MaskArguments : GradientArguments<T> {
  MaskGradientTiling tiling;
};

template <class T, class Dots>
ATTNKIT_DEVICE void add_mask_term(const MaskTile<T>& tile, Dots& sums) {
  const ScoreRule& rule = tile.a.p.rule;
  if (tile.first_swept >= tile.item().end || tile.first_swept + MaskTile<T>::kSweptRows <= tile.item().begin)
    return;
  Dots scores;
  Dots value_dots;
  tile.load_and_multiply(scores, value_dots);
  tile.apply_rule(scores);
  if (rule.dropout) tile.draw_dropout().apply(value_dots, rule.dropout.kept_gain);
  tile.for_each_with_terms(sums, [&](const RowTerms& terms, int slot, int i, float& sum) {
    sum += terms.score_gradient<T>(scores.at[slot][i], value_dots.at[slot][i]);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) sum_mask_gradient(const __grid_constant__ MaskArguments<T> a) {
  static_assert(MaskTile<T>::kThreads == kThreads);
  if (!a.is_valid()) return;
  const MaskGradientShare share(a.tiling);
  typename MaskTile<T>::Dots sums;
  const Range sequences = share.sequences();
#pragma unroll 1
  for (int64_t number = sequences.begin; number < sequences.end; ++number) {
    const DenseSequence s(a.p, number);
    share.for_each_term(
        {1, a.p.query_heads, s.queries.count, 1, s.keys.count}, [&](const ScoreAxes<int>& corner) {
          if (thread_index() == 0) a.memory.item[0] = MaskTile<T>::item_for(a, s, corner[1], corner[2], 0);
          __syncthreads();
          add_mask_term<T>({a, a.memory.item->end_head - 1, static_cast<unsigned>(corner[4]), 0}, sums);
          __syncthreads();
        });
  }
  sums.store(a.memory.results.from(MaskTile<T>::warp_row()));
  __syncthreads();
  share.write([&](int query, int, int key) { return *a.memory.results.at(query, key); });
}

constexpr int64_t sequences_of_terms(const detail::QueryLayout& layout) {
  return layout.packed() ? 1 : layout.sequences;
}

// Each block takes one head. A sink is a key whose value is 0.
__global__ void __launch_bounds__(kThreads) sum_sink_gradients(const __grid_constant__ GradientCall call) {
  const detail::AttentionGradProblem& p = call.p;
  const float sink = number(p.rule.sinks, blockIdx.x);
  double sum = 0;
  for (int64_t index = thread_index(); index < sequences_of_terms(p.layout) * p.layout.tokens;
       index += kThreads) {
    int64_t sequence = index;
    const int64_t token = peel(sequence, p.layout.tokens);
    const auto statistic = [&](const View& view) {
      return element<float>(view.at(sequence, token, blockIdx.x));
    };
    const float weights = statistic(p.softmax_sum);
    const float below = ptx::at_most_zero(sink - larger(statistic(p.softmax_max), kNoMaximum));
    sum -= weights == 0 ? 0 : expf(below) / weights * call.terms.at(sequence, blockIdx.x, token)->delta;
  }
  sum = prefix_sum(sum, Shared<double>{}.data()).total;
  if (thread_index() == 0)
    store_number(p.grad_sinks.at(blockIdx.x), p.grad_sinks.dtype, static_cast<float>(sum));
}

struct PackingArguments {
  detail::AttentionProblem p;
  Faults faults;
  bool* is_valid;
};

__global__ void __launch_bounds__(kThreads) judge_packing(const __grid_constant__ PackingArguments a) {
  const bool is_valid = check_packing(a.p, a.faults);
  if (thread_index() == 0) *a.is_valid = is_valid;
}

// Every run checks the starts anew, so a plan does not depend on them.
const bool* launch_packing_check(const detail::AttentionProblem& p, Launcher& launcher) {
  if (!p.layout.packed()) return nullptr;
  const PackingArguments arguments{p, launcher.faults(), launcher.allocate<bool>(1)};
  launcher.launch(judge_packing, 1, kThreads, 0, arguments);
  return arguments.is_valid;
}

DenseRowTerms launch_dense_row_terms(const detail::AttentionGradProblem& p, const ScoreUnit& unit,
                                     Launcher& launcher) {
  const auto by_head = [](const View& view) { return view.swapped(1, 2); };
  const RowTerms* terms = launch_row_terms({{sequences_of_terms(p.layout), p.query_heads, p.layout.tokens, 1},
                                            p.values.channels,
                                            p.rule.scale,
                                            unit,
                                            by_head(p.out).swapped(3, 4),
                                            by_head(p.grad_out).swapped(3, 4),
                                            by_head(p.softmax_max),
                                            by_head(p.softmax_sum),
                                            by_head(p.grad_lse)},
                                           launcher);
  return {terms, p.layout.packed() ? 0 : p.query_heads * p.layout.tokens, p.layout.tokens};
}

// Returns false, and launches nothing, if a fixed shape cannot serve the call.
template <class T, class Shape>
bool launch_shape(const GradientCall& call, Launcher& launcher) {
  constexpr GradientSizes kSizes = Shape::kSizes;
  const detail::AttentionGradProblem& p = call.p;
  const GradientArguments<T> a(call, kSizes);
  if (kSizes.is_fixed() && (!a.suits(kSizes.width) || a.memory.bytes > launcher.shared_limit())) return false;
  const int64_t rows = kSizes.keeps_keys ? p.addressing.capacity : p.layout.tokens;
  const int64_t tiles = p.layout.packed() ? first_packed_tile(p.layout.sequences, rows, kSizes.kept_rows())
                                          : ceil_div(rows, kSizes.kept_rows()) * p.layout.sequences;
  launcher.launch(gradient_kernel<T, Shape>(),
                  tiles * (kSizes.keeps_keys ? p.kv_heads : p.query_heads) * a.chunks, kSizes.threads(),
                  a.memory.bytes, a);
  return true;
}

template <class T, template <int> class Fixed>
void launch_sweep(const GradientCall& call, Launcher& launcher) {
  if constexpr (!kIsFloat32<T>) {
    if (launch_shape<T, Fixed<64>>(call, launcher) || launch_shape<T, Fixed<128>>(call, launcher) ||
        launch_shape<T, Fixed<256>>(call, launcher)) {
      return;
    }
  }
  launch_shape<T, GeneralGradient<kGeneralGradientChannels<T>, Fixed<64>::kSizes.keeps_keys>>(call, launcher);
}

template <class T>
void launch_mask_gradient(const GradientCall& call, Launcher& launcher) {
  const detail::AttentionGradProblem& p = call.p;
  MaskArguments<T> a{{call, MaskShape<T>::kSizes}, {}};
  // The total of packed tokens must not decide how one sequence's terms are added.
  const auto most = [&](int64_t tokens) { return p.layout.packed() ? detail::kMaxLength : tokens; };
  a.tiling = {p.grad_mask,
              {p.layout.sequences, p.query_heads, most(p.layout.tokens), 1, most(p.addressing.capacity)},
              {1, 1, MaskTile<T>::kKeptRows, 1, MaskTile<T>::kSweptRows},
              launcher};
  launcher.launch(sum_mask_gradient<T>, a.tiling.blocks, kThreads, a.memory.bytes, a);
  a.tiling.add_shares(launcher);
}

}  // namespace

template <>
void launch(const detail::AttentionGradProblem& p, Launcher& launcher) {
  p.refuse_if(p.addressing.has_tables(), "paged keys");
  with_element(p.query.dtype, [&]<class T>(T) {
    const ScoreUnit unit = ScoreUnit::of<T>(p);
    const GradientCall call{p, unit, launch_dense_row_terms(p, unit, launcher),
                            launch_packing_check(p, launcher)};
    launch_sweep<T, KeptQueries>(call, launcher);
    launch_sweep<T, KeptKeys>(call, launcher);
    if (p.grad_mask) launch_mask_gradient<T>(call, launcher);
    if (p.grad_sinks)
      launcher.launch(sum_sink_gradients, p.query_heads, kThreads, kThreads / kWarp * sizeof(double), call);
  });
}

}  // namespace attnkit::cuda
