// The depthwise 3x3 convolution, with its bias, residual and GELU, in one pass over the map. A run
// of neighbouring tokens holds its sums in registers, so that each input serves up to three.
#pragma once

namespace s4ext::cpu {
namespace {

// Two vectors of channels. They are the even and the odd ones where that makes bf16 cheap to widen.
struct Channels {
  static constexpr int kCount = 2 * kLanes;
  Floats first, second;

  template <class T>
  static S4EXT_INLINE Channels at(const T* from, int count) {
#ifdef S4EXT_BF16_DOT
    if constexpr (std::is_same_v<T, Bf16>) {
      const Words pairs = count == kCount ? load_vector<Words>(from) : load_pairs(from, count);
      return {(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000)};
    }
#endif
    return {load(from, lanes_within(count)), load(from + kLanes, lanes_within(count - kLanes))};
  }

  template <class T>
  S4EXT_INLINE void store_to(T* to, int count) const {
#ifdef S4EXT_BF16_DOT
    if constexpr (std::is_same_v<T, Bf16>) return store_interleaved(to, first, second, count);
#endif
    store(to, first, lanes_within(count));
    store(to + kLanes, second, lanes_within(count - kLanes));
  }

  S4EXT_INLINE void add_product(const Channels& a, const Channels& b) {
    first = fma(a.first, b.first, first);
    second = fma(a.second, b.second, second);
  }
};

template <class T>
class Depthwise {
 public:
  Depthwise(const DepthwiseArgs& args, Context& context) : args_(args) {
    const int64_t channels = args.channels;
    zeros_ = shared_scratch(context, [&](Arena& arena) {
      filters_ = arena.take<Filter>(ceil_div(channels, Channels::kCount));
      return arena.take<T>(channels);
    });
    std::memset(zeros_, 0, channels * sizeof(T));
    for (int64_t channel = 0; channel < channels; channel += Channels::kCount) {
      const auto count = static_cast<int>(std::min<int64_t>(Channels::kCount, channels - channel));
      Filter& filter = filters_[channel / Channels::kCount];
      filter.bias = Channels::at(static_cast<const T*>(args.bias) + channel, count);
      for (int tap = 0; tap < 9; ++tap) {
        filter.taps[tap / 3][tap % 3] =
            Channels::at(matrix_of<T>(args.filter).row(tap) + channel, count);
      }
    }
  }

  void run(Context& context) const {
    const int64_t side = args_.map_side, lines = args_.images * side;
    for_each_item(
        context, lines, item_size(lines, std::max(side, kItemRows / side), 1, context),
        [](Arena&) { return nullptr; },
        [&](auto, int64_t first, int64_t count) {
          for (int64_t line = first; line < first + count; ++line) {
            int64_t left = 0;
            for (; left + kRun <= side; left += kRun)
              convolve<kRun>(line / side, line % side, left);
            for (; left < side; ++left) convolve<1>(line / side, line % side, left);
          }
        });
  }

 private:
  // What the registers hold. 7 divides the usual maps.
  static constexpr int kRun = kTileVectors > 2 ? 7 : 4;

  struct Filter {
    Channels bias, taps[3][3];
  };

  // The run of tokens that starts at (y, left).
  template <int kTokens>
  __attribute__((noinline)) void convolve(int64_t image, int64_t y, int64_t left) const {
    const int64_t side = args_.map_side, channels = args_.channels, first = y * side + left;
    const Matrix<const T> x = matrix_of<T>(args_.x, image);
    const Matrix<const T> residual = matrix_of<T>(args_.residual, image).from(first);
    const Matrix<T> out =
        Matrix<T>{static_cast<T*>(args_.out), channels}.from(image * side * side + first);
    const T* inputs[3][kTokens + 2];
    for (int dy = 0; dy < 3; ++dy) {
      for (int dx = 0; dx < kTokens + 2; ++dx) {
        const int64_t row = y + dy - 1, column = left + dx - 1;
        const bool is_inside = row >= 0 && row < side && column >= 0 && column < side;
        inputs[dy][dx] = is_inside ? x.row(row * side + column) : zeros_;
      }
    }
    const bool with_gelu = args_.gelu;
    const Gelu<T> gelu = gelu_;
    const auto convolve_channels = S4EXT_VISITOR(int64_t channel, int count) {
      const Filter& filter = filters_[channel / Channels::kCount];
      Channels sums[kTokens];
      S4EXT_UNROLL
      for (int i = 0; i < kTokens; ++i) {
        sums[i] = filter.bias;
        prefetch(x.data, (first + side + kTokens + 1 + i) * x.ld + channel);
        prefetch(out.data, (kTokens + i) * out.ld + channel);
      }
      S4EXT_UNROLL
      for (int dy = 0; dy < 3; ++dy) {
        S4EXT_UNROLL
        for (int i = 0; i < kTokens + 2; ++i) {
          const Channels input = Channels::at(inputs[dy][i] + channel, count);
          S4EXT_UNROLL
          for (int dx = 0; dx < 3; ++dx) {
            if (i >= dx && i - dx < kTokens) sums[i - dx].add_product(input, filter.taps[dy][dx]);
          }
        }
      }
      S4EXT_UNROLL
      for (int i = 0; i < kTokens; ++i) {
        const Channels added = Channels::at(residual.row(i) + channel, count);
        sums[i] = {sums[i].first + added.first, sums[i].second + added.second};
      }
      if (with_gelu) {
        S4EXT_UNROLL
        for (Channels& sum : sums) sum = {gelu(sum.first), gelu(sum.second)};
      }
      S4EXT_UNROLL
      for (int i = 0; i < kTokens; ++i) sums[i].store_to(out.row(i) + channel, count);
    };
    int64_t channel = 0;
    for (; channel + Channels::kCount <= channels; channel += Channels::kCount) {
      convolve_channels(channel, Channels::kCount);
    }
    if (channel < channels) convolve_channels(channel, channels % Channels::kCount);
  }

  const DepthwiseArgs& args_;
  Filter* filters_;
  T* zeros_;  // the padding's token
  Gelu<T> gelu_ = {};
};

template <class T>
void depthwise(const DepthwiseArgs& args, Context& context) {
  Depthwise<T>(args, context).run(context);
}

}  // namespace
}  // namespace s4ext::cpu
