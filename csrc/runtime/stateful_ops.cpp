// Records each op that keeps state in the cache's pages, having checked its shapes.
#include <algorithm>

#include "runtime/program.h"

namespace sapwood {

using Value = Program::Value;

Value Program::attention(Value queries, Value keys, Value values, int head_dim, float scale,
                         int window, float soft_cap, int group) {
  require(head_dim > 0 && window >= 0 && width(keys) % head_dim == 0 &&
              width(keys) == width(values) && width(queries) % width(keys) == 0 &&
              !per_output(queries) && !per_output(keys) && !per_output(values),
          "attention's inputs do not form whole groups of heads");
  require(group == 0 || (group > 0 && group < 1 << 10 && window > 0 && cache_.is_persistent()),
          "only a decoder's window layers may be in a group other than 0");
  queries = contiguous(queries), keys = contiguous(keys), values = contiguous(values);
  const Value out = define(width(queries), false);
  const AttentionLayer layer{cache_.add_layer(group, width(keys) / head_dim, head_dim, window),
                             width(queries) / width(keys),
                             scale,
                             soft_cap,
                             window,
                             !cache_.is_persistent()};
  record({queries, keys, values}, {out}, [=, this] {
    attention_.store(layer.kv, row(keys), row(values));
    attention_.attend(layer, row(queries), row(out));
  });
  return out;
}

Value Program::causal_conv(Value x, std::vector<float> weights, int num_taps,
                           std::optional<Nonlinearity> nonlinearity) {
  require(num_taps >= 1 && num_taps <= CausalConv::kMaxTaps, "a convolution takes 1 to 64 taps");
  require(weights.size() == size_t(width(x)) * num_taps && !per_output(x),
          "a convolution's weight does not match its input");
  const Value out = define(width(x), false);
  const CausalConv conv(*device_, cache_, weights, num_taps, nonlinearity);
  record({x}, {out}, [=, this] { conv.run(*batch_, rows(x), rows(out)); });
  return out;
}

Value Program::gated_delta_rule(Value queries, Value keys, Value values, Value a, Value b,
                                int key_dim, int value_dim, std::vector<int> key_heads,
                                std::vector<float> decay_rate, std::vector<float> dt_bias) {
  const std::vector<Value> inputs{queries, keys, values, a, b};
  const size_t num_heads = key_heads.size();
  const auto is_key_head = [&](int head) { return head >= 0 && head < width(keys) / key_dim; };
  require(key_dim > 0 && value_dim > 0 && width(keys) % key_dim == 0 &&
              width(queries) == width(keys) && size_t(width(values)) == num_heads * value_dim &&
              std::ranges::all_of(key_heads, is_key_head) &&
              std::ranges::none_of(inputs, [&](Value x) { return per_output(x); }),
          "the delta rule's inputs do not form whole heads");
  require(size_t(width(a)) == num_heads && size_t(width(b)) == num_heads &&
              decay_rate.size() == num_heads && dt_bias.size() == num_heads,
          "the delta rule needs gates for each value head");
  const Value out = define(width(values), false);
  const DeltaRule rule(*device_, cache_, {key_dim, value_dim, key_heads, decay_rate, dt_bias});
  record(inputs, {out}, [=, this] {
    rule.run(*batch_, {rows(queries), rows(keys), rows(values), rows(a), rows(b)}, rows(out),
             delta_scratch_);
  });
  return out;
}

}  // namespace sapwood
