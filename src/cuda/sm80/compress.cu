// compress_kv_cache: a block for each head of each sequence.

#include "cuda/common/cache_rows.h"
#include "cuda/common/tiles.h"
#include "cuda/runtime/entry_points.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 512;

struct Compress {
  detail::CompressProblem p;
  Faults faults;
  int64_t* token_starts;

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
    const bool pooled = p.keys.cache.heads == 1;
    bool found = false;
    for (int64_t i = thread_index(); i < p.sequences * (pooled ? p.heads : 1); i += kThreads) {
      const int64_t index = pooled ? i : i * p.heads + own.head;
      const detail::CompressItem other = item(index);
      found = found || (index != blockIdx.x && !other.slots().intersect(own.slots()).empty());
    }
    return __syncthreads_or(found) != 0;
  }
};

__global__ void __launch_bounds__(kThreads) find_sequences(const __grid_constant__ Compress c) {
  c.faults.check_quantization(c.p.keys.cache, c.p.heads);
  c.faults.check_quantization(c.p.values.cache, c.p.heads);
  find_token_starts(c.p.sequence_lens, c.p.sequences, c.p.tokens, c.token_starts, Shared<int64_t>{}.data(),
                    c.faults);
}

ATTNKIT_DEVICE void compress_rows(const detail::CacheWrite& write, const detail::CompressItem& item) {
  const int channels = write.cache.channels;
  const Shared<float> mean;
  for (int c = thread_index(); c < channels && !item.merged.empty(); c += kThreads) {
    double sum = 0;
    for (int64_t token = item.merged.begin; token < item.merged.end; ++token)
      sum += number(write.rows, token, item.head, c);
    mean[c] = static_cast<float>(sum / static_cast<double>(item.merged.size()));
  }
  __syncthreads();
  for (int64_t first = 0; first < item.stored(); first += kThreads / kRowLanes) {
    const int64_t stored = first + thread_index() / kRowLanes;
    int64_t token = item.tokens.begin + stored;
    const bool is_mean = !item.merged.empty() && token == item.merged.begin;
    if (!item.merged.empty() && token > item.merged.begin) token += item.merged.size() - 1;
    const Line row = is_mean ? Line{ptx::shared_memory(), DType::kFloat32, sizeof(float), channels}
                             : line_of(write.rows, token, item.head, channels);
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
    compress_rows(part == 0 ? c.p.keys : c.p.values, item);
  if (c.p.context_lens && thread_index() == 0) {
    element<int32_t>(c.p.context_lens.at(blockIdx.x / c.p.heads, blockIdx.x % c.p.heads)) =
        static_cast<int32_t>(item.stored());
  }
}

}  // namespace

template <>
void launch(const detail::CompressProblem& p, Launcher& launcher) {
  const Compress compress{p, launcher.faults(), launcher.allocate<int64_t>(p.sequences + 1)};
  launcher.launch(find_sequences, 1, kThreads, kThreads / kWarp * sizeof(int64_t), compress);
  launcher.launch(compress_heads, p.sequences * p.heads, kThreads, detail::kMaxHeadSize * sizeof(float),
                  compress);
}

}  // namespace attnkit::cuda
