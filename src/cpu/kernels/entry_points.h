#pragma once

// What kernel_table.cpp puts in this instruction set's Kernels, which says what each one does.

#include "cpu/runtime/kernel_table.h"

namespace attnkit::cpu::ATTNKIT_ISA {

void run_attention(const detail::AttentionProblem&, const detail::AttentionSchedule&, const Task&);
void reserve_attention(const detail::AttentionProblem&, detail::AttentionSchedule&);
void run_attention_grad(const detail::AttentionGradProblem&, const detail::GradientSchedule&, const Task&);
void reserve_attention_grad(const detail::AttentionGradProblem&, detail::GradientSchedule&);
void run_indexer(const detail::IndexerProblem&, const detail::IndexerSchedule&, const Task&);
void reserve_indexer(const detail::IndexerProblem&, detail::IndexerSchedule&);
void run_write(const detail::WriteProblem&, const detail::WriteSchedule&, const Task&);
void reserve_compress(const detail::CompressProblem&, detail::CompressSchedule&);
void run_compress(const detail::CompressProblem&, const detail::CompressSchedule&, const Task&);
void run_floyd(const detail::FloydProblem&, const detail::TiledSchedule&, const Task&);
void reserve_floyd(const detail::FloydProblem&, detail::TiledSchedule&);
void run_floyd_grad(const detail::FloydGradProblem&, const detail::GradientSchedule&, const Task&);
void reserve_floyd_grad(const detail::FloydGradProblem&, detail::GradientSchedule&);
void run_merge(const detail::MergeProblem&, const detail::MergeSchedule&, const Task&);

float read_memory(const std::byte* memory, size_t bytes);
double multiply_in_registers(DType dtype, int64_t steps);

}  // namespace attnkit::cpu::ATTNKIT_ISA
