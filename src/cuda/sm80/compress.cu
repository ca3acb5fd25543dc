// compress_kv_cache: a block for each head of each sequence. A second kernel writes the caches that have
// scales for each page.

#include "cuda/common/page_writer.h"
#include "cuda/runtime/entry_points.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kPageThreads = 128;

struct Compress {
  detail::CompressProblem p;
  Faults faults;
  int64_t* token_starts;
  float* kept_means[2];  // [item, channel], of the keys and of the values, where they wait for their pages

  // Visits, on the threads of a block, the items that write to the same head of the cache as `own`.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_neighbour(const detail::CompressItem& own, Visit visit) const {
    const bool pooled = p.keys.cache.heads == 1;
    for (int64_t i = thread_index(); i < p.sequences * (pooled ? p.heads : 1); i += block_threads()) {
      const int64_t index = pooled ? i : i * p.heads + own.head;
      if (index != blockIdx.x) visit(index, item(index));
    }
  }

  // A head with a bad value is skipped.
  ATTNKIT_DEVICE detail::CompressItem item(int64_t index) const {
    const int64_t head = peel(index, p.heads);
    const Range rows{token_starts[index], token_starts[index + 1]};
    const int64_t first_slot = p.first_slots.integer(index, head);
    const int64_t window = p.windows.integer(index, head);
    const int64_t start = p.merge_starts ? p.merge_starts.integer(index, head) : -1;
    if (first_slot < 0) return {};
    if (window < 0) {
      faults.report(Fault::kWindow, index, window);
    } else if (!detail::CompressProblem::merge_fits(start, window, rows)) {
      faults.report(Fault::kMergeStart, index, start);
    } else if (const detail::CompressItem item = p.item(index, head, rows);
               first_slot > p.slot_count() - item.stored()) {
      faults.report(Fault::kFirstSlot, index, first_slot);
    } else {
      return item;
    }
    return {};
  }

  // The whole block has to call it.
  ATTNKIT_DEVICE bool collides(const detail::CompressItem& own) const {
    bool found = false;
    for_each_neighbour(own, [&](int64_t, const detail::CompressItem& other) {
      found |= !other.slots().intersect(own.slots()).empty();
    });
    return __syncthreads_or(found) != 0;
  }
};

__global__ void __launch_bounds__(kThreads) find_sequences(const __grid_constant__ Compress c) {
  c.faults.check_quantization(c.p.keys.cache, c.p.heads);
  c.faults.check_quantization(c.p.values.cache, c.p.heads);
  find_token_starts(c.p.sequence_lens, c.p.sequences, c.p.tokens, c.token_starts, Shared<int64_t>{}.data(),
                    c.faults);
}

// The token that an item stores at this distance from its first slot, or -1 for its mean.
ATTNKIT_DEVICE int64_t stored_token(const detail::CompressItem& item, int64_t stored) {
  const int64_t token = item.tokens.begin + stored;
  if (item.merged.empty() || token < item.merged.begin) return token;
  return token == item.merged.begin ? -1 : token + item.merged.size() - 1;
}

ATTNKIT_DEVICE Line line_of_mean(float* mean, int channels) {
  return {reinterpret_cast<std::byte*>(mean), DType::kFloat32, sizeof(float), channels};
}

ATTNKIT_DEVICE void compress_rows(const detail::CacheWrite& write, const detail::CompressItem& item,
                                  float* kept_means) {
  const int channels = write.cache.channels;
  float* mean = write.by_pages() ? kept_means + int64_t{blockIdx.x} * channels : Shared<float>{}.data();
  for (int c = thread_index(); c < channels && !item.merged.empty(); c += kThreads) {
    double sum = 0;
    for (int64_t token = item.merged.begin; token < item.merged.end; ++token)
      sum += any_number(write.rows, token, item.head, c);
    mean[c] = static_cast<float>(sum / static_cast<double>(item.merged.size()));
  }
  __syncthreads();
  for (int64_t first = 0; first < item.stored() && !write.by_pages(); first += kThreads / kRowLanes) {
    const int64_t stored = first + thread_index() / kRowLanes;
    const int64_t token = stored_token(item, stored);
    const Line row =
        token < 0 ? line_of_mean(mean, channels) : line_of(write.rows, token, item.head, channels);
    store_row(write.cache, stored < item.stored() ? item.first_slot + stored : -1, item.head, row);
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads, 1) compress_heads(const __grid_constant__ Compress c) {
  detail::CompressItem item = c.item(blockIdx.x);
  if (c.collides(item)) {
    c.faults.report(Fault::kSlotCollision, item.sequence, item.first_slot);
    item = {};
  }
#pragma unroll 1
  for (int part = 0; part < (c.p.values.rows ? 2 : 1); ++part)
    compress_rows(part == 0 ? c.p.keys : c.p.values, item, c.kept_means[part]);
  if (c.p.context_lens && thread_index() == 0) {
    element<int32_t>(c.p.context_lens.at(blockIdx.x / c.p.heads, blockIdx.x % c.p.heads)) =
        static_cast<int32_t>(item.stored());
  }
}

// Where a slot's new row comes from.
struct SlotSource {
  int item;   // -1 for a slot that is not written
  int token;  // -1 for the item's mean
};

// The whole block lists the page's sources. Returns whether the block's own item has the first of them.
ATTNKIT_DEVICE bool list_sources(const Compress& c, const detail::CompressItem& own, Range page,
                                 SlotSource* sources) {
  const auto enter = [&](int64_t index, const detail::CompressItem& item, int64_t slot) {
    sources[slot - page.begin] = {static_cast<int>(index),
                                  static_cast<int>(stored_token(item, slot - item.first_slot))};
  };
  __syncthreads();
  for (int64_t slot = page.begin + thread_index(); slot < page.end; slot += block_threads()) {
    sources[slot - page.begin] = {-1, 0};
    if (own.slots().contains({slot, slot + 1})) enter(blockIdx.x, own, slot);
  }
  __syncthreads();
  bool is_later = false;
  if (!own.slots().contains(page)) {
    c.for_each_neighbour(own, [&](int64_t index, const detail::CompressItem& other) {
      const Range shared = other.slots().intersect(page);
      is_later |= !shared.empty() && shared.begin < own.first_slot;
      for (int64_t slot = shared.begin; slot < shared.end; ++slot) enter(index, other, slot);
    });
  }
  return __syncthreads_or(is_later) == 0;
}

__global__ void __launch_bounds__(kPageThreads, 2) compress_pages(const __grid_constant__ Compress c) {
  const detail::CompressItem own = c.item(blockIdx.x);
  const int64_t slots = c.p.keys.cache.slots;
  const Shared<SlotSource> sources;
#pragma unroll 1
  for (int64_t page = own.first_slot / slots; own.stored() > 0 && page * slots < own.slots().end; ++page) {
    if (!list_sources(c, own, Range{0, slots}.shifted(page * slots), sources.data())) continue;
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      const detail::CacheWrite& write = part == 0 ? c.p.keys : c.p.values;
      const int channels = write.cache.channels;
      if (!write.by_pages()) continue;
      write_page(write.cache, page, own.head, {}, [&](int slot) {
        const auto [item, token] = sources[slot];
        if (item < 0) return Line{};
        return token < 0 ? line_of_mean(c.kept_means[part] + int64_t{item} * channels, channels)
                         : line_of(write.rows, token, item % static_cast<int>(c.p.heads), channels);
      });
    }
  }
}

}  // namespace

template <>
void launch(const detail::CompressProblem& p, Launcher& launcher) {
  const auto means = [&](const detail::CacheWrite& write) {
    return launcher.allocate<float>(
        write.by_pages() && p.merge_starts ? p.sequences * p.heads * write.cache.channels : 0);
  };
  const Compress compress{
      p, launcher.faults(), launcher.allocate<int64_t>(p.sequences + 1), {means(p.keys), means(p.values)}};
  launcher.launch(find_sequences, 1, kThreads, kThreads / kWarp * sizeof(int64_t), compress);
  launcher.launch(compress_heads, p.sequences * p.heads, kThreads, detail::kMaxHeadSize * sizeof(float),
                  compress);
  if (!p.by_pages()) return;
  check_page_fits(p.name(), p.keys.cache);
  launcher.launch(compress_pages, p.sequences * p.heads, kPageThreads,
                  static_cast<int>(p.keys.cache.slots * sizeof(SlotSource)), compress);
}

}  // namespace attnkit::cuda
