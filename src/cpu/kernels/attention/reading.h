#pragma once

// Decides how an item's GEMMs get at its caches: on which operands, and after which conversions.

#include "cpu/kernels/formats/codec.h"
#include "ops/attention/problem.h"

namespace attnkit::cpu::ATTNKIT_ISA {

struct CacheReading {
  Encoding encoding;                 // of the rows that the GEMMs load
  bool applies_page_scales = false;  // whether those rows are values, and no longer codes
  float unit = 1;                    // the code that 1 in those rows stands for

  // Whether they load 4-bit codes, which take the byte dot product.
  bool loads_nibbles() const { return detail::values_per_element(encoding) == 2; }
};

struct Reading {
  Operands operands;
  CacheReading keys;
  CacheReading values;
  bool folds_key_pages = false;  // whether the keys' scales for each page go into the queries, page by page
};

Reading reading_for_attention(const detail::AttentionProblem& problem, bool prefill);
Reading reading_for_indexer(const detail::AttentionProblem& problem);

}  // namespace attnkit::cpu::ATTNKIT_ISA
