#include "ops/common/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "core/arithmetic.h"

namespace attnkit::detail {
namespace {

Range address_range(const Tensor& tensor) {
  const int64_t size = size_of(tensor.dtype);
  const auto start = static_cast<int64_t>(reinterpret_cast<intptr_t>(tensor.data));
  Range range{start, start + size};
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * size;
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

// The sums of stride * x, with each x from 0 to that stride's limit.
class StrideSums {
 public:
  void add(int64_t stride, int64_t limit) {
    if (stride == 0 || limit == 0) return;
    int place = 0;
    while (place < count_ && terms_[place].stride > stride) ++place;
    if (place == count_ || terms_[place].stride != stride) {
      for (int i = count_++; i > place; --i) terms_[i] = terms_[i - 1];
      terms_[place] = {stride, 0};
    }
    terms_[place].limit += limit;
  }

  // Adds the terms whose sums are the offsets of a view's bytes from its lowest one.
  void add(const Tensor& tensor) {
    const int64_t size = size_of(tensor.dtype);
    for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
      if (tensor.shape[axis] > 1) add(std::abs(tensor.strides[axis]) * size, tensor.shape[axis] - 1);
    }
    add(1, size - 1);
  }

  // The search takes the largest stride first. In a real layout the smaller strides reach about as far as one
  // step of the larger, so each level has two or three values to try.
  bool may_reach(int64_t target, int first = 0) {
    if (first == count_) return target == 0;
    int64_t rest = 0;
    int64_t divisor = terms_[first].stride;
    for (int i = first + 1; i < count_; ++i) {
      rest += terms_[i].stride * terms_[i].limit;
      divisor = std::gcd(divisor, terms_[i].stride);
    }
    if (target % divisor != 0) return false;
    const auto [stride, limit] = terms_[first];
    const int64_t last = std::min(limit, target / stride);
    for (int64_t x = ceil_div(std::max<int64_t>(target - rest, 0), stride); x <= last; ++x) {
      if (--steps_left_ < 0 || may_reach(target - x * stride, first + 1)) return true;
    }
    return false;
  }

 private:
  struct Term {
    int64_t stride;
    int64_t limit;
  };
  std::array<Term, 2 * Dims::kMaxRank + 1> terms_{};
  int count_ = 0;
  int steps_left_ = 20000;
};

}  // namespace

bool is_empty(const Tensor& tensor) {
  return std::find(tensor.shape.begin(), tensor.shape.end(), 0) != tensor.shape.end();
}

bool overlaps(const Tensor& a, const Tensor& b) {
  if (is_empty(a) || is_empty(b)) return false;
  const Range a_range = address_range(a);
  const Range b_range = address_range(b);
  if (a_range.intersect(b_range).empty()) return false;
  // Count a's bytes up from its lowest and b's down from its highest: they meet if the offsets sum to
  // the distance between those two.
  StrideSums sums;
  sums.add(a);
  sums.add(b);
  return sums.may_reach(b_range.end - 1 - a_range.begin);
}

bool overlaps_itself(const Tensor& tensor) {
  if (is_empty(tensor)) return false;
  const int rank = tensor.shape.rank();
  for (int axis = 0; axis < rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[axis]);
    int64_t inner_reach = 0;
    for (int other = 0; other < rank; ++other) {
      if (other == axis || tensor.shape[other] == 1) continue;
      const int64_t other_stride = std::abs(tensor.strides[other]);
      if (other_stride <= stride) inner_reach += other_stride * (tensor.shape[other] - 1);
    }
    if (stride <= inner_reach) return true;
  }
  return false;
}

}  // namespace attnkit::detail
