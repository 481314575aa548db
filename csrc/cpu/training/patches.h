// Between a convolution's maps and its rows of patches.
#pragma once

namespace s4ext::cpu {
namespace {

// Adds the batch's patches from `first` on to the places in the maps that they cover.
inline void add_patches(const Stencil s, Scratch patches, int64_t first, int64_t rows,
                        float* maps) {
  int64_t x = first % s.out_width, y = first / s.out_width % s.out_height;
  int64_t image = first / s.out_width / s.out_height;
  const int64_t line_elements = s.width * s.channels, run_elements = s.size * s.channels;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t top = y * s.stride - s.before, left = x * s.stride - s.before;
    const int64_t begin = std::max<int64_t>(left, 0), end = std::min(left + s.size, s.width);
    const int64_t bottom = begin < end ? std::min(top + s.size, s.height) : 0;
    int64_t line = std::max<int64_t>(top, 0);
    int64_t column = (line - top) * run_elements + (begin - left) * s.channels;
    int64_t place = (image * s.height + line) * line_elements + begin * s.channels;
    for (; line < bottom; ++line, column += run_elements, place += line_elements) {
      add_to(maps + place, patches.row(row) + column, (end - begin) * s.channels);
    }
    if (++x < s.out_width) continue;
    x = 0;
    if (++y < s.out_height) continue;
    y = 0, ++image;
  }
}

// A worker's copy of a few images' maps, as operands inside their padding. A patch is then `size`
// runs of one length, with no edge cases.
class PaddedMaps {
 public:
  PaddedMaps(Arena& arena, const Stencil& s, int64_t images)
      : s_(s),
        line_((std::max(s.before + s.width, (s.out_width - 1) * s.stride + s.size)) * s.channels),
        lines_(std::max(s.before + s.height, (s.out_height - 1) * s.stride + s.size)),
        data_(arena.take<Op>(images * lines_ * line_ + kVector)) {
    if (data_) std::memset(data_, 0, (images * lines_ * line_ + kVector) * sizeof(Op));
  }

  void fill(const float* maps, int64_t first, int64_t images) const {
    const Stencil s = s_;
    const int64_t width = s.width * s.channels;
    for (int64_t image = 0; image < images; ++image) {
      const float* from = maps + (first + image) * s.height * width;
      const Operands to =
          Operands{data_, line_}.from(image * lines_ + s.before, s.before * s.channels);
      if (s.is_planar) {
        interleave(s, from, to);
      } else {
        copy_rows(Input{from, width}, s.height, width, to);
      }
    }
  }

  // Rows count from the first of the images that it holds. Whole vectors spill past each run, where
  // the next one or the padding of `to` lies.
  void gather(int64_t first, int64_t rows, Operands to) const {
    const Stencil s = s_;
    const int64_t line = line_, lines = lines_, run = s.size * s.channels;
    const Op* data = data_;
    int64_t x = first % s.out_width, y = first / s.out_width % s.out_height;
    int64_t image = first / s.out_width / s.out_height;
    for (int64_t row = 0; row < rows; ++row) {
      const Op* from = data + (image * lines + y * s.stride) * line + x * s.stride * s.channels;
      Op* out = to.row(row);
      for (int64_t k = 0; k < s.size; ++k, from += line, out += run) {
        int64_t i = 0;
        do store_vector(out + i, load_vector<Words>(from + i));
        while ((i += kVector) < run);
      }
      if (++x < s.out_width) continue;
      x = 0;
      if (++y < s.out_height) continue;
      y = 0, ++image;
    }
  }

 private:
  static constexpr int64_t kVector = kLanes * kPair<Op>;

  static void interleave(const Stencil s, const float* planes, Operands to) {
    for (int64_t channel = 0; channel < s.channels; ++channel) {
      for (int64_t y = 0; y < s.height; ++y, planes += s.width) {
        Op* out = to.row(y) + channel;
        for_each_vector(
            s.width, S4EXT_VISITOR(int64_t x, int lanes) {
              Op values[kLanes];
              store(values, load(planes + x, lanes), kLanes);
              for (int lane = 0; lane < lanes; ++lane) out[(x + lane) * s.channels] = values[lane];
            });
      }
    }
  }

  Stencil s_;
  int64_t line_, lines_;
  Op* data_;
};

}  // namespace
}  // namespace s4ext::cpu
