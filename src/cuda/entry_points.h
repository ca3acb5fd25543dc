#pragma once

// Each queues the kernels of a call whose shapes and dtypes are checked.

#include "cuda/launcher.h"
#include "ops/compress_kv_cache.h"
#include "ops/dense_attention.h"
#include "ops/floyd_attention.h"
#include "ops/lightning_indexer.h"
#include "ops/merge_attention.h"
#include "ops/write_kv_cache.h"

namespace attnkit::cuda {

void launch(const detail::AttentionProblem& problem, Launcher& launcher);
void launch(const detail::AttentionGradProblem& problem, Launcher& launcher);
void launch(const detail::IndexerProblem& problem, Launcher& launcher);
void launch(const detail::WriteProblem& problem, Launcher& launcher);
void launch(const detail::CompressProblem& problem, Launcher& launcher);
void launch(const detail::MergeProblem& problem, Launcher& launcher);
void launch(const detail::FloydProblem& problem, Launcher& launcher);
void launch(const detail::FloydGradProblem& problem, Launcher& launcher);

}  // namespace attnkit::cuda
