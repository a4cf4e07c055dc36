#include "runtime/program.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace sapwood {

using Value = Program::Value;

Program::Program(std::shared_ptr<Device> device, bool int8_cache)
    : device_(std::move(device)),
      cache_(device_->kernels.caches[int8_cache]),
      products_(*device_),
      attention_(*device_, cache_),
      sampler_(*device_) {}

const Program::Activation& Program::activation(Value value) const {
  require(value >= 0 && value < int(activations_.size()), "no such value");
  return activations_[value];
}

int Program::num_rows(Value value) const {
  return int(per_output(value) ? output_rows_.size() : tokens_.size());
}

float* Program::row(Value value, int index) const {
  const Activation& x = activations_[value];
  return slots_[x.slot].data<float>() + size_t(index) * x.width;
}

Value Program::define(int width, bool per_output) {
  require(result_ < 0, "the recording has ended");
  activations_.push_back({width, per_output, int(ops_.size())});
  return Value(activations_.size() - 1);
}

void Program::record(std::vector<Value> inputs, std::vector<Value> outputs,
                     std::function<void()> run) {
  for (Value input : inputs) activations_[input].last_use = int(ops_.size());
  ops_.push_back({std::move(outputs), std::move(run)});
}

void Program::check_input(const MatrixRef& matrix, int width) const {
  require(matrix && &matrix->device() == device_.get(), "a matrix belongs to another device");
  require(matrix->num_columns() == width, "a matrix does not match its input's width");
}

Value Program::embed(MatrixRef table) {
  check_input(table, table->num_columns());
  num_embeddings_ = std::min(num_embeddings_, table->num_rows());
  const Value out = define(table->num_columns(), false);
  record({}, {out}, [=, this] {
    device_->for_rows(num_rows(out), [&](int i) {
      std::vector<float> padded(table->padded_columns());
      table->read_row(tokens_[i].id, padded.data());
      std::copy_n(padded.data(), table->num_columns(), row(out, i));
    });
  });
  return out;
}

Value Program::rms_norm(Value x, std::vector<float> weight, float eps) {
  const int total = width(x), part = int(weight.size());
  require(part > 0 && total % part == 0, "a norm's weight does not divide its input");
  const Value out = define(total, per_output(x));
  record({x}, {out}, [=, this] {
    device_->for_rows(num_rows(x), [&](int i) {
      for (int at = 0; at < total; at += part) {
        device_->kernels.rms_norm(row(x, i) + at, weight.data(), part, eps, row(out, i) + at);
      }
    });
  });
  return out;
}

Value Program::add(Value a, Value b) {
  const int total = width(a);
  require(total == width(b) && per_output(a) == per_output(b),
          "the terms of a sum differ in shape");
  const Value out = define(total, per_output(a));
  record({a, b}, {out}, [=, this] {
    device_->for_rows(num_rows(a), [&](int i) {
      device_->kernels.add(row(a, i), row(b, i), total, row(out, i));
    });
  });
  return out;
}

std::vector<Value> Program::linear(Value x, std::vector<MatrixRef> matrices) {
  require(!matrices.empty(), "a product needs a matrix");
  for (const MatrixRef& matrix : matrices) check_input(matrix, width(x));
  std::vector<Value> outs;
  for (const MatrixRef& m : matrices) outs.push_back(define(m->num_rows(), per_output(x)));
  record({x}, outs, [=, this, targets = std::vector<float*>(outs.size())]() mutable {
    for (size_t i = 0; i < outs.size(); ++i) targets[i] = row(outs[i]);
    products_.linear(row(x), num_rows(x), matrices, targets);
  });
  return outs;
}

Value Program::gated_mlp(Value x, MatrixRef gate, MatrixRef up, MatrixRef down) {
  check_input(gate, width(x));
  check_input(up, width(x));
  check_input(down, gate->num_rows());
  check_input(down, up->num_rows());
  const Value out = define(down->num_rows(), per_output(x));
  record({x}, {out}, [=, this, matrices = std::array{gate, up, down}] {
    products_.gated_mlp(row(x), num_rows(x), matrices, row(out));
  });
  return out;
}

// Angles are rounded to FP32, as they were when the models were trained.
Value Program::rope_angles(std::vector<float> inverse_frequencies, float magnitude) {
  const int half = int(inverse_frequencies.size());
  require(half > 0, "RoPE needs a frequency");
  const Value out = define(2 * half, false);
  record({}, {out}, [=, this] {
    device_->for_rows(num_rows(out), [&](int i) {
      for (int j = 0; j < half; ++j) {
        const float angle = float(tokens_[i].position) * inverse_frequencies[j];
        row(out, i)[j] = std::cos(angle) * magnitude;
        row(out, i)[half + j] = std::sin(angle) * magnitude;
      }
    });
  });
  return out;
}

Value Program::rope(Value x, Value angles) {
  const int total = width(x), dim = width(angles);
  require(dim % 2 == 0 && total % dim == 0 && per_output(x) == per_output(angles),
          "RoPE's angles do not match its input");
  const Value out = define(total, per_output(x));
  record({x, angles}, {out}, [=, this] {
    device_->for_rows(num_rows(x), [&](int i) {
      for (int at = 0; at < total; at += dim) {
        device_->kernels.rotate(row(x, i) + at, row(angles, i), dim / 2, row(out, i) + at);
      }
    });
  });
  return out;
}

Value Program::attention(Value queries, Value keys, Value values, int head_dim, float scale,
                         int window) {
  require(head_dim > 0 && window >= 0 && width(keys) % head_dim == 0 &&
              width(keys) == width(values) && width(queries) % width(keys) == 0 &&
              !per_output(queries) && !per_output(keys) && !per_output(values),
          "attention's inputs do not form whole groups of heads");
  const Value out = define(width(queries), false);
  const AttentionLayer layer{cache_.add_layer(width(keys) / head_dim, head_dim),
                             width(queries) / width(keys), scale, window};
  record({queries, keys, values}, {out}, [=, this] {
    attention_.store(layer.kv, row(keys), row(values));
    attention_.attend(layer, row(queries), row(out));
  });
  return out;
}

Value Program::output_rows(Value x) {
  if (per_output(x)) return x;
  const int total = width(x);
  const Value out = define(total, true);
  record({x}, {out}, [=, this] {
    device_->for_rows(num_rows(out),
                      [&](int i) { std::copy_n(row(x, output_rows_[i]), total, row(out, i)); });
  });
  return out;
}

// Gives each value a slot, reusing one of the same shape whose value is dead.
void Program::finish(Value result) {
  require(result_ < 0 && per_output(result), "a program ends once, with a row for each output");
  result_ = result;
  activations_[result].last_use = int(ops_.size());
  std::vector<int> busy_until;
  for (int index = 0; index < int(ops_.size()); ++index) {
    for (Value value : ops_[index].outputs) {
      Activation& x = activations_[value];
      const auto fits = [&](int slot) {
        const Activation& shape = activations_[slot_shapes_[slot]];
        return busy_until[slot] < index && shape.width == x.width &&
               shape.per_output == x.per_output;
      };
      for (x.slot = 0; x.slot < int(slots_.size()) && !fits(x.slot);) ++x.slot;
      if (x.slot == int(slots_.size())) {
        slots_.emplace_back();
        slot_shapes_.push_back(value);
        busy_until.emplace_back();
      }
      busy_until[x.slot] = x.last_use;
    }
  }
}

void Program::accept(const Batch& batch) {
  const auto is_page = [&](int id) { return cache_.has_page(id); };
  tokens_.clear();
  output_rows_.clear();
  for (const Chunk& chunk : batch) {
    const size_t count = chunk.token_ids.size(), end = chunk.start + count;
    require(chunk.start >= 0 && end <= 1 << 30 && end <= chunk.page_ids.size() * kPageTokens,
            "a chunk lies outside its pages");
    require(std::ranges::all_of(chunk.page_ids, is_page), "a chunk names a page outside the cache");
    require(size_t(chunk.num_outputs) <= count, "a chunk has more outputs than tokens");
    for (int id : chunk.token_ids) {
      require(id >= 0 && id < num_embeddings_, "a token id is outside the vocabulary");
    }
  }
  for (const Chunk& chunk : batch) {
    const int count = int(chunk.token_ids.size());
    for (int i = 0; i < count; ++i) {
      if (i >= count - chunk.num_outputs) output_rows_.push_back(int(tokens_.size()));
      tokens_.push_back({chunk.token_ids[i], chunk.start + i, chunk.page_ids});
    }
  }
  attention_.begin_step(tokens_);
}

std::span<const float> Program::run(const Batch& batch) {
  require(result_ >= 0, "the recording has not ended");
  accept(batch);
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    slots_[slot].reserve<float>(size_t(num_rows(slot_shapes_[slot])) * width(slot_shapes_[slot]));
  }
  for (const Op& op : ops_) op.run();
  return {row(result_), output_rows_.size() * result_width()};
}

std::vector<Drawn> Program::sample(std::span<const Draw> draws) {
  require(draws.size() == output_rows_.size(), "each output needs one draw");
  return sampler_.sample(row(result_), result_width(), draws);
}

}  // namespace sapwood
