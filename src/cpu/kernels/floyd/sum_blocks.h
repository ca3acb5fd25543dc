#pragma once

#include "cpu/kernels/base.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Where the blocks of one gradient are added up: in the shared workspace if several items add to each, and
// otherwise all in one place of the thread's scratch memory, which stays in its cache.
template <class T>
class SumBlocks {
 public:
  SumBlocks(bool are_shared, int64_t count, int64_t size, Arena& shared, Arena& scratch)
      : data_(are_shared ? shared.take<T>(count * size) : scratch.take<T>(size)),
        stride_(are_shared ? size : 0) {}

  T* operator[](int64_t index) const { return data_ + index * stride_; }

 private:
  T* data_;
  int64_t stride_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
