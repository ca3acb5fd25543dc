#include "cpu/kernels/cache_writer.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/prefetch.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// One head's rows lie too far apart for the hardware to fetch ahead.
const std::byte* row_and_prefetch(const View& rows, int64_t token, int64_t head, int channels) {
  constexpr int kTokensAhead = 8;
  prefetch_bytes(rows.at(token + kTokensAhead, head), channels * size_of(rows.dtype));
  return rows.at(token, head);
}

// Compensated, so that the mean of a long window is as exact as that of a short one.
void mean_of_rows(const View& rows, Range tokens, int64_t head, int channels, float* mean) {
  FloatRow row;
  FloatRow lost;
  for (int c = 0; c < channels; c += kLanes) {
    store(mean + c, Vec{});
    store(lost.values + c, Vec{});
  }
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    load_row(row_and_prefetch(rows, token, head, channels), rows.dtype, rows.strides[2], channels,
             row.values);
    for (int c = 0; c < channels; c += kLanes) {
      const Vec term = load(row.values + c) + load(lost.values + c);
      const Vec sum = load(mean + c) + term;
      store(lost.values + c, abs(sum) < kInfinity ? term - (sum - load(mean + c)) : Vec{});
      store(mean + c, sum);
    }
  }
  for (int c = 0; c < channels; c += kLanes)
    store(mean + c, load(mean + c) / static_cast<float>(tokens.size()));
}

void compress_rows(const detail::CacheWrite& write, const detail::CompressItem& item) {
  const View& rows = write.rows;
  int64_t slot = item.first_slot;
  for (int64_t token = item.tokens.begin; token < item.tokens.end; ++slot) {
    const SlotWriter writer(write.cache, slot);
    if (!item.merged.empty() && token == item.merged.begin) {
      FloatRow mean;
      mean_of_rows(rows, item.merged, item.head, write.cache.channels, mean.values);
      writer.write(item.head, reinterpret_cast<const std::byte*>(mean.values), DType::kFloat32,
                   sizeof(float));
      token = item.merged.end;
    } else {
      writer.write(item.head, row_and_prefetch(rows, token++, item.head, write.cache.channels), rows.dtype,
                   rows.strides[2]);
    }
  }
}

}  // namespace

void run_compress(const detail::CompressProblem& p, const detail::CompressSchedule& schedule,
                  const Task& task) {
  const detail::CompressItem& item = schedule.items[task.item];
  compress_rows(p.keys, item);
  if (p.values.rows) compress_rows(p.values, item);
  if (p.context_lens) store(p.context_lens.at(item.sequence, item.head), static_cast<int32_t>(item.stored()));
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
