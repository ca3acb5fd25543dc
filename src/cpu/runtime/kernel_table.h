#pragma once

// The kernels of one instruction set, which a run chooses once at its top.

#include "cpu/schedule/attention.h"
#include "cpu/schedule/indexer.h"
#include "cpu/schedule/kv_cache.h"
#include "cpu/schedule/merge.h"
#include "cpu/schedule/training/attention_grad.h"
#include "cpu/schedule/training/floyd.h"
#include "ops/operator_list.h"
#include "ops/problems.h"

namespace attnkit::cpu {

// One work item, and the memory that it may use.
struct Task {
  int phase;
  int64_t item;
  std::byte* shared;
  std::byte* scratch;
};

template <class Problem>
using ScheduleOf = typename decltype(make_schedule(std::declval<const Problem&>(), Platform{}))::element_type;

template <class Problem>
struct Kernel {
  void (*run)(const Problem&, const ScheduleOf<Problem>&, const Task&);
  // Fills in the bytes of workspace that depend on the instruction set.
  void (*reserve)(const Problem&, ScheduleOf<Problem>&);
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): a member's name
#define ATTNKIT_KERNEL_MEMBER(Op, function) Kernel<detail::ProblemOf<Op>> function;

struct Kernels {
  ATTNKIT_FOR_EACH_OPERATOR(ATTNKIT_KERNEL_MEMBER)

  // Touches every cache line. The result means nothing, but keeps the loads alive.
  float (*read_memory)(const std::byte* memory, size_t bytes);
  // Runs the instruction that GEMMs of `dtype` use, and returns the operations done.
  double (*multiply_in_registers)(DType dtype, int64_t steps);
  // Whether the matrix kernels give the vector kernels' results. Null where there are none.
  bool (*self_check)();
};

// Throws Error for an instruction set that this CPU lacks.
const Kernels& kernels_for(Isa isa);

}  // namespace attnkit::cpu
