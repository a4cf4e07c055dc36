#include "runtime/program.h"

#include <algorithm>

namespace sapwood {

using Value = Program::Value;

Program::Program(std::shared_ptr<Device> device, bool int8_cache, bool is_encoder)
    : device_(std::move(device)),
      cache_(device_->kernels.attention.caches[int8_cache], !is_encoder),
      sampler_(*device_),
      products(*device_),
      experts(*device_, products),
      attention(*device_, cache_) {}

const Program::Activation& Program::lookup(Value value) const {
  require(value >= 0 && value < int(activations_.size()), "no such value");
  return activations_[value];
}

int Program::num_rows(Value value) const {
  return int(per_output(value) ? output_rows_.size() : tokens_.size());
}

float* Program::row(Value value, int index) const {
  const Activation &x = activations_[value], &owner = activations_[x.owner];
  return slots_[owner.slot].rows.data<float>() + size_t(index) * owner.width + x.first_column;
}

Value Program::define(int width, bool per_output) {
  require(result_ < 0, "the recording has ended");
  activations_.push_back({width, per_output, int(ops_.size()), Value(activations_.size())});
  return Value(activations_.size() - 1);
}

void Program::record(std::vector<Value> inputs, std::vector<Value> outputs,
                     std::function<void()> run) {
  for (Value input : inputs) activations_[lookup(input).owner].last_use = int(ops_.size());
  ops_.push_back({std::move(outputs), std::move(run), nullptr});
}

void Program::record_rows(std::vector<Value> inputs, Value output,
                          std::function<void(int)> run_row) {
  record(std::move(inputs), {output}, nullptr);
  ops_.back().run_row = std::move(run_row);
}

// Gives each value a slot.
void Program::finish(Value result) {
  require(result_ < 0 && per_output(result), "a program ends once, with a row for each output");
  result_ = contiguous(result);
  cache_.place_cells();
  activations_[result_].last_use = int(ops_.size());
  if (hidden_states_ >= 0) activations_[hidden_states_].last_use = int(ops_.size());
  int pass_start = 0;  // The first op that may share a pass over the rows with this one.
  for (int index = 0; index < int(ops_.size()); ++index) {
    if (ops_[index].run) pass_start = index;
    for (Value value : ops_[index].outputs) place(value, index, pass_start);
    if (ops_[index].run) pass_start = index + 1;
  }
}

// Reuses the slot that must grow least, and of those the narrowest. Within a pass over the rows, a
// value follows only one of its own width, so that a row overwrites no other row's data.
void Program::place(Value value, int index, int pass_start) {
  Activation& x = activations_[value];
  const auto cost = [&](int slot) {
    return std::pair(std::max(0, x.width - slots_[slot].width), slots_[slot].width);
  };
  for (int slot = 0; slot < int(slots_.size()); ++slot) {
    const Activation& held = activations_[slots_[slot].last];
    const bool is_dead = held.last_use < (held.width == x.width ? index : pass_start);
    if (is_dead && held.per_output == x.per_output && (x.slot < 0 || cost(slot) < cost(x.slot))) {
      x.slot = slot;
    }
  }
  if (x.slot < 0) x.slot = int(slots_.size()), slots_.emplace_back();
  slots_[x.slot].last = value;
  slots_[x.slot].width = std::max(slots_[x.slot].width, x.width);
}

void Program::check(const Chunk& chunk) const {
  const size_t count = chunk.token_ids.size(), end = chunk.start + count;
  require(end <= size_t(num_positions), "a chunk lies outside the model's positions");
  require(size_t(chunk.num_outputs) <= count, "a chunk has more outputs than tokens");
  require(chunk.rope_positions.empty() || chunk.rope_positions.size() == count,
          "a chunk needs RoPE positions for all of its tokens, or for none");
  require(
      chunk.positions.empty() || (chunk.positions.size() == count && cache_.num_groups() == 1 &&
                                  chunk.spans.empty() && std::ranges::is_sorted(chunk.positions) &&
                                  chunk.positions[0] >= 0 && size_t(chunk.positions.back()) < end),
      "a chunk's positions must ascend, one for each token, and not pass its end");
  require(
      chunk.key_weights.empty() || (chunk.key_weights.size() == end && cache_.num_groups() == 1),
      "a chunk needs a weight for each of its keys, or none");
  for (int id : chunk.token_ids) {
    require(id >= 0 && id < num_token_ids, "a token id is outside the vocabulary");
  }
  require(
      chunk.adapter == -1 || (size_t(chunk.adapter) < adapters_.size() && adapters_[chunk.adapter]),
      "a chunk names an empty slot");
  for (const InputEmbeddings& rows : chunk.input_embeddings) {
    require(rows.width == input_width_ && rows.position >= chunk.start &&
                rows.position + rows.count <= end,
            "input embeddings do not fit their chunk");
  }
  for (const auto& [first, stop] : chunk.spans) {
    require(first >= chunk.start && first <= stop && size_t(stop) <= end,
            "a span lies outside its chunk");
  }
}

void Program::accept(const Batch& batch) {
  check_pages(batch, cache_);
  for (const Chunk& chunk : batch) check(chunk);
  batch_ = &batch;
  tokens_.clear();
  output_rows_.clear();
  for (RowsByAdapter& by_adapter : rows_by_adapter_) by_adapter.clear();
  for (const Chunk& chunk : batch) {
    const int count = int(chunk.token_ids.size());
    const Adapter* adapter = chunk.adapter < 0 ? nullptr : adapters_[chunk.adapter].get();
    for (int i = 0; i < count; ++i) {
      if (i >= count - chunk.num_outputs) {
        output_rows_.push_back(int(tokens_.size()));
        rows_by_adapter_[1].add_row(adapter);
      }
      const int at = chunk.positions.empty() ? chunk.start + i : chunk.positions[i];
      tokens_.push_back({chunk.token_ids[i], at, at, {}, {at, at, at}});
      if (!chunk.rope_positions.empty()) tokens_.back().rope_position = chunk.rope_positions[i];
      rows_by_adapter_[0].add_row(adapter);
    }
    const std::span<Token> own = std::span(tokens_).last(count);
    for (const InputEmbeddings& rows : chunk.input_embeddings) {
      for (size_t i = 0; i < rows.count; ++i) {
        own[rows.position - chunk.start + i].input_embeddings = rows.data + i * rows.width;
      }
    }
    for (const auto& [first, stop] : chunk.spans) {
      for (Token& token : own.subspan(first - chunk.start, stop - first))
        token.last_visible = stop - 1;
    }
  }
  attention.begin_step(batch, tokens_);
}

// A row goes through a run of row ops while it is in the L1 cache, and threads meet only after
// the last.
size_t Program::run_next(std::span<const Op> ops) {
  if (ops[0].run) {
    ops[0].run();
    return 1;
  }
  const Value first = ops[0].outputs[0];
  const auto joins = [&](const Op& op) {
    return op.run_row && per_output(op.outputs[0]) == per_output(first);
  };
  const std::span<const Op> fused(ops.begin(), std::ranges::find_if_not(ops, joins));
  device_->for_rows(num_rows(first), [&](int i) {
    for (const Op& op : fused) op.run_row(i);
  });
  return fused.size();
}

std::span<const float> Program::run(const Batch& batch) {
  require(result_ >= 0, "the recording has not ended");
  accept(batch);
  for (Slot& slot : slots_) {
    slot.rows.reserve<float>(size_t(std::max(1, num_rows(slot.last))) * slot.width);
  }
  for (std::span<const Op> left = ops_; !left.empty();) {
    left = left.subspan(run_next(left));
    device_->mutex.pass_if_due();
  }
  return {row(result_), output_rows_.size() * result_width()};
}

std::span<const float> Program::read_hidden_states() const {
  require(hidden_states_ >= 0 && result_ >= 0, "the program keeps no hidden states");
  return {row(hidden_states_), size_t(num_rows(hidden_states_)) * width(hidden_states_)};
}

void Program::release_large_activations() {
  constexpr size_t kKeptBytes = size_t{256} << 20;
  size_t bytes = 0;
  for (const Slot& slot : slots_) bytes += slot.rows.bytes();
  if (bytes <= kKeptBytes || hidden_states_ >= 0) return;
  for (Slot& slot : slots_) slot.rows = Region();
}

void Program::set_adapter(int slot, std::shared_ptr<Adapter> adapter) {
  require(slot >= 0 && slot < 1 << 16, "no such slot");
  adapters_.resize(std::max<size_t>(adapters_.size(), slot + 1));
  adapters_[slot] = std::move(adapter);
}

std::vector<SampledToken> Program::sample(std::span<const SampleSpec> specs) {
  require(specs.size() == output_rows_.size(), "each output needs one sample spec");
  return sampler_.sample(row(result_), result_width(), specs);
}

}  // namespace sapwood
