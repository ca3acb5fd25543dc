#include "cpu/kernels/indexer/exact_scores.h"

#include "cpu/kernels/formats/codec.h"
#include "cpu/kernels/gemm/tile_io.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// The finalists lie anywhere, so here the keys are broadcast and the heads fill the lanes: no transpose.
constexpr int kKeys = 6;
constexpr int kPanelHeads = kLanes;  // two vectors of doubles

int64_t padded_heads(const detail::IndexerProblem& p) { return round_up(p.group, kPanelHeads); }

Doubles doubles(const float* floats) {
  using HalfVec = float __attribute__((vector_size(kVectorBytes / 2)));
  return __builtin_convertvector(load<HalfVec>(floats), Doubles);
}

// Adds each head's weight * relu(q . k) to a lane of its key's total.
[[gnu::flatten]] void add_panel(const double* queries, const double* weights, int heads, const double* keys,
                                int channels, Doubles (&totals)[kKeys]) {
  Doubles dots[kKeys][2] = {};
  const int64_t key_stride = padded(channels);
  for (int64_t c = 0; c < channels; ++c, queries += kPanelHeads) {
    const Doubles query[] = {in_register(load<Doubles>(queries)),
                             in_register(load<Doubles>(queries + kLanes / 2))};
    unroll<kKeys>([&](auto key) {
      const Doubles factor = keys[key * key_stride + c] - Doubles{};
      unroll<2>([&](auto v) { dots[key][v] = in_register(fma(factor, query[v], dots[key][v])); });
    });
  }
  unroll<2>([&](auto v) {
    Doubles head{};
    for (int lane = 0, first = v * kLanes / 2; lane < kLanes / 2; ++lane) head[lane] = first + lane;
    unroll<kKeys>([&](auto key) {
      const Doubles term =
          (dots[key][v] < 0 ? Doubles{} : dots[key][v]) * load<Doubles>(weights + v * (kLanes / 2));
      // The lanes past the last head repeat it.
      totals[key] += head < heads ? term : Doubles{};
    });
  });
}

}  // namespace

int64_t ExactScores::doubles_needed(const detail::IndexerProblem& p) {
  return padded_heads(p) * (p.keys.channels + 1) + int64_t{kKeys} * padded(p.keys.channels);
}

ExactScores::ExactScores(const detail::IndexerProblem& problem, const AttentionItem& item, double* memory)
    : p_(problem),
      item_(item),
      weights_(memory),
      queries_(weights_ + padded_heads(problem)),
      keys_(queries_ + padded_heads(problem) * problem.keys.channels) {}

Rescorer ExactScores::for_token(int64_t token) {
  token_ = token;
  return {[](void* self, Candidate* candidates, int64_t count) {
            static_cast<ExactScores*>(self)->rescore(candidates, count);
          },
          this};
}

void ExactScores::load_query() {
  const int channels = p_.keys.channels;
  FloatRow buffer;
  const float* scales = p_.keys.format.scale_per_channel()
                            ? channel_values(p_.keys.scale, item_.kv_heads.begin, channels, buffer)
                            : nullptr;
  const View& query = p_.query;
  for (int64_t first = 0; first < p_.group; first += kPanelHeads) {
    std::byte* starts[kPanelHeads];
    for (int64_t lane = 0; lane < kPanelHeads; ++lane) {
      const int64_t head = item_.kv_heads.begin * p_.group + std::min(first + lane, p_.group - 1);
      weights_[first + lane] = p_.weights.number(token_, head);
      starts[lane] = query.at(item_.kv.sequence, token_, head);
    }
    for (int channel = 0; channel < channels; channel += kLanes) {
      const int count = std::min(+kLanes, channels - channel);
      alignas(kCacheLine) float square[kLanes][kPanelHeads];
      load_columns({starts, channel * query.strides[3], query.strides[3], query.dtype, kPanelHeads, count},
                   {square[0], kPanelHeads});
      for (int64_t c = 0; c < count; ++c) {
        double* lanes = queries_ + first * channels + (channel + c) * kPanelHeads;
        const double scale = scales != nullptr ? scales[channel + c] : 1;
        unroll<2>(
            [&](auto v) { store(lanes + v * kLanes / 2, doubles(square[c] + v * kLanes / 2) * scale); });
      }
    }
  }
  loaded_token_ = token_;
}

detail::Place ExactScores::place_of(int64_t position) const {
  return p_.addressing.place_of(item_.kv.sequence, item_.kv_heads.begin, position);
}

void ExactScores::load_key(int64_t position, double* target) const {
  static_assert(detail::kScalesArePerChannelTokenOrPage);
  const Cache& keys = p_.keys;
  const auto [page, slot] = place_of(position);
  FloatRow row;
  decode_row(keys, keys.rows.at(page, slot, item_.kv_heads.begin), row.values);
  double scale = 1;
  if (keys.format.scale_per_token()) scale = keys.scale.number(page, slot, item_.kv_heads.begin);
  for (int c = 0; c < keys.channels; c += kLanes / 2) store(target + c, doubles(row.values + c) * scale);
  if (!keys.format.scale_per_page()) return;
  alignas(kCacheLine) float buffer[PageScales::floats_for(detail::kMaxHeadSize)];
  const auto [scales, zeros] = PageScales::of(keys, page, item_.kv_heads.begin, buffer);
  for (int c = 0; c < keys.channels; c += kLanes / 2) {
    store(target + c, (load<Doubles>(target + c) - doubles(zeros + c)) * doubles(scales + c));
  }
}

void ExactScores::rescore(Candidate* candidates, int64_t count) {
  if (count > 0 && loaded_token_ != token_) load_query();
  const int channels = p_.keys.channels;
  for (int64_t first = 0; first < count; first += kKeys) {
    for (int64_t key = 0; key < kKeys; ++key) {
      load_key(candidates[first + key < count ? first + key : first].position,
               keys_ + key * padded(channels));
      if (first + key + kKeys >= count) continue;
      const auto [page, slot] = place_of(candidates[first + key + kKeys].position);
      prefetch_bytes(p_.keys.rows.at(page, slot, item_.kv_heads.begin),
                     static_cast<int>(p_.keys.format.bytes(channels)));
    }
    Doubles totals[kKeys] = {};
    for (int64_t head = 0; head < p_.group; head += kPanelHeads) {
      add_panel(queries_ + head * channels, weights_ + head, static_cast<int>(p_.group - head), keys_,
                channels, totals);
    }
    for (int64_t key = 0; key < kKeys && first + key < count; ++key) {
      double total = 0;
      for (int lane = 0; lane < kLanes / 2; ++lane) total += totals[key][lane];
      candidates[first + key].score = static_cast<float>(total);
      candidates[first + key].error = 0;
    }
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
