// Dense attention's backward pass: an item recomputes the scores of some queries and some keys, for one KV
// head and all its query heads.

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/formats/rows.h"
#include "cpu/kernels/gemm/sum_blocks.h"
#include "cpu/kernels/gemm/tile_gemm.h"
#include "cpu/kernels/softmax/tile_softmax.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Some tokens of one head, of a tensor whose axes are [sequence, token, head, channel].
TileView head_tile(const View& tensor, int64_t sequence, int64_t head, Range tokens, int channels) {
  return {tensor.at(sequence, tokens.begin, head), tensor.strides[1], tensor.strides[3], tensor.dtype,
          static_cast<int>(tokens.size()),         channels};
}

RowTerms row_terms(const AttentionGradProblem& p, int64_t sequence, int64_t head, int64_t token) {
  const auto row = [&](const View& tensor) {
    return head_tile(tensor, sequence, head, {token, token + 1}, p.values.channels);
  };
  const auto number = [&](const View& tensor) { return load<float>(tensor.at(sequence, token, head)); };
  const float delta = dot_rows(row(p.grad_out), row(p.out), 0) - (p.grad_lse ? number(p.grad_lse) : 0);
  return {number(p.softmax_max), number(p.softmax_sum), delta};
}

// A sink is a key whose value is 0.
void add_up_sink_gradient(const AttentionGradProblem& p, int64_t head) {
  const float sink = p.rule.sinks.number(head);
  double sum = 0;
  for (int64_t row = 0; row < p.layout.sequences * p.layout.tokens; ++row) {
    const RowTerms terms = row_terms(p, row / p.layout.tokens, head, row % p.layout.tokens);
    sum -= exp(min(Vec{}, splat(sink - terms.max)))[0] * terms.inverse_sum * terms.delta;
  }
  const float gradient[kLanes] = {static_cast<float>(sum)};
  store_row(gradient, 1, p.grad_sinks.at(head), p.grad_sinks.dtype, 0);
}

template <class Body>
void for_tiles(Range tokens, Body body) {
  for (int64_t first = tokens.begin; first < tokens.end; first += kTileKeys) {
    body(tokens.intersect({first, first + kTileKeys}));
  }
}

class DenseBackward {
 public:
  DenseBackward(const AttentionGradProblem& p, const GradientSchedule& s, Arena& shared, Arena& scratch)
      : p_(p),
        schedule_(s),
        width_(padded(p.keys.channels)),
        value_width_(padded(p.values.channels)),
        tile_queries_(p.layout.tokens < s.n.length ? p.layout.tokens : s.n.length),
        gemm_(p.query.dtype, width_ > value_width_ ? width_ : value_width_, scratch),
        scores_{scratch.take<float>(kTileKeys * kTileKeys), kTileKeys},
        gradients_{scratch.take<float>(kTileKeys * kTileKeys), kTileKeys},
        transposed_keys_(scratch.take<float>(gemm_.packed_floats(p.keys.channels))),
        transposed_values_(scratch.take<float>(gemm_.packed_floats(p.values.channels))),
        packed_keys_(scratch.take<float>(gemm_.packed_floats(p.keys.channels))),
        query_sums_(s.keys.count() > 1, s.heads_at_once * s.n.count(), p.group * tile_queries_ * width_,
                    shared, scratch),
        terms_(s.keys.count() > 1, s.heads_at_once * s.n.count(), p.group * tile_queries_, shared, scratch),
        key_sums_(s.n.count() > 1, s.heads_at_once * s.keys.count(), s.keys.length * (width_ + value_width_),
                  shared, scratch) {}

  void run(const GradientSchedule::Item& item) {
    item_ = item;
    sequence_ = item.head / p_.kv_heads;
    kv_head_ = item.head % p_.kv_heads;
    length_ = p_.addressing.length(sequence_, kv_head_);
    first_position_ = p_.layout.first_position(p_.layout.tokens, length_);
    if (item.along_keys.first) for_query_tiles(item.n, [&](const Queries& queries) { start(queries); });
    gemm_.set_up_and_run([&] { for_tiles(item.keys, [&](Range keys) { differentiate(keys); }); });
    if (!item.along_keys.last) return;
    for_query_tiles(item.n, [&](const Queries& queries) {
      gemm_.write_sums(query_sums(queries), query_tile(p_.grad_query, queries, p_.keys.channels));
    });
  }

 private:
  struct Queries {
    int64_t member;  // which of the KV head's query heads
    Range tokens;
  };

  template <class Body>
  void for_query_tiles(Range tokens, Body body) const {
    for_tiles(tokens, [&](Range some) {
      for (int64_t member = 0; member < p_.group; ++member) body(Queries{member, some});
    });
  }

  int64_t head_of(const Queries& queries) const { return kv_head_ * p_.group + queries.member; }
  TileView query_tile(const View& tensor, const Queries& queries, int channels) const {
    return head_tile(tensor, sequence_, head_of(queries), queries.tokens, channels);
  }
  ScoreBlock score_block(const Queries& queries, Range keys) const {
    const int64_t token = queries.tokens.begin;
    const RowRule first =
        rule_for_row(p_.rule, sequence_, token, head_of(queries), first_position_ + token, length_);
    return {p_.rule, first,  p_.rule.mask.rows.strides[1], static_cast<int>(queries.tokens.size()),
            keys,    length_};
  }

  int64_t query_block() const { return item_.member * schedule_.n.count() + item_.block[0]; }
  int64_t first_row(const Queries& queries) const {
    return queries.member * tile_queries_ + queries.tokens.begin - item_.n.begin;
  }
  Matrix query_sums(const Queries& queries) const {
    return Matrix{query_sums_[query_block()], width_}.at(first_row(queries), 0);
  }
  RowTerms* terms(const Queries& queries) const { return terms_[query_block()] + first_row(queries); }

  void start(const Queries& queries) {
    clear(query_sums(queries), static_cast<int>(queries.tokens.size()), p_.keys.channels);
    for (int64_t row = 0; row < queries.tokens.size(); ++row) {
      terms(queries)[row] = row_terms(p_, sequence_, head_of(queries), queries.tokens.begin + row);
    }
  }

  void will_use(const Queries& queries, Range keys) {
    gemm_.will_read(query_tile(p_.query, queries, p_.keys.channels));
    gemm_.will_read(query_tile(p_.grad_out, queries, p_.values.channels));
    if (p_.rule.mask) gemm_.will_read(score_block(queries, keys).mask_entries());
    gemm_.will_read(query_sums(queries), static_cast<int>(queries.tokens.size()), p_.keys.channels);
  }

  // The keys are packed once, and all the queries that see any of them pass over.
  void differentiate(Range keys) {
    const auto of_keys = [&](const View& tensor, int channels) {
      return head_tile(tensor, sequence_, kv_head_, keys, channels);
    };
    const auto count = static_cast<int>(keys.size());
    float* block = key_sums_[item_.member * schedule_.keys.count() + item_.block[2]];
    const Matrix key_sums{block + (keys.begin - item_.keys.begin) * (width_ + value_width_), width_};
    const Matrix value_sums{key_sums.row(count), value_width_};
    if (item_.along_n.first) {
      clear(key_sums, count, p_.keys.channels);
      clear(value_sums, count, p_.values.channels);
    }
    if (const Range seeing = item_.n.intersect(p_.rule.positions_seeing(keys).shifted(-first_position_));
        !seeing.empty()) {
      const PackedB key_columns =
          gemm_.pack_transposed(of_keys(p_.keys.rows, p_.keys.channels), transposed_keys_);
      const PackedB value_columns =
          gemm_.pack_transposed(of_keys(p_.values.rows, p_.values.channels), transposed_values_);
      const PackedB key_rows = gemm_.pack(of_keys(p_.keys.rows, p_.keys.channels), packed_keys_);
      for_query_tiles(seeing, [&](const Queries& queries) {
        const Range following = seeing.intersect({queries.tokens.end, queries.tokens.end + kTileKeys});
        will_use(queries.member + 1 < p_.group ? Queries{queries.member + 1, queries.tokens}
                                               : Queries{0, following.empty() ? queries.tokens : following},
                 keys);
        gemm_.start_fetching();
        const TileView query = query_tile(p_.query, queries, p_.keys.channels);
        const TileView grad_out = query_tile(p_.grad_out, queries, p_.values.channels);
        gemm_.qk(query, key_columns, {scores_});
        gemm_.qk(grad_out, value_columns, {gradients_});
        scores_to_gradients(score_block(queries, keys), terms(queries), scores_, gradients_);
        gemm_.pv_transposed(scores_, count, grad_out, {value_sums, true});
        gemm_.pv_transposed(gradients_, count, query, {key_sums, true});
        gemm_.pv(gradients_, query.rows, key_rows, {query_sums(queries), true});
      });
    }
    if (!item_.along_n.last) return;
    gemm_.write_sums(key_sums, of_keys(p_.grad_key, p_.keys.channels));
    gemm_.write_sums(value_sums, of_keys(p_.grad_value, p_.values.channels));
  }

  const AttentionGradProblem& p_;
  const GradientSchedule& schedule_;
  int width_;
  int value_width_;
  int64_t tile_queries_;
  TileGemm gemm_;
  Matrix scores_;
  Matrix gradients_;
  float* transposed_keys_;
  float* transposed_values_;
  float* packed_keys_;
  SumBlocks<float> query_sums_;  // a block is [member of the group][token]
  SumBlocks<RowTerms> terms_;
  SumBlocks<float> key_sums_;  // for each tile of keys, the keys' sums and then the values'
  GradientSchedule::Item item_{};
  int64_t sequence_ = 0;
  int64_t kv_head_ = 0;
  int64_t length_ = 0;
  int64_t first_position_ = 0;  // of the sequence's first query
};

}  // namespace

template <>
void reserve_workspace(const AttentionGradProblem& problem, GradientSchedule& schedule) {
  Arena shared;
  Arena scratch;
  const DenseBackward counted(problem, schedule, shared, scratch);
  schedule.shared_bytes = shared.used();
  schedule.scratch_bytes = scratch.used();
}

template <>
void run_task(const AttentionGradProblem& problem, const GradientSchedule& schedule, const Task& task) {
  if (static_cast<size_t>(task.phase) == schedule.rounds.size())
    return add_up_sink_gradient(problem, task.item);
  Arena shared(task.shared);
  Arena scratch(task.scratch);
  DenseBackward(problem, schedule, shared, scratch).run(schedule.item(task.phase, task.item));
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
