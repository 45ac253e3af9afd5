"""The report page, in headless Chromium."""

import pytest
from trace_files import FIXTURE, HOSTILE, TRAINING, Trace, aliquot, loop_trace, sharing_trace


@pytest.fixture
def show(page, tmp_path):
    """Opens the report of a trace, and afterwards checks that it kept quiet and offline."""
    report = tmp_path / "report.html"

    def open_report(trace):
        path = trace.save(tmp_path / "t") if isinstance(trace, Trace) else trace
        aliquot("trace", "report", path, "--output", report)
        page.open(report.as_uri())
        return report

    yield open_report
    assert page.problems() == []
    assert page.requests() == [report.as_uri()]


def text(page, name):
    return page.evaluate(f"document.getElementById('{name}').textContent")


def column(page, index):
    return page.evaluate(f"[...byId('rows').rows].map(row => row.cells[{index}].textContent)")


def centre_of(page, selector):
    return page.evaluate(f"""(box => [box.x + box.width / 2, box.y + box.height / 2])(
        document.querySelector("{selector}").getBoundingClientRect())""")


def on_map(page, tick, offset):
    """The pixel of an event's number and an offset in the map."""
    return page.evaluate(f"""((plot, box) => [
        box.x + plot.px(axisOf({tick})), box.y + plot.py({offset})
    ])(plotOf(byId("map")), byId("map").getBoundingClientRect())""")


def tip_at(page, tick, offset):
    page.mouse("mouseMoved", *on_map(page, tick, offset))
    return text(page, "tip")


def type_in_search(page, query):
    page.click(*centre_of(page, "#search"))
    page.call("Input.insertText", text=query)
    page.settle()


def test_hover_tells_of_chains_backings_slices_and_reasons(page, show):
    show(sharing_trace())
    tip = tip_at(page, 8.5, 2000)
    assert "In place: b → relu" in tip
    assert "At 1.00 KiB in a backing of 3.00 KiB" in tip
    assert "Not written over relu: a later node" in tip_at(page, 11.5, 7500)
    assert "A slice of big" in tip_at(page, 13, 5600)
    assert tip_at(page, 3.5, 7500) == ""


def test_the_table_sorts_and_follows_the_chosen_moment(page, show):
    show(sharing_trace())
    assert "7.00 KiB live, 8.00 KiB held" in text(page, "caption")
    assert column(page, 0) == ["4.00 KiB", "2.00 KiB", "1.00 KiB"]
    page.click(*centre_of(page, "th"))
    assert column(page, 0) == ["1.00 KiB", "2.00 KiB", "4.00 KiB"]
    page.click(*on_map(page, 4.5, 7500))
    assert column(page, 1) == ["a", "b"]
    page.click(*centre_of(page, "[value=copies]"))
    assert column(page, 2) == ["the parts are not contiguous in memory"]


def test_search_looks_through_stacks_and_dims_the_rest(page, show):
    show(loop_trace())
    before = page.evaluate("byId('map').toDataURL()")
    type_in_search(page, "TRAIN.py:9")
    assert text(page, "matches") == "12 blocks"
    assert set(column(page, 1)) == {"train.py:9 (<module>)"}
    assert page.evaluate("byId('map').toDataURL()") != before


def test_a_training_run_is_coloured_by_role_or_module_with_like_rows_merged(page, show):
    show(TRAINING)
    assert "parameter 36.53 KiB" in text(page, "legend")
    assert "36.53 KiB mapped weights" in text(page, "resident")
    assert "pins a base" in text(page, "advice")
    assert column(page, 0)[0] == "512.00 KiB"
    assert column(page, 3)[0] == "2"
    page.evaluate("setColouring('module')")
    assert "parameter" not in text(page, "legend")


def test_the_page_opens_on_the_steps(page, show):
    trace = Trace()
    for _ in range(100):
        trace.add("allocate", 0, 100, node="import")
    for _ in range(10):
        trace.next_step()
        trace.add("allocate", 0, 200, node="train")
    show(trace)
    assert 95 < page.evaluate("tickOf(state.x[0])") <= 101


def test_each_process_of_a_job_has_its_view(page, show, tmp_path):
    (tmp_path / "job").mkdir()
    loop_trace().save(tmp_path / "job" / "run.trace")
    sharing_trace().save(tmp_path / "job" / "run.7.trace")
    show(tmp_path / "job")
    assert text(page, "title") == "run.trace"
    assert "run.7.trace: 7.00 KiB" in text(page, "processes")


def test_zoom_and_back(page, show):
    show(FIXTURE)
    whole = page.evaluate("[state.x, state.y]")
    for shift, axis in [(0, 0), (8, 1)]:
        page.mouse("mouseWheel", *centre_of(page, "#map"), deltaX=0, deltaY=-200, modifiers=shift)
        low, high = page.evaluate("[state.x, state.y]")[axis]
        assert whole[axis][0] < low < high < whole[axis][1]
    page.click(*centre_of(page, "#reset"))
    assert page.evaluate("[state.x, state.y]") == whole


def test_names_stay_text(page, show):
    show(sharing_trace(HOSTILE))
    name = HOSTILE[:-1].decode()
    assert column(page, 1)[0].startswith(name)
    assert name in tip_at(page, 11.5, 7500)
    assert page.evaluate("document.images.length") == 0


def test_a_large_trace_is_merged_but_keeps_its_peak(page, show):
    trace = Trace()
    for i in range(25_000):
        size = 5000 if i == 10_000 else 100
        trace.add("allocate", 8192 * (i % 50), size, node="spike" if size > 100 else "small")
        trace.add("release", 8192 * (i % 50), size)
    show(trace)
    assert "4,999 small or brief blocks merged" in text(page, "notice")
    assert column(page, 1) == ["spike"]


def test_an_empty_cut_trace_says_so(page, show, tmp_path):
    (tmp_path / "cut").write_bytes(Trace().data)
    show(tmp_path / "cut")
    assert "cut off" in text(page, "notice")
    assert "0 B live" in text(page, "caption")
