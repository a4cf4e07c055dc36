// Reads a step's Python objects, which sapwood.core.batch defines, into the runtime's structs.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <string>
#include <unordered_map>

#include "ops/bindings.h"
#include "runtime/batch.h"
#include "runtime/sampler.h"

namespace sapwood {

namespace nb = nanobind;

using ops::Array;

// An attribute's name. Making and hashing a string each time doubled the cost of a read.
template <size_t kSize>
struct Name {
  constexpr Name(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
  char text[kSize];
};

template <Name kName>
nb::object attribute(nb::handle object) {
  static const nb::handle name = PyUnicode_InternFromString(kName.text);
  return nb::getattr(object, name);
}

[[noreturn]] inline void refuse(const char* name) {
  throw std::invalid_argument(std::string(name) + " has the wrong type or is out of range");
}

template <Name kName, class T>
void read(nb::handle object, T& field) {
  if (!nb::try_cast(attribute<kName>(object), field)) refuse(kName.text);
}

// Copies a flat buffer of C ints, such as an array('i'), in one piece. False if it is not one.
inline bool copy_ints(nb::handle object, std::vector<int>& ints) {
  Py_buffer view;
  if (!PyObject_CheckBuffer(object.ptr())) return false;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_FORMAT | PyBUF_ND) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  if (view.ndim != 1 || view.itemsize != sizeof(int) || std::strcmp(view.format, "i") != 0) {
    return false;
  }
  ints.resize(view.len / sizeof(int));
  if (view.len > 0) std::memcpy(ints.data(), view.buf, view.len);
  return true;
}

// Copies of Python sequences. Each is converted once, however many samples hold it.
template <class T>
class SharedLists {
 public:
  template <Name kName>
  std::span<const T> read(nb::handle holder) {
    const nb::object list = attribute<kName>(holder);
    const auto [entry, is_new] = copies_.try_emplace(list.ptr(), list, std::vector<T>());
    if (is_new && !convert(list, entry->second.second)) refuse(kName.text);
    return entry->second.second;
  }

 private:
  static bool convert(nb::handle list, std::vector<T>& copy) {
    if constexpr (std::is_same_v<T, int>) {
      if (copy_ints(list, copy)) return true;
    }
    return nb::try_cast(list, copy);
  }

  // Each source is kept alive, so that no other object takes its address.
  std::unordered_map<PyObject*, std::pair<nb::object, std::vector<T>>> copies_;
};

// Sample specs, and the memory that they point into.
class SampleSpecs {
 public:
  void append(nb::handle objects) {
    for (nb::handle object : objects) {
      SampleSpec& spec = specs.emplace_back();
      read<"given_token">(object, spec.given_token);
      read<"num_logprobs">(object, spec.num_logprobs);
      read<"noise_key">(object, spec.noise_key);
      read<"temperature">(object, spec.temperature);
      read<"top_p">(object, spec.top_p);
      read<"min_p">(object, spec.min_p);
      read<"top_k">(object, spec.top_k);
      read<"repetition_penalty">(object, spec.repetition_penalty);
      read<"presence_penalty">(object, spec.presence_penalty);
      read<"frequency_penalty">(object, spec.frequency_penalty);
      read<"num_prompt_tokens">(object, spec.num_prompt_tokens);
      spec.history = token_lists_.read<"history">(object);
      spec.banned = token_lists_.read<"banned">(object);
      spec.bias = biases_.read<"bias">(object);
      spec.dry = biases_.read<"dry">(object);
      if (const nb::object filters = attribute<"filters">(object); !filters.is_none()) {
        read_filters(filters, spec.filters.emplace());
      }
      nb::bytes& mask = masks_.emplace_back();
      read<"allowed">(object, mask);
      spec.allowed = {static_cast<const uint8_t*>(mask.data()), mask.size()};
    }
  }

  std::vector<SampleSpec> specs;

 private:
  static void read_filters(nb::handle object, Filters& filters) {
    read<"top_n_sigma">(object, filters.top_n_sigma);
    read<"top_k">(object, filters.top_k);
    read<"typical_p">(object, filters.typical_p);
    read<"top_p">(object, filters.top_p);
    read<"min_p">(object, filters.min_p);
    read<"xtc_threshold">(object, filters.xtc_threshold);
    read<"min_keep">(object, filters.min_keep);
  }

  SharedLists<int> token_lists_;
  SharedLists<std::pair<int, float>> biases_;
  std::vector<nb::bytes> masks_;
};

// A batch, and the memory that it points into.
struct Step {
  using KeyWeights = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

  Step(nb::handle object, bool reads_samples) {
    for (nb::handle item : object) {
      Chunk& chunk = batch.emplace_back();
      read<"token_ids">(item, chunk.token_ids);
      read<"start">(item, chunk.start);
      read<"page_ids">(item, chunk.page_ids);
      read<"adapter">(item, chunk.adapter);
      read<"spans">(item, chunk.spans);
      read<"rope_positions">(item, chunk.rope_positions);
      read<"positions">(item, chunk.positions);
      if (const nb::object own = attribute<"key_weights">(item); !own.is_none()) {
        const auto& weights = key_weights.emplace_back(nb::cast<KeyWeights>(own, false));
        chunk.key_weights = {weights.data(), weights.size()};
      }
      read<"window_page_ids">(item, chunk.window_page_ids);
      read<"state_in">(item, chunk.state_in);
      read<"num_replayed">(item, chunk.num_replayed);
      std::vector<std::pair<int, std::vector<int>>> states;
      read<"state_out">(item, states);
      for (auto& [position, pages] : states)
        chunk.state_out.push_back({position, std::move(pages)});
      for (nb::handle pair : attribute<"input_embeddings">(item)) {
        const auto& rows = arrays.emplace_back(nb::cast<Array<float, 2>>(pair[1]));
        chunk.input_embeddings.push_back(
            {nb::cast<int>(pair[0]), rows.shape(0), rows.shape(1), rows.data()});
      }
      const nb::object own = attribute<"samples">(item);
      chunk.num_outputs = int(nb::len(own));
      if (reads_samples) samples.append(own);
    }
  }

  Batch batch;
  SampleSpecs samples;
  std::vector<Array<float, 2>> arrays;
  std::vector<KeyWeights> key_weights;
};

}  // namespace sapwood
