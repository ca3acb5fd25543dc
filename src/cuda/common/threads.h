#pragma once

// What threads work out together.

#include <concepts>

#include "cuda/common/numbers.h"

namespace attnkit::cuda {

inline constexpr int kWarp = 32;

using ptx::thread_number;

ATTNKIT_DEVICE int thread_index() { return static_cast<int>(thread_number()); }
ATTNKIT_DEVICE int block_threads() { return static_cast<int>(ptx::block_threads()); }
ATTNKIT_DEVICE int lane_index() { return static_cast<int>(thread_number() % kWarp); }
ATTNKIT_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarp); }
// For the addresses that every turn of a hot loop uses, which are worth their registers.
ATTNKIT_DEVICE unsigned lasting_thread_number() { return threadIdx.x; }
ATTNKIT_DEVICE int64_t grid_thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Reduces over each aligned group of `Lanes` lanes, all of which get the result. The whole warp has to call
// it.
template <int Lanes, class T, class Combine>
ATTNKIT_DEVICE T combine_lanes(T x, Combine combine) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    x = combine(x, __shfl_xor_sync(~0U, x, distance));
  return x;
}

template <int Lanes, class T>
ATTNKIT_DEVICE T sum_of_lanes(T x) {
  return combine_lanes<Lanes>(x, [](T a, T b) { return a + b; });
}

template <int Lanes>
ATTNKIT_DEVICE float max_of_lanes(float x) {
  return combine_lanes<Lanes>(x, [](float a, float b) { return fmaxf(a, b); });
}

ATTNKIT_DEVICE bool any_lane(bool flag) { return __ballot_sync(~0U, flag) != 0; }

template <class T>
struct PrefixSum {
  T before;  // of the threads before this one
  T total;
};

// Scans over the whole block. `scratch` is shared, with an element for each warp.
template <class T>
ATTNKIT_DEVICE PrefixSum<T> prefix_sum(T x, T* scratch) {
  T through = x;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T earlier = __shfl_up_sync(~0U, through, distance);
    if (lane_index() >= distance) through += earlier;
  }
  if (lane_index() == kWarp - 1) scratch[warp_index()] = through;
  __syncthreads();
  PrefixSum<T> sum{through - x, 0};
  for (int warp = 0; warp < block_threads() / kWarp; ++warp) {
    if (warp < warp_index()) sum.before += scratch[warp];
    sum.total += scratch[warp];
  }
  __syncthreads();
  return sum;
}

// One block sets starts[i], for i up to and with `count`, to the sum of the sizes before i.
template <class Size>
ATTNKIT_DEVICE void find_starts(int64_t count, int64_t* starts, int64_t* scratch, Size size_of_entry) {
  int64_t done = 0;
  for (int64_t first = 0; first <= count; first += block_threads()) {
    const int64_t i = first + thread_index();
    const PrefixSum<int64_t> sum = prefix_sum<int64_t>(i < count ? size_of_entry(i) : 0, scratch);
    if (i <= count) starts[i] = done + sum.before;
    done += sum.total;
  }
  __syncthreads();
}

// Returns the entry whose range, from start_of(i) up to start_of(i + 1), holds x.
template <std::invocable<int64_t> StartOf>
ATTNKIT_DEVICE int64_t entry_holding(int64_t x, StartOf start_of, int64_t count) {
  int64_t low = 0;
  for (int64_t high = count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    if (start_of(middle) <= x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

ATTNKIT_DEVICE int64_t entry_holding(int64_t x, const int64_t* starts, int64_t count) {
  return entry_holding(
      x, [&](int64_t i) { return starts[i]; }, count);
}

// The same for a whole warp, in a fifth of the dependent loads.
ATTNKIT_DEVICE int64_t entry_holding_by_warp(int64_t x, const int64_t* starts, int64_t count) {
  int64_t low = 0;
  for (int64_t high = count; high - low > 1;) {
    const int64_t step = ceil_div(high - low, kWarp);
    const int64_t probe = low + lane_index() * step;
    low += (__popc(__ballot_sync(~0U, probe < high && starts[probe] <= x)) - 1) * step;
    high = smaller(low + step, high);
  }
  return low;
}

// Takes the fastest axis off a flat index.
ATTNKIT_DEVICE int64_t peel(int64_t& index, int64_t size) {
  const int64_t rest = index / size;
  const int64_t digit = index - rest * size;
  index = rest;
  return digit;
}

}  // namespace attnkit::cuda
