#pragma once

#include <cuda_runtime.h>

#include <array>
#include <span>
#include <stdexcept>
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

// A call's kernels fall into two stages. The first reads only the lengths, and leaves lists that a plan can
// keep.
enum class Stage : uint8_t { kPlan, kRun };

// What an operator queues its kernels on. Each operator goes through its steps twice. The dry run only adds
// up the memory and meets any refusal. The second pass launches the kernels of the stages that were enabled
// in between.
class Launcher {
 public:
  // `op` has to be a string literal.
  Launcher(std::string_view op, const Stream& stream);

  // What the dry run has found.
  size_t bytes(Stage stage) const { return with_room_to_align(of(stage).used); }
  size_t bytes_of_both_stages() const {
    return with_room_to_align(of(Stage::kPlan).used + of(Stage::kRun).used);
  }
  int kernels(Stage stage) const { return of(stage).kernels; }
  const std::array<int64_t, 3>& plan_key() const { return plan_key_; }

  // One of these ends the dry run. They refuse memory that is too small.
  void enable_both_stages(std::span<std::byte> workspace);
  void enable_plan(std::span<std::byte> plan_memory);
  void enable_run(std::span<std::byte> plan_memory, std::span<std::byte> workspace);

  int multiprocessors() const { return multiprocessors_; }
  int shared_limit() const { return shared_limit_; }
  const Faults& faults() const { return faults_; }

  // Names the choices of kernel that the plan's lists depend on, beyond the problem's own plan key.
  void set_plan_key(const std::array<int64_t, 3>& numbers) { plan_key_ = numbers; }

  // Null in the dry run.
  template <class T>
  T* allocate(int64_t count, Stage stage = Stage::kRun) {
    StageState& state = of(stage);
    T* memory = state.memory != nullptr ? reinterpret_cast<T*>(state.memory + state.used) : nullptr;
    state.used += round_up(count * int64_t{sizeof(T)}, kAlignment);
    return memory;
  }

  void clear(void* memory, size_t bytes) const;

  template <class Arguments>
  void launch(void (*kernel)(Arguments), int64_t blocks, int threads, int shared_bytes,
              const Arguments& arguments, Stage stage = Stage::kRun) {
    constexpr int kSharedWithoutAsking = 48 << 10;
    static_assert(sizeof arguments <= 4096);
    check_launch(blocks, shared_bytes);
    if (blocks == 0) return;
    ++of(stage).kernels;
    if (!of(stage).enabled) return;
    if (shared_bytes > kSharedWithoutAsking) {
      // It always asks for the most, so that calls on other threads cannot lower the limit.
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

  struct StageState {
    bool enabled = false;
    std::byte* memory = nullptr;
    size_t used = 0;
    int kernels = 0;
  };

  static size_t with_room_to_align(size_t used) { return used == 0 ? 0 : used + kAlignment - 1; }
  StageState& of(Stage stage) { return stages_[static_cast<int>(stage)]; }
  const StageState& of(Stage stage) const { return stages_[static_cast<int>(stage)]; }

  // Returns the first aligned byte of `memory`, which has to have `needed` bytes.
  std::byte* admit(std::string_view name, std::span<std::byte> memory, size_t needed) const;
  void end_dry_run(const StageState& plan, const StageState& run);
  void check_launch(int64_t blocks, int shared_bytes) const;

  std::string_view op_;
  int device_;
  cudaStream_t stream_;
  CurrentDevice current_;
  int multiprocessors_ = 0;
  int shared_limit_ = 0;
  Faults faults_{};
  std::array<StageState, 2> stages_{};
  std::array<int64_t, 3> plan_key_{};
};

// Calls body(an element of the type that the GEMMs take for a query of this dtype). An int8 query is widened
// to fp32.
template <class Body>
void with_element(DType dtype, Body body) {
  switch (dtype) {
    case DType::kBFloat16: return body(BFloat16{});
    case DType::kFloat16: return body(Half{});
    case DType::kFloat32:
    case DType::kInt8: return body(float{});
    case DType::kInt32:
    case DType::kInt64:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kUInt8:
    case DType::kBool: break;
  }
  throw std::logic_error("the checks have let through a query that no kernel takes");
}

}  // namespace attnkit::cuda
