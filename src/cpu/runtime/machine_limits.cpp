#include "cpu/runtime/machine_limits.h"

#include <omp.h>

#include "cpu/runtime/executor.h"

namespace attnkit::cpu {

double measure_bytes_per_second(std::span<const std::byte> memory, const Platform& platform) {
  const Kernels& kernels = kernels_for(platform.isa);
  const int threads = usable_threads(platform.threads);
  const size_t share = memory.size() / threads;
  const double start = omp_get_wtime();
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    kernels.read_memory(memory.data() + thread * share, share);
  }
  return static_cast<double>(memory.size()) / (omp_get_wtime() - start);
}

double measure_operations_per_second(DType dtype, const Platform& platform) {
  constexpr int64_t kSteps = 1 << 20;
  const Kernels& kernels = kernels_for(platform.isa);
  double operations = 0;
  const double start = omp_get_wtime();
#pragma omp parallel num_threads(usable_threads(platform.threads)) reduction(+ : operations)
  operations += kernels.multiply_in_registers(dtype, kSteps);
  return operations / (omp_get_wtime() - start);
}

}  // namespace attnkit::cpu
