// The Python module sapwood.backends.cpu._native. _native.pyi describes it.
#include "ops/bindings.h"

#include "runtime/passages.h"
#include "step_inputs.h"

namespace nb = nanobind;
using namespace sapwood;

namespace {

// Runs `body` with the GIL released and some locks held, which are taken in this order.
template <class Body, class Lock, class... Locks>
auto holding(const Body& body, Lock& first, Locks&... others) {
  nb::gil_scoped_release release;
  std::lock_guard outer(first);
  [[maybe_unused]] std::scoped_lock inner(others...);
  return body();
}

using Rows = nb::ndarray<nb::numpy, float, nb::ndim<2>>;

Rows to_python(std::vector<float> values, size_t width) {
  auto* kept = new std::vector<float>(std::move(values));
  const nb::capsule owner(kept,
                          [](void* x) noexcept { delete static_cast<std::vector<float>*>(x); });
  return Rows(kept->data(), {kept->size() / width, width}, owner);
}

std::vector<float> copy_of(std::span<const float> values) { return {values.begin(), values.end()}; }

nb::list to_python(const std::vector<SampledToken>& results) {
  nb::list list;
  for (const SampledToken& r : results)
    list.append(nb::make_tuple(r.token_id, r.logprob, r.rank, r.top));
  return list;
}

nb::list step(Program& program, nb::handle object) {
  const Step step(object, true);
  const auto run = [&] {
    program.run(step.batch);
    return program.sample(step.samples.specs);
  };
  return to_python(holding(run, program.mutex, program.device().mutex));
}

Rows forward(Program& program, nb::handle object) {
  const Step step(object, false);
  const auto run = [&] {
    auto values = copy_of(program.run(step.batch));
    program.release_large_activations();
    return values;
  };
  return to_python(holding(run, program.mutex, program.device().mutex), program.result_width());
}

Rows read_hidden_states(Program& program) {
  auto values = holding([&] { return copy_of(program.read_hidden_states()); }, program.mutex);
  return to_python(std::move(values), program.hidden_states_width());
}

nb::list sample(Device& device, Array<float, 2> logits, nb::handle objects) {
  SampleSpecs samples;
  samples.append(objects);
  require(samples.specs.size() == logits.shape(0), "each row needs one sample spec");
  const auto run = [&] {
    return Sampler(device).sample(logits.data(), int(logits.shape(1)), samples.specs);
  };
  return to_python(holding(run, device.mutex));
}

std::vector<std::tuple<int, int, int, int>> panel_items(Device& device, int num_tiles,
                                                        std::vector<int> num_panels) {
  std::vector<std::tuple<int, int, int, int>> found;
  const PanelItems items(device.topology, num_tiles, num_panels);
  for (int i = 0; i < items.size(); ++i) {
    const auto [tile, matrix, panel] = items[i];
    found.emplace_back(tile, matrix, panel,
                       device.topology.share_of_panel(panel, num_panels[matrix]));
  }
  return found;
}

void set_adapter(Program& program, int slot, std::shared_ptr<Adapter> adapter) {
  holding([&] { program.set_adapter(slot, adapter); }, program.mutex);
}

void copy_page(Program& program, int source, int target) {
  holding([&] { program.cache().copy_page(source, target); }, program.mutex);
}

void move_tokens(Program& program, std::vector<std::vector<float>> frequencies,
                 std::vector<int> source, int from, std::vector<int> target, int to, int count) {
  std::vector<KvLayer> layers;
  for (const auto& [_, layer] : program.attention.layers) layers.push_back(layer.kv);
  const auto run = [&] {
    move_kv(program.device(), program.cache(), layers, frequencies, {source, from}, {target, to},
            count);
  };
  holding(run, program.mutex, program.device().mutex);
}

nb::bytes read_page(Program& program, int page_id) {
  PagedCache& cache = program.cache();
  require(cache.has_page(page_id), "no such page");
  return nb::bytes(cache.page(page_id), cache.page_bytes());
}

void write_page(Program& program, int page_id, Array<uint8_t, 1> data) {
  const std::span bytes(data.data(), data.size());
  holding([&] { program.cache().write_page(page_id, bytes); }, program.mutex);
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A daemon thread may still hold a model as Python exits.
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("MAX_PENDING") = kMaxPending;
  module.attr("PANEL_ROWS") = kPanelRows;

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int, std::vector<Topology::Node>>(), nb::arg(), nb::arg(),
           nb::arg("nodes") = nb::tuple())
      .def_prop_ro("instruction_set", [](Device& device) { return device.kernels.name; })
      .def("end_arena", [](Device& device) { device.arena.end(); })
      .def("start_timing", [](Device& device) { device.pool.item_times.emplace(); })
      .def("end_timing",
           [](Device& device) { return std::exchange(device.pool.item_times, {}).value(); })
      .def("panel_items", panel_items)
      .def("sample", sample);

  ops::ProgramClass program(module, "Program");
  program.def(nb::init<std::shared_ptr<Device>, bool, bool>())
      .def("input_embeddings", &Program::input_embeddings)
      .def("hidden_states", &Program::hidden_states)
      .def("split", &Program::split)
      .def("output_rows", &Program::output_rows)
      .def("finish", &Program::finish)
      .def("page_bytes", [](Program& program) { return program.cache().page_bytes(); })
      .def("state_pages", [](Program& program) { return program.cache().state_pages(); })
      .def("allocate_pages", [](Program& program, int count) { program.cache().allocate(count); })
      .def("copy_page", copy_page)
      .def("move_kv", move_tokens)
      .def("read_page", read_page)
      .def("write_page", write_page)
      .def("set_adapter", set_adapter)
      .def("read_hidden_states", read_hidden_states)
      .def("forward", forward)
      .def("step", step);
  for (const auto bind : ops::Bindings::all()) bind(module, program);
}
