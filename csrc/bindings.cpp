// The Python module sapwood.backends.cpu._native. _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "runtime/program.h"

namespace nb = nanobind;
using namespace sapwood;

namespace {

template <class T, size_t kRank>
using Array = nb::ndarray<const T, nb::ndim<kRank>, nb::c_contig, nb::device::cpu>;

template <class T>
void read(nb::handle object, const char* name, T& field) {
  if (!nb::try_cast(object.attr(name), field)) {
    throw std::invalid_argument(std::string(name) + " has the wrong type or is out of range");
  }
}

void append_draws(nb::handle objects, std::vector<Draw>& draws) {
  for (nb::handle object : objects) {
    Draw& draw = draws.emplace_back();
    read(object, "given_token", draw.given_token);
    read(object, "num_logprobs", draw.num_logprobs);
    read(object, "noise_key", draw.noise_key);
    read(object, "temperature", draw.temperature);
    read(object, "top_p", draw.top_p);
    read(object, "min_p", draw.min_p);
    read(object, "top_k", draw.top_k);
    read(object, "repetition_penalty", draw.repetition_penalty);
    read(object, "presence_penalty", draw.presence_penalty);
    read(object, "frequency_penalty", draw.frequency_penalty);
    read(object, "history", draw.history);
    read(object, "num_prompt_tokens", draw.num_prompt_tokens);
    read(object, "bias", draw.bias);
    read(object, "banned", draw.banned);
    nb::bytes allowed;
    read(object, "allowed", allowed);
    draw.allowed.assign(allowed.c_str(), allowed.c_str() + allowed.size());
  }
}

Batch read_batch(nb::handle object, std::vector<Draw>& draws) {
  Batch batch;
  for (nb::handle item : object) {
    Chunk& chunk = batch.emplace_back();
    read(item, "token_ids", chunk.token_ids);
    read(item, "start", chunk.start);
    read(item, "page_ids", chunk.page_ids);
    const size_t before = draws.size();
    append_draws(item.attr("draws"), draws);
    chunk.num_outputs = int(draws.size() - before);
  }
  return batch;
}

// Runs `body` with the device held and the GIL released.
template <class Body>
auto on_device(Device& device, const Body& body) {
  nb::gil_scoped_release release;
  std::lock_guard lock(device.mutex);
  return body();
}

nb::list to_python(const std::vector<Drawn>& results) {
  nb::list list;
  for (const Drawn& r : results) list.append(nb::make_tuple(r.token_id, r.logprob, r.rank, r.top));
  return list;
}

nb::list step(Program& program, nb::handle object) {
  std::vector<Draw> draws;
  const Batch batch = read_batch(object, draws);
  return to_python(on_device(program.device(), [&] {
    program.run(batch);
    return program.sample(draws);
  }));
}

nb::bytes forward(Program& program, nb::handle object) {
  std::vector<Draw> draws;
  const Batch batch = read_batch(object, draws);
  const auto rows = on_device(program.device(), [&] {
    const std::span<const float> result = program.run(batch);
    return std::vector<float>(result.begin(), result.end());
  });
  return nb::bytes(rows.data(), rows.size() * sizeof(float));
}

nb::list sample(Device& device, Array<float, 2> logits, nb::handle objects) {
  std::vector<Draw> draws;
  append_draws(objects, draws);
  require(draws.size() == logits.shape(0), "each row needs one draw");
  return to_python(on_device(
      device, [&] { return Sampler(device).sample(logits.data(), int(logits.shape(1)), draws); }));
}

using RowArray = nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu>;

// Keeps the array alive.
StoredRows stored_rows(RowArray array) {
  require(array.stride(0) >= 0 && (array.stride(1) == 1 || array.shape(1) == 1),
          "the bytes of a row must be in order");
  return {{std::make_shared<RowArray>(array), array.data()},
          array.shape(0),
          array.shape(1),
          size_t(array.stride(0))};
}

void copy_page(Program& program, int source, int target) {
  on_device(program.device(), [&] { program.cache().copy_page(source, target); });
}

nb::bytes read_page(Program& program, int page_id) {
  KvCache& cache = program.cache();
  require(cache.has_page(page_id), "no such page");
  return nb::bytes(cache.page(page_id), cache.page_bytes());
}

void write_page(Program& program, int page_id, Array<uint8_t, 1> data) {
  const std::span bytes(data.data(), data.size());
  on_device(program.device(), [&] { program.cache().write_page(page_id, bytes); });
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A daemon thread may still hold a model as Python exits.
  module.attr("PAGE_TOKENS") = kPageTokens;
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
      .value("gelu_tanh", Nonlinearity::kGeluTanh);
  nb::class_<Mlps>(module, "Mlps")
      .def(nb::init<std::vector<MatrixRef>, std::vector<MatrixRef>, Nonlinearity>());

  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Device>, bool>())
      .def("embed", &Program::embed)
      .def("rms_norm", &Program::rms_norm)
      .def("add", &Program::add)
      .def("linear", &Program::linear)
      .def("layer_norm", &Program::layer_norm)
      .def("scale", &Program::scale)
      .def("soft_cap", &Program::soft_cap)
      .def("take_columns", &Program::take_columns)
      .def("mlp", &Program::mlp)
      .def("experts", &Program::experts)
      .def("rope_angles", &Program::rope_angles)
      .def("rope", &Program::rope)
      .def("attention", &Program::attention)
      .def("output_rows", &Program::output_rows)
      .def("finish", &Program::finish)
      .def("page_bytes", [](Program& program) { return program.cache().page_bytes(); })
      .def("allocate_pages", [](Program& program, int count) { program.cache().allocate(count); })
      .def("copy_page", copy_page)
      .def("read_page", read_page)
      .def("write_page", write_page)
      .def("forward", forward)
      .def("step", step);
}
