#include "ops/kv_cache/cache_write.h"

#include "ops/kv_cache/cache_check.h"

namespace attnkit::detail {
namespace {

// A write is given both its scales and its zero points, or chooses both.
void check_zero_goes_with_scale(const Checker& checker, const CacheNames& names, const CacheTarget& target,
                                const Cache& cache) {
  const KvFormat& format = cache.format;
  if (format.zeros != Grouping::kNone && format.zeros != format.scales) {
    checker.fail(names.zero, " is given, but a write takes a zero point only ", traits_of(format.scales).name,
                 " with this ", names.scale);
  }
  if (format.zero_per_token() != target.token_zero.has_value() || (target.token_zero && target.zero)) {
    checker.fail(names.zero,
                 " needs to be either a zero with at most 2 axes, or a token_zero [P, S, Hkv, 1]");
  }
  if (format.zero_per_token() &&
      (cache.scale.dtype != DType::kFloat32 || cache.zero.dtype != DType::kFloat32)) {
    checker.fail(names.scale, " and ", names.zero, " have dtypes ", cache.scale.dtype, " and ",
                 cache.zero.dtype, ", but need float32 where a write chooses both");
  }
}

void check_scales(Checker& checker, const CacheNames& names, const CacheTarget& target, int64_t heads,
                  CacheWrite& write) {
  const Tensor* scale =
      target.token_scale ? tensor_or_null(target.token_scale) : tensor_or_null(target.channel_scale);
  const Tensor* zero = target.token_zero ? tensor_or_null(target.token_zero) : tensor_or_null(target.zero);
  if (holds_codes(write.rows.dtype)) {
    if (scale == nullptr && zero == nullptr) return;
    checker.fail(scale != nullptr ? names.scale : names.zero,
                 " is given, but needs float rows to quantise, and ", names.rows, " has dtype ",
                 write.rows.dtype);
  }
  if (target.token_scale && target.channel_scale) {
    checker.fail(names.scale, " is given both per token and per channel, but needs to be one of them");
  }
  check_quantization(checker, names, write.cache, scale, zero, {"Hkv", heads});
  if (scale == nullptr) return;
  if (write.cache.format.scale_per_channel() == target.token_scale.has_value()) {
    checker.fail(names.scale, " has shape ", scale->shape, ", but needs ",
                 target.token_scale ? "[P, S, Hkv, 1] or [P, 1, Hkv, 2, D] as a token_scale"
                                    : "at most 2 axes as a channel_scale");
  }
  check_zero_goes_with_scale(checker, names, target, write.cache);
}

CacheWrite check_rows(Checker& checker, const CacheNames& names, const Tensor& rows, Axis tokens, Axis heads,
                      const CacheTarget& target, CacheHeads cache_heads) {
  CacheWrite write;
  write.rows = checker.exact(names.rows, rows, kCacheTypes, {tokens, heads, {names.channels}});
  checker.check_count(names.rows, "tokens", rows.shape[0], 0, kMaxLength);
  checker.check_count(names.rows, "heads", rows.shape[1], 1, kMaxHeads);
  write.cache = check_cache(checker, names, target.pages);
  const bool quantizes = write.cache.format.quantized() && !holds_codes(rows.dtype);
  if (target.pages.dtype != rows.dtype && !quantizes && !narrows(rows.dtype, target.pages.dtype)) {
    checker.fail(names.rows, " has dtype ", rows.dtype, ", but needs ", names.cache, "'s ",
                 target.pages.dtype);
  }
  const bool any_heads = cache_heads == CacheHeads::kAllOrOne && write.cache.heads == 1;
  const int64_t width = write.cache.channels / (quantizes ? 1 : write.cache.values_per_element);
  checker.check_shape(names.rows, rows,
                      {tokens, {"Hkv", any_heads ? Axis::kAny : write.cache.heads}, {names.channels, width}});
  check_scales(checker, names, target, rows.shape[1], write);
  return write;
}

void check_target_outputs(const Checker& checker, const CacheTarget& target) {
  checker.check_output(target.pages);
  if (target.token_scale) checker.check_output(*target.token_scale);
  if (target.token_zero) checker.check_output(*target.token_zero);
}

}  // namespace

KvWrite check_kv_write(Checker& checker, const KvArguments& arguments, CacheHeads cache_heads) {
  KvWrite write;
  write.keys =
      check_rows(checker, kKeyNames, arguments.key, {"T"}, {"Hkv"}, arguments.key_cache, cache_heads);
  write.tokens = arguments.key.shape[0];
  write.heads = arguments.key.shape[1];
  if (arguments.value && arguments.value_cache) {
    write.values = check_rows(checker, kValueNames, *arguments.value, {"T", write.tokens},
                              {"Hkv", write.heads}, *arguments.value_cache, cache_heads);
    check_same_pages(checker, write.keys.cache, write.values.cache);
  } else if (arguments.value || arguments.value_cache) {
    checker.fail(arguments.value ? "value_cache" : "value", " is missing, but ",
                 arguments.value ? "value" : "value_cache", " needs it: give both or neither");
  }
  return write;
}

void check_kv_outputs(const Checker& checker, const KvArguments& arguments) {
  check_target_outputs(checker, arguments.key_cache);
  if (arguments.value_cache) check_target_outputs(checker, *arguments.value_cache);
}

}  // namespace attnkit::detail
