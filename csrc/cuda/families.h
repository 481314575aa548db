// The kernel families, each with its parameters and its launcher. operators.cu composes them.
#pragma once

#include "cuda/launch.h"

namespace s4ext::cuda {

// cuts.out[i] = epilogue(x[:, :depth] weight[:, :depth]^T + bias) with depth = cuts.depth[i]
struct GemmParams {
  Matrix x, weight;
  const Element* bias;
  Epilogue epilogue;
  Cuts cuts;
};

void gemm(const GemmParams& params, const Launcher& launcher);

// out = epilogue(norm(x) weight^T + bias)
struct NormGemmParams {
  Matrix x, weight;
  int width;
  RowNorm norm;
  const Element* bias;
  Epilogue epilogue;
  void* out;
  int stages = 0;  // set by the launcher
};

// Whether the fused kernel fits the card and has enough rows to beat a norm and a gemm.
bool suits_norm_gemm(int64_t rows, int width, const Launcher& launcher);
void norm_gemm(NormGemmParams params, const Launcher& launcher);

// cuts.out[i] = gelu(norm?(x) fc1[:depth]^T + fc1_bias) fc2[:, :depth]^T + fc2_bias + residual?
struct FusedMlpParams {
  Matrix x, fc1, fc2;
  RowNorm norm;
  const Element *fc1_bias, *fc2_bias;
  Epilogue epilogue;  // its columns are the width
  Cuts cuts;
  int stages = 0;  // set by the launcher
};

bool suits_fused_mlp(int64_t rows, int width, const Launcher& launcher);
void fused_mlp(FusedMlpParams params, const Launcher& launcher);

// Each head of q, k, v and out, and each table entry, is head_dim elements padded to a vector.
struct AttentionParams {
  const Element* qkv;  // [images, tokens, heads, 3, padded]
  Element* out;        // [images, queries, heads, padded]
  int64_t images;
  int tokens, queries, heads, head_dim;
  const Element *key_tables, *value_tables;  // [2, kOffsetEntries, padded], or null
  int grid_rows, grid_columns;
  // Set by the launcher:
  int padded = 0, query_blocks = 0, stages = 0;
  float log2_scale = 0;
};

void flash_attention(AttentionParams params, const Launcher& launcher);

// out[g] = the mean of norm(row) over group g. Neither x nor out needs any alignment.
struct NormParams {
  const Element* x;
  int64_t ld, group_ld, groups;
  int group_rows, width;
  RowNorm norm;
  Element* out;
  int64_t out_ld;
};

void layer_norm(const NormParams& params, const Launcher& launcher);

// Copies rows between any alignments. With `pad`, zeros fill each row's last vector.
struct CopyParams {
  const Element* from;
  Element* to;
  int64_t from_ld, to_ld, rows;
  int columns;
  bool pad;
};

void copy_rows(const CopyParams& params, const Launcher& launcher);

}  // namespace s4ext::cuda
