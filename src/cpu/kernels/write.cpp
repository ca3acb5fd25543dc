// write_kv_cache and rope_quant_kvcache, token by token. A rotated key is written from the output that
// was just stored, which is still in level 1 and already rounded to its dtype.

#include "cpu/kernels/cache_writer.h"
#include "cpu/kernels/entry_points.h"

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
    for (int pair = 0; pair < rotated_ / 2; ++pair) sin_.values[interleaved_ ? 2 * pair : pair] *= -1;
  }

  void rotate_heads(const View& from, const View& to, int64_t heads) const {
    FloatRow row;
    FloatRow turned;
    for (int64_t head = 0; head < heads; ++head) {
      load_row(from.at(token_, head), from.dtype, from.strides[2], rotated_, row.values);
      rotate(row.values, turned.values);
      store_row(turned.values, rotated_, to.at(token_, head), to.dtype, to.strides[2]);
      if (rotated_ == channels_ || from.data == to.data) continue;
      copy_elements(from.at(token_, head, rotated_), from.strides[2], to.at(token_, head, rotated_),
                    to.strides[2], size_of(to.dtype), channels_ - rotated_);
    }
  }

 private:
  void rotate(const float* row, float* turned) const {
    const auto turn = [&](int c, Vec partners) {
      store(turned + c, fma(load(row + c), load(cos_.values + c), partners * load(sin_.values + c)));
    };
    if (interleaved_) {
      using Pairs = uint64_t __attribute__((vector_size(kVectorBytes)));
      for (int c = 0; c < rotated_; c += kLanes) {
        const auto pairs = load<Pairs>(row + c);
        turn(c, as<Vec>(pairs << 32 | pairs >> 32));
      }
      return;
    }
    // The second half overwrites whatever the first half's last vector spilled.
    const int half = rotated_ / 2;
    for (int c = 0; c < half; c += kLanes) turn(c, load(row + half + c));
    for (int c = 0; c < half; c += kLanes) turn(half + c, load(row + c));
  }

  FloatRow cos_;
  FloatRow sin_;
  int64_t token_;
  int channels_;
  int rotated_;
  bool interleaved_;
};

void write_token(const View& rows, int64_t token, int64_t heads, const Cache& cache, int64_t slot) {
  const SlotWriter writer(cache, slot);
  for (int64_t head = 0; head < heads; ++head) {
    writer.write(head, rows.at(token, head), rows.dtype, rows.strides[2]);
  }
}

}  // namespace

void run_write(const detail::WriteProblem& p, const detail::WriteSchedule& schedule, const Task& task) {
  const Range tokens = even_piece(p.tokens, schedule.phases[0].items, task.item);
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    if (p.rotation) {
      const Rotor rotor(*p.rotation, token, p.keys.cache.channels);
      rotor.rotate_heads(p.rotation->query, p.rotation->query_out, p.rotation->query_heads);
      rotor.rotate_heads(p.keys.rows, p.rotation->key_out, p.heads);
    }
    const int64_t slot = schedule.slots[token];
    if (slot < 0) continue;
    write_token(p.rotation ? p.rotation->key_out : p.keys.rows, token, p.heads, p.keys.cache, slot);
    if (p.values.rows) write_token(p.values.rows, token, p.heads, p.values.cache, slot);
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
