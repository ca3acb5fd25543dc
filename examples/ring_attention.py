"""Times causal attention, forward and backward, over a sequence that is cut across ranks.

On one machine:

    torchrun --standalone --nproc-per-node 2 examples/ring_attention.py

On several, run this on each, with its own --node-rank from 0 and the first one's address:

    torchrun --nnodes 2 --node-rank 0 --master-addr ADDRESS --master-port 29500 examples/ring_attention.py

OMP_NUM_THREADS sets each rank's threads.
"""

import argparse
import resource
import time

import torch
import torch.distributed as dist

import attnkit
from attnkit.distributed import ring_attention, shard, unshard


def peak_mebibytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096)
    tokens = parser.parse_args().tokens
    dist.init_process_group("gloo")
    torch.manual_seed(0)

    # A model shards its token ids and positions, and so never holds a whole sequence's activations.
    ids = torch.randint(1000, (1, tokens))
    tables = [torch.randn(1000, heads, 128).bfloat16() for heads in (16, 4, 4)]
    before = peak_mebibytes()
    query, key, value = (table[shard(ids)].requires_grad_() for table in tables)

    dist.barrier()
    start = time.perf_counter()
    out = ring_attention(query, key, value, causal=True)
    out.backward(out.detach())
    dist.barrier()
    seconds, memory = time.perf_counter() - start, peak_mebibytes() - before

    first_head = unshard(out.detach()[:, :, :1])
    if dist.get_rank() == 0:
        alone = attnkit.attention(*(table[:, :1][ids] for table in tables), causal=True)
        print(f"{tokens} tokens, ranks: {dist.get_world_size()}, threads in each: {torch.get_num_threads()}")
        print(f"forward and backward: {seconds:.2f} s, {memory} MiB on rank 0")
        print(
            f"largest difference from one process, in the first head: {(first_head - alone).abs().max():.4f}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
