// A recorded list of ops, replayed for each batch.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "runtime/attention.h"
#include "runtime/experts.h"
#include "runtime/recurrent.h"
#include "runtime/sampler.h"

namespace sapwood {

// Shapes are checked as ops are recorded, and indices as a batch arrives, so that nothing a caller
// passes can take a kernel out of bounds.
class Program {
 public:
  using Value = int;  // An FP32 activation: a row for each token, or for each output.

  Program(std::shared_ptr<Device> device, bool int8_cache, bool is_encoder);

  // The ops are in ops.cpp and stateful_ops.cpp. sapwood.core.ops says what each computes.
  Value embed(MatrixRef table, bool by_position);
  Value input_embeddings(int width, Value otherwise);  // `otherwise` is -1 for zeros.
  Value concatenate(std::vector<Value> parts);
  void hidden_states(Value x);
  Value layer_norm(Value x, std::vector<float> weight, std::vector<float> bias, float eps);
  Value scale(Value x, float factor);
  Value soft_cap(Value x, float limit);
  Value take_columns(Value x, std::vector<uint32_t> order);
  Value rms_norm(Value x, std::vector<float> weight, float eps);
  Value add(Value a, Value b);
  Value multiply(Value a, Value b);
  Value activation(Value x, Nonlinearity kind);
  std::vector<Value> split(Value x, std::vector<int> widths);
  std::vector<Value> linear(Value x, std::vector<MatrixRef> matrices);
  Value mlp(Value x, Mlps mlps);
  Value route(Value logits, int top_k, bool renormalizes);
  Value experts(Value x, Value routing, Mlps mlps);
  Value rope_angles(std::vector<float> inverse_frequencies, float magnitude);
  Value rope(Value x, Value angles);
  Value attention(Value queries, Value keys, Value values, int head_dim, float scale, int window,
                  float soft_cap, int group);
  Value causal_conv(Value x, std::vector<float> weights, int num_taps,
                    std::optional<Nonlinearity> nonlinearity);
  Value gated_delta_rule(Value queries, Value keys, Value values, Value a, Value b, int key_dim,
                         int value_dim, std::vector<int> key_heads, std::vector<float> decay_rate,
                         std::vector<float> dt_bias);
  Value output_rows(Value x);
  // Ends the recording. `result` must have a row for each output.
  void finish(Value result);

  PagedCache& cache() { return cache_; }
  Device& device() { return *device_; }
  int hidden_states_width() const { return width(hidden_states_); }
  int result_width() const { return width(result_); }

  // The caller holds `mutex` and the device's mutex, and may read the result until the next run.
  std::span<const float> run(const Batch& batch);
  std::span<const float> read_hidden_states() const;
  void set_adapter(int slot, std::shared_ptr<Adapter> adapter);
  std::vector<SampledToken> sample(std::span<const SampleSpec> specs);

  std::mutex mutex;

 private:
  // A value's shape, lifetime and place in memory.
  struct Activation {
    int width;
    bool per_output;
    int last_use;
    Value owner;  // The value whose rows hold this one: itself, unless it was split off.
    int first_column = 0;
    int num_experts = 0;  // Positive only for the result of `route`.
    int slot = -1;
  };
  struct Op {
    std::vector<Value> outputs;
    std::function<void()> run;
    std::function<void(int)> run_row;  // In place of `run`, if each row needs only its own.
  };

  Value define(int width, bool per_output);
  void record(std::vector<Value> inputs, std::vector<Value> outputs, std::function<void()> run);
  void record_rows(std::vector<Value> inputs, Value output, std::function<void(int)> run_row);
  void check_input(const MatrixRef& matrix, int width) const;
  void check_mlps(const Mlps& mlps, int width) const;
  // Records body(x's row, the result's row) for each row.
  template <class Body>
  Value each_row(Value x, int result_width, Body body);
  // `x`, or a copy of it if there are gaps between its rows.
  Value contiguous(Value x);
  void check(const Chunk& chunk) const;
  void accept(const Batch& batch);
  // Runs the first op, with any that can share its pass over the rows. Returns how many ran.
  size_t run_next(std::span<const Op> ops);

  const Activation& lookup(Value value) const;
  int width(Value value) const { return lookup(value).width; }
  bool per_output(Value value) const { return lookup(value).per_output; }
  int num_rows(Value value) const;
  const RowsByAdapter& adapters(Value value) const { return rows_by_adapter_[per_output(value)]; }
  float* row(Value value, int index = 0) const;
  StridedRows rows(Value value) const { return {row(value), size_t(width(lookup(value).owner))}; }

  std::shared_ptr<Device> device_;
  PagedCache cache_;
  Products products_;
  Experts experts_;
  Attention attention_;
  Sampler sampler_;
  Region delta_scratch_;

  std::vector<Op> ops_;
  std::vector<Activation> activations_;
  std::vector<Region> slots_;
  std::vector<Value> slot_shapes_;  // The first value to use each slot.
  Value result_ = -1, hidden_states_ = -1;
  size_t input_width_ = 0;
  std::vector<std::shared_ptr<Adapter>> adapters_;  // By slot.
  int num_embeddings_ = 1 << 30, num_positions_ = 1 << 30;

  const Batch* batch_ = nullptr;  // During a run.
  std::vector<Token> tokens_;
  std::vector<int> output_rows_;
  RowsByAdapter rows_by_adapter_[2];  // For the tokens' rows, and for the outputs'.
};

}  // namespace sapwood
