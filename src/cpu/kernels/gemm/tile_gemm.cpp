#include "cpu/kernels/gemm/tile_gemm.h"

#include "cpu/kernels/formats/rows.h"
#include "cpu/kernels/gemm/tile_io.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Whether each row is dense, and has whole blocks.
bool is_whole(const TileView& tile) {
  return tile.channel_stride == size_of(tile.dtype) && tile.channels % kBlock == 0;
}

}  // namespace

TileGemm::TileGemm(DType dtype, int most_channels, Arena& arena)
    : TileFetcher(arena),
      dtype_(dtype),
      operands_(operands_for(dtype)),
      packers_(packers_for(operands_, *detail::encoding_of(dtype))),
      staging_(arena.take<std::byte>(kTileKeys * padded(most_channels) * size_of(dtype))),
      // A holds rows of queries, or of weights.
      packed_a_(arena.take<float>(kTileKeys * with_gemm([&](auto gemm) {
                                    return gemm.a_words(std::max(padded(most_channels), +kTileKeys));
                                  }))),
      packed_b_(arena.take<float>(packed_floats(most_channels))) {}

int64_t TileGemm::packed_floats(int channels) const {
  return with_gemm([&](auto gemm) {
    return std::max(gemm.b_words(padded(channels), kTileKeys), gemm.b_words(kTileKeys, padded(channels)));
  });
}

TileRows TileGemm::locate(const TileView& tile) {
  const int size = size_of(dtype_);
  const std::byte* first = tile.data;
  int64_t stride = tile.row_stride;
  if (!is_whole(tile)) {
    first = staging_;
    stride = int64_t{padded(tile.channels)} * size;
    for (int r = 0; r < tile.rows; ++r) {
      // The padding lies in the last block, which is one vector of 16-bit elements or two of floats.
      std::byte* end = staging_ + (r + 1) * stride;
      store(end - kBlock * size, Vec{});
      store(end - kVectorBytes, Vec{});
      copy_elements(tile.row(r), tile.channel_stride, staging_ + r * stride, size, size, tile.channels);
    }
  }
  const TileRows rows{table_, 0, 0, 1, tile.rows, padded(tile.channels) / kBlock};
  for (int r = 0; r < rows.count; ++r) table_[r] = first + r * stride;
  for (int r = rows.count; r < rows.lanes_read(); ++r) table_[r] = first;
  return rows;
}

PackedB TileGemm::pack_transposed(const TileView& keys, float* memory) {
  const PackedB packed = packers_.b_columns(locate(keys), memory != nullptr ? memory : packed_b_);
  return packers_.depth_order.is_natural ? packed.first_rows(keys.channels) : packed;
}

PackedB TileGemm::pack(const TileView& values, float* memory) {
  const PackedB packed = packers_.b_rows(locate(values), memory != nullptr ? memory : packed_b_);
  return packers_.column_order.is_natural ? packed.first_columns(values.channels) : packed;
}

void TileGemm::qk(const TileView& rows, const PackedB& keys, const Target& scores) {
  // Dense rows of the micro-kernel's own operands are a packed A as they lie.
  const bool holds_operands =
      dtype_ == (operands_ == Operands::kBFloat16 ? DType::kBFloat16 : DType::kFloat32) &&
      with_gemm([&](auto gemm) { return gemm.kOperands == operands_; });
  const bool in_place = holds_operands && is_whole(rows) && rows.row_stride % 4 == 0;
  const Matrix a = in_place ? Matrix{reinterpret_cast<float*>(rows.data), rows.row_stride / 4}
                            : packers_.a_rows(locate(rows), packed_a_);
  with_gemm([&](auto gemm) { gemm.multiply(a, rows.rows, keys, scores, prefetcher()); });
}

void TileGemm::pv(Matrix weights, int rows, const PackedB& values, const Target& sums) {
  pv_packed(with_gemm([&](auto gemm) { return gemm.pack_a(weights, rows, values.depth, packed_a_); }), rows,
            values, sums);
}

void TileGemm::pv_packed(Matrix weights, int rows, const PackedB& values, const Target& sums) {
  if (values.depth == 0 && !sums.accumulate) clear(sums.matrix, rows, values.columns);
  with_gemm([&](auto gemm) { gemm.multiply(weights, rows, values, sums, prefetcher()); });
}

void TileGemm::pv_transposed(Matrix weights, int keys, const TileView& rows, const Target& sums) {
  if (rows.rows == 0 && !sums.accumulate) clear(sums.matrix, keys, rows.channels);
  const PackedB b = pack(rows);
  with_gemm([&](auto gemm) {
    gemm.multiply_transposed(gemm.pack_a_transposed(weights, rows.rows, keys, packed_a_), keys, b, sums,
                             prefetcher());
  });
}

void TileGemm::write_sums(Matrix sums, const TileView& target) const {
  for (int r = 0; !packers_.column_order.is_natural && r < target.rows; ++r) {
    packers_.column_order.undo(sums.row(r), target.channels);
  }
  store_tile(sums, target);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
