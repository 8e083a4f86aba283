"""`fastmon top` in a real terminal, and what every command owes a terminal."""

import re
import subprocess

import pytest
from support.paths import A100, FASTMON
from views import made_up_run as made
from views.made_up_run import fastmon
from views.viewers import Tmux, top_rows

COLOUR = "\x1b["


def test_without_a_terminal_it_prints_once(tmp_path):
    header = {"host": "\x1b[2Jnode" * 20, "modelled": True}
    result = fastmon("top", made.write_run(tmp_path, ranks=40, shapeless=True, header=lambda _: header))
    assert (result.returncode, result.stderr) == (0, "")
    assert "\x1b" not in result.stdout and max(map(len, result.stdout.splitlines())) <= 80
    assert "modelled" in result.stdout and "unknown shape" in result.stdout
    figures = ["8", "4.00", "ms", f"≥{made.MFU * 2 / 3:.1%}", "96.0", "MiB"]
    assert [[row[0], *row[2:8]] for row in top_rows(result.stdout)] == [[str(n), *figures] for n in range(40)]

    for trace in tmp_path.iterdir():
        trace.write_text(trace.read_text().replace(A100, "A card of no known peak"))
    screen = fastmon("top", tmp_path).stdout
    assert top_rows(screen)[0][5:7] == ["-", f"≥{made.MFU * 2 / 3 * 312:.1f}"] and "--peak-tflops" in screen

    nothing = fastmon("top", tmp_path / "absent")
    assert (nothing.returncode, nothing.stdout) == (2, "")


def test_it_waits_scrolls_resizes_and_gives_the_terminal_back(tmp_path):
    def ranks(screen):
        return [int(row[0]) for row in top_rows(screen)]

    with Tmux(tmp_path) as tmux:
        tmux.run(FASTMON, "top", "run", "--interval=0.2")
        tmux.screen_when(lambda screen: "Waiting for traces" in screen)
        made.write_run(tmp_path / "new", ranks=64, steps=12, slow_rank=50).rename(tmp_path / "run")
        screen = tmux.screen_when(lambda screen: "of 64" in screen)
        assert ranks(screen)[:3] == [50, 0, 1] and "straggler" in screen
        assert COLOUR in tmux("capture-pane", "-p", "-e")
        tmux("send-keys", "End")
        tmux.screen_when(lambda screen: ranks(screen)[-1:] == [63])
        tmux("resize-window", "-x", 20, "-y", 3)
        tmux.screen_when(lambda screen: "Rank" in screen)
        tmux("resize-window", "-x", 100, "-y", 80)
        tmux.screen_when(lambda screen: len(ranks(screen)) == 64)

        tmux("send-keys", "C-z")
        tmux.screen_when(lambda screen: "Stopped" in screen)
        tmux.run("fg")
        tmux.screen_when(ranks)
        tmux("send-keys", "q")
        tmux.screen_when(lambda screen: not ranks(screen) and screen.rstrip().endswith("$"))

        # bash would repair the terminal's modes by itself, so they are read before it can.
        script = f"trap : INT; stty -g; NO_COLOR=1 {FASTMON} top run; echo code $?; stty -g; echo over"
        tmux.run("sh", "-c", script)
        assert COLOUR not in tmux.screen_when(ranks, "-e")
        tmux("send-keys", "C-c")
        screen = tmux.screen_when(lambda screen: "\nover" in screen, "-J")
        before, after = re.findall(r"^[0-9a-f:]{40,}", screen, re.MULTILINE)
        assert before == after and "code 0" in screen
        assert tmux("display", "-p", "#{alternate_on} #{cursor_flag} #{wrap_flag}").split() == ["0", "1", "1"]


def test_it_shows_a_profilers_trace(shared_traces):
    (row,) = top_rows(fastmon("top", shared_traces / "resnet50-a100-ddp").stdout)
    assert row[-1] == "recorded"


def commands():
    listed = fastmon("--help").stdout.partition("Subcommands:\n")[2].partition("\n\n")[0]
    return re.findall(r"^  (\w+)", listed, re.MULTILINE)


def test_every_command_has_a_short_help_with_an_example_and_errors_on_stderr():
    assert {"run", "report", "diff", "doctor", "lib", "top", "export"} < set(commands())
    for command in commands():
        helped, misused = fastmon(command, "--help"), fastmon(command, "--no-such-option")
        assert (helped.returncode, helped.stderr) == (0, ""), command
        assert f"fastmon {command}" in helped.stdout.partition("Example")[2], command
        assert max(map(len, helped.stdout.splitlines())) <= 80, command
        assert (misused.returncode, misused.stdout) == (2, "") and misused.stderr, command


@pytest.mark.parametrize("command", ["lib", "doctor"])
def test_output_that_cannot_be_written_is_an_error(command, tmp_path):
    with open("/dev/full", "w") as full:
        result = fastmon(command, capture_output=False, stdout=full, stderr=subprocess.PIPE, cwd=tmp_path)
    assert result.returncode == 2 and "No space left" in result.stderr


@pytest.mark.parametrize(
    "words", [["top", "--interval=0"], ["export", "--format=csv", "--output=-", "--follow"]]
)
def test_options_that_make_no_sense_are_refused(tmp_path, words):
    result = fastmon(*words, made.write_run(tmp_path))
    assert (result.returncode, result.stdout) == (2, "")
