// Loops that do nothing but read, or nothing but multiply: the benchmark's floor.

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/gemm/registry.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

template <class Dot>
[[gnu::flatten]] double multiply_with(int64_t steps) {
  constexpr int kChains = kRegisters * 3 / 4;  // enough to hide the latency, and too few to spill
  // This is read and written as volatile, so that the compiler can neither fold the loop nor drop it.
  volatile float opaque = 1;
  const Vec factor = splat(opaque - 1);
  typename Dot::Sum sums[kChains];
  unroll<kChains>([&](auto i) { sums[i] = as<typename Dot::Sum>(splat(opaque)); });
  for (int64_t step = 0; step < steps; ++step) {
    // Each sum is also a factor, so that no product can be hoisted where multiply and add are apart.
    unroll<kChains>(
        [&](auto i) { sums[i] = in_register(Dot::multiply_add(as<Vec>(sums[i]), factor, sums[i])); });
  }
  unroll<kChains>([&](auto i) { opaque = Dot::as_float(sums[i])[0]; });
  return 2.0 * static_cast<double>(steps) * kChains * kLanes * Dot::kDepth;
}

}  // namespace

float read_memory(const std::byte* memory, size_t bytes) {
  // One core keeps more lines in flight with several streams than with one.
  constexpr int kStreams = 4;
  constexpr int kDistance = 1024;
  const size_t stream_bytes = bytes / kStreams;
  Bits seen{};
  for (size_t offset = 0; offset + kCacheLine <= stream_bytes; offset += kCacheLine) {
    unroll<kStreams>([&](auto stream) {
      const std::byte* line = memory + stream * stream_bytes + offset;
      __builtin_prefetch(line + kDistance);
      seen |= load<Bits>(line);
    });
  }
  return reduce_sum(as<Vec>(seen));
}

double multiply_in_registers(DType dtype, int64_t steps) {
  const Operands operands = dtype == DType::kInt8       ? Operands::kInt8
                            : dtype == DType::kBFloat16 ? Operands::kBFloat16
                                                        : Operands::kFloat32;
  return detail::with_constant(
      operands, [&](auto kind) { return multiply_with<typename VectorKernelFor<kind>::Dot>(steps); });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
