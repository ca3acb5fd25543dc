#pragma once

#include <cuda_runtime.h>

#include <string_view>

#include "attnkit/cuda.h"
#include "cuda/common/faults.h"
#include "ops/common/checker.h"

namespace attnkit::cuda {

// Throws std::runtime_error unless the CUDA call succeeded.
void require(cudaError_t status, std::string_view op);

// Makes a device current for as long as it lives.
class CurrentDevice {
 public:
  CurrentDevice(int device, std::string_view op);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape)
  ~CurrentDevice() noexcept(false);

 private:
  std::string_view op_;
  int device_;
  int previous_ = 0;
};

// What an operator queues its kernels on. Each goes through its steps twice: first as a rehearsal, which only
// adds up the workspace and meets any refusal, and then in earnest.
class Launcher {
 public:
  // `op` has to be a string literal.
  Launcher(std::string_view op, const Stream& stream);

  void begin_in_earnest(std::span<std::byte> workspace);

  size_t workspace_bytes() const { return used_ == 0 ? 0 : used_ + kAlignment - 1; }
  int multiprocessors() const { return multiprocessors_; }
  int shared_limit() const { return shared_limit_; }
  const Faults& faults() const { return faults_; }

  template <class T>
  T* allocate(int64_t count) {
    T* memory = in_earnest_ ? reinterpret_cast<T*>(workspace_ + used_) : nullptr;
    used_ += round_up(count * int64_t{sizeof(T)}, kAlignment);
    return memory;
  }

  void clear(void* memory, size_t bytes) const;

  template <class Arguments>
  void launch(void (*kernel)(Arguments), int64_t blocks, int threads, int shared_bytes,
              const Arguments& arguments) const {
    constexpr int kSharedWithoutAsking = 48 << 10;
    static_assert(sizeof arguments <= 4096);
    check_launch(blocks, shared_bytes);
    if (!in_earnest_ || blocks == 0) return;
    if (shared_bytes > kSharedWithoutAsking) {
      // Always the most, so that calls on other threads cannot lower it.
      require(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit_), op_);
    }
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(static_cast<unsigned>(threads));
    config.dynamicSmemBytes = shared_bytes;
    config.stream = stream_;
    require(cudaLaunchKernelEx(&config, kernel, arguments), op_);
  }

 private:
  static constexpr int64_t kAlignment = 256;

  void check_launch(int64_t blocks, int shared_bytes) const;

  std::string_view op_;
  int device_;
  cudaStream_t stream_;
  CurrentDevice current_;
  int multiprocessors_ = 0;
  int shared_limit_ = 0;
  Faults faults_{};
  bool in_earnest_ = false;
  std::byte* workspace_ = nullptr;
  size_t used_ = 0;
};

// Calls body with an element of the type that the products take for this dtype.
template <class Body>
void with_element(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat16) return body(Half{});
  body(float{});
}

}  // namespace attnkit::cuda
