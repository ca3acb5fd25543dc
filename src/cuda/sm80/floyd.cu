// Floyd attention and its gradient. A block works on a cube of 16 n by 16 m by 16 pivots. The first pair has
// one GEMM for each n, and the second pair one for each m, so warp w takes n = w of the one and m = w of the
// other. Their results meet in shared memory, where each thread takes 8 cells.
//
// The gradients sum over three different axes, and the mask's over any. Each sum has a pass of its own, which
// recomputes the scores, so that none needs an atomic and every bit repeats.

#include <utility>

#include "cuda/common/mask_gradient.h"
#include "cuda/common/row_terms.h"
#include "cuda/runtime/entry_points.h"
#include "cuda/sm80/gemm.h"

namespace attnkit::cuda {
namespace {

constexpr int kEdge = kStep;
constexpr int kThreads = kEdge * kWarp;
constexpr int kCells = kEdge * kEdge * kEdge / kThreads;
// A larger head goes through shared memory in chunks, and a block sums one of them.
constexpr int kMostChunkBytes = 128;

enum class Pass {
  kOutput,         // keeps (n, m) and sweeps the pivots
  kQueryGradient,  // the same
  kPairGradient,   // keeps (n, pivot) and sweeps m. With n and m exchanged it serves the second pair
  kMaskGradient,   // keeps a cube of the mask's entries and sweeps the axes along which it broadcasts
};

// kEdge tiles of kEdge rows.
template <class T>
struct Cube {
  Tile<T> rows;
  int slice_pitch = 0;

  Cube() = default;
  // The gap between slices keeps `across` free of bank conflicts.
  Cube(SharedLayout& layout, int pitch, int gap) : slice_pitch(kEdge * pitch + gap) {
    rows = {layout.array<T>(kEdge * slice_pitch).offset, pitch};
  }

  static Cube for_gemm(SharedLayout& layout, int channels) {
    return {layout, padded(channels) + kVectorElements<T>, kVectorElements<T>};
  }

  ATTNKIT_DEVICE Tile<T> slice(int index) const { return rows.from(0, index * slice_pitch); }
  // The tile made of that row of every slice.
  ATTNKIT_DEVICE Tile<T> across(int row) const { return {rows.from(row).offset, slice_pitch}; }
};

struct Operand {
  View view;  // [batch, head, slice, row, channel]
  RowLayout layout;
};

template <class T>
struct Arguments {
  detail::FloydGradProblem p;
  Operand query_side[3];  // the query, key1 and key2
  Operand value_side[3];  // grad_out, value1 and value2
  const RowTerms* terms;
  int64_t n_step, m_step;  // in the numbering of pairs that `terms` and dropout use
  MaskGradientTiling mask_tiling;
  int chunk_channels;
  int chunks;

  Shared<float> row_factors;  // [n, m]
  Cube<T> operands[3];
  Cube<float> dots[2];
  Cube<T> weights[2];   // takes the memory of the dots
  Cube<float> results;  // takes the memory of the operands
};

template <class T, Pass Kind>
class FloydBlock {
 public:
  ATTNKIT_DEVICE explicit FloydBlock(const Arguments<T>& a) : a_(a), p_(a.p) {}

  ATTNKIT_DEVICE void sweep() {
    // The block's index is taken apart in 32 bits. In 64, the compiler keeps a quotient and spills it.
    unsigned index = blockIdx.x;
    const auto next_digit = [&](int64_t size) {
      const unsigned digit = index % static_cast<unsigned>(size);
      index /= static_cast<unsigned>(size);
      return static_cast<int>(digit);
    };
    chunk_ = next_digit(a_.chunks);
    (kSweepsM ? k_ : m_) = next_digit(ceil_div(kSweepsM ? p_.pivots : p_.m, kEdge)) * kEdge;
    n_ = next_digit(ceil_div(p_.n, kEdge)) * kEdge;
    head_ = next_digit(p_.heads);
    batch_ = static_cast<int>(index);
    int& swept = kSweepsM ? m_ : k_;
#pragma unroll 1
    for (swept = 0; swept < (kSweepsM ? p_.m : p_.pivots); swept += kEdge) step();
    __syncthreads();
    if constexpr (kSweepsM) {
      write_pair_gradient(sums_[0], p_.gradients.key1);
      write_pair_gradient(sums_[1], p_.gradients.value1);
    } else {
      write_pairs(Kind == Pass::kOutput ? p_.out : p_.gradients.query);
    }
  }

  ATTNKIT_DEVICE void sum_mask_gradient() {
    const MaskGradientShare share(a_.mask_tiling);
    const Range batches = share.sequences();
    Cells sums{};
#pragma unroll 1
    for (batch_ = static_cast<int>(batches.begin); batch_ < batches.end; ++batch_) {
      share.for_each_term({1, p_.heads, p_.n, p_.m, p_.pivots}, [&](const ScoreAxes<int>& corner) {
        head_ = corner[1];
        n_ = corner[2];
        m_ = corner[3];
        k_ = corner[4];
        Cells value_cells = dots_of(a_.value_side, false);
        const Cells cells = dots_of(a_.query_side, false);
        apply_dropout(value_cells, p_.rule.dropout.kept_gain);
        const RowTerms terms = pair_terms();
#pragma unroll
        for (int i = 0; i < kCells; ++i)
          sums.at[i] += terms.mask_gradient<T>(score_at(i, cells.at[i]), value_cells.at[i]);
      });
    }
    // No other thread reads these cells of the dots.
#pragma unroll
    for (int i = 0; i < kCells; ++i)
      *a_.dots[0].slice(warp_index()).at(cell_m(), first_cell() + i) = sums.at[i];
    __syncthreads();
    share.write([&](int n, int m, int pivot) { return *a_.dots[0].slice(n).at(m, pivot); });
  }

 private:
  static constexpr bool kSweepsM = Kind == Pass::kPairGradient;
  using Dots = Sums<1, kEdge / 8>;
  using Totals = Sums<1, kMostChunkBytes / sizeof(T) / 8>;
  using Cells = Floats<kCells>;

  // This thread's cells have the warp's n.
  static ATTNKIT_DEVICE int cell_m() { return lane_index() / 2; }
  static ATTNKIT_DEVICE int first_cell() { return lane_index() % 2 * kCells; }

  ATTNKIT_DEVICE Chunk chunk_of(int index) const { return Chunk::of(p_.channels, index, a_.chunk_channels); }
  ATTNKIT_DEVICE bool has_pair() const { return n_ + warp_index() < p_.n && m_ + cell_m() < p_.m; }
  ATTNKIT_DEVICE int64_t pair_number() const {
    return (batch_ * p_.heads + head_) * p_.n * p_.m + (n_ + warp_index()) * a_.n_step +
           (m_ + cell_m()) * a_.m_step;
  }

  ATTNKIT_DEVICE RowTerms pair_terms() const { return has_pair() ? a_.terms[pair_number()] : RowTerms{}; }

  // The warp's slice of an operand that lies over (n, m), (n, pivot) or (m, pivot), as `axes` is 0, 1 or 2.
  ATTNKIT_DEVICE void start(int buffer, const Operand& operand, int axes, int chunk) const {
    const int slice = (axes == 2 ? m_ : n_) + warp_index();
    const int first = axes == 0 ? m_ : k_;
    // Either type holds the count. Each pass has the one with which it spills no register on sm_80 or sm_90.
    using Count = std::conditional_t<kSweepsM, int64_t, int>;
    const auto rows =
        static_cast<Count>(slice < (axes == 2 ? p_.m : p_.n) ? (axes == 0 ? p_.m : p_.pivots) - first : 0);
    start_copy(a_.operands[buffer].slice(warp_index()), kEdge, operand.layout, chunk_of(chunk),
               {lane_index(), kWarp},
               [&](int r) { return r < rows ? operand.view.at(batch_, head_, slice, first + r) : nullptr; });
  }

  // x[n, m] . (first[n, k] + second[m, k])
  ATTNKIT_DEVICE Cells dots_of(const Operand (&side)[3], bool first_is_there) const {
    const int warp = warp_index();
    Dots by_n;
    Dots by_m;
#pragma unroll 1
    for (int chunk = 0; chunk < a_.chunks; ++chunk) {
      __syncthreads();
#pragma unroll 1
      for (int axes = first_is_there ? 1 : 0; axes < 3; ++axes) start(axes, side[axes], axes, chunk);
      ptx::wait_for_copies();
      __syncthreads();
      add_qk(by_n, a_.operands[0].slice(warp), a_.operands[1].slice(warp), chunk_of(chunk).width);
      add_qk(by_m, a_.operands[0].across(warp), a_.operands[2].slice(warp), chunk_of(chunk).width);
    }
    by_n.store(a_.dots[0].slice(warp));
    by_m.store(a_.dots[1].across(warp));
    __syncthreads();
    Cells cells;
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      cells.at[i] = *a_.dots[0].slice(warp).at(cell_m(), first_cell() + i) +
                    *a_.dots[1].slice(warp).at(cell_m(), first_cell() + i);
    }
    return cells;
  }

  ATTNKIT_DEVICE Score score_at(int cell, float dot) const {
    const int pivot = k_ + first_cell() + cell;
    if (!has_pair() || pivot >= p_.pivots) return {-INFINITY, 0};
    // A pivot has no position, so it stands as key 0 of a row whose mask starts at its entry. The compiler
    // would otherwise keep each cell's distance and offset in registers for the whole sweep.
    const detail::Mask& mask = p_.rule.mask;
    const std::byte* entry =
        mask ? mask.rows.at(batch_, head_, n_ + warp_index(), m_ + cell_m()) + pivot * mask.key_stride
             : nullptr;
    const RowRule row{p_.rule.scale, 0, 0, entry};
    return score_of(p_.rule, TileKind::kMixed, DirectSite{p_.rule, row, 0}, dot);
  }

  // Zeros the cells whose weights dropout drops, and multiplies the others by `gain`.
  ATTNKIT_DEVICE void apply_dropout(Cells& cells, float gain) const {
    const detail::Dropout& dropout = p_.rule.dropout;
    if (!dropout) return;
    const uint64_t row_key = dropout.row_key(pair_number());
#pragma unroll 1
    for (int i = 0; i < kCells; ++i) {
      const bool kept = dropout.keeps(row_key, static_cast<uint32_t>(k_ + first_cell() + i));
      cells.shift_in(kept ? cells.at[0] * gain : 0);
    }
  }

  // Turns dot products into weights, relative to the pair's new maximum. Returns what its sums decay by.
  ATTNKIT_DEVICE float exponentiate(Cells& cells) {
    float max = max_;
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      cells.at[i] = score_at(i, cells.at[i]).value;
      max = fmaxf(max, cells.at[i]);
    }
    max = max_of_lanes<2>(max);
    const float decay = exp_for<T>(max_ - max);
    max_ = max;
    sum_ *= decay;
    divisor_ *= decay;
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      cells.at[i] = exp_for<T>(cells.at[i] - max);
      sum_ += cells.at[i];
      divisor_ += widen(narrow<T>(cells.at[i]));
    }
    // A dropped weight still counts in both sums. The others get their gain with the result, in fp32.
    apply_dropout(cells, 1);
    return decay;
  }

  ATTNKIT_DEVICE void store_weights(int cube, const Cells& cells) const {
    const Tile<T> slice = a_.weights[cube].slice(warp_index());
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      *(kSweepsM ? slice.at(first_cell() + i, cell_m()) : slice.at(cell_m(), first_cell() + i)) =
          narrow<T>(cells.at[i]);
    }
  }

  ATTNKIT_DEVICE void step() {
    const int warp = warp_index();
    Cells value_cells;
    if constexpr (Kind != Pass::kOutput) value_cells = dots_of(a_.value_side, false);
    Cells cells = dots_of(a_.query_side, Kind == Pass::kOutput && a_.chunks == 1 && k_ > 0);

    // What the weights multiply arrives while they are computed. With one chunk, the keys are still there.
    if constexpr (kSweepsM) {
      start(1, a_.query_side[0], 0, chunk_);
      start(2, a_.value_side[0], 0, chunk_);
    } else if (Kind == Pass::kOutput || a_.chunks > 1) {
#pragma unroll 1
      for (int axes = 1; axes < 3; ++axes)
        start(axes, (Kind == Pass::kOutput ? a_.value_side : a_.query_side)[axes], axes, chunk_);
    }
    if constexpr (Kind == Pass::kOutput) {
      const float decay = exponentiate(cells);
      if (first_cell() == 0) a_.row_factors[warp * kEdge + cell_m()] = decay;
    } else {
      apply_dropout(value_cells, p_.rule.dropout.kept_gain);
      const RowTerms terms = pair_terms();
#pragma unroll
      for (int i = 0; i < kCells; ++i)
        terms.differentiate<T>(score_at(i, cells.at[i]), cells.at[i], value_cells.at[i]);
      if constexpr (kSweepsM) apply_dropout(value_cells, p_.rule.dropout.kept_gain);
    }
    __syncthreads();
    store_weights(0, cells);
    if constexpr (kSweepsM) store_weights(1, value_cells);
    ptx::wait_for_copies();
    __syncthreads();

    if constexpr (Kind == Pass::kOutput) {
      sums_[0].for_each(
          [&](int slot, int, float& x) { x *= a_.row_factors[warp * kEdge + Totals::row_of(slot)]; });
      sums_[1].for_each(
          [&](int slot, int, float& x) { x *= a_.row_factors[Totals::row_of(slot) * kEdge + warp]; });
    }
    const int columns = padded(chunk_of(chunk_).width);
    add_pv(sums_[0], a_.weights[0].slice(warp), a_.operands[1].slice(warp), kEdge, columns);
    add_pv(sums_[1], kSweepsM ? a_.weights[1].slice(warp) : a_.weights[0].across(warp),
           a_.operands[2].slice(warp), kEdge, columns);
  }

  template <class FactorOf>
  ATTNKIT_DEVICE void write_slice(const View& view, int first, int64_t end, FactorOf factor_of) const {
    const int slice = n_ + warp_index();
    const auto line_of = [&](int row) {
      return Line{view.at(batch_, head_, slice, first + row), view.dtype, view.strides[4], p_.channels};
    };
    const int rows = slice < p_.n ? static_cast<int>(smaller(end - first, kEdge)) : 0;
    write_tile(a_.results.slice(warp_index()), rows, chunk_of(chunk_), line_of, factor_of);
  }

  ATTNKIT_DEVICE void write_pair_gradient(Totals& totals, const View& gradient) const {
    totals.store(a_.results.slice(warp_index()), padded(chunk_of(chunk_).width));
    __syncwarp();
    write_slice(gradient, k_, p_.pivots, [](int) { return 1.0F; });
    __syncwarp();
  }

  ATTNKIT_DEVICE void write_pairs(const View& view) {
    const int warp = warp_index();
    const int columns = padded(chunk_of(chunk_).width);
    sums_[1].store(a_.results.across(warp), columns);
    const float sum = Kind == Pass::kOutput ? sum_of_lanes<2>(sum_) : 1;
    float factor = 1;
    if constexpr (Kind == Pass::kOutput)
      factor = p_.rule.dropout.kept_gain / (kIsFloat32<T> ? sum : sum_of_lanes<2>(divisor_));
    if (first_cell() == 0) a_.row_factors[warp * kEdge + cell_m()] = sum == 0 ? 0 : factor;
    __syncthreads();
    sums_[0].for_each([&](int slot, int column, float x) {
      if (column < columns) *a_.results.slice(warp).at(Totals::row_of(slot), column) += x;
    });
    __syncwarp();
    write_slice(view, m_, p_.m, [&](int row) { return a_.row_factors[warp * kEdge + row]; });
    if (Kind != Pass::kOutput || !has_pair() || first_cell() != 0 || chunk_ != 0) return;
    if (p_.softmax_max)
      element<float>(p_.softmax_max.at(batch_, head_, n_ + warp, m_ + cell_m())) =
          sum == 0 ? -INFINITY : max_;
    if (p_.softmax_sum) element<float>(p_.softmax_sum.at(batch_, head_, n_ + warp, m_ + cell_m())) = sum;
  }

  const Arguments<T>& a_;
  const detail::FloydGradProblem& p_;
  int chunk_ = 0, head_ = 0, batch_ = 0;
  int n_ = 0, m_ = 0, k_ = 0;  // the cube's corner
  Totals sums_[2];
  float max_ = kNoMaximum;
  float sum_ = 0;  // of this thread's weights
  // The same as the PV product takes them. Dividing by it lets an offset in the values reach the output
  // exactly, and cancel in the gradients.
  float divisor_ = 0;
};

template <class T, Pass Kind>
__global__ void __launch_bounds__(kThreads, 1) sweep_cubes(const __grid_constant__ Arguments<T> a) {
  if constexpr (Kind == Pass::kMaskGradient) {
    FloydBlock<T, Kind>(a).sum_mask_gradient();
  } else {
    FloydBlock<T, Kind>(a).sweep();
  }
}

// Lays out the shared memory, and returns its bytes.
template <class T>
int lay_out(Arguments<T>& a, int chunk_channels) {
  a.chunk_channels = chunk_channels;
  a.chunks = static_cast<int>(ceil_div(a.p.channels, chunk_channels));
  const int width = smaller(a.p.channels, chunk_channels);
  SharedLayout layout;
  a.row_factors = layout.array<float>(kEdge * kEdge);
  for (Cube<T>& cube : a.operands) cube = Cube<T>::for_gemm(layout, width);
  for (Cube<float>& cube : a.dots) cube = {layout, kEdge + 1, 2};
  layout.reuse_from(a.dots[0].rows.offset);
  for (Cube<T>& cube : a.weights)
    cube = kIsFloat32<T> ? Cube<T>(layout, kEdge + 1, 2) : Cube<T>::for_gemm(layout, kEdge);
  layout.reuse_from(a.operands[0].rows.offset);
  a.results = Cube<float>::for_gemm(layout, width);
  return layout.bytes();
}

template <Pass Kind>
void launch_pass(const detail::FloydGradProblem& p, const RowTerms* terms, bool exchanged,
                 Launcher& launcher) {
  with_element(p.inputs.query.dtype, [&]<class T>(T) {
    const auto operand = [&](const View& view) { return Operand{view, layout_of<T>(view, 4, p.channels)}; };
    Arguments<T> a{};
    a.p = p;
    a.query_side[0] = operand(p.inputs.query);
    a.query_side[1] = operand(p.inputs.key1);
    a.query_side[2] = operand(p.inputs.key2);
    a.value_side[0] = operand(p.grad_out);
    a.value_side[1] = operand(p.inputs.value1);
    a.value_side[2] = operand(p.inputs.value2);
    a.terms = terms;
    a.n_step = exchanged ? 1 : p.m;
    a.m_step = exchanged ? p.n : 1;
    int bytes = lay_out(a, kMostChunkBytes / sizeof(T));
    if (bytes > launcher.shared_limit()) bytes = lay_out(a, a.chunk_channels / 2);
    if constexpr (Kind == Pass::kMaskGradient) {
      a.mask_tiling = {
          p.grad_mask, {p.batch, p.heads, p.n, p.m, p.pivots}, {1, 1, kEdge, kEdge, kEdge}, launcher};
      launcher.launch(sweep_cubes<T, Kind>, a.mask_tiling.blocks, kThreads, bytes, a);
      return a.mask_tiling.add_shares(launcher);
    }
    const int64_t tiles =
        ceil_div(p.n, kEdge) * ceil_div(Kind == Pass::kPairGradient ? p.pivots : p.m, kEdge);
    launcher.launch(sweep_cubes<T, Kind>, p.batch * p.heads * tiles * a.chunks, kThreads, bytes, a);
  });
}

detail::FloydGradProblem with_n_and_m_exchanged(detail::FloydGradProblem p) {
  std::swap(p.n, p.m);
  for (View* view : {&p.inputs.query, &p.grad_out, &p.rule.mask.rows}) *view = view->swapped(2, 3);
  for (detail::FloydOperands* operands : {&p.inputs, &p.gradients}) {
    std::swap(operands->key1, operands->key2);
    std::swap(operands->value1, operands->value2);
  }
  return p;
}

}  // namespace

template <>
void launch(const detail::FloydProblem& p, Launcher& launcher) {
  launch_pass<Pass::kOutput>({p, {}, {}, {}}, nullptr, false, launcher);
}

template <>
void launch(const detail::FloydGradProblem& p, Launcher& launcher) {
  const RowTerms* terms = launch_row_terms(
      {{p.batch, p.heads, p.n, p.m}, p.channels, p.out, p.grad_out, p.softmax_max, p.softmax_sum, {}},
      launcher);
  launch_pass<Pass::kQueryGradient>(p, terms, false, launcher);
  launch_pass<Pass::kPairGradient>(p, terms, false, launcher);
  launch_pass<Pass::kPairGradient>(with_n_and_m_exchanged(p), terms, true, launcher);
  if (p.grad_mask) launch_pass<Pass::kMaskGradient>(p, terms, false, launcher);
}

}  // namespace attnkit::cuda
