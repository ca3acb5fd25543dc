#include "cpu/kernels/attention/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

constexpr int64_t kRowsAhead = 8;

struct RowPlace {
  int64_t index;  // within the item
  int64_t token;
  int64_t head;
  int64_t sequence;
  int64_t first_state;

  std::byte* in(const View& view) const { return view.at(token, head, 0, sequence); }
};

template <class Visit>
void for_each_row(const AttentionProblem& p, const AttentionItem& item, int64_t kv_head, Visit visit) {
  const detail::History& history = item.history;
  const int64_t rows_before = (kv_head - history.kv_heads.begin) * history.tokens.size() * p.group;
  int64_t index = (kv_head - item.kv_heads.begin) * item.rows.size();
  int64_t token = history.tokens.begin + item.rows.begin / p.group;
  int64_t member = item.rows.begin % p.group;
  for (int64_t row = item.rows.begin; row < item.rows.end; ++row) {
    visit(RowPlace{index++, token, kv_head * p.group + member, history.sequence,
                   item.first_state + (rows_before + row) * item.parts});
    if (++member == p.group) {
      member = 0;
      ++token;
    }
  }
}

// A KV head's rows lie far apart in the query and the result, where the hardware does not follow them.
void prefetch_later_row(const AttentionProblem& p, const RowPlace& place, const View& view, int channels) {
  const int64_t token = place.token + ceil_div(kRowsAhead, p.group);
  if (token < p.tokens)
    prefetch_bytes(view.at(token, place.head, 0, place.sequence), channels * size_of(view.dtype));
}

void multiply_channels(float* row, const float* factors, int channels) {
  for (int c = 0; c < channels; c += kLanes) store(row + c, load(row + c) * load(factors + c));
}

// With room for the squares that are flushed to zero.
float length_of(const float* row, int channels) {
  Vec squares{};
  for (int c = 0; c < channels; c += kLanes) squares = fma(load(row + c), load(row + c), squares);
  return __builtin_sqrtf(reduce_sum(squares) + 0x1p-100F);
}

// Scales a row for rounding to whole numbers as large as the integer product can take. Returns what 1 stands
// for.
float to_fixed_point(float* row, int channels) {
  const float levels = channels <= 512 ? IntegerDot::kMaxOperand : (IntegerDot::kMaxOperand - 1) / 2;
  const float top = largest_magnitude(row, channels);
  const float factor = IntegerDot::factor_to(levels, top);
  for (int c = 0; c < channels; c += kLanes) store(row + c, load(row + c) * factor);
  return top / levels;
}

Row describe_row(const AttentionProblem& p, const AttentionItem& item, const RowPlace& place) {
  Row row;
  row.bias_scale = p.scale * (p.sequence_scale ? p.sequence_scale.number(item.history.sequence) : 1);
  row.dot_scale = row.bias_scale * (p.query_scale ? p.query_scale.number(place.token, place.head) : 1);
  row.key_offset = row.query_length = 0;
  row.slope = p.alibi_slopes ? p.alibi_slopes.number(place.head) : 0;
  row.probability_scale = p.probability_scale ? p.probability_scale.number(place.head) : 0;
  row.position = p.position(item.history, place.token);
  row.keys = p.visible_keys(item.history.length, row.position).intersect(item.keys);
  row.mask = place.in(p.mask);
  return row;
}

float* state_at(float* states, int64_t index, int channels) {
  return states + index * detail::partial_state_floats(channels);
}

void write_result(const AttentionProblem& p, const RowPlace& place, SoftmaxState state) {
  const int channels = p.values.channels;
  if (p.sinks) state.add_sink(p.sinks.number(place.head), channels);
  state.normalize(channels);
  store_row(state.output, channels, place.in(p.out), p.out.dtype, p.out.strides[2]);
  if (p.lse) store(place.in(p.lse), state.log_sum_exp());
  if (p.softmax_max) store(place.in(p.softmax_max), state.public_max());
  if (p.softmax_sum) store(place.in(p.softmax_sum), state.sum);
}

}  // namespace

// q . ((code - zero) * scale) = (q * scale) . code - (q * scale) . zero, so the loops over the keys see
// nothing but codes.
template <class Dot>
void load_queries(const AttentionProblem& p, const AttentionItem& item, const ChannelOrder& order,
                  const ItemRows& rows) {
  const Cache& keys = p.keys;
  const int channels = keys.channels;
  const bool scale_per_head = keys.scale.per_channel() && keys.scale.values.strides[1] == 0;
  FloatRow buffer;
  FloatRow scale_buffer;
  FloatRow zero_buffer;
  float* query = buffer.values;
  for (int64_t kv_head = item.kv_heads.begin; kv_head < item.kv_heads.end; ++kv_head) {
    const float* scales = keys.scale.per_channel() && !scale_per_head
                              ? channel_values(keys.scale.values, kv_head, channels, scale_buffer)
                              : nullptr;
    const float* zeros =
        keys.zero.per_channel() ? channel_values(keys.zero.values, kv_head, channels, zero_buffer) : nullptr;
    for_each_row(p, item, kv_head, [&](const RowPlace& place) {
      Row& row = rows.rows[place.index] = describe_row(p, item, place);
      if (item.packed) prefetch_later_row(p, place, p.query, channels);
      store(query + padded(channels) - kLanes, Vec{});
      load_row(place.in(p.query), p.query.dtype, p.query.strides[2], channels, query);
      if (scale_per_head) row.dot_scale *= keys.scale.values.number(kv_head);
      if (scales != nullptr) multiply_channels(query, scales, channels);
      if (Dot::kIsInteger && p.query.dtype != DType::kInt8) row.dot_scale *= to_fixed_point(query, channels);
      if (keys.zero.values) {
        Vec offset{};
        for (int c = 0; c < channels; c += kLanes) {
          offset = fma(Dot::rounded(load(query + c)), zeros != nullptr ? load(zeros + c) : splat(1), offset);
        }
        row.key_offset = reduce_sum(offset);
      }
      if (p.mask && item.packed) row.query_length = length_of(query, channels);
      order.apply(query, channels);
      for (int c = 0; c < channels; c += kBlock) {
        Dot::store_block(rows.queries.row(place.index) + c / Dot::kDepth, load(query + c),
                         load(query + c + kLanes));
      }
    });
  }
}

template decltype(load_queries<FloatDot>) load_queries<FloatDot>;
template decltype(load_queries<IntegerDot>) load_queries<IntegerDot>;
#ifdef ATTNKIT_BYTE_DOT
template decltype(load_queries<ByteDot>) load_queries<ByteDot>;
#endif
#ifdef ATTNKIT_BF16_DOT
template decltype(load_queries<Bf16Dot>) load_queries<Bf16Dot>;
#endif

void finish_rows(const AttentionProblem& p, const AttentionItem& item, const ChannelOrder& order,
                 const ItemRows& rows, float* states) {
  const Cache& values = p.values;
  const int channels = values.channels;
  FloatRow buffer;
  for (int64_t kv_head = item.kv_heads.begin; kv_head < item.kv_heads.end; ++kv_head) {
    for_each_row(p, item, kv_head, [&](const RowPlace& place) {
      const Row& row = rows.rows[place.index];
      float* output = rows.outputs.row(place.index);
      if (item.packed) prefetch_later_row(p, place, p.out, channels);
      order.undo(output, channels);
      if (values.zero.values) {
        const Vec share = splat(-reduce_sum(row.zero_sum));
        const float* zeros = values.zero.per_channel()
                                 ? channel_values(values.zero.values, kv_head, channels, buffer)
                                 : nullptr;
        for (int c = 0; c < channels; c += kLanes) {
          store(output + c, fma(share, zeros != nullptr ? load(zeros + c) : splat(1), load(output + c)));
        }
      }
      if (values.scale.per_channel()) {
        const int64_t head = p.value_scale_per_query_head ? place.head : kv_head;
        multiply_channels(output, channel_values(values.scale.values, head, channels, buffer), channels);
      }
      const SoftmaxState state{output, row.max, reduce_sum(row.sum)};
      if (item.parts == 1) return write_result(p, place, state);
      float* part = state_at(states, place.first_state + item.part, channels);
      const float* later_part = state_at(part, kRowsAhead * item.parts, channels);
      prefetch_bytes(reinterpret_cast<const std::byte*>(later_part),
                     (channels + 2) * size_of(DType::kFloat32));
      for (int c = 0; c < channels; c += kLanes) store(part + c, load(output + c));
      part[channels] = state.max;
      part[channels + 1] = state.sum;
    });
  }
}

void merge_parts(const AttentionProblem& p, const AttentionItem& item, float* states) {
  const int channels = p.values.channels;
  for_each_row(p, item, item.kv_heads.begin, [&](const RowPlace& place) {
    const auto part = [&](int64_t index) {
      float* floats = state_at(states, place.first_state + index, channels);
      return SoftmaxState{floats, floats[channels], floats[channels + 1]};
    };
    SoftmaxState state = part(0);
    for (int64_t index = 1; index < item.parts; ++index) state.merge(part(index), channels);
    write_result(p, place, state);
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
