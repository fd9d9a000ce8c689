from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from gymnasium import spaces

from lispr_wrappers.logs.reader import read_logs

SENSOR, VALVE = spaces.Box(0.0, 5000.0, (1,)), spaces.Box(0.0, 1.0, (1,))
COLUMNS = {"observations": "T °C", "actions": ["valve"], "reward": "profit", "episode": "batch", "terminated": "trip"}
CSV = """batch,T °C,valve,profit,trip
a,1.5,0.25,-1,false
a,2.5,0.5,-2,false
a,3.5,0.75,-3,false
b,1250,1,-4,false
b,5.5,0,-5,true
"""
# Observation, action, reward, next observation, terminated and truncated.
EXPECTED = [[1.5, 0.25, -1, 2.5, 0, 0], [2.5, 0.5, -2, 3.5, 0, 1], [1250, 1, -4, 5.5, 0, 0], [5.5, 0, -5, 5.5, 1, 0]]
GERMAN_CSV = CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_csv(tmp_path):
    def read(text, encoding="utf-8", **changes):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return to_rows(read_logs({"path": tmp_path / "log.csv"} | COLUMNS | changes, SENSOR, VALVE))

    return read


def to_rows(logged):
    return np.column_stack([field[0] if isinstance(field, tuple) else field for field in logged]).tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings(read_csv, encoding):
    assert read_csv(CSV, encoding) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace("\n", "\r\n"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " , "),
        CSV.replace("false", "FALSE").replace("true", "True"),
        CSV.replace("false", "0").replace("true", "1"),
        CSV.replace("valve", "Valve").replace("1250", '"1,250"'),
        "Export of line 3\n\n" + CSV.replace("\nb", "\n\nb") + ",,,,\n \n\n",
        CSV.replace("trip\n", "trip\n,°C,m3/h,1/h,-\n"),
        CSV.replace("-1", "(1)").replace("-2", "2-").replace("-3", "−3"),
        GERMAN_CSV,
        GERMAN_CSV.replace("1250", "1.250"),
        "sep=;\n" + GERMAN_CSV.replace("1250", "1.250,0"),
    ],
)
def test_dialects(read_csv, text):
    assert read_csv(text) == EXPECTED


def test_ambiguous_comma_needs_the_decimal_option(read_csv):
    text = "batch;T °C;valve;profit;trip\na;1,250;0;0;1\n"
    with pytest.raises(ValueError, match=r"row 2: the comma in '1,250'.*Set decimal"):
        read_csv(text)
    assert [read_csv(text, decimal=decimal)[0][0] for decimal in ",."] == [1.25, 1250]


def test_parquet_equals_csv(tmp_path):
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(pyarrow.py_buffer(CSV.encode())), tmp_path / "log.parquet")
    assert to_rows(read_logs({"path": tmp_path / "log.parquet"} | COLUMNS, SENSOR, VALVE)) == EXPECTED


def test_truncated_column_separates_episodes_without_ids(read_csv):
    text = CSV.replace("-3,false", "-3,true")
    assert read_csv(text, episode=None, terminated=None, truncated="trip") == [*EXPECTED[:2], [1250, 1, -4, 5.5, 0, 1]]


def test_next_observation_columns_keep_every_row(read_csv):
    text = "T °C,valve,profit,next\n1,0,0,2\n2,0,0,3\n7,0,0,8\n"
    actual = read_csv(text, episode=None, terminated=None, next_observations=["next"])
    assert actual == [[1, 0, 0, 2, 0, 0], [2, 0, 0, 3, 0, 1], [7, 0, 0, 8, 0, 1]]


def test_row_without_action_is_the_final_observation(read_csv):
    actual = read_csv(CSV.replace("0.75,-3,false", ",,") + "b,6.5,,,\n")
    assert actual == [*EXPECTED[:3], [5.5, 0, -5, 6.5, 1, 0]]


def test_interleaved_episodes_are_grouped(read_csv):
    lines = CSV.splitlines()
    assert read_csv("\n".join(lines[index] for index in (0, 1, 4, 2, 5, 3))) == EXPECTED


def test_recurring_id_starts_a_new_episode(read_csv):
    assert read_csv(CSV + CSV.partition("\n")[2]) == EXPECTED * 2


def test_dict_observations_are_named_by_key(tmp_path):
    (tmp_path / "log.csv").write_text(CSV, encoding="utf-8")
    space, table = spaces.Dict(temperature=SENSOR, alarm=spaces.Discrete(2)), {"path": tmp_path / "log.csv"} | COLUMNS
    logged = read_logs(table | {"observations": {"alarm": "trip", "temperature": "T °C"}}, space, VALVE)
    leaves = dict(zip(space, logged.observations, strict=True))
    assert (leaves["alarm"].tolist(), leaves["temperature"][0].tolist()) == ([0, 0, 0, 1], [1.5])
    with pytest.raises(ValueError, match="columns for each of the keys"):
        read_logs(table, space, VALVE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2.5", "", "column 'T °C', row 3: expected a finite number, got NaN"),
        ("3.5", "nan", "column 'T °C', row 4: expected a finite number"),
        ("0.5,-2", ",", "column 'valve', row 3: expected a finite number"),
        ("b,1250,1", "\n \nb,1250,1.5", "column 'valve', row 7: expected an action from 0 to 1, got 1.5"),
        ("-4", "Bad Input", "column 'profit', row 5: expected a number, got 'bad input'"),
        ("true", "2", "column 'trip', row 6: expected an integer from 0 to 1"),
        ("b,5.5", ",5.5", "column 'batch', row 6: expected an episode id"),
        (",0,-5,true", "", "row 6: expected 5 cells as in the header, got 2"),
        ("valve", "valves", r"expected a column 'valve'. The closest column names are \['valves'"),
        ("trip\n", "trip,valve\n", "expected one column 'valve', got 2"),
        (CSV, "", "empty file"),
        (CSV.partition("\n")[2], "\n", "at least one row"),
    ],
)
def test_invalid_cell_is_located(read_csv, old, new, message):
    with pytest.raises(ValueError, match=message):
        read_csv(CSV.replace(old, new))


def test_column_count_must_match_the_space(read_csv):
    with pytest.raises(ValueError, match=r"logs\.actions: expected 1 columns"):
        read_csv(CSV, actions=["valve", "profit"])


@pytest.mark.parametrize(
    ("name", "format_time"),
    [
        ("Time (s)", lambda time: time.timestamp() / 7),
        ("recorded", lambda time: f"{time:%Y-%m-%dT%H:%M:%S}.5Z"),
        ("", lambda time: f"{time:%d.%m.%Y %H:%M:%S}"),
        ("stamp", lambda time: f"{time:%m/%d/%Y %I:%M:%S %p}"),
        ("clock", lambda time: f"{time:%H:%M:%S}"),
        ("logged", lambda time: f"{time:%d %b %Y %H:%M:%S}"),
        ("sampled", lambda time: f"{time:%B %d, %Y %H:%M:%S}"),
        ("parquet", lambda time: time),
    ],
)
def test_time_gap_truncates_the_episode(tmp_path, name, format_time):
    rows = [0, 1, 2, 3, 5, 6, 7, 8, 40, 41, 42]
    start = datetime(2030, 3, 1, 23, 59, 40, tzinfo=UTC)
    times = [format_time(start + timedelta(seconds=10 * row)) for row in rows]
    table = pyarrow.table({name: times, "level": rows, "valve": [0] * len(rows), "profit": [0] * len(rows)})
    path = tmp_path / ("log.parquet" if name == "parquet" else "log.csv")
    (pyarrow.parquet.write_table if name == "parquet" else pyarrow.csv.write_csv)(table, path)
    fields = {"path": path, "observations": "level", "actions": "valve", "reward": "profit"}
    logged = read_logs(fields, SENSOR, VALVE)
    assert logged.next_observations[0].ravel().tolist() == [1, 2, 3, 6, 7, 8, 41, 42]
    assert logged.truncations.nonzero()[0].tolist() == [2, 5, 7]
    assert len(read_logs(fields | {"time": False}, SENSOR, VALVE).rewards) == 10


def test_times_that_restart_with_each_episode_are_no_gaps(read_csv):
    def add_times(times, name="time"):
        return "\n".join(f"{time},{line}" for time, line in zip([name, *times], CSV.split("\n"), strict=False))

    assert read_csv(add_times([0, 1.1, 2, 0, 1])) == read_csv(add_times("abcde")) == EXPECTED
    assert read_csv(add_times([0, 1, 9, 0, 1], "tick"), time="tick") == [[1.5, 0.25, -1, 2.5, 0, 1], *EXPECTED[2:]]
    with pytest.raises(ValueError, match="expected timestamps, got 'Total'"):
        read_csv(add_times(["8:00", "8:01", "8:02", "8:03", "Total"]))
    with pytest.raises(ValueError, match="time order"):
        read_csv(add_times([5, 4, 3, 2, 1]))
    with pytest.raises(ValueError, match="expected timestamps, got 'a'"):
        read_csv(add_times("abcde"), time="time")
