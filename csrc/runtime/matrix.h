// A weight matrix, interleaved for the device's kernels at the size that it has in its file.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/base.h"
#include "runtime/device.h"

namespace sapwood {

class Matrix {
 public:
  Matrix(std::shared_ptr<Device> device, const std::string& type, int num_rows, int num_columns,
         std::vector<float> bias);

  // Packs rows as their file stores them. Both ends must fall on a panel's edge or the matrix's.
  void fill(int first_row, std::span<const uint8_t> rows);

  // out: [token][kPanelRows], bias included.
  void multiply(int panel, const void* inputs, int num_tokens, float* out) const;
  // Writes padded_columns() floats.
  void read_row(int row, float* out) const;

  const Device& device() const { return *device_; }
  bool quantized() const { return format_.quantized; }
  int num_rows() const { return num_rows_; }
  int num_columns() const { return num_columns_; }
  int padded_columns() const { return num_units_ * format_.unit_columns; }
  int num_panels() const { return ceil_div(num_rows_, kPanelRows); }

 private:
  size_t panel_bytes() const { return size_t(num_units_) * format_.unit_bytes * kPanelRows; }
  uint8_t* panel_data(int panel) const { return weights_.data() + panel * panel_bytes(); }

  std::shared_ptr<Device> device_;
  const Format& format_;
  int num_rows_, num_columns_, num_units_;
  Region weights_;
  std::vector<float> bias_;
};

using MatrixRef = std::shared_ptr<Matrix>;

}  // namespace sapwood
