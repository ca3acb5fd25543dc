#pragma once

// Writes rows to a cache with a scale and a zero point for each page and channel, which it chooses.
// docs/formats.md gives the rules.

#include "cpu/kernels/base.h"
#include "cpu/schedule/kv_cache.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// The rows that go to one head of one page.
struct PageWrite {
  const detail::CacheWrite& write;
  const PageRow* rows;  // by ascending slot
  int64_t count;
  int64_t head_offset = 0;  // is added to each row's head
  View means = {};          // [index, channel], for the rows that are no token's
  View residuals = {};      // the page's, as [slot, head, channel]
};

float* take_page_writer_memory(const detail::KvWrite& write, Arena& arena);
void write_page(const PageWrite& page, float* memory);

}  // namespace attnkit::cpu::ATTNKIT_ISA
