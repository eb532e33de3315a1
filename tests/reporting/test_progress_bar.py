import contextlib
import io

from opcheck.reporting.progress_bar import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


def drawn_on(stream):
    with contextlib.redirect_stderr(stream), progress_bar() as progress:
        progress("Checking nodes", 1, 4)
    return stream.getvalue()


def test_the_bar_shows_on_a_terminal_alone_and_is_wiped(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    shown, wiped = filter(None, drawn_on(Terminal()).split("\r"))

    assert shown.startswith("Checking nodes [#####               ] 1/4")
    assert wiped == " " * len(shown)
    assert drawn_on(io.StringIO()) == ""
