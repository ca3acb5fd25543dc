#pragma once

#include <array>
#include <cstdint>

namespace attnkit::cpu {

// Whether a block is the first, and whether it is the last, of those that add to one sum.
struct Turn {
  bool first = true;
  bool last = true;
};

// An order for a grid of blocks in which each line of blocks, along any axis, adds to one sum. A block runs
// in phase (the sum of its indices) mod (the longest axis), so the blocks of a phase share no sum and need no
// atomics, and each sum gets its terms in the same order on any number of threads.
class LatinOrder {
 public:
  using Block = std::array<int64_t, 3>;

  explicit LatinOrder(const Block& counts)
      : counts_(counts),
        longest_(counts[0] >= counts[1] && counts[0] >= counts[2] ? 0 : (counts[1] >= counts[2] ? 1 : 2)) {}

  int64_t phases() const { return counts_[longest_]; }
  int64_t blocks_a_phase() const { return counts_[0] * counts_[1] * counts_[2] / phases(); }

  Block block(int64_t phase, int64_t index) const {
    const int inner = (longest_ + 1) % 3;
    const int outer = (longest_ + 2) % 3;
    Block block{};
    block[inner] = index % counts_[inner];
    block[outer] = index / counts_[inner];
    block[longest_] = (phase + 2 * phases() - block[inner] - block[outer]) % phases();
    return block;
  }

  // The index along `axis` at which the block's line starts. It goes up from there, and wraps around.
  int64_t start(const Block& block, int axis) const {
    const int64_t in_phase_zero = phases() - (block[0] + block[1] + block[2] - block[axis]) % phases();
    return in_phase_zero < counts_[axis] ? in_phase_zero : 0;
  }

  Turn turn(const Block& block, int axis) const {
    const int64_t first = start(block, axis);
    return {block[axis] == first, (block[axis] + 1) % counts_[axis] == first};
  }

 private:
  Block counts_;
  int longest_;
};

}  // namespace attnkit::cpu
