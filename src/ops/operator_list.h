#pragma once

// The one list of operators. Both back ends and the Python binding expand it, so an operator that lacks its
// checks, its schedule, a kernel or its table of arguments fails to build.

#include "attnkit/attnkit.h"

// Calls X(the operator's struct, the name of its one-call function) for each operator.
#define ATTNKIT_FOR_EACH_OPERATOR(X)          \
  X(PagedAttention, paged_attention)          \
  X(SparseAttention, sparse_attention)        \
  X(LightningIndexer, lightning_indexer)      \
  X(WriteKvCache, write_kv_cache)             \
  X(RopeQuantKvCache, rope_quant_kvcache)     \
  X(CompressKvCache, compress_kv_cache)       \
  X(Attention, attention)                     \
  X(AttentionGrad, attention_grad)            \
  X(FloydAttention, floyd_attention)          \
  X(FloydAttentionGrad, floyd_attention_grad) \
  X(MergeAttention, merge_attention)          \
  X(RingAttentionUpdate, ring_attention_update)
