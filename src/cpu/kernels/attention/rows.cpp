#include "cpu/kernels/attention/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

constexpr int64_t kRowsAhead = 8;

struct RowPlace {
  int64_t index;  // within the item
  int64_t token;
  int64_t head;
  const KvSequence& kv;
  int64_t first_state;  // of the row's splits
  int64_t state;        // of the item's split

  std::byte* in(const View& view) const { return view.at(kv.sequence, token, head); }
};

template <class Visit>
void for_each_row(const AttentionProblem& p, const AttentionItem& item, int64_t kv_head, Visit visit) {
  const Sharer alone{item.kv, 0, item.first_state, 0, item.splits};
  int64_t index = (kv_head - item.kv_heads.begin) * item.rows.size();
  int64_t next = item.rows.begin;
  for (const Sharer* sharer = item.sharers != nullptr ? item.sharers : &alone; next < item.rows.end;
       ++sharer) {
    const KvSequence& kv = sharer->kv;
    const int64_t head_rows = kv.tokens.size() * p.group;
    const int64_t rows_before = (kv_head - kv.kv_heads.begin) * head_rows;
    int64_t row = next - sharer->first_row;
    int64_t token = kv.tokens.begin + row / p.group;
    int64_t member = row % p.group;
    for (; row < head_rows && next < item.rows.end; ++row, ++next) {
      const int64_t first_state = sharer->first_state + (rows_before + row) * sharer->splits;
      visit(RowPlace{index++, token, kv_head * p.group + member, kv, first_state,
                     first_state + sharer->first_split + item.split});
      if (++member == p.group) {
        member = 0;
        ++token;
      }
    }
  }
}

// A KV head's rows lie far apart in the query and the result, where the hardware does not follow them.
void prefetch_later_row(const AttentionProblem& p, const RowPlace& place, const View& view, int channels) {
  const int64_t token = place.token + ceil_div(kRowsAhead, p.group);
  if (token < p.layout.tokens)
    prefetch_bytes(view.at(place.kv.sequence, token, place.head), channels * size_of(view.dtype));
}

void multiply_channels(float* row, const float* factors, int channels) {
  for (int c = 0; c < channels; c += kLanes) store(row + c, load(row + c) * load(factors + c));
}

// An upper bound on the row's norm, which allows for squares that are flushed to zero.
float norm_of(const float* row, int channels) {
  Vec squares{};
  for (int c = 0; c < channels; c += kLanes) squares = fma(load(row + c), load(row + c), squares);
  return __builtin_sqrtf(reduce_sum(squares) + 0x1p-100F);
}

// Scales a row for rounding to whole numbers as large as the integer GEMM can take. Returns what 1 stands
// for.
float to_fixed_point(float* row, int channels) {
  const float levels = query_levels(channels);
  const float top = largest_magnitude(row, channels);
  const float factor = fixed_point_factor(levels, top);
  for (int c = 0; c < channels; c += kLanes) store(row + c, load(row + c) * factor);
  return top / levels;
}

Row describe_row(const AttentionProblem& p, const AttentionItem& item, const RowPlace& place) {
  Row row;
  row.rule = rule_for_row(p.rule, place.kv.sequence, p.layout.mask_row(place.token, place.kv.tokens),
                          place.head, p.position(place.kv, place.token), place.kv.length);
  row.rule.keys = row.rule.keys.intersect(item.keys);
  if (p.int8_query) row.rule.dot_scale *= p.int8_query.scale.number(place.token, place.head);
  row.probability_scale =
      p.int8_query.probability_scale ? p.int8_query.probability_scale.number(place.head) : 0;
  row.key_offset = row.query_norm = 0;
  return row;
}

float* state_at(float* states, int64_t index, int channels) {
  return states + index * partial_state_floats(channels);
}

SoftmaxState stored_state(float* floats, int channels) {
  return {floats, floats[channels], floats[channels + 1]};
}

void store_state(const SoftmaxState& state, int channels, float* floats) {
  for (int c = 0; c < channels; c += kLanes) store(floats + c, load(state.output + c));
  floats[channels] = state.max;
  floats[channels + 1] = state.sum;
}

void write_result(const AttentionProblem& p, const RowPlace& place, SoftmaxState state) {
  const int channels = p.values.channels;
  if (p.rule.sinks) state.add_sink(p.rule.sinks.number(place.head), channels);
  state.normalize(channels);
  store_row(state.output, channels, place.in(p.out), p.out.dtype, p.out.strides[3]);
  if (p.lse) store(place.in(p.lse), state.log_sum_exp());
  if (p.softmax_max) store(place.in(p.softmax_max), state.public_max());
  if (p.softmax_sum) store(place.in(p.softmax_sum), state.sum);
}

// Takes a split's state into that of the splits before it, by the same steps as merge_splits.
void merge_in_turn(const AttentionProblem& p, const AttentionItem& item, const RowPlace& place,
                   const SoftmaxState& split, float* running) {
  const int channels = p.values.channels;
  if (item.split == 0) return store_state(split, channels, running);
  SoftmaxState state = stored_state(running, channels);
  state.merge(split, channels);
  if (item.split + 1 == item.splits) return write_result(p, place, state);
  running[channels] = state.max;
  running[channels + 1] = state.sum;
}

}  // namespace

// q . ((code - zero) * scale) = (q * scale) . code - (q * scale) . zero, so the GEMMs see
// nothing but codes.
void load_queries(const AttentionProblem& p, const AttentionItem& item, const QueryPacking& packing,
                  const ItemRows& rows) {
  static_assert(detail::kScalesArePerChannelTokenOrPage);
  const Cache& keys = p.keys;
  const int channels = keys.channels;
  const bool scale_per_head = keys.format.scale_per_channel() && keys.scale.strides[1] == 0;
  FloatRow buffer;
  FloatRow scale_buffer;
  FloatRow zero_buffer;
  float* query = buffer.values;
  for (int64_t kv_head = item.kv_heads.begin; kv_head < item.kv_heads.end; ++kv_head) {
    const float* scales = keys.format.scale_per_channel() && !scale_per_head
                              ? channel_values(keys.scale, kv_head, channels, scale_buffer)
                              : nullptr;
    const float* zeros =
        keys.format.zero_per_channel() ? channel_values(keys.zero, kv_head, channels, zero_buffer) : nullptr;
    for_each_row(p, item, kv_head, [&](const RowPlace& place) {
      Row& row = rows.rows[place.index] = describe_row(p, item, place);
      if (item.prefill) prefetch_later_row(p, place, p.query, channels);
      store(query + padded(channels) - kLanes, Vec{});
      load_row(place.in(p.query), p.query.dtype, p.query.strides[3], channels, query);
      if (scale_per_head) row.rule.dot_scale *= keys.scale.number(kv_head);
      if (scales != nullptr) multiply_channels(query, scales, channels);
      if (packing.is_integer && !p.int8_query) row.rule.dot_scale *= to_fixed_point(query, channels);
      if (keys.format.zero_per_channel() || keys.format.zero_per_token()) {
        Vec offset{};
        for (int c = 0; c < channels; c += kLanes) {
          offset =
              fma(packing.rounded(load(query + c)), zeros != nullptr ? load(zeros + c) : splat(1), offset);
        }
        row.key_offset = reduce_sum(offset);
      }
      if (packing.finds_norms) row.query_norm = norm_of(query, channels);
      if (!packing.order.is_natural) packing.order.apply(query, channels);
      packing.pack_row(query, channels, rows.queries.row(place.index));
    });
  }
}

void finish_rows(const AttentionProblem& p, const AttentionItem& item, const ChannelOrder& order,
                 const ItemRows& rows, float* states) {
  static_assert(detail::kScalesArePerChannelTokenOrPage);
  const Cache& values = p.values;
  const int channels = values.channels;
  FloatRow buffer;
  for (int64_t kv_head = item.kv_heads.begin; kv_head < item.kv_heads.end; ++kv_head) {
    for_each_row(p, item, kv_head, [&](const RowPlace& place) {
      const Row& row = rows.rows[place.index];
      float* output = rows.outputs.row(place.index);
      if (item.prefill && item.split + 1 == item.splits) prefetch_later_row(p, place, p.out, channels);
      if (!order.is_natural) order.undo(output, channels);
      if (values.format.zero_per_channel() || values.format.zero_per_token()) {
        const Vec share = splat(-reduce_sum(row.zero_sum));
        const float* zeros = values.format.zero_per_channel()
                                 ? channel_values(values.zero, kv_head, channels, buffer)
                                 : nullptr;
        for (int c = 0; c < channels; c += kLanes) {
          store(output + c, fma(share, zeros != nullptr ? load(zeros + c) : splat(1), load(output + c)));
        }
      }
      if (values.format.scale_per_channel()) {
        const int64_t head = p.quirks.value_scale_per_query_head ? place.head : kv_head;
        multiply_channels(output, channel_values(values.scale, head, channels, buffer), channels);
      }
      const SoftmaxState state{output, row.max, reduce_sum(row.sum)};
      if (item.in_turn) return merge_in_turn(p, item, place, state, state_at(states, place.index, channels));
      if (item.splits == 1 && item.sharers == nullptr) return write_result(p, place, state);
      float* split = state_at(states, place.state, channels);
      const float* later_split = state_at(split, kRowsAhead * item.splits, channels);
      prefetch_bytes(reinterpret_cast<const std::byte*>(later_split),
                     (channels + 2) * size_of(DType::kFloat32));
      store_state(state, channels, split);
    });
  }
}

void merge_splits(const AttentionProblem& p, const AttentionItem& item, float* states) {
  const int channels = p.values.channels;
  for_each_row(p, item, item.kv_heads.begin, [&](const RowPlace& place) {
    const auto split = [&](int64_t index) {
      return stored_state(state_at(states, place.first_state + index, channels), channels);
    };
    SoftmaxState state = split(0);
    for (int64_t index = 1; index < item.splits; ++index) state.merge(split(index), channels);
    write_result(p, place, state);
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
