"""GPT-2's block with nanoGPT's maths, in the steady state, against a nanoGPT-style loop. It needs no network.

cpu is nanoGPT's recipe for a CPU, where its loop runs eagerly. gpu is GPT-2 124M, where that loop is compiled, in
bfloat16 with TF32, flash attention and fused AdamW. toy runs the code of gpu on whatever there is, in seconds.

usage: step_speed.py cpu|gpu|toy
"""

import json
import random
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

from measure import PACELINE, measure, step_seconds

SIZES = {  # vocabulary, layers, heads, width, context; the batch; steps; rounds
    "cpu": ((65, 4, 4, 128, 64), 12, 120, 5),
    "gpu": ((50304, 12, 12, 768, 1024), 12, 150, 1),
    "toy": ((128, 1, 2, 16, 8), 2, 24, 1),
}
WARM = 20


def plain_loop(size):
    import torch
    from plain_gpt import Model

    shape, batch, steps, _ = SIZES[size]
    on_gpu = size != "cpu" and torch.cuda.is_available()
    torch.backends.cuda.matmul.allow_tf32 = True
    model = Model(*shape).to(device := "cuda" if on_gpu else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=on_gpu)
    forward = model if size == "cpu" else torch.compile(model, backend="inductor" if on_gpu else "eager")
    times = []
    for step in range(steps):
        windows = torch.randint(65, (batch, shape[4] + 1), pin_memory=on_gpu).to(device, non_blocking=True)
        with torch.autocast(device, torch.bfloat16, enabled=size != "cpu"):
            loss = forward(windows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in (WARM - 1, steps - 1):
            loss.item()  # waits for the device
            times.append(time.perf_counter())
    print(json.dumps((times[1] - times[0]) / (steps - WARM)))


def products_alone():
    """The seconds of one step's linear layers and nothing else, which no loop with the same maths can avoid."""
    import torch
    from plain_gpt import Model
    from torch.utils._python_dispatch import TorchDispatchMode

    (shape, batch, _, _), products = SIZES["cpu"], []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.mm.default:
                products.append([*(arg.detach() for arg in args), torch.empty(len(args[0]), args[1].size(1))])
            return function(*args, **kwargs or {})

    with Noting():
        Model(*shape)(torch.randint(65, (batch, shape[4] + 1))).backward()
    seconds = timeit.repeat(lambda: [torch.mm(a, b, out=out) for a, b, out in products], number=1, repeat=100)
    print(json.dumps(statistics.median(seconds)))


def ours(size, text, compiled):
    (rows, layers, heads, width, context), batch, steps, _ = SIZES[size]
    flags = f"--block gpt2 --no-bias --gelu exact --optimizer adamw --lr 6e-4 --embedding-rows {rows} --layers {layers}"
    flags += f" --heads {heads} --width {width} --context {context} --batch-size {batch} --micro-batch {batch}"
    flags += f" --steps {steps} --valid-share 0 --compile {compiled} --json"
    flags += " --precision " + ("fp32 --device cpu" if size == "cpu" else "bf16")
    with tempfile.TemporaryDirectory() as run:
        choices = measure([*PACELINE, "train", "gpt", "--data", text, "--out", run, *flags.split()]).result["choices"]
        assert choices["compile"]["value"] == compiled, choices
        rows = list(map(json.loads, Path(run, "attempts/001/metrics.jsonl").read_text().splitlines()))
        mfu = [row["mfu"] for row in rows if "mfu" in row and row["step"] > WARM]
        hardware = json.loads(Path(run, "attempts/001/attempt.json").read_text())["hardware"]
        return step_seconds(run, WARM), hardware + (f", MFU {statistics.median(mfu):.0%}" if mfu else "")


def main(size):
    shape, batch, _, rounds = SIZES[size]
    ways = {"cpu": ["off", "on"], "gpu": ["on", "graphs"], "toy": ["off"]}[size]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as text:
        text.write("".join(random.Random(0).choices([chr(code) for code in range(48, 112)], k=10**6)))
        text.flush()
        runs = [
            [measure([sys.executable, __file__, "plain", size]).result, *(ours(size, text.name, way) for way in ways)]
            for _ in range(rounds)
        ]
    peers, *others = zip(*runs, strict=True)
    print(f"plain loop: {(peer := statistics.median(peers)) * 1000:.1f} ms a step")
    if size == "cpu":
        floor = statistics.median(measure([sys.executable, __file__, "products"]).result for _ in range(3))
        print(f"its matrix products alone: {floor * 1000:.1f} ms")
    for way, results in zip(ways, others, strict=True):
        seconds = statistics.median(seconds for seconds, _ in results)
        rate = f"{batch * shape[4] / seconds:,.0f} tokens a second on {results[0][1]}"
        print(f"--compile {way}: {seconds * 1000:.1f} ms, {rate}: {peer / seconds:.2f}x")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["plain", size]:
            plain_loop(size)
        case ["products"]:
            products_alone()
        case arguments:
            main(*arguments)
