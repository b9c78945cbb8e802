import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.agent import lines
from rankrun.agent.lines import LineSplitter


def split(data, step, **options):
    splitter = LineSplitter(**options)
    pieces = [splitter.feed(data[start : start + step]) for start in range(0, len(data), step)]
    return pieces, splitter.close()


def stream_of(*atoms):
    return st.lists(st.sampled_from(atoms), max_size=30).map(b"".join)


@given(stream_of(b"a", b"\n", b"\r\n", b"\xff", "é".encode(), b"\x1b[31m", b" ", b"\b"), st.integers(1, 9))
def test_text_without_bars_comes_out_unchanged_in_whole_lines(data, step):
    pieces, rest = split(data, step)
    assert b"".join(pieces) + rest == data
    assert all(piece.endswith(b"\n") for piece in pieces if piece) and b"\n" not in rest


@given(stream_of(b"a", b"bb", b"\n", b"\r", b"\x1b[A", b"\x1b[2A", b" "), st.integers(1, 9))
def test_the_result_does_not_depend_on_chunking(data, step):
    def shown(step):
        pieces, rest = split(data, step)
        return (b"".join(pieces) + rest).replace(b"\r", b"")

    assert shown(step) == shown(1000)


@given(st.binary(), st.integers(1, 9))
def test_verbatim_changes_nothing(data, step):
    pieces, rest = split(data, step, verbatim=True)
    assert b"".join(pieces) + rest == data


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"\r 1%\r50%\r100%\nnext\n", b"100%\nnext\n"),
        (b"1/3\r2/3\r3/3\r\n", b"3/3\n"),
        (b"\r\x1b[1m1/2\x1b[0m\b\b\b\r\x1b[1m2/2\x1b[0m\n", b"\x1b[1m2/2\x1b[0m\n"),  # Keras
        (b"\r10%\r   \rmessage\n\r20%", b"message\n20%\n"),  # tqdm.write
        (b"\r10%\r   \r", b""),  # leave=False
    ],
)
def test_bars_leave_their_last_state(data, expected):
    pieces, rest = split(data, 1)
    assert b"".join(pieces) + rest == expected


def test_text_that_a_bar_covers_is_kept_for_files():
    splitter = LineSplitter()
    splitter.feed(b"loading...\r1%\r2%")
    assert (splitter.take_overwritten(), splitter.bars()) == (b"loading...\n", b"2%\n")


def test_an_endless_line_is_cut_between_characters(monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE", 10)
    pieces, rest = split("€".encode() * 20, 4)
    assert "".join(piece.decode() for piece in (*pieces, rest)) == "€" * 20
    assert max(map(len, pieces)) < 15
