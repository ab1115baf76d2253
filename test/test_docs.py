"""The documented commands and examples, run in a directory with the files that they name."""

import json
import re
import shlex
import shutil
from pathlib import Path

import camera_forms
import mesh_forms
import pytest
import typer
from bags import PERIOD, START, create_bag_entries, write_bag
from conftest import assert_pose_near, run_waldo_in_process, save_frame_files

from waldo_ros import load_config
from waldo_ros.cli.main import app
from waldo_ros.streams.settings import StreamSettings

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
FAST_COMMANDS = "onboard", "estimate", "doctor", "replay", "download", "demo"


def extract_code_blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def extract_commands():
    lines = (part for block in extract_code_blocks("sh") for line in block.splitlines() for part in line.split("&&"))
    arguments = (shlex.split(line, comments=True) for line in lines)
    return sorted({tuple(tokens[tokens.index("waldo") + 1 :]) for tokens in arguments if "waldo" in tokens})


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    directory, frame = tmp_path_factory.mktemp("docs"), camera_forms.scene()[0]
    save_frame_files(frame, directory)
    mesh_forms.create_trimesh().export(directory / "mug.obj")
    mesh_forms.create_trimesh("box").export(directory / "bracket.stl")
    (directory / "meshes").mkdir()
    shutil.copy(directory / "mug.obj", directory / "meshes" / "0042.obj")
    stamps = range(START, START + 2 * PERIOD, PERIOD)
    write_bag(
        directory / "BAG",
        (
            entry
            for stamp in stamps
            for entry in create_bag_entries(camera_forms.create_camera_messages(frame, stamp), stamp)
        ),
    )
    assert (
        run_waldo_in_process(
            "replay", directory / "BAG", "--mesh", directory / "mug.obj", "--out", directory / "good"
        ).returncode
        == 0
    )
    return directory


@pytest.mark.parametrize(
    "arguments", [arguments for arguments in extract_commands() if arguments[0] in FAST_COMMANDS], ids=" ".join
)
def test_fast_command_succeeds(working_directory, monkeypatch, arguments):
    monkeypatch.chdir(working_directory)
    result = run_waldo_in_process(*arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    if arguments[0] == "estimate":
        (detection,) = json.loads(Path("out/poses.json").read_text())
        assert_pose_near(detection["camera_from_object"], camera_forms.scene()[1])
    if arguments[0] == "demo":
        errors = re.findall(r"([\d.]+) mm, ([\d.]+) deg", result.stdout)
        assert len(errors) == 4
        assert all(float(millimeters) < 6 and float(degrees) < 5 for millimeters, degrees in errors)


@pytest.mark.parametrize(
    "arguments", [arguments for arguments in extract_commands() if arguments[0] not in FAST_COMMANDS], ids=" ".join
)
def test_slow_command_uses_only_existing_options(arguments):
    command, arguments = typer.main.get_command(app), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    assert command.make_context("waldo", arguments).args == []


@pytest.mark.parametrize("example", [block for block in extract_code_blocks("python") if "waldo_ros.ros" not in block])
def test_python_example_detects_the_object(working_directory, monkeypatch, capsys, example):
    monkeypatch.chdir(working_directory)
    frame = camera_forms.scene()[0]
    namespace = {"rgb": frame.rgb, "depth": frame.depth, "pixels": frame.depth > 0, "video": [(frame, 0.0)]}
    exec(re.sub(r"Camera\(fx.*", f"Camera{frame.camera.intrinsics}", example), namespace)
    assert capsys.readouterr().out.startswith("mug") or [detection.object for detection in namespace["detections"]] == [
        "mug"
    ]


def test_every_setting_is_documented_with_its_preset_values():
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|[^|]*\|$", PAGES[ROOT / "docs" / "configuration.md"], re.MULTILINE)
    documented = {name: [cell.strip().lower() for cell in cells.split("|")] for name, cells in rows}
    for column, settings in (*enumerate(map(load_config, ("default", "fast", "paper", "gpu"))), (0, StreamSettings())):
        for name, value in settings:
            assert (documented[name][column] or documented[name][0]) == str("" if value in ((), []) else value).lower()


def test_every_link_resolves():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            assert not anchor or anchor in [
                heading.lower().replace(",", "").replace(" ", "-") for heading in headings
            ], anchor
