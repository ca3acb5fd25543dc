// Dense attention's backward: an item recomputes the scores of some queries and some keys, for one KV head
// and all its query heads.

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/formats/rows.h"
#include "cpu/kernels/softmax/tile_softmax.h"
#include "cpu/kernels/sum_blocks.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

using detail::AttentionGradProblem;
using detail::GradientSchedule;

Slice slice_of(const View& tensor, int64_t batch, int64_t head, Range tokens, int channels) {
  return {tensor.below(batch, head).swapped(1, 2).swapped(0, 1), 0, tokens, channels};
}

RowTerms row_terms(const AttentionGradProblem& p, int64_t batch, int64_t head, int64_t token) {
  const auto row = [&](const View& tensor) {
    return slice_of(tensor, batch, head, {token, token + 1}, p.value_channels);
  };
  const auto number = [&](const View& tensor) { return load<float>(tensor.at(batch, head, token)); };
  const float delta = dot_rows(row(p.grad_out), row(p.out), 0) - (p.grad_lse ? number(p.grad_lse) : 0);
  return {number(p.softmax_max), number(p.softmax_sum), delta};
}

// A sink is a key whose value is 0.
void add_up_sink_gradient(const AttentionGradProblem& p, int64_t head) {
  const float sink = p.sinks.number(head);
  double sum = 0;
  for (int64_t row = 0; row < p.batch * p.queries; ++row) {
    const RowTerms terms = row_terms(p, row / p.queries, head, row % p.queries);
    sum -= exp(min(Vec{}, splat(sink - terms.max)))[0] * terms.inverse_sum * terms.delta;
  }
  const float gradient[kLanes] = {static_cast<float>(sum)};
  store_row(gradient, 1, p.grad_sinks.at(head), p.grad_sinks.dtype, 0);
}

template <class Body>
void for_slices(Range tokens, Body body) {
  for (int64_t first = tokens.begin; first < tokens.end; first += kTileKeys) {
    body(tokens.intersect({first, first + kTileKeys}));
  }
}

class DenseBackward {
 public:
  DenseBackward(const AttentionGradProblem& p, const GradientSchedule& s, Arena& shared, Arena& scratch)
      : p_(p),
        schedule_(s),
        width_(padded(p.channels)),
        value_width_(padded(p.value_channels)),
        tile_queries_(p.queries < s.n.length ? p.queries : s.n.length),
        products_(p.query.dtype, width_ > value_width_ ? width_ : value_width_, scratch),
        scores_{scratch.take<float>(kTileKeys * kTileKeys), kTileKeys},
        gradients_{scratch.take<float>(kTileKeys * kTileKeys), kTileKeys},
        transposed_keys_(scratch.take<float>(SliceProducts::panel_floats(p.channels))),
        transposed_values_(scratch.take<float>(SliceProducts::panel_floats(p.value_channels))),
        packed_keys_(scratch.take<float>(SliceProducts::panel_floats(p.channels))),
        query_sums_(s.keys.count() > 1, s.heads_at_once * s.n.count(), p.group * tile_queries_ * width_,
                    shared, scratch),
        terms_(s.keys.count() > 1, s.heads_at_once * s.n.count(), p.group * tile_queries_, shared, scratch),
        key_sums_(s.n.count() > 1, s.heads_at_once * s.keys.count(), s.keys.length * (width_ + value_width_),
                  shared, scratch) {}

  void run(const GradientSchedule::Item& item) {
    item_ = item;
    batch_ = item.head / p_.kv_heads;
    kv_head_ = item.head % p_.kv_heads;
    if (item.along_keys.first) for_query_slices(item.n, [&](const Queries& queries) { start(queries); });
    for_slices(item.keys, [&](Range keys) { differentiate(keys); });
    if (!item.along_keys.last) return;
    for_query_slices(item.n, [&](const Queries& queries) {
      products_.write(query_sums(queries), slice(p_.grad_query, queries, p_.channels));
    });
  }

 private:
  struct Queries {
    int64_t member;  // of the group
    Range tokens;
  };

  template <class Body>
  void for_query_slices(Range tokens, Body body) const {
    for_slices(tokens, [&](Range some) {
      for (int64_t member = 0; member < p_.group; ++member) body(Queries{member, some});
    });
  }

  int64_t head_of(const Queries& queries) const { return kv_head_ * p_.group + queries.member; }
  Slice slice(const View& tensor, const Queries& queries, int channels) const {
    return slice_of(tensor, batch_, head_of(queries), queries.tokens, channels);
  }
  Slice mask_rows(const Queries& queries, Range keys) const {
    return slice(p_.mask, queries, 0).columns(keys);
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
    clear(query_sums(queries), static_cast<int>(queries.tokens.size()), p_.channels);
    for (int64_t row = 0; row < queries.tokens.size(); ++row) {
      terms(queries)[row] = row_terms(p_, batch_, head_of(queries), queries.tokens.begin + row);
    }
  }

  void will_use(const Queries& queries, Range keys) {
    products_.will_read(slice(p_.query, queries, p_.channels));
    products_.will_read(slice(p_.grad_out, queries, p_.value_channels));
    if (p_.mask) products_.will_read(mask_rows(queries, keys));
    products_.will_read(query_sums(queries), static_cast<int>(queries.tokens.size()), p_.channels);
  }

  // The keys are packed once, and all the queries that see any of them pass over.
  void differentiate(Range keys) {
    const auto of_keys = [&](const View& tensor, int channels) {
      return slice_of(tensor, batch_, kv_head_, keys, channels);
    };
    const auto count = static_cast<int>(keys.size());
    float* block = key_sums_[item_.member * schedule_.keys.count() + item_.block[2]];
    const Matrix key_sums{block + (keys.begin - item_.keys.begin) * (width_ + value_width_), width_};
    const Matrix value_sums{key_sums.row(count), value_width_};
    if (item_.along_n.first) {
      clear(key_sums, count, p_.channels);
      clear(value_sums, count, p_.value_channels);
    }
    if (const Range seeing = item_.n.intersect({keys.begin - p_.band.end + 1, keys.end - p_.band.begin});
        !seeing.empty()) {
      const Panels key_columns = products_.pack_transposed(of_keys(p_.key, p_.channels), transposed_keys_);
      const Panels value_columns =
          products_.pack_transposed(of_keys(p_.value, p_.value_channels), transposed_values_);
      const Panels key_rows = products_.pack(of_keys(p_.key, p_.channels), packed_keys_);
      for_query_slices(seeing, [&](const Queries& queries) {
        const Range following = seeing.intersect({queries.tokens.end, queries.tokens.end + kTileKeys});
        will_use(queries.member + 1 < p_.group ? Queries{queries.member + 1, queries.tokens}
                                               : Queries{0, following.empty() ? queries.tokens : following},
                 keys);
        products_.start_fetching();
        const Slice query = slice(p_.query, queries, p_.channels);
        const Slice grad_out = slice(p_.grad_out, queries, p_.value_channels);
        const int64_t shift = queries.tokens.begin - keys.begin;
        const ScoreBlock scores{p_.rule,
                                query.rows,
                                count,
                                p_.mask.given,
                                mask_rows(queries, keys),
                                {p_.band.begin + shift, p_.band.end + shift}};
        products_.score(query, key_columns, {scores_});
        products_.score(grad_out, value_columns, {gradients_});
        scores_to_gradients(scores, terms(queries), scores_, gradients_);
        products_.weigh_transposed(scores_, count, grad_out, {value_sums, true});
        products_.weigh_transposed(gradients_, count, query, {key_sums, true});
        products_.weigh(gradients_, query.rows, key_rows, {query_sums(queries), true});
      });
    }
    if (!item_.along_n.last) return;
    products_.write(key_sums, of_keys(p_.grad_key, p_.channels));
    products_.write(value_sums, of_keys(p_.grad_value, p_.value_channels));
  }

  const AttentionGradProblem& p_;
  const GradientSchedule& schedule_;
  int width_;
  int value_width_;
  int64_t tile_queries_;
  SliceProducts products_;
  Matrix scores_;
  Matrix gradients_;
  float* transposed_keys_;
  float* transposed_values_;
  float* packed_keys_;
  SumBlocks<float> query_sums_;  // a block is [member of the group][token]
  SumBlocks<RowTerms> terms_;
  SumBlocks<float> key_sums_;  // for each slice, its keys and then its values
  GradientSchedule::Item item_{};
  int64_t batch_ = 0;
  int64_t kv_head_ = 0;
};

}  // namespace

void reserve_attention_grad(const AttentionGradProblem& problem, GradientSchedule& schedule) {
  Arena shared;
  Arena scratch;
  const DenseBackward counted(problem, schedule, shared, scratch);
  schedule.shared_bytes = shared.used();
  schedule.scratch_bytes = scratch.used();
}

void run_attention_grad(const AttentionGradProblem& problem, const GradientSchedule& schedule,
                        const Task& task) {
  if (static_cast<size_t>(task.phase) == schedule.rounds.size())
    return add_up_sink_gradient(problem, task.item);
  Arena shared(task.shared);
  Arena scratch(task.scratch);
  DenseBackward(problem, schedule, shared, scratch).run(schedule.item(task.phase, task.item));
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
