#include "cpu/kernels/dense/row_terms.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using detail::AttentionGradProblem;

void find_row_terms(const AttentionGradProblem& p, const DenseHead& head, const Queries& queries,
                    RowTerms* terms) {
  const auto tile = [&](const View& tensor) {
    return head.query_tile(tensor, queries.tokens, queries.member, p.values.channels);
  };
  float deltas[kTileKeys];
  dot_rows(tile(p.grad_out), tile(p.out), deltas);
  const TileView maxima = tile(p.softmax_max);
  const TileView sums = tile(p.softmax_sum);
  const TileView grad_lse = tile(p.grad_lse);
  for (int r = 0; r < maxima.rows; ++r) {
    const float delta = deltas[r] - (p.grad_lse ? load<float>(grad_lse.row(r)) : 0);
    terms[r] = {load<float>(maxima.row(r)), load<float>(sums.row(r)), delta};
  }
}

// A sink is a key whose value is 0.
void add_up_sink_gradient(const AttentionGradProblem& p, int64_t query_head) {
  const float sink = p.rule.sinks.number(query_head);
  double sum = 0;
  // Rows are all that counts here, so packed sequences are taken as one.
  const int64_t sequences = p.layout.tokens == 0 ? 0 : p.layout.packed() ? 1 : p.layout.sequences;
  const Range tokens{0, p.layout.tokens};
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const DenseHead head(p, sequence, tokens, query_head / p.group);
    for_tiles(tokens, [&](Range some) {
      RowTerms terms[kTileKeys];
      find_row_terms(p, head, {query_head % p.group, some}, terms);
      for (const RowTerms* row = terms; row != terms + some.size(); ++row) {
        sum -= exp(min(Vec{}, splat(sink - row->max)))[0] * row->inverse_sum * row->delta;
      }
    });
  }
  const float gradient[kLanes] = {static_cast<float>(sum)};
  store_row(gradient, 1, p.grad_sinks.at(query_head), p.grad_sinks.dtype, 0);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
