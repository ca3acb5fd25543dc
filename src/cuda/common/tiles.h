#pragma once

// Tiles of rows in shared memory, and how they are filled.

#include "cuda/common/codec.h"
#include "cuda/common/threads.h"

namespace attnkit::cuda {

// Rows of a tile, and the depth of a GEMM, come in multiples of this.
inline constexpr int kStep = 16;

constexpr int padded(int channels) { return (channels + kStep - 1) & -kStep; }

// An array in shared memory. The host lays them out, so that a kernel spends no register on where they lie.
template <class T>
struct Shared {
  int offset = 0;

  ATTNKIT_DEVICE T* data() const { return reinterpret_cast<T*>(ptx::shared_memory() + offset); }
  ATTNKIT_DEVICE T& operator[](int index) const { return data()[index]; }
  ATTNKIT_DEVICE T* operator->() const { return data(); }
};

template <class T>
struct Tile {
  int offset = 0;
  int pitch = 0;  // in elements

  ATTNKIT_DEVICE T* at(int row, int column = 0) const { return Shared<T>{from(row, column).offset}.data(); }
  constexpr Tile from(int row, int column = 0) const {
    return {offset + (row * pitch + column) * static_cast<int>(sizeof(T)), pitch};
  }
};

class SharedLayout {
 public:
  int bytes() const { return larger(most_, used_); }

  template <class T>
  Shared<T> array(int count) {
    const Shared<T> taken{used_};
    used_ += static_cast<int>(round_up(count * int64_t{sizeof(T)}, 16));
    return taken;
  }

  // Rows lie an odd number of 16 bytes apart, so that ldmatrix meets no bank conflict.
  template <class T>
  Tile<T> tile(int rows, int channels) {
    const int pitch = padded(channels) + 16 / static_cast<int>(sizeof(T));
    return {array<T>(rows * pitch).offset, pitch};
  }

  // What is taken next shares the memory of all that was taken from this offset on.
  void reuse_from(int offset) {
    most_ = bytes();
    used_ = offset;
  }

 private:
  int used_ = 0;
  int most_ = 0;
};

// Where a tensor's channels lie within a row.
struct RowLayout {
  Encoding encoding = Encoding::kFloat32;
  bool holds_codes = false;  // if not, its elements have the type of the tile that they are copied to
  int channels = 0;
  int group = 0;
  int64_t group_stride = 0;
  int64_t channel_stride = 0;
  bool in_vectors = false;  // whether every vector is dense, aligned and whole

  ATTNKIT_DEVICE int64_t offset(int channel) const {
    if (group == channels) return channel * channel_stride;
    return channel / group * group_stride + channel % group * channel_stride;
  }
};

// A *vector* is the elements that one thread copies at a time: 16 bytes of the tile.
template <class T>
inline constexpr int kVectorElements = 16 / sizeof(T);

// `paged.rows` must have stride 0 along any axis of channels.
template <class T>
RowLayout layout_of(const detail::PagedView& paged) {
  const detail::KvFormat format{detail::encoding_of(paged.rows.dtype).value()};
  auto spacing = reinterpret_cast<uintptr_t>(paged.rows.data) | static_cast<uintptr_t>(paged.group_stride);
  for (const int64_t stride : paged.rows.strides) spacing |= static_cast<uintptr_t>(stride);
  const bool in_vectors = paged.groups_are_dense() && paged.group % kVectorElements<T> == 0 &&
                          spacing % format.bytes(kVectorElements<T>) == 0;
  return {format.encoding,    format.quantized(),   paged.channels, paged.group,
          paged.group_stride, paged.channel_stride, in_vectors};
}

template <class T>
RowLayout layout_of_cache(detail::PagedView cache) {
  cache.rows.strides[3] = cache.rows.strides[4] = 0;
  return layout_of<T>(cache);
}

template <class T>
RowLayout layout_of(View view, int channel_axis, int channels) {
  const int64_t stride = view.strides[channel_axis];
  view.strides[channel_axis] = 0;
  return layout_of<T>({.rows = view, .channels = channels, .group = channels, .channel_stride = stride});
}

// The threads that fill a tile. Eight of them take a row, and so read 128 bytes side by side.
struct Team {
  static constexpr int kRowThreads = 8;
  int thread;
  int threads;

  ATTNKIT_DEVICE int first_row() const { return thread / kRowThreads; }
  ATTNKIT_DEVICE int row_step() const { return threads / kRowThreads; }
  ATTNKIT_DEVICE int first_vector() const { return thread % kRowThreads; }
};

// A *chunk* is some of a row's channels: a large head goes through shared memory chunk by chunk. In a tile,
// zeros pad it.
struct Chunk {
  int first;
  int width;

  static constexpr Chunk of(int channels, int index, int most) {
    return {index * most, smaller(channels - index * most, most)};
  }
};

// Calls body(the bits that one of the layout's values takes in global memory, as a Constant).
template <class T, class Body>
ATTNKIT_DEVICE void with_source_bits(const RowLayout& layout, Body body) {
  if (!layout.holds_codes) return body(Constant<int{8 * sizeof(T)}>{});
  if_quantized(layout.encoding, [&]<class AnyCodec>(AnyCodec) { body(Constant<AnyCodec::kBits>{}); });
}

// Starts to copy `rows` rows, and zeros for any whose address is null. They are in the tile after
// wait_for_copies and a barrier. Codes lie at the start of their vectors until expand_codes.
template <class T, class RowAt>
ATTNKIT_DEVICE void start_copy(Tile<T> tile, int rows, const RowLayout& layout, Chunk chunk, Team team,
                               RowAt row_at) {
  constexpr int kElements = kVectorElements<T>;
  constexpr int kStride = Team::kRowThreads * kElements;
  const bool is_plain = layout.in_vectors && layout.group == layout.channels && chunk.width % kStep == 0;
#pragma unroll 1
  for (int row = team.first_row(); row < rows; row += team.row_step()) {
    const std::byte* source = row_at(row);
    if (is_plain && source != nullptr) {
      with_source_bits<T>(layout, [&]<int Bits>(Constant<Bits>) {
        static_assert(Bits % 8 == 0, "these copies address each value by its byte");
        source += chunk.first * (Bits / 8);
#pragma unroll 1
        for (int c = team.first_vector() * kElements; c < chunk.width; c += kStride) {
          ptx::copy_async<kElements * Bits / 8>(tile.at(row, c), source + c * (Bits / 8));
        }
      });
      continue;
    }
#pragma unroll 1
    for (int c = team.first_vector() * kElements; c < padded(chunk.width); c += kStride) {
      T* vector = tile.at(row, c);
      const int count = source == nullptr ? 0 : smaller(chunk.width - c, kElements);
      if (count <= 0) {
        element<Words<4>>(vector) = {};
        continue;
      }
      with_source_bits<T>(layout, [&]<int Bits>(Constant<Bits>) {
        if (layout.in_vectors)
          return ptx::copy_async<kElements * Bits / 8>(vector, source + layout.offset(chunk.first + c));
        using Value = std::conditional_t<Bits == 8, std::byte, T>;
#pragma unroll 1
        for (int i = 0; i < kElements; ++i) {
          const std::byte* from = source + layout.offset(chunk.first + c + i);
          reinterpret_cast<Value*>(vector)[i] = i < count ? element<Value>(from) : Value{};
        }
      });
    }
  }
}

// A code stands for (code - zero) * scale.
struct Affine {
  float scale = 1;
  float zero = 0;
};

// The same for each of a chunk's padded channels.
struct ChannelAffine {
  Shared<float> scales;
  Shared<float> zeros;

  ChannelAffine() = default;
  ChannelAffine(SharedLayout& layout, int channels)
      : scales(layout.array<float>(padded(channels))), zeros(layout.array<float>(padded(channels))) {}

  ATTNKIT_DEVICE void fill(const detail::Cache& cache, int64_t head, Chunk chunk, bool scaled = true) const {
    static_assert(detail::kScalesArePerChannelOrToken);
    for (int c = thread_index(); c < padded(chunk.width); c += block_threads()) {
      const bool real = c < chunk.width;
      const int channel = chunk.first + c;
      scales[c] = !real                                        ? 0
                  : scaled && cache.format.scale_per_channel() ? number(cache.scale, head, channel)
                                                               : 1;
      zeros[c] = real && cache.format.zero_per_channel() ? number(cache.zero, head, channel) : 0;
    }
  }
};

// Each thread widens, in place, the vectors that it has copied and waited for. So a quantised cache needs
// neither a second buffer nor another barrier, and the GEMMs never learn of it.
template <class T, class AffineOf>
ATTNKIT_DEVICE void expand_codes(Encoding encoding, Tile<T> tile, int rows, Chunk chunk, Team team,
                                 const ChannelAffine* channels, bool has_zero, AffineOf affine_of_row) {
  if_quantized(encoding, [&]<class AnyCodec>(AnyCodec) {
    using Vector = Floats<kVectorElements<T>>;
#pragma unroll 1
    for (int c = team.first_vector() * kVectorElements<T>; c < padded(chunk.width);
         c += Team::kRowThreads * kVectorElements<T>) {
      Vector scales;
#pragma unroll
      for (int i = 0; i < kVectorElements<T>; ++i)
        scales.at[i] = channels != nullptr ? channels->scales[c + i] : 1;
#pragma unroll 1
      for (int row = team.first_row(); row < rows; row += team.row_step()) {
        Vector x = AnyCodec::template decode<kVectorElements<T>>(tile.at(row, c));
        const Affine own = affine_of_row(row);
        if (has_zero) {
#pragma unroll
          for (int i = 0; i < kVectorElements<T>; ++i) x.at[i] -= channels->zeros[c + i] + own.zero;
        }
#pragma unroll
        for (int i = 0; i < kVectorElements<T>; ++i) x.at[i] *= scales.at[i] * own.scale;
        x.template store<T>(tile.at(row, c));
      }
    }
  });
}

}  // namespace attnkit::cuda
