from hypothesis import given
from hypothesis import strategies as st

from trainwire._agent.output import MAX_LINE, LineSplitter


def lines_of(*chunks):
    splitter = LineSplitter("stdout")
    return [output.text for chunk in (*chunks, b"") for output in splitter.feed(chunk) if not output.transient]


@given(
    st.lists(st.text(st.characters(exclude_characters="\r\n\x1b", codec="utf-8"))),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 9),
)
def test_lines_survive_any_cut_of_the_stream(lines, ending, size):
    data = "".join(line + ending for line in lines).encode()
    assert lines_of(*(data[start : start + size] for start in range(0, len(data), size))) == lines


def test_nested_bars_leave_no_blank_lines():
    inner = [b"\n", b"\rinner 1/2", b"\x1b[A", b"\n", b"\rinner 2/2", b"\x1b[A"]
    assert lines_of(b"\router 0/1", *inner, b"\router 1/1", b"\n") == ["outer 0/1", "outer 1/1"]


def test_an_endless_line_is_cut_and_binary_output_is_survived():
    assert [len(line) for line in lines_of(b"x" * (MAX_LINE + 1), b"\xff\xfe")] == [MAX_LINE + 1, 2]
