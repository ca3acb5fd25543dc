#include "ops/common/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

namespace attnkit::detail {
namespace {

std::multiset<intptr_t> bytes_of(const Tensor& t) {
  std::multiset<intptr_t> bytes;
  for (int64_t i = 0; i < t.shape[0] * t.shape[1] * t.shape[2]; ++i) {
    const int64_t offset = i % t.shape[0] * t.strides[0] + i / t.shape[0] % t.shape[1] * t.strides[1] +
                           i / t.shape[0] / t.shape[1] * t.strides[2];
    for (int byte = 0; byte < size_of(t.dtype); ++byte) {
      bytes.insert(reinterpret_cast<intptr_t>(t.data) + offset * size_of(t.dtype) + byte);
    }
  }
  return bytes;
}

TEST(Overlap, AgreesWithListingEveryByte) {
  std::mt19937 random(1);
  const auto draw = [&](int least, int most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random);
  };
  const float memory[1024] = {};
  const auto draw_view = [&] {
    return Tensor(memory + draw(500, 524), draw(0, 1) == 0 ? DType::kFloat32 : DType::kFloat16,
                  {draw(1, 4), draw(1, 4), draw(0, 4)}, {draw(-40, 40), draw(-12, 12), draw(-3, 3)});
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const Tensor a = draw_view();
    const Tensor b = draw_view();
    const std::multiset a_bytes = bytes_of(a);
    const auto in_a = [&](intptr_t byte) { return a_bytes.contains(byte); };
    ASSERT_EQ(overlaps(a, b), std::ranges::any_of(bytes_of(b), in_a)) << trial;
    // This one may also refuse a view that is only irregular.
    if (std::ranges::adjacent_find(a_bytes) != a_bytes.end()) {
      ASSERT_TRUE(overlaps_itself(a)) << trial;
    }
  }
}

}  // namespace
}  // namespace attnkit::detail
