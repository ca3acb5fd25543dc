#pragma once

// Bad values that only a kernel can see. It notes the first for check_errors, and skips it.

#include "cuda/common/threads.h"

namespace attnkit::cuda {

enum class Fault : int {
  kNone,
  kSequenceLength,
  kTokenTotal,
  kPlannedLength,
  kContextLength,
  kMaskWidth,
  kBlockId,
  kQueryPosition,
  kIndex,
  kSlot,
  kResidualPage,
  kSharedResiduals,
  kScale,
  kZero,
  kQueryScale,
  kProbabilityScale,
  kWindow,
  kMergeStart,
  kFirstSlot,
  kSlotCollision,
  kSequenceStart,
  kQueryStart,
  kKeyStart,
  kPlannedStart,
  kPackedMaskWidth,
  kPackedMaskHeight,
};

struct FaultNote {
  int fault;
  const char* op;  // in the host's memory
  int64_t place;
  int64_t value;
};

struct Faults {
  FaultNote* note;
  const char* op;

  ATTNKIT_DEVICE void report(Fault fault, int64_t place, int64_t value) const {
    if (atomicCAS(&note->fault, 0, static_cast<int>(fault)) != 0) return;
    note->op = op;
    note->place = place;
    note->value = value;
  }

  // One block checks a cache's per-channel scale and zero point.
  ATTNKIT_DEVICE void check_quantization(const detail::Cache& cache, int64_t heads) const {
    static_assert(detail::kScalesArePerChannelTokenOrPage);
    if (!cache.format.scale_per_channel() && !cache.format.zero_per_channel()) return;
    for (int64_t index = thread_index(); index < heads * cache.channels; index += block_threads()) {
      int64_t head = index;
      const int64_t channel = peel(head, cache.channels);
      const float scale = cache.format.scale_per_channel() ? number(cache.scale, head, channel) : 1;
      const float zero = cache.format.zero_per_channel() ? any_number(cache.zero, head, channel) : 0;
      if (!is_finite(scale) || fabsf(scale) < FLT_MIN) report(Fault::kScale, head, channel);
      if (!is_finite(zero)) report(Fault::kZero, head, channel);
    }
  }
};

// One block finds where each of the packed sequences starts; without `lengths` each has one token. If they do
// not add up, all are left empty.
ATTNKIT_DEVICE void find_token_starts(const View& lengths, int64_t sequences, int64_t tokens, int64_t* starts,
                                      int64_t* scratch, const Faults& faults) {
  find_starts(sequences, starts, scratch, [&](int64_t sequence) {
    const int64_t length = lengths ? lengths.integer(sequence) : 1;
    if (length >= 0 && length <= tokens) return length;
    faults.report(Fault::kSequenceLength, sequence, length);
    return tokens + 1;
  });
  const int64_t total = starts[sequences];
  __syncthreads();
  if (total == tokens) return;
  faults.report(Fault::kTokenTotal, tokens, total);
  for (int64_t i = thread_index(); i <= sequences; i += block_threads()) starts[i] = 0;
  __syncthreads();
}

}  // namespace attnkit::cuda
