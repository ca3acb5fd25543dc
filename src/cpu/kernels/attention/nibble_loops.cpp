// The decode path's GEMMs over 4-bit codes, on the byte dot product.
//
// B is read where it lies. Shuffles put a *quad* of codes, four along the depth, in each lane; they take
// other ports than the products. A is 16-bit fixed point, split into two int8 *terms*, 256 * high + low,
// which have a sum each. The codes are multiplied as they are stored, with their offset, which is taken out
// at the end. All of that is exact.

#include "cpu/kernels/attention/decode_loops.h"
#include "cpu/schedule/attention.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Of each 8 along the depth, one quad has the even ones and the next has the odd ones, as a key's bytes do.
constexpr int kOctet = 8;
// Short sums hold a step's products, which are 16 of at most 15 * 128.
constexpr int kStepOctets = kNibbleDepthStep / kOctet;
constexpr int kTerms = 2;
constexpr int kOctetWords = 2 * kTerms;  // of a row of A
constexpr int64_t kTermsStride = detail::kMaxHeadSize / kOctet * kOctetWords + kCacheLine / 4;

Vec pairs_of(uint32_t value) { return as<Vec>(Bits{} + value * 0x10001); }

// The codes in the low or the high halves of the bytes.
template <int Half>
Bits codes_in(Bits bytes) {
  return in_register(bytes >> 4 * Half & 0x0f0f0f0f);
}

// The A of a GEMM.
struct Terms {
  // `depth` is whole blocks, and is padded with zeros to whole steps.
  [[gnu::flatten]] Terms(Matrix fixed_point, int rows, int depth, float* scratch) : words(scratch) {
    constexpr auto kByteOfTerm = [](int i) {
      return i / 16 * 16 + i % 4 * 4 + i / 8 % 2 * 2 + 1 - i / 4 % 2;
    };
    for (int row = 0; row < rows; ++row) {
      float* terms = words + row * kTermsStride;
      Ints offset{};
      int64_t word = 0;
      for (; 2 * word < depth; word += kLanes) {
        const Vec operands = load(fixed_point.row(row) + word);
        offset = dot_i16(operands, pairs_of(Int4Codes::kOffset), offset);
        // The low byte is read as signed, so the high one takes a carry where that is negative.
        const auto bytes = as<Bytes>((as<BytePairs>(operands) + 0x80) ^ 0x80);
        store(terms + word, shuffle_bytes(bytes, bytes, kByteOfTerm));
      }
      for (; 2 * word % kNibbleDepthStep != 0; word += kLanes) store(terms + word, Vec{});
      const auto add = [](Vec x, Vec y) { return as<Vec>(as<Ints>(x) + as<Ints>(y)); };
      offsets[row] = as<Ints>(reduce(as<Vec>(offset), add))[0];
    }
  }

  float* words;
  int32_t offsets[kMaxDecodeRows];  // what the codes' offset adds to each row's products
};

// A source of B calls multiply(the index of a quad within the step, its codes for each vector of columns).

// Each key is a column, and a chunk of it is a step.
template <int Vectors>
struct KeyColumns {
  static constexpr int kVectors = Vectors;

  KeyColumns at(int64_t vector) const { return {rows + vector * kLanes, offset}; }

  template <class Multiply>
  [[gnu::always_inline]] void step(int64_t octet, Multiply multiply) const {
    Vec octets[Vectors][kStepOctets];
    unroll<Vectors>([&](auto v) {
      Vec keys[4];
      unroll<4>(
          [&](auto key) { keys[key] = load_chunks(rows + v * kLanes + key, offset + octet * kOctet / 2); });
      const VecPair first = unzip<0>(keys[0], keys[1]);
      const VecPair second = unzip<0>(keys[2], keys[3]);
      const VecPair even = unzip<1>(first.first, second.first);
      const VecPair odd = unzip<1>(first.second, second.second);
      octets[v][0] = even.first;
      octets[v][1] = odd.first;
      octets[v][2] = even.second;
      octets[v][3] = odd.second;
    });
    unroll<2 * kStepOctets>([&](auto quad) __attribute__((always_inline)) {
      Bits codes[Vectors];
      unroll<Vectors>([&](auto v) { codes[v] = codes_in<quad % 2>(as<Bits>(octets[v][quad / 2])); });
      multiply(quad, codes);
    });
  }

  const std::byte* const* rows;
  int64_t offset;
};

// Each channel is a column, a block's even channels in one vector and its odd ones in the next.
struct ValueColumns {
  static constexpr int kVectors = 2;

  ValueColumns at(int64_t vector) const { return {rows, offset + vector / 2 * kLanes}; }

  template <class Multiply>
  [[gnu::always_inline]] void step(int64_t octet, Multiply multiply) const {
    const std::byte* const* keys = rows + octet * kOctet;
    unroll<2 * kStepOctets>([&](auto quad) __attribute__((always_inline)) {
      const auto of_key = [&](int key) { return keys[quad / 2 * kOctet + quad % 2 + 2 * key] + offset; };
      const Bits bytes = load_quads(of_key(0), of_key(1), of_key(2), of_key(3));
      const Bits codes[] = {codes_in<0>(bytes), codes_in<1>(bytes)};
      multiply(quad, codes);
    });
  }

  const std::byte* const* rows;
  int64_t offset;
};

// Multiplies `Rows` rows of A, from `first_row` on, by the columns of `vectors`.
template <int Rows, class Columns>
[[gnu::flatten, gnu::noinline]] void multiply_rows(const Terms& a, int64_t first_row, Columns all,
                                                   int64_t octets, Range vectors, const Target& whole,
                                                   Prefetcher& prefetcher) {
  constexpr int kVectors = Columns::kVectors;
  const Target target = whole.at(first_row, 0);
  Prefetcher ahead = prefetcher;
  for (int64_t vector = vectors.begin; vector < vectors.end; vector += kVectors) {
    const Columns columns = all.at(vector);
    Ints sums[Rows * kVectors][kTerms];
    Ints totals[Rows * kVectors];
    unroll<Rows * kVectors>([&](auto i) { totals[i] = sums[i][0] = sums[i][1] = Ints{}; });
    const auto add_up_sums = [&] {
      unroll<Rows * kVectors>([&](auto i) {
        Ints& high = sums[i][0];
        Ints& low = sums[i][1];
        totals[i] = kByteSumsAreShort
                        ? dot_i16(as<Vec>(high), pairs_of(256), dot_i16(as<Vec>(low), pairs_of(1), totals[i]))
                        : high * 256 + low;
        high = low = Ints{};
      });
    };
    const float* terms = a.words + first_row * kTermsStride;
    for (int64_t octet = 0; octet < octets; octet += kStepOctets, terms += kStepOctets * kOctetWords) {
      columns.step(
          octet, [&](int64_t quad, const Bits* codes) __attribute__((always_inline)) {
            // Two quads of a vector are one vector of bytes.
            if (quad % (8 / kVectors) == 0) ahead.step<4 * kVectorBytes>();
            unroll<Rows * kTerms>([&](auto i) {
              const auto factor = load_factor(terms + i / kTerms * kTermsStride + quad * kTerms + i % kTerms);
              unroll<kVectors>([&](auto v) {
                Ints& sum = sums[i / kTerms * kVectors + v][i % kTerms];
                sum = in_register(dot_bytes(factor, codes[v], sum));
              });
            });
          });
      if (kByteSumsAreShort) add_up_sums();
    }
    if (!kByteSumsAreShort) add_up_sums();
    unroll<Rows * kVectors>([&](auto i) {
      constexpr int kRow = i / kVectors;
      float* place = target.matrix.row(kRow) + (vector + i % kVectors) * kLanes;
      const Vec product = to_float(totals[i] - a.offsets[first_row + kRow]);
      constexpr bool kAccumulates = std::is_same_v<Columns, ValueColumns>;
      store(place, kAccumulates ? fma(product, splat(target.row_gains[kRow]), load(place)) : product);
    });
  }
  prefetcher = ahead;
}

// The sums take half the registers.
template <class Columns>
void multiply(const Terms& a, int rows, Columns columns, int depth, Range vectors, const Target& target,
              Prefetcher& prefetcher) {
  constexpr int kTileRows = std::min(+kDecodeTileRows, kRegisters / 2 / kTerms / Columns::kVectors);
  if (vectors.empty()) return;
  for_row_tiles<kTileRows>(rows, [&](int64_t row, auto length, int tiles) {
    for (; tiles > 0; --tiles, row += length) {
      multiply_rows<length>(a, row, columns, ceil_div(depth, kOctet), vectors, target, prefetcher);
    }
  });
}

void qk(Matrix queries, int rows, const TileRows& keys, float* scores, float* scratch,
        Prefetcher& prefetcher) {
  constexpr int kWide = kRegisters / 16;
  const int depth = keys.blocks * kBlock;
  const int64_t vectors = ceil_div(keys.count, kLanes);
  const int64_t in_wide_tiles = vectors / kWide * kWide;
  for (int64_t head = 0; head < keys.heads; ++head) {
    const Terms terms(queries.at(head * rows, 0), rows, depth, scratch);
    const int64_t offset = keys.offset + head * keys.head_stride;
    const Target target{Matrix{scores, kTileKeys}.at(head * rows, 0)};
    multiply(terms, rows, KeyColumns<kWide>{keys.rows, offset}, depth, {0, in_wide_tiles}, target,
             prefetcher);
    multiply(terms, rows, KeyColumns<1>{keys.rows, offset}, depth, {in_wide_tiles, vectors}, target,
             prefetcher);
  }
}

void pv(float* weights, const float* gains, int rows, const TileRows& values, Matrix outputs, float* scratch,
        Prefetcher& prefetcher) {
  for (int64_t head = 0; head < values.heads; ++head) {
    const Terms terms(Matrix{weights, kTileKeys}.at(head * rows, 0), rows, padded(values.count), scratch);
    multiply(terms, rows, ValueColumns{values.rows, values.offset + head * values.head_stride}, values.count,
             {0, 2 * int64_t{values.blocks}}, Target{outputs, true, gains}.at(head * rows, 0), prefetcher);
  }
}

}  // namespace

const DecodeLoops kNibbleLoops{qk, pv, kDealtOrder<kLanes>, kDealtOrder<1>, kTileKeys};

const int64_t kNibbleScratchFloats = kMaxDecodeRows * kTermsStride;

}  // namespace attnkit::cpu::ATTNKIT_ISA
