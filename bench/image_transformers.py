"""Times transformers' vision tower in BF16, as `cargo bench --bench image` times ours.

    python bench/image_transformers.py bench/shapes/gemma-4-26b-a4b

The weights are random, and the patches are on the GPU already.
"""

import statistics
import sys
import time

import torch
import transformers
from transformers.models.gemma4 import modeling_gemma4

COLUMNS, ROWS = 60, 42
"""The patches of 960 x 672 pixels, which fill the default budget."""
WARM_UP_RUNS, RUNS = 5, 21


def main(folder: str) -> None:
    """Prints the median and the least time."""
    config = transformers.Gemma4Config.from_pretrained(folder)
    vision = config.vision_config
    with torch.device("cuda"):
        tower = modeling_gemma4.Gemma4VisionModel(vision).bfloat16().eval()
        embedder = modeling_gemma4.Gemma4MultimodalEmbedder(vision, config.text_config).bfloat16()
        patches = torch.rand(1, ROWS * COLUMNS, 3 * vision.patch_size**2)
        cells = torch.cartesian_prod(torch.arange(ROWS), torch.arange(COLUMNS)).flip(1)[None]

    times = []
    with torch.inference_mode():
        for _ in range(WARM_UP_RUNS + RUNS):
            started = time.perf_counter()
            embedder(tower(patches, cells).last_hidden_state)
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - started))
    times = times[WARM_UP_RUNS:]
    print(
        f"transformers {transformers.__version__} with {vision._attn_implementation}: "
        f"median {statistics.median(times):.2f}ms, least {min(times):.2f}ms"
    )


if __name__ == "__main__":
    main(sys.argv[1])
