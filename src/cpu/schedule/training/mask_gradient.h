#pragma once

// A mask that broadcasts gets terms from many heads. To add them in one order without atomics, each head of a
// backward pass sums its own in a *plane* of the workspace. After a *wave*, which is the heads that run at
// once, a phase adds their planes to the gradient, head by head, and leaves them cleared for the next wave.

#include <vector>

#include "cpu/schedule/schedule.h"
#include "ops/common/score_rule.h"

namespace attnkit::cpu {

// Floats with the axes [query head][n][m][key].
struct MaskPlane {
  // How a head's indices along an axis become the plane's: they are divided by `divisor`.
  struct Axis {
    int64_t size = 1;
    int64_t divisor = 1;
  };

  int64_t batch = 0;
  int64_t first_head = 0;
  Axis heads, n, m;
  int64_t keys = 0;
  bool sums_keys = false;  // if so, the tiles of keys fall onto one another
  int64_t offset = 0;      // among the planes of its wave

  constexpr int64_t width() const { return round_up(keys, kCacheLine / 4); }
  constexpr int64_t floats() const { return heads.size * n.size * m.size * width(); }
  // From one n of a tile to the next.
  constexpr int64_t n_stride() const { return n.divisor == 1 ? m.size * width() : 0; }
  // Where the term of a tile's first key goes.
  constexpr int64_t place(int64_t member, int64_t i, int64_t j, int64_t first_key) const {
    const int64_t row = (member / heads.divisor * n.size + i / n.divisor) * m.size + j / m.divisor;
    return offset + row * width() + (sums_keys ? 0 : first_key);
  }
};

// The plane for some query heads of one batch element, which a backward pass cuts into these tiles.
MaskPlane plane_for(const detail::MaskGradient& gradient, int64_t batch, Range heads, Tiling n, Tiling m,
                    int64_t keys);

// The schedule of a backward pass. Without a mask's gradient its three functions do nothing.
struct BackwardSchedule : Schedule {
  // A phase that adds some planes to the gradient. The first lists no planes, and clears the gradient and
  // their memory.
  struct MaskPhase {
    int64_t phase;
    Range planes;
  };

  BackwardSchedule(std::string_view op, const Platform& platform, const detail::MaskGradient& gradient);

  // Call these in order: once, for each head of a wave, and after each wave's phases.
  void begin_waves();
  void add_plane(MaskPlane plane);
  void end_wave();

  // A wave ends once its phases have enough items to balance the threads, or its planes this many floats.
  int64_t wanted_items() const { return threads > 1 ? 8 * threads : 1; }
  int64_t most_wave_floats() const { return (int64_t{2} << 20) * threads; }
  // Null for a phase of another kind.
  const MaskPhase* mask_phase(int phase) const;

  std::vector<MaskPlane> planes;  // for each head, in the order in which they run
  int64_t plane_floats = 0;       // the most that a wave has; they lie at the start of the shared workspace
  int64_t wave_floats = 0;        // of the wave that is being planned

 private:
  bool has_mask_gradient_;
  int64_t gradient_rows_;  // along n, which the items of a mask phase share out
  std::vector<MaskPhase> mask_phases_;
};

}  // namespace attnkit::cpu
