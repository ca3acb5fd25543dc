#pragma once

// Checks on the device where dense attention's packed sequences start, as the CPU does before a call. The
// whole block has to call these.

#include "cuda/common/faults.h"
#include "ops/attention/problem.h"

namespace attnkit::cuda {

// Returns whether the starts rise from 0 to `tokens`, and reports one that does not.
ATTNKIT_DEVICE bool check_starts(const View& starts, int64_t sequences, int64_t tokens, Fault fault,
                                 const Faults& faults) {
  bool bad = false;
  for (int64_t index = thread_index(); index <= sequences; index += block_threads()) {
    const int64_t start = starts.integer(index);
    const int64_t previous = index > 0 ? starts.integer(index - 1) : 0;
    if (previous > tokens) continue;  // it is reported itself
    if (start >= (index == sequences ? tokens : previous) && start <= (index == 0 ? 0 : tokens)) continue;
    faults.report(fault, index, start);
    bad = true;
  }
  return __syncthreads_or(bad) == 0;
}

// Returns whether every sequence lies within the tensors and the mask, and reports one that does not.
ATTNKIT_DEVICE bool check_packing(const detail::AttentionProblem& p, const Faults& faults) {
  const int64_t sequences = p.layout.sequences;
  if (!check_starts(p.layout.starts, sequences, p.layout.tokens, Fault::kQueryStart, faults) ||
      !check_starts(p.addressing.starts, sequences, p.addressing.capacity, Fault::kKeyStart, faults)) {
    return false;
  }
  const detail::Mask& mask = p.rule.mask;
  bool bad = false;
  for (int64_t sequence = thread_index(); mask && sequence < sequences; sequence += block_threads()) {
    const int64_t queries = p.layout.starts.integer(sequence + 1) - p.layout.starts.integer(sequence);
    const int64_t keys = p.addressing.length(sequence, 0);
    if (keys > mask.width) faults.report(Fault::kPackedMaskWidth, mask.width, keys);
    if (queries > mask.height) faults.report(Fault::kPackedMaskHeight, mask.height, queries);
    bad = bad || keys > mask.width || queries > mask.height;
  }
  return __syncthreads_or(bad) == 0;
}

}  // namespace attnkit::cuda
