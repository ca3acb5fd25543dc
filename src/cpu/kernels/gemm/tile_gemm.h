#pragma once

// The training operators work tile by tile: up to 64 rows of a tensor against up to 64 keys.

#include "cpu/kernels/gemm/registry.h"
#include "cpu/kernels/gemm/tile_fetcher.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// The GEMMs of one tile, on the micro-kernel that suits its dtype. Scores and weights are floats, in matrices
// with room for kTileKeys columns and for their rows rounded up to kRowStep. Sums have padded rows, whose
// channels are in the micro-kernel's order until `write_sums`.
class TileGemm : public TileFetcher {
 public:
  static constexpr int kRowStep = std::max(
      {8, MicroKernelFor<Operands::kFloat32>::kTile.depth, MicroKernelFor<Operands::kBFloat16>::kTile.depth});

  TileGemm(DType dtype, int most_channels, Arena& arena);
  TileGemm(const TileGemm&) = delete;
  TileGemm& operator=(const TileGemm&) = delete;

  Operands operands() const { return operands_; }

  // Returns body(the micro-kernel).
  template <class Body>
  decltype(auto) with_gemm(Body body) const {
    return with_training_kernel(operands_, body);
  }

  // Runs `work`, which may multiply, with the thread set up for the micro-kernel.
  template <class Work>
  void set_up_and_run(Work work) const {
    with_gemm([&]<class Gemm>(Gemm) {
      [[maybe_unused]] const typename Gemm::ThreadSetup setup;
      work();
    });
  }

  // The floats of memory that a tile with this many channels takes, packed either way.
  int64_t packed_floats(int channels) const;
  // These pack the B of `qk` and of `pv`. Without `memory`, it lasts until the next packing or
  // `pv_transposed`.
  PackedB pack_transposed(const TileView& keys, float* memory = nullptr);
  PackedB pack(const TileView& values, float* memory = nullptr);

  // scores[r][k] (+)= rows[r] . keys[k]
  void qk(const TileView& rows, const PackedB& keys, const Target& scores);
  // sums[r] (+)= the sum over k of weights[r][k] * values[k]
  void pv(Matrix weights, int rows, const PackedB& values, const Target& sums);
  // The same for weights that are packed already.
  void pv_packed(Matrix weights, int rows, const PackedB& values, const Target& sums);
  // sums[k] (+)= the sum over r of weights[r][k] * rows[r]
  void pv_transposed(Matrix weights, int keys, const TileView& rows, const Target& sums);

  // Stores the sums in the target's dtype. Permutes `sums` in place.
  void write_sums(Matrix sums, const TileView& target) const;

 private:
  // Returns the tile's rows in place if they are dense whole blocks, and otherwise a padded copy.
  TileRows locate(const TileView& tile);

  DType dtype_;
  Operands operands_;
  const Packers& packers_;
  std::byte* staging_;
  float* packed_a_;
  float* packed_b_;
  const std::byte* table_[kTileKeys];
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
