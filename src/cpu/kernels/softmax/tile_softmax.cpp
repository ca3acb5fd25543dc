#include "cpu/kernels/softmax/tile_softmax.h"

#include "cpu/kernels/formats/rows.h"
#include "cpu/kernels/gemm/registry.h"
#include "cpu/kernels/softmax/softmax_state.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Calls body(first key, vectors as a constant) over the padded keys, in groups that overlap their
// exponentials.
template <class Body>
[[gnu::always_inline]] inline void for_key_groups(int keys, Body body) {
  int key = 0;
  for (; key + kBlock < keys; key += 2 * kBlock) body(key, std::integral_constant<int, 4>{});
  if (key < keys) body(key, std::integral_constant<int, 2>{});
}

// The same over only the vectors that hold keys.
template <class Body>
void for_key_vectors(int keys, Body body) {
  int key = 0;
  for (; key + 3 * kLanes < keys; key += 4 * kLanes) body(key, std::integral_constant<int, 4>{});
  if (key + 2 * kLanes < keys) {
    body(key, std::integral_constant<int, 3>{});
  } else if (key + kLanes < keys) {
    body(key, std::integral_constant<int, 2>{});
  } else if (key < keys) {
    body(key, std::integral_constant<int, 1>{});
  }
}

class RowDropout {
 public:
  RowDropout(const ScoreBlock& block, int row)
      : dropout_(block.tile.rule.dropout),
        first_key_(block.tile.keys.begin),
        row_key_(dropout_.row_key(block.first_row_number + row * block.row_number_step)) {}

  // What a vector of weights is multiplied by: 0 for those that are dropped.
  Vec gains(int first_lane) const {
    const Bits keys =
        as<Bits>(round_to_ints(lane_numbers())) + static_cast<uint32_t>(first_key_ + first_lane);
    return dropout_.keeps(row_key_, keys) ? splat(dropout_.kept_gain) : Vec{};
  }

 private:
  const detail::Dropout& dropout_;
  int64_t first_key_;
  uint64_t row_key_;
};

// Edits a row's scores in place, and returns their largest lane by lane.
Vec edit_row(const ScoreBlock& block, int row, float* scores) {
  Vec top = splat(kNoMaximum);
  const auto edit_each = [&](auto edit) {
    for_key_groups(block.keys, [&](int key, auto count) {
      Vec x[count];
      unroll<count>([&](auto v) { x[v] = load(scores + key + v * kLanes); });
      edit(key, x);
      unroll<count>([&](auto v) {
        store(scores + key + v * kLanes, x[v]);
        top = max(x[v], top);
      });
    });
  };
  if (block.tile.kind == TileKind::kPlain) {
    edit_each([&]<int Count>(int /*key*/, Vec(&x)[Count]) {
      unroll<Count>([&](auto v) { x[v] *= block.dot_scale(); });
    });
    return top;
  }
  const RowRule rule = block.row(row);
  const RowEdits edits(block.tile, rule);
  edit_each([&](int key, auto& x) { edits.apply(key, x); });
  return top;
}

// Returns the weights' sum lane by lane, which dropout does not change, and the sum of them as bf16 if asked.
template <class Gemm>
VecPair exponentiate_row(const ScoreBlock& block, int row, float top, bool rounds_weights, float* scores) {
  Vec sum{};
  Vec rounded_sum{};
  for_key_groups(block.keys, [&](int key, auto count) {
    Vec x[count];
    unroll<count>([&](auto v) { x[v] = load(scores + key + v * kLanes) - top; });
    exp_each<count>(x);
    unroll<count / 2>([&](auto pair) { sum += x[2 * pair] + x[2 * pair + 1]; });
    if (kRoundsWeights<Gemm> && rounds_weights) {
      unroll<count / 2>(
          [&](auto pair) { rounded_sum = Gemm::add_rounded(rounded_sum, x[2 * pair], x[2 * pair + 1]); });
    }
    if (block.tile.rule.dropout) {
      const RowDropout dropout(block, row);
      unroll<count>([&](auto v) { x[v] *= dropout.gains(key + v * kLanes); });
    }
    unroll<count / 2>(
        [&](auto pair) { Gemm::pack_a_block(scores, key + pair * kBlock, x[2 * pair], x[2 * pair + 1]); });
  });
  return {sum, rounded_sum};
}

// It takes kLanes rows at a time, so that their maxima and sums fold into one vector each, with no branch on
// the data.
template <class Gemm>
[[gnu::flatten]] void softmax_block(const ScoreBlock& block, Matrix scores, RunningSoftmax& state,
                                    bool rounds_weights, float* decays) {
  for (int first = 0; first < block.rows; first += kLanes) {
    const int count = std::min(+kLanes, block.rows - first);
    Vec of_row[kLanes];
    for (int r = 0; r < count; ++r) of_row[r] = edit_row(block, first + r, scores.row(first + r));
    for (int r = count; r < kLanes; ++r) of_row[r] = Vec{};
    const Vec old_top = load(state.max + first);
    const Vec top = max(fold<kLanes>(of_row, [](Vec a, Vec b) { return max(a, b); }), old_top);
    const Vec decay = exp(old_top - top);
    store(state.max + first, top);
    store(decays + first, decay);
    Vec rounded_of_row[kLanes];
    for (int r = first; r < first + count; ++r) {
      const VecPair sums = exponentiate_row<Gemm>(block, r, state.max[r], rounds_weights, scores.row(r));
      of_row[r - first] = sums.first;
      rounded_of_row[r - first] = sums.second;
    }
    const auto add = [&](float* sums, const Vec* terms) {
      store(sums + first, fma(load(sums + first), decay, fold_sums<kLanes>(terms)));
    };
    add(state.sum, of_row);
    if (!rounds_weights) continue;
    for (int r = count; r < kLanes; ++r) rounded_of_row[r] = Vec{};
    add(state.rounded_sum, rounded_of_row);
  }
}

}  // namespace

void scores_to_weights(const ScoreBlock& block, Operands operands, Matrix scores, RunningSoftmax& state,
                       bool rounds_weights, float* decays) {
  with_training_kernel(
      operands, [&]<class Gemm>(Gemm) { softmax_block<Gemm>(block, scores, state, rounds_weights, decays); });
}

[[gnu::flatten]] void scores_to_gradients(const ScoreBlock& block, const RowTerms* terms, Matrix scores,
                                          Matrix gradients, Matrix mask_sums) {
  if (block.rows == 0) return;  // an empty mask has no sums to add to
  // Rows that share their sums are added up here first, so that a long sum has two levels, as in the GEMMs.
  alignas(kCacheLine) float block_sums[kTileKeys];
  float* shared_sums = mask_sums.stride == 0 ? mask_sums.data : nullptr;
  if (shared_sums != nullptr) {
    mask_sums.data = block_sums;
    clear(mask_sums, 1, kTileKeys);
  }
  for (int r = 0; r < block.rows; ++r) {
    const RowRule rule = block.row(r);
    const RowEdits edits(block.tile, rule);
    const RowTerms row = terms[r];
    for_key_vectors(block.keys, [&](int key, auto count) {
      Vec x[count];
      Vec slopes[count];
      unroll<count>([&](auto v) { x[v] = load(scores.row(r) + key + v * kLanes); });
      edits.apply(key, x, slopes);
      // A forward pass on other kernels may have rounded the largest score down.
      unroll<count>([&](auto v) { x[v] = min(Vec{}, x[v] - row.max); });
      exp_each<count>(x);
      const auto finish = [&](int v, Vec gain) {
        float* gradient = gradients.row(r) + key + v * kLanes;
        const Vec probability = x[v] * row.inverse_sum;
        const Vec excess = fma(load(gradient), gain, splat(-row.delta));
        store(gradient, probability * slopes[v] * excess);
        store(scores.row(r) + key + v * kLanes, probability * gain);
        if (mask_sums.data == nullptr) return;
        float* sum = mask_sums.row(r) + key + v * kLanes;
        store(sum, probability != 0 ? fma(probability, excess, load(sum)) : load(sum));
      };
      if (block.tile.rule.dropout) {
        const RowDropout dropout(block, r);
        unroll<count>([&](auto v) { finish(v, dropout.gains(key + v * kLanes)); });
      } else {
        unroll<count>([&](auto v) { finish(v, splat(1)); });
      }
    });
  }
  for (int key = 0; shared_sums != nullptr && key < block.keys; key += kLanes) {
    store(shared_sums + key, load(shared_sums + key) + load(block_sums + key));
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
