#include "cpu/kernels/dense/panel.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

constexpr int kKeyStep = Panel::kKeyStep;
using Keys = Vec[kKeyStep];

// Each of these works on one vector of every row of a panel's matrix, from `column` down.

[[gnu::always_inline]] inline void load_keys(const float* column, int64_t first, Keys& x) {
  unroll<kKeyStep>([&](auto i) { x[i] = load(column + (first + i) * kPanelRows); });
}

[[gnu::always_inline]] inline void store_keys(float* column, int64_t first, const Keys& x) {
  unroll<kKeyStep>([&](auto i) { store(column + (first + i) * kPanelRows, x[i]); });
}

// A NaN never replaces `top`.
[[gnu::always_inline]] inline Vec largest(const Keys& x, Vec top) {
  return max(max(max(x[0], x[1]), max(x[2], x[3])), top);
}

// Hides the keys from `count` up to a whole step.
Vec largest_dot(float* column, int count) {
  for (int64_t key = count; key % kKeyStep != 0; ++key) store(column + key * kPanelRows, splat(-kInfinity));
  Vec top = splat(-kInfinity);
  for (int key = 0; key < count; key += kKeyStep) {
    Keys x;
    load_keys(column, key, x);
    top = largest(x, top);
  }
  return top;
}

// Replaces x with exp(x * scale - top), after which drop(key, weights) may change those. Returns their sum
// before it does.
template <class Drop>
[[gnu::always_inline]] inline Vec exponentiate(float* column, int count, float scale, Vec top, Drop drop) {
  Vec sum{};
  for (int key = 0; key < count; key += kKeyStep) {
    Keys x;
    load_keys(column, key, x);
    unroll<kKeyStep>([&](auto i) { x[i] = x[i] * scale - top; });
    exp_each<kKeyStep>(x);
    sum += (x[0] + x[1]) + (x[2] + x[3]);
    drop(key, x);
    store_keys(column, key, x);
  }
  return sum;
}

// A decay of 0 also clears what is not finite, since all its weights have become 0.
void rescale(float* column, int rows, Vec decay) {
  for (float* place = column; place != column + rows * kPanelRows; place += kPanelRows) {
    store(place, decay != 0 ? load(place) * decay : Vec{});
  }
}

}  // namespace

void Panel::place(Range rows, int64_t group, float* outputs) {
  rows_ = static_cast<int>(rows.size());
  vectors_ = static_cast<int>(ceil_div(rows_, kLanes));
  outputs_ = outputs;
  auto token = static_cast<int32_t>(rows.begin / group);
  auto member = static_cast<int32_t>(rows.begin % group);
  for (int r = 0; r < columns(); ++r) {
    tokens_[r] = token;
    members_[r] = member;
    if (r + 1 < rows_ && ++member == group) {
      member = 0;
      ++token;
    }
  }
}

void Panel::find_keys(const DenseHead& head, MaskScanner& scan, bool trusts_finite_mask) {
  const ScoreRule& rule = head.p.rule;
  trusts_finite_mask_ = trusts_finite_mask = trusts_finite_mask && rule.scores_are_bounded_by_dots();
  reads_mask_ = relies_on_finite_mask_ = false;
  Visibility visible{{}, {0, head.length}};
  for (int r = 0; r < columns(); ++r) {
    RowRule row = head.rule(tokens_[r], members_[r]);
    row.keys = row.keys.intersect(scan.keys());
    float floor = -kInfinity;
    // A row's own keys no longer matter once the mask is read for all that it could see.
    if (rule.mask && !row.keys.empty() && !(reads_mask_ && visible.to_any.contains(row.keys))) {
      const MaskSpan& span = scan(row.mask);
      const Range left = span.keys.intersect(row.keys);
      if (span.floor == -kInfinity || (trusts_finite_mask && !left.empty())) {
        row.keys = left;
        floor = span.floor;
        reads_mask_ |= !span.is_plain;
        relies_on_finite_mask_ |= floor != -kInfinity;
      } else {
        // Where a finite mask lowers all of a row's keys, they all count.
        reads_mask_ = true;
        trusts_finite_mask_ = false;
      }
    }
    lanes_[r / kLanes].rules.set(r % kLanes, row);
    lanes_[r / kLanes].floor[r % kLanes] = floor;
    mask_rows_[r] = const_cast<std::byte*>(row.mask);
    visible = {visible.to_any.hull(row.keys), visible.to_all.intersect(row.keys)};
  }
  visible_ = visible;
}

bool Panel::mask_hides(const detail::Mask& mask, Range keys) {
  MaskScanner scan(mask, keys);
  float floors[kPanelRows];
  for (int r = 0; r < columns(); ++r) {
    const MaskSpan& span = scan(mask_rows_[r]);
    if (!span.keys.empty() || (span.floor != -kInfinity && !trusts_finite_mask_)) return false;
    floors[r] = span.floor;
  }
  for (int v = 0; v < vectors_; ++v) {
    lanes_[v].floor = max(lanes_[v].floor, load(floors + v * kLanes));
    relies_on_finite_mask_ |= any_greater(lanes_[v].floor, splat(-kInfinity));
  }
  return true;
}

bool Panel::is_proven(float score_bound) const {
  Vec doubts{};
  for (const Lanes* lanes = lanes_; lanes != lanes_ + vectors_; ++lanes) {
    const Vec doubt = (lanes->floor + score_bound) - lanes->max < kUnderflow ? Vec{} : splat(1);
    doubts += lanes->floor != -kInfinity ? doubt : Vec{};
  }
  return !any_greater(doubts, Vec{});
}

void Panel::list_rows(const View& rows, std::byte** starts) const {
  std::byte* first = rows.data;
  const int64_t token_stride = rows.strides[0];
  const int64_t member_stride = rows.strides[1];
  for (int r = 0, count = columns(); r < count; ++r)
    starts[r] = first + tokens_[r] * token_stride + members_[r] * member_stride;
}

void Panel::load_queries(const DenseHead& head, Matrix target) const {
  const View& query = head.p.query;
  std::byte* starts[kPanelRows];
  list_rows(head.rows(query), starts);
  load_columns({starts, 0, query.strides[3], query.dtype, columns(), head.p.keys.channels}, target);
}

void Panel::start(const DenseHead& head) {
  has_outputs_ = false;
  for (Lanes* lanes = lanes_; lanes != lanes_ + vectors_; ++lanes) {
    lanes->max = splat(kNoMaximum);
    lanes->sum = Vec{};
  }
  for (int r = 0; head.p.rule.dropout && r < columns(); ++r) {
    const uint64_t key = head.p.rule.dropout.row_key(head.row_number(tokens_[r], members_[r]));
    lanes_[r / kLanes].dropout_key[0][r % kLanes] = static_cast<uint32_t>(key);
    lanes_[r / kLanes].dropout_key[1][r % kLanes] = static_cast<uint32_t>(key >> 32);
  }
}

// Returns the largest of the scores.
Vec Panel::edit_scores(const ScoreRule& rule, const Lanes& lanes, Range keys, float* scores,
                       const float* mask) const {
  const ColumnEdits edits(rule, lanes.rules, keys, visible_.to_all, mask, kPanelRows);
  Vec top = splat(-kInfinity);
  for (int key = 0; key < keys.size(); key += kKeyStep) {
    Keys x;
    load_keys(scores, key, x);
    edits.apply(key, x);
    store_keys(scores, key, x);
    top = largest(x, top);
  }
  return top;
}

[[gnu::flatten]] void Panel::step(const ScoreRule& rule, Range keys, float* scores, float* mask,
                                  int output_rows) {
  const auto count = static_cast<int>(keys.size());
  if (rule.mask) {
    const int64_t stride = rule.mask.key_stride;
    load_columns({mask_rows_, keys.begin * stride, stride, rule.mask.rows.dtype, columns(), count},
                 {mask, kPanelRows});
  }
  // A positive scale keeps the order of the dot products, so it can wait for the exponential.
  const bool is_plain = rule.classify(visible_, keys) == TileKind::kPlain && rule.scale >= FLT_MIN;
  const float scale = is_plain ? rule.scale : 1;
  for (int v = 0; v < vectors_; ++v) {
    Lanes& lanes = lanes_[v];
    float* column = scores + v * kLanes;
    const Vec tile_top = is_plain ? largest_dot(column, count) * scale
                                  : edit_scores(rule, lanes, keys, column, mask + v * kLanes);
    const Vec top = max(tile_top, lanes.max);
    if (has_outputs_ && any_greater(top, lanes.max)) {
      const Vec decay = exp(lanes.max - top);
      lanes.sum *= decay;
      rescale(outputs_ + v * kLanes, output_rows, decay);
    }
    lanes.max = top;
    if (!rule.dropout) {
      lanes.sum += exponentiate(column, count, scale, top, [](int /*key*/, Keys& /*x*/) {});
      continue;
    }
    const detail::Dropout dropout = rule.dropout;
    const Bits low = lanes.dropout_key[0] + static_cast<uint32_t>(keys.begin);
    const Bits high = lanes.dropout_key[1];
    lanes.sum += exponentiate(column, count, scale, top, [&](uint32_t key, Keys& x) {
      unroll<kKeyStep>([&](uint32_t i) { x[i] = dropout.keeps(low, high, key + i) ? x[i] : Vec{}; });
    });
  }
  has_outputs_ = true;
}

bool Panel::finish(const DenseHead& head, bool has_rounded_sums, bool is_split) {
  const ScoreRule& rule = head.p.rule;
  const int channels = head.p.values.channels;
  Vec poison{};
  for (int v = 0; v < vectors_; ++v) {
    Lanes& lanes = lanes_[v];
    const Matrix column = outputs().at(0, v * kLanes);
    if (!has_outputs_) {
      for (int c = 0; c <= channels; ++c) store(column.row(c), Vec{});
    }
    // The exact sum always remembers a NaN.
    Vec weights = has_rounded_sums ? fma(lanes.sum, Vec{}, load(column.row(channels))) : lanes.sum;
    Vec gain = splat(rule.dropout.kept_gain);
    if (is_split) {
      gain *= lanes.sum;
    } else if (rule.sinks) {
      Vec sinks{};
      for (int lane = 0; lane < kLanes; ++lane) {
        sinks[lane] = rule.sinks.number(head.query_head(members_[v * kLanes + lane]));
      }
      const MergeShares shares(lanes.max, sinks);
      lanes.max = shares.joint_max;
      lanes.sum = lanes.sum * shares.first + shares.second;
      weights = weights * shares.first + shares.second;
      gain *= shares.first;
    }
    gain = weights == 0 ? Vec{} : gain / weights;
    for (int c = 0; c < channels; ++c) {
      const Vec output = load(column.row(c)) * gain;
      store(column.row(c), output);
      poison = max_magnitude(poison, abs(output));
    }
  }
  return reduce_max_magnitude(poison) < kInfinity;
}

void Panel::write(const Results& results, int channels) const {
  std::byte* starts[kPanelRows];
  list_rows(results.out, starts);
  store_columns(outputs(), {starts, 0, results.out.strides[2], results.out.dtype, columns(), channels});
  const auto write_statistic = [&](const View& tensor, auto of_lanes) {
    if (!tensor) return;
    float numbers[kPanelRows] = {};
    for (int v = 0; v < vectors_; ++v) store(numbers + v * kLanes, of_lanes(lanes_[v]));
    list_rows(tensor, starts);
    for (int r = 0; r < rows_; ++r) store(starts[r], numbers[r]);
  };
  const auto public_max = [](const Lanes& lanes) { return lanes.sum == 0 ? splat(-kInfinity) : lanes.max; };
  write_statistic(results.max, public_max);
  write_statistic(results.sum, [](const Lanes& lanes) { return lanes.sum; });
  // A sum below 1 is 0 or NaN, and then stands for its own logarithm.
  write_statistic(results.lse, [&](const Lanes& lanes) {
    return public_max(lanes) + (lanes.sum >= 1 ? log(lanes.sum) : lanes.sum);
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
