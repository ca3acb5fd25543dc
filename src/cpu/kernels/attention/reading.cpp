#include "cpu/kernels/attention/reading.h"

#include "cpu/kernels/gemm/registry.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

constexpr Encoding kBf16 = *detail::encoding_of(DType::kBFloat16);
constexpr Encoding kFp16 = *detail::encoding_of(DType::kFloat16);
constexpr bool kHasBf16Dot = MicroKernelFor<Operands::kBFloat16>::kOperands == Operands::kBFloat16;

CacheReading as_codes(const Cache& cache) { return {widened(cache.format.encoding)}; }

// Only the bf16 dot product repays widening fp8 to bf16, and rounding what a page's scales give.
CacheReading without_page_scales(const Cache& cache, bool multiplies_bf16) {
  static_assert(detail::kScalesArePerChannelTokenOrPage);
  if (cache.format.scale_per_page()) return {multiplies_bf16 ? kBf16 : Encoding::kFloat32, true};
  const float unit = float16_unit(cache.format.encoding);
  return unit != 0 && !multiplies_bf16 ? CacheReading{kFp16, false, unit} : as_codes(cache);
}

}  // namespace

Reading reading_for_attention(const detail::AttentionProblem& p, bool prefill) {
  const bool multiplies_bf16 = kHasBf16Dot && p.query.dtype == DType::kBFloat16;
  Reading reading{Operands::kFloat32, without_page_scales(p.keys, multiplies_bf16),
                  without_page_scales(p.values, multiplies_bf16)};
  const auto becomes_bf16 = [](const Cache& cache, const CacheReading& how) {
    return cache.format.quantized() && how.encoding == kBf16;
  };
  // Folding costs each row about as much as dequantising two keys, so it pays only for a few rows.
  if (p.keys.format.scale_per_page() && !prefill && !p.addressing.indexed() &&
      p.keys.slots % kSubtileKeys == 0 && !becomes_bf16(p.values, reading.values)) {
    reading.keys = as_codes(p.keys);
    reading.folds_key_pages = true;
  }
  // Integer codes are exact in bf16, and join the other cache there if that has to be converted anyway.
  if (becomes_bf16(p.keys, reading.keys) || becomes_bf16(p.values, reading.values)) {
    reading.keys.encoding = reading.values.encoding = kBf16;
  }
  // An int8 query's integer products need codes that one factor takes to scores and outputs.
  if (p.int8_query && (p.keys.format.scale_per_page() || p.values.format.scale_per_page())) return reading;
  reading.operands = operands_for(p.query.dtype, reading.keys.encoding, reading.values.encoding);
  if (reading.operands == Operands::kInt16 && !prefill) {  // the decode path has loops for 4-bit codes too
    reading.keys.encoding = p.keys.format.encoding;
    reading.values.encoding = p.values.format.encoding;
  }
  return reading;
}

// The indexer's error bound covers rounding the query to fixed point, so integer codes take that with every
// dtype of query. It does not cover rounding anything to bf16.
Reading reading_for_indexer(const detail::AttentionProblem& p) {
  const CacheReading keys =
      p.keys.format.scale_per_page() ? CacheReading{Encoding::kFloat32, true} : as_codes(p.keys);
  const bool folds_scales = p.keys.format.scale_per_channel() && p.keys.scale.strides[1] != 0;
  const DType query = folds_scales ? DType::kFloat32 : p.query.dtype;
  return {operands_for(query, keys.encoding, keys.encoding, true), keys, keys};
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
