"""What has been released keeps working: the flags, the Python names, and what users have stored.

format-1/ holds prepared data of each kind, and a run of each recipe that was stopped at step 3. expected.json has the
losses with which they went on in the release that wrote them. They are never made again:
a new format gets a new folder.
"""

import json
import shutil
from pathlib import Path

import pytest
from released.surface import FROZEN, surface
from support import cli

from paceline.recipes import BUILT_IN


def test_no_flag_or_public_name_is_gone_and_none_is_new_by_accident():
    frozen, found = json.loads(FROZEN.read_text()), surface()
    assert {name: gone for name, words in frozen.items() if (gone := set(words) - set(found.get(name, ())))} == {}
    assert found == frozen, "If that is meant to be released, run: python tests/released/surface.py"


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("format-*")), ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_stored_run_on_stored_data_goes_on_as_it_did(folder, name):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    record = Path(run := f"runs/{name}", "run.json")
    record.write_text(record.read_text().replace('"/stored/', f'"{Path.cwd()}/'))
    expected = json.loads(Path("expected.json").read_text())[name]
    assert cli("show", run, "--json").json()["losses"] == expected[:3]
    assert cli("resume", run, "--json").json()["losses"] == pytest.approx(expected, rel=1e-4)
    assert cli("sample", run, *["--prompt", "the cat"] * (name in ("gpt", "translate"))).out
    cli("report", run)
