"""What `show` reports, from a run's files alone."""

from typing import Any

from paceline.core.files import read_json_lines
from paceline.core.lock import is_locked
from paceline.core.run import Run


def summarize(run: Run) -> dict[str, Any]:
    record, last, saved = run.record(), run.last_attempt(), run.saved_steps()
    losses, validations = history(run)
    state, error = last.get("state", "stopped"), last.get("error")
    if is_locked(run.path):
        state, error = "running", None
    elif state == "running":
        state, error = ("failed", "The process ended without saying why: it was killed, or the machine went down.")
    elif state == "finished" and record["steps"] not in saved:  # extended since, or its last checkpoint is gone
        state = "stopped"
    return {
        "run": str(run),
        "recipe": str(run.source()),
        "state": state,
        "error": error,
        "step": len(losses),
        "steps": record["steps"],
        "losses": losses,
        "validations": validations,
        "parameters": record["parameters"],
        "samples": sum(split["samples"] for split in record["data"].values()),
        "checkpoints": saved,
        "attempts": len(run.attempts()),
        "config": record["config"],
        "execution": last.get("execution", {}),
        "choices": last.get("choices", {}),
    }


def best_validation(run: Run) -> dict[str, Any] | None:
    """The validation with the lowest loss, among those whose step has a checkpoint."""
    saved = set(run.saved_steps())
    rows = [row for row in history(run)[1] if row["step"] in saved and row.get("loss") is not None]
    return min(rows, key=lambda row: row["loss"], default=None)


def history(run: Run) -> tuple[list[float | None], list[dict[str, Any]]]:
    """The losses from step 1, and the validations. An attempt replaces all that came after its first step."""
    losses: list[float | None] = []
    validations: list[dict[str, Any]] = []
    for attempt in run.attempts():
        start = attempt.record()["start"]
        losses = losses[:start] + [None] * (start - len(losses))
        validations = [row for row in validations if row["step"] <= start]
        for row in read_json_lines(attempt.metrics):
            step = row.get("step")
            if not isinstance(step, int):
                continue
            if "valid" in row:
                validations.append({"step": step, **row["valid"]})
            elif "train" in row:
                losses += [None] * (step - len(losses))  # where lines were lost
                losses[step - 1] = row["train"].get("loss")
    return losses, validations
