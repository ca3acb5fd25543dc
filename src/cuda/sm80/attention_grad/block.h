#pragma once

// The kernel that sums the gradients of one tile of kept rows, for one chunk of the channels.

#include "cuda/sm80/attention_grad/tile.h"

namespace attnkit::cuda {

template <class T, class Shape>
class GradientBlock {
 public:
  ATTNKIT_DEVICE explicit GradientBlock(const GradientArguments<T>& a) : a_(a), tile_{a, 0, 0, 0} {}

  ATTNKIT_DEVICE void run() {
    if (!a_.is_valid() || !find_item()) return;
    if (item().begin < item().end) sweep();
    __syncthreads();
    write(0, kKeepsKeys ? a_.p.grad_key : a_.p.grad_query);
    if constexpr (kKeepsKeys) write(1, a_.p.grad_value);
  }

 private:
  using Tiles = GradientTile<T, Shape>;
  using Dots = typename Tiles::Dots;
  static constexpr bool kKeepsKeys = Tiles::kKeepsKeys;
  static constexpr bool kIsFixed = Tiles::kIsFixed;

  ATTNKIT_DEVICE GradientItem& item() const { return tile_.item(); }

  // Returns false for a spare block.
  ATTNKIT_DEVICE bool find_item() const {
    const detail::AttentionGradProblem& p = a_.p;
    // Under causality the first keys and the last queries have the most work.
    int64_t index = kKeepsKeys ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    const int chunk = static_cast<int>(peel(index, a_.chunks));
    const int head = static_cast<int>(peel(index, kKeepsKeys ? p.kv_heads : p.query_heads));
    int64_t number = 0;
    if (p.layout.packed()) {
      const View& starts = kKeepsKeys ? p.addressing.starts : p.layout.starts;
      const auto first_tile = [&](int64_t sequence) {
        return first_packed_tile(sequence, starts.integer(sequence), Tiles::kKeptRows);
      };
      number = entry_holding(index, first_tile, p.layout.sequences);
      index -= first_tile(number);
    } else {
      number = peel(index, p.layout.sequences);
    }
    const DenseSequence sequence(p, number);
    if (index * Tiles::kKeptRows >= sequence.side(kKeepsKeys).count) return false;
    if (thread_index() == 0)
      item() = Tiles::item_for(a_, sequence, head, static_cast<int>(index * Tiles::kKeptRows), chunk);
    __syncthreads();
    return true;
  }

  // If a tile holds a whole head, the kept rows stay, and the next swept ones arrive during this tile's
  // GEMMs.
  ATTNKIT_DEVICE bool is_pipelined() const { return kIsFixed || a_.chunks == 1; }

  ATTNKIT_DEVICE void sweep() {
    Tiles next{a_, item().end_head - static_cast<int>(kKeepsKeys ? a_.p.group : 1), item().begin, 0};
    if (is_pipelined()) {
      next.start_kept(0);
      next.start_swept(0);
    }
#pragma unroll 1
    do {
      const Tiles tile = next;
      next.turn ^= 1;
      next.first_swept += Tiles::kSweptRows;
      if (next.first_swept >= item().end) {
        next.first_swept = item().begin;
        ++next.swept_head;
      }
      Dots dots;
      Dots value_dots;
      if (is_pipelined()) {
        ptx::wait_for_copies();
        __syncthreads();
        next.start_swept(0);
        tile.add_dots(dots, 0, 0);
      } else {
        tile.load_and_multiply(dots, value_dots);
        if (item().chunk + 1 < a_.chunks) tile.load(item().chunk);
      }
      add_tile(tile, dots, value_dots);
    } while (next.swept_head < item().end_head);
    ptx::wait_for_copies();
  }

  ATTNKIT_DEVICE void add_tile(const Tiles& tile, Dots& scores, Dots& value_dots) {
    const ScoreRule& rule = a_.p.rule;
    const Tile<T> spare = tile.memory().spare.from(tile.warp_row());
    const auto exponentiate = [&] {
      tile.for_each_with_terms(
          scores, [&](const RowTerms& terms, int, int, float& x) { x = terms.probability<T>(x, a_.unit); });
    };
    decltype(as_weights(scores, spare)) weights{};
    KeptWeights<Dots> kept;
    if (tile.is_plain()) {
      exponentiate();
      if constexpr (kKeepsKeys) weights = as_weights(scores, spare);
    } else {
      Dots slopes = tile.apply_rule(scores);
      if (scores.are_all_hidden()) return;
      exponentiate();
      slopes.for_each([&](int slot, int i, float& x) { x *= scores.at[slot][i]; });
      if (rule.dropout) kept = tile.draw_dropout();
      if constexpr (kKeepsKeys) {
        if (rule.dropout) kept.apply(scores, rule.dropout.kept_gain);
        weights = as_weights(scores, spare);
      }
      scores = slopes;
    }
    if constexpr (kKeepsKeys) add_weighted(tile, 1, weights);
    // This product waits until here, where there are registers for it.
    __syncwarp();
    if (is_pipelined()) tile.add_dots(value_dots, 1, 0);
    if (rule.dropout) kept.apply(value_dots, rule.dropout.kept_gain);
    tile.for_each_with_terms(scores, [&](const RowTerms& terms, int slot, int i, float& x) {
      x = terms.dot_gradient<T>(x, value_dots.at[slot][i], rule.scale);
    });
    add_weighted(tile, 0, as_weights(scores, spare));
  }

  template <class Weights>
  ATTNKIT_DEVICE void add_weighted(const Tiles& tile, int operand, const Weights& weights) {
    if constexpr (kIsFixed) {
      const int first = Tiles::kChannels < Tiles::kWidth ? item().chunk * Tiles::kChannels : 0;
      add_pv(sums_[operand], weights, tile.swept(operand).from(0, first), Tiles::kChannels);
    } else {
      add_pv(sums_[operand], weights, tile.swept(operand),
             padded(tile.chunk_of(operand, item().chunk).width));
    }
  }

  ATTNKIT_DEVICE void write(int operand, const View& gradient) const {
    const GradientItem& own = item();
    const Tile<float> results = tile_.memory().results.from(tile_.warp_row());
    const Chunk chunk = tile_.chunk_of(operand, own.chunk);
    const DenseSequence::Rows all = own.sequence.side(kKeepsKeys);
    const int64_t first = int64_t{own.first_kept} + tile_.warp_row();
    sums_[operand].store(results, kIsFixed ? Tiles::kChannels : padded(chunk.width));
    __syncwarp();
    const auto line_of = [&](int row) {
      return Line{gradient.at(own.sequence.number, all.first + first + row, own.kept_head), gradient.dtype,
                  gradient.strides[3], a_.kept_layouts[operand].channels};
    };
    write_tile(results, static_cast<int>(smaller(all.count - first, Tiles::kRowSteps * kStep)), chunk,
               line_of, [](int) { return 1.0F; });
    __syncwarp();
  }

  const GradientArguments<T>& a_;
  const Tiles tile_;
  Sums<Tiles::kRowSteps, Tiles::kChannels / 8> sums_[kKeepsKeys ? 2 : 1];
};

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kSizes.threads(), Shape::kSizes.blocks)
    sum_gradients(const __grid_constant__ GradientArguments<T> a) {
  GradientBlock<T, Shape>(a).run();
}

template <class T, class Shape>
void (*gradient_kernel())(GradientArguments<T>) {
  return sum_gradients<T, Shape>;
}

#define ATTNKIT_GRADIENT_KERNEL(T, ...) \
  template void (*gradient_kernel<T, __VA_ARGS__>())(GradientArguments<T>)
#define ATTNKIT_16_BIT_GRADIENT_KERNELS(...)      \
  ATTNKIT_GRADIENT_KERNEL(BFloat16, __VA_ARGS__); \
  ATTNKIT_GRADIENT_KERNEL(Half, __VA_ARGS__)

}  // namespace attnkit::cuda
