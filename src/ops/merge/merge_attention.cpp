#include "ops/merge/merge_attention.h"

#include <algorithm>
#include <span>
#include <utility>

namespace attnkit::detail {
namespace {

using Part = MergeState::Part;
constexpr int kLastAxis = MergeProblem::kLastAxis;

// Aligns the tensor's first `row_axes` axes with the view's last ones. The axis after them is the inner one.
Part part_of(const Tensor& tensor, int row_axes) {
  Part part{view_of(tensor), row_axes < tensor.shape.rank() ? byte_stride(tensor, row_axes) : 0};
  part.strides = {};
  for (int axis = 0; axis < row_axes; ++axis)
    part.strides[View::kAxes - row_axes + axis] = byte_stride(tensor, axis);
  return part;
}

// Joins axes to the last for as long as every view allows, so that the kernel's runs of rows are long.
void lengthen_last_axis(MergeProblem& p) {
  Part* const parts[] = {&p.first.out,  &p.first.max,  &p.first.sum,  &p.second.out, &p.second.max,
                         &p.second.sum, &p.result.out, &p.result.max, &p.result.sum};
  int64_t& length = p.shape[kLastAxis];
  for (int axis = kLastAxis - 1; axis >= 0; --axis) {
    const auto continues = [&](const Part* part) {
      return part->strides[axis] == length * part->strides[kLastAxis];
    };
    if (length == 1) {
      for (Part* part : parts) part->strides[kLastAxis] = part->strides[axis];
    } else if (p.shape[axis] != 1 && !std::ranges::all_of(parts, continues)) {
      return;
    }
    length *= std::exchange(p.shape[axis], 1);
  }
}

void admit_shaped(Checker& checker, std::string_view name, const Tensor& tensor, DTypes dtypes,
                  const Dims& shape) {
  checker.admit(name, tensor, dtypes);
  if (tensor.shape != shape) checker.fail(name, " has shape ", tensor.shape, ", but needs ", shape);
}

void check_sequence_starts(Checker& checker, const RingAttentionUpdate& op, MergeProblem& p) {
  if (!op.sequence_starts) checker.fail("sequence_starts is missing, but head-major statistics need it");
  p.sequence_starts = checker.exact("sequence_starts", op.sequence_starts, kIndexTypes, {{"B + 1"}});
  checker.check_count("sequence_starts", "entries", op.sequence_starts->shape[0], 1, kMaxLength);
  p.sequences = op.sequence_starts->shape[0] - 1;
  const int64_t tokens = op.prev_out.shape[0];
  for (int64_t index = 0, before = 0; checker.reads_values() && index <= p.sequences; ++index) {
    const int64_t start = p.sequence_starts.integer(index);
    if (start < before || (index == 0 && start != 0) || (index == p.sequences && start != tokens)) {
      checker.fail("sequence_starts[", index, "] is ", start, ", but they need to rise from 0 to the ",
                   tokens, " tokens");
    }
    before = start;
  }
}

}  // namespace

MergeProblem make_problem(const MergeAttention& op, Memory memory) {
  Checker checker("merge_attention", memory);
  checker.admit("out_a", op.out_a, kFloatTypes);
  const Dims& shape = op.out_a.shape;
  checker.check_count("out_a", "axes", shape.rank(), 1, Dims::kMaxRank);
  const int row_axes = shape.rank() - 1;
  const Dims rows(std::span(shape.begin(), row_axes));
  admit_shaped(checker, "lse_a", op.lse_a, {DType::kFloat32}, rows);
  admit_shaped(checker, "out_b", op.out_b, kFloatTypes, shape);
  admit_shaped(checker, "lse_b", op.lse_b, {DType::kFloat32}, rows);
  admit_shaped(checker, "out", op.out, {op.out_a.dtype}, shape);
  admit_shaped(checker, "lse", op.lse, {DType::kFloat32}, rows);
  checker.check_output(op.out, {&op.out_a, &op.out_b});
  checker.check_output(op.lse, {&op.lse_a, &op.lse_b});

  const auto state = [&](const Tensor& out, const Tensor& lse) {
    return MergeState{part_of(out, row_axes), part_of(lse, row_axes), {}};
  };
  MergeProblem p;
  p.op = checker.op();
  std::copy_backward(rows.begin(), rows.end(), p.shape.end());
  p.channels = shape[row_axes];
  p.first = state(op.out_a, op.lse_a);
  p.second = state(op.out_b, op.lse_b);
  p.result = state(op.out, op.lse);
  lengthen_last_axis(p);
  return p;
}

MergeProblem make_problem(const RingAttentionUpdate& op, Memory memory) {
  Checker checker("ring_attention_update", memory);
  MergeProblem p;
  p.op = checker.op();
  const Dims& shape = op.prev_out.shape;
  const Dims& statistics = op.prev_max.shape;
  const bool sbh = op.layout == RingLayout::kSbh;
  if (sbh) {
    checker.exact("prev_out", op.prev_out, kFloatTypes, {{"S"}, {"B"}, {"N * D"}});
    checker.exact("prev_max", op.prev_max, {DType::kFloat32},
                  {{"B", shape[1]}, {"N"}, {"S", shape[0]}, {"C"}});
    const int64_t heads = statistics[1];
    if (heads == 0 || shape[2] % heads != 0) {
      checker.fail("prev_max has ", heads, " heads, but needs a divisor of prev_out's last axis, ", shape[2]);
    }
    p.shape = {1, 1, shape[0], shape[1], heads};
    p.channels = shape[2] / heads;
  } else {
    checker.exact("prev_out", op.prev_out, kFloatTypes, {{"T"}, {"N"}, {"D"}});
    checker.exact("prev_max", op.prev_max, {DType::kFloat32}, {{"T", shape[0]}, {"N", shape[1]}, {"C"}});
    p.shape = {1, 1, 1, shape[0], shape[1]};
    p.channels = shape[2];
  }
  p.copies = checker.axis_of("prev_max", op.prev_max, sbh ? 3 : 2, "C", 1, kMaxHeadSize).size;
  if (op.layout == RingLayout::kTndHeadMajor) check_sequence_starts(checker, op, p);

  const auto output = [&](std::string_view name, const Tensor& tensor, DTypes dtypes) {
    admit_shaped(checker, name, tensor, dtypes, shape);
    Part part = part_of(tensor, 2);
    if (sbh) part.strides = {0, 0, part.strides[3], part.strides[4], p.channels * part.inner_stride};
    return part;
  };
  const auto statistic = [&](std::string_view name, const Tensor& tensor) {
    admit_shaped(checker, name, tensor, {DType::kFloat32}, statistics);
    Part part = part_of(tensor, sbh ? 3 : 2);
    if (sbh) part.strides = {0, 0, part.strides[4], part.strides[2], part.strides[3]};
    if (!p.sequence_starts) return part;
    if (shape[1] == 1) part.strides[4] = part.strides[3];
    if (shape[0] > 1 && part.strides[3] != shape[1] * part.strides[4]) {
      checker.fail(name, " has strides ", tensor.strides,
                   ", but head-major statistics need their rows evenly spaced");
    }
    return part;
  };
  p.first = {output("prev_out", op.prev_out, kFloatTypes), statistic("prev_max", op.prev_max),
             statistic("prev_sum", op.prev_sum)};
  p.second = {output("cur_out", op.cur_out, kFloatTypes), statistic("cur_max", op.cur_max),
              statistic("cur_sum", op.cur_sum)};
  p.result = {output("out", op.out, {op.prev_out.dtype}), statistic("softmax_max", op.softmax_max),
              statistic("softmax_sum", op.softmax_sum)};
  checker.check_output(op.out, {&op.prev_out, &op.cur_out});
  checker.check_output(op.softmax_max, {&op.prev_max, &op.cur_max});
  checker.check_output(op.softmax_sum, {&op.prev_sum, &op.cur_sum});
  if (!p.sequence_starts) lengthen_last_axis(p);
  return p;
}

}  // namespace attnkit::detail
