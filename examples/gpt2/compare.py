"""Decoding speed of `gpt2` and of transformers on PyTorch, and the limit that memory sets.

All three are measured in turns, on the same number of cores. See docs/performance.md.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import transformers

PROMPT = "The capital of France is"


def run_gpt2(options: argparse.Namespace) -> tuple[list[int], float]:
    command = [options.gpt2, "--json", "--model", options.model, "--prompt", PROMPT]
    command += ["--tokens", str(options.tokens), "--chips", str(options.cores)]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return report["token_ids"], report["tokens_per_second"]


def run_transformers(
    model: torch.nn.Module, prompt: list[int], count: int
) -> tuple[list[int], float]:
    """A bare loop with a KV cache, timed as `gpt2` is: from the first new token to the last."""
    tokens, times, cache, new = [], [], None, prompt
    for _ in range(count):
        with torch.inference_mode():
            output = model(torch.tensor([new]), past_key_values=cache, use_cache=True)
        cache, new = output.past_key_values, [int(output.logits[0, -1].argmax())]
        tokens += new
        times.append(time.perf_counter())
    return tokens, (count - 1) / (times[-1] - times[0])


def read_memory(memory: np.ndarray, cores: int, passes: int) -> float:
    """Passes a second over `memory`, by the fastest of three ways to read it."""
    matrix, vector = torch.from_numpy(memory), torch.ones(memory.shape[1])
    shares = np.array_split(memory, cores)
    rates = []
    with ThreadPoolExecutor(cores) as pool:
        for read in (
            matrix.sum,
            lambda: matrix @ vector,
            lambda: list(pool.map(np.max, shares)),
        ):
            start = time.perf_counter()
            for _ in range(passes):
                read()
            rates.append(passes / (time.perf_counter() - start))
    return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpt2", default="target/release/gpt2", help="the program")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--cores", type=int, default=2, help="chips, and PyTorch's threads")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if options.tokens < 2 or options.rounds < 1 or options.cores < 1:
        parser.error("it takes at least 2 tokens, 1 round and 1 core")

    torch.set_num_threads(options.cores)
    model = transformers.GPT2LMHeadModel.from_pretrained(options.model, dtype=torch.float32).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(options.model).encode(PROMPT)
    # A token reads every weight once, but for the position embeddings. NumPy asks for huge pages.
    weights = model.num_parameters() - model.transformer.wpe.weight.numel()
    memory = np.ones((weights // model.config.n_embd, model.config.n_embd), np.float32)

    run_transformers(model, prompt, 4)
    rounds = []
    for _ in range(options.rounds):
        tokens, ours = run_gpt2(options)
        expected, theirs = run_transformers(model, prompt, options.tokens)
        if tokens != expected:
            sys.exit(f"the tokens differ:\ngpt2:         {tokens}\ntransformers: {expected}")
        rounds.append((ours, theirs, read_memory(memory, options.cores, options.tokens // 2)))

    print(f"{options.model}, {options.cores} cores, {options.tokens} tokens, the same from both")
    print(f"Tokens a second: median of {options.rounds} rounds (lowest to highest)")
    names = (
        "gpt2",
        f"transformers {transformers.__version__}, PyTorch {torch.__version__}",
        "memory-bandwidth limit",
    )
    medians = []
    for name, rates in zip(names, zip(*rounds, strict=True), strict=True):
        medians.append(statistics.median(rates))
        print(f"  {name:<44}{medians[-1]:7.1f}  ({min(rates):.1f} to {max(rates):.1f})")
    ours, theirs, limit = medians
    print(f"The limit is {memory.nbytes / 1e6:.0f} MB at {limit * memory.nbytes / 1e9:.1f} GB/s.")
    print(f"gpt2 is {ours / theirs:.2f} times transformers, and {ours / limit:.0%} of the limit.")


if __name__ == "__main__":
    main()
