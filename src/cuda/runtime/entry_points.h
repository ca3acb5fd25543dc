#pragma once

// Each queues the kernels of a call whose shapes and dtypes are checked.

#include "cuda/runtime/launcher.h"
#include "ops/attention/dense_attention.h"
#include "ops/floyd/floyd_attention.h"
#include "ops/indexer/lightning_indexer.h"
#include "ops/kv_cache/compress_kv_cache.h"
#include "ops/kv_cache/write_kv_cache.h"
#include "ops/merge/merge_attention.h"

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
