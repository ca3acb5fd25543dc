// Floyd attention and its gradient. The gradients sum over three different axes, and the mask's over any.
// Each sum has a pass of its own, which recomputes the scores, so that none needs an atomic and every bit
// repeats.

#include <algorithm>
#include <utility>

#include "cuda/runtime/entry_points.h"
#include "cuda/sm80/floyd/block.h"

namespace attnkit::cuda {
namespace {

using floyd::kEdge;
using floyd::kMostChannels;
using floyd::Pass;

// Lays out the shared memory, and returns the kernel.
template <class T, Pass Kind>
auto choose_kernel(floyd::Arguments<T>& a, int shared_limit) {
  constexpr int kWidth = kMostChannels<T>;
  a.chunk_channels = kWidth;
  a.chunks = 1;
  if constexpr (!kIsFloat32<T> && Kind != Pass::kMaskGradient) {
    a.memory = {Kind, kWidth, true};
    const bool suits =
        std::ranges::all_of(a.layouts, [](const RowLayout& layout) { return layout.suits(kWidth); });
    if (suits && a.memory.bytes <= shared_limit) return floyd::sweep_cubes<T, Kind, kWidth>;
  }
  for (;; a.chunk_channels /= 2) {
    a.chunks = static_cast<int>(ceil_div(a.p.channels, a.chunk_channels));
    a.memory = {Kind, smaller(a.p.channels, a.chunk_channels), false};
    if (a.memory.bytes <= shared_limit || a.chunk_channels == kStep)
      return floyd::sweep_cubes<T, Kind, kAnyWidth>;
  }
}

template <Pass Kind>
void launch_pass(const detail::FloydGradProblem& p, const RowTerms* terms, bool exchanged,
                 Launcher& launcher) {
  with_element(p.inputs.query.dtype, [&]<class T>(T) {
    const detail::FloydOperands& x = p.inputs;
    floyd::Arguments<T> a{};
    a.p = p;
    const View views[] = {x.query,  x.key1,  x.key2, Kind == Pass::kOutput ? x.query : p.grad_out,
                          x.value1, x.value2};
    for (int operand = 0; operand < floyd::kOperands; ++operand) {
      a.operands[operand] = views[operand];
      a.layouts[operand] = layout_of(views[operand], 4, p.channels);
    }
    a.terms = terms;
    a.n_step = exchanged ? 1 : p.m;
    a.m_step = exchanged ? p.n : 1;
    a.has_edits = p.rule.classify(true, true) != TileKind::kPlain;
    const auto kernel = choose_kernel<T, Kind>(a, launcher.shared_limit());
    if constexpr (Kind == Pass::kMaskGradient) {
      a.mask_tiling = {
          p.grad_mask, {p.batch, p.heads, p.n, p.m, p.pivots}, {1, 1, kEdge, kEdge, kEdge}, launcher};
      launcher.launch(kernel, a.mask_tiling.blocks, floyd::kThreads, a.memory.bytes, a);
      return a.mask_tiling.add_shares(launcher);
    }
    const int64_t tiles =
        ceil_div(p.n, kEdge) * ceil_div(Kind == Pass::kPairGradient ? p.pivots : p.m, kEdge);
    launcher.launch(kernel, p.batch * p.heads * tiles * a.chunks, floyd::kThreads, a.memory.bytes, a);
  });
}

detail::FloydGradProblem with_n_and_m_exchanged(detail::FloydGradProblem p) {
  std::swap(p.n, p.m);
  for (View* view : {&p.inputs.query, &p.grad_out, &p.rule.mask.rows}) *view = view->swapped(2, 3);
  for (detail::FloydOperands* operands : {&p.inputs, &p.gradients}) {
    std::swap(operands->key1, operands->key2);
    std::swap(operands->value1, operands->value2);
  }
  return p;
}

}  // namespace

template <>
void launch(const detail::FloydProblem& p, Launcher& launcher) {
  launch_pass<Pass::kOutput>({p, {}, {}, {}}, nullptr, false, launcher);
}

template <>
void launch(const detail::FloydGradProblem& p, Launcher& launcher) {
  const RowTerms* terms = launch_row_terms({{p.batch, p.heads, p.n, p.m},
                                            p.channels,
                                            p.rule.scale,
                                            {},
                                            p.out,
                                            p.grad_out,
                                            p.softmax_max,
                                            p.softmax_sum,
                                            {}},
                                           launcher);
  launch_pass<Pass::kQueryGradient>(p, terms, false, launcher);
  launch_pass<Pass::kPairGradient>(p, terms, false, launcher);
  launch_pass<Pass::kPairGradient>(with_n_and_m_exchanged(p), terms, true, launcher);
  if (p.grad_mask) launch_pass<Pass::kMaskGradient>(p, terms, false, launcher);
}

}  // namespace attnkit::cuda
