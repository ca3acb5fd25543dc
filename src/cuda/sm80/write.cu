// write_kv_cache and rope_quant_kvcache: a block for each token.

#include <bit>

#include "cuda/common/cache_rows.h"
#include "cuda/runtime/entry_points.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
// Of equal slots the last wins. Up to this many tokens, each block looks through the later ones, which spares
// a decode step two launches. Past it a hash table holds each slot's last token.
constexpr int64_t kMostTokensScanned = 1024;

struct Write {
  detail::WriteProblem p;
  Faults faults;
  unsigned* last_tokens;  // plus 1; 0 is free
  uint64_t table_mask;

  ATTNKIT_DEVICE uint64_t first_entry(int64_t slot) const {
    return static_cast<uint64_t>(slot) * 0x9e3779b97f4a7c15 >> 31 & table_mask;
  }

  // The whole block has to call it.
  ATTNKIT_DEVICE bool is_overwritten(int64_t token, int64_t slot) const {
    if (last_tokens == nullptr) {
      bool found = false;
      for (int64_t later = token + 1 + thread_index(); later < p.tokens; later += kThreads) {
        found = found || p.slots.integer(later) == slot;
      }
      return __syncthreads_or(found) != 0;
    }
    uint64_t entry = first_entry(slot);
    while (p.slots.integer(last_tokens[entry] - 1) != slot) entry = (entry + 1) & table_mask;
    return last_tokens[entry] != token + 1;
  }
};

__global__ void __launch_bounds__(kThreads) find_last_tokens(const __grid_constant__ Write w) {
  const int64_t token = grid_thread_index();
  const int64_t slot = token < w.p.tokens ? w.p.slots.integer(token) : -1;
  for (uint64_t entry = w.first_entry(slot); slot >= 0; entry = (entry + 1) & w.table_mask) {
    const unsigned holder = atomicCAS(&w.last_tokens[entry], 0U, static_cast<unsigned>(token + 1));
    if (holder != 0 && w.p.slots.integer(holder - 1) != slot) continue;
    if (holder != 0) atomicMax(&w.last_tokens[entry], static_cast<unsigned>(token + 1));
    return;
  }
}

// A thread reads all that it writes first, so the result may take the input's place.
ATTNKIT_DEVICE void rotate_heads(const detail::Rotation& r, const View& from, const View& to, int64_t token,
                                 int heads, int channels) {
  const int half = r.channels / 2;
  const int span = r.interleaved ? r.channels : half;
  const int rotated_runs = (span + kRun - 1) / kRun;
  const int runs = rotated_runs + (channels - r.channels + kRun - 1) / kRun;
  const Line cos{r.cos.at(token), r.cos.dtype, r.cos.strides[1], r.channels};
  const Line sin{r.sin.at(token), r.sin.dtype, r.sin.strides[1], r.channels};
  for (int index = thread_index(); index < heads * runs; index += kThreads) {
    const int run = index % runs;
    const Line source = line_of(from, token, index / runs, channels);
    const Line target = line_of(to, token, index / runs, channels);
    if (run >= rotated_runs) {
      const int c = r.channels + (run - rotated_runs) * kRun;
      source.run(c).copy_to(target.run(c));
      continue;
    }
    const int c = run * kRun;
    const auto turn = [&](int first, Floats<kRun> x, const Floats<kRun>& partners) {
      const Floats<kRun> cosines = cos.run(first, span - c).load();
      const Floats<kRun> sines = sin.run(first, span - c).load();
#pragma unroll
      for (int i = 0; i < kRun; ++i) x.at[i] = fmaf(x.at[i], cosines.at[i], partners.at[i] * sines.at[i]);
      target.run(first, span - c).store(x);
    };
    const Floats<kRun> x = source.run(c, span - c).load();
    const Floats<kRun> other = r.interleaved ? x : source.run(half + c, span - c).load();
    Floats<kRun> partners;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      partners.at[i] = !r.interleaved ? -other.at[i] : i % 2 == 0 ? -x.at[i ^ 1] : x.at[i ^ 1];
    turn(c, x, partners);
    if (!r.interleaved) turn(half + c, other, x);
  }
}

__global__ void __launch_bounds__(kThreads, 3) write_tokens(const __grid_constant__ Write w) {
  const detail::WriteProblem& p = w.p;
  const int64_t token = blockIdx.x;
  if (token == 0) {
    w.faults.check_quantization(p.keys.cache, p.heads);
    w.faults.check_quantization(p.values.cache, p.heads);
  }
  if (p.rotation) {
    const detail::Rotation& r = *p.rotation;
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      const bool keys = part == 1;
      rotate_heads(r, keys ? p.keys.rows : r.query, keys ? r.key_out : r.query_out, token,
                   static_cast<int>(keys ? p.heads : r.query_heads), p.keys.cache.channels);
    }
    __syncthreads();
  }
  const int64_t slot = p.slots.integer(token);
  if (slot >= p.slot_count()) return w.faults.report(Fault::kSlot, token, slot);
  if (slot < 0 || w.is_overwritten(token, slot)) return;

  // A warp takes either keys or values, as all its lanes go through store_row together.
  constexpr int kWarpRows = kWarp / kRowLanes;
  const int64_t key_steps = ceil_div(p.heads, kWarpRows);
  for (int64_t step = warp_index(); step < key_steps * (p.values.rows ? 2 : 1); step += kThreads / kWarp) {
    const bool keys = step < key_steps;
    const int64_t head = (keys ? step : step - key_steps) * kWarpRows + lane_index() / kRowLanes;
    const detail::CacheWrite& write = keys ? p.keys : p.values;
    const View& rows = keys && p.rotation ? p.rotation->key_out : write.rows;
    store_row(write.cache, head < p.heads ? slot : -1, head,
              line_of(rows, token, head, write.cache.channels));
  }
}

}  // namespace

template <>
void launch(const detail::WriteProblem& p, Launcher& launcher) {
  Write write{p, launcher.faults(), nullptr, 0};
  if (p.tokens > kMostTokensScanned) {
    const uint64_t entries = std::bit_ceil(static_cast<uint64_t>(2 * p.tokens));
    write.last_tokens = launcher.allocate<unsigned>(static_cast<int64_t>(entries));
    write.table_mask = entries - 1;
    launcher.clear(write.last_tokens, entries * sizeof(unsigned));
    launcher.launch(find_last_tokens, ceil_div(p.tokens, kThreads), kThreads, 0, write);
  }
  launcher.launch(write_tokens, p.tokens, kThreads, 0, write);
}

}  // namespace attnkit::cuda
