// The matrix kernels have run only under emulation, so each process compares them with the vector kernels
// before it uses them. The operands are whole numbers whose sums are exact, so the results have to be equal.

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/gemm/registry.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Whole strips and a short one, and an odd number of blocks.
constexpr int kRows = 37;
constexpr int kChannels = 3 * 32;
constexpr int kWidth = 128;  // of every matrix here

using Floats = float[kRows * kWidth];

// A number from -largest to largest, which follows no pattern that a wrong layout would keep.
float number_at(uint32_t row, uint32_t column, int largest) {
  const uint32_t mixed = (row * 0x9e3779b1 + column) * (column + 2 * row + 0x85ebca6b);
  return static_cast<float>(static_cast<int>((mixed >> 12) % (2 * largest + 1)) - largest);
}

// Computes QK^T, or adds the PV product to what `result` holds, over a tile of made-up rows.
template <class Gemm, class AnyCodec>
void multiply_tile(bool is_pv, int largest, Floats& result) {
  alignas(kCacheLine) std::byte cache[kTileKeys][kChannels * 2];
  const std::byte* rows[kTileKeys];
  float row[kWidth] = {};
  for (int key = 0; key < kTileKeys; ++key) {
    for (int c = 0; c < kChannels; ++c) row[c] = number_at(kRows + key, c, 127);
    AnyCodec::encode(row, kChannels, cache[key], AnyCodec::kBlockBytes / kBlock);
    rows[key] = cache[key];
  }
  const TileRows tile{rows, 0, 0, 1, kTileKeys, kChannels / kBlock};
  alignas(kCacheLine) float packed[kTileKeys * kWidth / 2];
  const PackedB b =
      (is_pv ? Gemm::template pack_b_rows<AnyCodec> : Gemm::template pack_b_columns<AnyCodec>)(tile, packed);

  alignas(kCacheLine) Floats a;
  for (int r = 0; r < kRows; ++r) {
    for (int c = 0; c < kWidth; ++c) {
      row[c] = c < b.depth ? number_at(r, c, largest) : 0;
      result[r * kWidth + c] = static_cast<float>(r);
    }
    for (int c = 0; c < kWidth; c += kBlock)
      Gemm::pack_a_block(a + r * kWidth, c, load(row + c), load(row + c + kLanes));
  }
  [[maybe_unused]] const typename Gemm::ThreadSetup setup;
  Prefetcher idle;
  Gemm::multiply({a, kWidth}, kRows, b, {{result, kWidth}, is_pv}, idle);
  for (int r = 0; is_pv && r < kRows; ++r)
    Gemm::template kColumnOrder<AnyCodec>.undo(result + r * kWidth, kChannels);
}

template <Operands Kind, DType Stored>
bool kernels_agree(int largest) {
  using AnyCodec = Codec<*detail::encoding_of(Stored)>;
  alignas(kCacheLine) Floats results[2];
  for (const bool is_pv : {false, true}) {
    multiply_tile<MicroKernelFor<Kind>, AnyCodec>(is_pv, largest, results[0]);
    multiply_tile<VectorKernelFor<Kind>, AnyCodec>(is_pv, largest, results[1]);
    for (int i = 0; i < kRows * kWidth; ++i) {
      if (results[0][i] != results[1][i]) return false;
    }
  }
  return true;
}

}  // namespace

bool passes_self_check() {
  return kernels_agree<Operands::kBFloat16, DType::kBFloat16>(255) &&
         kernels_agree<Operands::kInt16, DType::kInt8>(1000) &&
         kernels_agree<Operands::kInt8, DType::kInt8>(127);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
