// Loops that do nothing but read, or nothing but multiply: the benchmark's floor.

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/gemm/registry.h"

namespace attnkit::cpu::ATTNKIT_ISA {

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
  return with_micro_kernel(operands_for(dtype), [&]<class Gemm>(Gemm) {
    [[maybe_unused]] const typename Gemm::ThreadSetup setup;
    return Gemm::multiply_in_registers(steps);
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
