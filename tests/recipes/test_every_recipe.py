"""The promises of the engine, kept by each built-in recipe."""

import pytest
from corpora import write_images, write_parallel, write_sign_llava
from support import assert_same_run, cli, show, snapshot

from paceline.recipes import BUILT_IN


@pytest.fixture(params=BUILT_IN)
def recipe(request, text):
    """A recipe's name and flags; flags that add noise of its own; and an uneven micro-batch."""
    flags, noise, micro_batch = {
        "gpt": lambda: (["--data", text], ["--dropout", 0.1], 5),
        "translate": lambda: (["--data", write_parallel(), "--source=en", "--target=de"], ["--dropout", 0.1], 80),
        "sign": lambda: (
            ["--data", write_sign_llava(), "--task-weights", 2, 1, 1, 1, "--jitter=0.2", "--noise=0.1"],
            [],
            3,
        ),
        "diffusion": lambda: (["--data", write_images(), "--conditional", "--crop-room", 2], ["--dropout", 0.1], 3),
        "mae": lambda: (["--data", write_images()], [], 5),
    }[request.param]()
    return [request.param, "--preset", "tiny", *flags, "--steps", 10], noise, micro_batch


@pytest.mark.parametrize("procs", [1, 3])
def test_it_resumes_bit_for_bit(recipe, procs):
    flags, noise, _ = recipe
    cli("train", *flags, *noise, "--out", "unbroken", "--procs", procs, "--workers", 0)
    cli("train", *flags, *noise, "--out", "run", "--procs", procs, "--workers", 1, "--stop-at", 4)
    cli("resume", "run", "--workers", 0)
    assert_same_run("run", "unbroken")


def test_two_ranks_with_many_micro_batches_equal_one_to_rounding(recipe):
    flags, _, micro_batch = recipe
    cli("train", *flags, "--out", "one", "--eps", 1e-4)  # AdamW would blow up the rounding of gradients near 0
    cli("train", *flags, "--out", "two", "--eps", 1e-4, "--procs", 2, "--micro-batch", micro_batch)
    assert_same_run("one", "two", tolerance=1e-4)
    assert show("one")["validations"][0] == pytest.approx(show("two")["validations"][0], rel=1e-4)


def test_it_passes_verify(recipe):
    assert cli("verify", *recipe[0], *recipe[1], "--json").json()["independent"]


def test_using_a_run_never_changes_it(recipe):
    summary = cli("train", *recipe[0], "--out", "run", "--json").json()
    before = snapshot("run")
    assert cli("eval", "run", "--json").json().items() >= summary["validations"][-1].items()
    assert cli("sample", "run", *["--prompt", "the cat"] * (summary["recipe"] in ("gpt", "translate"))).out
    cli("export", "run", "exported")
    assert any(path.name.endswith("model.safetensors") for path in snapshot("exported"))
    assert snapshot("run") == before
