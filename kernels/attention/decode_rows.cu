// Attention for a few new tokens of each sequence. Larger cohorts measured slower at every length: one block
// then prepares and merges too many queries.
#include "decode_block.cuh"

MIR_DECODE(decode_rows, 64, 8, MAX_BATCH_WIDTH, 2)
MIR_DECODE(decode_rows, 128, 8, MAX_BATCH_WIDTH, 2)
MIR_DECODE(decode_rows, 256, 4, MAX_BATCH_WIDTH, 2)
MIR_DECODE(decode_rows, 512, 4, MAX_BATCH_WIDTH, 1)
