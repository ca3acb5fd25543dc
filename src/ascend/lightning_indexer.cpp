// LightningIndexer, and the later release of it that torch_npu calls.

#include "ascend/cann.h"

namespace attnkit::ascend {
namespace {

// A call's sizes, under the names that CANN's contract gives them.
struct Indexer {
  const CannCall& in;
  const Description &query = in["query"], &key = in["key"], &table = in["block_table"];
  const Description &query_lengths = in["actual_seq_lengths_query"],
                    &key_lengths = in["actual_seq_lengths_key"];
  const std::string query_layout = in.attribute<std::string>("layout_query", "BSND");
  const std::string key_layout = in.attribute<std::string>("layout_key", "PA_BSND");
  const int64_t k = in.attribute<int64_t>("sparse_count", 2048),
                mode = in.attribute<int64_t>("sparse_mode", 3);
  const bool packed_queries = query_layout == "TND", packed_keys = key_layout == "TND",
             paged = key_layout == "PA_BSND";
  const int64_t b = packed_queries ? query_lengths[0] : query[0], n1 = query[-2], n2 = key[-2];
  const int64_t most_queries = query[packed_queries ? 0 : 1],
                most_keys = paged ? table[1] * key[1] : key[packed_keys ? 0 : 1];

  static bool out_of_range(const Description& lengths, bool cumulative, int64_t most) {
    return any_value(lengths, [&](int64_t length) { return length < 0 || length > most; }) ||
           (cumulative && lengths.values && !std::ranges::is_sorted(*lengths.values));
  }

  // Where the values are not known, every sequence is taken to be as long as it can be.
  int64_t length(const Description& lengths, bool cumulative, int64_t most, int64_t sequence) const {
    if (!lengths.values) return cumulative ? most / b : most;
    return (*lengths.values)[sequence] - (cumulative && sequence > 0 ? (*lengths.values)[sequence - 1] : 0);
  }

  // Counts the tiles of 8 queries by 512 keys, without those that causality hides.
  int64_t tiles_of(int64_t sequence) const {
    const int64_t queries = length(query_lengths, packed_queries, most_queries, sequence);
    const int64_t keys = length(key_lengths, packed_keys, most_keys, sequence);
    int64_t tiles = 0;
    for (int64_t first = 0; first < queries; first += 8) {
      const int64_t hidden = mode == 3 ? std::max<int64_t>(queries - first - 8, 0) : 0;
      tiles += ceil_div(std::max<int64_t>(keys - hidden, 0), 512);
    }
    return tiles;
  }
};

}  // namespace

Shapes indexer_shapes(CannCall& in) {
  in.expect({"query", "key", "weights"},
            {"actual_seq_lengths_query", "actual_seq_lengths_key", "block_table"},
            {"layout_query", "layout_key", "sparse_count", "sparse_mode", "return_value"});
  const Indexer x{in};
  const Description &query = x.query, &key = x.key, &weights = in["weights"];
  const bool later = in.is("npu_lightning_indexer");
  const auto wrong_length = [&](const Description& lengths, bool required) {
    return lengths.dtype.empty() ? required : lengths.shape != Shape{x.b};
  };
  const auto not_int32 = [](const Description& tensor) { return !is_one_of(tensor.dtype, {"", "int32"}); };
  in.apply({
      maths("layout_query is not BSND or TND, or layout_key is neither that nor PA_BSND",
            !is_one_of(x.query_layout, {"BSND", "TND"}) || !(x.paged || x.key_layout == x.query_layout)),
      maths("sparse_count is below 1, or sparse_mode is not 0 or 3", x.k < 1 || !is_one_of(x.mode, {0, 3})),
      maths("query or key is empty, or does not have its layout's rank",
            query.rank() != (x.packed_queries ? 3 : 4) || key.rank() != (x.packed_keys ? 3 : 4) ||
                elements(query) == 0 || elements(key) == 0),
  });
  Shape shape(query.shape.begin(), query.shape.end() - 1);
  in.apply({
      maths("weights does not have query's shape without the last axis", weights.shape != shape),
      maths("query and key differ in D or in B, or N2 does not divide N1",
            query[-1] != key[-1] || (x.key_layout == "BSND" && key[0] != x.b) || x.n1 % x.n2 != 0),
      maths("lengths that the layout needs are missing, or do not have B entries",
            x.b == 0 || wrong_length(x.query_lengths, x.packed_queries) ||
                wrong_length(x.key_lengths, x.key_layout != "BSND")),
      maths("lengths are not integers", !is_index(x.query_lengths) || !is_index(x.key_lengths)),
      maths("block_table is not [B, max_blocks] exactly when the keys are paged",
            x.paged ? x.table.rank() != 2 || x.table[0] != x.b : in.has("block_table")),
      maths("a length is outside its tensor, or cumulative lengths fall",
            Indexer::out_of_range(x.query_lengths, x.packed_queries, x.most_queries) ||
                Indexer::out_of_range(x.key_lengths, x.packed_keys, x.most_keys)),
      hardware("query, key and weights are not all float16 or all bfloat16",
               !is_16_bit_float(query) || key.dtype != query.dtype ||
                   (weights.dtype != query.dtype && !(later && weights.dtype == "float32"))),
      hardware("lengths or block_table are not int32",
               not_int32(x.query_lengths) || not_int32(x.key_lengths) || not_int32(x.table)),
      hardware("D is not 128, or N2 is not 1", query[-1] != 128 || x.n2 != 1),
      hardware(later ? "N1 is above 64" : "N1 is not 64", later ? x.n1 > 64 : x.n1 != 64),
      hardware(later ? "sparse_count is above 2048, and no multiple of 1024 up to 8192"
                     : "sparse_count is above 2048",
               x.k > 2048 && !(later && x.k <= 8192 && x.k % 1024 == 0)),
      hardware("block_size is not a multiple of 16 up to 1024",
               x.paged && (key[1] % 16 != 0 || key[1] > 1024)),
      hardware("return_value is not offered for paged keys",
               x.paged && in.attribute<int64_t>("return_value", 0) != 0),
  });
  shape.back() = x.n2;
  shape.push_back(x.k);
  return {{"sparse_indices", shape}};
}

TilingPlan indexer_tiling(const CannCall& in, const Chip& chip) {
  // The workspace holds two buffers each of score tiles, partial top-K lists and merge bookkeeping.
  constexpr int64_t kBytesACubeCore = 2 * (512 * 512 * 4 + 8 * 2 * 2048 * 4 + 8 * 16 * 8);
  const Indexer x{in};
  const int64_t blocks = blocks_for(chip.vector_cores, chip);
  const int64_t workspace = kLibraryWorkspace + kBytesACubeCore * chip.cube_cores;
  in.apply({hardware(
      "max_blocks * block_size, the query's rows or the workspace would overflow 32 bits",
      std::max({x.most_keys, workspace, x.packed_queries ? 0 : x.b * x.most_queries}) > UINT32_MAX)});
  const bool alike = !x.query_lengths.values && !x.key_lengths.values;
  int64_t tiles = 0;
  for (int64_t sequence = 0; sequence < (alike ? 1 : x.b); ++sequence)
    tiles += x.tiles_of(sequence) * (alike ? x.b : 1);
  std::vector<int64_t> work(blocks);
  for (int64_t block = 0; block < blocks; ++block)
    work[block] = detail::even_share(tiles, blocks, block).size();

  const uint64_t dtype = x.query.dtype == "float16" ? 1 : 27;
  const uint64_t layouts = (x.paged         ? 1 << 24
                            : x.packed_keys ? 2 << 29
                                            : 1 << 29) +
                           (x.packed_queries ? 1 << 25 : 0);
  return {.tiling_key = dtype + (dtype << 8) + (3 << 16) + layouts,
          .block_count = blocks,
          .workspace = workspace,
          .fields = {{"bSize", x.b},
                     {"n2Size", 0},
                     {"gSize", x.n1 / x.n2},
                     {"s1Size", x.packed_queries ? 0 : x.most_queries},
                     {"s2Size", x.most_keys},
                     {"sparseCount", x.k},
                     {"usedCoreNum", blocks},
                     {"blockSize", x.paged ? x.key[1] : 0},
                     {"maxBlockNumPerBatch", x.table[1]},
                     {"sparseMode", x.mode}},
          .work = work,
          .work_unit = "tiles of 8 queries x 512 keys",
          .inferred = {"tiling_key", "block_count", "work"}};
}

}  // namespace attnkit::ascend
