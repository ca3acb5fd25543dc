#pragma once

// Tiles of rows in shared memory, and how they are filled.

#include "cuda/common/threads.h"

namespace attnkit::cuda {

// Rows of a tile, and the depth of a product, come in multiples of this.
inline constexpr int kStep = 16;

constexpr int padded(int channels) { return (channels + kStep - 1) / kStep * kStep; }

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
  int size = 0;  // of an element
  int channels = 0;
  int group = 0;
  int64_t group_stride = 0;
  int64_t channel_stride = 0;
  bool in_vectors = false;  // every piece is dense, aligned and whole

  ATTNKIT_DEVICE int64_t offset(int channel) const {
    if (group == channels) return channel * channel_stride;
    return channel / group * group_stride + channel % group * channel_stride;
  }
};

// The elements that one thread copies at a time: 16 bytes of the tile.
template <class T>
inline constexpr int kPiece = 16 / sizeof(T);

// `rows` has no stride for the channels.
template <class T>
RowLayout layout_of(const detail::PagedView& paged) {
  const int size = size_of(paged.rows.dtype);
  auto spacing = reinterpret_cast<uintptr_t>(paged.rows.data) | static_cast<uintptr_t>(paged.group_stride);
  for (const int64_t stride : paged.rows.strides) spacing |= static_cast<uintptr_t>(stride);
  const bool in_vectors =
      paged.channel_stride == size && paged.group % kPiece<T> == 0 && spacing % (kPiece<T> * size) == 0;
  return {size, paged.channels, paged.group, paged.group_stride, paged.channel_stride, in_vectors};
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
  ATTNKIT_DEVICE int first_piece() const { return thread % kRowThreads; }
};

// Some of a row's channels. In a tile, zeros pad them.
struct Slab {
  int first;
  int width;

  static constexpr Slab of(int channels, int index, int most) {
    return {index * most, smaller(channels - index * most, most)};
  }
};

// Starts to copy `rows` rows, and zeros for any whose address is null. They are in the tile after
// wait_for_copies and a barrier. int8 codes lie at the start of their pieces until expand_codes.
template <class T, class RowAt>
ATTNKIT_DEVICE void start_copy(Tile<T> tile, int rows, const RowLayout& layout, Slab slab, Team team,
                               RowAt row_at) {
  constexpr int kStride = Team::kRowThreads * kPiece<T>;
  const bool is_plain = layout.in_vectors && layout.group == layout.channels && slab.width % kStep == 0;
#pragma unroll 1
  for (int row = team.first_row(); row < rows; row += team.row_step()) {
    const std::byte* source = row_at(row);
    if (is_plain && source != nullptr) {
      source += slab.first * layout.size;
      const int first = team.first_piece() * kPiece<T>;
      if (layout.size == 1) {
#pragma unroll 1
        for (int c = first; c < slab.width; c += kStride)
          ptx::copy_async<kPiece<T>>(tile.at(row, c), source + c);
      } else {
#pragma unroll 1
        for (int c = first; c < slab.width; c += kStride)
          ptx::copy_async<16>(tile.at(row, c), source + c * sizeof(T));
      }
      continue;
    }
#pragma unroll 1
    for (int c = team.first_piece() * kPiece<T>; c < padded(slab.width); c += kStride) {
      T* piece = tile.at(row, c);
      const int count = source == nullptr ? 0 : smaller(slab.width - c, kPiece<T>);
      if (count <= 0) {
        element<Words<4>>(piece) = {};
        continue;
      }
      if (layout.in_vectors) {
        const std::byte* from = source + layout.offset(slab.first + c);
        layout.size == 1 ? ptx::copy_async<kPiece<T>>(piece, from) : ptx::copy_async<16>(piece, from);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < kPiece<T>; ++i) {
        const std::byte* from = source + layout.offset(slab.first + c + i);
        if (layout.size == 1) {
          reinterpret_cast<std::byte*>(piece)[i] = i < count ? *from : std::byte{};
        } else {
          piece[i] = i < count ? element<T>(from) : T{};
        }
      }
    }
  }
}

// What a code stands for is (code - zero) * scale.
struct Affine {
  float scale = 1;
  float zero = 0;
};

// The same for each of a slab's padded channels.
struct ChannelAffine {
  Shared<float> scales;
  Shared<float> zeros;

  ChannelAffine() = default;
  ChannelAffine(SharedLayout& layout, int channels)
      : scales(layout.array<float>(padded(channels))), zeros(layout.array<float>(padded(channels))) {}

  ATTNKIT_DEVICE void fill(const detail::Cache& cache, int64_t head, Slab slab, bool scaled = true) const {
    for (int c = thread_index(); c < padded(slab.width); c += block_threads()) {
      const bool real = c < slab.width;
      const int channel = slab.first + c;
      scales[c] = !real                                 ? 0
                  : scaled && cache.scale.per_channel() ? number(cache.scale.values, head, channel)
                                                        : 1;
      zeros[c] = real && cache.zero.per_channel() ? number(cache.zero.values, head, channel) : 0;
    }
  }
};

// Each thread widens, in place, the pieces that it has copied and waited for. So an int8 cache needs neither
// a second buffer nor another barrier, and the products never learn of it.
template <class T, class AffineOf>
ATTNKIT_DEVICE void expand_codes(Tile<T> tile, int rows, Slab slab, Team team, const ChannelAffine* channels,
                                 bool has_zero, AffineOf affine_of_row) {
  using Piece = Floats<kPiece<T>>;
#pragma unroll 1
  for (int c = team.first_piece() * kPiece<T>; c < padded(slab.width); c += Team::kRowThreads * kPiece<T>) {
    Piece scales;
#pragma unroll
    for (int i = 0; i < kPiece<T>; ++i) scales.at[i] = channels != nullptr ? channels->scales[c + i] : 1;
#pragma unroll 1
    for (int row = team.first_row(); row < rows; row += team.row_step()) {
      Piece x = Piece::template load<int8_t>(tile.at(row, c));
      const Affine own = affine_of_row(row);
      if (has_zero) {
#pragma unroll
        for (int i = 0; i < kPiece<T>; ++i) x.at[i] -= channels->zeros[c + i] + own.zero;
      }
#pragma unroll
      for (int i = 0; i < kPiece<T>; ++i) x.at[i] *= scales.at[i] * own.scale;
      x.template store<T>(tile.at(row, c));
    }
  }
}

}  // namespace attnkit::cuda
