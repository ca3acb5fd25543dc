// Merges two states, kLanes rows at a time: their statistics as one vector, and then their outputs.

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/formats/rows.h"
#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/softmax/softmax_state.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

using detail::MergeProblem;
using Part = detail::MergeState::Part;
constexpr int kLastAxis = MergeProblem::kLastAxis;

struct Rows {
  std::byte* data;
  int64_t stride;
  int64_t inner_stride;
  DType dtype;

  std::byte* at(int64_t row, int64_t inner = 0) const { return data + row * stride + inner * inner_stride; }
  bool dense() const { return inner_stride == size_of(dtype); }
};

// Finds a row in each tensor, and the rows that follow it along the last axis.
class Place {
 public:
  Place(const MergeProblem& p, int64_t row) : p_(p) {
    for (int axis = kLastAxis; axis >= 0; --axis) {
      index_[axis] = row % p.shape[axis];
      row /= p.shape[axis];
    }
    if (p.sequence_starts) sequence_ = p.sequence_of(index_[kLastAxis - 1]);
  }

  int64_t rows_left() const { return p_.shape[kLastAxis] - index_[kLastAxis]; }

  Rows outputs(const Part& part) const {
    std::byte* data = part.at(index_[0], index_[1], index_[2], index_[3]) + index_[4] * part.strides[4];
    return {data, part.strides[kLastAxis], part.inner_stride, part.dtype};
  }

  Rows statistics(const Part& part) const {
    if (!p_.sequence_starts) return outputs(part);
    const int64_t first = p_.head_major_row(sequence_, index_[kLastAxis - 1], index_[kLastAxis]);
    const int64_t stride = part.strides[kLastAxis];
    return {part.data + first * stride, sequence_.size() * stride, part.inner_stride, part.dtype};
  }

 private:
  const MergeProblem& p_;
  int64_t index_[View::kAxes];
  Range sequence_;
};

// A side whose weight is 0 is left out, so that its output may hold anything.
struct Blend {
  Blend(float first_weight, float second_weight)
      : first_weight(splat(first_weight)),
        second_weight(splat(second_weight)),
        keeps_first(this->first_weight != 0),
        keeps_second(this->second_weight != 0) {}

  Vec operator()(Vec first, Vec second) const {
    return fma(as<Vec>(as<Ints>(first) & keeps_first), first_weight,
               as<Vec>(as<Ints>(second) & keeps_second) * second_weight);
  }

  Vec first_weight, second_weight;
  Ints keeps_first, keeps_second;
};

template <DType First, DType Second>
[[gnu::flatten]] void blend_vectors(const std::byte* first, const std::byte* second, std::byte* result,
                                    int64_t vectors, float first_weight, float second_weight) {
  constexpr int kDistance = 2048;
  constexpr int kFirstBytes = kLanes * size_of(First);
  constexpr int kSecondBytes = kLanes * size_of(Second);
  const Blend blend(first_weight, second_weight);
  // A step blends one vector or two. A lone one is stored twice over.
  const auto step = [&](int count) {
    prefetch_bytes(first + kDistance, count * kFirstBytes);
    prefetch_bytes(second + kDistance, count * kSecondBytes);
    prefetch_bytes(result + kDistance, count * kFirstBytes);
    const auto vector = [&](int i) {
      return blend(load_as_float<First>(first + i * kFirstBytes),
                   load_as_float<Second>(second + i * kSecondBytes));
    };
    store_from_float<First>({vector(0), vector(count - 1)}, result, result + (count - 1) * kFirstBytes);
  };
  for (; vectors >= 2;
       vectors -= 2, first += 2 * kFirstBytes, second += 2 * kSecondBytes, result += 2 * kFirstBytes) {
    step(2);
  }
  if (vectors > 0) step(1);
}

using BlendLoop = decltype(&blend_vectors<DType::kFloat32, DType::kFloat32>);

BlendLoop blend_loop_for(DType first, DType second) {
  return with_float_type(first, [&]<DType First>(Constant<First>) {
    return with_float_type(
        second, []<DType Second>(Constant<Second>) -> BlendLoop { return blend_vectors<First, Second>; });
  });
}

class RunMerge {
 public:
  RunMerge(const MergeProblem& p, const Place& place)
      : p_(p),
        place_(place),
        first_(place.outputs(p.first.out)),
        second_(place.outputs(p.second.out)),
        result_(place.outputs(p.result.out)),
        blend_loop_(blend_loop_for(first_.dtype, second_.dtype)),
        dense_vectors_(first_.dense() && second_.dense() && result_.dense() ? p.channels / kLanes : 0) {}

  void merge(int64_t row, int count) const {
    const auto read = [&](const Part& part) {
      if (!part) return splat(1);
      const Rows rows = place_.statistics(part);
      Vec values;
      load_row(rows.at(row), DType::kFloat32, rows.stride, count, reinterpret_cast<float*>(&values));
      return values;
    };
    const auto write = [&](const Part& part, Vec values) {
      const Rows rows = place_.statistics(part);
      for (int r = 0; r < count; ++r) {
        for (int64_t copy = 0; copy < p_.copies; ++copy) store(rows.at(row + r, copy), float{values[r]});
      }
    };
    const MergeShares shares(read(p_.first.max), read(p_.second.max));
    const Vec first = shares.first * read(p_.first.sum);
    const Vec second = shares.second * read(p_.second.sum);
    const Vec sum = first + second;
    // Without sums the larger share is exactly 1. Adding sum * 0 carries a NaN from either side.
    const Vec top = p_.result.sum ? shares.joint_max : shares.joint_max + log_one_plus(min(first, second));
    write(p_.result.max, sum == 0 ? splat(-kInfinity) : top + sum * 0);
    if (p_.result.sum) write(p_.result.sum, sum);
    const Vec first_weights = sum == 0 ? Vec{} : first / sum;
    const Vec second_weights = sum == 0 ? Vec{} : second / sum;
    for (int r = 0; r < count; ++r) blend_row(row + r, first_weights[r], second_weights[r]);
  }

 private:
  void blend_row(int64_t row, float first_weight, float second_weight) const {
    blend_loop_(first_.at(row), second_.at(row), result_.at(row), dense_vectors_, first_weight,
                second_weight);
    for (int64_t done = dense_vectors_ * kLanes; done < p_.channels; done += detail::kMaxHeadSize) {
      const auto count =
          static_cast<int>(Range{done, done + detail::kMaxHeadSize}.intersect({0, p_.channels}).size());
      const Blend blend(first_weight, second_weight);
      FloatRow first;
      FloatRow second;
      load_row(first_.at(row, done), first_.dtype, first_.inner_stride, count, first.values);
      load_row(second_.at(row, done), second_.dtype, second_.inner_stride, count, second.values);
      for (int c = 0; c < count; c += kLanes)
        store(first.values + c, blend(load(first.values + c), load(second.values + c)));
      store_row(first.values, count, result_.at(row, done), result_.dtype, result_.inner_stride);
    }
  }

  const MergeProblem& p_;
  const Place& place_;
  Rows first_;
  Rows second_;
  Rows result_;
  BlendLoop blend_loop_;
  int64_t dense_vectors_;
};

}  // namespace

template <>
void reserve_workspace(const MergeProblem& /*problem*/, MergeSchedule& /*schedule*/) {}

template <>
void run_task(const MergeProblem& problem, const MergeSchedule& schedule, const Task& task) {
  for (Range rows = schedule.rows.tile(task.item); !rows.empty();) {
    const Place place(problem, rows.begin);
    const RunMerge run(problem, place);
    const int64_t count = place.rows_left() < rows.size() ? place.rows_left() : rows.size();
    for (int64_t row = 0; row < count; row += kLanes) {
      run.merge(row, static_cast<int>(count - row < kLanes ? count - row : kLanes));
    }
    rows.begin += count;
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
