import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import format_overrides, write_audio

PROJECT = Path(__file__).parents[1]


def run_pip(*arguments):
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", *arguments, *offline], check=True)


@pytest.fixture(params=["wheel", "git"])
def source(request, tmp_path):
    if request.param == "wheel":
        run_pip("wheel", "--wheel-dir", tmp_path, PROJECT)
        return next(tmp_path.glob("*.whl"))
    if not (PROJECT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{PROJECT.as_uri()}"


def test_an_install_trains_and_predicts_from_any_directory_in_an_ascii_locale(
    source, tiny, tiny_timit, tmp_path
):
    run_pip("install", "--target", site := tmp_path / "site", source)
    assert (site / "mtlspeech/conf/train.yaml").exists()
    audio = write_audio(tmp_path / "elsewhere/a.wav")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    def run_installed_command(*arguments):
        return subprocess.check_output(
            [sys.executable, site / "bin/mtlspeech", *arguments],
            cwd=audio.parent,
            env=os.environ | ascii_only | {"PYTHONPATH": str(site)},
        )

    overrides = tiny | {"phoneme.root": shutil.copytree(tiny_timit, tmp_path / "자료")}
    run_installed_command("train", *format_overrides(overrides))
    (run,) = audio.parent.glob("outputs/*")
    prediction = json.loads(run_installed_command("predict", run, audio.name, "--format=json"))
    assert prediction["phoneme"]["segments"][-1]["end"] == pytest.approx(0.3)
    assert "label" in prediction["emotion"]
