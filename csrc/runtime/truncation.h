// Keeps the process alive when a mapped file is cut short while its rows are being read.
#pragma once

namespace sapwood {

// While one exists, its thread reads zeros past the end of a mapped file, and gets no SIGBUS.
// The caller must afterwards check the file, and discard what was computed if it has changed.
class TruncationGuard {
 public:
  TruncationGuard();
  ~TruncationGuard();
  TruncationGuard(const TruncationGuard&) = delete;
  TruncationGuard& operator=(const TruncationGuard&) = delete;
};

}  // namespace sapwood
