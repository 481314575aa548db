// Runs the steps of a plan with no Python in between. s4ext/evaluation/program.py writes the code.
//
// A routine is one step's operations on numbered registers: its input, its outputs, the tensors
// that it always reads, and temporaries. A call is a row of `calls`. Both are words of int64, and
// name a tensor by its place in `tensors`:
//
//   call       the routine's place in `routines`, its input, its outputs, padding
//   routine    its number of outputs, a list of the tensors that it always reads, its number of
//              temporaries, a list of operations
//   operation  an Opcode, then its function's arguments in order
//   list       its length, then its items
//   tensor     its register (-1 for none), its offset, a list of sizes, a list of strides
//   float      the bits of a double
//
// Every operation makes the same checks as the torch operator of its name.
#pragma once

#include <vector>

#include "bindings/view.h"

namespace s4ext::bindings {

// Runs `calls` from row `first` on, on the device and in the type of tensors[0]. It returns the
// next row to run after about a tenth of a second, so that Python can answer a signal.
//
// On a CPU, several `lanes` each run all calls on one thread, and on their own equal part of the
// first `divided` tensors. They only read the rest.
int64_t run_program(Tensor routines, Tensor calls, std::vector<Tensor> tensors, int64_t first,
                    int64_t lanes, int64_t divided);

}  // namespace s4ext::bindings
