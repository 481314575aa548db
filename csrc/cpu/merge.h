// Token merging, an image at a time. The cosines are in fp32, whatever the type of the keys.
#pragma once

namespace s4ext::cpu {
namespace {

template <class T>
class Merge {
 public:
  explicit Merge(const MergeArgs& args) : args_(args), evens_(args.evens()), odds_(args.odds()) {}

  void run(Context& context) const {
    for_each_item(
        context, args_.images, 1, [&](Arena& arena) { return lay_out(arena); },
        [&](const Scratch& s, int64_t image, int64_t) {
          find_partners(s, image);
          choose(s);
          write(s, image);
        });
  }

 private:
  static constexpr int64_t kStays = -1;

  struct Scratch {
    Matrix<float> units, cosines;
    Panels<float> odd_units;
    float *best, *sums;
    int64_t *partners, *going;
  };

  Scratch lay_out(Arena& arena) const {
    return {arena.matrix<float>(std::max(evens_.count, odds_.count), args_.head_dim),
            arena.matrix<float>(kQueryBlock, odds_.count),
            arena.panels<float>(odds_.count, args_.head_dim),
            arena.take<float>(evens_.count),
            arena.take<float>(args_.width),
            arena.take<int64_t>(evens_.count),
            arena.take<int64_t>(args_.count)};
  }

  void stage_unit_keys(int64_t image, Half half, Matrix<float> to) const {
    for (int64_t i = 0; i < half.count; ++i) {
      const T* key = matrix_of<T>(args_.keys, image).row(half.token(i));
      Floats squares = {};
      for_each_vector(
          args_.head_dim, S4EXT_VISITOR(int64_t column, int lanes) {
            const Floats values = load(key + column, lanes);
            squares = fma(values, values, squares);
          });
      const float scale = 1 / std::max(std::sqrt(sum_lanes(squares)[0]), kShortestKey);
      for_each_vector(
          args_.head_dim, S4EXT_VISITOR(int64_t column, int lanes) {
            store(to.row(i) + column, load(key + column, lanes) * scale, kLanes);
          });
    }
  }

  void find_partners(const Scratch& s, int64_t image) const {
    stage_unit_keys(image, odds_, s.units);
    pack_rows(s.units, odds_.count, args_.head_dim, s.odd_units);
    stage_unit_keys(image, evens_, s.units);
    for (int64_t first = 0; first < evens_.count; first += kQueryBlock) {
      const int64_t count = std::min(kQueryBlock, evens_.count - first);
      multiply(s.units.from(first), count, s.odd_units, {0, odds_.count}, kNoBias,
               OneCut{args_.head_dim}, IntoScratch<float>{s.cosines});
      for (int64_t row = 0; row < count; ++row) {
        std::tie(s.best[first + row], s.partners[first + row]) = best_of(s.cosines.row(row));
      }
    }
  }

  // The largest of an even token's cosines, and the first odd token that has it.
  std::pair<float, int64_t> best_of(const float* cosines) const {
    Floats best = splat(kBelowAnyCosine);
    Ints places = {};
    for_each_vector(
        odds_.count, S4EXT_VISITOR(int64_t odd, int lanes) {
          const Floats next = first_lanes(load(cosines + odd, kLanes), lanes, kBelowAnyCosine);
          places = next > best ? lane_numbers(kAllLanes) + static_cast<int32_t>(odd) : places;
          best = max(next, best);
        });
    const Floats largest = max_lanes(best), earliness = -__builtin_convertvector(places, Floats);
    const Floats none = splat(-std::numeric_limits<float>::infinity());
    return {largest[0], static_cast<int64_t>(-max_lanes(best == largest ? earliness : none)[0])};
  }

  // Leaves a partner only to the `count` best, and lists those.
  void choose(const Scratch& s) const {
    int64_t* going = s.going;
    for (int64_t even = 0; even < evens_.count; ++even) {
      int rank = 0;
      for (int64_t other = 0; other < even; ++other) rank += s.best[other] >= s.best[even];
      for (int64_t other = even; other < evens_.count; ++other)
        rank += s.best[other] > s.best[even];
      if (rank < args_.count) {
        *going++ = even;
      } else {
        s.partners[even] = kStays;
      }
    }
  }

  void write(const Scratch& s, int64_t image) const {
    const int64_t width = args_.width, kept = args_.tokens - args_.count;
    const Matrix<const T> x = matrix_of<T>(args_.x, image);
    T* out = static_cast<T*>(args_.out) + image * kept * width;
    T* out_size = static_cast<T*>(args_.out_sizes) + image * kept;
    const auto emit = [&](int64_t token, int64_t as_partner) {
      const float own = size_of<T>(args_.sizes, image, token);
      float total = own;
      bool is_alone = true;
      for (const int64_t even : std::span(s.going, args_.count)) {
        if (s.partners[even] != as_partner) continue;
        if (std::exchange(is_alone, false)) {
          std::memset(s.sums, 0, round_up(width, kLanes) * sizeof(float));
          add_row(s.sums, x.row(token), width, own);
        }
        const float size = size_of<T>(args_.sizes, image, evens_.token(even));
        add_row(s.sums, x.row(evens_.token(even)), width, size);
        total += size;
      }
      if (is_alone) {
        std::memcpy(out, x.row(token), width * sizeof(T));
      } else {
        store_mean(out, s.sums, width, total);
      }
      store(out_size++, splat(total), 1);
      out += width;
    };
    for (int64_t token = 0; token < args_.prefix; ++token) emit(token, kStays);
    for (int64_t even = 0; even < evens_.count; ++even) {
      if (s.partners[even] == kStays) emit(evens_.token(even), kStays);
    }
    for (int64_t odd = 0; odd < odds_.count; ++odd) emit(odds_.token(odd), odd);
  }

  const MergeArgs& args_;
  Half evens_, odds_;
};

template <class T>
void merge(const MergeArgs& args, Context& context) {
  Merge<T>(args).run(context);
}

}  // namespace
}  // namespace s4ext::cpu
