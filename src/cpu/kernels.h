#pragma once

// The kernels of one instruction set, chosen once at the top of a run.

#include "ops/attention_schedule.h"
#include "ops/compress_kv_cache.h"
#include "ops/lightning_indexer.h"
#include "ops/write_kv_cache.h"

namespace attnkit::cpu {

// One work item, and the memory that it may use.
struct Task {
  int phase;
  int64_t item;
  std::byte* shared;
  std::byte* scratch;
};

struct Kernels {
  size_t (*attention_scratch_bytes)(const detail::AttentionProblem&, const detail::AttentionSchedule&);
  void (*attention)(const detail::AttentionProblem&, const detail::AttentionSchedule&, const Task&);
  size_t (*indexer_scratch_bytes)(const detail::IndexerProblem&, const detail::IndexerSchedule&);
  void (*indexer)(const detail::IndexerProblem&, const detail::IndexerSchedule&, const Task&);
  void (*write)(const detail::WriteProblem&, const detail::WriteSchedule&, const Task&);
  void (*compress)(const detail::CompressProblem&, const detail::CompressSchedule&, const Task&);

  // Touches every cache line. The result means nothing, but keeps the loads alive.
  float (*read_memory)(const std::byte* memory, size_t bytes);
  // Runs the instruction that products of `dtype` use, and returns the operations done.
  double (*multiply_in_registers)(DType dtype, int64_t steps);
};

// Throws Error for an instruction set that this CPU lacks.
const Kernels& kernels_for(Isa isa);

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512bf16 {
extern const Kernels kKernels;
}

}  // namespace attnkit::cpu
