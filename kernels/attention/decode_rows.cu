// Attention for a few new tokens of each sequence.
//
// A few queries are fastest in blocks of their own, which meet each other's keys in the L2 cache. More would be bound
// by that cache, so pairs of warps share their tiles. Cohorts of four measured slower: one block then prepares and
// merges too many queries.
#include "decode_block.cuh"

MIR_DECODE(decode_rows, 64, 8, MAX_BATCH_WIDTH, 1)
MIR_DECODE(decode_rows, 128, 8, MAX_BATCH_WIDTH, 1)
MIR_DECODE(decode_rows, 256, 4, MAX_BATCH_WIDTH, 1)
MIR_DECODE(decode_rows, 512, 4, MAX_BATCH_WIDTH, 1)
MIR_DECODE(decode_paired, 64, 8, MAX_BATCH_WIDTH, 2)
MIR_DECODE(decode_paired, 128, 8, MAX_BATCH_WIDTH, 2)
