// The small kernels around cuDNN's, which make its conventions ours. Each is a struct of its
// arguments. sequences.py says what they are for, and kernels.cu what they do.
#pragma once

#include "sequences.h"

namespace attnfuse {

// Where a kernel runs. Device -1 runs the same code in a loop on the CPU, which lets any machine
// test it.
struct Stream {
  int device;
  uintptr_t handle;
};

struct WriteLengths {
  Sequences sequences;
  View q_lens, kv_lens;
};

struct WriteOffsets {
  Sequences sequences;
  bool of_keys;
  int64_t token_stride;
  View offsets;
};

struct CopyRows {
  Sequences sequences;
  bool of_keys;
  View source, target;
};

struct FindPeaks {
  Sequences sequences;
  View bias, peaks;
};

struct ChooseShifts {
  Sequences sequences;
  View peaks, shifts;
};

struct FinishRows {
  Sequences sequences;
  View raw_out, stats, shifts, sinks, out, lse;
  bool keep_shift;
};

struct RestoreStats {
  Sequences sequences;
  View lse, shifts, stats;
};

struct SinkGradient {
  Sequences sequences;
  View out, grad_out, lse, shifts, sinks, terms;
};

// How many threads share a row, and so the last dimension of `peaks` and of `terms`.
inline constexpr int kPeakLanes = 32;
inline constexpr int kRowLanes = 8;

template <typename Kernel>
void launch(const Kernel& kernel, Stream stream);

// Such as 13000 for CUDA 13.0. The first is 0 where there is no driver.
int driver_version();
int runtime_version();

}  // namespace attnfuse
