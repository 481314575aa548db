// A GELU to within 4e-4, far below a step of int8. Multiplications share their ports with the dot
// product, so it has as few as can be.
#pragma once

namespace s4ext::cpu {
namespace {

#if defined(S4EXT_AVX512) || defined(S4EXT_AVX2)
// gelu(x) = max(x, 0) + dip(|x|), with a polynomial piece of the dip in each lane of a register.
class CoarseGelu {
 public:
  S4EXT_INLINE Floats operator()(Floats x) const {
    const Floats a = min(splat(kLimit), magnitude(x));
    const auto piece = (Ints)(a + kRounder * kPieceWidth);
    Floats dip = term(kTerms - 1, piece);
    S4EXT_UNROLL
    for (int i = kTerms - 2; i >= 0; --i) dip = fma(dip, a, term(i, piece));
    return dip + max(Floats{}, x);
  }

 private:
  static constexpr int kTerms = kLanes == 16 ? 3 : 4;
  static constexpr float kPieceWidth = 4.0f / kLanes, kLimit = (kLanes - 0.51f) * kPieceWidth;

  struct Table {
    Floats terms[kTerms];
  };

  S4EXT_INLINE Floats term(int power, Ints piece) const {
#ifdef S4EXT_AVX512
    return _mm512_permutexvar_ps((__m512i)piece, table_.terms[power]);
#else
    return _mm256_permutevar8x32_ps(table_.terms[power], (__m256i)piece);
#endif
  }

  // Each piece meets the dip at even steps, from end to end. The last ends at 0.
  static Table fit() {
    Table table{};
    for (int piece = 0; piece < kLanes; ++piece) {
      const double begin = std::max(0.0, (piece - 0.5) * kPieceWidth);
      const double end = std::min<double>(kLimit, (piece + 0.5) * kPieceWidth);
      double nodes[kTerms], dips[kTerms];
      for (int i = 0; i < kTerms; ++i) {
        const double a = nodes[i] = std::lerp(begin, end, i / (kTerms - 1.0));
        dips[i] = a == kLimit ? 0 : -a * std::erfc(a / std::numbers::sqrt2) / 2;
      }
      const auto terms = interpolate(nodes, dips);
      for (int k = 0; k < kTerms; ++k) table.terms[k][piece] = static_cast<float>(terms[k]);
    }
    return table;
  }

  static const Table& fitted() {
    static const Table table = fit();
    return table;
  }

  Table table_ = fitted();
};
#else
using CoarseGelu = Gelu<Bf16>;
#endif

}  // namespace
}  // namespace s4ext::cpu
