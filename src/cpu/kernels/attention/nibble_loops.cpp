// The decode path's GEMMs over 4-bit codes, on the byte dot product.
//
// B stays in nibbles, and is only transposed: each lane of a word of B has 8 codes along the depth, the even
// ones in the low halves of its bytes. A is 16-bit fixed point, split into two int8 *terms*, 256 * high +
// low, which have a sum each. The codes are multiplied as they are stored, with their offset, which is taken
// out at the end. All of that is exact.

#include "cpu/kernels/attention/decode_loops.h"
#include "cpu/schedule/attention.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

constexpr int kWordDepth = 8;
// Short sums hold a step's products: 16 of at most 15 * 128.
constexpr int kStepWords = kNibbleDepthStep / kWordDepth;
constexpr int kTerms = 2;
// For each word of B, a row of A has the even depths' terms and then the odd ones'.
constexpr int kTermWords = 2 * kTerms;
constexpr int64_t kTermsStride = detail::kMaxHeadSize / kWordDepth * kTermWords + kCacheLine / 4;
// 4 rows x 2 terms x 2 vectors are 16 sums.
constexpr int kTileVectors = kRegisters / 16;
constexpr uint32_t kLowHalves = 0x0f0f0f0f;

Vec pairs_of(uint32_t value) { return as<Vec>(Bits{} + value * 0x10001); }

// Both operands of a GEMM, in scratch memory.
struct NibbleGemm {
  NibbleGemm(float* scratch, int rows, int depth)
      : terms(scratch),
        b(scratch + kMaxDecodeRows * kTermsStride),
        rows(rows),
        words(static_cast<int>(round_up(depth, kNibbleDepthStep)) / kWordDepth) {}

  float* b_at(int64_t vector, int64_t word) const { return b + (vector * words + word) * kLanes; }

  float* terms;
  float* b;  // [vector][word]
  int rows;
  int words;
  int32_t offsets[kMaxDecodeRows];  // what the codes' offset adds to each row's products
};

// `depth` is whole blocks, and is padded with zeros to whole steps.
[[gnu::flatten]] void split_into_terms(Matrix a, int depth, NibbleGemm& gemm) {
  using Pairs = uint16_t __attribute__((vector_size(kVectorBytes)));
  constexpr auto kByteOfTerm = [](int i) { return i / 16 * 16 + i % 4 * 4 + i / 8 % 2 * 2 + 1 - i / 4 % 2; };
  const int64_t floats = int64_t{gemm.words} * kTermWords;
  for (int row = 0; row < gemm.rows; ++row) {
    float* terms = gemm.terms + row * kTermsStride;
    Ints offset{};
    int64_t done = 0;
    for (; 2 * done < depth; done += kLanes) {
      const Vec operands = load(a.row(row) + done);
      offset = dot_i16(operands, pairs_of(Int4Codes::kOffset), offset);
      // The low byte is read as signed, so the high one takes a carry where that is negative.
      const auto bytes = as<Bytes>((as<Pairs>(operands) + 0x80) ^ 0x80);
      store(terms + done, shuffle_bytes(bytes, bytes, kByteOfTerm));
    }
    for (; done < floats; done += kLanes) store(terms + done, Vec{});
    gemm.offsets[row] =
        as<Ints>(reduce(as<Vec>(offset), [](Vec x, Vec y) { return as<Vec>(as<Ints>(x) + as<Ints>(y)); }))[0];
  }
}

// Each key becomes a column. A chunk of a key is a step's words.
[[gnu::flatten]] void pack_keys(const std::byte* const* rows, int64_t offset, int vectors,
                                const NibbleGemm& packed) {
  const int64_t words = packed.words;
  float* target = packed.b;
  for (int vector = 0; vector < vectors; ++vector, rows += kLanes) {
    for (int64_t word = 0; word < words; word += kStepWords, target += kStepWords * kLanes) {
      Vec square[kStepWords];
      unroll<kStepWords>([&](auto key) { square[key] = load_chunks(rows + key, offset + 4 * word); });
      const auto [even01, odd01] = unzip<0>(square[0], square[1]);
      const auto [even23, odd23] = unzip<0>(square[2], square[3]);
      const auto [first, third] = unzip<1>(even01, even23);
      const auto [second, fourth] = unzip<1>(odd01, odd23);
      store(target, VecPair{first, second});
      store(target + kBlock, VecPair{third, fourth});
    }
  }
}

// Each channel becomes a column, a block's even channels in one vector and its odd ones in the next.
[[gnu::flatten]] void pack_values(const TileRows& values, int64_t offset, const NibbleGemm& packed) {
  const int64_t vector_floats = int64_t{packed.words} * kLanes;
  const int64_t end = offset + int64_t{values.blocks} * kLanes;
  const int64_t words = ceil_div(values.count, kWordDepth);  // any others have weights of 0
  for (int64_t word = 0; word < words; ++word) {
    const std::byte* keys[kWordDepth];
    unroll<kWordDepth>([&](auto key) { keys[key] = values.rows[word * kWordDepth + key]; });
    float* target = packed.b_at(0, word);
    for (int64_t at = offset; at < end; at += kLanes, target += 2 * vector_floats) {
      const Bits even = load_quads(keys[0] + at, keys[2] + at, keys[4] + at, keys[6] + at);
      const Bits odd = load_quads(keys[1] + at, keys[3] + at, keys[5] + at, keys[7] + at);
      store(target, (even & kLowHalves) | (odd << 4 & ~kLowHalves));
      store(target + vector_floats, (even >> 4 & kLowHalves) | (odd & ~kLowHalves));
    }
  }
}

// Multiplies `Rows` rows by the columns of `vectors`, `Vectors` at a time.
template <int Rows, int Vectors>
[[gnu::flatten, gnu::noinline]] void multiply_nibbles(const NibbleGemm& gemm, int64_t first_row,
                                                      Range vectors, const Target& whole,
                                                      Prefetcher& prefetcher) {
  const Target target = whole.at(first_row, 0);
  const int64_t vector_floats = int64_t{gemm.words} * kLanes;
  Prefetcher ahead = prefetcher;
  for (int64_t vector = vectors.begin; vector < vectors.end; vector += Vectors) {
    Ints totals[Rows][Vectors];
    unroll<Rows * Vectors>(
        [&](auto i) { totals[i / Vectors][i % Vectors] = Ints{} - gemm.offsets[first_row + i / Vectors]; });
    Ints sums[Rows][Vectors][kTerms] = {};
    const auto add_up_sums = [&] {
      unroll<Rows * Vectors>([&](auto i) {
        Ints& total = totals[i / Vectors][i % Vectors];
        auto& [high, low] = sums[i / Vectors][i % Vectors];
        if constexpr (kByteSumsAreShort) {
          total = dot_i16(as<Vec>(high), pairs_of(256), dot_i16(as<Vec>(low), pairs_of(1), total));
        } else {
          total += high * 256 + low;
        }
        high = low = Ints{};
      });
    };
    const float* a = gemm.terms + first_row * kTermsStride;
    const float* b = gemm.b_at(vector, 0);
    for (const float* end = b + vector_floats; b != end;) {
      ahead.step<kNibblePace * kStepWords * Vectors * kVectorBytes>();
#pragma GCC unroll 1
      for (int word = 0; word < kStepWords; ++word, a += kTermWords, b += kLanes) {
        unroll<2>([&](auto half) {
          Bits codes[Vectors];
          unroll<Vectors>([&](auto v) {
            codes[v] = in_register(load<Bits>(b + v * vector_floats) >> 4 * half & kLowHalves);
          });
          unroll<Rows * kTerms>([&](auto i) {
            const auto factor = load_factor(a + i / kTerms * kTermsStride + half * kTerms + i % kTerms);
            unroll<Vectors>([&](auto v) {
              Ints& sum = sums[i / kTerms][v][i % kTerms];
              sum = in_register(dot_bytes(factor, codes[v], sum));
            });
          });
        });
      }
      if (kByteSumsAreShort) add_up_sums();
    }
    if (!kByteSumsAreShort) add_up_sums();
    unroll<Rows * Vectors>([&](auto i) {
      float* place = target.matrix.row(i / Vectors) + (vector + i % Vectors) * kLanes;
      const Vec product = to_float(totals[i / Vectors][i % Vectors]);
      store(place,
            target.accumulate ? fma(product, splat(target.row_gains[i / Vectors]), load(place)) : product);
    });
  }
  prefetcher = ahead;
}

void multiply(const NibbleGemm& gemm, int vectors, const Target& target, Prefetcher& prefetcher) {
  const int in_tiles = vectors / kTileVectors * kTileVectors;
  for_row_tiles<kDecodeTileRows>(gemm.rows, [&](int64_t row, auto length, int tiles) {
    for (; tiles > 0; --tiles, row += length) {
      if (in_tiles > 0) multiply_nibbles<length, kTileVectors>(gemm, row, {0, in_tiles}, target, prefetcher);
      if (in_tiles < vectors) multiply_nibbles<length, 1>(gemm, row, {in_tiles, vectors}, target, prefetcher);
    }
  });
}

void qk(Matrix queries, int rows, const TileRows& keys, float* scores, float* scratch,
        Prefetcher& prefetcher) {
  NibbleGemm gemm(scratch, rows, keys.blocks * kBlock);
  const auto vectors = static_cast<int>(ceil_div(keys.count, kLanes));
  for (int64_t head = 0; head < keys.heads; ++head) {
    pack_keys(keys.rows, keys.offset + head * keys.head_stride, vectors, gemm);
    split_into_terms(queries.at(head * rows, 0), keys.blocks * kBlock, gemm);
    multiply(gemm, vectors, {Matrix{scores, kTileKeys}.at(head * rows, 0)}, prefetcher);
  }
}

void pv(float* weights, const float* gains, int rows, const TileRows& values, Matrix outputs, float* scratch,
        Prefetcher& prefetcher) {
  NibbleGemm gemm(scratch, rows, values.count);
  for (int64_t head = 0; head < values.heads; ++head) {
    pack_values(values, values.offset + head * values.head_stride, gemm);
    split_into_terms(Matrix{weights, kTileKeys}.at(head * rows, 0), gemm.words * kWordDepth, gemm);
    multiply(gemm, 2 * values.blocks, Target{outputs, true, gains}.at(head * rows, 0), prefetcher);
  }
}

}  // namespace

const DecodeLoops kNibbleLoops{qk, pv, kDealtOrder<kLanes>, kDealtOrder<1>, kTileKeys};

int64_t nibble_scratch_floats(int channels) {
  return kMaxDecodeRows * kTermsStride + kTileKeys * round_up(channels, kNibbleDepthStep) / kWordDepth;
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
