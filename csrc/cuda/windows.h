// The groups of tokens that attend to each other: whole images, or Swin's windows.
//
// A group numbers its places from zero and says which token of its image is at each. The kernel
// gathers and scatters through that map, so the rolled and partitioned map never exists.
#pragma once

#include "cuda/families.h"
#include "cuda/tiles.h"

namespace s4ext::cuda {

struct WholeImage {
  unsigned image;

  S4EXT_DEVICE WholeImage(const AttentionParams&, unsigned group) : image(group) {}
  S4EXT_DEVICE int token(int place) const { return place; }
  static S4EXT_DEVICE bool is_padding(int) { return false; }
};

class Window {
 public:
  unsigned image;

  S4EXT_DEVICE Window(const AttentionParams& p, unsigned group) : w_(p.windows) {
    const auto [strip, across] = w_.across.split(group);
    const auto [map, down] = w_.across.split(strip);
    image = map;
    top_ = down * w_.size.value;
    left_ = across * w_.size.value;
  }

  S4EXT_DEVICE int token(int place) const {
    const auto [down, across] = w_.size.split(place);
    const int row = top_ + down, column = left_ + across;
    if (row >= w_.map_side || column >= w_.map_side) return -1;
    return unrolled(row) * w_.map_side + unrolled(column);
  }

  static S4EXT_DEVICE bool is_padding(int token) { return token < 0; }

  // Adds `amount` to the scores of the pairs that are apart, of 16 queries and Count * 16 keys.
  template <int Count>
  S4EXT_DEVICE void mask(Square (&scores)[Count], int first_query, int first_key,
                         float amount) const {
    const int seam = w_.across.value * w_.size.value - w_.shift;
    if (seam >= (top_ > left_ ? top_ : left_) + int(w_.size.value)) return;
    const auto region = [&](unsigned place) {
      const auto [down, across] = w_.size.split(place);
      return 2 * (int(down) >= seam - top_) + (int(across) >= seam - left_);
    };
    const unsigned lane = pinned(lane_index());
    const int query = first_query + lane / 4, key = first_key + lane % 4 * 2;
    const int own[2] = {region(query), region(query + 8)};
#pragma unroll
    for (int i = 0; i < 4 * Count; ++i) {
      const int other = region(key + i / 2 * 8 + i % 2);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (other != own[half]) scores[i / 4].tile[i / 2 % 2][2 * half + i % 2] += amount;
      }
    }
  }

 private:
  S4EXT_DEVICE int unrolled(int coordinate) const {
    const int moved = coordinate + w_.shift;
    return moved < w_.map_side ? moved : moved - w_.map_side;
  }

  const WindowParams& w_;
  int top_, left_;
};

}  // namespace s4ext::cuda
