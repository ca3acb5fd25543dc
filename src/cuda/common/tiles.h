#pragma once

// Arrays and tiles of rows in shared memory.

#include "cuda/common/threads.h"

namespace attnkit::cuda {

// Rows of a tile, and the depth of a GEMM, come in multiples of this.
inline constexpr int kStep = 16;

constexpr int padded(int channels) { return (channels + kStep - 1) & -kStep; }

// A kernel is *fixed* if the width of its tiles is a constant. It serves every head up to that size, padded
// with zeros. The *general* kernel comes from the same source, with this in place of a width.
inline constexpr int kAnyWidth = 0;

// A *vector* is what one thread copies at a time.
inline constexpr int kVectorBytes = 16;
template <class T>
inline constexpr int kVectorElements = kVectorBytes / sizeof(T);

// An array in shared memory. The host or the compiler lays them out, so that a kernel spends no register on
// where they lie.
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
  ATTNKIT_DEVICE std::byte* bytes(int row) const { return reinterpret_cast<std::byte*>(at(row)); }
  constexpr Tile from(int row, int column = 0) const {
    return {offset + (row * pitch + column) * static_cast<int>(sizeof(T)), pitch};
  }
  constexpr int pitch_bytes() const { return pitch * static_cast<int>(sizeof(T)); }
  constexpr Tile moved(int bytes) const { return {offset + bytes, pitch}; }
};

class SharedLayout {
 public:
  constexpr explicit SharedLayout(int taken_bytes = 0) : used_(taken_bytes) {}

  constexpr int bytes() const { return larger(most_, used_); }

  template <class T>
  constexpr Shared<T> array(int count) {
    const Shared<T> taken{used_};
    used_ += static_cast<int>(round_up(count * int64_t{sizeof(T)}, kVectorBytes));
    return taken;
  }

  // By default rows lie an odd number of vectors apart, so that ldmatrix meets no bank conflict.
  template <class T>
  constexpr Tile<T> tile(int rows, int channels, int gap = kVectorElements<T>) {
    const int pitch = padded(channels) + gap;
    return {array<T>(rows * pitch).offset, pitch};
  }

  // What is taken next shares the memory of all that was taken from this offset on.
  constexpr void reuse_from(int offset) {
    most_ = bytes();
    used_ = offset;
  }

 private:
  int used_ = 0;
  int most_ = 0;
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

}  // namespace attnkit::cuda
