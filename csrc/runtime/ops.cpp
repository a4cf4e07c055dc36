// Records each op that keeps no state, having checked its shapes.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/program.h"

namespace sapwood {

using Value = Program::Value;

void Program::check_input(const MatrixRef& matrix, int width) const {
  require(matrix && &matrix->device() == device_.get(), "a matrix belongs to another device");
  require(matrix->has_weights(), "a matrix has not been filled");
  require(matrix->num_columns() == width, "a matrix does not match its input's width");
}

void Program::check_mlps(const Mlps& mlps, int width) const {
  const size_t count = mlps.downs.size();
  require(
      count > 0 && (mlps.gates_and_ups.size() == count || mlps.gates_and_ups.size() == 2 * count),
      "each MLP needs a gate and a down, and all or none an up");
  for (const MatrixRef& matrix : mlps.gates_and_ups) {
    check_input(matrix, width);
    check_input(mlps.downs[0], matrix->num_rows());
  }
  for (const MatrixRef& down : mlps.downs) {
    check_input(down, mlps.downs[0]->num_columns());
    require(down->num_rows() == mlps.downs[0]->num_rows(), "the experts differ in shape");
  }
}

template <class Body>
Value Program::each_row(Value x, int result_width, Body body) {
  const Value out = define(result_width, per_output(x));
  record_rows({x}, out, [=, this](int i) { body(row(x, i), row(out, i)); });
  return out;
}

Value Program::contiguous(Value x) {
  if (lookup(x).owner == x) return x;
  return each_row(x, width(x),
                  [total = width(x)](const float* in, float* out) { std::copy_n(in, total, out); });
}

Value Program::embed(MatrixRef table, bool by_position) {
  check_input(table, table->num_columns());
  int& limit = by_position ? num_positions_ : num_embeddings_;
  limit = std::min(limit, table->num_rows());
  const Value out = define(table->num_columns(), false);
  record_rows({}, out, [=, this](int i) {
    std::vector<float> padded(table->padded_columns());
    table->read_row(by_position ? tokens_[i].position : tokens_[i].id, padded.data());
    std::copy_n(padded.data(), table->num_columns(), row(out, i));
  });
  return out;
}

Value Program::input_embeddings(int total, Value otherwise) {
  require(total > 0 && input_width_ == 0, "a program takes one kind of input embeddings");
  require(otherwise < 0 || (width(otherwise) == total && !per_output(otherwise)),
          "input embeddings differ in shape from those that they replace");
  input_width_ = total;
  const Value out = define(total, false);
  record_rows(std::vector<Value>(otherwise >= 0, otherwise), out, [=, this](int i) {
    if (tokens_[i].input_embeddings || otherwise >= 0) {
      std::copy_n(tokens_[i].input_embeddings ? tokens_[i].input_embeddings : row(otherwise, i),
                  total, row(out, i));
    } else {
      std::fill_n(row(out, i), total, 0.0f);
    }
  });
  return out;
}

Value Program::concatenate(std::vector<Value> parts) {
  require(!parts.empty() && parts.size() <= 64, "a concatenation takes from 1 to 64 parts");
  int total = 0;
  for (Value part : parts) {
    require(per_output(part) == per_output(parts[0]), "the parts differ in their rows");
    total += width(part);
  }
  const Value out = define(total, per_output(parts[0]));
  record_rows(parts, out, [=, this](int i) {
    float* next = row(out, i);
    for (Value part : parts) next = std::copy_n(row(part, i), width(part), next);
  });
  return out;
}

void Program::hidden_states(Value x) {
  require(width(x) > 0 && result_ < 0, "the recording has ended");
  hidden_states_ = contiguous(x);
}

Value Program::rms_norm(Value x, std::vector<float> weight, float eps) {
  const int total = width(x), part = int(weight.size());
  require(part > 0 && total % part == 0, "a norm's weight does not divide its input");
  return each_row(x, total, [=, this](const float* in, float* out) {
    for (int at = 0; at < total; at += part) {
      device_->kernels.rms_norm(in + at, weight.data(), part, eps, out + at);
    }
  });
}

Value Program::layer_norm(Value x, std::vector<float> weight, std::vector<float> bias, float eps) {
  const int total = width(x);
  require(weight.size() == size_t(total) && bias.size() == weight.size(),
          "a norm's weight does not match its input");
  return each_row(x, total, [=, this](const float* in, float* out) {
    device_->kernels.layer_norm(in, weight.data(), bias.data(), total, eps, out);
  });
}

Value Program::scale(Value x, float factor) {
  return each_row(x, width(x), [=, this, total = width(x)](const float* in, float* out) {
    device_->kernels.add_scaled(in, factor, nullptr, total, out);
  });
}

Value Program::soft_cap(Value x, float limit) {
  return each_row(x, width(x), [=, this, total = width(x)](const float* in, float* out) {
    device_->kernels.cap(in, limit, total, out);
  });
}

Value Program::take_columns(Value x, std::vector<uint32_t> order) {
  require(!order.empty() && std::ranges::max(order) < uint32_t(width(x)), "no such column");
  return each_row(x, int(order.size()), [=](const float* in, float* out) {
    for (uint32_t column : order) *out++ = in[column];
  });
}

Value Program::add(Value a, Value b) {
  const int total = width(a);
  require(total == width(b) && per_output(a) == per_output(b),
          "the terms of a sum differ in shape");
  const Value out = define(total, per_output(a));
  record_rows({a, b}, out,
              [=, this](int i) { device_->kernels.add(row(a, i), row(b, i), total, row(out, i)); });
  return out;
}

Value Program::multiply(Value a, Value b) {
  const int total = width(a);
  const bool is_broadcast = width(b) == 1;
  require((is_broadcast || width(b) == total) && per_output(a) == per_output(b),
          "the factors of a product differ in shape");
  const Value out = define(total, per_output(a));
  record_rows({a, b}, out, [=, this](int i) {
    if (is_broadcast) {
      device_->kernels.add_scaled(row(a, i), *row(b, i), nullptr, total, row(out, i));
    } else {
      device_->kernels.multiply(row(a, i), row(b, i), total, row(out, i));
    }
  });
  return out;
}

Value Program::activation(Value x, Nonlinearity kind) {
  return each_row(x, width(x), [=, this, total = width(x)](const float* in, float* out) {
    device_->kernels.activate(kind, in, nullptr, total, out);
  });
}

// The parts are views of x's rows, so a split costs nothing to run.
std::vector<Value> Program::split(Value x, std::vector<int> widths) {
  require(std::ranges::all_of(widths, [](int each) { return each > 0; }) &&
              std::accumulate(widths.begin(), widths.end(), int64_t{0}) == width(x),
          "the parts of a split do not add up to its input");
  std::vector<Value> parts;
  int column = lookup(x).first_column;
  for (int each : widths) {
    parts.push_back(define(each, per_output(x)));
    activations_.back().owner = lookup(x).owner;
    activations_.back().first_column = column;
    column += each;
  }
  return parts;
}

std::vector<Value> Program::linear(Value x, std::vector<MatrixRef> matrices) {
  require(!matrices.empty(), "a product needs a matrix");
  for (const MatrixRef& matrix : matrices) check_input(matrix, width(x));
  x = contiguous(x);
  std::vector<Value> outs;
  for (const MatrixRef& m : matrices) outs.push_back(define(m->num_rows(), per_output(x)));
  record({x}, outs, [=, this, targets = std::vector<float*>(outs.size())]() mutable {
    for (size_t i = 0; i < outs.size(); ++i) targets[i] = row(outs[i]);
    products_.linear(row(x), num_rows(x), matrices, targets, adapters(x));
  });
  return outs;
}

Value Program::mlp(Value x, Mlps mlps) {
  check_mlps(mlps, width(x));
  require(mlps.downs.size() == 1, "several MLPs need a router");
  x = contiguous(x);
  const Value out = define(mlps.downs[0]->num_rows(), per_output(x));
  record({x}, {out}, [=, this] {
    const int count = num_rows(x);
    products_.mlps(row(x), {}, {&count, 1}, mlps, row(out), adapters(x));
  });
  return out;
}

Value Program::route(Value logits, int top_k, bool renormalizes) {
  const int count = width(logits);
  // Ids are kept as floats, which are exact up to 2^24.
  require(top_k >= 1 && top_k <= count && count <= 1 << 24, "a router has too few or many experts");
  const Value routing = each_row(logits, 2 * top_k, [=](const float* in, float* out) {
    choose_experts(in, count, top_k, renormalizes, out);
  });
  activations_[routing].num_experts = count;
  return routing;
}

Value Program::experts(Value x, Value routing, Mlps mlps) {
  check_mlps(mlps, width(x));
  require(size_t(lookup(routing).num_experts) == mlps.downs.size() &&
              per_output(routing) == per_output(x),
          "a router does not match its experts");
  x = contiguous(x);
  const Value out = define(mlps.downs[0]->num_rows(), per_output(x));
  record({x, routing}, {out}, [=, this] {
    experts_.run(row(x), row(routing), num_rows(x), width(routing) / 2, mlps, row(out));
  });
  return out;
}

// Angles are rounded to FP32, as they were when the models were trained.
Value Program::rope_angles(std::vector<float> inverse_frequencies, float magnitude) {
  const int half = int(inverse_frequencies.size());
  require(half > 0, "RoPE needs a frequency");
  const Value out = define(2 * half, false);
  record_rows({}, out, [=, this](int i) {
    for (int j = 0; j < half; ++j) {
      const float angle = float(tokens_[i].position) * inverse_frequencies[j];
      row(out, i)[j] = std::cos(angle) * (inverse_frequencies[j] == 0 ? 1 : magnitude);
      row(out, i)[half + j] = std::sin(angle) * magnitude;
    }
  });
  return out;
}

Value Program::rope(Value x, Value angles) {
  const int total = width(x), dim = width(angles);
  require(dim % 2 == 0 && total % dim == 0 && per_output(x) == per_output(angles),
          "RoPE's angles do not match its input");
  const Value out = define(total, per_output(x));
  record_rows({x, angles}, out, [=, this](int i) {
    for (int at = 0; at < total; at += dim) {
      device_->kernels.rotate(row(x, i) + at, row(angles, i), dim / 2, row(out, i) + at);
    }
  });
  return out;
}

Value Program::output_rows(Value x) {
  if (per_output(x)) return x;
  const int total = width(x);
  const Value out = define(total, true);
  activations_[out].num_experts = lookup(x).num_experts;
  record_rows({x}, out,
              [=, this](int i) { std::copy_n(row(x, output_rows_[i]), total, row(out, i)); });
  return out;
}

}  // namespace sapwood
