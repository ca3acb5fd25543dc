// A decode loop in C++. Each step writes a token to every layer's cache, and plans its attention once for all
// the layers.

#include <attnkit/attnkit.h>

#include <algorithm>
#include <iostream>
#include <vector>

namespace {

using attnkit::DType;

constexpr int64_t kPages = 8;
constexpr int64_t kSlots = 16;
constexpr int64_t kHeads = 4;  // which share one KV head
constexpr int64_t kSize = 64;

class Cache {
 public:
  attnkit::MutableTensor view() { return {memory_.data(), DType::kFloat32, {kPages, kSlots, 1, kSize}}; }

 private:
  std::vector<float> memory_ = std::vector<float>(kPages * kSlots * kSize);
};

struct Layer {
  Cache keys;
  Cache values;
};

}  // namespace

int main() try {
  std::vector<Layer> layers(2);
  const int32_t table[] = {3, 0, 5, 1, 4, 2, 6};  // the pages that the sequence takes, in order
  const std::vector<float> query(kHeads * kSize, 1);
  const std::vector<float> key(kSize, 1);
  std::vector<float> value(kSize);
  std::vector<float> out(query.size());
  std::vector<std::byte> workspace;

  for (int32_t length = 1; length <= 100; ++length) {
    const int32_t position = length - 1;
    const int64_t slot = table[position / kSlots] * kSlots + position % kSlots;
    attnkit::PagedAttention attend{.query = {query.data(), DType::kFloat32, {1, kHeads, kSize}},
                                   .key_cache = layers[0].keys.view(),
                                   .value_cache = layers[0].values.view(),
                                   .block_tables = {table, DType::kInt32, {1, 7}},
                                   .context_lens = {&length, DType::kInt32, {1}},
                                   .out = {out.data(), DType::kFloat32, {1, kHeads, kSize}}};
    const attnkit::Plan plan = attnkit::plan(attend);
    workspace.resize(std::max(workspace.size(), plan.workspace_bytes()));

    for (Layer& layer : layers) {
      // In place of a model's projections. With equal keys, the result is the mean of the positions.
      std::ranges::fill(value, static_cast<float>(position));
      attnkit::write_kv_cache({.key = {key.data(), DType::kFloat32, {1, 1, kSize}},
                               .value = attnkit::Tensor(value.data(), DType::kFloat32, {1, 1, kSize}),
                               .key_cache = {layer.keys.view()},
                               .value_cache = attnkit::CacheTarget{layer.values.view()},
                               .slots = {&slot, DType::kInt64, {1}}});
      attend.key_cache = layer.keys.view();
      attend.value_cache = layer.values.view();
      attnkit::run(attend, plan, workspace);
    }
    if (length % 50 == 0) std::cout << "after " << length << " tokens: " << out[0] << "\n";
  }
} catch (const attnkit::Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
