// The decode path's GEMMs over 4-bit codes, on the byte dot product.
//
// A head's tile of codes is shuffled in level 1, and stays in nibbles, so that each lane has a *quad* of
// codes: four along the depth. A is 16-bit fixed point, split into two int8 *terms*, 256 * high + low, which
// have a sum each. The codes are multiplied as they are stored, with their offset, which is taken out at the
// end. All of that is exact.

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
constexpr int64_t kTermsFloats = kMaxDecodeRows * kTermsStride;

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
    // A chunk is an octet, and becomes the even quad's high and low terms and then the odd quad's.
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

// Each key is a column, and each word of it an octet. B is [vector of keys][octet].
template <int Vectors>
struct KeyColumns {
  static constexpr int kVectors = Vectors;
  static constexpr bool kAccumulates = false;

  // Calls multiply(the index of a quad within the step, its codes for each vector of columns).
  template <class Multiply>
  [[gnu::always_inline]] void step(int64_t vector, int64_t first_octet, Multiply multiply) const {
    unroll<kStepOctets>([&](auto octet) __attribute__((always_inline)) {
      Bits bytes[Vectors];
      unroll<Vectors>([&](auto v) {
        bytes[v] = in_register(load<Bits>(words + ((vector + v) * octets + first_octet + octet) * kLanes));
      });
      unroll<2>([&](auto half) __attribute__((always_inline)) {
        Bits codes[Vectors];
        unroll<Vectors>([&](auto v) { codes[v] = codes_in<half>(bytes[v]); });
        multiply(2 * octet + half, codes);
      });
    });
  }

  const float* words;
  int64_t octets;
};

// Whole vectors of a key take the fewest instructions. What is left of it goes a chunk at a time.
[[gnu::flatten, gnu::noinline]] void shuffle_keys(const std::byte* const* rows, int64_t offset,
                                                  int64_t vectors, int64_t octets, float* target) {
  for (; vectors > 0; --vectors, rows += kLanes) {
    int64_t octet = 0;
    for (; octet + kLanes <= octets; octet += kLanes, target += kLanes * kLanes) {
      Vec square[kLanes];
      unroll<kLanes>([&](auto key) { square[key] = load(rows[key] + offset + 4 * octet); });
      transpose(square);
      unroll<kLanes>([&](auto i) { store(target + i * kLanes, square[i]); });
    }
    for (; kLanes > kStepOctets && octet < octets; octet += kStepOctets, target += kStepOctets * kLanes) {
      Vec keys[4];
      unroll<4>([&](auto key) { keys[key] = load_chunks(rows + key, offset + 4 * octet); });
      const VecPair first = unzip<0>(keys[0], keys[1]);
      const VecPair second = unzip<0>(keys[2], keys[3]);
      const VecPair even = unzip<1>(first.first, second.first);
      const VecPair odd = unzip<1>(first.second, second.second);
      store(target, VecPair{even.first, odd.first});
      store(target + kBlock, VecPair{even.second, odd.second});
    }
  }
}

// Each channel is a column, a block's even channels in one vector and its odd ones in the next. B is
// [block][quad of keys].
struct ValueColumns {
  static constexpr int kVectors = 2;
  static constexpr bool kAccumulates = true;
  static constexpr int64_t kBlockFloats = int64_t{kTileKeys} / 4 * kLanes;

  template <class Multiply>
  [[gnu::always_inline]] void step(int64_t vector, int64_t first_octet, Multiply multiply) const {
    const float* quads = words + (vector >> 1) * kBlockFloats + 2 * first_octet * kLanes;
    unroll<2 * kStepOctets>([&](auto quad) __attribute__((always_inline)) {
      const Bits bytes = in_register(load<Bits>(quads + quad * kLanes));
      const Bits codes[] = {codes_in<0>(bytes), codes_in<1>(bytes)};
      multiply(quad, codes);
    });
  }

  const float* words;
  int64_t octets;
};

// Octets past the last key are left as they are, since their weights are 0.
[[gnu::flatten, gnu::noinline]] void shuffle_values(const TileRows& values, int64_t offset, float* target) {
  const int64_t blocks = values.blocks;
  const int64_t quads = 2 * ceil_div(values.count, kOctet);
  for (int64_t quad = 0; quad < quads; ++quad, target += kLanes) {
    const std::byte* keys[4];
    unroll<4>([&](auto i) { keys[i] = values.rows[(quad >> 1) * kOctet + (quad & 1) + 2 * i]; });
    int64_t block = 0;
    for (; block + 4 <= blocks; block += 4) {
      Bytes x[4];
      unroll<4>(
          [&](auto i) { x[i] = spread_over_chunks<4>(load<Bytes>(keys[i] + offset + block * kLanes)); });
      unroll<2>([&](auto half) {
        const Bytes first = interleave<1, half>(x[0], x[1]);
        const Bytes second = interleave<1, half>(x[2], x[3]);
        float* place = target + (block + 2 * half) * ValueColumns::kBlockFloats;
        store(place, interleave<2, 0>(first, second));
        store(place + ValueColumns::kBlockFloats, interleave<2, 1>(first, second));
      });
    }
    for (; block < blocks; ++block) {
      const int64_t at = offset + block * kLanes;
      store(target + block * ValueColumns::kBlockFloats,
            load_quads(keys[0] + at, keys[1] + at, keys[2] + at, keys[3] + at));
    }
  }
}

// Multiplies `Rows` rows of A, from `first_row` on, by the columns of `vectors`.
template <int Rows, class Columns>
[[gnu::flatten, gnu::noinline]] void multiply_rows(const Terms& a, int64_t first_row, Columns columns,
                                                   Range vectors, const Target& whole,
                                                   Prefetcher& prefetcher) {
  constexpr int kVectors = Columns::kVectors;
  const Matrix target = whole.matrix.at(first_row, 0);
  Prefetcher ahead = prefetcher;
  for (int64_t vector = vectors.begin; vector < vectors.end; vector += kVectors) {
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
    for (int64_t octet = 0; octet < columns.octets;
         octet += kStepOctets, terms += kStepOctets * kOctetWords) {
      columns.step(
          vector, octet, [&](int64_t quad, const Bits* codes) __attribute__((always_inline)) {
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
      float* place = target.row(kRow) + (vector + i % kVectors) * kLanes;
      const Vec product = to_float(totals[i] - a.offsets[first_row + kRow]);
      store(place, Columns::kAccumulates ? fma(product, splat(whole.row_gains[first_row + kRow]), load(place))
                                         : product);
    });
  }
  prefetcher = ahead;
}

// The sums take half the registers.
template <class Columns>
void multiply(const Terms& a, int rows, Columns columns, Range vectors, const Target& target,
              Prefetcher& prefetcher) {
  constexpr int kTileRows = std::min(+kDecodeTileRows, kRegisters / 2 / kTerms / Columns::kVectors);
  if (vectors.empty()) return;
  for_row_tiles<kTileRows>(rows, [&](int64_t row, auto length, int tiles) {
    for (; tiles > 0; --tiles, row += length) {
      multiply_rows<length>(a, row, columns, vectors, target, prefetcher);
    }
  });
}

// The rows are in level 2 by now. This brings them into level 1 while the present head is multiplied.
void fetch_next_head(const TileRows& tile, int64_t head) {
  if (head + 1 == tile.heads) return;
  const int64_t offset = tile.offset + (head + 1) * tile.head_stride;
  for (int byte = 0; byte < tile.blocks * kLanes; byte += kCacheLine) {
    for (int key = 0; key < tile.count; key += 8)
      unroll<8>([&](auto i) { __builtin_prefetch(tile.rows[key + i] + offset + byte, 0, 3); });
  }
  asm volatile("");  // as in `prefetch`
}

int64_t octets_in(int depth) { return round_up(depth, kNibbleDepthStep) / kOctet; }

void qk(Matrix queries, int rows, const TileRows& keys, float* scores, float* scratch,
        Prefetcher& prefetcher) {
  constexpr int kWide = kRegisters / 16;
  const int64_t octets = octets_in(keys.blocks * kBlock);
  const int64_t vectors = ceil_div(keys.count, kLanes);
  const int64_t in_wide_tiles = vectors / kWide * kWide;
  float* b = scratch + kTermsFloats;
  for (int64_t head = 0; head < keys.heads; ++head) {
    const Terms terms(queries.at(head * rows, 0), rows, keys.blocks * kBlock, scratch);
    shuffle_keys(keys.rows, keys.offset + head * keys.head_stride, vectors, octets, b);
    fetch_next_head(keys, head);
    const Target target{Matrix{scores, kTileKeys}.at(head * rows, 0)};
    multiply(terms, rows, KeyColumns<kWide>{b, octets}, {0, in_wide_tiles}, target, prefetcher);
    multiply(terms, rows, KeyColumns<1>{b, octets}, {in_wide_tiles, vectors}, target, prefetcher);
  }
}

void pv(float* weights, const float* gains, int rows, const TileRows& values, Matrix outputs, float* scratch,
        Prefetcher& prefetcher) {
  float* b = scratch + kTermsFloats;
  for (int64_t head = 0; head < values.heads; ++head) {
    const Terms terms(Matrix{weights, kTileKeys}.at(head * rows, 0), rows, padded(values.count), scratch);
    shuffle_values(values, values.offset + head * values.head_stride, b);
    fetch_next_head(values, head);
    multiply(terms, rows, ValueColumns{b, octets_in(values.count)}, {0, 2 * int64_t{values.blocks}},
             Target{outputs.at(head * rows, 0), true, gains + head * rows}, prefetcher);
  }
}

}  // namespace

const DecodeLoops kNibbleLoops{qk, pv, kDealtOrder<kLanes>, kDealtOrder<1>, kTileKeys};

const int64_t kNibbleScratchFloats = kTermsFloats + kTileKeys * detail::kMaxHeadSize / kOctet;

}  // namespace attnkit::cpu::ATTNKIT_ISA
