// write_kv_cache and rope_quant_kvcache: a block for each token. A second kernel writes the caches that have
// scales for each page.

#include <bit>

#include "cuda/common/page_writer.h"
#include "cuda/runtime/entry_points.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPageThreads = 128;
// Of equal slots the last wins. Up to this many tokens, each block looks through the later ones, which spares
// a decode step two launches. Past it a hash table holds each slot's last token.
constexpr int64_t kMostTokensScanned = 1024;

struct Write {
  detail::WriteProblem p;
  Faults faults;
  unsigned* last_tokens;  // plus 1; 0 is free
  uint64_t table_mask;
  unsigned* residual_claims;  // 1 for each of the residuals that a page has taken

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
    return last_token_in_table(slot) != token;
  }

  // Returns -1 for a slot that no token has.
  ATTNKIT_DEVICE int last_token_in_table(int64_t slot) const {
    uint64_t entry = first_entry(slot);
    while (last_tokens[entry] != 0 && p.slots.integer(last_tokens[entry] - 1) != slot)
      entry = (entry + 1) & table_mask;
    return static_cast<int>(last_tokens[entry] - 1);
  }

  // The whole block finds the last token of each of the page's slots, or -1.
  ATTNKIT_DEVICE void list_tokens(int64_t page, int* tokens) const {
    const int64_t slots = p.keys.cache.slots;
    for (int slot = thread_index(); slot < slots; slot += block_threads())
      tokens[slot] = last_tokens != nullptr ? last_token_in_table(page * slots + slot) : -1;
    __syncthreads();
    for (int token = thread_index(); last_tokens == nullptr && token < p.tokens; token += block_threads()) {
      const int64_t slot = p.slots.integer(token);
      if (slot >= page * slots && slot < (page + 1) * slots) atomicMax(&tokens[slot - page * slots], token);
    }
    __syncthreads();
  }

  // A page whose index is bad is written without residuals.
  ATTNKIT_DEVICE View residuals_of(int64_t page, bool claims_them) const {
    const int64_t index = p.residuals_of(page);
    if (index < -1 || index >= p.residual_count) faults.report(Fault::kResidualPage, page, index);
    if (index < 0 || index >= p.residual_count) return {};
    if (claims_them && atomicCAS(&residual_claims[index], 0U, 1U) != 0)
      faults.report(Fault::kSharedResiduals, page, index);
    const View& all = p.key_residuals;
    return {all.at(index), {all.strides[1], all.strides[2], all.strides[3]}, all.dtype, true};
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
    if (write.by_pages()) continue;
    const View& rows = keys && p.rotation ? p.rotation->key_out : write.rows;
    store_row(write.cache, head < p.heads ? slot : -1, head,
              line_of(rows, token, head, write.cache.channels));
  }
}

// There is a block for each head of each token. Those of a page's first new slot write the page.
__global__ void __launch_bounds__(kPageThreads, 4) write_pages(const __grid_constant__ Write w) {
  const detail::WriteProblem& p = w.p;
  int64_t token = blockIdx.x;
  const int64_t head = peel(token, p.heads);
  int64_t page = p.slots.integer(token);
  if (page < 0 || page >= p.slot_count()) return;
  const int64_t own_slot = peel(page, p.keys.cache.slots);
  const Shared<int> tokens;
  w.list_tokens(page, tokens.data());
  bool is_later = tokens[static_cast<int>(own_slot)] != token;
  for (int slot = thread_index(); slot < own_slot; slot += kPageThreads) is_later |= tokens[slot] >= 0;
  if (__syncthreads_or(is_later) != 0) return;
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
    const bool keys = part == 0;
    const detail::CacheWrite& write = keys ? p.keys : p.values;
    if (!write.by_pages()) continue;
    const View& rows = keys && p.rotation ? p.rotation->key_out : write.rows;
    const View residuals = keys ? w.residuals_of(page, head == 0 && thread_index() == 0) : View{};
    write_page(write.cache, page, head, residuals, [&](int slot) {
      return tokens[slot] >= 0 ? line_of(rows, tokens[slot], head, write.cache.channels) : Line{};
    });
  }
}

}  // namespace

template <>
void launch(const detail::WriteProblem& p, Launcher& launcher) {
  Write write{p, launcher.faults(), nullptr, 0, nullptr};
  if (p.tokens > kMostTokensScanned) {
    const uint64_t entries = std::bit_ceil(static_cast<uint64_t>(2 * p.tokens));
    write.last_tokens = launcher.allocate<unsigned>(static_cast<int64_t>(entries));
    write.table_mask = entries - 1;
    launcher.clear(write.last_tokens, entries * sizeof(unsigned));
    launcher.launch(find_last_tokens, ceil_div(p.tokens, kThreads), kThreads, 0, write);
  }
  launcher.launch(write_tokens, p.tokens, kThreads, 0, write);
  if (!p.by_pages()) return;
  check_page_fits(p.name(), p.keys.cache);
  write.residual_claims = launcher.allocate<unsigned>(p.residual_count);
  if (p.residual_count > 0) launcher.clear(write.residual_claims, p.residual_count * sizeof(unsigned));
  launcher.launch(write_pages, p.tokens * p.heads, kPageThreads,
                  static_cast<int>(p.keys.cache.slots * sizeof(int)), write);
}

}  // namespace attnkit::cuda
