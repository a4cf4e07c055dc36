// The Python module sapwood.backends.cpu._native. _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "runtime/program.h"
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
  const auto run = [&] { return copy_of(program.run(step.batch)); };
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

using LoraArrays = std::tuple<MatrixRef, LoraDtype, float, Array<uint8_t, 2>, Array<uint8_t, 2>>;

void make_adapter(Adapter* place, const std::vector<LoraArrays>& loras) {
  std::vector<Adapter::Source> sources;
  for (const auto& [matrix, type, scale, a, b] : loras) {
    sources.push_back(
        {matrix, type, scale, a.shape(0), {a.data(), a.size()}, {b.data(), b.size()}});
  }
  nb::gil_scoped_release release;
  new (place) Adapter(sources);
}

void set_adapter(Program& program, int slot, std::shared_ptr<Adapter> adapter) {
  holding([&] { program.set_adapter(slot, adapter); }, program.mutex);
}

using RowArray = nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu>;

// The result keeps the array alive.
StoredRows stored_rows(RowArray array) {
  require(array.stride(0) >= 0 && (array.stride(1) == 1 || array.shape(1) == 1),
          "the bytes of a row must be in order");
  return {{std::make_shared<RowArray>(array), array.data()},
          array.shape(0),
          array.shape(1),
          size_t(array.stride(0))};
}

void copy_page(Program& program, int source, int target) {
  holding([&] { program.cache().copy_page(source, target); }, program.mutex);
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
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("instruction_set", [](Device& device) { return device.kernels.name; })
      .def("sample", sample);

  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<std::shared_ptr<Device>, const std::string&, int, int, std::vector<float>,
                    std::vector<uint32_t>>())
      .def("set_scale", &Matrix::set_scale)
      .def("fill",
           [](Matrix& matrix, int first_row, RowArray array) {
             const StoredRows rows = stored_rows(array);
             nb::gil_scoped_release release;
             matrix.fill(first_row, rows);
           })
      .def("map", [](Matrix& matrix, RowArray array, std::vector<uint32_t> order) {
        matrix.map(stored_rows(array), std::move(order));
      });

  nb::enum_<Nonlinearity>(module, "Nonlinearity")
      .value("silu", Nonlinearity::kSilu)
      .value("gelu_tanh", Nonlinearity::kGeluTanh)
      .value("gelu", Nonlinearity::kGelu)
      .value("sigmoid", Nonlinearity::kSigmoid);
  nb::enum_<LoraDtype>(module, "LoraDtype")
      .value("F32", LoraDtype::kF32)
      .value("F16", LoraDtype::kF16)
      .value("BF16", LoraDtype::kBF16);
  nb::class_<Adapter>(module, "Adapter").def("__init__", make_adapter);
  nb::class_<Mlps>(module, "Mlps")
      .def(nb::init<std::vector<MatrixRef>, std::vector<MatrixRef>, Nonlinearity>());

  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Device>, bool, bool>())
      .def("input_embeddings", &Program::input_embeddings)
      .def("concatenate", &Program::concatenate)
      .def("hidden_states", &Program::hidden_states)
      .def("embed", &Program::embed)
      .def("rms_norm", &Program::rms_norm)
      .def("add", &Program::add)
      .def("multiply", &Program::multiply)
      .def("activation", &Program::activation)
      .def("split", &Program::split)
      .def("linear", &Program::linear)
      .def("layer_norm", &Program::layer_norm)
      .def("scale", &Program::scale)
      .def("soft_cap", &Program::soft_cap)
      .def("take_columns", &Program::take_columns)
      .def("mlp", &Program::mlp)
      .def("route", &Program::route)
      .def("experts", &Program::experts)
      .def("rope_angles", &Program::rope_angles)
      .def("rope", &Program::rope)
      .def("attention", &Program::attention, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg("group") = 0)
      .def("causal_conv", &Program::causal_conv, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("gated_delta_rule", &Program::gated_delta_rule)
      .def("output_rows", &Program::output_rows)
      .def("finish", &Program::finish)
      .def("page_bytes", [](Program& program) { return program.cache().page_bytes(); })
      .def("state_pages", [](Program& program) { return program.cache().state_pages(); })
      .def("allocate_pages", [](Program& program, int count) { program.cache().allocate(count); })
      .def("copy_page", copy_page)
      .def("read_page", read_page)
      .def("write_page", write_page)
      .def("set_adapter", set_adapter)
      .def("read_hidden_states", read_hidden_states)
      .def("forward", forward)
      .def("step", step);
}
