#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <span>

#include "attnkit/attnkit.h"

namespace attnkit::testing {

// A dense tensor of zeros that ends where a forbidden page begins, so that any overrun crashes the test.
class Buffer {
 public:
  Buffer(DType dtype, const Dims& shape)
      : size_(std::accumulate(shape.begin(), shape.end(), int64_t{size_of(dtype)}, std::multiplies())),
        mapped_((size_ / page() + 3) * page()),
        mapping_(
            static_cast<std::byte*>(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
        tensor_(start(), dtype, shape) {
    mprotect(mapping_ + page(), mapped_ - 2 * page(), PROT_READ | PROT_WRITE);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { munmap(mapping_, mapped_); }

  const MutableTensor& tensor() const { return tensor_; }

  template <class T = std::byte>
  std::span<T> values() const {
    return {reinterpret_cast<T*>(start()), size_ / sizeof(T)};
  }
  std::vector<std::byte> copy() const { return {start(), start() + size_}; }

  // Clearing the exponent's top bit keeps a float of any dtype below 2.
  void randomize(std::mt19937& random) const {
    const size_t size = size_of(tensor_.dtype);
    for (size_t i = 0; i < size_; ++i) {
      const bool top = size > 1 && i % size == size - 1;
      start()[i] = static_cast<std::byte>(top ? (random() & 0x81) | 0x3e : random());
    }
  }

 private:
  static size_t page() { return sysconf(_SC_PAGESIZE); }
  std::byte* start() const { return mapping_ + mapped_ - page() - size_; }

  size_t size_;
  size_t mapped_;
  std::byte* mapping_;
  MutableTensor tensor_;
};

// One sequence, whose keys and values fill its cache in order.
struct AttentionCall {
  struct Sizes {
    DType dtype = DType::kFloat32;
    int64_t queries = 1;
    int64_t length = 64;
    int64_t kv_heads = 2;
    int64_t group = 1;
    int64_t channels = 32;
  };

  explicit AttentionCall(const Sizes& s)
      : query(s.dtype, {s.queries, s.kv_heads * s.group, s.channels}),
        keys(s.dtype, {s.length, 1, s.kv_heads, s.channels}),
        values(s.dtype, keys.tensor().shape),
        out(s.dtype == DType::kInt8 ? DType::kFloat32 : s.dtype, query.tensor().shape),
        table(DType::kInt32, {1, s.length}),
        length(s.length),
        queries(s.queries) {
    std::iota(table.values<int32_t>().begin(), table.values<int32_t>().end(), 0);
    op = {.query = query.tensor(),
          .key_cache = keys.tensor(),
          .value_cache = values.tensor(),
          .block_tables = table.tensor(),
          .context_lens = {&length, DType::kInt64, {1}},
          .query_lens = Tensor(&queries, DType::kInt64, {1}),
          .out = out.tensor()};
    if (s.dtype == DType::kInt8)
      op.query_scale = op.key_scale = op.value_scale = Tensor(&kScale, DType::kFloat32, {});
  }

  void randomize() const {
    std::mt19937 random(1);
    for (const Buffer* buffer : {&query, &keys, &values}) buffer->randomize(random);
  }

  static constexpr float kScale = 0.01F;
  Buffer query, keys, values, out, table;
  int64_t length;
  int64_t queries;
  PagedAttention op;
};

}  // namespace attnkit::testing
