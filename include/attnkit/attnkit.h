#pragma once

#include "attnkit/attention.h"
#include "attnkit/compress_kv_cache.h"
#include "attnkit/floyd_attention.h"
#include "attnkit/lightning_indexer.h"
#include "attnkit/merge_attention.h"
#include "attnkit/paged_attention.h"
#include "attnkit/rope_quant_kvcache.h"
#include "attnkit/sparse_attention.h"
#include "attnkit/write_kv_cache.h"
