// Each operator checks its arguments and runs its kernel, on outputs that the caller allocates.
#pragma once

#include "bindings/arguments.h"

namespace s4ext::bindings {

void linear(Call& call, const View& x, const OptionalView& norm_weight,
            const OptionalView& norm_bias, double eps, const View& weight, const OptionalView& bias,
            bool gelu, const OptionalView& residual, const Output& out);

void norm(Call& call, const View& x, const OptionalView& weight, const OptionalView& bias,
          double eps, const OptionalView& token_sizes, const Output& out);

void mlp(Call& call, const View& x, const OptionalView& norm_weight, const OptionalView& norm_bias,
         double eps, const View& w1, const OptionalView& b1, int64_t activation, bool gated,
         const std::vector<View>& w2, const std::vector<View>& b2,
         const std::vector<int64_t>& hidden, bool add_input, const std::vector<Output>& outs);

// With `mean_keys`, the second half of `outs` takes them.
void attention(Call& call, const View& x, const OptionalView& norm_weight,
               const OptionalView& norm_bias, double eps, const View& w_qkv,
               const OptionalView& b_qkv, const std::vector<View>& w_out,
               const std::vector<View>& b_out, const std::vector<int64_t>& num_heads,
               int64_t head_dim, const OptionalView& q_norm_weight, const OptionalView& q_norm_bias,
               double q_eps, const OptionalView& k_norm_weight, const OptionalView& k_norm_bias,
               double k_eps, const OptionalView& key_tables, const OptionalView& value_tables,
               int64_t grid_rows, const OptionalView& window_bias, int64_t shift, int64_t queries,
               bool add_input, const OptionalView& token_sizes, bool mean_keys, int64_t key_dim,
               const std::vector<Output>& outs);

void attend(Call& call, const View& q, const View& k, const View& v, int64_t head_dim,
            const OptionalView& token_sizes, const Output& out);

void depthwise(Call& call, const View& x, const View& filter, const View& bias,
               const View& residual, bool gelu, const Output& out);

void elementwise(Call& call, const View& x, const OptionalView& bias, int64_t activation,
                 const Output& out);

void merge(Call& call, const View& x, const View& keys, const OptionalView& token_sizes,
           int64_t prefix, int64_t count, const Output& out_sizes, const Output& out);

}  // namespace s4ext::bindings
