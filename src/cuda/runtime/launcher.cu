#include <exception>
#include <stdexcept>
#include <string>

#include "cuda/runtime/fault_notes.h"
#include "cuda/runtime/launcher.h"

namespace attnkit::cuda {

void require(cudaError_t status, std::string_view op) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(op) + ": CUDA failed: " + cudaGetErrorString(status));
}

CurrentDevice::CurrentDevice(int device, std::string_view op) : op_(op), device_(device) {
  require(cudaGetDevice(&previous_), op);
  if (device != previous_) require(cudaSetDevice(device), op);
}

// NOLINTNEXTLINE(bugprone-exception-escape)
CurrentDevice::~CurrentDevice() noexcept(false) {
  const cudaError_t status = device_ != previous_ ? cudaSetDevice(previous_) : cudaSuccess;
  if (std::uncaught_exceptions() == 0) require(status, op_);
}

Launcher::Launcher(std::string_view op, const Stream& stream)
    : op_(op),
      device_(stream.device),
      stream_(static_cast<cudaStream_t>(stream.handle)),
      current_(device_, op) {
  int major = 0;
  require(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device_), op);
  if (major < 8) {
    detail::Checker(op).fail("GPU ", device_, " has compute capability ", major, ", but needs 8 or later");
  }
  require(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device_), op);
  require(cudaDeviceGetAttribute(&shared_limit_, cudaDevAttrMaxSharedMemoryPerBlockOptin, device_), op);
}

std::byte* Launcher::admit(std::string_view name, std::span<std::byte> memory, size_t needed) const {
  if (memory.size() < needed)
    detail::Checker(op_).fail(name, " has ", memory.size(), " bytes, but needs ", needed);
  return needed == 0 ? nullptr : memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % kAlignment;
}

void Launcher::end_dry_run(const StageState& plan, const StageState& run) {
  faults_ = {fault_note_of(device_, op_), op_.data()};
  stages_ = {plan, run};
}

void Launcher::enable_both_stages(std::span<std::byte> workspace) {
  std::byte* memory = admit("workspace", workspace, bytes_of_both_stages());
  end_dry_run({true, memory}, {true, memory + of(Stage::kPlan).used});
}

void Launcher::enable_plan(std::span<std::byte> plan_memory) {
  end_dry_run({true, admit("memory", plan_memory, bytes(Stage::kPlan))}, {});
}

void Launcher::enable_run(std::span<std::byte> plan_memory, std::span<std::byte> workspace) {
  end_dry_run({false, admit("memory", plan_memory, bytes(Stage::kPlan))},
              {true, admit("workspace", workspace, bytes(Stage::kRun))});
}

void Launcher::clear(void* memory, size_t bytes) const {
  if (of(Stage::kRun).enabled) require(cudaMemsetAsync(memory, 0, bytes, stream_), op_);
}

void Launcher::check_launch(int64_t blocks, int shared_bytes) const {
  const detail::Checker checker(op_);
  if (blocks > detail::kMaxLength) {
    checker.fail("the call takes ", blocks, " blocks of threads, but needs at most ", detail::kMaxLength);
  }
  if (shared_bytes > shared_limit_) {
    checker.fail("heads of this size and dtype take ", shared_bytes, " bytes of shared memory, but GPU ",
                 device_, " has ", shared_limit_);
  }
}

}  // namespace attnkit::cuda
