"""`aliquot plan`, as a user runs it."""

import csv
import json
import os
import random
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

CLEAN = "id,lower,upper,size\na,0,3,4\nb,3,9,4\nc,0,9,4\nd,9,21,4\ne,0,21,4\n"
EVERY_COLUMN = """id,lower,upper,size,alignment,hint,gaps,group,group_offset,offset
left,0,4,64,64,-1,,cat,0,
right,2,4,64,1,7,,cat,64,
sleeper,0,9,96,32,-1,1-4 5-6@32:64,,,
pinned,4,9,32,1,-1,,,,0
"""


@pytest.fixture
def plan(tmp_path):
    def run(text, *options):
        (tmp_path / "in.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        command = [os.path.abspath(os.environ["ALIQUOT_COMMAND"]), "plan", "in.csv", *options]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False
        )

    return run


def rows(text):
    return list(csv.DictReader(text.splitlines(keepends=True)))


# Thousands are live at once. At the second size, a pass also runs out of time to look for holes.
@pytest.mark.parametrize(("count", "largest"), [(20_000, 64), (30_000, 10**6)])
def test_a_plan_of_many_long_lives_is_valid(plan, count, largest):
    dice = random.Random(0)
    lines = [
        f"b{i},{i},{i + dice.randint(1, count)},{dice.randint(1, largest) * 64}\n"
        for i in range(count)
    ]
    result = plan("id,lower,upper,size\n" + "".join(lines), "--work-budget", "0")
    assert result.returncode == 0, result.stderr


def test_minimises_and_writes_a_plan_that_it_accepts(plan, tmp_path):
    result = plan(CLEAN, "--json", "--output", "out.csv")
    assert result.returncode == 0
    assert json.loads(result.stdout) == {
        "outcome": "optimal",
        "buffers": 5,
        "height": 12,
        "lower_bound": 12,
    }
    written = (tmp_path / "out.csv").read_text()
    assert [row["id"] for row in rows(written)] == list("abcde")
    assert plan(written, "--validate").stdout == "valid: 5 buffers, height 12\n"
    assert plan(written, "--validate", "--capacity", "11").returncode == 1


def test_answers_whether_it_fits(plan, tmp_path):
    assert plan(CLEAN, "--capacity", "1KiB", "--time-limit", "5").returncode == 0
    result = plan(CLEAN, "--capacity", "11", "--output", "out.csv")
    assert (result.returncode, result.stdout.split(":")[0]) == (1, "impossible")
    assert not (tmp_path / "out.csv").exists()


def test_keeps_every_column(plan):
    written = plan(EVERY_COLUMN, "--output", "-").stdout
    offsets = {row["id"]: int(row["offset"]) for row in rows(written)}
    assert offsets["right"] == offsets["left"] + 64
    assert offsets["pinned"] == 0
    assert [row | {"offset": ""} for row in rows(written)] == [
        row | {"offset": ""} for row in rows(EVERY_COLUMN)
    ]
    assert plan(written, "--validate").returncode == 0


def test_a_plan_that_the_first_release_saved_opens_whole(plan, tmp_path):
    saved = Path(__file__).with_name("saved_plan.csv").read_text()
    assert plan(saved, "--validate").stdout == "valid: 6 buffers, height 208\n"
    assert plan(saved, "--output", "again.csv").returncode == 0
    assert (tmp_path / "again.csv").read_text() == saved


def test_end_is_inclusive(plan):
    written = plan("buffer,start,end,size,gaps\na,0,5,4,1-2\n", "--output", "-").stdout
    assert written == "id,lower,upper,size,gaps,offset\na,0,6,4,1-3,0\n"


def test_names_the_pair_that_overlaps(plan):
    text = "id,lower,upper,size,offset\na,0,2,4,0\nb,2,3,4,0\nc,2,5,4,3\n"
    result = plan(text, "--validate")
    assert result.returncode == 1
    assert '"b" and buffer "c" overlap in bytes [3, 4) during [2, 3)' in result.stdout
    assert plan(text).returncode == 1
    assert "line 2: there is no offset" in plan(CLEAN, "--validate").stderr


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , "),
        '"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"',
        CLEAN.replace("id,lower,upper,size", " Buffer ID,LOWER ,Upper,Size"),
        CLEAN.replace("\nc", "\n\n,,,\n  \nc"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",4\n", ",4.0\n"),
        'Step 3, "final"; 2 cores\n\n' + CLEAN,
    ],
)
def test_reads_files_as_people_save_them(plan, text):
    expected = plan(CLEAN, "--output", "-").stdout
    assert len(rows(expected)) == 5
    assert plan(text, "--output", "-").stdout == expected


def test_says_what_it_skips(plan):
    notes = plan("Title\nid,lower,upper,size,alignmnet\na,0,1,1,8\n").stderr
    assert 'line 1: skipped the title "Title"' in notes
    assert 'line 2: ignored the column "alignmnet"' in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "\nb,0,1,1\n", 'line 8: duplicate id "b", first used on line 3'),
        (CLEAN + "x,0,1,-1\n", "line 7: the size -1 is negative"),
        (CLEAN + "x,2,1,1\n", "line 7: the lifetime [2, 1) is reversed"),
        (CLEAN + f"x,0,1,{2**63}\n", "overflows 64 bits"),
        (CLEAN + f"x,0,1,{2**60}\ny,0,1,{2**60}\n", "the sum of the sizes overflows"),
        (CLEAN + "x,0,1,1.000\n", 'line 7: the size "1.000" is not a whole number'),
        (CLEAN + "x,0,1,1,024\n", "line 7: the row has 5 cells"),
        (CLEAN + "x,0,1\n", "line 7: the row has 3 cells"),
        (CLEAN + "x,0,,1\n", "line 7: the upper is missing"),
        (CLEAN + '"x,0,1,1\ny,0,1,1\n', "line 7: a quote is misplaced or never closed"),
        (CLEAN + '"x\ny",0,1,1\n,0,1,1\n', "line 9: the id is missing"),
        (CLEAN + "Total,12,63,20\n", 'line 7: the row "Total" adds up the others'),
        ("x,0,1,1\n" + CLEAN, "line 1: this row has no header"),
        ("id,lower,upper\n", 'line 1: the header has no column "size"'),
        ("id,lower,upper,end,size\n", '"upper" and "end" mean the same'),
        ("id,lower,upper,size,gaps\nx,0,9,1,2:3\n", 'line 2: the gap "2:3"'),
        ("id,lower,upper,size,group_offset\nx,0,9,1,2\n", "line 2: there is a group_offset"),
        ("", "found no header"),
        (b"PK\x03\x04\x00", "not text"),
    ],
)
def test_refuses_bad_files(plan, text, message):
    result = plan(text)
    assert result.returncode == 2
    assert "in.csv: " in result.stderr
    assert message in result.stderr


@pytest.mark.parametrize(
    "option", ["--capacity=-1", "--time-limit=nan", "--threads=0", "--output=no/such.csv"]
)
def test_refuses_bad_options(plan, option):
    assert plan(CLEAN, option).returncode == 2


def test_ids_stay_text(plan, tmp_path):
    text = 'id,lower,upper,size\n=1+1,0,1,4\n"<b>&"",",0,1,4\n'
    written = plan(text, "--output", "-", "--svg", "plan.svg").stdout
    assert [row["id"] for row in rows(written)] == ["'=1+1", '<b>&",']
    assert plan(written, "--output", "-").stdout == written
    picture = ElementTree.parse(tmp_path / "plan.svg")
    assert [title.text.split(":")[0] for title in picture.iterfind(".//{*}title")] == [
        "=1+1",
        '<b>&",',
    ]
    assert len(picture.findall(".//{*}rect")) == 2
