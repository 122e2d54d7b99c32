// Attention for a few new tokens of each sequence. A cohort has as many warps as have their rings in the
// shared memory of any card.
#include "decode_block.cuh"

MIR_DECODE(decode_rows, 64, 8, MAX_BATCH_WIDTH, 4)
MIR_DECODE(decode_rows, 128, 8, MAX_BATCH_WIDTH, 4)
MIR_DECODE(decode_rows, 256, 4, MAX_BATCH_WIDTH, 2)
MIR_DECODE(decode_rows, 512, 4, MAX_BATCH_WIDTH, 1)
