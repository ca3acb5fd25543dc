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

void Launcher::begin_in_earnest(std::span<std::byte> workspace) {
  if (workspace.size() < workspace_bytes()) {
    detail::Checker(op_).fail("workspace has ", workspace.size(), " bytes, but needs ", workspace_bytes());
  }
  if (used_ > 0) workspace_ = workspace.data() + -reinterpret_cast<uintptr_t>(workspace.data()) % kAlignment;
  faults_ = {fault_note_of(device_, op_), op_.data()};
  used_ = 0;
  in_earnest_ = true;
}

void Launcher::clear(void* memory, size_t bytes) const {
  if (in_earnest_) require(cudaMemsetAsync(memory, 0, bytes, stream_), op_);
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
