// Floyd attention's backward pass: an item recomputes one tile's scores, and adds to all five gradients.

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/floyd/sum_blocks.h"
#include "cpu/kernels/floyd/tile.h"
#include "cpu/scalar/mask_planes.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

using detail::FloydGradProblem;

class FloydBackward {
 public:
  FloydBackward(const FloydGradProblem& p, const FloydGradSchedule& s, Arena& shared, Arena& scratch)
      : p_(p),
        in_(p.inputs),
        schedule_(s),
        width_(padded(p.channels)),
        tile_keys_(p.pivots < kTileKeys ? p.pivots : kTileKeys),
        mask_planes_(shared.take<float>(s.plane_floats)),
        gemm_(p.inputs.query.dtype, p.channels, scratch),
        cube_floats_(Cube::floats(s.n.length, s.m.length, score_width(p))),
        cubes_(s.shares > 1, s.tiles_at_once, 2 * cube_floats_, shared, scratch),
        query_sums_(s.keys.count() > 1 || s.shares > 1, s.heads_at_once * s.n.count() * s.m.count(),
                    Cube::floats(s.n.length, s.m.length, width_), shared, scratch),
        terms_(s.keys.count() > 1 || s.shares > 1, s.heads_at_once * s.n.count() * s.m.count(),
               s.n.length * s.m.length, shared, scratch),
        first_sums_(s.m.count() > 1, s.heads_at_once * s.stripe_tiles * p.n, 2 * tile_keys_ * width_, shared,
                    scratch),
        second_sums_(s.n.count() > 1, s.heads_at_once * s.stripe_tiles * p.m, 2 * tile_keys_ * width_, shared,
                     scratch) {}

  void run(const FloydGradSchedule::Item& item) {
    const FloydGradSchedule& s = schedule_;
    const FloydTile tile{p_, item.head, item.n, item.m, item.keys};
    const int64_t pairs = (item.member * s.n.count() + item.block[0]) * s.m.count() + item.block[1];
    const int64_t pivots = item.member * s.stripe_tiles + item.block[2];
    const auto cube = [&](int index) {
      return Cube(cubes_[item.tile] + index * cube_floats_, s.m.length, score_width(p_));
    };
    const Sums sums{.scores = cube(0),
                    .gradients = cube(1),
                    .query = {query_sums_[pairs], s.m.length, width_},
                    .terms = terms_[pairs],
                    .first_slice = pivots * p_.n + tile.n.begin,
                    .second_slice = pivots * p_.m + tile.m.begin,
                    .query_turn = item.along_keys,
                    .first_turn = item.along_m,
                    .second_turn = item.along_n};
    share_ = item.share;
    gemm_.set_up_and_run([&] {
      if (item.crossings.contains({0, 1})) score_first_pair(tile, sums);
      if (item.crossings.contains({1, 2})) differentiate_second_pair(tile, sums);
      if (item.crossings.contains({2, 3})) differentiate_first_pair(tile, sums);
    });
  }

 private:
  // A tile's scores and their gradients, and its share of the sums.
  struct Sums {
    Cube scores;
    Cube gradients;
    Cube query;
    RowTerms* terms;  // [m][n]
    int64_t first_slice;
    int64_t second_slice;
    Turn query_turn;
    Turn first_turn;
    Turn second_turn;
  };

  // One slice of one pair.
  struct Pair {
    TileView query, grad_out, key, value, grad_key, grad_value;
    Matrix scores, gradients, query_sums, key_sums;
    Turn turn;

    Matrix value_sums() const { return key_sums.at(key.rows, 0); }
  };

  Range own_slices(Range axis) const { return even_share(axis.size(), schedule_.shares, share_); }

  Pair first_pair(const FloydTile& t, const Sums& sums, int i) const {
    return {t.by_n(in_.query, i),
            t.by_n(p_.grad_out, i),
            t.first_pair(in_.key1, i),
            t.first_pair(in_.value1, i),
            t.first_pair(p_.gradients.key1, i),
            t.first_pair(p_.gradients.value1, i),
            sums.scores.of_n(i),
            sums.gradients.of_n(i),
            sums.query.of_n(i),
            {first_sums_[sums.first_slice + i], width_},
            sums.first_turn};
  }

  Pair second_pair(const FloydTile& t, const Sums& sums, int j) const {
    return {t.by_m(in_.query, j),
            t.by_m(p_.grad_out, j),
            t.second_pair(in_.key2, j),
            t.second_pair(in_.value2, j),
            t.second_pair(p_.gradients.key2, j),
            t.second_pair(p_.gradients.value2, j),
            sums.scores.of_m(j),
            sums.gradients.of_m(j),
            sums.query.of_m(j),
            {second_sums_[sums.second_slice + j], width_},
            sums.second_turn};
  }

  Matrix mask_sums(const FloydTile& t, int j) const {
    if (!p_.grad_mask) return {};
    const MaskPlane& plane = schedule_.planes[t.head];
    return {mask_planes_ + plane.place(0, t.n.begin, t.m.begin + j, t.pivots.begin), plane.n_stride()};
  }

  void will_use(const Pair& pair) {
    for (const TileView* tile : {&pair.key, &pair.query, &pair.grad_out}) gemm_.will_read(*tile);
    gemm_.will_read(pair.scores, pair.query.rows, pair.key.rows);
    gemm_.will_read(pair.gradients, pair.query.rows, pair.key.rows);
  }

  void will_add_to(const Pair& pair) {
    gemm_.will_read(pair.query_sums, pair.query.rows, p_.channels);
    gemm_.will_read(pair.key_sums, 2 * pair.key.rows, p_.channels);
    if (!pair.turn.last) return;
    gemm_.will_read(pair.grad_key);
    gemm_.will_read(pair.grad_value);
  }

  void score(const Pair& pair, bool accumulate) {
    gemm_.qk(pair.query, gemm_.pack_transposed(pair.key), {pair.scores, accumulate});
    gemm_.qk(pair.grad_out, gemm_.pack_transposed(pair.value), {pair.gradients, accumulate});
  }

  void add_gradients(const Pair& pair, bool query_has_sum) {
    const int keys = pair.key.rows;
    gemm_.pv_transposed(pair.scores, keys, pair.grad_out, {pair.value_sums(), !pair.turn.first});
    if (pair.turn.last) gemm_.write_sums(pair.value_sums(), pair.grad_value);
    gemm_.pv_transposed(pair.gradients, keys, pair.query, {pair.key_sums, !pair.turn.first});
    if (pair.turn.last) gemm_.write_sums(pair.key_sums, pair.grad_key);
    gemm_.pv(pair.gradients, pair.query.rows, gemm_.pack(pair.key), {pair.query_sums, query_has_sum});
  }

  void score_first_pair(const FloydTile& t, const Sums& sums) {
    const auto reads = [&](int i) {
      const Pair pair = first_pair(t, sums, i);
      will_use(pair);
      gemm_.will_read(pair.value);
      if (sums.query_turn.first) gemm_.will_read(t.by_n(p_.out, i));
    };
    cross(gemm_, own_slices(t.n), reads, [&](int i) {
      const Pair pair = first_pair(t, sums, i);
      score(pair, false);
      if (!sums.query_turn.first) return;
      float deltas[kTileKeys];
      dot_rows(pair.grad_out, t.by_n(p_.out, i), deltas);
      const TileView maxima = t.by_n(p_.softmax_max, i);
      const TileView totals = t.by_n(p_.softmax_sum, i);
      for (int j = 0; j < t.ms(); ++j) {
        sums.terms[j * t.ns() + i] = {load<float>(maxima.row(j)), load<float>(totals.row(j)), deltas[j]};
      }
    });
  }

  void differentiate_second_pair(const FloydTile& t, const Sums& sums) {
    const auto reads = [&](int j) {
      const Pair pair = second_pair(t, sums, j);
      will_use(pair);
      gemm_.will_read(pair.value);
      if (t.mask_varies_with_m()) gemm_.will_read(t.scores(j).mask_entries());
      will_add_to(pair);
    };
    cross(gemm_, own_slices(t.m), reads, [&](int j) {
      const Pair pair = second_pair(t, sums, j);
      score(pair, true);
      scores_to_gradients(t.scores(j, kLanes), sums.terms + j * t.ns(), pair.scores, pair.gradients,
                          mask_sums(t, j));
      add_gradients(pair, !sums.query_turn.first);
    });
  }

  void differentiate_first_pair(const FloydTile& t, const Sums& sums) {
    const auto reads = [&](int i) {
      const Pair pair = first_pair(t, sums, i);
      will_use(pair);
      will_add_to(pair);
    };
    cross(gemm_, own_slices(t.n), reads, [&](int i) {
      const Pair pair = first_pair(t, sums, i);
      add_gradients(pair, true);
      if (sums.query_turn.last) gemm_.write_sums(pair.query_sums, t.by_n(p_.gradients.query, i));
    });
  }

  const FloydGradProblem& p_;
  const detail::FloydOperands& in_;
  const FloydGradSchedule& schedule_;
  int width_;
  int64_t tile_keys_;
  float* mask_planes_;
  TileGemm gemm_;
  int64_t cube_floats_;
  SumBlocks<float> cubes_;
  SumBlocks<float> query_sums_;
  SumBlocks<RowTerms> terms_;
  SumBlocks<float> first_sums_;  // a block is one slice's keys and then its values
  SumBlocks<float> second_sums_;
  int64_t share_ = 0;
};

}  // namespace

template <>
void reserve_workspace(const FloydGradProblem& problem, FloydGradSchedule& schedule) {
  count_workspace<FloydBackward>(problem, schedule);
}

template <>
void run_task(const FloydGradProblem& problem, const FloydGradSchedule& schedule, const Task& task) {
  if (run_mask_phase(problem.grad_mask, schedule, task)) return;
  Arena shared(task.shared);
  Arena scratch(task.scratch);
  FloydBackward(problem, schedule, shared, scratch).run(schedule.item(task.phase, task.item));
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
