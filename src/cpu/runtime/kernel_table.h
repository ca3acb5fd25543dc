#pragma once

// The kernels of one instruction set, chosen once at the top of a run.

#include "cpu/schedule/attention.h"
#include "ops/attention/dense_attention.h"
#include "ops/floyd/floyd_attention.h"
#include "ops/indexer/lightning_indexer.h"
#include "ops/kv_cache/compress_kv_cache.h"
#include "ops/kv_cache/write_kv_cache.h"
#include "ops/merge/merge_attention.h"

namespace attnkit::cpu {

// One work item, and the memory that it may use.
struct Task {
  int phase;
  int64_t item;
  std::byte* shared;
  std::byte* scratch;
};

template <class Problem, class Schedule>
struct Kernel {
  void (*run)(const Problem&, const Schedule&, const Task&);
  // Fills in the bytes of workspace that depend on the instruction set. Null if there are none.
  void (*reserve)(const Problem&, Schedule&) = nullptr;
};

struct Kernels : Kernel<detail::AttentionProblem, detail::AttentionSchedule>,
                 Kernel<detail::AttentionGradProblem, detail::GradientSchedule>,
                 Kernel<detail::IndexerProblem, detail::IndexerSchedule>,
                 Kernel<detail::WriteProblem, detail::WriteSchedule>,
                 Kernel<detail::CompressProblem, detail::CompressSchedule>,
                 Kernel<detail::FloydProblem, detail::TiledSchedule>,
                 Kernel<detail::FloydGradProblem, detail::GradientSchedule>,
                 Kernel<detail::MergeProblem, detail::MergeSchedule> {
  // Touches every cache line. The result means nothing, but keeps the loads alive.
  float (*read_memory)(const std::byte* memory, size_t bytes);
  // Runs the instruction that products of `dtype` use, and returns the operations done.
  double (*multiply_in_registers)(DType dtype, int64_t steps);
};

// Throws Error for an instruction set that this CPU lacks.
const Kernels& kernels_for(Isa isa);

}  // namespace attnkit::cpu
