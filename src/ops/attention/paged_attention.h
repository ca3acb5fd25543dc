#pragma once

#include "attnkit/paged_attention.h"
#include "attnkit/sparse_attention.h"
#include "core/workers.h"
#include "ops/attention/problem.h"

namespace attnkit::detail {

AttentionProblem make_problem(const PagedAttention& op, Memory memory = Memory::kHost);
AttentionProblem make_problem(const SparseAttention& op, Memory memory = Memory::kHost,
                              const Workers& workers = {});

// The steps of paged attention's checks, which sparse attention and the indexer share.

// Checks the inputs, except for the mask and the page numbers in the block tables.
AttentionProblem check_all_but_pages(Checker& checker, const PagedAttention& op);
// Checks the page numbers of these keys alone: the rest of a table may hold anything.
void check_block_ids(const Checker& checker, const AttentionProblem& problem, const KvSequence& kv,
                     Range keys);
AttentionProblem check_inputs(Checker& checker, const PagedAttention& op);
void check_outputs(Checker& checker, const PagedAttention& op, AttentionProblem& problem);

}  // namespace attnkit::detail
