#pragma once

#include "cpu/kernels/gemm/tile_io.h"
#include "cpu/kernels/softmax/score_edits.h"
#include "cpu/kernels/softmax/softmax_state.h"
#include "cpu/scalar/mask_scan.h"
#include "cpu/schedule/attention.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// One KV head of one sequence of dense attention, with the query heads that are *members* of its group.
// Tokens and keys count from the start of the sequence.
class DenseHead {
 public:
  // `tokens` are the sequence's along the query's axis.
  DenseHead(const AttentionProblem& p, int64_t sequence, Range tokens, int64_t kv_head)
      : p(p),
        sequence(sequence),
        kv_head(kv_head),
        length(p.addressing.length(sequence, 0)),
        first_position(p.layout.first_position(tokens.size(), length)),
        first_token_(tokens.begin),
        first_slot_(p.addressing.place_of(sequence, 0, 0).slot) {}

  DenseHead next() const {
    DenseHead following = *this;
    ++following.kv_head;
    return following;
  }

  int64_t query_head(int64_t member) const { return kv_head * p.group + member; }

  // These four take a tensor with the query's axes.
  std::byte* row(const View& tensor, int64_t token, int64_t member) const {
    return tensor.at(sequence, first_token_ + token, query_head(member));
  }
  // The view of the head's rows: [token, member, channel].
  View rows(const View& tensor) const {
    return {row(tensor, 0, 0),
            {tensor.strides[1], tensor.strides[2], tensor.strides[3]},
            tensor.dtype,
            tensor.given};
  }
  TileView query_tile(const View& tensor, Range tokens, int64_t member, int channels) const {
    return tile(tensor, row(tensor, tokens.begin, member), tokens, channels);
  }
  // Calls body(tile) for a few tiles that cover these rows, which count token by token.
  template <class Body>
  void for_query_tiles(const View& tensor, Range rows, int channels, Body body) const {
    const Range tokens{rows.begin / p.group, ceil_div(rows.end, p.group)};
    if (tokens.size() >= p.group) {
      for (int64_t member = 0; member < p.group; ++member) body(query_tile(tensor, tokens, member, channels));
      return;
    }
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const Range members = rows.shifted(-token * p.group).intersect({0, p.group});
      TileView heads = tile(tensor, row(tensor, token, members.begin), members, channels);
      heads.row_stride = tensor.strides[2];
      body(heads);
    }
  }
  // This takes one with the keys' axes.
  TileView key_tile(const View& tensor, Range keys, int channels) const {
    return tile(tensor, tensor.at(sequence, first_slot_ + keys.begin, kv_head), keys, channels);
  }
  TileView keys(Range keys) const { return key_tile(p.keys.rows, keys, p.keys.channels); }
  TileView values(Range keys) const { return key_tile(p.values.rows, keys, p.values.channels); }

  RowRule rule(int64_t token, int64_t member) const {
    return rule_for_row(p.rule, sequence, token, query_head(member), first_position + token, length);
  }
  const std::byte* mask_row(int64_t token, int64_t member) const {
    return p.rule.mask.rows.at(sequence, token, query_head(member));
  }
  int64_t row_number(int64_t token, int64_t member) const {
    return p.row_number(sequence, first_token_ + token, query_head(member));
  }

  // An upper bound on these rows' scores with these keys, before the mask: |q . k| <= |q| |k|. It may be
  // NaN.
  float score_bound(Range rows, Range keys) const {
    if (!p.rule.scores_are_bounded_by_dots()) return kInfinity;
    Vec query_norm{};
    for_query_tiles(p.query, rows, p.keys.channels, [&](const TileView& queries) {
      query_norm = max_magnitude(query_norm, abs(splat(norm_bound(queries))));
    });
    return 1.02F * query_norm[0] * norm_bound(this->keys(keys)) * __builtin_fabsf(p.rule.scale);
  }

  const AttentionProblem& p;
  int64_t sequence;
  int64_t kv_head;
  int64_t length;
  int64_t first_position;

 private:
  static TileView tile(const View& tensor, std::byte* first, Range rows, int channels) {
    return {first,   tensor.strides[1], tensor.strides[3], tensor.dtype, static_cast<int>(rows.size()),
            channels};
  }

  int64_t first_token_;
  int64_t first_slot_;
};

// Scans rows of a mask over one range of keys. Neighbouring heads or tokens often share their row.
class MaskScanner {
 public:
  MaskScanner(const detail::Mask& mask, Range keys) : mask_(mask), keys_(keys) {}

  Range keys() const { return keys_; }

  const MaskSpan& operator()(const std::byte* row) {
    if (row == row_) return span_;
    // The hardware follows a long row by itself, but not the step from one short piece to the next.
    constexpr int kTokensAhead = 8;
    constexpr int64_t kMostBytes = 4 * kCacheLine;
    prefetch_bytes(row + kTokensAhead * mask_.rows.strides[1] + keys_.begin * mask_.key_stride,
                   static_cast<int>(std::clamp<int64_t>(keys_.size() * mask_.key_stride, 1, kMostBytes)));
    row_ = row;
    return span_ = scan_mask_row(mask_, row, keys_);
  }

 private:
  const detail::Mask& mask_;
  Range keys_;
  const std::byte* row_ = nullptr;
  MaskSpan span_{{}, -kInfinity, true};
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
