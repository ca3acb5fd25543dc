#pragma once

// The kernel of each of Floyd attention's passes.
//
// A fixed kernel loads the operands that it keeps once, and *refills* each of the others for the next cube as
// soon as it has finished with it. The general kernel *loads* an operand each time that it needs it.

#include "cuda/sm80/floyd/cube.h"

namespace attnkit::cuda::floyd {

template <class T, Pass Kind, int Width>
class Block {
 public:
  ATTNKIT_DEVICE explicit Block(const Arguments<T>& a) : a_(a), p_(a.p), cube_{a} {}

  ATTNKIT_DEVICE void sweep() {
    // The block's index is taken apart in 32 bits. In 64, the compiler keeps a quotient and spills it.
    unsigned index = blockIdx.x;
    const auto next_digit = [&](int64_t size) {
      const unsigned digit = index % static_cast<unsigned>(size);
      index /= static_cast<unsigned>(size);
      return static_cast<int>(digit);
    };
    chunk_ = kIsFixed ? 0 : next_digit(a_.chunks);
    (kSweepsM ? cube_.pivot : cube_.m) = next_digit(ceil_div(kSweepsM ? p_.pivots : p_.m, kEdge)) * kEdge;
    cube_.n = next_digit(ceil_div(p_.n, kEdge)) * kEdge;
    cube_.head = next_digit(p_.heads);
    cube_.batch = static_cast<int>(index);
    share_head();
    if constexpr (kIsFixed) load_first_cube();
#pragma unroll 1
    while (has_cube()) {
      if constexpr (Kind == Pass::kOutput) {
        add_to_output();
      } else {
        add_to_gradients();
      }
      advance(cube_);
    }
    ptx::wait_for_copies();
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
    Cells sums;
#pragma unroll 1
    for (cube_.batch = static_cast<int>(batches.begin); cube_.batch < batches.end; ++cube_.batch) {
      share.for_each_term({1, p_.heads, p_.n, p_.m, p_.pivots}, [&](const ScoreAxes<int>& corner) {
        cube_.head = corner[1];
        cube_.n = corner[2];
        cube_.m = corner[3];
        cube_.pivot = corner[4];
        Cells scores;
        Cells value_dots;
        Cells unused_slopes;
        find_both_dots(scores, value_dots);
        cube_.apply_rule(scores, unused_slopes);
        if (p_.rule.dropout) cube_.draw_dropout().apply(value_dots, p_.rule.dropout.kept_gain);
        const RowTerms terms[Cells::kSlots] = {cube_.pair_terms(0), cube_.pair_terms(1)};
        sums.for_each([&](int slot, int i, float& sum) {
          sum += terms[slot].score_gradient<T>(scores.at[slot][i], value_dots.at[slot][i]);
        });
      });
    }
    // No other thread reads these cells of the crossing.
    crossing().template put<false>(0, sums);
    __syncthreads();
    share.write([&](int n, int m, int pivot) { return *crossing().at(0, n, m, pivot); });
  }

 private:
  static constexpr bool kIsFixed = Width != kAnyWidth;
  static constexpr bool kSweepsM = Kind == Pass::kPairGradient;
  using Totals = Sums<1, kMostChannels<T> / 8>;

  ATTNKIT_DEVICE Crossing crossing() const { return cube_.memory().crossing; }
  // Only fp32 uses it, whose kernel loads the query anew for each cube.
  ATTNKIT_DEVICE Tile<T> spare() const { return cube_.template own_slice<kQuery>(); }
  ATTNKIT_DEVICE int columns() const { return kIsFixed ? Width : padded(cube_.chunk_of(chunk_).width); }
  ATTNKIT_DEVICE float& row_factor(int n, int m) const { return cube_.memory().row_factors[n * kEdge + m]; }

  // The corner past the last cube may exceed the largest int.
  ATTNKIT_DEVICE bool has_cube() const {
    return static_cast<unsigned>(kSweepsM ? cube_.m : cube_.pivot) <
           static_cast<unsigned>(kSweepsM ? p_.m : p_.pivots);
  }

  static ATTNKIT_DEVICE void advance(Cube<T, Kind, Width>& cube) {
    int& swept = kSweepsM ? cube.m : cube.pivot;
    swept = static_cast<int>(static_cast<unsigned>(swept) + kEdge);
  }

  ATTNKIT_DEVICE void share_head() const {
    if (const int operand = thread_index(); operand < kOperands)
      cube_.memory().heads[operand] = a_.operands[operand].at(cube_.batch, cube_.head);
    if (thread_index() == 0) cube_.memory().batch_and_head[0] = cube_.find_batch_and_head();
    __syncthreads();
  }

  ATTNKIT_DEVICE void load_first_cube() const {
    cube_.template start<kQuery, kKey1, kKey2, kValue1, kValue2>();
    if constexpr (Kind != Pass::kOutput) cube_.template start<kGradOut>();
    ptx::wait_for_copies();
    __syncthreads();
  }

  template <Operand... Which>
  ATTNKIT_DEVICE void refill() const {
    if constexpr (kIsFixed) {
      Cube<T, Kind, Width> next = cube_;
      advance(next);
      next.template start<Which...>();
    }
  }

  // Waits for all of the warp's refills but the latest.
  static ATTNKIT_DEVICE void wait_for_earlier_refills() {
    if constexpr (kIsFixed) {
      ptx::wait_for_groups<1>();
      __syncwarp();
    }
  }

  // Starts to load the block's chunk of two operands that the sums need.
  template <Operand First, Operand Second>
  ATTNKIT_DEVICE void load_for_sums() const {
    if constexpr (!kIsFixed) cube_.template start_over_keys<First, Second>(chunk_);
  }

  template <Operand First, Operand Second, class FirstWeights, class SecondWeights>
  ATTNKIT_DEVICE void add_to_sums(FirstWeights first, SecondWeights second) {
    if constexpr (!kIsFixed) {
      ptx::wait_for_copies();
      __syncwarp();
    }
    add_pv(sums_[0], first(), cube_.template own_slice < kIsFixed ? First : kKey1 > (), columns());
    add_pv(sums_[1], second(), cube_.template own_slice < kIsFixed ? Second : kKey2 > (), columns());
  }

  // Turns dot products into weights, relative to each pair's new maximum, and decays the sums by n.
  ATTNKIT_DEVICE void exponentiate(Cells& cells) {
    Cells unused_slopes;
    cube_.apply_rule(cells, unused_slopes);
#pragma unroll
    for (int slot = 0; slot < Cells::kSlots; ++slot) {
      float max = max_[slot];
#pragma unroll
      for (const float x : cells.at[slot]) max = fmaxf(max, x);
      max = max_of_lanes<kQuad>(max);
      const float decay = exp_for<T>(max_[slot] - max);
      max_[slot] = max;
      sum_[slot] *= decay;
      divisor_[slot] *= decay;
#pragma unroll
      for (float& x : cells.at[slot]) {
        x = exp_for<T>(x - max);
        sum_[slot] += x;
        divisor_[slot] += widen(narrow<T>(x));
      }
#pragma unroll
      for (float& x : sums_[0].at[slot]) x *= decay;
      if (lane_index() % kQuad == 0) row_factor(warp_index(), Cells::row_of(slot)) = decay;
    }
    // A dropped weight still counts in both sums. The others get their gain with the result, in fp32.
    if (p_.rule.dropout) cube_.draw_dropout().apply(cells, 1);
  }

  ATTNKIT_DEVICE void add_to_output() {
    Cells by_n;
    Cells by_m;
    wait_for_earlier_refills();
    cube_.template multiply<kQuery>(by_n, by_m);
    refill<kKey1, kKey2>();
    load_for_sums<kValue1, kValue2>();
    crossing().template put<true>(0, by_m);
    __syncthreads();
    cube_.add_crossed(0, by_n);
    exponentiate(by_n);
    crossing().template put<false>(0, by_n);
    __syncthreads();
    by_m = crossing().template get<true>(0);
    const float decay[] = {row_factor(Cells::row_of(0), warp_index()),
                           row_factor(Cells::row_of(1), warp_index())};
    sums_[1].for_each([&](int slot, int, float& x) { x *= decay[slot]; });
    wait_for_earlier_refills();
    add_to_sums<kValue1, kValue2>([&] { return as_weights(by_n, spare()); },
                                  [&] { return as_weights(by_m, spare()); });
    refill<kValue1, kValue2>();
  }

  // Gives q . k and grad_out . v by n.
  ATTNKIT_DEVICE void find_both_dots(Cells& dots, Cells& value_dots) const {
    if constexpr (kIsFixed && kSweepsM) {
      ptx::wait_for_copies();
      __syncthreads();
    }
    if constexpr (!kSweepsM) wait_for_earlier_refills();
    Cells by_m;
    cube_.template multiply<kGradOut>(value_dots, by_m);
    __syncwarp();
    crossing().template put<true>(1, by_m);
    if constexpr (!kSweepsM) {
      refill<kValue1>();
      wait_for_earlier_refills();
    }
    by_m = {};
    cube_.template multiply<kQuery>(dots, by_m);
    crossing().template put<true>(0, by_m);
    if constexpr (kSweepsM) {
      refill<kKey2>();
      load_for_sums<kQuery, kGradOut>();
    } else if (Kind == Pass::kQueryGradient && a_.chunks > 1) {
      load_for_sums<kKey1, kKey2>();
    }
    __syncthreads();
    cube_.add_crossed(0, dots);
    cube_.add_crossed(1, value_dots);
  }

  ATTNKIT_DEVICE void add_to_gradients() {
    Cells weights;
    Cells gradients;
    // Each pass draws its dropout where it has the registers for that.
    KeptWeights<Cells> kept;
    if (kSweepsM && p_.rule.dropout) kept = cube_.draw_dropout();
    find_both_dots(weights, gradients);
    if (p_.rule.dropout) {
      if constexpr (!kSweepsM) kept = cube_.draw_dropout();
      kept.apply(gradients, p_.rule.dropout.kept_gain);
    }
    Cells slopes;
    const bool is_plain = cube_.apply_rule(weights, slopes);
#pragma unroll
    for (int slot = 0; slot < Cells::kSlots; ++slot) {
      const RowTerms terms = cube_.pair_terms(slot);
#pragma unroll
      for (int i = 0; i < Cells::kLaneColumns; ++i) {
        const float weight = weights.at[slot][i] = terms.probability<T>(weights.at[slot][i]);
        gradients.at[slot][i] = terms.dot_gradient<T>(is_plain ? weight : weight * slopes.at[slot][i],
                                                      gradients.at[slot][i], p_.rule.scale);
      }
    }
    if constexpr (kSweepsM) {
      if (p_.rule.dropout) kept.apply(weights, p_.rule.dropout.kept_gain);
      if constexpr (kIsFixed) __syncthreads();
      refill<kValue2>();
      add_to_sums<kQuery, kGradOut>([&] { return as_transposed_weights(gradients, spare()); },
                                    [&] { return as_transposed_weights(weights, spare()); });
      refill<kQuery, kGradOut>();
    } else {
      crossing().template put<false>(0, gradients);
      __syncthreads();
      const Cells by_m = crossing().template get<true>(0);
      refill<kValue2>();
      add_to_sums<kKey1, kKey2>([&] { return as_weights(gradients, spare()); },
                                [&] { return as_weights(by_m, spare()); });
      refill<kKey1, kKey2>();
    }
  }

  template <class FactorOf>
  ATTNKIT_DEVICE void write_slice(const View& view, int first, int64_t end, FactorOf factor_of) const {
    const int slice = cube_.n + warp_index();
    const BatchAndHead own = cube_.batch_and_head();
    const auto line_of = [&](int row) {
      return Line{view.at(own.batch, own.head, slice, first + row), view.dtype, view.strides[4], p_.channels};
    };
    const int rows = slice < p_.n ? static_cast<int>(smaller(end - first, kEdge)) : 0;
    write_tile(cube_.memory().results.slice(warp_index()), rows, cube_.chunk_of(chunk_), line_of, factor_of);
  }

  ATTNKIT_DEVICE void write_pair_gradient(const Totals& totals, const View& gradient) const {
    totals.store(cube_.memory().results.slice(warp_index()), columns());
    __syncwarp();
    write_slice(gradient, cube_.pivot, p_.pivots, [](int) { return 1.0F; });
    __syncwarp();
  }

  ATTNKIT_DEVICE void write_pairs(const View& view) {
    const Slices<float> results = cube_.memory().results;
    sums_[1].store(results.across(warp_index()), columns());
    if constexpr (Kind == Pass::kOutput) finish_softmax();
    __syncthreads();
    sums_[0].for_each([&](int slot, int i, float x) {
      if (Totals::steps_to(i) < columns())
        *results.slice(warp_index()).at(Totals::row_of(slot), Totals::column_of(i)) += x;
    });
    __syncwarp();
    write_slice(view, cube_.m, p_.m,
                [&](int row) { return Kind == Pass::kOutput ? row_factor(warp_index(), row) : 1; });
  }

  // Leaves in `row_factor` what each pair's sums are multiplied by, and writes its statistics.
  ATTNKIT_DEVICE void finish_softmax() const {
#pragma unroll
    for (int slot = 0; slot < Cells::kSlots; ++slot) {
      const float sum = sum_of_lanes<kQuad>(sum_[slot]);
      const float divisor = kIsFloat32<T> ? sum : sum_of_lanes<kQuad>(divisor_[slot]);
      if (lane_index() % kQuad != 0) continue;
      row_factor(warp_index(), Cells::row_of(slot)) = sum == 0 ? 0 : p_.rule.dropout.kept_gain / divisor;
      if (!cube_.has_pair(slot) || chunk_ != 0) continue;
      const BatchAndHead own = cube_.batch_and_head();
      const auto write = [&](const View& view, float x) {
        if (view) element<float>(view.at(own.batch, own.head, cube_.own_n(), cube_.own_m(slot))) = x;
      };
      write(p_.softmax_max, sum == 0 ? -INFINITY : max_[slot]);
      write(p_.softmax_sum, sum);
    }
  }

  const Arguments<T>& a_;
  const detail::FloydGradProblem& p_;
  Cube<T, Kind, Width> cube_;
  int chunk_ = 0;
  Totals sums_[2];
  float max_[Cells::kSlots] = {kNoMaximum, kNoMaximum};
  float sum_[Cells::kSlots] = {};  // of this thread's weights
  // The same as the PV product takes them. Dividing by it lets an offset in the values reach the output
  // exactly, and cancel in the gradients.
  float divisor_[Cells::kSlots] = {};
};

template <class T, Pass Kind, int Width>
__global__ void __launch_bounds__(kThreads, 1) sweep_cubes(const __grid_constant__ Arguments<T> a) {
  if constexpr (Kind == Pass::kMaskGradient) {
    Block<T, Kind, Width>(a).sum_mask_gradient();
  } else {
    Block<T, Kind, Width>(a).sweep();
  }
}

}  // namespace attnkit::cuda::floyd
