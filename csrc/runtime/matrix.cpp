#include "runtime/matrix.h"

#include <algorithm>

namespace sapwood {
namespace {

constexpr int kMaxExtent = 1 << 24;

const Format& find_format(const Kernels& kernels, const std::string& type) {
  for (const Format& format : std::span(kernels.formats, kernels.num_formats)) {
    if (type == format.name) return format;
  }
  throw std::invalid_argument("no kernel for tensor type " + type);
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Device> device, const std::string& type, int num_rows,
               int num_columns, std::vector<float> bias)
    : device_(std::move(device)),
      format_(find_format(device_->kernels, type)),
      num_rows_(num_rows),
      num_columns_(num_columns),
      bias_(std::move(bias)) {
  require(std::min(num_rows, num_columns) > 0 && std::max(num_rows, num_columns) <= kMaxExtent,
          "a matrix must have from 1 to 2^24 rows and columns");
  require(!quantized() || num_columns % format_.unit_columns == 0,
          "quantised rows must be whole blocks");
  require(bias_.empty() || bias_.size() == size_t(num_rows), "a bias must have a value per row");
  num_units_ = ceil_div(num_columns, format_.unit_columns);
  if (!bias_.empty()) bias_.resize(num_panels() * kPanelRows);
  std::lock_guard lock(device_->mutex);
  weights_ = device_->arena.allocate(num_panels() * panel_bytes());
}

void Matrix::fill(int first_row, std::span<const uint8_t> rows) {
  const size_t row_bytes = size_t(num_columns_) * format_.unit_bytes / format_.unit_columns;
  require(first_row >= 0 && first_row % kPanelRows == 0 && rows.size() % row_bytes == 0 &&
              first_row + rows.size() / row_bytes <= size_t(num_rows_),
          "these rows do not fit the matrix");
  const int count = int(rows.size() / row_bytes);
  std::lock_guard lock(device_->mutex);
  device_->pool.run(ceil_div(count, kPanelRows), [&](int panel, int) {
    const int row = panel * kPanelRows;
    format_.pack(rows.data() + row * row_bytes, std::min(kPanelRows, count - row), row_bytes,
                 num_units_, panel_data(first_row / kPanelRows + panel));
  });
}

void Matrix::multiply(int panel, const void* inputs, int num_tokens, float* out) const {
  format_.multiply(panel_data(panel), num_units_, inputs, num_tokens, out);
  if (bias_.empty()) return;
  for (int t = 0; t < num_tokens; ++t, out += kPanelRows) {
    device_->kernels.add(out, &bias_[panel * kPanelRows], kPanelRows, out);
  }
}

void Matrix::read_row(int row, float* out) const {
  format_.read_row(panel_data(row / kPanelRows), num_units_, row % kPanelRows, out);
}

}  // namespace sapwood
