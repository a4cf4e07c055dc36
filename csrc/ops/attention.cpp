// Records the attention ops, having checked their shapes.

#include "ops/bindings.h"
#include "runtime/passages.h"

namespace sapwood::ops {
namespace {

// Records attention over keys that are already stored. `value_queries` is -1 for none.
// The result may take their place, since a task reads its own before it writes any.
Value attend(Program& p, const AttentionLayer& layer, Value queries, Value value_queries,
             bool is_in_place) {
  const int width = layer.num_query_heads * layer.kv.dims.value;
  const bool per_output = p.per_output(queries), is_latent = value_queries >= 0;
  require(
      !is_latent || (p.width(value_queries) == width && p.per_output(value_queries) == per_output),
      "attention's value queries do not match its heads");
  std::vector<Value> inputs{p.contiguous(queries)};
  if (is_latent) inputs.push_back(p.contiguous(value_queries));
  require(is_latent || !is_in_place, "attention's result can replace only its value queries");
  const Value out = is_in_place ? inputs[1] : p.define(width, per_output);
  p.record(inputs, is_in_place ? std::vector<Value>{} : std::vector{out}, [=, &p] {
    const AttentionInputs rows{p.row(inputs[0]), is_latent ? p.row(inputs[1]) : nullptr,
                               per_output};
    if (!per_output) weigh_keys(p.device(), p.cache(), layer, p.batch(), rows.queries);
    p.attention.attend(layer, rows, p.row(out));
  });
  return out;
}

Value attention(Program& p, Value queries, Value keys, Value values, int head_dim, float scale,
                int window, float soft_cap, int group, std::vector<float> sinks,
                std::vector<float> relative_bias, bool ignores_spans, Value value_queries,
                bool is_in_place) {
  require(head_dim > 0 && window >= 0 && p.width(keys) % head_dim == 0 &&
              p.width(values) % (p.width(keys) / head_dim) == 0 &&
              p.width(queries) % p.width(keys) == 0 && !p.per_output(queries) &&
              !p.per_output(keys) && !p.per_output(values),
          "attention's inputs do not form whole groups of heads");
  const int num_heads = p.width(queries) / head_dim, num_kv_heads = p.width(keys) / head_dim;
  require(sinks.empty() || int(sinks.size()) == num_heads, "attention needs a sink for each head");
  require(relative_bias.empty() || int(relative_bias.size() % (2 * num_heads)) == num_heads,
          "attention's bias needs an odd number of distances for each head");
  const int value_dim = p.width(values) / num_kv_heads;
  const AttentionLayer layer{
      .kv = p.cache().add_layer(group, num_kv_heads, head_dim, value_dim, window),
      .num_query_heads = num_heads,
      .scale = scale,
      .soft_cap = soft_cap,
      .window = window,
      .is_bidirectional = !p.cache().is_persistent(),
      .ignores_spans = ignores_spans,
      .sinks = std::move(sinks),
      .bias = {relative_bias, num_heads}};
  keys = p.contiguous(keys), values = p.contiguous(values);
  p.record({keys, values}, {},
           [=, &p, kv = layer.kv] { p.attention.store(kv, p.row(keys), p.row(values)); });
  const Value out = attend(p, layer, queries, value_queries, is_in_place);
  p.attention.layers.emplace(out, layer);
  return out;
}

Value shared_attention(Program& p, Value queries, Value source) {
  const auto found = p.attention.layers.find(source);
  require(found != p.attention.layers.end() && p.cache().is_persistent(),
          "only a decoder's attention layer has a cache to share");
  const AttentionLayer& layer = found->second;
  require(p.width(queries) == layer.num_query_heads * layer.kv.dims.key,
          "layers that share a cache must have the same heads");
  return attend(p, layer, queries, -1, false);
}

const Bindings kAttentionBindings([](nb::module_&, ProgramClass& program) {
  program.def("attention", attention, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
              nb::arg(), nb::arg(), nb::arg("group") = 0, nb::arg("sinks") = nb::tuple(),
              nb::arg("relative_bias") = nb::tuple(), nb::arg("ignores_spans") = false,
              nb::arg("value_queries") = -1, nb::arg("is_in_place") = false);
  program.def("shared_attention", shared_attention);
  program.def("page_places", [](Program& p) { return p.cache().places(); });
});

}  // namespace
}  // namespace sapwood::ops
