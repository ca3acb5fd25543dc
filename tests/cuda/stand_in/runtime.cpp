#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

namespace {

constexpr int kDevices = 2;
constexpr int kSharedWithoutAsking = 48 << 10;

thread_local int current_device = 0;
std::mutex device_mutex;
std::map<void (*)(), int> allowed_shared_bytes;

int setting(const char* variable, int otherwise) {
  const char* given = std::getenv(variable);
  return given != nullptr ? std::atoi(given) : otherwise;
}

// An H100's, unless a test asks for a smaller GPU's.
int shared_limit() { return setting("ATTNKIT_STAND_IN_SHARED_BYTES", 227 << 10); }
// With one multiprocessor, a block soon has to take several items.
int multiprocessors() { return setting("ATTNKIT_STAND_IN_MULTIPROCESSORS", 1); }

}  // namespace

cudaError_t stand_in::allow_shared_bytes(void (*kernel)(), int bytes) {
  const std::lock_guard lock(device_mutex);
  allowed_shared_bytes[kernel] = bytes;
  return bytes <= shared_limit() ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t stand_in::launch(const cudaLaunchConfig_t& config, void (*kernel)(),
                             const std::function<void()>& thread) {
  const std::lock_guard lock(device_mutex);
  const size_t allowed = std::max(allowed_shared_bytes[kernel], kSharedWithoutAsking);
  if (config.gridDim.x == 0 || config.blockDim.x > kMostThreads || config.dynamicSmemBytes > allowed)
    return cudaErrorInvalidValue;
  const unsigned most_blocks =
      std::max(calls.most_blocks, config.dynamicSmemBytes > 0 ? config.gridDim.x : 0);
  calls = {calls.launches + 1, calls.waits, most_blocks, current_device, config.stream};
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  static std::minstd_rand random;
  std::vector<unsigned> blocks(gridDim.x);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), random);
  for (const unsigned block : blocks) {
    blockIdx = block;
    run_block(static_cast<int>(blockDim.x), config.dynamicSmemBytes, thread);
  }
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid argument";
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9
           : attribute == cudaDevAttrMultiProcessorCount  ? multiprocessors()
                                                          : shared_limit();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const std::lock_guard lock(device_mutex);
  ++stand_in::calls.waits;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/) {
  std::memcpy(to, from, bytes);
  return cudaDeviceSynchronize();
}

cudaError_t cudaMemset(void* memory, int value, size_t bytes) {
  return cudaMemsetAsync(memory, value, bytes, nullptr);
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t /*stream*/) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}
