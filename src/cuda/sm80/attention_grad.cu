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
// A larger head goes through shared memory in chunks, and a block sums the gradients of one of them.
constexpr int kChunkBytes = 256;

template <class T>
struct Side {
  View operands[2];  // [sequence, token, head, channel]
  RowLayout layouts[2];
  int64_t heads;
  int64_t rows;
  Tile<T> tiles[2][2];  // [turn][operand]
  Shared<RowTerms> terms[2];
};

template <class T>
struct Arguments {
  detail::AttentionGradProblem p;
  int64_t first_position;  // of each sequence's first query
  const RowTerms* terms;
  Side<T> kept, swept;
  int chunks;
  Tile<T> spare;
  Tile<float> results;  // takes the memory of the tiles
};

template <class T, bool KeepsKeys>
class GradientBlock {
 public:
  ATTNKIT_DEVICE explicit GradientBlock(const Arguments<T>& a) : a_(a), p_(a.p) {
    int64_t index = blockIdx.x;
    chunk_ = static_cast<int>(peel(index, a.chunks));
    head_ = static_cast<int>(peel(index, a.kept.heads));
    batch_ = static_cast<int>(peel(index, p_.layout.sequences));
    // Under causality the first keys and the last queries have the most work.
    first_ = static_cast<int>((KeepsKeys ? index : ceil_div(a.kept.rows, kKeptRows) - 1 - index) * kKeptRows);
  }

  ATTNKIT_DEVICE void run() {
    const Range own{first_, int64_t{first_} + kKeptRows};
    const Range seen = KeepsKeys ? tokens_at(p_.rule.positions_seeing(own))
                                 : p_.rule.visibility(length(), positions_of(own)).to_any;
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
  static constexpr int kChunk = kChunkBytes / sizeof(T);
  using Dots = Sums<1, kSweptRows / 8>;

  static ATTNKIT_DEVICE int warp_row() { return warp_index() * kStep; }
  ATTNKIT_DEVICE int64_t length() const { return p_.addressing.capacity; }
  ATTNKIT_DEVICE Range positions_of(Range tokens) const { return tokens.shifted(a_.first_position); }
  ATTNKIT_DEVICE Range tokens_at(Range positions) const { return positions.shifted(-a_.first_position); }
  ATTNKIT_DEVICE Chunk chunk_of(int operand, int index) const {
    return Chunk::of(a_.kept.layouts[operand].channels, index, kChunk);
  }

  ATTNKIT_DEVICE void start(const Side<T>& side, bool queries, int turn, int head, int64_t first, int rows,
                            int chunk) const {
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      start_copy(side.tiles[turn][operand], rows, side.layouts[operand], chunk_of(operand, chunk),
                 {thread_index(), kThreads}, [&](int r) {
                   return first + r < side.rows ? side.operands[operand].at(batch_, first + r, head)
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
    const bool whole = a_.chunks == 1;  // then the kept rows stay, and the next swept ones arrive meanwhile
    int turn = 0;
#pragma unroll 1
    for (unsigned first = begin; first < end; first += kSweptRows, turn ^= 1) {
      Dots dots;
      Dots value_dots;
      // The chunks go in the forward pass's order, so that a score has the same bits. The block's own chunk
      // is then loaded again for the sums.
      const int steps = a_.chunks + (chunk_ + 1 < a_.chunks ? 1 : 0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int chunk = step < a_.chunks ? step : chunk_;
        if (!whole || first == begin) {
          __syncthreads();
          start(a_.kept, !KeepsKeys, 0, head_, first_, kKeptRows, chunk);
          start(a_.swept, KeepsKeys, turn, head, first, kSweptRows, chunk);
        }
        ptx::wait_for_copies();
        __syncthreads();
        if (whole && first + kSweptRows < end)
          start(a_.swept, KeepsKeys, turn ^ 1, head, first + kSweptRows, kSweptRows, 0);
        if (step == a_.chunks) break;
        add_qk(dots, a_.kept.tiles[0][0].from(warp_row()), a_.swept.tiles[turn][0], chunk_of(0, chunk).width);
        add_qk(value_dots, a_.kept.tiles[0][1].from(warp_row()), a_.swept.tiles[turn][1],
               chunk_of(1, chunk).width);
      }
      differentiate(dots, value_dots, head, first, turn);
      const Tile<T> spare = a_.spare.from(warp_row());
      add_pv(sums_[0], dots, a_.swept.tiles[turn][0], padded(chunk_of(0, chunk_).width), spare);
      if constexpr (KeepsKeys)
        add_pv(sums_[1], value_dots, a_.swept.tiles[turn][1], padded(chunk_of(1, chunk_).width), spare);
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
    detail::Visibility visible = p_.rule.visibility(length(), positions_of(queries));
    if (queries.end > p_.layout.tokens) visible.to_all = {};
    if (p_.rule.classify(visible, keys) == TileKind::kPlain) {
      const RowRule row{scale_for(p_.rule, batch_), 0, 0, nullptr};
      return each([&](int, int, float dot) { return score_of(p_.rule, TileKind::kPlain, row, 0, dot); });
    }
    // Rows and keys count from the tile's corner, so the test for each score takes 32 bits and few registers.
    const int64_t position = a_.first_position + queries.begin;
    const auto within_tile = [](int64_t x) {
      return static_cast<int>(larger(smaller(x, kKeptRows), -kKeptRows));
    };
    const int rows = within_tile(p_.layout.tokens - queries.begin);
    const int columns = within_tile(length() - keys.begin);
    const int band_begin = within_tile(p_.rule.band.begin + position - keys.begin);
    const int band_end = within_tile(p_.rule.band.end + position - keys.begin);
    each([&](int row, int column, float dot) {
      if (row >= rows || column >= columns || column - row < band_begin || column - row >= band_end)
        return Score{-INFINITY, 0};
      const RowRule own =
          rule_for_row(p_.rule, batch_, queries.begin + row, KeepsKeys ? swept_head : head_, position + row);
      return score_of(p_.rule, TileKind::kMixed, own.from_key(p_.rule, keys.begin + column), 0, dot);
    });
  }

  ATTNKIT_DEVICE void write(int operand, const View& gradient) {
    const Tile<float> tile = a_.results.from(warp_row());
    const Chunk chunk = chunk_of(operand, chunk_);
    const int64_t first = int64_t{first_} + warp_row();
    sums_[operand].store(tile, padded(chunk.width));
    __syncwarp();
    const auto line_of = [&](int row) {
      return Line{gradient.at(batch_, first + row, head_), gradient.dtype, gradient.strides[3],
                  a_.kept.layouts[operand].channels};
    };
    write_tile(tile, static_cast<int>(smaller(a_.kept.rows - first, kStep)), chunk, line_of,
               [](int) { return 1.0F; });
    __syncwarp();
  }

  const Arguments<T>& a_;
  const detail::AttentionGradProblem& p_;
  int chunk_, head_, batch_, first_;
  Sums<1, kChunk / 8> sums_[KeepsKeys ? 2 : 1];
};

template <class T, bool KeepsKeys>
__global__ void __launch_bounds__(kThreads, 2) sum_gradients(const __grid_constant__ Arguments<T> a) {
  GradientBlock<T, KeepsKeys>(a).run();
}

struct SinkArguments {
  detail::AttentionGradProblem p;
  const RowTerms* terms;
};

// Each block takes one head. A sink is a key whose value is 0.
__global__ void __launch_bounds__(kThreads) sum_sink_gradients(const __grid_constant__ SinkArguments a) {
  const detail::AttentionGradProblem& p = a.p;
  const float sink = number(p.rule.sinks, blockIdx.x);
  double sum = 0;
  for (int64_t index = thread_index(); index < p.layout.sequences * p.layout.tokens; index += kThreads) {
    int64_t batch = index;
    const int64_t query = peel(batch, p.layout.tokens);
    float gradient = 0;
    float value_dot = 0;
    a.terms[(batch * gridDim.x + blockIdx.x) * p.layout.tokens + query].differentiate<float>(
        {sink, 1}, 1, gradient, value_dot);
    sum += gradient;
  }
  sum = prefix_sum(sum, Shared<double>{}.data()).total;
  if (thread_index() == 0)
    store_number(p.grad_sinks.at(blockIdx.x), p.grad_sinks.dtype, static_cast<float>(sum));
}

template <class T, bool KeepsKeys>
void launch_sweep(const detail::AttentionGradProblem& p, const RowTerms* terms, Launcher& launcher) {
  constexpr int kChunk = kChunkBytes / sizeof(T);
  const int widest = larger(p.keys.channels, p.values.channels);
  SharedLayout layout;
  const auto side = [&](bool keys, int rows, int turns) {
    const View first = keys ? p.keys.rows : p.query;
    const View second = keys ? p.values.rows : p.grad_out;
    Side<T> made{{first, second},
                 {layout_of<T>(first, 3, p.keys.channels), layout_of<T>(second, 3, p.values.channels)},
                 p.kv_heads * (keys ? 1 : p.group),
                 keys ? p.addressing.capacity : p.layout.tokens,
                 {},
                 {}};
    for (int turn = 0; turn < turns; ++turn) {
      for (Tile<T>& tile : made.tiles[turn]) tile = layout.tile<T>(rows, smaller(widest, kChunk));
      made.terms[turn] = layout.array<RowTerms>(keys ? 0 : rows);
    }
    return made;
  };
  Arguments<T> a{p,
                 p.layout.first_position(p.layout.tokens, p.addressing.capacity),
                 terms,
                 side(KeepsKeys, kKeptRows, 1),
                 side(!KeepsKeys, kSweptRows, 2),
                 static_cast<int>(ceil_div(widest, kChunk)),
                 layout.tile<T>(kIsFloat32<T> ? kKeptRows : 0, kSweptRows),
                 {}};
  layout.reuse_from(0);
  a.results = layout.tile<float>(kKeptRows, smaller(widest, kChunk));
  const int64_t blocks = ceil_div(a.kept.rows, kKeptRows) * p.layout.sequences * a.kept.heads * a.chunks;
  launcher.launch(sum_gradients<T, KeepsKeys>, blocks, kThreads, layout.bytes(), a);
}

}  // namespace

template <>
void launch(const detail::AttentionGradProblem& p, Launcher& launcher) {
  p.refuse_if(static_cast<bool>(p.rule.dropout), "dropout");
  p.refuse_if(p.layout.packed() || p.addressing.has_tables(), "packed queries or paged keys");
  const int64_t heads = p.query_heads;
  const auto by_head = [](const View& view) { return view.swapped(1, 2); };
  const RowTerms* terms = launch_row_terms({{p.layout.sequences, heads, p.layout.tokens, 1},
                                            p.values.channels,
                                            by_head(p.out).swapped(3, 4),
                                            by_head(p.grad_out).swapped(3, 4),
                                            by_head(p.softmax_max),
                                            by_head(p.softmax_sum),
                                            by_head(p.grad_lse)},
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
