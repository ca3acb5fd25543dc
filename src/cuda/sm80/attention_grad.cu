// Dense attention's backward pass. It runs twice, so that no sum needs an atomic and every bit repeats: once
// a block keeps a tile of queries and sweeps the keys, and once it keeps a tile of keys and sweeps the
// queries. The mask's gradient takes a third run.

#include "cuda/common/mask_gradient.h"
#include "cuda/common/packed_sequences.h"
#include "cuda/runtime/entry_points.h"
#include "cuda/sm80/attention_grad_tile.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = kGradientThreads;

// The host cannot count the tiles of packed sequences. So each sequence's tiles are numbered from here, which
// leaves them enough numbers and at most one to spare.
constexpr int64_t first_packed_tile(int64_t sequence, int64_t start) { return start / kKeptRows + sequence; }

// A block sums the gradients of one tile of kept rows, for one chunk of the channels.
template <class T, bool KeepsKeys>
class GradientBlock {
 public:
  ATTNKIT_DEVICE explicit GradientBlock(const GradientArguments<T>& a)
      : a_(a), p_(a.p), tile_{a, 0, 0, 0, 0} {}

  ATTNKIT_DEVICE void run() {
    if (!a_.is_valid() || !find_tile()) return;
    const Range rows = tile_.rows_to_sweep();
    const int first_head =
        static_cast<int>(KeepsKeys ? tile_.kept_head * p_.group : tile_.kept_head / p_.group);
#pragma unroll 1
    for (tile_.swept_head = first_head; tile_.swept_head < first_head + (KeepsKeys ? p_.group : 1);
         ++tile_.swept_head) {
      sweep(static_cast<unsigned>(rows.begin), static_cast<unsigned>(rows.end));
    }
    __syncthreads();
    write(0, KeepsKeys ? p_.grad_key : p_.grad_query);
    if constexpr (KeepsKeys) write(1, p_.grad_value);
  }

 private:
  using Dots = typename GradientTile<T, KeepsKeys>::Dots;

  // Returns false for a spare block.
  ATTNKIT_DEVICE bool find_tile() {
    // Under causality the first keys and the last queries have the most work.
    int64_t index = KeepsKeys ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    chunk_ = static_cast<int>(peel(index, a_.chunks));
    tile_.kept_head = static_cast<int>(peel(index, KeepsKeys ? p_.kv_heads : p_.query_heads));
    int64_t number = 0;
    if (p_.layout.packed()) {
      const View& starts = KeepsKeys ? p_.addressing.starts : p_.layout.starts;
      const auto first_tile = [&](int64_t sequence) {
        return first_packed_tile(sequence, starts.integer(sequence));
      };
      number = entry_holding(index, first_tile, p_.layout.sequences);
      index -= first_tile(number);
    } else {
      number = peel(index, p_.layout.sequences);
    }
    const DenseSequence sequence(p_, number);
    if (index * kKeptRows >= sequence.side(KeepsKeys).count) return false;
    tile_.first_kept = static_cast<int>(index * kKeptRows);
    if (thread_index() == 0) a_.sequence[0] = sequence;
    __syncthreads();
    return true;
  }

  ATTNKIT_DEVICE void sweep(unsigned begin, unsigned end) {
    const bool whole = a_.chunks == 1;  // then the kept rows stay, and the next swept ones arrive meanwhile
    bool is_started = false;
    int turn = 0;
#pragma unroll 1
    for (tile_.first_swept = begin; tile_.first_swept < end; tile_.first_swept += kSweptRows, turn ^= 1) {
      if (!tile_.stage()) {
        ptx::wait_for_copies();
        is_started = false;
        continue;
      }
      Dots dots;
      Dots value_dots;
      // The chunks go in the forward pass's order, so that a score has the same bits. The block's own chunk
      // is then loaded again for the sums.
      const int steps = a_.chunks + (chunk_ + 1 < a_.chunks ? 1 : 0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int chunk = step < a_.chunks ? step : chunk_;
        if (!is_started) {
          __syncthreads();
          tile_.start_both_sides(turn, chunk);
        }
        ptx::wait_for_copies();
        __syncthreads();
        is_started = whole && tile_.first_swept + kSweptRows < end;
        if (is_started) tile_.start_next_swept(turn ^ 1);
        if (step == a_.chunks) break;
        tile_.add_dots(dots, value_dots, turn, chunk);
      }
      tile_.differentiate(dots, value_dots, turn);
      add_weighted(0, dots, turn);
      if constexpr (KeepsKeys) add_weighted(1, value_dots, turn);
    }
  }

  ATTNKIT_DEVICE void add_weighted(int operand, Dots& weights, int turn) {
    add_pv(sums_[operand], weights, a_.swept.tiles[turn][operand],
           padded(tile_.chunk_of(operand, chunk_).width), a_.spare.from(tile_.warp_row()));
  }

  ATTNKIT_DEVICE void write(int operand, const View& gradient) {
    const Tile<float> results = a_.results.from(tile_.warp_row());
    const Chunk chunk = tile_.chunk_of(operand, chunk_);
    const DenseSequence::Rows all = a_.sequence->side(KeepsKeys);
    const int64_t first = int64_t{tile_.first_kept} + tile_.warp_row();
    sums_[operand].store(results, padded(chunk.width));
    __syncwarp();
    const auto line_of = [&](int row) {
      return Line{gradient.at(a_.sequence->number, all.first + first + row, tile_.kept_head), gradient.dtype,
                  gradient.strides[3], a_.kept.layouts[operand].channels};
    };
    write_tile(results, static_cast<int>(smaller(all.count - first, kStep)), chunk, line_of,
               [](int) { return 1.0F; });
    __syncwarp();
  }

  const GradientArguments<T>& a_;
  const detail::AttentionGradProblem& p_;
  GradientTile<T, KeepsKeys> tile_;
  int chunk_ = 0;
  Sums<1, kGradientChunk<T> / 8> sums_[KeepsKeys ? 2 : 1];
};

template <class T, bool KeepsKeys>
__global__ void __launch_bounds__(kThreads, 2) sum_gradients(const __grid_constant__ GradientArguments<T> a) {
  GradientBlock<T, KeepsKeys>(a).run();
}

template <class T>
struct MaskArguments : GradientArguments<T> {
  MaskGradientTiling tiling;
};

template <class T, class Dots>
ATTNKIT_DEVICE void add_mask_term(const GradientTile<T, false>& tile, Dots& sums) {
  const Range keys = Range{0, kSweptRows}.shifted(tile.first_swept);
  if (tile.rows_to_sweep().intersect(keys).empty() || !tile.stage()) return;
  Dots dots;
  Dots value_dots;
#pragma unroll 1
  for (int chunk = 0; chunk < tile.a.chunks; ++chunk) {
    __syncthreads();
    tile.start_both_sides(0, chunk);
    ptx::wait_for_copies();
    __syncthreads();
    tile.add_dots(dots, value_dots, 0, chunk);
  }
  tile.differentiate_mask(dots, value_dots, 0);
  sums.for_each_pair(dots, [](int, int, float& sum, float term) { sum += term; });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) sum_mask_gradient(const __grid_constant__ MaskArguments<T> a) {
  using QueryTile = GradientTile<T, false>;
  if (!a.is_valid()) return;
  const MaskGradientShare share(a.tiling);
  typename QueryTile::Dots sums;
  const Range sequences = share.sequences();
#pragma unroll 1
  for (int64_t number = sequences.begin; number < sequences.end; ++number) {
    const DenseSequence sequence(a.p, number);
    if (thread_index() == 0) a.sequence[0] = sequence;
    __syncthreads();
    share.for_each_term(
        {1, a.p.query_heads, sequence.queries.count, 1, sequence.keys.count},
        [&](const ScoreAxes<int>& corner) {
          const int kv_head = corner[1] / static_cast<int>(a.p.group);
          add_mask_term(QueryTile{a, corner[1], corner[2], kv_head, static_cast<unsigned>(corner[4])}, sums);
        });
    __syncthreads();
  }
  sums.store(a.results.from(QueryTile::warp_row()));
  __syncthreads();
  share.write([&](int query, int, int key) { return *a.results.at(query, key); });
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
    float gradient = 0;
    float value_dot = 0;
    call.terms.at(sequence, blockIdx.x, token)->differentiate<float>({sink, 1}, gradient, value_dot);
    sum += gradient;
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

DenseRowTerms launch_dense_row_terms(const detail::AttentionGradProblem& p, Launcher& launcher) {
  const auto by_head = [](const View& view) { return view.swapped(1, 2); };
  const RowTerms* terms = launch_row_terms({{sequences_of_terms(p.layout), p.query_heads, p.layout.tokens, 1},
                                            p.values.channels,
                                            by_head(p.out).swapped(3, 4),
                                            by_head(p.grad_out).swapped(3, 4),
                                            by_head(p.softmax_max),
                                            by_head(p.softmax_sum),
                                            by_head(p.grad_lse)},
                                           launcher);
  return {terms, p.layout.packed() ? 0 : p.query_heads * p.layout.tokens, p.layout.tokens};
}

template <class T, bool KeepsKeys>
void launch_sweep(const GradientCall& call, Launcher& launcher) {
  const detail::AttentionGradProblem& p = call.p;
  GradientArguments<T> a{};
  static_cast<GradientCall&>(a) = call;
  const int shared_bytes = a.lay_out(KeepsKeys);
  const int64_t rows = KeepsKeys ? p.addressing.capacity : p.layout.tokens;
  const int64_t tiles = p.layout.packed() ? first_packed_tile(p.layout.sequences, rows)
                                          : ceil_div(rows, kKeptRows) * p.layout.sequences;
  launcher.launch(sum_gradients<T, KeepsKeys>, tiles * (KeepsKeys ? p.kv_heads : p.query_heads) * a.chunks,
                  kThreads, shared_bytes, a);
}

template <class T>
void launch_mask_gradient(const GradientCall& call, Launcher& launcher) {
  const detail::AttentionGradProblem& p = call.p;
  MaskArguments<T> a{};
  static_cast<GradientCall&>(a) = call;
  const int shared_bytes = a.lay_out(false);
  // The total of packed tokens must not decide how one sequence's terms are added.
  const auto most = [&](int64_t tokens) { return p.layout.packed() ? detail::kMaxLength : tokens; };
  a.tiling = {p.grad_mask,
              {p.layout.sequences, p.query_heads, most(p.layout.tokens), 1, most(p.addressing.capacity)},
              {1, 1, kKeptRows, 1, kSweptRows},
              launcher};
  launcher.launch(sum_mask_gradient<T>, a.tiling.blocks, kThreads, shared_bytes, a);
  a.tiling.add_shares(launcher);
}

}  // namespace

template <>
void launch(const detail::AttentionGradProblem& p, Launcher& launcher) {
  p.refuse_if(p.addressing.has_tables(), "paged keys");
  const GradientCall call{p, launch_dense_row_terms(p, launcher), launch_packing_check(p, launcher)};
  with_element(p.query.dtype, [&]<class T>(T) {
    launch_sweep<T, false>(call, launcher);
    launch_sweep<T, true>(call, launcher);
    if (p.grad_mask) launch_mask_gradient<T>(call, launcher);
  });
  if (p.grad_sinks)
    launcher.launch(sum_sink_gradients, p.query_heads, kThreads, kThreads / kWarp * sizeof(double), call);
}

}  // namespace attnkit::cuda
