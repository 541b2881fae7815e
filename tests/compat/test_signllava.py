import json
import math
import shlex
from pathlib import Path

import pytest
from corpora import write_sign_llava
from support import cli, rates, refused, show

SETTINGS = """
ModelArguments: {model_name_or_path: scratch, version: llava_sign_llama_3, tune_mm_mlp_adapter: True}
TrainingArguments:
  output_dir: run
  per_device_train_batch_size: 2
  num_train_epochs: 2
  learning_rate: 2e-3
  lr_scheduler_type: cosine
  warmup_ratio: 0.3
  evaluation_strategy: no
  logging_steps: 10
SignDataArguments:
  data_dir: llava
  annotation_path: {train: annotation.train.json, dev: annotation.dev.json}
  visual_features:
    pose: {enable_input: True, train: pose/metadata_pose.train.json, dev: pose/metadata_pose.dev.json}
    mae: {enable_input: False}
SignModelArguments:
  projectors:
    pose: {dim: 4, projector_type: linear}
SignMultiTaskArguments:
  translation: {sample_weight: 0.8}
  is_reversed: {sample_weight: 0.2}
"""
GENERATION = """
GenerateArguments: {model_path: run, generate_des: out.json, num_beams: 1, max_new_tokens: 3, do_sample: False}
SignDataArguments: {data_dir: llava, annotation_path: annotation.dev.json}
"""
TRAIN = ["--local_rank=0", "signllava", "train", "--yaml_args", "sign.yaml", "--gradient_accumulation_steps", 2]


@pytest.fixture(autouse=True)
def project():
    write_sign_llava()
    Path("sign.yaml").write_text(SETTINGS, "utf-16", newline="\r\n")


def test_the_rates_are_the_trainers_and_generate_writes_hypotheses():
    assert "logging_steps has no effect" in cli(*TRAIN, "--report_to", "none", "--local_rank", 0).err
    # 11 usable clips in batches of 4 are 3 steps an epoch, and 0.3 of 6 steps rounds up to 2.
    expected = {n + 1: 2e-3 * (n / 2 if n < 2 else (1 + math.cos(math.pi * (n - 2) / 4)) / 2) for n in range(6)}
    assert rates("run") == pytest.approx(expected, rel=1e-12)
    config = show("run")["config"]
    assert (config["streams"], config["task_weights"], config["projector"]) == (["pose"], [0.8, 0, 0, 0.2], "linear")
    Path("generate.yaml").write_text(GENERATION)
    cli("signllava", "generate", "--yaml_args", "generate.yaml")
    assert isinstance(json.loads(Path("run/out.json").read_text())["v1"]["v1-1"]["hypothesis"], str)

    second = SETTINGS.replace("output_dir: run", "output_dir: second\n  lora_enable: True\n  bits: 4\n  bf16: True")
    second = second.replace("  projectors:", "  projectors:\n    pretrained_projector_ckpt: run/checkpoint-6/states.pt")
    Path("sign.yaml").write_text(second.replace("scratch", "a/model"))
    words = shlex.split(cli(*TRAIN, "--deepspeed", "zero2.json", "--report_to=wandb", "--print-command").out)
    values = dict(zip(words, words[1:], strict=False))  # noqa: RUF007
    wanted = {"--stage": "2", "--bits": "4", "--init-from": "run", "--deepspeed": "zero2.json", "--precision": "bf16"}
    assert wanted.items() <= values.items()
    assert "--wandb" in words


def test_the_same_file_resumes_a_run_whose_model_is_a_relative_folder():
    cli(*TRAIN, "--", "--stop-at", 1)
    record = json.loads(Path("run/run.json").read_text())
    record["config"] |= {"llm": str(Path("llm").absolute())}
    Path("run/run.json").write_text(json.dumps(record))
    Path("sign.yaml").write_text(SETTINGS.replace("scratch", "llm"))
    assert cli(*TRAIN, "--print-command").out.startswith("paceline resume run ")


@pytest.mark.parametrize("name", ["linear", "cosine", "constant_with_warmup"])
@pytest.mark.parametrize("warmup", [0, 2])
def test_each_schedule_equals_that_of_transformers(name, warmup):
    import torch
    from transformers import get_scheduler

    from paceline.cli.flags import parse
    from paceline.core.config import Config
    from paceline.engine.schedule import rate_factor

    Path("sign.yaml").write_text(SETTINGS.replace("cosine", name).replace("ratio: 0.3", f"steps: {warmup}"))
    words = shlex.split(cli(*TRAIN, "--print-command").out)
    names = ("--steps", "--schedule", "--warmup", "--warmup-from", "--decay-share")
    chosen = [word for flag in names if flag in words for word in (flag, words[words.index(flag) + 1])]
    config = Config(**parse(chosen, "", "", ours=Config())["ours"])
    (theirs,) = get_scheduler(name, torch.optim.SGD([torch.ones(1)]), warmup, 6).lr_lambdas
    assert [rate_factor(config, n + 1) for n in range(6)] == pytest.approx(list(map(theirs, range(6))), rel=1e-12)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate", "learning_rat", "Did you mean learning_rate?"),
        ("SignModelArguments", "SignModelArgs", "Did you mean SignModelArguments?"),
        ("mae: {enable_input", "mae: {enable_inputs", "Did you mean enable_input?"),
        ("2e-3", "fast", "must be a number"),
        ("dim: 4", "dim: 5", "the data's is 4"),
        ("logging_steps: 10", "bits: 8", "bits: 8 is not supported"),
        ("train: annotation.train.json", "train: other.json", "annotation_path.train is other.json"),
        ("output_dir: run", "output_dir: [run", "not valid YAML"),
    ],
)
def test_mistakes_are_named(old, new, message):
    Path("sign.yaml").write_text(SETTINGS.replace(old, new))
    assert message in refused(*TRAIN)
