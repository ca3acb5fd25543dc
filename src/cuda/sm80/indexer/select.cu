// The indexer's exact selection from the estimates, and its launch.

#include "cuda/runtime/entry_points.h"
#include "cuda/sm80/indexer/indexer.h"

namespace attnkit::cuda {
namespace {

using detail::rank_of;
using detail::score_of_rank;

constexpr int kListThreads = 512;
constexpr int kRescoreBlocks = 16;  // for each list
constexpr int kRescoreThreads = 128;
constexpr int kRescoreHeads = 16;
constexpr int kRescoreChannels = 128;
constexpr int kDigitBits = 12;
constexpr int kSortedInShared = 4096;

__global__ void __launch_bounds__(kListThreads)
    find_sequences(const __grid_constant__ KvSequences sequences) {
  sequences.list_token_starts(Shared<int64_t>{}.data());
}

// How far an estimate may be from the exact score: |q . k| is at most the sum of q's magnitudes times k's
// largest, and each addition, which a tensor core may truncate, loses at most 2^-22 of that.
struct ErrorBound {
  float query_size = 0;     // the sum of all its magnitudes
  float weighted_size = 0;  // the same, each times its head's weight
  float weight_size = 0;
  float relative = 0;
  float absolute = 0;  // the error of a key's channel that does not scale with it

  // The ranks between which the exact score lies.
  ATTNKIT_DEVICE void find(Estimate e, uint32_t& lowest, uint32_t& highest) const {
    const float underflow = 1e-30F * (weight_size * (1 + e.largest) + 1);
    const float error = weighted_size * (relative * e.largest + absolute) + underflow;
    const bool known = query_size * e.largest < 1e37F && fabsf(e.score) + error < 1e37F;
    lowest = known ? rank_of(e.score - error) : 0;
    highest = known ? rank_of(e.score + error) : ~0U;
  }
};

ATTNKIT_DEVICE ErrorBound error_bound(const Indexer& x, const Indexer::List& list, float* scratch) {
  const detail::AttentionProblem& p = x.p;
  ErrorBound bound;
  for (int64_t h = list.first_head + warp_index(); h < list.first_head + p.group; h += kListThreads / kWarp) {
    const float weight = fabsf(number(x.weights, list.token, h));
    float size = 0;
    for (int c = lane_index(); c < p.keys.channels; c += kWarp) size += fabsf(x.query_value(list, h, c));
    bound.query_size += size;
    bound.weighted_size += weight * size;
    bound.weight_size += lane_index() == 0 ? weight : 0;
  }
  for (float* term : {&bound.query_size, &bound.weighted_size, &bound.weight_size})
    *term = prefix_sum(*term, scratch).total;
  bound.relative = static_cast<float>(p.keys.channels + p.group + 16) * 0x1p-22F;
  bound.absolute = FLT_MIN;
  // Codes times their scale are rounded to the query's dtype.
  if (x.key_layout.is_narrow && p.query.dtype == DType::kBFloat16) bound.relative += 0x1.1p-8F;
  if (x.key_layout.is_narrow && p.query.dtype == DType::kFloat16) {
    bound.relative += 0x1.1p-11F;
    bound.absolute = 0x1p-24F;
  }
  return bound;
}

struct ShortlistShared {
  int counts[1 << kDigitBits];
  int int_scratch[kListThreads / kWarp];
  float float_scratch[kListThreads / kWarp];
  int digit;
  int wanted;
  int taken;
};

// Finds a bar that top_k keys are certain to reach, from its highest bits down, and lists those that may.
__global__ void __launch_bounds__(kListThreads, 2) shortlist(const __grid_constant__ Indexer x) {
  constexpr int kDigits = 1 << kDigitBits;
  constexpr int kOwnDigits = kDigits / kListThreads;
  ShortlistShared& shared = Shared<ShortlistShared>{}[0];
  const Indexer::List list = x.list(blockIdx.x);
  const Estimate* estimates = x.estimates + blockIdx.x * x.p.addressing.capacity;
  if (thread_index() == 0) shared.taken = 0;
  const ErrorBound bound = error_bound(x, list, shared.float_scratch);
  uint32_t lowest = 0;
  uint32_t highest = 0;
  uint32_t bar = 0;
  int wanted = static_cast<int>(x.top_k);
  for (int shift = 32 - kDigitBits; shift >= 0 && list.keys > x.top_k; shift -= kDigitBits) {
    for (int digit = thread_index(); digit < kDigits; digit += kListThreads) shared.counts[digit] = 0;
    __syncthreads();
    for (int64_t key = thread_index(); key < list.keys; key += kListThreads) {
      bound.find(estimates[key], lowest, highest);
      if (const uint32_t digit = (lowest ^ bar) >> shift; digit < kDigits)
        atomicAdd(&shared.counts[digit], 1);
    }
    __syncthreads();
    const int top = kDigits - 1 - thread_index() * kOwnDigits;
    int own = 0;
    for (int i = 0; i < kOwnDigits; ++i) own += shared.counts[top - i];
    for (int i = 0, above = prefix_sum(own, shared.int_scratch).before; i < kOwnDigits;
         above += shared.counts[top - i++]) {
      if (above >= wanted || above + shared.counts[top - i] < wanted) continue;
      shared.digit = top - i;
      shared.wanted = wanted - above;
    }
    __syncthreads();
    bar |= static_cast<uint32_t>(shared.digit) << shift;
    wanted = shared.wanted;
  }
  for (int64_t key = thread_index(); key < list.keys; key += kListThreads) {
    bound.find(estimates[key], lowest, highest);
    if (highest >= bar)
      x.candidates[blockIdx.x * x.p.addressing.capacity + atomicAdd(&shared.taken, 1)] = key;
  }
  __syncthreads();
  if (thread_index() == 0) x.candidate_counts[blockIdx.x] = shared.taken;
}

struct RescoreShared {
  double queries[kRescoreChannels][kRescoreHeads];
};

// Calls visit(channel of the chunk, value or code) in order. It reads vectors if the layout has them.
template <class Visit>
ATTNKIT_DEVICE void for_each_value(const RowLayout& layout, const std::byte* row, Chunk chunk, Visit visit) {
  constexpr int kGroup = 4;  // a loop that is not unrolled takes this many values at a time
  const int vector_values = layout.in_vectors ? kVectorBytes / layout.element_bytes << layout.place_bits : 1;
#pragma unroll 1
  for (int c = 0; c < chunk.width;) {
    const std::byte* from = row + layout.offset(chunk.first + c);
    if (!layout.in_vectors) {
      const int place = c & ((1 << layout.place_bits) - 1);
      visit(c++, with_codec(layout.encoding, [&](auto codec) { return codec.decode_one(from, place); }));
      continue;
    }
    auto vector = element<Words<4>>(from);
#pragma unroll 1
    for (const int end = c + vector_values; c < end; c += kGroup) {
      const Floats<kGroup> values = with_codec(layout.encoding, [&]<class AnyCodec>(AnyCodec) {
        const auto first = AnyCodec::template decode<kGroup>(&vector);
        vector.shift_down(Constant<kGroup * AnyCodec::kBits>{});
        return first;
      });
#pragma unroll
      for (int i = 0; i < kGroup; ++i) visit(c + i, values.at[i]);
    }
  }
}

// Each thread takes one candidate, whose position becomes its sort key.
__global__ void __launch_bounds__(kRescoreThreads, 4) rescore(const __grid_constant__ Indexer x) {
  static_assert(detail::kScalesArePerChannelTokenOrPage);
  const detail::AttentionProblem& p = x.p;
  auto& queries = Shared<RescoreShared>{}[0].queries;
  const int64_t index = blockIdx.x / kRescoreBlocks;
  const Indexer::List list = x.list(index);
  const int64_t count = x.candidate_counts[index];
  for (int64_t first = blockIdx.x % kRescoreBlocks * kRescoreThreads; first < count;
       first += kRescoreBlocks * kRescoreThreads) {
    const bool has_key = first + thread_index() < count;
    uint64_t* entry = x.candidates + index * p.addressing.capacity + first + thread_index();
    const Place place = has_key ? x.key_place(list, static_cast<int64_t>(*entry)) : kNowhere;
    const SourceRow row = row_at(p.keys, place, list.kv.kv_head).source();
    const RowScales scales(p.keys, place, list.kv.kv_head);
    double score = 0;
    for (int head = 0; head < p.group; head += kRescoreHeads) {
      double dots[kRescoreHeads] = {};
      for (int channel = 0; channel < p.keys.channels; channel += kRescoreChannels) {
        const int width = smaller(p.keys.channels - channel, kRescoreChannels);
        __syncthreads();
        if (const int c = thread_index(); c < width) {
          const double scale =
              p.keys.format.scale_per_channel() ? number(p.keys.scale, list.kv.kv_head, channel + c) : 1;
          for (int h = 0; h < kRescoreHeads; ++h) {
            queries[c][h] =
                head + h < p.group ? scale * x.query_value(list, list.first_head + head + h, channel + c) : 0;
          }
        }
        __syncthreads();
        if (!row.present) continue;
        for_each_value(x.key_layout, row.data, {channel, width}, [&](int c, float value) {
          const Affine own =
              p.keys.format.scale_per_page() ? scales.of_page(p.keys, channel + c) : scales.own();
          const double key = (double{value} - own.zero) * own.scale;
#pragma unroll
          for (int h = 0; h < kRescoreHeads; ++h) dots[h] = fma(queries[c][h], key, dots[h]);
        });
      }
#pragma unroll
      for (int h = 0; h < kRescoreHeads; ++h) {
        if (head + h < p.group)
          score += number(x.weights, list.token, list.first_head + head + h) * (dots[h] < 0 ? 0 : dots[h]);
      }
    }
    if (has_key) *entry = uint64_t{rank_of(static_cast<float>(score))} << 32 | static_cast<uint32_t>(~*entry);
  }
}

// A bitonic network whose comparisons all point one way, so that it serves any length.
ATTNKIT_DEVICE void sort_descending(uint64_t* keys, uint32_t count) {
  for (uint32_t half = 1; half < count; half *= 2) {
    for (uint32_t distance = half; distance > 0; distance /= 2) {
      for (uint32_t pair = thread_index();; pair += kListThreads) {
        const uint32_t low = 2 * pair - (pair & (distance - 1));
        const uint32_t high = low ^ (distance == half ? 2 * half - 1 : distance);
        if (low >= count) break;
        if (high >= count || keys[low] >= keys[high]) continue;
        const uint64_t larger_key = keys[high];
        keys[high] = keys[low];
        keys[low] = larger_key;
      }
      __syncthreads();
    }
  }
}

__global__ void __launch_bounds__(kListThreads) write_best(const __grid_constant__ Indexer x) {
  if (blockIdx.x == 0 && x.first_token == 0) x.check_values();
  const int count = x.candidate_counts[blockIdx.x];
  uint64_t* keys = x.candidates + blockIdx.x * x.p.addressing.capacity;
  if (count <= kSortedInShared) {
    for (int i = thread_index(); i < count; i += kListThreads) Shared<uint64_t>{}[i] = keys[i];
    keys = Shared<uint64_t>{}.data();
    __syncthreads();
  }
  sort_descending(keys, count);
  const int64_t token = x.first_token + blockIdx.x / x.p.kv_heads;
  const int64_t kv_head = blockIdx.x % x.p.kv_heads;
  for (int rank = thread_index(); rank < x.top_k; rank += kListThreads) {
    element<int32_t>(x.best_positions.at(token, kv_head, rank)) =
        rank < count ? static_cast<int32_t>(~keys[rank]) : -1;
    if (!x.best_scores) continue;
    element<float>(x.best_scores.at(token, kv_head, rank)) =
        rank < count ? score_of_rank(keys[rank] >> 32) : -INFINITY;
  }
}

}  // namespace

template <>
void launch(const detail::IndexerProblem& p, Launcher& launcher) {
  constexpr int64_t kMostKeysInPass = 1 << 24;  // 256 MiB of workspace
  const int64_t pass_tokens =
      smaller(larger(kMostKeysInPass / (p.kv_heads * larger(p.addressing.capacity, 1)), 1), p.layout.tokens);
  const int64_t lists = pass_tokens * p.kv_heads;
  const KvSequences sequences{p, launcher.faults(),
                              launcher.allocate<int64_t>(p.layout.sequences + 1, Stage::kPlan)};
  Indexer x{sequences,
            p.weights,
            p.best_positions,
            p.best_scores,
            p.top_k,
            0,
            0,
            launcher.allocate<Estimate>(lists * p.addressing.capacity),
            launcher.allocate<uint64_t>(lists * p.addressing.capacity),
            launcher.allocate<int>(lists),
            layout_of(p.query, 3, p.keys.channels),
            layout_of_cache(p.keys, p.query.dtype)};
  launcher.launch(find_sequences, 1, kListThreads, kListThreads / kWarp * sizeof(int64_t), sequences,
                  Stage::kPlan);
  for (; x.first_token < p.layout.tokens && p.layout.sequences > 0; x.first_token += pass_tokens) {
    x.lists = smaller(pass_tokens, p.layout.tokens - x.first_token) * p.kv_heads;
    launch_estimate(x, launcher);
    launcher.launch(shortlist, x.lists, kListThreads, sizeof(ShortlistShared), x);
    launcher.launch(rescore, x.lists * kRescoreBlocks, kRescoreThreads, sizeof(RescoreShared), x);
    launcher.launch(write_best, x.lists, kListThreads, kSortedInShared * sizeof(uint64_t), x);
  }
}

}  // namespace attnkit::cuda
