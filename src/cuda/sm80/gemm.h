#pragma once

// One warp's GEMMs. 16-bit operands go to the tensor cores; fp32 ones take plain multiply-adds into
// the same layout, so that no kernel knows the difference.

#include "cuda/common/tiles.h"

namespace attnkit::cuda {

// 16 M rows by 8 N columns, spread over a warp as mma.m16n8k16 has them. A lane has a part of 2 M rows, its
// *slots*, and the four lanes of a quad have the whole of them.
template <int M, int N>
struct Sums {
  static constexpr int kSlots = 2 * M;
  static constexpr int kQuad = 4;
  static constexpr int kLaneColumns = 2 * N;  // the elements that a lane has in each slot

  float at[M][N][4] = {};

  static ATTNKIT_DEVICE int row_of(int slot) { return 8 * slot + lane_index() / kQuad; }
  static ATTNKIT_DEVICE int column_of(int i) { return i / 2 * 8 + lane_index() % kQuad * 2 + i % 2; }
  ATTNKIT_DEVICE float& element(int slot, int i) { return at[slot / 2][i / 2][slot % 2 * 2 + i % 2]; }
  static ATTNKIT_DEVICE bool leads_quad() { return lane_index() % kQuad == 0; }

  // Calls visit(slot, column, element, the other's element).
  template <class Visit>
  ATTNKIT_DEVICE void for_each_pair(Sums& other, Visit visit) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) visit(slot, column_of(i), element(slot, i), other.element(slot, i));
    }
  }

  template <class Visit>
  ATTNKIT_DEVICE void for_each(Visit visit) {
    for_each_pair(*this, [&](int slot, int column, float& x, float&) { visit(slot, column, x); });
  }

  template <class T>
  ATTNKIT_DEVICE void store(Tile<T> tile, int columns = 8 * N) {
    for_each([&](int slot, int column, float x) {
      if (column < columns) *tile.at(row_of(slot), column) = narrow<T>(x);
    });
  }
};

// Sums that are rounded to 16 bits, as the first operand of a later GEMM. Any 16 columns of a result are
// already laid out as the tensor cores take an operand.
template <class T, int M, int N>
struct Rounded {
  uint32_t steps[(N + 1) / 2][M][4];

  ATTNKIT_DEVICE explicit Rounded(const Sums<M, N>& sums) : steps{} {
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int slot = 0; slot < 2 * M; ++slot) {
        const float* pair = &sums.at[slot / 2][n][slot % 2 * 2];
        steps[n / 2][slot / 2][n % 2 * 2 + slot % 2] = ptx::pack(T{}, pair[0], pair[1]);
      }
    }
  }

  ATTNKIT_DEVICE void store(Tile<T> tile) const {
#pragma unroll
    for (int slot = 0; slot < 2 * M; ++slot) {
      T* own = tile.at(Sums<M, N>::row_of(slot), Sums<M, N>::column_of(0));
#pragma unroll
      for (int n = 0; n < N; ++n)
        element<uint32_t>(own + 8 * n) = steps[n / 2][slot / 2][n % 2 * 2 + slot % 2];
    }
  }

  // The sum of each slot's whole row. A product with ones takes far fewer instructions than widening would.
  ATTNKIT_DEVICE Floats<2 * M> row_sums() const {
    const uint32_t ones = ptx::pack(T{}, 1, 1);
    Floats<2 * M> sums;
#pragma unroll
    for (int m = 0; m < M; ++m) {
      float product[4] = {};
#pragma unroll
      for (const auto& step : steps) ptx::mma(T{}, product, step[m], ones, ones);
      sums.at[2 * m] = product[0];
      sums.at[2 * m + 1] = product[2];
    }
    return sums;
  }
};

namespace gemm_steps {

// Each adds the product over kStep of the depth. `ByRows` says that b's rows are the result's columns.

template <bool ByRows, int M, int N>
ATTNKIT_DEVICE void add(Sums<M, N>& sums, Tile<float> a, Tile<float> b, int columns) {
  float rows[2 * M][kStep];
#pragma unroll
  for (int i = 0; i < 2 * M * kStep; ++i)
    rows[i / kStep][i % kStep] = *a.at(sums.row_of(i / kStep), i % kStep);
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) {
    if (i / 2 * 8 >= columns) break;
    const int column = sums.column_of(i);
    float parts[2 * M] = {};  // summed apart, which lessens the rounding error of a long product
#pragma unroll
    for (int k = 0; k < kStep; ++k) {
      const float x = ByRows ? *b.at(column, k) : *b.at(k, column);
#pragma unroll
      for (int slot = 0; slot < 2 * M; ++slot) parts[slot] = fmaf(rows[slot][k], x, parts[slot]);
    }
#pragma unroll
    for (int slot = 0; slot < 2 * M; ++slot) sums.element(slot, i) += parts[slot];
  }
}

template <bool ByRows, class T, int M, int N>
ATTNKIT_DEVICE void add_fragments(Sums<M, N>& sums, const uint32_t (&a)[M][4], Tile<T> b, int columns) {
  // The lane's own place is found first, so that each column's distance from it is a constant in the load.
  const int lane = lane_index();
  const T* own = ByRows ? b.at(lane % 8 + (N > 1 ? lane / 16 * 8 : 0), lane / 8 % 2 * 8)
                        : b.at(lane % 16, lane / 16 * 8);
#pragma unroll
  for (int n = 0; n < N; n += 2) {
    if (8 * n >= columns) break;
    uint32_t pair[4];
    ptx::load_matrices<!ByRows>(pair, own + 8 * n * (ByRows ? b.pitch : 1));
#pragma unroll
    for (int m = 0; m < M; ++m) {
      ptx::mma(T{}, sums.at[m][n], a[m], pair[0], pair[1]);
      if constexpr (N > 1) ptx::mma(T{}, sums.at[m][n + 1], a[m], pair[2], pair[3]);
    }
  }
}

template <bool ByRows, class T, int M, int N>
requires(sizeof(T) == 2) ATTNKIT_DEVICE void add(Sums<M, N>& sums, Tile<T> a, Tile<T> b, int columns) {
  uint32_t fragments[M][4];
#pragma unroll
  for (int m = 0; m < M; ++m) {
    ptx::load_matrices<false>(fragments[m], a.at(16 * m + lane_index() % 16, lane_index() / 16 * 8));
  }
  add_fragments<ByRows>(sums, fragments, b, columns);
}

// The full width gets code of its own, with no branch to keep a load from running ahead of the products.
template <class T, int Full, class Body>
ATTNKIT_DEVICE void with_columns(int columns, Body body) {
  if constexpr (!kIsFloat32<T>) {
    if (columns == Full) return body(Full);
  }
  body(columns);
}

}  // namespace gemm_steps

// QK^T. sums += a b^T: the dot products of a's rows with b's, over `channels`.
template <class T, int M, int N>
ATTNKIT_DEVICE void add_qk(Sums<M, N>& sums, Tile<T> a, Tile<T> b, int channels) {
#pragma unroll(kIsFloat32 <T> || M > 1 ? 1 : 2)
  for (int k = 0; k < channels; k += kStep) gemm_steps::add<true>(sums, a.from(0, k), b.from(0, k), 8 * N);
}

// The PV product. sums += weights x rows, over `count` rows and their first `columns` padded columns.
template <class T, int M, int N>
ATTNKIT_DEVICE void add_pv(Sums<M, N>& sums, Tile<T> weights, Tile<T> rows, int count, int columns) {
  gemm_steps::with_columns<T, 8 * N>(columns, [&](int width) {
#pragma unroll(kIsFloat32 <T> ? 1 : 4)
    for (int k = 0; k < count; k += kStep) {
      gemm_steps::add<false>(sums, weights.from(0, k), rows.from(k), width);
    }
  });
}

// The same with weights that are in registers.
template <class T, int M, int N, int K>
ATTNKIT_DEVICE void add_pv(Sums<M, N>& sums, const Rounded<T, M, K>& weights, Tile<T> rows, int columns) {
  gemm_steps::with_columns<T, 8 * N>(columns, [&](int width) {
#pragma unroll
    for (int k = 0; k < K; k += 2)
      gemm_steps::add_fragments<false>(sums, weights.steps[k / 2], rows.from(8 * k), width);
  });
}

// The same with weights that are an earlier GEMM's result. fp32 passes them through `spare`, the warp's own.
template <class T, int M, int N, int K>
ATTNKIT_DEVICE void add_pv(Sums<M, N>& sums, Sums<M, K>& weights, Tile<T> rows, int columns, Tile<T> spare) {
  if constexpr (kIsFloat32<T>) {
    __syncwarp();
    weights.store(spare);
    __syncwarp();
    add_pv(sums, spare, rows, 8 * K, columns);
  } else {
    add_pv(sums, Rounded<T, M, K>(weights), rows, columns);
  }
}

}  // namespace attnkit::cuda
