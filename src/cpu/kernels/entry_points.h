#pragma once

// What kernel_table.cpp puts in this instruction set's Kernels, which says what each one does.

#include "cpu/kernels.h"

namespace attnkit::cpu::ATTNKIT_ISA {

size_t attention_scratch_bytes(const detail::AttentionProblem& problem,
                               const detail::AttentionSchedule& schedule);
void run_attention(const detail::AttentionProblem& problem, const detail::AttentionSchedule& schedule,
                   const Task& task);
size_t indexer_scratch_bytes(const detail::IndexerProblem& problem, const detail::IndexerSchedule& schedule);
void run_indexer(const detail::IndexerProblem& problem, const detail::IndexerSchedule& schedule,
                 const Task& task);
void run_write(const detail::WriteProblem& problem, const detail::WriteSchedule& schedule, const Task& task);
void run_compress(const detail::CompressProblem& problem, const detail::CompressSchedule& schedule,
                  const Task& task);

float read_memory(const std::byte* memory, size_t bytes);
double multiply_in_registers(DType dtype, int64_t steps);

}  // namespace attnkit::cpu::ATTNKIT_ISA
