// Attention for one new token of each sequence.
#include "decode_block.cuh"

MIR_DECODE(decode, 64, 8, 1, 1)
MIR_DECODE(decode, 128, 8, 1, 1)
MIR_DECODE(decode, 256, 4, 1, 1)
MIR_DECODE(decode, 512, 4, 1, 1)
