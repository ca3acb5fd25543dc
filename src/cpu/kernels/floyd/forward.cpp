// Floyd attention's forward pass: an item is a tile of pairs, over all the pivots.

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/floyd/tile.h"
#include "cpu/kernels/softmax/softmax_state.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

using detail::FloydProblem;

class FloydForward {
 public:
  FloydForward(const FloydProblem& p, const FloydSchedule& schedule, Arena& arena)
      : p_(p),
        in_(p.inputs),
        schedule_(schedule),
        gemm_(p.inputs.query.dtype, p.channels, arena),
        scores_(take_cube(arena, score_width(p))),
        outputs_(take_cube(arena, padded(p.channels))),
        states_(arena.take<RunningSoftmax>(schedule.m.length)),
        // Dropout cancels no offset anyway, and its sums have to include the weights that it drops.
        rounds_weights_(!p.rule.dropout &&
                        gemm_.with_gemm([]<class Gemm>(Gemm) { return kRoundsWeights<Gemm>; })) {}

  void run(int64_t item) {
    const int64_t m_tiles = schedule_.m.count();
    const int64_t n_tiles = schedule_.n.count();
    FloydTile tile{p_,
                   item / m_tiles / n_tiles,
                   schedule_.n.tile(item / m_tiles % n_tiles),
                   schedule_.m.tile(item % m_tiles),
                   {}};
    for (int j = 0; j < tile.ms(); ++j) {
      for (int i = 0; i < kTileKeys; i += kLanes) {
        store(states_[j].max + i, splat(kNoMaximum));
        store(states_[j].sum + i, Vec{});
        store(states_[j].rounded_sum + i, Vec{});
      }
    }
    gemm_.set_up_and_run([&] {
      for (int64_t index = 0; index < schedule_.keys.count(); ++index) {
        tile.pivots = schedule_.keys.tile(index);
        score_first_pair(tile);
        attend_second_pair(tile);
        add_first_pair_values(tile);
      }
    });
  }

 private:
  Cube take_cube(Arena& arena, int width) const {
    return {arena.take<float>(Cube::floats(schedule_.n.length, schedule_.m.length, width)),
            schedule_.m.length, width};
  }

  void score_first_pair(const FloydTile& t) {
    const auto reads = [&](int i) {
      gemm_.will_read(t.first_pair(in_.key1, i));
      gemm_.will_read(t.by_n(in_.query, i));
      gemm_.will_read(scores_.of_n(i), t.ms(), t.keys());
    };
    cross(gemm_, {0, t.ns()}, reads, [&](int i) {
      gemm_.qk(t.by_n(in_.query, i), gemm_.pack_transposed(t.first_pair(in_.key1, i)), {scores_.of_n(i)});
    });
  }

  void attend_second_pair(const FloydTile& t) {
    const auto reads = [&](int j) {
      gemm_.will_read(t.second_pair(in_.key2, j));
      gemm_.will_read(t.by_m(in_.query, j));
      gemm_.will_read(scores_.of_m(j), t.ns(), t.keys());
      gemm_.will_read(t.second_pair(in_.value2, j));
      gemm_.will_read(outputs_.of_m(j), t.ns(), p_.channels);
      if (t.mask_varies_with_m()) gemm_.will_read(t.scores(j).mask_entries());
    };
    cross(gemm_, {0, t.ms()}, reads, [&](int j) {
      const Matrix scores = scores_.of_m(j);
      alignas(kCacheLine) float decays[kTileKeys];
      gemm_.qk(t.by_m(in_.query, j), gemm_.pack_transposed(t.second_pair(in_.key2, j)), {scores, true});
      scores_to_weights(t.scores(j), gemm_.operands(), scores, states_[j], rounds_weights_, decays);
      gemm_.pv_packed(scores, t.ns(), gemm_.pack(t.second_pair(in_.value2, j)),
                      {.matrix = outputs_.of_m(j), .accumulate = t.pivots.begin > 0, .row_decays = decays});
    });
  }

  void add_first_pair_values(const FloydTile& t) {
    const bool last = t.pivots.end == p_.pivots;
    const auto reads = [&](int i) {
      gemm_.will_read(t.first_pair(in_.value1, i));
      gemm_.will_read(scores_.of_n(i), t.ms(),
                      gemm_.with_gemm([&](auto gemm) { return gemm.a_words(t.keys()); }));
      gemm_.will_read(outputs_.of_n(i), t.ms(), p_.channels);
      if (last) gemm_.will_read(t.by_n(p_.out, i));
    };
    cross(gemm_, {0, t.ns()}, reads, [&](int i) {
      gemm_.pv_packed(scores_.of_n(i), t.ms(), gemm_.pack(t.first_pair(in_.value1, i)),
                      {outputs_.of_n(i), true});
      if (last) finish(t, i);
    });
  }

  void finish(const FloydTile& t, int i) {
    const TileView maxima = t.by_n(p_.softmax_max, i);
    const TileView sums = t.by_n(p_.softmax_sum, i);
    for (int j = 0; j < t.ms(); ++j) {
      const SoftmaxState state{outputs_.of_n(i).row(j), states_[j].max[i], states_[j].sum[i]};
      SoftmaxState{state.output, state.max, rounds_weights_ ? states_[j].rounded_sum[i] : state.sum}
          .normalize(padded(p_.channels));
      if (p_.softmax_max) store(maxima.row(j), state.public_max());
      if (p_.softmax_sum) store(sums.row(j), state.sum);
    }
    gemm_.write_sums(outputs_.of_n(i), t.by_n(p_.out, i));
  }

  const FloydProblem& p_;
  const detail::FloydOperands& in_;
  const FloydSchedule& schedule_;
  TileGemm gemm_;
  Cube scores_;
  Cube outputs_;
  RunningSoftmax* states_;  // for each m
  bool rounds_weights_;
};

}  // namespace

template <>
void reserve_workspace(const FloydProblem& problem, FloydSchedule& schedule) {
  Arena counter;
  const FloydForward counted(problem, schedule, counter);
  schedule.scratch_bytes = counter.used();
}

template <>
void run_task(const FloydProblem& problem, const FloydSchedule& schedule, const Task& task) {
  Arena arena(task.scratch);
  FloydForward(problem, schedule, arena).run(task.item);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
