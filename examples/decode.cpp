// One decoding step from C++: plan once, then run the plan for every layer.

#include <attnkit/attnkit.h>

#include <iostream>
#include <vector>

int main() try {
  using attnkit::DType;
  constexpr int64_t kPages = 8;
  constexpr int64_t kSlots = 16;
  constexpr int64_t kHeads = 4;
  constexpr int64_t kSize = 64;
  const attnkit::Dims cache_shape{kPages, kSlots, 1, kSize};
  const std::vector<float> query(kHeads * kSize, 1);
  const std::vector<float> keys(kPages * kSlots * kSize, 0);
  std::vector<float> values;  // each slot's own number, so that the result is the mean of 0 to 99
  for (int slot = 0; slot < kPages * kSlots; ++slot)
    values.insert(values.end(), kSize, static_cast<float>(slot));
  std::vector<float> out(query.size());
  const int32_t table[] = {3, 0, 5, 1, 4, 2, 6};
  const int32_t length = 100;

  const attnkit::PagedAttention op{.query = {query.data(), DType::kFloat32, {1, kHeads, kSize}},
                                   .key_cache = {keys.data(), DType::kFloat32, cache_shape},
                                   .value_cache = {values.data(), DType::kFloat32, cache_shape},
                                   .block_tables = {table, DType::kInt32, {1, 7}},
                                   .context_lens = {&length, DType::kInt32, {1}},
                                   .out = {out.data(), DType::kFloat32, {1, kHeads, kSize}}};
  const attnkit::Plan plan = attnkit::plan(op);
  std::vector<std::byte> workspace(plan.workspace_bytes());
  std::cout << plan.describe();
  for (int layer = 0; layer < 2; ++layer) {
    attnkit::run(op, plan, workspace);  // a model would point `op` at each layer's tensors
    std::cout << "layer " << layer << ": " << out[0] << "\n";
  }
} catch (const attnkit::Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
