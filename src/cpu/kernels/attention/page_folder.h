#pragma once

#include "cpu/kernels/attention/rows.h"
#include "cpu/kernels/gemm/registry.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Folds the scales and zero points of a page of keys into an item's queries, so that QK^T sees nothing but
// codes: q . ((code - zero) * scale) = (q * scale) . code - (q * scale) . zero.
class PageFolder {
 public:
  static int64_t floats_for(int64_t rows, int channels) {
    return rows * (padded(channels) + PageScales::floats_for(channels)) + 2 * round_up(rows, kLanes);
  }

  PageFolder(const Cache& keys, const AttentionItem& item, float* memory)
      : keys_(keys),
        heads_(item.kv_heads),
        head_rows_(item.rows.size()),
        rows_(head_rows_ * heads_.size()),
        queries_{memory, padded(keys.channels)} {}

  // Where the queries have to be put, as floats.
  Matrix queries() const { return queries_; }

  // Packs the queries for this page, unless it was the last one too. It takes kLanes rows together, which
  // share their reductions and their divisions.
  template <class Gemm>
  [[gnu::flatten, gnu::noinline]] void fold_page(int64_t page, Matrix packed, Prefetcher& prefetcher) {
    if (page == page_) return;
    page_ = page;
    const int64_t channels = queries_.stride;
    PageScales of_head{};
    for (int64_t first = 0, head = 0; first < rows_; first += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, rows_ - first);
      const float* scales[kLanes];
      Vec tops[kLanes];
      Vec shifts[kLanes];
      for (int64_t r = count; r < kLanes; ++r) tops[r] = shifts[r] = Vec{};
      for (int64_t r = 0; r < count; ++r) {
        if (first + r == head * head_rows_) {
          of_head = PageScales::of(keys_, page, heads_.begin + head, buffer_of(head));
          ++head;
        }
        prefetcher.step<kRowPrefetchBytes / 2>();
        scales[r] = of_head.scales;
        const float* query = queries_.row(first + r);
        Vec top{};
        Vec shift[2] = {};
        for (int64_t c = 0; c < channels; c += kBlock) {
          unroll<2>([&](auto v) {
            const int64_t at = c + v * kLanes;
            const Vec folded = load(query + at) * load(of_head.scales + at);
            if (Gemm::kIsInteger) top = max_magnitude(top, abs(folded));
            shift[v] = fma(folded, load(of_head.zeros + at), shift[v]);
          });
        }
        tops[r] = top;
        shifts[r] = shift[0] + shift[1];
      }
      store(offsets() + first, -fold_sums<kLanes>(shifts));
      float factors[kLanes];
      if constexpr (Gemm::kIsInteger) {
        const Vec top = fold<kLanes>(tops, [](Vec a, Vec b) { return max_magnitude(a, b); });
        const float levels = query_levels(keys_.channels);
        store(factors, top > kLeastFixedPointTop ? levels / top : Vec{});
        store(gains() + first, top / levels);
      } else {
        store(gains() + first, splat(1));
      }
      for (int64_t r = 0; r < count; ++r) {
        const float* query = queries_.row(first + r);
        prefetcher.step<kRowPrefetchBytes / 2>();
        float* target = packed.row(first + r);
        const auto operands = [&](int64_t c) {
          const Vec folded = load(query + c) * load(scales[r] + c);
          return Gemm::kIsInteger ? folded * factors[r] : folded;
        };
        for (int c = 0; c < channels; c += kBlock)
          Gemm::pack_a_block(target, c, operands(c), operands(c + kLanes));
      }
    }
  }

  // Takes every row's products with the codes of the last page to dot products with its keys.
  void unfold(Matrix products, int lanes) const {
    for (int64_t r = 0; r < rows_; ++r) {
      const Vec gain = splat(gains()[r]);
      const Vec offset = splat(offsets()[r]);
      for (float* x = products.row(r); x != products.row(r) + lanes; x += kLanes)
        store(x, fma(load(x), gain, offset));
    }
  }

 private:
  float* buffer_of(int64_t head) const {
    return queries_.row(rows_) + head * PageScales::floats_for(keys_.channels);
  }
  float* gains() const { return buffer_of(heads_.size()); }
  float* offsets() const { return gains() + round_up(rows_, kLanes); }

  const Cache& keys_;
  Range heads_;
  int64_t head_rows_;
  int64_t rows_;
  Matrix queries_;
  int64_t page_ = -1;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
