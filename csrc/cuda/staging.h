// Brings a call's arrays into the form that the tensor-core kernels need: rows that start on
// 16-byte boundaries. Arrays that already have it, as the evaluator's do, are used in place.
#pragma once

#include <utility>

#include "cuda/families.h"

namespace s4ext::cuda {

inline bool is_aligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % sizeof(Vector) == 0;
}

// A contiguous copy of [rows, middle, inner, columns], with each row padded to a vector and each
// inner run to a multiple of `inner_multiple` rows.
inline Matrix padded_copy(Rows from, int64_t rows, Extent middle, Extent inner, int columns,
                          const Launcher& launcher, int inner_multiple = 1) {
  const int64_t ld = round_up(columns, kVector);
  const int inner_rows = round_up(inner.count, inner_multiple);
  rows *= int64_t{middle.count} * inner_rows;
  Element* to = launcher.allocate(rows * ld);
  copy_rows({static_cast<const Element*>(from.data), to, from.ld, ld, rows, columns, true, middle,
             inner, inner_rows},
            launcher);
  return {to, ld};
}

inline Matrix padded_copy(Rows from, int64_t rows, int columns, const Launcher& launcher) {
  return padded_copy(from, rows, {}, {}, columns, launcher);
}

// For kernels that stop reading at the end of a row.
inline Matrix aligned(Rows from, int64_t rows, int columns, const Launcher& launcher) {
  if (rows == 1) from.ld = 0;  // a tile still forms the addresses of the rows that it skips
  if (from.data && !(is_aligned(from.data) && from.ld % kVector == 0)) {
    return padded_copy(from, rows, columns, launcher);
  }
  return {static_cast<const Element*>(from.data), from.ld};
}

// For kernels that read the whole of a row's last vector.
inline Matrix aligned_and_padded(Rows from, int64_t rows, int columns, const Launcher& launcher) {
  if (from.data && columns % kVector != 0) return padded_copy(from, rows, columns, launcher);
  return aligned(from, rows, columns, launcher);
}

// Tokens of `heads` parts, each part aligned and padded.
inline TokenRows aligned_and_padded(Tokens from, int64_t images, int tokens, int heads, int columns,
                                    const Launcher& launcher) {
  if (is_aligned(from.data) && (from.image_ld | from.ld | columns) % kVector == 0 &&
      std::in_range<int>(from.ld)) {
    return {static_cast<const Element*>(from.data), from.image_ld, int(from.ld)};
  }
  const Matrix copy = padded_copy({from.data, from.image_ld}, images, {tokens, from.ld},
                                  {heads, columns}, columns, launcher);
  return {copy.data, copy.ld * heads * tokens, narrow(copy.ld * heads)};
}

inline RowNorm aligned(const Norm& norm, int width, const Launcher& launcher) {
  return {aligned({norm.weight, 0}, 1, width, launcher).data,
          aligned({norm.bias, 0}, 1, width, launcher).data, norm.eps, 1.0f / width};
}

// Where a kernel writes a contiguous output in whole vectors: the output itself if it can take
// them, and otherwise scratch, which deliver() copies over.
class StagedOutput {
 public:
  StagedOutput(void* out, int64_t rows, int columns, bool fp32, const Launcher& launcher)
      : launcher_(launcher) {
    const int64_t scale = fp32 ? 2 : 1;  // a float is copied as two elements
    const int64_t ld = round_up(columns, kVector) * scale;
    Element* to = static_cast<Element*>(out);
    data_ = is_aligned(out) && columns % kVector == 0 ? to : launcher.allocate(rows * ld);
    delivery_ = {data_, to, ld, columns * scale, rows, narrow(columns * scale), false};
  }

  Element* data() const { return data_; }

  void deliver() const {
    if (data_ != delivery_.to) copy_rows(delivery_, launcher_);
  }

 private:
  const Launcher& launcher_;
  Element* data_;
  CopyParams delivery_;
};

}  // namespace s4ext::cuda
