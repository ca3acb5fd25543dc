// write_kv_cache and rope_quant_kvcache, token by token. A rotated key is written from the output that
// was just stored, which is still in level 1 and already rounded to its dtype. A cache with scales for each
// page is written afterwards, page by page.

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/kv_cache/page_writer.h"
#include "cpu/kernels/kv_cache/slot_writer.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// One token's rotation.
class Rotor {
 public:
  Rotor(const detail::Rotation& rotation, int64_t token, int channels)
      : token_(token), channels_(channels), rotated_(rotation.channels), interleaved_(rotation.interleaved) {
    load_row(rotation.cos.at(token), rotation.cos.dtype, rotation.cos.strides[1], rotated_, cos_.values);
    load_row(rotation.sin.at(token), rotation.sin.dtype, rotation.sin.strides[1], rotated_, sin_.values);
    // The first channel of each pair subtracts its partner.
    const float firsts_end = static_cast<float>(rotated_) / 2;
    for (int c = 0; c < rotated_; c += kLanes) {
      const Vec channel = lane_numbers() + static_cast<float>(c);
      const Vec limit = interleaved_ ? swap_neighbours(channel) : splat(firsts_end);
      store(sin_.values + c, channel < limit ? -load(sin_.values + c) : load(sin_.values + c));
    }
  }

  void rotate_heads(const View& from, const View& to, int64_t heads) const {
    const int size = size_of(to.dtype);
    const bool direct = from.strides[2] == size && to.strides[2] == size && rotated_ % kBlock == 0;
    for (int64_t head = 0; head < heads; ++head) {
      const std::byte* source = from.at(token_, head);
      std::byte* target = to.at(token_, head);
      if (!direct) {
        FloatRow row;
        FloatRow turned;
        load_row(source, from.dtype, from.strides[2], rotated_, row.values);
        rotate<DType::kFloat32>(reinterpret_cast<std::byte*>(row.values),
                                reinterpret_cast<std::byte*>(turned.values));
        store_row(turned.values, rotated_, target, to.dtype, to.strides[2]);
      } else {
        with_float_type(to.dtype, [&](auto type) { rotate<type>(source, target); });
      }
      if (rotated_ == channels_ || from.data == to.data) continue;
      copy_elements(from.at(token_, head, rotated_), from.strides[2], to.at(token_, head, rotated_),
                    to.strides[2], size, channels_ - rotated_);
    }
  }

 private:
  // Unless the rotated channels are whole blocks, it runs over their end and cannot work in place.
  template <DType Type>
  [[gnu::flatten]] void rotate(const std::byte* source, std::byte* target) const {
    constexpr int64_t kSize = size_of(Type);
    const auto turn = [&](int64_t first, int64_t second, auto partners_of) {
      const VecPair x{load_as_float<Type>(source + first * kSize),
                      load_as_float<Type>(source + second * kSize)};
      const VecPair partners = partners_of(x);
      const VecPair turned{
          fma(x.first, load(cos_.values + first), partners.first * load(sin_.values + first)),
          fma(x.second, load(cos_.values + second), partners.second * load(sin_.values + second))};
      store_from_float<Type>(turned, target + first * kSize, target + second * kSize);
    };
    const int half = rotated_ / 2;
    if (interleaved_) {
      for (int c = 0; c < 2 * half; c += kBlock) {
        turn(c, c + kLanes, [](VecPair x) {
          return VecPair{swap_neighbours(x.first), swap_neighbours(x.second)};
        });
      }
      return;
    }
    const auto swapped = [](VecPair x) { return VecPair{x.second, x.first}; };
    for (int64_t c = 0; c < half; c += kLanes) turn(c, half + c, swapped);
    // The first half's last vector has spilled over the start of the second half.
    if (half % kLanes != 0) turn(0, half, swapped);
  }

  FloatRow cos_;
  FloatRow sin_;
  int64_t token_;
  int channels_;
  int rotated_;
  bool interleaved_;
};

// The keys that are stored, which a rotation has written.
detail::CacheWrite stored_keys(const detail::WriteProblem& p) {
  return {p.rotation ? p.rotation->key_out : p.keys.rows, p.keys.cache};
}

void write_tokens(const detail::WriteProblem& p, const WriteSchedule& schedule, Range tokens) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    if (p.rotation) {
      const Rotor rotor(*p.rotation, token, p.keys.cache.channels);
      rotor.rotate_heads(p.rotation->query, p.rotation->query_out, p.rotation->query_heads);
      rotor.rotate_heads(p.keys.rows, p.rotation->key_out, p.heads);
    }
    const int64_t slot = schedule.slots[token];
    if (slot < 0) continue;
    if (!p.keys.by_pages()) {
      SlotWriter(p.keys.cache, slot)
          .write_heads(p.rotation ? p.rotation->key_out : p.keys.rows, token, p.heads);
    }
    if (p.values.rows && !p.values.by_pages())
      SlotWriter(p.values.cache, slot).write_heads(p.values.rows, token, p.heads);
  }
}

// `share` counts the heads of each page in turn.
void write_pages(const detail::WriteProblem& p, const PageRows& pages, Range share, float* memory) {
  const detail::CacheWrite keys = stored_keys(p);
  for (int64_t index = share.begin; index < share.end; ++index) {
    const Range rows = pages.pages[index / p.heads];
    const PageRow* first = &pages.rows[rows.begin];
    const int64_t head = index % p.heads;
    if (keys.by_pages()) {
      const int64_t own = p.residuals_of(first->slot / keys.cache.slots);
      const View residuals = own < 0 ? View{} : p.key_residuals.unsqueezed().below(0, own);
      write_page({keys, first, rows.size(), head, {}, residuals}, memory);
    }
    if (p.values.by_pages()) write_page({p.values, first, rows.size(), head}, memory);
  }
}

}  // namespace

template <>
void reserve_workspace(const detail::WriteProblem& p, WriteSchedule& schedule) {
  Arena counter;
  if (p.by_pages()) take_page_writer_memory(p, counter);
  schedule.scratch_bytes = counter.used();
}

template <>
void run_task(const detail::WriteProblem& p, const WriteSchedule& schedule, const Task& task) {
  const int64_t items = schedule.phases[task.phase].items;
  if (task.phase == 0) return write_tokens(p, schedule, even_share(p.tokens, items, task.item));
  Arena arena(task.scratch);
  const Range share = even_share(schedule.by_page.count * p.heads, items, task.item);
  write_pages(p, schedule.by_page, share, take_page_writer_memory(p, arena));
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
