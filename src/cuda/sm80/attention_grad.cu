// Dense attention's backward pass. It runs twice, so that no sum needs an atomic and every bit repeats: once
// a block keeps a tile of queries and sweeps the keys, and once it keeps a tile of keys and sweeps the
// queries. Each side is a pair of operands, (query, grad_out) or (key, value), so one kernel serves both.

#include "cuda/common/row_terms.h"
#include "cuda/runtime/entry_points.h"
#include "cuda/sm80/gemm.h"

namespace attnkit::cuda {
namespace {

constexpr int kKeptRows = 64;
constexpr int kSweptRows = 32;
constexpr int kThreads = kKeptRows / kStep * kWarp;
// A larger head goes through shared memory in slabs, and a block sums the gradients of one of them.
constexpr int kSlabBytes = 256;

template <class T>
struct Side {
  View operands[2];  // [batch, head, row, channel]
  RowLayout layouts[2];
  int64_t heads;
  int64_t rows;
  Tile<T> tiles[2][2];  // [turn][operand]
  Shared<RowTerms> terms[2];
};

template <class T>
struct Arguments {
  detail::AttentionGradProblem p;
  const RowTerms* terms;
  Side<T> kept, swept;
  int slabs;
  Tile<T> spare;
  Tile<float> results;  // in place of the tiles
};

template <class T, bool KeepsKeys>
class GradientBlock {
 public:
  ATTNKIT_DEVICE explicit GradientBlock(const Arguments<T>& a) : a_(a), p_(a.p) {
    int64_t index = blockIdx.x;
    slab_ = static_cast<int>(peel(index, a.slabs));
    head_ = static_cast<int>(peel(index, a.kept.heads));
    batch_ = static_cast<int>(peel(index, p_.batch));
    // Under causality the first keys and the last queries have the most work.
    first_ = static_cast<int>((KeepsKeys ? index : ceil_div(a.kept.rows, kKeptRows) - 1 - index) * kKeptRows);
  }

  ATTNKIT_DEVICE void run() {
    const int64_t last = int64_t{first_} + kKeptRows - 1;
    const Range seen = KeepsKeys ? Range{first_ - p_.band.end + 1, last - p_.band.begin + 1}
                                 : Range{first_ + p_.band.begin, last + p_.band.end};
    const Range rows = seen.intersect({0, a_.swept.rows});
    const int first_head = static_cast<int>(KeepsKeys ? head_ * p_.group : head_ / p_.group);
#pragma unroll 1
    for (int head = first_head; head < first_head + (KeepsKeys ? p_.group : 1); ++head) {
      sweep(head, static_cast<unsigned>(rows.begin), static_cast<unsigned>(rows.end));
    }
    __syncthreads();
    write(0, KeepsKeys ? p_.grad_key : p_.grad_query);
    if constexpr (KeepsKeys) write(1, p_.grad_value);
  }

 private:
  static constexpr int kSlab = kSlabBytes / sizeof(T);
  using Dots = Sums<1, kSweptRows / 8>;

  static ATTNKIT_DEVICE int warp_row() { return warp_index() * kStep; }
  ATTNKIT_DEVICE Slab slab_of(int operand, int index) const {
    return Slab::of(a_.kept.layouts[operand].channels, index, kSlab);
  }

  ATTNKIT_DEVICE void start(const Side<T>& side, bool queries, int turn, int head, int64_t first, int rows,
                            int slab) const {
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      start_copy(side.tiles[turn][operand], rows, side.layouts[operand], slab_of(operand, slab),
                 {thread_index(), kThreads}, [&](int r) {
                   return first + r < side.rows ? side.operands[operand].at(batch_, head, first + r)
                                                : nullptr;
                 });
    }
    if (const int r = thread_index(); queries && r < rows) {
      const int64_t query = smaller(first + r, side.rows - 1);
      ptx::copy_async<sizeof(RowTerms)>(&side.terms[turn][r],
                                        a_.terms + (batch_ * side.heads + head) * side.rows + query);
    }
  }

  ATTNKIT_DEVICE void sweep(int head, unsigned begin, unsigned end) {
    const bool whole = a_.slabs == 1;  // then the kept rows stay, and the next swept ones arrive meanwhile
    int turn = 0;
#pragma unroll 1
    for (unsigned first = begin; first < end; first += kSweptRows, turn ^= 1) {
      Dots dots;
      Dots value_dots;
      // In the forward pass's order, so that a score has its bits. Then the block's own slab, for the sums.
      const int steps = a_.slabs + (slab_ + 1 < a_.slabs ? 1 : 0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int slab = step < a_.slabs ? step : slab_;
        if (!whole || first == begin) {
          __syncthreads();
          start(a_.kept, !KeepsKeys, 0, head_, first_, kKeptRows, slab);
          start(a_.swept, KeepsKeys, turn, head, first, kSweptRows, slab);
        }
        ptx::wait_for_copies();
        __syncthreads();
        if (whole && first + kSweptRows < end)
          start(a_.swept, KeepsKeys, turn ^ 1, head, first + kSweptRows, kSweptRows, 0);
        if (step == a_.slabs) break;
        add_dots(dots, a_.kept.tiles[0][0].from(warp_row()), a_.swept.tiles[turn][0], slab_of(0, slab).width);
        add_dots(value_dots, a_.kept.tiles[0][1].from(warp_row()), a_.swept.tiles[turn][1],
                 slab_of(1, slab).width);
      }
      differentiate(dots, value_dots, head, first, turn);
      const Tile<T> spare = a_.spare.from(warp_row());
      add_weighted(sums_[0], dots, a_.swept.tiles[turn][0], padded(slab_of(0, slab_).width), spare);
      if constexpr (KeepsKeys)
        add_weighted(sums_[1], value_dots, a_.swept.tiles[turn][1], padded(slab_of(1, slab_).width), spare);
    }
  }

  ATTNKIT_DEVICE void differentiate(Dots& dots, Dots& value_dots, int swept_head, int64_t first_swept,
                                    int turn) const {
    const int64_t first_kept = int64_t{first_} + warp_row();
    const Range kept{first_kept, first_kept + kStep};
    const Range swept{first_swept, first_swept + kSweptRows};
    const Range queries = KeepsKeys ? swept : kept;
    const Range keys = KeepsKeys ? kept : swept;
    const auto each = [&](auto score_at) {
      dots.for_each_pair(value_dots, [&](int slot, int column, float& dot, float& value_dot) {
        const int row = Dots::row_of(slot);
        const RowTerms terms = KeepsKeys ? a_.swept.terms[turn][column] : a_.kept.terms[0][warp_row() + row];
        terms.template differentiate<T>(KeepsKeys ? score_at(column, row, dot) : score_at(row, column, dot),
                                        1, dot, value_dot);
      });
    };
    const bool all_visible = queries.end <= p_.queries && keys.end <= p_.keys &&
                             keys.begin - queries.end + 1 >= p_.band.begin &&
                             keys.end - queries.begin <= p_.band.end;
    if (all_visible && !p_.mask && p_.rule.softcap == 0) {
      return each([&](int, int, float dot) { return Score{dot * p_.rule.scale, p_.rule.scale}; });
    }
    each([&](int row, int column, float dot) {
      const int64_t query = queries.begin + row;
      const int64_t key = keys.begin + column;
      if (query >= p_.queries || key >= p_.keys || key - query < p_.band.begin || key - query >= p_.band.end)
        return Score{-INFINITY, 0};
      return score_of(p_.rule, dot, p_.mask.at(batch_, KeepsKeys ? swept_head : head_, query, key),
                      p_.mask.dtype);
    });
  }

  ATTNKIT_DEVICE void write(int operand, const View& gradient) {
    const Tile<float> tile = a_.results.from(warp_row());
    const Slab slab = slab_of(operand, slab_);
    const int64_t first = int64_t{first_} + warp_row();
    sums_[operand].store(tile, padded(slab.width));
    __syncwarp();
    const auto line_of = [&](int row) {
      return Line{gradient.at(batch_, head_, first + row), gradient.dtype, gradient.strides[3],
                  a_.kept.layouts[operand].channels};
    };
    write_tile(tile, static_cast<int>(smaller(a_.kept.rows - first, kStep)), slab, line_of,
               [](int) { return 1.0F; });
    __syncwarp();
  }

  const Arguments<T>& a_;
  const detail::AttentionGradProblem& p_;
  int slab_, head_, batch_, first_;
  Sums<1, kSlab / 8> sums_[KeepsKeys ? 2 : 1];
};

template <class T, bool KeepsKeys>
__global__ void __launch_bounds__(kThreads, 2) sum_gradients(const __grid_constant__ Arguments<T> a) {
  GradientBlock<T, KeepsKeys>(a).run();
}

struct SinkArguments {
  detail::AttentionGradProblem p;
  const RowTerms* terms;
};

// A block for each head. A sink is a key whose value is 0.
__global__ void __launch_bounds__(kThreads) sum_sink_gradients(const __grid_constant__ SinkArguments a) {
  const detail::AttentionGradProblem& p = a.p;
  const float sink = number(p.sinks, blockIdx.x);
  double sum = 0;
  for (int64_t index = thread_index(); index < p.batch * p.queries; index += kThreads) {
    int64_t batch = index;
    const int64_t query = peel(batch, p.queries);
    float gradient = 0;
    float value_dot = 0;
    a.terms[(batch * gridDim.x + blockIdx.x) * p.queries + query].differentiate<float>({sink, 1}, 1, gradient,
                                                                                       value_dot);
    sum += gradient;
  }
  sum = prefix_sum(sum, Shared<double>{}.data()).total;
  if (thread_index() == 0)
    store_number(p.grad_sinks.at(blockIdx.x), p.grad_sinks.dtype, static_cast<float>(sum));
}

template <class T, bool KeepsKeys>
void launch_sweep(const detail::AttentionGradProblem& p, const RowTerms* terms, Launcher& launcher) {
  constexpr int kSlab = kSlabBytes / sizeof(T);
  const int widest = larger(p.channels, p.value_channels);
  SharedLayout layout;
  const auto side = [&](bool keys, int rows, int turns) {
    const View first = keys ? p.key : p.query;
    const View second = keys ? p.value : p.grad_out;
    Side<T> made{{first, second},
                 {layout_of<T>(first, 3, p.channels), layout_of<T>(second, 3, p.value_channels)},
                 p.kv_heads * (keys ? 1 : p.group),
                 keys ? p.keys : p.queries,
                 {},
                 {}};
    for (int turn = 0; turn < turns; ++turn) {
      for (Tile<T>& tile : made.tiles[turn]) tile = layout.tile<T>(rows, smaller(widest, kSlab));
      made.terms[turn] = layout.array<RowTerms>(keys ? 0 : rows);
    }
    return made;
  };
  Arguments<T> a{p,
                 terms,
                 side(KeepsKeys, kKeptRows, 1),
                 side(!KeepsKeys, kSweptRows, 2),
                 static_cast<int>(ceil_div(widest, kSlab)),
                 layout.tile<T>(kIsFloat32<T> ? kKeptRows : 0, kSweptRows),
                 {}};
  layout.reuse_from(0);
  a.results = layout.tile<float>(kKeptRows, smaller(widest, kSlab));
  const int64_t blocks = ceil_div(a.kept.rows, kKeptRows) * p.batch * a.kept.heads * a.slabs;
  launcher.launch(sum_gradients<T, KeepsKeys>, blocks, kThreads, layout.bytes(), a);
}

}  // namespace

template <>
void launch(const detail::AttentionGradProblem& p, Launcher& launcher) {
  const int64_t heads = p.kv_heads * p.group;
  const RowTerms* terms = launch_row_terms({{p.batch, heads, p.queries, 1},
                                            p.value_channels,
                                            p.out.swapped(3, 4),
                                            p.grad_out.swapped(3, 4),
                                            p.softmax_max,
                                            p.softmax_sum,
                                            p.grad_lse},
                                           launcher);
  with_element(p.query.dtype, [&](auto element) {
    launch_sweep<decltype(element), false>(p, terms, launcher);
    launch_sweep<decltype(element), true>(p, terms, launcher);
  });
  if (p.grad_sinks)
    launcher.launch(sum_sink_gradients, heads, kThreads, kThreads / kWarp * sizeof(double),
                    SinkArguments{p, terms});
}

}  // namespace attnkit::cuda
