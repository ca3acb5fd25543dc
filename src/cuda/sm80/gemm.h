#pragma once

// One warp's GEMMs. 16-bit operands go to the tensor cores; fp32 ones take plain multiply-adds into
// the same layout, so that no kernel knows the difference.

#include "cuda/common/tiles.h"

namespace attnkit::cuda {

// Numbers that are spread over threads. A lane has a part of some rows, its *slots*, and `RowLanes` lanes
// side by side have the whole of them, in pairs of columns.
template <int Slots, int LaneColumns, int RowLanes>
struct Spread {
  static constexpr int kSlots = Slots;
  static constexpr int kLaneColumns = LaneColumns;
  static constexpr int kRowLanes = RowLanes;

  float at[Slots][LaneColumns] = {};

  // A lane's element i lies this many columns past its first.
  static constexpr int steps_to(int i) { return i / 2 * 2 * RowLanes + i % 2; }
  static ATTNKIT_DEVICE int first_column() { return lane_index() % RowLanes * 2; }
  static ATTNKIT_DEVICE int column_of(int i) { return first_column() + steps_to(i); }

  // Calls visit(slot, i, element).
  template <class Visit>
  ATTNKIT_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
#pragma unroll
      for (int i = 0; i < LaneColumns; ++i) visit(slot, i, at[slot][i]);
    }
  }

  // Replaces the numbers of a slot whose column's bit is not set.
  ATTNKIT_DEVICE void keep_columns(int slot, uint64_t columns, float otherwise) {
    const uint64_t own = columns >> first_column();
#pragma unroll
    for (int i = 0; i < LaneColumns; ++i)
      at[slot][i] = (own >> steps_to(i) & 1) != 0 ? at[slot][i] : otherwise;
  }

  // Whether every number of the whole warp is -inf.
  ATTNKIT_DEVICE bool are_all_hidden() {
    bool any_visible = false;
    for_each([&](int, int, float x) { any_visible |= x != -INFINITY; });
    return !any_lane(any_visible);
  }

  // `row` is the start of the slot's row in shared memory.
  template <class T>
  ATTNKIT_DEVICE void store_slot(int slot, T* row, int columns = LaneColumns * RowLanes) const {
#pragma unroll
    for (int i = 0; i < LaneColumns; i += 2) {
      if (steps_to(i) < columns)
        Floats<2>{at[slot][i], at[slot][i + 1]}.template store<T>(row + column_of(i));
    }
  }

  ATTNKIT_DEVICE void add_to_slot(int slot, const float* row) {
#pragma unroll
    for (int i = 0; i < LaneColumns; i += 2) {
      const Floats<2> pair = Floats<2>::load<float>(row + column_of(i));
      at[slot][i] += pair.at[0];
      at[slot][i + 1] += pair.at[1];
    }
  }
};

inline constexpr int kQuad = 4;

// 16 M rows by 8 N columns, spread over a warp as mma.m16n8k16 has them.
template <int M, int N>
struct Sums : Spread<2 * M, 2 * N, kQuad> {
  static ATTNKIT_DEVICE int row_of(int slot) { return 8 * slot + lane_index() / kQuad; }

  template <class T>
  ATTNKIT_DEVICE void store(Tile<T> tile, int columns = 8 * N) const {
#pragma unroll
    for (int slot = 0; slot < 2 * M; ++slot) this->store_slot(slot, tile.at(row_of(slot)), columns);
  }

  // Adds a b to the 16 x 8 sums at (m, n).
  template <class T>
  ATTNKIT_DEVICE void add_product(int m, int n, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    float* upper = &this->at[2 * m][2 * n];
    float* lower = &this->at[2 * m + 1][2 * n];
    float c[4] = {upper[0], upper[1], lower[0], lower[1]};
    ptx::mma(T{}, c, a, b0, b1);
    upper[0] = c[0];
    upper[1] = c[1];
    lower[0] = c[2];
    lower[1] = c[3];
  }
};

// Sums that are rounded to 16 bits, as the first operand of a later GEMM. Any 16 columns of a result are
// already laid out as the tensor cores take an operand.
template <class T, int M, int N>
struct Rounded {
  uint32_t steps[N / 2][M][4];

  Rounded() = default;
  ATTNKIT_DEVICE explicit Rounded(const Sums<M, N>& sums) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int slot = 0; slot < 2 * M; ++slot) {
        const float* pair = &sums.at[slot][2 * n];
        steps[n / 2][slot / 2][n % 2 * 2 + slot % 2] = ptx::pack(T{}, pair[0], pair[1]);
      }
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

// Each `add` takes one step of the depth. `ByRows` says that b's rows are the result's columns.

// With a longer step, a's part would not fit the registers of Floyd attention's large blocks.
inline constexpr int kFloatStep = kStep / 2;

template <bool ByRows, int M, int N>
ATTNKIT_DEVICE void add(Sums<M, N>& sums, Tile<float> a, Tile<float> b, int columns) {
  float rows[2 * M][kFloatStep];
#pragma unroll
  for (int i = 0; i < 2 * M * kFloatStep; ++i)
    rows[i / kFloatStep][i % kFloatStep] = *a.at(sums.row_of(i / kFloatStep), i % kFloatStep);
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) {
    if (i / 2 * 8 >= columns) break;
    const int column = sums.column_of(i);
    float parts[2 * M] = {};  // summed apart, which lessens the rounding error of a long product
#pragma unroll
    for (int k = 0; k < kFloatStep; ++k) {
      const float x = ByRows ? *b.at(column, k) : *b.at(k, column);
#pragma unroll
      for (int slot = 0; slot < 2 * M; ++slot) parts[slot] = fmaf(rows[slot][k], x, parts[slot]);
    }
#pragma unroll
    for (int slot = 0; slot < 2 * M; ++slot) sums.at[slot][i] += parts[slot];
  }
}

// A 16-bit tile, as this lane hands it to ldmatrix.
struct Fragments {
  ptx::SharedAddress own;
  int pitch;  // in bytes

  // For 16 rows of the first operand, or transposed for 16 columns of the second.
  template <class T>
  static ATTNKIT_DEVICE Fragments by_columns(Tile<T> tile) {
    const int lane = static_cast<int>(lasting_thread_number() % kWarp);
    return {ptx::address_of(tile.at(lane % 16, lane / 16 * 8)), tile.pitch_bytes()};
  }

  // For the second operand, whose `Rows` rows are the result's columns.
  template <int Rows, class T>
  static ATTNKIT_DEVICE Fragments by_rows(Tile<T> tile) {
    const int lane = static_cast<int>(lasting_thread_number() % kWarp);
    return {ptx::address_of(tile.at(lane % 8 + (Rows > 8 ? lane / 16 * 8 : 0), lane / 8 % 2 * 8)),
            tile.pitch_bytes()};
  }

  template <bool Transposed = false>
  ATTNKIT_DEVICE void load(uint32_t (&to)[4], int row, int column) const {
    ptx::load_matrices<Transposed>(to, own + (row * pitch + 2 * column));
  }

  template <int M>
  ATTNKIT_DEVICE void load_step(uint32_t (&to)[M][4], int k) const {
#pragma unroll
    for (int m = 0; m < M; ++m) load(to[m], kStep * m, k);
  }
};

template <bool ByRows, class T, int M, int N>
ATTNKIT_DEVICE void add(Sums<M, N>& sums, const uint32_t (&a)[M][4], Fragments b, int k, int columns) {
#pragma unroll
  for (int n = 0; n < N; n += 2) {
    if (8 * n >= columns) break;
    uint32_t pair[4];
    b.load<!ByRows>(pair, ByRows ? 8 * n : k, ByRows ? k : 8 * n);
#pragma unroll
    for (int m = 0; m < M; ++m) {
      sums.template add_product<T>(m, n, a[m], pair[0], pair[1]);
      if constexpr (N > 1) sums.template add_product<T>(m, n + 1, a[m], pair[2], pair[3]);
    }
  }
}

// The whole product of two tiles, over a constant `Depth` or else over `depth`.
template <bool ByRows, int Depth, class T, int M, int N>
ATTNKIT_DEVICE void add_tiles(Sums<M, N>& sums, Tile<T> a, Tile<T> b, int depth, int columns) {
  const int end = Depth != kAnyWidth ? Depth : depth;
  if constexpr (kIsFloat32<T>) {
#pragma unroll 1
    for (int k = 0; k < end; k += kFloatStep)
      add<ByRows>(sums, a.from(0, k), ByRows ? b.from(0, k) : b.from(k), columns);
  } else {
    const Fragments first = Fragments::by_columns(a);
    const Fragments second = ByRows ? Fragments::by_rows<8 * N>(b) : Fragments::by_columns(b);
#pragma unroll(Depth != kAnyWidth ? Depth / kStep : 2)
    for (int k = 0; k < end; k += kStep) {
      uint32_t step[M][4];
      first.load_step(step, k);
      add<ByRows, T>(sums, step, second, k, columns);
    }
  }
}

}  // namespace gemm_steps

// QK^T. sums += a b^T: the dot products of a's rows with b's, over a fixed kernel's `Depth` or else
// `channels`.
template <int Depth, class T, int M, int N>
ATTNKIT_DEVICE void add_qk(Sums<M, N>& sums, Tile<T> a, Tile<T> b, int channels) {
  gemm_steps::add_tiles<true, Depth>(sums, a, b, channels, 8 * N);
}

// The first operand of a PV product, with `Count` columns, in shared memory.
template <class T, int Count>
struct StoredWeights {
  Tile<T> tile;
};

// The PV product. sums += weights x rows, for the rows' first `columns` padded columns.
template <class T, int M, int N, int Count>
ATTNKIT_DEVICE void add_pv(Sums<M, N>& sums, StoredWeights<T, Count> weights, Tile<T> rows, int columns) {
  gemm_steps::add_tiles<false, Count>(sums, weights.tile, rows, Count, columns);
}

template <class T, int M, int N, int K>
ATTNKIT_DEVICE void add_pv(Sums<M, N>& sums, const Rounded<T, M, K>& weights, Tile<T> rows, int columns) {
  const auto second = gemm_steps::Fragments::by_columns(rows);
#pragma unroll
  for (int k = 0; k < 8 * K; k += kStep)
    gemm_steps::add<false, T>(sums, weights.steps[k / kStep], second, k, columns);
}

// Makes one GEMM's result the weights of the next. fp32 passes them through `spare`, the warp's own.
template <class T, int M, int N>
ATTNKIT_DEVICE auto as_weights(const Sums<M, N>& sums, Tile<T> spare) {
  if constexpr (kIsFloat32<T>) {
    __syncwarp();
    sums.store(spare);
    __syncwarp();
    return StoredWeights<T, 8 * N>{spare};
  } else {
    return Rounded<T, M, N>(sums);
  }
}

// The same for the transpose of 16 x 16 sums.
template <class T>
ATTNKIT_DEVICE auto as_transposed_weights(Sums<1, 2>& sums, Tile<T> spare) {
  if constexpr (kIsFloat32<T>) {
    __syncwarp();
    sums.for_each([&](int slot, int i, float x) { *spare.at(sums.column_of(i), sums.row_of(slot)) = x; });
    __syncwarp();
    return StoredWeights<T, kStep>{spare};
  } else {
    const Rounded<T, 1, 2> rounded(sums);
    Rounded<T, 1, 2> transposed;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      transposed.steps[0][0][i] = ptx::transpose(rounded.steps[0][0][i % 2 * 2 + i / 2]);
    return transposed;
  }
}

}  // namespace attnkit::cuda
