#pragma once

// A *problem* is a call whose arguments are checked and brought into one form. `make_problem` makes it from
// an operator's struct, and the back ends see nothing else.

#include <utility>

#include "ops/attention/dense_attention.h"
#include "ops/attention/paged_attention.h"
#include "ops/floyd/floyd_attention.h"
#include "ops/indexer/lightning_indexer.h"
#include "ops/kv_cache/compress_kv_cache.h"
#include "ops/kv_cache/write_kv_cache.h"
#include "ops/merge/merge_attention.h"

namespace attnkit::detail {

template <class Op>
using ProblemOf = decltype(make_problem(std::declval<const Op&>()));

}  // namespace attnkit::detail
