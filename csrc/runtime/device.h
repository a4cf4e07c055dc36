// The processor as the runtime sees it: one set of kernels, threads, and memory for weights.
#pragma once

#include <string>

#include "kernels/table.h"
#include "runtime/fair_mutex.h"
#include "runtime/memory.h"
#include "runtime/processor.h"
#include "runtime/thread_pool.h"

namespace sapwood {

// Several programs may share a device. They take turns by holding its mutex.
struct Device {
  Device(const std::string& instruction_set, int num_threads);

  // Calls body(row) for each row, in pieces large enough to be worth sharing.
  template <class Body>
  void for_rows(int num_rows, const Body& body) {
    constexpr int kPiece = 8;
    pool.run((num_rows + kPiece - 1) / kPiece, [&](int piece, int) {
      for (int row = piece * kPiece; row < num_rows && row < (piece + 1) * kPiece; ++row) body(row);
    });
  }

  const Kernels& kernels;
  ThreadPool pool;
  Arena arena;
  FairMutex mutex;
};

}  // namespace sapwood
