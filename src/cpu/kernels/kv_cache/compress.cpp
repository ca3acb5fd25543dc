// compress_kv_cache, a few tokens at a time through a block of heads, which follows the order of the input's
// memory. For a cache with scales for each page that only takes the means, and the pages are written
// afterwards.

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/kv_cache/page_writer.h"
#include "cpu/kernels/kv_cache/slot_writer.h"
#include "cpu/kernels/prefetch.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

using detail::CompressItem;

// The heads take turns in steps of this many tokens.
constexpr int kStepTokens = 8;

// A step's rows are added in registers. The steps' sums are compensated, so that the mean of a long window is
// as exact as that of a short one.
class RunningMean {
 public:
  RunningMean(float* memory, int channels)
      : sums_(memory), lost_(memory + padded(channels)), channels_(channels) {}

  void clear() const { __builtin_memset(sums_, 0, 2 * sizeof(float) * padded(channels_)); }

  void add(const View& rows, Range tokens, int64_t head) const {
    if (rows.strides[2] == size_of(rows.dtype) && channels_ % kLanes == 0) {
      const std::byte* first = rows.at(tokens.begin, head);
      if (rows.dtype == DType::kBFloat16)
        return add_dense<DType::kBFloat16>(first, rows.strides[0], tokens.size());
      if (rows.dtype == DType::kFloat16)
        return add_dense<DType::kFloat16>(first, rows.strides[0], tokens.size());
      if (rows.dtype == DType::kFloat32)
        return add_dense<DType::kFloat32>(first, rows.strides[0], tokens.size());
    }
    FloatRow step;
    FloatRow row;
    __builtin_memset(step.values, 0, sizeof(float) * padded(channels_));
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      load_row(rows.at(token, head), rows.dtype, rows.strides[2], channels_, row.values);
      for (int c = 0; c < channels_; c += kLanes)
        store(step.values + c, load(step.values + c) + load(row.values + c));
    }
    add_dense<DType::kFloat32>(reinterpret_cast<const std::byte*>(step.values), 0, 1);
  }

  const std::byte* finish(int64_t count) const {
    for (int c = 0; c < channels_; c += kLanes) store(sums_ + c, load(sums_ + c) / static_cast<float>(count));
    return reinterpret_cast<const std::byte*>(sums_);
  }

 private:
  template <DType Type>
  void add_dense(const std::byte* first, int64_t stride, int64_t count) const {
    for (int64_t c = 0; c < channels_; c += kLanes) {
      Vec term{};
      for (int64_t row = 0; row < count; ++row)
        term += load_as_float<Type>(first + row * stride + c * size_of(Type));
      term += load(lost_ + c);
      const Vec before = load(sums_ + c);
      const Vec sum = before + term;
      store(lost_ + c, abs(sum) < kInfinity ? term - (sum - before) : Vec{});
      store(sums_ + c, sum);
    }
  }

  float* sums_;
  float* lost_;
  int channels_;
};

void compress_step(const detail::CacheWrite& write, const CompressItem& item, Range tokens, RunningMean mean,
                   std::byte* kept_mean) {
  const View& rows = write.rows;
  const Range merged = item.merged;
  const auto writer = [&](int64_t token) {
    const int64_t saved = !merged.empty() && token > merged.begin ? merged.size() - 1 : 0;
    return SlotWriter(write.cache, item.first_slot + token - item.tokens.begin - saved);
  };
  for (int64_t token = tokens.begin; token < tokens.end && !write.by_pages(); ++token) {
    prefetch_bytes(rows.at(token + kStepTokens, item.head), write.cache.channels * size_of(rows.dtype));
    if (token >= merged.begin && token < merged.end) continue;
    writer(token).write(item.head, rows.at(token, item.head), rows.dtype, rows.strides[2]);
  }
  const Range part = tokens.intersect(merged);
  if (part.empty()) return;
  if (part.begin == merged.begin) mean.clear();
  mean.add(rows, part, item.head);
  if (part.end < merged.end) return;
  const std::byte* row = mean.finish(merged.size());
  if (write.by_pages()) return copy_bytes(row, kept_mean, write.cache.channels * int64_t{sizeof(float)});
  writer(merged.begin).write(item.head, row, DType::kFloat32, sizeof(float));
}

int64_t floats_a_head(const detail::CompressProblem& p) {
  return 2 * std::max(padded(p.keys.cache.channels), padded(p.values.cache.channels));
}

float* take_means(const detail::CompressProblem& p, Arena& arena) {
  return arena.take<float>(CompressSchedule::kMostHeads * floats_a_head(p));
}

int64_t kept_mean_bytes(const detail::CompressProblem& p) {
  return floats_a_head(p) * int64_t{sizeof(float)};
}

// Where the means wait for their pages, as [item, channel].
View kept_means(const detail::CompressProblem& p, bool of_values, std::byte* shared) {
  if (!p.by_pages()) return {};
  const int64_t item_bytes = kept_mean_bytes(p);
  return {shared + (of_values ? item_bytes / 2 : 0), {item_bytes, sizeof(float)}, DType::kFloat32, true};
}

void write_pages(const detail::CompressProblem& p, const PageRows& pages, Range share, std::byte* shared,
                 float* memory) {
  for (int64_t page = share.begin; page < share.end; ++page) {
    const Range rows = pages.pages[page];
    for (const bool of_values : {false, true}) {
      const detail::CacheWrite& write = of_values ? p.values : p.keys;
      if (write.by_pages())
        write_page({write, &pages.rows[rows.begin], rows.size(), 0, kept_means(p, of_values, shared)},
                   memory);
    }
  }
}

}  // namespace

template <>
void reserve_workspace(const detail::CompressProblem& p, CompressSchedule& schedule) {
  Arena counter;
  take_means(p, counter);
  if (p.by_pages()) {
    take_page_writer_memory(p, counter);
    schedule.shared_bytes = round_up(p.sequences * p.heads * kept_mean_bytes(p), kCacheLine);
  }
  schedule.scratch_bytes = counter.used();
}

template <>
void run_task(const detail::CompressProblem& p, const CompressSchedule& schedule, const Task& task) {
  Arena arena(task.scratch);
  float* means = take_means(p, arena);
  if (task.phase == 1) {
    const Range share = even_share(schedule.by_page.count, schedule.phases[1].items, task.item);
    return write_pages(p, schedule.by_page, share, task.shared, take_page_writer_memory(p, arena));
  }
  const auto [heads, of_values] = schedule.blocks[task.item];
  const detail::CacheWrite& write = of_values ? p.values : p.keys;
  const CompressItem* items = &schedule.items[heads.begin];
  const View kept = kept_means(p, of_values, task.shared);
  Range tokens{INT64_MAX, 0};
  for (const CompressItem* item = items; item != items + heads.size(); ++item) {
    if (!of_values && p.context_lens)
      store(p.context_lens.at(item->sequence, item->head), static_cast<int32_t>(item->stored()));
    if (!item->tokens.empty()) tokens = {std::min(tokens.begin, item->tokens.begin), item->tokens.end};
  }
  for (int64_t token = tokens.begin; token < tokens.end; token += kStepTokens) {
    for (int64_t i = 0; i < heads.size(); ++i) {
      compress_step(write, items[i], items[i].tokens.intersect({token, token + kStepTokens}),
                    {means + i * floats_a_head(p), write.cache.channels}, kept.at(heads.begin + i));
    }
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
