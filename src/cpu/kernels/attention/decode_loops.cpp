#include "cpu/kernels/attention/decode_loops.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// A subtile is cut again, into strips, if that is cheap: 8 rows cannot overflow a set of level 1.
template <class Dot>
constexpr int kStripKeys = std::max(+kLanes, 8 * Dot::kDepth);

// Multiplies `Keys` keys along their channels, and folds each row's sums into one vector.
template <class Loader, int Rows, int Keys>
void dot_keys(Matrix queries, const std::byte* const* rows, int64_t offset, int blocks,
              typename Loader::Dot::Sum* folded, int64_t folded_stride, Prefetcher& ahead) {
  using Dot = typename Loader::Dot;
  typename Dot::Sum sums[Rows][Keys] = {};
  const std::byte* keys[Keys];
  unroll<Keys>([&](auto key) { keys[key] = rows[key]; });
  const auto add_block = [&] {
    unroll<Loader::kVectors>([&](auto v) {
      Vec operands[Keys][Loader::kVectors];
      unroll<Keys>([&](auto key) { Loader::load_block(keys[key] + offset, operands[key]); });
      unroll<Rows>([&](auto row) {
        const Vec query = in_register(load(queries.row(row) + v * kLanes));
        unroll<Keys>([&](auto key) {
          sums[row][key] = in_register(Dot::multiply_add(query, operands[key][v], sums[row][key]));
        });
      });
    });
    offset += Loader::kBlockBytes;
    queries.data += Loader::kVectors * kLanes;
  };
  // A step consumes at least what the prefetcher asks for.
  constexpr int kBlocksAStep = std::clamp<int>(Prefetcher::kLeastBytes / (Keys * Loader::kBlockBytes), 1, 4);
  for (; blocks >= kBlocksAStep; blocks -= kBlocksAStep) {
    ahead.step<kBlocksAStep * Keys * Loader::kBlockBytes>();
    unroll<kBlocksAStep>([&](auto) { add_block(); });
  }
  for (; kBlocksAStep > 1 && blocks > 0; --blocks) {
    ahead.step<Keys * Loader::kBlockBytes>();
    add_block();
  }
  unroll<Rows>([&](auto row) { folded[row * folded_stride] = fold_sums<Keys>(sums[row]); });
}

// Folding the sums of kLanes keys into one vector takes three instructions a score, where summing each
// vector alone would take eight.
template <class Loader, int Rows>
[[gnu::flatten, gnu::noinline]] void qk_rows(Matrix queries, int64_t head_rows, const TileRows& subtile,
                                             float* scores, Prefetcher& prefetcher) {
  using Dot = typename Loader::Dot;
  constexpr int kKeys = 4 * Rows + 8 <= kRegisters ? 4 : 2;
  constexpr int kGroups = kLanes / kKeys;
  const TileRows keys = subtile;
  Prefetcher ahead = prefetcher;
  for (int strip = 0; strip < keys.count; strip += kStripKeys<Dot>) {
    for (int64_t head = 0; head < keys.heads; ++head) {
      for (int64_t first = strip; first < strip + kStripKeys<Dot>; first += kLanes) {
        typename Dot::Sum folded[Rows][kGroups];
#pragma GCC unroll 1
        for (int64_t group = 0; group < kGroups; ++group) {
          dot_keys<Loader, Rows, kKeys>(queries.at(head * head_rows, 0), keys.rows + first + group * kKeys,
                                        keys.offset + head * keys.head_stride, keys.blocks, &folded[0][group],
                                        kGroups, ahead);
        }
        unroll<Rows>([&](auto row) {
          store(scores + (head * head_rows + row) * kTileKeys + first,
                Dot::as_float(fold_sums<kGroups, __builtin_ctz(kKeys)>(folded[row])));
        });
      }
    }
  }
  prefetcher = ahead;
}

template <class Loader>
void qk(Matrix queries, int rows, const TileRows& keys, float* scores, float* /*scratch*/,
        Prefetcher& prefetcher) {
  for_row_tiles<kDecodeTileRows>(rows, [&](int64_t row, auto length, int tiles) {
    for (; tiles > 0; --tiles, row += length) {
      qk_rows<Loader, length>(queries.at(row, 0), rows, keys, scores + row * kTileKeys, prefetcher);
    }
  });
}

template <class Loader, int Rows>
[[gnu::flatten, gnu::noinline]] void pv_rows(float* weights, const float* gains, int64_t head_rows,
                                             const TileRows& subtile, Matrix outputs,
                                             Prefetcher& prefetcher) {
  using Dot = typename Loader::Dot;
  constexpr int kWide = 4 * Rows + 7 <= kRegisters ? 4 : 2;
  constexpr int kWords = kStripKeys<Dot> / Dot::kDepth;
  const TileRows values = subtile;
  Prefetcher ahead = prefetcher;
  for (int strip = 0; strip < values.count; strip += kStripKeys<Dot>) {
    for (int64_t head = 0; head < values.heads; ++head) {
      const int64_t row = head * head_rows;
      const Matrix a = Matrix{weights, kTileKeys}.at(row, strip / Dot::kDepth);
      ValuesInCache<Loader> b{values.rows + strip, values.offset + head * values.head_stride};
      Target target{outputs.at(row, 0), true, gains + row};
      int blocks = values.blocks;
      for (; blocks >= kWide / 2; blocks -= kWide / 2) {
        multiply_tile<Dot, Rows, kWide>(a, b, kWords, target, ahead);
        b.offset += kWide / 2 * Loader::kBlockBytes;
        target.matrix.data += kWide * kLanes;
      }
      if (kWide > 2 && blocks > 0) multiply_tile<Dot, Rows, 2>(a, b, kWords, target, ahead);
    }
  }
  prefetcher = ahead;
}

template <class Loader>
void pv(float* weights, const float* gains, int rows, const TileRows& values, Matrix outputs,
        float* /*scratch*/, Prefetcher& prefetcher) {
  for_row_tiles<kDecodeTileRows>(rows, [&](int64_t row, auto length, int tiles) {
    for (; tiles > 0; --tiles, row += length) {
      pv_rows<Loader, length>(weights + row * kTileKeys, gains + row, rows, values, outputs.at(row, 0),
                              prefetcher);
    }
  });
}

template <class Loader>
constexpr DecodeLoops kLoops{qk<Loader>, pv<Loader>, Loader::kKeyOrder, Loader::kValueOrder};

}  // namespace

const DecodeLoops& decode_loops_for(Operands operands, Encoding encoding) {
  if (detail::values_per_element(encoding) == 2) return kNibbleLoops;
  return *with_operands_and_codec<const DecodeLoops*>(
      operands, encoding, []<Operands Kind, class AnyCodec>(Constant<Kind>, AnyCodec) {
        return &kLoops<BlockLoader<typename VectorKernelFor<Kind>::Dot, AnyCodec>>;
      });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
