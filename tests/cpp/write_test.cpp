#include <gtest/gtest.h>

#include "buffer.h"

namespace attnkit::testing {
namespace {

void expect_the_same_in_place(Isa isa, int64_t channels, int64_t rotated, bool interleaved) {
  const Dims shape{3, 2, channels};
  const Buffer query(DType::kBFloat16, shape);
  const Buffer key(DType::kBFloat16, shape);
  const Buffer query_out(DType::kBFloat16, shape);
  const Buffer key_out(DType::kBFloat16, shape);
  const Buffer angles(DType::kFloat32, {3, rotated});
  const Buffer cache(DType::kBFloat16, {1, 3, 2, channels});
  std::mt19937 random(1);
  for (const Buffer* buffer : {&query, &key, &angles}) buffer->randomize(random);
  const int32_t slots[] = {0, 1, 2};
  RopeQuantKvCache op{
      .query = query.tensor(),
      .write = {.key = key.tensor(), .key_cache = {cache.tensor()}, .slots = {slots, DType::kInt32, {3}}},
      .cos = angles.tensor(),
      .sin = angles.tensor(),
      .interleaved = interleaved,
      .query_out = query_out.tensor(),
      .key_out = key_out.tensor()};
  rope_quant_kvcache(op, {.isa = isa});
  EXPECT_FALSE(query.copy() == query_out.copy());

  op.query_out = query.tensor();
  op.key_out = key.tensor();
  run(op, plan(op, {.isa = isa}), {});
  EXPECT_TRUE(query.copy() == query_out.copy());
  EXPECT_TRUE(key.copy() == key_out.copy());
  EXPECT_TRUE(cache.copy() == key_out.copy());
}

TEST(Rope, GivesTheSameBitsInPlace) {
  for (const Isa isa : supported_isas()) {
    for (const auto& [channels, rotated] : {std::pair(64, 64), {80, 32}, {70, 70}, {7, 2}}) {
      SCOPED_TRACE(std::string(name_of(isa)) + ", " + std::to_string(channels));
      expect_the_same_in_place(isa, channels, rotated, false);
      expect_the_same_in_place(isa, channels, rotated, true);
    }
  }
}

}  // namespace
}  // namespace attnkit::testing
