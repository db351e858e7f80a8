"""The manual's commands run, at a reduced size, and its links resolve."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.helpers import (
    format_overrides,
    generate_noise,
    run_command,
    run_train,
    write_audio,
    write_text,
)

PROJECT = Path(__file__).parents[1]
PAGES = {
    page.name: page.read_text("utf-8")
    for page in [PROJECT / "README.md", *PROJECT.glob("docs/*.md")]
}
# These need a server, a cluster, more processes or a corpus's layout, and are tested separately.
EXCLUDED_COMMANDS = (
    "download|launcher|devices=|festival|hillenbrand|tokens.csv|experiment=three|export"
)


def find_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", PAGES[page])


COMMANDS = {
    line.split(" #")[0].strip().removeprefix("python -m mtlspeech.").removeprefix("mtlspeech "): 0
    for page in PAGES
    for block in find_code_blocks(page, "sh")
    for line in block.replace("\\\n", "").splitlines()
    if line.startswith(("mtlspeech ", "python -m mtlspeech."))
    and not re.search(EXCLUDED_COMMANDS, line)
}


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory, tiny, tiny_run, tiny_timit, tiny_iemocap):
    """A directory with every file that the manual names."""
    directory = tmp_path_factory.mktemp("working_directory")
    for name in ("TIMIT", "timit-sample"):
        shutil.copytree(tiny_timit, directory / "data" / name)
    shutil.copytree(tiny_iemocap, directory / "data/IEMOCAP")
    shutil.copytree(tiny_run, directory / "outputs/RUN")
    codes = zip(("ANG", "HAP", "NEU", "SAD"), "WFNT", ("05", "03", "01", "04"), strict=True)
    rows = ["path,speaker,label,group"]
    for seed, (crema, emodb, ravdess) in enumerate(codes):
        for n, actor in enumerate(("03", "08", "09", "10", "11", "12")):
            names = [f"crema-d/10{actor}_IEO_{crema}_XX", f"emodb/{actor}a01{emodb}a"]
            for k, name in enumerate([*names, f"ravdess/03-01-{ravdess}-01-01-01-{actor}"]):
                write_audio(directory / f"data/{name}.wav", generate_noise(0.3, seed=(seed, n, k)))
            rows.append(f"data/{name}.wav,{actor},{'sad' if seed else 'joy'},{'mf'[n % 2]}")
    write_text(directory / "clips.csv", "\n".join(rows))
    write_text(directory / "my/speakers.csv", "\n".join(rows).replace("data/", "../data/"))
    write_text(directory / "my/net/deep.yaml", find_code_blocks("extending.md", "yaml")[1])
    gru, transformer, loss = find_code_blocks("extending.md", "python")
    write_text(directory / "my_trunk.py", gru + transformer)
    write_text(directory / "my_loss.py", loss)
    for name in ("a.wav", "heed.wav", "recordings/b.wav"):
        write_audio(directory / name)
    grid = {"net": "sref3,sprop3", "trainer.max_epochs": 1}
    assert run_train(directory / "outputs/SWEEP", tiny | grid, "-m").status == 0
    return directory


@pytest.mark.parametrize("command", COMMANDS)
def test_command_succeeds(command, working_directory, tiny, monkeypatch, request):
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("TIMIT_ROOT", "data/TIMIT")
    monkeypatch.setenv("IEMOCAP_ROOT", "data/IEMOCAP")
    name, *arguments = shlex.split(command.split(" >")[0])
    if name == "train":
        size_overrides = {key: value for key, value in tiny.items() if not key.endswith(".root")}
        size_overrides |= {"trainer.max_epochs": 1, "min_epoch_batches": 1}
        if "table2" in command:
            size_overrides |= {"net": "sprop3", "feat": "mfcc"}
        if "pretrained" in command:
            size_overrides["feat.model"] = request.getfixturevalue("whisper")
        single_job_arguments = (re.sub(r"=[^[{]*,", "=", argument) for argument in arguments)
        arguments = [*format_overrides(size_overrides), *single_job_arguments]
    result = run_command(name, *arguments)
    assert result.status == 0, result.err
    assert result.out


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve_to_a_file_and_a_heading(page):
    directory = PROJECT if page == "README.md" else PROJECT / "docs"
    for target, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = directory / (target or page)
        assert path.exists()
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", PAGES[path.name])
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
