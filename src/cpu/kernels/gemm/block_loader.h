#pragma once

#include "cpu/kernels/gemm/register_tile.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Loads a cache's channels, a block at a time, as the operands of a vector instruction.
template <class DotType, class AnyCodec>
struct BlockLoader {
  using Dot = DotType;
  static constexpr int kBlockBytes = AnyCodec::kBlockBytes;
  static constexpr int kVectors = 2 / Dot::kDepth;

  // The order in which `load_block` leaves a key's channels, and in which ValuesInCache leaves a value's.
  static constexpr int kKeyRun = Dot::kDepth == 1 ? AnyCodec::kFloatRun : kLanes;
  static constexpr int kValueRun = Dot::kDepth == 2 ? 4 : kKeyRun;
  static constexpr ChannelOrder kKeyOrder = kDealtOrder<kKeyRun>;
  static constexpr ChannelOrder kValueOrder = kDealtOrder<kValueRun>;

  static void load_block(const std::byte* source, Vec* operands) {
    AnyCodec::load_block(Constant<Dot::kOperands>{}, source, operands);
  }
};

// Values as the B of a GEMM, read where they lie: word w holds key w, or the keys 2w and 2w + 1 interleaved.
template <class Loader>
struct ValuesInCache {
  static constexpr int kStepsAtOnce = 2;
  template <int Vectors>
  static constexpr int kPrefetchBytes = Vectors / 2 * Loader::kBlockBytes* Loader::Dot::kDepth* kDepthStep;

  template <int Vectors>
  void load_word(int64_t word, Vec (&operands)[Vectors]) const {
    unroll<Vectors / 2>([&](auto block) {
      const int64_t place = offset + block * Loader::kBlockBytes;
      if constexpr (Loader::Dot::kDepth == 1) {
        Loader::load_block(rows[word] + place, operands + 2 * block);
      } else {
        Vec keys[2];
        unroll<2>([&](auto key) { Loader::load_block(rows[2 * word + key] + place, keys + key); });
        const auto [first, second] = interleave_pairs(keys[0], keys[1]);
        operands[2 * block] = first;
        operands[2 * block + 1] = second;
      }
    });
  }

  const std::byte* const* rows;
  int64_t offset;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
