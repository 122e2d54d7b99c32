// Reads which expert an assignment names.
#pragma once

#include "device.cuh"
#include "params/experts.h"

constexpr u32 kMaxSelections = 32, kMaxExperts = 1024;

// An expert outside the bank raises a fault, and expert 0 stands in for it.
MIR_DEVICE u32 in_bank(const Assignments& assignments, u32 expert) {
  if (expert < assignments.experts) return expert;
  raise_fault(assignments.fault, Fault::Expert, expert);
  return 0;
}

MIR_DEVICE u32 expert_of(const Assignments& assignments, u32 assignment) {
  return in_bank(assignments, __ldcg(assignments.selected + assignment));
}

// The row of an assignment in a buffer whose rows are not sorted.
MIR_DEVICE u32 unsorted_row(const Assignments& assignments, RowOrder order, u32 assignment) {
  return order == ROW_OF_TOKEN ? assignment / assignments.selections : assignment;
}

// An assignment's row in a buffer of any order.
MIR_DEVICE u32 moved_row(const MoveParams& p, RowOrder order, u32 assignment) {
  return order == ROW_OF_POSITION ? p.positions[assignment] : unsorted_row(p.assignments, order, assignment);
}
